import asyncio
import os
import signal
import sys
import threading
import time

import pytest

import tiif_ray
from tests.support import fakes
from tests.support.jobs import get_type_scores, wait_until
from tiif_ray import api
from tiif_ray.config.loader import load_job
from tiif_ray.engine.engine import EvalEngine
from tiif_ray.engine.task import LiveModel
from tiif_ray.generators.runner import GeneratorRunner
from tiif_ray.records import Picture


def get_process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return dict(os.environ), list(sys.path), handlers


def test_inline_executor_leaves_process_state_unchanged(job, monkeypatch):
    states, render_image = [], fakes.render_image

    def record_state(*arguments):
        states.append(get_process_state())
        return render_image(*arguments)

    async def evaluate_under_running_loop():
        expected = get_process_state()
        assert tiif_ray.evaluate(job.write_job()).complete
        assert [*states, get_process_state()] == [expected] * 25

    monkeypatch.setattr(fakes, "render_image", record_state)
    asyncio.run(evaluate_under_running_loop())
    assert {event["pid"] for event in job.read_events("judge")} == {os.getpid()}


def test_live_model_runs_on_calling_thread_and_is_never_cached(job):
    threads = set()

    def evaluate_live_model(skill):
        def generate(prompts, seeds):
            threads.add(threading.current_thread())
            return [Picture(fakes.render_image(seed, skill)) for seed in seeds]

        engine = EvalEngine(*load_job(job.write_job()), live_model=LiveModel("p", 5, generate))
        return api.run_engine(engine).results.scores["models"]["p/step-5"]

    for skill in (0.2, 0.9):
        assert get_type_scores(evaluate_live_model(skill)) == job.get_expected_scores(skill)
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize(("batch_size", "expected_size"), [(None, 16), (4, 4)])
def test_preferred_batch_size_applies_unless_job_sets_one(
    create_job, monkeypatch, batch_size, expected_size
):
    job = create_job(prompts=20)
    job.entry["batch_size"] = batch_size
    monkeypatch.setattr(GeneratorRunner, "get_preferred_batch_size", lambda _: 16)
    tiif_ray.evaluate(job.write_job())
    assert max(event["count"] for event in job.read_events("generate")) == expected_size


def test_heartbeat_continues_during_long_inline_call(job, monkeypatch):
    load = fakes.FakeGenerator.load

    def wait_for_heartbeat(self, checkpoint):
        start_time = time.time()
        wait_until(lambda: job.read_status()["updated"] > start_time, timeout=30)
        load(self, checkpoint)

    monkeypatch.setattr("tiif_ray.engine.progress.HEARTBEAT_TIMEOUT_S", 0.1)
    monkeypatch.setattr(fakes.FakeGenerator, "load", wait_for_heartbeat)
    assert tiif_ray.evaluate(job.write_job()).complete
    assert job.read_status()["state"] == "finished"
