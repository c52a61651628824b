"""`--watch`, on the inline executor. Each scenario advances when the engine is idle."""

import os
import time
from functools import partial

import pytest

import tiif_ray
from tests.support.jobs import get_type_scores, requires_byte_paths, wait_until
from tiif_ray.config import checkpoint_discovery
from tiif_ray.config.loader import load_job
from tiif_ray.engine import sweep
from tiif_ray.engine.engine import EvalEngine
from tiif_ray.engine.model_resolver import ModelResolver
from tiif_ray.errors import InputError
from tiif_ray.executor.inline import InlineExecutor
from tiif_ray.executor.protocol import GenerationRequest
from tiif_ray.utils.filesystem import list_directory

WATCH = {"every": 0.001, "settle": 0}


class ScriptedExecutor(InlineExecutor):
    """Runs the next action after each few idle polls, then ends the watch as Ctrl-C does."""

    def __init__(self, job, actions, cold_start_seconds):
        super().__init__(job)
        self.actions, self.idle_count = iter(actions), 0
        self.cold_start_seconds = cold_start_seconds
        self.idle_timeouts, self.expected_counts = [], []

    def scale_workers(self, scheduler, idle_timeout_s):
        for pool in scheduler.pools.values():
            pool.cold_start_seconds = self.cold_start_seconds
        self.idle_timeouts.append(idle_timeout_s)
        super().scale_workers(scheduler, idle_timeout_s)

    def submit(self, call):
        self.idle_count = 0
        if isinstance(call.request, GenerationRequest):
            self.expected_counts.append(call.request.expected_count)
        super().submit(call)

    def poll(self, timeout):
        events = super().poll(0.002)
        self.idle_count = 0 if events else self.idle_count + 1
        if self.idle_count == 5:
            self.idle_count, action = 0, next(self.actions, None)
            if action is None:
                raise KeyboardInterrupt
            action()
        return events


@pytest.fixture
def watch(monkeypatch):
    monkeypatch.setattr("tiif_ray.engine.core.TICK_INTERVAL_S", 0)

    def run_watch(job, actions=(), cold_start_seconds=0, **changes):
        config, origin = load_job(job.write_job(**{"watch": WATCH, "ocr": None, **changes}))
        executor = ScriptedExecutor(config, actions, cold_start_seconds)
        summary = EvalEngine(config, origin, watch=True).run(executor=executor)
        assert summary.is_complete and not summary.stop_cause
        return executor, tiif_ray.load_results(job.out).scores

    return run_watch


def test_watch_evaluates_new_checkpoints_newest_first_and_keeps_rotated_ones(create_job, watch):
    job = create_job(skills=(), prompts=2)
    actions = [
        lambda: [job.get_checkpoint(step).write_text(f"0.{step}") for step in (1, 2, 3)],
        lambda: job.get_checkpoint(1).unlink(),
        lambda: job.get_checkpoint(2).write_text("0.95"),
    ]
    _, scores = watch(job, actions, baseline="p/step-3")
    loads = [event["checkpoint"] for event in job.read_events("load")]
    assert loads == ["step-3", "step-2", "step-1", "step-2"]
    assert list(scores["models"]) == ["p/step-1", "p/step-2", "p/step-3"]
    assert get_type_scores(scores["models"]["p/step-2"]) == job.get_expected_scores(0.95)


def test_watch_skips_checkpoint_that_has_not_settled(job, watch):
    watch(job, watch={"every": 0.001, "settle": 3600})
    assert not job.log.exists()


def test_watch_retries_checkpoint_after_transient_error(job, watch, monkeypatch):
    resolve_task, errors = ModelResolver.resolve_task, [OSError("stale file handle")]

    def fail_once(self, suite_run, variant):
        if variant.step == 3 and errors:
            raise errors.pop()
        return resolve_task(self, suite_run, variant)

    monkeypatch.setattr(ModelResolver, "resolve_task", fail_once)
    _, scores = watch(job, [lambda: job.get_checkpoint(3).write_text("0.5")])
    assert not errors and scores["models"]["p/step-3"]["complete"]


