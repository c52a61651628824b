"""Decide which tasks a job has: its models, new checkpoints, race rounds and the confirmation."""

import logging
from collections.abc import Sequence

from tiif_ray.engine.checkpoint_watcher import CheckpointWatcher
from tiif_ray.engine.context import EngineContext
from tiif_ray.engine.model_resolver import ModelResolver
from tiif_ray.engine.race import RaceScheduler
from tiif_ray.engine.task import TaskSpec, TaskStatus
from tiif_ray.storage.reader import read_suite_results

log = logging.getLogger(__name__)

IDLE_TIMEOUT_S = 5
ROUND_IDLE_TIMEOUT_S = 300
"""Applies while a race round or the confirmation is still to come."""
WATCH_COLD_STARTS = 3
"""A watch keeps its workers if the next checkpoint is due within this many cold starts."""


class Sweep:
    def __init__(
        self, context: EngineContext, resolver: ModelResolver, *, watch: bool, race: bool
    ) -> None:
        job = context.job
        self._context, self._resolver, self._task_manager = context, resolver, context.task_manager
        self._watcher = CheckpointWatcher(resolver, job.watch) if watch else None
        self._confirmation = resolver.confirmation
        """None once it has started."""
        self._has_added_retained_models = False
        self._checked_task_count = 0
        self._races = []
        for suite_run in resolver.suite_runs if job.race and race else ():
            assert job.race is not None
            is_confirmed = job.confirm and suite_run is resolver.suite_runs[0]
            keep_count = max(job.race.keep, job.confirm.top if job.confirm and is_confirmed else 0)
            self._races.append(RaceScheduler(context, suite_run, keep_count))
        resolver.validate_baseline(watching=watch)
        self._add_tasks(self._watcher.poll() if self._watcher else resolver.resolve_tasks())

    @property
    def is_watching(self) -> bool:
        return self._watcher is not None and not self._watcher.has_expired

    def poll(self) -> None:
        """Add the tasks that became available while other work runs, and check their stages."""
        if self._watcher and self.is_watching and (specs := self._watcher.poll()):
            self._add_tasks(specs)
        tasks = self._task_manager.tasks
        # A renamed model is recognised by its cache key, so this waits for the hashes.
        if not self._has_added_retained_models and all(
            task.state.status is not TaskStatus.HASHING for task in reversed(tasks)
        ):
            self.add_retained_models()
        for task in tasks[self._checked_task_count :]:
            if task.is_active:
                self._context.sanity_checks.start_checks(task.spec.suite_run)
        self._checked_task_count = len(tasks)

    def add_retained_models(self) -> None:
        """Send the stored images of rotated checkpoints to the stages that lack their results."""
        self._has_added_retained_models = True
        self._add_tasks(self._resolver.resolve_retained_tasks())

    def has_unfinished_work(self) -> bool:
        """Whenever the scheduler is drained, this starts the next round or the confirmation."""
        scheduler = self._context.scheduler
        while scheduler.is_drained:
            self.poll()
            self._task_manager.refresh()
            if not scheduler.is_drained or self.is_watching:
                break
            if not (
                [race for race in self._races if race.advance_round()] or self._start_confirmation()
            ):
                return False
        return True

    def get_idle_timeout(self) -> float:
        """Return the seconds for which an idle worker is kept."""
        if self._watcher and self.is_watching:
            pools = self._context.scheduler.pools.values()
            limit = WATCH_COLD_STARTS * max((p.cold_start_seconds for p in pools), default=0)
            if self._watcher.estimate_wait() > limit:
                return IDLE_TIMEOUT_S
            return max(limit + self._context.job.watch.every, IDLE_TIMEOUT_S)
        has_next_round = self._confirmation or not all(race.is_final_round for race in self._races)
        return ROUND_IDLE_TIMEOUT_S if has_next_round else IDLE_TIMEOUT_S

    def estimate_future_images(self) -> int:
        """Return the images of tasks that are not added yet, over which compilation amortises."""
        job, count = self._context.job, 0
        if self._watcher and self.is_watching:
            count += self._watcher.estimate_remaining_images()
        if self._confirmation and job.confirm:
            count += job.confirm.top * len(self._confirmation.items)
        return count

    def _add_tasks(self, specs: Sequence[TaskSpec]) -> None:
        self._task_manager.add_tasks(specs)
        for spec in specs:
            if spec.generator and spec.info.failure:
                self._context.failure_log.report_failure(
                    f'Model "{spec.info.name}" failed: {spec.info.failure}'
                )

    def _start_confirmation(self) -> bool:
        context, config = self._context, self._context.job.confirm
        suite_run, self._confirmation = self._confirmation, None
        if suite_run is None or config is None:
            return False
        context.write_buffer.flush()
        [results, *_] = read_suite_results(context.job.out, job=context.job_id)
        specs = self._resolver.resolve_finalists(suite_run, results, config.top)
        if specs:
            names = ", ".join(spec.info.name for spec in specs)
            log.info("Confirming on %d new images each: %s.", len(suite_run.items), names)
        self._add_tasks(specs)
        self.poll()
        return True
