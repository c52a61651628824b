"""Candidate vLLM options, timed in both protocols on the judge's own backend, without Ray."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.harness import BenchmarkHarness, Task
from benchmarks.timeline import compute_rate
from benchmarks.variants import measure_variants
from benchmarks.vllm_server import TOKENS_PER_QUESTION, format_official_prompt
from tiif_ray.backends import ResourceAllocation
from tiif_ray.config.evaluators import parse_judge_config
from tiif_ray.evaluators.judges.protocols import SYSTEM_PROMPT
from tiif_ray.evaluators.judges.registry import create_judge_spec
from tiif_ray.executor.hardware import list_gpus
from tiif_ray.llm.base import ChatRequest
from tiif_ray.records import EvaluationInput
from tiif_ray.utils.images import encode_image

_NO_PROFILING = {"skip_mm_profiling": True}
CANDIDATES: dict[str, dict[str, Any]] = {
    "default": {},
    "eager": _NO_PROFILING | {"enforce_eager": True, "max_model_len": 20480},
    "no-graphs": _NO_PROFILING | {"compilation_config": {"cudagraph_mode": "NONE"}},
    "compiled-encoder": _NO_PROFILING | {"compilation_config": {"compile_mm_encoder": True}},
    "decode-graphs": _NO_PROFILING | {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}},
    # A probe, not a candidate: Qwen2.5-VL's 3,420 is not a multiple of 8, as tensor cores prefer.
    "aligned-encoder": {"hf_overrides": {"vision_config": {"intermediate_size": 3456}}},
}
_MAX_IMAGE_COUNT = 320


def measure_candidates(
    harness: BenchmarkHarness, work: Sequence[tuple[Task, Path]], names: Collection[str]
) -> dict[str, Any]:
    """All engines share the GPU's memory, so an 80 GB GPU holds three."""
    selected = [name for name in CANDIDATES if name in ("default", *names)]
    allocation = ResourceAllocation(threads=2)
    if not harness.toy:
        fraction = 0.9 / len(selected)
        memory = {"memory_fraction": fraction, "memory_gb": fraction * min(list_gpus().values())}
        allocation = ResourceAllocation(threads=4, gpus=1, **memory)
    variants = {}
    for name in selected:
        profile_directory = str(harness.output_directory.absolute() / f"judge-{name}")
        profiler = {"profiler": "torch", "torch_profiler_dir": profile_directory}
        profiler |= {"torch_profiler_with_stack": False, "ignore_frontend": True}
        options = harness.judge["options"] | CANDIDATES[name] | {"profiler_config": profiler}
        variants[name] = harness.judge | {"options": options}, allocation, work[:_MAX_IMAGE_COUNT]
    return measure_variants(_prepare, variants)


@contextmanager
def _prepare(
    settings: dict[str, Any], allocation: ResourceAllocation, work: Sequence[tuple[Task, Path]]
) -> Iterator[Any]:
    config, start_time = parse_judge_config(settings), time.perf_counter()
    images = [(task, encode_image(file.read_bytes())) for task, file in work]

    async def open_judge() -> Any:
        return create_judge_spec(config).open(allocation)

    def ask_each_question(task: Task, image: Any) -> Any:
        return judge.evaluate(image, EvaluationInput(task.questions, task.prompt, 0))

    def ask_officially(task: Task, image: Any) -> Any:
        # A random judge gives no valid reply, so this is one attempt of the published length.
        text, token_count = format_official_prompt(task), TOKENS_PER_QUESTION * len(task.questions)
        request = ChatRequest(system=SYSTEM_PROMPT, text=text, image=image, max_tokens=token_count)
        return judge.chat.complete(request)

    async def run_pass(ask: Callable[..., Awaitable[Any]], label: str, count: int) -> list[float]:
        semaphore = asyncio.Semaphore(config.concurrency)

        async def run_one(task: Task, image: Any) -> float:
            async with semaphore:  # The label keeps one pass from hitting another's caches.
                await ask(task, replace(image, id=label + image.id, pixels=None))
            return time.time()

        return sorted(await asyncio.gather(*(run_one(*pair) for pair in images[:count])))

    async def measure() -> dict[str, Any]:
        result = {"start_up_seconds": start_seconds}
        for label, ask in (("per_question", ask_each_question), ("official", ask_officially)):
            result[label] = compute_rate(
                await run_pass(ask, label, len(images)), config.concurrency
            )
        await judge.chat._engine.start_profile()
        await run_pass(ask_each_question, "profile", 16)
        await judge.chat._engine.stop_profile()
        return result

    with asyncio.Runner() as runner, closing(runner.run(open_judge())) as judge:
        runner.run(run_pass(ask_each_question, "warmup", 2))
        start_seconds = time.perf_counter() - start_time
        yield lambda: runner.run(measure())
