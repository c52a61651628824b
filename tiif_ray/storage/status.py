"""The progress of the latest job, read from its run directory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tiif_ray.errors import InputError
from tiif_ray.metrics.suite_results import match_model_name
from tiif_ray.storage.job_record import JobRecord, JobStatus
from tiif_ray.storage.reader import RunReader, SuiteSnapshot
from tiif_ray.storage.run_directory import RunDirectory


@dataclass(frozen=True, kw_only=True)
class ModelStatus:
    """Item counts of one model on one suite."""

    name: str
    suite: str
    expected_count: int
    image_count: int
    judged_count: int
    failed_count: int
    is_dropped: bool
    is_complete: bool
    failure: str | None
    unranked: str | None

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "suite": self.suite,
            "expected": self.expected_count,
            "images": self.image_count,
            "judged": self.judged_count,
            "failed": self.failed_count,
            "dropped": self.is_dropped,
            "complete": self.is_complete,
            "failure": self.failure,
            "unranked": self.unranked,
        }


@dataclass(frozen=True, kw_only=True)
class RunStatus:
    job: JobRecord
    progress: JobStatus
    models: Sequence[ModelStatus]
    is_complete: bool
    """Equal to `Results.complete`."""
    jobs: Sequence[JobRecord]
    """All jobs of the run directory, latest first."""

    def to_json(self) -> dict[str, Any]:
        return {
            **self.progress.to_json(),
            "id": self.job.id,
            "started": self.job.started,
            "complete": self.is_complete,
            "models": [model.to_json() for model in self.models],
            "jobs": [{"id": job.id, "started": job.started} for job in self.jobs],
        }


def read_status(
    location: str,
    *,
    job: str | None = None,
    models: Sequence[str] = (),
    include_unranked: bool = False,
) -> RunStatus:
    """Rates come from the driver's last report. Counts and completeness come from the records."""
    reader = RunReader(RunDirectory.open(location))
    job_suites = reader.select_suites(job=job)
    record = job_suites[0].job
    progress = reader.directory.read_job_status(record)
    snapshots = [
        reader.read_suite(job_suite, models=models, include_unranked=include_unranked)
        for job_suite in job_suites
    ]
    labelled = [(snapshot.results.items.suite.name, snapshot) for snapshot in snapshots]
    confirmations = [snapshot.confirmation for snapshot in snapshots if snapshot.confirmation]
    labelled += [(f"{s.results.items.suite.name} (confirmation)", s) for s in confirmations]
    statuses = [status for pair in labelled for status in _list_model_statuses(*pair)]
    for pattern in models:
        if not any(match_model_name(status.name, [pattern]) for status in statuses):
            raise InputError(f"--models {pattern!r} matches no ranked model in {location}.")
    is_complete = all(_is_complete(s) for _, s in labelled if s.entries or not models)
    is_generate_only = not any(job_suite.suite.stages for job_suite in job_suites)
    if progress.state == "running" and not progress.is_live:
        cause = "The driver was killed, or cannot write to the run directory."
        progress = replace(progress, state="stopped", cause=cause)
    elif progress.state in ("finished", "incomplete") and not is_generate_only:
        progress = replace(progress, state="finished" if is_complete else "incomplete")
    return RunStatus(
        job=record,
        progress=progress,
        models=statuses,
        is_complete=is_complete and not is_generate_only,
        jobs=reader.jobs,
    )


def _is_complete(snapshot: SuiteSnapshot) -> bool:
    return bool(snapshot.entries) and all(
        status.is_complete or status.is_dropped
        for status in _list_model_statuses("", snapshot)
        if snapshot.entries[status.name].info.required
    )


def _list_model_statuses(suite_name: str, snapshot: SuiteSnapshot) -> Iterator[ModelStatus]:
    for model in snapshot.results.models:
        counts = snapshot.summaries[model.name].counts
        yield ModelStatus(
            name=model.name,
            suite=suite_name,
            expected_count=len(snapshot.results.items),
            image_count=counts.image_count,
            judged_count=counts.judged_count,
            # When a whole model fails, its remaining items get no failure rows.
            failed_count=counts.incomplete_count if model.failure else counts.failed_count,
            is_dropped=model.dropped_after_prompt_count is not None and counts.unscored_count > 0,
            is_complete=snapshot.summaries[model.name].is_complete and model.failure is None,
            failure=model.failure or counts.first_failure,
            unranked=model.unranked,
        )
