"""Tables stored as immutable Parquet segments, with one directory for each record group.

A group is a model's key or one of the constants below. Jobs only append rows, and a duplicate row
has no effect, so writers need no locks.
"""

import logging
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tiif_ray.storage.filesystem import Storage
from tiif_ray.storage.schemas import SCHEMAS, build_table
from tiif_ray.utils.hashing import compute_digest, hash_bytes
from tiif_ray.utils.paths import is_uri

log = logging.getLogger(__name__)

CATALOG = "catalog"  # The `models`, `members` and `weights` tables.
CONTROLS = "controls"  # The control images of the sanity checks.
IMPORTED = "imported"  # All `images:` entries, so that a changed file invalidates only itself.

Records = Mapping[str, pa.Table]
"""Every table of one group, by name."""

# Schema.empty_table would import pandas, if it is installed, in every worker.
NO_RECORDS: Records = {
    name: pa.table([pa.nulls(0, field.type) for field in schema], schema=schema)
    for name, schema in SCHEMAS.items()
}


class SegmentStore:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._corrupt_paths: set[str] = set()

    def append(self, group: str, table: str, rows: list[dict[str, Any]]) -> None:
        self.write(group, table, build_table(table, rows))

    def write(self, group: str, table: str, rows: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        # Most columns hold distinct digests, which a dictionary makes larger and slower to read.
        pq.write_table(rows, sink, compression="zstd", write_statistics=False, use_dictionary=False)
        data = sink.getvalue().to_pybytes()
        name = f"{table}-{uuid.uuid4().hex[:12]}-{hash_bytes(data)}.parquet"
        self._storage.write(f"records/{group}/{name}", data, sync_directory=True)

    def read(self, group: str) -> Records:
        segments = self._read_segments(group)
        return {
            table: _merge_segments(table, _filter_table(segments, table).values())
            for table in SCHEMAS
        }

    @property
    def read_thread_count(self) -> int:
        """The groups to read at once. On a disk, more threads would only contend for the GIL."""
        return 8 if is_uri(self._storage.root) else 2

    def compute_fingerprint(self, group: str) -> str:
        """Changes whenever `read(group)` could. It reads no file content."""
        return compute_digest(self._storage.list_files(f"records/{group}"))

    def get_corrupt_groups(self) -> set[str]:
        return {path.split("/")[1] for path in self._corrupt_paths.copy()}

    def count_segments(self, group: str) -> int:
        """The segments of the table that has most. It reads no file content."""
        names = self._storage.list_names(f"records/{group}")
        return max(Counter(name.partition("-")[0] for name in names).values(), default=0)

    def compact_group(self, group: str) -> None:
        """Merge each table's segments, and quarantine corrupt ones. Safe beside other writers."""
        segments = self._read_segments(group)
        for table in SCHEMAS:
            if len(parts := _filter_table(segments, table)) > 1:
                self._replace_segments(
                    group, table, parts, _drop_duplicates(_merge_segments(table, parts.values()))
                )
        for path in [path for path in self._corrupt_paths if path.startswith(f"records/{group}/")]:
            self._corrupt_paths.remove(path)
            try:
                self._storage.write(f"damaged/{path.replace('/', '-')}", self._storage.read(path))
            except FileNotFoundError:
                continue
            self._storage.delete(path)

    def filter_rows(self, group: str, table: str, keep: Callable[[pa.Table], pa.Array]) -> None:
        """Delete the rows outside the mask that `keep` returns, atomically. Needs exclusive use."""
        self.compact_group(group)
        parts = _filter_table(self._read_segments(group), table)
        rows = _merge_segments(table, parts.values())
        if len(kept_rows := rows.filter(keep(rows))) < len(rows):
            self._replace_segments(group, table, parts, kept_rows)

    def _replace_segments(
        self, group: str, table: str, paths: Iterable[str], rows: pa.Table
    ) -> None:
        # Write before deleting: a kill in between leaves duplicates, which have no effect.
        self.write(group, table, rows)
        for path in paths:
            self._storage.delete(path)

    def _read_segments(self, group: str) -> dict[str, bytes]:
        """The content of each intact segment, by path."""
        segments: dict[str, bytes] = {}
        # A concurrent compaction can delete a listed file, or add a file that a listing in
        # progress misses. The next listing reveals either, so list until one is confirmed.
        remaining_listings = 2
        while remaining_listings:
            remaining_listings -= 1
            for name in self._storage.list_names(f"records/{group}"):
                path = f"records/{group}/{name}"
                if path in segments or path in self._corrupt_paths or not name.endswith(".parquet"):
                    continue
                try:
                    data = self._storage.read(path)
                except FileNotFoundError:
                    remaining_listings = 1
                    continue
                if hash_bytes(data) in name:
                    segments[path] = data
                else:
                    self._corrupt_paths.add(path)
                    log.warning("%s is damaged: the next run repeats its work.", path)
        return segments


def _filter_table(segments: Mapping[str, bytes], table: str) -> dict[str, bytes]:
    return {path: data for path, data in segments.items() if f"/{table}-" in path}


def _merge_segments(table: str, segments: Iterable[bytes]) -> pa.Table:
    """Concatenate segments, oldest row first. A column that a segment predates is null."""
    # A batch that was written twice gives equal segments, whose rows would need sorting.
    files = (pq.ParquetFile(pa.BufferReader(data)) for data in dict.fromkeys(segments))
    parts = (file.read(use_threads=False) for file in files)
    if not (tables := [part for part in parts if len(part)]):
        return NO_RECORDS[table]
    tables.sort(key=lambda part: part["time"][0].as_py() or 0)  # Usually avoids sorting the rows.
    rows = pa.concat_tables([NO_RECORDS[table], *tables], promote_options="default")
    if not (np.diff(rows["time"].to_numpy()) > 0).all():
        rows = rows.sort_by([("time", "ascending"), ("writer", "ascending")])
    return rows.combine_chunks()


def _drop_duplicates(rows: pa.Table) -> pa.Table:
    """A writer's times are unique, so adjacent rows with equal time and writer are duplicates."""
    times, writers = rows["time"].to_numpy(), rows["writer"].to_numpy()
    return rows.filter(np.r_[True, (times[1:] != times[:-1]) | (writers[1:] != writers[:-1])])
