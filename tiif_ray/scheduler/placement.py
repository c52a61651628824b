"""Assign workers to GPUs as the available GPUs and the queued work change."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tiif_ray.scheduler.pools import EvaluatorPool, GeneratorPool, Pool, WorkerState
from tiif_ray.scheduler.scheduler import Scheduler

USABLE_FRACTION = 0.95
"""The rest of a GPU's memory is lost to the driver, CUDA contexts and fragmentation."""
MIN_BACKLOG_RATIO = 2
"""One more evaluator starts for each backlog of this many times its start-up time."""
MIN_PREEMPTION_BACKLOG_RATIO = 10
"""The same ratio for an evaluator that must preempt a generator."""


@dataclass(frozen=True, slots=True)
class GpuInfo:
    id: int
    node: str
    memory_gb: float = math.inf
    """Infinite if unknown."""


@dataclass(frozen=True, kw_only=True)
class PlacementPolicy:
    use_gpus: bool = True
    share: bool = True
    """Whether evaluators may be colocated with other workers."""
    idle_timeout_s: float = 10
    """Seconds after which an idle worker is stopped."""


@dataclass
class PlacementDecision:
    start: list[WorkerState] = field(default_factory=list)
    stop: list[WorkerState] = field(default_factory=list)
    missing_gpus: int = 0
    """The number of additional GPUs that there is work for."""
    spare_gpus: list[GpuInfo] = field(default_factory=list)
    """GPUs without workers, which can be released."""


def uses_gpu(pool: Pool, policy: PlacementPolicy) -> bool:
    return pool.resource_request.device == "gpu" or (
        pool.resource_request.device == "any" and policy.use_gpus
    )


def get_memory_per_gpu(gpu_memory_gb: float, pool: Pool) -> float:
    """A worker's minimum on each GPU. A generator of unknown size is assumed to need half."""
    is_assumed = isinstance(pool, GeneratorPool) and gpu_memory_gb < math.inf
    return pool.resource_request.minimum_gb or (gpu_memory_gb / 2 if is_assumed else 0)


def can_host_pools(gpu_memory_gb: float, pools: Iterable[Pool]) -> bool:
    """Whether one worker of each pool fits on a GPU at the same time."""
    return (
        sum(get_memory_per_gpu(gpu_memory_gb, p) for p in pools) <= gpu_memory_gb * USABLE_FRACTION
    )


def find_dedicated_pools(
    pools: Iterable[Pool], gpu_memory_gb: float, policy: PlacementPolicy
) -> set[Pool]:
    """The evaluator pools whose workers get whole GPUs, because they cannot or need not share."""
    gpu_pools = [pool for pool in pools if uses_gpu(pool, policy)]
    generators: list[Pool] = [pool for pool in gpu_pools if isinstance(pool, GeneratorPool)]
    colocated = sorted(generators, key=lambda pool: get_memory_per_gpu(gpu_memory_gb, pool))[-1:]
    may_share = policy.share and len(gpu_pools) > 1
    dedicated: set[Pool] = set()
    for pool in gpu_pools:
        if isinstance(pool, EvaluatorPool):
            if may_share and can_host_pools(gpu_memory_gb, [*colocated, pool]):
                colocated.append(pool)
            else:
                dedicated.add(pool)
    return dedicated


def place_workers(
    scheduler: Scheduler, gpus: Sequence[GpuInfo], policy: PlacementPolicy, now: float
) -> PlacementDecision:
    """Add and retire workers in the scheduler, and return the processes to start and stop."""
    return _PlacementSolver(scheduler, gpus, policy).solve(now)


