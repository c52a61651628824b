"""Janus-Pro-7B's shape, against transformers' own `generate` at batch size 1."""

from statistics import fmean
from typing import Any

import torch

from benchmarks import baselines, random_models
from benchmarks.harness import NOOP_JUDGE, BenchmarkHarness, open_harness
from benchmarks.profiling import write_kernel_profile
from tiif_ray.generators.janus.sampling import TokenSampler

BATCH_SIZE = 56  # What a worker chooses on an 80 GB GPU of its own, fixed so that batches align.


def run(options: Any) -> dict[str, Any]:
    with open_harness(options) as harness:
        model = harness.directory / "janus"
        random_models.write_janus(model, harness.toy)
        entry = harness.create_entry("janus-pro-7b", model)
        entry |= {} if harness.toy else {"batch_size": BATCH_SIZE}
        job = harness.run_job(entry, NOOP_JUDGE, batch_count=3)
        seconds, whole_seconds = baselines.run_baseline(
            "generate_janus", model=model, images=harness.get_baseline_images(2), **harness.hardware
        )
        _profile_step(harness, entry["batch_size"])
    (ours, intervals), baseline = job.get_steady_rate(), 1 / fmean(seconds[1:])
    return {
        "ours": ours,
        "baseline": baseline,
        "ratio": ours / baseline,
        "unit": "images/s",
        "job": job.summarize(job.image_times[0][0], intervals),
        "transformers": {"images": len(seconds), "whole_job_seconds": whole_seconds},
    }


@torch.no_grad()
def _profile_step(harness: BenchmarkHarness, batch_size: int) -> None:
    """One step with as many cached tokens as the mean step of a real image has."""
    model = random_models.create_model("janus", harness.toy)
    input_ids = torch.ones(2 * batch_size, 4 if harness.toy else 350, dtype=torch.long)
    input_ids = input_ids.to(model.device)
    sampler = TokenSampler(model, input_ids, input_ids, {})
    sampler.noise.uniform_()
    sampler.step()
    write_kernel_profile(sampler.step, harness.output_directory / "janus-step.txt")
    del sampler, model
    torch.cuda.empty_cache()
