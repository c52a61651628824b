"""The interface between the engine and whatever runs its workers."""

from dataclasses import dataclass
from typing import Protocol

from tiif_ray.executor.protocol import (
    CallResult,
    EvaluationRequest,
    GeneratorRequest,
    SerializedError,
)
from tiif_ray.scheduler.pools import WorkerCommand, WorkerState
from tiif_ray.scheduler.scheduler import Scheduler
from tiif_ray.storage.collector import WriteBatch
from tiif_ray.storage.job_record import JobStatus


@dataclass(frozen=True, slots=True)
class WorkerCall:
    """A scheduler command, with everything that its worker needs to run it."""

    command: WorkerCommand
    request: GeneratorRequest | EvaluationRequest


@dataclass(frozen=True, slots=True)
class WorkerStarted:
    worker: WorkerState
    error: SerializedError | None = None
    """Why its backend did not open."""


@dataclass(frozen=True, slots=True)
class CallFinished:
    worker: WorkerState
    command: WorkerCommand
    result: CallResult
    blobs: object = None
    """A handle on the generated images, which the engine passes on as `Batch.blobs`."""


@dataclass(frozen=True, slots=True)
class WorkerDied:
    worker: WorkerState
    error: SerializedError


@dataclass(frozen=True, slots=True)
class WorkerPreempted:
    """The worker lost its GPU, so none of its batches counts as a failed attempt."""

    worker: WorkerState


@dataclass(frozen=True, slots=True)
class WriteFinished:
    batch: WriteBatch
    is_written: bool
    """False if the collector died, in which case the batch is sent again."""
    error: SerializedError | None = None


WorkerEvent = WorkerStarted | CallFinished | WorkerDied | WorkerPreempted
Event = WorkerEvent | WriteFinished


class Executor(Protocol):
    def get_time(self) -> float:
        """Return monotonic seconds. It is the only clock that `EngineCore` reads."""

    def get_gpu_count(self) -> int:
        """Return the number of GPUs that the job holds."""

    def scale_workers(self, scheduler: Scheduler, idle_timeout_s: float) -> None:
        """Start and stop workers to match the scheduler's queues."""

    def submit(self, call: WorkerCall) -> None: ...

    def kill_worker(self, worker: WorkerState) -> str | None:
        """End a failed worker. Return the location of its output, if that is captured."""

    def write_records(self, batch: WriteBatch, status: JobStatus) -> None:
        """Send records to the collector, and export `status` as metrics."""

    def poll(self, timeout: float) -> list[Event]:
        """Return the events since the last call, waiting up to `timeout` for the first."""

    def shutdown(self) -> None: ...
