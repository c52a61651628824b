"""Seconds from a new checkpoint to its scores under `--watch`, against one `run` for each."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import tiif_ray
from tiif_ray.demo.unpack import unpack_demo

IDLE_SECONDS = 10
"""From one checkpoint's scores to the next checkpoint: twice the timeout of an unneeded worker."""
_POLL_INTERVAL_S, _TIMEOUT_S = 0.5, 600
_WATCH_ARGUMENTS = ("--watch", f"--set=watch.every={_POLL_INTERVAL_S}", "--set=watch.settle=0")


def run(options: Any) -> dict[str, Any]:
    sides = {}
    for name, is_watch in (("watch", True), ("separate_runs", False)):
        with (
            patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", RAY_ADDRESS="local"),
            tempfile.TemporaryDirectory() as directory,
        ):
            job = unpack_demo(Path(directory))
            sides[name] = {"seconds": _measure_latencies(job, is_watch=is_watch)}
            sides[name]["workers_started"] = len(list(job.parent.glob("logs/*/workers/*.log")))
    # Both sides start their workers for the first checkpoint.
    ours, baseline = (fmean(side["seconds"][1:]) for side in sides.values())
    return {"ours": ours, "baseline": baseline, "ratio": baseline / ours, "unit": "seconds"} | sides


def _measure_latencies(job: Path, *, is_watch: bool) -> list[float]:
    target_directory, latencies, process = job.with_name("checkpoints"), [], None
    source_directory = target_directory.rename(job.with_name("unpublished"))
    target_directory.mkdir()
    with ExitStack() as stack:
        for source in sorted(source_directory.iterdir()):
            time.sleep(IDLE_SECONDS if process else 0)
            # The copy has the modification times from which a watch expects the next checkpoint.
            copy = shutil.copytree(source, job.with_name("copy"), copy_function=shutil.copy)
            copy.rename(target_directory / source.name)
            start_time = time.perf_counter()
            if process is None or not is_watch:
                arguments = _WATCH_ARGUMENTS if is_watch else ()
                process = stack.enter_context(_start_job(job, "--limit=2", *arguments))
            _wait_for_scores(process, job.parent, f"shapes/{source.name}")
            latencies.append(time.perf_counter() - start_time)
    return latencies


@contextmanager
def _start_job(job: Path, *arguments: str) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", "tiif_ray", "run", job, *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


def _wait_for_scores(process: subprocess.Popen[bytes], out: Path, model_name: str) -> None:
    deadline = time.monotonic() + _TIMEOUT_S
    while time.monotonic() < deadline:
        has_exited = process.poll() is not None
        with suppress(tiif_ray.InputError, KeyError):  # The job or the model has no record yet.
            if tiif_ray.load_results(out).scores["models"][model_name]["complete"]:
                return
        if has_exited:
            raise RuntimeError(f"the job exited with {process.returncode} before {model_name}")
        time.sleep(_POLL_INTERVAL_S)
    raise TimeoutError(f"{model_name} is incomplete after {_TIMEOUT_S} s")
