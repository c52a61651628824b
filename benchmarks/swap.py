"""The GPU time that a checkpoint swap costs, against reloading the pipeline."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks import baselines
from benchmarks.harness import NOOP_JUDGE, BenchmarkHarness, open_harness
from benchmarks.timeline import Timeline

CHECKPOINT_COUNT = 3  # The second swap is the first that finds memory as a long sweep leaves it.
BATCH_COUNT = 4  # Per checkpoint: enough to prefetch the next one, as in any real sweep.
RESOLUTION_S = 0.01  # Batch times vary by more than this.


def run(options: Any) -> dict[str, Any]:
    with open_harness(options) as harness:
        models = {
            name: _measure_model(harness, name) for name in options.models or ("sana", "flux")
        }
    worst = max(models.values(), key=lambda model: model["idle_seconds"])
    ours, baseline = worst["idle_seconds"], worst["reload_seconds"]
    unit = "idle seconds (the worst swap)"
    return {"ours": ours, "baseline": baseline, "ratio": baseline / ours, "unit": unit} | models


def _measure_model(harness: BenchmarkHarness, name: str) -> dict[str, Any]:
    entry = harness.write_pipeline(name, CHECKPOINT_COUNT)
    checkpoints = harness.get_baseline_checkpoints(entry, 0)[:2]
    loads, _ = baselines.run_baseline(
        "generate_images", checkpoints=checkpoints, **harness.hardware
    )
    with log_recompiles(log_file := harness.output_directory / f"{name}-recompiles.log"):
        job = harness.run_job(entry, NOOP_JUDGE, BATCH_COUNT)
    shutil.rmtree(harness.directory / name)
    first_times, last_time = job.image_times[0], job.image_times[-1][-1]
    recompile_count = count_recompiles(log_file, after=first_times[-1])
    return {
        "idle_seconds": max(*get_idle_seconds(job), RESOLUTION_S),
        "reload_seconds": loads[-1]["loading"],
        "recompilations": recompile_count if job.generator_details["compiled"] else None,
        "job": job.summarize(first_times[0], [(first_times[0], last_time)]),
    }


def get_idle_seconds(job: Timeline) -> list[float]:
    """For each swap, how much longer than usual the next batch took to arrive."""
    batch_seconds = job.batch_size / job.get_steady_rate()[0]
    return [
        later[job.batch_size - 1] - earlier[-1] - batch_seconds
        for earlier, later in pairwise(job.image_times)
    ]


@contextmanager
def log_recompiles(log_file: Path) -> Iterator[None]:
    """Applies to every process that starts inside the context."""
    log_file.write_text("")
    with patch.dict(os.environ, TORCH_LOGS="recompiles", TORCH_LOGS_OUT=str(log_file)):
        yield


def count_recompiles(log_file: Path, after: float) -> int:
    timestamps = re.findall(r"(?m)^\w(\d{4} [\d:.]+) .*Recompiling function", log_file.read_text())
    return sum(stamp > f"{datetime.fromtimestamp(after):%m%d %H:%M:%S.%f}" for stamp in timestamps)
