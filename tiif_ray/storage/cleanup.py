"""Delete models (`remove`) or only images (`prune`) from a run directory.

The steps are ordered so that a kill leaves a consistent directory in which the same command finds
the remaining work: retract images, delete their files, delete records, delete catalog rows.
"""

import contextlib
import os
import posixpath
import shutil
import socket
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tiif_ray.errors import FatalError, InputError
from tiif_ray.metrics.suite_results import JUDGE_PENDING, NO_JUDGE, match_model_name
from tiif_ray.metrics.suite_scorer import SuiteScorer
from tiif_ray.storage.catalog import Catalog, CatalogEntry, CatalogRow
from tiif_ray.storage.collector import Collector, WriteBuffer
from tiif_ray.storage.job_record import HEARTBEAT_TIMEOUT_S, JobState, JobStatus
from tiif_ray.storage.model_selection import resolve_entries
from tiif_ray.storage.reader import RunReader, SuiteSnapshot
from tiif_ray.storage.record_index import get_stored_mask
from tiif_ray.storage.run_directory import CLEANUP_DIRECTORY, RunDirectory, get_image_path
from tiif_ray.storage.schemas import build_retraction_row
from tiif_ray.storage.segments import CATALOG, CONTROLS, IMPORTED
from tiif_ray.utils.concurrency import map_in_threads
from tiif_ray.utils.paths import is_uri
from tiif_ray.utils.suggestions import format_suggestion

_DELETE_THREAD_COUNT = 16  # Each deletion on S3 waits for a round trip.
_WORKING_SPACE_BYTES = 4 << 20


@dataclass(kw_only=True)
class CleanupPlan:
    directory: RunDirectory
    job_ids: list[str]
    """The jobs at planning time. A later job invalidates the plan."""
    removed_names: list[str] = field(default_factory=list)
    kept_names: dict[str, str] = field(default_factory=dict)
    """For `prune`: why each of these models keeps its images."""
    retractions: dict[str, list[str]] = field(default_factory=dict)
    """Image ids by record group."""
    image_sizes: dict[str, int] = field(default_factory=dict)
    """The files to delete, by path, as is `record_sizes`."""
    record_sizes: dict[str, int] = field(default_factory=dict)
    catalog_rows: set[tuple[str, str, str | None]] = field(default_factory=set)
    """The dataset key, stored name and model key of the catalog rows to delete."""

    @property
    def freed_bytes(self) -> int:
        return sum(self.image_sizes.values()) + sum(self.record_sizes.values())

    @property
    def is_empty(self) -> bool:
        return not (self.image_sizes or self.retractions or self.catalog_rows)


def plan_removal(location: str, patterns: Sequence[str]) -> CleanupPlan:
    """Plan to delete every version of the matching models, on all suites. It deletes nothing."""
    reader, plan = _open_idle_directory(location)
    catalog, directory = reader.catalog, reader.directory
    known_names, removed_names = set(), set()
    for dataset_key in catalog.list_dataset_keys():
        stored_rows = {row.index: row for row in catalog.get_rows(dataset_key)}
        rows = _apply_renames(catalog, dataset_key, stored_rows)
        known_names |= {row.entry.info.name for row in rows}
        matches = [row for row in rows if match_model_name(row.entry.info.name, patterns)]
        removed_names |= {row.entry.info.name for row in matches}
        plan.catalog_rows |= {_identify_row(stored_rows[row.index]) for row in matches}
    # An interrupted `remove` may have completed its last step, the deletion of the catalog rows.
    was_interrupted = any(s.state != "finished" for s in directory.read_cleanup_statuses().values())
    for pattern in () if was_interrupted else patterns:
        if not any(match_model_name(name, [pattern]) for name in known_names):
            suggestion = format_suggestion(pattern, known_names)
            raise InputError(f"--models {pattern!r} matches no model in {location}. {suggestion}")
    plan.removed_names = sorted(removed_names)

    entries: dict[bool, list[CatalogEntry]] = defaultdict(list)
    for dataset_key in catalog.list_dataset_keys():
        for row in catalog.get_rows(dataset_key):
            entries[_identify_row(row) in plan.catalog_rows].append(row.entry)
    groups = {e.key for e in entries[True] if e.key} - {e.key for e in entries[False]}
    _plan_image_deletion(
        plan, groups | {e.key for e in entries[True] if e.key == IMPORTED}, entries[False]
    )
    for group in groups:
        files = directory.storage.list_files(f"records/{group}")
        plan.record_sizes |= {f"records/{group}/{name}": size for name, (size, _) in files.items()}
    for name, (size, _) in directory.storage.list_files("cache").items():
        if name.partition("-")[0] in groups:
            plan.record_sizes[f"cache/{name}"] = size
    return plan


