"""Mapping the keys of a checkpoint to those of the pipeline's modules."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tiif_ray.checkpoints.state_dict import StateDict
from tiif_ray.errors import ModelError

# Where single-file checkpoints keep the other components: the first candidate that exists.
_SINGLE_FILE_PREFIXES = {
    "first_stage_model.": ("vae",),
    "cond_stage_model.": ("text_encoder",),
    "conditioner.embedders.0.": ("text_encoder",),
    "conditioner.embedders.1.": ("text_encoder_2",),
    "text_encoders.clip_l.": ("text_encoder",),
    "text_encoders.clip_g.": ("text_encoder_2",),
    "text_encoders.t5xxl.": ("text_encoder_3", "text_encoder_2"),
}
# What diffusers' conversion of NVlabs/Sana checkpoints lacks for SANA 1.5 and SANA-Sprint.
_SANA_RENAMES = {
    r"^blocks\.(\d+)\.attn\.([qk])_norm\.": r"transformer_blocks.\1.attn1.norm_\2.",
    r"^blocks\.(\d+)\.cross_attn\.([qk])_norm\.": r"transformer_blocks.\1.attn2.norm_\2.",
    r"^cfg_embedder\.mlp\.0\.": "time_embed.guidance_embedder.linear_1.",
    r"^cfg_embedder\.mlp\.2\.": "time_embed.guidance_embedder.linear_2.",
}


def split_by_component(
    state: StateDict, default_component: str, components: Collection[str]
) -> dict[str, StateDict]:
    """Assign each tensor to the component that its prefix names, or else to the default."""
    prefixes = {f"{name}.": name for name in components if name != default_component}
    for prefix, candidates in _SINGLE_FILE_PREFIXES.items():
        prefixes[prefix] = next((n for n in candidates if n in components), default_component)
    states: dict[str, StateDict] = {}
    for key, tensor in state.items():
        prefix = next(filter(key.startswith, prefixes), "")
        component = prefixes.get(prefix, default_component)
        states.setdefault(component, {})[key.removeprefix(prefix)] = tensor
    return states


def remap_keys(module: torch.nn.Module, state: StateDict) -> StateDict:
    """`state` under the module's keys. A key with no counterpart is kept, for validation."""
    module_state = module.state_dict()
    if state.keys() <= module_state.keys():
        return state
    if "shadow_params.0" in state:
        names = [name for name, _ in module.named_parameters()]
        if len(state) != len(names):
            raise ModelError(f"the EMA has {len(state)} weights, but the model has {len(names)}.")
        return {name: state[f"shadow_params.{n}"] for n, name in enumerate(names)}
    candidates = [_align_prefixes(module_state, state)]
    if not candidates[0].keys() >= module_state.keys():
        candidates.append(_convert_original_layout(module, state))
    return max(candidates, key=lambda candidate: len(candidate.keys() & module_state))


def _align_prefixes(module_state: StateDict, state: StateDict) -> StateDict:
    """Trainers nest the model in their own classes, and libraries re-nest between versions."""
    removed = _find_commonest_prefix(state, module_state)
    state = {key.removeprefix(removed): tensor for key, tensor in state.items()}
    if state.keys() <= module_state.keys():
        return state
    added = _find_commonest_prefix(module_state, state)
    return {
        added + key if added + key in module_state else key: tensor for key, tensor in state.items()
    }


def _find_commonest_prefix(longer: Mapping[str, Any], shorter: Mapping[str, Any]) -> str:
    counts = Counter(
        key[:start]
        for key in longer
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key)))
        if key[start:] in shorter
    ).most_common(2)
    if len(counts) == 2 and counts[0][1] == counts[1][1] == len(shorter) > 1:
        raise ModelError(
            f"the checkpoint holds the model twice, as {counts[0][0][:-1]} and "
            f"{counts[1][0][:-1]}. Select one with the setting `weights`."
        )
    return counts[0][0] if counts else ""


def _convert_original_layout(module: Any, state: StateDict) -> StateDict:
    """Convert from the layout of the model's original code, with diffusers' own functions."""
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
    from diffusers.loaders.single_file_utils import convert_open_clip_checkpoint

    class_name = type(module).__name__
    # Reading the file removed the `model.` prefix that the conversions look for.
    original = {re.sub(r"^(?=diffusion_model\.)", "model.", k): v for k, v in state.items()}
    if class_name == "SanaTransformer2DModel":  # The conversion requires, and drops, these buffers.
        original = dict.fromkeys(("pos_embed", "y_embedder.y_embedding"), torch.empty(0)) | original
    try:
        if class_name.startswith("CLIPText"):
            return _convert_open_clip(module, state, convert_open_clip_checkpoint)
        convert = SINGLE_FILE_LOADABLE_CLASSES[class_name]["checkpoint_mapping_fn"]
        converted = convert(checkpoint=original, config=module.config)
    except (LookupError, ValueError, RuntimeError):  # The state is not in that layout.
        return {}
    # A conversion silently drops the tensors that it does not know.
    used = {StorageWeakRef(tensor.untyped_storage()) for tensor in converted.values()}
    converted |= {
        key: tensor
        for key, tensor in original.items()
        if StorageWeakRef(tensor.untyped_storage()) not in used
    }
    if class_name == "SanaTransformer2DModel":
        renames = dict(_SANA_RENAMES)
        if module.config.guidance_embeds:
            renames[r"^time_embed\.emb\."] = "time_embed."
        for pattern, replacement in renames.items():
            converted = {re.sub(pattern, replacement, k): v for k, v in converted.items()}
    return dict(converted)


def _convert_open_clip(module: Any, state: StateDict, convert: Any) -> StateDict:
    # Stable Diffusion 2 stops before OpenCLIP's last block. diffusers drops it under this prefix.
    is_truncated = not hasattr(module, "text_projection")
    prefix = "cond_stage_model." if is_truncated else ""
    original = {prefix + key: tensor for key, tensor in state.items()}
    converted = convert(module, original, prefix=f"{prefix}model.")
    # transformers 5 has no `text_model.` level in a text encoder without a projection.
    known = re.compile(r"model\.(transformer|ln_final|\w+_embedding|text_projection)\b.*")
    unknown = {key: tensor for key, tensor in state.items() if not known.fullmatch(key)}
    return _align_prefixes(module.state_dict(), converted) | unknown
