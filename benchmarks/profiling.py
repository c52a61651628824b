"""GPU timing and kernel-level profiles."""

from collections.abc import Callable
from pathlib import Path
from statistics import median
from time import perf_counter

import torch
from torch.profiler import ProfilerActivity, profile


def time_call(function: Callable[[], object], repeat_count: int) -> float:
    """The median seconds of a call, including the device work that it queues."""
    durations = []
    for _ in range(repeat_count):
        _synchronize_gpu()
        start_time = perf_counter()
        function()
        _synchronize_gpu()
        durations.append(perf_counter() - start_time)
    return median(durations)


def write_kernel_profile(function: Callable[[], object], file: Path, row_count: int = 40) -> None:
    """The kernels with the most device time in one call; the operators, without a GPU."""
    has_gpu = torch.cuda.is_available()
    with profile(activities=[ProfilerActivity.CUDA if has_gpu else ProfilerActivity.CPU]) as trace:
        function()
        _synchronize_gpu()
    rows = sorted(
        (
            (
                event.self_device_time_total if has_gpu else event.self_cpu_time_total,
                event.count,
                event.key,
            )
            for event in trace.key_averages()
        ),
        reverse=True,
    )
    total = sum(microseconds for microseconds, _, _ in rows)
    lines = [
        f"{microseconds / 1e3:9.2f} ms {microseconds / total:6.1%} {count:6d} x {name[:110]}"
        for microseconds, count, name in rows[:row_count]
    ]
    file.write_text("\n".join([f"{total / 1e3:9.2f} ms in all", *lines, ""]))


def _synchronize_gpu() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
