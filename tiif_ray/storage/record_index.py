"""Resolve which stored rows apply to each item of a model, for both planning and scoring."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tiif_ray.llm.validity import get_valid_verdict_mask
from tiif_ray.storage.cache_keys import StageInfo
from tiif_ray.storage.segments import Records

NONE = -1


@dataclass(frozen=True)
class ResolvedRows:
    """Arrays with one element for each item."""

    image_rows: np.ndarray
    """The row index in `images`, or NONE."""
    result_rows: np.ndarray
    """The row index in the stage's table, or NONE."""
    refused_mask: np.ndarray
    """Whether the generator refused the prompt."""
    rejected_mask: np.ndarray
    """Whether the stage has no result because it rejected the image permanently."""


def find_indices(values: pa.Array, candidates: pa.Array) -> np.ndarray:
    """The index of each value's first occurrence in `candidates`, or NONE."""
    indices = pc.index_in(values, candidates, skip_nulls=True)
    return indices.fill_null(NONE).to_numpy().astype(np.int64)


def take_rows(
    values: pa.ChunkedArray | pa.Array, indices: np.ndarray
) -> pa.ChunkedArray | pa.Array:
    """The values at `indices`, with null for NONE."""
    if values.null_count == len(values):
        return pa.nulls(len(indices), values.type)
    return values.take(pa.array(indices, mask=indices == NONE))


def join_keys(first: pa.Array, second: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(first, second, " ")


def find_result_rows(
    records: Records,
    stage: StageInfo,
    served_model_id: str | None,
    image_ids: pa.Array,
    input_keys: pa.Array,
) -> np.ndarray:
    """The earliest result for each image and input key. Verdicts must be of `served_model_id`."""
    table = records[stage.table]
    mask = pc.equal(table["by"], stage.key)
    if stage.table == "verdicts" and stage.validates_replies and len(table):
        mask = pc.and_(mask, get_valid_verdict_mask(table))
    if stage.table == "verdicts" and served_model_id is not None:
        mask = pc.and_(mask, pc.equal(table["served"].fill_null(served_model_id), served_model_id))
    return _find_rows(table, mask, image_ids, input_keys)


def resolve_records(
    records: Records,
    request_keys: pa.Array,
    stage: StageInfo | None = None,
    input_keys: pa.Array | None = None,
    served_model_id: str | None = None,
    *,
    require_stored: bool = False,
) -> ResolvedRows:
    """For each request key, the earliest image that is stored, was refused, or has a result.

    A deleted image therefore keeps its results, and is generated again only for a new stage. An
    image that was never stored (`keep_images: false`) yields to a stored one that has a result;
    `require_stored` ignores it altogether.
    """
    images = records["images"]
    item_indices, image_rows = _join_requests(request_keys, images["request"])
    image_ids = images["image"].take(image_rows)
    refused = images["refusal"].is_valid().to_numpy()[image_rows]
    was_stored = images["stored"].fill_null(False).to_numpy()[image_rows] | refused
    result_rows, rejected = np.full(len(image_rows), NONE), np.zeros(len(image_rows), bool)
    if stage is not None and input_keys is not None:
        keys = input_keys.take(item_indices)
        result_rows = find_result_rows(records, stage, served_model_id, image_ids, keys)
        if len(rejections := records["rejections"]):
            mask = pc.equal(rejections["by"], stage.key)
            rejected = (_find_rows(rejections, mask, image_ids, keys) != NONE) & (
                result_rows == NONE
            )
    has_result = result_rows != NONE
    usable = refused | get_stored_mask(records)[image_rows] | has_result | rejected

    def select_first(mask: np.ndarray) -> np.ndarray:
        items, first = np.unique(item_indices[mask], return_index=True)
        pairs = np.full(len(request_keys), NONE)
        pairs[items] = np.flatnonzero(mask)[first]
        return pairs

    def gather(values: np.ndarray, default: int | bool, pairs: np.ndarray) -> np.ndarray:
        return np.append(values, default)[pairs]  # NONE indexes the appended default.

    pairs = select_first(usable & was_stored)
    if not require_stored and not was_stored.all():
        pairs = np.where(gather(has_result, False, pairs), pairs, select_first(usable))
    return ResolvedRows(
        gather(image_rows, NONE, pairs),
        gather(result_rows, NONE, pairs),
        gather(refused, False, pairs),
        gather(rejected, False, pairs),
    )


def get_stored_mask(records: Records) -> np.ndarray:
    """For each row of `images`, whether its file was stored and has not been retracted since."""
    images, retractions = records["images"], records["retractions"]
    stored = images["stored"].fill_null(False).to_numpy()
    if not len(retractions):
        return stored
    retractions = retractions[::-1]
    times = take_rows(retractions["time"], find_indices(images["image"], retractions["image"]))
    return stored & (images["time"].to_numpy() > times.fill_null(0).to_numpy())


def _find_rows(
    table: pa.Table, mask: pa.Array, image_ids: pa.Array, input_keys: pa.Array
) -> np.ndarray:
    recorded_ids = pc.if_else(mask, table["image"], None)
    rows = find_indices(image_ids, recorded_ids)
    # Joined keys are slower, and needed only where an image has results for several inputs.
    if pc.all(pc.equal(take_rows(table["ask"], rows), input_keys), min_count=0).as_py():
        return np.where(input_keys.is_valid().to_numpy(zero_copy_only=False), rows, NONE)
    return find_indices(join_keys(image_ids, input_keys), join_keys(recorded_ids, table["ask"]))


def _join_requests(
    request_keys: pa.Array, recorded_keys: pa.ChunkedArray
) -> tuple[np.ndarray, np.ndarray]:
    """The item and row index of every pair with equal request keys, sorted by item, then row."""
    # One lookup for both, because building its hash table costs more than probing it.
    keys = pa.chunked_array([request_keys, *recorded_keys.chunks])
    item_codes, row_codes = np.split(find_indices(keys, request_keys), [len(request_keys)])
    order = np.argsort(row_codes, kind="stable")
    # Shifted by one, so that the rows of other datasets (NONE) are counted first.
    code_counts = np.bincount(row_codes + 1, minlength=len(request_keys) + 1)
    starts = (code_counts.cumsum() - code_counts)[item_codes + 1]
    counts = np.where(item_codes == NONE, 0, code_counts[item_codes + 1])
    item_indices = np.repeat(np.arange(len(request_keys)), counts)
    offsets = np.arange(len(item_indices)) - np.repeat(counts.cumsum() - counts, counts)
    return item_indices, order[starts[item_indices] + offsets]
