"""Fault tolerance, on the inline executor."""

import errno
import os
import shutil
import signal
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest

import tiif_ray
from tests.engine.conftest import SECRET
from tests.support import fakes
from tests.support.jobs import get_type_scores, write_suite
from tiif_ray.executor.inline import InlineExecutor


def count_judged(job):
    return sum(event["size"] == fakes.IMAGE_SIZE for event in job.read_events("judge"))


@pytest.mark.parametrize("fault", ["RAISE", "NAN", "CRASH"])
def test_failing_prompts_fail_alone_on_every_run(create_job, run, fault):
    extra = [f"{fault} {n}" if n % 2 else f"fine {n}" for n in range(28)]
    job = create_job(skills=(0.9,), extra=extra[: 8 if fault == "CRASH" else None])
    failure_count = 4 if fault == "CRASH" else 14
    for _ in range(2):
        [model] = run(job.write_job(ocr=None), code=1).scores["models"].values()
        assert model["images"] == model["expected_images"] - failure_count
        assert get_type_scores(model)["numeracy"] == job.get_expected_scores(0.9)["numeracy"]
        assert model["overall"]["short"] is None and model["overall"]["long"] is not None
        assert job.read_status()["stages"]["generate"]["failed"] == failure_count


@pytest.mark.parametrize("content", ["corrupt", "crash"])
def test_failing_checkpoint_fails_alone(create_job, run, content):
    job = create_job(skills=(content, 0.9))
    failed, healthy = run(job.write_job(), code=1).scores["models"].values()
    assert failed["images"] == 0
    assert get_type_scores(healthy) == job.get_expected_scores(0.9)


def test_failed_model_hands_shared_work_to_its_duplicate(job, run, monkeypatch):
    run(job.write_job(subset=1, ocr=None))
    copy = job.directory / "copy"
    copy.write_text("0.9")
    duplicate = job.entry | {"name": "copy", "checkpoints": str(copy)}
    run(job.write_job(subset=1, ocr=None, models=[duplicate]))
    load = fakes.FakeGenerator.load

    def delete_and_load(self, checkpoint):
        copy.unlink(missing_ok=True)
        load(self, checkpoint)

    monkeypatch.setattr(fakes.FakeGenerator, "load", delete_and_load)
    outcome = run(job.write_job(ocr=None, models=[duplicate, job.entry]), code=None)
    assert get_type_scores(outcome.scores["models"]["p/step-2"]) == job.get_expected_scores(0.9)
    assert any('"copy' in failure for failure in job.read_status()["failures"])


def test_failure_log_has_traceback_and_context_but_no_secret(create_job, run, monkeypatch):
    monkeypatch.setenv("GENERATOR_API_KEY", SECRET)
    job = create_job(skills=(0.9,), extra=("RAISE it",))
    outcome = run(job.write_job(), code=1)
    [path] = job.out.glob("logs/*/failures-1.log")
    assert str(path) in outcome.err and str(path) in job.read_status()["failures"][0]
    for expected in ("p/step-1", "RAISE it", f"process: {os.getpid()}", "fakes.py", "ValueError"):
        assert expected in path.read_text()
    contents = [outcome.err.encode(), *(p.read_bytes() for p in job.out.rglob("*.*"))]
    assert not any(SECRET.encode() in data for data in contents)


def test_refusal_counts_as_wrong_and_is_cached(create_job, run):
    job = create_job(skills=(1.0,), prompts=1, extra=("REFUSE",))
    [model] = run(job.write_job()).scores["models"].values()
    assert model["complete"] and model["types"]["style"]["short"] == 0
    assert not job.read_events("ocr_start")  # No prompt has a text target.
    assert run(job.write_job()).scores["work"]["generated"] == 0


@pytest.mark.parametrize(
    ("fault", "resent_count"),
    [("ItemRejectedError", 0), ("InvalidReplyError", 130), ("RAISE", 390)],
)
def test_failing_images_do_not_disable_judge(create_job, run, fault, resent_count):
    extra = [(f"bad {n}", f"{fault} {n}?") for n in range(130)] + [f"good {n}" for n in range(30)]
    job = create_job(skills=(0.9,), prompts=0, extra=extra)
    assert run(job.write_job(), code=1).scores["work"]["judged"] == 30
    assert job.read_status()["stages"]["judge"]["failed"] == 130
    job.log.unlink()
    assert run(job.write_job(), code=1).scores["work"]["generated"] == 0
    assert count_judged(job) == resent_count


