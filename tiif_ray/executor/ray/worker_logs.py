"""Copy each worker's output from its node into the run directory, with secrets redacted."""

import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tiif_ray.executor.ray.actors import ProcessInfo
from tiif_ray.storage.run_directory import RunDirectory
from tiif_ray.utils.redaction import redact_secrets

MAX_OUTPUT_BYTES = 1 << 20
"""The length of the tail that is kept of stdout, and of stderr."""
READ_TIMEOUT_S = 30


class WorkerLogCollector:
    """Best effort: a log that cannot be read or written is skipped."""

    def __init__(self, location: str) -> None:
        self._files = RunDirectory(location).storage
        self._local_node_id = ray.get_runtime_context().get_node_id()
        self._threads = ThreadPoolExecutor(4)
        self._futures: list[Future[None]] = []

    def save_output(self, process: ProcessInfo, name: str) -> None:
        reference = None
        if process.node_id != self._local_node_id:
            node = NodeAffinitySchedulingStrategy(process.node_id, soft=False)
            task = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=node)(_read_output)
            reference = task.remote(process.output_paths).future()

        def copy_output() -> None:
            text = (
                reference.result(READ_TIMEOUT_S)
                if reference
                else _read_output(process.output_paths)
            )
            self._files.write(name, redact_secrets(text).encode())

        self._futures.append(self._threads.submit(copy_output))

    def close(self, timeout: float) -> None:
        wait(self._futures, timeout)
        self._threads.shutdown(wait=False, cancel_futures=True)


def _read_output(paths: Sequence[str]) -> str:
    """Redacted here too, since the node may have secrets that the driver lacks."""
    sections = []
    for path in filter(None, paths):
        with Path(path).open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - MAX_OUTPUT_BYTES, 0))
            sections.append(f"==> {path} <==\n{file.read().decode(errors='replace')}\n")
    return redact_secrets("".join(sections))
