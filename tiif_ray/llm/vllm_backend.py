"""A chat model in vLLM's asynchronous engine."""

import asyncio
import dataclasses
import itertools
import logging
import math
import os
from collections.abc import Sequence
from typing import Any

from tiif_ray.backends import ResourceAllocation
from tiif_ray.config.evaluators import VllmChatConfig
from tiif_ray.errors import InputError, ItemError, WorkerError
from tiif_ray.llm import parent_monitor
from tiif_ray.llm.base import ChatRequest, ChatResponse, get_pixels
from tiif_ray.llm.chat_template import ChatTemplate
from tiif_ray.llm.model_loading import GIB, get_pretrained_arguments, validate_weight_files
from tiif_ray.llm.vllm_memory import get_memory_arguments
from tiif_ray.records import EncodedImage
from tiif_ray.utils.artifacts import Artifact
from tiif_ray.utils.booleans import coerce_booleans
from tiif_ray.utils.concurrency import gather_all
from tiif_ray.utils.suggestions import format_suggestion

log = logging.getLogger(__name__)

_DEFAULT_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_HOST_IP": "127.0.0.1",  # All of an engine's processes are on one node.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # A CPU build would pin its threads to every core.
}
_MAX_ATTEMPTS = 3
_CACHE_MISS_WARNING_THRESHOLD = 32


def build_engine_arguments(
    config: VllmChatConfig,
    source: Artifact,
    allocation: ResourceAllocation,
    *,
    supports_images: bool,
) -> dict[str, Any]:
    """Return the arguments of `AsyncEngineArgs`."""
    name, pretrained_arguments = get_pretrained_arguments(source, config.trust_remote_code)
    arguments = {
        "model": name,
        **pretrained_arguments,
        "tokenizer_revision": pretrained_arguments.get("revision"),
        "dtype": config.dtype,
        "quantization": config.quantization,
        "load_format": "auto" if config.allow_pickle else "safetensors",
        "generation_config": "vllm",
        "max_model_len": -1,  # The longest that fits in the KV cache.
        "enable_prefix_caching": True,
        "disable_log_stats": True,
        "structured_outputs_config": {"backend": "guidance", "disable_any_whitespace": True},
        "worker_extension_cls": f"{parent_monitor.__name__}.ParentMonitorExtension",
    }
    if supports_images:
        arguments["limit_mm_per_prompt"] = {"image": 1, "video": 0}
        arguments["mm_processor_kwargs"] = dict(config.processor) or None
    if allocation.gpus:
        arguments |= {"max_num_seqs": 256, **get_memory_arguments(config, source, allocation)}
    else:
        arguments |= {"enforce_eager": True, "kv_cache_memory_bytes": GIB}
    if allocation.gpus > 1:
        # In a placement group vLLM would choose Ray, and wait for GPUs of its own.
        arguments["distributed_executor_backend"] = "mp"
        arguments["tensor_parallel_size"] = allocation.gpus
    return arguments | config.options


