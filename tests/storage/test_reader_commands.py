"""The options of `score`, `compare`, `report`, `export` and `status`."""

import csv
import errno
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import tiif_ray
from tests.support.jobs import requires_byte_paths, start_command
from tests.support.run_directories import (
    JUDGE,
    OTHER_JUDGE,
    SweepFixture,
    get_mean_scores,
    get_ranked_names,
)
from tiif_ray.storage.job_record import JobStatus, StageStatus
from tiif_ray.storage.run_directory import RunDirectory, get_status_path
from tiif_ray.utils import filesystem
from tiif_ray.utils.text_io import write_bytes


@pytest.fixture
def other(tmp_path, cli):
    """Another night, whose names clash with two of `sweep`'s."""
    return SweepFixture(tmp_path / "other", cli, skills=(0.3, 0.8), out="tuesday")


def test_several_directories_share_one_ranking(sweep, other, cli, tmp_path):
    first, second = get_mean_scores(sweep.run(baseline="m/step-2")), get_mean_scores(other.run())
    scores = sweep.score(other.out)
    assert get_mean_scores(scores) == {
        "m/step-3": first.pop("m/step-3"),
        **{f"out/{name}": score for name, score in first.items()},
        **{f"tuesday/{name}": score for name, score in second.items()},
    }
    assert len(scores["ranking"]) == 5 and scores["baseline"] == "out/m/step-2"
    filtered = sweep.score(other.out, "--models", "m/step-1")
    assert get_ranked_names(filtered) == ["out/m/step-1", "tuesday/m/step-1"]

    assert cli("report", sweep.out, other.out, "-o", tmp_path / "both.html").code == 0
    assert cli("export", sweep.out, other.out, tmp_path / "both", "--to", "official").code == 0
    assert get_mean_scores(sweep.read_json("score", tmp_path / "both")) == get_mean_scores(scores)
    for row in tiif_ray.load_results([sweep.out, other.out]).images_table().to_pylist():
        directory = other.out if row["model"].startswith("tuesday") else sweep.out
        assert Path(row["location"]).is_relative_to(directory) and Path(row["location"]).is_file()


@pytest.mark.parametrize("change", [{"judge": OTHER_JUDGE}, {"seed": 1}, {"subset": 4}])
def test_several_directories_rank_separately_when_not_comparable(sweep, other, cli, change):
    sweep.run()
    other.run(**change)
    suites = sweep.score(other.out)["suites"]
    assert [len(scores["ranking"]) for scores in suites.values()] == [3, 2]
    assert cli("compare", sweep.out, "m/step-3", "m/step-1", "--run-b", other.out).code == 2


def test_several_directories_with_equal_names_use_parent_names(sweep, cli, tmp_path):
    nested = SweepFixture(tmp_path / "nested", cli, skills=(0.3,))
    sweep.run()
    nested.run()
    assert {"nested/out/m/step-1", f"{tmp_path.name}/out/m/step-1"} < set(
        sweep.score(nested.out)["models"]
    )


def test_export_rejects_run_directory_as_output(sweep, other, cli):
    sweep.run()
    other.run()
    assert cli("export", sweep.out, other.out, "--to", "csv").code == 2


@pytest.mark.parametrize("a", ["m/step-1", "m/step-3"])
def test_compare_reads_b_from_other_directory(sweep, other, a):
    expected = get_mean_scores(other.run())["m/step-1"] - get_mean_scores(sweep.run())[a]
    comparison = sweep.read_json("compare", sweep.out, a, "m/step-1", "--run-b", other.out)
    assert comparison["mean"]["difference"] == pytest.approx(expected)


def test_compare_reads_b_from_other_job(sweep):
    before = get_mean_scores(sweep.run())["m/step-2"]
    after = get_mean_scores(sweep.run(entry={"settings": {"boost": 0.8}}))["m/step-2"]
    jobs = sweep.get_status()["jobs"]
    arguments = ("m/step-2", "m/step-2", "--job", jobs[1]["id"], "--job-b", jobs[0]["id"])
    comparison = sweep.read_json("compare", sweep.out, *arguments)
    assert after > before and comparison["mean"]["difference"] == pytest.approx(after - before)


