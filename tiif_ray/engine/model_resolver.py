"""Resolve a job's suites and model entries into task specs."""

import functools
import logging
import uuid
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from glob import has_magic

import pyarrow as pa

from tiif_ray.backends import EvaluatorSpec
from tiif_ray.config.checkpoint_discovery import CheckpointHistory, ErrorHandler, raise_error
from tiif_ray.config.job import Job
from tiif_ray.config.models import UserCodeEntry
from tiif_ray.config.sweep import ModelVariant, expand_sweep
from tiif_ray.engine.suite_run import RunPhase, SuiteRun, SuiteRunBuilder
from tiif_ray.engine.task import LiveModel, TaskSpec
from tiif_ray.engine.work_index import ItemKeys
from tiif_ray.errors import InputError
from tiif_ray.generators.registry import create_generator_spec
from tiif_ray.generators.rewrites import get_rewritten_prompts
from tiif_ray.interop.official.images import scan_images
from tiif_ray.metrics.baselines import find_baseline_models
from tiif_ray.metrics.confirmation import select_finalists
from tiif_ray.metrics.suite_results import ModelInfo, SuiteResults
from tiif_ray.storage import cache_keys
from tiif_ray.storage.catalog import CatalogEntry
from tiif_ray.storage.collector import WriteBuffer
from tiif_ray.storage.job_catalog import JobCatalog
from tiif_ray.storage.model_selection import get_checkpoint_location, match_patterns
from tiif_ray.storage.run_directory import RunDirectory
from tiif_ray.storage.schemas import build_digest_row
from tiif_ray.storage.segments import CATALOG, IMPORTED
from tiif_ray.utils.artifacts import Artifact
from tiif_ray.utils.hashing import compute_digest
from tiif_ray.utils.hub import HUB_ID, resolve_hub_commit
from tiif_ray.utils.suggestions import format_suggestion
from tiif_ray.utils.user_code import CodeVersionResolver

log = logging.getLogger(__name__)


def cache_digests(
    catalog: JobCatalog, write_buffer: WriteBuffer, digests: Mapping[str, str]
) -> None:
    """Store content digests by metadata fingerprint, so that an artifact is hashed only once."""
    catalog.digest_cache.update(digests)
    for fingerprint, digest in digests.items():
        write_buffer.append(CATALOG, build_digest_row(fingerprint, digest))


