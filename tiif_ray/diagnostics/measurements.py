"""Load one backend, time it on a few images, and measure its memory. Each runs in a worker."""

import asyncio
import resource
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import psutil

from tiif_ray.backends import Evaluator, EvaluatorSpec, ResourceAllocation
from tiif_ray.errors import InvalidReplyError
from tiif_ray.executor.hardware import GIB
from tiif_ray.generators.base import GeneratorSpec
from tiif_ray.records import EncodedImage, EvaluationInput, EvaluationResult
from tiif_ray.utils.images import encode_image

Sample = tuple[EncodedImage, EvaluationInput]


@dataclass(frozen=True)
class Measurement:
    """The field names are keys of `doctor --smoke --json`."""

    load_seconds: float
    seconds_per_image: float
    host_memory_gb: float
    gpu_memory_gb: float | None
    """On the fullest of the worker's GPUs. None without a GPU."""


def measure_generator(
    spec: GeneratorSpec, inputs: Sequence[EvaluationInput], allocation: ResourceAllocation
) -> tuple[list[Sample], Measurement]:
    """Generate the first input. If there are more, that was a warm-up, and they are timed."""
    from tiif_ray.generators.runner import GeneratorRunner

    samples, spec = [], _detach_from_run_directory(spec)
    with closing(GeneratorRunner(allocation)) as runner:
        for batch in filter(None, (inputs[:1], inputs[1:])):
            start_time = time.monotonic() - runner.load_seconds
            prompts, seeds = [item.prompt for item in batch], [item.seed for item in batch]
            pictures = runner.generate(spec, prompts, seeds, expected_count=len(inputs))
            seconds = (time.monotonic() - runner.load_seconds - start_time) / len(batch)
            for picture, item in zip(pictures, batch, strict=True):
                if isinstance(picture, Exception):
                    raise picture
                if picture.image is not None:  # A refusal is a valid result.
                    samples.append((encode_image(picture.image), item))
        return samples, Measurement(runner.load_seconds, seconds, *_measure_memory(allocation))


def measure_evaluator(
    spec: EvaluatorSpec,
    controls: Sequence[Sample],
    samples: Sequence[Sample],
    allocation: ResourceAllocation,
) -> tuple[list[EvaluationResult | Exception], Measurement]:
    """Evaluate `controls` as a warm-up, then time `samples`. Returns the results of both."""

    async def evaluate() -> tuple[list[EvaluationResult | Exception], Measurement]:
        start_time = time.monotonic()
        with closing(_detach_from_run_directory(spec).open(allocation)) as evaluator:
            load_seconds = time.monotonic() - start_time
            results = await asyncio.gather(*(_evaluate_control(evaluator, c) for c in controls))
            start_time = time.monotonic()
            results += await asyncio.gather(*(evaluator.evaluate(*pair) for pair in samples))
            seconds = (time.monotonic() - start_time) / len(samples)
            return results, Measurement(load_seconds, seconds, *_measure_memory(allocation))

    with ThreadPoolExecutor(1) as thread:  # The caller may be running an event loop.
        return thread.submit(lambda: asyncio.run(evaluate())).result()


def _detach_from_run_directory[S](spec: S) -> S:
    """With `user_code`, a backend would record the files that it loads in the run directory."""
    untyped_spec: Any = spec
    return replace(untyped_spec, user_code=None) if hasattr(spec, "user_code") else spec


async def _evaluate_control(evaluator: Evaluator, control: Sample) -> EvaluationResult | Exception:
    try:
        return await evaluator.evaluate(*control)
    except InvalidReplyError as error:  # A sound judge may decline to discuss a blank image.
        return error


def _measure_memory(allocation: ResourceAllocation) -> tuple[float, float | None]:
    """Host and GPU memory in GiB, including subprocesses such as vLLM's engine."""
    unit = 1 if sys.platform == "darwin" else 1024
    host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    for child in psutil.Process().children(recursive=True):
        host_bytes += child.memory_info().rss
    if not allocation.gpus:
        return host_bytes / GIB, None
    import torch

    # torch's allocator caches freed blocks, so the memory in use now is the peak.
    usages = map(torch.cuda.mem_get_info, range(torch.cuda.device_count()))
    return host_bytes / GIB, max(((total - free) / GIB for free, total in usages), default=None)
