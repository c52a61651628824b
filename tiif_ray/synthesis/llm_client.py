"""The language model client of a build. Responses are validated and cached in `NAME.calls`."""

import asyncio
import json
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import orjson
from pydantic import BaseModel, ValidationError

from tiif_ray.backends import ResourceAllocation
from tiif_ray.errors import InputError, ItemError
from tiif_ray.llm.base import ChatModel, ChatRequest
from tiif_ray.llm.spec import ChatSpec
from tiif_ray.synthesis.config import BuildConfig, MetaPrompts
from tiif_ray.utils.hashing import compute_digest

log = logging.getLogger(__name__)

_PROGRESS_INTERVAL_S = 30
_KEY_FIELDS = ("text", "system", "image", "examples", "schema", "temperature", "seed", "max_tokens")
"""The fields of `ChatRequest` in a cache key. Changing this list invalidates every `NAME.calls`."""


class ResponseSchema(BaseModel, extra="forbid", str_strip_whitespace=True):
    """The JSON schema of a response.

    The schema is part of the cache key. It includes a subclass's title (by default its name), its
    docstring, its field names and the names of nested classes, so none of these may change.
    """


F = TypeVar("F", bound=ResponseSchema)
T = TypeVar("T")


class ValidationFailure(Exception):
    """A response failed validation. The message is its key in the summary's `rejected`."""


@dataclass
class Usage:
    calls: int = 0
    reused: int = 0
    failed: int = 0
    input_tokens: int = 0
    output_tokens: int = 0


@dataclass
class CachedLlmClient:
    config: BuildConfig
    meta_prompts: MetaPrompts
    cache_path: Path
    """The response cache: a JSON line of key, text and served model id for each call."""
    usage: Usage = field(default_factory=Usage)
    rejection_counts: Counter[str] = field(default_factory=Counter)
    served_model_ids: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._spec = ChatSpec(self.config.llm)
        fingerprints = [source.compute_fingerprint() for source in self._spec.artifacts.values()]
        self._model_key = compute_digest(self._spec.identity, fingerprints)
        self._chat: ChatModel | None = None
        self._load_task: asyncio.Task[ChatModel] | None = None
        self._semaphore = asyncio.Semaphore(self.config.llm.concurrency)
        self._last_log_time = time.monotonic()
        self._cached_responses: dict[str, tuple[str, str | None]] = {}
        try:
            self.cache_path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.cache_path.open("a+b", buffering=0)
        except OSError as error:
            raise InputError(f"{self.cache_path}: cannot be written: {error.strerror}.") from error
        for line in self.cache_path.read_bytes().splitlines():
            with suppress(ValueError, TypeError):  # The line was truncated by a kill.
                key, text, model_id = orjson.loads(line)
                self._cached_responses[key] = text, model_id

    async def request(
        self,
        stage: str,
        text: str,
        schema: type[F],
        example: tuple[str, Any],
        sample_id: object,
        *,
        max_tokens: int,
        low_temperature: bool = False,
    ) -> F:
        """Return one parsed response. `sample_id` distinguishes repeats of the same request."""
        request = ChatRequest(
            system=self.meta_prompts.stages[stage],
            examples=((example[0], _dump_json(example[1])),),
            text=text,
            schema=schema.model_json_schema(),
            # Only new prompts benefit from diversity. The other stages must follow their input.
            temperature=self.config.temperature * (0.5 if low_temperature else 1),
            seed=int(compute_digest(self.config.seed, stage, text, sample_id)[:7], 16),
            max_tokens=max_tokens,
        )
        response = await self._get_response_text(request)
        try:
            # A server without structured output may wrap its JSON in a code fence.
            return schema.model_validate_json(
                response[response.find("{") : response.rfind("}") + 1]
            )
        except ValidationError:
            raise ValidationFailure("malformed or cut short") from None

    async def retry_until_valid(
        self, stage: str, attempt: Callable[[int], Awaitable[T]]
    ) -> T | None:
        """Return the first result that passes validation, or None after `attempts` failures."""
        for attempt_index in range(self.config.attempts):
            try:
                return await attempt(attempt_index)
            except ValidationFailure as reason:
                self.rejection_counts[f"{stage}: {reason}"] += 1
        return None

    def close(self) -> None:
        self._file.close()
        if self._chat:
            self._chat.close()

    async def _get_response_text(self, request: ChatRequest) -> str:
        key = compute_digest(
            self._model_key, {name: getattr(request, name) for name in _KEY_FIELDS}
        )
        if key in self._cached_responses:
            self.usage.reused += 1
        else:
            await self._send_request(key, request)
        text, model_id = self._cached_responses[key]
        if model_id:
            self.served_model_ids.add(model_id)
        return text

    async def _send_request(self, key: str, request: ChatRequest) -> None:
        # One task for all callers, so that a model that cannot load is tried only once.
        self._load_task = self._load_task or asyncio.create_task(self._load_model())
        self._chat = await self._load_task
        try:
            async with self._semaphore:
                response = await self._chat.complete(request)
        except ItemError as error:
            if not self.usage.failed:
                log.warning("A call failed: %s", error)
            self.usage.failed += 1
            raise ValidationFailure("the call failed") from error
        self._cached_responses[key] = response.text, response.served_model_id
        self._file.write(b"\n" + orjson.dumps([key, response.text, response.served_model_id]))
        self.usage.calls += 1
        self.usage.input_tokens += response.input_tokens
        self.usage.output_tokens += response.output_tokens
        if time.monotonic() - self._last_log_time > _PROGRESS_INTERVAL_S:
            self._last_log_time = time.monotonic()
            log.info("  %d calls so far", self.usage.calls)

    async def _load_model(self) -> ChatModel:
        resource_request = self._spec.get_resource_request()
        if resource_request.device == "remote":
            return self._spec.open(ResourceAllocation())
        import torch

        gpus = (
            0
            if resource_request.device == "cpu"
            else min(resource_request.gpus, torch.cuda.device_count())
        )
        if resource_request.device == "gpu" and not gpus:
            raise InputError("llm: this backend needs a GPU, and none is visible. Choose another.")
        return self._spec.open(ResourceAllocation(threads=torch.get_num_threads(), gpus=gpus))


def _dump_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
