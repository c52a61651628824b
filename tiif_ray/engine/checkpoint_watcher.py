"""Poll for checkpoints while training writes them, skipping those that are incomplete."""

import logging
import statistics
import time
from itertools import pairwise

from tiif_ray.config.job import WatchConfig
from tiif_ray.config.sweep import ModelVariant
from tiif_ray.engine.model_resolver import ModelResolver
from tiif_ray.engine.suite_run import SuiteRun
from tiif_ray.engine.task import TaskSpec
from tiif_ray.errors import InputError
from tiif_ray.utils.artifacts import resolve_artifact

log = logging.getLogger(__name__)

MAX_CLOCK_SKEW_S = 600
"""Files that are older than `watch.settle` by this margin count as settled at first sight."""
RECENT_CHECKPOINT_COUNT = 6
"""The interval between checkpoints is the median over this many."""
ASSUMED_CHECKPOINT_COUNT = 20
"""The checkpoints still expected while the interval or `watch.hours` is unknown."""


class CheckpointWatcher:
    def __init__(self, resolver: ModelResolver, config: WatchConfig) -> None:
        self._resolver, self._config = resolver, config
        self._deadline = config.hours and time.monotonic() + config.hours * 3600
        self._poll_time: float | None = None
        self._observations: dict[str, tuple[str, float]] = {}
        """By checkpoint: its fingerprint, and when that was first observed."""
        self._submitted: dict[tuple[SuiteRun, str], tuple[str, str | None]] = {}
        """The fingerprint and code version with which each model was last submitted."""
        self._write_times: dict[str, float] = {}
        """The modification time of each complete checkpoint."""
        self._recent_write_times: list[float] = []
        self._image_count = 0
        self._logged_errors: set[str] = set()

    @property
    def has_expired(self) -> bool:
        return bool(self._deadline and time.monotonic() > self._deadline)

    def poll(self) -> list[TaskSpec]:
        """Return the tasks of new or changed checkpoints, at most once in `watch.every`."""
        now, is_first_poll = time.monotonic(), self._poll_time is None
        if self._poll_time is not None and now - self._poll_time < self._config.every:
            return []
        self._poll_time = now
        specs = []
        try:
            variants = self._resolver.list_variants(
                watching=True, on_error=lambda error: self._handle_error(error, is_first_poll)
            )
        except (InputError, OSError) as error:
            self._handle_error(error, is_first_poll)
            return []
        for suite_run, variant in variants:
            key, fingerprint = (suite_run, variant.name), self._get_fingerprint(variant, now)
            if fingerprint is None:
                continue
            try:
                version = (fingerprint, self._resolver.get_code_version(variant))
                if self._submitted.get(key) == version:
                    continue
                spec = self._resolver.resolve_task(suite_run, variant)
            except (InputError, OSError) as error:
                self._handle_error(error, is_first_poll)
                continue
            if (
                spec.info.failure
            ):  # Its files changed since they were listed. The next poll retries.
                self._handle_error(OSError(f"{variant.name}: {spec.info.failure}"), False)
                continue
            self._submitted[key] = version
            self._image_count += len(suite_run.items) * bool(variant.checkpoint)
            specs.append(spec)
        self._recent_write_times = sorted(self._write_times.values())[-RECENT_CHECKPOINT_COUNT:]
        return specs

    def estimate_wait(self) -> float:
        """Return the seconds until the next checkpoint is expected; 0 if unknown or overdue."""
        if not (interval := self._estimate_interval()):
            return 0
        return max(self._recent_write_times[-1] + interval + self._config.settle - time.time(), 0)

    def estimate_remaining_images(self) -> int:
        checkpoint_count: float = ASSUMED_CHECKPOINT_COUNT
        if self._deadline and (interval := self._estimate_interval()):
            checkpoint_count = (self._deadline - time.monotonic()) / max(
                interval, self._config.every
            )
        return int(checkpoint_count * self._image_count / max(len(self._write_times), 1))

    def _estimate_interval(self) -> float:
        intervals = [later - earlier for earlier, later in pairwise(self._recent_write_times)]
        return statistics.median(intervals) if intervals else 0

    def _get_fingerprint(self, variant: ModelVariant, now: float) -> str | None:
        """Return None while the checkpoint is incomplete."""
        if not (location := variant.checkpoint):
            return ""
        try:
            entry = variant.entry
            artifact = resolve_artifact(location, None if entry.model else entry.revision)
            fingerprint = artifact.compute_fingerprint()
            if artifact.commit:
                return fingerprint
            files = artifact.list_files()
        except (InputError, OSError):  # Deleted by rotation, or being renamed.
            return None
        if self._observations.get(location, ("", 0))[0] != fingerprint:
            self._observations[location] = fingerprint, now
        change_time = max((max(file.change_times_ns) for file in files), default=0) / 1e9
        stable_seconds = max(
            now - self._observations[location][1], time.time() - change_time - MAX_CLOCK_SKEW_S
        )
        if not (files and (entry.ready or stable_seconds >= self._config.settle)):
            return None
        self._write_times[location] = max(file.change_times_ns[0] for file in files) / 1e9
        return fingerprint

    def _handle_error(self, error: Exception, is_first_poll: bool) -> None:
        """An invalid job fails at the first poll. Later errors are logged once, and retried."""
        if is_first_poll:
            raise error
        if str(error) not in self._logged_errors:
            self._logged_errors.add(str(error))
            log.warning("%s", error)
