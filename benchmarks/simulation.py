"""The real engine on a simulated cluster.

Timings are those of an H100 at 1024 pixels, with GPUs of mixed speed, start-ups of mixed duration,
and whole nodes pre-empted at random. It measures the scheduling, not any hardware.
"""

import heapq
import itertools
import json
import logging
import random
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tiif_ray.backends import ResourceAllocation, ResourceRequest
from tiif_ray.config.job import ResourcesConfig
from tiif_ray.config.loader import load_job
from tiif_ray.engine.engine import EvalEngine
from tiif_ray.executor import protocol
from tiif_ray.executor.autoscaler import WorkerAutoscaler
from tiif_ray.executor.base import (
    CallFinished,
    Event,
    WorkerCall,
    WorkerPreempted,
    WorkerStarted,
    WriteFinished,
)
from tiif_ray.records import JudgeResult
from tiif_ray.scheduler.placement import GpuInfo
from tiif_ray.scheduler.pools import EvaluatorPool, WorkerState
from tiif_ray.scheduler.resources import Node
from tiif_ray.scheduler.scheduler import Scheduler
from tiif_ray.storage.collector import WriteBatch
from tiif_ray.storage.job_record import JobStatus


@dataclass(frozen=True)
class StageProfile:
    """A backend's cost. It also serves as the simulated judge's EvaluatorSpec."""

    request: ResourceRequest
    seconds_per_image: float
    startup_seconds: float
    label = "simulated"

    @property
    def identity(self) -> Mapping[str, Any]:
        return {}

    artifacts = identity

    def get_resource_request(self) -> ResourceRequest:
        return self.request


_request_gpu = partial(ResourceRequest, device="gpu")
SANA = StageProfile(_request_gpu(memory_gb=20, batch_size=8), 20 * 0.0136 + 0.037, 45)
FLUX = StageProfile(_request_gpu(memory_gb=42, batch_size=2), 50 * 0.134 + 0.063, 80)
JUDGE_7B = StageProfile(_request_gpu(memory_gb=24, batch_size=16, max_in_flight=4), 1 / 21, 90)
JUDGE_72B = StageProfile(
    _request_gpu(memory_gb=200, gpus=4, batch_size=16, max_in_flight=4), 0.12, 300
)

READ_SECONDS, COLD_SWAP_SECONDS, WARM_SWAP_SECONDS = 15, 20, 2
MEAN_NODE_LIFETIME_S, NODE_REPLACEMENT_S = 6 * 3600, 180
GPUS_PER_NODE, GPU_MEMORY_GB = 8, 80
MAX_TIME_STEP_S = 5


@dataclass
class SimulationResult:
    seconds: float = 0
    useful_gpu_seconds: float = 0
    """Spent on images and verdicts that were returned."""
    reserved_gpu_seconds: float = 0
    available_gpu_seconds: float = 0
    preemption_count: int = 0
    verdict_count: int = 0
    is_complete: bool = False


