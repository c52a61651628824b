"""The CPUs, memory and GPUs that this process may use, which may be fewer than the machine has."""

import contextlib
import json
import math
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import psutil

from tiif_ray.errors import InputError
from tiif_ray.scheduler.resources import Node

GIB = 1 << 30
_CGROUP_ROOT, _PROCESS_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_AMD_DEVICE = Path("/dev/kfd")
_TORCH_TIMEOUT_S = 300
_MEMORY_SCRIPT = """
print([torch.cuda.get_device_properties(i).total_memory for i in range(torch.cuda.device_count())])
"""
_KERNEL_SCRIPT = """
matrix = torch.ones(64, 64, device="cuda", dtype=torch.float16)
assert (matrix @ matrix).float().mean().item() == 64, "a matrix product returned wrong values"
print(json.dumps(torch.cuda.get_device_name()))
"""


def get_local_node(gpu_memory_gb: float | None = None) -> Node:
    """This machine as the embedded Ray will see it. `gpu_memory_gb` overrides the measurement."""
    gpus = list_gpus()
    overrides = json.loads(os.environ.get("RAY_OVERRIDE_RESOURCES") or "{}")
    return Node(
        int(overrides.get("CPU", get_cpu_count())),
        int(overrides.get("GPU", len(gpus))),
        gpu_memory_gb or min(gpus.values(), default=math.inf),
    )


