"""The embedded Ray, started in a restricted environment."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.jobs import ROOT

SCRIPT = """
import json
from tiif_ray.executor.ray.cluster import connect_cluster, get_assigned_gpu

with connect_cluster() as cluster:
    import ray

    reservation = ray.remote(num_gpus=1, num_cpus=0)(type("Reservation", (), {
        "get_device": lambda self: get_assigned_gpu()[1]
    }))
    actors = [reservation.remote(), reservation.remote()]
    devices = ray.get([actor.get_device.remote() for actor in actors])
    [node] = cluster.list_nodes().values()
    print(json.dumps([node.cpus, ray.cluster_resources()["object_store_memory"], sorted(devices)]))
"""


@pytest.mark.slow
def test_embedded_ray_fits_a_slurm_allocation_with_a_long_tmpdir(tmp_path):
    temp_directory = tmp_path / ("scratch" * 15)
    temp_directory.mkdir()
    variables = {
        "PYTHONPATH": str(ROOT),
        "TMPDIR": str(temp_directory),
        "RAY_TMPDIR": str(temp_directory),
        "SLURM_CPUS_ON_NODE": "1",
        "SLURM_MEM_PER_NODE": "2000",
        "RAY_OVERRIDE_RESOURCES": '{"GPU": 2}',
        "CUDA_VISIBLE_DEVICES": "5,7",
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    }
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=os.environ | variables)
    assert json.loads(output) == [1, 400 << 20, ["5", "7"]]
    assert (temp_directory / "ray/session_latest/logs/raylet.out").exists()
