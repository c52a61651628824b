"""One run of a job, from its plan to its last record."""

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from tiif_ray.backends import EvaluatorSpec
from tiif_ray.config.job import Job
from tiif_ray.config.loader import dump_job
from tiif_ray.engine.context import EngineContext
from tiif_ray.engine.core import EngineCore
from tiif_ray.engine.failure_log import FailureLog
from tiif_ray.engine.model_resolver import ModelResolver
from tiif_ray.engine.plan import JobPlan
from tiif_ray.engine.plan_builder import build_job_plan, list_artifacts
from tiif_ray.engine.pool_registry import PoolRegistry
from tiif_ray.engine.progress import ProgressReporter
from tiif_ray.engine.sanity_checks import SanityCheckRunner
from tiif_ray.engine.suite_run import RunPhase
from tiif_ray.engine.sweep import Sweep
from tiif_ray.engine.task import LiveModel, Task
from tiif_ray.engine.task_manager import TaskManager
from tiif_ray.errors import FatalError, InputError
from tiif_ray.executor.base import Executor
from tiif_ray.executor.hardware import get_local_node, has_gpu
from tiif_ray.executor.ray import preflight
from tiif_ray.executor.ray.cluster import connect_cluster, has_cluster
from tiif_ray.scheduler.resources import ResourceManager
from tiif_ray.scheduler.scheduler import Scheduler
from tiif_ray.storage.collector import Collector, WriteBuffer, retry_storage_operation
from tiif_ray.storage.job_catalog import JobCatalog
from tiif_ray.storage.job_record import JobRecord, JobState
from tiif_ray.storage.run_directory import RunDirectory
from tiif_ray.storage.segments import CATALOG
from tiif_ray.utils.redaction import redact_secrets

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunSummary:
    is_complete: bool
    """Whether every result that the job requested is stored."""
    work_counts: dict[str, int]
    stop_cause: str | None = None
    """Why the job ended early."""
    is_interrupted: bool = False
    """Whether SIGINT stopped it."""


