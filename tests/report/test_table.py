import re

from tests.support.factories import (
    MINI,
    answer_correctly,
    create_prompt,
    create_random_model,
    create_suite,
    create_suite_results,
)
from tiif_ray import Results
from tiif_ray.metrics.suite_results import NO_JUDGE, SanityCheckResults
from tiif_ray.report.terminal.scores import print_scores
from tiif_ray.suites.suite import Suite
from tiif_ray.suites.taxonomy import DIMENSIONS

NINE = create_suite({prompt_types[0]: 3 for prompt_types in DIMENSIONS.values()})


def capture_scores(capsys, *suites, **fields):
    print_scores(Results(suites, **fields))
    return capsys.readouterr().out


def test_print_scores_fits_forty_long_names_in_80_columns(capsys):
    def create_model(n):
        return lambda i: (
            create_random_model(n / 40)(i) | {"p_yes": [0.5] * 2, "truncated": ["clip"]}
        )

    names = [f"sana-1.5/{'guidance_scale=3.5/' * (n % 2)}step-{n}000" for n in range(40)]
    results = create_suite_results(
        NINE, {name: create_model(n) for n, name in enumerate(names)}, baseline=names[0]
    )
    text = capture_scores(capsys, results)
    assert max(map(len, text.splitlines())) <= 80
    assert all(text.split().count(name) >= 4 for name in names)


def test_print_scores_shows_each_dimension_at_each_length(capsys):
    results = create_suite_results(NINE, {"m": create_random_model(0.6)})
    rows = [
        line.split()[1:]
        for line in capture_scores(capsys, results).splitlines()
        if line.startswith("m ")
    ]
    dimensions = Results([results]).scores["models"]["m"]["dimensions"]
    assert rows == [
        [f"{100 * dimensions[d][n]:.1f}" for d in DIMENSIONS] for n in ("short", "long")
    ]


def test_print_scores_shows_markers_and_caveats(capsys):
    models = {
        "refusing": lambda item: (
            answer_correctly(item) if item.prompt.index else {"refusal": "moderation"}
        ),
        "long": lambda item: (
            answer_correctly(item) | {"truncated": ["clip"] * (item.length == "long")}
        ),
        "late": lambda item: answer_correctly(item) if item.prompt.index else {},
        "slow": lambda item: {} if item.prompt.index else answer_correctly(item),
        "broken": lambda item: {},
    }
    infos = {
        "long": {"rewritten": True},
        "slow": {"dropped_after_prompt_count": 9},
        "broken": {"failure": "NaN"},
    }
    results = create_suite_results(
        NINE, models, infos=infos, sanity_checks=SanityCheckResults(blank_image_yes_rate=0.25)
    )
    text = " ".join(capture_scores(capsys, results, allow_partial=True).split())
    for expected in (
        *(
            "refusing: Refused 18",
            "long (rewritten)",
            "27 long prompts by clip",
            "100.0 100.0 27",
            "late (partial)",
        ),
        *("slow (dropped) - - -", "after 9 prompts", "broken: Failed: NaN", "yes to 25%"),
        *("made, judged by a judge (per-question)", "tied with the best"),
    ):
        assert expected in text


def test_print_scores_handles_custom_and_several_suites(capsys):
    custom = Suite(
        "custom", tuple(create_prompt(f"a-long-type-{n}", 0, 2, ["plain"]) for n in range(12))
    )
    models = {"a": create_random_model(0.9), "b": create_random_model(0.2)}
    text = capture_scores(
        capsys, create_suite_results(custom, models), create_suite_results(NINE, models)
    )
    assert max(map(len, text.splitlines())) <= 80
    assert "a-long-type-11" in text and "Rank correlation of (1) and (2): 1.00" in text


def test_print_scores_shows_skill_table(capsys):
    custom = Suite(
        "custom", (create_prompt("basic", 0, 1, ["short"], meta={"skills": ["counting"]}),)
    )
    text = " ".join(
        capture_scores(capsys, create_suite_results(custom, {"m": answer_correctly})).split()
    )
    assert "skills, short counting m 100.0" in text


def test_print_scores_strips_control_characters(capsys):
    results = create_suite_results(
        NINE, {"[red]<i>\x1b[2J": answer_correctly, "b": answer_correctly}
    )
    text = capture_scores(capsys, results)
    assert "[red]<i> [2J" in text and "\x1b" not in text


def test_print_scores_marks_best_set_instead_of_adjacent_ties(capsys):
    models = {f"m{n}": create_random_model(0.4 + n / 60, n) for n in range(20)}
    results = create_suite_results(MINI, models)
    marked = re.findall(r"(?m)^ ?\d+~ (\w+)", capture_scores(capsys, results))
    assert marked == Results([results]).scores["winner"]["best_set"]
    assert 1 < len(marked) < 8


def test_print_scores_marks_unranked_and_corrected_models(capsys):
    models = {"stale": answer_correctly, "fixed": create_random_model(0.5)}
    infos = {"stale": {"unranked": "its settings changed."}, "fixed": {"corrected": 3}}
    text = capture_scores(capsys, create_suite_results(NINE, models, infos=infos))
    assert re.search(r"(?m)^1  fixed \(corrected\) .*\n   stale \(unranked\) +100\.0", text)
    assert "its settings changed" in text


def test_print_scores_shows_only_scorers_without_judge(capsys):
    models = {"m": lambda item: {"rating:clip": 0.25}}
    results = create_suite_results(NINE, models, judge=NO_JUDGE, scorers={"clip": "CLIP"})
    text = capture_scores(capsys, results)
    assert re.search(r"m +0\.250 +0\.250", text)
    assert not re.search("overall|percent|missing", text, re.IGNORECASE)


def test_print_scores_shows_confirmation_before_selection(capsys):
    def create_results(accuracies, **fields):
        models = {name: create_random_model(accuracy) for name, accuracy in accuracies.items()}
        return create_suite_results(MINI, models, **fields)

    confirmation = create_results({"a": 0.6, "b": 0.7})
    results = create_results({"a": 0.71, "b": 0.7, "c": 0.2}, confirmation=confirmation)
    assert re.findall(r"(?m)^\d[~ ] (\w)", capture_scores(capsys, results)) == list("baabc")
