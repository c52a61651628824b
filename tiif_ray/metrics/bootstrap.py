"""The sampling distribution of scores over prompts, stratified by type and paired by prompt.

A score is a weighted sum of type scores, so its error is a weighted sum of per-prompt residuals,
and a paired difference has the differences of those residuals. With leave-one-out residuals, the
variance is the stratified jackknife's, and needs no replicates. They are sampled only for the joint
distribution of several models' scores.
"""

from functools import cached_property

import numpy as np

from tiif_ray.metrics.rules import RULES
from tiif_ray.metrics.suite_index import SuiteIndex
from tiif_ray.metrics.totals import safe_divide

REPLICATE_COUNT = 2000
SEED = 0
MAX_VARIANCE = 0.25
"""The largest variance of a value between 0 and 1."""
MEAN, GAP = -2, -1
"""Estimates have a column for each length, then one for their mean and one for short minus long."""


def _compute_type_weights(index: SuiteIndex, prompt_counts: np.ndarray) -> np.ndarray:
    """Return lengths × scopes × types weights, given types × lengths `prompt_counts`."""
    is_included = index.scope_mask * (prompt_counts.T > 0)[:, None, :]
    weights = is_included / np.maximum(is_included.sum(2, keepdims=True), 1)
    dimension_weights = weights[:, -len(index.dimensions) :].sum(1)
    overall = prompt_counts.T if RULES[index.suite.rule].pooled else dimension_weights
    weights[:, 0] = np.nan_to_num(safe_divide(overall, overall.sum(1, keepdims=True)))
    return weights


