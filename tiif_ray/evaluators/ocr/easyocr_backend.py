"""EasyOCR."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass
from inspect import signature
from typing import Any

import numpy as np
from PIL.Image import Image

from tiif_ray.backends import Evaluator, ResourceAllocation, ResourceRequest
from tiif_ray.config.evaluators import EasyOcrConfig
from tiif_ray.errors import InputError
from tiif_ray.evaluators.base import SyncEvaluatorAdapter
from tiif_ray.records import EvaluationInput, OcrResult
from tiif_ray.utils.artifacts import Artifact, resolve_artifact
from tiif_ray.utils.booleans import coerce_booleans
from tiif_ray.utils.paths import get_cache_directory
from tiif_ray.utils.requirements import require_module
from tiif_ray.utils.suggestions import format_suggestion


@dataclass(frozen=True)
class EasyOcrSpec:
    config: EasyOcrConfig
    label: str = "easyocr"

    @property
    def identity(self) -> Mapping[str, Any]:
        # EasyOCR checks its weights against fixed checksums, so their directory does not matter.
        return self.config.model_dump(mode="json", include={"backend", "languages", "options"})

    @property
    def artifacts(self) -> Mapping[str, Artifact]:
        return {}

    def get_resource_request(self) -> ResourceRequest:
        require_module("easyocr", "easyocr", "easyocr")
        return self.config.create_resource_request(3, batch_size=2)

    def validate(self) -> None:
        """Only loading the weights (100 MB) shows that they are present or can be downloaded."""
        self.open(ResourceAllocation()).close()

    def open(self, allocation: ResourceAllocation, /) -> Evaluator:
        reader = self._load_reader(allocation)
        options = coerce_booleans(self.config.options, reader.readtext)
        known_keys = signature(reader.readtext).parameters
        for key in sorted(options.keys() - known_keys):
            suggestion = format_suggestion(key, known_keys)
            raise InputError(f"ocr.options: unknown key {key!r}. {suggestion}")
        # Every line of text has its own width, so its buffers fragment glibc's heap, by some
        # megabytes an image. Returning the free pages keeps memory use constant.
        malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda padding: None)

        def read_text(image: Image, item: EvaluationInput) -> OcrResult:
            lines = reader.readtext(np.asarray(image), **{**options, "detail": 0})
            malloc_trim(0)
            return OcrResult(tuple(lines))

        return SyncEvaluatorAdapter(read_text)

    def _load_reader(self, allocation: ResourceAllocation) -> Any:
        import easyocr
        import torch
        from filelock import FileLock

        torch.set_num_threads(allocation.threads)
        cache_directory, weights = get_cache_directory("easyocr"), self.config.weights
        cache_directory.mkdir(parents=True, exist_ok=True)
        # EasyOCR downloads to one fixed temp.zip, so concurrent downloads corrupt each other.
        with FileLock(cache_directory / ".lock"):
            try:
                return easyocr.Reader(
                    list(self.config.languages),
                    gpu=allocation.gpus > 0,
                    model_storage_directory=resolve_artifact(weights).get_local_path()
                    if weights
                    else str(cache_directory),
                    user_network_directory=str(cache_directory),
                    download_enabled=not weights,
                    quantize=False,  # Otherwise a CPU uses int8, and differs from a GPU.
                    verbose=False,
                )
            except OSError as error:
                raise InputError(
                    f"ocr: EasyOCR could not load its weights ({error}). Set ocr.weights to a "
                    "directory that holds them, or use `ocr: rapidocr`, which needs none."
                ) from error
            except ValueError as error:
                raise InputError(f"ocr.languages: {error}. Use EasyOCR's codes.") from error
