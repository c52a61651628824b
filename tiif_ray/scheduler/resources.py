"""Fit pools to the cluster's current hardware, and compute each worker's allocation.

Placement admits workers by their minimum GPU memory. The remainder is divided here, and each
backend sizes its KV cache or batch from the resulting `ResourceAllocation`.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tiif_ray.backends import ResourceAllocation, ResourceRequest
from tiif_ray.config.job import ResourcesConfig
from tiif_ray.errors import InputError
from tiif_ray.scheduler.placement import (
    USABLE_FRACTION,
    GpuInfo,
    PlacementPolicy,
    find_dedicated_pools,
    get_memory_per_gpu,
    uses_gpu,
)
from tiif_ray.scheduler.pools import EvaluatorPool, GeneratorPool, Pool

MAX_THREADS = 16
UNKNOWN_SIZE_FRACTION = 0.4
"""A colocated evaluator's fraction of a GPU when its size or the GPU's is unknown."""
_GPU_COUNTS = (1, 2, 4, 8, 16)


@dataclass(frozen=True, slots=True)
class Node:
    cpus: int
    gpus: int = 0
    gpu_memory_gb: float = math.inf
    """Infinite if unknown."""


class ResourceManager:
    """Keeps pool limits and the placement policy consistent with a cluster that changes size."""

    def __init__(self, config: ResourcesConfig, *, can_grow: bool) -> None:
        self.policy = PlacementPolicy()
        self._config, self._can_grow = config, can_grow
        self._pools: list[Pool] = []
        self._nodes: Mapping[str, Node] = {}
        self._memory_by_node: dict[str, float] = {}
        self._max_reserved_memory_gb = 0.0
        self._configured_limits: dict[Pool, int | None] = {}
        self._validated_pools: set[Pool] = set()

    def update(
        self,
        pools: Iterable[Pool],
        nodes: Mapping[str, Node],
        reserved_gpus: Iterable[GpuInfo] = (),
        *,
        idle_timeout_s: float = 5,
    ) -> PlacementPolicy:
        """Set each pool's limit and GPUs per worker. Raises InputError if a pool cannot run."""
        reserved = {gpu.node: gpu.memory_gb for gpu in reserved_gpus}
        self._max_reserved_memory_gb = max(reserved.values(), default=0.0)
        measured = {node_id: node.gpu_memory_gb for node_id, node in nodes.items()} | reserved
        self._memory_by_node |= {node_id: gb for node_id, gb in measured.items() if gb < math.inf}
        self._pools = list(pools)
        self._nodes = {
            node_id: Node(
                node.cpus,
                node.gpus,
                self._config.gpu_memory_gb or self._memory_by_node.get(node_id, math.inf),
            )
            for node_id, node in nodes.items()
        }
        self.policy = PlacementPolicy(
            use_gpus=self._should_use_gpus(),
            share=self._config.share,
            idle_timeout_s=idle_timeout_s,
        )
        for pool in self._pools:
            self._fit_pool(pool)
        return self.policy

    def allocate(self, pool: Pool, gpus: Sequence[GpuInfo]) -> ResourceAllocation:
        """The threads and GPU memory of a worker that was placed on `gpus`."""
        if not gpus:
            cpu_counts = [node.cpus for node in self._nodes.values() if node.cpus] or [1]
            # Half of the cores are left to GPU workers, if there are any.
            threads = (
                sum(cpu_counts) // (pool.max_workers or 1) // (2 if self.policy.use_gpus else 1)
            )
            return ResourceAllocation(threads=max(1, min(threads, *cpu_counts, MAX_THREADS)))
        node = self._nodes.get(gpus[0].node, Node(1, 1))
        total_gb = min(gpu.memory_gb for gpu in gpus)
        memory_gb, fraction = self._get_budget(pool, total_gb)
        return ResourceAllocation(
            threads=max(1, min(node.cpus * len(gpus) // max(node.gpus, 1), MAX_THREADS)),
            gpus=len(gpus),
            memory_gb=memory_gb if 0 < memory_gb < math.inf else None,
            memory_fraction=fraction,
        )

    def preview_allocation(self, pool: Pool) -> tuple[str | None, ResourceAllocation]:
        """The node with the largest GPUs that can host a worker, and the worker's allocation."""
        if not uses_gpu(pool, self.policy):
            return None, self.allocate(pool, ())
        sizes = {
            i: node.gpu_memory_gb
            for i, node in self._nodes.items()
            if node.gpus >= pool.resource_request.gpus
        }
        node_id = max(sizes, key=sizes.__getitem__, default="")
        gpu = GpuInfo(0, node_id, sizes.get(node_id, math.inf))
        return node_id or None, self.allocate(pool, [gpu] * pool.resource_request.gpus)

    def get_gpu_count(self) -> int:
        """The number of GPUs that the job can use now."""
        gpu_count = sum(node.gpus for node in self._nodes.values())
        return min(gpu_count, self._config.gpus or gpu_count) if self.policy.use_gpus else 0

    def describe_placement(self) -> dict[str, str]:
        """A description of where each pool's workers run, by pool name."""
        gpu_count, dedicated_pools = self.get_gpu_count(), self._find_dedicated_pools()
        is_generating = any(isinstance(pool, GeneratorPool) for pool in self._get_gpu_pools())

        def describe_pool(pool: Pool) -> str:
            if pool.resource_request.device == "remote":
                return "calls to a server, no GPU"
            if not uses_gpu(pool, self.policy):
                return f"up to {pool.max_workers} CPU worker(s)"
            worker_count = min(
                gpu_count // pool.resource_request.gpus, pool.max_workers or gpu_count
            )
            text = f"up to {worker_count} worker(s)" if gpu_count else "workers"
            text += f" of {pool.resource_request.gpus} GPU(s) each"
            if isinstance(pool, EvaluatorPool) and is_generating:
                text += f", {'time-shared' if pool in dedicated_pools else 'colocated'}"
                text += " with generators"
            return text if gpu_count else f"{text}, when the cluster has GPUs"

        return {pool.name: describe_pool(pool) for pool in self._pools}

    def _get_gpu_pools(self) -> list[Pool]:
        return [pool for pool in self._pools if uses_gpu(pool, self.policy)]

    def _find_dedicated_pools(self) -> set[Pool]:
        sizes = (node.gpu_memory_gb for node in self._nodes.values() if node.gpus)
        max_memory_gb = self._max_reserved_memory_gb or max(sizes, default=math.inf)
        return find_dedicated_pools(self._pools, max_memory_gb, self.policy)

    def _get_budget(self, pool: Pool, total_gb: float) -> tuple[float, float | None]:
        """A worker's memory on each GPU, and its fraction if another worker may join it."""
        dedicated_pools = self._find_dedicated_pools()
        shared_pools = [p for p in self._get_gpu_pools() if p not in dedicated_pools]
        evaluators = [p for p in shared_pools if isinstance(p, EvaluatorPool)]
        if pool in dedicated_pools or not evaluators:
            return total_gb * USABLE_FRACTION, None
        if total_gb == math.inf:
            return total_gb, UNKNOWN_SIZE_FRACTION if pool in evaluators else None
        sizes = [get_memory_per_gpu(total_gb, p) for p in shared_pools if p not in evaluators]
        requests = [evaluator.resource_request for evaluator in evaluators]
        budgets, memory_gb = _divide_memory(total_gb, requests, max(sizes, default=0))
        if isinstance(pool, EvaluatorPool):
            memory_gb = budgets[evaluators.index(pool)]
        return memory_gb, min(memory_gb / total_gb, 1) or UNKNOWN_SIZE_FRACTION

    def _should_use_gpus(self) -> bool:
        """The job waits for GPUs only on a cluster that can grow."""
        max_gpus, has_gpus = self._config.gpus, any(node.gpus for node in self._nodes.values())
        required_by = next(
            (pool.name for pool in self._pools if pool.resource_request.device == "gpu"), None
        )
        if required_by and (max_gpus == 0 or not (has_gpus or self._can_grow)):
            reason = "resources.gpus is 0" if max_gpus == 0 else "this machine has none"
            raise InputError(
                f"{required_by} needs a GPU, and {reason}. Submit the job to a cluster with GPUs, "
                "or choose a backend that needs none, such as transformers or openai."
            )
        # Once decided, it holds: CPU workers must not replace preempted GPU workers, or vice versa.
        if self._configured_limits and not required_by:
            return self.policy.use_gpus
        return max_gpus != 0 and (has_gpus or (self._can_grow and bool(required_by or max_gpus)))

    def _fit_pool(self, pool: Pool) -> None:
        pool.max_workers = self._configured_limits.setdefault(pool, pool.max_workers)
        if pool.resource_request.device == "remote":
            pool.max_workers = 1
        elif not uses_gpu(pool, self.policy):
            # torch models are multi-threaded. OCR engines and file readers need more processes.
            cpu_count = sum(node.cpus for node in self._nodes.values())
            pool.max_workers = pool.max_workers or max(
                1, cpu_count // (4 if pool.resource_request.device == "cpu" else 16)
            )
        elif pool not in self._validated_pools:
            gpu_nodes = [node for node in self._nodes.values() if node.gpus]
            measured_nodes = [node for node in gpu_nodes if node.gpu_memory_gb < math.inf]
            if gpu_nodes:
                _assign_gpu_count(pool, measured_nodes or gpu_nodes, self._config.gpus)
            if measured_nodes:  # From now on, the loss of a node is not an input error.
                self._validated_pools.add(pool)


def _divide_memory(
    gpu_memory_gb: float, evaluators: Sequence[ResourceRequest], generator_gb: float
) -> tuple[list[float], float]:
    """Return the budgets of colocated evaluators, and of the generator, on one GPU.

    `generator_gb` is the generator's minimum, or 0 without one. Evaluators get their elastic
    memory from at most half of the spare memory, and the generator gets all that remains.
    """
    usable_gb = gpu_memory_gb * USABLE_FRACTION
    spare_gb = max(usable_gb - generator_gb - sum(r.minimum_gb for r in evaluators), 0)
    elastic_gb = sum(request.elastic_gb / request.gpus for request in evaluators) or math.inf
    ratio = min(spare_gb / (2 if generator_gb else 1) / elastic_gb, 1)
    budgets = [r.minimum_gb + ratio * r.elastic_gb / r.gpus for r in evaluators]
    return budgets, max(usable_gb - sum(budgets), generator_gb)


def _assign_gpu_count(pool: Pool, nodes: Sequence[Node], max_gpus: int | None) -> None:
    """Shard an evaluator that fits on no single GPU. Raises InputError if the pool cannot fit."""

    def can_host(request: ResourceRequest, size_gb: float) -> bool:
        return request.gpus <= (max_gpus or request.gpus) and any(
            node.gpus >= request.gpus and size_gb <= node.gpu_memory_gb * USABLE_FRACTION
            for node in nodes
        )

    request = pool.resource_request
    if can_host(request, request.minimum_gb):
        return
    candidates = [replace(request, gpus=gpu_count) for gpu_count in _GPU_COUNTS]
    feasible = [c for c in candidates if can_host(c, c.minimum_gb)]
    if feasible and isinstance(pool, EvaluatorPool) and request.gpus == 1:
        pool.resource_request = next(
            (c for c in feasible if can_host(c, c.preferred_gb)), feasible[-1]
        )
        return
    node = max(nodes, key=lambda node: node.gpus * min(node.gpu_memory_gb, 1e6))
    sufficient = [c for c in candidates if c.minimum_gb <= node.gpu_memory_gb * USABLE_FRACTION]
    fix = "Set `offload`" if isinstance(pool, GeneratorPool) else "Use a smaller or hosted model"
    if feasible:
        fix = f"Set `gpus: {feasible[0].gpus}` for it"
    elif sufficient:
        fix += f", or give it a node with {sufficient[0].gpus} such GPUs"
    size = f" of {node.gpu_memory_gb:.1f} GiB" if node.gpu_memory_gb < math.inf else ""
    raise InputError(
        f"{pool.name} needs {request.minimum_gb:.1f} GiB on each of {request.gpus} GPU(s) of "
        f"one node, and the largest node has {min(node.gpus, max_gpus or node.gpus)}{size}, "
        f"{USABLE_FRACTION:.0%} usable. {fix}. If it needs less memory, set its `memory_gb`."
    )
