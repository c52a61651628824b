import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tiif_ray
from tests.in_process.plugins import generate_colors
from tests.support.jobs import ROOT
from tiif_ray import InputError, Judge, evaluate_model

JUDGE = {"backend": "tests.in_process.plugins:ColorJudge", "device": "cpu"}
DEMO_MODEL = ROOT / "tiif_ray/demo/checkpoints/step-10000"


@pytest.fixture
def suite(tmp_path):
    questions = ["red?", "green?", {"text": "blue?", "answer": "no"}]
    rows = [{"short": f"{tmp_path.name} {i}", "questions": questions} for i in range(7)]
    (tmp_path / "suite.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(tmp_path / "suite.jsonl")


def run_job(suite, entry, **options):
    job = {"suite": suite, "judge": JUDGE, "models": [{"name": "model", **entry}], **options}
    return tiif_ray.evaluate(
        job | {"resources": {"executor": "inline"}}, out=Path(suite).parent / "job"
    )


def get_scores(results):
    """Everything that does not describe where the weights came from."""
    [model] = results.scores["models"].values()
    verdicts = results.verdicts_table().select(["index", "sample", "question", "answer", "p_yes"])
    return {key: model[key] for key in ("overall", "types", "soft")}, verdicts.to_pylist()


def test_evaluate_model_equals_a_job_on_the_same_generator(suite):
    settings, options = {"prompt_prefix": "photo: ", "strength": 2}, {"samples": 2, "seed": 5}
    results = evaluate_model(
        generate_colors, suite=suite, judge=JUDGE, settings=settings, **options
    )
    entry = {"backend": "tests.in_process.plugins:ColorGenerator", "settings": settings}
    assert results.complete
    assert get_scores(results) == get_scores(run_job(suite, entry, **options))


def test_evaluate_model_accumulates_steps_and_never_reuses_images(suite, tmp_path):
    def evaluate(step, color):
        def generate(prompts, seeds, settings):
            return np.broadcast_to(np.array(color)[:, None, None], (len(prompts), 3, 8, 8))

        return evaluate_model(
            generate,
            suite=suite,
            judge=judge,
            name="run",
            step=np.int64(step),
            out=tmp_path / "out",
            baseline="run/step-1",
        )

    with Judge(JUDGE) as judge:
        evaluate(1, (0.0, 0, 1))
        evaluate(2, (1.0, 0, 1))
        results = evaluate(2, (1.0, 1, 0))
        assert judge.score(np.ones((3, 8, 8)), "still open", ["red?"])[0].score == 1
    for scores in (results.scores, tiif_ray.load_results(tmp_path / "out").scores):
        ranking = [(row["model"], row["score"]) for row in scores["ranking"]]
        assert scores["baseline"] == "run/step-1"
        assert ranking == [("run/step-2", 1), ("run/step-1", 0)]
    assert (tmp_path / "out/report.html").exists()


def test_evaluate_model_leaves_the_process_unchanged(suite):
    def get_state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return (
            random.getstate(),
            repr(np.random.get_state()),
            handlers,
            dict(os.environ),
            sys.path[:],
        )

    def generate(prompts, seeds, settings):
        random.seed(0), np.random.seed(0)
        return generate_colors(prompts, seeds, settings)

    state = get_state()
    assert evaluate_model(generate, suite=suite, judge=JUDGE).complete
    assert get_state() == state


def test_evaluate_model_records_a_nan_image_as_missing(suite):
    def generate(prompts, seeds, settings):
        return [np.full((3, 8, 8), np.nan if p.endswith(" 3") else 1.0) for p in prompts]

    results = evaluate_model(generate, suite=suite, judge=JUDGE)
    failures = results.images_table()["failure"].to_pylist()
    assert not results.complete
    assert [index for index, failure in enumerate(failures) if failure] == [3]


@pytest.mark.parametrize("error_type", [ZeroDivisionError, KeyboardInterrupt])
def test_evaluate_model_raises_the_error_of_a_generator_that_never_succeeds(suite, error_type):
    def generate(prompts, seeds, settings):
        raise error_type

    with pytest.raises(error_type):
        evaluate_model(generate, suite=suite, judge=JUDGE)


@pytest.mark.parametrize("options", [{"sample": 2}, {"step": 1.5}, {"batch_size": 0}, {"name": ""}])
def test_evaluate_model_rejects_invalid_options(suite, options):
    with pytest.raises(InputError):
        evaluate_model(generate_colors, suite=suite, judge=JUDGE, **options)


def test_evaluate_model_warns_if_its_suite_overlaps_a_reward_suite(suite):
    with Judge(JUDGE, suite=suite) as judge, pytest.warns(tiif_ray.SuiteOverlapWarning):
        evaluate_model(generate_colors, suite=suite, judge=judge)


@pytest.mark.slow
def test_evaluate_model_on_a_pipeline_equals_a_job_and_preserves_its_state(suite, tmp_path):
    import torch
    from diffusers import DiffusionPipeline

    pipeline = DiffusionPipeline.from_pretrained(DEMO_MODEL, dtype=torch.float32)
    pipeline.unet.train().mid_block.eval()
    pipeline.unet.register_forward_hook(lambda module, *_: modes.append(module.training))
    modes, settings = [], {"num_inference_steps": 2, "guidance_scale": 3}

    def get_state():
        modules = [(m.training, list(m._forward_hooks)) for m in pipeline.unet.modules()]
        attributes = {name: id(value) for name, value in vars(pipeline).items()}
        return modules, attributes, repr(vars(pipeline.scheduler)), torch.get_rng_state().tolist()

    state = get_state()
    results = evaluate_model(
        pipeline, suite=suite, judge=JUDGE, settings=settings, out=tmp_path / "live"
    )
    assert get_state() == state
    assert modes and not any(modes)
    shutil.copytree(DEMO_MODEL, tmp_path / "model")
    entry = {"model": str(tmp_path / "model"), "settings": settings, "batch_size": 4}
    assert get_scores(results) == get_scores(run_job(suite, entry))
    images = [{path.name for path in (tmp_path / run).rglob("*.png")} for run in ("live", "job")]
    assert images[0] == images[1]


RANK_SCRIPT = """
import json, sys
import torch.distributed as distributed
import tiif_ray
from tests.in_process.plugins import generate_colors
from tests.in_process.test_live_model import JUDGE, get_scores

suite, rank = sys.argv[1], int(sys.argv[2])
distributed.init_process_group("gloo", f"file://{suite}.store", rank=rank, world_size=2)
generated = []

def generate(prompts, seeds, settings):
    distributed.barrier()  # As a sharded model does: every rank must take part in every call.
    generated.extend(prompts)
    return generate_colors(prompts, seeds, settings)

out = suite + ".out"
results = tiif_ray.evaluate_model(generate, suite=suite, judge=JUDGE, batch_size=1, out=out)
try:
    tiif_ray.evaluate_model(generate, suite="missing.jsonl", judge=JUDGE)
except tiif_ray.InputError:
    print(json.dumps([generated, get_scores(results), results.scores], default=dict))
distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_evaluate_model_shares_prompts_among_ranks_and_returns_one_result(suite):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", RANK_SCRIPT, suite]
    ranks = [
        subprocess.Popen([*command, rank], env=environment, stdout=subprocess.PIPE) for rank in "01"
    ]
    try:
        first, second = (json.loads(rank.communicate(timeout=300)[0]) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    expected = get_scores(evaluate_model(generate_colors, suite=suite, judge=JUDGE))
    assert first[1:] == second[1:]
    assert first[1] == json.loads(json.dumps(expected))
    assert (len(first[0]), len(second[0]), len({*first[0], *second[0]})) == (4, 4, 7)
