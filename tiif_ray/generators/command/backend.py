"""The backend for a model that runs in a subprocess, with an environment of its own."""

import os
from base64 import b64decode
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from tiif_ray.backends import ResourceAllocation
from tiif_ray.errors import ModelError
from tiif_ray.generators.base import GeneratorSpec, PromptBatch, get_local_weights_path
from tiif_ray.generators.command.subprocess_client import SubprocessClient, SubprocessExitedError
from tiif_ray.generators.command.tracing import TRACING_DIRECTORY, CommandTrace
from tiif_ray.records import Picture

ADAPTER_DIRECTORY = Path(__file__).parents[2] / "adapters"
_GENERATE_TIMEOUT_S = 600
_MIN_LOAD_TIMEOUT_S = 1800


def get_python_path(code: Sequence[str]) -> list[str]:
    directories = [location for location in code if Path(location).is_dir()]
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [*directories, str(ADAPTER_DIRECTORY), *filter(None, inherited)]


class CommandBackend:
    _spec: GeneratorSpec

    def __init__(self, allocation: ResourceAllocation) -> None:
        self._thread_count = allocation.threads
        self._client: SubprocessClient | None = None
        self._trace: CommandTrace | None = None
        self._process_key: tuple[Any, ...] = ()
        self._weights_path: str | None = None

    def prefetch_weights(self, spec: GeneratorSpec) -> str | None:
        return get_local_weights_path(spec)

    def load(self, spec: GeneratorSpec, weights_path: str | None) -> None:
        entry, code = spec.model.entry, spec.user_code
        process_key = (entry.command, entry.code, code and code.version)
        # A process that has loaded a checkpoint cannot return to having none.
        if process_key != self._process_key or weights_path is None:
            self.close()
        self._spec, self._process_key, self._weights_path = spec, process_key, weights_path
        try:
            self._send_load_request()
        except SubprocessExitedError:
            try:
                self._send_load_request()
            except SubprocessExitedError as error:
                raise ModelError(str(error)) from error

    def generate(self, batch: PromptBatch) -> Sequence[Picture]:
        if not self._client or not self._client.is_running:
            self._send_load_request()
        request = {"prompts": batch.prompts, "seeds": batch.seeds, "settings": batch.settings}
        reply = self._send_request({"do": "generate", **request})
        if "error" in reply:
            raise RuntimeError(f"generate failed: {reply['error']}")
        return list(map(_decode_picture, reply["pictures"]))

    def get_details(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        if self._client:
            self._client.stop()
        if self._trace:
            self._trace.close()

    def _send_load_request(self) -> None:
        if not self._client or not self._client.is_running:
            self._start_process()
        request = {"do": "load", "checkpoint": self._weights_path}
        reply = self._send_request(request, _MIN_LOAD_TIMEOUT_S)
        if "error" in reply:
            self.close()  # It may hold part of these weights.
            raise ModelError(f"load failed: {reply['error']}")

    def _send_request(self, request: Mapping[str, Any], min_timeout_s: float = 0) -> dict[str, Any]:
        assert self._client
        timeout_s = max(self._spec.model.entry.timeout or _GENERATE_TIMEOUT_S, min_timeout_s)
        reply = self._client.send_request(request, timeout_s)
        if self._trace:
            self._trace.save()
        return reply

    def _start_process(self) -> None:
        self.close()
        entry, code = self._spec.model.entry, self._spec.user_code
        environment = os.environ | {"OMP_NUM_THREADS": str(self._thread_count)}
        python_path = get_python_path(entry.code)
        self._trace = CommandTrace(code) if code and code.run_directory else None
        if self._trace:
            environment |= self._trace.environment
            python_path.insert(0, TRACING_DIRECTORY)
        environment["PYTHONPATH"] = os.pathsep.join(python_path)
        self._client = SubprocessClient(entry.command, environment)


def _decode_picture(message: Mapping[str, Any]) -> Picture:
    image: Image.Image | bytes | None = None
    if "rgb" in message:
        image = Image.frombytes("RGB", tuple(message["size"]), b64decode(message["rgb"]))
    elif "file" in message:
        image = b64decode(message["file"])
    truncated = tuple(message.get("truncated") or ())
    return Picture(image, message.get("refusal"), message.get("text"), truncated)
