"""Apply placement decisions to a cluster: reserve GPUs, and start and stop workers on them."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Protocol

from tiif_ray.backends import ResourceAllocation
from tiif_ray.config.job import ResourcesConfig
from tiif_ray.errors import FatalError
from tiif_ray.scheduler.placement import GpuInfo, place_workers
from tiif_ray.scheduler.pools import WorkerState
from tiif_ray.scheduler.resources import Node, ResourceManager
from tiif_ray.scheduler.scheduler import Scheduler

log = logging.getLogger(__name__)

MAX_GPU_CRASHES = 5
"""A GPU is no longer used after this many worker crashes with no result in between."""
GPU_WAIT_LOG_DELAY_S = 30


class WorkerCluster(Protocol):
    """The operations that the Ray executor and the simulated one provide."""

    gpus: dict[int, GpuInfo]
    """The reserved GPUs, by id."""

    def list_nodes(self) -> Mapping[str, Node]: ...

    def request_gpus(self, count: int) -> None:
        """Keep `count` reservations pending."""

    def release_gpu(self, gpu: GpuInfo) -> None: ...

    def are_gpus_free(self, gpu_ids: Sequence[int]) -> bool:
        """Return False while a stopped worker still holds memory on one of them."""

    def start_worker(self, worker: WorkerState, allocation: ResourceAllocation) -> None: ...

    def stop_worker(self, worker: WorkerState) -> None: ...


class WorkerAutoscaler:
    def __init__(
        self, cluster: WorkerCluster, resources: ResourcesConfig, *, can_grow: bool
    ) -> None:
        self._cluster, self._resources, self._can_grow = cluster, resources, can_grow
        self._resource_manager = ResourceManager(resources, can_grow=can_grow)
        self._crash_times: dict[int, list[float]] = defaultdict(list)
        self._pending_workers: list[WorkerState] = []
        self._logged_pool_names: set[str] = set()
        self._wait_start_time: float | None = None
        self._has_logged_wait = False

    def update(self, scheduler: Scheduler, now: float, idle_timeout_s: float) -> None:
        cluster, nodes = self._cluster, self._cluster.list_nodes()
        policy = self._resource_manager.update(
            list(scheduler.pools.values()),
            nodes,
            cluster.gpus.values(),
            idle_timeout_s=idle_timeout_s,
        )
        self._log_placement(scheduler)
        decision = place_workers(scheduler, self._get_usable_gpus(scheduler), policy, now)
        for worker in decision.stop:
            cluster.stop_worker(worker)
        workers = [w for w in self._pending_workers + decision.start if w in w.pool.workers]
        self._pending_workers = []
        for worker in workers:
            if cluster.are_gpus_free(worker.gpu_ids):
                gpus = [cluster.gpus[gpu_id] for gpu_id in worker.gpu_ids]
                cluster.start_worker(worker, self._resource_manager.allocate(worker.pool, gpus))
            else:
                self._pending_workers.append(worker)
        for gpu in decision.spare_gpus:
            if cluster.are_gpus_free([gpu.id]):
                cluster.release_gpu(gpu)

        total_count = sum(node.gpus for node in nodes.values())
        # Requesting at most twice the cluster lets its autoscaler grow as demand is confirmed.
        limit = total_count + max(total_count, 8) * self._can_grow
        limit = min(limit, self._resources.gpus or limit)
        cluster.request_gpus(max(min(decision.missing_gpus, limit - len(cluster.gpus)), 0))
        if decision.missing_gpus and not any(worker.gpu_ids for worker in scheduler.workers):
            self._check_gpu_wait(total_count, now)
        else:
            self._wait_start_time = None

    def record_crash(self, worker: WorkerState, now: float) -> None:
        for gpu_id in worker.gpu_ids:
            if worker.warm_task_ids:
                self._crash_times[gpu_id].clear()
            self._crash_times[gpu_id].append(now)

    def _get_usable_gpus(self, scheduler: Scheduler) -> list[GpuInfo]:
        for worker in scheduler.workers if self._crash_times else ():
            for gpu_id in self._crash_times.keys() & worker.gpu_ids:
                if (
                    worker.warm_task_ids
                    and worker.last_activity_time > self._crash_times[gpu_id][-1]
                ):
                    del self._crash_times[gpu_id]
        gpus = list(self._cluster.gpus.values())
        return [g for g in gpus if len(self._crash_times.get(g.id, ())) < MAX_GPU_CRASHES] or gpus

    def _log_placement(self, scheduler: Scheduler) -> None:
        if scheduler.pools.keys() - self._logged_pool_names:
            for name, description in self._resource_manager.describe_placement().items():
                if name not in self._logged_pool_names:
                    log.info("%s: %s.", name, description)
            self._logged_pool_names |= scheduler.pools.keys()

    def _check_gpu_wait(self, total_count: int, now: float) -> None:
        if self._wait_start_time is None:
            self._wait_start_time, self._has_logged_wait = now, False
        wait_seconds, timeout = now - self._wait_start_time, self._resources.timeout
        if wait_seconds > timeout:
            raise FatalError(
                f"No GPU became available in {timeout:g} s; the cluster has {total_count}. "
                "Add GPU nodes, or raise resources.timeout."
            )
        if not self._has_logged_wait and (not total_count or wait_seconds > GPU_WAIT_LOG_DELAY_S):
            self._has_logged_wait = True
            log.info("Waiting for GPU nodes: the cluster has %d GPUs, none free.", total_count)
