"""Assign queued batches to workers. Pure: no Ray, no I/O and no clock."""

import itertools
from dataclasses import replace

from tiif_ray.scheduler.pools import (
    CheckpointQueue,
    EvaluatorPool,
    GeneratorPool,
    Pool,
    WorkerCommand,
    WorkerState,
)
from tiif_ray.scheduler.queues import Batch

MAX_CACHED_BYTES = 256 << 20
"""Of stored images queued in memory for one stage. Later ones are read from the run directory."""
MAX_UNSTORED_BYTES = 1 << 30
"""With `keep_images: false`, generators pause when one stage's queue holds more than this."""
BYTES_PER_WORKER = 16 << 20
"""Added to both limits for each worker."""
MAX_UNSTORED_BACKLOG_S = 60
"""They also pause when the stage's workers need longer than this to drain its queue."""
UNMEASURED_BACKLOG_FACTOR = 4
"""Until a stage's rate is measured, that limit is this multiple of its workers' capacity."""
HANG_TIMEOUT_FACTOR, MIN_HANG_TIMEOUT_S = 20, 600
"""A warm worker times out after this multiple of its pool's slowest batch, or the minimum."""


class Scheduler:
    def __init__(self, *, keep_images: bool = True) -> None:
        self.pools: dict[str, Pool] = {}
        self._keep_images = keep_images
        self._worker_ids = itertools.count()
        self._runnable_workers: set[WorkerState] = set()
        """Workers that may be given work in the next `schedule`."""
        self._starved_workers: dict[Pool, set[WorkerState]] = {}
        """Workers that had free capacity when their pool had nothing for them."""
        self._was_paused = False

    @property
    def workers(self) -> list[WorkerState]:
        return [worker for pool in self.pools.values() for worker in pool.workers]

    @property
    def is_drained(self) -> bool:
        return not any(
            any(worker.is_busy for worker in pool.workers) or pool.queued_count
            for pool in self.pools.values()
        )

    @property
    def is_paused(self) -> bool:
        """Back-pressure: images that are not stored must not pile up in memory."""
        return not self._keep_images and any(
            self._exceeds_bytes(pool, MAX_UNSTORED_BYTES) or _exceeds_backlog(pool)
            for pool in self.pools.values()
            if isinstance(pool, EvaluatorPool)
        )

    def add_pool(self, pool: Pool) -> None:
        self.pools[pool.name] = pool

    def add_worker(self, pool: Pool, gpu_ids: tuple[int, ...] = ()) -> WorkerState:
        worker = WorkerState(next(self._worker_ids), pool, gpu_ids)
        pool.workers.append(worker)
        return worker

    def remove_worker(self, worker: WorkerState) -> None:
        """Remove a retired or pre-empted worker, and requeue its batches unchanged."""
        worker.pool.remove_worker(worker)
        for batch, checkpoint in worker.calls.items():
            worker.pool.enqueue(batch, checkpoint)
        worker.is_ready, worker.calls = False, {}
        self.wake_pool(worker.pool)

    def remove_failed_worker(self, worker: WorkerState) -> dict[Batch, CheckpointQueue | None]:
        """Remove a crashed worker, and return its batches for the failure policy."""
        for checkpoint in filter(None, {worker.checkpoint, worker.next_checkpoint}):
            checkpoint.crash_count += 1
        calls, worker.calls = worker.calls, {}
        self.remove_worker(worker)
        return calls

    def mark_worker_ready(self, worker: WorkerState, now: float) -> None:
        assert worker.start_time is not None
        worker.is_ready, worker.last_activity_time = True, now
        worker.startup_seconds = now - worker.start_time
        worker.pool.load_seconds += worker.startup_seconds
        worker.pool.start_count += 1
        self._runnable_workers.add(worker)

    def enqueue_generation(
        self, pool: GeneratorPool, checkpoint: CheckpointQueue, batch: Batch | None = None
    ) -> None:
        """Queue a generation batch, or only its checkpoint, to be hashed."""
        pool.checkpoints[checkpoint.key] = checkpoint
        if batch is not None:
            checkpoint.queue.add(batch)
        self.wake_pool(pool)

    def enqueue_evaluation(self, pool: EvaluatorPool, batch: Batch) -> None:
        """Queue an evaluation batch."""
        if self._keep_images and self._exceeds_bytes(pool, MAX_CACHED_BYTES):
            batch = replace(batch, blobs=None, bytes_per_image=0)
        pool.enqueue(batch)
        self.wake_pool(pool)

    def retry_batch(self, pool: Pool, batch: Batch, checkpoint: CheckpointQueue | None) -> None:
        pool.enqueue(replace(batch, attempt_count=batch.attempt_count + 1), checkpoint)
        self.wake_pool(pool)

    def split_batch(
        self, pool: Pool, batch: Batch, checkpoint: CheckpointQueue | None, *, isolate: bool
    ) -> None:
        """Retry each item as a batch of its own, to find the one that fails."""
        batch = replace(batch, attempt_count=0, is_isolated=isolate)
        for index in range(len(batch)):
            self.retry_batch(pool, batch[index : index + 1], checkpoint)

    def finish_hash(self, worker: WorkerState, checkpoint: CheckpointQueue, now: float) -> None:
        worker.hashing.discard(checkpoint)
        worker.last_activity_time, checkpoint.hashing_worker, checkpoint.unplanned_count = (
            now,
            None,
            0,
        )
        self._runnable_workers.add(worker)
        self.wake_pool(worker.pool)

    def finish_batch(
        self,
        worker: WorkerState,
        batch: Batch,
        now: float,
        load_seconds: float = 0,
        preferred_batch_size: int | None = None,
    ) -> CheckpointQueue | None:
        """Record that a call returned. `load_seconds` of it were spent on loading weights."""
        pool, elapsed_seconds = worker.pool, now - worker.last_activity_time
        pool.returned_count += len(batch)
        pool.load_seconds += min(load_seconds, elapsed_seconds)
        pool.swap_count += load_seconds > 0
        pool.compute_seconds += max(elapsed_seconds - load_seconds, 0)
        pool.max_batch_seconds = max(pool.max_batch_seconds, elapsed_seconds - load_seconds)
        if not worker.warm_task_ids:
            cold_start_seconds = worker.startup_seconds + elapsed_seconds
            pool.cold_start_seconds = max(pool.cold_start_seconds, cold_start_seconds)
        worker.last_activity_time = now
        worker.warm_task_ids.add(batch.task_id)
        self._runnable_workers.add(worker)
        checkpoint = worker.calls.pop(batch)
        if checkpoint and preferred_batch_size:
            worker.batch_sizes[checkpoint.family] = preferred_batch_size
        return checkpoint

    def wake_pool(self, pool: Pool) -> None:
        self._runnable_workers |= self._starved_workers.pop(pool, set())

    def schedule(self, now: float) -> list[WorkerCommand]:
        paused = self.is_paused
        if self._was_paused and not paused:
            for pool in self.pools.values():
                self.wake_pool(pool)
        self._was_paused = paused
        commands: list[WorkerCommand] = []
        # Oldest first, so that surplus workers become idle and can be released.
        workers = sorted(self._runnable_workers, key=lambda worker: worker.id)
        self._runnable_workers = set()
        for worker in workers:
            if worker.is_ready and not worker.is_retiring:
                pool, was_busy = worker.pool, worker.is_busy
                commands += pool.assign_work(worker, paused=paused)
                if worker.is_busy and not was_busy:
                    worker.last_activity_time = now
                if (
                    isinstance(pool, EvaluatorPool)
                    or len(worker.calls) < pool.resource_request.max_in_flight
                ):
                    self._starved_workers.setdefault(pool, set()).add(worker)
        return commands

    def get_timed_out_workers(self, now: float, timeout: float) -> list[WorkerState]:
        def is_timed_out(worker: WorkerState) -> bool:
            if not worker.is_ready:
                return worker.start_time is not None and now - worker.start_time > timeout
            limit = timeout
            is_warm = worker.calls and all(b.task_id in worker.warm_task_ids for b in worker.calls)
            if (
                is_warm and worker.pool.resource_request.device != "remote"
            ):  # A server may ask for long waits.
                limit = max(MIN_HANG_TIMEOUT_S, HANG_TIMEOUT_FACTOR * worker.pool.max_batch_seconds)
            return worker.is_busy and now - worker.last_activity_time > min(timeout, limit)

        return list(filter(is_timed_out, self.workers))

    def _exceeds_bytes(self, pool: EvaluatorPool, limit: int) -> bool:
        worker_count = sum(len(pool.workers) for pool in self.pools.values())
        return pool.queue.memory_bytes > limit + BYTES_PER_WORKER * worker_count


def _exceeds_backlog(pool: EvaluatorPool) -> bool:
    """A pool without workers is waiting for its turn on a GPU, so only the byte limit applies."""
    if not (pool.workers and pool.queue.memory_bytes):
        return False
    limit = UNMEASURED_BACKLOG_FACTOR * pool.capacity
    if pool.seconds_per_image:
        limit = max(int(MAX_UNSTORED_BACKLOG_S / pool.seconds_per_image), pool.capacity)
    return pool.queue.item_count > limit * len(pool.workers)
