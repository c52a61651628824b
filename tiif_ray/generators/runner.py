"""The core of a generator worker: it keeps one model loaded, and swaps it on request."""

import dataclasses
import logging
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np
from PIL import Image

from tiif_ray.backends import ResourceAllocation
from tiif_ray.checkpoints.download_cache import acquire_leases
from tiif_ray.errors import CorruptImageError, InputError, ItemError, ModelError
from tiif_ray.generators.base import (
    PROMPT_SETTINGS,
    GeneratorBackend,
    GeneratorClient,
    GeneratorSpec,
    PromptBatch,
)
from tiif_ray.generators.error_mapping import free_memory, is_out_of_memory, translate_cuda_errors
from tiif_ray.generators.registry import get_backend
from tiif_ray.records import Picture
from tiif_ray.utils.hashing import compute_digest
from tiif_ray.utils.images import decode_image

logger = logging.getLogger(__name__)

_MAX_BLACK_FILE_BYTES = 100_000  # A larger file is not all black, and is not decoded to check.
_MAX_PREFETCH_COUNT = 2  # One may still be queued when the next is announced.


@dataclasses.dataclass(frozen=True)
class _PrefetchEntry:
    leases: ExitStack
    future: Future[Any]

    def cancel_prefetch(self) -> None:
        self.future.cancel()
        leases = self.leases
        self.future.add_done_callback(lambda _: leases.close())


class GeneratorRunner:
    def __init__(self, allocation: ResourceAllocation) -> None:
        self.load_seconds = 0.0
        self._allocation = allocation
        # CUDA streams and compiled code belong to the thread that created them.
        self._generation_thread = ThreadPoolExecutor(1, "generate")
        self._prefetch_thread = ThreadPoolExecutor(1, "prefetch")
        self._lock = threading.RLock()
        self._backends: dict[str, GeneratorBackend] = {}
        self._clients: dict[str, GeneratorClient] = {}
        self._active_backend: GeneratorBackend | None = None
        self._loaded_key: str | None = None
        self._requested_key: str | None = None
        self._leases = ExitStack()
        self._prefetches: dict[str, _PrefetchEntry] = {}
        self._load_errors: dict[str, str] = {}
        self._batch_size_limits: dict[str, int] = {}
        self._full_batch_sizes: dict[str, int] = {}
        self._preferred_batch_size: int | None = None
        self._details: dict[str, Any] = {}

    def prefetch(self, spec: GeneratorSpec) -> None:
        """Start reading the weights that are needed next, and return immediately."""
        key = _compute_weights_key(spec)
        with self._lock:
            is_known = key == self._requested_key or key in self._load_errors
            if is_known or get_backend(spec.model).create_client:
                return
            self._start_prefetch(spec, key)
            while len(self._prefetches) > _MAX_PREFETCH_COUNT:
                self._prefetches.pop(next(iter(self._prefetches))).cancel_prefetch()

    def generate(
        self,
        spec: GeneratorSpec,
        prompts: Sequence[str],
        seeds: Sequence[int],
        *,
        expected_count: int,
    ) -> list[Picture | ItemError]:
        texts, settings = apply_prompt_settings(prompts, spec.model.settings)
        if client := self._get_client(spec):
            outputs = [client.generate(*pair, settings) for pair in zip(texts, seeds, strict=True)]
        else:
            batch = PromptBatch(texts, list(seeds), settings, len(texts), expected_count)
            outputs = self._generation_thread.submit(self._generate_locally, spec, batch).result()
        return list(map(convert_output, outputs))

    def get_preferred_batch_size(self) -> int | None:
        """Return the batch size that the backend measured for its model, as of the last batch."""
        return self._preferred_batch_size

    def get_details(self) -> dict[str, Any]:
        return dict(self._details)

    def close(self) -> None:
        while self._prefetches:
            self._prefetches.popitem()[1].cancel_prefetch()
        for client in self._clients.values():
            client.close()
        if self._active_backend:
            self._active_backend.close()
        self._leases.close()
        self._prefetch_thread.shutdown(wait=False)
        self._generation_thread.shutdown(wait=False, cancel_futures=True)

    def _get_client(self, spec: GeneratorSpec) -> GeneratorClient | None:
        entry, create_client = spec.model.entry, get_backend(spec.model).create_client
        if create_client is None:
            return None
        with self._lock:
            if entry.name not in self._clients:
                self._clients[entry.name] = create_client(entry)
            return self._clients[entry.name]

    def _get_backend(self, spec: GeneratorSpec) -> GeneratorBackend:
        """The prefetch thread calls this first, so only that thread imports libraries."""
        kind = spec.model.entry.backend_type
        if kind not in self._backends:
            create_backend = get_backend(spec.model).create_backend
            assert create_backend
            self._backends[kind] = create_backend(self._allocation)
        return self._backends[kind]

    def _start_prefetch(self, spec: GeneratorSpec, key: str) -> None:
        if key not in self._prefetches:
            leases = acquire_leases(spec.artifacts.values())
            future = self._prefetch_thread.submit(
                lambda: self._get_backend(spec).prefetch_weights(spec)
            )
            self._prefetches[key] = _PrefetchEntry(leases, future)

    def _ensure_loaded(self, spec: GeneratorSpec) -> GeneratorBackend:
        key = _compute_weights_key(spec)
        if key in self._load_errors:
            raise ModelError(self._load_errors[key])
        if key != self._loaded_key:
            start_time = time.monotonic()
            try:
                self._load_weights(spec, key)
            except (ModelError, InputError) as error:
                self._load_errors[key] = str(error)
                raise ModelError(str(error)) from error
            finally:
                self.load_seconds += time.monotonic() - start_time
        return self._get_backend(spec)

    def _load_weights(self, spec: GeneratorSpec, key: str) -> None:
        with self._lock:
            self._start_prefetch(spec, key)
            prefetch, self._requested_key = self._prefetches.pop(key), key
        with prefetch.leases:
            prefetched = prefetch.future.result()
            backend = self._get_backend(spec)
            if self._active_backend and backend is not self._active_backend:
                self._active_backend.close()
                free_memory()
            self._active_backend, self._loaded_key = backend, None
            backend.load(spec, prefetched)
            self._loaded_key = key
            self._prefetch_thread.submit(self._leases.close)
            self._leases = prefetch.leases.pop_all()

    def _generate_locally(self, spec: GeneratorSpec, request: PromptBatch) -> list[Any]:
        """Generate `request` in batches that fit in memory."""
        with translate_cuda_errors():
            backend, outputs = self._ensure_loaded(spec), list[Any]()
            dimensions = map(request.settings.get, ("width", "height"))
            shape_key = compute_digest(spec.model.entry.name, *dimensions)
            full_size = max(self._full_batch_sizes.get(shape_key, 0), request.padded_size)
            self._full_batch_sizes[shape_key] = full_size
            limit = self._batch_size_limits.get(shape_key, sys.maxsize)
            while len(outputs) < len(request.prompts):
                size = min(full_size, limit)
                rows = slice(len(outputs), len(outputs) + size)
                batch = dataclasses.replace(
                    request,
                    prompts=request.prompts[rows],
                    seeds=request.seeds[rows],
                    padded_size=size,
                )
                if (batch_outputs := _try_generate(backend, batch)) is not None:
                    outputs += batch_outputs
                    self._details = {"batch_size": size} | backend.get_details()
                else:
                    limit = self._batch_size_limits[shape_key] = size // 2
                    logger.warning("%s: out of memory; batch_size=%d now.", spec.model.name, limit)
                    free_memory()
            preferred_size = getattr(backend, "get_preferred_batch_size", lambda: None)()
            self._preferred_batch_size = preferred_size and min(preferred_size, limit)
            return outputs


