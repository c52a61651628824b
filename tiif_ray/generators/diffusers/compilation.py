"""Regional compilation of a pipeline, when the remaining work amortises it."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from tiif_ray.checkpoints.formats import DENOISERS

log = logging.getLogger(__name__)

# Compilation takes about a minute, and saves at least a fifth of the time.
COMPILE_THRESHOLD_S = 300


class CompilePolicy:
    def __init__(self, modules: Mapping[str, Any], requested: bool | None) -> None:
        """If `requested` is None, the latency of an eager batch decides."""
        self.is_active = False
        self._modules, self._requested = modules, requested
        self._seconds_per_image = 0.0

    def record_latency(self, seconds_per_image: float) -> None:
        self._seconds_per_image = seconds_per_image

    def maybe_compile(self, expected_image_count: int) -> None:
        eager_seconds = self._seconds_per_image * expected_image_count
        is_amortized = self._requested is None and eager_seconds > COMPILE_THRESHOLD_S
        if self.is_active or not (self._requested or is_amortized):
            return
        # A UNet's blocks have several widths, and a grid may have several image sizes.
        torch._dynamo.config.recompile_limit = 64
        for module in find_compile_targets(self._modules):
            module.compile()
        self.is_active = True

    def fall_back_to_eager(self, error: Exception) -> bool:
        """Disable compilation if it caused `error`, and return whether it did."""
        if not self.is_active or not isinstance(error, torch._dynamo.exc.TorchDynamoException):
            return False
        log.warning("torch.compile failed, so generation continues in eager mode: %.300s", error)
        for module in find_compile_targets(self._modules):
            module._compiled_call_impl = None
        self.is_active = self._requested = False
        return True


def find_compile_targets(modules: Mapping[str, Any]) -> list[torch.nn.Module]:
    """The denoiser's repeated blocks, which share their compiled code, and the VAE's decoder."""
    targets = []
    for denoiser in filter(None, map(modules.get, DENOISERS)):
        names = getattr(denoiser, "_repeated_blocks", None) or _list_block_classes(denoiser)
        targets += [module for module in denoiser.modules() if type(module).__name__ in names]
    decoder = getattr(modules.get("vae"), "decoder", None)
    # A causal video decoder, as Qwen-Image has, keeps state in Python lists.
    if decoder is not None and not hasattr(modules["vae"], "clear_cache"):
        targets.append(decoder)
    return targets


def _list_block_classes(denoiser: torch.nn.Module) -> list[str]:
    """For a model without `_repeated_blocks`: the classes in its top-level module lists."""
    lists = [child for child in denoiser.children() if isinstance(child, torch.nn.ModuleList)]
    return [type(block).__name__ for blocks in lists for block in blocks]
