"""Invalid input gives exit code 2 and one message, and writes nothing."""

import importlib.util
import shutil

import pytest

from tests.support.suite_layouts import write_lines, write_official_files


@pytest.fixture
def run_invalid(cli, project):
    def run(*arguments):
        result = cli("run", *arguments)
        assert (result.code, result.out) == (2, "")
        assert len(result.err.strip().splitlines()) == 1, result.err
        assert not project.output_directory.exists()
        return result.err

    return run


@pytest.mark.parametrize(
    ("change", "expected_details"),
    [
        ("sampels=2", ["job.yaml", "'sampels'", "'samples'"]),
        ("models.0.chekpoints=x", ["models[0]: ", "'chekpoints'", "'checkpoints'"]),
        ("models.0={name: c, command: [x], timeout: -1}", ["models[0].timeout: ", "-1"]),
        ("models.0={name: c, backend: difusers}", ["models[0]", "'diffusers'"]),
        ("models.p.checkpoints=/nowhere/step-*", ["models[0].checkpoints: ", "/nowhere"]),
        ("models.p.name=1.10", ["models[0].name: ", "quotes"]),
        ("models.p.name=../../etc", ["models[0].name: "]),
        ("models.q.every=2", ["'q'"]),
        ("judge={model: m, protocol: oficial}", ["judge.protocol: ", "'official'"]),
        ("judge.backend=nothing.here:Judge", ["nothing.here"]),
        ("samples=0", ["samples: ", "not 0"]),
        ("seed=0x_", ["seed", "0x_"]),
        ("baseline=p/step1", ["'p/step-1'"]),
        ("suite=tiif:mini", ["tiif:testmini"]),
        ("out=gs://bucket/x", ["s3://"]),
        (f"models.0.grid={{a: {list(range(100))}, b: {list(range(100))}}}", ["20,000"]),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_run_names_invalid_setting(project, run_invalid, change, expected_details):
    message = run_invalid(project.write_job(), "--set", change)
    assert [detail for detail in expected_details if detail not in message] == []


@pytest.mark.parametrize(
    ("text", "expected_detail"),
    [("suite: a\nsuite: b\n", "line 2"), ("suite: starter\n", "models"), ("- a\n", "mapping")],
)
def test_run_names_error_in_job_file(project, run_invalid, text, expected_detail):
    (project.directory / "job.yaml").write_text(text)
    assert expected_detail in run_invalid(project.directory / "job.yaml")


@pytest.mark.parametrize(
    ("arguments", "expected_detail"),
    [
        ([], "--preset"),
        (["--preset", "sanna"], "'sana'"),
        (["--preset", "sana", "--checkpoints", "ckpt/step-1", "ckpt/step-2"], "quotes"),
        (["--preset", "sana", "--images", "."], "--images"),
        (["--preset", "sana", "--limit", "0"], "count"),
        (["--images", "nowhere"], "nowhere"),
    ],
)
def test_run_names_invalid_option(project, run_invalid, monkeypatch, arguments, expected_detail):
    monkeypatch.chdir(project.directory)
    assert expected_detail in run_invalid(*arguments, "--out", "out")


def test_run_names_malformed_suite_line(project, run_invalid):
    write_lines(project.directory / "suite.jsonl", [{"short": "a cat"}, '{"short": "unfinished'])
    assert "line 2" in run_invalid(project.write_job(suite="suite.jsonl"))


@pytest.mark.parametrize("options", [[], ["--dry-run"]])
def test_run_names_swapped_question_rows(project, run_invalid, options):
    _, question_file = write_official_files(project.directory)
    write_lines(question_file, reversed(question_file.read_text().splitlines()))
    message = run_invalid(project.write_job(suite="own_prompts"), *options)
    assert "numeracy/0" in message and "numeracy/2" in message


@pytest.mark.skipif(importlib.util.find_spec("vllm") is not None, reason="vLLM is installed")
def test_run_requires_vllm_only_for_judging(project, run_invalid, cli):
    (project.directory / "qwen").mkdir()
    job = project.write_job(judge={"backend": "vllm", "model": "qwen"})
    assert "[vllm]" in run_invalid(job)
    assert cli("run", job, "--only", "generate", "--dry-run").code == 0


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="there may be a GPU")
def test_run_rejects_gpu_judge_without_gpu(project, run_invalid):
    assert "GPU" in run_invalid(project.write_job(resources={}), "--set", "judge.device=gpu")


def test_run_only_judge_requires_generated_images(project, run_invalid):
    assert "--only generate" in run_invalid(project.write_job(), "--only", "judge")
