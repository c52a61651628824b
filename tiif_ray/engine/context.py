"""The state of one job that the engine's components share."""

from collections import Counter
from dataclasses import dataclass, field

from tiif_ray.config.job import Job
from tiif_ray.engine.failure_log import FailureLog
from tiif_ray.engine.pool_registry import PoolRegistry
from tiif_ray.engine.sanity_checks import SanityCheckRunner
from tiif_ray.engine.task_manager import TaskManager
from tiif_ray.engine.work_index import WorkItem
from tiif_ray.scheduler.pools import Pool
from tiif_ray.scheduler.queues import Batch
from tiif_ray.scheduler.scheduler import Scheduler
from tiif_ray.storage.collector import WriteBuffer
from tiif_ray.storage.run_directory import RunDirectory


@dataclass(frozen=True, kw_only=True)
class EngineContext:
    job: Job
    job_id: str
    run_directory: RunDirectory
    write_buffer: WriteBuffer
    scheduler: Scheduler
    pools: PoolRegistry
    task_manager: TaskManager
    sanity_checks: SanityCheckRunner
    failure_log: FailureLog
    done_counts: Counter[Pool] = field(default_factory=Counter)
    """Items in this run, excluding sanity checks, as is `failed_counts`."""
    failed_counts: Counter[Pool] = field(default_factory=Counter)
    work_counts: Counter[str] = field(default_factory=Counter)
    """Images `generated`, questions `judged`, `input_tokens` and `output_tokens`."""

    def get_items(self, batch: Batch) -> list[WorkItem]:
        owner = self.sanity_checks if batch.is_sanity_check else self.task_manager
        return owner.get_items(batch)
