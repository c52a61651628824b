"""Timing several variants in one go: they start up in parallel, and are timed one at a time."""

import multiprocessing
import sys
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

type Prepare = Callable[..., AbstractContextManager[Callable[[], dict[str, Any]]]]
"""Loads and warms up a variant, and yields the function that times it."""

_STARTUP_TIMEOUT_S = 1200


def measure_variants(prepare: Prepare, variants: Mapping[str, tuple[Any, ...]]) -> dict[str, Any]:
    """Each variant's result, or its error. Each runs in its own process."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(variants), context) as pool:
        barrier, lock = manager.Barrier(len(variants), timeout=_STARTUP_TIMEOUT_S), manager.Lock()
        futures = {
            name: pool.submit(_run_variant, name, prepare, arguments, barrier, lock)
            for name, arguments in variants.items()
        }
        return {name: future.result() for name, future in futures.items()}


def _run_variant(name: str, prepare: Prepare, arguments: Any, barrier: Any, lock: Any) -> Any:
    sys.stdout, has_waited = sys.stderr, False
    try:
        with prepare(*arguments) as measure:
            has_waited = True
            barrier.wait()
            with lock:
                result = measure()
    except Exception as error:
        traceback.print_exc()
        result = {"error": f"{type(error).__name__}: {error}".partition("\n")[0]}
        if not has_waited:
            barrier.wait()
    print(name, result, flush=True)  # A time limit may end the remaining variants.
    return result
