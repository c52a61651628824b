import os
from types import SimpleNamespace

import pynvml
import pytest

from tiif_ray.executor import hardware
from tiif_ray.executor.hardware import GIB
from tiif_ray.executor.ray import cluster
from tiif_ray.scheduler.resources import Node


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """64 CPUs, 512 GiB, and no limits or device masks."""
    for name in os.environ.copy():
        if name.startswith(("SLURM_", "CUDA_", "HIP_", "ROCR_", "RAY_OVERRIDE")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(hardware.psutil, "virtual_memory", lambda: SimpleNamespace(total=512 * GIB))
    monkeypatch.setattr(hardware, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(hardware, "_PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(hardware, "_AMD_DEVICE", tmp_path / "kfd")


def install_nvml(monkeypatch, gpus, *, is_denied=False):
    """Each GPU is its size in GiB, or the list of its MIG instances' sizes."""

    def get_memory_info(handle):
        if is_denied or isinstance(handle[1], list):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return SimpleNamespace(total=handle[1] * GIB)

    def get_mig_mode(handle):
        if not isinstance(handle[1], list):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [pynvml.NVML_DEVICE_MIG_ENABLE] * 2

    def get_mig_handle(handle, index):
        if index >= len(handle[1]):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return f"MIG-{index}abc", handle[1][index]

    functions = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(gpus),
        "nvmlDeviceGetHandleByIndex": lambda index: (f"GPU-{index}abc", gpus[index]),
        "nvmlDeviceGetUUID": lambda handle: handle[0],
        "nvmlDeviceGetMemoryInfo": get_memory_info,
        "nvmlDeviceGetMigMode": get_mig_mode,
        "nvmlDeviceGetMaxMigDeviceCount": lambda handle: 7,
        "nvmlDeviceGetMigDeviceHandleByIndex": get_mig_handle,
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, name, function)


@pytest.mark.parametrize(
    ("cgroups", "files", "variables", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, {}, (64, 512)),
        ("0::/", {"cpu.max": "250000 100000", "memory.max": 8 * GIB}, {}, (2, 8)),
        ("0::/", {"cpu.max": "50000 100000"}, {}, (1, 512)),
        ("0::/job/step", {"job/cpu.max": "400000 100000", "job/memory.max": GIB}, {}, (4, 1)),
        (
            "4:memory:/job\n2:cpu,cpuacct:/job",
            {
                "cpu,cpuacct/job/cpu.cfs_quota_us": 300000,
                "cpu,cpuacct/job/cpu.cfs_period_us": 100000,
                "cpu,cpuacct/cpu.cfs_quota_us": -1,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
                "memory/job/memory.limit_in_bytes": 16 * GIB,
            },
            {},
            (3, 16),
        ),
        ("", {}, {"SLURM_CPUS_ON_NODE": "12", "SLURM_MEM_PER_NODE": "32768"}, (12, 32)),
        ("", {}, {"SLURM_CPUS_ON_NODE": "6", "SLURM_MEM_PER_CPU": "2048"}, (6, 12)),
        ("", {}, {"SLURM_CPUS_ON_NODE": "128", "SLURM_MEM_PER_NODE": "0"}, (64, 512)),
    ],
)
def test_limits_are_the_minimum_of_machine_cgroups_and_slurm(
    tmp_path, monkeypatch, cgroups, files, variables, expected
):
    for name, content in (files | {"cgroup": cgroups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert (hardware.get_cpu_count(), hardware.get_memory_limit() / GIB) == expected


@pytest.mark.parametrize(
    ("gpus", "visible", "expected"),
    [
        ([80, 80], None, {"0": 80, "1": 80}),
        ([80, 80, 80], "2, 0", {"2": 80, "0": 80}),
        ([80, 80], "1,-1,0", {"1": 80}),
        ([80], "", {}),
        ([80], "NoDevFiles", {}),
        ([80], "5", {}),
        ([80, 24], "GPU-1a", {"GPU-1a": 24}),
        ([[20, 10]], None, {"MIG-0abc": 20, "MIG-1abc": 10}),
        ([[20, 10]], "MIG-1abc", {"MIG-1abc": 10}),
        ([[20, 10]], "0", {"0": 20}),
    ],
)
def test_list_gpus_resolves_indices_uuids_and_mig_instances(monkeypatch, gpus, visible, expected):
    install_nvml(monkeypatch, gpus)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert hardware.list_gpus() == expected


@pytest.mark.parametrize(("gpus", "is_denied"), [([80], True), ([24, 80], False)])
def test_query_gpus_uses_torch_if_nvml_is_denied_or_ambiguous(monkeypatch, gpus, is_denied):
    install_nvml(monkeypatch, gpus, is_denied=is_denied)
    monkeypatch.setattr(hardware, "_run_torch", lambda script, device_ids: [10 * GIB])
    assert hardware.query_gpus(["0"]) == {"0": 10}
    assert hardware.get_local_node() == Node(64, 1, 10)


def test_amd_gpus_under_slurm_are_renumbered_from_zero(tmp_path, monkeypatch):
    def fail_to_load():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    (tmp_path / "kfd").touch()
    monkeypatch.setattr(pynvml, "nvmlInit", fail_to_load)
    monkeypatch.setattr(hardware, "_run_torch", lambda script, device_ids: [192 * GIB] * 2)
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "2,3")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    assert hardware.list_gpus() == {"0": 192, "1": 192}
    expected = {"CUDA_VISIBLE_DEVICES": "1", "HIP_VISIBLE_DEVICES": "1"}
    assert hardware.get_device_variables(["1"]) == expected


@pytest.mark.parametrize(
    ("memory_gb", "shared_gb", "expected_gb"),
    [(10, 100, 2), (500, 100, 8), (500, 2, 1.8), (500, 1 / 16, 8)],
)
def test_object_store_fits_the_memory_limit_and_dev_shm(
    monkeypatch, memory_gb, shared_gb, expected_gb
):
    usage = SimpleNamespace(free=shared_gb * GIB)
    monkeypatch.setattr(cluster.shutil, "disk_usage", lambda _: usage)
    assert cluster.get_object_store_size(memory_gb * GIB) / GIB == pytest.approx(expected_gb)
