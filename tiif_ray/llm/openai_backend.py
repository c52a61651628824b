"""A chat model behind OpenAI's chat completions API: OpenAI, Azure, `vllm serve` and others.

No response about an evaluated image changes how another image is judged. If a response suggests
that the server lacks a feature or is down, a probe request about a blank image decides.
"""

import asyncio
import base64
import io
import logging
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import openai
from PIL import ExifTags, Image

from tiif_ray.backends import ResourceAllocation
from tiif_ray.config.evaluators import OpenAiChatConfig
from tiif_ray.errors import FatalError, InputError, ItemError, ItemRejectedError
from tiif_ray.llm.base import ChatRequest, ChatResponse, QuestionRequest, get_pixels
from tiif_ray.llm.openai_errors import (
    find_rejected_parameter,
    get_fatal_error_advice,
    get_status_code,
    is_content_rejection,
)
from tiif_ray.records import EncodedImage
from tiif_ray.utils.concurrency import gather_all
from tiif_ray.utils.images import encode_image

log = logging.getLogger(__name__)

PROBE_QUESTION = "Is this image blank? Answer yes or no."
_TOKEN_LIMIT = "max_completion_tokens"
_FIRST_TOKEN_PARAMETERS = {"temperature": 0, "logprobs": True, "top_logprobs": 20, _TOKEN_LIMIT: 1}
_UNSUPPORTED_PARAMETER_WARNINGS = {
    "logprobs": "%s returns no logprobs, so its complete replies are parsed instead.",
    "temperature": "%s rejects the temperature parameter, so it samples at its own default.",
}


@dataclass(frozen=True)
class _Call:
    request: ChatRequest
    image_part: Mapping[str, Any] | None
    parameters: Mapping[str, Any]
    """Optional parameters. One that the server rejects is omitted."""


@dataclass
class _CallResult:
    completions: list[Any] = field(default_factory=list)
    """Every billed completion. The last one holds the reply."""
    unsupported: set[str] = field(default_factory=set)


