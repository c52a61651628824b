"""Which of the catalog's models are current as of one job.

The newest job that has an entry defines it. The models that this job named are current, and so
are the entry's older checkpoints if they were generated with the same settings.
"""

import fnmatch
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tiif_ray.storage.catalog import Catalog, CatalogEntry, CatalogRow, group_rows_by_name
from tiif_ray.storage.job_record import JobRecord

Definition = Mapping[str, Any]

# Entry keys that select checkpoints or place workers, and so do not change a model's images.
_NON_SETTINGS = frozenset(
    {"name", "checkpoints", "grid", "every", "every_steps", "last", "ready", "step_pattern"}
    | {"batch_size", "memory_gb", "gpus", "device", "offload", "compile", "concurrency"}
)


def select_models(
    catalog: Catalog, job: JobRecord, dataset_key: str, *, job_finished: bool = False
) -> list[CatalogEntry]:
    """One entry for each name, ordered by job entry and step, with `unranked` and `required` set.

    `job_finished` is only used for a job whose release did not record the models that it named.
    """
    rows_by_entry, defining_jobs = resolve_entries(catalog, job, dataset_key)
    all_rows = group_rows_by_name(catalog.get_rows(dataset_key))
    members = {
        j.id: catalog.get_members(j, dataset_key) for j in _deduplicate_jobs(defining_jobs.values())
    }
    named: dict[str, CatalogEntry] = {}
    selected: dict[str, CatalogEntry] = {}
    for entry_name, defining_job in defining_jobs.items():
        rows = rows_by_entry.get(entry_name, [])
        definition = catalog.get_definitions(defining_job)[entry_name]
        named_rows = _find_named_rows(entry_name, defining_job, members[defining_job.id], all_rows)
        is_inferred = members[defining_job.id] is None
        references = named_rows
        if is_inferred or not named_rows:
            references = _infer_references(rows, defining_job, definition, is_inferred=is_inferred)
        matcher = SettingsMatcher(definition, [row.entry for row in references])
        named_by_name = {row.entry.info.name: row for row in named_rows}
        history = {name: [row] for name, row in named_by_name.items()} | group_rows_by_name(rows)
        for name, versions in history.items():
            entry, is_named = _select_version(versions, named_by_name.get(name), matcher)
            if is_inferred and not job_finished and not entry.info.unranked:
                is_named = True
            if is_named and defining_job is job:
                named[name] = entry
            else:
                selected[name] = entry.replace_info(required=False)
    return _drop_duplicates(selected | named, defining_jobs, job.config.get("baseline"))


def resolve_entries(
    catalog: Catalog, job: JobRecord, dataset_key: str
) -> tuple[dict[str, list[CatalogRow]], dict[str, JobRecord]]:
    """By entry name: its rows up to `job` with renames applied, and the job that defines it."""
    rows_by_job: dict[str, list[CatalogRow]] = defaultdict(list)
    for row in catalog.get_rows(dataset_key):
        # The row of a job without a record becomes visible with the next job.
        if owner := row.job or next(
            (j for j in catalog.jobs if j.start_time_ns > row.time_ns), None
        ):
            rows_by_job[owner.id].append(row)
    rows_by_entry: dict[str, list[CatalogRow]] = defaultdict(list)
    defining_jobs: dict[str, JobRecord] = {}
    rows_before_rename: dict[str, list[CatalogRow]] = {}
    for earlier in catalog.jobs:
        suites = (*earlier.suites, *earlier.confirmations)
        if earlier.id > job.id or all(suite.dataset_key != dataset_key for suite in suites):
            continue
        for row in rows_by_job[earlier.id]:
            rows_by_entry[row.entry.info.entry].append(row)
        definitions = catalog.get_definitions(earlier)
        # A job writes no row for an unchanged model, so an entry that is renamed back has none.
        entries = {
            name: [row.entry for row in rows_by_entry[name] + rows_before_rename.get(name, [])]
            for name in definitions
        }
        for old_name in [name for name in defining_jobs if name not in definitions]:
            patterns = catalog.get_definitions(defining_jobs[old_name])[old_name].get("checkpoints")
            for new_name, definition in definitions.items():
                if definition.get("checkpoints") == patterns and (
                    renamed := rename_if_same_models(rows_by_entry[old_name], entries[new_name])
                ):
                    rows_by_entry[new_name] += renamed
                    rows_before_rename[old_name] = rows_by_entry.pop(old_name)
                    del defining_jobs[old_name]
                    break
        defining_jobs |= dict.fromkeys(definitions, earlier)
    return rows_by_entry, defining_jobs


