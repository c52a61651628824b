"""Checks that all of a checkpoint applies to a module, with errors that name the cause."""

import fnmatch
import re
from collections.abc import Collection, Iterable
from pathlib import Path

import torch

from tiif_ray.checkpoints.formats import ZERO3_MESSAGE
from tiif_ray.checkpoints.state_dict import StateDict
from tiif_ray.config.models import NativeEntry
from tiif_ray.errors import ModelError

_MERGE = "Merge it into the base model, and give the merged weights."
_DEQUANTIZE = "Give the unquantised weights."
_UNSUPPORTED_FORMS = {
    r"\.(weight_scale\w*|scale_weight|comfy_quant|weight\._scale)$|^scaled_fp8$": (
        f"is quantised (FP8 or INT8 with scale tensors). {_DEQUANTIZE}"
    ),
    r"\.(absmax|quant_map|quant_state\b.*|SCB)$": f"is quantised (bitsandbytes). {_DEQUANTIZE}",
    r"\.(qweight|qzeros|wscales)$": f"is quantised (GPTQ, AWQ or SVDQuant). {_DEQUANTIZE}",
    r"\.hada_[wt]": f"is a LoHa adapter, which is not supported. {_MERGE}",
    r"\.lokr_[wt]": f"is a LoKr adapter, which is not supported. {_MERGE}",
    r"\.b?oft_": f"is an OFT adapter, which is not supported. {_MERGE}",
    r"\.ia3_l": f"is an IA3 adapter, which is not supported. {_MERGE}",
    r"\.dora_scale$": f"is a DoRA in kohya's format, which is not supported. {_MERGE}",
    r"\.(diff|diff_b|lora_mid\.weight)$": f"is a LyCORIS adapter, which is not supported. {_MERGE}",
}
# Tensors that inference never reads: Sprint's loss weighting, the heads and buffers that text
# encoders are published with, and the noise schedule of Stable Diffusion's original trainer.
_UNUSED_KEY = re.compile(
    r"logvar_linear\..*|(.*\.)?(position_ids|logit_scale|rotary_emb\.inv_freq)|(lm_head|cls)\..*"
    r"|logvar|betas|\w*alphas_cumprod\w*|posterior_\w+|denoiser\.sigmas"
)


def validate_form(keys: Iterable[str], path: Path) -> None:
    """Reject quantised weights and unsupported adapters, whatever `unexpected_keys` says."""
    text = "\n".join(keys)
    for pattern, problem in _UNSUPPORTED_FORMS.items():
        if match := re.search(rf"(?m)^.*?(?:{pattern}).*", text):
            raise ModelError(f"{path} has the key {match[0]}, so it {problem}")


def validate_keys(
    missing: Collection[str], unexpected: Collection[str], entry: NativeEntry, path: Path
) -> None:
    # Hunyuan-DiT's BERT is published without its pooler, whose output the pipeline ignores.
    missing = [key for key in missing if not key.startswith("pooler.")]
    unexpected = [key for key in unexpected if not _UNUSED_KEY.fullmatch(key)]
    problems = []
    for option, keys in (("missing_keys", missing), ("unexpected_keys", unexpected)):
        if rejected := sorted(set(keys) - match_keys(keys, getattr(entry, option))):
            examples = ", ".join(rejected[:3])
            problems.append(f"{len(rejected)} {option.replace('_', ' ')}, such as {examples}")
    if problems:
        raise ModelError(
            f"{path} does not match the model: {'; '.join(problems)}. Give the model that it was "
            "trained from as `model` or `preset`."
        )


def match_keys(keys: Collection[str], patterns: Iterable[str]) -> set[str]:
    return {key for pattern in patterns for key in fnmatch.filter(keys, pattern)}


def validate_state_dict(
    module: torch.nn.Module,
    state: StateDict,
    entry: NativeEntry,
    path: Path,
    *,
    partial: bool = False,
) -> StateDict:
    """The module's tensors in `state`, once all keys, shapes and types are known to match."""
    module_state = module.state_dict()
    matching = {key: tensor for key, tensor in state.items() if key in module_state}
    for key, tensor in matching.items():
        expected = module_state[key]
        if tensor.numel() == 0 < expected.numel():
            raise ModelError(f"{path} has an empty {key}, so it {ZERO3_MESSAGE}")
        if expected.is_floating_point() and not tensor.is_floating_point():
            raise ModelError(f"{path} is quantised: {key} is {tensor.dtype}. {_DEQUANTIZE}")
        if tensor.shape != expected.shape:
            raise ModelError(
                f"{path}: {key} has the shape {list(tensor.shape)}, but the model has "
                f"{list(expected.shape)}. Give the model that it was trained from as `model`."
            )
    if any(tensor.is_floating_point() and tensor.itemsize == 1 for tensor in matching.values()):
        for key in match_keys(state.keys() - matching.keys(), ["*scale*"]):
            raise ModelError(f"{path} is quantised (FP8 with the scale {key}). {_DEQUANTIZE}")
    counters = {key for key, tensor in state.items() if tensor.ndim == 0 and "." not in key}
    missing = [] if partial else find_missing_keys(module, matching)
    validate_keys(missing, state.keys() - module_state.keys() - counters, entry, path)
    return matching


def find_missing_keys(module: torch.nn.Module, state: StateDict) -> list[str]:
    """Tied weights are saved under only one of their names."""
    module_state = module.state_dict(keep_vars=True)
    covered = {id(module_state[key]) for key in state if key in module_state}
    return [key for key, tensor in module_state.items() if id(tensor) not in covered]