class OpenAiChat:
    def __init__(self, config: OpenAiChatConfig, allocation: ResourceAllocation) -> None:
        self.validate(config)
        self._config = config
        self._api_key = _get_api_key(config)
        # The client retries transient errors, and honours Retry-After.
        client_arguments: dict[str, Any] = {
            "api_key": self._api_key or "none",
            "max_retries": config.retries,
            "timeout": config.timeout,
        }
        self._client: openai.AsyncOpenAI
        if config.api_version and config.base_url:
            self._client = openai.AsyncAzureOpenAI(
                azure_endpoint=config.base_url, api_version=config.api_version, **client_arguments
            )
        else:
            self._client = openai.AsyncOpenAI(base_url=config.base_url, **client_arguments)
        # `vllm serve` would take these from the model's generation_config.json.
        self._neutral_sampling = (
            {"repetition_penalty": 1.0, "top_k": -1} if config.get_custom_url() else {}
        )
        self._semaphore = asyncio.Semaphore(config.concurrency)
        self._first_request_lock = asyncio.Lock()
        self._has_succeeded = False
        self._fatal_message: str | None = None
        self._unsupported_parameters: set[str] = set()
        self._probed_parameters: set[str] = set()

    @staticmethod
    def validate(config: OpenAiChatConfig) -> None:
        if not _get_api_key(config) and (config.api_version or not config.get_custom_url()):
            raise InputError(f"{config.model} needs an API key. Set {config.api_key_env}.")

    async def get_answer_probabilities(
        self, image: EncodedImage, questions: Sequence[str]
    ) -> list[ChatResponse]:
        image_part = await asyncio.to_thread(_create_image_part, image)
        return await gather_all(
            self._send_call(
                _Call(QuestionRequest(text=question), image_part, _FIRST_TOKEN_PARAMETERS)
            )
            for question in questions
        )

    async def complete(self, request: ChatRequest) -> ChatResponse:
        image = request.image
        image_part = await asyncio.to_thread(_create_image_part, image) if image else None
        parameters: dict[str, Any] = {"temperature": request.temperature}
        if not isinstance(request, QuestionRequest):
            parameters |= {"seed": request.seed, "top_p": 1.0, **self._neutral_sampling}
        parameters[_TOKEN_LIMIT] = request.max_tokens
        if request.schema:
            schema = {"name": "reply", "strict": True, "schema": request.schema}
            parameters["response_format"] = {"type": "json_schema", "json_schema": schema}
        return await self._send_call(_Call(request, image_part, parameters))

    def close(self) -> None:
        """The client's connections close with the event loop."""

    async def _send_call(self, call: _Call) -> ChatResponse:
        """Requests are sequential until one succeeds, so that a wrong key or model costs one."""
        if not self._has_succeeded:
            async with self._first_request_lock:
                if not self._has_succeeded:
                    return await self._execute_call(call)
        async with self._semaphore:
            return await self._execute_call(call)

    async def _execute_call(self, call: _Call) -> ChatResponse:
        if self._fatal_message:
            raise FatalError(self._fatal_message)
        if "logprobs" in call.parameters and "logprobs" in self._unsupported_parameters:
            return ChatResponse()
        try:
            result = await self._negotiate_parameters(call, self._client)
        except openai.OpenAIError as error:
            # `from None`, since the cause may quote the API key.
            raise await self._translate_error(error, call) from None
        await self._record_unsupported_parameters(result.unsupported, call)
        self._has_succeeded = True
        if not result.completions:
            return ChatResponse()
        choice = result.completions[-1].choices[0]
        if choice.finish_reason == "content_filter" or choice.message.refusal:
            reason = choice.message.refusal or "finish_reason=content_filter"
            raise ItemRejectedError(self._format_error(reason))
        return _create_response(result.completions)

    async def _negotiate_parameters(self, call: _Call, client: openai.AsyncOpenAI) -> _CallResult:
        """Repeat the call without each optional parameter that the server rejects."""
        result = _CallResult()
        while "logprobs" not in result.unsupported:
            omitted = self._unsupported_parameters | result.unsupported
            parameters = {
                key: value for key, value in call.parameters.items() if key not in omitted
            }
            if "logprobs" in parameters:
                parameters.setdefault("top_logprobs", 5)  # The limit of some Azure versions.
            try:
                completion = await client.chat.completions.create(
                    model=self._config.model,
                    messages=call.request.build_messages(call.image_part),  # type: ignore[arg-type]
                    extra_body=parameters | self._config.options,
                )
            except openai.APIError as error:
                if not (name := find_rejected_parameter(error, parameters)):
                    raise
                result.unsupported.add(name)
                continue
            if not getattr(completion, "choices", None) or not completion.choices[0].message:
                raise openai.OpenAIError("the response is not a chat completion")
            result.completions.append(completion)
            choice = completion.choices[0]
            if "logprobs" in call.parameters:
                if not _get_top_logprobs(choice):
                    result.unsupported.add("logprobs")
                break
            # A reasoning model can spend the whole limit before it writes any content.
            is_exhausted = choice.finish_reason == "length" and not choice.message.content
            if not is_exhausted or _TOKEN_LIMIT not in parameters or call.request.is_limit_strict:
                break
            result.unsupported.add(_TOKEN_LIMIT)
        return result

    async def _probe_parameters(self, call: _Call) -> _CallResult:
        """Send the call's parameters with a fixed question about a blank image."""
        image_part = _create_image_part(encode_image(Image.new("RGB", (64, 64), "white")))
        probe = _Call(replace(call.request, text=PROBE_QUESTION), image_part, call.parameters)
        client = self._client.with_options(max_retries=min(self._config.retries, 1))
        return await self._negotiate_parameters(probe, client)

    async def _record_unsupported_parameters(self, names: set[str], call: _Call) -> None:
        """Omit from later requests those parameters that the server never supports."""
        if call.image_part and names:
            if names <= self._probed_parameters:
                return
            self._probed_parameters |= names
            names = set()
            with suppress(openai.OpenAIError):
                names = (await self._probe_parameters(call)).unsupported
        for name in names - self._unsupported_parameters:
            self._unsupported_parameters.add(name)
            if name in _UNSUPPORTED_PARAMETER_WARNINGS:
                log.warning(_UNSUPPORTED_PARAMETER_WARNINGS[name], self._config.model)

    async def _translate_error(self, error: Exception, call: _Call) -> Exception:
        if is_content_rejection(error):
            self._has_succeeded = True  # The key, the model and the URL were accepted.
            return ItemRejectedError(self._format_error(error))
        api_key_env = self._config.api_key_env
        if call.image_part and not get_fatal_error_advice(error, api_key_env):
            try:
                await self._probe_parameters(call)
                return ItemError(self._format_error(error))
            except openai.OpenAIError as probe_error:
                if is_content_rejection(probe_error):
                    return ItemError(self._format_error(error))
                error = probe_error

        status_code = get_status_code(error)
        if not (advice := get_fatal_error_advice(error, api_key_env)):
            if status_code == 403:
                advice = f"Check the key in {api_key_env}."
            elif status_code in (400, 422):
                advice = (
                    "Check options, and that the model takes images." if call.image_part else ""
                )
            elif not self._has_succeeded:
                advice = "Check base_url, and that the server is running."
        if not advice:
            return (ConnectionError if call.image_part else ItemError)(self._format_error(error))
        self._fatal_message = f"{self._format_error(error)}. {advice}"
        return FatalError(self._fatal_message)

    def _format_error(self, error: object) -> str:
        message = f"{self._config.model} at {self._client.base_url}: {error}"
        if self._api_key:
            message = message.replace(self._api_key, "[key]")
        return message[:600].rstrip(".")