class EvalEngine:
    """The constructor plans the job and rejects invalid input. Only `run` writes anything."""

    def __init__(
        self,
        job: Job,
        origin: str,
        *,
        only: RunPhase = None,
        watch: bool = False,
        dry: bool = False,
        live_model: LiveModel | None = None,
        judge_spec: EvaluatorSpec | None = None,
    ) -> None:
        """`live_model` replaces the job's models, and `judge_spec` its judge."""
        _validate_options(job, origin, only, watch)
        preflight.validate_output_directory(job.out)
        run_directory = RunDirectory.open(job.out, may_be_new=True, read_only=dry)
        write_buffer = WriteBuffer(Collector(job.out, job.resources.storage_wait))
        self.job, self.only, self.id = job, only, f"{time.time_ns()}-{write_buffer.writer}"
        self._is_inline = job.resources.executor == "inline" or live_model is not None
        self._signal_number: int | None = None
        self._config = redact_secrets(dump_job(job))
        self._catalog = catalog = JobCatalog(run_directory, write_buffer, self._config)
        scheduler = Scheduler(keep_images=job.keep_images)
        pools = PoolRegistry(scheduler, job.resources, origin, newest_first=watch)
        self._context = EngineContext(
            job=job,
            job_id=self.id,
            run_directory=run_directory,
            write_buffer=write_buffer,
            scheduler=scheduler,
            pools=pools,
            task_manager=TaskManager(
                pools, catalog, run_directory, write_buffer, keep_images=job.keep_images
            ),
            sanity_checks=SanityCheckRunner(pools, run_directory, write_buffer),
            failure_log=FailureLog(run_directory, self.id),
        )
        with preflight.explain_upload_errors():
            self._resolver = ModelResolver(
                job,
                origin,
                run_directory,
                catalog,
                write_buffer,
                only=only,
                is_dry_run=dry,
                live_model=live_model,
                judge_spec=judge_spec,
            )
            # A dry run plans a race in full, which is its maximum cost.
            self._sweep = Sweep(self._context, self._resolver, watch=watch, race=not dry)
            if dry:
                self._sweep.add_retained_models()
            preflight.validate_uploaded_weights(a.location for a in list_artifacts(self._context))

    def get_plan(self) -> JobPlan:
        return build_job_plan(self._context, self._catalog, self._resolver.confirmation)

    def run(
        self,
        on_task_written: Callable[[Task], None] = lambda task: None,
        executor: Executor | None = None,
    ) -> RunSummary:
        """`executor` overrides `resources.executor`."""
        context, cause = self._context, None
        if executor is None and (self._is_inline or not has_cluster()):
            self._validate_local_gpu()
        context.run_directory.create()
        progress = ProgressReporter(context, is_watching=self._sweep.is_watching)
        try:
            with progress.send_heartbeats():
                self._write_job_record(progress)
                self._sweep.poll()
                if self._sweep.has_unfinished_work():
                    self._run_loop(executor, progress, on_task_written)
                context.write_buffer.pending.groups_to_compact.add(CATALOG)
                context.write_buffer.compact_groups()
                self._repair_corrupt_groups()
        except KeyboardInterrupt:
            self._signal_number = signal.SIGINT
        except (FatalError, OSError) as error:
            cause = str(error) or type(error).__name__
        except BaseException as error:
            self._finish_job(progress, str(error) or type(error).__name__)
            raise
        # A signal is the usual way to end an idle watch.
        if self._signal_number and not (self._sweep.is_watching and context.scheduler.is_drained):
            cause = f"Stopped by {signal.Signals(self._signal_number).name}."
        if cause:
            log.error("%s\n%s", redact_secrets(cause), self._describe_saved_work())
        state = self._finish_job(progress, cause)
        tasks, counts = context.task_manager.list_tasks(), context.work_counts
        work = {"generated": 0, "judged": 0, **+counts}
        work["reused"] = sum(task.state.reused_count or 0 for task in tasks)
        return RunSummary(
            state == "finished", work, cause, bool(cause) and self._signal_number == signal.SIGINT
        )

    def _repair_corrupt_groups(self) -> None:
        segments, timeout_s = self._context.run_directory.segments, self.job.resources.storage_wait
        for group in segments.get_corrupt_groups():
            retry_storage_operation(partial(segments.compact_group, group), timeout_s)

    def _validate_local_gpu(self) -> None:
        """Reject a job that needs a GPU on a machine without one, before Ray is started."""
        pools = self._context.scheduler.pools.values()
        if any(pool.resource_request.device == "gpu" for pool in pools) and not has_gpu():
            manager = ResourceManager(self.job.resources, can_grow=False)
            manager.update(pools, {"local": get_local_node()})

    def _write_job_record(self, progress: ProgressReporter) -> None:
        run_directory, confirmation = self._context.run_directory, self._resolver.confirmation
        progress.update()
        self._context.write_buffer.flush()  # A job record must never exist without its models.
        record = JobRecord(
            id=self.id,
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            config=self._config,
            versions=preflight.get_package_versions(),
            suites=[
                suite_run.write_record(run_directory) for suite_run in self._resolver.suite_runs
            ],
            confirmations=[confirmation.write_record(run_directory)] if confirmation else [],
        )
        run_directory.write_job(record)

    def _run_loop(
        self,
        executor: Executor | None,
        progress: ProgressReporter,
        on_task_written: Callable[[Task], None],
    ) -> None:
        with contextlib.ExitStack() as stack:
            # Each model's totals are cached as it finishes, while the driver is mostly idle.
            thread_count = self._context.run_directory.segments.read_thread_count
            summary_threads = ThreadPoolExecutor(thread_count, "summarize")
            stack.callback(summary_threads.shutdown, cancel_futures=True)

            def handle_written_task(task: Task) -> None:
                reader = self._context.task_manager.get_reader(task.spec.suite_run)
                summary_threads.submit(reader.read_summary, task.to_catalog_entry())
                on_task_written(task)

            executor = executor or self._open_executor(stack)
            stack.callback(executor.shutdown)
            stack.callback(self._flush_records)  # First: `ray job stop` kills the driver after 3 s.
            core = EngineCore(self._context, self._sweep, executor, progress, handle_written_task)
            while self._signal_number is None and self._sweep.has_unfinished_work():
                core.step()

    def _open_executor(self, stack: contextlib.ExitStack) -> Executor:
        if self._is_inline:
            from tiif_ray.executor.inline import InlineExecutor

            return InlineExecutor(self.job)
        cluster = stack.enter_context(connect_cluster())
        from tiif_ray.executor.ray.executor import RayExecutor  # Ray reads its settings on import.

        config = stack.enter_context(preflight.create_worker_config(self.job, cluster))
        nodes = cluster.list_nodes()
        if not cluster.is_embedded:
            probes = preflight.probe_nodes(self.job.resources, config, self.get_plan().local_paths)
            nodes |= {probe.node_id: probe.node for probe in probes}
        stack.enter_context(self._defer_signals())
        return RayExecutor(self.id, self.job.resources, config, cluster, nodes)

    @contextlib.contextmanager
    def _defer_signals(self) -> Iterator[None]:
        """Make Ctrl-C and `ray job stop` end the loop between steps."""

        def record_signal(number: int, _frame: object) -> None:
            self._signal_number = number

        is_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
        previous_handlers = {number: signal.signal(number, record_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _flush_records(self, timeout: float | None = 0) -> None:
        with contextlib.suppress(FatalError):
            self._context.write_buffer.flush(timeout_s=timeout)
        self._context.failure_log.flush()

    def _finish_job(self, progress: ProgressReporter, cause: str | None) -> JobState:
        is_complete = self._context.task_manager.is_complete()
        state: JobState = "stopped" if cause else "finished" if is_complete else "incomplete"
        progress.finish(state, cause)
        self._flush_records(0 if cause else None)
        return state

    def _describe_saved_work(self) -> str:
        text = "Finished results are saved, and the same command resumes from them."
        pools = [stage.pool for stage in self._context.pools.stages.values() if stage.pool]
        lost_count = max((pool.remaining_count - pool.expected_count for pool in pools), default=0)
        if lost_count and not self.job.keep_images:
            text += (
                f" keep_images is false, so {lost_count:,} unevaluated images are generated again."
            )
        return text


def _validate_options(job: Job, origin: str, only: RunPhase, watch: bool) -> None:
    conflicts = (
        (only == "generate" and not job.keep_images, "keep_images: false", "--only generate"),
        (only == "generate" and job.race, "race, which needs verdicts,", "--only generate"),
        (only and job.confirm, "confirm, which generates and judges,", f"--only {only}"),
        (watch and job.race, "race, which needs all models from the start,", "--watch"),
        (watch and only == "judge", "--only judge, which reads no checkpoints,", "--watch"),
    )
    for is_conflict, first, second in conflicts:
        if is_conflict:
            raise InputError(f"{origin}: {first} cannot be combined with {second}. Remove one.")
