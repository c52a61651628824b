"""RapidOCR: PaddleOCR's models on ONNX Runtime, with the weights inside the package."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import distributions
from typing import Any

from tiif_ray.backends import Evaluator, ResourceAllocation, ResourceRequest
from tiif_ray.config.evaluators import RapidOcrConfig
from tiif_ray.errors import InputError
from tiif_ray.evaluators.base import SyncEvaluatorAdapter
from tiif_ray.records import OcrResult
from tiif_ray.utils.artifacts import Artifact
from tiif_ray.utils.requirements import require_module


@dataclass(frozen=True)
class RapidOcrSpec:
    config: RapidOcrConfig
    label: str = "rapidocr"

    @property
    def identity(self) -> Mapping[str, Any]:
        # A new release may bring new weights. The installer has hashed them already.
        files = (file for package in distributions(name="rapidocr") for file in package.files or ())
        weights = sorted(
            {file.hash.value for file in files if file.suffix == ".onnx" and file.hash}
        )
        return {"backend": "rapidocr", "weights": weights, "options": self.config.options}

    @property
    def artifacts(self) -> Mapping[str, Artifact]:
        return {}

    def get_resource_request(self) -> ResourceRequest:
        require_module("rapidocr", "rapidocr", "rapidocr")
        return ResourceRequest(device="cpu", batch_size=4)

    def validate(self) -> None:
        self.open(ResourceAllocation()).close()  # Its weights are small, and in the package.

    def open(self, allocation: ResourceAllocation, /) -> Evaluator:
        from rapidocr import RapidOCR

        params = {
            "Global.log_level": "error",
            "EngineConfig.onnxruntime.intra_op_num_threads": allocation.threads,
            "EngineConfig.onnxruntime.inter_op_num_threads": 1,
            **self.config.options,
        }
        try:
            engine = RapidOCR(params=params)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"ocr.options: RapidOCR rejects them: {error}") from error
        # Pass a PIL image: RapidOCR interprets an array as BGR.
        return SyncEvaluatorAdapter(
            lambda image, _: OcrResult(tuple(getattr(engine(image), "txts", None) or ()))
        )
