"""Seconds from the command to its first verdict, with warm caches against cold ones."""

import os
from typing import Any
from unittest.mock import patch

from benchmarks.harness import open_harness

_CACHE_VARIABLES = ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def run(options: Any) -> dict[str, Any]:
    with open_harness(options) as harness:
        # As in any job, the first batch is eager.
        entry = harness.write_pipeline((options.models or ["sana"])[0], 1) | {"compile": None}
        caches = {name: str(harness.directory / name) for name in _CACHE_VARIABLES}
        with patch.dict(os.environ, caches):
            jobs = {state: harness.run_job(entry, harness.judge, 1) for state in ("cold", "warm")}
    phases = {
        state: {
            "first_image_seconds": job.image_times[0][0] - job.start_time,
            "judge_ready_seconds": job.judge_ready_time - job.start_time,
            "first_verdict_seconds": job.verdict_times[0] - job.start_time,
            "whole_job_seconds": job.elapsed_seconds,
        }
        for state, job in jobs.items()
    }
    cold, warm = (phase["first_verdict_seconds"] for phase in phases.values())
    return {"ours": warm, "baseline": cold, "ratio": cold / warm, "unit": "seconds"} | phases