def test_models_option_filters_every_reader(sweep, cli, tmp_path):
    sweep.run()
    sweep.run(judge=OTHER_JUDGE)
    option, expected = ("--models", "*-[13]"), ["m/step-1", "m/step-3"]
    assert list(sweep.score(*option)["models"]) == expected
    assert [model["name"] for model in sweep.get_status(*option)["models"]] == expected
    assert list(tiif_ray.load_results(sweep.out, models=option[1]).scores["models"]) == expected
    cli("export", sweep.out, tmp_path / "csv", "--to", "csv", *option)
    with (tmp_path / "csv/images.csv").open(encoding="utf-8-sig") as file:
        assert sorted({row["model"] for row in csv.DictReader(file)}) == expected
    cli("report", sweep.out, "-o", tmp_path / "page.html", *option)
    assert "m/step-2" not in (tmp_path / "page.html").read_text()
    counts = [sweep.read_json("agree", sweep.out, sweep.out, *o)["verdicts"] for o in (option, ())]
    assert counts[0] * 3 == counts[1] * 2
    for command in ("score", "status", "report"):
        assert cli(command, sweep.out, "--models", "m/step-9").code == 2


def test_baseline_option_overrides_job_and_survives_filter(sweep, cli):
    sweep.run(baseline="m/step-1")
    models = sweep.score("--baseline", "m/step-2", "--models", "m/step-1")["models"]
    assert models["m/step-1"]["versus_baseline"]["baseline"] == "m/step-2"
    assert cli("score", sweep.out, "--baseline", "m/step-9").code == 2


def test_labels_option_bypasses_cached_totals(sweep, cli, tmp_path):
    expected = sweep.run()["models"]
    cli("export", sweep.out, tmp_path / "csv", "--to", "csv")
    with (tmp_path / "csv/verdicts.csv").open(encoding="utf-8-sig") as file:
        rows = [row | {"label": "yes"} for row in csv.DictReader(file)]
    with (tmp_path / "labels.csv").open("w") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    scores = sweep.score("--labels", tmp_path / "labels.csv", "--models", "m/step-2")
    assert get_mean_scores(scores) == {"m/step-2": 1} and sweep.score()["models"] == expected


def test_status_reports_what_a_stage_waits_for(sweep, cli):
    sweep.run()
    directory = RunDirectory(str(sweep.out))
    stages = {"judge": StageStatus(total_count=5, waiting_for="a GPU")}
    status = JobStatus(state="running", update_time=time.time(), stages=stages)
    directory.write_json(get_status_path(directory.list_jobs()[0].id), status.to_json())
    assert sweep.get_status()["stages"]["judge"]["waiting_for"] == "a GPU"
    assert "a GPU" in cli("status", sweep.out).out


def test_report_with_selector_keeps_report_of_run(sweep, other, cli, monkeypatch):
    sweep.run()
    other.run()
    (sweep.out / "report.html").write_text("original")
    monkeypatch.chdir(sweep.out)
    for arguments in (["--models", "m/step-1"], ["--baseline", "m/step-1"], [other.out]):
        outcome = cli("report", sweep.out, *arguments)
        assert outcome.out.strip() == str(sweep.out / "report-custom.html")
        assert (sweep.out / "report.html").read_text() == "original"
    assert cli("report", sweep.out).out.strip() == str(sweep.out / "report.html")


def test_run_without_work_rebuilds_only_a_replaced_report(sweep, cli):
    sweep.run()
    job_path, report_path = sweep.directory / "job.yaml", sweep.out / "report.html"
    cli("run", job_path)
    inode = report_path.stat().st_ino
    assert cli("run", job_path).code == 0 and report_path.stat().st_ino == inode
    cli("report", sweep.out, "--models", "m/step-1", "-o", report_path)
    assert "m/step-2" not in report_path.read_text()
    assert cli("run", job_path).code == 0 and "m/step-2" in report_path.read_text()


