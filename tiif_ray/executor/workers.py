"""The workers, as plain classes that every executor shares.

Each request carries all that it needs, so a replacement worker can take over at any point.
"""

import asyncio
import json
import os
import socket
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath
from typing import Any

from tiif_ray.backends import Evaluator, EvaluatorSpec, ResourceAllocation
from tiif_ray.checkpoints.download_cache import acquire_leases
from tiif_ray.errors import CorruptImageError, InputError, ModelError
from tiif_ray.executor.protocol import (
    SHARED_STORAGE_HINT,
    BatchResult,
    CallResult,
    EvaluationRequest,
    GenerationRequest,
    GenerationResult,
    GeneratorRequest,
    HashRequest,
    HashResult,
    ImportRequest,
    LiveGenerationRequest,
    PrefetchRequest,
    SerializedError,
    WorkerConfig,
)
from tiif_ray.generators.runner import GeneratorRunner
from tiif_ray.interop.official.images import ImageFile
from tiif_ray.records import EncodedImage, EvaluationInput, EvaluationResult, Picture
from tiif_ray.storage.collector import retry_storage_operation
from tiif_ray.storage.filesystem import open_storage
from tiif_ray.storage.run_directory import RunDirectory
from tiif_ray.utils.artifacts import Artifact
from tiif_ray.utils.images import MAX_BYTES, encode_image

Blobs = Mapping[str, bytes]
"""Encoded images, by id."""


def init_worker_environment(config: WorkerConfig) -> None:
    os.environ.update(config.environment)
    sys.path.extend(path for path in config.import_paths if path not in sys.path)


def check_shared_storage(config: WorkerConfig) -> None:
    """Raise InputError if `out` is local to this node, since its images would be lost with it."""

    def read_probe_file() -> bool:
        try:
            open_storage(config.output_directory).read(
                config.probe_file
            )  # NFS caches listings, but not opens.
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return False
        return True

    if not retry_storage_operation(read_probe_file, config.storage_timeout_s):
        raise InputError(
            f"out: node {socket.gethostname()} cannot read what the driver wrote to "
            f"{config.output_directory}. {SHARED_STORAGE_HINT}"
        )


