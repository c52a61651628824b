"""Classify a backend's exceptions as the model's failure or the worker's."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tiif_ray.errors import FatalError, ModelError, WorkerError


def is_out_of_memory(error: BaseException) -> bool:
    message = str(error).lower()
    return (
        isinstance(error, MemoryError) or "out of memory" in message or "allocate memory" in message
    )


def free_memory() -> None:
    """Collect a released model's reference cycles, since two models may not fit in memory."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


@contextmanager
def translate_load_errors(source: object) -> Iterator[None]:
    """Convert any error in loading `source` to a ModelError, which fails only that model."""
    try:
        with translate_cuda_errors():
            yield
    except (ModelError, WorkerError, FatalError):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise ModelError(f"{source} does not fit in memory. Set offload or gpus.") from error
        raise ModelError(f"{source}: {type(error).__name__}: {error!s:.600}") from error


@contextmanager
def translate_cuda_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "CUDA error" in str(error):  # Every later call in this process would fail too.
            raise WorkerError(str(error)) from error
        raise
