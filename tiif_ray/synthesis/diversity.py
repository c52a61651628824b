"""`suite stats`: diversity statistics of the prompts in suites."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tiif_ray.errors import InputError
from tiif_ray.suites.loader import load_suite
from tiif_ray.suites.suite import Prompt, Suite
from tiif_ray.suites.vqascore import VQASCORE_NOTE
from tiif_ray.synthesis.encoders import Encoder

log = logging.getLogger(__name__)

MAX_PROMPTS = 200_000
TOKEN_LIMIT = 77
_CLOSEST_PAIR_COUNT = 10
_MAX_PROJECTED_PROMPTS = 3000
_BLOCK_SIZE = 1 << 25  # Cosines per block: 128 MiB.


@dataclass(frozen=True)
class SuiteStatistics:
    metrics: dict[str, Any]
    texts: list[str]
    vectors: np.ndarray


@dataclass(frozen=True)
class DiversityStatistics:
    suites: dict[str, SuiteStatistics]
    method: dict[str, Any]

    @property
    def document(self) -> dict[str, Any]:
        return {**self.method, "suites": {name: s.metrics for name, s in self.suites.items()}}

    def compute_projection(self) -> dict[str, list[tuple[float, float, str]]]:
        """Embed a seeded sample of every suite's prompts in one t-SNE projection."""
        from sklearn.manifold import TSNE

        rng, sample_size = np.random.default_rng(0), _MAX_PROJECTED_PROMPTS // len(self.suites) or 1
        rows = {
            name: rng.permutation(len(s.texts))[:sample_size] for name, s in self.suites.items()
        }
        vectors = np.concatenate(
            [self.suites[name].vectors[indices] for name, indices in rows.items()]
        )
        if len(np.unique(vectors, axis=0)) < 4:
            return {}
        tsne = TSNE(perplexity=min(30, (len(vectors) - 1) / 3), random_state=0)
        coordinates = iter(tsne.fit_transform(vectors).astype(float).round(2).tolist())
        return {
            name: [(*next(coordinates), self.suites[name].texts[row][:160]) for row in indices]
            for name, indices in rows.items()
        }


def compute_diversity_statistics(
    references: Sequence[str], encoder: str, length: str, similarity: float
) -> DiversityStatistics:
    suites = {reference: load_suite(reference) for reference in references}
    names = Counter(suite.name for suite in suites.values())
    prompt_texts = {
        suite.name if names[suite.name] == 1 else reference: _get_prompt_texts(
            reference, suite, length
        )
        for reference, suite in suites.items()
    }
    model = Encoder(encoder)
    statistics = {
        name: _compute_suite_statistics(name, rows, model, similarity)
        for name, rows in prompt_texts.items()
    }
    return DiversityStatistics(
        statistics, {"encoder": encoder, "length": length, "similarity": similarity}
    )


def find_nearest_neighbors(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each unit vector's nearest neighbor and their cosine, or -inf if there is none."""
    step = max(_BLOCK_SIZE // len(vectors), 1)
    neighbors, cosines = [], []
    for start in range(0, len(vectors), step):
        block = vectors[start : start + step] @ vectors.T
        np.fill_diagonal(block[:, start:], -np.inf)
        neighbors.append(block.argmax(axis=1))
        cosines.append(block[np.arange(len(block)), neighbors[-1]])
    return np.concatenate(neighbors), np.concatenate(cosines)


def _get_prompt_texts(reference: str, suite: Suite, length: str) -> list[tuple[Prompt, str]]:
    if len(suite.prompts) > MAX_PROMPTS:
        raise InputError(f"{reference}: more than the limit of {MAX_PROMPTS:,} prompts.")
    if len(suite.lengths) == 1 and length == "short":
        length = suite.lengths[0]
    if length not in suite.lengths:
        raise InputError(
            f"{reference}: has no {length} prompts. Give --length {' or '.join(suite.lengths)}."
        )
    prompts = suite.prompts
    if VQASCORE_NOTE in suite.notes:  # The loader's default question is not the suite's own.
        prompts = tuple(replace(prompt, questions=()) for prompt in prompts)
    return [(prompt, prompt.texts[length]) for prompt in prompts if length in prompt.texts]


def _compute_suite_statistics(
    name: str, rows: Sequence[tuple[Prompt, str]], encoder: Encoder, similarity: float
) -> SuiteStatistics:
    log.info("Encoding the %s prompts of %s", f"{len(rows):,}", name)
    texts = [text for _, text in rows]
    vectors = encoder.embed(texts)
    neighbors, cosines = find_nearest_neighbors(vectors)
    ranked = np.argsort(-cosines, kind="stable")[: 2 * _CLOSEST_PAIR_COUNT]
    pairs = {tuple(sorted((row, neighbors[row]))): cosines[row] for row in ranked if len(texts) > 1}
    word_counts = np.array([len(text.split()) for text in texts])
    answers = [question.expected for prompt, _ in rows for question in prompt.questions]
    quantiles = np.quantile(word_counts, [0, 0.1, 0.5, 0.9, 1]).tolist()
    metrics = {
        "prompts": len(texts),
        "unique": float(np.mean(cosines <= similarity)),
        "words": {
            "mean": float(word_counts.mean()),
            **dict(zip(("min", "p10", "median", "p90", "max"), quantiles, strict=True)),
            "counts": dict(sorted(Counter(word_counts.tolist()).items())),
        },
        "beyond_77_tokens": float(np.mean(encoder.count_tokens(texts) > TOKEN_LIMIT)),
        "questions": len(answers),
        "yes": float(np.mean(answers)) if answers else None,
        "closest": [
            {"cosine": round(float(cosine), 4), "prompts": [texts[row] for row in pair]}
            for pair, cosine in list(pairs.items())[:_CLOSEST_PAIR_COUNT]
        ],
    }
    return SuiteStatistics(metrics, texts, vectors)
