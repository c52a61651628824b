"""Reduce one model's item results to totals that can be cached.

Totals depend only on the arguments of `compute_model_totals`. All statistics are derived from them.
"""

import json
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tiif_ray.metrics.answers import Answers, get_valid_mask, read_answers, to_numpy
from tiif_ray.metrics.rules import compute_question_mean
from tiif_ray.metrics.schema import ByLength, MissingResults, TruncationCounts, VerdictCounts
from tiif_ray.metrics.serialization import map_by_length, to_document
from tiif_ray.metrics.suite_index import SuiteIndex
from tiif_ray.metrics.suite_results import get_rating_column
from tiif_ray.metrics.totals import ScoreTotals, compute_item_scores, compute_totals

MAX_LISTED_ITEMS = 200

type MeanTotals = list[list[float]]
"""Three rows with a column for each length: the sum, the item count and the expected count."""


@dataclass(frozen=True, kw_only=True)
class ModelTotals:
    scores: ScoreTotals
    soft_sums: list[list[float]] | None
    """Types × lengths: soft-score numerators. None unless every verdict has a probability."""
    ocr: dict[str, MeanTotals]
    scorers: dict[str, MeanTotals]
    images: int
    refusals: int
    truncated: TruncationCounts
    missing: MissingResults
    verdicts: VerdictCounts
    tokens: dict[str, int]

    @property
    def complete(self) -> bool:
        return not self.missing.items

    def to_bytes(self) -> bytes:
        """Return a line of JSON followed by the cell arrays, compressed."""
        cells = np.array([self.scores.numerator, self.scores.denominator, self.scores.missing])
        header = json.dumps(to_document(vars(self) | {"scores": cells.shape}))
        return zlib.compress(f"{header}\n".encode() + cells.astype("<f8").tobytes(), 1)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        header, _, body = zlib.decompress(data).partition(b"\n")
        values = json.loads(header)
        numerator, denominator, missing = np.frombuffer(body, "<f8").reshape(values["scores"])
        values.update(
            scores=ScoreTotals(numerator, denominator, missing > 0),
            truncated=TruncationCounts(**values["truncated"]),
            missing=MissingResults(**values["missing"]),
            verdicts=VerdictCounts(**values["verdicts"]),
        )
        return cls(**values)


def compute_model_totals(
    index: SuiteIndex,
    item_results: pa.Table,
    *,
    read_ocr: bool,
    scorers: Iterable[str],
    judged: bool = True,
) -> ModelTotals:
    """`read_ocr`, `scorers` and `judged` state which results each item is expected to have."""
    answers = read_answers(index, item_results)
    needs_verdicts = (index.question_counts > 0) & judged
    needs_ocr = index.has_targets & read_ocr
    gned, recall = compute_ocr_metrics(index, item_results, needs_ocr)
    ratings = {name: read_ratings(item_results[get_rating_column(name)]) for name in scorers}
    is_rated = ~np.isnan(list(ratings.values())).reshape(len(ratings), len(gned))
    is_evaluated = ~np.isnan(gned) | is_rated.any(0)
    has_verdict = answers.judged[index.question_item]
    return ModelTotals(
        scores=compute_totals(index, compute_item_scores(index, answers)),
        soft_sums=_sum_soft_scores(index, answers),
        ocr={
            "gned": _sum_by_length(index, gned, needs_ocr),
            "recall": _sum_by_length(index, recall, needs_ocr),
        },
        scorers={
            name: _sum_by_length(index, values, ~answers.refused)
            for name, values in ratings.items()
        },
        images=int((answers.resolved | is_evaluated & ~needs_verdicts).sum()),
        refusals=int(answers.refused.sum()),
        truncated=_count_truncations(index, item_results["truncated"].combine_chunks()),
        missing=_summarize_missing(
            index,
            item_results["failure"],
            verdicts=needs_verdicts & ~answers.resolved,
            ocr=needs_ocr & np.isnan(gned),
            ratings=~is_rated.all(0) & ~answers.refused,
        ),
        verdicts=VerdictCounts(
            count=int(has_verdict.sum()),
            yes=int(answers.yes.sum()),
            without_probability=int((has_verdict & np.isnan(answers.p_correct)).sum()),
            off_topic=int((answers.mass < 0.5).sum()),
        ),
        tokens={
            name: pc.sum(item_results[f"{name}_tokens"]).as_py() or 0
            for name in ("input", "cached", "output")
        },
    )


