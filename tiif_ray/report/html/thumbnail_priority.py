"""Order the page's images by how likely a reader is to view them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tiif_ray.metrics.suite_index import SuiteIndex
from tiif_ray.report.html.selection import ModelSelection

TIMELINE_PROMPT_COUNT = 5
REGRESSION_COUNT = 24


@dataclass(frozen=True)
class ModelImageScores:
    """One model's arrays, with an entry for each item on the page."""

    image_ids: pa.Array
    has_image: np.ndarray
    sort_score: np.ndarray
    """The score in percent, with the judge's confidence as its fraction. NaN without verdicts."""


class ThumbnailPriority:
    """Items are numbered by their position in `rows`, the suite's rows that are on the page."""

    def __init__(
        self,
        index: SuiteIndex,
        rows: np.ndarray,
        selection: ModelSelection,
        models: Mapping[str, ModelImageScores],
    ) -> None:
        self._selection, self._models = selection, models
        self._prompts, self._lengths = index.item_prompt[rows], index.item_length[rows]
        self._types = index.prompt_type[self._prompts]
        self._dimensions = index.type_dimension[self._types]
        all_series = map(self._filter_available, selection.checkpoint_series)
        self.checkpoint_series = [series for series in all_series if len(series) > 1]
        self.timeline_items = self._select_timeline_items()

    def iterate_image_ids(self) -> Iterator[str]:
        for name, item in self._iterate_items():
            if image_id := self._models[name].image_ids[item].as_py():
                yield image_id

    def _filter_available(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name in self._models]

    def _select_timeline_items(self) -> list[int]:
        """Select prompts of different dimensions, among those with the most images."""
        masks = [self._models[name].has_image for s in self.checkpoint_series for name in s]
        image_counts = np.sum([np.zeros(len(self._prompts)), *masks], axis=0)
        items = np.flatnonzero((image_counts == image_counts.max()) & (image_counts > 0))
        items = items[np.unique(self._prompts[items], return_index=True)[1]]
        dimensions = self._dimensions[items]
        ranks = _rank_within_groups(np.arange(len(items)), dimensions)
        # Every other dimension first, to span the basic and advanced groups.
        return sorted(items[np.lexsort((dimensions % 2, ranks))[:TIMELINE_PROMPT_COUNT]].tolist())

    def _iterate_items(self) -> Iterator[tuple[str, int]]:
        for series in self.checkpoint_series:
            yield from ((name, item) for name in series for item in self.timeline_items)
        if len(pair := self._filter_available(self._selection.pair)) == 2:
            before, after = (np.floor(self._models[name].sort_score) for name in pair)
            for item in np.argsort(after - before, kind="stable")[:REGRESSION_COUNT].tolist():
                yield from ((name, item) for name in pair)

        # A click shows a cell's worst images. Better models are clicked more, and get more.
        names = self._filter_available(self._selection.thumbnail_order)
        priorities = np.ravel([self._compute_priority(n, rank) for rank, n in enumerate(names, 1)])
        for flat_index in np.argsort(priorities, kind="stable")[: np.isfinite(priorities).sum()]:
            model_index, item = divmod(int(flat_index), len(self._prompts))
            yield names[model_index], item

    def _compute_priority(self, name: str, model_rank: int) -> np.ndarray:
        """Lower values come first. An item without an image has infinity."""
        order = np.argsort(self._models[name].sort_score, kind="stable")
        dimension_rank, type_rank = (
            _rank_within_groups(order, groups * (self._lengths.max() + 1) + self._lengths)
            for groups in (self._dimensions, self._types)
        )
        cell_priority = model_rank * np.minimum(dimension_rank, 3 * type_rank)
        priority = np.minimum(cell_priority, 4 * _rank_within_groups(order, 0 * self._lengths))
        return np.where(self._models[name].has_image, priority, np.inf)


def _rank_within_groups(order: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return each item's rank within its group, from 1, when items are sorted by `order`."""
    grouped = order[np.argsort(groups[order], kind="stable")]
    ranks = np.empty(len(order), int)
    ranks[grouped] = np.arange(len(order)) - np.searchsorted(groups[grouped], groups[grouped]) + 1
    return ranks
