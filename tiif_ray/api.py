"""Run a job from Python. The `run` command calls this module and prints the result."""

import errno
import logging
import os
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

import orjson

from tiif_ray.config.loader import JobLike, load_job
from tiif_ray.diagnostics.dry_run import DryRunReport, create_dry_run_report
from tiif_ray.engine.engine import EvalEngine, RunSummary
from tiif_ray.engine.suite_run import RunPhase
from tiif_ray.engine.task import Task
from tiif_ray.errors import FatalError, InputError
from tiif_ray.metrics.suite_results import ModelInfo, SuiteResults
from tiif_ray.results import Results
from tiif_ray.storage.reader import read_suite_results
from tiif_ray.storage.run_directory import RunDirectory
from tiif_ray.utils.hashing import compute_digest, hash_bytes

log = logging.getLogger(__name__)

_REPORT_KEY_PATH = "cache/report.json"


@dataclass(frozen=True)
class RunResult:
    results: Results
    summary: RunSummary


def evaluate(
    job: JobLike,
    *,
    out: str | os.PathLike[str] | None = None,
    only: RunPhase = None,
    watch: bool = False,
) -> Results:
    """Run the remaining work of a job, and return the scores of its run directory's models.

    `job` is the path of a job file, a mapping with the same keys, or a Job. It runs on the Ray
    cluster that this program has joined or was submitted to, else on an embedded one. Invalid
    input raises InputError. Failed work leaves its scores None, and `Results.complete` false.
    Ctrl-C saves the finished work and raises KeyboardInterrupt, unless it ends an idle watch.
    """
    result = run_job(job, out=out, only=only, watch=watch)
    if result.summary.is_interrupted:
        raise KeyboardInterrupt
    return result.results


def run_job(
    source: JobLike,
    *,
    out: str | os.PathLike[str] | None = None,
    changes: Sequence[str] = (),
    only: RunPhase = None,
    watch: bool = False,
) -> RunResult:
    job, origin = load_job(source, out=out, overrides=changes)
    return run_engine(EvalEngine(job, origin, only=only, watch=watch))


def run_engine(engine: EvalEngine) -> RunResult:
    """Run a planned job, then write `scores.json` and the report and update the trackers."""
    out = engine.job.out
    with closing(_TrackerFeed(engine)) as trackers:
        summary = engine.run(trackers.log_task)
        try:
            results = Results(read_suite_results(out, job=engine.id), work=summary.work_counts)
            trackers.log_remaining_models(results)
            _write_outputs(results, RunDirectory(out))
        except (OSError, InputError) as error:
            cause = error if isinstance(error, OSError) else error.__cause__
            if summary.stop_cause:  # It may have stopped before it wrote its job record.
                raise FatalError(summary.stop_cause) from error
            if cause is not error and getattr(cause, "errno", 0) not in (
                errno.ENOSPC,
                errno.EDQUOT,
            ):
                raise
            raise FatalError(f"The scores cannot be written to {out}: {cause}") from error
    if engine.only != "generate" and not summary.stop_cause:
        summary = replace(summary, is_complete=results.complete)  # As `score` and `status` do.
    return RunResult(results, summary)


def dry_run_job(
    source: JobLike,
    *,
    out: str | os.PathLike[str] | None = None,
    changes: Sequence[str] = (),
    only: RunPhase = None,
    watch: bool = False,
) -> DryRunReport:
    job, origin = load_job(source, out=out, overrides=changes)
    engine = EvalEngine(job, origin, only=only, watch=watch, dry=True)
    return create_dry_run_report(engine.get_plan())


def _write_outputs(results: Results, run_directory: RunDirectory) -> None:
    storage, report_location = run_directory.storage, f"{run_directory.location}/report.html"
    scores_digest = hash_bytes(orjson.dumps({**results.scores, "work": None}, default=dict))

    def compute_report_key() -> str | None:
        """Covers the page itself, which `report -o` may have replaced."""
        with suppress(FileNotFoundError):
            return compute_digest(scores_digest, hash_bytes(storage.read("report.html")))
        return None

    # The report takes seconds to build, so a job that changed no score keeps it.
    report_key = compute_report_key()
    if report_key and report_key == run_directory.read_json(_REPORT_KEY_PATH):
        run_directory.write_json("scores.json", results.scores)
    else:
        from tiif_ray.report.html.builder import save_report

        storage.delete("report.html")  # A kill must not leave a stale report.
        run_directory.write_json("scores.json", results.scores)
        save_report(results, report_location)
        run_directory.write_json(_REPORT_KEY_PATH, compute_report_key())
    log.info("Report: %s", report_location)


class _TrackerFeed:
    """Sends each model to the job's trackers once its records are in the run directory."""

    def __init__(self, engine: EvalEngine) -> None:
        self._job, self._job_id, self._trackers = engine.job, engine.id, None
        self._logged_models: set[tuple[str, str]] = set()
        if self._job.track:
            from tiif_ray.report.trackers import Trackers

            self._trackers = Trackers(self._job.track, PurePosixPath(self._job.out).name)

    def log_task(self, task: Task) -> None:
        suite_run = task.spec.suite_run
        # In a race, only the final round gives a score.
        if self._trackers and not (self._job.race or suite_run.confirms):
            name, out = suite_run.items.suite.name, self._job.out
            for results in read_suite_results(
                out, suite=name, job=self._job_id, models=[task.name]
            ):
                self._log_models(results, [m for m in results.models if m.name == task.name])

    def log_remaining_models(self, results: Results) -> None:
        for suite_results in results.suites:
            name = suite_results.items.suite.name
            models = [m for m in suite_results.models if (name, m.name) not in self._logged_models]
            self._log_models(suite_results, models)

    def close(self) -> None:
        if self._trackers:
            self._trackers.close()

    def _log_models(self, results: SuiteResults, models: Sequence[ModelInfo]) -> None:
        if self._trackers:
            for model in models:
                self._trackers.log(results, model)
                self._logged_models.add((results.items.suite.name, model.name))
