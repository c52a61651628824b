"""Score text-to-image checkpoints on TIIF-Bench across your GPUs."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Resolved on first use, so that the command line starts without NumPy, Arrow or pydantic.
_EXPORTS = {
    "ImageScore": "tiif_ray.in_process.judge",
    "InputError": "tiif_ray.errors",
    "Job": "tiif_ray.config.job",
    "Judge": "tiif_ray.in_process.judge",
    "Picture": "tiif_ray.records",
    "QuestionResult": "tiif_ray.in_process.judge",
    "Results": "tiif_ray.results",
    "SuiteOverlapWarning": "tiif_ray.in_process.questions",
    "evaluate": "tiif_ray.api",
    "evaluate_model": "tiif_ray.in_process.live_model",
    "gned": "tiif_ray.metrics.ocr_metrics",
    "load_results": "tiif_ray.results",
    "ocr_recall": "tiif_ray.metrics.ocr_metrics",
}


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return [*_EXPORTS, "__version__"]
