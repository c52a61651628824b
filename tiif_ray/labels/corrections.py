"""Correct a judge's verdicts by a label CSV."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from tiif_ray.labels.reader import Labels, read_labels
from tiif_ray.metrics.suite_results import ModelInfo, SuiteResults
from tiif_ray.suites.items import Items

CORRECTED_METHOD = "labels"
"""The `method` of an item that has at least one corrected answer."""

_Corrections = dict[int, dict[str, Any]]
"""The replacement column values, by item row."""


def apply_labels(suites: Sequence[SuiteResults], path: Path) -> list[SuiteResults]:
    """Return copies of `suites` in which the labels in `path` replace the answers that differ.

    `ModelInfo.corrected` counts the replaced answers. Nothing is written.
    """
    return [
        _correct_suite(suite, labels, path.name) if labels else suite
        for suite, labels in zip(suites, read_labels(path, suites), strict=True)
    ]


def _correct_suite(suite: SuiteResults, labels: dict[str, Labels], file_name: str) -> SuiteResults:
    corrections: dict[str, _Corrections] = {}
    models, corrected_total, skipped_total = [], 0, 0
    for model in suite.models:
        if model.name in labels:
            corrections[model.name], corrected_count, skipped_count = _find_corrections(
                suite.items, suite.read_item_results(model), labels[model.name]
            )
            corrected_total += corrected_count
            skipped_total += skipped_count
            model = replace(model, corrected=corrected_count)
        models.append(model)
    original_models = {model.name: model for model in suite.models}

    def read_outcomes(model: ModelInfo) -> pa.Table:
        table = suite.read_item_results(original_models[model.name])
        if not (rows := corrections.get(model.name)):
            return table
        for column in ("answers", "p_yes", "mass", "method"):
            values = table[column].to_pylist()
            for row_index, row in rows.items():
                values[row_index] = row[column]
            array = pa.array(values, table.schema.field(column).type)
            table = table.set_column(table.column_names.index(column), column, array)
        return table

    label_count = sum(map(len, labels.values()))
    note = f"The {label_count:,} labels in {file_name} corrected {corrected_total:,} answers."
    if skipped_total:
        note += f" {skipped_total:,} were skipped: the image is refused, missing or half labelled."
    notes = [*suite.notes, note]
    return replace(
        suite, models=models, read_item_results=read_outcomes, read_totals=None, notes=notes
    )


def _find_corrections(
    items: Items, outcomes: pa.Table, labels: Labels
) -> tuple[_Corrections, int, int]:
    """Return the corrected rows, and the counts of changed answers and of unusable labels."""
    labels_by_row: dict[int, dict[int, bool]] = defaultdict(dict)
    for (row_index, position), label in labels.items():
        labels_by_row[row_index][position] = label
    corrections, corrected_count, skipped_count = {}, 0, 0
    rows = outcomes.take(list(labels_by_row)).to_pylist()
    for (row_index, row_labels), row in zip(labels_by_row.items(), rows, strict=True):
        question_count = len(items.rows[row_index].prompt.questions)
        # Labels replace a missing verdict only if they answer every question about a stored image.
        if row["answers"] is None and row["image"] and len(row_labels) == question_count:
            row |= {column: [None] * question_count for column in ("answers", "p_yes", "mass")}
        if row["answers"] is None or row["refusal"] is not None:
            skipped_count += len(row_labels)
            continue
        for position, label in row_labels.items():
            if row["answers"][position] != label:
                for column, value in (("answers", label), ("p_yes", float(label)), ("mass", 1.0)):
                    if row[column] is not None:
                        row[column][position] = value
                corrections[row_index] = row | {"method": CORRECTED_METHOD}
                corrected_count += 1
    return corrections, corrected_count, skipped_count