@pytest.mark.parametrize(
    ("suffix", "cause"),
    [
        ("best", "step_pattern finds no number"),
        pytest.param(os.fsdecode(b"4-caf\xe9"), "not valid UTF-8", marks=requires_byte_paths),
    ],
    ids=["step_pattern", "encoding"],
)
def test_watch_continues_past_checkpoint_with_invalid_name(job, watch, caplog, suffix, cause):
    job.entry["step_pattern"] = r"step-(\d+)"
    actions = [
        lambda: job.get_checkpoint(suffix).write_text("0.7"),
        lambda: job.get_checkpoint(3).write_text("0.5"),
    ]
    _, scores = watch(job, actions)
    assert list(scores["models"]) == ["p/step-1", "p/step-2", "p/step-3"]
    assert caplog.text.count(cause) == 1
    with pytest.raises(InputError, match=cause):
        watch(job)


def test_watch_continues_while_another_entry_cannot_be_listed(job, watch, monkeypatch):
    other_directory = job.directory / "other"
    other_entry = job.entry | {"name": "q", "checkpoints": "other/step-*"}

    def list_or_fail(path):
        if path == str(other_directory):
            raise OSError("stale file handle")
        return list_directory(path)

    actions = [
        lambda: monkeypatch.setattr(checkpoint_discovery, "list_directory", list_or_fail),
        lambda: job.get_checkpoint(3).write_text("0.5"),
    ]
    _, scores = watch(job, actions, models=[other_entry, job.entry])
    assert scores["models"]["p/step-3"]["complete"]


@pytest.mark.parametrize("retained_count", [2, 3])
def test_watch_counts_rotated_checkpoints_for_every(create_job, watch, retained_count):
    job = create_job(skills=(), prompts=2)
    job.entry["every"] = 3

    def save_checkpoint(step):
        job.get_checkpoint(step - retained_count).unlink(missing_ok=True)
        job.get_checkpoint(step).write_text(f"0.{step}")

    _, scores = watch(job, [partial(save_checkpoint, step) for step in range(1, 8)])
    assert list(scores["models"]) == ["p/step-3", "p/step-6"]


def test_watch_ranks_checkpoint_once_after_a_label_collision_renames_it(job, watch):
    job.entry["checkpoints"] = ["ckpt/step-*", "other/step-*"]
    (job.directory / "other").mkdir()
    _, scores = watch(job, [lambda: (job.directory / "other/step-1").write_text("0.5")])
    assert scores["models"].keys() == {"p/ckpt/step-1", "p/ckpt/step-2", "p/other/step-1"}


def test_watch_does_not_reuse_the_label_of_a_rotated_checkpoint(job, watch):
    job.entry["checkpoints"] = ["ckpt/step-*", "other/step-*"]
    (job.directory / "other").mkdir()
    actions = [
        job.get_checkpoint(1).unlink,
        lambda: (job.directory / "other/step-1").write_text("1"),
    ]
    models = watch(job, actions)[1]["models"]
    assert get_type_scores(models["p/step-1"]) == job.get_expected_scores(0.2)
    assert get_type_scores(models["p/other/step-1"]) == job.get_expected_scores(1)


@pytest.mark.parametrize(("interval", "keeps_workers"), [(120, True), (3600, False)])
def test_watch_keeps_workers_if_next_checkpoint_is_due_soon(job, watch, interval, keeps_workers):
    os.utime(job.get_checkpoint(1), (time.time() - interval,) * 2)
    executor, _ = watch(job, cold_start_seconds=60, watch=WATCH | {"hours": 10})
    expected_timeout = 3 * 60 if keeps_workers else sweep.IDLE_TIMEOUT_S
    assert executor.idle_timeouts[-1] == pytest.approx(expected_timeout, abs=1)
    assert min(executor.expected_counts) >= 12 * (10 * 3600 // interval - 1)


def test_watch_ends_at_time_limit(job):
    results = tiif_ray.evaluate(job.write_job(watch=WATCH | {"hours": 1e-9}), watch=True)
    assert results.complete and len(results.scores["ranking"]) == 2


def test_totals_are_cached_while_the_watch_is_idle(job):
    def wait_for_totals():
        wait_until(lambda: len(list(job.out.glob("cache/*-*"))) == 2)

    config, origin = load_job(job.write_job(watch=WATCH))
    finished_tasks = []

    def wait_for_models():
        while len(finished_tasks) < 2:
            yield lambda: None
        yield wait_for_totals

    engine = EvalEngine(config, origin, watch=True)
    assert engine.run(
        finished_tasks.append, ScriptedExecutor(config, wait_for_models(), 0)
    ).is_complete
    assert len(list(job.out.glob("cache/*-*"))) == 2
