"""Run workers as Ray actors.

Each GPU is held by a `GpuReservation` actor, and workers are assigned to reserved GPUs by device
id. Ray's fractional GPUs cannot express which workers share a GPU. A pending reservation is demand
that a cluster autoscaler sees, and it ends with the driver.
"""

import contextlib
import itertools
import queue
import re
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tiif_ray.backends import ResourceAllocation
from tiif_ray.config.job import ResourcesConfig
from tiif_ray.errors import FatalError, WorkerError
from tiif_ray.executor.autoscaler import WorkerAutoscaler
from tiif_ray.executor.base import (
    CallFinished,
    Event,
    WorkerCall,
    WorkerDied,
    WorkerPreempted,
    WorkerStarted,
    WriteFinished,
)
from tiif_ray.executor.protocol import EvaluationRequest, SerializedError, WorkerConfig
from tiif_ray.executor.ray import actors
from tiif_ray.executor.ray.cluster import Cluster
from tiif_ray.executor.ray.metrics import JobMetrics
from tiif_ray.executor.ray.worker_logs import WorkerLogCollector
from tiif_ray.scheduler.placement import GpuInfo
from tiif_ray.scheduler.pools import EvaluatorPool, RunBatch, WorkerState
from tiif_ray.scheduler.resources import Node
from tiif_ray.scheduler.scheduler import Scheduler
from tiif_ray.storage.collector import WriteBatch
from tiif_ray.storage.job_record import JobStatus

CLOSE_TIMEOUT_S = 15
SHUTDOWN_TIMEOUT_S = 5
NODE_REFRESH_INTERVAL_S = 2

_GpuReservation = ray.remote(num_gpus=1, num_cpus=0)(actors.GpuReservation)
_CollectorActor = ray.remote(num_cpus=0)(actors.CollectorActor)
_GeneratorActor = ray.remote(actors.GeneratorActor)
_EvaluatorActor = ray.remote(actors.EvaluatorActor)

_Callback = Callable[[Future[Any]], Sequence[Event]]


@dataclass
class _WorkerHandle:
    name: str
    actor: Any
    gpu_ids: Sequence[int]
    process: Future[actors.ProcessInfo]

    def get_process(self) -> actors.ProcessInfo | None:
        is_known = self.process.done() and not self.process.exception()
        return self.process.result() if is_known else None


@dataclass
class _PendingShutdown:
    handle: _WorkerHandle
    closed: Future[Any]
    deadline: float


