"""Read a run directory as the input of scoring and reporting."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import pyarrow as pa

from tiif_ray.errors import InputError
from tiif_ray.metrics.suite_results import (
    JUDGE_PENDING,
    NO_JUDGE,
    ModelInfo,
    OtherRun,
    SuiteResults,
    match_model_name,
)
from tiif_ray.storage import controls
from tiif_ray.storage.catalog import Catalog, CatalogEntry
from tiif_ray.storage.item_results import ItemCounts, ItemResultReader, ModelSummary
from tiif_ray.storage.job_record import JobRecord, SuiteRecord
from tiif_ray.storage.model_selection import select_models
from tiif_ray.storage.run_directory import RunDirectory
from tiif_ray.storage.segments import CATALOG, CONTROLS
from tiif_ray.suites.items import Items
from tiif_ray.utils.paths import resolve_path
from tiif_ray.utils.redaction import redact_secrets


@dataclass(frozen=True, eq=False)
class JobSuite:
    """One suite of one job."""

    job: JobRecord
    suite: SuiteRecord

    @property
    def judge_key(self) -> str | None:
        judge = self.suite.get_stage("verdicts")
        return judge.key if judge else None

    @property
    def identity(self) -> tuple[str, str | None]:
        return self.suite.dataset_key, self.judge_key


@dataclass(frozen=True)
class SuiteSnapshot:
    results: SuiteResults
    entries: dict[str, CatalogEntry]
    summaries: dict[str, ModelSummary]
    """By model name, as is `entries`."""
    confirmation: "SuiteSnapshot | None" = None


def read_suite_results(
    location: str,
    *,
    suite: str | None = None,
    judge: str | None = None,
    job: str | None = None,
    models: Sequence[str] = (),
    include_unranked: bool = False,
) -> list[SuiteResults]:
    """The results on each suite of the latest job that matches `suite`, `judge` and `job`."""
    reader = RunReader(RunDirectory.open(location))
    return [
        reader.read_suite(job_suite, models=models, include_unranked=include_unranked).results
        for job_suite in reader.select_suites(suite=suite, judge=judge, job=job)
    ]


class RunReader:
    def __init__(self, run_directory: RunDirectory) -> None:
        self.directory = run_directory
        self.jobs = run_directory.list_jobs()
        """Latest first, as is `job_suites`."""
        if not self.jobs:
            raise InputError(f"{run_directory.location}: no job has run in this directory yet.")
        self.job_suites = [JobSuite(job, suite) for job in self.jobs for suite in job.suites]
        self.catalog = Catalog(run_directory.segments.read(CATALOG), self.jobs)
        self._controls = run_directory.segments.read(CONTROLS)
        self._statuses = {job.id: run_directory.read_job_status(job) for job in self.jobs}

    def select_suites(
        self, *, suite: str | None = None, judge: str | None = None, job: str | None = None
    ) -> list[JobSuite]:
        selected_job = None if job is None else self._find_job(job)
        matches = [
            candidate
            for candidate in self.job_suites
            if selected_job in (None, candidate.job)
            and (
                suite in (None, candidate.suite.name)
                or candidate.suite.reference in (suite, resolve_path(suite or ""))
            )
        ]
        if judge is not None:
            exact_matches = [m for m in matches if self._get_judge_label(m) == judge]
            matches = exact_matches or [m for m in matches if judge in self._describe_judge(m)]
        if not matches:
            filters = {"suite": suite, "judge": judge, "job": job}
            available = (
                f"{s.suite.name} judged by {self._describe_judge(s)}" for s in self.job_suites
            )
            raise InputError(
                f"{self.directory.location} has no results for "
                f"{', '.join(f'{key}={value!r}' for key, value in filters.items() if value)}. "
                f"It has: {'; '.join(dict.fromkeys(available))}."
            )
        return [match for match in matches if match.job is matches[0].job]

    def read_suite(
        self, job_suite: JobSuite, *, models: Sequence[str] = (), include_unranked: bool = False
    ) -> SuiteSnapshot:
        job, record = job_suite.job, job_suite.suite
        evaluated = self._resolve_stages(job_suite)
        stages = evaluated.suite.stages
        judge, ocr = evaluated.suite.get_stage("verdicts"), evaluated.suite.get_stage("readings")
        items = Items(self.directory.read_suite(record.suite_digest), record.samples, record.seed)
        served = controls.get_served_model_id(self._controls, judge) if judge else None
        reader = ItemResultReader(self.directory, items, stages, served)

        is_finished = self._statuses[job.id].state == "finished"
        candidates = [
            entry
            for entry in select_models(
                self.catalog, job, record.dataset_key, job_finished=is_finished
            )
            if (entry.info.required or not record.confirms)
            and (not models or match_model_name(entry.info.name, models))
        ]
        shown = [entry for entry in candidates if include_unranked or not entry.info.unranked]
        entries, summaries = {}, {}
        for entry, summary in zip(shown, reader.read_summaries(shown), strict=True):
            reason = entry.info.unranked or _get_exclusion_reason(entry, summary.counts)
            if include_unranked or not reason:
                entries[entry.info.name] = entry.replace_info(
                    unranked=reason,
                    rewritten=_is_rewritten(entry, summary.counts),
                    failure=entry.info.failure if entry.info.required or reason else None,
                )
                summaries[entry.info.name] = summary

        notes = [f"The judge's server reports the model id {served}."] if served else []
        if hidden_count := len(candidates) - len(entries):
            notes.append(f"{hidden_count:,} model(s) of earlier jobs are not ranked: see --all.")
        confirmations = [
            self.read_suite(JobSuite(job, suite), models=models)
            for suite in job.confirmations
            if suite.confirms == record.name and not record.confirms
        ]
        confirmation = next((c for c in confirmations if c.entries or not models), None)
        other_runs = [] if record.confirms else self._list_other_runs(evaluated)
        results = SuiteResults(
            items=items,
            judge=self._get_judge_label(evaluated),
            models=[entry.info for entry in entries.values()],
            read_item_results=lambda model: reader(entries[model.name]),
            read_totals=lambda model: summaries[model.name].get_totals(),
            read_image=self.directory.read_image,
            get_image_locations=partial(_get_image_locations, self.directory),
            ocr=ocr.label if ocr else None,
            scorers={stage.name: stage.label for stage in stages if stage.table == "ratings"},
            sanity_checks=controls.evaluate_sanity_checks(self._controls, items.suite, judge, ocr),
            baseline=job.config.get("baseline"),
            confirmation=confirmation.results if confirmation else None,
            notes=notes,
            other_runs=other_runs,
            provenance={
                "id": job.id,
                "job": redact_secrets(job.config),
                "started": job.started,
                "versions": job.versions,
                "judge": redact_secrets(
                    {**evaluated.suite.judge_details, **({"served": served} if served else {})}
                ),
                "seconds": self._total_seconds,
            },
        )
        return SuiteSnapshot(results, entries, summaries, confirmation)

    def _find_job(self, job_id: str) -> JobRecord:
        """By its id, or by a unique prefix of the id or of the part after the hyphen."""
        matches = [j for j in self.jobs if j.id.startswith(job_id) or j.writer.startswith(job_id)]
        if len(matches) != 1:
            listing = "".join(f"\n  {job.id}  started {job.started}" for job in self.jobs)
            raise InputError(
                f"--job {job_id!r} matches {len(matches)} jobs in {self.directory.location}. "
                f"Pass one of these ids:{listing}"
            )
        return matches[0]

    def _resolve_stages(self, job_suite: JobSuite) -> JobSuite:
        """After `--only generate`, the dataset's previous stages stay in effect."""
        earlier = (
            other
            for other in self.job_suites
            if other.job.id < job_suite.job.id
            and other.suite.dataset_key == job_suite.suite.dataset_key
            and other.suite.stages
        )
        return job_suite if job_suite.suite.stages else next(earlier, job_suite)

    def _get_judge_label(self, job_suite: JobSuite) -> str:
        """If judges share a label, all but the latest get a prefix of their key appended."""
        judge = job_suite.suite.get_stage("verdicts")
        if judge is None:
            return NO_JUDGE if job_suite.suite.stages else JUDGE_PENDING
        is_latest = self._latest_judge_keys.get(judge.label, judge.key) == judge.key
        return judge.label if is_latest else self._describe_judge(job_suite)

    def _describe_judge(self, job_suite: JobSuite) -> str:
        judge = job_suite.suite.get_stage("verdicts")
        return f"{judge.label} [{judge.key[:8]}]" if judge else self._get_judge_label(job_suite)

    @cached_property
    def _latest_judge_keys(self) -> dict[str, str]:
        judges = (s.suite.get_stage("verdicts") for s in reversed(self.job_suites))
        return {judge.label: judge.key for judge in judges if judge}

    def _list_other_runs(self, shown: JobSuite) -> list[OtherRun]:
        """The latest job of each other dataset and judge."""
        latest = {s.identity: s for s in reversed(self.job_suites) if s.suite.stages}
        for suite in shown.job.suites:
            latest.pop(JobSuite(shown.job, suite).identity, None)
        return [
            OtherRun(
                suite=other.suite.name,
                judge=self._describe_judge(other),
                seed=other.suite.seed,
                samples=other.suite.samples,
                job_id=other.job.id,
                same_items=other.suite.dataset_key == shown.suite.dataset_key,
                command=shlex.join(
                    ["tiif-ray", "score", self.directory.location, "--job", other.job.id]
                ),
            )
            for other in latest.values()
        ]

    @cached_property
    def _total_seconds(self) -> dict[str, Any]:
        """Summed over all jobs, because later jobs reuse the work of earlier ones."""
        totals: dict[str, Any] = {"gpu_held": 0.0}
        for status in self._statuses.values():
            totals["gpu_held"] += status.gpu_seconds
            for name, stage in status.stages.items():
                seconds = totals.setdefault(name, {"loading": 0.0, "working": 0.0})
                seconds["loading"] += stage.load_seconds
                seconds["working"] += stage.compute_seconds
        return totals


def _get_image_locations(directory: RunDirectory, _: ModelInfo, image_ids: pa.Array) -> pa.Array:
    """Not a lambda: `evaluate_model` returns results that can be pickled."""
    return directory.get_image_locations(image_ids)


def _is_rewritten(entry: CatalogEntry, counts: ItemCounts) -> bool:
    """The only text that a hosted API returns is its revision of the prompt."""
    is_hosted = entry.info.details.get("backend") in ("openai", "bfl")
    return entry.info.rewritten or (is_hosted and counts.revised_count > 0)


def _get_exclusion_reason(entry: CatalogEntry, counts: ItemCounts) -> str | None:
    """A model that the selected job does not name is ranked only if it has a score."""
    was_eliminated = entry.info.dropped_after_prompt_count is not None and counts.judged_count > 0
    if entry.info.required or was_eliminated:
        return None
    if counts.unscored_count and entry.info.failure:
        return "it failed in an earlier job"
    if counts.unscored_count:
        return (
            f"an earlier job left {counts.unscored_count:,} items without results from this judge"
        )
    return None
