"""Resolving a checkpoint's state dicts into updates to modules: all of each, or an error."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tiif_ray.checkpoints.formats import CheckpointLayout, is_ema, list_weight_files
from tiif_ray.checkpoints.key_mapping import remap_keys, split_by_component
from tiif_ray.checkpoints.lora_formats import PEFT_PREFIX, LoraLayer, LoraParser, is_lora
from tiif_ray.checkpoints.state_dict import (
    SAMPLING_MARKERS,
    StateDict,
    load_state_dict,
    read_metadata,
)
from tiif_ray.checkpoints.validation import match_keys, validate_form, validate_state_dict
from tiif_ray.config.models import NativeEntry
from tiif_ray.errors import ModelError

_DENOISER_PREFIX = re.compile(r"^(transformer|unet|diffusion_model)\.")
_PEFT_WRAPPER = re.compile(
    rf"^{re.escape(PEFT_PREFIX)}|(?<=\.)(base_layer|modules_to_save(\.\w+)?)\.(?=\w)"
)


@dataclass(frozen=True)
class Overlay:
    """The tensors of one file, before they are matched with any module."""

    path: Path
    state: StateDict
    scheduler_options: Mapping[str, Any]


@dataclass
class ModelUpdate:
    weights: dict[str, StateDict] = field(default_factory=dict)
    """By component, under the module's own keys."""
    loras: dict[str, dict[str, LoraLayer]] = field(default_factory=dict)
    scheduler_options: dict[str, Any] = field(default_factory=dict)


def read_overlays(
    layout: CheckpointLayout, entry: NativeEntry, selection: str | None, *, meta: bool = False
) -> dict[str, Overlay]:
    """By default component. With `meta`, only LoRAs, which are small, are really read."""
    selection = None if layout.is_weight_set_selected else selection
    stored = "ema" if any(is_ema(layout.directories[n].name) for n in layout.trained) else "raw"
    if selection not in (None, stored) and not layout.overlays:
        raise ModelError(f"the checkpoint holds only {stored} weights, but weights={selection}.")
    overlays = {}
    for component, path in layout.overlays.items():
        file = _find_adapter_file(path)
        state = load_state_dict(file, selection, allow_pickle=entry.allow_pickle, meta=meta)
        validate_form(state, path)
        if meta and is_lora(state):
            state = load_state_dict(file, selection, allow_pickle=entry.allow_pickle)
        markers = {name for name in SAMPLING_MARKERS if state.pop(name, None) is not None}
        overlays[component] = Overlay(path, state, _get_scheduler_options(markers, file, layout))
    return overlays


def resolve_overlays(
    overlays: Mapping[str, Overlay],
    modules: Mapping[str, Any],
    entry: NativeEntry,
    pipeline_class: Any,
) -> ModelUpdate:
    """Match every tensor with `modules`, which may be on the meta device. Changes no module."""
    update = ModelUpdate()
    for default_component, overlay in overlays.items():
        state, path, has_lora = overlay.state, overlay.path, is_lora(overlay.state)
        if has_lora:
            parser = LoraParser(modules, default_component, pipeline_class)
            loras, others = parser.parse(state, path, entry.lora_alpha)
            for component, layers in loras.items():
                update.loras.setdefault(component, {}).update(layers)
            # PEFT keeps the frozen original of each of its `modules_to_save`.
            state = {
                _PEFT_WRAPPER.sub("", key): tensor
                for key, tensor in others.items()
                if ".original_module." not in key
            }
        # `unexpected_keys` can exclude a whole other component by its prefix in the file.
        excluded = {key: state[key] for key in match_keys(state, entry.unexpected_keys)}
        included = {key: tensor for key, tensor in state.items() if key not in excluded}
        states = split_by_component(included, default_component, modules)
        if own_state := split_by_component(excluded, default_component, modules).get(
            default_component
        ):
            states.setdefault(default_component, {}).update(own_state)
        for component, component_state in states.items():
            module = modules[component]
            # A few keys beside a LoRA are too little evidence to infer a prefix from.
            if has_lora and len(component_state) < len(module.state_dict()):
                remapped = {_DENOISER_PREFIX.sub("", k): v for k, v in component_state.items()}
            else:
                remapped = remap_keys(module, component_state)
            # EMAModel's list holds every parameter but no buffer, so the base supplies those.
            partial = has_lora or "shadow_params.0" in component_state
            if matching := validate_state_dict(module, remapped, entry, path, partial=partial):
                update.weights.setdefault(component, {}).update(matching)
        if not (has_lora or update.weights.keys() & states.keys()):
            class_name = type(modules[default_component]).__name__
            raise ModelError(f"{path} holds no weight of {class_name}. Set `component`.")
        update.scheduler_options |= overlay.scheduler_options
    if entry.lora_alpha is not None and not update.loras:
        raise ModelError(f"lora_alpha={entry.lora_alpha:g} has no effect: it is not a LoRA.")
    return update


def _find_adapter_file(path: Path) -> Path:
    if path.is_file() and path.with_name("adapter_config.json").exists():
        raise ModelError(f"{path} lacks its LoRA configuration. Give {path.parent} instead.")
    if not (config_file := path / "adapter_config.json").exists():
        return path
    if (adapter_type := json.loads(config_file.read_bytes()).get("peft_type", "LORA")) != "LORA":
        raise ModelError(
            f"{path} is a PEFT adapter of type {adapter_type}, which is not supported. Merge it "
            "into the base model, and give the merged weights."
        )
    files = [file for file in list_weight_files(path) if file.name.startswith("adapter_model")]
    if not files:
        raise ModelError(f"{path} has adapter_config.json, but no adapter_model file.")
    return files[0]


def _get_scheduler_options(
    markers: set[str], file: Path, layout: CheckpointLayout
) -> dict[str, Any]:
    if markers & {"edm_mean", "edm_std"}:
        index = json.loads((layout.root / "model_index.json").read_bytes())
        if not index["scheduler"][1].startswith("EDM"):
            raise ModelError(
                f"{file} has the marker edm_mean, so it needs an EDM scheduler, but the model has "
                f"{index['scheduler'][1]}. Use preset: playground-2.5."
            )
    options: dict[str, Any] = {"rescale_betas_zero_snr": True} if "ztsnr" in markers else {}
    if "v_pred" in markers or read_metadata(file).get("modelspec.prediction_type") == "v":
        options["prediction_type"] = "v_prediction"
    return options
