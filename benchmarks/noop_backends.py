"""Backends that return at once, so that a benchmark times everything else."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image


class Generator:
    def load(self, checkpoint: str) -> None:
        self._shade = sum(Path(checkpoint).read_bytes()) % 255 + 1

    def generate(self, prompts: Sequence[str], seeds: Sequence[int], settings: Any) -> list[Any]:
        return [Image.new("RGB", (16, 16), (self._shade, *seed.to_bytes(4)[2:])) for seed in seeds]


class Judge:
    def judge(self, image: Image.Image, questions: Sequence[str]) -> list[float]:
        return [0.9 if image.width == 16 or "circle" in q else 0.1 for q in questions]


def write_job(directory: Path, suite: str, checkpoints: int) -> Path:
    (directory / "checkpoints").mkdir()
    for step in range(checkpoints):
        (directory / f"checkpoints/step-{step}").write_text(str(step))
    model = {"name": "instant", "backend": "benchmarks.noop_backends:Generator", "batch_size": 8}
    model["settings"] = {"width": 16, "height": 16}
    job = {
        "suite": suite,
        "out": "out",
        "models": [model | {"checkpoints": "checkpoints/step-*"}],
        "judge": {"backend": "benchmarks.noop_backends:Judge"},
        "ocr": None,
        "resources": {"gpus": 0},
    }
    (directory / "job.yaml").write_text(json.dumps(job))
    return directory / "job.yaml"
