"""Compare suites on the same models: their rank correlation, and the pairs that each separates."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np

from tiif_ray.metrics.estimates import ALPHA, estimate_pairwise_differences
from tiif_ray.metrics.serialization import Document, to_json_value
from tiif_ray.metrics.suite_scorer import SuiteScorer


def compute_spearman(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Return the rank correlation, or None if either sequence is constant."""
    if min(len(set(first)), len(set(second))) < 2:
        return None
    from scipy.stats import spearmanr  # Takes a second to import.

    return to_json_value(spearmanr(first, second).statistic)


def compare_suites(scorers: Mapping[str, SuiteScorer]) -> Document:
    ranks: dict[str, dict[str, int]] = {}
    for suite, scorer in scorers.items():
        for row in scorer.scores.ranking:
            ranks.setdefault(row.model, {})[suite] = row.rank
    correlations = []
    for a, b in combinations(scorers, 2):
        shared = [by_suite for by_suite in ranks.values() if a in by_suite and b in by_suite]
        rho = compute_spearman([row[a] for row in shared], [row[b] for row in shared])
        correlations.append({"suites": [a, b], "models": len(shared), "spearman": rho})
    # All suites use the same pairs, so that a suite's share does not depend on which models failed.
    complete_models = [
        name
        for name, by_suite in ranks.items()
        if len(by_suite) == len(scorers)
        and not any(scorer.scores.models[name].missing.verdicts for scorer in scorers.values())
    ]
    separated = {
        suite: _count_separated_pairs(scorer, complete_models) for suite, scorer in scorers.items()
    }
    return {"ranks": ranks, "correlations": correlations, "separated": separated}


def _count_separated_pairs(scorer: SuiteScorer, names: Sequence[str]) -> Document:
    if len(names) < 2:
        return {"pairs": 0, "separated": 0, "share": None}
    differences = estimate_pairwise_differences([scorer.candidates[n].statistic for n in names])
    is_separated = differences[np.triu_indices(len(names), 1)].compute_p_value() < ALPHA
    return {
        "pairs": len(is_separated),
        "separated": int(is_separated.sum()),
        "share": float(is_separated.mean()),
    }
