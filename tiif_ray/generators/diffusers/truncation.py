"""Tracking which text encoders truncate which prompts.

Pipelines add templates, instructions and limits of their own, and many truncate silently. This
observes the real arguments of their tokenizers instead of imitating each pipeline.
"""

from typing import Any


class TruncationTracker:
    def __init__(self, pipeline: Any) -> None:
        self.token_limit: int | None = None
        """A lower limit that the pipeline applies after tokenizing."""
        self._is_truncated: dict[str, list[bool]] = {}
        for name, component in pipeline.components.items():
            if name.startswith("tokenizer") and component is not None:
                encoder_name = name.replace("tokenizer", "text_encoder")
                self._instrument_tokenizer(getattr(component, "tokenizer", component), encoder_name)

    def pop_truncated_encoders(self, prompt_count: int) -> list[tuple[str, ...]]:
        """For each prompt since the last call, the encoders that truncated it."""
        flags, self._is_truncated = self._is_truncated, {}
        # Every pipeline tokenizes its prompts before their negative prompts.
        return [
            tuple(sorted(encoder for encoder, rows in flags.items() if any(rows[row : row + 1])))
            for row in range(prompt_count)
        ]

    def _instrument_tokenizer(self, tokenizer: Any, encoder_name: str) -> None:
        base_class = type(tokenizer)

        def tokenize(instance: Any, text: Any = None, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("truncation") and text is not None:
                limit = kwargs.get("max_length") or instance.model_max_length
                limit = min(limit, self.token_limit or limit)
                untruncated = base_class.__call__(
                    instance,
                    [text] if isinstance(text, str) else text,
                    add_special_tokens=kwargs.get("add_special_tokens", True),
                    verbose=False,
                )
                flags = self._is_truncated.setdefault(encoder_name, [])
                flags += [len(ids) > limit for ids in untruncated.input_ids]
            return base_class.__call__(instance, text, *args, **kwargs)

        # Python looks up __call__ on the class, never on the instance.
        tokenizer.__class__ = type(base_class.__name__, (base_class,), {"__call__": tokenize})
