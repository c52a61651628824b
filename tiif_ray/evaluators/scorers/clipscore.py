"""CLIPScore (Hessel et al., 2021): 2.5 times the cosine of image and text, and at least 0."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from PIL.Image import Image

from tiif_ray.backends import Evaluator, ResourceAllocation, ResourceRequest
from tiif_ray.config.evaluators import ClipScoreConfig
from tiif_ray.errors import InputError
from tiif_ray.evaluators.base import SyncEvaluatorAdapter
from tiif_ray.llm.model_loading import (
    get_weights_size_gb,
    load_model,
    load_processor,
    validate_weight_files,
)
from tiif_ray.records import EvaluationInput, ScorerResult
from tiif_ray.utils.artifacts import Artifact, resolve_artifact


@dataclass(frozen=True)
class ClipScoreSpec:
    config: ClipScoreConfig

    @property
    def label(self) -> str:
        return self.config.name

    @property
    def identity(self) -> Mapping[str, Any]:
        return self.config.model_dump(include={"backend", "dtype", "options"})

    @cached_property
    def artifacts(self) -> Mapping[str, Artifact]:
        return {"model": resolve_artifact(self.config.model, self.config.revision)}

    def get_resource_request(self) -> ResourceRequest:
        return self.config.create_resource_request(
            get_weights_size_gb(self.artifacts["model"]) + 2, batch_size=8
        )

    def validate(self) -> None:
        source = self.artifacts["model"]
        if not hasattr(load_processor(source, self.config), "image_processor"):
            raise InputError(f"scorer {self.label}: {source} has no image processor. Use CLIP.")
        validate_weight_files(source, self.config)

    def open(self, allocation: ResourceAllocation, /) -> Evaluator:
        import torch
        from transformers import AutoModel

        config, source = self.config, self.artifacts["model"]
        model = load_model(AutoModel, source, config, allocation, **config.options)
        if not hasattr(model, "get_text_features") or not hasattr(model, "get_image_features"):
            raise InputError(
                f"scorer {config.name}: {source} is not a CLIP model. Set model to one."
            )
        processor = load_processor(source, config)
        max_length = model.config.text_config.max_position_embeddings

        @torch.inference_mode()
        def compute_score(image: Image, item: EvaluationInput) -> ScorerResult:
            inputs = processor(
                text=[f"A photo depicts {item.prompt}"],
                images=[image],
                padding="max_length",
                truncation=True,
                max_length=max_length,
                return_tensors="pt",
            )
            output = model(**inputs.to(model.device).to(model.dtype))
            cosine = torch.cosine_similarity(
                output.text_embeds.float(), output.image_embeds.float()
            )
            return ScorerResult(2.5 * max(cosine.item(), 0.0))

        return SyncEvaluatorAdapter(compute_score)
