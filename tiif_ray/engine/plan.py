"""A read-only view of a planned job, for the dry run and `doctor`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tiif_ray.backends import EvaluatorSpec
from tiif_ray.config.job import Job
from tiif_ray.generators.base import GeneratorSpec
from tiif_ray.metrics.suite_results import ModelInfo
from tiif_ray.scheduler.pools import Pool
from tiif_ray.storage.cache_keys import StageInfo
from tiif_ray.storage.catalog import CatalogEntry
from tiif_ray.storage.run_directory import RunDirectory
from tiif_ray.suites.items import Items
from tiif_ray.utils.artifacts import Artifact
from tiif_ray.utils.paths import is_uri

IMPORT_POOL = "import"
"""The name of the pool that reads `images:` entries."""


@dataclass(frozen=True, kw_only=True)
class TaskPlan:
    """One model on one suite."""

    info: ModelInfo
    items: Items
    stages: Mapping[StageInfo, EvaluatorSpec]
    generator: GeneratorSpec | None
    """None for imported images, and for a model whose stored images are only evaluated."""
    pool: Pool | None
    """Its generator pool. None if its entry has no images to generate."""
    cache_key: str | None
    """None until a worker has hashed the weights. All of the task then counts as remaining."""
    previous_entry: CatalogEntry | None
    """The catalog entry that this model name had before the job."""
    remaining_image_count: int
    done_image_count: int
    remaining_question_count: int
    done_question_count: int


@dataclass(frozen=True, kw_only=True)
class PoolPlan:
    pool: Pool
    remaining_count: int
    """Images left to generate or evaluate."""
    stage: StageInfo | None = None
    """None for a generator pool, as is `evaluator`."""
    evaluator: EvaluatorSpec | None = None


@dataclass(frozen=True, kw_only=True)
class JobPlan:
    job: Job
    run_directory: RunDirectory
    tasks: Sequence[TaskPlan]
    pools: Sequence[PoolPlan]
    artifacts: frozenset[Artifact]
    """The weights, code and image directories that workers will read."""
    confirmation_items: Items | None = None
    """The items on which `confirm` evaluates each finalist. They are in no task or pool yet."""

    @property
    def local_paths(self) -> list[str]:
        """The artifacts that every node must mount."""
        return sorted(a.location for a in self.artifacts if not (a.commit or is_uri(a.location)))
