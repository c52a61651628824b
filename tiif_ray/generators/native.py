"""Spec creation and weight sizes for the backends whose checkpoints tiif-ray loads itself."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tiif_ray.backends import ResourceRequest
from tiif_ray.checkpoints.identity import describe_checkpoint
from tiif_ray.checkpoints.metadata import is_float32, read_json
from tiif_ray.config.checkpoint_discovery import find_checkpoints
from tiif_ray.config.models import NativeEntry
from tiif_ray.config.sweep import ModelVariant
from tiif_ray.errors import InputError
from tiif_ray.generators.base import GeneratorSpec, get_default_resource_request, resolve_checkpoint
from tiif_ray.generators.diffusers.validation import validate_setting_values
from tiif_ray.utils.artifacts import Artifact, resolve_artifact

_GIB = 1 << 30
_LARGE_COMPONENT_GIB = 12

type MemoryEstimator = Callable[[GeneratorSpec, list[float], int], float]
"""Returns GiB of GPU memory, given the components' sizes in GiB and a batch size."""


def create_native_spec(model: ModelVariant, marker_file: str | None) -> GeneratorSpec:
    """A checkpoint that contains `marker_file` is a complete model, and needs no base."""
    validate_setting_values(model)
    entry, artifacts = model.entry, _resolve_artifacts(model, marker_file)
    parameters = {
        "dtype": entry.dtype or entry.preset_defaults.dtype,
        "variant": entry.variant,
        "component": entry.component,
        "no_safety_checker": not entry.safety_checker,
        "lora_alpha": entry.lora_alpha,
    }
    return GeneratorSpec(model, parameters | describe_checkpoint(model, artifacts), artifacts)


def get_native_entry(spec: GeneratorSpec) -> NativeEntry:
    assert isinstance(spec.model.entry, NativeEntry)
    return spec.model.entry


def get_native_resource_request(
    spec: GeneratorSpec, estimate_memory: MemoryEstimator, component_depth: int
) -> ResourceRequest:
    """`component_depth` is the number of directories above a weight file in the base model."""
    entry, preset = spec.model.entry, spec.model.entry.preset_defaults
    is_preset = (
        entry.batch_size in (None, preset.batch_size)
        and entry.effective_offload == preset.offload
        and not entry.model
        and entry.dtype != "float32"
    )
    if is_preset and preset.memory_gb:
        batch_size, memory_gb = preset.batch_size or 1, preset.memory_gb
    else:
        sizes = _get_component_sizes(spec, component_depth) or [0.0]
        # One image saturates a GPU with a large denoiser; a small one gains from a batch.
        default_batch_size = 8 if max(sizes) < _LARGE_COMPONENT_GIB else 2
        batch_size = entry.batch_size or preset.batch_size or default_batch_size
        memory_gb = estimate_memory(spec, sizes, batch_size)
    request = get_default_resource_request(spec)
    return replace(request, batch_size=batch_size, memory_gb=entry.memory_gb or memory_gb)


def _resolve_artifacts(model: ModelVariant, marker_file: str | None) -> dict[str, Artifact]:
    entry, artifacts = model.entry, {}
    if checkpoint := resolve_checkpoint(model):
        if marker_file and read_json(checkpoint, marker_file) is not None:
            return {"base": checkpoint}
        artifacts["checkpoint"] = checkpoint
    if base_location := entry.model or entry.preset_defaults.model:
        artifacts["base"] = resolve_artifact(base_location, entry.revision)
    # If other checkpoints of the entry are complete models, this one is corrupt and fails alone.
    elif marker_file and not any(
        read_json(resolve_artifact(sibling.location, entry.revision), marker_file) is not None
        for sibling in find_checkpoints(entry, watching=True, on_error=lambda _: None)
    ):
        raise InputError(
            f"{model.checkpoint} has no {marker_file}. Give its base as model or preset."
        )
    return artifacts


def _get_component_sizes(spec: GeneratorSpec, component_depth: int) -> list[float]:
    """Return the GiB of each component's weights, at the precision that they have on a GPU."""
    if (base := spec.artifacts.get("base")) is None:
        return []
    variant_sizes: Counter[tuple[Path, str]] = Counter()
    for name, size in base.get_file_sizes().items():
        path = Path(name)
        if name.count("/") == component_depth and path.suffix in (".safetensors", ".bin"):
            variant = "".join(suffix.split("-")[0] for suffix in path.suffixes)
            variant_sizes[path.parent, variant] += size // 2 if is_float32(base, name) else size
    # A directory may hold several variants of its weights: the smallest is closest to 16 bits.
    smallest = {directory: size for (directory, _), size in variant_sizes.most_common()}
    scale = 2 if spec.model.entry.dtype == "float32" else 1
    return [scale * size / _GIB for size in smallest.values()]