def get_cpu_count() -> int:
    """The minimum of the affinity mask, the cgroup quotas and the Slurm allocation."""
    limits: list[float] = [
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        int(os.environ.get("SLURM_CPUS_ON_NODE") or 0),
    ]
    for directory in _list_cgroup_directories("cpu"):
        values = _read_integers(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(values) == 2:  # An unlimited quota is "max" or -1.
            limits.append(values[0] / values[1])
    return max(int(min(filter(None, limits))), 1)


def get_memory_limit() -> int:
    """The minimum of physical memory, the cgroup limits and the Slurm allocation, in bytes."""
    limits = [
        psutil.virtual_memory().total,
        int(os.environ.get("SLURM_MEM_PER_NODE") or 0) << 20,
        (int(os.environ.get("SLURM_MEM_PER_CPU") or 0) << 20) * get_cpu_count(),
    ]
    for directory in _list_cgroup_directories("memory"):
        limits += _read_integers(directory, "memory.max", "memory.limit_in_bytes")
    return min(filter(None, limits))


def _list_cgroup_directories(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors. Ray reads only the root, which misses Slurm's."""
    for line in _PROCESS_CGROUPS.read_text().splitlines() if _PROCESS_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # cgroup v2, or v1.
            path = Path(group.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / parent for parent in (path, *path.parents))


def _read_integers(directory: Path, *names: str) -> list[int]:
    paths = [directory / name for name in names if os.access(directory / name, os.R_OK)]
    return [int(word) for path in paths for word in path.read_text().split() if word.isdigit()]


def list_gpus() -> dict[str, float]:
    """Map each visible GPU's id, as CUDA_VISIBLE_DEVICES takes it, to its memory in GiB."""
    name = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
    if _uses_rocr_mask() or name not in os.environ:
        return query_gpus(None)
    # The CUDA runtime ignores everything from the first invalid id, such as -1 or NoDevFiles.
    ids = (device_id.strip() for device_id in os.environ[name].split(","))
    return query_gpus(list(takewhile(lambda i: i.isdigit() or i[:4] in ("GPU-", "MIG-"), ids)))


def query_gpus(device_ids: Sequence[str] | None) -> dict[str, float]:
    """The memory in GiB of the given GPUs, or of all. GPUs that do not exist are omitted."""
    import pynvml

    if device_ids is not None and not device_ids:
        return {}
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return _query_torch(device_ids) if _AMD_DEVICE.exists() else {}
    try:
        gpus = _query_nvml(pynvml, device_ids)
    except pynvml.NVMLError:  # In a container, NVML may be denied access to a MIG instance.
        gpus = None
    finally:
        pynvml.nvmlShutdown()
    return _query_torch(device_ids) if gpus is None else gpus


def _query_nvml(nvml: Any, device_ids: Sequence[str] | None) -> dict[str, float] | None:
    """Returns None if only the CUDA runtime can tell which GPU an index denotes."""
    by_index: dict[str, float] = {}
    by_uuid: dict[str, float] = {}
    for index in range(nvml.nvmlDeviceGetCount()):
        device = nvml.nvmlDeviceGetHandleByIndex(index)
        instances = _list_mig_instances(nvml, device)
        for handle in instances or [device]:
            memory_gb = nvml.nvmlDeviceGetMemoryInfo(handle).total / GIB
            by_uuid[nvml.nvmlDeviceGetUUID(handle)] = memory_gb
            by_index.setdefault(str(index), memory_gb)
    # CUDA numbers GPUs fastest first and NVML by PCI bus, so indices differ on a mixed machine.
    is_mixed = len({round(memory_gb) for memory_gb in by_index.values()}) > 1
    is_ambiguous = is_mixed and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
    if device_ids is None:
        has_mig = any(uuid.startswith("MIG-") for uuid in by_uuid)
        return by_uuid if has_mig else None if is_ambiguous else by_index
    if is_ambiguous and any(map(str.isdigit, device_ids)):
        return None
    for device_id in device_ids:  # CUDA accepts a unique prefix of a UUID.
        if uuid := next((uuid for uuid in by_uuid if uuid.startswith(device_id)), None):
            by_index[device_id] = by_uuid[uuid]
    return {device_id: by_index[device_id] for device_id in device_ids if device_id in by_index}


def _list_mig_instances(nvml: Any, device: Any) -> list[Any]:
    instances = []
    with contextlib.suppress(nvml.NVMLError_NotSupported):
        is_enabled = nvml.nvmlDeviceGetMigMode(device)[0] == nvml.NVML_DEVICE_MIG_ENABLE
        for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(device) if is_enabled else 0):
            with contextlib.suppress(nvml.NVMLError_NotFound):
                instances.append(nvml.nvmlDeviceGetMigDeviceHandleByIndex(device, index))
    return instances


def _query_torch(device_ids: Sequence[str] | None) -> dict[str, float]:
    try:
        sizes = _run_torch(_MEMORY_SCRIPT, device_ids)
    except InputError:  # The GPUs are unusable, and `run_test_kernel` reports why.
        return {}
    ids = device_ids or map(str, range(len(sizes)))
    return {device_id: size / GIB for device_id, size in zip(ids, sizes, strict=False)}


def run_test_kernel(device_id: str) -> str:
    """Run a matrix product on a GPU and return the GPU's name. Raises InputError if it fails."""
    return str(_run_torch(_KERNEL_SCRIPT, [device_id]))


def _run_torch(script: str, device_ids: Sequence[str] | None) -> Any:
    """Run in a subprocess, so that this process imports no torch and holds no CUDA context."""
    variables = get_device_variables(device_ids) if device_ids else {}
    command = [sys.executable, "-c", f"import json, torch{script}"]
    try:
        process = subprocess.run(
            command, env=os.environ | variables, capture_output=True, timeout=_TORCH_TIMEOUT_S
        )
    except subprocess.TimeoutExpired as error:
        raise InputError(f"torch did not return in {_TORCH_TIMEOUT_S} s") from error
    if process.returncode:
        lines = process.stderr.decode(errors="replace").splitlines()
        causes = [line for line in lines if "Error" in line and not line.startswith(" ")]
        raise InputError(causes[-1] if causes else f"exit code {process.returncode}")
    return json.loads(process.stdout.splitlines()[-1])


def _uses_rocr_mask() -> bool:
    """Slurm selects AMD GPUs with ROCR_VISIBLE_DEVICES. HIP then numbers those from 0."""
    variables = os.environ.keys() & {"ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"}
    return variables == {"ROCR_VISIBLE_DEVICES"} and _AMD_DEVICE.exists()


def get_device_variables(device_ids: Sequence[str]) -> dict[str, str]:
    """The environment variables that restrict a process to these GPUs."""
    is_amd = _AMD_DEVICE.exists() or "HIP_VISIBLE_DEVICES" in os.environ
    # On AMD, vLLM requires the two variables to be equal.
    names = ["CUDA_VISIBLE_DEVICES", *(["HIP_VISIBLE_DEVICES"] if is_amd else [])]
    return dict.fromkeys(names, ",".join(device_ids))


def set_visible_devices(device_ids: Sequence[str]) -> None:
    """Restrict this process to these GPUs. It must be called before torch is imported."""
    os.environ.update(get_device_variables(device_ids))


def has_gpu() -> bool:
    return get_local_node().gpus > 0