def rename_if_same_models(
    rows: Sequence[CatalogRow], entries: Sequence[CatalogEntry]
) -> list[CatalogRow]:
    """Return `rows` under the entry name of `entries` if both are the same entry, else [].

    They are if they have a checkpoint in common, and each common one has a key in common.
    """
    if not ({row.entry.key for row in rows} & {entry.key for entry in entries}) - {None}:
        return []
    entry_name, renamed_rows = entries[0].info.entry, []
    for row in rows:
        name = entry_name + row.entry.info.name.removeprefix(row.entry.info.entry)
        renamed_rows.append(replace(row, entry=row.entry.replace_info(name=name, entry=entry_name)))
    old_models, new_models = (
        {(entry.info.name, entry.key, entry.requests_digest) for entry in side if entry.key}
        for side in ([row.entry for row in renamed_rows], entries)
    )
    common_names = {model[0] for model in old_models} & {model[0] for model in new_models}
    equal_names = {model[0] for model in old_models & new_models}
    return renamed_rows if equal_names and equal_names == common_names else []


class SettingsMatcher:
    """Compares an older model with those that an entry's newest definition produced."""

    def __init__(self, definition: Definition, references: Iterable[CatalogEntry]) -> None:
        self._patterns = definition.get("checkpoints", ())
        self._references: list[tuple[CatalogEntry, Any]] = []
        # A model without a key has no digests yet, so it would match replaced base weights too.
        for reference in sorted(references, key=lambda entry: entry.key is None):
            settings = self._get_settings(reference)
            if not any(
                settings == known or (reference.key is None and settings[0] == known[0])
                for _, known in self._references
            ):
                self._references.append((reference, settings))

    def find_reference(self, row: CatalogRow) -> CatalogEntry | None:
        """A current model that differs from `row` only in its checkpoint."""
        identity, weights = self._get_settings(row.entry)
        for reference, (expected_identity, expected_weights) in self._references:
            if (
                identity == expected_identity
                and weights.keys() == expected_weights.keys()
                and all(_is_same_artifact(weights[r], expected_weights[r]) for r in weights)
                and (
                    row.entry.dataset_key != reference.dataset_key
                    or row.entry.requests_digest == reference.requests_digest
                )
            ):
                return reference
        return None

    def matches_patterns(self, row: CatalogRow) -> bool:
        """Whether the entry's `checkpoints` would select the row's checkpoint if it existed."""
        old_patterns = set(row.definition.get("checkpoints", ()))
        if not self._patterns or (row.definition and not old_patterns):
            return not old_patterns and not self._patterns
        return bool(old_patterns and old_patterns <= set(self._patterns)) or match_patterns(
            get_checkpoint_location(row.entry), self._patterns
        )

    def _get_settings(self, entry: CatalogEntry) -> tuple[Any, dict[str, Any]]:
        details = dict(entry.info.details)
        weights = dict(details.pop("weights", {}))
        if self._patterns:
            weights.pop(_get_checkpoint_role(weights), None)
        return (details, entry.info.axes, entry.info.rewritten), weights


def _find_named_rows(
    entry_name: str,
    job: JobRecord,
    members: Mapping[str, str | None] | None,
    rows_by_name: Mapping[str, Sequence[CatalogRow]],
) -> list[CatalogRow]:
    """A job writes no row for an unchanged model, so a member may refer to another job's row."""
    named_rows = []
    for name in rows_by_name if members is None else members:
        candidates = [
            row
            for row in rows_by_name.get(name, ())
            if row.entry.info.entry == entry_name
            and (row.job is job if members is None else row.entry.key == members[name])
        ]
        if candidates:
            named_rows.append(
                max(candidates, key=lambda row: (row.job is job, row.time_ns < job.start_time_ns))
            )
    return named_rows


def _infer_references(
    rows: Sequence[CatalogRow], job: JobRecord, definition: Definition, *, is_inferred: bool
) -> list[CatalogRow]:
    """At each grid point, the rows of the job whose definition is nearest to `definition`."""
    grid, settings = definition.get("grid", {}), _get_definition_settings(definition)
    rows_by_point = defaultdict(list)
    for row in rows:
        axes = row.entry.info.axes
        is_same = _get_definition_settings(row.definition) == settings
        is_on_grid = axes.keys() == grid.keys() and all(axes[axis] in grid[axis] for axis in grid)
        if is_on_grid and (is_same or is_inferred):
            rows_by_point[repr(sorted(axes.items()))].append((row.job is job, is_same, row))
    references = []
    for candidates in rows_by_point.values():
        *_, nearest = max(candidates, key=lambda c: (c[0], c[1], c[2].index))
        references += [row for *_, row in candidates if row.job is nearest.job]
    return references


