"""The only owner of task state: tasks, their work sets, and their catalog entries."""

import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from tiif_ray.engine.model_resolver import cache_digests
from tiif_ray.engine.planner import plan_work
from tiif_ray.engine.pool_registry import PoolRegistry
from tiif_ray.engine.stage import Stage, StageState
from tiif_ray.engine.suite_run import SuiteRun
from tiif_ray.engine.task import Task, TaskSpec, TaskState, TaskStatus
from tiif_ray.engine.work_index import WorkIndex, WorkItem, WorkSet, WorkStatus
from tiif_ray.executor.protocol import GenerationResult
from tiif_ray.scheduler.pools import GeneratorPool
from tiif_ray.scheduler.queues import Batch
from tiif_ray.storage import cache_keys, schemas
from tiif_ray.storage.collector import WriteBuffer
from tiif_ray.storage.item_results import ItemResultReader
from tiif_ray.storage.job_catalog import JobCatalog
from tiif_ray.storage.record_index import NONE, find_result_rows
from tiif_ray.storage.run_directory import RunDirectory
from tiif_ray.storage.segments import IMPORTED, Records
from tiif_ray.utils.artifacts import Artifact
from tiif_ray.utils.concurrency import map_in_threads


class TaskManager:
    def __init__(
        self,
        pools: PoolRegistry,
        catalog: JobCatalog,
        run_directory: RunDirectory,
        write_buffer: WriteBuffer,
        *,
        keep_images: bool,
    ) -> None:
        self.tasks: list[Task] = []
        """By id."""
        self._pools, self._scheduler, self._catalog = pools, pools.scheduler, catalog
        self._write_buffer, self._keep_images = write_buffer, keep_images
        self._segments = run_directory.segments
        self._get_index = functools.cache(WorkIndex)
        self.get_reader = functools.cache(lambda suite_run: suite_run.create_reader(run_directory))
        self._tasks_by_name: dict[tuple[SuiteRun, str], Task] = {}
        self._work_sets: dict[Hashable, WorkSet] = {}
        self._work_by_task: dict[int, WorkSet] = {}
        self._scopes: dict[SuiteRun, np.ndarray] = {}
        self._stale_tasks: dict[Task, None] = {}
        """To be planned again in the next `refresh`, in order."""
        self._changed_work: set[WorkSet] = set()
        self._modified_groups: set[str] = set()
        """Record groups with rows that may still be in the write buffer."""
        self._prior_records: dict[WorkSet, Records | None] = {}
        """For work sets whose new images may have stored results. Read on first use."""
        self._waiting_counts: dict[WorkSet | Task, Mapping[Stage, int]] = {}
        self._generation_counts: Counter[int] = Counter()
        self._finished_tasks: list[Task] = []

    # Queries.

    def list_tasks(self, suite_run: SuiteRun | None = None) -> list[Task]:
        """Return the current task of each model name."""
        return [t for t in self._tasks_by_name.values() if suite_run in (None, t.spec.suite_run)]

    def get_work_set(self, task: Task) -> WorkSet | None:
        """None until the task is planned."""
        return self._work_by_task.get(task.id)

    def get_items(self, batch: Batch) -> list[WorkItem]:
        return self._work_by_task[batch.task_id].index.get_items(batch.rows)

    def get_unhashed_artifacts(self, spec: TaskSpec) -> dict[str, Artifact]:
        """Return the artifacts whose content digest is not cached, by metadata fingerprint."""
        artifacts = spec.generator.artifacts if spec.generator else {}
        return {
            fingerprint: artifacts[role]
            for role, fingerprint in spec.fingerprints.items()
            if not (artifacts[role].commit or fingerprint in self._catalog.digest_cache)
        }

    def count_planned_images(self, task: Task) -> int:
        """Return the images that it has queued, or an upper bound while it is HASHING."""
        if task.state.status is TaskStatus.HASHING:
            return self._get_index((task.spec.keys,)).image_count
        return self._generation_counts[task.id]

    def has_images(self, task: Task) -> bool:
        """Return whether its weights have produced an image, in this run or an earlier one."""
        work = self.get_work_set(task)
        return bool(task.state.reused_count or (work and (work.images == WorkStatus.DONE).any()))

    def is_complete(self) -> bool:
        def is_task_complete(task: Task) -> bool:
            if task.spec.is_retained or task.state.status is TaskStatus.ELIMINATED:
                return True
            work = self.get_work_set(task)
            return work is not None and work.is_complete(task.spec.keys)

        return all(map(is_task_complete, self.list_tasks()))

    def pop_finished_tasks(self) -> list[Task]:
        """Return the tasks that stopped RUNNING since the last call."""
        tasks, self._finished_tasks = self._finished_tasks, []
        return tasks

    # Task transitions.

    def add_tasks(self, specs: Iterable[TaskSpec]) -> None:
        for spec in specs:
            info, status = spec.info, TaskStatus.HASHING
            if info.failure and not spec.cache_key:
                status = TaskStatus.FAILED
            elif info.dropped_after_prompt_count is not None:
                status = TaskStatus.ELIMINATED
            state = TaskState(
                status=status,
                cache_key=spec.cache_key,
                failure=info.failure,
                dropped_after=info.dropped_after_prompt_count,
            )
            task = Task(len(self.tasks), spec, state)
            self.tasks.append(task)
            if previous := self._tasks_by_name.get((spec.suite_run, info.name)):
                self._cancel_task(previous, status=TaskStatus.SUPERSEDED)
            self._tasks_by_name[spec.suite_run, info.name] = task
            if task.is_active:
                self._start_task(task)
            self._publish_task(task)
        self.refresh()

    def finish_hashing(self, tasks: Sequence[Task], content_digests: Mapping[str, str]) -> None:
        cache_digests(self._catalog, self._write_buffer, content_digests)
        for task in tasks:
            if task.state.status is TaskStatus.HASHING:
                self._start_task(task)
                self._publish_task(task)
        self.refresh()

    def fail_task(self, task: Task, cause: str) -> None:
        """Stop generating for it. Its existing images are still evaluated."""
        self._cancel_task(task, status=TaskStatus.FAILED, failure=cause)
        self._publish_task(task)

    def eliminate_task(self, task: Task, prompt_count: int) -> None:
        self._cancel_task(task, status=TaskStatus.ELIMINATED, dropped_after=prompt_count)
        self._publish_task(task)

    def reinstate_task(self, task: Task) -> None:
        self._update_state(task, status=TaskStatus.FINISHED, dropped_after=None)
        self._stale_tasks[task] = None
        self._publish_task(task)

    def set_scope(self, suite_run: SuiteRun, scope: np.ndarray) -> None:
        """Schedule only the items in the mask `scope`, for the tasks of this suite."""
        self._scopes[suite_run] = scope
        self._stale_tasks |= dict.fromkeys(self.list_tasks(suite_run))

    def refresh(self) -> None:
        """Plan stale tasks, and derive task statuses and expected counts from the work sets."""
        stale_tasks, self._stale_tasks = self._stale_tasks, {}
        tasks = (task for task in stale_tasks if task.is_active and task.state.cache_key)
        if unplanned_tasks := list(filter(self._needs_plan, tasks)):
            self._plan_tasks(unplanned_tasks)
        for work in self._changed_work:
            self._update_statuses(work)
        self._changed_work.clear()
        expected_counts: Counter[Stage] = Counter()
        for counts in self._waiting_counts.values():
            expected_counts.update(counts)
        for stage in {*self._pools.stages.values(), *+expected_counts}:
            is_enabled = stage.state is not StageState.DISABLED
            self._pools.get_evaluator_pool(stage).expected_count = (
                expected_counts[stage] * is_enabled
            )

    # Work item transitions.

    def finish_generation(
        self, batch: Batch, results: Sequence[GenerationResult], environment: str | None
    ) -> None:
        """Record new images, and queue every evaluation that waits for them."""
        work = self._modify_work(batch)
        for item, result in zip(work.index.get_items(batch.rows), results, strict=True):
            row = schemas.build_image_row(
                item.request_key,
                result.image_id,
                stored=self._keep_images and result.image_id is not None,
                refusal=result.refusal,
                text=result.text,
                truncated=result.truncated,
                environment=environment,
            )
            self._write_buffer.append(work.cache_key, row)
        work.images[batch.rows] = WorkStatus.DONE
        dependents, sources = work.index.find_dependents(batch.rows)
        image_ids = np.array([result.image_id or "" for result in results], "S")[sources]
        size = sum(result.byte_count for result in results) // len(results)
        evaluations = Batch(batch.task_id, dependents, image_ids, batch.blobs, size)
        for stage, statuses in work.evaluations.items():
            waiting = evaluations[statuses[dependents] == WorkStatus.WAITING]
            # A refusal has no image, and is a final result in every stage.
            is_done = (waiting.image_ids == b"") | self._find_prior_results(work, stage, waiting)
            statuses[waiting.rows] = np.where(is_done, WorkStatus.DONE, WorkStatus.QUEUED)
            if not is_done.all():
                self._scheduler.enqueue_evaluation(
                    self._pools.get_evaluator_pool(stage), waiting[~is_done]
                )

    def finish_items(
        self,
        stage: Stage | None,
        batch: Batch,
        status: WorkStatus,
        rows: Iterable[schemas.Row] = (),
    ) -> None:
        """End work items with `status`, and write `rows`. `stage` is None for generation."""
        work = self._modify_work(batch)
        for row in rows:
            self._write_buffer.append(work.cache_key, row)
        if stage:
            work.evaluations[stage][batch.rows] = status
        else:
            work.abandon_images(batch.rows, status)
        if status is WorkStatus.MISSING and (
            stage is None or stage.state is not StageState.DISABLED
        ):
            # Another subscriber may be able to generate the image.
            self._stale_tasks |= dict.fromkeys(self.tasks[task_id] for task_id in work.task_ids)

    def cancel_stage(self, stage: Stage) -> None:
        """Stop the evaluations that wait for images, once `stage` is DISABLED."""
        for work in self._work_sets.values():
            if (statuses := work.evaluations.get(stage)) is not None:
                statuses[statuses == WorkStatus.WAITING] = WorkStatus.MISSING
                self._changed_work.add(work)

    def _update_state(self, task: Task, **changes: Any) -> None:
        task.state = replace(task.state, **changes)
        if task.state.status is not TaskStatus.HASHING:
            self._waiting_counts.pop(task, None)

    def _publish_task(self, task: Task) -> None:
        if not task.spec.is_retained:
            judge = task.spec.suite_run.judge
            self._catalog.publish(task.to_catalog_entry(), judge.info.key if judge else None)

    def _start_task(self, task: Task) -> None:
        """Compute its cache key, or queue its weights for hashing."""
        spec = task.spec
        if self.get_unhashed_artifacts(spec):
            pool, checkpoint = self._pools.get_checkpoint_queue(task)
            checkpoint.unplanned_count += self.count_planned_images(task)
            self._scheduler.enqueue_generation(pool, checkpoint)
            input_keys = spec.suite_run.input_keys.items()
            self._waiting_counts[task] = {stage: len(k) - k.null_count for stage, k in input_keys}
            return
        if spec.generator:
            # A hub commit identifies its content, so its fingerprint is its digest.
            cache = self._catalog.digest_cache
            digests = {role: cache.get(key, key) for role, key in spec.fingerprints.items()}
            cache_key = cache_keys.compute_backend_key(spec.generator.identity, digests)
            self._update_state(task, cache_key=cache_key, content_digests=digests)
        self._update_state(task, status=TaskStatus.FINISHED)
        self._stale_tasks[task] = None

    def _cancel_task(self, task: Task, **changes: Any) -> None:
        was_hashing = task.state.status is TaskStatus.HASHING
        self._update_state(task, **changes)
        if was_hashing:
            _, checkpoint = self._pools.get_checkpoint_queue(task)
            tasks = self._pools.tasks_by_checkpoint[checkpoint]
            hashing_tasks = (t for t in tasks if t.state.status is TaskStatus.HASHING)
            checkpoint.unplanned_count = sum(map(self.count_planned_images, hashing_tasks))
        for pool in self._scheduler.pools.values():
            for batch in pool.remove_batches(task.id) if isinstance(pool, GeneratorPool) else ():
                self.finish_items(None, batch, WorkStatus.MISSING)

    def _needs_plan(self, task: Task) -> bool:
        """Subscribe a new task. A cached summary saves reading a finished model's records."""
        if self.get_work_set(task):
            return True
        work = self._subscribe_task(task)
        reader: ItemResultReader = self.get_reader(task.spec.suite_run)
        entry = task.to_catalog_entry()
        if len(work.task_ids) > 1 or not reader.is_complete(
            entry, require_stored=self._keep_images
        ):
            return True
        self._update_state(task, reused_count=work.mark_complete(task.spec.keys))
        return False

    def _plan_tasks(self, tasks: Sequence[Task]) -> None:
        """Consecutive tasks of one record group, such as imported models, share one read."""
        runs = itertools.groupby(tasks, lambda task: self._work_by_task[task.id].cache_key)
        groups, task_lists = zip(*((group, list(run)) for group, run in runs), strict=True)
        if not self._modified_groups.isdisjoint(groups):
            self._write_buffer.flush()
            self._modified_groups.clear()
        reads = map_in_threads(self._segments.read, groups, self._segments.read_thread_count)
        for group_tasks, records in zip(task_lists, reads, strict=True):
            for task in group_tasks:
                self._plan_task(task, self._work_by_task[task.id], records)

    def _plan_task(self, task: Task, work: WorkSet, records: Records) -> None:
        scope = None if task.spec.is_retained else self._scopes.get(task.spec.suite_run)
        plan = plan_work(task.spec, work, records, scope, keep_images=self._keep_images)
        if task.state.reused_count is None:
            self._update_state(task, reused_count=plan.reused_count)
        for stage, (ids, image_ids) in plan.evaluations.items():
            pool = self._pools.get_evaluator_pool(stage)
            self._scheduler.enqueue_evaluation(pool, Batch(task.id, ids, image_ids))
        if len(plan.generation_ids):
            batch = Batch(task.id, plan.generation_ids)
            self._generation_counts[task.id] += len(batch)
            self._scheduler.enqueue_generation(*self._pools.get_checkpoint_queue(task), batch)
            if plan.replaces_unstored_images or work.cache_key == IMPORTED:
                self._prior_records[work] = None
        self._changed_work.add(work)

    def _subscribe_task(self, task: Task) -> WorkSet:
        cache_key, keys = task.state.cache_key, task.spec.keys
        assert cache_key is not None
        # Imported models share a record group, but not their files.
        identifier = (cache_key, task.name) if cache_key == IMPORTED else cache_key
        if (work := self._work_sets.get(identifier)) is None:
            work = self._work_sets[identifier] = WorkSet(cache_key, self._get_index((keys,)))
        elif keys not in work.index.parts:
            work.set_index(self._get_index((*work.index.parts, keys)))
        work.task_ids.append(task.id)
        self._work_by_task[task.id] = work
        return work

    def _modify_work(self, batch: Batch) -> WorkSet:
        work = self._work_by_task[batch.task_id]
        self._changed_work.add(work)
        self._modified_groups.add(work.cache_key)
        return work

    def _update_statuses(self, work: WorkSet) -> None:
        self._waiting_counts[work] = work.count_waiting()
        if not any(self._waiting_counts[work].values()):
            del self._waiting_counts[work]
            self._prior_records.pop(work, None)
        for task in (self.tasks[task_id] for task_id in work.task_ids):
            if task.is_active and work.has_work_in_flight(task.spec.keys):
                self._update_state(task, status=TaskStatus.RUNNING)
            elif task.state.status is TaskStatus.RUNNING:
                self._update_state(task, status=TaskStatus.FINISHED)
                self._finished_tasks.append(task)
                self._write_buffer.pending.groups_to_compact.add(work.cache_key)

    def _find_prior_results(self, work: WorkSet, stage: Stage, batch: Batch) -> np.ndarray:
        """Mask the images with a stored result: moved files, or identical regenerated images."""
        if work not in self._prior_records or not len(batch):
            return np.zeros(len(batch), bool)
        records = self._prior_records[work] or self._segments.read(work.cache_key)
        self._prior_records[work] = records
        assert batch.image_ids is not None
        input_keys = pa.array([item.get_input_key(stage) for item in self.get_items(batch)])
        image_ids = pa.array(batch.image_ids.astype(str))
        rows = find_result_rows(records, stage.info, stage.served_model_id, image_ids, input_keys)
        return rows != NONE
