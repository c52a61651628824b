import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.selection import average_trials, create_estimator, sample_totals, simulate_pair
from tests.support.factories import MINI, create_suite, load_published_results
from tiif_ray.metrics.bootstrap import MEAN
from tiif_ray.metrics.estimates import Estimates, Estimator
from tiif_ray.metrics.power import estimate_detectable_difference
from tiif_ray.metrics.suite_index import SuiteIndex
from tiif_ray.metrics.totals import ScoreTotals
from tiif_ray.suites.items import Items


def test_intervals_cover_true_scores_of_simulated_models():
    rates = average_trials(simulate_pair, 500)
    assert all(0.92 <= rate <= 0.98 for rate in rates.values()), rates


def test_intervals_cover_scores_of_resampled_published_verdicts(shared_data):
    (scorer,) = load_published_results(shared_data).suite_scorers.values()
    estimator, prompt_types = scorer.estimator, scorer.index.prompt_type
    order, counts = np.argsort(prompt_types, kind="stable"), np.bincount(prompt_types)
    rng, is_covered = np.random.default_rng(0), []
    for model in scorer.scores.ranking * 50:
        rows = order[(counts.cumsum() - counts)[prompt_types] + rng.integers(counts[prompt_types])]
        totals = ScoreTotals(*(a[rows] for a in vars(scorer.get_totals(model.model)).values()))
        low, high = estimator.estimate_scores(totals).mean.compute_score_interval()
        is_covered.append(low <= model.score <= high)
    assert 0.93 <= np.mean(is_covered) <= 0.97


def test_variance_equals_that_of_stratified_mean():
    index = SuiteIndex(Items(MINI))
    correct_counts = np.random.default_rng(0).integers(0, 4, index.cell_mask.shape)
    totals = ScoreTotals(correct_counts, np.full_like(correct_counts, 3), ~index.cell_mask)
    variance = Estimator(index).estimate_scores(totals).estimates.variance
    row = index.scopes.index(("dimensions", "relation+reasoning"))
    strata = [
        correct_counts[index.prompt_type == prompt_type].mean(1) / 3
        for prompt_type in np.flatnonzero(index.scope_mask[row])
    ]
    expected = sum(stats.sem(values) ** 2 for values in strata) / len(strata) ** 2
    assert variance[row, MEAN] == pytest.approx(expected)


@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.integers(0, 99))
def test_influence_reproduces_variance_with_singletons_and_partial_cells(counts, seed):
    prompt_counts = dict(zip(("numeracy", "negation", "comparison", "differentiation"), counts))  # noqa: B905
    index, rng = SuiteIndex(Items(create_suite(prompt_counts))), np.random.default_rng(seed)
    denominator = 4.0 * (rng.random(index.cell_mask.shape) < 0.8)
    denominator[[0, -1]] = 4
    totals = ScoreTotals(rng.integers(0, denominator + 1), denominator, ~index.cell_mask)
    statistic = Estimator(index).estimate_scores(totals)
    assert statistic.influence @ statistic.influence == pytest.approx(statistic.mean.variance)


@given(st.floats(0, 0.3), st.floats(1, 500))
def test_p_value_follows_students_t_and_agrees_with_interval(difference, degrees_of_freedom):
    estimate = Estimates(*map(np.array, (difference, 0.05**2, 100, degrees_of_freedom)))
    p_value = estimate.compute_p_value()
    assert p_value == pytest.approx(2 * stats.t.sf(difference / 0.05, degrees_of_freedom))
    assert (p_value < 0.05) == (estimate.compute_difference_interval()[0] > 0)


def test_detectable_difference_is_found_with_80_percent_power():
    estimator, rng = create_estimator("testmini"), np.random.default_rng(0)

    def sample_difference(true_difference):
        true_scores = 0.6 + true_difference * np.array([-0.5, 0.5])
        return estimator.estimate_difference(sample_totals(estimator.index, true_scores, rng)).mean

    detectable = np.mean(
        [sample_difference(0).compute_detectable_difference(0.05) for _ in range(30)]
    )
    power = np.mean([sample_difference(detectable).compute_p_value() < 0.05 for _ in range(400)])
    assert 0.74 < power < 0.86


def test_predicted_detectable_difference_follows_sweep_size():
    def predict(prompt_count=100, samples=1, model_count=2, questions=2):
        items = Items(create_suite({"style": prompt_count}, questions), samples)
        return estimate_detectable_difference(items, model_count)

    assert predict(400) == pytest.approx(predict() / 2, rel=0.02)
    assert predict(400) < predict(samples=4) < predict() < predict(model_count=40)
    assert predict(model_count=1) is predict(questions=0) is None
