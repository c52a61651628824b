"""`make gpu-check`: the GPU tests, then a sweep of real shape with random weights. Offline."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.options import create_parser
from benchmarks.timing import ROOT
from tiif_ray.errors import InputError

# With the time for writing weights, the total is under 8 minutes.
TEST_TIMEOUT_S, DOCTOR_TIMEOUT_S, SWEEP_TIMEOUT_S = 170, 50, 210
PROMPT_COUNT, TOY_PROMPT_COUNT = 24, 2


def run_step(arguments: Sequence[object], log_file: Path, timeout: float) -> str | None:
    """Run a Python module, printing and logging its output. Return the failure, or None."""
    with (
        log_file.open("w") as log,
        subprocess.Popen(
            [sys.executable, "-u", "-m", *map(str, arguments)],
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            process_group=0,
        ) as process,
    ):

        def copy_output() -> None:
            for line in process.stdout or ():
                for stream in (sys.stdout, log):
                    print(line, end="", file=stream, flush=True)

        (thread := threading.Thread(target=copy_output, daemon=True)).start()
        try:
            exit_code = process.wait(timeout)
            return f"exit code {exit_code}" if exit_code else None
        except subprocess.TimeoutExpired:
            process.terminate()  # A job saves its status and logs on SIGTERM.
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            return f"timed out after {timeout:g} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            thread.join(5)


def run_tests(options: Any) -> str | None:
    files = [file for file in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in file.read_text()]
    arguments = [
        "pytest",
        "-v",
        "-m",
        "gpu",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        *sorted(files),
    ]
    return run_step(arguments, options.output_directory / "tests.log", TEST_TIMEOUT_S)


def run_sweep(options: Any) -> str | None:
    from benchmarks.harness import open_harness

    with open_harness(options) as harness:
        entry = harness.write_pipeline("sana", 2)
        run_directory = options.output_directory / f"run-{time.time_ns()}"
        job = {
            "suite": _resolve_suite(harness.suite),
            "subset": {"count": TOY_PROMPT_COUNT if options.toy else PROMPT_COUNT},
            "out": str(run_directory),
            # The job's own defaults choose the batch size, and whether to compile.
            "models": [{k: v for k, v in entry.items() if k not in ("batch_size", "compile")}],
            "judge": harness.judge,
            "ocr": None,
            "resources": {"gpus": 0 if options.toy else 1},
        }
        (job_file := options.output_directory / "job.yaml").write_text(json.dumps(job, indent=1))
        timeout = SWEEP_TIMEOUT_S * (4 if options.toy else 1)
        doctor_log, log_file = (options.output_directory / f"{n}.log" for n in ("doctor", "sweep"))
        doctor_failure = run_step(["tiif_ray", "doctor", job_file], doctor_log, DOCTOR_TIMEOUT_S)
        failure = run_step(["tiif_ray", "run", job_file], log_file, timeout)
    print(f"Worker logs: {run_directory / 'logs'}")
    return failure or (doctor_failure and f"doctor: {doctor_failure}")


def _resolve_suite(reference: str) -> str:
    return str(path.absolute()) if (path := Path(reference)).exists() else reference


def main(arguments: Sequence[str] | None = None) -> int:
    options = create_parser("python -m benchmarks.gpu_check", __doc__).parse_args(arguments)
    options.output_directory = options.output_directory.absolute() / "gpu-check"
    options.output_directory.mkdir(parents=True, exist_ok=True)
    os.environ["HF_HUB_OFFLINE"] = "1"
    if not options.toy:
        from tiif_ray.executor.hardware import has_gpu

        if not has_gpu():  # Every test would be skipped, which is no pass.
            print("FAILED: no GPU is visible. Pass --toy to rehearse on a CPU.")
            return 1
    results = []
    for name, step in (("GPU tests", run_tests), ("sweep", run_sweep)):
        start_time = time.monotonic()
        try:
            failure = step(options)
        except (InputError, OSError, RuntimeError) as error:
            failure = f"{type(error).__name__}: {error}"
        outcome = f"FAILED ({failure})" if failure else "passed"
        print(f"{name}: {outcome} in {time.monotonic() - start_time:.0f} s", flush=True)
        results.append(failure)
    return int(any(results))


if __name__ == "__main__":
    sys.exit(main())
