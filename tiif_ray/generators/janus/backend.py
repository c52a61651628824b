"""The Janus-Pro backend: transformers' model with a seeded, batched sampler."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import JanusForConditionalGeneration, JanusProcessor

from tiif_ray.backends import ResourceAllocation
from tiif_ray.checkpoints.formats import CheckpointLayout
from tiif_ray.checkpoints.hot_swap import WeightMismatchError, WeightSwapper
from tiif_ray.checkpoints.modules import load_module
from tiif_ray.checkpoints.prefetch import PrefetchedWeights, WeightPrefetcher
from tiif_ray.errors import ModelError
from tiif_ray.generators.base import GeneratorSpec, PromptBatch
from tiif_ray.generators.devices import (
    DeviceManager,
    copy_mmap_tensors,
    create_nan_error,
    to_pixels,
)
from tiif_ray.generators.error_mapping import free_memory, translate_load_errors
from tiif_ray.generators.janus.decoder import get_cache_bytes_per_token
from tiif_ray.generators.janus.sampling import sample_image_tokens
from tiif_ray.generators.native import get_native_entry

_DECODE_BATCH_SIZE = 8
_MAX_BATCH_SIZE = 256
_MIN_PLANNED_PROMPT_LENGTH = 320  # Tokens: a long TIIF prompt.
_ACTIVATION_OVERHEAD = 1.12  # Prefill activations and noise, relative to the KV cache.


def resolve_layout(spec: GeneratorSpec, root: Path | None = None) -> CheckpointLayout:
    """`root` is a local copy of the base model. By default it is downloaded."""
    model = spec.model
    if "base" not in spec.artifacts:
        raise ModelError(f"{model.checkpoint} is not a whole model. Give its base as `model`.")
    root = root or Path(spec.artifacts["base"].get_local_path())
    layout = CheckpointLayout(root, {"model": root})
    if checkpoint := spec.artifacts.get("checkpoint"):
        path = Path(checkpoint.get_local_path())
        layout.add(path, "model", model.settings.get("weights"), partial=True)
    elif model.checkpoint:
        layout.use_root_as_checkpoint(None)
    return layout


class JanusBackend:
    def __init__(self, allocation: ResourceAllocation) -> None:
        self._devices = DeviceManager(allocation)
        self._prefetcher = WeightPrefetcher()
        self._swapper: WeightSwapper | None = None
        self._processor: Any = None
        self._details: dict[str, Any] = {}
        self._max_prompt_length = _MIN_PLANNED_PROMPT_LENGTH

    def prefetch_weights(self, spec: GeneratorSpec) -> PrefetchedWeights:
        model, entry, swapper = spec.model, get_native_entry(spec), self._swapper
        with translate_load_errors(model.checkpoint or spec.artifacts["base"]):
            return self._prefetcher.prefetch(
                entry,
                resolve_layout(spec),
                model.settings.get("weights"),
                swapper.get_loaded_state() if swapper else None,
                pin_memory=self._devices.uses_gpu(entry),
            )

    def load(self, spec: GeneratorSpec, weights: PrefetchedWeights) -> None:
        with translate_load_errors(spec.model.checkpoint or spec.artifacts["base"]):
            if self._swapper and self._swapper.architecture == weights.architecture:
                with suppress(WeightMismatchError):
                    self._swapper.swap_weights(weights)
                    return
            self.close()
            free_memory()
            self._processor = JanusProcessor.from_pretrained(weights.layout.root)
            model = self._load_module("model", weights)
            if self._devices.uses_gpu(weights.entry):
                model.to(self._devices.get_device(weights.entry))
            else:
                copy_mmap_tensors(model)
            self._swapper = WeightSwapper({"model": model}, weights, self._load_module)
            self._details = self._devices.get_details(weights.entry) | {"compiled": False}
            self._swapper.swap_weights(weights)

    @torch.no_grad()
    def generate(self, batch: PromptBatch) -> Sequence[Any]:
        assert self._swapper
        self._swapper.lora.set_scale(batch.settings.get("lora_scale"))
        model = self._swapper.modules["model"]
        input_ids, mask = self._tokenize_prompts(batch.prompts, model.device)
        self._max_prompt_length = max(self._max_prompt_length, mask.shape[1])
        tokens, is_finite = sample_image_tokens(model, input_ids, mask, batch.seeds, batch.settings)
        images = torch.cat([model.decode_image_tokens(t) for t in tokens.split(_DECODE_BATCH_SIZE)])
        pixels = to_pixels(((images.float() + 1) / 2).clamp(0, 1), batch.seeds)
        return [
            image if is_valid else create_nan_error(model.dtype, seed)
            for image, is_valid, seed in zip(pixels, is_finite, batch.seeds, strict=True)
        ]

    def get_preferred_batch_size(self) -> int | None:
        """As many images as have room for their two KV caches: each step reads all weights."""
        model = self._swapper.modules["model"] if self._swapper else None
        if model is None or model.device.type != "cuda":
            return None
        token_count = self._max_prompt_length + model.config.vision_config.num_image_tokens
        image_bytes = 2 * token_count * get_cache_bytes_per_token(model.model.language_model)
        count = int(self._devices.get_available_bytes() / (_ACTIVATION_OVERHEAD * image_bytes))
        return max(1, min(count, _MAX_BATCH_SIZE))

    def get_details(self) -> dict[str, Any]:
        return self._details

    def close(self) -> None:
        self._swapper = None

    def _load_module(self, name: str, weights: PrefetchedWeights) -> Any:
        entry, dtype = weights.entry, self._devices.get_dtype(weights.entry)
        return load_module(JanusForConditionalGeneration, name, weights.layout, entry, dtype)

    def _tokenize_prompts(self, prompts: Sequence[str], device: torch.device) -> tuple[Any, Any]:
        """The prompts, then their unconditional copies, whose words are padding tokens."""
        tokenizer = self._processor.tokenizer
        chats = [[{"role": "user", "content": [{"type": "text", "text": p}]}] for p in prompts]
        texts = self._processor.apply_chat_template(chats, add_generation_prompt=True)
        texts = [text + tokenizer.boi_token for text in texts]
        encoded = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
        ids, mask = encoded.input_ids, encoded.attention_mask
        unconditional = torch.where(ids == tokenizer.bos_token_id, ids, tokenizer.pad_token_id)
        unconditional[:, -1] = ids[:, -1]
        return torch.cat([ids, unconditional]).to(device), mask.repeat(2, 1).to(device)
