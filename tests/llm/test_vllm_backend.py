"""The vLLM backend. Tests marked `vllm` run a real engine, on a GPU where there is one."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import httpx2
import psutil
import pytest
import torch
from huggingface_hub import snapshot_download

import tiif_ray.demo
from tests.support import tiny_llms
from tests.support.images import (
    SMOLVLM,
    create_input,
    create_judge,
    render_shape,
    run_evaluator,
    write_templates,
)
from tiif_ray.backends import ResourceAllocation
from tiif_ray.config.evaluators import VllmJudgeConfig
from tiif_ray.config.yaml_reader import read_yaml
from tiif_ray.errors import FatalError, InputError, WorkerError
from tiif_ray.evaluators.judges.protocols import OfficialProtocolJudge
from tiif_ray.llm.base import ChatRequest
from tiif_ray.llm.model_loading import GIB
from tiif_ray.llm.vllm_backend import build_engine_arguments
from tiif_ray.suites.download import read_templates
from tiif_ray.utils.artifacts import Artifact

GPU_COUNT = torch.cuda.device_count()
ALLOCATION = ResourceAllocation(threads=2, gpus=min(GPU_COUNT, 1))
TOLERANCE = 0.01  # In P(yes), between vLLM and transformers, both in float32.
COLORS = ("red", "blue", "green")
QUESTIONS = tuple(f"Is the circle {color}?" for color in COLORS)
SIZES = ((256, 256), (500, 200), (180, 420))
CASES = [
    (render_shape(c, size=size), create_input(*QUESTIONS))
    for c, size in zip(COLORS, SIZES, strict=True)
]
ONE_QUESTION = (render_shape("red"), create_input("Is there a dog?", seed=1))
EXPECTED_ANSWERS = [
    tuple(question_color == image_color for question_color in COLORS) for image_color in COLORS
]


def requires_vllm(test):
    skip_if_missing = pytest.mark.skipif(find_spec("vllm") is None, reason="vLLM is not installed")
    return pytest.mark.vllm(skip_if_missing(test))


def create_local_judge(backend="vllm", **config):
    min_mass = 0.5 if config["model"] == SMOLVLM["model"] else 0
    return create_judge(**{"backend": backend, "dtype": "float32", "min_mass": min_mass, **config})


def build_arguments(directory, allocation, **config):
    with (directory / "model.safetensors").open("wb") as file:
        file.truncate(16 * GIB)
    source = Artifact(str(directory))
    return build_engine_arguments(
        VllmJudgeConfig(**config), source, allocation, supports_images=True
    )


def test_engine_arguments_stay_within_shared_gpu_budget(tmp_path):
    shared = build_arguments(
        tmp_path, ResourceAllocation(gpus=1, memory_gb=24, memory_fraction=0.3)
    )
    assert shared["gpu_memory_utilization"] == 0.3
    assert 2 * GIB < shared["kv_cache_memory_bytes"] < (0.3 * 80 - 16) * GIB
    assert "kv_cache_memory_bytes" not in build_arguments(tmp_path, ResourceAllocation(gpus=1))


def test_tensor_parallel_engine_uses_multiprocessing(tmp_path):
    arguments = build_arguments(tmp_path, ResourceAllocation(gpus=4), options={"max_num_seqs": 9})
    assert (arguments["tensor_parallel_size"], arguments["distributed_executor_backend"]) == (
        4,
        "mp",
    )
    assert arguments["max_num_seqs"] == 9


def get_descendants(pid=None):
    descendants = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            # Python's own resource tracker exits with its parent.
            if process.status() != "zombie" and "resource_tracker" not in str(process.cmdline()):
                descendants.append(process)
    return descendants


def kill_survivors(processes):
    _, alive = psutil.wait_procs(processes, timeout=20)
    survivors = [process for process in alive if process.status() != "zombie"]
    for process in survivors:
        process.kill()
    return survivors


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny_llms.save_tiny_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def smolvlm():
    try:
        snapshot_download(SMOLVLM["model"], allow_patterns=["model.safetensors"])
    except OSError:
        pytest.skip(f"{SMOLVLM['model']} is not cached, and the hub is unreachable")


@pytest.fixture(scope="module")
def expected(smolvlm):
    return run_evaluator(create_local_judge("transformers", **SMOLVLM), *CASES)


@pytest.fixture(scope="module")
def official(tmp_path_factory):
    templates = write_templates(tmp_path_factory.mktemp("templates"))
    return {"protocol": "official", "templates": templates, "temperature": 0}


@pytest.fixture(scope="module")
def expected_reply(smolvlm, official):
    [result] = run_evaluator(
        create_local_judge("transformers", **SMOLVLM, **official), ONE_QUESTION
    )
    return result.reply.strip()


def assert_close(results, expected):
    for result, reference in zip(results, expected, strict=True):
        assert result.p_yes == pytest.approx(reference.p_yes, abs=TOLERANCE)


@requires_vllm
def test_smolvlm_matches_transformers_under_both_protocols(expected, official, expected_reply):
    async def run_engine():
        evaluator = create_local_judge(**SMOLVLM).open(ALLOCATION)
        engine_processes = get_descendants()
        try:
            results = await asyncio.gather(*(evaluator.evaluate(*case) for case in CASES))
            templates = read_templates(official["templates"])
            official_result = await OfficialProtocolJudge(evaluator.chat, templates, 0, 1).evaluate(
                *ONE_QUESTION
            )
            schema = {"type": "object", "properties": {"color": {"enum": list(COLORS)}}}
            schema |= {"required": ["color"], "additionalProperties": False}
            json_response = await evaluator.chat.complete(
                ChatRequest(text="Name a color.", schema=schema)
            )
        finally:
            evaluator.close()
        return results, official_result, json_response, engine_processes

    results, official_result, json_response, engine_processes = asyncio.run(run_engine())
    assert [result.answers for result in results] == EXPECTED_ANSWERS
    assert_close(results, expected)
    assert [v.input_tokens for v in results] == [v.input_tokens for v in expected]
    assert official_result.reply.strip() == expected_reply
    assert json.loads(json_response.text)["color"] in COLORS
    assert engine_processes and not kill_survivors(engine_processes)


@requires_vllm
def test_qwen_shares_prefix_recovers_lost_image_and_reports_engine_death(qwen):
    cases = [
        (render_shape(c, size=(w + 200, h + 200)), create_input(*QUESTIONS))
        for c in COLORS
        for w, h in SIZES
    ]

    async def run_engine():
        evaluator = create_local_judge(model=qwen).open(ALLOCATION)
        generate = evaluator.chat._engine.generate

        def fail_once(*_):
            evaluator.chat._engine.generate = generate
            raise RuntimeError("the request that carries the pixels is lost")

        try:
            results = await asyncio.gather(*(evaluator.evaluate(*case) for case in cases[1:]))
            evaluator.chat._engine.generate = fail_once
            results.insert(0, await evaluator.evaluate(*cases[0]))
            engine_processes = get_descendants()
            [core] = (process for process in engine_processes if process.ppid() == os.getpid())
            core.kill()
            with pytest.raises(WorkerError):
                await evaluator.evaluate(*cases[0])
        finally:
            evaluator.close()
        return results, engine_processes

    results, engine_processes = asyncio.run(run_engine())
    assert_close(results, run_evaluator(create_local_judge("transformers", model=qwen), *cases))
    assert all(result.cached_tokens > result.input_tokens / 3 for result in results)
    assert not kill_survivors(engine_processes)


WORKER_SCRIPT = """
import asyncio, sys, torch
from tiif_ray.backends import ResourceAllocation
from tiif_ray.config.evaluators import VllmJudgeConfig
from tiif_ray.evaluators.judges.registry import create_judge_spec