def test_dry_run_writes_no_file(sweep):
    def list_files():
        return {path: path.stat().st_mtime_ns for path in sweep.out.rglob("*")}

    sweep.run()
    sweep.get_checkpoint(1).unlink()
    expected = list_files()
    assert len(sweep.run("--dry-run", judge=OTHER_JUDGE)["models"]) == 3
    assert list_files() == expected


@pytest.mark.parametrize("judge_options", [{"dies": True}, {"always": True}])
def test_incomplete_confirmation_is_incomplete_in_every_reader(sweep, cli, tmp_path, judge_options):
    sweep.run()
    scores = sweep.run(confirm={"top": 2, "judge": JUDGE | {"options": judge_options}}, code=1)
    assert all(model["complete"] for model in scores["models"].values())
    assert not any(d["complete"] for d in (scores, sweep.score(code=1), sweep.get_status(code=1)))
    assert cli("report", sweep.out).code == 1
    assert cli("export", sweep.out, tmp_path / "csv", "--to", "csv").code == 1
    assert not tiif_ray.load_results(sweep.out).complete


def test_score_escapes_non_ascii_name_in_ascii_locale(sweep):
    sweep.run(entry={"name": "mod\u00e8le"})
    environment = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    process = start_command("score", sweep.out, environment=environment)
    stdout, _ = process.communicate()
    assert process.returncode == 0 and "mod\\xe8le/step-1" in stdout


@pytest.mark.parametrize(
    ("error_number", "error_type"), [(errno.ENOSPC, OSError), (errno.EACCES, tiif_ray.InputError)]
)
def test_write_bytes_raises_input_error_unless_disk_is_full(
    tmp_path, monkeypatch, error_number, error_type
):
    def fail_write(*arguments):
        raise OSError(error_number, "injected fault")

    monkeypatch.setattr(filesystem._LocalAdapter, "write", fail_write)
    with pytest.raises(error_type):
        write_bytes(tmp_path / "suite.jsonl", b"")


@pytest.mark.parametrize("command", ["run", "report"])
def test_full_disk_exits_with_1(sweep, cli, monkeypatch, command):
    sweep.run()

    def fail_write(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(filesystem._LocalAdapter, "write", fail_write)
    assert (
        cli(command, sweep.out if command == "report" else sweep.directory / "job.yaml").code == 1
    )


def test_readers_import_neither_torch_nor_ray(sweep):
    sweep.run()
    program = f"""
import contextlib, json, sys
from tiif_ray.cli.main import main
for command in ("--help", "score", "status", "report"):
    with contextlib.suppress(SystemExit):
        main([command, {str(sweep.out)!r}])
print(json.dumps(sorted(sys.modules)))
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout
    modules = set(json.loads(output.splitlines()[-1]))
    assert "tiif_ray.storage.status" in modules and not modules & {"torch", "ray"}


@requires_byte_paths
def test_path_that_is_not_utf8_is_named_in_the_error(sweep, cli, tmp_path, monkeypatch):
    scores, job_file = get_mean_scores(sweep.run()), sweep.directory / "job.yaml"
    moved = sweep.out.rename(tmp_path / os.fsdecode(b"caf\xe9"))
    assert get_mean_scores(sweep.read_json("score", moved)) == scores
    monkeypatch.chdir(moved)
    outcome = cli("run", shutil.copy(job_file, moved))
    assert outcome.code == 2 and r"caf\xe9/suite.jsonl' is not valid UTF-8" in outcome.err
    for arguments in (
        ("run", job_file, "--out", moved),
        ("run", job_file, "--set", "resources.executor=ray"),
        ("report", moved),
        ("export", moved, tmp_path / "tables", "--to", "csv"),
    ):
        outcome = cli(*arguments)
        assert outcome.code == 2 and r"caf\xe9' is not valid UTF-8" in outcome.err
