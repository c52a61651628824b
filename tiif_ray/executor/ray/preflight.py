"""Check that each node of a cluster can run the job, before any work is submitted."""

import contextlib
import math
import os
import socket
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from tiif_ray.backends import ResourceAllocation
from tiif_ray.config.job import Job, ResourcesConfig
from tiif_ray.errors import InputError, WorkerError
from tiif_ray.executor.hardware import list_gpus, run_test_kernel, set_visible_devices
from tiif_ray.executor.protocol import SHARED_STORAGE_HINT, SerializedError, WorkerConfig
from tiif_ray.executor.ray.cluster import Cluster, parse_node
from tiif_ray.scheduler.resources import Node
from tiif_ray.storage.run_directory import RunDirectory

PROBE_DIRECTORY = "proofs"
_PACKAGES = ("tiif-ray", "ray", "torch", "diffusers", "transformers", "vllm", "pyarrow", "pillow")
_MODEL_CONFIGS = ("config.json", "adapter_config.json")
_TEXT_SUFFIXES = {"", ".json", ".jinja", ".md", ".model", ".txt", ".yaml"}


@dataclass(frozen=True)
class NodeInfo:
    node_id: str
    name: str
    node: Node
    versions: dict[str, str]


def get_package_versions() -> dict[str, str]:
    versions = {"python": ".".join(map(str, sys.version_info[:3]))}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def is_in_upload(location: str) -> bool:
    """Whether a path is in the temporary copy that Ray makes of a job's `--working-dir`."""
    return "://" not in location and "runtime_resources" in Path(location).resolve().parts


def validate_output_directory(out: str) -> None:
    if is_in_upload(out):
        raise InputError(
            f"out: {out} is inside the job's temporary working directory, which Ray deletes. "
            "Use an absolute path on a shared filesystem, or an s3:// URI."
        )


@contextlib.contextmanager
def explain_upload_errors() -> Iterator[None]:
    """In a submitted job, add to an InputError that the upload may have omitted the files."""
    try:
        yield
    except InputError as error:
        if not _find_ignore_files():
            raise
        raise InputError(f"{error} {_get_upload_hint()}") from error


def validate_uploaded_weights(paths: Iterable[str]) -> None:
    """Reject a model in the upload whose weights are missing. Call it in explain_upload_errors."""
    for path in filter(is_in_upload, paths if _find_ignore_files() else ()):
        for config_path in Path(path).rglob("*config.json"):
            suffixes = {file.suffix for file in config_path.parent.rglob("*") if file.is_file()}
            if config_path.name in _MODEL_CONFIGS and suffixes <= _TEXT_SUFFIXES:
                raise InputError(f"{config_path.parent} has {config_path.name} but no weights.")


def _find_ignore_files() -> list[str]:
    """The ignore files that Ray applied, if the current directory is an upload."""
    names = (".gitignore", ".rayignore") if is_in_upload(".") else ()
    return [name for name in names if Path(name).is_file()]


def _get_upload_hint() -> str:
    return (
        "Note: relative paths refer to the job's --working-dir upload, from which Ray omits the "
        f"files that {' and '.join(_find_ignore_files())} or `excludes` match. Refer to weights by "
        "an absolute path on a shared filesystem, or by an s3:// URI."
    )


@contextlib.contextmanager
def create_worker_config(job: Job, cluster: Cluster) -> Iterator[WorkerConfig]:
    """Write a probe file to the run directory, which each worker must be able to read."""
    storage, probe_file = RunDirectory(job.out).storage, _create_probe_name()
    storage.write(probe_file, b"")
    import_paths = _get_import_paths()
    timeout_s = job.resources.storage_wait
    try:
        yield WorkerConfig(
            job.out, job.keep_images, timeout_s, probe_file, import_paths, cluster.environment
        )
    finally:
        with contextlib.suppress(OSError):
            storage.delete(probe_file)


def probe_nodes(
    resources: ResourcesConfig, worker_config: WorkerConfig | None, paths: Sequence[str]
) -> list[NodeInfo]:
    """Raises InputError unless every node shares the run directory and can read `paths`."""
    node_infos = []
    probe = partial(_probe_node, worker_config, paths)
    for ray_node, result in run_on_nodes(probe, resources.timeout):
        reply_file, memory_gb, versions = result
        if worker_config:
            _read_probe_reply(worker_config.output_directory, reply_file, get_node_name(ray_node))
        node = parse_node(ray_node, resources.gpu_memory_gb or memory_gb)
        node_infos.append(NodeInfo(ray_node["NodeID"], get_node_name(ray_node), node, versions))
    return node_infos