class Bootstrap:
    """The strata and weights for one `cell_mask`, shared by all models with those cells.

    The einsum indices are l and m for lengths, s for scopes, t for types and c for columns.
    """

    def __init__(self, index: SuiteIndex, cell_mask: np.ndarray) -> None:
        self._index, self._cell_mask = index, cell_mask
        lengths = index.lengths
        gap = np.array([(length == "short") - (length == "long") for length in lengths])
        gap *= {"short", "long"} <= set(lengths)
        self._contrasts = np.c_[np.eye(len(lengths)), np.full(len(lengths), 1 / len(lengths)), gap]
        counts = index.sum_by_type(cell_mask)
        self._weights = _compute_type_weights(index, counts)
        self._is_empty = self._weights.sum(2).T == 0
        self.overall_weights = self._weights[:, 0].T[index.prompt_type]
        """For each cell, the weight of its type in its length's overall score."""
        self._residual_scale = 1 - 1 / np.maximum(counts, 1)[index.prompt_type]
        self._is_singleton = cell_mask & (counts[index.prompt_type] == 1)

        # A stratum is a type, except that the one-prompt types of a dimension share a stratum.
        self._is_used = cell_mask.sum(1) > 0
        type_sizes = index.sum_by_type(self._is_used[:, None])[:, 0]
        labels = np.where(type_sizes == 1, -1 - index.type_dimension, np.arange(len(type_sizes)))
        _, type_stratum = np.unique(labels, return_inverse=True)
        self._prompt_stratum = type_stratum[index.prompt_type]
        self._stratum_types = np.eye(type_stratum.max() + 1)[type_stratum].T
        sizes = self._stratum_types @ type_sizes
        self._centering = (sizes > 1) / np.maximum(sizes, 1)
        self._stratum_scale = np.maximum(sizes, 1) / np.maximum(sizes - 1, 1)
        self._type_scale = self._stratum_scale[type_stratum]

        # A dimension's only prompt has no residual, so it is assigned MAX_VARIANCE.
        dimension_counts = index.scope_mask[-len(index.dimensions) :] @ counts
        is_only_prompt = (
            cell_mask & (dimension_counts[index.type_dimension] == 1)[index.prompt_type]
        )
        shares = cell_mask / np.maximum(counts[index.prompt_type], 1)
        magnitudes = abs(self._contrasts)

        def sum_squared_weights(mask: np.ndarray) -> np.ndarray:
            moments = self._compute_moments(shares * mask)
            products = np.einsum("lst,mst,tlm->tslm", self._weights, self._weights, moments)
            return np.einsum("tslm,lc,mc->tsc", products, magnitudes, magnitudes)

        self._assumed_variance = MAX_VARIANCE * sum_squared_weights(is_only_prompt).sum(0)
        squared_weights = sum_squared_weights(cell_mask).sum(0)
        total_weights = self._weights.sum(2).T @ magnitudes
        self.effective_size = safe_divide(total_weights**2, squared_weights)
        """Scopes × columns: the equivalent number of equally weighted prompts (Kish)."""
        by_stratum = np.tensordot(self._stratum_types, sum_squared_weights(~is_only_prompt), 1)
        variance_of_variance = np.tensordot(1 / np.maximum(sizes - 1, 1), by_stratum**2, 1)
        self.degrees_of_freedom = np.clip(
            squared_weights**2 / np.maximum(variance_of_variance, 1e-300), 1, 1e6
        )
        """Scopes × columns, by Satterthwaite's approximation."""

    def combine_types(self, type_scores: np.ndarray) -> np.ndarray:
        """Return scopes × columns scores, NaN wherever a contributing type's score is NaN."""
        is_nan = np.isnan(type_scores)
        values = np.einsum("lst,tl->sl", self._weights, np.where(is_nan, 0, type_scores))
        is_unknown = (np.einsum("lst,tl->sl", self._weights, is_nan) > 0) | self._is_empty
        is_used = self._contrasts != 0
        return np.where(is_unknown @ is_used | ~is_used.any(0), np.nan, values @ self._contrasts)

    def compute_errors(
        self, type_scores: np.ndarray, residuals: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the scopes × columns variances, and each prompt's influence on the mean overall.

        `residuals` has each cell's leave-one-out effect on its type's score. The inner product of
        two influence vectors is the covariance of their scores.
        """
        index, weights = self._index, self._weights
        residuals = residuals * self._residual_scale
        if self._is_singleton.any():
            type_scores = np.nan_to_num(type_scores)
            dimension_scores = np.einsum(
                "lst,tl->sl", weights[:, -len(index.dimensions) :], type_scores
            )
            deviations = type_scores - dimension_scores[index.type_dimension]
            residuals = np.where(self._is_singleton, deviations[index.prompt_type], residuals)
        moments = self._compute_moments(residuals) * self._type_scale[:, None, None]
        sums = (weights * index.sum_by_type(residuals).T[:, None]) @ self._stratum_types.T
        covariance = np.einsum("lst,mst,tlm->slm", weights, weights, moments) - np.einsum(
            "lsg,msg,g->slm", sums, sums, self._centering * self._stratum_scale
        )
        variance = (covariance @ self._contrasts * self._contrasts).sum(1).clip(0)

        strata = self._prompt_stratum
        terms = (residuals * self.overall_weights) @ self._contrasts[:, MEAN]
        stratum_means = self._contrasts[:, MEAN] @ sums[:, 0] * self._centering
        influence = (terms - stratum_means[strata]) * np.sqrt(self._stratum_scale)[strata]
        return variance + self._assumed_variance, influence * self._is_used

    def _compute_moments(self, cell_values: np.ndarray) -> np.ndarray:
        """Return types × lengths × lengths sums of products over each type's prompts."""
        columns = np.ascontiguousarray(cell_values.T)
        products = (columns[:, None] * columns).reshape(-1, len(cell_values))
        return self._index.sum_by_type(products.T).reshape(-1, len(columns), len(columns))


class ReplicateSampler:
    """A Gaussian multiplier bootstrap: all models share one seeded weight for each prompt."""

    def __init__(self, index: SuiteIndex) -> None:
        self._index = index

    def sample(self, influences: np.ndarray, independent_variances: np.ndarray) -> np.ndarray:
        """Return rows × REPLICATE_COUNT errors, given rows × prompts `influences`.

        `independent_variances` is the part of each row's variance that no prompt accounts for.
        """
        replicates = influences.astype(np.float32) @ self._multipliers
        noise = np.random.default_rng(SEED + 1).standard_normal(replicates.shape, np.float32)
        return (
            replicates + np.sqrt(independent_variances.clip(0), dtype=np.float32)[:, None] * noise
        )

    @cached_property
    def _multipliers(self) -> np.ndarray:
        prompts = self._index.suite.prompts
        # Assigned in order of type name, so that the order of the suite's files has no effect.
        ranks = np.argsort([prompt.type for prompt in prompts], kind="stable").argsort()
        rng = np.random.default_rng(SEED)
        return rng.standard_normal((len(prompts), REPLICATE_COUNT), np.float32)[ranks]