def plan_pruning(location: str, best_count: int) -> CleanupPlan:
    """Plan to delete all images but those of each ranking's best models and of unfinished ones."""
    reader, plan = _open_idle_directory(location)
    latest_by_judge = {s.identity: s for s in reversed(reader.job_suites)}
    latest_by_dataset = {s.suite.dataset_key: s for s in reversed(reader.job_suites)}
    kept_entries = []
    for job_suite in latest_by_judge.values():
        is_latest = latest_by_dataset[job_suite.suite.dataset_key] is job_suite
        if not job_suite.suite.stages and not is_latest:
            continue
        main_snapshot = reader.read_suite(job_suite)
        is_unranked = main_snapshot.results.judge == NO_JUDGE
        if best_count and is_unranked and job_suite.job is reader.jobs[0]:
            raise InputError(
                f"--keep-images best:{best_count} needs a ranking, and the latest job in "
                f"{location} has no judge. Use --keep-images none, or `tiif-ray remove`."
            )
        for snapshot in filter(None, (main_snapshot, main_snapshot.confirmation)):
            reasons = dict(_find_unfinished_models(snapshot)) if is_latest else {}
            if best_count:
                reasons |= _find_best_models(snapshot, best_count)
            plan.kept_names |= reasons
            kept_entries += [snapshot.entries[name] for name in reasons]
    groups = set(reader.directory.storage.list_names("records")) - {CATALOG, CONTROLS}
    kept_groups = {entry.key for entry in kept_entries} - {IMPORTED}
    _plan_image_deletion(plan, groups - kept_groups, kept_entries)
    return plan


def execute_cleanup(plan: CleanupPlan) -> None:
    directory = plan.directory
    _validate_plan(plan)
    if not is_uri(directory.location):
        # A full disk has no room for the lock or a retraction. Readers tolerate a lost image.
        for path in plan.image_sizes:
            if shutil.disk_usage(directory.location).free >= _WORKING_SPACE_BYTES:
                break
            directory.storage.delete(path)
    with _lock_directory(plan) as send_heartbeat:

        def delete_files(paths: Iterable[str]) -> None:
            for path in paths:
                directory.storage.delete(path)
                send_heartbeat()

        def delete_images(paths: Iterable[str]) -> None:
            for _ in map_in_threads(directory.storage.delete, paths, _DELETE_THREAD_COUNT):
                send_heartbeat()

        delete_files(["report.html", "scores.json"] if plan.catalog_rows else [])
        remaining_paths = dict(plan.image_sizes)
        write_buffer = WriteBuffer(Collector(directory.location, storage_wait=0))
        for group, image_ids in plan.retractions.items():
            for image_id in image_ids:
                write_buffer.append(group, build_retraction_row(image_id))
            write_buffer.flush()
            paths = map(get_image_path, image_ids)
            delete_images(path for path in paths if remaining_paths.pop(path, None) is not None)
        delete_images(remaining_paths)
        # Sorted, a group's `images` segments are deleted before its `retractions`.
        delete_files(sorted(plan.record_sizes))
        for path in {posixpath.dirname(path) for path in plan.record_sizes}:
            directory.storage.delete_directory(path)

        def get_kept_mask(table: pa.Table) -> pa.Array:
            names = zip(
                *(table[column].to_pylist() for column in ("view", "name", "key")), strict=True
            )
            return pa.array([name not in plan.catalog_rows for name in names], pa.bool_())

        for table in ("members", "models") if plan.catalog_rows else ():
            directory.segments.filter_rows(CATALOG, table, get_kept_mask)


def _open_idle_directory(location: str) -> tuple[RunReader, CleanupPlan]:
    reader = RunReader(RunDirectory.open(location))
    _reject_live_processes(reader.directory)
    if CATALOG in reader.directory.segments.get_corrupt_groups():
        raise FatalError(f"{location}: the catalog is damaged. Run the job again to repair it.")
    return reader, CleanupPlan(directory=reader.directory, job_ids=[j.id for j in reader.jobs])


def _validate_plan(plan: CleanupPlan, lock_path: str | None = None) -> None:
    _reject_live_processes(plan.directory, lock_path)
    if [job.id for job in plan.directory.list_jobs()] != plan.job_ids:
        raise FatalError(f"a job ran in {plan.directory.location} meanwhile. Repeat the command.")


