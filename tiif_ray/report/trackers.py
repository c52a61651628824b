"""Log each finished model's scores, by training step, to TensorBoard or Weights & Biases."""

import io
import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tiif_ray.config.tracking import TrackingConfig, WandbConfig
from tiif_ray.metrics.suite_results import ModelInfo, SuiteResults
from tiif_ray.metrics.suite_scorer import SuiteScorer
from tiif_ray.metrics.tables import iterate_metrics
from tiif_ray.report.output_paths import create_directory_names
from tiif_ray.utils.filesystem import write_file
from tiif_ray.utils.redaction import redact_secrets

log = logging.getLogger(__name__)

TRACKER_SHUTDOWN_TIMEOUT_S = 30.0


class MetricRecord(NamedTuple):
    series: str
    """The checkpoints of one entry and grid point form one curve."""
    step: int
    scalars: dict[str, float]


class _TrackerBackend(Protocol):
    def write(self, record: MetricRecord) -> None: ...
    def close(self) -> None: ...


class Trackers:
    """Runs each tracker in its own thread, so that an unresponsive one blocks nothing else."""

    def __init__(self, config: TrackingConfig | None, run_name: str) -> None:
        backend_factories: dict[str, Callable[[], _TrackerBackend]] = {}
        if config and config.tensorboard:
            backend_factories["tensorboard"] = partial(
                _TensorBoardBackend, Path(config.tensorboard)
            )
        if config and config.wandb:
            backend_factories["wandb"] = partial(_WandbBackend, config.wandb, run_name)
        self._threads = [
            _TrackerThread(name, create_backend)
            for name, create_backend in backend_factories.items()
        ]

    def log(self, suite: SuiteResults, model: ModelInfo) -> None:
        for thread in self._threads:
            thread.queue.put((suite, model))

    def close(self) -> None:
        deadline = time.monotonic() + TRACKER_SHUTDOWN_TIMEOUT_S
        for thread in self._threads:
            thread.queue.put(None)
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                log.warning(
                    "Tracker %s timed out (timeout=%g s). The run directory has every score.",
                    thread.name,
                    TRACKER_SHUTDOWN_TIMEOUT_S,
                )


class _TrackerThread(threading.Thread):
    def __init__(self, name: str, create_backend: Callable[[], _TrackerBackend]) -> None:
        super().__init__(name=name, daemon=True)
        self.queue: queue.SimpleQueue[tuple[SuiteResults, ModelInfo] | None] = queue.SimpleQueue()
        self._create_backend = create_backend
        self._backend: _TrackerBackend | None = None
        self._has_warned = False
        self.start()

    def run(self) -> None:
        # Unsent records are retained, so that a tracker that recovers receives them all.
        pending_records: list[MetricRecord] = []
        self._call_and_log_errors(partial(self._send_records, pending_records))
        for suite, model in iter(self.queue.get, None):
            self._call_and_log_errors(partial(self._add_record, suite, model, pending_records))
            self._call_and_log_errors(partial(self._send_records, pending_records))
        if self._backend:
            self._call_and_log_errors(self._backend.close)

    def _add_record(
        self, suite: SuiteResults, model: ModelInfo, pending_records: list[MetricRecord]
    ) -> None:
        single_model = replace(suite, models=[model], baseline=None, confirmation=None)
        scores = SuiteScorer(single_model).document["models"][model.name]
        # Tags include the suite and judge, so that incomparable scores never share a chart.
        tag_prefix = f"{suite.items.suite.name} by {suite.judge}".replace("/", "_")
        scalars = {}
        for level, name, length, value, interval in iterate_metrics(scores):
            if value is not None and level != "type":
                tag = "/".join([tag_prefix, *dict.fromkeys((level, name)), length])
                scalars[tag] = value
                if interval and level == "overall":
                    scalars[f"{tag}_low"], scalars[f"{tag}_high"] = interval
        series = ",".join(
            [scores["entry"], *(f"{k}={v}" for k, v in redact_secrets(model.axes).items())]
        )
        series = model.name if model.step is None else series
        if scalars:
            pending_records.append(
                MetricRecord(series + " (rewritten)" * model.rewritten, model.step or 0, scalars)
            )

    def _send_records(self, pending_records: list[MetricRecord]) -> None:
        self._backend = self._backend or self._create_backend()
        while pending_records:
            self._backend.write(pending_records[0])
            del pending_records[0]

    def _call_and_log_errors(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            if not self._has_warned:
                is_missing = isinstance(error, ImportError)
                cause = (
                    f"install tiif-ray[{self.name}]" if is_missing else redact_secrets(repr(error))
                )
                log.warning("Cannot log to %s, continuing without it: %s", self.name, cause)
            self._has_warned = True


class _TensorBoardBackend:
    """Keeps one file for each series, sorted by step.

    TensorBoard treats a decreasing step as a restart, and discards later steps. Checkpoints
    finish in any order, so the file is replaced whenever it grows.
    """

    def __init__(self, directory: Path) -> None:
        from tensorboard.compat.proto import event_pb2

        self._event_class, self._directory = event_pb2.Event, directory
        self._records: dict[Path, dict[tuple[int, str], bytes]] = {}

    def write(self, record: MetricRecord) -> None:
        from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader

        directory = self._directory / create_directory_names([record.series])[0]
        old_files = sorted(directory.glob("events.out.tfevents.*.tiif-ray"))
        if directory not in self._records:
            self._records[directory] = {}
            for data in (
                data for path in old_files for data in RawEventFileLoader(str(path)).Load()
            ):
                self._store_event(directory, self._event_class.FromString(data))
        event = self._event_class(wall_time=time.time(), step=record.step)
        for tag, value in record.scalars.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._store_event(directory, event)

        content = b"".join(data for _, data in sorted(self._records[directory].items()))
        write_file(directory / f"events.out.tfevents.{time.time():.6f}.tiif-ray", content)
        for path in old_files:
            path.unlink(missing_ok=True)

    def _store_event(self, directory: Path, event: Any) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        buffer = io.BytesIO()
        RecordWriter(buffer).write(event.SerializeToString())
        suite = event.summary.value[0].tag.partition("/")[0]
        self._records[directory][event.step, suite] = buffer.getvalue()

    def close(self) -> None:
        pass


class _WandbBackend:
    def __init__(self, config: WandbConfig, run_name: str) -> None:
        import wandb

        self._run = wandb.init(
            **config.model_dump(exclude={"name"}),
            name=config.name or run_name,
            job_type="evaluation",
            reinit="create_new",  # A training program may have a run of its own.
            settings=wandb.Settings(
                silent=True,
                console="off",
                login_timeout=1,
                disable_git=True,
                x_disable_meta=True,
                x_disable_stats=True,
            ),
        )
        # W&B's built-in step must increase monotonically.
        self._run.define_metric("*", step_metric="training_step")

    def write(self, record: MetricRecord) -> None:
        scalars = {f"{tag}/{record.series}": value for tag, value in record.scalars.items()}
        self._run.log({"training_step": record.step, **scalars})

    def close(self) -> None:
        self._run.finish()
