"""Time every command, the Python API and job submission on one sweep of no-op models.

python -m benchmarks.interfaces 40 suite.jsonl

The job is also submitted if RAY_API_SERVER_ADDRESS names a cluster that can import `benchmarks`.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.noop_backends import write_job
from benchmarks.timing import ROOT

_TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_LIVE_MODEL_PROGRAM = """
from benchmarks.noop_backends import Generator
generator = Generator()
generator.load({checkpoint!r})
judge = dict(backend="benchmarks.noop_backends:Judge")
tiif_ray.evaluate_model(generator.generate, suite={suite!r}, judge=judge, ocr=None)
"""


def list_steps(job: Path, suite: str) -> dict[str, list[object]]:
    """Each step's command line. They run in order, and the last two delete results."""
    directory, out = job.parent, job.with_name("out")

    def use_command(*arguments: object) -> list[object]:
        return [sys.executable, "-m", "tiif_ray", *arguments]

    def use_api(program: str) -> list[object]:
        return [sys.executable, "-c", f"import tiif_ray\n{program}"]

    checkpoint, results = directory / "checkpoints/step-0", f"tiif_ray.load_results({str(out)!r})"
    stats_options = ("--encoder", _TEXT_ENCODER, "--out", directory / "stats.html")
    steps = {
        "--help": use_command("--help"),
        "presets": use_command("presets"),
        "schema": use_command("schema"),
        "suite check": use_command("suite", "check", suite),
        "suite stats": use_command("suite", "stats", suite, *stats_options),
        "suite export": use_command("suite", "export", suite, directory / "suite"),
        "doctor": use_command("doctor", job),
        "doctor --smoke": use_command("doctor", job, "--smoke"),
        "run --dry-run": use_command("run", job, "--dry-run"),
        "run": use_command("run", job),
        "evaluate": use_api(f"tiif_ray.evaluate({str(job)!r}, out={str(directory / 'api')!r})"),
    }
    if "RAY_API_SERVER_ADDRESS" in os.environ:
        submit = [Path(sys.executable).with_name("ray"), "job", "submit", "--"]
        steps["ray job submit"] = submit + use_command("run", job, "--out", directory / "submitted")
    return steps | {
        "evaluate_model, one model": use_api(
            _LIVE_MODEL_PROGRAM.format(checkpoint=str(checkpoint), suite=suite)
        ),
        "run, with nothing to do": use_command("run", job),
        "status": use_command("status", out),
        "score": use_command("score", out),
        "compare": use_command("compare", out, "instant/step-0", "instant/step-1"),
        "report": use_command("report", out),
        "agree": use_command("agree", out, directory / "api"),
        "export --to csv": use_command("export", out, directory / "csv", "--to", "csv"),
        "export --to official": use_command("export", out, directory / "tiif", "--to", "official"),
        "load_results().scores": use_api(f"{results}.scores"),
        "load_results().verdicts_table()": use_api(f"{results}.verdicts_table()"),
        "remove, one model": use_command("remove", out, "--models", "instant/step-1", "--yes"),
        "prune": use_command("prune", out, "--keep-images", "best:1", "--yes"),
    }


def main(checkpoint_count: int, suite: str) -> None:
    suite = str(path.absolute()) if (path := Path(suite)).exists() else suite
    with tempfile.TemporaryDirectory() as directory:
        job = write_job(Path(directory), suite, checkpoint_count)
        for name, command in list_steps(job, suite).items():
            start_time = time.perf_counter()
            process = subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True)
            has_found_faults = name == "suite check" and process.returncode == 1
            if process.returncode and not has_found_faults:
                sys.exit(f"{name} failed:\n{(process.stdout + process.stderr).decode()}")
            print(f"{name}: {time.perf_counter() - start_time:.1f} s", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
