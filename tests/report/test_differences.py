"""`compare` and `agree`."""

import json

import pytest
from scipy.stats import ttest_rel

from tests.support.factories import (
    MINI,
    answer_correctly,
    answer_incorrectly,
    create_random_model,
    create_suite,
    create_suite_results,
    extract_published_verdicts,
    write_verdicts,
)
from tiif_ray import Results
from tiif_ray.metrics.suite_results import NO_JUDGE
from tiif_ray.report.exports import export_results
from tiif_ray.report.terminal.comparison import format_comparison

SMALL = create_suite({"numeracy": 5, "style": 5})


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    def lopsided(item):
        return create_random_model({"text": 0.2, "style": 1}.get(item.prompt.type, 0.73))(item)

    models = {
        "old": create_random_model(0.7),
        "same": create_random_model(0.7, seed=1),
        "worse": create_random_model(0.6),
        "lopsided": lopsided,
        "unfinished": lambda item: {} if str(item) == "style/long/3" else answer_correctly(item),
    }
    return write_verdicts(tmp_path_factory.mktemp("sweep"), MINI, models)


def test_compare_gives_b_minus_a_with_adjusted_p_values(cli, sweep):
    command = cli("compare", sweep, "old", "worse", "--json")
    result = json.loads(command.out)
    low, high = result["mean"]["interval"]
    assert command.code == 0 and low < -0.1 < high < 0
    tests = [t for row in (result["overall"], *result["dimensions"].values()) for t in row.values()]
    best = min(tests, key=lambda test: test["p"])
    assert len(tests) == 20 and best["p_adjusted"] == pytest.approx(20 * best["p"])
    changes = [cell["difference"] for cell in result["changed"]["worse"]]
    assert changes == sorted(changes) and result["changed"]["better"] == []
    first = result["changed"]["worse"][0]
    assert len(first["lost"]) == round(-3 * first["difference"])


@pytest.mark.parametrize(
    ("a", "b", "code", "text"),
    [
        ("old", "same", 0, "do not differ"),
        ("worse", "old", 0, "B is better overall"),
        ("old", "worse", 1, "B is worse overall"),
        ("old", "lopsided", 1, "worse at: text"),
        ("old", "unfinished", 1, "verdicts are missing"),
    ],
)
def test_fail_if_worse_exits_1_on_regression_or_missing_verdict(cli, sweep, a, b, code, text):
    command = cli("compare", sweep, a, b, "--fail-if-worse")
    assert command.code == code and text in " ".join(command.out.split())


def test_compare_uses_shared_prompts_of_partial_models():
    def fail_hard_prompts(item):
        return (answer_incorrectly if item.prompt.index < 2 else answer_correctly)(item)

    models = {
        "complete": fail_hard_prompts,
        "easy only": lambda i: {} if i.prompt.index < 2 else answer_correctly(i),
    }
    results = Results([create_suite_results(SMALL, models)], allow_partial=True)
    assert results.compare("complete", "easy only")["mean"]["difference"] == 0
    assert results.scores["ranking"][0]["tied_with_next"]


def test_compare_suggests_name_for_misspelt_model(cli, sweep):
    command = cli("compare", sweep, "old", "wors")
    assert command.code == 2 and "Did you mean 'worse'?" in command.err


def export_models(directory, models, suite=SMALL):
    export_results(Results([create_suite_results(suite, models)]), "official", str(directory))
    return directory


def create_constant_model(yes):
    return lambda item: {"answers": [yes(item)] * 2}


def test_agree_gives_agreement_and_kappa(cli, tmp_path):
    first = {
        "m": create_constant_model(lambda i: i.prompt.index < 3),
        "n": answer_correctly,
        "only here": answer_incorrectly,
    }
    second = {
        "n": answer_correctly,
        "m": create_constant_model(lambda i: i.prompt.index < 3 - (i.prompt.type == "style")),
    }
    directories = export_models(tmp_path / "a", first), export_models(tmp_path / "b", second)
    result = json.loads(cli("agree", *directories, "--json").out)
    expected_agreement = 0.8 * 0.75 + 0.2 * 0.25
    assert (result["verdicts"], result["agreement"], result["spearman"]) == (80, 0.95, 1)
    assert result["kappa"] == pytest.approx((0.95 - expected_agreement) / (1 - expected_agreement))
    assert [row["agreement"] for row in result["dimensions"].values()] == [1, 0.9]
    assert result["models"]["m"] == {"a": 0.6, "b": 0.5, "verdicts": 40, "agreement": 0.9}
    disputed = [(row["question"], row["only_a_yes"]) for row in result["disputed"]]
    assert disputed == [("Is style 2.0 there?", 2), ("Is style 2.1 there?", 2)]
    assert "Is style 2.0 there?" in cli("agree", *directories).out


def test_agree_excludes_verdicts_on_different_images(cli, tmp_path):
    def create_models(image):
        return {"m": lambda item: answer_correctly(item) | {"image": image(item)}}

    a = export_models(tmp_path / "a", create_models(lambda item: "a.png"))
    b = export_models(
        tmp_path / "b", create_models(lambda item: "a.png" if item.prompt.index else "b.png")
    )
    result = json.loads(cli("agree", a, b, "--json").out)
    assert (result["verdicts"], result["other_images"], result["kappa"]) == (32, 4, None)
    command = cli("agree", a, export_models(tmp_path / "c", create_models(lambda item: "c.png")))
    assert command.code == 2 and "no question about the same image" in command.err


def test_agree_pairs_published_and_testmini_indices(cli, shared_data, tmp_path):
    source, prompts = (
        extract_published_verdicts(shared_data) / "sd3",
        "tiif-bench/data/testmini_prompts",
    )
    cli("export", source, "--suite", shared_data / prompts, "--to", "official", tmp_path)
    result = json.loads(cli("agree", source, tmp_path, "--json").out)
    assert (result["verdicts"], result["agreement"]) == (2 * 1446, 1)


def test_compare_tests_scorers_without_judge():
    ratings = {"a": [20, 30, 25, 22, 28], "b": [23, 31, 29, 24, 33]}
    models = {
        name: lambda item, values=values: {"rating:clip": values[item.prompt.index]}
        for name, values in ratings.items()
    }
    suite = create_suite({"style": 5})
    results = create_suite_results(suite, models, judge=NO_JUDGE, scorers={"clip": "CLIP"})
    comparison = Results([results]).compare("a", "b")
    test = comparison["scorers"]["clip"]
    assert (test["difference"], comparison["complete"]) == (3, True)
    assert test["p"] == pytest.approx(ttest_rel(ratings["b"], ratings["a"]).pvalue)
    assert "+3.000 (+1.037 to +4.963)" in "\n".join(format_comparison(comparison))
    assert Results([results]).compare("a", "a")["scorers"]["clip"]["p"] is None
