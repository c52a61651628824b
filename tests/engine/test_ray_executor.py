"""What only real Ray actors show: GPU assignment, crashes, timeouts, names, metrics and logs."""

import threading

import pytest

import tiif_ray
from tests.engine.conftest import SECRET
from tests.support.jobs import JobFixture, get_type_scores, wait_until

pytestmark = pytest.mark.usefixtures("ray_cluster")


def test_grid_loads_each_checkpoint_once_per_gpu(tmp_path, run):
    job = JobFixture(tmp_path, skills=(0.2, 0.5), delay=0.1)
    job.entry["grid"] = {"boost": [0, 0.3]}
    scores = run(job.write_job(resources={}, baseline="p/step-1/boost=0", ocr=None)).scores
    assert get_type_scores(scores["models"]["p/step-2/boost=0.3"]) == job.get_expected_scores(0.8)
    assert sorted(event["gpus"] for event in job.read_events("generator_start")) == ["0", "1"]
    loads = [(event["pid"], event["checkpoint"]) for event in job.read_events("load")]
    assert len(loads) == len(set(loads))
    pools = [path.stem.partition("-")[0] for path in job.out.glob("logs/*/workers/*.log")]
    assert pools.count("generate") == 2 and "judge" in pools


@pytest.mark.slow
@pytest.mark.parametrize(("judge_gb", "judge_start_count"), [(20, 1), (60, 2)])
def test_judge_is_colocated_or_time_shared_on_one_gpu(tmp_path, run, judge_gb, judge_start_count):
    job = JobFixture(tmp_path, skills=(0.6,), delay=0.05)
    job.entry["memory_gb"], job.job["judge"]["memory_gb"] = 40, judge_gb
    scores = run(job.write_job(resources={"gpus": 1, "gpu_memory_gb": 80}, ocr=None)).scores
    assert get_type_scores(scores["models"]["p/step-1"]) == job.get_expected_scores(0.6)
    starts = job.read_events("generator_start") + job.read_events("judge_start")
    assert {event["gpus"] for event in starts} in ({"0"}, {"1"})
    # When time-shared, the judge runs its sanity check, stops, and starts again.
    assert len(job.read_events("judge_start")) == judge_start_count


@pytest.mark.slow
def test_large_judge_is_sharded_or_rejected(tmp_path, run, cli):
    job, resources = JobFixture(tmp_path), {"gpu_memory_gb": 80}
    job.job["judge"]["memory_gb"] = 400
    assert cli("run", job.write_job(resources=resources, ocr=None)).code == 2
    assert not job.log.exists()
    job.job["judge"]["memory_gb"] = 140
    run(job.write_job(resources=resources, ocr=None))
    device_ids = {frozenset(event["gpus"].split(",")) for event in job.read_events("judge_start")}
    assert device_ids == {frozenset("01")}


@pytest.mark.slow
def test_crashing_prompt_fails_alone_and_worker_output_is_stored(tmp_path, run):
    job = JobFixture(tmp_path, skills=(0.9,), prompts=2, extra=("CRASH", "RAISE", "fine"))
    outcome = run(job.write_job(ocr=None), code=1)
    [model] = outcome.scores["models"].values()
    assert model["images"] == model["expected_images"] - 2
    paths = [p for p in job.out.glob("logs/*/workers/*") if "before the crash" in p.read_text()]
    assert paths and all(str(path) in outcome.err for path in paths)
    assert not any(SECRET in path.read_text() for path in job.out.glob("logs/**/*.log"))


@pytest.mark.slow
def test_hung_worker_is_replaced(tmp_path, run, monkeypatch):
    monkeypatch.setattr("tiif_ray.scheduler.scheduler.MIN_HANG_TIMEOUT_S", 2)
    monkeypatch.setattr("tiif_ray.scheduler.scheduler.HANG_TIMEOUT_FACTOR", 0)
    job = JobFixture(tmp_path, skills=(0.9,), prompts=4, extra=("HANG",))
    assert run(job.write_job(ocr=None)).scores["complete"]
    assert len(job.read_events("generator_start")) >= 2


@pytest.mark.slow
def test_judge_that_hangs_while_loading_gets_two_attempts(tmp_path, run):
    job = JobFixture(tmp_path, skills=(0.9,))
    run(job.write_job(), "--only", "generate")
    job.job["judge"]["options"]["load_delay"] = 600
    run(job.write_job(ocr=None, resources={"gpus": 0, "timeout": 5}), code=1)
    status = job.read_status()
    assert len(status["failures"]) == 1 and "FakeJudge" in status["cause"]


@pytest.mark.slow
def test_watch_names_actors_reports_blocker_and_releases_gpus(tmp_path, monkeypatch):
    import ray

    monkeypatch.setattr("tiif_ray.engine.sweep.WATCH_COLD_STARTS", 0)
    monkeypatch.setattr("tiif_ray.engine.sweep.IDLE_TIMEOUT_S", 1)
    has_expired = threading.Event()
    expiry = property(lambda _: has_expired.is_set())
    monkeypatch.setattr("tiif_ray.engine.checkpoint_watcher.CheckpointWatcher.has_expired", expiry)
    job = JobFixture(tmp_path, skills=(0.5,), prompts=2)
    job_file = job.write_job(watch={"every": 0.2, "settle": 0}, resources={"gpus": 1}, ocr=None)
    thread = threading.Thread(target=tiif_ray.evaluate, args=(job_file,), kwargs={"watch": True})
    thread.start()
    try:
        wait_until(lambda: any("/judge-" in name for name in ray.util.list_named_actors()))
        wait_until(job.count_generated)
        wait_until(lambda: ray.available_resources().get("GPU") == 2)
        stages = job.read_status()["stages"]
        assert stages["generate"]["waiting_for"] == "a new checkpoint"
    finally:
        has_expired.set()
        thread.join()
    assert job.read_status()["state"] == "finished"
