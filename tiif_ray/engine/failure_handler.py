"""Count failures, look up the `FailurePolicy`'s action, and apply it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NoReturn

from tiif_ray.engine.context import EngineContext
from tiif_ray.engine.failure_policy import Action, FailureCounts, FailurePolicy, Operation
from tiif_ray.engine.stage import Stage, StageState
from tiif_ray.engine.task import Task, TaskStatus
from tiif_ray.engine.work_index import WorkStatus
from tiif_ray.errors import (
    CorruptImageError,
    FatalError,
    InputError,
    InvalidReplyError,
    ItemError,
)
from tiif_ray.executor.protocol import SerializedError
from tiif_ray.scheduler.pools import CheckpointQueue, Pool, WorkerState
from tiif_ray.scheduler.queues import Batch
from tiif_ray.storage import schemas
from tiif_ray.utils.redaction import redact_secrets


class FailureHandler:
    def __init__(self, context: EngineContext) -> None:
        self._context, self._scheduler = context, context.scheduler
        self._task_manager, self._log = context.task_manager, context.failure_log
        self._model_scores: Counter[int] = Counter()
        self._pool_scores: Counter[Pool] = Counter()
        self._stage_failure_counts: Counter[Stage | None] = Counter()
        self._corruption_counts: Counter[tuple[Stage | None, int, int]] = Counter()

    def record_success(self, pool: Pool, batch: Batch) -> None:
        """Reset the counts of consecutive failures. `batch` holds the items that succeeded."""
        self._pool_scores[pool] = 0
        if len(batch) and (stage := self._context.pools.stages.get(pool)):
            self._stage_failure_counts[stage] = 0
        elif len(batch):
            self._model_scores[batch.task_id] = 0

    def handle_worker_failure(
        self, worker: WorkerState, error: SerializedError, output_location: str | None
    ) -> None:
        pool, stage = worker.pool, self._context.pools.stages.get(worker.pool)
        operation = Operation.SERVE if worker.is_ready else Operation.START
        calls = self._scheduler.remove_failed_worker(worker)
        checkpoints = () if calls else worker.hashing
        hashing_tasks = [t for c in checkpoints for t in self._context.pools.tasks_by_checkpoint[c]]
        tasks = [self._task_manager.tasks[b.task_id] for b in calls if not b.is_sanity_check]
        names = [stage.info.label] if stage else [task.name for task in tasks + hashing_tasks]
        subject = f'pool "{pool.name}"' + f" ({', '.join(dict.fromkeys(names))})" * bool(names)
        summary = f"Worker {worker.id} of {subject} failed: {error.message}"
        location = " and ".join(
            filter(None, (self._log.record_failure(summary, error), output_location))
        )

        increment = FailurePolicy.get_pool_score(operation, error.error_type)
        self._pool_scores[pool] += 0 if any(batch.is_isolated for batch in calls) else increment
        counts = FailureCounts(
            # Every other worker of the pool may fail once too, as when a node is lost.
            pool_score=self._pool_scores[pool] - increment * len(pool.workers),
            is_optional_stage=stage is not None and not stage.is_judge,
        )
        action = FailurePolicy.get_action(operation, error.error_type, counts)
        if action is Action.STOP_JOB:
            if error.error_type is InputError:
                _stop_job(InputError, f"{pool.name}: {error.message}")
            _stop_job(
                FatalError, f"The workers of {subject} cannot run: {error.message} (see {location})"
            )
        self._log.report_failure(summary, location)
        if stage and action is Action.DISABLE_STAGE:
            self.disable_stage(stage, f"its workers keep failing: {error.message}")
        scored_task_ids: set[int] = set()
        for batch, checkpoint in calls.items():
            is_scored = batch.task_id not in scored_task_ids
            scored_task_ids.add(batch.task_id)
            self.handle_batch_failure(pool, batch, checkpoint, error, is_scored=is_scored)
        self.handle_hash_failure(hashing_tasks, error)

    def handle_hash_failure(self, tasks: Iterable[Task], error: SerializedError) -> None:
        for task in tasks:
            if task.state.status is TaskStatus.HASHING:
                counts = FailureCounts(model_score=self._add_model_score(task, error))
                action = FailurePolicy.get_action(Operation.HASH, error.error_type, counts)
                if action is Action.FAIL_TASK:
                    location = self._log.record_failure(f'Hashing "{task.name}" failed', error)
                    self._fail_task(task, error, location)

    def handle_batch_failure(
        self,
        pool: Pool,
        batch: Batch,
        checkpoint: CheckpointQueue | None,
        error: SerializedError,
        *,
        is_scored: bool = True,
    ) -> None:
        """`is_scored` is false if this failure was already added to the model's score."""
        stage = self._context.pools.stages.get(pool)
        task = None if batch.is_sanity_check else self._task_manager.tasks[batch.task_id]
        is_cancelled = (
            stage.state is StageState.DISABLED if stage else not (task and task.is_active)
        )
        if is_cancelled:
            self.finish_items(stage, batch, WorkStatus.MISSING)
            return
        if task and not stage and is_scored:
            self._add_model_score(task, error, is_isolated=batch.is_isolated)
        operation = Operation.EVALUATE if stage else Operation.GENERATE
        counts = self._get_counts(pool, stage, batch, error)
        action = FailurePolicy.get_action(operation, error.error_type, counts)

        items = self._context.get_items(batch)
        subject = f'"{task.name}"' if task else "a control image"
        summary = f'Pool "{pool.name}" failed on {subject}, {", ".join(str(i.item) for i in items)}'
        prompts = [f"prompt: {item.prompt!r}, seed: {item.seed}" for item in items]
        location = self._log.record_failure(f"{summary}: {action.name}", error, *prompts)
        match action:
            case Action.RETRY:
                self._scheduler.retry_batch(pool, batch, checkpoint)
            case Action.SPLIT | Action.ISOLATE:
                self._scheduler.split_batch(
                    pool, batch, checkpoint, isolate=action is Action.ISOLATE
                )
            case Action.REGENERATE:
                assert batch.image_ids is not None
                if self._context.job.keep_images:
                    self._log.report_failure(
                        f"{summary}: {error.message}. It is retracted.", is_item=True
                    )
                retraction = schemas.build_retraction_row(batch.image_ids[0].decode())
                self.finish_items(stage, batch, WorkStatus.MISSING, [retraction])
            case Action.FAIL_ITEM | Action.REJECT_ITEM | Action.CHECK_STAGE:
                self._log.report_failure(f"{summary}: {error.message}", location, is_item=True)
                self._fail_item(pool, stage, batch, error, action)
            case Action.FAIL_TASK:
                assert task is not None
                self._fail_task(task, error, location)
                self.finish_items(stage, batch, WorkStatus.MISSING)
            case Action.DISABLE_STAGE:
                assert stage is not None
                self.disable_stage(stage, f"{error.message} (see {location})")
                self.finish_items(stage, batch, WorkStatus.MISSING)
            case _:
                _stop_job(FatalError, f"{pool.name}: {error.message}")

    def disable_stage(self, stage: Stage, cause: str) -> None:
        if stage.state is StageState.DISABLED:
            return
        assert stage.pool is not None
        message = f'Stage "{stage.pool.name}" is disabled'
        if stage.is_judge and not self._context.job.keep_images:
            _stop_job(FatalError, f"{message}, and keep_images is false: {cause}")
        self._log.report_failure(f"{message}: {cause}")
        stage.set_state(StageState.DISABLED)
        self._task_manager.cancel_stage(stage)
        for batch in stage.pool.remove_batches():
            self.finish_items(stage, batch, WorkStatus.MISSING)

    def finish_items(
        self,
        stage: Stage | None,
        batch: Batch,
        status: WorkStatus,
        rows: Sequence[schemas.Row] = (),
        invalid_reply: str | None = None,
    ) -> None:
        if batch.is_sanity_check:
            self._context.sanity_checks.finish_items(batch, rows, invalid_reply)
        else:
            self._task_manager.finish_items(stage, batch, status, rows)

    def _get_counts(
        self, pool: Pool, stage: Stage | None, batch: Batch, error: SerializedError
    ) -> FailureCounts:
        attempt_count = batch.attempt_count + 1
        if error.error_type is CorruptImageError:  # Each regeneration starts a new batch.
            key = (stage, batch.task_id, int(batch.rows[0]))
            self._corruption_counts[key] += 1
            attempt_count = self._corruption_counts[key]
        checks = self._context.sanity_checks
        return FailureCounts(
            item_count=len(batch),
            attempt_count=attempt_count,
            is_isolated=batch.is_isolated,
            is_health_check=batch.is_sanity_check and checks.get_check(batch).is_health_check,
            model_score=self._model_scores[batch.task_id],
            stage_failure_count=self._stage_failure_counts[stage] + 1,
            stage_result_count=self._context.done_counts[pool],
        )

    def _add_model_score(
        self, task: Task, error: SerializedError, *, is_isolated: bool = False
    ) -> int:
        self._model_scores[task.id] += FailurePolicy.get_model_score(
            error.error_type,
            has_images=self._task_manager.has_images(task),
            is_isolated=is_isolated,
        )
        return self._model_scores[task.id]

    def _fail_task(self, task: Task, error: SerializedError, location: str) -> None:
        self._log.report_failure(f'Model "{task.name}" failed: {error.message}', location)
        self._task_manager.fail_task(task, error.message)

    def _fail_item(
        self, pool: Pool, stage: Stage | None, batch: Batch, error: SerializedError, action: Action
    ) -> None:
        [item], message = self._context.get_items(batch), redact_secrets(error.message)
        stage_key = stage.info.key if stage else schemas.NO_STAGE
        rows = [schemas.build_failure_row(item.request_key, stage_key, message)]
        if stage and action is Action.REJECT_ITEM:
            assert batch.image_ids is not None
            image_id, input_key = batch.image_ids[0].decode(), item.get_input_key(stage)
            rows.append(schemas.build_rejection_row(stage_key, image_id, input_key, message))
        self._context.failed_counts[pool] += not batch.is_sanity_check
        self._stage_failure_counts[stage] += not issubclass(error.error_type, ItemError)
        invalid_reply = message if error.error_type is InvalidReplyError else None
        self.finish_items(stage, batch, WorkStatus.FAILED, rows, invalid_reply)
        if stage and action is Action.CHECK_STAGE:
            self._stage_failure_counts[stage] = 0
            self._context.sanity_checks.start_health_check(item.keys.suite_run, stage)


def _stop_job(error_type: type[Exception], message: str) -> NoReturn:
    raise error_type(redact_secrets(message))