class _PlacementSolver:
    def __init__(
        self, scheduler: Scheduler, gpus: Sequence[GpuInfo], policy: PlacementPolicy
    ) -> None:
        self._scheduler, self._gpus, self._policy = scheduler, gpus, policy
        # Evaluators are placed first, and generators fill the remaining memory.
        self._pools = sorted(scheduler.pools.values(), key=lambda p: isinstance(p, GeneratorPool))
        max_memory_gb = max((gpu.memory_gb for gpu in gpus), default=math.inf)
        self._dedicated_pools = find_dedicated_pools(self._pools, max_memory_gb, policy)
        self._is_generating = not scheduler.is_paused and any(
            isinstance(pool, GeneratorPool) and uses_gpu(pool, policy) and pool.queued_count
            for pool in self._pools
        )
        self._workers_by_gpu: dict[int, list[WorkerState]] = defaultdict(list)
        for worker in scheduler.workers:
            for gpu_id in worker.gpu_ids:
                self._workers_by_gpu[gpu_id].append(worker)

    def solve(self, now: float) -> PlacementDecision:
        decision = PlacementDecision()
        missing_by_pool: dict[Pool, int] = {}
        for pool in self._pools:
            target_count = min(self._get_target_count(pool), pool.max_workers or 1 << 30)
            self._retire_idle_workers(pool, target_count, now)
            active_count = len(_get_active_workers(pool.workers))
            missing_by_pool[pool] = self._add_workers(pool, target_count - active_count)
        for worker in self._scheduler.workers:
            if worker.is_retiring and not worker.is_busy:
                decision.stop.append(worker)
            elif worker.start_time is None and self._are_gpus_free(worker):
                worker.start_time = now
                decision.start.append(worker)
        for worker in decision.stop:
            self._scheduler.remove_worker(worker)
        colocated_counts = [
            count
            for pool, count in missing_by_pool.items()
            if isinstance(pool, EvaluatorPool) and pool not in self._dedicated_pools
        ]
        exclusive_count = sum(missing_by_pool.values()) - sum(colocated_counts)
        decision.missing_gpus = max([exclusive_count, *colocated_counts])
        # A multi-GPU worker collects its GPUs one at a time, so none is released meanwhile.
        if not any(
            count and pool.resource_request.gpus > 1 for pool, count in missing_by_pool.items()
        ):
            decision.spare_gpus = [gpu for gpu in self._gpus if not self._workers_by_gpu[gpu.id]]
        return decision

    def _get_target_count(self, pool: Pool) -> int:
        if isinstance(pool, GeneratorPool):
            return pool.get_target_worker_count()
        assert isinstance(pool, EvaluatorPool)
        is_dedicated = pool in self._dedicated_pools
        if not pool.queued_count and (is_dedicated or not pool.expected_count):
            return 0
        backlog_ratio = pool.queued_count * pool.seconds_per_image / max(pool.seconds_to_start, 1)
        if is_dedicated and self._is_generating:
            is_unmeasured = bool(pool.sanity_check_queue.item_count or not pool.returned_count)
            return max(int(backlog_ratio / MIN_PREEMPTION_BACKLOG_RATIO), int(is_unmeasured))
        if pool.has_fixed_size and pool.max_workers:
            return pool.max_workers
        # Back-pressure caps the backlog, so a paused scheduler is itself the signal to scale out.
        is_bottleneck = (
            self._scheduler.is_paused and pool.queued_count > pool.resource_request.batch_size
        )
        ready_count = sum(worker.is_ready for worker in pool.workers) if is_bottleneck else 0
        return max(ready_count + 1, math.ceil(backlog_ratio / MIN_BACKLOG_RATIO))

    def _retire_idle_workers(self, pool: Pool, target_count: int, now: float) -> None:
        for worker in _get_active_workers(pool.workers)[target_count:]:
            is_idle = (
                worker.is_ready
                and not worker.is_busy
                and now - worker.last_activity_time > self._policy.idle_timeout_s
            )
            if is_idle or worker.start_time is None:
                worker.is_retiring = True

    def _add_workers(self, pool: Pool, count: int) -> int:
        """Add up to `count` workers. Returns the number of GPUs that the others would need."""
        if count <= 0:
            return 0
        if not uses_gpu(pool, self._policy):
            for _ in range(count):
                self._scheduler.add_worker(pool)
            return 0
        groups = self._find_gpu_groups(pool)[:count]
        for group in groups:
            worker = self._scheduler.add_worker(pool, tuple(gpu.id for gpu in group))
            for gpu, preempted_workers in group.items():
                for preempted in preempted_workers:
                    preempted.is_retiring = True
                self._workers_by_gpu[gpu.id].append(worker)
        return (count - len(groups)) * pool.resource_request.gpus

    def _find_gpu_groups(self, pool: Pool) -> list[Mapping[GpuInfo, list[WorkerState]]]:
        """Disjoint groups of GPUs on one node that can host a worker, fewest preemptions first."""
        by_node: dict[str, list[tuple[GpuInfo, list[WorkerState]]]] = defaultdict(list)
        for gpu in self._gpus:
            if (preempted := self._find_preempted_workers(pool, gpu)) is not None:
                by_node[gpu.node].append((gpu, preempted))
        size = pool.resource_request.gpus
        groups: list[Mapping[GpuInfo, list[WorkerState]]] = []
        for options in by_node.values():
            options.sort(key=lambda option: len(option[1]))
            groups += [dict(options[i : i + size]) for i in range(0, len(options) - size + 1, size)]
        return sorted(
            groups, key=lambda g: (sum(map(len, g.values())), -min(gpu.memory_gb for gpu in g))
        )

    def _find_preempted_workers(self, pool: Pool, gpu: GpuInfo) -> list[WorkerState] | None:
        """The workers to stop so that `gpu` can host one of `pool`, or None if it cannot."""
        workers = _get_active_workers(self._workers_by_gpu[gpu.id])
        if any(w.pool is pool for w in workers) or not can_host_pools(gpu.memory_gb, [pool]):
            return None
        if self._can_colocate(gpu, [pool, *(worker.pool for worker in workers)]):
            return []
        may_preempt_generators = (
            isinstance(pool, EvaluatorPool)
            and (pool in self._dedicated_pools or not pool.workers)
            and pool.queued_count
        )
        preempted = [
            worker
            for worker in workers
            if (not worker.pool.queued_count and not self._can_colocate(gpu, [pool, worker.pool]))
            or (may_preempt_generators and isinstance(worker.pool, GeneratorPool))
        ]
        remaining_pools = [worker.pool for worker in workers if worker not in preempted]
        return preempted if self._can_colocate(gpu, [pool, *remaining_pools]) else None

    def _can_colocate(self, gpu: GpuInfo, pools: list[Pool]) -> bool:
        return len(pools) == 1 or (
            sum(isinstance(pool, GeneratorPool) for pool in pools) < 2
            and self._dedicated_pools.isdisjoint(pools)
            and can_host_pools(gpu.memory_gb, pools)
        )

    def _are_gpus_free(self, worker: WorkerState) -> bool:
        """Whether every preempted worker has left this worker's GPUs."""
        return not any(
            w.is_retiring for gpu_id in worker.gpu_ids for w in self._workers_by_gpu[gpu_id]
        )


def _get_active_workers(workers: Iterable[WorkerState]) -> list[WorkerState]:
    return [worker for worker in workers if not worker.is_retiring]