class SimulatedExecutor:
    """Implements `Executor` and `WorkerCluster` with an event queue and a virtual clock."""

    def __init__(
        self, gpu_count: int, generator: StageProfile, judge: StageProfile, seed: int
    ) -> None:
        self.result = SimulationResult()
        self.gpus: dict[int, GpuInfo] = {}
        self._generator, self._judge, self._rng = generator, judge, random.Random(seed)
        self._autoscaler = WorkerAutoscaler(self, ResourcesConfig(), can_grow=True)
        self._scheduler = Scheduler()
        self._timers: list[tuple[float, int, Callable[[], Sequence[Event]]]] = []
        self._ids = itertools.count()
        self._nodes: dict[str, Node] = {}
        self._free_gpus: list[GpuInfo] = []
        self._speeds: dict[str, float] = {}
        self._busy_until: dict[int, float] = defaultdict(float)
        self._loaded_weights: dict[WorkerState, str] = {}
        self._prefetched_weights: set[tuple[WorkerState, str]] = set()
        for first_index in range(0, gpu_count, GPUS_PER_NODE):
            self._add_node(min(GPUS_PER_NODE, gpu_count - first_index))

    def get_time(self) -> float:
        return self.result.seconds

    def get_gpu_count(self) -> int:
        return len(self.gpus)

    def scale_workers(self, scheduler: Scheduler, idle_timeout_s: float) -> None:
        self._scheduler = scheduler
        self._autoscaler.update(scheduler, self.get_time(), idle_timeout_s)

    def submit(self, call: WorkerCall) -> None:
        worker, request = call.command.worker, call.request
        if isinstance(request, protocol.HashRequest | protocol.PrefetchRequest):
            self._call_later(READ_SECONDS, partial(self._finish_read, call, request))
            return
        load_seconds, results = 0.0, list[Any]()
        if isinstance(request, protocol.GenerationRequest):
            weights = request.spec.content_token
            if self._loaded_weights.get(worker) != weights:
                self._loaded_weights[worker] = weights
                is_prefetched = (worker, weights) in self._prefetched_weights
                load_seconds = WARM_SWAP_SECONDS if is_prefetched else COLD_SWAP_SECONDS
            results += [protocol.GenerationResult(f"{seed:x}.png") for seed in request.seeds]
        elif isinstance(request, protocol.EvaluationRequest):
            results += [JudgeResult((False,) * len(i.questions), "text") for i in request.inputs]
        speed = self._speeds[self.gpus[worker.gpu_ids[0]].node]
        seconds = len(results) * self._get_profile(worker).seconds_per_image / speed
        # Colocated workers run one at a time.
        start_time = max(self.get_time(), *(self._busy_until[gpu_id] for gpu_id in worker.gpu_ids))
        end_time = start_time + load_seconds + seconds
        self._busy_until |= dict.fromkeys(worker.gpu_ids, end_time)

        def finish_batch() -> list[Event]:
            self.result.useful_gpu_seconds += seconds * len(worker.gpu_ids) * worker.is_ready
            return [CallFinished(worker, call.command, protocol.BatchResult(results, load_seconds))]

        self._call_later(end_time - self.get_time(), finish_batch)

    def kill_worker(self, worker: WorkerState) -> None:
        pass

    stop_worker = kill_worker

    def write_records(self, batch: WriteBatch, status: JobStatus) -> None:
        self._call_later(0, lambda: [WriteFinished(batch, is_written=True)])

    def poll(self, timeout: float) -> list[Event]:
        result, next_time = self.result, self._timers[0][0]
        step = min(next_time - result.seconds, MAX_TIME_STEP_S)
        result.reserved_gpu_seconds += step * len(self.gpus)
        result.available_gpu_seconds += step * (len(self.gpus) + len(self._free_gpus))
        if step == MAX_TIME_STEP_S:
            result.seconds += step
            return []
        result.seconds = next_time
        return list(heapq.heappop(self._timers)[2]())

    def shutdown(self) -> None:
        pass

    def list_nodes(self) -> Mapping[str, Node]:
        return self._nodes

    def request_gpus(self, count: int) -> None:
        for _ in range(min(count, len(self._free_gpus))):
            gpu = self._free_gpus.pop()
            self.gpus[gpu.id] = gpu

    def release_gpu(self, gpu: GpuInfo) -> None:
        self._free_gpus.append(self.gpus.pop(gpu.id))

    def are_gpus_free(self, gpu_ids: Sequence[int]) -> bool:
        return True

    def start_worker(self, worker: WorkerState, allocation: ResourceAllocation) -> None:
        seconds = self._get_profile(worker).startup_seconds * self._rng.uniform(0.7, 1.5)
        self._call_later(seconds, lambda: [WorkerStarted(worker)])

    def _get_profile(self, worker: WorkerState) -> StageProfile:
        return self._judge if isinstance(worker.pool, EvaluatorPool) else self._generator

    def _call_later(self, delay: float, callback: Callable[[], Sequence[Event]]) -> None:
        heapq.heappush(self._timers, (self.get_time() + delay, next(self._ids), callback))

    def _finish_read(
        self, call: WorkerCall, request: protocol.HashRequest | protocol.PrefetchRequest
    ) -> list[Event]:
        worker, result = call.command.worker, None
        self._prefetched_weights.add((worker, request.spec.content_token))
        if isinstance(request, protocol.HashRequest):
            result = protocol.HashResult({key: key for key in request.artifacts})
        return [CallFinished(worker, call.command, result)]

    def _add_node(self, gpu_count: int) -> list[Event]:
        node_id = f"node-{next(self._ids)}"
        self._nodes[node_id] = Node(8 * gpu_count, gpu_count, GPU_MEMORY_GB)
        self._speeds[node_id] = self._rng.uniform(0.7, 1.0)
        gpu_ids = itertools.islice(self._ids, gpu_count)
        self._free_gpus += [GpuInfo(gpu_id, node_id, GPU_MEMORY_GB) for gpu_id in gpu_ids]
        lifetime = self._rng.expovariate(1 / MEAN_NODE_LIFETIME_S)
        self._call_later(lifetime, partial(self._preempt_node, node_id))
        return []

    def _preempt_node(self, node_id: str) -> list[Event]:
        self.result.preemption_count += 1
        workers = [w for w in self._scheduler.workers if self.gpus[w.gpu_ids[0]].node == node_id]
        self._free_gpus = [gpu for gpu in self._free_gpus if gpu.node != node_id]
        self.gpus = {gpu.id: gpu for gpu in self.gpus.values() if gpu.node != node_id}
        self._call_later(NODE_REPLACEMENT_S, partial(self._add_node, self._nodes.pop(node_id).gpus))
        return [WorkerPreempted(worker) for worker in workers]


