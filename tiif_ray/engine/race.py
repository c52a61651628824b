"""A race: evaluate growing sets of prompts, and eliminate models after each round."""

import logging
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from tiif_ray.engine.context import EngineContext
from tiif_ray.engine.suite_run import SuiteRun
from tiif_ray.engine.task import Task, TaskStatus
from tiif_ray.metrics import race
from tiif_ray.metrics.baselines import find_baseline_models
from tiif_ray.storage.item_results import ItemResultReader

log = logging.getLogger(__name__)


class RaceScheduler:
    def __init__(self, context: EngineContext, suite_run: SuiteRun, keep_count: int) -> None:
        self._context, self._task_manager = context, context.task_manager
        self._suite_run, self._keep_count = suite_run, keep_count
        items = suite_run.items
        self._rounds = race.plan_rounds(items.suite, items.seed)
        item_counts = [len(prompt.texts) * items.samples for prompt in items.suite.prompts]
        self._prompt_indices = np.repeat(np.arange(len(item_counts)), item_counts)
        self._failed_count = 0
        self._start_round(0)

    @property
    def is_final_round(self) -> bool:
        return self._round_index == len(self._rounds) - 1

    def advance_round(self) -> bool:
        """End the current round, whose work must be finished. Return False if the race is over."""
        tasks = [
            t for t in self._task_manager.list_tasks(self._suite_run) if not t.spec.is_retained
        ]
        failed_count = sum(task.state.status is TaskStatus.FAILED for task in tasks)
        has_new_failure, self._failed_count = failed_count > self._failed_count, failed_count
        eliminated_tasks = [task for task in tasks if task.state.status is TaskStatus.ELIMINATED]
        if has_new_failure and eliminated_tasks:
            # It may have eliminated others. Finished rounds are replayed from their records.
            log.info("Race: a model failed, so %d dropped models return.", len(eliminated_tasks))
            for task in eliminated_tasks:
                self._task_manager.reinstate_task(task)
            self._start_round(0)
            return True
        if self.is_final_round:
            return False
        contenders = {task.name: task for task in tasks if task.is_active and task.state.cache_key}
        is_decided = len(contenders) - self._eliminate_models(contenders) <= self._keep_count
        self._start_round(len(self._rounds) - 1 if is_decided else self._round_index + 1)
        return True

    def _start_round(self, index: int) -> None:
        self._round_index = index
        scope = np.isin(self._prompt_indices, self._rounds[index])
        self._task_manager.set_scope(self._suite_run, scope)

    def _eliminate_models(self, contenders: Mapping[str, Task]) -> int:
        context, items, judge = self._context, self._suite_run.items, self._suite_run.judge
        assert judge is not None
        context.write_buffer.flush()
        prompts = self._rounds[self._round_index]
        reader = ItemResultReader(context.run_directory, items, [judge.info], judge.served_model_id)
        outcomes = _LazyOutcomeMap(contenders, reader)
        names = race.find_eliminated_models(items, prompts, outcomes, self._keep_count)
        if context.job.baseline:
            models = [task.spec.info for task in contenders.values()]
            names -= set(find_baseline_models(models, context.job.baseline))
        for name in sorted(names):
            self._task_manager.eliminate_task(contenders[name], len(prompts))
        if names:
            log.info("Race: dropped after %d prompts: %s.", len(prompts), ", ".join(sorted(names)))
        return len(names)


class _LazyOutcomeMap(Mapping[str, pa.Table]):
    """Reads one model's results at a time, since a sweep's may not fit in memory."""

    def __init__(self, tasks: Mapping[str, Task], reader: ItemResultReader) -> None:
        self._tasks, self._reader = tasks, reader

    def __getitem__(self, name: str) -> pa.Table:
        return self._reader(self._tasks[name].to_catalog_entry())

    def __iter__(self) -> Iterator[str]:
        return iter(self._tasks)

    def __len__(self) -> int:
        return len(self._tasks)
