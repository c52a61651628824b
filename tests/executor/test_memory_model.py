"""Placement and vLLM's arguments, together, for models and GPUs of real sizes."""

import pytest

from tiif_ray.backends import ResourceRequest
from tiif_ray.config.evaluators import parse_judge_config
from tiif_ray.config.job import ResourcesConfig
from tiif_ray.config.presets import load_presets
from tiif_ray.errors import InputError
from tiif_ray.executor.hardware import GIB
from tiif_ray.llm.vllm_backend import build_engine_arguments
from tiif_ray.llm.vllm_memory import OVERHEAD_GB, get_memory_request
from tiif_ray.scheduler.pools import EvaluatorPool, GeneratorPool
from tiif_ray.scheduler.resources import Node, ResourceManager
from tiif_ray.utils.artifacts import Artifact

QWEN_7B_GB, QWEN_72B_GB = 15.45, 136.7
KV_GB_PER_IMAGE_72B = 1400 * 80 * 2 * 8 * 128 * 2 / GIB  # Tokens, layers, K and V, heads, size.


def place_job(directory, weights_gb, node, **judge_options):
    """Place the `sana` preset and a vLLM judge. Returns vLLM's arguments, and both budgets."""
    with (directory / "model.safetensors").open("wb") as file:
        file.truncate(int(weights_gb * GIB))  # A sparse file.
    (directory / "config.json").write_text("{}")
    config = parse_judge_config({"backend": "vllm", "model": str(directory), **judge_options})
    source = Artifact(str(directory))
    judge = EvaluatorPool(
        "judge", ResourceRequest(device="gpu", **get_memory_request(config, source))
    )
    request = ResourceRequest(device="any", memory_gb=load_presets()["sana"].memory_gb)
    generator = GeneratorPool("generate", request)
    manager = ResourceManager(ResourcesConfig(), can_grow=False)
    manager.update([generator, judge], {"node": node})
    allocations = [manager.preview_allocation(pool)[1] for pool in (judge, generator)]
    arguments = build_engine_arguments(config, source, allocations[0], supports_images=True)
    return arguments, *(allocation.memory_gb for allocation in allocations)


def test_default_job_time_shares_a_24_gb_gpu(tmp_path):
    arguments, judge_gb, generator_gb = place_job(tmp_path, QWEN_7B_GB, Node(8, 1, 22.5))
    assert judge_gb == generator_gb == pytest.approx(21.375)
    assert "gpu_memory_utilization" not in arguments
    assert arguments["max_num_batched_tokens"] == 4096


def test_quantization_fits_the_default_judge_on_a_16_gb_gpu(tmp_path):
    with pytest.raises(InputError, match="judge"):
        place_job(tmp_path, QWEN_7B_GB, Node(8, 1, 16))
    arguments, *_ = place_job(tmp_path, QWEN_7B_GB, Node(8, 1, 16), quantization="fp8_per_tensor")
    assert arguments["quantization"] == "fp8_per_tensor"


@pytest.mark.parametrize("judge_options", [{}, {"gpus": 4}])
def test_72b_judge_colocated_on_four_gpus_caches_a_full_batch_of_images(tmp_path, judge_options):
    arguments, judge_gb, generator_gb = place_job(
        tmp_path, QWEN_72B_GB, Node(64, 4, 79.6), **judge_options
    )
    kv_gb = arguments["kv_cache_memory_bytes"] / GIB
    assert arguments["tensor_parallel_size"] == 4
    assert 4 * kv_gb / KV_GB_PER_IMAGE_72B >= 64
    assert QWEN_72B_GB / 4 + kv_gb + OVERHEAD_GB <= judge_gb
    assert judge_gb == pytest.approx(arguments["gpu_memory_utilization"] * 79.6)
    assert judge_gb + generator_gb == pytest.approx(0.95 * 79.6)