def run_simulation(
    gpu_count: int,
    generator: StageProfile,
    judge: StageProfile,
    checkpoint_count: int = 40,
    image_count: int = 5076,
    seed: int = 0,
) -> SimulationResult:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        rows = ({"short": f"thing {n}", "questions": [f"Thing {n}?"]} for n in range(image_count))
        (directory / "suite.jsonl").write_text("\n".join(map(json.dumps, rows)))
        for step in range(checkpoint_count):
            (directory / f"step-{step}").write_text(str(step))
        entry = {
            "name": "model",
            "backend": "benchmarks.simulation:SimulatedExecutor",  # Never loaded.
            "identity": "simulated",
            "checkpoints": f"{name}/step-*",
            "device": "gpu",
            "memory_gb": generator.request.memory_gb,
            "batch_size": generator.request.batch_size,
        }
        job = {"suite": f"{name}/suite.jsonl", "out": f"{name}/out", "models": [entry]}
        executor = SimulatedExecutor(gpu_count, generator, judge, seed)
        judge_spec: Any = judge
        summary = EvalEngine(*load_job(job), judge_spec=judge_spec).run(executor=executor)
    executor.result.verdict_count = summary.work_counts["judged"]
    executor.result.is_complete = summary.is_complete
    return executor.result


def main() -> None:
    logging.disable(logging.WARNING)
    print("40 checkpoints on test. Useful work, as a fraction of reserved (and of all) GPU time.")
    for name, generator, judge in (
        ("FLUX.1-dev, 7B judge", FLUX, JUDGE_7B),
        ("FLUX.1-dev, 72B judge", FLUX, JUDGE_72B),
        ("SANA 1.6B, 7B judge", SANA, JUDGE_7B),
        ("SANA 1.6B, 72B judge", SANA, JUDGE_72B),
    ):
        for gpu_count in (1, 8, 64, 512):
            if gpu_count >= judge.request.gpus:
                result = run_simulation(gpu_count, generator, judge)
                useful_seconds = result.useful_gpu_seconds
                print(
                    f"{name}, {gpu_count} GPUs: {useful_seconds / result.reserved_gpu_seconds:.1%} "
                    f"({useful_seconds / result.available_gpu_seconds:.1%}) in "
                    f"{result.seconds / 3600:.2f} h, {result.preemption_count} nodes lost",
                    flush=True,
                )


if __name__ == "__main__":
    main()
