"""Connect to the cluster that a job was submitted to, or start an embedded Ray instance."""

import contextlib
import logging
import math
import os
import secrets
import shutil
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tiif_ray.errors import InputError
from tiif_ray.executor import hardware
from tiif_ray.scheduler.resources import Node
from tiif_ray.utils.paths import validate_path_encoding

# Ray reads most of these variables once, at import.
_DRIVER_ENVIRONMENT = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_SCHEDULER_EVENTS": "0",  # Pending GPU requests are intended: they trigger autoscaling.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
}
_EMBEDDED_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every OS, this binds to loopback only.
    "RAY_process_group_cleanup_enabled": "true",  # Killing a judge also kills vLLM's subprocess.
    "RAY_AUTH_MODE": "token",  # Other users of the machine can connect to loopback.
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # One per process, because Ray caches the first.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "DO_NOT_TRACK": "1",
}
_MAX_TEMP_PATH_BYTES = 32
"""A Unix socket path has at most 103 bytes on macOS and 107 on Linux, and Ray appends 68."""
_MAX_OBJECT_STORE_BYTES = 8 * hardware.GIB
"""Under 10 GB, Ray falls back to its temporary directory when /dev/shm is too small."""


@dataclass(frozen=True)
class Cluster:
    is_embedded: bool
    environment: Mapping[str, str] = field(default_factory=dict)
    """Variables that workers must set to match the driver."""
    gpu_memory_gb: float = math.inf
    """Known only for an embedded instance. On a cluster, each node measures its own GPUs."""

    def list_nodes(self) -> dict[str, Node]:
        """The live nodes, by node id."""
        import ray

        return {
            node["NodeID"]: parse_node(node, self.gpu_memory_gb)
            for node in ray.nodes()
            if node["Alive"]
        }


def parse_node(ray_node: Mapping[str, Any], gpu_memory_gb: float) -> Node:
    """Convert an entry of `ray.nodes()`."""
    resources = ray_node["Resources"]
    return Node(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)), gpu_memory_gb)


def get_assigned_gpu() -> tuple[str, str, float]:
    """In an actor with `num_gpus=1`, return the node id, the device id and its memory in GiB."""
    import ray

    context = ray.get_runtime_context()
    # CUDA_VISIBLE_DEVICES is unset on AMD, and node-wide under RAY_EXPERIMENTAL_NOSET_*.
    [device_id] = context.get_accelerator_ids()["GPU"]
    memory_gb = hardware.query_gpus([device_id]).get(device_id, math.inf)
    return context.get_node_id(), device_id, memory_gb


def has_cluster() -> bool:
    """Whether Ray is initialised, or RAY_ADDRESS is set, as `ray job submit` does."""
    return _is_initialized() or os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


def _is_initialized() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@contextlib.contextmanager
def connect_cluster() -> Iterator[Cluster]:
    if _is_initialized():
        yield Cluster(is_embedded=False)
        return
    connect = _join_cluster if has_cluster() else _start_embedded_ray
    with _set_environment(_DRIVER_ENVIRONMENT), connect() as cluster:
        import ray

        try:
            yield cluster
        finally:
            ray.shutdown()


@contextlib.contextmanager
def _join_cluster() -> Iterator[Cluster]:
    import ray

    address = os.environ["RAY_ADDRESS"]
    try:
        ray.init(logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.AuthenticationError) as error:
        raise InputError(
            f"RAY_ADDRESS={address}: cannot connect to the cluster: {error}. Use `ray job submit`, "
            "or unset RAY_ADDRESS to run on this machine."
        ) from error
    yield Cluster(is_embedded=False)


@contextlib.contextmanager
def _start_embedded_ray() -> Iterator[Cluster]:
    validate_path_encoding(str(Path.cwd()))  # Ray sends it to every worker.
    with _set_environment(_EMBEDDED_ENVIRONMENT), _create_short_directory() as short_directory:
        import ray
        from ray._private import ray_constants

        ray_constants.ENABLE_RAY_CLUSTER = False  # The program may have imported Ray already.
        # Even with usage statistics off, Ray's head queries cloud metadata addresses unless HOME
        # contains a cluster file. Only the daemons get this HOME: workers restore the user's.
        (short_directory / "ray_bootstrap_config.yaml").write_text("{}")
        cluster = Cluster(is_embedded=True, environment={"HOME": str(Path.home())})
        variables = {"HOME": str(short_directory), "PYTHONUSERBASE": site.getuserbase()}
        variables["VLLM_RPC_BASE_PATH"] = os.environ.get("VLLM_RPC_BASE_PATH", variables["HOME"])
        gpus = hardware.list_gpus()
        if gpus:  # Ray itself counts no MIG instances, and rejects ROCR_VISIBLE_DEVICES alone.
            variables |= hardware.get_device_variables(list(gpus))
        memory_bytes = hardware.get_memory_limit()
        store_bytes = get_object_store_size(memory_bytes)
        with _link_temp_directory(short_directory) as temp_directory:
            with _set_environment(variables):
                ray.init(
                    "local",
                    num_cpus=hardware.get_cpu_count(),
                    num_gpus=len(gpus),
                    object_store_memory=store_bytes,
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                    _memory=memory_bytes - store_bytes,
                    _temp_dir=str(temp_directory),
                )
            yield replace(cluster, gpu_memory_gb=min(gpus.values(), default=math.inf))


def get_object_store_size(memory_bytes: int) -> int:
    """A fifth of the memory limit, reduced to fit /dev/shm unless that is too small to use."""
    size = min(memory_bytes // 5, _MAX_OBJECT_STORE_BYTES)
    shared_bytes = shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else 0
    return min(size, int(0.9 * shared_bytes)) if shared_bytes >= hardware.GIB else size


@contextlib.contextmanager
def _create_short_directory() -> Iterator[Path]:
    """A private temporary directory whose path is short enough to hold Unix sockets."""
    is_short = (
        len(os.fsencode(tempfile.gettempdir())) + len("/tiif-12345678") <= _MAX_TEMP_PATH_BYTES
    )
    with tempfile.TemporaryDirectory(prefix="tiif-", dir=None if is_short else "/tmp") as directory:
        yield Path(directory)


def get_ray_temp_directory() -> Path:
    """The directory of the embedded Ray's logs and spilled objects. Raises InputError."""
    directory = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray").absolute()
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot create Ray's temporary directory: {error}. Set RAY_TMPDIR to a writable path."
        ) from error
    # On a shared machine, another user's Ray may own it.
    return directory if os.access(directory, os.W_OK) else directory.with_name(f"ray-{os.getuid()}")


@contextlib.contextmanager
def _link_temp_directory(short_directory: Path) -> Iterator[Path]:
    """Yield Ray's temporary directory, through a short symbolic link if its path is too long."""
    directory = get_ray_temp_directory()
    if len(os.fsencode(directory.parent)) <= _MAX_TEMP_PATH_BYTES:
        yield directory
        return
    directory.mkdir(exist_ok=True)
    (short_directory / "ray").symlink_to(directory)
    try:
        yield short_directory / "ray"
    finally:  # Ray's link to the latest session would dangle once `short_directory` is deleted.
        with contextlib.suppress(OSError):
            session_name = (directory / "session_latest").readlink().name
            (directory / "session_latest").unlink()
            (directory / "session_latest").symlink_to(session_name)


@contextlib.contextmanager
def _set_environment(variables: Mapping[str, str]) -> Iterator[None]:
    previous = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
