"""The jobs and cluster files in the repository, as far as they can be checked without a cluster."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.jobs import ENVIRONMENT, ROOT, JobFixture
from tiif_ray.config.loader import load_job
from tiif_ray.config.sweep import expand_sweep
from tiif_ray.config.yaml_reader import read_yaml

BIN = Path(sys.executable).parent


@pytest.mark.parametrize(
    ("name", "models"),
    [("first", 1), ("sweep", 13), ("lora", 21), ("ablation", 12), ("race", 12), ("images", 1)],
)
def test_shipped_job_expands_to_its_models(tmp_path, name, models):
    for step in range(12):
        for directory in (f"sana/step-{step}", f"grpo/checkpoint-{step}/lora"):
            (tmp_path / directory).mkdir(parents=True)
            (tmp_path / directory / "model.safetensors").touch()
    path = tmp_path / "job.yaml"
    path.write_text((ROOT / f"jobs/{name}.yaml").read_text().replace("/ckpt", str(tmp_path)))
    job, origin = load_job(path)
    names = [model.name for model in expand_sweep(job.models, origin)]
    assert len(names) == models and job.baseline in (None, *names)


def test_shell_scripts_pass_shellcheck():
    scripts = [*ROOT.glob("cluster/*.sh"), ROOT / ".ci/run"]
    process = subprocess.run([BIN / "shellcheck", *scripts], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout


def test_rayjob_has_valid_pods_and_requires_a_token():
    import kubernetes_validate

    cluster = read_yaml(ROOT / "cluster/rayjob.yaml")["spec"]["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert f"ray=={cluster['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, **group["template"]}
        kubernetes_validate.validate(pod, "1.32", strict=True)


@pytest.mark.slow
def test_slurm_script_requests_gpus_only_for_remaining_gpu_work(tmp_path):
    fixture, sbatch_arguments = JobFixture(tmp_path, prompts=1), tmp_path / "sbatch_arguments"
    (tmp_path / "sbatch").write_text(f'#!/bin/sh\necho "$@" > {sbatch_arguments}\n')
    (tmp_path / "sbatch").chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(BIN), os.environ["PATH"]])

    def run_script(job):
        command = [ROOT / "cluster/slurm.sh", job, "--gpus-per-node=8"]
        subprocess.run(command, env=os.environ | ENVIRONMENT | {"PATH": path}, check=True)

    run_script(fixture.write_job(resources={"gpus": 8}))
    assert "--gpus-per-node=8" in sbatch_arguments.read_text() and not fixture.out.exists()
    sbatch_arguments.unlink()
    run_script(fixture.write_job())  # This runs on the CPU at once.
    run_script(fixture.write_job(resources={"gpus": 8}))
    assert (fixture.out / "scores.json").exists() and not sbatch_arguments.exists()
