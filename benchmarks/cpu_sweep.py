"""The demo's job on the CPU, against the best peer's method with a forward pass a question."""

import io
import os
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import numpy as np
from huggingface_hub import snapshot_download
from PIL import Image

from benchmarks import baselines
from benchmarks.timing import time_command
from tiif_ray.config.loader import load_job
from tiif_ray.config.sweep import expand_sweep
from tiif_ray.demo.unpack import unpack_demo
from tiif_ray.storage.reader import read_suite_results
from tiif_ray.suites.items import Items
from tiif_ray.suites.jsonl import dump_suite
from tiif_ray.suites.loader import load_suite
from tiif_ray.suites.subset import select_subset


def run(options: Any) -> dict[str, Any]:
    with (
        patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", RAY_ADDRESS="local"),
        tempfile.TemporaryDirectory() as name,
    ):
        return _measure_sweep(Path(name), options)


def _measure_sweep(directory: Path, options: Any) -> dict[str, Any]:
    file = unpack_demo(directory)
    job, origin = load_job(file)
    suite_file = Path(job.suite[0].suite)
    suite = load_suite(str(suite_file))
    if options.suite:
        suite = select_subset(load_suite(options.suite), count=len(suite.prompts))
    if options.toy:
        suite = select_subset(suite, count=2, types=["shape+color", "text"], lengths=["short"])
    suite_file.write_bytes(dump_suite(suite))
    items, models = Items(suite, job.samples, job.seed), expand_sweep(job.models, origin)
    work = [
        {
            "base": model.checkpoint,
            "settings": dict(model.settings),
            "images": [
                {
                    "prompt": item.text,
                    "seed": seed,
                    "file": directory / f"{model.step}-{row}.png",
                    "questions": items.get_evaluation_input(row).questions,
                    "has_text": bool(item.prompt.targets),
                }
                for row, (item, seed) in enumerate(zip(items.rows, items.seeds, strict=True))
            ],
        }
        for model in models
    ]
    # So that neither side pays for the download.
    snapshot_download(job.judge.model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    # Ours runs first, so that the baseline never pays for a cold disk cache.
    seconds, _ = time_command("run", file)
    baseline_rows, baseline = baselines.run_baseline(
        "sweep_on_cpu", checkpoints=work, judge=job.judge.model_dump()
    )

    [results] = read_suite_results(job.out)
    ours = [row for model in results.models for row in results.read_item_results(model).to_pylist()]
    files = [image["file"] for checkpoint in work for image in checkpoint["images"]]
    pairs = list(zip(ours, baseline_rows, strict=True))
    return {
        "ours": len(ours) / seconds,
        "baseline": len(ours) / baseline,
        "ratio": baseline / seconds,
        "unit": "images/s",
        "images": len(ours),
        "questions_per_image": fmean(len(row["answers"]) for row in ours),
        "whole_job_seconds": {"ours": seconds, "baseline": baseline},
        # Evidence that both sides did the same work.
        "largest_pixel_difference": max(
            _get_max_difference(results.read_image(row["image"]).data, file.read_bytes())
            for row, file in zip(ours, files, strict=True)
        ),
        "same_answers": fmean(
            x == y for a, b in pairs for x, y in zip(a["answers"], b["answers"], strict=True)
        ),
        "same_readings": fmean(
            a["lines"] == b["lines"] for a, b in pairs if b["lines"] is not None
        ),
    }


def _get_max_difference(*pngs: bytes) -> int:
    first, second = (np.asarray(Image.open(io.BytesIO(png)), int) for png in pngs)
    return int(abs(first - second).max())
