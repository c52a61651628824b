"""`run` without a job file, from a job record, and without a judge."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

from tests.support.suite_layouts import write_images, write_lines
from tiif_ray.config.job_options import JobOptions
from tiif_ray.config.presets import load_presets
from tiif_ray.suites.vqascore import VQASCORE_NOTE

SECRET = "sk-0123456789abcdef"


@pytest.fixture
def run_json(cli):
    def run(*arguments):
        result = cli("run", *arguments, "--json")
        assert result.code == 0, result.err
        return json.loads(result.out)

    return run


@pytest.fixture
def common_options(project, monkeypatch):
    monkeypatch.chdir(project.directory)
    return "--judge", f"{project.module}:Judge", "--set", "resources.executor=inline"


def get_overall_scores(scores):
    return {name: model["overall"]["short"] for name, model in scores["models"].items()}


def test_job_options_build_the_equivalent_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = JobOptions(
        preset="sana", checkpoints=["ckpt/step-*"], limit=50, judge="org/vlm", changes=["samples=2"]
    )
    job = options.build_job(out=None)
    (entry,) = job.models
    assert (entry.name, entry.checkpoints) == ("sana", (f"{tmp_path}/ckpt/step-*",))
    assert (job.suite[0].suite, job.subset.count, job.samples) == ("tiif:testmini", 50, 2)
    assert (job.judge.model, job.out) == ("org/vlm", f"{tmp_path}/runs/sana")


def test_job_options_give_each_model_a_distinct_name():
    job = JobOptions(models=["org/base", "/a/final", "/b/final"]).build_job(out=None)
    assert [entry.name for entry in job.models] == ["base", "a-final", "b-final"]


def test_run_without_job_file_saves_reusable_job(project, run_json, common_options, monkeypatch):
    options = ("--model", f"{project.module}:Generator", "--checkpoints", "ckpt/step-*")
    scores = run_json(
        *options, "--name", "p", "--suite", "prompts.txt", "--limit", 3, *common_options
    )
    assert get_overall_scores(scores) == {"p/step-1": 0.25, "p/step-2": 0.75}
    assert scores["work"]["generated"] == 6
    assert VQASCORE_NOTE in scores["notes"]

    monkeypatch.chdir(project.directory.parent)
    rerun_scores = run_json(project.directory / "runs/p/job.yaml")
    assert get_overall_scores(rerun_scores) == get_overall_scores(scores)
    assert rerun_scores["work"].get("generated", 0) == 0


def test_run_replaces_saved_job_unless_edited(project, run_json, common_options):
    options = ("--model", f"{project.module}:Generator", "--suite", "prompts.txt", "--out", "out")
    saved_job = project.output_directory / "job.yaml"
    for limit in (1, 2):
        run_json(*options, *common_options, "--limit", limit)
    assert "count: 2" in saved_job.read_text()

    saved_job.write_text(edited_text := saved_job.read_text() + "seed: 7\n")
    run_json(*options, *common_options, "--limit", 3)
    assert saved_job.read_text() == edited_text
    assert "count: 3" in saved_job.with_name("job-2.yaml").read_text()


def test_run_accepts_job_record_in_moved_directory(project, run_json, tmp_path):
    scores = run_json(project.write_job(), "--limit", 2)
    moved_directory = shutil.move(project.output_directory, tmp_path / "moved")
    rerun_scores = run_json(next((moved_directory / "jobs").glob("*.json")))

    assert get_overall_scores(rerun_scores) == get_overall_scores(scores)
    assert rerun_scores["work"].get("generated", 0) == 0
    assert not project.output_directory.exists()


def test_run_images_scores_directory_with_metadata(project, run_json, common_options):
    directory = write_images(project.directory / "samples", "a.png", "b.png", "c.png", color="lime")
    write_images(directory, "d.png", color="blue")
    rows = ["file_name,prompt", "a.png,a cat", "b.png,a cat", "c.png,a dog", "d.png,a dog"]
    write_lines(directory / "metadata.csv", rows)
    assert get_overall_scores(run_json("--images", "samples", *common_options)) == {
        "samples": 0.625
    }


def test_run_images_scores_each_model_of_official_layout(project, run_json, common_options):
    for name, color in (("first", "lime"), ("second", "blue")):
        paths = (f"general/{name}/short_description/{index}.png" for index in range(4))
        write_images(project.directory / "output", *paths, color=color)
    scores = run_json("--images", "output", "--suite", "prompts.txt", *common_options)
    assert get_overall_scores(scores) == {"first": 0.75, "second": 0.25}


def test_run_without_judge_runs_only_scorers(project, run_json, cli):
    job = project.write_job(scorers=[{"backend": f"{project.module}:Scorer", "name": "green"}])
    scores = run_json(job, "--judge", "none")
    means = {name: model["scorers"]["green"]["short"] for name, model in scores["models"].items()}
    assert means == {"p/step-1": 0, "p/step-2": 1}
    for command in ("score", "status", "report"):
        assert cli(command, project.output_directory).code == 0


def test_run_writes_secret_to_no_file(project, cli):
    (project.directory / "ckpt/step-3").write_text("error")
    job = project.write_job(
        models=[project.create_entry(options={"api_key": SECRET}, settings={"api_key": SECRET})],
        judge={"backend": f"{project.module}:Judge", "options": {"api_key": SECRET}},
    )
    result = cli("run", job)
    assert result.code == 1 and SECRET not in result.out + result.err
    cli("export", project.output_directory, "--to", "official", project.output_directory / "export")
    assert any((project.output_directory / "export").iterdir())
    for path in filter(lambda path: path.is_file(), project.output_directory.rglob("*")):
        is_table = path.suffix == ".parquet"
        content = repr(pq.read_table(path).to_pylist()).encode() if is_table else path.read_bytes()
        assert SECRET.encode() not in content, path


def test_run_from_record_requires_redacted_secret(project, run_json, cli):
    run_json(project.write_job(models=[project.create_entry(options={"api_key": SECRET})]))
    record = next((project.output_directory / "jobs").glob("*.json"))
    result = cli("run", record)
    assert result.code == 2 and "--set models.0.options.api_key=" in result.err
    scores = run_json(record, "--set", f"models.0.options.api_key={SECRET}")
    assert scores["work"].get("generated", 0) == 0


def test_presets_lists_every_preset(cli):
    assert [line.split()[0] for line in cli("presets").out.splitlines()[1:]] == list(load_presets())
    assert json.loads(cli("presets", "--json").out)["sdxl"]["model"] == load_presets()["sdxl"].model
