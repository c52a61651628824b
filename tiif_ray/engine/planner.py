"""Compute the remaining work of a task: its items, minus stored records and work in flight."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from tiif_ray.engine.stage import Stage, StageState
from tiif_ray.engine.task import TaskSpec
from tiif_ray.engine.work_index import WorkSet, WorkStatus
from tiif_ray.storage.record_index import NONE, resolve_records
from tiif_ray.storage.segments import Records


@dataclass(frozen=True)
class WorkPlan:
    generation_ids: np.ndarray
    evaluations: Mapping[Stage, tuple[np.ndarray, np.ndarray]]
    """By stage, the ids of the evaluations that can run now, and the ids of their stored images."""
    reused_count: int
    replaces_unstored_images: bool
    """Images may be generated again in order to store them, and already have results."""


def plan_work(
    spec: TaskSpec, work: WorkSet, records: Records, scope: np.ndarray | None, *, keep_images: bool
) -> WorkPlan:
    """Update the statuses in `work`, and return the items that became QUEUED. Idempotent.

    `scope` masks the items to schedule. `records` must include every result in `work`.
    """
    keys, span = spec.keys, work.index.get_span(spec.keys)
    request_keys, image_ids = keys.request_keys, work.index.image_ids[span]
    in_scope = np.ones(len(request_keys), bool) if scope is None else scope
    can_generate = request_keys.is_valid().to_numpy(zero_copy_only=False) & spec.can_generate
    can_generate &= work.images[image_ids] != WorkStatus.FAILED
    require_stored = keep_images and spec.can_generate
    needs_image = np.zeros(len(request_keys), bool)
    has_any_image = np.zeros(len(request_keys), bool)
    evaluations = {}

    for stage, input_keys in keys.suite_run.input_keys.items():
        resolved = resolve_records(
            records,
            request_keys,
            stage.info,
            input_keys,
            stage.served_model_id,
            require_stored=require_stored,
        )
        ids, statuses = work.index.evaluation_ids[stage][span], work.evaluations[stage]
        has_image = resolved.image_rows != NONE
        has_any_image |= has_image
        is_idle = (ids != NONE) & (statuses[ids] == WorkStatus.MISSING)
        is_done = (resolved.result_rows != NONE) | resolved.refused_mask
        is_rejected = resolved.rejected_mask & ~is_done
        statuses[ids[is_idle & is_done]] = WorkStatus.DONE
        statuses[ids[is_idle & is_rejected]] = WorkStatus.FAILED
        is_due = is_idle & in_scope & ~is_done & ~is_rejected
        is_deferred = is_due & ~has_image & can_generate
        if stage.state is StageState.DISABLED:
            needs_image |= is_deferred & keep_images  # The next run evaluates them.
            continue
        needs_image |= is_deferred
        statuses[ids[is_deferred]] = WorkStatus.WAITING
        ready_rows = np.flatnonzero(is_due & has_image)
        ready_ids, first_indices = np.unique(ids[ready_rows], return_index=True)
        if len(ready_ids):
            statuses[ready_ids] = WorkStatus.QUEUED
            stored_ids = records["images"]["image"].take(
                resolved.image_rows[ready_rows[first_indices]]
            )
            evaluations[stage] = ready_ids, stored_ids.to_numpy().astype("S")

    if not keys.suite_run.input_keys:
        has_any_image = resolve_records(records, request_keys).image_rows != NONE
        work.images[image_ids[has_any_image]] = WorkStatus.DONE
        needs_image = ~has_any_image & can_generate

    is_queued = work.images[image_ids] == WorkStatus.QUEUED
    generation_ids = np.unique(image_ids[needs_image & in_scope & ~is_queued])
    work.images[generation_ids] = WorkStatus.QUEUED
    has_unstored = require_stored and pc.any(pc.invert(records["images"]["stored"])).as_py() is True
    return WorkPlan(generation_ids, evaluations, int(has_any_image.sum()), has_unstored)
