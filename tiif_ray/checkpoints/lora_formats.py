"""Parsing the LoRA formats of PEFT, diffusers and kohya into one form, with alpha applied."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tiif_ray.checkpoints.formats import DENOISERS
from tiif_ray.checkpoints.state_dict import StateDict, read_metadata
from tiif_ray.errors import ModelError

_MATRIX = r"[._]lora(?:_embedding|_linear_layer)?[._]"
_ROLES = {
    "down": rf"{_MATRIX}(?:A|down)(?:\.(?!weight$)(\w+))?(?:\.weight)?",
    "up": rf"{_MATRIX}(?:B|up)(?:\.(?!weight$|bias$)(\w+))?(?:\.weight)?",
    "bias": r"\.lora_B(?:\.(\w+))?\.bias",
    "magnitude": r"\.lora_magnitude_vector(?:\.(?!weight$)(\w+))?(?:\.weight)?",
    "alpha": r"\.alpha()",
}
_ROLE_PATTERNS = {role: re.compile(f"(.+?){suffix}") for role, suffix in _ROLES.items()}
PEFT_PREFIX = "base_model.model."
_KOHYA_PREFIXES = {
    "text_encoder": ("lora_te", "lora_te1"),
    "text_encoder_2": ("lora_te2",),
    "text_encoder_3": ("lora_te3",),
    **dict.fromkeys(DENOISERS, ("lora_unet", "lora_transformer", "diffusion_model")),
}

# These read their layers' weights without calling them, which bypasses a LoRA layer.
_WEIGHT_READING_CLASSES = ("HunyuanDiTAttentionPool", "MultiheadAttention")

type LayerTensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class LoraLayer:
    """The update to one layer is `up @ down`: `up` and `bias` already include alpha over rank."""

    down: torch.Tensor
    up: torch.Tensor
    bias: torch.Tensor | None = None
    magnitude: torch.Tensor | None = None
    """DoRA's norms."""


def is_lora(state: StateDict) -> bool:
    return any(map(_ROLE_PATTERNS["down"].fullmatch, state))


class LoraParser:
    def __init__(self, modules: Mapping[str, Any], component: str, pipeline_class: Any) -> None:
        """Keys without a component's prefix belong to `component`."""
        self._modules, self._pipeline_class = modules, pipeline_class
        self._targets: dict[str, tuple[str, str]] = {}
        for name, module in modules.items():
            prefixes = [f"{prefix}_" for prefix in (name, *_KOHYA_PREFIXES.get(name, ()))]
            for layer_name, _ in module.named_modules():
                for prefix in prefixes + [""] * (name == component):
                    self._targets[_normalize_name(prefix + layer_name)] = name, layer_name

    def parse(
        self, state: StateDict, path: Path, lora_alpha: float | None
    ) -> tuple[dict[str, dict[str, LoraLayer]], StateDict]:
        """The LoRA's layers by component and layer name, and the file's other tensors."""
        layers, others, has_adapter_name = _group_by_layer(state, path)
        is_native = all(map(self._find_target, layers))
        # PEFT's own layouts keep alpha outside the state dict, where diffusers' default to rank.
        needs_alpha = has_adapter_name or any(name.startswith(PEFT_PREFIX) for name in layers)
        configs = _read_configs(path)
        for name, tensors in layers.items():
            component, layer_name = self._find_target(name) or (name.partition(".")[0], name)
            config = configs.get(component) or configs.get("", {})
            alpha = _get_stored_alpha(tensors, config, layer_name)
            if alpha is None and lora_alpha is None and needs_alpha and is_native:
                raise ModelError(
                    f"{path} is a LoRA that does not record its alpha. Set `lora_alpha` to the "
                    "value that it was trained with, or give its PEFT directory."
                )
            if None not in (alpha, lora_alpha) and alpha != lora_alpha:
                raise ModelError(
                    f"{path} records alpha={alpha:g}, but lora_alpha={lora_alpha:g}. Remove it."
                )
            rank = len(tensors["down"])
            alpha = next(value for value in (alpha, lora_alpha, rank) if value is not None)
            scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
            for role in tensors.keys() & {"up", "bias"}:
                tensors[role] = tensors[role].float() * scale
        if not is_native:
            layers = self._convert_layers(layers, state, path)
        parsed: dict[str, dict[str, LoraLayer]] = {}
        for name, tensors in layers.items():
            component, layer_name = self._validate_layer(name, tensors, path)
            parsed.setdefault(component, {})[layer_name] = LoraLayer(**tensors)
        return parsed, others

    def _find_target(self, name: str) -> tuple[str, str] | None:
        return self._targets.get(_normalize_name(name))

    def _validate_layer(self, name: str, tensors: LayerTensors, path: Path) -> tuple[str, str]:
        target = self._find_target(name)
        layer = target and self._modules[target[0]].get_submodule(target[1])
        down, up = tensors["down"], tensors["up"]
        shape = (len(up), down[0].numel())[:: -1 if isinstance(layer, torch.nn.Embedding) else 1]
        weight = getattr(layer, "weight", None)
        if not target or weight is None or shape != (len(weight), weight[0].numel()):
            raise ModelError(
                f"{path}: the LoRA's layer {name}, of shape {list(shape)}, is not in the model. "
                "Give the `model` and the `component` that it was trained on."
            )
        parent = self._modules[target[0]].get_submodule(target[1].rpartition(".")[0])
        if type(parent).__name__ in _WEIGHT_READING_CLASSES and up.any():
            raise ModelError(
                f"{path}: the LoRA's layer {name} would have no effect in {type(parent).__name__}. "
                "Merge it into the base model, and give the merged weights."
            )
        return target

    def _convert_layers(
        self, layers: dict[str, LayerTensors], state: StateDict, path: Path
    ) -> dict[str, LayerTensors]:
        """Rename layers from the model's original code, with the pipeline's own conversion."""
        if not hasattr(self._pipeline_class, "lora_state_dict"):
            return layers
        unet = self._modules.get("unet")

        def convert(ups: Mapping[str, torch.Tensor]) -> dict[str, LayerTensors]:
            original = {}
            for key, tensor in state.items():
                if (parsed := _parse_key(key)) and parsed[0] in layers:
                    name, role, _ = parsed
                    rank = torch.tensor(float(len(layers[name]["down"])))  # Alpha is applied.
                    original[key] = {"up": ups[name], "alpha": rank}.get(role, tensor)
            options = {"unet_config": unet.config} if unet else {}
            result = self._pipeline_class.lora_state_dict(original, **options)
            converted = _group_by_layer(result[0] if type(result) is tuple else result, path)[0]
            return {
                name: {role: value for role, value in tensors.items() if role != "alpha"}
                for name, tensors in converted.items()
            }

        # A conversion may drop layers silently. Tagging each with a number shows which survive.
        tags = {name: index + 1.0 for index, name in enumerate(layers)}
        try:
            tagged = convert({n: torch.full(layers[n]["up"].shape, tags[n]) for n in layers})
        except (LookupError, ValueError, NotImplementedError):  # It is in no known layout.
            return layers
        surviving = {tag for tensors in tagged.values() for tag in tensors["up"].unique().tolist()}
        dropped = {name: layers[name] for name, tag in tags.items() if tag not in surviving}
        return convert({name: tensors["up"] for name, tensors in layers.items()}) | dropped


