"""Run each judge and OCR engine on control images before it evaluates benchmark items."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from tiif_ray.engine.pool_registry import PoolRegistry
from tiif_ray.engine.stage import Stage, StageState
from tiif_ray.engine.suite_run import SuiteRun
from tiif_ray.engine.work_index import ItemKeys, WorkItem
from tiif_ray.errors import CorruptImageError
from tiif_ray.scheduler.queues import Batch
from tiif_ray.storage import controls, schemas
from tiif_ray.storage.collector import WriteBuffer
from tiif_ray.storage.record_index import NONE, resolve_records, take_rows
from tiif_ray.storage.run_directory import RunDirectory
from tiif_ray.storage.segments import CONTROLS
from tiif_ray.utils.images import encode_image


@dataclass(eq=False)
class SanityCheck:
    stage: Stage
    suite_run: SuiteRun
    keys: ItemKeys
    """The control items."""
    is_health_check: bool
    """It only tests whether the stage still responds, after many failures."""
    pending_rows: set[int] = field(default_factory=set)
    invalid_replies: list[str] = field(default_factory=list)


class SanityCheckRunner:
    """Keeps a stage CHECKING while any of its checks is pending."""

    def __init__(
        self, pools: PoolRegistry, run_directory: RunDirectory, write_buffer: WriteBuffer
    ) -> None:
        self._pools, self._run_directory, self._write_buffer = pools, run_directory, write_buffer
        self._ids = itertools.count(-1, -1)
        self._checked_suite_runs: set[SuiteRun] = set()
        self._checks: dict[int, SanityCheck] = {}

    def get_check(self, batch: Batch) -> SanityCheck:
        return self._checks[batch.task_id]

    def get_items(self, batch: Batch) -> list[WorkItem]:
        return [WorkItem(self.get_check(batch).keys, row) for row in batch.rows.tolist()]

    def start_checks(self, suite_run: SuiteRun) -> None:
        """Check each stage of a suite once, from stored results where there are any."""
        if suite_run not in self._checked_suite_runs:
            self._checked_suite_runs.add(suite_run)
            for stage in suite_run.input_keys:
                if stage.info.table == "ratings":
                    self._update_stage(stage)
                elif stage.state is not StageState.DISABLED:
                    self._start_check(suite_run, stage, is_health_check=False)

    def start_health_check(self, suite_run: SuiteRun, stage: Stage) -> None:
        self._start_check(suite_run, stage, is_health_check=True)

    def finish_items(
        self, batch: Batch, rows: Iterable[schemas.Row] = (), invalid_reply: str | None = None
    ) -> None:
        check = self.get_check(batch)
        for row in rows:
            self._write_buffer.append(CONTROLS, row)
        if invalid_reply:
            check.invalid_replies.append(invalid_reply)
        check.pending_rows -= set(batch.rows.tolist())
        if not check.pending_rows:
            self._write_buffer.pending.groups_to_compact.add(CONTROLS)
            self._write_buffer.flush()
            self._finish_check(self._checks.pop(batch.task_id))

    def _start_check(self, suite_run: SuiteRun, stage: Stage, *, is_health_check: bool) -> None:
        items = controls.create_control_items(suite_run.items.suite)
        keys = ItemKeys(SuiteRun(items, items.suite, {stage.info: stage}))
        input_keys = keys.suite_run.input_keys[stage]
        check = SanityCheck(stage, suite_run, keys, is_health_check)
        rows = np.flatnonzero(input_keys.is_valid().to_numpy(zero_copy_only=False))
        if is_health_check:
            rows = rows[-1:]
        else:
            records = self._run_directory.segments.read(CONTROLS)
            resolved = resolve_records(records, keys.request_keys, stage.info, input_keys)
            rows = rows[((resolved.result_rows == NONE) & ~resolved.rejected_mask)[rows]]
        if not len(rows):
            self._finish_check(check)
            return
        check.pending_rows = set(rows.tolist())
        batch = Batch(next(self._ids), rows, self._store_control_images(keys, rows))
        self._checks[batch.task_id] = check
        self._pools.scheduler.enqueue_evaluation(self._pools.get_evaluator_pool(stage), batch)
        self._update_stage(stage)

    def _finish_check(self, check: SanityCheck) -> None:
        """Raises FatalError if the stage's results would be meaningless."""
        if not check.is_health_check and check.stage.state is not StageState.DISABLED:
            controls.validate_sanity_checks(
                self._run_directory.segments.read(CONTROLS),
                check.suite_run.items.suite,
                check.stage.info,
                check.suite_run.max_floor,
                check.invalid_replies,
            )
        self._update_stage(check.stage)

    def _update_stage(self, stage: Stage) -> None:
        is_checking = any(check.stage is stage for check in self._checks.values())
        stage.set_state(StageState.CHECKING if is_checking else StageState.READY)
        if stage.pool:
            self._pools.scheduler.wake_pool(stage.pool)

    def _store_control_images(self, keys: ItemKeys, rows: np.ndarray) -> np.ndarray:
        """Return the image id of each row. Stored images are reused: results refer to them."""
        self._write_buffer.flush()
        records = self._run_directory.segments.read(CONTROLS)
        stored_rows = resolve_records(records, keys.request_keys).image_rows
        stored_ids = take_rows(records["images"]["image"], stored_rows).to_pylist()
        items = [WorkItem(keys, row) for row in rows.tolist()]
        image_ids = {
            prompt: self._store_control_image(item, stored_ids[item.row])
            for prompt, item in {item.prompt: item for item in items}.items()
        }
        return np.array([image_ids[item.prompt] for item in items], "S")

    def _store_control_image(self, item: WorkItem, stored_id: str | None) -> str:
        if stored_id:
            try:
                return self._run_directory.read_image(stored_id).id
            except CorruptImageError:
                self._write_buffer.append(CONTROLS, schemas.build_retraction_row(stored_id))
        image = encode_image(controls.render_control_image(item.prompt))
        self._run_directory.put_image(image)
        row = schemas.build_image_row(item.request_key, image.id, stored=True)
        self._write_buffer.append(CONTROLS, row)
        return image.id
