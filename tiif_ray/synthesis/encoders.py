"""Text encoders: CLIP's, or any sentence-transformers model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tiif_ray.backends import ResourceAllocation
from tiif_ray.config.evaluators import CLIP, ClipScoreConfig
from tiif_ray.llm.model_loading import (
    get_pretrained_arguments,
    load_model,
    translate_loading_errors,
)
from tiif_ray.utils.artifacts import resolve_artifact

_BATCH_SIZE = 64
_TOKENIZER_BATCH_SIZE = 8192


class Encoder:
    def __init__(self, name: str = CLIP) -> None:
        import torch
        import transformers

        transformers.utils.logging.disable_progress_bar()
        scorer_config = ClipScoreConfig(model=name)
        artifact = resolve_artifact(scorer_config.model)
        location, load_kwargs = get_pretrained_arguments(artifact)
        with translate_loading_errors(artifact):
            config, _ = transformers.PretrainedConfig.get_config_dict(location, **load_kwargs)
            self._is_clip = config.get("model_type") == "clip"
            if self._is_clip:
                allocation = ResourceAllocation(
                    threads=torch.get_num_threads(), gpus=int(torch.cuda.is_available())
                )
                self._model = load_model(
                    transformers.CLIPModel, artifact, scorer_config, allocation
                )
                self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                    location, **load_kwargs
                )
            else:
                from sentence_transformers import SentenceTransformer

                self._model = SentenceTransformer(location, **load_kwargs)
                self._tokenizer = self._model.tokenizer

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Return a unit vector for each text."""
        encode = self._encode_clip if self._is_clip else self._encode_sentences
        # Batching by length minimizes padding.
        order = np.argsort([len(text) for text in texts], kind="stable")
        vectors = np.empty((len(texts), encode(["width"]).shape[1]), np.float32)
        for start in range(0, len(texts), _BATCH_SIZE):
            rows = order[start : start + _BATCH_SIZE]
            vectors[rows] = encode([texts[row] for row in rows])
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors

    def count_tokens(self, texts: Sequence[str]) -> np.ndarray:
        """Include the start and end tokens, as CLIP's limit of 77 does."""
        chunks = (
            list(texts[start : start + _TOKENIZER_BATCH_SIZE])
            for start in range(0, len(texts), _TOKENIZER_BATCH_SIZE)
        )
        encoded = (self._tokenizer(chunk, verbose=False)["input_ids"] for chunk in chunks)
        return np.array([len(tokens) for chunk in encoded for tokens in chunk])

    def _encode_sentences(self, texts: list[str]) -> Any:
        return self._model.encode(texts, batch_size=_BATCH_SIZE, show_progress_bar=False)

    def _encode_clip(self, texts: list[str]) -> Any:
        import torch

        max_length = self._model.config.text_config.max_position_embeddings
        inputs = self._tokenizer(
            texts, padding=True, truncation=True, max_length=max_length, return_tensors="pt"
        )
        with torch.inference_mode():
            features = self._model.get_text_features(**inputs.to(self._model.device))
        return features.pooler_output.float().cpu().numpy()
