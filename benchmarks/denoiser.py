"""Milliseconds per image and step of each candidate optimisation, against eager mode."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

from benchmarks import random_models
from benchmarks.denoiser_candidates import CANDIDATES, Candidate
from benchmarks.harness import PRESETS, TOY_SETTINGS
from benchmarks.profiling import time_call, write_kernel_profile
from benchmarks.variants import measure_variants
from tiif_ray.config.presets import load_presets


def run(options: Any) -> dict[str, Any]:
    models = {}
    for model in options.models or CANDIDATES:
        variants = {
            name: (model, candidate, options.toy, options.output_directory / f"{model}-{name}.txt")
            for name, candidate in CANDIDATES[model].items()
            if name in ("default", *(options.variants or [name]))
        }
        models[model] = measure_variants(_prepare, variants)
    ours, eager = (
        geometric_mean(variants["default"][key] for variants in models.values())
        for key in ("step_ms", "eager_step_ms")
    )
    unit = "ms per image and step (geometric mean)"
    return {"ours": ours, "baseline": eager, "ratio": eager / ours, "unit": unit, "models": models}


@contextmanager
def _prepare(model: str, candidate: Candidate, toy: bool, profile_file: Path) -> Iterator[Any]:
    torch.set_grad_enabled(False)
    preset = load_presets()[PRESETS[model]]
    batch_size, pipeline = preset.batch_size or 1, random_models.create_model(model, toy)
    if toy:  # Rounding in bf16 would hide a wrong candidate.
        pipeline.to(torch.float32)
    name = "unet" if model == "sdxl" else "transformer"
    denoiser, calls = pipeline.components[name].eval().requires_grad_(False), []
    settings = (
        {"width": 1024, "height": 1024} | preset.settings | (TOY_SETTINGS[model] if toy else {})
    )
    with denoiser.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        pipeline(
            ["a cat"] * batch_size, output_type="latent", **settings | {"num_inference_steps": 1}
        )
    del pipeline
    gc.collect()

    def run_step() -> Any:
        return denoiser(*calls[0][0], **calls[0][1])[0]

    reference, start_time = run_step().float(), time.perf_counter()
    candidate.apply({name: denoiser})
    error = float((run_step().float() - reference).norm() / reference.norm())
    compile_seconds = time.perf_counter() - start_time
    torch.cuda.empty_cache()

    def measure() -> dict[str, Any]:
        step_seconds = time_call(run_step, repeat_count=9)
        write_kernel_profile(run_step, profile_file)
        result = {"step_ms": 1e3 * step_seconds / batch_size, "relative_error": error}
        if candidate == Candidate():
            with torch.compiler.set_stance("force_eager"):
                result["eager_step_ms"] = 1e3 * time_call(run_step, repeat_count=5) / batch_size
        torch.cuda.empty_cache()
        return result | {"compile_seconds": compile_seconds, "batch_size": batch_size}

    yield measure
