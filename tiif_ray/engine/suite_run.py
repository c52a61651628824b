"""A job's suites, each with its items and the stages that evaluate their images."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from tiif_ray.backends import EvaluatorSpec
from tiif_ray.config.evaluators import AnyJudgeConfig
from tiif_ray.config.job import Job, SuiteEntry
from tiif_ray.engine.stage import Stage
from tiif_ray.errors import InputError
from tiif_ray.evaluators.judges.registry import create_judge_spec
from tiif_ray.evaluators.ocr.registry import create_ocr_spec
from tiif_ray.evaluators.scorers.registry import create_scorer_spec
from tiif_ray.storage import cache_keys, controls
from tiif_ray.storage.cache_keys import StageInfo
from tiif_ray.storage.item_results import ItemResultReader
from tiif_ray.storage.job_record import SuiteRecord
from tiif_ray.storage.run_directory import RunDirectory
from tiif_ray.storage.segments import CONTROLS
from tiif_ray.suites.items import Items
from tiif_ray.suites.loader import load_suite
from tiif_ray.suites.subset import select_subset
from tiif_ray.suites.suite import Suite
from tiif_ray.suites.validation import validate_suite
from tiif_ray.utils.artifacts import Artifact
from tiif_ray.utils.hashing import compute_digest
from tiif_ray.utils.redaction import redact_secrets
from tiif_ray.utils.requirements import require_module
from tiif_ray.utils.user_code import CodeVersionResolver

RunPhase = Literal["generate", "judge"] | None

MAX_ITEMS = 2_000_000


@dataclass(frozen=True, eq=False)
class SuiteRun:
    items: Items
    full_suite: Suite
    """The suite before any subset."""
    stages: Mapping[StageInfo, Stage]
    """Scorers that differ only in name share one Stage."""
    reference: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    max_floor: float = 1.0
    confirms: str | None = None
    """For a confirmation: the name of the suite whose ranking selects its models."""

    @cached_property
    def dataset_key(self) -> str:
        return cache_keys.compute_dataset_key(self.items)

    @cached_property
    def request_keys(self) -> pa.Array:
        return cache_keys.compute_request_keys(self.items)

    @cached_property
    def input_keys(self) -> dict[Stage, pa.Array]:
        """Null for the items that a stage skips."""
        stages = self.stages.items()
        return {stage: cache_keys.compute_input_keys(self.items, info) for info, stage in stages}

    @cached_property
    def question_counts(self) -> np.ndarray:
        return np.array([len(item.prompt.questions) for item in self.items.rows])

    @cached_property
    def judge(self) -> Stage | None:
        return next((stage for stage in self.stages.values() if stage.is_judge), None)

    def create_reader(self, run_directory: RunDirectory) -> ItemResultReader:
        served_model_id = self.judge.served_model_id if self.judge else None
        return ItemResultReader(run_directory, self.items, list(self.stages), served_model_id)

    def write_record(self, run_directory: RunDirectory) -> SuiteRecord:
        """Store the suite, and return its part of the job record."""
        details = {}
        if judge := self.judge:
            weights = {role: asdict(artifact) for role, artifact in judge.spec.artifacts.items()}
            details = {**judge.spec.identity, "key": judge.info.key, "weights": weights}
        return SuiteRecord(
            name=self.items.suite.name,
            reference=self.reference,
            suite_digest=run_directory.put_suite(self.items.suite),
            dataset_key=self.dataset_key,
            samples=self.items.samples,
            seed=self.items.seed,
            stages=list(self.stages),
            judge_details=redact_secrets(details),
            confirms=self.confirms,
        )


@dataclass
class SuiteRunBuilder:
    job: Job
    origin: str
    run_directory: RunDirectory
    code_versions: CodeVersionResolver
    get_content_digest: Callable[[Artifact], str]
    only: RunPhase = None
    judge_spec: EvaluatorSpec | None = None
    """Overrides the job's judges."""
    _stages: dict[tuple[str, str], Stage] = field(default_factory=dict)

    def build_suite_runs(self) -> list[SuiteRun]:
        job, suite_runs = self.job, []
        for entry in job.suite:
            entry = entry.model_copy(update={"subset": entry.subset or job.subset})
            full_suite = self._load_suite(entry)
            suite = self._select_subset(full_suite, entry)
            suite_runs.append(
                self._build_suite_run(entry, full_suite, suite, job.seed, entry.judge or job.judge)
            )
        names = [suite_run.items.suite.name for suite_run in suite_runs]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise InputError(
                f"{self.origin}: suite: two suites are named {repeated}. Rename one, or, for a "
                "second judge or other settings, run a second job with the same `out`."
            )
        return suite_runs

    def build_confirmation(self, selection: SuiteRun) -> SuiteRun | None:
        """Return the suite run of `confirm`, which shares no image with `selection`."""
        job, config = self.job, self.job.confirm
        if config is None:
            return None
        entry = config.suite or job.suite[0]
        judge = config.judge or entry.judge or job.suite[0].judge or job.judge
        selected = selection.items.suite
        if config.suite is None:
            seed = int(compute_digest("confirm", job.seed)[:7], 16)
            suite_run = self._build_suite_run(entry, selection.full_suite, selected, seed, judge)
        else:
            full_suite = self._load_suite(entry)
            texts = {text for prompt in selected.prompts for text in prompt.texts.values()}
            prompts = tuple(p for p in full_suite.prompts if texts.isdisjoint(p.texts.values()))
            if not prompts:
                raise InputError(
                    f"{self.origin}: confirm.suite: every prompt of {full_suite.name} is in "
                    f"{selected.name}. Give another suite, or omit it to confirm on new seeds."
                )
            suite = full_suite
            if len(prompts) < len(full_suite.prompts):
                name = f"{full_suite.name} (without {selected.name})"
                suite = replace(full_suite, name=name, prompts=prompts)
            suite = self._select_subset(suite, entry)
            suite_run = self._build_suite_run(entry, full_suite, suite, job.seed, judge)
        return replace(suite_run, confirms=selected.name)

    def _load_suite(self, entry: SuiteEntry) -> Suite:
        suite = load_suite(entry.suite)
        validate_suite(suite)
        return suite

    def _select_subset(self, suite: Suite, entry: SuiteEntry) -> Suite:
        if (subset := entry.subset) is None:
            return suite
        return select_subset(
            suite,
            count=subset.count,
            types=subset.types,
            lengths=subset.lengths,
            seed=self.job.seed,
        )

    def _build_suite_run(
        self,
        entry: SuiteEntry,
        full_suite: Suite,
        suite: Suite,
        seed: int,
        judge: AnyJudgeConfig | None,
    ) -> SuiteRun:
        samples = entry.samples or self.job.samples
        if (count := samples * sum(len(prompt.texts) for prompt in suite.prompts)) > MAX_ITEMS:
            raise InputError(
                f"{self.origin}: samples: {count:,} images for each model exceeds the limit of "
                f"{MAX_ITEMS:,}. Lower samples, or set subset."
            )
        stages = {} if self.only == "generate" else self._build_stages(suite, judge)
        items, max_floor = Items(suite, samples, seed), judge.max_floor if judge else 1.0
        return SuiteRun(items, full_suite, stages, entry.suite, entry.settings, max_floor)

    def _build_stages(self, suite: Suite, judge: AnyJudgeConfig | None) -> dict[StageInfo, Stage]:
        job = self.job
        definitions: list[tuple[Any, str, Callable[[Any], EvaluatorSpec], Any]] = []
        if judge:
            definitions.append(("verdicts", "judge", self._create_judge_spec, judge))
        if job.ocr and any(prompt.targets for prompt in suite.prompts):
            definitions.append(("readings", "ocr", create_ocr_spec, job.ocr))
        definitions += [("ratings", s.name, create_scorer_spec, s) for s in job.scorers]
        stages = {}
        for table, name, create_spec, config in definitions:
            try:
                spec = self.code_versions.pin_version(create_spec(config))
                digests = {role: self.get_content_digest(a) for role, a in spec.artifacts.items()}
                key = cache_keys.compute_backend_key(spec.identity, digests)
            except InputError as error:
                raise InputError(f"{self.origin}: {name}: {error}") from error
            is_seeded = table == "verdicts" and config.protocol == "official"
            info = StageInfo(table, name, key, spec.label, is_seeded)
            if (table, key) not in self._stages:
                stage = self._stages[table, key] = Stage(info, spec)
                if stage.is_judge:
                    records = self.run_directory.segments.read(CONTROLS)
                    stage.served_model_id = controls.get_served_model_id(records, info)
            stages[info] = self._stages[table, key]
        return stages

    def _create_judge_spec(self, config: AnyJudgeConfig) -> EvaluatorSpec:
        if self.judge_spec:
            return self.judge_spec
        if config.backend == "vllm":  # Fail before the hub is queried or the weights are hashed.
            require_module("vllm", "vllm", "tiif-ray[vllm]")
        return create_judge_spec(config)