class RayExecutor:
    def __init__(
        self,
        job_id: str,
        resources: ResourcesConfig,
        config: WorkerConfig,
        cluster: Cluster,
        nodes: Mapping[str, Node],
    ) -> None:
        self.gpus: dict[int, GpuInfo] = {}
        self._job_id, self._resources, self._config = job_id, resources, config
        self._cluster, self._nodes, self._node_refresh_time = cluster, nodes, self.get_time()
        self._autoscaler = WorkerAutoscaler(self, resources, can_grow=not cluster.is_embedded)
        self._logs, self._metrics = WorkerLogCollector(config.output_directory), JobMetrics(job_id)
        self._completed: queue.SimpleQueue[tuple[_Callback, Future[Any]]] = queue.SimpleQueue()
        self._driver_node = NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), soft=False
        )
        self._ids = itertools.count()
        self._reservations: dict[int, Any] = {}
        self._device_ids: dict[int, str] = {}
        self._scheduler = Scheduler()
        self._handles: dict[WorkerState, _WorkerHandle] = {}
        self._pending_shutdowns: list[_PendingShutdown] = []
        self._collector: Any = None

    # The Executor protocol.

    def get_time(self) -> float:
        return time.monotonic()

    def get_gpu_count(self) -> int:
        return len(self.gpus)

    def scale_workers(self, scheduler: Scheduler, idle_timeout_s: float) -> None:
        self._scheduler, now = scheduler, self.get_time()
        for pending in [p for p in self._pending_shutdowns if p.closed.done() or now > p.deadline]:
            self._pending_shutdowns.remove(pending)
            self._kill_actor(pending.handle)
        self._autoscaler.update(scheduler, now, idle_timeout_s)

    def submit(self, call: WorkerCall) -> None:
        command, worker = call.command, call.command.worker
        method, blobs = self._handles[worker].actor.run, None
        if isinstance(call.request, EvaluationRequest):
            assert isinstance(command, RunBatch)
            references = [] if command.batch.blobs is None else [command.batch.blobs]
            reference = method.remote(call.request, references)
        else:  # The images stay in the object store, and never pass through the driver.
            reference, blobs = method.options(num_returns=2).remote(call.request)
        self._watch_worker(worker, reference, partial(CallFinished, worker, command, blobs=blobs))

    def kill_worker(self, worker: WorkerState) -> str | None:
        self._autoscaler.record_crash(worker, self.get_time())
        handle = self._handles.pop(worker, None)
        return self._kill_actor(handle) if handle else None

    def write_records(self, batch: WriteBatch, status: JobStatus) -> None:
        def handle_result(future: Future[Any]) -> list[Event]:
            if future.exception():
                self._collector = None
                return [WriteFinished(batch, is_written=False)]
            return [WriteFinished(batch, future.result() is None, future.result())]

        if self._collector is None:
            name = self._get_actor_name(f"collector-{next(self._ids)}")
            options = _CollectorActor.options(name=name, scheduling_strategy=self._driver_node)
            self._collector = options.remote(self._config)
        self._add_callback(self._collector.write_batch.remote(batch), handle_result)
        self._metrics.export_status(status)

    def poll(self, timeout: float) -> list[Event]:
        events: list[Event] = []
        with contextlib.suppress(queue.Empty):
            for index in range(self._completed.qsize() + 1):
                callback, future = self._completed.get(block=index == 0, timeout=timeout)
                events += callback(future)
        return events

    def shutdown(self) -> None:
        """End every actor. Idle workers get a few seconds to close their backends."""
        for worker in list(self._handles):
            if worker.is_ready and not worker.is_busy:
                self.stop_worker(worker)
            else:
                self._kill_actor(self._handles.pop(worker))
        wait([pending.closed for pending in self._pending_shutdowns], SHUTDOWN_TIMEOUT_S)
        for pending in self._pending_shutdowns:
            self._kill_actor(pending.handle)
        for actor in filter(None, (*self._reservations.values(), self._collector)):
            ray.kill(actor)
        self._logs.close(SHUTDOWN_TIMEOUT_S)

    # The WorkerCluster protocol.

    def list_nodes(self) -> Mapping[str, Node]:
        if self.get_time() - self._node_refresh_time > NODE_REFRESH_INTERVAL_S:
            self._nodes, self._node_refresh_time = self._cluster.list_nodes(), self.get_time()
        return self._nodes

    def request_gpus(self, count: int) -> None:
        pending_ids = [gpu_id for gpu_id in self._reservations if gpu_id not in self.gpus]
        for gpu_id in pending_ids[count:]:
            ray.kill(self._reservations.pop(gpu_id))
        for gpu_id in itertools.islice(self._ids, max(count - len(pending_ids), 0)):
            actor = _GpuReservation.options(name=self._get_actor_name(f"gpu-{gpu_id}")).remote()
            self._reservations[gpu_id] = actor
            self._add_callback(actor.describe_gpu.remote(), partial(self._update_gpu, gpu_id))

    def release_gpu(self, gpu: GpuInfo) -> None:
        del self.gpus[gpu.id]
        ray.kill(self._reservations.pop(gpu.id))

    def are_gpus_free(self, gpu_ids: Sequence[int]) -> bool:
        return all(set(p.handle.gpu_ids).isdisjoint(gpu_ids) for p in self._pending_shutdowns)

    def start_worker(self, worker: WorkerState, allocation: ResourceAllocation) -> None:
        pool = worker.pool
        name = "-".join(re.findall(r"\w+", f"{pool.name} {worker.id}"))
        options: dict[str, Any] = {"name": self._get_actor_name(name), "num_cpus": 0}
        if worker.gpu_ids:
            node_id = self.gpus[worker.gpu_ids[0]].node
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node_id, soft=False)
        elif (
            pool.resource_request.device == "remote"
        ):  # That node has the API keys, and is not pre-empted.
            options["scheduling_strategy"] = self._driver_node
        else:  # num_cpus=0.01 keeps the actor off a head node started with --num-cpus=0.
            options |= {"num_cpus": 0.01, "scheduling_strategy": "SPREAD"}
        if isinstance(pool, EvaluatorPool):
            actor_class = _EvaluatorActor.options(**options, max_concurrency=10_000)
        else:
            actor_class = _GeneratorActor.options(
                **options, max_concurrency=pool.resource_request.max_in_flight + 4
            )
        device_ids = [self._device_ids[gpu_id] for gpu_id in worker.gpu_ids]
        actor = actor_class.remote(self._config, allocation, device_ids)
        process = actor.describe_process.remote().future()
        self._handles[worker] = _WorkerHandle(name, actor, worker.gpu_ids, process)
        arguments = [pool.spec] if isinstance(pool, EvaluatorPool) else []

        # An evaluator that blocks its loop while loading would also block describe_process.
        def start_backend(_: Future[Any]) -> list[Event]:
            if worker in self._handles:
                reference = actor.start.remote(*arguments)
                self._watch_worker(worker, reference, partial(WorkerStarted, worker))
            return []

        process.add_done_callback(lambda future: self._completed.put((start_backend, future)))

    def stop_worker(self, worker: WorkerState) -> None:
        if handle := self._handles.pop(worker, None):
            closed, deadline = (
                handle.actor.close.remote().future(),
                self.get_time() + CLOSE_TIMEOUT_S,
            )
            self._pending_shutdowns.append(_PendingShutdown(handle, closed, deadline))

    def _get_actor_name(self, name: str) -> str:
        return f"tiif-ray/{self._job_id}/{name}"

    def _add_callback(self, reference: Any, callback: _Callback) -> None:
        """Have `poll` run the callback on the driver's thread once the call has ended."""
        reference.future().add_done_callback(lambda future: self._completed.put((callback, future)))

    def _watch_worker(
        self, worker: WorkerState, reference: Any, create_event: Callable[[Any], Event]
    ) -> None:
        handle = self._handles[worker]

        def handle_result(future: Future[Any]) -> list[Event]:
            if (exception := future.exception()) is None:
                return [create_event(future.result())]
            error = SerializedError(WorkerError, _summarize_error(exception), str(exception))
            if process := handle.get_process():
                error = replace(error, host=process.host, pid=process.pid)
            return [WorkerDied(worker, error)]

        self._add_callback(reference, handle_result)

    def _kill_actor(self, handle: _WorkerHandle) -> str | None:
        """Return the location to which its output is copied."""
        ray.kill(handle.actor)
        if (process := handle.get_process()) is None:
            return None
        name = f"logs/{self._job_id}/workers/{handle.name}.log"
        self._logs.save_output(process, name)
        return f"{self._config.output_directory}/{name}"

    def _update_gpu(self, gpu_id: int, future: Future[Any]) -> list[Event]:
        """Handle the end of `describe_gpu` or of `hold_gpu`."""
        if gpu_id not in self._reservations:
            return []
        error = future.exception()
        is_init_error = getattr(error, "actor_init_failed", False)
        if error and (is_init_error or isinstance(error, ray.exceptions.RayTaskError)):
            raise FatalError(f"A GPU reservation failed: {_summarize_error(error)}")
        if error:
            del self._reservations[gpu_id]
            self.gpus.pop(gpu_id, None)
            workers = [worker for worker in self._scheduler.workers if gpu_id in worker.gpu_ids]
            return [WorkerPreempted(worker) for worker in workers]
        node_id, self._device_ids[gpu_id], memory_gb = future.result()
        self.gpus[gpu_id] = GpuInfo(gpu_id, node_id, self._resources.gpu_memory_gb or memory_gb)
        reference = self._reservations[gpu_id].hold_gpu.remote()
        self._add_callback(reference, partial(self._update_gpu, gpu_id))
        return []


def _summarize_error(error: BaseException) -> str:
    """Ray's error texts are a page long, and one line of them has the cause."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    if "Worker unexpectedly exits" in lines[-1] or "connection error" in lines[-1]:
        return "its process crashed or was killed, possibly for lack of memory"
    return (lines[0] if isinstance(error, ray.exceptions.OutOfMemoryError) else lines[-1])[:500]
