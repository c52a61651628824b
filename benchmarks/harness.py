"""What the GPU benchmarks share: prompts, random models, and timed runs of `tiif-ray run`."""

import json
import os
import random
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks import random_models
from benchmarks.timeline import Timeline, read_timeline, sample_gpu_utilization
from benchmarks.timing import time_command
from tiif_ray.config.evaluators import DEFAULT_JUDGE_MODEL
from tiif_ray.config.presets import load_presets
from tiif_ray.errors import InputError
from tiif_ray.storage.run_directory import RunDirectory
from tiif_ray.suites.items import Items
from tiif_ray.suites.loader import load_suite

PRESETS = {"flux": "flux.1-dev", "sdxl": "sdxl", "sana": "sana-bf16"}
NOOP_JUDGE = {"backend": "benchmarks.noop_backends:Judge", "device": "cpu"}
TOY_BATCH_SIZE = 2
_TOY_SIZE = {"num_inference_steps": 2, "width": 64, "height": 64}
TOY_SETTINGS = dict.fromkeys(PRESETS, _TOY_SIZE)
TOY_SETTINGS["sana"] = _TOY_SIZE | {"use_resolution_binning": False}
_TOY_JUDGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@dataclass(frozen=True)
class Task:
    prompt: str
    questions: tuple[str, ...]


class BenchmarkHarness:
    def __init__(self, options: Any, directory: Path) -> None:
        """`directory` is temporary. Logs and profiles go to `output_directory`."""
        self.directory, self.toy, self._options = directory, options.toy, options
        self.output_directory: Path = options.output_directory
        self.hardware = {"device": "cpu", "dtype": "float32"}
        if not self.toy:
            self.hardware = {"device": "cuda", "dtype": "bfloat16"}
        self.suite = options.suite or ("starter" if self.toy else "tiif:testmini")
        rows = Items(load_suite(self.suite)).rows
        tasks = {r.text: Task(r.text, tuple(q.text for q in r.prompt.questions)) for r in rows}
        # Shuffled, so that any prefix is a fair sample of the lengths and questions.
        self.tasks = random.Random(0).sample(list(tasks.values()), len(tasks))

    @cached_property
    def judge_parameter_count(self) -> int:
        model = self._options.judge_model or (_TOY_JUDGE_MODEL if self.toy else DEFAULT_JUDGE_MODEL)
        return random_models.write_judge(model, self.directory / "judge", self.toy)

    @cached_property
    def judge(self) -> dict[str, Any]:
        """The judge's config. Its answers are random, so its sanity checks are disabled."""
        assert self.judge_parameter_count
        judge = {"model": str(self.directory / "judge"), "dtype": self.hardware["dtype"]}
        judge |= {"options": {"load_format": "dummy"}, "processor": {}}
        judge |= {"max_floor": 1, "min_mass": 0}
        if self.toy and not self._options.judge_model:
            judge["processor"] = {"do_image_splitting": False}
        elif self.toy:
            judge["processor"] = {"max_pixels": 112 * 112}
            # Profiling would encode the largest possible image, which takes a CPU minutes.
            judge["options"] |= {"skip_mm_profiling": True, "max_num_batched_tokens": 512}
        return judge | ({"concurrency": TOY_BATCH_SIZE} if self.toy else {})

    def get_tasks(self, count: int) -> list[Task]:
        if count > len(self.tasks):
            raise InputError(f"--suite has {len(self.tasks)} prompts, but {count} are required.")
        return self.tasks[:count]

    def create_entry(self, preset: str, model: Path) -> dict[str, Any]:
        size = TOY_BATCH_SIZE if self.toy else load_presets()[preset].batch_size
        return {"name": preset, "preset": preset, "model": str(model), "batch_size": size}

    def write_pipeline(self, name: str, checkpoint_count: int) -> dict[str, Any]:
        """Write a pipeline and its checkpoints, and return their model entry."""
        directory = self.directory / name
        random_models.write_pipeline(name, directory, checkpoint_count, self.toy)
        entry = self.create_entry(PRESETS[name], directory / "base")
        entry["checkpoints"] = [str(directory / f"step-{n}") for n in range(checkpoint_count)]
        # A full sweep compiles by default, but one this short would not.
        return entry | ({"settings": TOY_SETTINGS[name]} if self.toy else {"compile": True})

    def get_baseline_images(self, count: int) -> list[dict[str, Any]]:
        return [
            {"prompt": task.prompt, "seed": index, "file": self.directory / f"baseline-{index}.png"}
            for index, task in enumerate(self.get_tasks(count))
        ]

    def get_baseline_checkpoints(self, entry: Any, image_count: int) -> list[dict[str, Any]]:
        """A model entry as the argument of `baselines.generate_images`."""
        settings = load_presets()[entry["preset"]].settings | entry.get("settings", {})
        images = self.get_baseline_images(image_count)
        common = {"base": entry["model"], "settings": settings, "images": images}
        return [common | {"denoiser": directory} for directory in entry["checkpoints"]]

    def run_job(self, entry: dict[str, Any], judge: dict[str, Any], batch_count: int) -> Timeline:
        """Run `tiif-ray run` for `batch_count` batches of each checkpoint, and keep its logs."""
        directory = Path(tempfile.mkdtemp(prefix=f"{entry['name']}-", dir=self.directory))
        batch_size = entry.get("batch_size", 1)
        rows = (
            {"type": "all", "short": task.prompt, "questions": task.questions}
            for task in self.get_tasks(batch_count * batch_size)
        )
        (directory / "suite.jsonl").write_text("\n".join(map(json.dumps, rows)))
        job = {"suite": "suite.jsonl", "out": "out", "models": [entry], "judge": judge}
        job |= {"ocr": None, "resources": {"gpus": 0 if self.toy else 1}}
        (directory / "job.yaml").write_text(json.dumps(job))
        start_time = time.time()
        try:
            with sample_gpu_utilization() as samples:
                seconds, _ = time_command("run", directory / "job.yaml")
        finally:
            for logs in directory.glob("out/logs"):
                shutil.copytree(logs, self.output_directory / directory.name)
        run_directory = RunDirectory(str(directory / "out"))
        return read_timeline(run_directory, start_time, seconds, batch_size, samples)


@contextmanager
def open_harness(options: Any) -> Iterator[BenchmarkHarness]:
    """Both sides see only the first GPU; at toy size, none."""
    device = "" if options.toy else os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    with (
        patch.dict(os.environ, CUDA_VISIBLE_DEVICES=device, RAY_ADDRESS="local"),
        tempfile.TemporaryDirectory(prefix="tiif-bench-") as directory,
    ):
        yield BenchmarkHarness(options, Path(directory))
