"""Run every worker in the calling process, one call at a time.

It leaves the process's environment, import path, signal handlers and thread counts unchanged.
"""

import asyncio
import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import partial
from typing import Any, cast

from tiif_ray.backends import ResourceAllocation
from tiif_ray.config.job import Job
from tiif_ray.executor.base import CallFinished, Event, WorkerCall, WorkerStarted, WriteFinished
from tiif_ray.executor.hardware import get_local_node
from tiif_ray.executor.protocol import EvaluationRequest, WorkerConfig
from tiif_ray.executor.workers import Blobs, EvaluatorWorker, GeneratorWorker
from tiif_ray.scheduler.placement import GpuInfo, uses_gpu
from tiif_ray.scheduler.pools import EvaluatorPool, Pool, RunBatch, WorkerState
from tiif_ray.scheduler.resources import ResourceManager
from tiif_ray.scheduler.scheduler import Scheduler
from tiif_ray.storage.collector import Collector, WriteBatch
from tiif_ray.storage.job_record import JobStatus

log = logging.getLogger(__name__)

CLOSE_TIMEOUT_S = 15
_NODE_ID = "local"


class InlineExecutor:
    """Each pool has one worker, which lives until the job ends."""

    def __init__(self, job: Job) -> None:
        self._config = WorkerConfig(job.out, job.keep_images, job.resources.storage_wait)
        self._collector = Collector(job.out, job.resources.storage_wait)
        self._node = get_local_node(job.resources.gpu_memory_gb)
        self._gpus = [
            GpuInfo(n, _NODE_ID, self._node.gpu_memory_gb) for n in range(self._node.gpus)
        ]
        self._resource_manager = ResourceManager(job.resources, can_grow=False)
        self._workers: dict[WorkerState, GeneratorWorker | EvaluatorWorker] = {}
        self._calls: deque[tuple[WorkerState, Callable[[], Event]]] = deque()
        self._write_events: list[Event] = []
        # Evaluators get a loop on another thread, since the caller may be running its own.
        self._loop, self._stop_event = asyncio.new_event_loop(), asyncio.Event()
        self._loop_thread = threading.Thread(target=self._run_event_loop, daemon=True)
        self._loop_thread.start()

    def get_time(self) -> float:
        return time.monotonic()

    def get_gpu_count(self) -> int:
        return len({gpu_id for worker in self._workers for gpu_id in worker.gpu_ids})

    def scale_workers(self, scheduler: Scheduler, idle_timeout_s: float) -> None:
        pools = list(scheduler.pools.values())
        policy = self._resource_manager.update(pools, {_NODE_ID: self._node}, self._gpus)
        for pool in pools:
            if not pool.workers and (pool.queued_count or pool.remaining_count):
                gpus = self._gpus[: pool.resource_request.gpus] if uses_gpu(pool, policy) else []
                worker = scheduler.add_worker(pool, tuple(gpu.id for gpu in gpus))
                self._calls.append((worker, partial(self._start_worker, worker, gpus)))

    def submit(self, call: WorkerCall) -> None:
        self._calls.append((call.command.worker, partial(self._run_call, call)))

    def kill_worker(self, worker: WorkerState) -> None:
        self._calls = deque(call for call in self._calls if call[0] is not worker)
        instance = self._workers.pop(worker, None)
        try:
            if isinstance(instance, EvaluatorWorker):
                self._run_coroutine(instance.close(), CLOSE_TIMEOUT_S)
            elif instance:
                instance.close()
        except Exception as error:  # The results are complete without it.
            log.warning('The worker of pool "%s" did not close: %r', worker.pool.name, error)

    def write_records(self, batch: WriteBatch, status: JobStatus) -> None:
        self._collector.write_batch(batch)
        self._write_events.append(WriteFinished(batch, is_written=True))

    def poll(self, timeout: float) -> list[Event]:
        events, self._write_events = self._write_events, []
        if self._calls:
            events.append(self._calls.popleft()[1]())
        elif not events:
            time.sleep(timeout)
        return events

    def shutdown(self) -> None:
        for worker in list(self._workers):
            self.kill_worker(worker)
        self._loop.call_soon_threadsafe(self._stop_event.set)
        # After Ctrl-C, a load may still block the loop. The evaluator then closes once it returns.
        self._loop_thread.join(CLOSE_TIMEOUT_S)

    def _run_event_loop(self) -> None:
        """`asyncio.run` cancels the remaining tasks and closes the loop."""
        asyncio.run(self._stop_event.wait(), loop_factory=lambda: self._loop)

    def _start_worker(self, worker: WorkerState, gpus: list[GpuInfo]) -> Event:
        pool, allocation = worker.pool, self._allocate_resources(worker.pool, gpus)
        worker.start_time = self.get_time()
        if not isinstance(pool, EvaluatorPool):
            self._workers[worker] = GeneratorWorker(self._config, allocation)
            return WorkerStarted(worker)
        assert pool.spec is not None
        instance = self._workers[worker] = EvaluatorWorker(self._config, allocation)
        return WorkerStarted(worker, self._run_coroutine(instance.open(pool.spec)))

    def _allocate_resources(self, pool: Pool, gpus: list[GpuInfo]) -> ResourceAllocation:
        """Backends apply `threads` to torch, so it must be the count that torch already has."""
        default_count = os.environ.get("OMP_NUM_THREADS") or self._node.cpus
        torch = sys.modules.get("torch")
        thread_count = torch.get_num_threads() if torch else int(default_count)
        return replace(self._resource_manager.allocate(pool, gpus), threads=thread_count)

    def _run_call(self, call: WorkerCall) -> Event:
        command, request = call.command, call.request
        instance = self._workers[command.worker]
        if isinstance(request, EvaluationRequest):
            assert isinstance(instance, EvaluatorWorker) and isinstance(command, RunBatch)
            blobs = cast(Blobs, command.batch.blobs or {})
            result = self._run_coroutine(instance.run(request, blobs))
            return CallFinished(command.worker, command, result)
        assert isinstance(instance, GeneratorWorker)
        return CallFinished(command.worker, command, *instance.run(request))

    def _run_coroutine[T](
        self, coroutine: Coroutine[Any, Any, T], timeout: float | None = None
    ) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(timeout)