class ModelResolver:
    def __init__(
        self,
        job: Job,
        origin: str,
        run_directory: RunDirectory,
        catalog: JobCatalog,
        write_buffer: WriteBuffer,
        *,
        only: RunPhase,
        is_dry_run: bool,
        live_model: LiveModel | None,
        judge_spec: EvaluatorSpec | None,
    ) -> None:
        resolve_hub_commit.cache_clear()  # Each branch is resolved once for each job.
        self._job, self._origin, self._catalog, self._only = job, origin, catalog, only
        self._is_dry_run, self._live_model = is_dry_run, live_model
        self._write_buffer = write_buffer
        self._code_versions = CodeVersionResolver(job.out)
        builder = SuiteRunBuilder(
            job, origin, run_directory, self._code_versions, self._get_digest, only, judge_spec
        )
        self.suite_runs = builder.build_suite_runs()
        self.confirmation = builder.build_confirmation(self.suite_runs[0])
        self._item_keys: dict[tuple[SuiteRun, str | None], ItemKeys] = {}
        self._fingerprints: dict[Artifact, str] = {}
        self._entry_code_versions: dict[str, str | None] = {}
        self._histories = self._read_histories()

    def list_variants(
        self, *, watching: bool = False, on_error: ErrorHandler = raise_error
    ) -> list[tuple[SuiteRun, ModelVariant]]:
        """Return every model that this job generates or imports, on every suite."""
        self._fingerprints.clear()
        self._code_versions.refresh()
        self._entry_code_versions.clear()
        runs = self.suite_runs
        return [
            (run, variant)
            for run in runs
            for variant in self._expand_models(run, watching=watching, on_error=on_error)
        ]

    def get_code_version(self, variant: ModelVariant) -> str | None:
        """Return the version of a plug-in's or command's code, as of the last `list_variants`."""
        entry = variant.entry
        if isinstance(entry, UserCodeEntry) and entry.name not in self._entry_code_versions:
            code = self._code_versions.pin_version(create_generator_spec(variant)).user_code
            self._entry_code_versions[entry.name] = code.version if code else None
        return self._entry_code_versions.get(entry.name)

    def resolve_tasks(self) -> list[TaskSpec]:
        if model := self._live_model:
            name = model.name if model.step is None else f"{model.name}/step-{model.step}"
            details = {"backend": "live", "settings": dict(model.settings)}
            info = ModelInfo(name=name, entry=model.name, step=model.step, details=details)
            cache_key = uuid.uuid4().hex
            return [
                TaskSpec(keys=self._get_keys(run), info=info, live_model=model, cache_key=cache_key)
                for run in self.suite_runs
            ]
        specs = [self.resolve_task(*pair) for pair in self.list_variants()]
        for suite_run in self.suite_runs if self._only == "judge" else ():
            specs += self._resolve_generated_tasks(suite_run)
        return specs

    def resolve_task(self, suite_run: SuiteRun, variant: ModelVariant) -> TaskSpec:
        entry = variant.entry
        info = ModelInfo(name=variant.name, entry=entry.name, step=variant.step, axes=variant.axes)
        if entry.images:
            files = scan_images(entry.images, entry.name, suite_run.items, suite_run.full_suite)
            request_keys = pa.array(
                [file.fingerprint if file else None for file in files], pa.string()
            )
            keys = ItemKeys(suite_run, request_keys, files=files)
            info = replace(info, details={"images": entry.images})
            return TaskSpec(keys=keys, info=info, cache_key=IMPORTED)
        try:
            generator = self._code_versions.pin_version(create_generator_spec(variant))
            keys = self._get_keys(suite_run, variant)
        except InputError as error:
            index = self._job.models.index(entry)
            raise InputError(f"{self._origin}: models[{index}]: {error}") from error
        info = replace(info, rewritten=keys.texts is not None, details=generator.identity)
        fingerprints = {}
        try:
            fingerprints = {
                role: self._get_fingerprint(a) for role, a in generator.artifacts.items()
            }
        except OSError as error:  # A broken link, or a checkpoint that was deleted just now.
            info = replace(info, failure=f"its files cannot be read: {error}")
        generator = replace(generator, content_token=compute_digest(fingerprints))
        return TaskSpec(keys=keys, info=info, generator=generator, fingerprints=fingerprints)

    def resolve_retained_tasks(self) -> list[TaskSpec]:
        return [
            self._create_stored_task(suite_run, entry, is_retained=True)
            for suite_run in self.suite_runs
            for entry in self._catalog.find_retained_entries(
                suite_run.items, list(suite_run.stages)
            )
        ]

    def resolve_finalists(
        self, suite_run: SuiteRun, selection: SuiteResults, top: int
    ) -> list[TaskSpec]:
        """A finalist whose checkpoint is gone keeps the confirmation that it already has."""
        self._fingerprints.clear()
        models = self._expand_models(suite_run, watching=True, on_error=log.warning)
        variants = {variant.name: variant for variant in models if not variant.entry.images}

        @functools.cache
        def resolve_finalist(name: str) -> TaskSpec | None:
            if name in variants:
                return self.resolve_task(suite_run, variants[name])
            selected = self._catalog.find_entry(self.suite_runs[0].dataset_key, name)
            confirmed = self._catalog.find_entry(suite_run.dataset_key, name)
            if selected and confirmed and selected.key == confirmed.key:
                return self._create_stored_task(suite_run, confirmed)
            log.warning('Model "%s" cannot be confirmed: it has no weights to load.', name)
            return None

        names = select_finalists(selection, top, lambda name: resolve_finalist(name) is not None)
        return [spec for name in names if (spec := resolve_finalist(name))]

    def validate_baseline(self, *, watching: bool) -> None:
        if not (baseline := self._job.baseline):
            return
        dataset_keys = [suite_run.dataset_key for suite_run in self.suite_runs]
        models: list[ModelInfo | ModelVariant] = [
            entry.info for key in dataset_keys for entry in self._catalog.list_entries(key)
        ]
        models += self._expand_models(self.suite_runs[0], watching=True)
        if not (
            find_baseline_models(models, baseline) or (watching and self._may_appear(baseline))
        ):
            names = sorted({model.name for model in models})[:50]
            raise InputError(
                f"{self._origin}: baseline: no model is named {baseline!r}. "
                + format_suggestion(baseline, names)
            )

    def _may_appear(self, name: str) -> bool:
        """Return whether a checkpoint that is not written yet could get this model name."""
        entry_name, *labels = name.split("/")
        return any(
            has_magic(component) and fnmatchcase(label, component.partition(".")[0])
            for entry in self._job.models
            if entry.name == entry_name
            for pattern in entry.checkpoints
            for component in pattern.split("/")
            for label in labels
        )

    def _read_histories(self) -> dict[str, CheckpointHistory]:
        histories = {entry.name: CheckpointHistory() for entry in self._job.models}
        # The matches of one pattern differ in their labels, so only several can collide.
        patterns = {e.name: e.checkpoints for e in self._job.models if len(e.checkpoints) > 1}
        for suite_run in self.suite_runs if patterns else ():
            for model in self._catalog.list_entries(suite_run.dataset_key):
                info, location = model.info, get_checkpoint_location(model)
                if HUB_ID.fullmatch(location):  # Stored without the `hf://` that discovery gives.
                    continue
                if match_patterns(location, patterns.get(info.entry, ())):
                    name = info.name.rpartition("/")[0] if info.axes else info.name
                    label = name.removeprefix(f"{info.entry}/")
                    histories[info.entry].stored_labels[location] = label
        return histories

    def _expand_models(
        self, suite_run: SuiteRun, *, watching: bool, on_error: ErrorHandler = raise_error
    ) -> list[ModelVariant]:
        entries = () if self._live_model else self._job.models
        if self._only:
            entries = tuple(e for e in entries if bool(e.images) == (self._only == "judge"))
        return expand_sweep(
            entries,
            self._origin,
            suite_run.settings,
            watching=watching,
            on_error=on_error,
            histories=self._histories,
        )

    def _resolve_generated_tasks(self, suite_run: SuiteRun) -> list[TaskSpec]:
        """With `--only judge`, the catalog says which models each entry had."""
        catalog_entries, specs = self._catalog.list_entries(suite_run.dataset_key), []
        for index, entry in enumerate(self._job.models):
            if entry.images:
                continue
            matches = [stored for stored in catalog_entries if stored.info.entry == entry.name]
            if not matches:
                raise InputError(
                    f"{self._origin}: models[{index}]: {self._job.out} has no images of "
                    f"{entry.name} for this suite, seed and samples. Run --only generate first."
                )
            specs += [self._create_stored_task(suite_run, stored) for stored in matches]
        return specs

    def _create_stored_task(
        self, suite_run: SuiteRun, entry: CatalogEntry, *, is_retained: bool = False
    ) -> TaskSpec:
        keys = (
            self._get_keys(suite_run)
            if entry.request_keys is None
            else ItemKeys(suite_run, entry.request_keys)
        )
        return TaskSpec(keys=keys, info=entry.info, cache_key=entry.key, is_retained=is_retained)

    def _get_keys(self, suite_run: SuiteRun, variant: ModelVariant | None = None) -> ItemKeys:
        cache_key = (suite_run, variant.entry.name if variant else None)
        if cache_key not in self._item_keys:
            if variant is None:
                keys = ItemKeys(suite_run)
            elif (texts := get_rewritten_prompts(variant.entry, suite_run.items)) is None:
                keys = self._get_keys(suite_run)
            else:
                request_keys = cache_keys.compute_request_keys(suite_run.items, texts)
                keys = ItemKeys(suite_run, request_keys, texts)
            self._item_keys[cache_key] = keys
        return self._item_keys[cache_key]

    def _get_fingerprint(self, artifact: Artifact) -> str:
        if artifact not in self._fingerprints:
            self._fingerprints[artifact] = artifact.compute_fingerprint()
        return self._fingerprints[artifact]

    def _get_digest(self, artifact: Artifact) -> str:
        """An evaluator's weights are hashed in the driver, since all planning needs its key."""
        fingerprint, cache = artifact.compute_fingerprint(), self._catalog.digest_cache
        if not (artifact.commit or fingerprint in cache or self._is_dry_run):
            log.info("Hashing %s, once for this run directory.", artifact)
            digests = {fingerprint: artifact.compute_content_digest()}
            cache_digests(self._catalog, self._write_buffer, digests)
        return cache.get(fingerprint, fingerprint)
