"""Reading the tensors of a checkpoint, in the forms that trainers write."""

import argparse
import json
import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from tiif_ray.checkpoints.formats import is_ema, select_weight_set
from tiif_ray.errors import ModelError

StateDict = dict[str, torch.Tensor]

SAMPLING_MARKERS = ("v_pred", "ztsnr", "edm_mean", "edm_std")
"""Top-level tensors that say how a Stable Diffusion checkpoint must be sampled."""

_WRAPPER_PREFIX = re.compile(
    r"^(module\.)+|(_orig_mod|_forward_module|_(fsdp|checkpoint)_wrapped_module)\."
)
_TRAINING_STATE_KEY = re.compile(
    r"(.*_)?(opt|optim\w*|(lr_)?schedulers?|scaler|rng\w*|random\w*|dataloader|train_state)(_.*)?"
    r"|frozen_param_fragments|loops|callbacks"
)
# The components that an EMA of the denoiser shares with the raw weights.
_SHARED_COMPONENT_KEY = re.compile(r"(vae|text_encoder\w*|(first|cond)_stage_model|conditioner)\.")
_CONTAINER_KEY = re.compile(
    r"(\w+_)?ema(_\w+)?|(model_)?state_dict|model(_state)?|module|net|weights|params|app|raw"
)


def load_state_dict(
    path: Path, selection: str | None = None, *, allow_pickle: bool = False, meta: bool = False
) -> StateDict:
    """The set of weights that `selection` names, without wrapper prefixes or training state.

    With `meta`, only headers are read, and the tensors are on the meta device.
    """
    if path.is_dir():
        from tiif_ray.checkpoints.dcp import DistributedCheckpoint

        checkpoint = DistributedCheckpoint(path, allow_pickle)
        keys = _select_keys(
            {k: len(t.size) for k, t in checkpoint.tensors.items()}, selection, path
        )
        tensors = checkpoint.read(keys.values(), meta=meta)
    else:
        tensors = _read_tensors(path, allow_pickle)
        keys = _select_keys({key: tensor.ndim for key, tensor in tensors.items()}, selection, path)
    return {name: tensors[key].to("meta") if meta else tensors[key] for name, key in keys.items()}


def read_metadata(path: Path) -> dict[str, str]:
    if path.suffix != ".safetensors":
        return {}
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata() or {}


def _select_keys(ndims: Mapping[str, int], selection: str | None, path: Path) -> dict[str, str]:
    """Map the name of each selected weight in the model to its key in the file."""
    groups: dict[str, dict[str, str]] = {}
    markers = {}
    for key in ndims:
        parts = _WRAPPER_PREFIX.sub("", key).split(".")
        depth = 0
        while depth < len(parts) - 1 and (
            _CONTAINER_KEY.fullmatch(parts[depth]) or parts[depth] == selection
        ):
            depth += 1
        name = _WRAPPER_PREFIX.sub("", ".".join(parts[depth:]))
        if name in SAMPLING_MARKERS:
            markers[name] = key
        elif not any(map(_TRAINING_STATE_KEY.fullmatch, parts[: depth + 1])):
            groups.setdefault(".".join(parts[:depth]), {})[name] = key
    if not groups:
        raise ModelError(f"{path} holds no weights.")
    for outer in sorted(groups, key=len):
        inner = [g for g in groups if g != outer and f"{g}.".startswith(f"{outer}.".lstrip("."))]
        # Undotted scalars and vectors beside a container are counters. Other tensors are the rest
        # of the container's model, unless the only containers beside them hold their EMA.
        weights = {n: key for n, key in groups[outer].items() if "." in n or ndims[key] > 1}
        shared = {name: key for name, key in weights.items() if _SHARED_COMPONENT_KEY.match(name)}
        raw_groups = [group for group in inner if not is_ema(group.removeprefix(outer))]
        for group in inner:
            groups[group] = (weights if group in raw_groups else shared) | groups[group]
        if raw_groups or (inner and len(weights) == len(shared)):
            del groups[outer]
    # Stable Diffusion's original trainer removes the dots from the names of its EMA.
    dotted_names = {
        name.replace(".", ""): name for names in groups.values() for name in names if "." in name
    }
    if len(groups) == 1 and selection in ("ema", "raw") and not any(map(is_ema, groups)):
        selection = None if (selection == "ema") == is_ema(path.name) else selection
    selected = groups[select_weight_set(groups, selection, str(path))]
    return {dotted_names.get(name, name): key for name, key in selected.items()} | markers


def _read_tensors(path: Path, allow_pickle: bool) -> StateDict:
    if ".index." in path.name:
        shards = set(json.loads(path.read_bytes())["weight_map"].values())
        return {
            key: tensor
            for shard in sorted(shards)
            for key, tensor in _read_tensors(path.with_name(shard), allow_pickle).items()
        }
    if path.suffix == ".safetensors":
        return dict(safetensors.torch.load_file(path))
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"GGUF":
        raise ModelError(f"{path} is quantised (GGUF). Give the unquantised weights.")
    try:
        torch.serialization.add_safe_globals(_get_safe_globals())
        # A memory map leaves the optimizer state unread. Only the zip format supports one.
        saved = torch.load(path, "cpu", weights_only=not allow_pickle, mmap=magic[:2] == b"PK")
    except pickle.UnpicklingError as error:
        pickled_class = re.search(r"GLOBAL (\S+)", str(error))
        if not pickled_class:
            raise ModelError(f"{path} is corrupt, or is not a torch file.") from error
        raise ModelError(
            f"{path} holds a pickled {pickled_class[1]}, and loading it could run arbitrary code. "
            "If you trust the file, set allow_pickle: true."
        ) from error
    return dict(_flatten_tensors(saved, ""))


def _flatten_tensors(value: Any, key: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.nn.Module):
        value = value.state_dict()
    if isinstance(value, torch.Tensor):
        yield key, value.detach()
    elif isinstance(value, Mapping):
        for name, child in value.items():
            yield from _flatten_tensors(child, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list) and is_ema(key):
        # diffusers' EMAModel saves its weights as a list, in the order of the parameters.
        yield from _flatten_tensors(dict(enumerate(value)), key)
    elif isinstance(value, int | float) and key.endswith(".alpha") and "lora" in key:
        yield key, torch.tensor(value)


def _get_safe_globals() -> list[Any]:
    """Plain data that trainers save beside weights, under the names of NumPy 1 and NumPy 2."""
    builders = (np.zeros(1).__reduce__()[0], np.float64().__reduce__()[0])
    return [
        argparse.Namespace,
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in "?bhilqBHILQefdUS"},
        *builders,
        *((builder, f"numpy.core.multiarray.{builder.__name__}") for builder in builders),  # type: ignore[union-attr]
    ]
