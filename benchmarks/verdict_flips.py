"""How many verdicts the generator's batching and compilation flip, on the demo's trained models."""

from typing import Any

from benchmarks.flip_counts import count_flips

MODEL_SETTINGS = {
    "reference": {"batch_size": 1, "compile": False},
    "batched": {"batch_size": 8, "compile": False},
    "compiled": {"batch_size": 8, "compile": True},
}


def run(options: Any) -> dict[str, Any]:
    variants = {
        name: {"model": settings | {"dtype": "bfloat16"}}  # A GPU's usual precision.
        for name, settings in MODEL_SETTINGS.items()
    }
    return count_flips(variants, toy=options.toy)
