"""Choosing a pipeline's batch size from the memory and latency of its first batch."""

from collections import Counter

import torch

from tiif_ray.generators.base import PromptBatch
from tiif_ray.generators.devices import DeviceManager

MAX_BATCH_SIZE = 64
MAX_BATCH_SECONDS = 12
"""A longer batch already saturates the GPU. A larger one would only lose more work in a crash."""
_MAX_SETTLING_BATCHES = 4


def choose_batch_size(size: int, peak_bytes: int, available_bytes: int, seconds: float) -> int:
    """Double a measured batch `size` while its memory and latency, scaled linearly, allow."""
    factor = min(
        available_bytes / max(peak_bytes, 1), MAX_BATCH_SECONDS / seconds, MAX_BATCH_SIZE / size
    )
    return size << max(int(factor).bit_length() - 1, 0)


class BatchSizeTuner:
    """It decides once for each image size, since compiled code is specific to a batch size."""

    def __init__(self, devices: DeviceManager) -> None:
        self._devices = devices
        self._sizes: dict[str, int] = {}
        self._batch_counts: Counter[str] = Counter()

    def has_settled(self, batch: PromptBatch) -> bool:
        """Whether batches have their final size. Those already in flight have the first size."""
        key = _get_key(batch)
        has_waited = self._batch_counts[key] >= _MAX_SETTLING_BATCHES
        return has_waited or batch.padded_size >= self._sizes.get(key, MAX_BATCH_SIZE + 1)

    def start_batch(self) -> None:
        torch.cuda.reset_peak_memory_stats()

    def finish_batch(self, batch: PromptBatch, seconds: float) -> int | None:
        key = _get_key(batch)
        self._batch_counts[key] += 1
        if key not in self._sizes and len(batch.prompts) == batch.padded_size:
            peak_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            available_bytes = self._devices.get_available_bytes()
            self._sizes[key] = choose_batch_size(
                batch.padded_size, peak_bytes, available_bytes, seconds
            )
        return self._sizes.get(key)


def _get_key(batch: PromptBatch) -> str:
    return repr([batch.settings.get(side) for side in ("width", "height")])
