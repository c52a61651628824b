"""A running job's access to the catalog."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tiif_ray.storage.cache_keys import StageInfo, compute_dataset_key
from tiif_ray.storage.catalog import (
    Catalog,
    CatalogEntry,
    CatalogRow,
    get_entry_definitions,
    read_digest_cache,
    redact_model_info,
)
from tiif_ray.storage.collector import WriteBuffer
from tiif_ray.storage.controls import get_served_model_id
from tiif_ray.storage.item_results import ItemResultReader
from tiif_ray.storage.model_selection import (
    SettingsMatcher,
    rename_if_same_models,
    resolve_entries,
    select_models,
)
from tiif_ray.storage.run_directory import RunDirectory
from tiif_ray.storage.schemas import build_member_row
from tiif_ray.storage.segments import CATALOG, CONTROLS
from tiif_ray.suites.items import Items


class JobCatalog:
    def __init__(
        self, run_directory: RunDirectory, write_buffer: WriteBuffer, job_config: Mapping[str, Any]
    ) -> None:
        self._directory, self._write_buffer = run_directory, write_buffer
        self._definitions = get_entry_definitions(job_config)
        self._catalog = Catalog(run_directory.segments.read(CATALOG), run_directory.list_jobs())
        self.digest_cache = read_digest_cache(self._catalog.records)
        """The content digest of every artifact that was hashed, by its metadata fingerprint."""
        self._previous: dict[str, dict[str, list[CatalogEntry]]] = {}
        self._written: dict[tuple[str, str], CatalogEntry] = {}
        self._members: dict[tuple[str, str], CatalogEntry] = {}
        # Distinguishes a job that has named no model yet from one that predates the table.
        write_buffer.append(CATALOG, build_member_row("", "", None))

    def publish(self, entry: CatalogEntry, judge_key: str | None) -> None:
        """Record that this job names the model, and that the name now refers to `entry`."""
        identifier = entry.dataset_key, entry.info.name
        member = self._members.get(identifier)
        self._members[identifier] = self._write_entry(entry, judge_key)
        if member is None or member.key != entry.key:
            self._write_buffer.append(CATALOG, build_member_row(*identifier, entry.key))

    def find_entry(self, dataset_key: str, name: str) -> CatalogEntry | None:
        """The newest entry of this name that had a key before this job."""
        versions = self._get_previous_versions(dataset_key, name)
        return next((entry for entry in reversed(versions) if entry.key), None)

    def list_entries(self, dataset_key: str) -> list[CatalogEntry]:
        """The models that were current before this job."""
        if not self._catalog.jobs:
            return []
        return [
            entry.replace_info(required=True)
            for entry in select_models(self._catalog, self._catalog.jobs[-1], dataset_key)
            if not entry.info.unranked and (entry.info.required or entry.info.failure is None)
        ]

    def find_retained_entries(
        self, items: Items, stages: Sequence[StageInfo]
    ) -> list[CatalogEntry]:
        """Older checkpoints of this job's entries whose stored images still need `stages`.

        Call it after publishing the job's own models, whose settings the older ones must match.
        A checkpoint from another dataset, such as the suite before a correction, is carried over
        if it has an image for every item.
        """
        dataset_key = compute_dataset_key(items)
        entries = list(self._find_matching_entries(dataset_key)) if stages else []
        if not entries:
            return []
        judge = next((stage for stage in stages if stage.table == "verdicts"), None)
        controls = self._directory.segments.read(CONTROLS)
        served = get_served_model_id(controls, judge) if judge else None
        summaries = ItemResultReader(self._directory, items, stages, served).read_summaries(entries)
        retained: dict[str, CatalogEntry | None] = {}
        for entry, summary in zip(entries, summaries, strict=True):
            if not summary.counts.unavailable_count and entry.info.name not in retained:
                written = self._write_entry(entry, judge.key if judge else None)
                retained[entry.info.name] = written if summary.counts.pending_count else None
        return [entry for entry in retained.values() if entry]

    def _find_matching_entries(self, dataset_key: str) -> Iterator[CatalogEntry]:
        """Each name's candidates, newest first."""
        members = [entry for entry in self._members.values() if entry.dataset_key == dataset_key]
        member_names = {entry.info.name for entry in members}
        seen = set()
        for entry_name, definition in self._definitions.items():
            references = [entry for entry in members if entry.info.entry == entry_name]
            matcher = SettingsMatcher(definition, references)
            for row in self._list_previous_rows(entry_name, references):
                name = row.entry.info.name
                if not row.entry.key or name in member_names or (name, row.entry.key) in seen:
                    continue
                if (reference := matcher.find_reference(row)) and matcher.matches_patterns(row):
                    seen.add((name, row.entry.key))
                    entry = row.entry.replace_info(failure=None, dropped_after_prompt_count=None)
                    yield replace(
                        entry, dataset_key=dataset_key, request_keys=reference.request_keys
                    )

    def _list_previous_rows(
        self, entry_name: str, references: Sequence[CatalogEntry]
    ) -> list[CatalogRow]:
        """An entry's rows on all datasets, newest first, including those from before a rename."""
        catalog, patterns = self._catalog, self._definitions[entry_name].get("checkpoints")
        rows = []
        for dataset_key in catalog.list_dataset_keys() if patterns and catalog.jobs else ():
            rows_by_entry, defining_jobs = resolve_entries(catalog, catalog.jobs[-1], dataset_key)
            rows += rows_by_entry.get(entry_name, [])
            for old_name in defining_jobs.keys() - self._definitions.keys():
                definition = catalog.get_definitions(defining_jobs[old_name])[old_name]
                if definition.get("checkpoints") == patterns:
                    rows += rename_if_same_models(rows_by_entry[old_name], references)
        return sorted(rows, key=lambda row: row.index, reverse=True)

    def _write_entry(self, entry: CatalogEntry, judge_key: str | None) -> CatalogEntry:
        identifier = entry.dataset_key, entry.info.name
        versions = self._get_previous_versions(*identifier)
        previous = self._written.get(identifier) or (versions[-1] if versions else None)
        judges = {*(previous.judge_keys if previous else ()), *([judge_key] if judge_key else ())}
        entry = replace(entry, info=redact_model_info(entry.info), judge_keys=tuple(sorted(judges)))
        self._written[identifier] = entry
        if previous is None or previous.to_row() != entry.to_row():
            self._write_buffer.append(CATALOG, entry.to_row())
        return entry

    def _get_previous_versions(self, dataset_key: str, name: str) -> list[CatalogEntry]:
        if dataset_key not in self._previous:
            versions = self._previous[dataset_key] = {}
            for row in self._catalog.get_rows(dataset_key):
                versions.setdefault(row.entry.info.name, []).append(row.entry)
        return self._previous[dataset_key].get(name, [])
