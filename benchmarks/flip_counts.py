"""Run the demo's job under several execution settings, and count the verdicts that differ."""

import copy
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tiif_ray
from tiif_ray.config.loader import dump_job, load_job
from tiif_ray.demo.unpack import unpack_demo
from tiif_ray.utils.images import decode_image

type Variant = Mapping[str, Mapping[str, Any]]
"""The keys to override, under `model` and `judge`."""


@dataclass(frozen=True)
class _VariantResult:
    seconds: float
    pixels: np.ndarray
    answers: np.ndarray
    p_yes: np.ndarray


def count_flips(variants: Mapping[str, Variant], *, toy: bool) -> dict[str, Any]:
    """Compare each variant with `reference`. The timings are those of `batched` and `reference`."""
    with tempfile.TemporaryDirectory() as directory:
        job = dump_job(load_job(unpack_demo(Path(directory)))[0])
        job |= {"ocr": None, "resources": {"executor": "inline"}}
        if toy:
            job["subset"] = {"count": 1}
        # No execution setting is in a cache key, so each variant needs its own run directory.
        results = {
            name: _run_variant(job | {"out": f"{directory}/{name}"}, variant)
            for name, variant in variants.items()
        }
    reference, seconds = results.pop("reference"), results["batched"].seconds
    return {
        "ours": seconds,
        "baseline": reference.seconds,
        "ratio": reference.seconds / seconds,
        "unit": "seconds (batched against batch size 1)",
        **{name: _compare_results(result, reference) for name, result in results.items()},
    }


def _run_variant(job: dict[str, Any], variant: Variant) -> _VariantResult:
    job = copy.deepcopy(job)
    job["models"][0] |= variant.get("model", {})
    job["judge"] |= variant.get("judge", {})
    start_time = time.perf_counter()
    evaluation = tiif_ray.evaluate(job)
    seconds, [results] = time.perf_counter() - start_time, evaluation.suites
    if not evaluation.complete:
        raise RuntimeError(f"the job of variant {variant} is incomplete: see the log above")
    rows = [row for model in results.models for row in results.read_item_results(model).to_pylist()]
    pixels = np.array([decode_image(results.read_image(row["image"]).data) for row in rows], int)
    answers, p_yes = (np.concatenate([row[key] for row in rows]) for key in ("answers", "p_yes"))
    return _VariantResult(seconds, pixels, answers, p_yes)


def _compare_results(result: _VariantResult, reference: _VariantResult) -> dict[str, Any]:
    differences = abs(result.p_yes - reference.p_yes)
    return {
        "verdicts": len(result.answers),
        "flipped": int((result.answers != reference.answers).sum()),
        "mean_p_yes_difference": float(differences.mean()),
        "largest_p_yes_difference": float(differences.max()),
        "largest_pixel_difference": int(abs(result.pixels - reference.pixels).max()),
    }
