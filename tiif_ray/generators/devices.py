"""Placing a model on the devices that its worker was allocated."""

import os
from typing import Any

import numpy as np
import torch

from tiif_ray.backends import ResourceAllocation
from tiif_ray.config.models import NativeEntry
from tiif_ray.errors import ItemError

_USABLE_MEMORY_FRACTION = 0.9  # The rest is left for the CUDA context and fragmentation.
# torch reads only the first of these that is set, so a default must not hide a later one.
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


class DeviceManager:
    def __init__(self, allocation: ResourceAllocation) -> None:
        # A cluster may declare logical GPUs that do not exist.
        self.gpu_count = min(allocation.gpus, torch.cuda.device_count())
        self._memory_fraction = allocation.memory_fraction or 1.0
        torch.set_num_threads(allocation.threads)
        # Expandable segments fragment less as batch and image sizes change.
        if os.environ.keys().isdisjoint(_ALLOCATOR_VARIABLES):
            os.environ[_ALLOCATOR_VARIABLES[0]] = "expandable_segments:True"
        for index in range(self.gpu_count):
            torch.cuda.set_per_process_memory_fraction(self._memory_fraction, index)
        _disable_library_logging()

    def uses_gpu(self, entry: NativeEntry) -> bool:
        return self.gpu_count > 0 and entry.device != "cpu"

    def get_device(self, entry: NativeEntry) -> torch.device:
        return torch.device("cuda:0" if self.uses_gpu(entry) else "cpu")

    def get_dtype(self, entry: NativeEntry, component: str | None = None) -> torch.dtype:
        if entry.dtype or not self.uses_gpu(entry):
            return getattr(torch, entry.dtype or "float32")
        preset = entry.preset_defaults
        name = preset.component_dtypes.get(component or "") or preset.dtype
        if name is None:
            has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
            name = "bfloat16" if has_bfloat16 else "float16"
        return getattr(torch, name)

    def get_available_bytes(self, index: int = 0) -> int:
        """The memory that this worker can still allocate on one of its GPUs."""
        free, total = torch.cuda.mem_get_info(index)
        budget = min(self._memory_fraction * total, free + torch.cuda.memory_reserved(index))
        return max(int(_USABLE_MEMORY_FRACTION * budget) - torch.cuda.memory_allocated(index), 0)

    def shard_module(self, module: Any) -> None:
        """Distribute a module's blocks over the GPUs, leaving memory for activations."""
        from accelerate import dispatch_model, infer_auto_device_map

        max_memory = {n: int(0.9 * self.get_available_bytes(n)) for n in range(self.gpu_count)}
        blocks = list(getattr(module, "_no_split_modules", None) or ())
        device_map = infer_auto_device_map(module, max_memory, no_split_module_classes=blocks)
        if not all(isinstance(device, int) for device in device_map.values()):
            raise MemoryError
        # The hooks move inputs to each block's GPU, and the output back.
        dispatch_model(module, device_map, force_hooks=True)

    def get_details(self, entry: NativeEntry) -> dict[str, Any]:
        return {
            "device": torch.cuda.get_device_name(0) if self.uses_gpu(entry) else "cpu",
            "dtype": str(self.get_dtype(entry)).removeprefix("torch."),
        }


def copy_mmap_tensors(module: torch.nn.Module) -> None:
    """Weights on the CPU are memory-mapped from files, which a trainer may overwrite."""
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.data = tensor.data.clone()


def to_pixels(images: torch.Tensor, seeds: Any) -> list[np.ndarray | ItemError]:
    """Convert NHWC values from 0 to 1 to uint8 arrays. NaN, which would look black, is an error."""
    has_nan = images.isnan().flatten(1).any(1).tolist()
    pixels = (images.float() * 255).round().to(torch.uint8).contiguous().cpu().numpy()
    return [
        create_nan_error(images.dtype, seed) if is_invalid else image
        for image, is_invalid, seed in zip(pixels, has_nan, seeds, strict=True)
    ]


def create_nan_error(dtype: torch.dtype, seed: int) -> ItemError:
    return ItemError(
        f"the model produced NaN (dtype={str(dtype).removeprefix('torch.')}, seed={seed}). "
        "Check the checkpoint, or set dtype: float32."
    )


def _disable_library_logging() -> None:
    """The conditions that their warnings report are checked here, and raised or recorded."""
    import diffusers
    import huggingface_hub
    import transformers

    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
        library.utils.logging.disable_progress_bar()
    huggingface_hub.utils.disable_progress_bars()
