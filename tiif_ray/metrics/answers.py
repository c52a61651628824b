"""Convert one model's item results from Arrow columns to per-question arrays."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tiif_ray.metrics.suite_index import SuiteIndex


@dataclass(frozen=True)
class Answers:
    """`judged` and `refused` have an element for each item, the others for each question."""

    judged: np.ndarray
    refused: np.ndarray
    yes: np.ndarray
    correct: np.ndarray
    p_correct: np.ndarray
    """The probability of the expected answer: 0 for a refusal, NaN if the judge gave none."""
    mass: np.ndarray
    """The judge's total probability of yes and no."""

    @property
    def resolved(self) -> np.ndarray:
        """For each item, whether it has a score."""
        return self.judged | self.refused


def to_numpy(values: pa.Array) -> np.ndarray:
    """Convert an array without nulls. `Array.to_numpy` imports pandas, which takes 0.5 s."""
    return np.from_dlpack(values.cast(pa.float64())) if len(values) else np.zeros(0)


def get_valid_mask(column: pa.ChunkedArray) -> np.ndarray:
    """Return whether each row of `column` is non-null."""
    if column.null_count in (0, len(column)):
        return np.full(len(column), not column.null_count)
    return to_numpy(column.is_valid().combine_chunks()) > 0


def read_answers(index: SuiteIndex, item_results: pa.Table) -> Answers:
    refused = get_valid_mask(item_results["refusal"])
    judged = get_valid_mask(item_results["answers"]) & ~refused
    columns = (_flatten_column(index, item_results, name) for name in ("answers", "p_yes", "mass"))
    return create_answers(index, judged, refused, *columns)


def create_answers(
    index: SuiteIndex,
    judged: np.ndarray,
    refused: np.ndarray,
    answers: np.ndarray,
    p_yes: np.ndarray,
    mass: np.ndarray,
) -> Answers:
    """`answers` (1 for yes), `p_yes` and `mass` are NaN for a question without that value."""
    has_verdict = judged[index.question_item]
    yes = (answers == 1) & has_verdict
    p_correct = np.where(index.expected, p_yes, 1 - p_yes)
    p_correct[refused[index.question_item]] = 0
    return Answers(judged, refused, yes, (yes == index.expected) & has_verdict, p_correct, mass)


def _flatten_column(index: SuiteIndex, item_results: pa.Table, name: str) -> np.ndarray:
    """Return a list column's value for each question, NaN where the item's list is null."""
    is_valid, lists = get_valid_mask(item_results[name]), item_results[name].combine_chunks()
    list_lengths = to_numpy(lists.value_lengths().drop_null())
    if not np.array_equal(list_lengths, index.question_counts[is_valid]):
        raise ValueError(f"Column {name!r} has a list whose length is not its question count.")
    if is_valid.all():
        return to_numpy(lists.flatten())
    values = np.full(len(index.expected), np.nan)
    values[is_valid[index.question_item]] = to_numpy(lists.flatten())
    return values
