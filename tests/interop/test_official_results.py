"""Directories of the official scripts' results, with the errors that those scripts ignore."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.support.factories import (
    MINI,
    answer_correctly,
    answer_incorrectly,
    create_prompt,
    create_random_model,
    create_suite,
    write_verdicts,
)
from tiif_ray import InputError, load_results
from tiif_ray.suites.jsonl import dump_suite
from tiif_ray.suites.loader import load_suite
from tiif_ray.suites.suite import Suite

SMALL = Suite(
    "made",
    (
        *create_suite({"numeracy": 3}).prompts,
        *(create_prompt("text", n, targets=("big sale",)) for n in (0, 1)),
    ),
)


@pytest.fixture
def suite_path(tmp_path):
    path = tmp_path / "suite.jsonl"
    path.write_bytes(dump_suite(SMALL))
    return path


@pytest.fixture
def directory(tmp_path):
    return write_verdicts(
        tmp_path / "eval_results", SMALL, {"good": answer_correctly, "bad": answer_incorrectly}
    )


def run_score(cli, *arguments):
    result = cli("score", *arguments, "--json")
    return result.code, json.loads(result.out)["models"], result.err


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_ocr_file(path, rows):
    """Each row is the lines read in the short and long image, or None for nothing."""

    def results(lines):
        return lines and [[[[0, 0]] * 4, [line, 0.9]] for line in lines]

    entries = [
        {
            "image_name": f"{index}.png",
            "short_image_ocr_results": results(short),
            "long_image_ocr_results": results(long),
            **fields,
        }
        for index, (short, long, fields) in rows.items()
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(entries))
    return path


def test_score_accepts_root_model_or_parent_directory(cli, directory, suite_path):
    code, models, _ = run_score(cli, directory, "--suite", suite_path)
    assert (code, models["good"]["overall"]["long"], models["bad"]["overall"]["long"]) == (0, 1, 0)
    assert run_score(cli, directory / "bad", "--suite", suite_path)[1] == {"bad": models["bad"]}
    assert run_score(cli, directory.parent, "--suite", suite_path)[1] == models


def test_score_infers_smallest_covering_split(tmp_path):
    write_verdicts(tmp_path, MINI, {"m": create_random_model(0.5)})
    scores = load_results(tmp_path, judge="gpt-4o").scores
    assert (scores["suite"], scores["judge"]) == ("tiif:testmini", "gpt-4o (official)")
    assert scores["complete"]
    shutil.copy(tmp_path / "m/text/long/0.json", tmp_path / "m/text/long/30.json")
    scores = load_results(tmp_path).scores
    assert (scores["suite"], scores["models"]["m"]["expected_images"]) == ("tiif:test", 5076)


def test_score_rejects_unknown_types_without_suite_or_allow_partial(cli, tmp_path):
    write_verdicts(tmp_path, create_suite({"logos": 2}), {"m": answer_correctly})
    result = cli("score", tmp_path)
    assert result.code == 2 and "'logos'" in result.err and "--suite" in result.err
    assert run_score(cli, tmp_path, "--allow-partial")[1]["m"]["overall"]["short"] == 1


def test_score_detects_image_missing_from_every_model(cli, tmp_path):
    write_verdicts(
        tmp_path, MINI, {"m": lambda i: {} if i.prompt.index == 9 else answer_correctly(i)}
    )
    code, models, _ = run_score(cli, tmp_path)
    assert (code, models["m"]["overall"]["short"]) == (1, None)
    assert "style/short/9" in models["m"]["missing"]["items"]


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:50]), "not complete"),  # kill -9
        (lambda path: path.write_bytes(b""), "not complete"),
        (lambda path: path.write_text("[]"), "structure"),
        (lambda path: path.write_text("{}"), "no key 'questions'"),
        (lambda path: path.write_bytes(b" " * (2 << 20)), "limit"),
        (lambda path: update_json(path, model_pred=["yes"]), "1 answers to 2 questions"),
        (lambda path: update_json(path, model_pred=["yes", "No problem"]), "neither yes nor no"),
        (lambda path: update_json(path, model_pred=["yes", None]), "neither yes nor no"),
        (lambda path: update_json(path, questions=["The next row's?", "And?"]), "other questions"),
    ],
)
def test_invalid_verdict_file_is_missing_item_with_reason(
    cli, directory, suite_path, corrupt, reason
):
    corrupt(directory / "good/numeracy/long/1.json")
    code, models, _ = run_score(cli, directory, "--suite", suite_path)
    assert (code, models["good"]["overall"]) == (1, {"short": 1, "long": None})
    assert reason in models["good"]["missing"]["failures"]["numeracy/long/1"]
    assert models["bad"]["complete"]


def test_model_with_other_questions_is_not_ranked(tmp_path):
    shifted = [
        replace(p, questions=MINI.prompts[n - 1].questions) for n, p in enumerate(MINI.prompts)
    ]
    write_verdicts(tmp_path, MINI, {"a": answer_correctly, "b": answer_incorrectly})
    write_verdicts(tmp_path, Suite("shifted", tuple(shifted)), {"0-shifted": answer_correctly})
    assert [row["model"] for row in load_results(tmp_path).scores["ranking"]] == ["a", "b"]


def test_verdicts_of_another_suite_are_rejected(tmp_path, suite_path):
    write_verdicts(
        tmp_path / "v", create_suite({"numeracy": 3}, questions=3), {"m": answer_correctly}
    )
    with pytest.raises(InputError, match="other questions than those of made"):
        load_results(tmp_path / "v", suite=suite_path)


def test_misaligned_comparison_verdicts_are_scored_against_their_questions(shared_data, tmp_path):
    reference = shared_data / "tiif-bench/data/test_prompts"
    repair = json.loads((shared_data / "tiif-bench/expected/comparison-rows.json").read_text())
    prompts = load_suite(reference).prompts
    rows = [p for p in prompts if p.type == "comparison"]
    as_published = [
        replace(p, questions=rows[repair["question_row"].index(p.index)].questions) for p in rows
    ]
    suite = Suite("test", (*as_published, *(p for p in prompts if p.type == "numeracy")))
    scores = load_results(
        write_verdicts(tmp_path, suite, {"m": answer_correctly}), suite=reference
    ).scores
    assert scores["models"]["m"]["types"]["comparison"] == {"short": 1, "long": 1}
    assert ["against those questions" in note for note in scores["notes"]] == [True]


def test_verdict_file_variants_score_like_clean_files(cli, directory, suite_path):
    clean = run_score(cli, directory, "--suite", suite_path)
    length_directory = directory / "good/numeracy/short"
    update_json(
        length_directory / "0.json", model_pred=["YES ", " Yes"], gt_answers=["yes\n", "YES"]
    )
    text = (length_directory / "1.json").read_text()
    (length_directory / "1.json").write_bytes(
        b"\xef\xbb\xbf" + text.replace("\n", "\r\n\r\n").encode()
    )
    (length_directory / "2.json").rename(length_directory / "02.JSON")
    for junk_file in (
        length_directory / "._0.json",
        length_directory / ".DS_Store",
        directory / "result_summary.xlsx",
    ):
        junk_file.write_bytes(b"\0\5")
    assert run_score(cli, directory, "--suite", suite_path) == clean


def test_unmatched_files_are_logged_and_duplicates_rejected(cli, directory, suite_path):
    length_directory = directory / "good/numeracy/short"
    for name in ("0 copy.json", "7.json"):
        shutil.copy(length_directory / "0.json", length_directory / name)
    code, _, stderr = run_score(cli, directory, "--suite", suite_path)
    assert code == 0 and "0 copy.json" in stderr and "numeracy/short/7.json" in stderr
    shutil.copy(length_directory / "0.json", length_directory / "00.json")
    result = cli("score", directory, "--suite", suite_path)
    assert result.code == 2 and "0.json and 00.json" in result.err


@pytest.mark.parametrize("name", ["", "nowhere"])
def test_empty_or_absent_directory_is_rejected(cli, tmp_path, name):
    result = cli("score", tmp_path / name)
    assert (result.code, result.out) == (2, "") and str(tmp_path) in result.err


def test_ocr_results_alone_give_gned_and_recall(cli, tmp_path):
    words = {"text": ["Big", "sale"]}
    rows = {0: (["BIG SALE"], None, words), 1: (["big", "sole"], ["big"], words)}
    code, models, _ = run_score(cli, write_ocr_file(tmp_path / "ocr_results_sana.json", rows))
    assert (code, models["sana"]["images"]) == (0, 4)
    assert models["sana"]["ocr"] == {
        "gned": {"short": 0.0625, "long": 0.75},
        "recall": {"short": 1, "long": 0.25},
    }
    output = cli("score", tmp_path).out
    assert "0.750" in output and "garble" in output


def test_ocr_results_join_model_and_take_targets_from_suite(cli, directory, suite_path):
    rows = {0: (["big sale"], None, {}), 1: (["big"], None, {})}
    path = write_ocr_file(directory.parent / "ocr/ocr_results_good.json", rows)
    code, models, _ = run_score(cli, directory, "--suite", suite_path, "--ocr", path.parent)
    assert (code, models["good"]["ocr"]["recall"]) == (0, {"short": 0.75, "long": 0})
    assert models["bad"]["ocr"]["recall"] == {"short": None, "long": None}


def test_ocr_results_without_any_targets_are_rejected(tmp_path, suite_path):
    suite_path.write_bytes(dump_suite(create_suite({"text": 1})))
    path = write_ocr_file(tmp_path / "ocr_results_m.json", {0: (["a"], ["a"], {})})
    with pytest.raises(InputError, match="image 0 has no target words"):
        load_results(path, suite=suite_path)


def test_ocr_results_without_text_take_published_targets(cli, shared_data, tmp_path):
    assert cli("suite", "fetch", "--from", shared_data / "tiif-bench").code == 0
    rows = {0: (["drink tea eat cake relax enjoy delight"], ["tea"], {})}
    _, models, _ = run_score(cli, write_ocr_file(tmp_path / "ocr_results_m.json", rows))
    assert models["m"]["ocr"]["recall"] == pytest.approx({"short": 1, "long": 1 / 7})


def test_image_missing_from_ocr_results_nulls_metrics(cli, tmp_path, suite_path):
    path = write_ocr_file(tmp_path / "ocr_results_m.json", {0: (["big sale"], ["big sale"], {})})
    code, models, _ = run_score(cli, path, "--suite", suite_path)
    assert (code, models["m"]["ocr"]["gned"]["short"]) == (1, None)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ('[{"image_name": "0.png", "short_ima', "not JSON"),
        ("[]", "expected a list"),
        ('[{"text": ["a"]}]', "entry 1: image_name"),
        ('[{"image_name": "0.png", "short_image_ocr_results": ["a"]}]', "[box, [text"),
        ('[{"image_name": "0.png"}, {"image_name": "00.jpg"}]', "entry 2"),
    ],
)
def test_invalid_ocr_file_is_rejected(cli, tmp_path, content, reason):
    (tmp_path / "ocr_results_m.json").write_text(content)
    result = cli("score", tmp_path)
    assert result.code == 2 and "ocr_results_m.json" in result.err and reason in result.err


def test_score_imports_no_slow_package(tmp_path):
    write_verdicts(tmp_path, MINI, {"m": answer_correctly})
    command = [sys.executable, "-X", "importtime", "-m", "tiif_ray", "score", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {
        "pandas",
        "scipy.stats",
        "scipy.optimize",
        "torch",
        "ray",
        "transformers",
    }
