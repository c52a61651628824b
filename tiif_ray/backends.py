"""The interface between the engine and a backend: resources, and the evaluator protocols."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from tiif_ray.records import EncodedImage, EvaluationInput, EvaluationResult
from tiif_ray.utils.artifacts import Artifact


@dataclass(frozen=True, slots=True, kw_only=True)
class ResourceRequest:
    """The resources that one worker of a backend requires. Memory is GPU memory in GiB."""

    device: Literal["gpu", "any", "cpu", "remote"]
    """`any` uses a GPU if the cluster has one. A `remote` backend calls a server: one worker."""
    gpus: int = 1
    memory_gb: float = 0.0
    """The minimum memory that is sharded over the worker's GPUs. 0 if unknown."""
    overhead_gb: float = 0.0
    """Additional memory that is required on each GPU, however many there are."""
    elastic_gb: float = 0.0
    """Optional memory over all GPUs that increases throughput, such as a larger KV cache."""
    batch_size: int = 1
    """Images per call."""
    max_in_flight: int = 2
    """Concurrent calls per worker."""
    is_paid: bool = False
    """Each call may be billed."""

    @property
    def minimum_gb(self) -> float:
        """The memory that a worker requires on each of its GPUs."""
        return self.memory_gb / self.gpus + self.overhead_gb

    @property
    def preferred_gb(self) -> float:
        """The memory on each GPU beyond which the worker gains nothing."""
        return self.minimum_gb + self.elastic_gb / self.gpus


@dataclass(frozen=True, slots=True, kw_only=True)
class ResourceAllocation:
    """The resources assigned to one worker. Only its own GPUs are visible to it."""

    threads: int = 1
    gpus: int = 0
    memory_gb: float | None = None
    """Its memory budget on each GPU in GiB. None on a CPU, or if the GPU's size is unknown."""
    memory_fraction: float | None = None
    """That budget as a fraction of the GPU. None if no other worker can be colocated with it."""


class Evaluator(Protocol):
    """A loaded judge, OCR engine or scorer."""

    async def evaluate(self, image: EncodedImage, inputs: EvaluationInput, /) -> EvaluationResult:
        """Evaluate one image. Calls are concurrent on one event loop, which they must not block."""

    def close(self) -> None: ...


class EvaluatorSpec(Protocol):
    """A judge, OCR engine or scorer before it is loaded. Picklable, and imports no torch."""

    @property
    def label(self) -> str:
        """The display name in scores and reports."""

    @property
    def identity(self) -> Mapping[str, Any]:
        """Exactly the settings that change its results, as JSON. Part of its cache key."""

    @property
    def artifacts(self) -> Mapping[str, Artifact]:
        """Its weights and code by role. Their content digests are the rest of its cache key."""

    def validate(self) -> None:
        """Raise InputError for any problem that would fail `open` and needs no loaded weights."""

    def get_resource_request(self) -> ResourceRequest:
        """Called only if it has work. Raises InputError if it cannot run in this environment."""

    def open(self, allocation: ResourceAllocation, /) -> Evaluator:
        """Load the evaluator. Called in the worker, on its running event loop."""
