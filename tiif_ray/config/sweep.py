"""Expand a job's model entries into models: checkpoints times grid points."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tiif_ray.config.checkpoint_discovery import (
    Checkpoint,
    CheckpointHistory,
    ErrorHandler,
    find_checkpoints,
    raise_error,
)
from tiif_ray.config.models import ModelEntry
from tiif_ray.errors import InputError
from tiif_ray.utils.hashing import compute_digest
from tiif_ray.utils.redaction import redact_secrets

MAX_MODELS = 10_000
_ALIASES = {"steps": "num_inference_steps", "guidance": "guidance_scale"}


@dataclass(frozen=True, slots=True)
class ModelVariant:
    name: str
    entry: ModelEntry
    checkpoint: str | None
    step: int | None
    axes: Mapping[str, Any]
    """The grid point: a value for each axis of the entry's grid."""
    settings: Mapping[str, Any]
    """Merged from the preset, the entry, the suite and the grid point, in rising priority."""


def expand_sweep(
    entries: Sequence[ModelEntry],
    source: str,
    overrides: Mapping[str, Any] | None = None,
    *,
    watching: bool = False,
    on_error: ErrorHandler = raise_error,
    histories: Mapping[str, CheckpointHistory] | None = None,
) -> list[ModelVariant]:
    """Return every model of `entries`. With `watching`, a pattern may match no checkpoint yet.

    `on_error` receives the error of an entry that cannot be listed, or of one invalid checkpoint.
    `histories` is keyed by entry name.
    """
    models: dict[str, ModelVariant] = {}
    for index, entry in enumerate(entries):
        config_path = f"{source}: models[{index}]"
        checkpoints: Sequence[Checkpoint | None] = [] if entry.checkpoints else [None]
        errors: list[InputError] = []
        try:
            if entry.checkpoints:
                history = histories[entry.name] if histories else None
                checkpoints = find_checkpoints(
                    entry, watching=watching, on_error=errors.append, history=history
                )
        except InputError as error:
            errors.append(error)
        for cause in errors:
            on_error(InputError(f"{config_path}.checkpoints: {cause}"))
        model_count = len(models) + max(len(checkpoints), 1) * math.prod(
            map(len, entry.grid.values())
        )
        if model_count >= MAX_MODELS:
            raise InputError(
                f"{config_path}: the job expands to {model_count:,} models, and must have "
                f"fewer than {MAX_MODELS:,}. Reduce the grid, or set every or last."
            )
        try:
            points = list(_iterate_grid_points(entry, overrides or {}))
        except InputError as error:
            raise InputError(f"{config_path}.settings: {error}") from error
        for checkpoint, (label, axes, settings) in itertools.product(checkpoints, points):
            location, step = (checkpoint.location, checkpoint.step) if checkpoint else (None, None)
            name = "/".join(filter(None, (entry.name, checkpoint and checkpoint.label, label)))
            if name in models:
                raise InputError(f"{config_path}.name: two models are named {name!r}. Rename one.")
            models[name] = ModelVariant(name, entry, location, step, axes, settings)
    return list(models.values())


def _iterate_grid_points(
    entry: ModelEntry, overrides: Mapping[str, Any]
) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    """Yield the label, axes and settings of each grid point."""
    if entry.images:
        yield "", {}, {}
        return
    for values in itertools.product(*entry.grid.values()):
        axes = dict(zip(entry.grid, values, strict=True))
        settings: dict[str, Any] = {}
        for layer in (entry.preset_defaults.settings, entry.settings, overrides, axes):
            settings |= (
                _expand_aliases(layer) if entry.backend_type in ("diffusers", "janus") else layer
            )
        # A secret must not reach the model's name or axes, where a digest stands in for it.
        redacted = redact_secrets({"grid": axes})["grid"]
        for axis, value in axes.items():
            if redacted[axis] != value:
                axes[axis] = f"redacted-{compute_digest(value)[:6]}"
        yield (
            ",".join(f"{axis}={_format_label(value)}" for axis, value in axes.items()),
            axes,
            settings,
        )


def _expand_aliases(layer: Mapping[str, Any]) -> dict[str, Any]:
    """Replace short setting names by the pipelines', so that a later layer overrides either."""
    pairs = [(_ALIASES.get(key, key), value) for key, value in layer.items() if key != "size"]
    if "size" in layer:
        size = re.fullmatch(r"(\d+)(?:\s*[x×]\s*(\d+))?", str(layer["size"]))
        if not size:
            raise InputError(f"size cannot be {layer['size']!r}. Write 1024 or 1024x768.")
        pairs += [("width", int(size[1])), ("height", int(size[2] or size[1]))]
    keys = [key for key, _ in pairs]
    if duplicates := [key for key in keys if keys.count(key) > 1]:
        raise InputError(f"{duplicates[0]} is also given under its short name. Remove one.")
    return dict(pairs)


def _format_label(value: Any) -> str:
    """Format a grid value for a model name. A digest distinguishes values that lose characters."""
    text = value if isinstance(value, str) else json.dumps(value)
    is_ambiguous = isinstance(value, str) and re.fullmatch(r"none|null|true|false|[-+.\de]+", text)
    if re.fullmatch(r"[\w.+-]{0,40}", text) and not is_ambiguous:
        return text or "none"
    words = "-".join(re.findall(r"[\w.]+", text))[:32].rstrip("-")
    return f"{words}~{compute_digest(value)[:4]}"
