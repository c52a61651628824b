"""Work items, de-duplicated by cache key.

An image is identified by its model's cache key and its request key, and an evaluation by its image,
stage and input key. All tasks with one cache key subscribe to one `WorkSet`, so two suites or two
model names that need the same image wait on the same work item.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np
import pyarrow as pa

from tiif_ray.engine.stage import Stage
from tiif_ray.engine.suite_run import SuiteRun
from tiif_ray.interop.official.images import ImageFile
from tiif_ray.records import EvaluationInput
from tiif_ray.storage.record_index import NONE, find_indices, join_keys
from tiif_ray.suites.items import Item


@dataclass(frozen=True, eq=False)
class ItemKeys:
    """The request keys of a suite's items. Tasks that send the same requests share one instance."""

    suite_run: SuiteRun
    custom_request_keys: pa.Array | None = None
    """For rewritten prompts and imported files. Null where a file is missing."""
    texts: Sequence[str] | None = None
    """The rewritten prompts."""
    files: Sequence[ImageFile | None] | None = None

    @property
    def request_keys(self) -> pa.Array:
        custom_keys = self.custom_request_keys
        return self.suite_run.request_keys if custom_keys is None else custom_keys


@dataclass(frozen=True, slots=True)
class WorkItem:
    keys: ItemKeys
    row: int

    @property
    def item(self) -> Item:
        return self.keys.suite_run.items.rows[self.row]

    @property
    def prompt(self) -> str:
        return self.keys.texts[self.row] if self.keys.texts else self.item.text

    @property
    def seed(self) -> int:
        return self.keys.suite_run.items.seeds[self.row]

    @property
    def request_key(self) -> str:
        return self.keys.request_keys[self.row].as_py()

    @property
    def evaluation_input(self) -> EvaluationInput:
        return self.keys.suite_run.items.get_evaluation_input(self.row)

    def get_input_key(self, stage: Stage) -> str:
        return self.keys.suite_run.input_keys[stage][self.row].as_py()


