"""`doctor --smoke`: run each model entry and evaluator once, and extrapolate to the whole job.

Backends run one at a time, each in a new process with the allocation that it would get in the job.
Nothing is written to the run directory.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from tiif_ray.backends import ResourceAllocation
from tiif_ray.diagnostics.checks import Check, run_check
from tiif_ray.diagnostics.estimates import estimate_duration
from tiif_ray.diagnostics.measurements import (
    Measurement,
    Sample,
    measure_evaluator,
    measure_generator,
)
from tiif_ray.engine.plan import JobPlan, PoolPlan, TaskPlan
from tiif_ray.executor.ray.cluster import Cluster
from tiif_ray.executor.ray.preflight import run_in_worker
from tiif_ray.generators.registry import get_resource_request
from tiif_ray.records import EvaluationResult, JudgeResult, OcrResult
from tiif_ray.report.terminal.progress import format_duration
from tiif_ray.scheduler.placement import uses_gpu
from tiif_ray.scheduler.pools import Pool
from tiif_ray.scheduler.resources import ResourceManager
from tiif_ray.storage.controls import (
    create_control_items,
    render_control_image,
    summarize_control_results,
    validate_control_results,
)
from tiif_ray.suites.items import Items
from tiif_ray.utils.images import encode_image


@dataclass(frozen=True, kw_only=True)
class JobEstimate:
    """Extrapolated from the measurements. The field names are keys of `doctor --smoke --json`."""

    hours: float
    gpu_hours: float
    peak_gpu_memory_gb: float | None
    """Of the largest worker, as is `peak_host_memory_gb`."""
    peak_host_memory_gb: float
    measurements: dict[str, Measurement]
    """By the name of the check."""


class SmokeTest:
    def __init__(self, plan: JobPlan, manager: ResourceManager, cluster: Cluster | None) -> None:
        """Without `cluster`, backends run in this process."""
        self.estimate: JobEstimate | None = None
        self._plan, self._manager, self._cluster = plan, manager, cluster
        self._samples: list[Sample] = []
        self._measurements: dict[str, Measurement] = {}
        self._worker_seconds: dict[Pool, float] = defaultdict(float)
        self._startup_seconds = 0.0

    def run_checks(self) -> Iterator[Check]:
        tasks_by_entry: dict[str, list[TaskPlan]] = {}
        for task in self._plan.tasks:
            if task.generator and task.pool and task.remaining_image_count:
                tasks_by_entry.setdefault(task.info.entry, []).append(task)
        checks: dict[str, Callable[[str], str]] = {
            f"smoke model {entry}": partial(self._test_entry, tasks)
            for entry, tasks in tasks_by_entry.items()
        }
        for pool_plan in self._plan.pools:
            if pool_plan.evaluator and pool_plan.remaining_count:
                checks[f"smoke {pool_plan.pool.name}"] = partial(self._test_evaluator, pool_plan)
        for name, check in checks.items():
            yield run_check(name, partial(check, name))
        if len(self._measurements) == len(checks):
            yield run_check("estimate", self._estimate_job)

    def _test_entry(self, tasks: list[TaskPlan], name: str) -> str:
        spec, pool, items = tasks[0].generator, tasks[0].pool, tasks[0].items
        assert spec is not None and pool is not None
        # One image on a cold GPU says little about the job's rate, so a batch follows it there.
        batch_size = get_resource_request(spec).batch_size * uses_gpu(pool, self._manager.policy)
        rows = sorted(range(len(items)), key=lambda row: not items.rows[row].prompt.targets)
        inputs = [items.get_evaluation_input(row) for row in rows[: 1 + batch_size]]
        samples, measurement = self._run_on_worker(pool, partial(measure_generator, spec, inputs))
        self._samples += samples
        self._measurements[name] = measurement
        image_count = sum(task.remaining_image_count for task in tasks)
        concurrency = (
            pool.resource_request.max_in_flight if pool.resource_request.device == "remote" else 1
        )
        self._worker_seconds[pool] += image_count * measurement.seconds_per_image / concurrency
        # Once per entry: later checkpoints are prefetched, and swapped in place.
        self._worker_seconds[pool] += measurement.load_seconds
        return f"{tasks[0].info.name}: {_describe_measurement(measurement)}"

    def _test_evaluator(self, pool_plan: PoolPlan, name: str) -> str:
        pool, spec, stage = pool_plan.pool, pool_plan.evaluator, pool_plan.stage
        assert spec is not None and stage is not None
        items = next(task.items for task in self._plan.tasks if stage in task.stages)
        control_items, is_judge = create_control_items(items.suite), stage.table == "verdicts"
        controls = {
            row: (
                encode_image(render_control_image(item.prompt.type)),
                control_items.get_evaluation_input(row),
            )
            for row, item in enumerate(control_items.rows)
            if bool(item.prompt.questions) == is_judge
        }
        # A job that only imports images leaves a control image to time.
        samples = self._samples or [(controls[max(controls)][0], items.get_evaluation_input(0))]
        measure = partial(measure_evaluator, spec, list(controls.values()), samples)
        results, measurement = self._run_on_worker(pool, measure)
        max_floor = spec.config.max_floor if is_judge else 1  # type: ignore[attr-defined]
        _validate_controls(
            control_items, dict(zip(controls, results, strict=False)), spec.label, max_floor
        )
        self._measurements[name] = measurement
        seconds_per_image = measurement.seconds_per_image
        if pool.resource_request.device == "remote":  # The job keeps more requests in flight.
            capacity = pool.resource_request.batch_size * (pool.resource_request.max_in_flight - 1)
            seconds_per_image *= min(len(samples) / max(capacity, 1), 1)
        self._worker_seconds[pool] += pool_plan.remaining_count * seconds_per_image
        self._startup_seconds = max(self._startup_seconds, measurement.load_seconds)
        return f"{spec.label}: {_describe_measurement(measurement)}"

    def _run_on_worker[T](self, pool: Pool, function: Callable[[ResourceAllocation], T]) -> T:
        node_id, allocation = self._manager.preview_allocation(pool)
        if self._cluster is None or pool.resource_request.device == "remote":
            return function(allocation)
        timeout_s = self._plan.job.resources.timeout
        call = partial(function, allocation)
        return run_in_worker(call, self._cluster, allocation, node_id, timeout_s)

    def _estimate_job(self) -> str:
        seconds, gpu_seconds = estimate_duration(self._worker_seconds, self._manager)
        seconds += self._startup_seconds
        measurements = self._measurements.values()
        self.estimate = estimate = JobEstimate(
            hours=seconds / 3600,
            gpu_hours=gpu_seconds / 3600,
            peak_gpu_memory_gb=max((m.gpu_memory_gb or 0 for m in measurements), default=0) or None,
            peak_host_memory_gb=max((m.host_memory_gb for m in measurements), default=0),
            measurements=self._measurements,
        )
        memory = _describe_memory(estimate.peak_host_memory_gb, estimate.peak_gpu_memory_gb)
        gpus = f" on {max(self._manager.get_gpu_count(), 1)} GPU(s)" if gpu_seconds else ""
        return (
            f"about {format_duration(seconds)}{gpus} and {estimate.gpu_hours:.2f} GPU hours, "
            f"without compilation or a race's savings; the largest worker peaks at {memory}"
        )


def _validate_controls(
    items: Items, results: Mapping[int, EvaluationResult | Exception], label: str, max_floor: float
) -> None:
    """Apply the job's sanity checks to an evaluator's results, which are indexed by row."""
    rows = [results.get(row) for row in range(len(items))]
    summary = summarize_control_results(
        items,
        [result.answers if isinstance(result, JudgeResult) else None for result in rows],
        [result.lines if isinstance(result, OcrResult) else None for result in rows],
    )
    invalid_replies = [str(result) for result in rows if isinstance(result, Exception)]
    validate_control_results(summary, label, max_floor, invalid_replies)


def _describe_measurement(measurement: Measurement) -> str:
    return (
        f"loaded in {measurement.load_seconds:.1f} s, {measurement.seconds_per_image:.3g} s per "
        f"image, {_describe_memory(measurement.host_memory_gb, measurement.gpu_memory_gb)}"
    )


def _describe_memory(host_gb: float, gpu_gb: float | None) -> str:
    return f"{host_gb:.1f} GiB of host memory" + (f", {gpu_gb:.1f} GiB per GPU" if gpu_gb else "")
