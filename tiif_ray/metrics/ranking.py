"""Rank models by their mean overall score, and find those that may be the best."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tiif_ray.metrics.estimates import (
    ALPHA,
    Estimates,
    Estimator,
    Statistic,
    estimate_pairwise_differences,
)
from tiif_ray.metrics.multiple_comparisons import (
    compute_winner_lower_bound,
    find_best_set,
    get_best_set_level,
)
from tiif_ray.metrics.schema import RankedModel, Winner
from tiif_ray.metrics.serialization import to_json_value
from tiif_ray.metrics.totals import ScoreTotals


@dataclass(frozen=True)
class Candidate:
    """A model that has a mean overall score, or an estimate of it if `is_dropped`."""

    name: str
    totals: ScoreTotals
    statistic: Statistic
    is_dropped: bool = False

    @property
    def score(self) -> float:
        return round(float(self.statistic.mean.value), 12) + 0.0


def rank_models(
    estimator: Estimator, candidates: Collection[Candidate]
) -> tuple[list[RankedModel], Winner | None]:
    """Return the ranking, best first, and its winner. Dropped models compete but get no rank."""
    ordered = sorted(candidates, key=lambda candidate: (candidate.is_dropped, -candidate.score))
    ranked = [candidate for candidate in ordered if not candidate.is_dropped]
    if not ranked:
        return [], None
    complete = [c for c in ranked if np.array_equal(c.totals.cell_mask, estimator.index.cell_mask)]
    rows = {candidate.name: row for row, candidate in enumerate(complete)}
    pairwise_differences = estimate_pairwise_differences([c.statistic for c in complete or ranked])

    def estimate_lead(leader: Candidate, other: Candidate) -> Estimates:
        if leader.name in rows and other.name in rows:
            return pairwise_differences[rows[other.name], rows[leader.name]]
        return estimator.estimate_difference((other.totals, leader.totals)).mean

    leads = Estimates.stack([estimate_lead(ordered[0], other) for other in ordered])
    level = get_best_set_level(len(ordered))
    # On the prompts that two incomplete models share, their order may be reversed.
    is_member = ~((leads.compute_p_value() < level) & (leads.value > 0))
    best_set = {c.name: bool(member) for c, member in zip(ordered, is_member, strict=True)}
    if len(complete) > 1:
        influences = np.array([candidate.statistic.influence for candidate in complete])
        # The diagonal holds the variance that is assumed, not observed, for every difference.
        replicates = estimator.sampler.sample(
            influences, pairwise_differences.variance.diagonal() / 2
        )
        for row in np.flatnonzero(~find_best_set(pairwise_differences, replicates, len(ordered))):
            best_set[complete[row].name] = False

    means = Estimates.stack([candidate.statistic.mean for candidate in ranked])
    intervals = means.compute_score_interval()
    if len(ordered) > 1:
        intervals[0, 0] = min(intervals[0, 0], _compute_lower_bound(ranked, len(ordered)))
    detectable = leads.compute_detectable_difference(level)[1 : len(ranked)]
    detectable = detectable[~np.isnan(detectable)]
    winner = Winner(
        model=ranked[0].name,
        score=ranked[0].score,
        interval=to_json_value(intervals[0]),
        candidate_count=len(ordered),
        best_set=[name for name, member in best_set.items() if member],
        detectable_difference=to_json_value(np.median(detectable)) if detectable.size else None,
    )

    ranking: list[RankedModel] = []
    for position, (candidate, successor) in enumerate(pairwise([*ranked, None])):
        assert candidate
        lead = successor and estimate_lead(candidate, successor)
        p_value = float(lead.compute_p_value()) if lead else np.nan
        shares_rank = bool(ranking) and ranking[-1].score == candidate.score
        ranking.append(
            RankedModel(
                model=candidate.name,
                score=candidate.score,
                interval=to_json_value(intervals[position]),
                rank=ranking[-1].rank if shares_rank else position + 1,
                tied_with_best=best_set[candidate.name],
                tied_with_next=not (p_value < ALPHA and lead.value > 0) if lead else None,
                p=None if np.isnan(p_value) else p_value,
            )
        )
    return ranking, winner


def _compute_lower_bound(ranked: list[Candidate], candidate_count: int) -> float:
    winner, competitors = ranked[0], ranked[1:]
    margins = np.array([winner.score - other.score for other in competitors])
    covariances = np.array(
        [winner.statistic.influence @ c.statistic.influence for c in competitors]
    )
    return compute_winner_lower_bound(winner.statistic.mean, margins, covariances, candidate_count)
