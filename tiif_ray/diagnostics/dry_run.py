"""`run --dry-run`: the work that a job has left, with estimates of its cost."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from tiif_ray.diagnostics.estimates import (
    count_confirmation_images,
    count_finalists,
    estimate_disk_bytes,
    estimate_duration,
    get_free_bytes,
)
from tiif_ray.engine.plan import IMPORT_POOL, JobPlan, PoolPlan, TaskPlan
from tiif_ray.executor.hardware import get_local_node
from tiif_ray.executor.ray.cluster import connect_cluster, has_cluster
from tiif_ray.generators.key_changes import describe_key_changes
from tiif_ray.metrics.power import estimate_detectable_difference
from tiif_ray.scheduler.placement import uses_gpu
from tiif_ray.scheduler.resources import ResourceManager
from tiif_ray.utils.redaction import redact_secrets

# The field names of these three classes are the keys of `run --dry-run --json`.


@dataclass(frozen=True)
class WorkCounts:
    to_do: int
    done: int


@dataclass(frozen=True, kw_only=True)
class ModelWork:
    name: str
    suite: str
    weights_known: bool
    """False until the weights have been hashed. All of the model's work then counts as to do."""
    images: WorkCounts
    questions: WorkCounts
    changes: list[str]
    """Why a model that the run directory already has will be evaluated again."""


@dataclass(frozen=True, kw_only=True)
class DryRunReport:
    out: str
    has_work: bool
    needs_gpu: bool
    models: list[ModelWork]
    images: WorkCounts
    questions: WorkCounts
    paid_calls: int
    placement: Mapping[str, str]
    disk_bytes: int
    free_disk_bytes: int | None
    """None for an object store."""
    seconds: float | None
    """None until every stage has run in this run directory."""
    race: bool
    confirmation_images: int
    """The images that `confirm` will generate. The other counts and `seconds` exclude them."""
    detectable_difference: Mapping[str, float | None]
    """By suite: the estimated smallest detectable difference in overall score, as a fraction."""

    def to_json(self) -> dict[str, Any]:
        return dict(redact_secrets(asdict(self)))


def create_dry_run_report(plan: JobPlan) -> DryRunReport:
    manager = _create_resource_manager(plan)
    models = [_describe_task(task) for task in plan.tasks]
    active_pools = [pool_plan.pool for pool_plan in plan.pools if pool_plan.remaining_count]
    return DryRunReport(
        out=plan.job.out,
        has_work=bool(active_pools),
        needs_gpu=any(uses_gpu(pool, manager.policy) for pool in active_pools),
        models=models,
        images=_sum_counts(model.images for model in models),
        questions=_sum_counts(model.questions for model in models),
        paid_calls=sum(_count_paid_calls(plan, pool_plan) for pool_plan in plan.pools),
        placement=manager.describe_placement(),
        disk_bytes=estimate_disk_bytes(plan),
        free_disk_bytes=get_free_bytes(plan.job.out),
        seconds=_estimate_seconds(plan, manager),
        confirmation_images=count_confirmation_images(plan),
        race=plan.job.race is not None,
        detectable_difference=_estimate_detectable_differences(plan),
    )


def _create_resource_manager(plan: JobPlan) -> ResourceManager:
    resources = plan.job.resources
    if has_cluster() and resources.executor == "ray":
        with connect_cluster() as cluster:
            nodes = cluster.list_nodes()
    else:
        nodes = {"local": get_local_node()}
    # The command may run on a login node, for a job that will be submitted to GPU nodes.
    manager = ResourceManager(resources, can_grow=True)
    manager.update([pool_plan.pool for pool_plan in plan.pools], nodes)
    return manager


def _describe_task(task: TaskPlan) -> ModelWork:
    return ModelWork(
        name=task.info.name,
        suite=task.items.suite.name,
        weights_known=task.cache_key is not None,
        images=WorkCounts(task.remaining_image_count, task.done_image_count),
        questions=WorkCounts(task.remaining_question_count, task.done_question_count),
        changes=_describe_changes(task),
    )


def _describe_changes(task: TaskPlan) -> list[str]:
    previous = task.previous_entry
    if not (task.generator and previous and previous.key) or previous.key == task.cache_key:
        return []
    return describe_key_changes(previous.info.details, task.info.details, task.generator.user_code)


def _sum_counts(counts: Iterable[WorkCounts]) -> WorkCounts:
    counts = list(counts)
    return WorkCounts(sum(count.to_do for count in counts), sum(count.done for count in counts))


def _estimate_detectable_differences(plan: JobPlan) -> dict[str, float | None]:
    model_counts = Counter(task.items.suite.name for task in plan.tasks)
    items_by_suite = {task.items.suite.name: task.items for task in plan.tasks}
    differences = {
        name: estimate_detectable_difference(items, model_counts[name])
        for name, items in items_by_suite.items()
    }
    if (items := plan.confirmation_items) is not None:
        differences["confirmation"] = estimate_detectable_difference(items, count_finalists(plan))
    return differences


def _count_paid_calls(plan: JobPlan, pool_plan: PoolPlan) -> int:
    stage = pool_plan.stage
    if not pool_plan.pool.resource_request.is_paid:
        return 0
    if stage and not stage.is_seeded:  # The per-question protocol makes one call per question.
        return sum(task.remaining_question_count for task in plan.tasks if stage in task.stages)
    return pool_plan.remaining_count


def _estimate_seconds(plan: JobPlan, manager: ResourceManager) -> float | None:
    """Extrapolate from each stage's latest measured rate in the run directory."""
    seconds_per_image = {IMPORT_POOL: 0.0}
    for job_record in reversed(plan.run_directory.list_jobs()):
        for name, stage in plan.run_directory.read_job_status(job_record).stages.items():
            if stage.done_count:
                seconds_per_image[name] = stage.compute_seconds / stage.done_count
    counts = {p.pool: p.remaining_count for p in plan.pools if p.remaining_count}
    if any(pool.name not in seconds_per_image for pool in counts):
        return None
    worker_seconds = {pool: count * seconds_per_image[pool.name] for pool, count in counts.items()}
    return estimate_duration(worker_seconds, manager)[0]
