"""The `janus` backend's config class, cache key and memory estimate. Free of torch."""

from typing import Literal

from tiif_ray.backends import ResourceAllocation
from tiif_ray.config.models import NativeEntry
from tiif_ray.config.sweep import ModelVariant
from tiif_ray.generators.base import (
    PROMPT_SETTINGS,
    BackendDefinition,
    GeneratorBackend,
    GeneratorSpec,
)
from tiif_ray.generators.diffusers.validation import CHECKPOINT_SETTINGS, validate_setting_names
from tiif_ray.generators.native import create_native_spec, get_native_resource_request

_SAMPLING_SETTINGS = ("guidance_scale", "temperature", "top_k", "top_p")


class JanusEntry(NativeEntry):
    """Janus-Pro, an autoregressive model."""

    backend_type = "janus"

    backend: Literal["janus"] = "janus"
    """The backend's name. A Janus preset implies it."""


def _create_spec(model: ModelVariant) -> GeneratorSpec:
    accepted = (*_SAMPLING_SETTINGS, *PROMPT_SETTINGS, *CHECKPOINT_SETTINGS)
    validate_setting_names(model.settings, accepted, "Janus")
    # A trainer's directory often lacks the processor, so a base model supplies it if one is given.
    has_base = model.entry.model or model.entry.preset
    return create_native_spec(model, None if has_base else "config.json")


def _estimate_memory(spec: GeneratorSpec, sizes: list[float], batch_size: int) -> float:
    # Each image has two KV caches of about 750 tokens: 0.7 GiB on the 7B model.
    return sum(sizes) + 2 + batch_size * (0.15 + 0.05 * sum(sizes))


def _create_backend(allocation: ResourceAllocation) -> GeneratorBackend:
    from tiif_ray.generators.janus.backend import JanusBackend

    return JanusBackend(allocation)


JANUS = BackendDefinition(
    entry_class=JanusEntry,
    create_spec=_create_spec,
    create_backend=_create_backend,
    get_resource_request=lambda spec: get_native_resource_request(spec, _estimate_memory, 0),
)
