"""The official scripts' numbers, from the same verdicts."""

import json
import shutil

import pytest

from tests.support.factories import extract_published_verdicts, load_published_results
from tiif_ray import gned, load_results, ocr_recall
from tiif_ray.metrics.power import estimate_detectable_difference

DIMENSION_NAMES = {"Text Generation": "text", "Style Control": "style", "Complex": "designer"}
INCOMPLETE = {"GPT-4o", "DALLE3", "FluxPro", "MidJourney_v6_0429", "MidJourney_v7_0429"}


@pytest.fixture
def expected(shared_data):
    return json.loads((shared_data / "tiif-bench/expected/scores-qwenvl.json").read_text())[
        "models"
    ]


@pytest.fixture
def prompts(shared_data):
    return shared_data / "tiif-bench/data"


def test_scores_of_25_models_match_official_scripts(cli, shared_data, expected):
    models = json.loads(
        cli("score", extract_published_verdicts(shared_data), "--allow-partial", "--json").out
    )
    models = models["models"]
    assert models.keys() == expected.keys()
    for name, official in expected.items():
        actual = models[name]
        assert actual["images"] == official["images"]
        assert actual["partial"] == (name in INCOMPLETE) != actual["complete"]
        assert actual["overall"] == pytest.approx(official["overall"], abs=1e-4)
        for group, values in official["groups"].items():
            group = group.replace("real_world", "designer")
            assert actual["groups"][group] == pytest.approx(values, abs=1e-4)
        for dimension, values in official["dimensions"].items():
            dimension = DIMENSION_NAMES.get(dimension, dimension.lower())
            assert actual["dimensions"][dimension] == pytest.approx(values, abs=1e-4)
        for prompt_type, values in actual["types"].items():
            cells = official["types"].get(prompt_type, {})
            accuracy = {length: (cells.get(length) or {}).get("accuracy") for length in values}
            assert values == pytest.approx(accuracy, abs=1e-4)


def test_incomplete_models_have_null_scores_and_list_missing_items(shared_data, expected):
    scores = load_published_results(shared_data).scores
    assert scores["suite"] == "tiif:testmini"
    assert {row["model"] for row in scores["ranking"]} == expected.keys() - INCOMPLETE
    for name in INCOMPLETE:
        model, missing_items = scores["models"][name], expected[name]["missing"]
        assert set(model["missing"]["items"]) == {
            "/".join(map(str, item)) for item in missing_items
        }
        null = {(t, n) for t, row in model["types"].items() for n in row if row[n] is None}
        assert null == {(prompt_type, length) for prompt_type, length, _ in missing_items}
        assert model["overall"] == model["intervals"]["overall"] == {"short": None, "long": None}
    assert scores["models"]["GPT-4o"]["dimensions"]["text"]["short"] == pytest.approx(205 / 221)


def test_single_model_missing_whole_dimensions_is_incomplete(cli, shared_data):
    outcome = cli("score", extract_published_verdicts(shared_data) / "FluxPro", "--json")
    model = json.loads(outcome.out)["models"]["FluxPro"]
    assert (outcome.code, model["images"], model["expected_images"]) == (1, 415, 554)


def test_published_indices_map_to_testmini(shared_data, prompts):
    directory = extract_published_verdicts(shared_data) / "sd3"
    named = load_results(directory, suite=prompts / "testmini_prompts").scores["models"]["sd3"]
    assert named["complete"]
    assert named["types"] == load_published_results(shared_data).scores["models"]["sd3"]["types"]


def test_published_verdicts_are_incomplete_on_test(shared_data, prompts):
    directory = extract_published_verdicts(shared_data) / "sd3"
    model = load_results(directory, suite=prompts / "test_prompts").scores["models"]["sd3"]
    assert (model["images"], model["expected_images"]) == (554, 5076)
    assert model["overall"]["short"] is None


def test_zero_based_verdicts_pair_with_published_ones(shared_data, tmp_path):
    rows = json.loads((shared_data / "tiif-bench/expected/testmini-in-test.json").read_text())
    source = extract_published_verdicts(shared_data) / "sd3"
    shutil.copytree(source, tmp_path / "published")
    for path in source.glob("*/*/*.json"):
        prompt_type, length = path.parts[-3:-1]
        custom = (
            tmp_path
            / "zero-based"
            / prompt_type
            / length
            / f"{rows[prompt_type].index(int(path.stem))}.json"
        )
        custom.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, custom)
    comparison = load_results(tmp_path).compare("published", "zero-based")
    assert comparison["complete"]
    assert comparison["changed"] == {"worse": [], "better": []}


def test_intervals_are_about_three_points(shared_data):
    scores = load_published_results(shared_data).scores
    low, high = scores["models"]["sd35"]["intervals"]["overall"]["short"]
    assert 0.025 < (high - low) / 2 < 0.04
    assert 2 <= sum(row["tied_with_next"] is False for row in scores["ranking"]) <= 5


def test_best_set_of_published_models_excludes_rank_8(shared_data):
    ranking = load_published_results(shared_data).scores["ranking"]
    assert all(row["tied_with_next"] for row in ranking[:7])
    assert [row["rank"] for row in ranking if row["tied_with_best"]] == [1, 2, 3]


def test_predicted_detectable_difference_matches_published_models(shared_data):
    results = load_published_results(shared_data)
    predicted = estimate_detectable_difference(results.suites[0].items, 20)
    assert predicted == pytest.approx(results.scores["winner"]["detectable_difference"], rel=0.1)


def test_gned_and_recall_match_official_cases(shared_data):
    lines = (shared_data / "tiif-bench/expected/gned.jsonl").read_text().split("\n")
    cases = [json.loads(line) for line in lines if line]
    cases = [case for case in cases if case["kind"] not in ("whitespace", "empty_target_word")]
    assert len(cases) == 137
    for case in cases:
        assert gned(case["target"], case["ocr"]) == pytest.approx(case["gned"], abs=1e-12)
        assert ocr_recall(case["target"], case["ocr"]) == pytest.approx(case["recall"], abs=1e-12)
