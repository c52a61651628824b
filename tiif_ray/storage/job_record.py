"""The typed contents of `jobs/<id>.json` and `status/<id>.json`, and their JSON form."""

import os
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from tiif_ray.storage.cache_keys import StageInfo

JobState = Literal["running", "finished", "incomplete", "stopped"]

HEARTBEAT_TIMEOUT_S = 120
"""A running job whose status is older than this is considered killed."""


@dataclass(frozen=True, kw_only=True)
class SuiteRecord:
    """One suite of a job, with the stages that evaluate its images."""

    name: str
    reference: str
    """The suite's path or built-in name in the job file."""
    suite_digest: str
    """Returned by `RunDirectory.put_suite`."""
    dataset_key: str
    samples: int
    seed: int
    stages: Sequence[StageInfo]
    judge_details: Mapping[str, Any] = field(default_factory=dict)
    """The judge's identity, `key` and `weights`."""
    confirms: str | None = None
    """For a confirmation run: the name of the suite whose ranking selected its models."""

    def get_stage(self, table: str) -> StageInfo | None:
        return next((stage for stage in self.stages if stage.table == table), None)

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "reference": self.reference,
            "suite": self.suite_digest,
            "view": self.dataset_key,
            "samples": self.samples,
            "seed": self.seed,
            "stages": [stage.to_json() for stage in self.stages],
            "validates_replies": all(stage.validates_replies for stage in self.stages),
            "judge": dict(self.judge_details),
            **({"confirms": self.confirms} if self.confirms else {}),
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        return cls(
            name=document["name"],
            reference=document["reference"],
            suite_digest=document["suite"],
            dataset_key=document["view"],
            samples=document["samples"],
            seed=document["seed"],
            stages=[
                StageInfo.from_json(
                    stage, validates_replies=document.get("validates_replies", False)
                )
                for stage in document["stages"]
            ],
            judge_details=document["judge"],
            confirms=document.get("confirms"),
        )


@dataclass(frozen=True, kw_only=True)
class JobRecord:
    id: str
    """`<start time in nanoseconds>-<WriteBuffer.writer>`."""
    started: str
    """The start time in ISO 8601."""
    config: Mapping[str, Any]
    """The job as `dump_job` serialises it."""
    versions: Mapping[str, str]
    suites: Sequence[SuiteRecord]
    confirmations: Sequence[SuiteRecord] = ()

    @property
    def start_time_ns(self) -> int:
        return int(self.id.partition("-")[0])

    @property
    def writer(self) -> str:
        """The value of the `writer` column in the rows that this job wrote."""
        return self.id.partition("-")[2]

    def to_json(self) -> dict[str, Any]:
        confirmations = [suite.to_json() for suite in self.confirmations]
        return {
            "id": self.id,
            "started": self.started,
            "job": dict(self.config),
            "versions": dict(self.versions),
            "suites": [suite.to_json() for suite in self.suites],
            **({"confirmations": confirmations} if confirmations else {}),
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        return cls(
            id=document["id"],
            started=document["started"],
            config=document["job"],
            versions=document["versions"],
            suites=[SuiteRecord.from_json(suite) for suite in document["suites"]],
            confirmations=[SuiteRecord.from_json(s) for s in document.get("confirmations", ())],
        )


@dataclass(frozen=True, kw_only=True)
class StageStatus:
    """The progress of one worker pool, in items."""

    done_count: int = 0
    failed_count: int = 0
    total_count: int = 0
    items_per_second: float = 0.0
    remaining_seconds: float | None = None
    worker_count: int = 0
    """Workers that are ready."""
    load_seconds: float = 0.0
    compute_seconds: float = 0.0
    waiting_for: str | None = None
    """What blocks the stage, as a noun phrase: "a GPU", "images", "its model to load"."""

    @property
    def has_remaining_work(self) -> bool:
        return self.done_count + self.failed_count < self.total_count

    def to_json(self) -> dict[str, Any]:
        return {
            "done": self.done_count,
            "failed": self.failed_count,
            "total": self.total_count,
            "rate": self.items_per_second,
            "seconds_left": self.remaining_seconds,
            "workers": self.worker_count,
            "loading": self.load_seconds,
            "working": self.compute_seconds,
            "waiting_for": self.waiting_for,
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        return cls(
            done_count=document["done"],
            failed_count=document["failed"],
            total_count=document["total"],
            items_per_second=document["rate"],
            remaining_seconds=document["seconds_left"],
            worker_count=document["workers"],
            load_seconds=document["loading"],
            compute_seconds=document["working"],
            waiting_for=document.get("waiting_for"),
        )


@dataclass(frozen=True, kw_only=True)
class JobStatus:
    """The driver's latest progress report, which is also its heartbeat."""

    state: JobState
    update_time: float
    """Seconds since the epoch."""
    cause: str | None = None
    """Why the job stopped."""
    host: str | None = None
    pid: int | None = None
    elapsed_seconds: float = 0.0
    gpu_count: int = 0
    gpu_seconds: float = 0.0
    stages: Mapping[str, StageStatus] = field(default_factory=dict)
    """By pool name."""
    failures: Sequence[str] = ()

    @property
    def is_live(self) -> bool:
        """Whether the process is running. On its own host, a kill is detected immediately."""
        if self.state != "running" or time.time() - self.update_time > HEARTBEAT_TIMEOUT_S:
            return False
        if self.pid is None or self.host != socket.gethostname():
            return True
        try:
            os.kill(self.pid, 0)
        except OSError as error:
            return not isinstance(error, ProcessLookupError)
        return True

    def to_json(self) -> dict[str, Any]:
        return {
            "state": self.state,
            "cause": self.cause,
            "host": self.host,
            "pid": self.pid,
            "updated": self.update_time,
            "elapsed": self.elapsed_seconds,
            "gpus": self.gpu_count,
            "gpu_held": self.gpu_seconds,
            "stages": {name: stage.to_json() for name, stage in self.stages.items()},
            "failures": list(self.failures),
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        return cls(
            state=document["state"],
            cause=document["cause"],
            host=document["host"],
            pid=document.get("pid"),
            update_time=document["updated"],
            elapsed_seconds=document["elapsed"],
            gpu_count=document["gpus"],
            gpu_seconds=document["gpu_held"],
            stages={name: StageStatus.from_json(s) for name, s in document["stages"].items()},
            failures=document["failures"],
        )
