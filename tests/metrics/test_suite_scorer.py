import json
from dataclasses import replace
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.factories import (
    MINI,
    answer_correctly,
    answer_incorrectly,
    compute_scores,
    create_prompt,
    create_random_model,
    create_suite,
    create_suite_results,
)
from tiif_ray import Results
from tiif_ray.metrics.model_totals import ModelTotals
from tiif_ray.metrics.suite_index import SuiteIndex
from tiif_ray.metrics.suite_results import NO_JUDGE, SanityCheckResults
from tiif_ray.metrics.suite_scorer import load_model_totals
from tiif_ray.suites.items import Items
from tiif_ray.suites.suite import Question, Suite
from tiif_ray.suites.taxonomy import TYPES, get_dimension

SMALL = create_suite({"numeracy": 3, "negation": 2, "style": 4})
NULL = {"short": None, "long": None}


def replace_row(name, create_row=answer_correctly, **row):
    return lambda item: row if str(item) == name else create_row(item)


@given(
    st.dictionaries(
        st.sampled_from([*list(TYPES)[::5], "logos", "attribute"]),
        st.lists(st.integers(1, 4), min_size=1, max_size=3),
        min_size=1,
    ),
    st.integers(1, 2),
    st.integers(0, 99),
)
def test_scores_follow_formulas_and_lie_within_intervals(shape, samples, seed):
    suite = Suite("made", tuple(create_prompt(k, *p) for k in shape for p in enumerate(shape[k])))
    create_row = create_random_model(seed / 99, seed)
    model = compute_scores(suite, {"m": create_row}, samples=samples)["models"]["m"]
    json.dumps(model, allow_nan=False)
    for length in suite.lengths:
        pooled = {prompt_type: [] for prompt_type in shape}
        for item in Items(suite, samples).rows:
            pooled[item.prompt.type] += create_row(item)["answers"] * (item.length == length)
        dimensions = {}
        for prompt_type, answers in pooled.items():
            assert model["types"][prompt_type][length] == pytest.approx(fmean(answers))
            dimensions.setdefault(get_dimension(prompt_type), []).append(fmean(answers))
        assert model["overall"][length] == pytest.approx(fmean(map(fmean, dimensions.values())))
        intervals = model["intervals"]
        pairs = [(model["overall"], intervals["overall"])]
        pairs += [
            (model[k][n], intervals[k][n]) for k in ("groups", "dimensions") for n in model[k]
        ]
        for value, interval in pairs:
            low, high = interval[length]
            assert 0 <= low <= value[length] <= high <= 1
            assert high - low > 0.01


def test_groups_are_flat_means_of_types():
    suite = create_suite({"color+2d": 1, "color+3d": 1, "style": 1})
    model = compute_scores(
        suite,
        {"m": lambda i: (answer_incorrectly if i.prompt.type == "style" else answer_correctly)(i)},
    )
    assert model["models"]["m"]["groups"] == {"advanced": pytest.approx(dict.fromkeys(NULL, 2 / 3))}
    assert model["models"]["m"]["overall"]["short"] == 0.5


def test_scores_count_expected_no_and_repeated_questions():
    questions = [Question("A cat?"), Question("A cat?"), Question("A dog?", expected=False)]
    suite = Suite("made", (create_prompt("negation", 0, questions),))
    document = compute_scores(suite, {"agrees": lambda item: {"answers": [True] * 3}})
    assert document["models"]["agrees"]["overall"]["short"] == pytest.approx(2 / 3)


def test_missing_verdict_nulls_only_dependent_scores():
    results = Results(
        [create_suite_results(SMALL, {"m": replace_row("negation/long/1", failure="timed out")})]
    )
    model = results.scores["models"]["m"]
    half = {"short": 1, "long": None}
    assert model["overall"] == model["groups"]["basic"] == model["types"]["negation"] == half
    assert model["types"]["numeracy"] == model["dimensions"]["style"] == {"short": 1, "long": 1}
    assert model["intervals"]["overall"]["long"] is model["length_gap"] is None
    assert model["missing"]["failures"] == {"negation/long/1": "timed out"}
    assert "negation/long/1" in model["caveats"][0]
    assert (results.complete, results.scores["ranking"], model["images"]) == (False, [], 17)


def test_missing_sample_nulls_scores():
    model = compute_scores(SMALL, {"m": replace_row("style/short/0#1")}, samples=2)["models"]["m"]
    assert model["overall"] == {"short": None, "long": 1}


def test_partial_scores_average_existing_verdicts():
    models = {
        "m": replace_row("negation/long/1"),
        "complete": answer_incorrectly,
        "empty": lambda item: {},
    }
    models = compute_scores(SMALL, models, allow_partial=True)["models"]
    assert (models["m"]["overall"]["long"], models["m"]["partial"]) == (1, True)
    assert not models["m"]["complete"] and not models["complete"]["partial"]
    assert models["empty"]["overall"] == NULL