def _reject_live_processes(directory: RunDirectory, own_path: str | None = None) -> None:
    statuses = {f"job {job.id}": directory.read_job_status(job) for job in directory.list_jobs()}
    statuses |= {
        path: s for path, s in directory.read_cleanup_statuses().items() if path != own_path
    }
    for name, status in statuses.items():
        if status.is_live:
            raise FatalError(
                f"{directory.location} is in use by {name} (host={status.host}, pid={status.pid}). "
                f"Wait for it to end, or {HEARTBEAT_TIMEOUT_S} s if it was killed on another host."
            )


@contextlib.contextmanager
def _lock_directory(plan: CleanupPlan) -> Iterator[Callable[[], None]]:
    """Keep jobs and other cleanups out. The caller must call the yielded function regularly."""
    directory = plan.directory
    path, last_write_time = f"{CLEANUP_DIRECTORY}/{uuid.uuid4().hex}.json", 0.0

    def write_status(state: JobState) -> None:
        nonlocal last_write_time
        last_write_time = time.time()
        host = socket.gethostname()
        status = JobStatus(state=state, update_time=last_write_time, host=host, pid=os.getpid())
        directory.write_json(path, status.to_json())

    def send_heartbeat() -> None:
        if time.time() - last_write_time > HEARTBEAT_TIMEOUT_S / 10:
            write_status("running")

    try:
        write_status("running")
        _validate_plan(plan, path)
        yield send_heartbeat
    except BaseException:
        with contextlib.suppress(OSError):
            write_status("stopped")
        raise
    for earlier_path in directory.read_cleanup_statuses().keys() - {path}:
        directory.storage.delete(earlier_path)
    write_status("finished")


def _identify_row(row: CatalogRow) -> tuple[str, str, str | None]:
    return row.entry.dataset_key, row.entry.info.name, row.entry.key


def _apply_renames(
    catalog: Catalog, dataset_key: str, stored_rows: Mapping[int, CatalogRow]
) -> list[CatalogRow]:
    rows_by_entry, _ = resolve_entries(catalog, catalog.jobs[-1], dataset_key)
    renamed_rows = {row.index: row for rows in rows_by_entry.values() for row in rows}
    return list({**stored_rows, **renamed_rows}.values())


def _find_best_models(snapshot: SuiteSnapshot, best_count: int) -> dict[str, str]:
    ranking = SuiteScorer(snapshot.results).document["ranking"]
    if not ranking:
        return dict.fromkeys(snapshot.entries, "no ranking")
    return {row["model"]: f"rank {rank}" for rank, row in enumerate(ranking[:best_count], 1)}


def _find_unfinished_models(snapshot: SuiteSnapshot) -> Iterator[tuple[str, str]]:
    """Resuming the job would have to generate their images again."""
    results = snapshot.results
    has_stages = results.judge != JUDGE_PENDING
    for model in results.models:
        has_pending_images = snapshot.summaries[model.name].counts.pending_count or not has_stages
        if model.required and model.dropped_after_prompt_count is None and has_pending_images:
            yield model.name, "not evaluated yet"


def _plan_image_deletion(
    plan: CleanupPlan, groups: set[str], kept_entries: Iterable[CatalogEntry]
) -> None:
    """Add the images of `groups`, except those that another group or a kept import stores."""
    directory = plan.directory
    imports = [
        e.request_keys for e in kept_entries if e.key == IMPORTED and e.request_keys is not None
    ]
    kept_requests = pa.chunked_array(imports, pa.string())
    used_ids: set[str] = set()
    candidates: dict[str, tuple[pa.Array, np.ndarray]] = {}
    for group in directory.storage.list_names("records"):
        records = directory.segments.read(group)
        images, is_stored = records["images"], get_stored_mask(records)
        is_kept = np.full(len(images), group not in groups)
        if group == IMPORTED:
            is_kept |= pc.is_in(images["request"], kept_requests.combine_chunks()).to_numpy()
        used_ids.update(images["image"].filter(pa.array(is_stored & is_kept)).to_pylist())
        if not is_kept.all():
            candidates[group] = images["image"].filter(pa.array(~is_kept)), is_stored[~is_kept]
    files = directory.storage.list_files("images")
    for group, (image_ids, is_stored) in candidates.items():
        for image_id, needs_retraction in zip(image_ids.to_pylist(), is_stored, strict=True):
            if image_id is None or image_id in used_ids:
                continue
            if needs_retraction:
                plan.retractions.setdefault(group, []).append(image_id)
            path = get_image_path(image_id)
            if file := files.get(path.removeprefix("images/")):
                plan.image_sizes[path] = file[0]
