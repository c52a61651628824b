"""Scores and paired differences, with their 95% confidence intervals and p-values."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any, Self

import numpy as np
from scipy.special import stdtr, stdtrit

from tiif_ray.metrics.bootstrap import MEAN, Bootstrap, ReplicateSampler
from tiif_ray.metrics.suite_index import SuiteIndex
from tiif_ray.metrics.totals import ScoreTotals, safe_divide

ALPHA = 0.05
POWER = 0.8
MIN_VARIANCE = 1e-12
"""A smaller variance is floating-point error: every prompt has the same residual."""


@dataclass(frozen=True)
class Estimates:
    """Arrays of one shape, usually scopes × columns. NaN marks an undefined estimate."""

    value: np.ndarray
    variance: np.ndarray
    effective_size: np.ndarray
    degrees_of_freedom: np.ndarray

    def __getitem__(self, key: Any) -> Self:
        return type(self)(*(getattr(self, field.name)[key] for field in fields(self)))

    @classmethod
    def stack(cls, estimates: Sequence["Estimates"]) -> Self:
        return cls(
            *(np.array([getattr(e, field.name) for e in estimates]) for field in fields(cls))
        )

    @property
    def standard_error(self) -> np.ndarray:
        """Of a difference. If n prompts all agree, 3/n of others may not (the rule of three)."""
        has_variance = self.variance > MIN_VARIANCE
        return np.where(has_variance, np.sqrt(self.variance), 1.5 / self.effective_size)

    @property
    def binomial_size(self) -> np.ndarray:
        """The number of Bernoulli trials with this score's variance, else `effective_size`."""
        bernoulli_variance = self.value * (1 - self.value)
        has_variance = (self.variance > MIN_VARIANCE) & (bernoulli_variance > MIN_VARIANCE)
        size = safe_divide(bernoulli_variance, self.variance)
        return np.where(has_variance, size, self.effective_size).clip(1)

    def compute_critical_value(self, alpha: np.ndarray | float = ALPHA) -> np.ndarray:
        """Return the two-sided critical value of Student's t."""
        return -stdtrit(self.degrees_of_freedom, alpha / 2)

    def compute_score_interval(self) -> np.ndarray:
        """Return Wilson's interval at `binomial_size`, which lies within [0, 1]."""
        value = self.value.clip(0, 1)
        t2_over_n = self.compute_critical_value() ** 2 / self.binomial_size
        margin = np.sqrt(t2_over_n * value * (1 - value) + t2_over_n**2 / 4)
        low, high = ((value + t2_over_n / 2 + sign * margin) / (1 + t2_over_n) for sign in (-1, 1))
        return np.stack([low.clip(0, value), high.clip(value, 1)], -1)

    def compute_difference_interval(self) -> np.ndarray:
        margin = self.compute_critical_value() * self.standard_error
        return np.stack([self.value - margin, self.value + margin], -1).clip(-1, 1)

    def compute_p_value(self) -> np.ndarray:
        """Return the two-sided p-value of a difference, which agrees with its interval."""
        return 2 * stdtr(self.degrees_of_freedom, -abs(self.value) / self.standard_error)

    def compute_detectable_difference(self, alpha: np.ndarray | float) -> np.ndarray:
        """Return the true difference that a two-sided test at level `alpha` finds with POWER."""
        multiplier = self.compute_critical_value(alpha) + stdtrit(self.degrees_of_freedom, POWER)
        return (multiplier * self.standard_error).clip(max=1)


@dataclass(frozen=True)
class Statistic:
    """A model's scores, or a difference between models."""

    type_scores: np.ndarray
    estimates: Estimates
    influence: np.ndarray
    """Each prompt's contribution to the error of `mean`."""

    @property
    def mean(self) -> Estimates:
        """Overall, averaged over the lengths: the estimate that models are ranked by."""
        return self.estimates[0, MEAN]


class Estimator:
    def __init__(self, index: SuiteIndex) -> None:
        self.index = index
        self.sampler = ReplicateSampler(index)
        shape = index.cell_mask.shape
        self._get_cached_bootstrap = lru_cache(maxsize=16)(
            lambda mask: Bootstrap(index, np.frombuffer(mask, bool).reshape(shape))
        )

    def get_bootstrap(self, cell_mask: np.ndarray) -> Bootstrap:
        return self._get_cached_bootstrap(cell_mask.tobytes())

    def estimate_scores(self, totals: ScoreTotals) -> Statistic:
        return self._estimate_contrast([(1, totals)])

    def estimate_difference(self, *pairs: tuple[ScoreTotals, ScoreTotals]) -> Statistic:
        """Estimate second minus first, averaged over `pairs`, on the cells that all models have."""
        weights = -1 / len(pairs), 1 / len(pairs)
        return self._estimate_contrast(
            [term for pair in pairs for term in zip(weights, pair, strict=True)]
        )

    def _estimate_contrast(self, terms: Sequence[tuple[float, ScoreTotals]]) -> Statistic:
        index = self.index
        cell_mask = np.all([totals.cell_mask for _, totals in terms], 0)
        bootstrap = self.get_bootstrap(cell_mask)
        type_scores, residuals = np.zeros(()), np.zeros(())
        for weight, totals in terms:
            numerator, denominator = totals.numerator * cell_mask, totals.denominator * cell_mask
            type_denominators = index.sum_by_type(denominator)
            is_known = type_denominators > 0
            scores = index.sum_by_type(numerator) / np.where(is_known, type_denominators, np.inf)
            deviations = numerator - scores.take(index.prompt_type, 0) * denominator
            # The change in the type's score when the cell is left out. Dividing by the whole
            # type's denominator would understate the variance where question counts differ.
            remainders = type_denominators.take(index.prompt_type, 0) - denominator
            residuals = residuals + weight * deviations / np.where(
                remainders > 0, remainders, np.inf
            )
            if totals.missing.any():
                is_known &= index.sum_by_type(totals.missing) == 0
            type_scores = type_scores + weight * np.where(is_known, scores, np.nan)
        variance, influence = bootstrap.compute_errors(type_scores, residuals)
        estimates = Estimates(
            bootstrap.combine_types(type_scores),
            variance,
            bootstrap.effective_size,
            bootstrap.degrees_of_freedom,
        )
        return Statistic(type_scores, estimates, influence)


def estimate_pairwise_differences(statistics: Sequence[Statistic]) -> Estimates:
    """Return models × models differences in `mean`, column minus row, of complete models."""
    means = Estimates.stack([statistic.mean for statistic in statistics])
    influences = np.array([statistic.influence for statistic in statistics])
    covariance = influences @ influences.T
    observed_variance = covariance.diagonal()
    assumed_variance = means.variance[0] - observed_variance[0]
    variance = observed_variance + observed_variance[:, None] - 2 * covariance + assumed_variance
    return Estimates(
        means.value - means.value[:, None],
        variance.clip(0),
        np.broadcast_to(means.effective_size[0], variance.shape),
        np.broadcast_to(means.degrees_of_freedom[0], variance.shape),
    )
