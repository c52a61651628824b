import json
import logging
import sys
import threading
from unittest.mock import Mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.factories import create_random_model, create_suite, create_suite_results
from tiif_ray import Results
from tiif_ray.config.tracking import TrackingConfig
from tiif_ray.report import trackers
from tiif_ray.report.trackers import Trackers

STEPS = (300, 100, 400, 200)
TAG = "made by a judge (per-question)/overall/short"
SWEEP = create_suite_results(
    create_suite({"numeracy": 4, "style": 4}),
    {f"sana/step-{step}": create_random_model(step / 500) for step in STEPS}
    | {"failed": lambda item: {}},
    infos={f"sana/step-{n}": {"entry": "sana", "step": n, "axes": {"cfg": 3}} for n in STEPS},
)
MODELS = Results([SWEEP]).scores["models"]
CURVE = [(n, pytest.approx(MODELS[f"sana/step-{n}"]["overall"]["short"])) for n in sorted(STEPS)]


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tiif_ray"), "propagate", True)
    return lambda: [r.getMessage() for r in caplog.records if r.name == trackers.__name__]


def log_models(models, **config):
    tracker_set = Trackers(TrackingConfig(**config), "a run")
    for model in models:
        tracker_set.log(SWEEP, model)
    tracker_set.close()


def read_curve(directory):
    (series,) = directory.iterdir()
    assert series.name == "sana,cfg=3"
    return [
        (event.step, event.value) for event in EventAccumulator(str(series)).Reload().Scalars(TAG)
    ]


def test_tensorboard_merges_jobs_into_one_sorted_curve(tmp_path, warnings):
    log_models(SWEEP.models[:3], tensorboard=tmp_path)
    log_models(SWEEP.models[2:], tensorboard=tmp_path)
    assert (read_curve(tmp_path), warnings()) == (CURVE, [])


@pytest.mark.slow
def test_wandb_logs_scores_by_training_step(tmp_path, monkeypatch, warnings):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    import wandb

    training_run = wandb.init(mode="offline", dir=tmp_path / "own", config={"console": "off"})
    log_models(SWEEP.models, wandb={"project": "evals", "mode": "offline", "dir": tmp_path})
    assert wandb.run is training_run  # The training program's run is untouched.
    training_run.finish()
    wandb.teardown()
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    rows = sorted((row["training_step"], row[f"{TAG}/sana,cfg=3"]) for row in read_history(file))
    assert (rows, warnings()) == (CURVE, [])


def read_history(file):
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset = file.read_bytes(), 7  # A LevelDB log, of one block: a header, then records.
    while offset < len(data):
        size = int.from_bytes(data[offset + 4 : offset + 6], "little")
        record, offset = Record.FromString(data[offset + 7 : offset + 7 + size]), offset + 7 + size
        if items := record.history.item:
            yield {i.key or "/".join(i.nested_key): json.loads(i.value_json) for i in items}


def test_hung_tracker_blocks_neither_job_nor_other_tracker(tmp_path, monkeypatch, warnings):
    release, slow_backend = threading.Event(), Mock()
    monkeypatch.setattr(trackers, "_WandbBackend", lambda *_: release.wait() and slow_backend)
    monkeypatch.setattr(trackers, "TRACKER_SHUTDOWN_TIMEOUT_S", 0)
    log_models(SWEEP.models, tensorboard=tmp_path, wandb="evals")
    assert any("wandb" in warning for warning in warnings())
    join_thread("tensorboard")
    assert read_curve(tmp_path) == CURVE
    release.set()
    join_thread("wandb")
    assert slow_backend.write.call_count == len(STEPS)


def join_thread(name):
    for thread in threading.enumerate():
        if thread.name == name:
            thread.join()


def test_failing_tracker_logs_one_warning(tmp_path, monkeypatch, warnings):
    monkeypatch.setitem(sys.modules, "wandb", None)
    (tmp_path / "file").touch()
    log_models(SWEEP.models, tensorboard=tmp_path / "file", wandb="evals")
    write_warning, import_warning = sorted(warnings())
    assert "tensorboard" in write_warning and "install tiif-ray[wandb]" in import_warning
