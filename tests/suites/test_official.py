import json
import shutil
from collections import Counter

import pytest

from tests.support.suite_layouts import write_lines, write_official_files
from tiif_ray.errors import InputError
from tiif_ray.suites.loader import load_suite
from tiif_ray.suites.official import COUNTS, REPAIR_NOTE
from tiif_ray.suites.suite import Question
from tiif_ray.suites.targets import find_missing_targets


@pytest.fixture(scope="module")
def benchmark_directory(shared_data):
    return shared_data / "tiif-bench"


@pytest.fixture(scope="module")
def full_suite(benchmark_directory):
    return load_suite(str(benchmark_directory / "data/test_prompts"))


def select_prompts(suite, prompt_type):
    return [prompt for prompt in suite.prompts if prompt.type == prompt_type]


def read_comparison_rows(data):
    lines = (data / "test_eval_prompts/comparison_eval_prompts.jsonl").read_text().splitlines()
    return [[q.strip() for q in json.loads(line)["yn_question_list"]] for line in lines]


def get_comparison_questions(suite):
    return [[q.text for q in prompt.questions] for prompt in select_prompts(suite, "comparison")]


@pytest.mark.parametrize(("split", "questions"), [("test", 12_160), ("testmini", 1446)])
def test_load_suite_reads_all_published_prompts_and_questions(
    benchmark_directory, split, questions
):
    suite = load_suite(str(benchmark_directory / f"data/{split}_prompts"))
    assert suite.name == f"tiif:{split}"
    assert Counter(prompt.type for prompt in suite.prompts) == COUNTS[split]
    assert sum(len(prompt.questions) for prompt in suite.prompts) == questions


def test_load_suite_repairs_published_comparison_rows(benchmark_directory, full_suite):
    order = json.loads((benchmark_directory / "expected/comparison-rows.json").read_text())[
        "question_row"
    ]
    rows = read_comparison_rows(benchmark_directory / "data")
    assert get_comparison_questions(full_suite) == [rows[row] for row in order]
    assert REPAIR_NOTE in full_suite.notes


@pytest.mark.parametrize("file", ["test_prompts/comparison", "test_eval_prompts/comparison_eval"])
def test_load_suite_does_not_repair_modified_comparison_files(benchmark_directory, tmp_path, file):
    data = shutil.copytree(
        benchmark_directory / "data", tmp_path / "data", copy_function=shutil.copyfile
    )
    path = data / f"{file}_prompts.jsonl"
    path.write_text(path.read_text().replace(" the ", " a ", 1))
    suite = load_suite(str(data / "test_prompts"))

    assert get_comparison_questions(suite) == read_comparison_rows(data)
    assert REPAIR_NOTE not in suite.notes
    assert suite.name == "test_prompts"


def test_targets_match_published_text_prompts(benchmark_directory, full_suite):
    expected = json.loads((benchmark_directory / "expected/text-targets.json").read_text())
    prompts = select_prompts(full_suite, "text")
    assert [list(prompt.targets) for prompt in prompts] == [row["words"] for row in expected]
    missing = [find_missing_targets(prompt, "long") for prompt in prompts]
    assert missing == [row["missing_from_long"] for row in expected]
    assert "52 of the 300" in full_suite.notes[-1]


def test_load_suite_accepts_windows_and_macos_files(tmp_path):
    paths = write_official_files(tmp_path)
    expected = load_suite(str(tmp_path / "own_prompts"))
    for path in paths:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
        path.with_name(f"._{path.name}").write_bytes(b"\x00\x05")

    assert load_suite(f"{tmp_path}/own_prompts/") == expected
    assert [prompt.index for prompt in expected.prompts] == [0, 1, 2]
    assert expected.prompts[2].questions == (Question("Are there lamps?"),)


@pytest.mark.parametrize(
    ("file", "old", "new", "expected_detail"),
    [
        (0, 'kites"}', "kites", r"numeracy_prompts.jsonl: line 2: not JSON"),
        (0, '"two kites"', '" "', r"line 2: short_description: is missing or blank"),
        (0, "numeracy", "style", r"line 1: type: 'style' in the file of 'numeracy'"),
        (1, '"YES "', '"maybe"', r"eval_prompts.jsonl: line 1: the answer 'maybe'"),
        (1, '"YES "', '"yes", "no"', r"line 1: yn_answer_list: give one answer for each"),
        (1, "\n", "\n{}\n", r"has 3 rows, and .*numeracy_eval_prompts.jsonl has 4"),
    ],
)
def test_load_suite_names_invalid_official_row(tmp_path, file, old, new, expected_detail):
    path = write_official_files(tmp_path)[file]
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(InputError, match=expected_detail):
        load_suite(str(tmp_path / "own_prompts"))


def test_load_suite_reports_type_with_one_file(tmp_path):
    write_official_files(tmp_path)
    prompts, question_file = write_official_files(tmp_path, "style")
    question_file.rename(tmp_path / "aside")
    with pytest.raises(InputError, match=r"style_eval_prompts\.jsonl: missing"):
        load_suite(str(tmp_path / "own_prompts"))
    (tmp_path / "aside").rename(question_file)
    prompts.unlink()
    assert "style_eval_prompts.jsonl" in load_suite(str(tmp_path / "own_prompts")).notes[0]


def test_load_suite_suggests_prompts_directory(tmp_path):
    prompts, _ = write_official_files(tmp_path / "data")
    with pytest.raises(InputError, match=r"such as .*data/own_prompts"):
        load_suite(str(tmp_path))
    with pytest.raises(InputError, match="<split>_prompts"):
        load_suite(str(prompts))


def test_export_round_trips_starter_suite(cli, tmp_path):
    assert cli("suite", "export", "starter", tmp_path).err == ""
    assert load_suite(str(tmp_path / "custom_prompts")).prompts == load_suite("starter").prompts


def test_export_reports_unsupported_features_and_rejects_mixed_suites(cli, tmp_path):
    row = {"short": "a sign", "questions": ["A sign?"], "targets": ["STOP"], "index": 3}
    suite = write_lines(tmp_path / "own.jsonl", [row])
    assert "numbering or OCR targets" in cli("suite", "export", suite, tmp_path).err
    second_export = cli("suite", "export", "starter", tmp_path)
    assert second_export.code == 2
    assert "general_eval_prompts.jsonl" in second_export.err
