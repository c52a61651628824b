"""Derive one model's scores from its totals."""

from dataclasses import replace

import numpy as np

from tiif_ray.metrics.bootstrap import MEAN
from tiif_ray.metrics.estimates import Estimator
from tiif_ray.metrics.model_totals import MeanTotals, ModelTotals
from tiif_ray.metrics.ranking import Candidate
from tiif_ray.metrics.schema import (
    Elimination,
    MeanScore,
    ModelScores,
    PartialEstimate,
    Scores,
)
from tiif_ray.metrics.serialization import map_by_length, map_by_scope, to_interval, to_json_value
from tiif_ray.metrics.suite_index import SuiteIndex
from tiif_ray.metrics.suite_results import ModelInfo
from tiif_ray.metrics.totals import ScoreTotals, safe_divide


def compute_model_scores(
    estimator: Estimator, model: ModelInfo, totals: ModelTotals, *, allow_partial: bool
) -> tuple[ModelScores, Candidate]:
    """Return the scores that depend on no other model, and the input for comparisons."""
    index = estimator.index
    dropped_after = model.dropped_after_prompt_count if totals.missing.verdicts else None
    is_dropped = dropped_after is not None
    # The leaderboard averages the existing verdicts of its incomplete models.
    allow_partial = (allow_partial or model.published) and not is_dropped
    cells = totals.scores.ignore_missing() if allow_partial or is_dropped else totals.scores
    statistic = estimator.estimate_scores(cells)
    candidate = Candidate(model.name, cells, statistic, is_dropped)

    elimination = None
    if dropped_after is not None:
        estimate = PartialEstimate(
            overall=map_by_length(index, to_json_value(statistic.estimates.value[0])),
            mean=MeanScore(
                score=to_json_value(statistic.mean.value),
                interval=to_interval(to_json_value(statistic.mean.compute_score_interval())),
            ),
        )
        elimination = Elimination(after=dropped_after, estimate=estimate)
        # A dropped model has no scores, even for a type that it happened to finish.
        cells = replace(cells, missing=index.cell_mask)
        statistic = estimator.estimate_scores(cells)

    def compute_means(sums: dict[str, MeanTotals]) -> dict[str, Scores]:
        return {
            name: {
                length: round(total / count, 12)
                if count and not is_dropped and (allow_partial or count == expected_count)
                else None
                for length, total, count, expected_count in zip(index.lengths, *rows, strict=True)
            }
            for name, rows in sums.items()
        }

    soft = None
    if totals.soft_sums and not is_dropped:
        type_scores = safe_divide(np.array(totals.soft_sums), index.sum_by_type(cells.denominator))
        type_scores[np.isnan(statistic.type_scores)] = np.nan
        soft_scores = estimator.get_bootstrap(cells.cell_mask).combine_types(type_scores)
        soft = map_by_scope(index, to_json_value(soft_scores))

    complete = totals.complete and model.failure is None
    values = to_json_value(statistic.estimates.value)
    intervals = [
        [to_interval(bounds) for bounds in row]
        for row in to_json_value(statistic.estimates.compute_score_interval())
    ]
    by_scope = map_by_scope(index, values)
    scores = ModelScores(
        complete=complete,
        partial=allow_partial and not complete,
        images=totals.images,
        expected_images=len(index.items),
        entry=model.entry or model.name,
        step=model.step,
        axes=dict(model.axes),
        rewritten=model.rewritten,
        failure=model.failure,
        dropped=elimination,
        unranked=model.unranked,
        corrected=model.corrected,
        published=model.published,
        overall=by_scope.overall,
        groups=by_scope.groups,
        dimensions=by_scope.dimensions,
        types={
            name: map_by_length(index, row)
            for name, row in zip(index.types, to_json_value(statistic.type_scores), strict=True)
        },
        mean=MeanScore(score=values[0][MEAN], interval=intervals[0][MEAN]),
        intervals=map_by_scope(index, intervals),
        skills=_compute_skill_scores(index, cells),
        soft=soft,
        ocr=compute_means(totals.ocr),
        scorers=compute_means(totals.scorers),
        refusals=totals.refusals,
        truncated=totals.truncated,
        missing=totals.missing,
        verdicts=totals.verdicts,
        tokens=totals.tokens,
    )
    return scores, candidate


def _compute_skill_scores(index: SuiteIndex, cells: ScoreTotals) -> dict[str, Scores]:
    scores = {}
    for skill, rows in index.skills.items():
        denominator = cells.denominator[rows].sum(0) * ~cells.missing[rows].any(0)
        values = safe_divide(cells.numerator[rows].sum(0), denominator)
        scores[skill] = map_by_length(index, to_json_value(values))
    return scores