def test_judge_outage_disables_stage_and_keeps_images(create_job, run, monkeypatch):
    job, judge = create_job(skills=(0.5, 0.9), prompts=60), fakes.FakeJudge.judge

    def fail_after_first_verdicts(self, image, questions):
        if count_judged(job) > 4:
            raise ConnectionError("connection refused")
        return judge(self, image, questions)

    with monkeypatch.context() as patch:
        patch.setattr(fakes.FakeJudge, "judge", fail_after_first_verdicts)
        assert run(job.write_job(ocr=None), code=1).scores["work"]["generated"] == 240
    assert job.read_status()["stages"]["judge"]["failed"] < 120
    scores = run(job.write_job(ocr=None)).scores
    assert scores["work"]["generated"] == 0
    assert get_type_scores(scores["models"]["p/step-2"]) == job.get_expected_scores(0.9)


def test_judge_that_cannot_start_stops_job_after_three_attempts(job, run):
    run(job.write_job(ocr=None), "--set", "judge.options.dies=true", code=1)
    status = job.read_status()
    assert status["state"] == "stopped" and "no memory for the weights" in status["cause"]
    assert len(job.read_events("judge_start")) == 3


def test_always_yes_judge_stops_job_until_max_floor_is_raised(job, run):
    job.job["judge"]["options"]["always"] = True
    for _ in range(2):
        assert run(job.write_job(ocr=None), code=1).scores["work"]["judged"] == 0
    scores = run(job.write_job(ocr=None), "--set", "judge.max_floor=1").scores
    assert scores["controls"]["floor"] == 1
    run(job.write_job(ocr=None), code=1)  # Stored verdicts do not exempt it.


def test_always_yes_judge_of_second_suite_stops_job(job, run):
    write_suite(job.directory / "second.jsonl")
    judge = {"backend": "tests.support.fakes:FakeJudge", "options": {"always": True}}
    suites = ["suite.jsonl", {"suite": "second.jsonl", "judge": judge}]
    scores = run(job.write_job(suite=suites, ocr=None), code=1).scores
    assert job.read_status()["state"] == "stopped"
    assert scores["suites"]["second"]["models"]["p/step-1"]["overall"]["short"] is None


def test_sanity_check_restores_deleted_control_images(job, run):
    run(job.write_job(ocr=None, keep_images=False))
    shutil.rmtree(job.out / "images")
    job.job["judge"]["options"]["always"] = True
    assert run(job.write_job(ocr=None), code=1).scores["controls"]["floor"] == 1


def test_sanity_checks_report_always_no_judge_and_empty_ocr(job, run):
    job.job["judge"]["options"]["always"] = False
    outcome = run(job.write_job(ocr={"backend": "tests.support.fakes:EmptyOcr"}))
    assert outcome.scores["controls"] == {"floor": 0, "says_yes": False, "ocr_reads": False}


def test_evaluate_saves_work_and_raises_keyboard_interrupt(job, monkeypatch):
    generate = fakes.FakeGenerator.generate

    def interrupt_third_batch(self, *arguments):
        if job.count_generated() == 8:
            raise KeyboardInterrupt
        return generate(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fakes.FakeGenerator, "generate", interrupt_third_batch)
        tiif_ray.evaluate(job.write_job())
    assert job.read_status()["state"] == "stopped"
    assert tiif_ray.evaluate(job.write_job()).scores["work"]["generated"] == 24 - 8


def test_evaluate_raises_interrupt_while_the_judge_is_loading(job, monkeypatch):
    may_finish, is_closed = threading.Event(), threading.Event()

    def interrupt_and_block(self, **options):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        may_finish.wait(30)

    monkeypatch.setattr("tiif_ray.executor.inline.CLOSE_TIMEOUT_S", 0.05)
    monkeypatch.setattr(fakes.FakeJudge, "__init__", interrupt_and_block)
    monkeypatch.setattr(fakes.FakeJudge, "close", lambda self: is_closed.set(), raising=False)
    with pytest.raises(KeyboardInterrupt):
        tiif_ray.evaluate(job.write_job(ocr=None))
    assert job.read_status()["cause"] == "Stopped by SIGINT."
    may_finish.set()
    assert is_closed.wait(30)


def test_error_without_a_message_still_stops_the_job(job, cli, monkeypatch):
    monkeypatch.setattr(InlineExecutor, "poll", Mock(side_effect=TimeoutError))
    outcome = cli("run", job.write_job())
    assert outcome.code == 1 and "TimeoutError" in outcome.err
    assert job.read_status()["state"] == "stopped"


@pytest.mark.parametrize("name", ["tiif-ray.json", "jobs", "records", "images", "report.html"])
def test_full_disk_exits_1(job, cli, monkeypatch, real_writes, name):
    replace = os.replace

    def fail_for_name(source, target, **options):
        if name in Path(target).parts:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target, **options)

    monkeypatch.setattr(os, "replace", fail_for_name)
    outcome = cli("run", job.write_job(resources={"storage_wait": 0}))
    assert outcome.code == 1 and os.strerror(errno.ENOSPC) in outcome.err
