"""Loading one component from its directory, with every key accounted for."""

from typing import Any

import torch

from tiif_ray.checkpoints.formats import CheckpointLayout, list_weight_files
from tiif_ray.checkpoints.key_mapping import remap_keys
from tiif_ray.checkpoints.state_dict import load_state_dict
from tiif_ray.checkpoints.validation import validate_form, validate_keys, validate_state_dict
from tiif_ray.config.models import NativeEntry


def load_module(
    model_class: Any, name: str, layout: CheckpointLayout, entry: NativeEntry, dtype: torch.dtype
) -> torch.nn.Module:
    """The libraries would only warn, and leave a missing weight random."""
    directory, entry = layout.directories[name], _restrict_missing_keys(entry, name, layout)
    has_variant = entry.variant and any(directory.glob(f"*.{entry.variant}[.-]*"))
    module, report = model_class.from_pretrained(
        directory,
        dtype=dtype,
        output_loading_info=True,
        variant=entry.variant if has_variant else None,
    )
    missing, unexpected = report["missing_keys"], report["unexpected_keys"]
    validate_form(unexpected, directory)
    if missing and unexpected:  # Saved through a wrapper, such as torch.compile's.
        module_state = module.state_dict()
        state = read_module_state(module, name, layout, entry)
        state = {key: tensor.to(module_state[key].dtype) for key, tensor in state.items()}
        module.load_state_dict(state, strict=False, assign=True)
    else:
        # A published model may carry weights that its pipeline never uses.
        validate_keys(missing, unexpected if name in layout.trained else (), entry, directory)
    return module.eval().requires_grad_(False)


def read_module_state(
    module: Any, name: str, layout: CheckpointLayout, entry: NativeEntry, *, meta: bool = False
) -> dict[str, torch.Tensor]:
    directory, entry = layout.directories[name], _restrict_missing_keys(entry, name, layout)
    state = load_state_dict(list_weight_files(directory, entry.variant)[0], meta=meta)
    validate_form(state, directory)
    return validate_state_dict(module, remap_keys(module, state), entry, directory)


def _restrict_missing_keys(entry: NativeEntry, name: str, layout: CheckpointLayout) -> NativeEntry:
    """A whole model has no base to take missing weights from: they would stay random."""
    return entry.model_copy(update={"missing_keys": ()}) if name in layout.trained else entry
