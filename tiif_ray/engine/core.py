"""The engine's loop: schedule, submit to the executor, and update from its output.

It imports no Ray and reads no clock but the executor's, so it also drives a simulated cluster.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from tiif_ray.engine.context import EngineContext
from tiif_ray.engine.failure_handler import FailureHandler
from tiif_ray.engine.failure_policy import WorkerTimeoutError
from tiif_ray.engine.progress import ProgressReporter
from tiif_ray.engine.stage import Stage
from tiif_ray.engine.sweep import Sweep
from tiif_ray.engine.task import Task, TaskStatus
from tiif_ray.engine.work_index import WorkStatus
from tiif_ray.errors import FatalError, WorkerError
from tiif_ray.executor import protocol
from tiif_ray.executor.base import (
    CallFinished,
    Event,
    Executor,
    WorkerCall,
    WorkerDied,
    WorkerPreempted,
    WorkerStarted,
    WriteFinished,
)
from tiif_ray.executor.protocol import BatchResult, HashResult, SerializedError
from tiif_ray.records import EvaluationResult, JudgeResult
from tiif_ray.scheduler.pools import HashCheckpoint, Pool, RunBatch, WorkerCommand, WorkerState
from tiif_ray.scheduler.queues import Batch
from tiif_ray.storage import schemas
from tiif_ray.storage.segments import CONTROLS

TICK_INTERVAL_S = 0.25
WRITE_INTERVAL_S = 1.0


class EngineCore:
    def __init__(
        self,
        context: EngineContext,
        sweep: Sweep,
        executor: Executor,
        progress: ProgressReporter,
        on_task_written: Callable[[Task], None],
    ) -> None:
        self._context, self._sweep, self._executor = context, sweep, executor
        self._scheduler, self._task_manager = context.scheduler, context.task_manager
        self._progress, self._on_task_written = progress, on_task_written
        self._failures = FailureHandler(context)
        self._tick_time = self._write_time = -math.inf
        self._is_writing = False
        self._unwritten_tasks: list[Task] = []
        """Finished tasks whose last records are in the write that is in flight."""
        self._expected_counts: dict[Pool, int] = {}

    def step(self) -> None:
        now = self._executor.get_time()
        if now - self._tick_time >= TICK_INTERVAL_S:
            self._tick_time = now
            self._run_periodic_work(now)
        for call in self.schedule(now):
            self._executor.submit(call)
        self.update_from_output(self._executor.poll(TICK_INTERVAL_S / 2))

    def schedule(self, now: float) -> list[WorkerCall]:
        requests = (
            (command, self._build_request(command)) for command in self._scheduler.schedule(now)
        )
        return [WorkerCall(command, request) for command, request in requests if request]

    def update_from_output(self, events: Iterable[Event]) -> None:
        now = self._executor.get_time()
        for event in events:
            if isinstance(event, WriteFinished):
                self._finish_write(event)
                continue
            worker = event.worker
            if worker not in worker.pool.workers:  # It was replaced, and its work requeued.
                continue
            match event:
                case WorkerStarted(error=None):
                    self._scheduler.mark_worker_ready(worker, now)
                case WorkerStarted(error=SerializedError() as error) | WorkerDied(error=error):
                    self._fail_worker(worker, error)
                case WorkerPreempted():
                    self._executor.kill_worker(worker)
                    self._scheduler.remove_worker(worker)
                    message = f'Worker {worker.id} of pool "{worker.pool.name}" lost its GPU.'
                    self._context.failure_log.report_failure(message)
                case CallFinished():
                    self._finish_call(event, now)

    def _run_periodic_work(self, now: float) -> None:
        self._sweep.poll()
        self._task_manager.refresh()
        timeout = self._context.job.resources.timeout
        for worker in self._scheduler.get_timed_out_workers(now, timeout):
            activity = "returned no result" if worker.is_ready else "did not finish loading"
            seconds = now - (
                worker.last_activity_time if worker.is_ready else worker.start_time or 0
            )
            message = f"it {activity} in {seconds:.0f} s (resources.timeout={timeout:g})"
            self._fail_worker(worker, SerializedError(WorkerTimeoutError, message))
        self._executor.scale_workers(self._scheduler, self._sweep.get_idle_timeout())
        future_count = self._sweep.estimate_future_images()
        self._expected_counts = {
            pool: (pool.queued_count + future_count) // max(len(pool.workers), 1)
            for pool in self._scheduler.pools.values()
        }
        self._progress.record_gpu_count(self._executor.get_gpu_count(), now)
        if not self._is_writing and now - self._write_time >= WRITE_INTERVAL_S:
            self._is_writing, self._write_time = True, now
            self._context.failure_log.flush()
            status, write_buffer = self._progress.update(), self._context.write_buffer
            if write_buffer.in_flight is None:
                self._unwritten_tasks += self._task_manager.pop_finished_tasks()
            self._executor.write_records(write_buffer.get_next_batch(), status)

    def _finish_write(self, event: WriteFinished) -> None:
        self._is_writing = False
        if event.error:
            raise FatalError(event.error.message)
        if event.is_written:
            self._context.write_buffer.acknowledge(event.batch)
            tasks, self._unwritten_tasks = self._unwritten_tasks, []
            for task in tasks:
                self._on_task_written(task)

    def _build_request(
        self, command: WorkerCommand
    ) -> protocol.GeneratorRequest | protocol.EvaluationRequest | None:
        if not isinstance(command, RunBatch):
            tasks = self._context.pools.tasks_by_checkpoint[command.checkpoint]
            spec = tasks[-1].spec
            if spec.generator is None:
                return None
            if isinstance(command, HashCheckpoint):
                artifacts = self._task_manager.get_unhashed_artifacts(spec)
                return protocol.HashRequest(spec.generator, artifacts)
            return protocol.PrefetchRequest(spec.generator)
        batch, items = command.batch, self._context.get_items(command.batch)
        if batch.image_ids is not None:
            inputs = [item.evaluation_input for item in items]
            return protocol.EvaluationRequest(batch.image_ids.astype(str).tolist(), inputs)
        task = self._task_manager.tasks[batch.task_id]
        prompts, seeds = [item.prompt for item in items], [item.seed for item in items]
        if task.spec.live_model:
            return protocol.LiveGenerationRequest(task.spec.live_model.generate, prompts, seeds)
        if task.spec.generator is None:
            files = (item.keys.files[item.row] for item in items if item.keys.files)
            return protocol.ImportRequest(list(filter(None, files)))
        return protocol.GenerationRequest(
            task.spec.generator,
            task.spec.fingerprints,
            task.state.content_digests,
            prompts,
            seeds,
            max(self._expected_counts.get(command.worker.pool, 0), len(items)),
        )

    def _fail_worker(self, worker: WorkerState, error: SerializedError) -> None:
        output_location = self._executor.kill_worker(worker)
        self._failures.handle_worker_failure(worker, error, output_location)

    def _finish_call(self, event: CallFinished, now: float) -> None:
        worker, command, result = event.worker, event.command, event.result
        results = result.results if isinstance(result, BatchResult) else [result]
        errors = (r for r in results if isinstance(r, SerializedError))
        if error := next((e for e in errors if e.error_type is WorkerError), None):
            self._fail_worker(worker, error)
        elif isinstance(command, RunBatch):
            assert isinstance(result, BatchResult | SerializedError)
            self._finish_batch(worker, command.batch, result, event.blobs, now)
        elif isinstance(command, HashCheckpoint):
            tasks = self._context.pools.tasks_by_checkpoint[command.checkpoint]
            tasks = [task for task in tasks if task.state.status is TaskStatus.HASHING]
            self._scheduler.finish_hash(worker, command.checkpoint, now)
            if isinstance(result, HashResult):
                self._task_manager.finish_hashing(tasks, result.content_digests)
            elif isinstance(result, SerializedError):
                self._failures.handle_hash_failure(tasks, result)
        # A failed prefetch is ignored: the load raises the same error.

    def _finish_batch(
        self,
        worker: WorkerState,
        batch: Batch,
        output: BatchResult | SerializedError,
        blobs: object,
        now: float,
    ) -> None:
        pool = worker.pool
        if isinstance(output, SerializedError):
            checkpoint = self._scheduler.finish_batch(worker, batch, now)
            self._failures.record_success(pool, batch[:0])
            self._failures.handle_batch_failure(pool, batch, checkpoint, output)
            return
        checkpoint = self._scheduler.finish_batch(
            worker, batch, now, output.load_seconds, output.preferred_batch_size
        )
        indices = [i for i, r in enumerate(output.results) if not isinstance(r, SerializedError)]
        results: list[Any] = [output.results[index] for index in indices]
        succeeded = batch[indices]
        self._failures.record_success(pool, succeeded)
        if results and (stage := self._context.pools.stages.get(pool)):
            self._record_evaluations(stage, succeeded, results)
        elif results:
            self._context.done_counts[pool] += len(results)
            if self._task_manager.tasks[batch.task_id].spec.keys.files is None:
                self._context.work_counts["generated"] += len(results)
            succeeded = replace(succeeded, blobs=blobs)
            self._task_manager.finish_generation(succeeded, results, output.environment)
        for index, result in enumerate(output.results):
            if isinstance(result, SerializedError):
                self._failures.handle_batch_failure(pool, batch[[index]], checkpoint, result)

    def _record_evaluations(
        self, stage: Stage, batch: Batch, results: Sequence[EvaluationResult]
    ) -> None:
        assert batch.image_ids is not None and stage.pool is not None
        counts = self._context.work_counts
        verdicts = [result for result in results if isinstance(result, JudgeResult)]
        counts["input_tokens"] += sum(verdict.input_tokens for verdict in verdicts)
        counts["output_tokens"] += sum(verdict.output_tokens for verdict in verdicts)
        if not all(
            self._check_served_model(stage, v.served_model_id)
            for v in verdicts
            if v.served_model_id
        ):
            self._failures.finish_items(stage, batch, WorkStatus.MISSING)
            return
        if not batch.is_sanity_check:
            counts["judged"] += sum(len(verdict.answers) for verdict in verdicts)
            self._context.done_counts[stage.pool] += len(batch)
        entries = zip(self._context.get_items(batch), batch.image_ids, results, strict=True)
        rows = [
            schemas.build_result_row(
                stage.info.key, image_id.decode(), item.get_input_key(stage), result
            )
            for item, image_id, result in entries
        ]
        self._failures.finish_items(stage, batch, WorkStatus.DONE, rows)

    def _check_served_model(self, stage: Stage, model_id: str) -> bool:
        """Pin the first model id that the judge's server reports, and disable it on another."""
        if stage.served_model_id is None:
            stage.served_model_id = model_id
            row = schemas.build_served_model_row(stage.info.key, model_id)
            self._context.write_buffer.append(CONTROLS, row)
        if model_id != (pinned_id := stage.served_model_id):
            self._failures.disable_stage(
                stage,
                f"its server now reports model {model_id}, but the stored verdicts are from "
                f"{pinned_id}. Serve {pinned_id} again, or set a new judge.identity to judge all "
                f"images with {model_id}. No image is generated twice either way.",
            )
        return model_id == pinned_id
