"""Rates and GPU utilization of one job, from the timestamps of its records."""

import json
import os
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from tiif_ray.storage.run_directory import RunDirectory
from tiif_ray.storage.segments import CONTROLS

type Interval = tuple[float, float]
type UtilizationSample = tuple[float, float]
"""A time, and the fraction of the preceding sample period in which the GPU ran a kernel."""


def compute_rate(times: Sequence[float], warmup_count: int) -> float:
    """Events per second after the first `warmup_count` events."""
    return (len(times) - warmup_count) / (times[-1] - times[warmup_count - 1])


@dataclass(frozen=True)
class Timeline:
    """Times are Unix seconds."""

    start_time: float
    elapsed_seconds: float
    image_times: list[list[float]]
    """For each checkpoint, in the order in which they ran."""
    verdict_times: list[float]
    judge_ready_time: float
    batch_size: int
    generator_details: dict[str, Any]
    utilization: list[UtilizationSample]

    def get_busy_fraction(self, intervals: Sequence[Interval]) -> float | None:
        fractions = [f for at, f in self.utilization if any(a <= at <= b for a, b in intervals)]
        return fmean(fractions) if fractions else None

    def get_steady_rate(self, after: float = 0) -> tuple[float, list[Interval]]:
        """Images per second over the batches that follow another batch of the same checkpoint."""
        size = self.batch_size
        ends = [[t for t in times[size - 1 :: size] if t >= after] for times in self.image_times]
        ends = [times for times in ends if len(times) > 1]
        image_count = size * sum(len(times) - 1 for times in ends)
        intervals = [(times[0], times[-1]) for times in ends]
        return image_count and image_count / sum(b - a for a, b in intervals), intervals

    def summarize(self, first_result_time: float, intervals: Sequence[Interval]) -> dict[str, Any]:
        return {
            "images": sum(map(len, self.image_times)),
            "start_up_seconds": first_result_time - self.start_time,
            "whole_job_seconds": self.elapsed_seconds,
            "gpu_busy": self.get_busy_fraction(intervals),
        } | self.generator_details


@contextmanager
def sample_gpu_utilization() -> Iterator[list[UtilizationSample]]:
    samples, stop, device = [], threading.Event(), os.environ["CUDA_VISIBLE_DEVICES"]
    query = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]

    def collect_samples() -> None:
        while device and not stop.wait(0.2):
            percent = subprocess.check_output([*query, f"--id={device}"])
            samples.append((time.time(), int(percent) / 100))

    thread = threading.Thread(target=collect_samples)
    thread.start()
    try:
        yield samples
    finally:
        stop.set()
        thread.join()


def read_timeline(
    directory: RunDirectory,
    start_time: float,
    elapsed_seconds: float,
    batch_size: int,
    utilization: list[UtilizationSample],
) -> Timeline:
    def get_times(table: Any) -> list[float]:
        return [nanoseconds / 1e9 for nanoseconds in table["time"].to_pylist()]

    groups = {
        name: directory.segments.read(name) for name in directory.storage.list_names("records")
    }
    controls = groups.pop(CONTROLS)
    models = [records for records in groups.values() if len(records["images"])]
    return Timeline(
        start_time,
        elapsed_seconds,
        image_times=sorted(get_times(records["images"]) for records in models),
        verdict_times=sorted(at for records in models for at in get_times(records["verdicts"])),
        judge_ready_time=get_times(controls["verdicts"])[-1],
        batch_size=batch_size,
        generator_details=json.loads(models[0]["images"]["made_with"][-1].as_py() or "{}"),
        utilization=utilization,
    )