class WorkIndex:
    """The items of several tasks, concatenated. Immutable, and shared between work sets.

    A work item's id is the index of the first item with its key, so appending keeps all ids.
    """

    def __init__(self, parts: tuple[ItemKeys, ...]) -> None:
        self.parts = parts
        self._offsets = np.cumsum([0, *(len(part.request_keys) for part in parts)])
        self._request_keys = pa.concat_arrays([part.request_keys for part in parts])
        self.image_ids = self._assign_ids(self._request_keys)
        """For each item, the id of the work item that generates its image."""
        self.image_count = len(np.unique(self.image_ids))
        stages = dict.fromkeys(stage for part in parts for stage in part.suite_run.input_keys)
        self.evaluation_ids = {stage: self._assign_evaluation_ids(stage) for stage in stages}
        """For each stage and item, the id of its evaluation, or NONE if the stage skips it."""

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def get_span(self, part: ItemKeys) -> slice:
        index = self.parts.index(part)
        return slice(self._offsets[index], self._offsets[index + 1])

    def get_items(self, ids: np.ndarray) -> list[WorkItem]:
        indices = self._offsets.searchsorted(ids, "right") - 1
        rows = ids - self._offsets[indices]
        pairs = zip(indices.tolist(), rows.tolist(), strict=True)
        return [WorkItem(self.parts[index], row) for index, row in pairs]

    def find_dependents(self, image_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return every item that uses one of these images, and that image's index among them."""
        order, starts = self._items_by_image
        counts = starts[image_ids + 1] - starts[image_ids]
        sources = np.repeat(np.arange(len(image_ids)), counts)
        ranks = np.arange(len(sources)) - (counts.cumsum() - counts)[sources]
        return order[starts[image_ids][sources] + ranks], sources

    @cached_property
    def _items_by_image(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.image_ids, kind="stable")
        return order, self.image_ids[order].searchsorted(np.arange(len(self) + 1))

    def _assign_evaluation_ids(self, stage: Stage) -> np.ndarray:
        input_keys = pa.concat_arrays(
            [
                part.suite_run.input_keys.get(stage, pa.nulls(len(part.request_keys), pa.string()))
                for part in self.parts
            ]
        )
        ids = self._assign_ids(join_keys(self._request_keys, input_keys))
        return np.where(input_keys.is_valid().to_numpy(zero_copy_only=False), ids, NONE)

    @staticmethod
    def _assign_ids(keys: pa.Array) -> np.ndarray:
        first_indices = find_indices(keys, keys)
        return np.where(first_indices == NONE, np.arange(len(keys)), first_indices)


class WorkStatus(IntEnum):
    MISSING = 0
    """It has no result, and is not scheduled."""
    WAITING = 1
    """An evaluation whose image is being generated."""
    QUEUED = 2
    """In a scheduler queue or on a worker."""
    DONE = 3
    FAILED = 4
    """It is not attempted again in this run."""


class WorkSet:
    """The status of every work item under one cache key. All counts are derived from it."""

    def __init__(self, cache_key: str, index: WorkIndex) -> None:
        self.cache_key = cache_key
        self.task_ids: list[int] = []
        """Its subscribers."""
        self.images = np.zeros(0, np.int8)
        self.evaluations: dict[Stage, np.ndarray] = {}
        self.set_index(index)

    def set_index(self, index: WorkIndex) -> None:
        """`index` must extend the current one."""

        def extend(statuses: np.ndarray) -> np.ndarray:
            return np.concatenate([statuses, np.zeros(len(index) - len(statuses), np.int8)])

        self.index = index
        self.evaluations = {
            stage: extend(self.evaluations.get(stage, self.images[:0]))
            for stage in index.evaluation_ids
        }
        self.images = extend(self.images)

    def get_statuses(self, part: ItemKeys, stage: Stage | None) -> np.ndarray:
        """Return each item's status in `stage`, or in generation. Skipped items count as DONE."""
        span = self.index.get_span(part)
        if stage is None:
            return self.images[self.index.image_ids[span]]
        ids = self.index.evaluation_ids[stage][span]
        return np.where(ids == NONE, WorkStatus.DONE, self.evaluations[stage][ids])

    def has_work_in_flight(self, part: ItemKeys) -> bool:
        statuses = (self.get_statuses(part, stage) for stage in (None, *part.suite_run.input_keys))
        return any(((s == WorkStatus.WAITING) | (s == WorkStatus.QUEUED)).any() for s in statuses)

    def is_complete(self, part: ItemKeys) -> bool:
        stages = part.suite_run.input_keys or [None]
        return all((self.get_statuses(part, stage) == WorkStatus.DONE).all() for stage in stages)

    def count_waiting(self) -> dict[Stage, int]:
        statuses = self.evaluations.items()
        return {stage: int(np.count_nonzero(s == WorkStatus.WAITING)) for stage, s in statuses}

    def mark_complete(self, part: ItemKeys) -> int:
        """Mark all results of a task as DONE, and return the number of its items with an image."""
        span, stages = self.index.get_span(part), part.suite_run.input_keys
        has_image = np.full(len(part.request_keys), not stages)
        for stage in stages:
            ids = self.index.evaluation_ids[stage][span]
            self.evaluations[stage][ids[ids != NONE]] = WorkStatus.DONE
            has_image |= ids != NONE
        self.images[self.index.image_ids[span][has_image]] = WorkStatus.DONE
        return int(has_image.sum())

    def abandon_images(self, image_ids: np.ndarray, status: WorkStatus) -> None:
        """These images will not arrive, so their evaluations stop waiting."""
        self.images[image_ids] = status
        dependents, _ = self.index.find_dependents(image_ids)
        for statuses in self.evaluations.values():
            statuses[dependents[statuses[dependents] == WorkStatus.WAITING]] = WorkStatus.MISSING
