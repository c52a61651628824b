import pytest

from tests.support.factories import compute_scores, create_prompt
from tiif_ray.metrics.rules import RULES, score_images
from tiif_ray.records import JudgeResult
from tiif_ray.suites.suite import Question, Suite


def score_rows(rule, rows):
    """Each row is a prompt's type, its questions, and its item results."""
    prompts = [
        create_prompt(prompt_type, n, questions, ["short"], meta=row.get("meta", {}))
        for n, (prompt_type, questions, row) in enumerate(rows)
    ]
    suite = Suite("made", tuple(prompts), rule)
    document = compute_scores(suite, {"m": lambda item: rows[item.prompt.index][2]})
    assert "approximation" in document["notes"][0]
    return document["models"]["m"]


def test_all_or_nothing_weights_types_equally():
    rows = [
        ("numeracy", 2, {"answers": [True, False]}),
        ("numeracy", 1, {"answers": [True]}),
        ("numeracy", 1, {"refusal": "moderation"}),
        ("colors", 3, {"answers": [True] * 3}),
    ]
    model = score_rows("all-or-nothing", rows)
    assert model["overall"]["short"] == pytest.approx((1 / 3 + 1) / 2)
    assert (list(model["dimensions"]), model["groups"]) == (["numeracy", "colors"], {})


def test_vqascore_is_unnormalized_and_averages_prompts_and_skills():
    def row(p_yes, *skills):
        return {"answers": [True], "p_yes": [p_yes], "mass": [0.5], "meta": {"skills": skills}}

    rows = [
        ("basic", 1, row(1, "a")),
        ("basic", 1, row(0.5, "b")),
        ("hard", 1, row(0.75, "a", "b")),
    ]
    rows.append(("basic", 1, row(0.5)))
    model = score_rows("vqascore", rows)
    assert model["overall"]["short"] == pytest.approx(2.75 / 8)
    assert model["skills"] == {"a": {"short": 0.4375}, "b": {"short": 0.3125}}


def test_product_multiplies_normalized_probabilities():
    row = {"answers": [True, False], "p_yes": [0.75, 0.25], "mass": [0.5, 0.5]}
    assert score_rows("product", [("color", 2, row)])["overall"]["short"] == 0.1875


@pytest.mark.parametrize(
    ("parents", "answers", "score"),
    [
        ([(), (0,), (1,), ()], [False, True, True, True], 1 / 4),
        ([(), (), (0, 1), ()], [True, False, True, True], 2 / 4),
        # The grandchild comes first, and is scored before its parent is zeroed.
        ([(1,), (2,), (), ()], [True, True, False, True], 2 / 4),
    ],
)
def test_dependencies_zero_children_of_incorrect_parent_in_one_pass(parents, answers, score):
    questions = [Question(f"Q{n}?", parents=indices) for n, indices in enumerate(parents)]
    rows = [("dpg", 1, {"answers": [True]}), ("dpg", questions, {"answers": answers})]
    assert score_rows("dependencies", rows)["overall"]["short"] == (1 + score) / 2


@pytest.mark.parametrize("rule", RULES)
def test_score_images_matches_suite_scores(rule):
    questions = [Question("A?"), Question("B?", expected=False), Question("C?", parents=(1,))]
    row = {"answers": (True, True, True), "p_yes": (0.75, 0.625, 1.0), "mass": (0.5, 1.0, 1.0)}
    suite = Suite("made", (create_prompt("style", 0, questions, ["short"]),), rule)
    model = compute_scores(suite, {"m": lambda item: row})["models"]["m"]
    results = [JudgeResult(method="probabilities", **row), JudgeResult((True,), "text")]
    assert score_images(rule, [questions, questions[:1]], results) == [
        pytest.approx((model["overall"]["short"], model["soft"]["overall"]["short"])),
        (1, None),
    ]