def run_on_nodes[T](
    function: Callable[[], T], timeout_s: float, resources: Sequence[str] = ("CPU", "GPU")
) -> Iterator[tuple[Mapping[str, Any], T]]:
    """Call `function` on each node that has one of `resources`. Its errors become InputError."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].keys() & resources]
    task = ray.remote(num_cpus=0, max_retries=0)(_call_and_serialize_errors)
    strategies = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    calls = [
        task.options(scheduling_strategy=strategy).remote(function, _get_import_paths())
        for strategy in strategies
    ]
    for node, call in zip(nodes, calls, strict=True):
        name = get_node_name(node)
        try:
            result = ray.get(call, timeout=timeout_s)
        except (ray.exceptions.RayTaskError, ray.exceptions.RaySystemError) as error:
            raise InputError(
                f"node {name} cannot run tiif-ray: {str(error).strip().splitlines()[-1]}. "
                "Install the same release on every node."
            ) from error
        except ray.exceptions.GetTimeoutError as error:
            raise InputError(f"node {name} timed out (resources.timeout={timeout_s:g}).") from error
        except ray.exceptions.RayError:  # The node was preempted during the call.
            continue
        if isinstance(result, SerializedError):
            has_name = f"node {node['NodeManagerHostname']}" in result.message
            raise InputError(result.message if has_name else f"node {name}: {result.message}")
        yield node, result


def run_in_worker[T](
    function: Callable[[], T],
    cluster: Cluster,
    allocation: ResourceAllocation,
    node_id: str | None,
    timeout_s: float,
) -> T:
    """Call `function` in a new process with `allocation`, preferably on the given node."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    def run() -> T:
        os.environ.update(cluster.environment, OMP_NUM_THREADS=str(allocation.threads))
        set_visible_devices(ray.get_runtime_context().get_accelerator_ids()["GPU"])
        return function()

    # num_cpus=0.01 keeps the task off a head node that was started with --num-cpus=0.
    task = ray.remote(num_cpus=0.01, num_gpus=allocation.gpus, max_calls=1, max_retries=0)
    is_pinned = node_id and not cluster.is_embedded
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=True) if is_pinned else "DEFAULT"
    call = (
        task(_call_and_serialize_errors)
        .options(scheduling_strategy=strategy)
        .remote(run, _get_import_paths())
    )
    try:
        result = ray.get(call, timeout=timeout_s)
    except ray.exceptions.GetTimeoutError as error:
        ray.cancel(call, force=True)
        raise WorkerError(f"no result in {timeout_s:g} s (resources.timeout).") from error
    except ray.exceptions.RayError as error:
        raise WorkerError(
            "the worker process crashed, or was killed for lack of memory."
        ) from error
    if isinstance(result, SerializedError):
        raise WorkerError(result.message)
    return result


def check_local_gpu() -> str | None:
    """Run a kernel on this node's first GPU and return the GPU's name, or None if it has none."""
    device_id = next(iter(list_gpus()), None)
    try:
        return None if device_id is None else run_test_kernel(device_id)
    except InputError as error:
        raise InputError(
            f"node {socket.gethostname()} cannot run a kernel on GPU {device_id}: {error}. Update "
            "the GPU driver, or install a build of torch for this driver and GPU."
        ) from error


def _call_and_serialize_errors[T](
    function: Callable[[], T], import_paths: Sequence[str]
) -> T | SerializedError:
    sys.path.extend(path for path in import_paths if path not in sys.path)  # For plug-ins.
    try:
        return function()
    except Exception as error:
        return SerializedError.from_exception(error)


def _get_import_paths() -> list[str]:
    return [str(Path(path).absolute()) for path in sys.path]


def _create_probe_name() -> str:
    return f"{PROBE_DIRECTORY}/{uuid.uuid4().hex}"


def get_node_name(ray_node: Mapping[str, Any]) -> str:
    return f"{ray_node['NodeManagerHostname']} ({ray_node['NodeManagerAddress']})"


def _read_probe_reply(out: str, reply_file: str, node_name: str) -> None:
    storage = RunDirectory(out).storage
    try:
        storage.read(reply_file)
    except OSError as error:
        raise InputError(
            f"out: the driver cannot read what node {node_name} wrote to {out}. "
            + SHARED_STORAGE_HINT
        ) from error
    storage.delete(reply_file)


def _probe_node(
    worker_config: WorkerConfig | None, paths: Sequence[str]
) -> tuple[str, float, dict[str, str]]:
    from tiif_ray.executor.workers import check_shared_storage, init_worker_environment

    reply_file = _create_probe_name()
    if worker_config:
        init_worker_environment(worker_config)
        check_shared_storage(worker_config)
    if unreadable := next((path for path in paths if not os.access(path, os.R_OK)), None):
        raise InputError(
            f"node {socket.gethostname()} cannot read {unreadable}. Mount it there at the same "
            "path, or use an s3:// URI."
        )
    if worker_config:
        RunDirectory(worker_config.output_directory).storage.write(reply_file, b"")
    return reply_file, min(list_gpus().values(), default=math.inf), get_package_versions()
