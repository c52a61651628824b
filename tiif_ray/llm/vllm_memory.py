"""vLLM's GPU memory: one model for the resource request and for the engine's arguments."""

import math
from typing import Any

from tiif_ray.backends import ResourceAllocation
from tiif_ray.config.evaluators import VllmChatConfig
from tiif_ray.llm.model_loading import GIB, get_weights_size_gb
from tiif_ray.utils.artifacts import Artifact

OVERHEAD_GB = 3.0
"""On each GPU at `SMALL_STEP_TOKENS`: activations, CUDA graphs and the CUDA context."""
# Outside its own server vLLM defaults to 2048 tokens a step, which is under two images.
SMALL_STEP_TOKENS, LARGE_STEP_TOKENS = 4096, 16384
LARGE_STEP_EXTRA_GB = 1.0
MIN_KV_RATIO, PREFERRED_KV_RATIO = 0.06, 0.3
"""KV cache size over stored weight size. For Qwen2.5-VL-7B: 12 and 60 images of 1024 px."""
MIN_KV_GB = 0.5
_LARGE_STEP_MIN_SPARE_GB = 4
_QUANTIZED_RATIOS = {"fp8": 0.6, "bitsandbytes": 0.4}  # Embeddings stay in 16 bits.


def get_loaded_weights_gb(config: VllmChatConfig, source: Artifact) -> float:
    """Return the weights' size in GPU memory, over all GPUs, or 0 if it is unknown."""
    stored_gb = get_weights_size_gb(source)
    for method, ratio in _QUANTIZED_RATIOS.items():
        if stored_gb and (config.quantization or "").startswith(method):
            return stored_gb if _is_stored_quantized(source) else ratio * stored_gb
    return 2 * stored_gb if config.dtype == "float32" else stored_gb


def get_memory_request(config: VllmChatConfig, source: Artifact) -> dict[str, Any]:
    """Return the memory fields of the `ResourceRequest`."""
    if config.memory_gb:
        return {"memory_gb": config.memory_gb}
    if not (stored_gb := get_weights_size_gb(source)):
        return {}
    min_kv_gb = max(MIN_KV_RATIO * stored_gb, MIN_KV_GB)
    extra_kv_gb = (PREFERRED_KV_RATIO - MIN_KV_RATIO) * stored_gb
    return {
        "memory_gb": get_loaded_weights_gb(config, source) + min_kv_gb,
        "overhead_gb": OVERHEAD_GB,
        "elastic_gb": extra_kv_gb + LARGE_STEP_EXTRA_GB * config.gpus,
    }


def get_memory_arguments(
    config: VllmChatConfig, source: Artifact, allocation: ResourceAllocation
) -> dict[str, Any]:
    """Return the engine arguments that keep vLLM within `allocation`."""
    spare_gb = math.inf
    if allocation.memory_gb and (weights_gb := get_loaded_weights_gb(config, source)):
        spare_gb = allocation.memory_gb - weights_gb / allocation.gpus - OVERHEAD_GB
    is_large_step = spare_gb >= _LARGE_STEP_MIN_SPARE_GB
    arguments: dict[str, Any] = {
        "max_num_batched_tokens": LARGE_STEP_TOKENS if is_large_step else SMALL_STEP_TOKENS
    }
    if allocation.memory_fraction is not None:
        arguments["gpu_memory_utilization"] = allocation.memory_fraction
        if math.isfinite(spare_gb):
            # A fixed size skips vLLM's memory profiling, which a colocated process invalidates.
            kv_gb = max(spare_gb - LARGE_STEP_EXTRA_GB * is_large_step, MIN_KV_GB)
            arguments["kv_cache_memory_bytes"] = int(kv_gb * GIB)
    return arguments


def _is_stored_quantized(source: Artifact) -> bool:
    try:
        return b'"quantization_config"' in source.read_bytes("config.json")
    except FileNotFoundError:  # vLLM reports it.
        return False
