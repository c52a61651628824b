from collections import Counter
from functools import partial
from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.selection import average_trials, count_images, run_race, simulate_race
from tests.support.factories import (
    MINI,
    answer_correctly,
    answer_incorrectly,
    create_random_model,
    create_suite,
    create_suite_results,
    load_published_results,
)
from tiif_ray.metrics.race import find_eliminated_models, plan_rounds


@given(st.lists(st.integers(1, 60), min_size=1, max_size=5), st.integers(-5, 99))
def test_plan_rounds_grows_stratified_sets_to_whole_suite(counts, seed):
    suite = create_suite({f"type{n}": count for n, count in enumerate(counts)}, questions=1)
    sets = plan_rounds(suite, seed)
    assert sets[-1].tolist() == list(range(sum(counts)))
    assert all(set(a) < set(b) for a, b in pairwise(sets))
    assert [s.tolist() for s in sets] == [s.tolist() for s in plan_rounds(suite, seed)]
    for selected in sets:
        counts_by_type = Counter(suite.prompts[position].type for position in selected)
        for n, count in enumerate(counts):
            assert abs(counts_by_type[f"type{n}"] - count * len(selected) / sum(counts)) < len(
                counts
            )


def find_eliminated(models, keep=1, round_index=0):
    results = create_suite_results(MINI, models)
    outcomes = {model.name: results.read_item_results(model) for model in results.models}
    return find_eliminated_models(results.items, plan_rounds(MINI, 0)[round_index], outcomes, keep)


def test_race_drops_only_models_significantly_behind_last_kept():
    models = {
        "a": create_random_model(0.9),
        "twin": create_random_model(0.9),
        "b": create_random_model(0.6),
        "c": answer_incorrectly,
    }
    assert find_eliminated(models) == find_eliminated(models, keep=2) == {"b", "c"}
    assert find_eliminated(models, keep=3) == {"c"}
    assert find_eliminated(models, keep=4) == find_eliminated(models, round_index=-1) == set()


def test_race_ignores_model_with_few_verdicts():
    def restrict_to_style(model):
        return lambda item: model(item) if item.prompt.type == "style" else {}

    models = {
        "lucky": restrict_to_style(answer_correctly),
        "unlucky": restrict_to_style(answer_incorrectly),
        "none": lambda item: {},
    }
    assert find_eliminated(
        models | {"good": create_random_model(0.6), "bad": create_random_model(0.1)}
    ) == {"bad"}


def test_race_finds_best_published_model_with_quarter_of_images(shared_data):
    (scorer,) = load_published_results(shared_data).suite_scorers.values()
    totals = [scorer.get_totals(row.model) for row in scorer.scores.ranking]
    races = [run_race(scorer.index, totals, keep=1, seed=seed)[0] for seed in range(200)]
    image_counts = [count_images(scorer.index, len(totals), dropped) for dropped in races]
    assert len(totals) == 20
    assert np.mean([0 not in dropped for dropped in races]) >= 0.98
    assert np.mean(image_counts) <= 0.25 * 20 * 554


def test_race_saves_images_on_close_checkpoints():
    rates = average_trials(partial(simulate_race, "testmini"), 50)
    assert rates["same winner"] >= 0.8
    assert rates["image fraction"] <= 0.5
