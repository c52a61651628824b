"""A chat model in transformers."""

import asyncio
import inspect
import logging
import os
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from itertools import takewhile
from typing import Any

import torch
from PIL.Image import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

from tiif_ray.backends import ResourceAllocation
from tiif_ray.config.evaluators import TransformersChatConfig
from tiif_ray.llm.base import ChatRequest, ChatResponse, QuestionRequest, get_pixels
from tiif_ray.llm.chat_template import ChatTemplate
from tiif_ray.llm.model_loading import load_model, validate_weight_files
from tiif_ray.llm.sampling import GrammarCompiler, SeededLogitsProcessor
from tiif_ray.records import EncodedImage
from tiif_ray.utils.artifacts import Artifact
from tiif_ray.utils.concurrency import SerialExecutor, await_future

log = logging.getLogger(__name__)

_MAX_BATCH_SIZE = 16

# Each question's next-token logits, each question's token count, and the shared prefix's length.
_ForwardResult = tuple[torch.Tensor, list[int], int]


class TransformersChat:
    def __init__(
        self, config: TransformersChatConfig, allocation: ResourceAllocation, model: Artifact
    ) -> None:
        self._model_name = config.model
        self._template = ChatTemplate(config, model)
        model_class = (
            AutoModelForImageTextToText if self._template.supports_images else AutoModelForCausalLM
        )
        self._model = load_model(model_class, model, config, allocation, **config.options)
        parameters = inspect.signature(self._model.forward).parameters
        # transformers renamed this parameter after 5.17.
        self._cache_parameter = "cache" if "cache" in parameters else "past_key_values"
        self._last_logits_only = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        self._supports_prefix_sharing: bool | None = None
        self._executor = SerialExecutor()
        self._queue: deque[tuple[ChatRequest, Future[ChatResponse]]] = deque()

        tokenizer = self._template.tokenizer
        tokenizer.padding_side = "left"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        eos_ids = self._model.generation_config.eos_token_id or []
        eos_ids = [eos_ids] if isinstance(eos_ids, int) else eos_ids
        self._eos_token_ids = [tokenizer.eos_token_id, *eos_ids]
        # The model's generation_config.json would add top_k, top_p and a repetition penalty.
        self._model.generation_config = GenerationConfig(
            eos_token_id=self._eos_token_ids, pad_token_id=tokenizer.pad_token_id
        )
        self._grammars = GrammarCompiler(tokenizer, self._model.config.get_text_config().vocab_size)

    @staticmethod
    def validate(config: TransformersChatConfig, model: Artifact) -> None:
        ChatTemplate(config, model)
        validate_weight_files(model, config)

    async def get_answer_probabilities(
        self, image: EncodedImage, questions: Sequence[str]
    ) -> list[ChatResponse]:
        return await self._executor.run(self._compute_probabilities, image, questions)

    async def complete(self, request: ChatRequest) -> ChatResponse:
        future: Future[ChatResponse] = Future()
        self._queue.append((request, future))
        await asyncio.sleep(0)  # Concurrent requests join one batch.
        self._executor.submit(self._process_next_batch)
        return await await_future(future)

    def close(self) -> None:
        self._executor.close()

    @torch.inference_mode()
    def _compute_probabilities(
        self, image: EncodedImage, questions: Sequence[str]
    ) -> list[ChatResponse]:
        pixels = get_pixels(image)
        if self._supports_prefix_sharing is None:
            self._supports_prefix_sharing = self._check_prefix_sharing(pixels, questions[0])
        forward = self._forward_shared if self._supports_prefix_sharing else self._forward_separate
        logits, token_counts, prefix_length = forward(pixels, questions)
        probabilities = logits.cpu().double().softmax(-1)
        p_yes, p_no = (
            probabilities[:, token_ids].sum(-1).tolist()
            for token_ids in self._template.answer_token_ids
        )
        return [
            ChatResponse(
                input_tokens=token_count,
                cached_tokens=prefix_length if index else 0,
                output_tokens=1,
                probabilities=(p_yes[index], p_no[index]),
            )
            for index, token_count in enumerate(token_counts)
        ]

    def _check_prefix_sharing(self, pixels: Image, question: str) -> bool:
        """Some architectures cannot resume from a cached image, and some fail silently."""
        expected = self._forward_separate(pixels, [question])[0]
        try:
            actual = self._forward_shared(pixels, [question, f"{question} {question}"])[0][:1]
            distance = (expected.float().softmax(-1) - actual.float().softmax(-1)).abs().sum() / 2
            if distance < (1e-3 if self._model.dtype == torch.float32 else 0.1):
                return True
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            log.debug("prefix sharing failed: %r", error)
        log.warning("%s must encode an image once per question.", self._model_name)
        return False

    def _forward_separate(self, pixels: Image, questions: Sequence[str]) -> _ForwardResult:
        logits, token_counts = [], []
        for question in questions:
            inputs = self._prepare_inputs([QuestionRequest(text=question)], pixels)
            logits.append(self._model(**inputs, **self._last_logits_only).logits[0, -1])
            token_counts.append(inputs["input_ids"].shape[1])
        return torch.stack(logits), token_counts, 0

    def _forward_shared(self, pixels: Image, questions: Sequence[str]) -> _ForwardResult:
        """Run one forward pass over the image, and one over all the questions."""
        # Two unrelated questions keep the split just after the image, whatever the others share.
        prompts = [self._template.tokenize_question(text) for text in (*questions, "A", "1")]
        common_length = len(os.path.commonprefix(prompts))  # noqa: RUF071 (not paths)
        suffixes = [prompt[common_length:] for prompt in prompts[: len(questions)]]

        inputs = self._prepare_inputs([QuestionRequest(text=questions[0])], pixels)
        input_ids = inputs["input_ids"]
        prefix_length = input_ids.shape[1] - len(suffixes[0])
        if tuple(input_ids[0, prefix_length:].tolist()) != suffixes[0]:
            raise ValueError("the processor changes the text that follows the image")
        prefix_inputs = {
            name: value[:, :prefix_length]
            if getattr(value, "shape", None) == input_ids.shape
            else value
            for name, value in inputs.items()
        }
        prefix_output = self._model(**prefix_inputs, **self._last_logits_only, use_cache=True)
        cache = prefix_output[self._cache_parameter]
        cache.batch_repeat_interleave(len(suffixes))

        # Right padding is never attended to, so it needs no mask and shifts no position.
        width = max(map(len, suffixes))
        padded_ids = input_ids.new_tensor(
            [suffix + suffix[-1:] * (width - len(suffix)) for suffix in suffixes]
        )
        logits = self._model(input_ids=padded_ids, **{self._cache_parameter: cache}).logits
        last_logits = [row[len(suffix) - 1] for row, suffix in zip(logits, suffixes, strict=True)]
        token_counts = [prefix_length + len(suffix) for suffix in suffixes]
        return torch.stack(last_logits), token_counts, prefix_length

    def _process_next_batch(self) -> None:
        requests: list[ChatRequest] = []
        futures = []
        while self._queue and len(requests) < _MAX_BATCH_SIZE:
            # A request with an image runs alone, since image padding differs by architecture.
            if requests and (requests[0].image or self._queue[0][0].image):
                break
            request, future = self._queue.popleft()
            if future.set_running_or_notify_cancel():
                requests.append(request)
                futures.append(future)
        if not requests:
            return
        try:
            for future, response in zip(futures, self._generate_responses(requests), strict=True):
                future.set_result(response)
        except Exception as error:
            for future in futures:
                future.set_exception(error)

    @torch.inference_mode()
    def _generate_responses(self, requests: Sequence[ChatRequest]) -> list[ChatResponse]:
        image = requests[0].image
        inputs = self._prepare_inputs(requests, get_pixels(image) if image else None)
        sampler = SeededLogitsProcessor(requests, self._grammars, self._eos_token_ids[0])
        output_ids = self._model.generate(
            **inputs,
            max_new_tokens=max(request.max_tokens for request in requests),
            logits_processor=[sampler],
        )[:, inputs["input_ids"].shape[1] :]
        responses = []
        for request, row, mask in zip(requests, output_ids, inputs["attention_mask"], strict=True):
            tokens = list(takewhile(lambda token: token not in self._eos_token_ids, row.tolist()))
            responses.append(
                ChatResponse(
                    self._template.tokenizer.decode(tokens, skip_special_tokens=True),
                    input_tokens=int(mask.sum()),
                    output_tokens=len(tokens),
                    is_truncated=len(tokens) >= request.max_tokens,
                )
            )
        return responses

    def _prepare_inputs(self, requests: Sequence[ChatRequest], pixels: Image | None) -> Any:
        texts = [self._template.render(request) for request in requests]
        inputs = self._template.processor(
            text=texts,
            add_special_tokens=self._template.needs_bos_token(texts[0]),
            padding=True,
            return_tensors="pt",
            **({"images": [pixels]} if pixels else {}),
        ).to(self._model.device)
        return inputs.to(self._model.dtype) if pixels else inputs
