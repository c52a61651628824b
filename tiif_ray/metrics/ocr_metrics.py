"""GNED and recall: how well the words recognised by OCR match a prompt's target words."""

from collections.abc import Iterable

import numpy as np
from rapidfuzz.distance import Levenshtein
from rapidfuzz.process import cdist
from scipy.optimize import linear_sum_assignment

RECALL_DISTANCE = 0.3


def gned(targets: Iterable[str], ocr_lines: Iterable[str]) -> float:
    """Global normalised edit distance: 0 for exactly the target words, 1 for none of them."""
    return compute_text_scores(targets, ocr_lines)[0]


def ocr_recall(targets: Iterable[str], ocr_lines: Iterable[str]) -> float:
    """The share of target words that were read, allowing for small misspellings."""
    return compute_text_scores(targets, ocr_lines)[1]


def compute_text_scores(targets: Iterable[str], ocr_lines: Iterable[str]) -> tuple[float, float]:
    """Return GNED and recall, which share their edit distances."""
    expected, recognized = _split_words(targets), _split_words(ocr_lines)
    if not expected or not recognized:
        return float(bool(expected or recognized)), float(not expected)
    costs = cdist(expected, recognized, scorer=Levenshtein.normalized_distance, dtype=np.float64)
    cost = costs[linear_sum_assignment(costs)].sum() + abs(len(expected) - len(recognized))
    matched_words: set[int] = set()
    last_matched_target = -1
    for target, word in np.argwhere(costs <= RECALL_DISTANCE).tolist():
        if target != last_matched_target and word not in matched_words:
            matched_words.add(word)
            last_matched_target = target
    return float(cost) / max(costs.shape), len(matched_words) / len(expected)


def _split_words(lines: Iterable[str]) -> list[str]:
    # Joining a bare string would split it into letters, and give a plausible wrong score.
    return (lines if isinstance(lines, str) else " ".join(lines)).lower().split()
