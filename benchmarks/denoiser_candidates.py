"""Candidate optimisations of a denoiser. One becomes a default only once a GPU shows its gain."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from torch.nn import functional

from tiif_ray.generators.diffusers.compilation import find_compile_targets


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """The field defaults are what a job does."""

    channels_last: bool = False
    resnet_blocks: bool = False
    """Compile a UNet's ResNet blocks as well as its transformer blocks."""
    sana_attention: bool = False
    sana_feed_forward: bool = False
    fused_qkv: bool = False
    cudnn_benchmark: bool = False
    inductor_options: Mapping[str, Any] = field(default_factory=dict)

    def apply(self, modules: Mapping[str, Any]) -> None:
        torch.backends.cudnn.benchmark = self.cudnn_benchmark
        torch._dynamo.config.recompile_limit = 64
        targets = find_compile_targets(modules)
        for name, module in modules.items():
            is_denoiser = name != "vae"
            if self.channels_last:
                module.to(memory_format=torch.channels_last)
            if self.fused_qkv and is_denoiser:
                module.fuse_qkv_projections()
            for layer in module.modules() if is_denoiser else ():
                if self.resnet_blocks and type(layer).__name__ == "ResnetBlock2D":
                    targets.append(layer)
                if self.sana_attention and type(layer).__name__ == "SanaTransformerBlock":
                    layer.attn1.set_processor(LinearAttentionProcessor())
                if self.sana_feed_forward and type(layer).__name__ == "GLUMBConv":
                    layer.forward = MethodType(_run_feed_forward, layer)
        for target in targets:
            target.compile(options=dict(self.inductor_options) or None)


CANDIDATES = {
    "sana": {
        "default": Candidate(),
        "channels-last": Candidate(
            channels_last=True, cudnn_benchmark=True, inductor_options={"conv_1x1_as_mm": True}
        ),
        "fused-convolution": Candidate(sana_feed_forward=True),
        "half-attention": Candidate(sana_feed_forward=True, sana_attention=True),
    },
    "sdxl": {
        "default": Candidate(),
        "resnet-blocks": Candidate(channels_last=True, resnet_blocks=True),
        "fused-qkv": Candidate(channels_last=True, resnet_blocks=True, fused_qkv=True),
    },
    "flux": {"default": Candidate(), "fused-qkv": Candidate(fused_qkv=True)},
}


class LinearAttentionProcessor:
    """SANA's linear attention without float32 copies of the queries, keys and values."""

    def __call__(self, attention: Any, hidden_states: Any, **_: Any) -> Any:
        projections = (attention.to_q, attention.to_k, attention.to_v)
        query, key, value = (projection(hidden_states) for projection in projections)
        if attention.norm_q is not None:
            query, key = attention.norm_q(query), attention.norm_k(key)
        query, key, value = (
            tensor.unflatten(2, (attention.heads, -1)).transpose(1, 2)
            for tensor in (query.relu(), key.relu(), value)
        )
        context = key.transpose(2, 3) @ value
        key_sum = key.float().sum(2, keepdim=True)
        normalizer = (query.float() * key_sum).sum(3, keepdim=True) + 1e-15
        output = ((query @ context).float() / normalizer).to(hidden_states.dtype)
        return attention.to_out[0](output.transpose(1, 2).flatten(2))


def _run_feed_forward(layer: Any, hidden_states: Any) -> Any:
    """SANA's GLUMBConv in NHWC, with the depthwise convolution as shifts fused with the gate."""
    from torch._inductor.inductor_prims import force_stride_order

    inverted, depthwise, pointwise = layer.conv_inverted, layer.conv_depth, layer.conv_point
    height, width = hidden_states.shape[2:]
    hidden = functional.linear(
        hidden_states.movedim(1, -1), inverted.weight.flatten(1), inverted.bias
    )
    # Both are materialised: inlined, the activation would be recomputed for each of nine taps.
    padded, kernel = (
        force_stride_order(tensor, tensor.stride())
        for tensor in (
            functional.pad(functional.silu(hidden), (0, 0, 1, 1, 1, 1)),
            depthwise.weight.flatten(1).T.contiguous(),
        )
    )

    def convolve(inputs: Any, weights: Any, bias: Any) -> Any:
        taps = (
            inputs[:, row : row + height, column : column + width].float() * weights[index].float()
            for index, (row, column) in enumerate(divmod(tap, 3) for tap in range(9))
        )
        return sum(taps, bias.float())

    value, gate = map(convolve, padded.chunk(2, -1), kernel.chunk(2, -1), depthwise.bias.chunk(2))
    hidden = (value * functional.silu(gate)).to(hidden_states.dtype)
    return functional.linear(hidden, pointwise.weight.flatten(1)).movedim(-1, 1)