def _get_api_key(config: OpenAiChatConfig) -> str:
    return os.environ.get(config.api_key_env, "").strip()


def _create_image_part(image: EncodedImage) -> dict[str, Any]:
    """Re-encode a file with transparency or EXIF rotation, which servers handle inconsistently."""
    if not image.data or not _is_plain_rgb(image.data):
        image = encode_image(get_pixels(image))
    image_format = "png" if image.id.endswith("png") else "jpeg"
    url = f"data:image/{image_format};base64,{base64.b64encode(image.data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _is_plain_rgb(data: bytes) -> bool:
    with Image.open(io.BytesIO(data)) as file:
        return (
            file.mode == "RGB"
            and file.format in ("PNG", "JPEG")
            and not file.has_transparency_data
            and file.getexif().get(ExifTags.Base.Orientation, 1) == 1
        )


def _get_top_logprobs(choice: Any) -> list[Any]:
    """Return the most likely first tokens of the reply."""
    tokens = getattr(choice.logprobs, "content", None)
    return (tokens[0].top_logprobs or [tokens[0]]) if tokens else []


def _create_response(completions: Sequence[Any]) -> ChatResponse:
    choice = completions[-1].choices[0]
    candidates = _get_top_logprobs(choice)
    p_yes, p_no = (
        sum(math.exp(top.logprob) for top in candidates if top.token.strip(" Ġ▁").lower() == word)
        for word in ("yes", "no")
    )
    usages = [completion.usage for completion in completions if completion.usage]
    details = [usage.prompt_tokens_details for usage in usages if usage.prompt_tokens_details]
    return ChatResponse(
        choice.message.content or "",
        served_model_id=completions[-1].model or None,
        input_tokens=sum(usage.prompt_tokens or 0 for usage in usages),
        cached_tokens=sum(detail.cached_tokens or 0 for detail in details),
        output_tokens=sum(usage.completion_tokens or 0 for usage in usages),
        is_truncated=choice.finish_reason == "length",
        probabilities=(p_yes, p_no) if candidates else None,
    )
