"""The interfaces between the engine, the runner and a generator backend."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tiif_ray.backends import ResourceAllocation, ResourceRequest
from tiif_ray.config.models import BaseModelEntry
from tiif_ray.config.sweep import ModelVariant
from tiif_ray.records import Picture
from tiif_ray.utils.artifacts import Artifact, resolve_artifact
from tiif_ray.utils.paths import is_uri
from tiif_ray.utils.user_code import UserCode

PROMPT_SETTINGS = ("prompt_prefix", "prompt_suffix")
"""Settings that the runner applies itself, for every backend."""


@dataclass(frozen=True, slots=True)
class GeneratorSpec:
    model: ModelVariant
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """The backend's own settings that change the image: no path, name or batch size."""
    artifacts: Mapping[str, Artifact] = field(default_factory=dict)
    """The artifacts whose content is part of the cache key, by role."""
    user_code: UserCode | None = None
    content_token: str = ""
    """Set by the engine to a value that changes when the content of `sources` does."""

    @property
    def identity(self) -> dict[str, Any]:
        """Every input of the cache key except the content of `sources`."""
        return {
            "backend": self.model.entry.backend,
            "settings": normalize_settings(self.model.settings),
            **{name: value for name, value in self.parameters.items() if value},
            **(self.user_code.identity if self.user_code else {}),
        }


@dataclass(frozen=True, slots=True)
class PromptBatch:
    prompts: Sequence[str]
    seeds: Sequence[int]
    settings: Mapping[str, Any]
    padded_size: int
    """The length of a full batch, to which compiled code pads this one."""
    expected_count: int
    """The estimated number of images that this worker will generate with this architecture."""


class GeneratorBackend(Protocol):
    """Holds one loaded model at a time. Only `read` is called from a second thread.

    A backend may also define `get_preferred_batch_size() -> int | None`.
    """

    def prefetch_weights(self, spec: GeneratorSpec, /) -> Any:
        """Prefetch weights without changing the loaded model. `load` receives the result."""

    def load(self, spec: GeneratorSpec, prefetched: Any, /) -> None: ...

    def generate(self, batch: PromptBatch, /) -> Sequence[Any]:
        """For each prompt return a Picture, a PIL image, a file's bytes or a uint8 array.

        An ItemError instance in place of an image fails that item only.
        """

    def get_details(self) -> dict[str, Any]: ...

    def close(self) -> None:
        """Release the model. Another may be loaded afterwards."""


class GeneratorClient(Protocol):
    """A remote model's client, which many threads call at once."""

    def generate(self, prompt: str, seed: int, settings: Mapping[str, Any], /) -> Picture: ...

    def close(self) -> None: ...


def get_default_resource_request(spec: GeneratorSpec) -> ResourceRequest:
    entry = spec.model.entry
    return ResourceRequest(
        device=entry.device,
        gpus=entry.gpus,
        memory_gb=entry.memory_gb or 0.0,
        batch_size=entry.batch_size or 4,
    )


@dataclass(frozen=True, kw_only=True)
class BackendDefinition:
    """A registry entry. Its module is imported with every job, so it imports torch lazily."""

    entry_class: type[BaseModelEntry]
    create_spec: Callable[[ModelVariant], GeneratorSpec]
    create_backend: Callable[[ResourceAllocation], GeneratorBackend] | None = None
    create_client: Callable[[BaseModelEntry], GeneratorClient] | None = None
    """For a remote model, instead of `create_backend`."""
    get_resource_request: Callable[[GeneratorSpec], ResourceRequest] = get_default_resource_request
    validate: Callable[[GeneratorSpec], None] = lambda spec: None
    """Raises InputError for what would fail at load time. Loads no weights."""


def normalize_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Give guidance 4 and 4.0 one cache key, and likewise an empty prefix and none."""
    return {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in settings.items()
        if value or name not in PROMPT_SETTINGS
    }


def resolve_checkpoint(model: ModelVariant, *, is_code: bool = False) -> Artifact | None:
    revision = None if model.entry.model else model.entry.revision
    return (
        resolve_artifact(model.checkpoint, revision, is_code=is_code) if model.checkpoint else None
    )


def resolve_user_sources(model: ModelVariant) -> dict[str, Artifact]:
    """Return a plug-in's or command's weights, and the `code` that UserCode does not cover."""
    entry = model.entry
    sources = {
        f"code {index}": resolve_artifact(location, is_code=True)
        for index, location in enumerate(entry.code)
    }
    sources = {role: s for role, s in sources.items() if entry.identity or is_uri(s.location)}
    if checkpoint := resolve_checkpoint(model, is_code=True):
        sources["checkpoint"] = checkpoint
    elif entry.model:
        sources["base"] = resolve_artifact(entry.model, entry.revision, is_code=True)
    return sources


def get_local_weights_path(spec: GeneratorSpec) -> str | None:
    """Return the path that a plug-in's or command's `load` receives."""
    source = spec.artifacts.get("checkpoint") or spec.artifacts.get("base")
    return source.get_local_path() if source else None
