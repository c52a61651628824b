"""Create the scheduler's pools and checkpoint queues when work first needs them."""

from collections.abc import Hashable
from dataclasses import replace

from tiif_ray.backends import ResourceRequest
from tiif_ray.config.job import ResourcesConfig
from tiif_ray.engine.plan import IMPORT_POOL
from tiif_ray.engine.stage import Stage
from tiif_ray.engine.task import Task, TaskSpec
from tiif_ray.errors import InputError
from tiif_ray.generators.registry import get_resource_request
from tiif_ray.scheduler.pools import CheckpointQueue, EvaluatorPool, GeneratorPool, Pool
from tiif_ray.scheduler.scheduler import Scheduler

IMPORT_BATCH_SIZE = 32


class PoolRegistry:
    def __init__(
        self, scheduler: Scheduler, resources: ResourcesConfig, origin: str, *, newest_first: bool
    ) -> None:
        self.scheduler = scheduler
        self.stages: dict[Pool, Stage] = {}
        """The stage of each evaluator pool."""
        self.tasks_by_checkpoint: dict[CheckpointQueue, list[Task]] = {}
        self._resources, self._origin, self._newest_first = resources, origin, newest_first
        self._entries: dict[str, tuple[GeneratorPool, ResourceRequest]] = {}
        self._checkpoints: dict[Hashable, CheckpointQueue] = {}

    def get_evaluator_pool(self, stage: Stage) -> EvaluatorPool:
        if stage.pool is None:
            limits = {"verdicts": self._resources.judges, "readings": self._resources.ocr_workers}
            limit = limits.get(stage.info.table)
            try:
                request = stage.spec.get_resource_request()
            except InputError as error:
                raise InputError(f"{self._origin}: {stage.info.name}: {error}") from error
            name = self._get_unique_name(stage.info.name)
            stage.pool = EvaluatorPool(
                name, request, limit, has_fixed_size=bool(limit), spec=stage.spec
            )
            stage.set_state(stage.state)
            self.stages[stage.pool] = stage
            self.scheduler.add_pool(stage.pool)
        return stage.pool

    def find_generator_pool(self, task: Task) -> GeneratorPool | None:
        entry = self._entries.get(task.spec.info.entry)
        return entry[0] if entry else None

    def get_checkpoint_queue(self, task: Task) -> tuple[GeneratorPool, CheckpointQueue]:
        """Tasks of one entry with the same weights, such as grid points, share a queue."""
        spec, entry = task.spec, task.spec.info.entry
        if entry not in self._entries:
            request = self._get_generator_request(spec)
            self._entries[entry] = self._get_generator_pool(spec, request), request
        pool, request = self._entries[entry]
        key = (entry, spec.generator.content_token if spec.generator else "")
        if key not in self._checkpoints:
            priority = (-(spec.info.step or 0), -task.id) if self._newest_first else (task.id,)
            self._checkpoints[key] = CheckpointQueue(key, entry, request.batch_size, priority)
        checkpoint = self._checkpoints[key]
        tasks = self.tasks_by_checkpoint.setdefault(checkpoint, [])
        if task not in tasks:
            tasks.append(task)
        return pool, checkpoint

    def _get_generator_request(self, spec: TaskSpec) -> ResourceRequest:
        if spec.generator is None:
            batch_size = spec.live_model.batch_size if spec.live_model else IMPORT_BATCH_SIZE
            return ResourceRequest(device="cpu", batch_size=batch_size)
        try:
            return get_resource_request(spec.generator)
        except InputError as error:
            raise InputError(f"{self._origin}: {spec.info.entry}: {error}") from error

    def _get_generator_pool(self, spec: TaskSpec, request: ResourceRequest) -> GeneratorPool:
        """Entries that need the same hardware share a pool, sized for the largest of them."""
        if spec.generator is None:
            name = "generate" if spec.live_model else IMPORT_POOL
        elif request.device == "remote":
            name = f"generate ({spec.info.entry})"
        elif request.device == "cpu":
            name = "generate (CPU)"
        else:
            name = "generate" if request.gpus == 1 else f"generate ({request.gpus} GPUs)"
        pool = self.scheduler.pools.get(name)
        if not isinstance(pool, GeneratorPool):
            pool = GeneratorPool(self._get_unique_name(name), request, self._resources.generators)
            self.scheduler.add_pool(pool)
        device = "gpu" if request.device == "gpu" else pool.resource_request.device
        largest = max(pool.resource_request, request, key=lambda candidate: candidate.minimum_gb)
        pool.resource_request = replace(
            largest, device=device, max_in_flight=pool.resource_request.max_in_flight
        )
        return pool

    def _get_unique_name(self, name: str) -> str:
        candidates = (
            f"{name} {n}" if n > 1 else name for n in range(1, len(self.scheduler.pools) + 2)
        )
        return next(candidate for candidate in candidates if candidate not in self.scheduler.pools)
