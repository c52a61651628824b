"""Results from Python, and the commands that read them, on real run directories."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tiif_ray
from tests.support.factories import (
    answer_correctly,
    create_locator,
    create_prompt,
    create_random_model,
    create_suite,
    create_suite_results,
)
from tiif_ray import InputError, Results, load_results
from tiif_ray.suites.jsonl import dump_suite
from tiif_ray.suites.suite import Prompt, Question, Suite

ROOT = Path(__file__).parents[1]
SUITE = Suite(
    "small",
    (
        *create_suite({"numeracy": 10, "style": 10}).prompts,
        *(create_prompt("text", n, targets=("open",)) for n in range(2)),
        Prompt("negation", 0, {"short": "REFUSE", "long": "fine"}, (Question("Is it?", False),)),
    ),
)


def read_example(name):
    page = (ROOT / "docs/python.md").read_text()
    return re.search(rf"<!-- tested: {name} -->\n```python\n(.*?)```", page, re.DOTALL)[1]


def write_job(directory, generator="tests.support.fakes:FakeGenerator", **job_keys):
    (directory / "suite.jsonl").write_bytes(dump_suite(SUITE))
    (directory / "ckpt").mkdir()
    job = {
        "suite": "suite.jsonl",
        "out": "run",
        "models": [{"name": "m", "backend": generator, "checkpoints": "ckpt/step-*"}],
        "judge": {"backend": "tests.support.fakes:FakeJudge"},
        "ocr": {"backend": "tests.support.fakes:FakeOcr"},
        **job_keys,
    }
    (directory / "job.yaml").write_text(json.dumps(job))
    return job


def run_program(directory, source, **environment):
    (directory / "program.py").write_text(source)
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{directory}"} | environment
    process = subprocess.run(
        [sys.executable, "program.py"],
        **{
            "cwd": directory,
            "env": environment,
            "capture_output": True,
            "text": True,
            "timeout": 400,
        },
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_tables_agree_with_scores():
    def get_item_result(item):
        return create_random_model(0.6)(item) | {
            "image": f"{item.prompt.index}.png",
            "p_yes": [0.25, 0.5],
        }

    models = {
        "m": get_item_result,
        "unfinished": lambda item: answer_correctly(item) if item.prompt.index else {},
    }
    suite_results = create_suite_results(
        create_suite({"style": 5}), models, get_image_locations=create_locator("/run")
    )
    results = Results([suite_results])
    overall = results.scores["models"]["m"]["overall"]
    verdicts, images = results.verdicts_table("m").to_pandas(), results.images_table().to_pandas()
    assert verdicts.groupby("length").correct.mean().to_dict() == pytest.approx(overall)
    assert set(verdicts.p_yes) == {0.25, 0.5}
    model_images = images[images.model == "m"]
    assert model_images.groupby("length").score.mean().to_dict() == pytest.approx(overall)
    assert (model_images.location.iloc[0], images.score.isna().sum()) == ("/run/0.png", 2)
    assert len(results.verdicts_table("unfinished")) == 16
    with pytest.raises(InputError, match="unfinished"):
        results.images_table("unfinish")


def test_documented_pandas_example_selects_best_step():
    steps = {f"step-{n}": {"step": n} for n in (2, 8)}
    models = {name: create_random_model(info["step"] / 10) for name, info in steps.items()}
    names = {"results": Results([create_suite_results(SUITE, models, infos=steps)])}
    exec(read_example("tables"), names)
    assert names["curve"].short.idxmax() == 8
    assert names["worst_images"].model.tolist() == ["step-8"] * 5


TRAINER = """
import time
from pathlib import Path

from tests.support import fakes

def train_until(step):
    global skill
    skill = step / 3000
    if step == 3000:
        Path(__file__).with_name("nearly-trained").touch()

def save_checkpoint(path):
    Path(path).write_text(str(skill))

class BlockingGenerator(fakes.FakeGenerator):
    def generate(self, *arguments):
        # If training waited for an evaluation, neither would ever finish.
        while not Path(__file__).with_name("nearly-trained").exists():
            time.sleep(0.1)
        return super().generate(*arguments)
"""


@pytest.mark.slow
def test_documented_training_loop_does_not_block_on_evaluation(tmp_path):
    write_job(tmp_path, "my_trainer:BlockingGenerator")
    (tmp_path / "my_trainer.py").write_text(TRAINER)
    # An empty list, since a machine that runs tests may have no eighth GPU.
    lines = run_program(tmp_path, read_example("loop").replace('= "7"', '= ""')).splitlines()
    assert len(lines) == 3 and "m/step-3000" in lines[-1]
    results = load_results(tmp_path / "run")
    assert results.complete and len(results.scores["models"]) == 3


HOST = """
import asyncio

import ray
import tiif_ray

ray.init("local", include_dashboard=False, num_cpus=4)

@ray.remote(num_cpus=0)
class Trainer:
    def ping(self):
        return "alive"

async def cell():  # A notebook runs its cells inside an event loop.
    return tiif_ray.evaluate("job.yaml")

trainer = Trainer.remote()
results = asyncio.run(cell())
print(results.complete, ray.get(trainer.ping.remote()))
"""


@pytest.mark.slow
def test_evaluate_leaves_callers_ray_running(tmp_path):
    write_job(tmp_path)
    (tmp_path / "ckpt/step-1").write_text("0.5")
    # Without a cluster file in HOME, Ray asks cloud metadata addresses where it is.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    assert run_program(tmp_path, HOST, HOME=str(tmp_path)).endswith("True alive\n")


def test_results_agree_across_commands_exports_and_trackers(cli, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.chdir(tmp_path)
    job = write_job(tmp_path, samples=2, baseline="m/step-1", track={"tensorboard": "board"})
    job["resources"] = {"executor": "inline"}
    for step, skill in ((1, "0.1"), (2, "0.95")):
        (tmp_path / f"ckpt/step-{step}").write_text(skill)
    results = tiif_ray.evaluate(job)
    scores = {key: value for key, value in results.scores.items() if key != "work"}
    best_model = scores["models"]["m/step-2"]
    assert best_model["refusals"] == 2 and best_model["versus_baseline"]["mean"]["significant"]
    assert json.loads(cli("score", "run", "--json").out) == scores
    assert cli("compare", "run", "m/step-2", "m/step-1", "--fail-if-worse").code == 1
    assert all(
        Path(p).is_file() for p in results.images_table()["location"].drop_null().to_pylist()
    )

    assert cli("export", "run", "--to", "official", "exported").code == 0
    assert json.loads(cli("score", "exported", "--json").out) == scores

    board = EventAccumulator("board/m").Reload()
    (tag,) = (tag for tag in board.Tags()["scalars"] if tag.endswith(")/overall/long"))
    assert board.Scalars(tag)[-1].value == pytest.approx(best_model["overall"]["long"])

    tiif_ray.evaluate(job | {"judge": {**job["judge"], "options": {"noise": 0.3}}})
    agreement = json.loads(cli("agree", "run", "run", "--json").out)
    assert agreement["agreement"] == pytest.approx(0.8, abs=0.08)
    assert json.loads(cli("agree", "run", "exported", "--json").out)["kappa"] == agreement["kappa"]
