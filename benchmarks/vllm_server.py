"""How other runners judge: the official protocol, by the openai client, against vLLM's server."""

import base64
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import openai
from PIL import Image

from benchmarks.harness import BenchmarkHarness, Task
from benchmarks.report import create_noise_image
from benchmarks.timeline import compute_rate
from tiif_ray.evaluators.judges.protocols import SYSTEM_PROMPT

TOKENS_PER_QUESTION = 14  # The mean of the published replies. A random judge never stops by itself.
# Upstream's templates may not be shipped. Only length matters here, and this is about theirs.
_TEMPLATE = (
    "Look closely at the picture that follows, and then go through this list of questions about "
    "what it shows:\n\n{}\n\nGive one line for each question, in the order in which they are "
    "asked. Begin the line with the word yes or the word no, and finish it with what you saw that "
    "decided the matter. Do not give two answers to one question, do not put two answers on one "
    "line, and do not add an introduction or a summary. Before you reply, check that you have as "
    "many lines as there are questions."
)


def format_official_prompt(task: Task) -> str:
    return _TEMPLATE.format("\n".join(question.strip() for question in task.questions))


def write_photographs(directory: Path, count: int, toy: bool) -> list[Path]:
    """All differ, so that no cache hits."""
    directory.mkdir(parents=True)
    pixels = np.asarray(create_noise_image(np.random.default_rng(0)))[
        :: 8 if toy else 1, :: 8 if toy else 1
    ]

    def write_file(n: int) -> Path:
        shifted = np.roll(pixels, divmod(n, len(pixels)), (0, 1))
        Image.fromarray(shifted).save(directory / f"{n}.png", compress_level=1)
        return directory / f"{n}.png"

    with ThreadPoolExecutor() as pool:
        return list(pool.map(write_file, range(count)))


class Server:
    def __init__(self, process: subprocess.Popen[bytes], client: openai.OpenAI) -> None:
        self._process, self._client, self._start_time = process, client, time.time()

    def wait_until_ready(self) -> float:
        """The seconds from its start until it was seen to answer."""
        while self._process.poll() is None:
            with suppress(openai.APIConnectionError):
                self._client.models.list()
                return time.time() - self._start_time
            time.sleep(0.25)
        raise RuntimeError("vLLM's server did not start. Its log is above.")

    def measure_rate(self, work: Sequence[tuple[Task, Path]], thread_count: int) -> float:
        """Images a second, once each thread has had its first reply."""
        with ThreadPoolExecutor(thread_count) as pool:
            return compute_rate(
                sorted(pool.map(self._send_request, *zip(*work, strict=True))), thread_count
            )

    def _send_request(self, task: Task, file: Path) -> float:
        url = f"data:image/png;base64,{base64.b64encode(file.read_bytes()).decode()}"
        text = format_official_prompt(task)
        parts = [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": url}}]
        self._client.chat.completions.create(
            model="judge",
            messages=[
                {"role": "system", "content": SYSTEM_PROMPT},
                {"role": "user", "content": parts},
            ],
            temperature=1.0,
            max_tokens=TOKENS_PER_QUESTION * len(task.questions),
            extra_body={"ignore_eos": True},
        )
        return time.time()


@contextmanager
def start_server(harness: BenchmarkHarness) -> Iterator[Server]:
    """Starts it, and does not wait for it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    judge, key = harness.judge, secrets.token_hex()
    command = [
        # What `vllm serve` runs. That command is not found under the CPU build's package name.
        *(sys.executable, "-m", "vllm.entrypoints.openai.api_server", f"--model={judge['model']}"),
        *("--host=127.0.0.1", f"--port={port}", "--served-model-name=judge", "--load-format=dummy"),
        *(f"--dtype={judge['dtype']}", f"--mm-processor-kwargs={json.dumps(judge['processor'])}"),
        # This leaves memory for creating weights. 64 requests use 6 GiB of KV cache.
        *(
            "--gpu-memory-utilization=0.4",
            f"--kv-cache-memory-bytes={(1 if harness.toy else 10) << 30}",
        ),
        "--max-model-len=4096",
        *["--enforce-eager"] * harness.toy,
    ]
    environment = os.environ | {
        "VLLM_API_KEY": key,
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_LOGGING_LEVEL": "WARNING",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0)
    with client, subprocess.Popen(command, env=environment, stdout=2, process_group=0) as process:
        try:
            yield Server(process, client)
        finally:
            with suppress(ProcessLookupError):  # Its engine, which holds the GPU, is in its group.
                os.killpg(process.pid, signal.SIGKILL)