def test_refusal_is_incorrect_even_where_no_is_expected():
    questions = [Question("A dog?", expected=False)]
    suite = Suite("made", (create_prompt("text", 0, questions, targets=("hi",)),))
    create_row = replace_row(
        "text/long/0", lambda i: answer_correctly(i) | {"lines": ["hi"]}, refusal="moderation"
    )
    model = compute_scores(suite, {"m": create_row}, ocr="an engine")["models"]["m"]
    assert (model["complete"], model["refusals"]) == (True, 1)
    assert model["overall"] == model["ocr"]["recall"] == {"short": 1, "long": 0}
    assert model["ocr"]["gned"] == {"short": 0, "long": 1}


def test_missing_ocr_or_scorer_result_nulls_its_metric():
    suite = Suite("made", tuple(create_prompt("text", n, targets=("hi",)) for n in range(2)))

    def create_row(item):
        results = {"lines": [], "rating:clip": 0.25 + item.prompt.index}
        return answer_correctly(item) | ({} if str(item) == "text/long/1" else results)

    model = compute_scores(suite, {"m": create_row}, ocr="an engine", scorers={"clip": "CLIP"})[
        "models"
    ]["m"]
    assert model["ocr"]["gned"] == {"short": 1, "long": None}
    assert model["scorers"]["clip"] == {"short": 0.75, "long": None}
    assert (model["complete"], model["overall"]["long"]) == (False, 1)


def test_soft_score_is_mean_probability_of_correct_answer():
    suite = Suite(
        "made", (create_prompt("style", 0, [Question("A?"), Question("B?", expected=False)]),)
    )
    models = {
        "probabilities": lambda i: answer_correctly(i) | {"p_yes": [0.75, 0.125]},
        "text": answer_correctly,
    }
    models = compute_scores(suite, models)["models"]
    assert models["probabilities"]["soft"]["overall"]["short"] == (0.75 + 0.875) / 2
    assert models["text"]["soft"] is None


def test_truncation_is_counted_in_prompts_per_encoder():
    def create_row(item):
        encoders = ["clip", "t5"][: item.prompt.index] if item.length == "long" else []
        return answer_correctly(item) | {"truncated": encoders}

    model = compute_scores(create_suite({"style": 3}), {"m": create_row}, samples=2)["models"]["m"]
    assert model["truncated"] == {
        "prompts": {"short": 0, "long": 2},
        "encoders": {"clip": {"short": 0, "long": 2}, "t5": {"short": 0, "long": 1}},
    }


def test_dropped_model_has_estimate_but_no_score():
    models = {
        "best": answer_correctly,
        "slow": lambda i: create_random_model(0.4)(i) if i.prompt.index < 4 else {},
    }
    suite_results = create_suite_results(
        MINI, models, infos={"slow": {"dropped_after_prompt_count": 156}}, baseline="best"
    )
    results = Results([suite_results], allow_partial=True)
    slow = results.scores["models"]["slow"]
    low, high = slow["dropped"]["estimate"]["mean"]["interval"]
    assert low < 0.4 < high
    assert slow["overall"] == slow["types"]["color+2d"] == NULL
    assert slow["versus_baseline"]["mean"] is None
    assert [row["model"] for row in results.scores["ranking"]] == ["best"]
    assert results.complete and not slow["complete"]


def test_ranking_tests_adjacent_models():
    models = {
        "c": create_random_model(0.4),
        "a": create_random_model(0.8),
        "b": create_random_model(0.798),
        "d": create_random_model(0.4),
    }
    ranking = compute_scores(MINI, models)["ranking"]
    assert [row["rank"] for row in ranking] == [1, 2, 3, 3]
    assert [row["tied_with_next"] for row in ranking] == [True, False, True, None]


def test_length_gap_is_paired():
    weaker = create_random_model(lambda item: 0.8 if item.length == "short" else 0.6)
    models = compute_scores(MINI, {"weaker": weaker, "same": answer_correctly})["models"]
    low, high = models["weaker"]["length_gap"]["interval"]
    assert 0 < low < 0.2 < high
    assert models["weaker"]["length_gap"]["p_adjusted"] == 2 * models["weaker"]["length_gap"]["p"]
    low, high = models["same"]["length_gap"]["interval"]
    assert low < models["same"]["length_gap"]["difference"] == 0 < high


def test_baseline_gives_differences_for_other_models():
    models = {"base": create_random_model(0.5), "tuned": create_random_model(0.7)}
    models = compute_scores(MINI, models, baseline="base")["models"]
    test = models["tuned"]["versus_baseline"]["dimensions"]["text"]["long"]
    text = {name: model["dimensions"]["text"]["long"] for name, model in models.items()}
    assert test["difference"] == pytest.approx(text["tuned"] - text["base"])
    assert models["tuned"]["versus_baseline"]["mean"]["significant"]
    assert models["base"]["versus_baseline"] is None


