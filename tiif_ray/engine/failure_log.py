"""Report failures: briefly in the log and the status, and with tracebacks under `logs/`."""

import contextlib
import logging
from collections import deque
from datetime import UTC, datetime

from tiif_ray.executor.protocol import SerializedError
from tiif_ray.storage.run_directory import RunDirectory
from tiif_ray.utils.redaction import redact_secrets

log = logging.getLogger(__name__)

RECENT_FAILURE_COUNT = 20
FAILURES_PER_FILE = 100
"""Object stores cannot append, so the current file is rewritten until it has this many entries."""


class FailureLog:
    def __init__(self, run_directory: RunDirectory, job_id: str) -> None:
        self.recent_messages: deque[str] = deque(maxlen=RECENT_FAILURE_COUNT)
        self._run_directory, self._job_id = run_directory, job_id
        self._entries: list[str] = []
        self._entry_count = self._written_count = self._item_failure_count = 0

    def record_failure(self, summary: str, error: SerializedError | None, *details: str) -> str:
        """Add an entry to the failure log, and return its location."""
        if len(self._entries) == FAILURES_PER_FILE:
            self.flush()
            self._entries = []
        lines = [f"=== {datetime.now(UTC).isoformat(timespec='seconds')} {summary}", *details]
        if error and error.host:
            lines.append(f"node: {error.host}, process: {error.pid}")
        if error:
            lines.append(error.traceback or error.message)
        self._entries.append(redact_secrets("\n".join(lines).rstrip()) + "\n\n")
        self._entry_count += 1
        return f"{self._run_directory.location}/{self._get_file_name()}"

    def report_failure(
        self, message: str, location: str | None = None, *, is_item: bool = False
    ) -> None:
        """Show a failure. After the first few item failures, only every 100th is logged."""
        message = redact_secrets(f"{message} (see {location})" if location else message)
        self.recent_messages.append(message)
        self._item_failure_count += is_item
        count = self._item_failure_count
        if not is_item or count <= RECENT_FAILURE_COUNT or count % 100 == 0:
            log.warning("%s", message)

    def flush(self) -> None:
        if self._written_count < self._entry_count:
            with contextlib.suppress(OSError):  # The collector reports a storage outage.
                data = "".join(self._entries).encode(errors="replace")
                self._run_directory.storage.write(self._get_file_name(), data)
                self._written_count = self._entry_count

    def _get_file_name(self) -> str:
        number = (self._entry_count - 1) // FAILURES_PER_FILE + 1
        return f"logs/{self._job_id}/failures-{number}.log"
