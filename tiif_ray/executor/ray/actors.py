"""The Ray actors: thin shells that prepare a process and delegate to a worker."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass

import ray

from tiif_ray.backends import EvaluatorSpec, ResourceAllocation
from tiif_ray.executor.hardware import set_visible_devices
from tiif_ray.executor.protocol import (
    BatchResult,
    CallResult,
    EvaluationRequest,
    GeneratorRequest,
    SerializedError,
    WorkerConfig,
)
from tiif_ray.executor.ray.cluster import get_assigned_gpu
from tiif_ray.executor.workers import (
    Blobs,
    EvaluatorWorker,
    GeneratorWorker,
    check_shared_storage,
    init_worker_environment,
)
from tiif_ray.storage.collector import Collector, WriteBatch


@dataclass(frozen=True, slots=True)
class ProcessInfo:
    node_id: str
    host: str
    pid: int
    output_paths: tuple[str, ...]
    """The files on its node to which Ray redirects its stdout and stderr."""


class GpuReservation:
    """Holds one GPU in Ray's accounting, so that workers can be assigned to it by device id."""

    async def describe_gpu(self) -> tuple[str, str, float]:
        return get_assigned_gpu()

    async def hold_gpu(self) -> None:
        """Never returns: its failure tells the driver that the GPU is lost."""
        await asyncio.Event().wait()


class CollectorActor:
    def __init__(self, config: WorkerConfig) -> None:
        init_worker_environment(config)
        self._collector = Collector(config.output_directory, config.storage_timeout_s)

    def write_batch(self, batch: WriteBatch) -> SerializedError | None:
        try:
            self._collector.write_batch(batch)
        except Exception as error:
            return SerializedError.from_exception(error)
        return None


class _WorkerActor:
    def __init__(
        self, config: WorkerConfig, allocation: ResourceAllocation, device_ids: Sequence[str]
    ) -> None:
        init_worker_environment(config)
        # Set before torch is imported, which reads them once.
        set_visible_devices(device_ids)
        os.environ["OMP_NUM_THREADS"] = str(allocation.threads)
        # Workers share cores, so a spinning thread would delay a colocated worker.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        self._config, self._allocation = config, allocation

    def describe_process(self) -> ProcessInfo:
        context = ray.get_runtime_context()
        paths = (context.worker.get_out_file_path(), context.worker.get_err_file_path())
        return ProcessInfo(context.get_node_id(), socket.gethostname(), os.getpid(), paths)

    def _check_storage(self) -> SerializedError | None:
        try:
            check_shared_storage(self._config)
        except Exception as error:
            return SerializedError.from_exception(error)
        return None


class GeneratorActor(_WorkerActor):
    def start(self) -> SerializedError | None:
        self._worker = GeneratorWorker(self._config, self._allocation)
        return self._check_storage()

    def run(self, request: GeneratorRequest) -> tuple[CallResult, Blobs]:
        return self._worker.run(request)

    def close(self) -> None:
        self._worker.close()


class EvaluatorActor(_WorkerActor):
    async def start(self, spec: EvaluatorSpec) -> SerializedError | None:
        self._worker = EvaluatorWorker(self._config, self._allocation)
        return self._check_storage() or await self._worker.open(spec)

    async def run(
        self, request: EvaluationRequest, references: Sequence[Awaitable[Blobs]]
    ) -> BatchResult:
        """A reference inside a list is not resolved by Ray, so a lost object fails no call."""
        try:
            blobs = await references[0] if references else {}
        except ray.exceptions.RayError:  # Lost with its node.
            blobs = {}
        return await self._worker.run(request, blobs)

    async def close(self) -> None:
        await self._worker.close()
