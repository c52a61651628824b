"""Save and restore the state of a training process that evaluation would otherwise change."""

import contextlib
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np


@contextlib.contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and, if it has been imported, torch."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        yield


@contextlib.contextmanager
def use_eval_mode(candidates: Iterable[Any]) -> Iterator[None]:
    """Disable gradients and train mode for the candidates that are torch modules."""
    torch = sys.modules.get("torch")
    if torch is None:
        yield
        return
    roots = [candidate for candidate in candidates if isinstance(candidate, torch.nn.Module)]
    # Submodules may differ from their root, as a frozen encoder does.
    modes = [(module, module.training) for root in roots for module in root.modules()]
    try:
        for root in roots:
            root.eval()
        with torch.no_grad():
            yield
    finally:
        for module, is_training in modes:
            module.training = is_training
