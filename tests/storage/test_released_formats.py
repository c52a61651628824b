"""Run directories written by earlier releases. Never regenerate one: add one for a new format."""

import json
import shutil
from pathlib import Path

import pytest

import tiif_ray
from tiif_ray.config.yaml_reader import parse_yaml
from tiif_ray.storage.run_directory import FORMAT
from tiif_ray.utils.images import decode_image


@pytest.fixture(params=range(1, FORMAT + 1), ids="format-{}".format)
def directory(request, tmp_path):
    return shutil.copytree(Path(__file__).parent / f"format-{request.param}", tmp_path / "run")


def test_released_directory_opens_with_equal_scores(directory, cli):
    expected = json.loads((directory / "scores.json").read_text())["models"]
    results = tiif_ray.load_results(directory)
    assert results.complete and list(results.scores["models"]) == list(expected)
    for name, model in expected.items():
        for key in ("images", "overall", "types", "ocr"):
            assert results.scores["models"][name][key] == model[key]
    [suite] = results.suites
    for model in suite.models:
        for image_id in suite.read_item_results(model)["image"].to_pylist():
            assert decode_image(suite.read_image(image_id).data).size == (64, 64)
    assert cli("status", directory).code == 0
    assert cli("report", directory).code == 0


@pytest.mark.slow
def test_released_directory_reruns_without_work(directory):
    """Cache keys are part of the format: if one changed, users would compute everything again."""
    expected = tiif_ray.load_results(directory).scores["models"]
    shutil.copytree(Path(tiif_ray.__file__).parent / "demo/checkpoints", directory / "checkpoints")
    job = parse_yaml((directory / "job.yaml").read_text(), "job.yaml")
    (directory / "job.yaml").write_text(json.dumps(job | {"resources": {"executor": "inline"}}))
    scores = tiif_ray.evaluate(directory / "job.yaml").scores
    assert (scores["work"]["generated"], scores["work"]["judged"]) == (0, 0)
    assert scores["models"] == expected
