"""One model's per-item results, and their cached summary."""

import contextlib
import functools
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, astuple, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tiif_ray.metrics.model_totals import ModelTotals, compute_model_totals
from tiif_ray.metrics.suite_index import SuiteIndex
from tiif_ray.metrics.suite_results import ITEM_RESULT_SCHEMA, get_rating_column
from tiif_ray.storage import cache_keys
from tiif_ray.storage.cache_keys import StageInfo
from tiif_ray.storage.catalog import CatalogEntry
from tiif_ray.storage.record_index import NONE, find_indices, resolve_records, take_rows
from tiif_ray.storage.run_directory import RunDirectory
from tiif_ray.storage.schemas import NO_STAGE
from tiif_ray.storage.segments import IMPORTED, NO_RECORDS, Records
from tiif_ray.suites.items import Items
from tiif_ray.suites.jsonl import dump_suite
from tiif_ray.utils.hashing import compute_digest, hash_bytes


@dataclass(frozen=True, kw_only=True)
class ItemCounts:
    """Counts over one model's items. A refusal counts as an image with all its results."""

    image_count: int
    judged_count: int
    """Items with verdicts or, without a judge, with the results of all stages."""
    failed_count: int
    first_failure: str | None
    incomplete_count: int
    """Items that lack the result of any stage."""
    unscored_count: int
    """Items that lack the judge's result or, without a judge, that of any stage."""
    unavailable_count: int
    """Unscored items that also lack a stored image."""
    pending_count: int
    """Items with a stored image that some stage has neither evaluated nor rejected."""
    unstored_count: int
    """Items whose image was never stored, under `keep_images: false`."""
    revised_count: int
    """Items for which the generator returned a text other than the prompt."""


@dataclass(frozen=True)
class ModelSummary:
    counts: ItemCounts
    is_complete: bool
    """`ModelTotals.complete`, which `status` reads without decoding the totals."""
    serialized_totals: bytes

    def get_totals(self) -> ModelTotals:
        return ModelTotals.from_bytes(self.serialized_totals)


