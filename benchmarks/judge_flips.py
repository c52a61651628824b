"""How many verdicts vLLM's batching and compilation flip, with the demo's images and judge."""

from typing import Any

from benchmarks.flip_counts import count_flips

ENGINE_OPTIONS = {
    # On a CPU, profiling the encoder's largest input takes many minutes.
    "compiled": {"enforce_eager": False, "skip_mm_profiling": True},
    "batched": {"enforce_eager": True},
    "reference": {"enforce_eager": True, "max_num_seqs": 1, "enable_prefix_caching": False},
}


def run(options: Any) -> dict[str, Any]:
    variants = {
        name: {"judge": {"backend": "vllm", "dtype": "bfloat16", "options": engine_options}}
        for name, engine_options in ENGINE_OPTIONS.items()
    }
    return count_flips(variants, toy=options.toy)
