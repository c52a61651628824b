import csv
import io
import shutil
import subprocess

import pytest

from tests.support.report_sweeps import MISSING, create_sweep, create_training_run
from tiif_ray import InputError, Results
from tiif_ray.metrics.suite_results import NO_JUDGE, ModelInfo
from tiif_ray.report.table_formats import format_scores
from tiif_ray.suites.loader import load_suite

SPECIAL_NAME = "=a|b_c & [red]<i>%#~^\\{é}\x1b[2J"


def read_csv(results, **options):
    return list(csv.DictReader(io.StringIO(format_scores(results, "csv", **options))))


def read_markdown(results, **options):
    lines = format_scores(results, "markdown", **options).splitlines()
    header, _, *rows = (line[2:-2].split(" | ") for line in lines if line.startswith("|"))
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.fixture
def results(tmp_path):
    """Has a tie for first, special characters, local paths and a failure."""
    accuracies = {SPECIAL_NAME: 0.8, "tied": 0.8, "worse": 0.1, "failed": 0.5}

    def override(name, item):
        is_failed = (name, str(item)) == ("failed", "text/long/0")
        return MISSING | {"failure": "OSError: /mnt/ckpt is gone"} if is_failed else {}

    sweep = create_sweep(
        tmp_path,
        [(ModelInfo(name=name), accuracy) for name, accuracy in accuracies.items()],
        load_suite("starter"),
        override,
        judge="/mnt/my models/Qwen_VL (per-question)",
        notes=["/mnt/run/records is corrupt."],
    )
    return Results([sweep])


def test_default_columns_follow_paper(results):
    rows = read_csv(results)
    assert [column.removesuffix("_long") for column in list(rows[0])[2:25:2]] == [
        *("overall", "basic", "attribute", "relation", "reasoning", "advanced"),
        *("attribute+relation", "attribute+reasoning", "relation+reasoning"),
        *("style", "text", "designer"),
    ]
    assert list(rows[0])[25:] == ["suite", "judge", "caveats", "tied_with_best"]
    assert (rows[0]["model"], rows[3]["text_long"]) == (f"'{SPECIAL_NAME}", "")
    assert [row["tied_with_best"] for row in rows] == ["true", "true", "false", "false"]


def test_columns_option_selects_order_lengths_and_intervals(results):
    row = read_csv(results, columns=["text:long, score", "clipscore:short"], intervals=True)[2]
    model = results.scores["models"]["worse"]
    assert list(row)[1:10:3] == ["text_long", "score", "clipscore_short"]
    assert [float(row[f"score{suffix}"]) for suffix in ("", "_low", "_high")] == pytest.approx(
        [100 * value for value in (model["mean"]["score"], *model["mean"]["interval"])], abs=0.005
    )
    assert (row["clipscore_short"], row["clipscore_short_low"]) == ("3.000", "")


def test_score_column_has_adjusted_interval_and_confirmation_table(tmp_path):
    models = [(ModelInfo(name=str(n)), 0.5 + n / 1000) for n in range(10)]
    results = Results([create_sweep(tmp_path, models, confirmation=create_training_run(tmp_path))])
    tables = format_scores(results, "csv", columns=["score"], intervals=True).split("\n\n")
    for table, scores in zip(tables, (results.scores, results.scores["confirmation"]), strict=True):
        row, winner = next(csv.DictReader(io.StringIO(table))), scores["winner"]
        assert row["model"] == winner["model"]
        assert float(row["score_low"]) == pytest.approx(100 * winner["interval"][0], abs=0.005)


def test_columns_option_rejects_unknown_name(results):
    with pytest.raises(InputError, match="'attribute'"):
        format_scores(results, "latex", columns=["atribute"])


def test_markdown_marks_best_values_and_best_set(results):
    rows = read_markdown(results, columns=["score,clipscore:long"])
    assert rows[0]["model"].startswith(r"=a\|b_c \& \[red\]\<i\>%")
    assert [row["model"].endswith("†") for row in rows] == [True, True, False, False]
    assert [row["clipscore long"] for row in rows] == ["**24.000**", "**24.000**", "3.000", "-"]


def test_markdown_marks_lowest_gned_among_ranked_models(tmp_path):
    def override(name, item):
        return {"lines": list(item.prompt.targets)} if name != "smudged" else {}

    models = [
        ModelInfo(name="exact"),
        ModelInfo(name="smudged"),
        ModelInfo(name="x", unranked="old"),
    ]
    sweep = create_sweep(tmp_path, [(model, 0.5) for model in models], override=override)
    rows = read_markdown(Results([sweep]), columns=["gned:short"])
    assert [row["gned short"].startswith("**") for row in rows] == [True, False, False]


def test_default_columns_without_judge_are_scorers(tmp_path):
    sweep = create_training_run(tmp_path, override=lambda *_: {"answers": None}, judge=NO_JUDGE)
    assert list(read_markdown(Results([sweep]))[0])[1:3] == ["clipscore short", "clipscore long"]


@pytest.mark.parametrize("table_format", ["markdown", "latex"])
def test_caption_has_no_paths_or_error_text(results, table_format):
    table = format_scores(results, table_format)
    assert "by Qwen" in table
    assert not any(text in table for text in ("mnt", "models/", "OSError", "corrupt"))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles_without_overflow(results, tmp_path):
    tables = [
        format_scores(results, "latex"),
        format_scores(results, "latex", columns=["score,text,gned"], intervals=True),
    ]
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text("\n".join([preamble, *tables, r"\end{document}"]))
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    process = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, errors="replace"
    )
    assert process.returncode == 0 and "Overfull" not in process.stdout, process.stdout
