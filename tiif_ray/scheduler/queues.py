"""Batches of items, and the FIFO queue that holds them."""

from collections import deque
from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True, eq=False, slots=True)
class Batch:
    task_id: int
    """The task that queued it. Sanity checks have negative ids."""
    rows: np.ndarray
    """The ids of its work items."""
    image_ids: np.ndarray | None = None
    """The images to evaluate. None for a generation batch."""
    blobs: object = None
    """The executor's handle on those images. If None, they are read from the run directory."""
    bytes_per_image: int = 0
    """The mean size of the images behind `blobs`."""
    attempt_count: int = 0
    """Failed attempts so far."""
    is_isolated: bool = False
    """It runs as its worker's only call, so that a crash can be attributed to it."""

    @property
    def is_sanity_check(self) -> bool:
        return self.task_id < 0

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, selection: slice | list[int] | np.ndarray) -> "Batch":
        image_ids = None if self.image_ids is None else self.image_ids[selection]
        return replace(self, rows=self.rows[selection], image_ids=image_ids)


class BatchQueue:
    def __init__(self) -> None:
        self._batches: deque[Batch] = deque()
        self.item_count = 0
        self.memory_bytes = 0

    def add(self, batch: Batch) -> None:
        if len(batch):
            self._batches.append(batch)
            self._update_totals(batch, 1)

    def pop(self, max_size: int, *, is_worker_idle: bool) -> Batch | None:
        """Remove up to `max_size` items from the front. An isolated batch needs an idle worker."""
        if not self._batches or (self._batches[0].is_isolated and not is_worker_idle):
            return None
        batch = self._batches.popleft()
        if len(batch) > max_size:
            self._batches.appendleft(batch[max_size:])
            batch = batch[:max_size]
        self._update_totals(batch, -1)
        return batch

    def remove(self, task_id: int | None = None) -> list[Batch]:
        """Remove the batches of one task, or all batches."""
        removed = [batch for batch in self._batches if task_id in (None, batch.task_id)]
        self._batches = deque(b for b in self._batches if task_id not in (None, b.task_id))
        for batch in removed:
            self._update_totals(batch, -1)
        return removed

    def _update_totals(self, batch: Batch, sign: int) -> None:
        self.item_count += sign * len(batch)
        self.memory_bytes += sign * len(batch) * batch.bytes_per_image