def _normalize_name(name: str) -> str:
    """kohya joins names with underscores, and transformers 5 dropped CLIP's `text_model` level."""
    name = name.replace(PEFT_PREFIX, "").replace(".", "_").replace("text_model_", "")
    # diffusers' first format: attn1.processor.to_out_lora, and self_attn.to_q_lora in CLIP.
    name = re.sub(r"(?<=self_attn_)to_([qkv]|out)$", r"\1_proj", name.replace("_processor_", "_"))
    return re.sub(r"to_out$", "to_out_0", name)


def _parse_key(key: str) -> tuple[str, str, str | None] | None:
    """The layer name, role and PEFT adapter name of a LoRA key."""
    for role, pattern in _ROLE_PATTERNS.items():
        if match := pattern.fullmatch(key):
            return match[1], role, match[2] or None
    return None


def _group_by_layer(
    state: StateDict, path: Path
) -> tuple[dict[str, LayerTensors], StateDict, bool]:
    parsed = {key: _parse_key(key) for key in state}
    lora_layers = {parts[0] for parts in parsed.values() if parts and parts[1] != "alpha"}
    layers: dict[str, LayerTensors] = {}
    others = {}
    for key, parts in parsed.items():
        if parts and parts[0] in lora_layers:
            layers.setdefault(parts[0], {})[parts[1]] = state[key]
        else:
            others[key] = state[key]
    adapter_names = sorted({parts[2] for parts in parsed.values() if parts and parts[2]})
    if len(adapter_names) > 1:
        raise ModelError(
            f"{path} holds several LoRA adapters: {', '.join(adapter_names)}. Save one of them."
        )
    for name, tensors in layers.items():
        down, up = tensors.get("down"), tensors.get("up")
        if down is None or up is None or min(down.ndim, up.ndim) < 2 or up.shape[1] != len(down):
            raise ModelError(f"{path}: the LoRA's layer {name} lacks two matrices of one rank.")
    return layers, others, bool(adapter_names)


def _read_configs(path: Path) -> dict[str, dict[str, Any]]:
    """The LoRA configuration by component, or under "" if it is not specific to one."""
    if path.is_dir():
        file = path / "adapter_config.json"
        configs = {"": json.loads(file.read_bytes())} if file.exists() else {}
    else:
        configs = {}
        for key, value in json.loads(
            read_metadata(path).get("lora_adapter_metadata", "{}")
        ).items():
            component, _, name = key.rpartition(".")
            configs.setdefault(component, {})[name] = value
    for config in configs.values():
        # PiSSA, OLoRA and LoftQ change the base weights when the adapter is created.
        initialization = config.get("init_lora_weights", True)
        options = ("layer_replication", "target_parameters", "alora_invocation_tokens")
        unsupported = [f"{name}={config[name]}" for name in options if config.get(name)]
        if initialization not in (True, False, "gaussian", "eva", "orthogonal"):
            unsupported.append(f"init_lora_weights={initialization}")
        if unsupported:
            raise ModelError(
                f"{path} is a LoRA with {unsupported[0]}, which is not supported. Merge it into "
                "the base model, and give the merged weights."
            )
    return configs


def _get_stored_alpha(
    tensors: LayerTensors, config: Mapping[str, Any], layer_name: str
) -> float | None:
    from peft.utils.other import get_pattern_key

    if "alpha" in tensors:
        return float(tensors.pop("alpha"))
    patterns = config.get("alpha_pattern") or {}
    return patterns.get(get_pattern_key(list(patterns), layer_name), config.get("lora_alpha"))
