"""A task: one model on one suite."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from tiif_ray.engine.suite_run import SuiteRun
from tiif_ray.engine.work_index import ItemKeys
from tiif_ray.generators.base import GeneratorSpec
from tiif_ray.metrics.suite_results import ModelInfo
from tiif_ray.records import Picture
from tiif_ray.storage.catalog import CatalogEntry


@dataclass(frozen=True)
class LiveModel:
    """A model in the calling process. Its images are never taken from the cache."""

    name: str
    step: int | None
    generate: Callable[[Sequence[str], Sequence[int]], Sequence[Picture | Exception]]
    """Takes prompts and seeds. An exception in its result is that item's failure."""
    batch_size: int = 4
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Only recorded, in the model's details."""


@dataclass(frozen=True, eq=False, kw_only=True)
class TaskSpec:
    """Without `generator`, `live_model` or image files, only stored images are evaluated."""

    keys: ItemKeys
    info: ModelInfo
    generator: GeneratorSpec | None = None
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    """The metadata fingerprints of the generator's artifacts, by role."""
    live_model: LiveModel | None = None
    cache_key: str | None = None
    """Set unless it follows from the generator's artifacts."""
    is_retained: bool = False
    """Its checkpoint was rotated away, so the job does not name it."""

    @property
    def suite_run(self) -> SuiteRun:
        return self.keys.suite_run

    @property
    def can_generate(self) -> bool:
        return bool(self.generator or self.live_model) or self.keys.files is not None


class TaskStatus(Enum):
    HASHING = auto()
    """Its cache key is unknown until a worker has hashed its weights."""
    RUNNING = auto()
    FINISHED = auto()
    """None of its items is in flight. A new race round makes it RUNNING again."""
    ELIMINATED = auto()
    """A race dropped it."""
    FAILED = auto()
    SUPERSEDED = auto()
    """Its checkpoint was overwritten, and a newer task has its name."""


@dataclass(frozen=True, kw_only=True)
class TaskState:
    status: TaskStatus
    cache_key: str | None = None
    content_digests: Mapping[str, str] = field(default_factory=dict)
    """Of the generator's artifacts, by role."""
    failure: str | None = None
    dropped_after: int | None = None
    reused_count: int | None = None
    """The items that already had an image when it was first planned."""


@dataclass(eq=False)
class Task:
    """Only `TaskManager` assigns `state`."""

    id: int
    spec: TaskSpec
    state: TaskState

    @property
    def name(self) -> str:
        return self.spec.info.name

    @property
    def is_active(self) -> bool:
        return self.state.status in (TaskStatus.HASHING, TaskStatus.RUNNING, TaskStatus.FINISHED)

    def to_catalog_entry(self) -> CatalogEntry:
        spec, state, details = self.spec, self.state, self.spec.info.details
        if spec.generator:
            weights = {
                role: {
                    "location": str(artifact),
                    "commit": artifact.commit,
                    "digest": state.content_digests.get(role),
                }
                for role, artifact in spec.generator.artifacts.items()
            }
            details = {**details, "weights": weights}
        info = replace(
            spec.info,
            details=details,
            failure=state.failure,
            dropped_after_prompt_count=state.dropped_after,
        )
        return CatalogEntry(
            spec.suite_run.dataset_key,
            info,
            state.cache_key,
            request_keys=spec.keys.custom_request_keys,
        )
