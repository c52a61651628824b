"""`Judge.score` against the same loaded backend called directly, with its overhead and memory."""

import asyncio
import gc
import hashlib
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import psutil
from PIL import Image

import tiif_ray
from tiif_ray.backends import Evaluator, ResourceAllocation
from tiif_ray.evaluators.judges.registry import create_judge_spec
from tiif_ray.records import EncodedImage, EvaluationInput

BATCH_SIZES = (1, 8, 256)
QUESTIONS = tuple(f"Is there object {index} in the image?" for index in range(5))
SIDE = 64
ITERATIONS_PER_IMAGE = 80_000


class WorkingJudge:
    """A fixed amount of computation per image, without the GIL, as a model's forward pass is."""

    def __init__(self, iterations: int) -> None:
        self._iterations = iterations

    def judge(self, image: Image.Image, questions: Sequence[str]) -> list[float]:
        hashlib.pbkdf2_hmac("sha256", b"", b"", self._iterations)
        return [0.9] * len(questions)


def run(options: Any) -> dict[str, Any]:
    image_count, call_count = (8, 200) if options.toy else (256, 10_000)
    pixels = np.random.default_rng(0).integers(0, 256, (image_count, SIDE, SIDE, 3), np.uint8)
    images = list(map(Image.fromarray, pixels))
    with tiif_ray.Judge(_get_config(ITERATIONS_PER_IMAGE)) as judge:
        rates = {
            f"batch {size}": _compare_rates(judge, images, size, 1 if options.toy else 3)
            for size in BATCH_SIZES
        }
    with tiif_ray.Judge(_get_config(1)) as judge:
        latencies = [
            _time_call(lambda: judge.score(images[:1], "p", QUESTIONS)) for _ in range(200)
        ]
        memory_before = _get_memory_mb()
        for index in range(call_count):
            judge.score(images[index % image_count], f"prompt {index}", QUESTIONS)
        memory_growth_mb = _get_memory_mb() - memory_before
    return {
        **min(rates.values(), key=lambda rate: rate["ratio"]),
        "unit": "images/s",
        **rates,
        "overhead_ms": statistics.median(latencies) * 1000,
        "calls": call_count,
        "memory_growth_mb": memory_growth_mb,
    }


def _get_config(iterations: int) -> dict[str, Any]:
    backend = "benchmarks.in_process:WorkingJudge"
    return {"backend": backend, "device": "cpu", "options": {"iterations": iterations}}


def _compare_rates(
    judge: tiif_ray.Judge, images: list[Image.Image], batch_size: int, repeat_count: int
) -> dict[str, float]:
    """The two alternate on each batch, so that a change of load affects both."""
    inputs = EvaluationInput(QUESTIONS, "p", 0)
    seconds = {"ours": 0.0, "baseline": 0.0}

    async def open_backend() -> Evaluator:
        return create_judge_spec(judge.config).open(ResourceAllocation())

    async def evaluate(batch: list[Image.Image]) -> None:
        await asyncio.gather(*(backend.evaluate(EncodedImage("", b"", i), inputs) for i in batch))

    with asyncio.Runner() as runner:
        backend = runner.run(open_backend())
        for start in [*range(0, len(images), batch_size)] * repeat_count:
            batch = images[start : start + batch_size]
            seconds["ours"] += _time_call(lambda batch=batch: judge.score(batch, "p", QUESTIONS))
            seconds["baseline"] += _time_call(lambda batch=batch: runner.run(evaluate(batch)))
        backend.close()
    rates = {name: len(images) * repeat_count / total for name, total in seconds.items()}
    return rates | {"ratio": rates["ours"] / rates["baseline"]}


def _time_call(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def _get_memory_mb() -> float:
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6
