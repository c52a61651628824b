"""The generator backends, and the driver's entry points to them."""

import pkgutil

from tiif_ray.backends import ResourceRequest
from tiif_ray.config.sweep import ModelVariant
from tiif_ray.errors import InputError
from tiif_ray.generators.base import PROMPT_SETTINGS, BackendDefinition, GeneratorSpec

BACKENDS = {
    "diffusers": "tiif_ray.generators.diffusers.spec:DIFFUSERS",
    "janus": "tiif_ray.generators.janus.spec:JANUS",
    "command": "tiif_ray.generators.command.spec:COMMAND",
    "plug-in": "tiif_ray.generators.plugin:PLUGIN_BACKEND",
    "openai": "tiif_ray.generators.hosted.spec:OPENAI",
    "bfl": "tiif_ray.generators.hosted.spec:BFL",
}
"""Each backend's BackendDefinition, by the `backend_type` of its config class."""


def load_backends() -> dict[str, BackendDefinition]:
    return {kind: pkgutil.resolve_name(name) for kind, name in BACKENDS.items()}


def get_backend(model: ModelVariant) -> BackendDefinition:
    definition: BackendDefinition = pkgutil.resolve_name(BACKENDS[model.entry.backend_type])
    return definition


def create_generator_spec(model: ModelVariant) -> GeneratorSpec:
    try:
        for name in PROMPT_SETTINGS:
            if not isinstance(value := model.settings.get(name) or "", str):
                raise InputError(f"{name} must be text, not {value!r}. Put it in quotes.")
        return get_backend(model).create_spec(model)
    except InputError as error:
        raise InputError(f"{model.name}: {error}") from error


def get_resource_request(spec: GeneratorSpec) -> ResourceRequest:
    return get_backend(spec.model).get_resource_request(spec)


def validate_generator(spec: GeneratorSpec) -> None:
    """Raise InputError for a plug-in, executable or API key that would fail at load time."""
    try:
        get_backend(spec.model).validate(spec)
    except InputError as error:
        raise InputError(f"{spec.model.name}: {error}") from error
