"""Checkpoints to scores on one GPU, against the best TIIF runner's method and a tuned script."""

import sys
from statistics import fmean, geometric_mean
from typing import Any

from benchmarks import baselines
from benchmarks.harness import TOY_BATCH_SIZE, BenchmarkHarness, open_harness
from benchmarks.timeline import Timeline, compute_rate
from benchmarks.vllm_server import start_server, write_photographs

# The number of checkpoints, of batches for each, and of images for each in the peer's method.
SIZES = {"flux": (1, 4, 2), "sdxl": (1, 3, 3), "sana": (2, 4, 4)}
TOY_SIZE = (2, 3, 2)


def run(options: Any) -> dict[str, Any]:
    sizes = {name: TOY_SIZE if options.toy else SIZES[name] for name in options.models or SIZES}
    with open_harness(options) as harness:
        thread_count = TOY_BATCH_SIZE if harness.toy else 64
        with start_server(harness) as server:  # It starts while the weights are written.
            entries = {name: harness.write_pipeline(name, size[0]) for name, size in sizes.items()}
            # The baselines generate too few images to saturate a judge, so others are judged.
            files = write_photographs(harness.directory / "photos", 3 * thread_count, harness.toy)
            work = list(zip(harness.get_tasks(len(files)), files, strict=True))
            server.wait_until_ready()
            server_rate = server.measure_rate(work, thread_count)
        images = [{"file": file, "questions": task.questions} for task, file in work]
        offline_rate, _ = baselines.run_baseline(
            "judge_offline", judge=harness.judge, images=images
        )
        models = {}
        for name, entry in entries.items():
            _, batch_count, image_count = sizes[name]
            ours = summarize_sweep(harness.run_job(entry, harness.judge, batch_count))
            peer = _measure_baseline(harness, entry, image_count, 1, server_rate)
            batch_size = entry["batch_size"]
            tuned = _measure_baseline(
                harness, entry, 3 * batch_size, batch_size, offline_rate, True
            )
            models[name] = {
                "ratio": ours["rate"] / peer["rate"],
                "ratio_to_tuned": ours["rate"] / tuned["rate"],
                **{"ours": ours, "peer": peer, "tuned": tuned},
            }
            print(name, models[name], file=sys.stderr)  # A time limit may end the other models.
    ours, peer = (
        geometric_mean(model[side]["rate"] for model in models.values())
        for side in ("ours", "peer")
    )
    unit = "images/s (geometric mean)"
    return {"ours": ours, "baseline": peer, "ratio": ours / peer, "unit": unit, "models": models}


def summarize_sweep(job: Timeline) -> dict[str, Any]:
    rate, intervals = job.get_steady_rate(after=job.judge_ready_time)
    is_overlapped = bool(intervals)
    if not is_overlapped:  # The judge started late, so the stages ran in sequence.
        generation_rate, intervals = job.get_steady_rate()
        judge_rate = compute_rate([job.judge_ready_time, *job.verdict_times], 1)
        rate = 1 / (1 / generation_rate + 1 / judge_rate)
    summary = job.summarize(job.verdict_times[0], intervals)
    return {"rate": rate, "overlapped": is_overlapped} | summary


def _measure_baseline(
    harness: BenchmarkHarness,
    entry: dict[str, Any],
    image_count: int,
    batch_size: int,
    judge_rate: float,
    is_tuned: bool = False,
) -> dict[str, float]:
    """Both baselines generate every image before they judge any."""
    timings, whole_seconds = baselines.run_baseline(
        "generate_images",
        checkpoints=harness.get_baseline_checkpoints(entry, image_count),
        batch_size=batch_size,
        is_tuned=is_tuned,
        **harness.hardware,
    )
    batch_seconds = fmean(seconds for timing in timings for seconds in timing["batches"][1:])
    return {
        "rate": 1 / (batch_seconds / batch_size + 1 / judge_rate),
        "drawing_rate": batch_size / batch_seconds,
        "judging_rate": judge_rate,
        "loading_seconds": fmean(timing["loading"] for timing in timings),
        "generation_process_seconds": whole_seconds,
    }
