"""Render conversations to text and tokens, for the backends that load a model's weights."""

import functools
import re
from typing import Any

from tiif_ray.config.evaluators import ChatJudgeConfig, LocalChatConfig
from tiif_ray.errors import InputError
from tiif_ray.llm.base import ChatRequest, QuestionRequest
from tiif_ray.llm.model_loading import load_processor
from tiif_ray.utils.artifacts import Artifact
from tiif_ray.utils.suggestions import format_suggestion

_IMAGE_PART = {"type": "image"}


class ChatTemplate:
    def __init__(self, config: LocalChatConfig, source: Artifact) -> None:
        self._model_name = name = config.model
        self.processor = load_processor(source, config, **config.processor)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.supports_images = hasattr(self.processor, "image_processor")
        self._validate_processor_keys(config)
        if isinstance(config, ChatJudgeConfig) and not self.supports_images:
            raise InputError(f"judge.model: {name} takes no image input. Choose a vision model.")
        if not self.processor.chat_template:
            raise InputError(f"{name} has no chat template. Choose an instruction-tuned model.")
        # The first token of the reply must be the answer, not the start of a reasoning block.
        supports_thinking = "enable_thinking" in str(self.processor.chat_template)
        self._template_arguments = {"enable_thinking": False} if supports_thinking else {}
        added_tokens = self.tokenizer.added_tokens_decoder.values()
        special_tokens = {token.content for token in added_tokens if token.special}
        special_tokens.add(getattr(self.processor, "image_token", None) or "<image>")
        self._special_token_pattern = re.compile("|".join(map(re.escape, sorted(special_tokens))))
        if isinstance(config, ChatJudgeConfig) and config.protocol == "per-question":
            _ = self.answer_token_ids  # Fail before the weights load.
        # Every checkpoint of a sweep gets the same questions.
        self.tokenize_question = functools.lru_cache(1 << 16)(self._tokenize_question)

    @functools.cached_property
    def answer_token_ids(self) -> tuple[list[int], list[int]]:
        """The tokens that spell yes, and those that spell no."""
        yes_ids, no_ids = self._find_token_ids("yes"), self._find_token_ids("no")
        if not yes_ids or not no_ids:
            raise InputError(
                f"{self._model_name} has no single token for yes and for no. "
                "Set judge.protocol: official."
            )
        return yes_ids, no_ids

    def render(self, request: ChatRequest) -> str:
        has_image = request.image or isinstance(request, QuestionRequest)
        messages = [
            {**message, "content": self._escape_content(message["content"])}
            for message in request.build_messages(_IMAGE_PART if has_image else None)
        ]
        return self.processor.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, **self._template_arguments
        )

    def tokenize(self, request: ChatRequest) -> list[int]:
        """Return the request's token IDs, with the image as one placeholder."""
        text = self.render(request)
        return self.tokenizer.encode(text, add_special_tokens=self.needs_bos_token(text))

    def needs_bos_token(self, rendered_text: str) -> bool:
        """Some chat templates write the BOS token themselves, and some omit it."""
        bos_token = self.tokenizer.bos_token
        return self.supports_images and not (bos_token and rendered_text.startswith(bos_token))

    def _validate_processor_keys(self, config: LocalChatConfig) -> None:
        """Reject unknown keys, which transformers would silently ignore."""
        known_keys: dict[str, Any] = {}
        if config.processor and self.supports_images:
            known_keys = self.processor.image_processor.valid_kwargs.__annotations__
        for key in sorted(config.processor.keys() - known_keys.keys()):
            suggestion = format_suggestion(key, known_keys)
            raise InputError(f"{config.model}: processor: unknown key {key!r}. {suggestion}")

    def _tokenize_question(self, question: str) -> tuple[int, ...]:
        return tuple(self.tokenize(QuestionRequest(text=question)))

    def _find_token_ids(self, word: str) -> list[int]:
        cases = (word, word.title(), word.upper())
        spellings = [prefix + case for prefix in ("", " ") for case in cases]
        encodings = (self.tokenizer.encode(text, add_special_tokens=False) for text in spellings)
        token_ids = {encoding[0] for encoding in encodings if len(encoding) == 1}
        return sorted(token_ids - {self.tokenizer.unk_token_id})

    def _escape_content(self, content: Any) -> Any:
        if not isinstance(content, str):
            return [
                part if part is _IMAGE_PART else {**part, "text": self._escape_text(part["text"])}
                for part in content
            ]
        text = self._escape_text(content)
        return [{"type": "text", "text": text}] if self.supports_images else text

    def _escape_text(self, text: str) -> str:
        """Insert a zero-width space, so that `<image>` or `<|im_end|>` is tokenized as text."""
        return self._special_token_pattern.sub(
            lambda token: f"{token[0][0]}\u200b{token[0][1:]}", text
        )
