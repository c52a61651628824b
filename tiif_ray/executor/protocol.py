"""The messages between the driver and its workers."""

import os
import socket
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tiif_ray import errors
from tiif_ray.generators.base import GeneratorSpec
from tiif_ray.interop.official.images import ImageFile
from tiif_ray.records import EvaluationInput, EvaluationResult, Picture
from tiif_ray.utils.artifacts import Artifact
from tiif_ray.utils.redaction import redact_secrets

SHARED_STORAGE_HINT = "Use a directory that every node mounts at this path, or an s3:// URI."
MAX_MESSAGE_LENGTH = 4000


@dataclass(frozen=True, slots=True)
class SerializedError:
    """An exception as data: a backend's own may not pickle, and may contain a secret."""

    error_type: type[Exception]
    """The nearest base class in `tiif_ray.errors`, or Exception."""
    message: str
    traceback: str = ""
    host: str | None = None
    pid: int | None = None

    @classmethod
    def from_exception(cls, error: BaseException) -> "SerializedError":
        bases = (base for base in type(error).__mro__ if base.__module__ == errors.__name__)
        error_type = next(bases, Exception)
        message = f"{type(error).__name__}: {error}" if error_type is Exception else str(error)
        return cls(
            error_type,
            redact_secrets(message)[:MAX_MESSAGE_LENGTH],
            redact_secrets("".join(traceback.format_exception(error))),
            socket.gethostname(),
            os.getpid(),
        )


@dataclass(frozen=True, slots=True)
class HashRequest:
    spec: GeneratorSpec
    artifacts: Mapping[str, Artifact]
    """The artifacts to hash, by metadata fingerprint."""


@dataclass(frozen=True, slots=True)
class PrefetchRequest:
    spec: GeneratorSpec


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    spec: GeneratorSpec
    fingerprints: Mapping[str, str]
    """Of the spec's artifacts, by role, as is `content_digests`."""
    content_digests: Mapping[str, str]
    prompts: Sequence[str]
    seeds: Sequence[int]
    expected_count: int
    """An estimate of the images that this worker has yet to generate."""


@dataclass(frozen=True, slots=True)
class LiveGenerationRequest:
    """For a model in the driver's memory. Only the inline executor accepts it."""

    generate: Callable[[Sequence[str], Sequence[int]], Sequence[Picture | Exception]]
    prompts: Sequence[str]
    seeds: Sequence[int]


@dataclass(frozen=True, slots=True)
class ImportRequest:
    files: Sequence[ImageFile]


@dataclass(frozen=True, slots=True)
class EvaluationRequest:
    image_ids: Sequence[str]
    inputs: Sequence[EvaluationInput]


GeneratorRequest = (
    HashRequest | PrefetchRequest | GenerationRequest | LiveGenerationRequest | ImportRequest
)


@dataclass(frozen=True, slots=True)
class GenerationResult:
    image_id: str | None
    refusal: str | None = None
    text: str | None = None
    truncated: tuple[str, ...] = ()
    byte_count: int = 0


@dataclass(frozen=True, slots=True)
class BatchResult:
    results: Sequence[GenerationResult | EvaluationResult | SerializedError]
    """One for each item of the batch."""
    load_seconds: float = 0.0
    environment: str | None = None
    """The hardware and libraries that generated the images, as JSON."""
    preferred_batch_size: int | None = None


@dataclass(frozen=True, slots=True)
class HashResult:
    content_digests: Mapping[str, str]
    """By metadata fingerprint."""


CallResult = BatchResult | HashResult | SerializedError | None


@dataclass(frozen=True, slots=True)
class WorkerConfig:
    """The settings that all workers of a job share."""

    output_directory: str
    keep_images: bool
    storage_timeout_s: float
    probe_file: str = ""
    """A file that the driver wrote in the run directory, and that each worker must read."""
    import_paths: Sequence[str] = ()
    """The driver's import path, for plug-ins."""
    environment: Mapping[str, str] = field(default_factory=dict)
