"""Paired tests between models, adjusted for the family that they belong to."""

from collections.abc import Iterator, Sequence

import numpy as np

from tiif_ray.metrics.bootstrap import MEAN
from tiif_ray.metrics.estimates import ALPHA, Estimates, Estimator, Statistic
from tiif_ray.metrics.multiple_comparisons import adjust_holm, adjust_max_t
from tiif_ray.metrics.schema import PairedTest, PairedTests
from tiif_ray.metrics.serialization import Document, map_by_scope, to_json_value


def run_paired_tests(
    estimator: Estimator, differences: Sequence[Statistic], untested_count: int = 0
) -> list[PairedTests]:
    """Test each of `differences` in two families: the means, and all lengths and dimensions.

    `untested_count` is the number of models that a race dropped. They stay in the families, because
    the survivors were selected from among them.
    """
    if not differences:
        return []
    index = estimator.index
    estimates = Estimates.stack([difference.estimates for difference in differences])
    in_family = np.zeros(estimates.value.shape[1:], bool)
    in_family[[scope[0] != "groups" for scope in index.scopes], :MEAN] = True
    in_family[0] &= len(index.lengths) > 1  # With one length, its overall is the mean.
    detail_tests = run_holm_tests(estimates[:, in_family], untested_count * int(in_family.sum()))
    mean_tests = run_mean_tests(estimator, differences, untested_count)

    tests = np.empty(estimates.value.shape, object)
    tests[:, in_family] = np.array(detail_tests, object).reshape(len(differences), -1)
    if len(index.lengths) == 1:
        tests[:, 0, 0] = mean_tests
    scope_tests = (map_by_scope(index, rows) for rows in tests.tolist())
    return [
        PairedTests(mean=mean, overall=by_scope.overall, dimensions=by_scope.dimensions)
        for mean, by_scope in zip(mean_tests, scope_tests, strict=True)
    ]


def run_mean_tests(
    estimator: Estimator, differences: Sequence[Statistic], untested_count: int = 0
) -> list[PairedTest | None]:
    """Test the `mean` of each of `differences` as one family, by step-down max-T."""
    means = Estimates.stack([difference.mean for difference in differences])
    p_values = means.compute_p_value()
    rows = np.flatnonzero(~np.isnan(p_values))
    if not rows.size:
        return [None] * len(differences)
    # Untested members have no influence vector, so their errors are independent: Šidák's bound.
    influences = np.zeros((len(rows) + untested_count, len(differences[0].influence)), np.float32)
    influences[: len(rows)] = [differences[row].influence for row in rows.tolist()]
    # Noise in the estimated correlations lowers the maximum, so they shrink by 2 standard errors.
    shrinkage = (1 - 2 / np.sqrt(means.degrees_of_freedom)).clip(0)
    influences[: len(rows)] *= (np.sqrt(shrinkage) / means.standard_error)[rows, None]
    replicates = estimator.sampler.sample(influences, 1 - (influences**2).sum(1))
    adjusted = p_values.copy()
    adjusted[rows], level = adjust_max_t(p_values[rows], replicates)
    return _build_tests(means, p_values, adjusted, level)


def run_holm_tests(differences: Estimates, untested_count: int = 0) -> list[PairedTest | None]:
    """Test all elements of `differences` as one family, and return them in row-major order."""
    p_values = differences.compute_p_value().ravel()
    level = ALPHA / max(int(np.isfinite(p_values).sum()) + untested_count, 1)
    return _build_tests(differences, p_values, adjust_holm(p_values, untested_count), level)


def _build_tests(
    differences: Estimates, p_values: np.ndarray, adjusted: np.ndarray, level: float
) -> list[PairedTest | None]:
    columns = zip(
        to_json_value(differences.value.ravel()),
        to_json_value(differences.compute_difference_interval().reshape(-1, 2)),
        p_values.tolist(),
        adjusted.tolist(),
        to_json_value(differences.compute_detectable_difference(level).ravel()),
        strict=True,
    )
    return [
        None
        if difference is None
        else PairedTest(
            difference=difference,
            interval=interval,
            p=p_value,
            p_adjusted=p_adjusted,
            significant=p_adjusted < ALPHA,
            detectable_difference=detectable,
        )
        for difference, interval, p_value, p_adjusted, detectable in columns
    ]


def iterate_tests(tests: Document) -> Iterator[tuple[str, str, Document | None]]:
    """Yield the scope, length and result of every test in a serialised `PairedTests`."""
    if len(tests["overall"]) > 1:
        yield "overall", "mean", tests["mean"]
    for scope, by_length in [("overall", tests["overall"]), *tests["dimensions"].items()]:
        for length, test in by_length.items():
            yield scope, length, test
