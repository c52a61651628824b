"""Images a second through real Ray and a real run directory, when the models cost nothing."""

import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.noop_backends import write_job
from benchmarks.timing import time_command
from tiif_ray.storage.run_directory import RunDirectory


def run(options: Any) -> dict[str, Any]:
    prompt_count = 50 if options.toy else 1250
    small, large = (_measure_job(prompt_count, checkpoint_count) for checkpoint_count in (2, 20))
    return {
        "ours": large["rate"],
        "baseline": small["rate"],
        "ratio": large["rate"] / small["rate"],
        "unit": "images/s",
        "large": large,
        "small": small,
    }


def _measure_job(prompt_count: int, checkpoint_count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        rows = (
            {
                "short": f"thing {n}",
                "long": f"long thing {n}",
                "questions": [f"{n}, {q}?" for q in range(5)],
            }
            for n in range(prompt_count)
        )
        (directory / "suite.jsonl").write_text("\n".join(map(json.dumps, rows)))
        seconds, memory = time_command("run", write_job(directory, "suite.jsonl", checkpoint_count))
        run_directory = RunDirectory(str(directory / "out"))
        groups = [
            run_directory.segments.read(g)
            for g in run_directory.storage.list_names("records")
            if len(g) == 32
        ]
        first = min(records["images"]["time"][0].as_py() for records in groups)
        last = max(records["verdicts"]["time"][-1].as_py() for records in groups)
    images = 2 * prompt_count * checkpoint_count
    # From the first image to the last verdict.
    rate = images / (last - first) * 1e9
    return {"images": images, "rate": rate, "whole_job_seconds": seconds, "driver_mb": memory}
