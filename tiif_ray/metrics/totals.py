"""The sufficient statistics of one model's score: a numerator and a denominator for each cell."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tiif_ray.metrics.answers import Answers
from tiif_ray.metrics.rules import RULES
from tiif_ray.metrics.suite_index import SuiteIndex


def safe_divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide, with NaN where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


@dataclass(frozen=True)
class ScoreTotals:
    """Cell arrays. A prompt's samples are summed, so the bootstrap resamples them together."""

    numerator: np.ndarray
    denominator: np.ndarray
    missing: np.ndarray
    """Whether any item of the cell has no verdicts. Every score that includes the cell is NaN."""

    @property
    def cell_mask(self) -> np.ndarray:
        """The cells that the model's scores are defined over."""
        return (self.denominator > 0) | self.missing

    def ignore_missing(self) -> Self:
        """Return totals whose scores average the existing verdicts."""
        return replace(self, missing=np.zeros_like(self.missing))


def compute_item_scores(index: SuiteIndex, answers: Answers) -> np.ndarray:
    """Return each item's score under the suite's rule: 0 for a refusal, NaN without verdicts."""
    return np.where(answers.resolved, RULES[index.suite.rule].score_items(index, answers), np.nan)


def compute_totals(index: SuiteIndex, item_scores: np.ndarray) -> ScoreTotals:
    """Sum `item_scores` by cell. NaN marks a missing score."""
    counts = index.question_counts
    weights = counts if RULES[index.suite.rule].weighted_by_questions else counts > 0
    is_missing = np.isnan(item_scores)
    return ScoreTotals(
        numerator=index.sum_by_cell(np.where(is_missing, 0, item_scores * weights)),
        denominator=index.sum_by_cell(~is_missing * weights),
        missing=index.cell_mask & (index.sum_by_cell(is_missing) > 0),
    )


def compute_cell_shares(index: SuiteIndex) -> np.ndarray:
    """Return each cell's weight in its type's score, for a model with no missing verdicts."""
    denominators = compute_totals(index, np.ones(len(index.item_cell))).denominator
    type_denominators = index.sum_by_type(denominators)[index.prompt_type]
    return np.nan_to_num(safe_divide(denominators, type_denominators))
