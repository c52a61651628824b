"""Locating a pipeline's files, and assembling it from loaded modules."""

import json
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import diffusers
import torch

from tiif_ray.checkpoints.formats import CheckpointLayout
from tiif_ray.checkpoints.metadata import read_json
from tiif_ray.config.models import NativeEntry
from tiif_ray.errors import ModelError
from tiif_ray.generators.base import GeneratorSpec
from tiif_ray.generators.diffusers.validation import get_pipeline_class_name
from tiif_ray.generators.native import get_native_entry
from tiif_ray.utils.artifacts import Artifact
from tiif_ray.utils.hub import download_hub_snapshot, is_hub_reachable, translate_hub_errors


def resolve_layout(spec: GeneratorSpec, root: Path | None = None) -> CheckpointLayout:
    """`root` is a local copy of the base model. By default it is downloaded."""
    model, entry = spec.model, get_native_entry(spec)
    if "base" not in spec.artifacts:
        raise ModelError(
            f"{model.checkpoint} has no model_index.json. Give its base as `model` or `preset`."
        )
    root = root or _download_pipeline(spec.artifacts["base"], entry)
    selection = model.settings.get("weights")
    layout = CheckpointLayout(root, {name: root / name for name in _list_weighted_components(root)})
    if checkpoint := spec.artifacts.get("checkpoint"):
        path = Path(checkpoint.get_local_path())
        layout.add(path, entry.component, selection, partial=bool(entry.missing_keys))
    elif model.checkpoint:
        layout.use_root_as_checkpoint(selection)
    return layout


def read_index(root: Path) -> dict[str, Any]:
    return dict(json.loads((root / "model_index.json").read_bytes()))


def get_pipeline_class(index: Mapping[str, Any]) -> Any:
    return getattr(diffusers, get_pipeline_class_name(index), diffusers.DiffusionPipeline)


def get_component_class(index: Mapping[str, Any], name: str) -> Any:
    library, class_name = index[name]
    return getattr(import_module(library), class_name)


def assemble_pipeline(
    layout: CheckpointLayout, modules: Mapping[str, Any], entry: NativeEntry, dtype: torch.dtype
) -> Any:
    index, components = read_index(layout.root), dict(modules)
    for name, directory in layout.auxiliary.items():
        if name == "scheduler":
            config = json.loads((directory / "scheduler_config.json").read_bytes())
            index[name] = "diffusers", config.get("_class_name", index[name][1])
        components[name] = get_component_class(index, name).from_pretrained(directory)
    if not entry.safety_checker:
        components["safety_checker"] = None
    return get_pipeline_class(index).from_pretrained(
        layout.root,
        dtype=dtype,
        trust_remote_code=entry.trust_remote_code,
        variant=entry.variant,
        **components,
    )


def _download_pipeline(base: Artifact, entry: NativeEntry) -> Path:
    if not base.commit or base.path:
        return Path(base.get_local_path())
    if not is_hub_reachable(base.location, base.commit):
        return download_hub_snapshot(base.location, base.commit, ())
    # diffusers selects the files that it needs: a repository holds many copies of the weights.
    pipeline_class = get_pipeline_class(read_json(base, "model_index.json") or {})
    with translate_hub_errors(base.location):
        return Path(
            pipeline_class.download(
                base.location,
                revision=base.commit,
                variant=entry.variant,
                trust_remote_code=entry.trust_remote_code,
            )
        )


def _list_weighted_components(root: Path) -> list[str]:
    return [
        name
        for name, component_class in read_index(root).items()
        if isinstance(component_class, list)
        and component_class[0] in ("diffusers", "transformers")
        and (root / name / "config.json").exists()
        and not name.startswith("tokenizer")
    ]