async def main():
    config = VllmJudgeConfig(model=sys.argv[1], options={"enforce_eager": True})
    evaluator = create_judge_spec(config).open(ResourceAllocation(gpus=int(sys.argv[2])))
    print("ready", flush=True)
    sys.stdin.read()

asyncio.run(main())
"""


@requires_vllm
def test_engine_exits_when_worker_is_killed(qwen):
    command = [sys.executable, "-c", WORKER_SCRIPT, qwen, str(ALLOCATION.gpus)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        assert b"ready\n" in iter(worker.stdout)
        engine_processes = get_descendants(worker.pid)
        worker.kill()
    assert engine_processes and not kill_survivors(engine_processes)


@pytest.fixture
def server_url(smolvlm):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        # What `vllm serve` runs. That command itself fails under the CPU build's package name.
        *(sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", SMOLVLM["model"]),
        *("--host", "127.0.0.1", "--port", str(port), "--api-key", "local-key"),
        *("--mm-processor-kwargs", json.dumps(SMOLVLM["processor"]), "--dtype", "float32"),
        *("--enforce-eager", "--max-model-len", "2048", "--kv-cache-memory-bytes", str(GIB)),
    ]
    environment = {**os.environ, "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    with subprocess.Popen(command, env=environment) as server:
        try:
            while True:
                assert server.poll() is None, "the server did not start"
                try:
                    httpx2.get(f"http://127.0.0.1:{port}/health").raise_for_status()
                    break
                except httpx2.HTTPError:
                    time.sleep(1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            engine_processes = get_descendants()
            server.terminate()
            kill_survivors(engine_processes)


@requires_vllm
def test_openai_backend_matches_transformers_against_vllm_serve(
    server_url, expected, official, expected_reply, monkeypatch
):
    def create_hosted_judge(model=SMOLVLM["model"], **options):
        return create_judge(backend="openai", model=model, base_url=server_url, **options)

    monkeypatch.setenv("OPENAI_API_KEY", "local-key")
    results = run_evaluator(create_hosted_judge(), *CASES)
    assert_close(results, expected)
    assert {(v.method, v.served_model_id) for v in results} == {("probabilities", SMOLVLM["model"])}

    [official_result] = run_evaluator(create_hosted_judge(**official), ONE_QUESTION)
    assert official_result.reply.strip() == expected_reply

    [wrong_model] = run_evaluator(create_hosted_judge("another-model"), CASES[0])
    monkeypatch.setenv("OPENAI_API_KEY", "wrong-key")
    [wrong_key] = run_evaluator(create_hosted_judge(), CASES[0])
    assert isinstance(wrong_model, FatalError) and "base_url" in str(wrong_model)
    assert isinstance(wrong_key, FatalError) and "OPENAI_API_KEY" in str(wrong_key)


@requires_vllm
def test_ray_sweep_survives_engine_death_and_matches_transformers(smolvlm, tmp_path):
    demo = Path(tiif_ray.demo.__file__).parent
    job = read_yaml(demo / "job.yaml")
    job["suite"], job["subset"] = str(demo / "shapes.jsonl"), {"types": "shape+color"}
    job["models"][0]["checkpoints"] = [str(demo / f"checkpoints/step-{n}") for n in (100, 10000)]
    job["judge"] = {"backend": "vllm", **SMOLVLM, "dtype": "float32", "concurrency": 1}
    finished = threading.Event()

    def kill_after_the_first_verdicts():
        while not finished.wait(0.3):
            with suppress(InputError):  # Until it is a run directory.
                if tiif_ray.load_results(tmp_path).verdicts_table().num_rows and (
                    cores := [p for p in get_descendants() if "EngineCor" in p.name()]
                ):
                    [core] = cores
                    core.kill()
                    return core

    with ThreadPoolExecutor(1) as pool:
        killed = pool.submit(kill_after_the_first_verdicts)
        try:
            results = tiif_ray.evaluate(job, out=tmp_path)
        finally:
            finished.set()
    assert killed.result() and results.complete
    assert not kill_survivors(get_descendants())

    job["judge"] = {"backend": "transformers", **SMOLVLM}
    reference = tiif_ray.evaluate(job, out=tmp_path)
    assert reference.scores["work"]["generated"] == 0
    early, late = (model["overall"] for model in results.scores["models"].values())
    assert late["short"] > early["short"]
    assert late == reference.scores["models"]["shapes/step-10000"]["overall"]


@requires_vllm
@pytest.mark.gpu
@pytest.mark.skipif(not GPU_COUNT, reason="needs a GPU")
@pytest.mark.parametrize("enable_prefix_caching", [True, False])
def test_gpu_answers_follow_their_own_image_under_load(qwen, enable_prefix_caching):
    """Random weights make P(yes) a fingerprint of the image, so nothing is downloaded."""
    images = [render_shape(COLORS[n % 3], size=(200 + 3 * n, 500 - n)) for n in range(150)]
    cases = [(image, create_input(*QUESTIONS)) for image in images]
    options = {"enable_prefix_caching": enable_prefix_caching, "enforce_eager": True}
    spec = create_local_judge(model=qwen, dtype="bfloat16", options=options)
    shared_gpu = ResourceAllocation(threads=2, gpus=1, memory_gb=6, memory_fraction=0.3)
    results = run_evaluator(spec, *cases, allocation=shared_gpu)
    expected = run_evaluator(
        create_local_judge("transformers", model=qwen), *cases, allocation=ALLOCATION
    )
    p_yes, reference = (torch.tensor([r.p_yes for r in values]) for values in (results, expected))
    # Rounding in bfloat16 must be small beside the difference between two images' answers.
    image_distance = (reference - reference.roll(1, 0)).abs().mean()
    errors = (p_yes - reference).abs().mean(1)
    assert errors.mean() < image_distance / 3 and errors.max() < image_distance
