import json
import random
import shutil
from dataclasses import replace

import pytest

from tests.support.suite_layouts import write_lines, write_official_files
from tiif_ray.errors import InputError
from tiif_ray.suites.loader import load_suite
from tiif_ray.suites.validation import check_suite, validate_suite


def make_row(text, *questions, **fields):
    return {"short": text, "long": f"Here is {text}", "questions": list(questions), **fields}


VALID_ROWS = [
    make_row("three red foxes", "Is there a fox?", {"text": "Is there a piano?", "answer": "no"}),
    make_row("a piano in the rain", "Is there a piano?", "Is it raining?"),
]


def test_check_accepts_valid_suites(cli, tmp_path):
    for suite in ("starter", write_lines(tmp_path / "own.jsonl", VALID_ROWS)):
        result = cli("suite", "check", suite)
        assert result.code == 0
        assert "no faults found" in result.out


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            make_row("Three red foxes.", "Is a fox red?"),
            "general/2: its short prompt repeats general/0",
        ),
        (make_row("a bus", "Is there a bus?", "is there a bus"), "asks 'is there a bus' again"),
        (make_row("a bus", "A bus?", {"text": "A bus?", "answer": "no"}), "the opposite answer"),
        (make_row("a bus", "Is there a piano in the image?"), "fit general/1 and not their own"),
        (
            make_row("a bus", "A bus?", "Is the bus a bus?", "Is a fox there?"),
            "does with general/0",
        ),
        (make_row("STOP", "STOP?", targets=["STOP"], long="STOPP"), "the long prompt lacks 'STOP'"),
        (make_row("a sign", "A sign?", type="text"), "OCR"),
        (make_row("a bus", "A bus?", type="Shape + Color"), "'shape+color'"),
        ({"short": "a bus", "questions": ["A bus?"]}, "has no long prompt"),
    ],
)
def test_check_finds_each_issue_type(cli, tmp_path, row, message):
    result = cli(
        "suite", "check", write_lines(tmp_path / "own.jsonl", [*VALID_ROWS, row]), "--json"
    )
    assert result.code == 1
    assert [message in issue["message"] for issue in json.loads(result.out)["faults"]] == [True]


def test_check_lists_all_issues_of_unloadable_suite(cli, tmp_path):
    prompts, _ = write_official_files(tmp_path)
    prompts.write_text(prompts.read_text().replace('frogs"}', "frogs"))
    _, question_file = write_official_files(tmp_path, "style", ("boats", "doors", "hats"))
    question_file.write_text(question_file.read_text().partition("\n")[2])
    result = cli("suite", "check", tmp_path / "own_prompts")

    assert result.code == 1
    assert "numeracy_prompts.jsonl: line 1: not JSON" in result.out
    assert "style_prompts.jsonl has 3 rows" in result.out
    assert "style/0: its questions, such as 'Are there doors?', fit style/1" in result.out
    assert "numeracy/" not in result.out


def test_check_finds_published_misalignment_when_unrepaired(shared_data, tmp_path):
    for name in ("test_prompts/comparison", "test_eval_prompts/comparison_eval"):
        path = tmp_path / f"{name}_prompts.jsonl"
        path.parent.mkdir()
        shutil.copyfile(shared_data / f"tiif-bench/data/{name}_prompts.jsonl", path)
    assert check_suite(str(tmp_path / "test_prompts"))[1] == []

    path.write_text(path.read_text().replace("Is ", "is ", 1))
    issues = check_suite(str(tmp_path / "test_prompts"))[1]
    rows = {int(issue.message.split(":")[0].split("/")[1]) for issue in issues}
    assert rows <= set(range(23, 71))
    assert len(rows) >= 45


def swap_questions(suite, first, second):
    prompts = list(suite.prompts)
    prompts[first] = replace(suite.prompts[first], questions=suite.prompts[second].questions)
    prompts[second] = replace(suite.prompts[second], questions=suite.prompts[first].questions)
    return replace(suite, prompts=tuple(prompts))


@pytest.mark.parametrize("seed", range(10))
def test_validate_suite_names_both_swapped_rows(seed):
    suite = load_suite("starter")
    rows = random.Random(seed).sample(range(len(suite.prompts)), 2)
    with pytest.raises(InputError) as error:
        validate_suite(swap_questions(suite, *rows))
    assert all(f"{suite.prompts[row].id}:" in str(error.value) for row in rows)


def test_validate_suite_accepts_swapped_rows_when_allowed():
    suite = swap_questions(load_suite("starter"), 0, 40)
    with pytest.raises(InputError):
        validate_suite(suite)
    validate_suite(replace(suite, meta={"allow_misplaced_questions": True}))


@pytest.mark.parametrize("split", ["test", "testmini"])
def test_check_finds_no_misplaced_questions_in_published_splits(shared_data, split):
    _, issues = check_suite(str(shared_data / f"tiif-bench/data/{split}_prompts"))
    assert "misplaced questions" not in {issue.kind for issue in issues}
