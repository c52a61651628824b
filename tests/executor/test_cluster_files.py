import os
import subprocess

import pytest

from tests.support.jobs import ROOT
from tiif_ray.config.yaml_reader import read_yaml


def test_rayjob_pods_can_write_the_claim_and_cache_downloads_on_it():
    cluster = read_yaml(ROOT / "cluster/rayjob.yaml")["spec"]["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        security, [container] = pod["securityContext"], pod["containers"]
        user = f"USER {security['runAsUser']}:{security['fsGroup']}"
        assert user in (ROOT / "cluster/Dockerfile").read_text()
        variables = {variable["name"]: variable["value"] for variable in container["env"]}
        for name in ("HF_HOME", "TIIF_RAY_CACHE"):
            assert variables[name].startswith(container["volumeMounts"][0]["mountPath"])


@pytest.mark.parametrize(
    ("has_ray_started", "job_exit_code", "expected"), [(True, 0, 0), (True, 1, 1), (False, 0, 1)]
)
def test_slurm_script_succeeds_only_if_the_job_did(
    tmp_path, has_ray_started, job_exit_code, expected
):
    run_entrypoint = 'while [ "$1" != -- ]; do shift; done; shift; "$@"'
    stubs = {
        "scontrol": "echo 127.0.0.1",
        "srun": f"{run_entrypoint if has_ray_started else ':'}; exit 0",
        "tiif-ray": f'[ "$2" = "my job.yaml" -a ${{#RAY_TMPDIR}} -le 39 ] && exit {job_exit_code}',
    }
    for name, script in stubs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    names = ("JOB_NUM_NODES", "JOB_NODELIST", "JOB_ID", "CPUS_ON_NODE")
    variables = {f"SLURM_{name}": "2" for name in names}
    variables |= {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "RAY_TMPDIR": "/x" * 45}
    command = [ROOT / "cluster/slurm.sh", "my job.yaml", "--allocated"]
    assert subprocess.run(command, env=os.environ | variables).returncode == expected