def apply_prompt_settings(
    prompts: Sequence[str], settings: Mapping[str, Any]
) -> tuple[list[str], dict[str, Any]]:
    """Return the prompts with their prefix and suffix, and the remaining settings."""
    remaining = dict(settings)
    prefix, suffix = (remaining.pop(name, None) or "" for name in PROMPT_SETTINGS)
    return [prefix + prompt + suffix for prompt in prompts], remaining


def _try_generate(backend: GeneratorBackend, batch: PromptBatch) -> list[Any] | None:
    """Return None if memory ran out. Returning frees the tensors that the traceback holds."""
    try:
        outputs = list(backend.generate(batch))
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        if batch.padded_size > 1:
            return None
        raise ModelError(
            "out of memory with batch_size=1. Set offload, more gpus or a smaller size."
        ) from error
    if len(outputs) != len(batch.prompts):
        raise ModelError(
            f"generate returned {len(outputs)} images for {len(batch.prompts)} prompts."
        )
    return outputs


def _compute_weights_key(spec: GeneratorSpec) -> str:
    """Models that differ only in settings have the same key, and so share one load."""
    model = spec.model
    entry = model.entry.model_dump(mode="json", exclude={"name", "settings", "grid", "checkpoints"})
    sources = {role: dataclasses.astuple(source) for role, source in spec.artifacts.items()}
    code_version = spec.user_code and spec.user_code.version
    return compute_digest(
        model.entry.backend_type,
        entry,
        sources,
        spec.content_token,
        code_version,
        model.settings.get("weights"),
    )


def convert_output(output: Any) -> Picture | ItemError:
    """Normalize one of a backend's outputs. An all-black image becomes a refusal."""
    if isinstance(output, ItemError):
        return output
    picture = output if isinstance(output, Picture) else Picture(output)
    image: Any = picture.image
    if picture.refusal is not None:
        return dataclasses.replace(picture, image=None)
    if isinstance(image, np.ndarray) and image.dtype == np.uint8:
        image = Image.fromarray(image)
    if not isinstance(image, Image.Image | bytes):
        raise ModelError(f"generate returned a {type(image).__name__}. Return PIL images.")
    try:
        is_black = _is_black(image)
    except CorruptImageError as error:
        return error
    if is_black:
        return dataclasses.replace(picture, image=None, refusal="the image was blacked out")
    return dataclasses.replace(picture, image=image)


def _is_black(image: Image.Image | bytes) -> bool:
    if isinstance(image, bytes):
        return len(image) < _MAX_BLACK_FILE_BYTES and _is_black(decode_image(image))
    return image.mode in ("RGB", "L") and image.getbbox() is None