def _select_version(
    versions: Sequence[CatalogRow], named_row: CatalogRow | None, matcher: SettingsMatcher
) -> tuple[CatalogEntry, bool]:
    """The row that a name refers to, and whether the defining job names it."""
    if named_row and named_row.entry.key:
        return named_row.entry, True
    versions = [row for row in versions if row.entry.key or row is versions[0]]
    matching = [row for row in versions if matcher.find_reference(row)]
    retained = [row for row in matching if matcher.matches_patterns(row)]
    hashed = next((row for row in retained if row.entry.key), None)
    # A checkpoint that was deleted before it could be hashed again keeps its stored results.
    if named_row and not (hashed and _is_deleted(named_row.entry)):
        return named_row.entry, True
    if retained:
        return (hashed or retained[0]).entry, False
    entry = next((row for row in matching or versions if row.entry.key), versions[0]).entry
    reason = (
        f"the entry {entry.info.entry} no longer selects its checkpoint"
        if matching
        else f"the entry {entry.info.entry} has other settings now"
    )
    return entry.replace_info(unranked=reason), False


def _drop_duplicates(
    entries: Mapping[str, CatalogEntry], defining_jobs: Mapping[str, JobRecord], baseline: Any
) -> list[CatalogEntry]:
    """Of the names that one model has had, keep those of the newest job."""

    def get_priority(entry: CatalogEntry) -> tuple[bool, str, bool]:
        return not entry.info.unranked, defining_jobs[entry.info.entry].id, entry.info.required

    def get_source(entry: CatalogEntry) -> tuple[Any, ...]:
        """Equal for the names that one checkpoint had as an entry's `checkpoints` changed."""
        return entry.info.entry, entry.info.axes, get_checkpoint_location(entry)

    kept: dict[tuple[str | None, str | None], list[CatalogEntry]] = defaultdict(list)
    # Among equal priorities, the name that was introduced last comes first.
    for entry in sorted(entries.values(), key=get_priority)[::-1]:
        info, aliases = entry.info, kept[entry.key, entry.requests_digest]
        # A watch names one checkpoint twice if a label collision renames it.
        is_duplicate = entry.key is not None and any(
            get_source(alias) == get_source(entry)
            or (
                not info.required
                and get_priority(alias) > get_priority(entry)
                and (alias.info.entry != info.entry or alias.info.step == info.step)
            )
            for alias in aliases
        )
        if not is_duplicate or baseline in (info.name, info.entry):
            aliases.append(entry)
    names = {entry.info.name for aliases in kept.values() for entry in aliases}
    entry_order = {name: index for index, name in enumerate(defining_jobs)}
    return sorted(
        (entry for name, entry in entries.items() if name in names),
        key=lambda entry: (entry_order[entry.info.entry], entry.info.step or 0),
    )


def _deduplicate_jobs(jobs: Iterable[JobRecord]) -> Iterable[JobRecord]:
    return {job.id: job for job in jobs}.values()


def _get_definition_settings(definition: Definition) -> dict[str, Any]:
    return {key: value for key, value in definition.items() if key not in _NON_SETTINGS}


def _is_same_artifact(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    if first["digest"] and second["digest"]:
        return first["digest"] == second["digest"]
    return (first["location"], first["commit"]) == (second["location"], second["commit"])


def _get_checkpoint_role(weights: Mapping[str, Any]) -> str:
    """A checkpoint that is a whole pipeline is its own base."""
    return "checkpoint" if "checkpoint" in weights else "base"


def get_checkpoint_location(entry: CatalogEntry) -> str:
    weights = entry.info.details.get("weights", {})
    return weights.get(_get_checkpoint_role(weights), {}).get("location", "")


def _is_deleted(entry: CatalogEntry) -> bool:
    path = Path(get_checkpoint_location(entry))
    return path.is_absolute() and not path.exists()


def match_patterns(location: str, patterns: Iterable[str]) -> bool:
    parts = location.removeprefix("hf://").split("/")
    return any(
        _match_path(parts, pattern.removeprefix("hf://").rstrip("/").split("/"))
        for pattern in patterns
    )


def _match_path(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """`PurePath.full_match`, which Python 3.12 lacks."""
    if not pattern or not parts:
        return not pattern and not parts
    if pattern[0] == "**":
        return any(_match_path(parts[start:], pattern[1:]) for start in range(len(parts) + 1))
    is_match = parts[0] == pattern[0] or fnmatch.fnmatchcase(parts[0], pattern[0])
    return is_match and _match_path(parts[1:], pattern[1:])
