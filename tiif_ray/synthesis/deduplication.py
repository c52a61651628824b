"""Reject prompts that are near-duplicates of earlier ones."""

from collections.abc import Sequence

import numpy as np
from rapidfuzz import fuzz, process

from tiif_ray.suites.targets import MARKER
from tiif_ray.synthesis.encoders import Encoder
from tiif_ray.synthesis.stemming import get_stems

_MIN_FUZZY_RATIO = 92  # Out of 100, between the sorted stems of two prompts.


class Deduplicator:
    def __init__(
        self, excluded_texts: Sequence[str], encoder: Encoder | None, similarity: float
    ) -> None:
        self._encoder, self._similarity = encoder, similarity
        self._excluded_count = len(excluded_texts)
        self._signatures = [_compute_signature(text) for text in excluded_texts]
        self._vectors = self._embed_texts(excluded_texts)

    def add_unique(self, texts: Sequence[str]) -> list[str | None]:
        """Return each text's rejection reason, or None if it was added to the index."""
        vectors = self._embed_texts(texts)
        # Each row is filled in when a text is added.
        indexed_vectors = np.concatenate([self._vectors, vectors])
        reasons: list[str | None] = []
        for text, vector in zip(texts, vectors, strict=True):
            signature, indexed_count = _compute_signature(text), len(self._signatures)
            similar_indices = np.flatnonzero(
                indexed_vectors[:indexed_count] @ vector > self._similarity
            )
            match = process.extractOne(
                signature, self._signatures, scorer=fuzz.ratio, score_cutoff=_MIN_FUZZY_RATIO
            )
            if match or similar_indices.size:
                match_index = match[2] if match else similar_indices[0]
                reasons.append(
                    "off limits" if match_index < self._excluded_count else "a near-duplicate"
                )
            else:
                reasons.append(None)
                self._signatures.append(signature)
                indexed_vectors[indexed_count] = vector
        self._vectors = indexed_vectors[: len(self._signatures)]
        return reasons

    def _embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        return self._encoder.embed(texts) if self._encoder else np.zeros((len(texts), 0))


def _compute_signature(text: str) -> str:
    return " ".join(sorted(get_stems(text.replace(MARKER, ""))))
