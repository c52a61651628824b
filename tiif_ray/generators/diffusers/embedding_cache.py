"""Prompt embeddings, computed once for all checkpoints and settings that share a text encoder."""

import inspect
from collections.abc import Sequence
from typing import Any

import psutil
import torch

from tiif_ray.generators.diffusers.truncation import TruncationTracker

# Pipelines whose `encode_prompt` gives each prompt a row that does not depend on its batch.
_CACHEABLE_PIPELINES = {
    "Flux2KleinPipeline",
    "Flux2Pipeline",
    "FluxPipeline",
    "HunyuanDiTPipeline",
    "PixArtAlphaPipeline",
    "PixArtSigmaPipeline",
    "SanaPipeline",
    "SanaSprintPipeline",
    "StableDiffusion3Pipeline",
    "StableDiffusionPipeline",
    "StableDiffusionXLPipeline",
}
_MAX_MEMORY_FRACTION = 0.04  # Of the node's memory, which eight workers may share.


class PromptEmbeddingCache:
    """Wraps a pipeline's `encode_prompt`, so that the key is the pipeline's own arguments."""

    def __init__(self, pipeline: Any) -> None:
        self.is_enabled = False
        self.truncation = TruncationTracker(pipeline)
        self._entries: dict[str, tuple[list[Any], tuple[str, ...]]] = {}
        self._byte_count = 0
        self._truncated_encoders: dict[str, set[str]] = {}
        self._pipeline = pipeline
        if type(pipeline).__name__ in _CACHEABLE_PIPELINES:
            self._encode_prompt = pipeline.encode_prompt
            pipeline.encode_prompt = self._encode_with_cache

    def clear(self) -> None:
        self._entries, self._byte_count = {}, 0

    def pop_truncated_encoders(self, prompts: Sequence[str]) -> list[tuple[str, ...]]:
        """The encoders that truncated each prompt of the last call."""
        by_prompt, self._truncated_encoders = self._truncated_encoders, {}
        uncached = self.truncation.pop_truncated_encoders(len(prompts))
        return [
            tuple(sorted({*encoders, *by_prompt.get(prompt, ())}))
            for prompt, encoders in zip(prompts, uncached, strict=True)
        ]

    def _encode_with_cache(self, *args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(self._encode_prompt).bind(*args, **kwargs).arguments
        prompts = arguments["prompt"]
        if not self.is_enabled or not isinstance(prompts, list):
            return self._encode_prompt(*args, **kwargs)
        per_row = [n for n, value in arguments.items() if "prompt" in n and isinstance(value, list)]
        keys = [
            repr(arguments | {name: arguments[name][row] for name in per_row})
            for row in range(len(prompts))
        ]
        if all(key in self._entries for key in keys):
            rows, truncated = zip(*map(self._entries.__getitem__, keys), strict=True)
            columns = enumerate(zip(*rows, strict=True))
            outputs = tuple(self._stack_column(column, index) for index, column in columns)
        else:
            outputs = self._encode_prompt(*args, **kwargs)
            truncated = tuple(self.truncation.pop_truncated_encoders(len(prompts)))
            for row, key in enumerate(keys):
                self._add_entry(key, outputs, row, truncated[row])
        for prompt, encoders in zip(prompts, truncated, strict=True):
            self._truncated_encoders.setdefault(prompt, set()).update(encoders)
        return outputs

    def _add_entry(
        self, key: str, outputs: Sequence[Any], row: int, truncated: tuple[str, ...]
    ) -> None:
        # A sweep cycles through its prompts, so LRU eviction would leave no hits at all.
        max_bytes = _MAX_MEMORY_FRACTION * psutil.virtual_memory().total
        if key in self._entries or self._byte_count > max_bytes:
            return
        tensors = [
            output if output is None or self._is_shared(index) else output[row]
            for index, output in enumerate(outputs)
        ]
        tensors = [None if tensor is None else tensor.to("cpu", copy=True) for tensor in tensors]
        self._entries[key] = tensors, truncated
        self._byte_count += sum(tensor.nbytes for tensor in tensors if tensor is not None)

    def _is_shared(self, output_index: int) -> bool:
        """FLUX.1's third output, its text position ids, is one tensor for the whole batch."""
        return type(self._pipeline).__name__ == "FluxPipeline" and output_index == 2

    def _stack_column(self, column: Sequence[Any], output_index: int) -> Any:
        if column[0] is None:
            return None
        stacked = column[0] if self._is_shared(output_index) else torch.stack(list(column))
        return stacked.to(self._pipeline._execution_device, copy=True)
