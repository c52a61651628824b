"""The backend for a user's generator class, which runs in the worker's process."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field, JsonValue

from tiif_ray.backends import ResourceAllocation
from tiif_ray.config.models import UserCodeEntry
from tiif_ray.config.sweep import ModelVariant
from tiif_ray.errors import ModelError
from tiif_ray.generators.base import (
    BackendDefinition,
    GeneratorSpec,
    PromptBatch,
    get_local_weights_path,
    resolve_user_sources,
)
from tiif_ray.generators.error_mapping import free_memory, translate_load_errors
from tiif_ray.utils.plugins import PLUGIN, PluginLoader, describe_plugin


class PluginEntry(UserCodeEntry):
    """Your own class, imported in tiif-ray's environment."""

    backend_type = "plug-in"

    backend: Annotated[str, Field(pattern=f"^{PLUGIN.pattern}$")]
    """The class, as `my_package.module:ClassName`."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """Arguments for the class's constructor."""


class PluginBackend:
    _loader: PluginLoader

    def __init__(self, allocation: ResourceAllocation) -> None:
        self._plugin: Any = None
        self._instance_key: tuple[Any, ...] = ()

    def prefetch_weights(self, spec: GeneratorSpec) -> str | None:
        return get_local_weights_path(spec)

    def load(self, spec: GeneratorSpec, weights_path: str | None) -> None:
        entry, code = spec.model.entry, spec.user_code
        # An instance that has loaded a checkpoint cannot return to having none.
        instance_key = (entry.backend, entry.options, code and code.version, weights_path is None)
        if instance_key != self._instance_key:
            if self._instance_key:
                self.close()
                free_memory()
            self._loader = PluginLoader(entry.backend, code)
            self._plugin = self._loader.create(entry.options)
            self._instance_key = instance_key
        if weights_path is None:
            return
        if not hasattr(self._plugin, "load"):
            raise ModelError(f"backend {entry.backend} has no method load(), which weights need.")
        try:
            with translate_load_errors(weights_path), self._loader.track_dependencies():
                self._plugin.load(weights_path)
        except ModelError:
            self.close()  # It may hold part of these weights.
            raise

    def generate(self, batch: PromptBatch) -> Sequence[Any]:
        with self._loader.track_dependencies():
            return list(self._plugin.generate(batch.prompts, batch.seeds, dict(batch.settings)))

    def get_details(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        plugin, self._plugin, self._instance_key = self._plugin, None, ()
        if hasattr(plugin, "close"):
            with self._loader.track_dependencies():
                plugin.close()


def _create_spec(model: ModelVariant) -> GeneratorSpec:
    entry, user_code = model.entry, None
    if not entry.identity:
        user_code = describe_plugin(entry.backend, entry.options, entry.code, entry.checkpoints)
    parameters = {"source": entry.identity, "options": entry.options}
    return GeneratorSpec(model, parameters, resolve_user_sources(model), user_code)


def _validate_spec(spec: GeneratorSpec) -> None:
    entry = spec.model.entry
    methods = ("generate", "load") if entry.model or entry.checkpoints else ("generate",)
    PluginLoader(entry.backend, None).bind_options(entry.options, *methods)


PLUGIN_BACKEND = BackendDefinition(
    entry_class=PluginEntry,
    create_spec=_create_spec,
    create_backend=PluginBackend,
    validate=_validate_spec,
)