class ItemResultReader:
    """Reads the results of models on one dataset under a list of stages."""

    def __init__(
        self,
        run_directory: RunDirectory,
        items: Items,
        stages: Sequence[StageInfo],
        served_model_id: str | None,
    ) -> None:
        self._directory, self._items = run_directory, items
        self._stages, self._served_model_id = list(stages), served_model_id
        self._read_imported = functools.lru_cache(1)(lambda _: self._read_group(IMPORTED))

    def __call__(self, entry: CatalogEntry) -> pa.Table:
        """The model's ITEM_RESULT_SCHEMA table."""
        return self._read_item_results(entry)[0]

    def is_complete(self, entry: CatalogEntry, *, require_stored: bool = False) -> bool:
        """True only if a valid cached summary shows that no work is left. It reads no records."""
        summary = self._load_summary(entry, self._compute_cache_key(entry))
        return summary is not None and not (
            summary.counts.incomplete_count or (require_stored and summary.counts.unstored_count)
        )

    def read_summaries(self, entries: Sequence[CatalogEntry]) -> list[ModelSummary]:
        # Arrow, hashing and S3 requests release the GIL.
        with ThreadPoolExecutor(self._directory.segments.read_thread_count) as pool:
            return list(pool.map(self.read_summary, entries))

    def read_summary(self, entry: CatalogEntry) -> ModelSummary:
        cache_key = self._compute_cache_key(entry)
        if summary := self._load_summary(entry, cache_key):
            return summary
        table, counts = self._read_item_results(entry)
        stage_tables = {stage.table for stage in self._stages}
        totals = compute_model_totals(
            self._index,
            table,
            read_ocr="readings" in stage_tables,
            scorers=[stage.name for stage in self._stages if stage.table == "ratings"],
            judged="verdicts" in stage_tables or not stage_tables,
        )
        summary = ModelSummary(counts, totals.complete, totals.to_bytes())
        # A job may have written to the group meanwhile. A corrupt segment must be read again,
        # so that the next run finds and quarantines it.
        is_corrupt = entry.key in self._directory.segments.get_corrupt_groups()
        if entry.key and not is_corrupt and cache_key == self._compute_cache_key(entry):
            header = json.dumps([asdict(counts), summary.is_complete])
            payload = header.encode() + b"\n" + summary.serialized_totals
            checksum = hash_bytes(cache_key.encode() + payload).encode()
            with contextlib.suppress(OSError):  # The directory may be read-only or full.
                self._directory.storage.write(
                    self._get_cache_path(entry), checksum + b"\n" + payload, durable=False
                )
        return summary

    def _load_summary(self, entry: CatalogEntry, cache_key: str) -> ModelSummary | None:
        try:
            data = self._directory.storage.read(self._get_cache_path(entry))
        except OSError:
            return None
        checksum, _, payload = data.partition(b"\n")
        if checksum != hash_bytes(cache_key.encode() + payload).encode():
            return None
        header, _, serialized_totals = payload.partition(b"\n")
        counts, is_complete = json.loads(header)
        return ModelSummary(ItemCounts(**counts), is_complete, serialized_totals)

    def _get_cache_path(self, entry: CatalogEntry) -> str:
        """Independent of the records, so that a new summary replaces the stale one."""
        return f"cache/{entry.key}-{compute_digest(self._inputs_digest, entry.requests_digest)}"

    def _compute_cache_key(self, entry: CatalogEntry) -> str:
        fingerprint = entry.key and self._directory.segments.compute_fingerprint(entry.key)
        return compute_digest(self._get_cache_path(entry), fingerprint, _compute_code_digest())

    @functools.cached_property
    def _inputs_digest(self) -> str:
        items = self._items
        stages = [astuple(replace(stage, label="")) for stage in self._stages]
        suite_digest = hash_bytes(dump_suite(items.suite))
        return compute_digest(
            suite_digest, items.samples, items.seed, stages, self._served_model_id
        )

    @functools.cached_property
    def _index(self) -> SuiteIndex:
        return SuiteIndex(self._items)

    @functools.cached_property
    def _prompts(self) -> pa.Array:
        return pa.array([item.text for item in self._items.rows], pa.string())

    @functools.cached_property
    def _request_keys(self) -> pa.Array:
        return cache_keys.compute_request_keys(self._items)

    @functools.cached_property
    def _input_keys(self) -> dict[StageInfo, pa.Array]:
        return {stage: cache_keys.compute_input_keys(self._items, stage) for stage in self._stages}

    def _read_group(self, group: str | None) -> Records:
        return NO_RECORDS if group is None else self._directory.segments.read(group)

    def _read_item_results(self, entry: CatalogEntry) -> tuple[pa.Table, ItemCounts]:
        if entry.key == IMPORTED:  # One group holds all imported models: read each version once.
            records = self._read_imported(self._directory.segments.compute_fingerprint(IMPORTED))
        else:
            records = self._read_group(entry.key)
        request_keys = self._request_keys if entry.request_keys is None else entry.request_keys
        columns: dict[str, Any] = {}
        image_rows = np.full(len(request_keys), NONE)
        # By stage table, whether each item lacks a result, and whether it also lacks an image.
        masks: dict[str, np.ndarray] = {}
        pending = np.zeros(len(request_keys), bool)
        for stage, input_keys in self._input_keys.items():
            rows = resolve_records(records, request_keys, stage, input_keys, self._served_model_id)
            image_rows = np.where(image_rows == NONE, rows.image_rows, image_rows)
            applicable = input_keys.is_valid().to_numpy(zero_copy_only=False)
            missing = applicable & (rows.result_rows == NONE) & ~rows.refused_mask
            pending |= missing & (rows.image_rows != NONE) & ~rows.rejected_mask
            stage_masks = np.array([missing, missing & (rows.image_rows == NONE)])
            masks[stage.table] = masks.get(stage.table, False) | stage_masks
            table = records[stage.table]
            if stage.table == "ratings":
                columns[get_rating_column(stage.name)] = take_rows(table["value"], rows.result_rows)
            else:
                names = set(table.column_names) & set(ITEM_RESULT_SCHEMA.names) - {"image"}
                columns |= {name: take_rows(table[name], rows.result_rows) for name in names}
        if not self._stages:
            image_rows = resolve_records(records, request_keys).image_rows
            masks["images"] = np.array([image_rows == NONE] * 2)
        any_stage = functools.reduce(np.logical_or, masks.values())
        incomplete, (unscored, unavailable) = any_stage[0], masks.get("verdicts", any_stage)

        for name in ("image", "refusal", "text", "truncated"):
            columns[name] = take_rows(records["images"][name], image_rows)
        columns["failure"] = self._find_failures(records, request_keys, incomplete)
        nulls = {f.name: pa.nulls(len(request_keys), f.type) for f in ITEM_RESULT_SCHEMA}
        table = pa.table(nulls | columns)
        is_unstored = pc.invert(take_rows(records["images"]["stored"], image_rows))
        failures = table["failure"].drop_null()
        refusal_count = pc.count(table["refusal"]).as_py()
        return table, ItemCounts(
            image_count=pc.count(table["image"]).as_py() + refusal_count,
            judged_count=pc.count(table["answers"]).as_py() + refusal_count
            if "verdicts" in masks or not self._stages
            else int((~incomplete).sum()),
            failed_count=len(failures),
            first_failure=failures[0].as_py() if len(failures) else None,
            incomplete_count=int(incomplete.sum()),
            unscored_count=int(unscored.sum()),
            unavailable_count=int(unavailable.sum()),
            pending_count=int(pending.sum()),
            revised_count=pc.sum(pc.not_equal(table["text"], self._prompts)).as_py() or 0,
            unstored_count=pc.count(table["image"].filter(is_unstored)).as_py(),
        )

    def _find_failures(
        self, records: Records, request_keys: pa.Array, incomplete: np.ndarray
    ) -> pa.Array:
        """The latest failure message of each incomplete item."""
        if not len(failures := records["failures"]):
            return pa.nulls(len(request_keys), pa.string())
        stage_keys = pa.array([NO_STAGE, *(stage.key for stage in self._stages)])
        failures = failures.filter(pc.is_in(failures["by"], stage_keys))[::-1]
        rows = np.where(incomplete, find_indices(request_keys, failures["request"]), NONE)
        return take_rows(failures["message"], rows)


@functools.cache
def _compute_code_digest() -> str:
    """Invalidates cached summaries whenever the code that computes them changes."""
    root = Path(__file__).parents[1]
    patterns = ("storage/*.py", "metrics/*.py", "suites/*.py", "llm/*.py", "records.py")
    paths = sorted(path for pattern in patterns for path in root.glob(pattern))
    return hash_bytes(b"".join(path.read_bytes() for path in paths))
