"""Worker pools, and the policy by which each assigns batches to one of its workers."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from tiif_ray.backends import EvaluatorSpec, ResourceRequest
from tiif_ray.scheduler.queues import Batch, BatchQueue


@dataclass(eq=False)
class CheckpointQueue:
    """One set of weights, and all the generation work that needs them."""

    key: Hashable
    family: str
    """Checkpoints of one family are swapped without rebuilding the pipeline."""
    batch_size: int
    priority: tuple[int, ...] = ()
    """Lower values are scheduled first."""
    unplanned_count: int = 0
    """An upper bound on the images to be planned once a worker has hashed the weights."""
    crash_count: int = 0
    """After a crash it is scheduled last, which separates a faulty GPU from faulty weights."""
    hashing_worker: WorkerState | None = None
    queue: BatchQueue = field(default_factory=BatchQueue)
    active_workers: set[WorkerState] = field(default_factory=set)
    prefetching_workers: set[WorkerState] = field(default_factory=set)

    @property
    def remaining_count(self) -> int:
        return self.queue.item_count + self.unplanned_count

    @property
    def remaining_per_worker(self) -> float:
        return self.remaining_count / max(len(self.active_workers), 1)


@dataclass(eq=False)
class WorkerState:
    id: int
    pool: Pool
    gpu_ids: tuple[int, ...] = ()
    start_time: float | None = None
    """When its process was requested. None while other workers still occupy its GPUs."""
    startup_seconds: float = 0.0
    is_ready: bool = False
    is_retiring: bool = False
    calls: dict[Batch, CheckpointQueue | None] = field(default_factory=dict)
    """The batches in flight."""
    hashing: set[CheckpointQueue] = field(default_factory=set)
    checkpoint: CheckpointQueue | None = None
    next_checkpoint: CheckpointQueue | None = None
    prefetched_checkpoint: CheckpointQueue | None = None
    warm_task_ids: set[int] = field(default_factory=set)
    """The tasks of which it has finished a batch."""
    batch_sizes: dict[str, int] = field(default_factory=dict)
    """By family, the batch size that it measured on its own GPUs."""
    last_activity_time: float = 0.0
    """When it last finished a call, or received one while idle."""

    @property
    def is_busy(self) -> bool:
        return bool(self.calls or self.hashing)

    @property
    def is_isolating(self) -> bool:
        return len(self.calls) == 1 and next(iter(self.calls)).is_isolated


@dataclass(frozen=True, slots=True)
class RunBatch:
    worker: WorkerState
    batch: Batch


@dataclass(frozen=True, slots=True)
class HashCheckpoint:
    worker: WorkerState
    checkpoint: CheckpointQueue


@dataclass(frozen=True, slots=True)
class PrefetchCheckpoint:
    worker: WorkerState
    checkpoint: CheckpointQueue


WorkerCommand = RunBatch | HashCheckpoint | PrefetchCheckpoint


@dataclass(eq=False)
class Pool:
    name: str
    resource_request: ResourceRequest
    max_workers: int | None = None
    workers: list[WorkerState] = field(default_factory=list)
    returned_count: int = 0
    """Items in the calls that have returned, whatever their result."""
    compute_seconds: float = 0.0
    """Worker seconds, as is `load_seconds`."""
    load_seconds: float = 0.0
    start_count: int = 0
    swap_count: int = 0
    max_batch_seconds: float = 0.0
    cold_start_seconds: float = 0.0
    """The longest time that a worker took to start and to finish its first batch."""

    @property
    def seconds_per_image(self) -> float:
        return self.compute_seconds / self.returned_count if self.returned_count else 0.0

    @property
    def seconds_to_start(self) -> float:
        return self.load_seconds / max(self.start_count, self.swap_count, 1)

    @property
    def queued_count(self) -> int:
        """Items that are not assigned to a worker."""
        raise NotImplementedError

    @property
    def remaining_count(self) -> int:
        """Items that are queued, in flight or expected, excluding sanity checks."""
        return self.queued_count + sum(
            len(batch) for worker in self.workers for batch in worker.calls
        )

    def assign_work(self, worker: WorkerState, *, paused: bool) -> list[WorkerCommand]:
        raise NotImplementedError

    def enqueue(self, batch: Batch, checkpoint: CheckpointQueue | None) -> None:
        raise NotImplementedError

    def remove_batches(self, task_id: int | None = None) -> list[Batch]:
        """Remove the queued batches of one task, or all queued batches."""
        raise NotImplementedError

    def remove_worker(self, worker: WorkerState) -> None:
        self.workers.remove(worker)


@dataclass(eq=False)
class GeneratorPool(Pool):
    checkpoints: dict[Hashable, CheckpointQueue] = field(default_factory=dict)
    """A superset of those with queued work."""

    @property
    def queued_count(self) -> int:
        return sum(checkpoint.remaining_count for checkpoint in self.checkpoints.values())

    @property
    def images_per_swap(self) -> float:
        """The cost of loading a checkpoint, in images."""
        return self.seconds_to_start / self.seconds_per_image if self.compute_seconds else 0.0

    def get_target_worker_count(self) -> int:
        """Return the number of workers whose start-up the queued work amortises."""
        checkpoints = self.checkpoints.values()
        batch_count = sum(math.ceil(c.remaining_count / c.batch_size) for c in checkpoints)
        return min(batch_count, math.ceil(self.queued_count / max(self.images_per_swap, 1)))

    def assign_work(self, worker: WorkerState, *, paused: bool) -> list[WorkerCommand]:
        commands: list[WorkerCommand] = []
        while len(worker.calls) < self.resource_request.max_in_flight and not worker.is_isolating:
            if worker.checkpoint is None or not worker.checkpoint.remaining_count:
                self._switch_checkpoint(worker)
            checkpoint = worker.checkpoint
            if checkpoint is None or not checkpoint.remaining_count or paused:
                break
            batch_size = worker.batch_sizes.get(checkpoint.family, checkpoint.batch_size)
            batch = checkpoint.queue.pop(batch_size, is_worker_idle=not worker.calls)
            if batch is None:
                needs_hash = checkpoint.unplanned_count
                return commands + (_prepare_checkpoint(worker, checkpoint) if needs_hash else [])
            worker.calls[batch] = checkpoint
            commands.append(RunBatch(worker, batch))
        # Prefetch only once the current weights are loaded, so that the two reads do not compete.
        if any(batch.task_id in worker.warm_task_ids for batch in worker.calls):
            if worker.next_checkpoint is None or not worker.next_checkpoint.remaining_count:
                self._reserve_next_checkpoint(worker)
            if worker.next_checkpoint:
                commands += _prepare_checkpoint(worker, worker.next_checkpoint)
        return commands

    def enqueue(self, batch: Batch, checkpoint: CheckpointQueue | None) -> None:
        assert checkpoint is not None
        self.checkpoints.setdefault(checkpoint.key, checkpoint).queue.add(batch)

    def remove_batches(self, task_id: int | None = None) -> list[Batch]:
        return [batch for c in self.checkpoints.values() for batch in c.queue.remove(task_id)]

    def remove_worker(self, worker: WorkerState) -> None:
        super().remove_worker(worker)
        for checkpoint in filter(None, (worker.checkpoint, worker.next_checkpoint)):
            checkpoint.active_workers.discard(worker)
            checkpoint.prefetching_workers.discard(worker)
        for checkpoint in worker.hashing:
            checkpoint.hashing_worker = None

    def _switch_checkpoint(self, worker: WorkerState) -> None:
        """Select an unassigned checkpoint, or else the one with the most work for each worker."""
        self.checkpoints = {key: c for key, c in self.checkpoints.items() if c.remaining_count}
        unassigned = [c for c in self.checkpoints.values() if not c.active_workers]
        selected = worker.next_checkpoint
        if selected not in unassigned:
            selected = _select_checkpoint(worker, unassigned)
        if selected is None:
            selected = max(
                self.checkpoints.values(), key=lambda c: c.remaining_per_worker, default=None
            )
            if selected is None or selected.remaining_per_worker <= self.images_per_swap:
                return
        if worker.checkpoint:
            worker.checkpoint.active_workers.discard(worker)
        if worker.next_checkpoint:
            worker.next_checkpoint.prefetching_workers.discard(worker)
        worker.checkpoint, worker.next_checkpoint = selected, None
        selected.active_workers.add(worker)

    def _reserve_next_checkpoint(self, worker: WorkerState) -> None:
        unassigned = [
            c
            for c in self.checkpoints.values()
            if c.remaining_count
            and not (c.active_workers or c.prefetching_workers or c.crash_count)
        ]
        if worker.next_checkpoint:
            worker.next_checkpoint.prefetching_workers.discard(worker)
        worker.next_checkpoint = _select_checkpoint(worker, unassigned)
        if worker.next_checkpoint:
            worker.next_checkpoint.prefetching_workers.add(worker)


@dataclass(eq=False)
class EvaluatorPool(Pool):
    has_fixed_size: bool = False
    """Keep `max_workers` workers, whatever the backlog."""
    spec: EvaluatorSpec | None = None
    queue: BatchQueue = field(default_factory=BatchQueue)
    sanity_check_queue: BatchQueue = field(default_factory=BatchQueue)
    """The batches of sanity checks."""
    is_checking: bool = False
    """While it is set, only `sanity_check_queue` is served."""
    expected_count: int = 0
    """Items whose images are still to be generated."""

    @property
    def queued_count(self) -> int:
        return self.queue.item_count + self.sanity_check_queue.item_count

    @property
    def remaining_count(self) -> int:
        in_flight = (b for worker in self.workers for b in worker.calls if not b.is_sanity_check)
        return self.queue.item_count + self.expected_count + sum(map(len, in_flight))

    @property
    def capacity(self) -> int:
        """The items that one worker holds at once."""
        return self.resource_request.batch_size * self.resource_request.max_in_flight

    def assign_work(self, worker: WorkerState, *, paused: bool) -> list[WorkerCommand]:
        commands: list[WorkerCommand] = []
        queue = self.sanity_check_queue if self.is_checking else self.queue
        free_count = self.capacity - sum(map(len, worker.calls))
        while free_count > 0 and not worker.is_isolating:
            batch = queue.pop(self.resource_request.batch_size, is_worker_idle=not worker.calls)
            if batch is None:
                break
            free_count -= len(batch)
            worker.calls[batch] = None
            commands.append(RunBatch(worker, batch))
        return commands

    def enqueue(self, batch: Batch, checkpoint: CheckpointQueue | None = None) -> None:
        (self.sanity_check_queue if batch.is_sanity_check else self.queue).add(batch)

    def remove_batches(self, task_id: int | None = None) -> list[Batch]:
        return self.sanity_check_queue.remove(task_id) + self.queue.remove(task_id)


def _select_checkpoint(
    worker: WorkerState, candidates: list[CheckpointQueue]
) -> CheckpointQueue | None:
    family = worker.checkpoint.family if worker.checkpoint else None
    return min(
        candidates,
        key=lambda c: (c.crash_count, bool(c.prefetching_workers), c.family != family, c.priority),
        default=None,
    )


def _prepare_checkpoint(worker: WorkerState, checkpoint: CheckpointQueue) -> list[WorkerCommand]:
    """Hash a checkpoint that has no cache key yet, which also prefetches it; else prefetch it."""
    if checkpoint.unplanned_count:
        if checkpoint.hashing_worker is not None:
            return []
        checkpoint.hashing_worker = worker
        worker.hashing.add(checkpoint)
        return [HashCheckpoint(worker, checkpoint)]
    if worker.prefetched_checkpoint is checkpoint:
        return []
    worker.prefetched_checkpoint = checkpoint
    return [PrefetchCheckpoint(worker, checkpoint)]
