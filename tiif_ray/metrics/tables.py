"""Scores, verdicts and images as Arrow tables, in long form."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from tiif_ray.metrics.answers import read_answers
from tiif_ray.metrics.model_totals import compute_ocr_metrics
from tiif_ray.metrics.serialization import Document
from tiif_ray.metrics.suite_index import SuiteIndex
from tiif_ray.metrics.suite_results import ModelInfo, SuiteResults
from tiif_ray.metrics.totals import compute_item_scores
from tiif_ray.utils.redaction import redact_secrets

_MARKERS = ("partial", "rewritten", "dropped", "corrected", "unranked")
SCORE_SCHEMA = pa.schema(
    {
        **dict.fromkeys(("suite", "judge", "model"), pa.string()),
        "step": pa.int64(),
        **dict.fromkeys(("level", "name", "length"), pa.string()),
        **dict.fromkeys(("score", "low", "high"), pa.float64()),
        **dict.fromkeys(_MARKERS, pa.bool_()),
    }
)
_PER_QUESTION = ["answers", "p_yes", "mass"]
_LEVELS = {
    "groups": "group",
    "dimensions": "dimension",
    "types": "type",
    "skills": "skill",
    "ocr": "ocr",
    "scorers": "scorer",
}


def iterate_metrics(model: Document) -> Iterator[tuple[str, str, str, float | None, list | None]]:
    """Yield the level, name, length, value and interval of each of a model's metrics."""
    for length, value in model["overall"].items():
        yield "overall", "overall", length, value, model["intervals"]["overall"][length]
    for length, value in (model["soft"] or {}).get("overall", {}).items():
        yield "soft", "overall", length, value, None
    for key, level in _LEVELS.items():
        for name, values in model.get(key, {}).items():
            intervals = model["intervals"].get(key, {}).get(name, {})
            for length, value in values.items():
                yield level, name, length, value, intervals.get(length)


def build_score_table(suites: Iterable[Document]) -> pa.Table:
    rows = [
        (
            *(scores["suite"], scores["judge"], name, model["step"]),
            *(*metric, *(interval or (None, None))),
            *(bool(model[marker]) for marker in _MARKERS),
        )
        for scores in suites
        for name, model in scores["models"].items()
        for *metric, interval in iterate_metrics(model)
        if metric[0] != "ocr" or scores["ocr"]
    ]
    return (
        pa.table(list(zip(*rows, strict=True)), schema=SCORE_SCHEMA)
        if rows
        else SCORE_SCHEMA.empty_table()
    )


class TableBuilder:
    """Builds the tables of one model at a time. Columns that all models share are built once."""

    def __init__(self, suite: SuiteResults) -> None:
        self._suite = suite
        self._index = index = SuiteIndex(suite.items)
        rows = suite.items.rows
        self._items = pa.table(
            {
                "type": [item.prompt.type for item in rows],
                "length": [item.length for item in rows],
                "index": [item.prompt.index for item in rows],
                "sample": [item.sample for item in rows],
                "prompt": [item.text for item in rows],
                "seed": suite.items.seeds,
            }
        )
        texts = pa.array([question.text for question in index.questions], pa.string())
        self._questions = (
            self._items.drop_columns(["prompt", "seed"])
            .take(index.question_item)
            .append_column("position", [index.question_position])
            .append_column("question", texts.take(index.question_source))
            .append_column("expected", _to_answer_array(index.expected))
        )
        self._question_inputs = self._items.select(["prompt", "seed"]).take(index.question_item)

    def build_verdicts_table(self, model: ModelInfo) -> pa.Table:
        """Return a row for each verdict, and for each question about a refused prompt."""
        index = self._index
        outcomes = self._suite.read_item_results(model)
        answers = read_answers(index, outcomes)
        refused = answers.refused[index.question_item]
        p_yes = np.where(index.expected, answers.p_correct, 1 - answers.p_correct)
        table = self._build_table(
            model,
            self._questions,
            answer=_to_answer_array(answers.yes, missing_mask=refused),
            correct=answers.correct,
            p_yes=_to_float_array(np.where(refused, np.nan, p_yes).astype(np.float32)),
            refused=refused,
            prompt=self._question_inputs["prompt"],
            seed=self._question_inputs["seed"],
            image=outcomes["image"].take(index.question_item),
            location=self._get_locations(model, outcomes).take(index.question_item),
        )
        # Filtering copies every column, including the prompts that models otherwise share.
        has_verdict = answers.resolved[index.question_item]
        return table if has_verdict.all() else table.filter(has_verdict)

    def build_images_table(self, model: ModelInfo) -> pa.Table:
        """Return a row for each item of the suite, whether or not its image was generated."""
        index, suite = self._index, self._suite
        outcomes = suite.read_item_results(model)
        gned, recall = compute_ocr_metrics(index, outcomes, index.has_targets & bool(suite.ocr))
        columns = {
            name: outcomes[name] for name in outcomes.drop_columns(_PER_QUESTION).column_names
        }
        columns["failure"] = pa.array(redact_secrets(columns["failure"].to_pylist()), pa.string())
        return self._build_table(
            model,
            self._items,
            score=_to_float_array(compute_item_scores(index, read_answers(index, outcomes))),
            gned=_to_float_array(gned),
            recall=_to_float_array(recall),
            location=self._get_locations(model, outcomes),
            **columns,
        )

    def _get_locations(self, model: ModelInfo, outcomes: pa.Table) -> pa.Array:
        return self._suite.get_image_locations(model, outcomes["image"].combine_chunks())

    def _build_table(
        self, model: ModelInfo, shared_columns: pa.Table, **model_columns: object
    ) -> pa.Table:
        suite = self._suite
        labels = {"suite": suite.items.suite.name, "judge": suite.judge, "model": model.name}
        return pa.table(
            {
                name: pa.repeat(pa.scalar(label, pa.string()), len(shared_columns))
                for name, label in labels.items()
            }
            | {name: shared_columns[name] for name in shared_columns.column_names}
            | model_columns
        )


def _to_answer_array(yes: np.ndarray, missing_mask: np.ndarray | None = None) -> pa.Array:
    return pa.array(["no", "yes"]).take(pa.array(yes.astype(np.int8), mask=missing_mask))


def _to_float_array(values: np.ndarray) -> pa.Array:
    return pa.array(values, mask=np.isnan(values))
