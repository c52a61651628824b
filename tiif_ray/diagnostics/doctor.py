"""`doctor`: check everything that would make a job fail before it starts."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from tiif_ray.config.job import ResourcesConfig
from tiif_ray.diagnostics import checks
from tiif_ray.diagnostics.checks import Check, run_check
from tiif_ray.diagnostics.smoke import JobEstimate, SmokeTest
from tiif_ray.engine.plan import JobPlan
from tiif_ray.errors import InputError
from tiif_ray.executor.hardware import get_local_node
from tiif_ray.executor.ray import preflight
from tiif_ray.executor.ray.cluster import (
    Cluster,
    connect_cluster,
    get_ray_temp_directory,
    has_cluster,
)
from tiif_ray.executor.ray.preflight import NodeInfo, get_package_versions
from tiif_ray.scheduler.resources import Node, ResourceManager
from tiif_ray.utils.paths import is_uri


class Doctor(contextlib.ExitStack):
    """A context manager, because it stays connected to the cluster between checks."""

    def __init__(self, plan: JobPlan | None) -> None:
        super().__init__()
        self._plan = plan
        self._resources = plan.job.resources if plan else ResourcesConfig()
        self._is_remote = has_cluster() and self._resources.executor == "ray"
        self._node_infos: list[NodeInfo] = []
        self._manager = ResourceManager(self._resources, can_grow=self._is_remote)
        self.estimate: JobEstimate | None = None

    def run_checks(self, *, smoke: bool = False) -> Iterator[Check]:
        """Yield each result as soon as it is known. Without a job, only nodes are checked."""
        has_passed = True
        for check in self._run_static_checks():
            has_passed &= check.passed
            yield check
        if smoke and has_passed and self._plan:
            is_inline = self._resources.executor == "inline"
            cluster = None if is_inline else self.enter_context(connect_cluster())
            smoke_test = SmokeTest(self._plan, self._manager, cluster)
            yield from smoke_test.run_checks()
            self.estimate = smoke_test.estimate

    def _run_static_checks(self) -> Iterator[Check]:
        yield (nodes := run_check("nodes", self._check_nodes))
        if nodes.passed:
            yield run_check("versions", self._check_versions)
            if self._resources.gpus != 0 and any(info.node.gpus for info in self._node_infos):
                yield run_check("gpus", self._check_gpus)
        if (plan := self._plan) is None:
            return
        yield run_check("disk", partial(checks.check_disk, plan))
        if nodes.passed:
            yield run_check("downloads", partial(self._check_downloads, plan))
            yield run_check("placement", partial(self._check_placement, plan))
        yield run_check("suites", partial(checks.check_suites, plan))
        yield run_check("models", partial(checks.check_models, plan))
        for pool_plan in plan.pools:
            if pool_plan.evaluator and pool_plan.remaining_count:
                yield run_check(pool_plan.pool.name, partial(checks.check_evaluator, pool_plan))
        if self._is_remote and self._node_infos:
            yield run_check("backends", partial(self._check_backends, plan))

    def _run_on_nodes[T](
        self, function: Callable[[], T], resources: Sequence[str] = ("CPU", "GPU")
    ) -> list[tuple[str, T]]:
        """Each node's name and result."""
        if not self._is_remote:
            return [(self._node_infos[0].name, function())]
        results = preflight.run_on_nodes(function, self._resources.timeout, resources)
        return [(preflight.get_node_name(node), result) for node, result in results]

    def _check_nodes(self) -> str:
        plan = self._plan
        cluster = self.enter_context(connect_cluster()) if self._is_remote else Cluster(True)
        with contextlib.ExitStack() as stack:
            config = None
            if plan:
                stack.enter_context(_remove_new_directories(plan.job.out))
                config = stack.enter_context(preflight.create_worker_config(plan.job, cluster))
            if self._is_remote:
                paths = plan.local_paths if plan else ()
                self._node_infos = preflight.probe_nodes(self._resources, config, paths)
            else:
                get_ray_temp_directory()
                node = get_local_node(self._resources.gpu_memory_gb)
                self._node_infos = [NodeInfo("local", "this machine", node, get_package_versions())]
        if not self._node_infos:
            return "the cluster has no worker nodes yet, so none was checked"
        lines = [f"{info.name}: {_describe_node(info.node)}" for info in self._node_infos]
        storage = [f"each writes to {plan.job.out} and reads the weights"] if plan else []
        return "; ".join(lines + storage)

    def _check_versions(self) -> str:
        versions = get_package_versions()
        for info in self._node_infos:
            for package in sorted(versions.keys() & info.versions.keys() - {"python"}):
                if versions[package].split("+")[0] != info.versions[package].split("+")[0]:
                    raise InputError(
                        f"{info.name} has {package} {info.versions[package]}, and the driver has "
                        f"{versions[package]}. Install the same version on every node."
                    )
        return ", ".join(f"{package} {version}" for package, version in versions.items())

    def _check_gpus(self) -> str:
        gpu_names = self._run_on_nodes(preflight.check_local_gpu, ["GPU"])
        # Backends other than vLLM's GPU build fall back to the CPU on a logical GPU.
        needs_device = self._plan and any(
            p.evaluator and p.evaluator.identity.get("backend") == "vllm"
            for p in self._plan.pools
            if p.pool.resource_request.device == "gpu"
        )
        lines = []
        for node_name, gpu_name in gpu_names:
            if gpu_name is None and needs_device:
                raise InputError(
                    f"{node_name} advertises GPUs to Ray, but has no usable GPU driver. Install "
                    "the driver, or start the container with access to the GPUs."
                )
            result = f"a kernel ran on {gpu_name}" if gpu_name else "its GPUs are only logical"
            lines.append(f"{node_name}: {result}")
        return "; ".join(lines)

    def _check_downloads(self, plan: JobPlan) -> str:
        weights = checks.list_hub_weights(plan)
        results = self._run_on_nodes(partial(checks.check_hub_cache, weights))
        return "; ".join(f"{name}: {result}" for name, result in results) or "no nodes"

    def _check_backends(self, plan: JobPlan) -> str:
        """A plug-in, executable or package that the driver has may be missing on a node."""
        local_pools = [
            p
            for p in plan.pools
            if p.remaining_count and p.pool.resource_request.device != "remote"
        ]
        pools = {pool_plan.pool for pool_plan in local_pools}
        generators = {
            t.info.entry: t.generator for t in plan.tasks if t.generator and t.pool in pools
        }
        evaluators = [pool_plan.evaluator for pool_plan in local_pools if pool_plan.evaluator]
        results = self._run_on_nodes(
            partial(checks.validate_backends, list(generators.values()), evaluators)
        )
        return f"each is available on {len(results)} node(s)"

    def _check_placement(self, plan: JobPlan) -> str:
        nodes = {info.node_id: info.node for info in self._node_infos}
        self._manager.update([pool_plan.pool for pool_plan in plan.pools], nodes)
        placement = self._manager.describe_placement()
        return "; ".join(f"{name}: {text}" for name, text in placement.items()) or "nothing to do"


@contextlib.contextmanager
def _remove_new_directories(out: str) -> Iterator[None]:
    """Remove the directories that writing a probe file creates, so that `doctor` leaves none."""
    probe_directory = Path(out, preflight.PROBE_DIRECTORY)
    directories = () if is_uri(out) else (probe_directory, *probe_directory.parents)
    new_directories = [directory for directory in directories if not directory.exists()]
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            for directory in new_directories:
                directory.rmdir()


def _describe_node(node: Node) -> str:
    size = f" of {node.gpu_memory_gb:.0f} GiB" if node.gpu_memory_gb < math.inf else ""
    return f"{node.cpus} CPUs, " + (f"{node.gpus} GPU(s){size}" if node.gpus else "no GPU")
