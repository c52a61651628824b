"""The statistics of a race, which stops evaluating models that are significantly behind."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from tiif_ray.metrics.answers import read_answers
from tiif_ray.metrics.bootstrap import Bootstrap
from tiif_ray.metrics.suite_index import SuiteIndex
from tiif_ray.metrics.totals import (
    ScoreTotals,
    compute_cell_shares,
    compute_item_scores,
    compute_totals,
    safe_divide,
)
from tiif_ray.suites.items import Items
from tiif_ray.suites.suite import Suite

ROUND_FRACTIONS = (1 / 8, 1 / 5, 1 / 4, 1 / 3, 2 / 5, 1 / 2, 0.65, 4 / 5, 1)
MIN_PROMPTS = 16
"""The standard error is unreliable on fewer prompts."""
ELIMINATION_Z = 2.0


def plan_rounds(suite: Suite, seed: int) -> list[np.ndarray]:
    """Return nested sets of indices into `suite.prompts`, stratified by type. The last has all."""
    rng = np.random.default_rng(seed % 2**64)
    _, prompt_types, type_sizes = np.unique(
        [prompt.type for prompt in suite.prompts], return_inverse=True, return_counts=True
    )
    prompt_count = len(prompt_types)
    sort_keys = np.empty(prompt_count)
    sort_keys[np.lexsort((rng.random(prompt_count), prompt_types))] = np.concatenate(
        [(np.arange(size) + rng.random()) / size for size in type_sizes]
    )
    order = np.argsort(sort_keys)
    round_sizes = {
        min(max(round(prompt_count * fraction), MIN_PROMPTS), prompt_count)
        for fraction in ROUND_FRACTIONS
    }
    return [np.sort(order[:size]) for size in sorted(round_sizes)]


def find_eliminated_models(
    items: Items, prompts: np.ndarray, outcomes: Mapping[str, pa.Table], keep: int
) -> set[str]:
    """Return the models that are significantly behind the `keep`-th best on `prompts`."""
    index = SuiteIndex(items)
    totals = {
        name: compute_totals(index, compute_item_scores(index, read_answers(index, outcomes[name])))
        for name in outcomes
    }
    return EliminationTest(index).find_eliminated(prompts, totals, keep)


class EliminationTest:
    """A paired z-test of the mean overall score, with each prompt weighted as it is in overall."""

    def __init__(self, index: SuiteIndex) -> None:
        type_weights = Bootstrap(index, index.cell_mask).overall_weights
        self._weights = compute_cell_shares(index) * type_weights

    def find_eliminated(
        self, prompts: np.ndarray, totals: Mapping[str, ScoreTotals], keep: int
    ) -> set[str]:
        unseen_fraction = 1 - len(prompts) / len(self._weights)
        if len(totals) <= keep or not unseen_fraction:
            return set()
        # Models × prompts × lengths.
        scores = np.array(
            [safe_divide(t.numerator[prompts], t.denominator[prompts]) for t in totals.values()]
        )
        weights = self._weights[prompts] * ~np.isnan(scores)
        scores = np.nan_to_num(scores)

        # A model with few verdicts has a noisy score, so it may not be the reference.
        coverage = weights.sum((1, 2))
        eligible = np.flatnonzero((coverage > 0) & (coverage >= 0.8 * coverage.max()))
        if len(eligible) < keep:
            return set()
        means = (weights * scores).sum((1, 2))[eligible] / coverage[eligible]
        leaders = eligible[np.argsort(-means)[:keep]]

        weights = weights * (weights[leaders[-1]] > 0)
        deficits = scores[leaders[-1]] - scores
        weight_sums, counts = weights.sum((1, 2)), weights.any(2).sum(1)
        mean_deficits = safe_divide((weights * deficits).sum((1, 2)), weight_sums)
        residuals = (weights * (deficits - mean_deficits[:, None, None])).sum(2)
        variance = safe_divide(
            (residuals**2).sum(1) * counts * unseen_fraction, (counts - 1) * weight_sums**2
        )
        is_behind = mean_deficits > ELIMINATION_Z * np.sqrt(variance) + 1e-9
        is_behind &= counts >= 0.75 * MIN_PROMPTS
        is_behind[leaders] = False
        return {name for name, behind in zip(totals, is_behind, strict=True) if behind}
