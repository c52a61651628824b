"""Build the read-only `JobPlan` from the engine's state."""

from tiif_ray.engine.context import EngineContext
from tiif_ray.engine.plan import JobPlan, PoolPlan, TaskPlan
from tiif_ray.engine.suite_run import SuiteRun
from tiif_ray.engine.task import Task, TaskStatus
from tiif_ray.engine.work_index import WorkStatus
from tiif_ray.storage.job_catalog import JobCatalog
from tiif_ray.utils.artifacts import Artifact


def list_artifacts(context: EngineContext) -> frozenset[Artifact]:
    """Return the weights, code and image directories that workers will read."""
    tasks, stages = context.task_manager.list_tasks(), context.pools.stages
    artifacts = {
        artifact for stage in stages.values() for artifact in stage.spec.artifacts.values()
    }
    for task in tasks:
        if task.state.status in (TaskStatus.HASHING, TaskStatus.RUNNING) and task.spec.generator:
            artifacts.update(task.spec.generator.artifacts.values())
        elif task.state.status is TaskStatus.RUNNING and task.spec.keys.files is not None:
            artifacts.add(Artifact(task.spec.info.details["images"]))
    return frozenset(artifacts)


def build_job_plan(
    context: EngineContext, catalog: JobCatalog, confirmation: SuiteRun | None
) -> JobPlan:
    tasks, stages = context.task_manager.list_tasks(), context.pools.stages
    pools = [
        PoolPlan(
            pool=pool,
            remaining_count=pool.remaining_count,
            stage=stages[pool].info if pool in stages else None,
            evaluator=stages[pool].spec if pool in stages else None,
        )
        for pool in context.scheduler.pools.values()
    ]
    return JobPlan(
        job=context.job,
        run_directory=context.run_directory,
        tasks=[_build_task_plan(context, catalog, task) for task in tasks],
        pools=pools,
        artifacts=list_artifacts(context),
        confirmation_items=confirmation.items if confirmation else None,
    )


def _build_task_plan(context: EngineContext, catalog: JobCatalog, task: Task) -> TaskPlan:
    suite_run, work = task.spec.suite_run, context.task_manager.get_work_set(task)
    question_count = int(suite_run.question_counts.sum()) if suite_run.judge else 0
    done_count = 0
    if work and suite_run.judge:
        is_done = work.get_statuses(task.spec.keys, suite_run.judge) == WorkStatus.DONE
        done_count = int(suite_run.question_counts[is_done].sum())
    return TaskPlan(
        info=task.to_catalog_entry().info,
        items=suite_run.items,
        stages={info: stage.spec for info, stage in suite_run.stages.items()},
        generator=task.spec.generator,
        pool=context.pools.find_generator_pool(task),
        cache_key=task.state.cache_key,
        previous_entry=catalog.find_entry(suite_run.dataset_key, task.name),
        remaining_image_count=context.task_manager.count_planned_images(task),
        done_image_count=task.state.reused_count or 0,
        remaining_question_count=question_count - done_count,
        done_question_count=done_count,
    )
