"""Report a job's progress on standard error, and in the run directory for `tiif-ray status`."""

import contextlib
import logging
import os
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from rich.console import Console
from rich.live import Live

from tiif_ray.engine.context import EngineContext
from tiif_ray.engine.stage import StageState
from tiif_ray.report.terminal.progress import build_progress_table, format_progress_line
from tiif_ray.scheduler.pools import EvaluatorPool, Pool
from tiif_ray.storage.job_record import HEARTBEAT_TIMEOUT_S, JobState, JobStatus, StageStatus
from tiif_ray.storage.run_directory import get_status_path
from tiif_ray.utils.redaction import redact_secrets

log = logging.getLogger(__name__)

RATE_WINDOW = 300
"""The number of updates, about a second apart, over which rates are computed."""


class ProgressReporter:
    def __init__(self, context: EngineContext, *, is_watching: bool) -> None:
        self._context, self._is_watching = context, is_watching
        self._start_time = self._log_time = time.time()
        self._gpu_count, self._gpu_seconds, self._gpu_sample_time = 0, 0.0, 0.0
        self._history: dict[Pool, deque[tuple[float, int]]] = {}
        self._live: Live | None = None
        self._status: JobStatus | None = None

    def record_gpu_count(self, gpu_count: int, now: float) -> None:
        self._gpu_seconds += self._gpu_count * (now - self._gpu_sample_time)
        self._gpu_count, self._gpu_sample_time = gpu_count, now

    @contextlib.contextmanager
    def send_heartbeats(self) -> Iterator[None]:
        """Keep the status fresh while the loop is blocked, as by a long inline call."""
        stop_event, interval = threading.Event(), HEARTBEAT_TIMEOUT_S / 4

        def write_heartbeats() -> None:
            while not stop_event.wait(interval):
                if self._status and time.time() - self._status.update_time > interval:
                    status = replace(self._status, update_time=time.time())
                    path = get_status_path(self._context.job_id)
                    with contextlib.suppress(OSError):
                        self._context.run_directory.write_json(path, status.to_json())

        thread = threading.Thread(target=write_heartbeats, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()

    def update(self) -> JobStatus:
        status = self._status = self._write_status("running")
        log_interval = min(10 + (self._log_time - self._start_time) / 10, 60)
        if log.isEnabledFor(logging.INFO) and sys.stderr.isatty():
            if self._live is None:
                console = Console(stderr=True)
                self._live = Live(console=console, auto_refresh=False, redirect_stdout=False)
                self._live.start()
            self._live.update(build_progress_table(status), refresh=True)
        elif status.update_time - self._log_time >= log_interval:
            self._log_time = status.update_time
            if any(stage.has_remaining_work for stage in status.stages.values()):
                log.info("%s", format_progress_line(status))
        return status

    def finish(self, state: JobState, cause: str | None) -> None:
        self._gpu_count = 0
        status = self._write_status(state, cause and redact_secrets(cause))
        if self._live:
            self._live.update(build_progress_table(status))
            self._live.stop()
        elif status.stages:
            log.info("%s", format_progress_line(status))

    def _write_status(self, state: JobState, cause: str | None = None) -> JobStatus:
        context, now = self._context, time.time()
        pools = sorted(context.scheduler.pools.values(), key=lambda p: isinstance(p, EvaluatorPool))
        status = JobStatus(
            state=state,
            cause=cause,
            host=socket.gethostname(),
            pid=os.getpid(),
            update_time=now,
            elapsed_seconds=now - self._start_time,
            gpu_count=self._gpu_count,
            gpu_seconds=self._gpu_seconds,
            stages={pool.name: self._get_stage_status(pool, state, now) for pool in pools},
            failures=list(context.failure_log.recent_messages),
        )
        context.write_buffer.set_status(context.job_id, status)
        return status

    def _get_stage_status(self, pool: Pool, state: JobState, now: float) -> StageStatus:
        done_count, failed_count = (
            self._context.done_counts[pool],
            self._context.failed_counts[pool],
        )
        remaining_count = pool.remaining_count
        history = self._history.setdefault(pool, deque(maxlen=RATE_WINDOW))
        if not done_count:
            history.clear()  # Loading is not part of the rate.
        if remaining_count or not history or history[-1][1] != done_count:
            history.append((now, done_count))
        (start_time, start_count), (end_time, _) = history[0], history[-1]
        rate = (
            (done_count - start_count) / (end_time - start_time) if end_time > start_time else 0.0
        )
        return StageStatus(
            done_count=done_count,
            failed_count=failed_count,
            total_count=done_count + failed_count + remaining_count,
            items_per_second=rate,
            remaining_seconds=remaining_count / rate if rate else None,
            worker_count=sum(worker.is_ready for worker in pool.workers),
            load_seconds=pool.load_seconds,
            compute_seconds=pool.compute_seconds,
            waiting_for=self._get_blocker(pool) if state == "running" else None,
        )

    def _get_blocker(self, pool: Pool) -> str | None:
        """Return what the pool is waiting for, or None if it is making progress."""
        stage = self._context.pools.stages.get(pool)
        if not (pool.remaining_count or pool.queued_count):
            return "a new checkpoint" if self._is_watching and not stage else None
        if stage and not (pool.queued_count or any(worker.is_busy for worker in pool.workers)):
            return "images"
        if not any(worker.start_time is not None for worker in pool.workers):
            # Once the loop runs, only a GPU can delay the start of a worker.
            return (
                "a GPU"
                if self._gpu_sample_time and pool.resource_request.device != "cpu"
                else "a worker"
            )
        if not any(worker.warm_task_ids for worker in pool.workers):
            is_hashing = any(worker.hashing and not worker.calls for worker in pool.workers)
            return "a checkpoint to be hashed" if is_hashing else "its model to load"
        if stage and stage.state is StageState.CHECKING:
            return "its sanity check"
        return "the evaluators" if not stage and self._context.scheduler.is_paused else None
