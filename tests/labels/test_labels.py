import csv
import json
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.report_sweeps import MISSING, create_sweep
from tiif_ray import InputError, Results
from tiif_ray.labels.corrections import apply_labels
from tiif_ray.labels.reader import read_labels
from tiif_ray.metrics.suite_results import ModelInfo
from tiif_ray.report.exports import export_results
from tiif_ray.suites.suite import Prompt, Question, Suite

QUESTIONS = ("Is the café’s sign lit?", "有猫吗?", "有狗吗?", "=1+1?", "Twice?", "Twice?")
SUITE = Suite(
    "naïve",
    tuple(
        Prompt("général", index, {"short": f'A "café",\n{index}'}, tuple(map(Question, QUESTIONS)))
        for index in range(2)
    ),
)
MODEL_NAMES = ("1e-4", "=modèle")
HEADER = "model,type,index,question,label"


def create_wrong_answers(directory, **fields):
    return create_sweep(directory, [(ModelInfo(name=n), 0) for n in MODEL_NAMES], SUITE, **fields)


def write_labels(suite, directory, labels, column="label", encoding="utf-8-sig", **dialect):
    """Export, add a column, and save as Excel does: numbers reformatted, characters replaced."""
    export_results(Results([suite]), "csv", str(directory))
    with (directory / "verdicts.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    rewrites = {"1e-4": "1.00E-04", "false": "FALSE"}
    rows = [[*(rewrites.get(c, c) for c in row), labels.get(i, "")] for i, row in enumerate(rows)]
    path = directory / "labels.csv"
    with path.open("w", encoding=encoding, errors="replace", newline="") as file:
        csv.writer(file, **dialect).writerows([["Our labels"], [], [*header, column], *rows, []])
    return path


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "mac_roman"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_read_labels_survives_excel_round_trip(tmp_path, encoding, delimiter):
    suite = create_wrong_answers(tmp_path)
    labels = {0: "YES ", 2: "1.0", 3: "no", 5: "TRUE", 19: "y"}
    path = write_labels(suite, tmp_path, labels, "Label", encoding, delimiter=delimiter)
    assert read_labels(path, [suite]) == [
        {
            "1e-4": {(0, 0): True, (0, 2): True, (0, 3): False, (0, 5): True},
            "=modèle": {(1, 1): True},
        }
    ]


@pytest.mark.parametrize("column", ["human", "labels"])
def test_agree_rejects_file_without_label_column(cli, tmp_path, column):
    suite = create_wrong_answers(tmp_path)
    export_results(Results([suite]), "official", str(tmp_path / "run"))
    result = cli("agree", tmp_path / "run", write_labels(suite, tmp_path, {0: "yes"}, column))
    assert result.code == 2 and "'label'" in result.err


def test_agree_compares_judge_with_labelled_rows(cli, tmp_path):
    suite = create_wrong_answers(tmp_path)
    export_results(Results([suite]), "official", str(tmp_path / "run"))
    path = write_labels(suite, tmp_path, {0: "no", 1: "no", 2: "no", 3: "yes"})
    for paths in ((tmp_path / "run", path), (path, tmp_path / "run")):
        agreement = json.loads(cli("agree", *paths, "--json").out)
        assert (agreement["verdicts"], agreement["agreement"]) == (4, 0.75)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{HEADER}\n1e-4,général,0,Twice?,maybe", "line 2.*'maybe'"),
        (f"{HEADER}\n1e-4,général,0,有鸟吗?,yes", "line 2.*有鸟吗"),
        (f"{HEADER}\n1e-4,général,0,????,yes", r"line 2.*\?\?\?\?"),  # Ambiguous without position.
        (f"{HEADER}\n1e-4,général,x,Twice?,yes", "line 2: index"),
        (f"{HEADER}\n1e-4,général,7,Twice?,yes", "line 2.*short/7"),
        (f"{HEADER}\n1e-5,général,0,Twice?,yes", "line 2.*'1e-4'"),
        (f"{HEADER}\n,général,0,Twice?,yes", "line 2: 'model'"),
        (f"{HEADER}\n1e-4,général,0,有猫吗?,yes\n1e-4,général,0,有猫吗?,no", "line 3"),
        (f"{HEADER},image\n1e-4,général,0,Twice?,yes,stale.png", "line 2.*stale.png"),
        ("type,index,question,label\ngénéral,0,Twice?,yes", "'model'"),
        (HEADER, "naïve"),
    ],
)
def test_read_labels_rejects_invalid_row(tmp_path, text, expected):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(InputError, match=re.compile(expected)):
        read_labels(tmp_path / "labels.csv", [create_wrong_answers(tmp_path)])


@given(st.dictionaries(st.integers(0, 23), st.sampled_from(["yes", "no"]), min_size=1))
def test_apply_labels_changes_exactly_the_labelled_answers(tmp_path_factory, labels):
    directory = tmp_path_factory.mktemp("labels")
    suite = create_wrong_answers(directory)
    (corrected,) = apply_labels([suite], write_labels(suite, directory, labels))
    expected = [labels.get(row_index, "no") for row_index in range(24)]
    assert Results([corrected]).verdicts_table()["answer"].to_pylist() == expected
    counts = [expected[:12].count("yes"), expected[12:].count("yes")]
    assert [model.corrected for model in corrected.models] == counts
    assert set(Results([suite]).verdicts_table()["answer"].to_pylist()) == {"no"}


def test_apply_labels_updates_probabilistic_scores_of_its_suite_only(tmp_path):
    suite = create_wrong_answers(tmp_path)
    suite = replace(suite, items=replace(suite.items, suite=replace(SUITE, rule="product")))
    other = create_sweep(tmp_path, [(ModelInfo(name="1e-4"), 0)])
    path = write_labels(suite, tmp_path, dict.fromkeys(range(12), "yes"))
    corrected, unchanged = apply_labels([suite, other], path)
    assert unchanged is other
    assert Results([corrected]).scores["models"]["1e-4"]["mean"]["score"] == 1


@pytest.mark.parametrize(("label_count", "corrected_count"), [(6, 6), (5, 0)])
def test_apply_labels_fills_missing_verdict_only_if_fully_labelled(
    tmp_path, label_count, corrected_count
):
    path = write_labels(
        create_wrong_answers(tmp_path), tmp_path, dict.fromkeys(range(label_count), "yes")
    )
    unjudged = {column: None for column in MISSING if column != "image"}
    suite = create_wrong_answers(tmp_path, override=lambda *_: unjudged)
    (corrected,) = apply_labels([suite], path)
    assert corrected.models[0].corrected == corrected_count
    assert len(Results([corrected]).verdicts_table()) == corrected_count
