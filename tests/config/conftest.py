import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.suite_layouts import write_lines
from tiif_ray.config.yaml_writer import dump_yaml

PLUGIN_SOURCE = '''
from pathlib import Path

from PIL import Image


class Generator:
    """A checkpoint is a text file with the name of the color to generate."""

    def __init__(self, api_key=None):
        self.api_key, self.color = api_key, "lime"

    def load(self, checkpoint):
        self.color = Path(checkpoint).read_text()

    def generate(self, prompts, seeds, settings):
        if self.color == "error":
            raise ValueError(f"rejected {self.api_key}")
        return [Image.new("RGB", (8, 8), self.color) for _ in prompts]


class Judge:
    def __init__(self, api_key=None):
        pass

    def judge(self, image, questions):
        is_red_control = image.width > 8 and image.getpixel((256, 256)) == (255, 0, 0)
        is_green = image.getpixel((0, 0)) == (0, 255, 0)
        return [0.75 if is_green or is_red_control else 0.25] * len(questions)


class Scorer:
    def score(self, image, prompt):
        return image.getpixel((0, 0))[1] / 255
'''


@dataclass
class Project:
    """A directory with plug-ins, a prompt list and two checkpoints."""

    directory: Path
    module: str

    @property
    def output_directory(self):
        return self.directory / "out"

    def create_entry(self, **changes):
        backend = f"{self.module}:Generator"
        return {"name": "p", "backend": backend, "checkpoints": "ckpt/step-*", **changes}

    def write_job(self, **changes):
        job = {
            "suite": "prompts.txt",
            "out": "out",
            "models": [self.create_entry()],
            "judge": {"backend": f"{self.module}:Judge"},
            "resources": {"executor": "inline"},
        }
        (self.directory / "job.yaml").write_text(dump_yaml(job | changes))
        return self.directory / "job.yaml"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    project = Project(tmp_path / "project", f"plugins_{uuid.uuid4().hex}")
    write_lines(project.directory / "prompts.txt", ["a cat", "a dog", "a fox", "a hen"])
    (project.directory / f"{project.module}.py").write_text(PLUGIN_SOURCE)
    (project.directory / "ckpt").mkdir()
    for step, color in enumerate(("blue", "lime"), 1):
        (project.directory / f"ckpt/step-{step}").write_text(color)
    return project