class GeneratorWorker:
    """Thread-safe, so that one batch is encoded while the next is generated."""

    def __init__(self, config: WorkerConfig, allocation: ResourceAllocation) -> None:
        self._config, self._run_directory = config, RunDirectory(config.output_directory)
        self._runner = GeneratorRunner(allocation)
        self._encoder_threads = ThreadPoolExecutor(max(allocation.threads, 4))
        self._content_digests: dict[str, str] = {}
        self._verified_fingerprint = ""
        self._reported_load_seconds = 0.0
        self._lock = threading.Lock()

    def run(self, request: GeneratorRequest) -> tuple[CallResult, Blobs]:
        try:
            match request:
                case GenerationRequest():
                    return self._generate_images(request)
                case LiveGenerationRequest():
                    results, blobs = self._store_images(
                        request.generate(request.prompts, request.seeds)
                    )
                    return BatchResult(results), blobs
                case ImportRequest():
                    results, blobs = self._store_images(request.files, _read_image_file)
                    return BatchResult(results), blobs
                case HashRequest():
                    return self._hash_artifacts(request), {}
                case PrefetchRequest():
                    self._runner.prefetch(request.spec)
                    return None, {}
        except Exception as error:
            return SerializedError.from_exception(error), {}

    def close(self) -> None:
        self._runner.close()
        self._encoder_threads.shutdown(wait=False)

    def _hash_artifacts(self, request: HashRequest) -> HashResult:
        # The leases make the hash and the prefetch share one download of an S3 artifact.
        with acquire_leases(request.spec.artifacts.values()):
            self._runner.prefetch(request.spec)
            artifacts = request.artifacts.items()
            return HashResult({key: self._compute_digest(artifact) for key, artifact in artifacts})

    def _generate_images(self, request: GenerationRequest) -> tuple[BatchResult, Blobs]:
        pictures = self._runner.generate(
            request.spec, request.prompts, request.seeds, expected_count=request.expected_count
        )
        batch_size = None
        if request.spec.model.entry.batch_size is None:
            batch_size = self._runner.get_preferred_batch_size()
        self._verify_artifacts(request)
        results, blobs = self._store_images(pictures)
        with self._lock:
            load_seconds = self._runner.load_seconds - self._reported_load_seconds
            self._reported_load_seconds += load_seconds
        environment = json.dumps(self._runner.get_details())
        return BatchResult(results, load_seconds, environment, batch_size), blobs

    def _store_images(
        self, sources: Sequence[Any], read_picture: Callable[[Any], Picture] = lambda source: source
    ) -> tuple[list[GenerationResult | SerializedError], Blobs]:
        """An exception in `sources` is that item's failure."""
        blobs: dict[str, bytes] = {}

        def store_image(source: Any) -> GenerationResult | SerializedError:
            if isinstance(source, Exception):
                return SerializedError.from_exception(source)
            try:
                picture = read_picture(source)
                if picture.image is None or picture.refusal:
                    refusal = picture.refusal or "refused"
                    return GenerationResult(None, refusal, picture.text, picture.truncated)
                image = encode_image(picture.image)
                if self._config.keep_images:
                    retry_storage_operation(
                        lambda: self._run_directory.put_image(image), self._config.storage_timeout_s
                    )
            except Exception as error:
                if isinstance(error, CorruptImageError) and isinstance(source, ImageFile):
                    error.args = (f"{source.location}: {error}",)
                return SerializedError.from_exception(error)
            blobs[image.id] = image.data
            return GenerationResult(
                image.id, None, picture.text, picture.truncated, len(image.data)
            )

        return list(self._encoder_threads.map(store_image, sources)), blobs

    def _compute_digest(self, artifact: Artifact) -> str:
        try:
            fingerprint = artifact.compute_fingerprint()
            if fingerprint not in self._content_digests:
                digest = artifact.compute_content_digest()
                if artifact.compute_fingerprint() != fingerprint:
                    raise ModelError(f"{artifact} changed while it was being hashed.")
                self._content_digests[fingerprint] = digest
        except OSError as error:
            raise _create_read_error(artifact, error) from error
        return self._content_digests[fingerprint]

    def _verify_artifacts(self, request: GenerationRequest) -> None:
        """The weights that were just loaded must be those in the images' cache key."""
        if request.spec.content_token == self._verified_fingerprint:
            return
        for role, artifact in request.spec.artifacts.items():
            try:
                is_unchanged = artifact.compute_fingerprint() == request.fingerprints[role]
            except OSError as error:
                raise _create_read_error(artifact, error) from error
            # A different fingerprint may only mean that this node has its own copy of the files.
            if not is_unchanged and self._compute_digest(artifact) != request.content_digests[role]:
                raise ModelError(f"{artifact} changed after the job started. Run the job again.")
        self._verified_fingerprint = request.spec.content_token


def _create_read_error(artifact: Artifact, error: OSError) -> ModelError:
    return ModelError(f"{artifact} cannot be read on {socket.gethostname()}: {error}")


def _read_image_file(file: ImageFile) -> Picture:
    if Artifact(file.location).list_files()[0].size > MAX_BYTES:
        raise CorruptImageError(f"larger than the limit of {MAX_BYTES >> 20} MiB")
    name = PurePosixPath(file.location).name
    return Picture(open_storage(file.location.removesuffix(f"/{name}")).read(name))


class EvaluatorWorker:
    """All methods run on one event loop."""

    def __init__(self, config: WorkerConfig, allocation: ResourceAllocation) -> None:
        self._config, self._allocation = config, allocation
        self._run_directory = RunDirectory(config.output_directory)
        self._evaluator: Evaluator | None = None

    async def open(self, spec: EvaluatorSpec) -> SerializedError | None:
        try:
            self._evaluator = spec.open(self._allocation)
        except Exception as error:
            return SerializedError.from_exception(error)
        return None

    async def run(self, request: EvaluationRequest, blobs: Blobs) -> BatchResult:
        """Images that are not in `blobs` are read from the run directory."""

        async def evaluate_image(
            image_id: str, evaluation_input: EvaluationInput
        ) -> EvaluationResult | SerializedError:
            assert self._evaluator is not None
            try:
                if image_id in blobs:
                    image = EncodedImage(image_id, blobs[image_id])
                else:
                    image = await asyncio.to_thread(
                        retry_storage_operation,
                        lambda: self._run_directory.read_image(image_id),
                        self._config.storage_timeout_s,
                    )
                return await self._evaluator.evaluate(image, evaluation_input)
            except Exception as error:
                return SerializedError.from_exception(error)

        calls = map(evaluate_image, request.image_ids, request.inputs)
        return BatchResult(await asyncio.gather(*calls))

    async def close(self) -> None:
        if self._evaluator:
            self._evaluator.close()
