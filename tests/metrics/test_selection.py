"""Statistics of a whole sweep. `python -m benchmarks.selection` measures their rates precisely."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.selection import CURVES, average_trials, simulate_nightly, simulate_sweep
from tests.support.factories import (
    MINI,
    answer_correctly,
    compute_scores,
    create_random_model,
    create_suite,
    create_suite_results,
)
from tiif_ray import InputError, Results
from tiif_ray.metrics.baselines import find_baseline_models, set_baseline
from tiif_ray.metrics.confirmation import select_finalists
from tiif_ray.metrics.multiple_comparisons import adjust_holm, adjust_max_t

SUITE = create_suite({"numeracy": 60, "style": 60}, questions=4)


@pytest.mark.parametrize("keep", [0, pytest.param(3, marks=pytest.mark.slow)])
def test_equal_checkpoints_keep_nominal_error_rates(keep):
    rates = average_trials(partial(simulate_sweep, CURVES["equal"], keep=keep), 120)
    assert rates["any significant"] <= 0.09 < 0.15 < rates["any unadjusted p < 0.05"]
    assert rates["any dimension significant"] <= 0.09
    assert rates["winner covered, unadjusted"] < 0.8 < 0.9 < rates["winner covered"] < 1
    assert rates["true best in best set"] >= 0.92


@pytest.mark.slow
@pytest.mark.parametrize("curve", ["rising by 27", "one ahead by 3", "8 points apart"])
def test_winner_interval_covers_true_score(curve):
    rates = average_trials(partial(simulate_sweep, CURVES[curve]), 400)
    assert 0.93 <= rates["winner covered"] <= 0.975
    assert rates["true best in best set"] >= 0.95


def test_best_set_is_smaller_than_bonferronis_on_correlated_checkpoints():
    rates = average_trials(partial(simulate_sweep, CURVES["rising by 5"], correlation=0.9), 40)
    assert rates["best set size"] < rates["Bonferroni set size"] - 1
    assert rates["true best in best set"] >= 0.95


@pytest.mark.slow
def test_nightly_job_has_low_regret_at_eighth_of_images():
    rates = average_trials(partial(simulate_nightly, CURVES["plateau"]), 60)
    assert rates["image fraction"] < 1 / 8
    assert rates["regret"] < min(0.3, rates["regret, race only"])


def test_adjust_holm_steps_down_and_skips_nan():
    p_values = np.array([0.04, np.nan, 0.01, 0.03])
    np.testing.assert_allclose(adjust_holm(p_values), [0.06, np.nan, 0.03, 0.06])
    np.testing.assert_allclose(adjust_holm(p_values, 2), [0.12, np.nan, 0.05, 0.12])


def test_adjust_max_t_ranges_from_unadjusted_to_sidak():
    replicates, p_values = np.random.default_rng(0).normal(size=(10, 20_000)), np.full(10, 0.02)
    assert adjust_max_t(p_values, replicates[[0] * 10])[0] == pytest.approx(0.02, abs=0.003)
    assert adjust_max_t(p_values, replicates)[0] == pytest.approx(1 - 0.98**10, abs=0.01)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=4), st.integers(1, 6), st.integers(0, 99))
def test_sweep_statistics_are_consistent_on_tiny_suites(accuracies, prompt_count, seed):
    models = {f"m{n}": create_random_model(p, seed + n % 3) for n, p in enumerate(accuracies)}
    scores = compute_scores(create_suite({"style": prompt_count}), models, baseline="m0")
    json.dumps(scores, allow_nan=False)
    first, winner = scores["ranking"][0], scores["winner"]
    unadjusted = scores["models"][first["model"]]["mean"]["interval"]
    assert 0 <= first["interval"][0] <= unadjusted[0] and first["interval"][1] == unadjusted[1]
    assert winner["best_set"] == [
        row["model"] for row in scores["ranking"] if row["tied_with_best"]
    ]
    assert all(row["tied_with_best"] for row in scores["ranking"] if row["rank"] == 1)
    for name in list(models)[1:]:
        test = scores["models"][name]["versus_baseline"]["mean"]
        assert test["p"] <= test["p_adjusted"] <= 1


@pytest.mark.parametrize("accuracy", np.arange(0.6, 0.72, 0.02))
def test_two_model_best_set_and_baseline_agree_with_compare(accuracy):
    models = {"a": create_random_model(0.6), "b": create_random_model(accuracy, 1)}
    results = Results([create_suite_results(SUITE, models, baseline="a")])
    test = results.compare("a", "b")["mean"]
    assert results.scores["models"]["b"]["versus_baseline"]["mean"] == test
    assert test["p_adjusted"] == test["p"]
    assert results.scores["ranking"][1]["tied_with_best"] != test["significant"]


def test_race_dropped_models_stay_in_best_set_and_test_family():
    def truncate(model):
        return lambda item: model(item) if item.prompt.index < 8 else {}

    models = {"base": create_random_model(0.6), "best": create_random_model(0.66, 1)}
    dropped = {"close": create_random_model(0.6, 2), "far": create_random_model(0.1, 3)}
    scores = compute_scores(
        SUITE,
        models | {name: truncate(model) for name, model in dropped.items()},
        infos={name: {"dropped_after_prompt_count": 16} for name in dropped},
        baseline="base",
    )
    test = scores["models"]["best"]["versus_baseline"]["mean"]
    assert scores["winner"]["candidate_count"] == 4
    assert set(scores["winner"]["best_set"]) & set(dropped) == {"close"}
    assert test["p_adjusted"] > 2 * test["p"]


def create_grid_results(**fields):
    """Guidance 7 adds 20 points to every model, EMA adds 10, and training adds nothing."""
    infos = {f"base/guidance={g}": {"entry": "base", "axes": {"guidance": g}} for g in (3, 7)} | {
        f"run/step-{step}/guidance={g},weights={w}": {
            "entry": "run",
            "axes": {"guidance": g, "weights": w},
        }
        for step in (1, 2)
        for g in (3, 7)
        for w in ("raw", "ema")
    }
    infos |= {"fixed": {"axes": {}}, "other": {"axes": {}}}
    for name, info in infos.items():
        guidance = info["axes"].get("guidance", 7 if name == "fixed" else 5)
        info["details"] = {"settings": {"guidance_scale": guidance}}
    models = {
        name: create_random_model(0.4 + 0.2 * ("=7" in name) + 0.1 * ("ema" in name), seed)
        for seed, name in enumerate(infos)
    }
    return create_suite_results(SUITE, models, infos=infos, **fields)


def test_grid_baseline_is_paired_point_by_point():
    scores = Results([create_grid_results(baseline="base")]).scores
    tests = {name: model["versus_baseline"] for name, model in scores["models"].items()}
    assert scores["baseline_models"] == ["base/guidance=3", "base/guidance=7"]
    for guidance in (3, 7):
        test = tests[f"run/step-2/guidance={guidance},weights=raw"]
        assert test["baseline"] == f"base/guidance={guidance}"
        assert not test["mean"]["significant"]
    assert tests["fixed"]["baseline"] == "base/guidance=7"
    assert tests["base/guidance=7"] is tests["other"] is None
    assert scores["models"]["other"]["caveats"]


def test_named_grid_point_is_baseline_of_all_models():
    models = Results([create_grid_results(baseline="base/guidance=3")]).scores["models"]
    assert models["base/guidance=7"]["versus_baseline"]["mean"]["significant"]
    assert models["other"]["versus_baseline"]["baseline"] == "base/guidance=3"


def test_set_baseline_accepts_checkpoint_and_rejects_unknown_name():
    results = create_grid_results()
    assert len(find_baseline_models(results.models, "run/step-1")) == 4
    assert set_baseline(results, "run/step-1").baseline == "run/step-1"
    with pytest.raises(InputError, match="'base'"):
        set_baseline(results, "bsae")


def test_axis_effects_recover_true_effects():
    effects = Results([create_grid_results()]).scores["axis_effects"]
    keys = ("entry", "axis", "value", "reference", "pair_count")
    assert [tuple(effect[key] for key in keys) for effect in effects] == [
        ("base", "guidance", 7, 3, 1),
        ("run", "guidance", 7, 3, 4),
        ("run", "weights", "ema", "raw", 4),
    ]
    for effect, true_effect in zip(effects, (0.2, 0.2, 0.1), strict=True):
        assert effect["significant"] and effect["interval"][0] < true_effect < effect["interval"][1]
    assert effects[1]["detectable_difference"] < 0.6 * effects[0]["detectable_difference"]


def test_select_finalists_returns_best_models_and_their_baselines():
    finalists = select_finalists(create_grid_results(baseline="base"), 2)
    assert set(finalists[:2]) == {f"run/step-{n}/guidance=7,weights=ema" for n in (1, 2)}
    assert finalists[2:] == ["base/guidance=7"]


def test_confirmation_is_scored_separately_and_counts_for_completeness():
    def create_results(accuracies):
        return create_suite_results(
            MINI, {n: create_random_model(p) for n, p in accuracies.items()}
        )

    selection = create_results({"a": 0.72, "b": 0.7, "c": 0.3})
    scores = Results([replace(selection, confirmation=create_results({"a": 0.6, "b": 0.7}))]).scores
    assert scores["confirmation"].keys() == scores.keys()
    assert (scores["winner"]["model"], scores["confirmation"]["winner"]["model"]) == ("a", "b")
    assert scores["confirmation"]["headline"][0] in scores["headline"][0]
    unfinished = create_suite_results(MINI, {"a": lambda item: {}})
    assert (
        scores["complete"] and not Results([replace(selection, confirmation=unfinished)]).complete
    )


def test_headline_gives_confirmed_score_of_single_finalist():
    selection = create_suite_results(
        SUITE, {n: create_random_model(0.5, len(n)) for n in ("a", "bb")}
    )
    confirmation = create_suite_results(SUITE, {"a": answer_correctly})
    assert "100.0" in Results([replace(selection, confirmation=confirmation)]).scores["headline"][0]