def compute_ocr_metrics(
    index: SuiteIndex, item_results: pa.Table, item_mask: np.ndarray
) -> np.ndarray:
    """Return GNED and recall of the items in `item_mask`, NaN for those without an OCR result.

    A refusal counts as an image without text.
    """
    metrics = np.full((2, len(item_mask)), np.nan)
    has_result = get_valid_mask(item_results["lines"]) | get_valid_mask(item_results["refusal"])
    if rows := np.flatnonzero(item_mask & has_result).tolist():
        # scipy.optimize takes 0.5 s to import.
        from tiif_ray.metrics.ocr_metrics import compute_text_scores

        items, lines = index.items.rows, item_results["lines"].to_pylist()
        scores = [compute_text_scores(items[row].prompt.targets, lines[row] or ()) for row in rows]
        metrics[:, rows] = np.transpose(scores)
    return metrics


def _sum_soft_scores(index: SuiteIndex, answers: Answers) -> list[list[float]] | None:
    soft_scores = compute_question_mean(index, answers.p_correct)
    if not answers.judged.any() or np.isnan(soft_scores[answers.judged]).any():
        return None
    return index.sum_by_type(compute_totals(index, soft_scores).numerator).tolist()


def read_ratings(column: pa.ChunkedArray) -> np.ndarray:
    """Return a scorer's value for each item, NaN if it is missing or not finite."""
    values = np.full(len(column), np.nan)
    values[get_valid_mask(column)] = to_numpy(column.combine_chunks().drop_null())
    return np.where(np.isfinite(values), values, np.nan)


def _sum_by_length(index: SuiteIndex, values: np.ndarray, item_mask: np.ndarray) -> MeanTotals:
    if not item_mask.any():
        return [[0.0] * len(index.lengths)] * 3
    has_value = item_mask & ~np.isnan(values)
    columns = np.where(has_value, values, 0), has_value, item_mask
    return [index.sum_by_cell(column).sum(0).tolist() for column in columns]


def _count_truncations(index: SuiteIndex, encoder_lists: pa.ListArray) -> TruncationCounts:
    def count_prompts(rows: np.ndarray) -> ByLength[int]:
        is_truncated = index.sum_by_cell(np.bincount(rows, minlength=len(encoder_lists))) > 0
        return map_by_length(index, is_truncated.sum(0).tolist())

    rows = to_numpy(pc.list_parent_indices(encoder_lists)).astype(int)
    encoders = encoder_lists.flatten().dictionary_encode()
    codes, names = to_numpy(encoders.indices), encoders.dictionary.to_pylist()
    return TruncationCounts(
        prompts=count_prompts(rows),
        encoders={name: count_prompts(rows[codes == names.index(name)]) for name in sorted(names)},
    )


def _summarize_missing(
    index: SuiteIndex,
    errors: pa.ChunkedArray,
    *,
    verdicts: np.ndarray,
    ocr: np.ndarray,
    ratings: np.ndarray,
) -> MissingResults:
    """Each mask marks the items that are missing that result."""
    rows = np.flatnonzero(verdicts | ocr | ratings)
    failed_rows = rows[get_valid_mask(errors)[rows]].tolist()
    type_counts = index.sum_by_type(index.sum_by_cell(verdicts)).astype(int).tolist()
    return MissingResults(
        verdicts=int(verdicts.sum()),
        ocr=int(ocr.sum()),
        ratings=int(ratings.sum()),
        types={
            name: map_by_length(index, counts)
            for name, counts in zip(index.types, type_counts, strict=True)
            if any(counts)
        },
        items=[str(index.items.rows[row]) for row in rows[:MAX_LISTED_ITEMS].tolist()],
        failed=len(failed_rows),
        failures={
            str(index.items.rows[row]): errors[row].as_py()
            for row in failed_rows[:MAX_LISTED_ITEMS]
        },
    )
