"""The `diffusers` backend's config class, cache key and memory estimate. Free of torch."""

import functools
from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from tiif_ray.backends import ResourceAllocation
from tiif_ray.checkpoints.metadata import read_json
from tiif_ray.config.models import NativeEntry
from tiif_ray.config.presets import Offload
from tiif_ray.config.sweep import ModelVariant
from tiif_ray.errors import InputError
from tiif_ray.generators.base import BackendDefinition, GeneratorBackend, GeneratorSpec
from tiif_ray.generators.diffusers.validation import validate_pipeline
from tiif_ray.generators.native import create_native_spec, get_native_resource_request

_read_hub_json = functools.cache(read_json)


class DiffusersEntry(NativeEntry):
    """Any diffusers text-to-image pipeline. This is the default backend."""

    backend_type = "diffusers"

    backend: Literal["diffusers"] = "diffusers"
    """The backend's name."""
    component: str | None = None
    """The pipeline component that the checkpoints are for; by default the denoiser."""
    variant: str | None = None
    """The variant of the weight files to load, such as `fp16`."""
    safety_checker: bool = True
    """Keep the safety checker that the model ships with."""
    trust_remote_code: bool = False
    """Allow the pipeline's own Python files to run."""
    compile: bool | None = None
    """Use torch.compile. By default on a GPU, when the remaining work amortizes it."""
    offload: Offload | None = None
    """`model` keeps one component on the GPU at a time, and `sequential` one layer."""
    gpus: PositiveInt = 1
    """The number of GPUs that the denoiser is sharded over."""

    @model_validator(mode="after")
    def _reject_sharded_offload(self) -> Self:
        if self.gpus > 1 and self.offload not in (None, "none"):
            raise ValueError(f"offload={self.offload} and gpus={self.gpus} conflict. Remove one.")
        return self


def _create_spec(model: ModelVariant) -> GeneratorSpec:
    spec = create_native_spec(model, "model_index.json")
    if base := spec.artifacts.get("base"):
        read_config = _read_hub_json if base.commit else read_json
        if (index := read_config(base, "model_index.json")) is None:
            raise InputError(
                f"{base} has no model_index.json. Give a diffusers pipeline as model, and other "
                "weights as checkpoints."
            )
        validate_pipeline(model, index, lambda name: read_config(base, name) or {})
    return spec


def _estimate_memory(spec: GeneratorSpec, sizes: list[float], batch_size: int) -> float:
    resident = {"none": sum(sizes), "model": max(sizes), "sequential": 1.0}
    width, height = (spec.model.settings.get(side, 1024) / 1024 for side in ("width", "height"))
    activations = (4 + 0.5 * batch_size) * max(width * height, 0.25)
    # Only a test model has under 1 GiB of weights, and its activations are as small.
    return float(resident[spec.model.entry.effective_offload] + activations * min(sum(sizes), 1))


def _create_backend(allocation: ResourceAllocation) -> GeneratorBackend:
    from tiif_ray.generators.diffusers.backend import DiffusersBackend

    return DiffusersBackend(allocation)


DIFFUSERS = BackendDefinition(
    entry_class=DiffusersEntry,
    create_spec=_create_spec,
    create_backend=_create_backend,
    get_resource_request=lambda spec: get_native_resource_request(spec, _estimate_memory, 1),
)
