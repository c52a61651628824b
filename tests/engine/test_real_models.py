"""End-to-end runs on real components: Ray, diffusers, SmolVLM and RapidOCR."""

import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import tiif_ray
from tests.support.images import SMOLVLM
from tests.support.jobs import ROOT
from tiif_ray.config.yaml_reader import read_yaml
from tiif_ray.utils.images import decode_image

PIXEL_TOLERANCE = 1  # Of 255 levels, in float32.
PROBABILITY_TOLERANCE = 0.01
DEMO = ROOT / "tiif_ray/demo"


def run_sweep(directory, workers, batch_size):
    rows = [
        {
            "type": "shape+color",
            "short": f"a {thing}",
            "questions": [f"Is there a {thing}?", {"text": "Is there a dog?", "answer": "no"}],
        }
        for thing in ("red circle", "blue square", "yellow circle")
    ]
    rows.append(
        {
            "type": "text",
            "short": 'a sign with the text on it: "BOX"',
            "questions": ["Does the image say BOX?"],
            "targets": ["BOX"],
        }
    )
    directory.mkdir()
    (directory / "suite.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job = read_yaml(DEMO / "job.yaml")
    job["models"][0] |= {
        "checkpoints": str(DEMO / "checkpoints/step-10000"),
        "batch_size": batch_size,
    }
    job |= {
        "suite": str(directory / "suite.jsonl"),
        "judge": {"backend": "transformers", **SMOLVLM},
        "resources": {"gpus": 0, "generators": workers},
    }
    results = tiif_ray.evaluate(job, out=directory / "out")
    [suite_results] = results.suites
    table = suite_results.read_item_results(suite_results.models[0])
    images = [
        decode_image(suite_results.read_image(name).data) for name in table["image"].to_pylist()
    ]
    [scores] = results.scores["models"].values()
    return scores, np.array(images, int), np.concatenate(table["p_yes"].to_pylist())


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory, ray_cluster):
    return run_sweep(tmp_path_factory.mktemp("real") / "one", workers=1, batch_size=4)


def test_trained_model_scores_100_percent_on_easy_prompts(reference_run):
    scores, _, _ = reference_run
    assert scores["overall"] == {"short": 1.0}
    assert scores["ocr"]["gned"] == {"short": 0.0} and scores["ocr"]["recall"] == {"short": 1.0}


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "batch_size"), [(2, 3), (3, 1)])
def test_worker_count_and_batch_size_change_no_result(tmp_path, reference_run, workers, batch_size):
    scores, pixels, p_yes = run_sweep(tmp_path / "many", workers, batch_size)
    assert scores["types"] == reference_run[0]["types"]
    assert np.abs(pixels - reference_run[1]).max() <= PIXEL_TOLERANCE
    assert np.abs(p_yes - reference_run[2]).max() <= PROBABILITY_TOLERANCE


@pytest.mark.slow
def test_demo_runs_from_wheel_and_last_checkpoint_wins(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    weights = (tmp_path / "site/tiif_ray/demo/checkpoints").rglob("*.*")
    assert 1e6 < sum(path.stat().st_size for path in weights) < 5e6

    # PYTHONPATH takes precedence over the checkout's editable install.
    options = {"cwd": tmp_path, "capture_output": True, "text": True}
    options["env"] = os.environ | {
        "PYTHONPATH": str(tmp_path / "site"),
        "RAY_OVERRIDE_RESOURCES": "{}",
    }
    location = subprocess.run(
        [sys.executable, "-c", "import tiif_ray; print(tiif_ray.__file__)"], **options
    )
    assert str(tmp_path) in location.stdout
    demo = subprocess.run(
        [sys.executable, "-m", "tiif_ray", "demo", "--out", "demo-run", "--json"], **options
    )
    assert demo.returncode == 0, demo.stderr
    early, _, late = json.loads(demo.stdout)["models"].values()
    assert all(late["overall"][n] - early["overall"][n] >= 0.1 for n in ("short", "long"))
    assert late["ocr"]["recall"]["short"] > early["ocr"]["recall"]["short"]

    rerun = subprocess.run(
        [sys.executable, "-m", "tiif_ray", "run", "demo-run/job.yaml", "--json"], **options
    )
    assert json.loads(rerun.stdout)["work"] == {"generated": 0, "judged": 0, "reused": 48}
