import json
import shutil

import pytest

from tests.support.jobs import ROOT
from tiif_ray.diagnostics import checks, doctor
from tiif_ray.errors import InputError
from tiif_ray.executor import hardware
from tiif_ray.executor.ray import preflight
from tiif_ray.scheduler.resources import Node
from tiif_ray.utils.artifacts import Artifact

DEMO_MODEL = ROOT / "tiif_ray/demo/checkpoints/step-100"


def run_doctor(cli, *arguments):
    """Return the failed checks' details by name, and the whole document."""
    outcome = cli("doctor", *arguments, "--json")
    assert outcome.code != 2, outcome.err
    document = json.loads(outcome.out)
    failures = {c["name"]: c["detail"] for c in document["checks"] if not c["passed"]}
    assert outcome.code == bool(failures)
    return failures, document


def test_doctor_passes_a_valid_job_and_creates_no_directory(cli, write_job, tmp_path):
    failures, document = run_doctor(cli, write_job())
    assert not failures
    assert {"nodes", "disk", "suites", "models", "judge"} <= {c["name"] for c in document["checks"]}
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"judge": {"backend": "tests.in_process.plugins:ColorGenerator"}}, "judge"),
        (
            {"judge": {"backend": "tests.in_process.plugins:ColorJudge", "device": "gpu"}},
            "placement",
        ),
        ({"models": [{"name": "m", "backend": "tests.in_process.plugins:Missing"}]}, "models"),
        ({"settings": {"width": 10**8, "height": 10**8}}, "disk"),
    ],
)
def test_doctor_fails_the_check_that_predicts_the_failure(
    cli, write_job, monkeypatch, keys, expected
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert run_doctor(cli, write_job(**keys))[0].keys() == {expected}


@pytest.mark.slow
def test_doctor_reports_a_gpu_that_cannot_run_a_kernel(cli, monkeypatch):
    script = "\nraise RuntimeError('The NVIDIA driver on your system is too old')"
    monkeypatch.setattr(hardware, "_KERNEL_SCRIPT", script)
    monkeypatch.setattr(preflight, "list_gpus", lambda: {"0": 24.0})
    monkeypatch.setattr(doctor, "get_local_node", lambda _: Node(8, 1, 24))
    assert "too old" in run_doctor(cli)[0]["gpus"]


@pytest.mark.slow
def test_run_test_kernel_fails_on_a_gpu_that_does_not_exist():
    with pytest.raises(InputError):
        hardware.run_test_kernel("99")


def test_hub_cache_check_counts_one_precision_of_each_component(monkeypatch):
    sizes = {"unet/model.safetensors": 800, "unet/model.fp16.safetensors": 400}
    weights = {Artifact("org/model", "0" * 40): sizes | {"vae/model.safetensors": 100}}
    monkeypatch.setattr(checks, "get_free_bytes", lambda location: 500)
    checks.check_hub_cache(weights)
    monkeypatch.setattr(checks, "get_free_bytes", lambda location: 499)
    with pytest.raises(InputError):
        checks.check_hub_cache(weights)


@pytest.mark.slow
def test_doctor_names_the_checkpoint_whose_keys_do_not_match(cli, write_job, tmp_path):
    from safetensors.numpy import load_file, save_file

    tensors = load_file(DEMO_MODEL / "unet/diffusion_pytorch_model.safetensors")
    save_file(tensors, tmp_path / "step-1.safetensors")
    save_file(
        tensors | {"conv_in.bias": tensors["conv_in.bias"][:1]}, tmp_path / "step-2.safetensors"
    )
    entry = {"name": "m", "model": str(DEMO_MODEL), "checkpoints": "step-*.safetensors"}
    failures, _ = run_doctor(cli, write_job(models=[entry]))
    assert failures.keys() == {"models"}
    assert "m/step-2" in failures["models"] and "m/step-1" not in failures["models"]


@pytest.mark.parametrize("command", [["doctor"], ["run", "--dry-run"], ["run"]])
@pytest.mark.parametrize("checkpoints", ["ckpt/step-*", "ckpt/*.safetensors"])
def test_weights_that_gitignore_omitted_from_the_upload_are_an_input_error(
    cli, write_job, tmp_path, monkeypatch, command, checkpoints
):
    upload = tmp_path / "runtime_resources/working_dir_files/_ray_pkg_1"
    shutil.copytree(
        DEMO_MODEL, upload / "ckpt/step-1", ignore=shutil.ignore_patterns("*.safetensors")
    )
    (upload / ".gitignore").write_text("*.safetensors\n")
    keys = {"suite": str(tmp_path / "suite.jsonl"), "out": str(tmp_path / "out")}
    entry = {
        "name": "m",
        "backend": "tests.support.fakes:FakeGenerator",
        "checkpoints": checkpoints,
    }
    shutil.copy(write_job(models=[entry], **keys), upload)
    monkeypatch.chdir(upload)
    outcome = cli(*command, "job.yaml")
    assert outcome.code == 2 and "--working-dir" in outcome.err and ".gitignore" in outcome.err


@pytest.mark.parametrize("executor", ["inline", pytest.param("ray", marks=pytest.mark.slow)])
def test_smoke_test_measures_each_entry_and_estimates_the_job(cli, write_job, tmp_path, executor):
    failures, document = run_doctor(cli, write_job(resources={"executor": executor}), "--smoke")
    estimate = document["estimate"]
    assert not failures and not (tmp_path / "runs").exists()
    assert estimate["measurements"].keys() == {"smoke model a", "smoke model b", "smoke judge"}
    assert (
        estimate["hours"] * 3600 >= 8 * estimate["measurements"]["smoke judge"]["seconds_per_image"]
    )
    assert estimate["gpu_hours"] == 0 and estimate["peak_host_memory_gb"] > 0


class BrokenGenerator:
    def generate(self, prompts, seeds, settings):
        raise ValueError("injected")


class YesJudge:
    def judge(self, image, questions):
        return [True] * len(questions)


def test_smoke_test_finds_failures_that_need_a_loaded_model(cli, write_job):
    module = "tests.diagnostics.test_doctor"
    models = [{"name": "m", "backend": f"{module}:BrokenGenerator"}]
    job = write_job(models=models, judge={"backend": f"{module}:YesJudge"})
    assert not run_doctor(cli, job)[0]
    failures, document = run_doctor(cli, job, "--smoke")
    assert failures.keys() == {"smoke model m", "smoke judge"} and document["estimate"] is None
