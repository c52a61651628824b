import asyncio
import importlib.util
import json

import numpy as np
import pytest
from PIL import Image

import tiif_ray
from tests.support.jobs import ROOT

JUDGE = {"backend": "tests.in_process.plugins:ColorJudge", "device": "cpu"}
DEMO_MODEL = str(ROOT / "tiif_ray/demo/checkpoints/step-10000")


def load_example(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / f"examples/{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def suite(tmp_path):
    (tmp_path / "suite.jsonl").write_text(
        json.dumps({"prompt": "A red circle", "questions": ["red?"]})
    )
    return str(tmp_path / "suite.jsonl")


@pytest.fixture
def rewards(suite, monkeypatch):
    monkeypatch.setenv("REWARD_JUDGE", json.dumps(JUDGE))
    monkeypatch.setenv("REWARD_SUITE", suite)
    module = load_example("rewards")
    yield module
    module.get_judge().close()


@pytest.mark.filterwarnings("ignore::tiif_ray.SuiteOverlapWarning")
def test_flow_grpo_reward_gives_a_failed_image_its_groups_mean(rewards):
    images = np.stack([np.full((3, 8, 8), level) for level in (0.2, np.nan, 1.0)])
    scores, details = rewards.tiif_score("cpu")(images, ["A red circle"] * 3, [{}] * 3)
    assert (scores, details) == (pytest.approx([0.2, 0.6, 1]), {})


@pytest.mark.filterwarnings("ignore::tiif_ray.SuiteOverlapWarning")
def test_verl_reward_scores_one_uint8_image(rewards):
    image = np.full((3, 8, 8), 51, np.uint8)
    call = rewards.compute_score(solution_image=image, ground_truth="A red circle", extra_info={})
    assert asyncio.run(call) == {"score": pytest.approx(0.2)}


@pytest.mark.slow
def test_best_of_n_saves_the_image_with_the_highest_score(tmp_path):
    example = load_example("best_of_n")
    images = [Image.new("RGB", (8, 8), (level, 0, 0)) for level in (150, 250, 10)]
    with tiif_ray.Judge(JUDGE) as judge:
        assert example.select_best(judge, [tmp_path, *images], "p", ["red?"])[0] is images[1]
    options = [
        "--count=2",
        "--steps=2",
        f"--judge={json.dumps(JUDGE)}",
        f"--out={tmp_path}/best.png",
    ]
    example.main([DEMO_MODEL, "A red circle", *options])
    assert Image.open(tmp_path / "best.png").size == (64, 64)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tiif_ray.SuiteOverlapWarning")
def test_validation_in_an_accelerate_loop_does_not_change_training(suite, tmp_path):
    example = load_example("train_with_validation")
    options = [
        DEMO_MODEL,
        suite,
        "--steps=3",
        f"--judge={json.dumps(JUDGE)}",
        f"--out={tmp_path}/out",
    ]
    losses = example.main([*options, "--validate-every=100"])
    assert example.main([*options, "--validate-every=1"]) == losses
    models = tiif_ray.load_results(tmp_path / "out").scores["models"]
    assert sorted(model["step"] for model in models.values()) == [1, 2, 3]
