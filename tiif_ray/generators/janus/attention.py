"""Single-token attention that reads only the used part of a dense KV cache, as a Triton kernel.

The range is read from device memory, so one CUDA graph serves every step. With a mask,
`scaled_dot_product_attention` would read the whole cache instead.
"""

from typing import Any

import torch
import triton
import triton.language as tl

_BLOCK_LENGTH = 64


@triton.jit
def _attention_kernel(  # type: ignore[no-untyped-def]  # Triton reads the annotations itself.
    queries, keys, values, outputs, starts, last_index, cache_length, group_size, scale,
    HEAD_SIZE: tl.constexpr, BLOCK_LENGTH: tl.constexpr,
):  # fmt: skip
    head, row = tl.program_id(0), tl.program_id(1)
    flat_head = (row * tl.num_programs(0) + head).to(tl.int64)
    channels = tl.arange(0, HEAD_SIZE)
    query = tl.load(queries + flat_head * HEAD_SIZE + channels).to(tl.float32) * scale
    cache_offset = flat_head // group_size * cache_length * HEAD_SIZE
    start, stop = tl.load(starts + row).to(tl.int32), tl.load(last_index).to(tl.int32) + 1

    # Online softmax: the running maximum, normaliser and weighted sum.
    maximum, normalizer = -float("inf"), 0.0
    total = tl.zeros([HEAD_SIZE], tl.float32)
    for block_start in range(start, stop, BLOCK_LENGTH):
        indices = block_start + tl.arange(0, BLOCK_LENGTH)
        is_used = indices < stop
        offsets = cache_offset + indices[:, None] * HEAD_SIZE + channels[None, :]
        key = tl.load(keys + offsets, is_used[:, None], 0.0)
        value = tl.load(values + offsets, is_used[:, None], 0.0)
        scores = tl.where(is_used, tl.sum(key.to(tl.float32) * query[None, :], 1), -float("inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 0))
        weights, decay = tl.exp(scores - new_maximum), tl.exp(maximum - new_maximum)
        normalizer = normalizer * decay + tl.sum(weights, 0)
        total = total * decay + tl.sum(weights[:, None] * value.to(tl.float32), 0)
        maximum = new_maximum
    tl.store(outputs + flat_head * HEAD_SIZE + channels, total / normalizer)


def attend_to_range(query: Any, keys: Any, values: Any, starts: Any, last_index: Any) -> Any:
    """Attend from each row's one query to its cache entries `starts[row]` to `last_index`.

    `query` is (rows, heads, 1, head size), and the caches are (rows, KV heads, length, head size).
    The head size must be a power of two.
    """
    row_count, head_count, _, head_size = query.shape
    query = query.contiguous()
    output = torch.empty_like(query)
    group_size = head_count // keys.shape[1]
    _attention_kernel[head_count, row_count](
        query, keys, values, output, starts, last_index, keys.shape[2], group_size,
        head_size**-0.5, HEAD_SIZE=head_size, BLOCK_LENGTH=_BLOCK_LENGTH,
    )  # fmt: skip
    return output
