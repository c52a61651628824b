"""Inference that holds for a whole sweep: family-wise tests, the best set and the winner's score.

docs/scoring.md gives the references and the simulated error rates.
"""

import numpy as np
from scipy.special import ndtr, ndtri

from tiif_ray.metrics.estimates import ALPHA, Estimates

PRETEST_ALPHA = 0.01
"""The part of ALPHA that the best set spends on discounting clearly inferior competitors."""
PROJECTION_ALPHA = 0.005
"""The part of ALPHA that the winner's bound spends on limiting how far it can fall."""


def adjust_holm(p_values: np.ndarray, untested_count: int = 0) -> np.ndarray:
    """Return Holm's adjusted p-values. NaN is no test; `untested_count` enlarges the family."""
    order = np.argsort(p_values)[: np.count_nonzero(~np.isnan(p_values))]
    factors = np.arange(len(order), 0, -1) + untested_count
    adjusted = p_values.copy()
    adjusted[order] = np.maximum.accumulate(p_values[order] * factors).clip(max=1)
    return adjusted


def adjust_max_t(p_values: np.ndarray, replicates: np.ndarray) -> tuple[np.ndarray, float]:
    """Return step-down max-T adjusted p-values, and the level that the smallest p is tested at.

    `replicates` has a row of standardised errors for each p-value. Further rows are members of the
    family that have no p-value.
    """
    test_count, (family_size, replicate_count) = len(p_values), replicates.shape
    order = np.argsort(p_values, kind="stable")
    magnitudes = abs(replicates[np.r_[order, test_count:family_size]])
    maxima = np.maximum.accumulate(magnitudes[::-1])[::-1][:test_count]
    exceedances = (maxima >= -ndtri(p_values[order] / 2)[:, None]).sum(1)
    # The bounds are exact, and resolve p-values below 1 / replicate_count.
    holm = p_values[order] * (family_size - np.arange(test_count))
    stepwise = np.clip((exceedances + 1) / (replicate_count + 1), p_values[order], holm)
    adjusted = np.empty(test_count)
    adjusted[order] = np.maximum.accumulate(stepwise)
    level = 2 * ndtr(-np.quantile(maxima[0], 1 - ALPHA))
    return adjusted, float(np.clip(level, ALPHA / family_size, ALPHA))


def get_best_set_level(model_count: int) -> float:
    """Return the two-sided level of Bonferroni's one-sided tests of a model against all others."""
    return min(ALPHA, 2 * ALPHA / max(model_count - 1, 1))


def find_best_set(differences: Estimates, replicates: np.ndarray, model_count: int) -> np.ndarray:
    """Return whether each model may be the best, by multiple comparisons with the best.

    `differences` is models × models, column minus row, and `replicates` is models × replicates.
    `model_count` also includes competitors that have no row.
    """
    standard_errors = differences.standard_error
    t_statistics = differences.value / standard_errors
    deficits = differences[np.arange(len(replicates)), t_statistics.argmax(1)]
    p_values = deficits.compute_p_value()
    # A model that the pairwise test does not separate from any other always stays.
    is_member = p_values >= ALPHA
    pretest_margins = deficits.compute_critical_value(2 * PRETEST_ALPHA / max(model_count - 1, 1))
    for row in np.flatnonzero(~is_member & (p_values >= get_best_set_level(model_count))).tolist():
        offsets = np.minimum(t_statistics[row] + pretest_margins[row], 0)
        thresholds = (-ndtri(p_values[row] / 2) - offsets) * standard_errors[row]
        thresholds[row] = np.inf
        level = ALPHA - PRETEST_ALPHA - (model_count - len(replicates)) * p_values[row] / 2
        is_member[row] = _exceeds_level(replicates, row, thresholds.astype(np.float32), level)
    return is_member


def _exceeds_level(replicates: np.ndarray, row: int, thresholds: np.ndarray, level: float) -> bool:
    """Test whether P(any model's error - `row`'s error > its threshold) is at least `level`.

    Stops once the estimate is 4 standard errors from `level`, which saves seconds at 1,000 models.
    """
    exceedances = count = 0
    for block in np.array_split(replicates, 16, axis=1):
        exceedances += int(((block - thresholds[:, None]).max(0) > block[row]).sum())
        count += block.shape[1]
        if (exceedances - level * count) ** 2 > 16 * level * count:
            break
    return exceedances >= level * count


def compute_winner_lower_bound(
    winner: Estimates, margins: np.ndarray, covariances: np.ndarray, model_count: int
) -> float:
    """Return a lower confidence bound on a score, given that it is the highest of `model_count`.

    `margins` and `covariances` are the winner's lead over, and covariance with, each competitor.
    This is the hybrid bound of Andrews, Kitagawa and McCloskey, with Wilson's variance function.
    It gets all of ALPHA, because the upper bound rarely fails after a close selection.
    """
    score = float(winner.value.clip(0, 1))
    # Moving the winner's score moves each competitor by regression. It wins within [low, high].
    slopes = 1 - covariances / max(float(winner.variance), 1e-300)
    crossings = score - margins / np.where(abs(slopes) > 1e-9, slopes, np.nan)
    low = crossings[slopes > 1e-9].max(initial=-np.inf)
    high = crossings[slopes < -1e-9].min(initial=np.inf)
    projection = -ndtri(PROJECTION_ALPHA / model_count)
    level = (ALPHA - PROJECTION_ALPHA) / (1 - PROJECTION_ALPHA)
    inflation = float(winner.compute_critical_value() / -ndtri(ALPHA / 2))

    def is_rejected(true_score: float) -> bool:
        error = inflation * np.sqrt(true_score * (1 - true_score) / winner.binomial_size)
        z_low, z, z_high = ((bound - true_score) / error for bound in (low, score, high))
        z_high = min(z_high, projection)
        return z >= projection or ndtr(-z) - ndtr(-z_high) < level * (ndtr(-z_low) - ndtr(-z_high))

    lower, upper = 0.0, score
    while upper - lower > 1e-9:  # Importing scipy.optimize would double the time of `score`.
        middle = (lower + upper) / 2
        lower, upper = (middle, upper) if is_rejected(middle) else (lower, middle)
    return lower
