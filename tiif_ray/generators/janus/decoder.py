"""Janus's language model with a static KV cache, so that a decode step can be one CUDA graph."""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

log = logging.getLogger(__name__)


def get_cache_bytes_per_token(language_model: Any) -> int:
    config = language_model.config
    element_count = config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return int(2 * element_count * language_model.dtype.itemsize)


@cache
def _load_attention_kernel(
    device: torch.device, dtype: torch.dtype, head_size: int
) -> Callable[..., Any] | None:
    """None unless it equals PyTorch's attention on this device. Triton also needs a C compiler."""
    inputs = torch.randn(3, 2, 16, 200, head_size, generator=torch.Generator().manual_seed(0))
    queries, keys, values = inputs.to(device, dtype)
    query, start, stop = queries[:, :, :1], 30, 170
    used_entries = (cache[:, :, start:stop].float() for cache in (keys, values))
    expected = scaled_dot_product_attention(query.float(), *used_entries)
    starts, last_index = (torch.tensor(x, device=device) for x in ([start, start], [stop - 1]))
    try:
        from tiif_ray.generators.janus.attention import attend_to_range

        output = attend_to_range(query, keys, values, starts, last_index)
        torch.testing.assert_close(output.float(), expected, atol=2e-3, rtol=1e-2)
    except Exception as error:
        log.warning("Triton failed, so Janus uses PyTorch's slower attention: %.300s", error)
        return None
    return attend_to_range


class StaticDecoder:
    """Calls the model's own modules, so swapped weights and LoRA layers apply."""

    def __init__(self, language_model: Any, attention_mask: Any, new_token_count: int) -> None:
        """`attention_mask` covers the left-padded prompts."""
        config, device = language_model.config, attention_mask.device
        row_count, prompt_length = attention_mask.shape
        cache_length = prompt_length + new_token_count
        self._model, self._head_size = language_model, config.head_dim
        self._starts = prompt_length - attention_mask.sum(1)
        self._cache_indices = torch.arange(cache_length, device=device)
        self._last_index = torch.full((1,), prompt_length - 1, device=device)
        self._kernel = None
        if device.type == "cuda" and config.head_dim.bit_count() == 1:
            self._kernel = _load_attention_kernel(device, language_model.dtype, config.head_dim)
        shape = (2, row_count, config.num_key_value_heads, cache_length, config.head_dim)
        self._caches = [
            torch.zeros(shape, dtype=language_model.dtype, device=device)
            for _ in language_model.layers
        ]

    def prefill(self, embeddings: Any) -> Any:
        """The hidden state of each prompt's last token."""
        indices = self._cache_indices[: embeddings.shape[1]]
        return self._run_layers(
            embeddings, indices, partial(self._attend_with_mask, indices, len(indices))
        )

    def decode(self, embeddings: Any) -> Any:
        """The hidden state of one more token per row. It never synchronises with the host."""
        index = self._last_index.add_(1)
        attend = partial(self._attend_with_mask, index, len(self._cache_indices))
        if self._kernel:
            attend = partial(self._kernel, starts=self._starts, last_index=index)
        return self._run_layers(embeddings, index, attend)

    def _run_layers(self, hidden: Any, indices: Any, attend: Callable[[Any, Any, Any], Any]) -> Any:
        positions = (indices - self._starts[:, None]).clamp(min=0)
        cos, sin = self._model.rotary_emb(hidden, positions)
        for layer, (keys, values) in zip(self._model.layers, self._caches, strict=True):
            attention, normalized = layer.self_attn, layer.input_layernorm(hidden)
            query, key, value = (
                projection(normalized).unflatten(2, (-1, self._head_size)).transpose(1, 2)
                for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            query, key = apply_rotary_pos_emb(query, key, cos, sin)
            keys.index_copy_(2, indices, key)
            values.index_copy_(2, indices, value)
            attended = attend(query, keys, values).transpose(1, 2).flatten(2)
            hidden = hidden + attention.o_proj(attended)
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return self._model.norm(hidden[:, -1])

    def _attend_with_mask(
        self, indices: Any, length: int, query: Any, keys: Any, values: Any
    ) -> Any:
        key_indices, query_indices = self._cache_indices[:length], indices[:, None]
        # A padding token attends to itself: a row with no key would give NaN.
        first_indices = torch.minimum(self._starts[:, None, None, None], query_indices)
        return scaled_dot_product_attention(
            query,
            keys[:, :, :length],
            values[:, :, :length],
            (first_indices <= key_indices) & (key_indices <= query_indices),
            enable_gqa=query.shape[1] != keys.shape[1],
        )
