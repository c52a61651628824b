"""One `tiif-ray` command, with its time and its own process's memory."""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]


def time_command(*arguments: object) -> tuple[float, float]:
    """Seconds, and the peak resident MB of the command, without the workers that it starts."""
    command = [sys.executable, "-m", "tiif_ray", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as errors:
        start_time, peak = time.perf_counter(), 0
        process = psutil.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=errors)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(min(0.1, 0.002 + (time.perf_counter() - start_time) / 100))
        seconds = time.perf_counter() - start_time
        if process.returncode:
            errors.seek(0)
            raise RuntimeError(f"{' '.join(command)} failed:\n{errors.read()}")
    return seconds, peak / 1e6
