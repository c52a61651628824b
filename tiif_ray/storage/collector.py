"""Write records to the run directory, and buffer them until they are written."""

import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_exponential

from tiif_ray.errors import FatalError
from tiif_ray.storage.job_record import JobStatus
from tiif_ray.storage.run_directory import RunDirectory, get_status_path
from tiif_ray.storage.schemas import Row
from tiif_ray.storage.segments import CATALOG, CONTROLS

_MAX_SEGMENTS_PER_TABLE = 3
"""Rewriting a large table to absorb a few small segments costs more than reading them."""
_WRITE_THREAD_COUNT = 8
"""A segment's write mostly waits, for fsync or for S3."""


def retry_storage_operation[T](operation: Callable[[], T], timeout_s: float) -> T:
    """Retry through a full disk or a storage outage. Raise FatalError after `timeout_s`."""
    retrying = Retrying(
        retry=retry_if_exception_type(OSError),
        wait=wait_exponential(0.2, max=min(10, timeout_s)),
        stop=stop_after_delay(timeout_s),
        reraise=True,
    )
    try:
        return retrying(operation)
    except OSError as error:
        raise FatalError(
            f"cannot write to the run directory (retried for {timeout_s:g} s): {error}. "
            "Free disk space or restore access, and run the command again."
        ) from error


@dataclass
class WriteBatch:
    rows: dict[tuple[str, str], list[dict[str, Any]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """By group and table."""
    groups_to_compact: set[str] = field(default_factory=set)
    """The groups to compact after writing."""
    files: dict[str, Any] = field(default_factory=dict)
    """JSON documents, by path."""


class Collector:
    """Writing a batch is idempotent, so an unacknowledged batch can be written again."""

    def __init__(self, location: str, storage_wait: float) -> None:
        self._directory, self._timeout_s = RunDirectory(location), storage_wait

    def write_batch(self, batch: WriteBatch, timeout_s: float | None = None) -> None:
        timeout_s = self._timeout_s if timeout_s is None else timeout_s
        retry_storage_operation(lambda: self._write_remaining(batch), timeout_s)

    def _write_remaining(self, batch: WriteBatch) -> None:
        segments, tables_by_group = self._directory.segments, defaultdict(list)
        for group, table in batch.rows:
            tables_by_group[group].append(table)

        def write_group(group: str) -> None:
            for table in tables_by_group[group]:
                segments.append(group, table, batch.rows[group, table])
                del batch.rows[group, table]

        for group in (CATALOG, CONTROLS):  # They describe the models' rows, so they come first.
            write_group(group)
            del tables_by_group[group]
        with ThreadPoolExecutor(_WRITE_THREAD_COUNT) as pool:
            list(pool.map(write_group, tables_by_group))
        for path, document in batch.files.items():
            self._directory.write_json(path, document)
        for group in batch.groups_to_compact:
            if segments.count_segments(group) > _MAX_SEGMENTS_PER_TABLE:
                segments.compact_group(group)


class WriteBuffer:
    """The driver's records that the collector has not acknowledged."""

    def __init__(self, collector: Collector) -> None:
        self.writer = uuid.uuid4().hex[:12]
        self.pending = WriteBatch()
        self.in_flight: WriteBatch | None = None
        """The batch that the collector actor is writing."""
        self._collector, self._last_time_ns = collector, 0

    def append(self, group: str, row: Row) -> None:
        self._last_time_ns = max(self._last_time_ns + 1, time.time_ns())
        values = {**row.values, "time": self._last_time_ns, "writer": self.writer}
        self.pending.rows[group, row.table].append(values)

    def set_status(self, job_id: str, status: JobStatus) -> None:
        self.pending.files[get_status_path(job_id)] = status.to_json()

    def get_next_batch(self) -> WriteBatch:
        """Return the unacknowledged batch if there is one, else all pending records."""
        if self.in_flight is None:
            self.in_flight, self.pending = self.pending, WriteBatch()
        return self.in_flight

    def acknowledge(self, batch: WriteBatch) -> None:
        if self.in_flight is batch:
            self.in_flight = None

    def flush(self, timeout_s: float | None = None) -> None:
        """Write all records from this process. Compaction is deferred: a stop allows only 3 s."""
        batches = [batch for batch in (self.in_flight, self.pending) if batch]
        for batch in batches:
            self._collector.write_batch(WriteBatch(batch.rows, files=batch.files), timeout_s)
        self.in_flight = None
        self.pending = WriteBatch(
            groups_to_compact=set().union(*(batch.groups_to_compact for batch in batches))
        )

    def compact_groups(self) -> None:
        self.flush()
        self._collector.write_batch(self.pending)
        self.pending = WriteBatch()