class VllmChat:
    def __init__(
        self, config: VllmChatConfig, allocation: ResourceAllocation, model: Artifact
    ) -> None:
        os.environ.update(_DEFAULT_ENVIRONMENT | os.environ)
        os.environ[parent_monitor.OWNER_PID_VARIABLE] = str(os.getpid())
        from vllm.engine.arg_utils import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        _validate_option_keys(config)
        self._model_name = config.model
        self._template = ChatTemplate(config, model)
        arguments = build_engine_arguments(
            config, model, allocation, supports_images=self._template.supports_images
        )
        self._engine = AsyncLLM.from_engine_args(
            AsyncEngineArgs(**coerce_booleans(arguments, AsyncEngineArgs))
        )
        self._request_ids = itertools.count()
        self._cache_miss_count = 0

    @staticmethod
    def validate(config: VllmChatConfig, model: Artifact) -> None:
        ChatTemplate(config, model)
        if "load_format" not in config.options:
            validate_weight_files(model, config)
        if config.options:
            _validate_option_keys(config)

    async def get_answer_probabilities(
        self, image: EncodedImage, questions: Sequence[str]
    ) -> list[ChatResponse]:
        yes_ids, no_ids = self._template.answer_token_ids
        outputs = await self._generate_all(
            [self._template.tokenize_question(question) for question in questions],
            image,
            max_tokens=1,
            temperature=0,
            logprob_token_ids=yes_ids + no_ids,
            detokenize=False,
        )
        if len(questions) > 1:
            self._track_cache_misses(outputs)
        responses = []
        for output in outputs:
            logprobs = output.outputs[0].logprobs[0]
            p_yes, p_no = (
                sum(math.exp(logprobs[token_id].logprob) for token_id in token_ids)
                for token_ids in (yes_ids, no_ids)
            )
            responses.append(_create_response(output, probabilities=(p_yes, p_no)))
        return responses

    async def complete(self, request: ChatRequest) -> ChatResponse:
        from vllm.sampling_params import StructuredOutputsParams

        [output] = await self._generate_all(
            [self._template.tokenize(request)],
            request.image,
            max_tokens=request.max_tokens,
            temperature=request.temperature,
            seed=request.seed,
            structured_outputs=request.schema
            and StructuredOutputsParams(json=dict(request.schema)),
        )
        return _create_response(output)

    def close(self) -> None:
        self._engine.shutdown()

    async def _generate_all(
        self, prompts: Sequence[Sequence[int]], image: EncodedImage | None, **sampling: Any
    ) -> list[Any]:
        """Submit the prompts together, so that they share the image's KV cache blocks."""
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        params = SamplingParams(**sampling, output_kind=RequestOutputKind.FINAL_ONLY)
        pixels = await asyncio.to_thread(get_pixels, image) if image else None
        for attempt in range(_MAX_ATTEMPTS):
            image_inputs = {}
            if image:
                # Only an image's first request carries its pixels. If that one was lost, vLLM
                # keeps failing the rest until the image is sent under another UUID.
                uuid = f"{image.id}-{next(self._request_ids)}" if attempt else image.id
                image_inputs = {
                    "multi_modal_data": {"image": [pixels]},
                    "multi_modal_uuids": {"image": [uuid]},
                }
            inputs = [{"prompt_token_ids": list(prompt), **image_inputs} for prompt in prompts]
            try:
                rendered = await self._engine.renderer.render_cmpl_async(inputs)
                return await gather_all(
                    self._generate_output(prompt, params) for prompt in rendered
                )
            except Exception as error:
                if self._engine.errored:
                    raise WorkerError(
                        f"vLLM's engine for {self._model_name} died. See the worker's log."
                    ) from error
                last_error = error
        raise ItemError(
            f"vLLM failed {_MAX_ATTEMPTS} times on {self._model_name}: {last_error!r}"
        ) from last_error

    async def _generate_output(self, prompt: Any, params: Any) -> Any:
        stream = self._engine.generate(prompt, params, str(next(self._request_ids)))
        output = [output async for output in stream][-1]
        # A failure inside the engine arrives as an output, not as an exception.
        completion = output.outputs[0]
        if completion.finish_reason not in ("stop", "length"):
            raise RuntimeError(f"a request ended with finish_reason={completion.finish_reason!r}")
        if params.logprob_token_ids and not completion.logprobs:
            raise RuntimeError("a request ended without logprobs")
        return output

    def _track_cache_misses(self, outputs: Sequence[Any]) -> None:
        is_hit = any(output.num_cached_tokens for output in outputs)
        self._cache_miss_count = 0 if is_hit else self._cache_miss_count + 1
        if self._cache_miss_count == _CACHE_MISS_WARNING_THRESHOLD:
            log.warning(
                "%s gets no prefix cache hits, so vLLM prefills each image once per question. "
                "Hybrid models such as Qwen3.5 do this; Qwen2.5-VL and Qwen3-VL do not.",
                self._model_name,
            )


def _validate_option_keys(config: VllmChatConfig) -> None:
    from vllm.engine.arg_utils import AsyncEngineArgs

    known_keys = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
    for key in sorted(config.options.keys() - known_keys):
        raise InputError(
            f"backend vllm: options: unknown key {key!r}. {format_suggestion(key, known_keys)}"
        )


def _create_response(output: Any, probabilities: tuple[float, float] | None = None) -> ChatResponse:
    completion = output.outputs[0]
    return ChatResponse(
        completion.text,
        input_tokens=len(output.prompt_token_ids),
        cached_tokens=output.num_cached_tokens or 0,
        output_tokens=len(completion.token_ids),
        is_truncated=completion.finish_reason == "length",
        probabilities=probabilities,
    )
