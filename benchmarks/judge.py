"""The judge alone on a GPU, in both protocols, against the official script and the best peer."""

import time
from typing import Any

import torch

from benchmarks.harness import TOY_BATCH_SIZE, open_harness
from benchmarks.judge_candidates import measure_candidates
from benchmarks.timeline import compute_rate
from benchmarks.vllm_server import start_server, write_photographs

# Qwen2.5-VL-7B on a 1024-pixel image and five questions: 2 x 6.5e9 weights x 1,490 tokens in the
# language model, 2 x 0.68e9 x 5,476 patches in the vision tower, and 1 TFLOP of attention.
QWEN_BILLION_PARAMETERS, QWEN_TFLOP_PER_IMAGE = 8.3, 28


def run(options: Any) -> dict[str, Any]:
    thread_count, serial_count, peer_count = (TOY_BATCH_SIZE, 2, 4) if options.toy else (64, 9, 256)
    with open_harness(options) as harness:
        count = serial_count + peer_count
        count = count if harness.toy else min(max(len(harness.tasks), count), 1000)
        with start_server(harness) as server:
            directory = harness.directory / "images"
            files = write_photographs(
                directory / "all/photos/short_description", count, harness.toy
            )
            work = list(zip(harness.get_tasks(count), files, strict=True))
            server_start_seconds = server.wait_until_ready()
            serial_rate = server.measure_rate(work[:serial_count], 1)
            peer_rate = server.measure_rate(work[serial_count:][:peer_count], thread_count)
        job = harness.run_job({"name": "photos", "images": str(directory)}, harness.judge, count)
        candidates = measure_candidates(harness, work, options.variants or ())
        is_qwen = round(harness.judge_parameter_count / 1e9, 1) == QWEN_BILLION_PARAMETERS
        tflops = _measure_matmul_tflops() if is_qwen and not harness.toy else None
    verdict_times = job.verdict_times
    ours, protocol_rate = (
        compute_rate(verdict_times, thread_count),
        candidates["default"]["official"],
    )
    return {
        "ours": ours,
        "baseline": peer_rate,
        "ratio": ours / peer_rate,
        "unit": "images/s",
        "official": serial_rate,
        "ratio_to_official": ours / serial_rate,
        "official_protocol": {"ours": protocol_rate, "ratio": protocol_rate / peer_rate},
        "matrix_product_tflops": tflops,
        "share_of_prefill_limit": tflops and ours * QWEN_TFLOP_PER_IMAGE / tflops,
        "server_start_up_seconds": server_start_seconds,
        "job": job.summarize(
            verdict_times[0], [(verdict_times[thread_count - 1], verdict_times[-1])]
        ),
        "candidates": candidates,
    }


def _measure_matmul_tflops(side: int = 8192, product_count: int = 2000) -> float:
    """The bf16 rate that the GPU sustains for several seconds, within its power limit."""
    matrix = torch.randn(side, side, dtype=torch.bfloat16, device="cuda")
    product = matrix @ matrix
    torch.cuda.synchronize()
    start_time = time.perf_counter()
    for _ in range(product_count):
        torch.mm(matrix, matrix, out=product)
    torch.cuda.synchronize()
    return product_count * 2 * side**3 / (time.perf_counter() - start_time) / 1e12
