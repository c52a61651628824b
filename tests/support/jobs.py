"""Small jobs on the fake backends, and their expected scores."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import fakes
from tiif_ray.config.yaml_writer import dump_yaml
from tiif_ray.suites.items import Items
from tiif_ray.suites.loader import load_suite

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {"PYTHONPATH": str(ROOT)}


def write_suite(path, prompts=6, extra=(), question="Is thing {} green?", first_index=0):
    """`extra` holds prompts of type `style`: a text, or a text and its question."""
    rows = [
        {
            "type": ("numeracy", "text")[n % 2],
            "short": f"thing {n}" + ' "open"' * (n % 2),
            "long": f"a long account of thing {n}" + ' "open"' * (n % 2),
            "questions": [f"Is thing {n} there?", question.format(n)],
            **({"targets": ["open"]} if n % 2 else {}),
        }
        for n in range(first_index, first_index + prompts)
    ]
    pairs = [(entry, "Is it so?") if isinstance(entry, str) else entry for entry in extra]
    rows += [{"type": "style", "short": text, "questions": [question]} for text, question in pairs]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


requires_byte_paths = pytest.mark.skipif(
    sys.platform != "linux", reason="other systems reject a file name that is not UTF-8"
)


class JobFixture:
    """A directory with a suite, checkpoints and a job file."""

    def __init__(
        self, directory, skills=(0.2, 0.9), prompts=6, extra=(), delay=0.0, executor="ray"
    ):
        self.directory, self.out, self.log = directory, directory / "out", directory / "log"
        self.executor = executor
        write_suite(directory / "suite.jsonl", prompts, extra)
        (directory / "ckpt").mkdir()
        for step, skill in enumerate(skills, 1):
            self.get_checkpoint(step).write_text(str(skill))
        options = {"log": str(self.log), "delay": delay}
        self.entry = {
            "name": "p",
            "backend": "tests.support.fakes:FakeGenerator",
            "checkpoints": "ckpt/step-*",
            "options": options,
            "batch_size": 4,
        }
        self.job = {
            "suite": "suite.jsonl",
            "out": "out",
            "models": [self.entry],
            "judge": {"backend": "tests.support.fakes:FakeJudge", "options": dict(options)},
            "ocr": {"backend": "tests.support.fakes:FakeOcr", "options": dict(options)},
            "resources": {"gpus": 0},
        }

    def get_checkpoint(self, step):
        return self.directory / "ckpt" / f"step-{step}"

    def write_job(self, **changes):
        job = self.job | changes
        job["resources"] = {"executor": self.executor, **job["resources"]}
        path = self.directory / "job.yaml"
        path.write_text(dump_yaml(job))
        return path

    def read_events(self, event):
        return fakes.read_events(self.log, event)

    def read_status(self):
        """Return the status record of the latest job."""
        return json.loads(max(self.out.glob("status/[0-9]*")).read_text())

    def count_generated(self):
        return sum(event["count"] for event in self.read_events("generate"))

    def get_expected_scores(self, skill, samples=1, noise=0.1, suite="suite.jsonl", seed=0):
        """Each type's accuracy, computed without the engine."""
        items = Items(load_suite(str(self.directory / suite)), samples, seed)
        judge, answers = fakes.FakeJudge(noise=noise), {}
        for row, item in enumerate(items.rows):
            evaluation_input = items.get_evaluation_input(row)
            image = fakes.render_image(evaluation_input.seed, skill)
            answers.setdefault(item.prompt.type, {}).setdefault(item.length, []).extend(
                p_yes > 0.5 for p_yes in judge.judge(image, evaluation_input.questions)
            )
        return {
            prompt_type: {length: round(sum(a) / len(a), 6) for length, a in lengths.items()}
            for prompt_type, lengths in answers.items()
        }


def get_type_scores(model):
    return {
        prompt_type: {length: value and round(value, 6) for length, value in lengths.items()}
        for prompt_type, lengths in model["types"].items()
    }


def start_command(*arguments, environment=None, **options):
    """Run `tiif-ray` in its own process and process group."""
    return subprocess.Popen(
        [sys.executable, "-m", "tiif_ray", *map(str, arguments)],
        env=os.environ | ENVIRONMENT | (environment or {}),
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
        text=True,
        start_new_session=True,
    )


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition is still false after {timeout} s"
        time.sleep(0.05)
    return result
