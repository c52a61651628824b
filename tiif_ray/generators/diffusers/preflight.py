"""Checking a checkpoint's layout, keys and shapes from its headers, without loading a model."""

import functools
import json
from pathlib import Path
from typing import Any

import torch

from tiif_ray.checkpoints.formats import CheckpointLayout
from tiif_ray.checkpoints.modules import load_module, read_module_state
from tiif_ray.checkpoints.overlays import read_overlays, resolve_overlays
from tiif_ray.config.models import NativeEntry
from tiif_ray.errors import ModelError
from tiif_ray.generators.base import GeneratorSpec
from tiif_ray.generators.error_mapping import translate_load_errors
from tiif_ray.generators.native import get_native_entry
from tiif_ray.utils.hub import download_hub_snapshot
from tiif_ray.utils.paths import is_uri


def validate_checkpoint(spec: GeneratorSpec) -> None:
    """Raise the ModelError that a worker would raise for a diffusers or Janus model.

    Remote weights are not downloaded, so they are not checked.
    """
    model, entry, base = spec.model, get_native_entry(spec), spec.artifacts.get("base")
    weights = spec.artifacts.get("checkpoint", base)
    if weights is None or weights.commit or is_uri(weights.location):
        return
    if base and is_uri(base.location):
        return
    with translate_load_errors(model.checkpoint or base):
        root = None
        if base and base.commit:
            configs = [Path(base.path, name) for name in base.get_file_sizes()]
            names = [
                str(path) for path in configs if path.name.endswith(("config.json", "index.json"))
            ]
            root = download_hub_snapshot(base.location, base.commit, names) / base.path
        layout, classes, pipeline_class = _resolve_layout(spec, root)
        modules = {
            name: _create_meta_module(classes[name], (directory / "config.json").read_text())
            for name, directory in layout.directories.items()
        }
        overlays = read_overlays(layout, entry, model.settings.get("weights"), meta=True)
        update = resolve_overlays(overlays, modules, entry, pipeline_class)
        for name in layout.trained if model.checkpoint else layout.directories:
            _validate_directory(modules[name], name, layout, entry)
    if (scale := model.settings.get("lora_scale")) is not None and not update.loras:
        raise ModelError(f"lora_scale={scale} has no effect: {model.checkpoint} is not a LoRA.")


def _resolve_layout(
    spec: GeneratorSpec, root: Path | None
) -> tuple[CheckpointLayout, dict[str, Any], Any]:
    """The layout, the class of each component, and the pipeline's class."""
    if spec.model.entry.backend == "janus":
        from tiif_ray.generators.janus import backend

        classes = {"model": backend.JanusForConditionalGeneration}
        return backend.resolve_layout(spec, root), classes, None
    from tiif_ray.generators.diffusers import loading

    layout = loading.resolve_layout(spec, root)
    index = loading.read_index(layout.root)
    classes = {name: loading.get_component_class(index, name) for name in layout.directories}
    return layout, classes, loading.get_pipeline_class(index)


def _validate_directory(
    module: Any, name: str, layout: CheckpointLayout, entry: NativeEntry
) -> None:
    try:
        read_module_state(module, name, layout, entry, meta=True)
    except ModelError:
        # The libraries rename the keys of older releases as they load, so they have the last word.
        load_module(type(module), name, layout, entry, torch.bfloat16)


@functools.lru_cache(16)
def _create_meta_module(model_class: Any, config_text: str) -> torch.nn.Module:
    config = json.loads(config_text)
    with torch.device("meta"):
        if hasattr(model_class, "config_class"):
            return model_class(model_class.config_class.from_dict(config))
        return model_class.from_config(config)
