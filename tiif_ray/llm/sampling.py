"""Sample the next token for a batch of requests under transformers."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from tiif_ray.llm.base import ChatRequest


class GrammarCompiler:
    """Compiles JSON schemas to token matchers for one tokenizer."""

    def __init__(self, tokenizer: Any, vocabulary_size: int) -> None:
        self._tokenizer, self._vocabulary_size = tokenizer, vocabulary_size

    @functools.cached_property
    def _llguidance_tokenizer(self) -> Any:
        from llguidance.hf import from_tokenizer

        return from_tokenizer(self._tokenizer, n_vocab=self._vocabulary_size)

    def create_matcher(self, request: ChatRequest) -> Any:
        from llguidance import LLMatcher

        # With flexible whitespace, a weak model emits it until max_tokens.
        layout: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        grammar = LLMatcher.grammar_from_json_schema(dict(request.schema or {}), overrides=layout)
        matcher = LLMatcher(self._llguidance_tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher


class SeededLogitsProcessor:
    """A logits processor under which greedy decoding samples each row by its own request.

    The largest logit after Gumbel noise is a sample from the softmax. Each row has its own
    generator, so a reply does not depend on the other requests in its batch.
    """

    def __init__(
        self, requests: Sequence[ChatRequest], grammars: GrammarCompiler, eos_token_id: int
    ) -> None:
        self._requests, self._eos_token_id, self._step = requests, eos_token_id, 0
        self._generators = [torch.Generator().manual_seed(request.seed) for request in requests]
        self._matchers = [
            grammars.create_matcher(request) if request.schema else None for request in requests
        ]

    def __call__(self, tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        rows = zip(self._requests, self._generators, self._matchers, scores, strict=True)
        for (request, generator, matcher, row), last_token in zip(rows, tokens[:, -1], strict=True):
            if request.temperature:
                noise = -torch.empty(len(row)).exponential_(generator=generator).log()
                row += request.temperature * noise.to(row.device)
            if matcher and self._step and not matcher.is_stopped():
                matcher.consume_token(int(last_token))
            if self._step >= request.max_tokens or (matcher and matcher.is_stopped()):
                row[self._eos_token_id] = torch.inf
            elif matcher:
                allowed_mask = torch.frombuffer(
                    bytearray(matcher.compute_logit_bias()), dtype=torch.uint8
                )
                row[(allowed_mask[: len(row)] == 0).to(row.device)] = -torch.inf
        self._step += 1
        return scores
