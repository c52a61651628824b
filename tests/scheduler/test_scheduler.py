from dataclasses import replace

import numpy as np
import pytest

from tiif_ray.backends import ResourceRequest
from tiif_ray.scheduler import scheduler as limits
from tiif_ray.scheduler.pools import (
    CheckpointQueue,
    EvaluatorPool,
    GeneratorPool,
    PrefetchCheckpoint,
    RunBatch,
)
from tiif_ray.scheduler.queues import Batch
from tiif_ray.scheduler.scheduler import Scheduler

IMAGE_BYTES = 2 << 20


def create_sweep(sizes, batch_size=2, **options):
    scheduler, pool = Scheduler(**options), GeneratorPool("generate", ResourceRequest(device="cpu"))
    scheduler.add_pool(pool)
    for task_id, size in enumerate(sizes):
        checkpoint = CheckpointQueue(task_id, "model", batch_size, (task_id,))
        scheduler.enqueue_generation(pool, checkpoint, Batch(task_id, np.arange(size)))
    return scheduler, pool


def add_ready_worker(scheduler, pool):
    worker = scheduler.add_worker(pool)
    worker.start_time = 0
    scheduler.mark_worker_ready(worker, 0)
    return worker


def schedule_batches(scheduler):
    return [command for command in scheduler.schedule(0) if isinstance(command, RunBatch)]


def generate_until_paused(scheduler, worker, judge):
    while schedule_batches(scheduler) or worker.calls:
        batch = next(iter(worker.calls))
        scheduler.finish_batch(worker, batch, 0)
        scheduler.enqueue_evaluation(
            judge, replace(batch, blobs=object(), bytes_per_image=IMAGE_BYTES)
        )


def test_schedule_prefetches_next_checkpoint_once_worker_is_warm():
    scheduler, pool = create_sweep([8, 4])
    worker, commands = add_ready_worker(scheduler, pool), []
    while not scheduler.is_drained:
        commands += scheduler.schedule(0)
        scheduler.finish_batch(worker, next(iter(worker.calls)), 0)
    trace = ["prefetch" if isinstance(c, PrefetchCheckpoint) else c.batch.task_id for c in commands]
    assert trace == [0, 0, 0, "prefetch", 0, 1, 1]


def test_schedule_assigns_surplus_worker_to_largest_checkpoint():
    scheduler, pool = create_sweep([8, 40])
    workers = [add_ready_worker(scheduler, pool) for _ in range(3)]
    schedule_batches(scheduler)
    assert [worker.checkpoint.key for worker in workers] == [0, 1, 1]


def test_schedule_defers_checkpoint_after_crash():
    scheduler, pool = create_sweep([8, 8])
    worker = add_ready_worker(scheduler, pool)
    schedule_batches(scheduler)
    scheduler.remove_failed_worker(worker)
    add_ready_worker(scheduler, pool)
    assert {command.batch.task_id for command in schedule_batches(scheduler)} == {1}


def test_schedule_runs_isolated_batch_as_only_call():
    scheduler, pool = create_sweep([2])
    worker = add_ready_worker(scheduler, pool)
    schedule_batches(scheduler)
    [(batch, checkpoint)] = scheduler.remove_failed_worker(worker).items()
    scheduler.split_batch(pool, batch, checkpoint, isolate=True)
    add_ready_worker(scheduler, pool)
    assert [command.batch.rows.tolist() for command in schedule_batches(scheduler)] == [[0]]


def test_schedule_uses_batch_size_that_worker_reported():
    scheduler, pool = create_sweep([20, 20])
    worker = add_ready_worker(scheduler, pool)
    sizes = []
    while not scheduler.is_drained:
        sizes += [len(command.batch) for command in schedule_batches(scheduler)]
        scheduler.finish_batch(worker, next(iter(worker.calls)), 0, preferred_batch_size=16)
    assert sizes == [2, 2, 16, 16, 4]


@pytest.mark.parametrize("keep_images", [True, False])
def test_scheduler_bounds_queued_bytes(keep_images):
    scheduler, pool = create_sweep([10_000], batch_size=10, keep_images=keep_images)
    judge = EvaluatorPool("judge", ResourceRequest(device="cpu", batch_size=100))
    scheduler.add_pool(judge)
    worker = add_ready_worker(scheduler, pool)
    generate_until_paused(scheduler, worker, judge)
    limit = limits.MAX_CACHED_BYTES if keep_images else limits.MAX_UNSTORED_BYTES
    assert limit < judge.queue.memory_bytes <= limit + limits.BYTES_PER_WORKER + 20 * IMAGE_BYTES
    assert (pool.queued_count == 0) == keep_images  # Stored images wait in the run directory.
    add_ready_worker(scheduler, judge)
    commands = schedule_batches(scheduler) + schedule_batches(scheduler)
    assert any(command.worker is worker for command in commands) != keep_images


def test_scheduler_limits_unstored_backlog_to_one_minute():
    scheduler, pool = create_sweep([10_000], batch_size=4, keep_images=False)
    judge = EvaluatorPool(
        "judge", ResourceRequest(device="cpu"), returned_count=10, compute_seconds=20
    )
    scheduler.add_pool(judge)
    scheduler.add_worker(judge)
    generate_until_paused(scheduler, add_ready_worker(scheduler, pool), judge)
    assert 30 < judge.queue.item_count <= 30 + 2 * 4


def test_get_timed_out_workers_allows_cold_worker_more_time():
    scheduler, pool = create_sweep([100])
    worker = add_ready_worker(scheduler, pool)
    schedule_batches(scheduler)
    assert scheduler.get_timed_out_workers(3000, timeout=3600) == []
    scheduler.finish_batch(worker, next(iter(worker.calls)), 2)
    assert scheduler.get_timed_out_workers(500, timeout=3600) == []
    assert scheduler.get_timed_out_workers(700, timeout=3600) == [worker]