def test_repeated_sample_does_not_narrow_interval():
    def create_row(item):
        return (answer_correctly if item.prompt.index % 3 else answer_incorrectly)(item)

    one, four = (compute_scores(MINI, {"m": create_row}, samples=n)["models"]["m"] for n in (1, 4))
    assert one["intervals"]["overall"]["short"] == pytest.approx(
        four["intervals"]["overall"]["short"]
    )


def test_one_prompt_types_are_pooled_within_dimension():
    prompt_types = [
        prompt_type for prompt_type in TYPES if TYPES[prompt_type] == "attribute+relation"
    ]

    def get_interval_width(accuracy):
        suite = create_suite(dict.fromkeys(prompt_types, 1), questions=100)
        model = compute_scores(suite, {"m": create_random_model(accuracy)})["models"]["m"]
        low, high = model["intervals"]["overall"]["short"]
        return high - low

    assert (
        get_interval_width(0.5)
        < 0.2
        < 0.5
        < get_interval_width(lambda item: prompt_types.index(item.prompt.type) % 2)
    )


@pytest.mark.parametrize(
    ("controls", "create_row", "text"),
    [
        (SanityCheckResults(blank_image_yes_rate=0.12), answer_correctly, "12%"),
        (SanityCheckResults(judge_passed=False), answer_correctly, "never"),
        (SanityCheckResults(), answer_incorrectly, "never"),
        (SanityCheckResults(ocr_passed=False), answer_correctly, "OCR"),
        (
            SanityCheckResults(),
            lambda item: answer_correctly(item) | {"mass": [0.1, 0.9]},
            "50%",
        ),
    ],
)
def test_notes_report_unreliable_judge_or_ocr(controls, create_row, text):
    (note,) = compute_scores(SMALL, {"m": create_row}, sanity_checks=controls)["notes"]
    assert text in note


def test_suites_are_ranked_separately_and_compared():
    def create_results(name, accuracies):
        models = {
            f"m{n}": create_random_model(accuracy, n) for n, accuracy in enumerate(accuracies)
        }
        return create_suite_results(Suite(name, MINI.prompts), models)

    results = Results(
        [create_results("wide", [0.2, 0.5, 0.8]), create_results("reversed", [0.9, 0.501, 0.3])]
    )
    comparison = results.scores["comparison"]
    assert comparison["ranks"]["m0"] == {"wide": 3, "reversed": 1}
    assert comparison["correlations"] == [
        {"suites": ["wide", "reversed"], "models": 3, "spearman": -1}
    ]
    assert comparison["separated"]["wide"] == {"pairs": 3, "separated": 3, "share": 1}


def test_separated_pair_count_agrees_with_compare():
    models = {f"m{n}": create_random_model(0.5 + n / 50, n) for n in range(5)}
    results = Results(
        [create_suite_results(MINI, models), create_suite_results(MINI, models, judge="another")]
    )
    single = Results(results.suites[:1])
    separated_count = sum(
        single.compare(a, b)["mean"]["significant"] for a in models for b in models if a < b
    )
    assert 0 < separated_count < 10
    assert [row["separated"] for row in results.scores["comparison"]["separated"].values()] == [
        separated_count
    ] * 2


def test_unranked_model_is_outside_ranking_tests_and_completeness():
    models = {"base": answer_incorrectly, "stale": answer_correctly, "lost": lambda item: {}}
    infos = {name: {"unranked": "its settings changed."} for name in ("stale", "lost")}
    scores = compute_scores(SMALL, models, infos=infos, baseline="base")
    assert [row["model"] for row in scores["ranking"]] == ["base"]
    assert scores["complete"]
    assert scores["models"]["stale"]["mean"]["score"] == 1
    assert scores["models"]["stale"]["versus_baseline"] is None


def test_scorer_only_results_are_complete_without_verdicts():
    models = {"m": lambda item: {"rating:clip": 0.25}}
    scores = compute_scores(SMALL, models, judge=NO_JUDGE, scorers={"clip": "CLIP"})
    model = scores["models"]["m"]
    assert (scores["complete"], scores["ranking"], model["caveats"]) == (True, [], [])
    assert (model["images"], model["scorers"]["clip"]["long"]) == (18, 0.25)


@pytest.mark.parametrize("allow_partial", [False, True])
def test_serialized_totals_give_same_scores_without_item_results(allow_partial):
    def create_row(item):
        row = {"p_yes": [0.3, 0.9], "truncated": ["clip"], "rating:clip": item.prompt.index / 7}
        return create_random_model(0.6)(item) | row

    models = {"a": create_row, "b": replace_row("style/long/1", create_row, failure="timed out")}
    results = create_suite_results(SMALL, models, scorers={"clip": "CLIP"}, baseline="a")
    index = SuiteIndex(results.items)
    cache = {m.name: load_model_totals(index, results, m).to_bytes() for m in results.models}
    cached = replace(
        results, read_item_results=None, read_totals=lambda m: ModelTotals.from_bytes(cache[m.name])
    )
    expected = Results([results], allow_partial=allow_partial).scores
    assert Results([cached], allow_partial=allow_partial).scores == expected
