"""Export the directories that the official scripts write and read."""

import logging
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import orjson

from tiif_ray.interop.official import ocr
from tiif_ray.interop.official.manifest import Unjudged, dump_manifest
from tiif_ray.interop.official.reader import MANIFEST, VERDICTS
from tiif_ray.interop.official.verdicts import (
    EXTRAS,
    format_file_name,
    format_file_stem,
    get_item_key,
)
from tiif_ray.metrics.answers import read_answers
from tiif_ray.metrics.suite_index import SuiteIndex
from tiif_ray.metrics.suite_results import ModelInfo, SuiteResults
from tiif_ray.metrics.totals import safe_divide
from tiif_ray.report.exports import common
from tiif_ray.report.output_paths import create_directory_names
from tiif_ray.results import Results
from tiif_ray.suites.items import Item
from tiif_ray.utils.redaction import redact_secrets

log = logging.getLogger(__name__)

IMAGE_DIRECTORY = "output"
_ANSWER_TEXTS = ("no", "yes")
_OCR_COLUMNS = {"lines", "refusal"}


def export_official(results: Results, directory: Path) -> list[str]:
    roots = [directory]
    if len(results.suite_scorers) > 1:
        names = create_directory_names(results.suite_scorers)
        roots = [directory / f"{suite_number}-{name}" for suite_number, name in enumerate(names, 1)]
    common.validate_directories_empty(
        r / part for r in roots for part in (IMAGE_DIRECTORY, VERDICTS, ocr.DIRECTORY)
    )
    problems = common.describe_incomplete_models(results)
    for root, scorer in zip(roots, results.suite_scorers.values(), strict=True):
        suite, index = scorer.results, scorer.index
        names = create_directory_names(model.name for model in suite.models)
        models = dict(zip(names, suite.models, strict=True))
        items_without_verdicts, counts = {}, {}
        for name, model in models.items():
            items_without_verdicts[name], counts[name], missing_images = _write_model(
                suite, index, model, root, name
            )
            problems += common.describe_missing_images(model.name, missing_images)
        # Without verdicts the export is only images, ready for the official judge.
        if any(total.any() for _, total in counts.values()):
            type_scores = {n: scorer.document["models"][m.name]["types"] for n, m in models.items()}
            _write_summary(root / VERDICTS / "result_summary.xlsx", index, counts, type_scores)
            common.write_file(
                root / VERDICTS / MANIFEST,
                _dump_redacted_manifest(suite, models, items_without_verdicts),
            )
            if not all(model["complete"] for model in scorer.document["models"].values()):
                log.warning(
                    "The official scripts will silently average over the available verdicts."
                )
    return problems


def _dump_redacted_manifest(
    suite: SuiteResults, models: dict[str, ModelInfo], items_without_verdicts: dict[str, Unjudged]
) -> bytes:
    redacted_models = {
        name: ModelInfo.from_json(redact_secrets(model.to_json())) for name, model in models.items()
    }
    suite = replace(suite, judge=redact_secrets(suite.judge), notes=redact_secrets(suite.notes))
    return dump_manifest(suite, redacted_models, items_without_verdicts)


def _write_model(
    suite: SuiteResults, index: SuiteIndex, model: ModelInfo, root: Path, name: str
) -> tuple[Unjudged, np.ndarray, list[str]]:
    """Return the results without a verdict file, the counts by type, and the missing images."""
    outcomes = suite.read_item_results(model)
    items_without_verdicts, missing_images = {}, []
    ocr_results: dict[int, dict[str, Any]] = {}
    images = common.read_stored_images(suite, outcomes["image"].to_pylist())
    for item, row, image in zip(suite.items.rows, outcomes.to_pylist(), images, strict=True):
        key = get_item_key(item)
        outcome = {column: value for column, value in row.items() if value is not None}
        if "failure" in outcome:
            outcome["failure"] = redact_secrets(outcome["failure"])
        image_name = f"{format_file_stem(key)}.png"
        if image:
            image_name = format_file_stem(key) + Path(image.id).suffix
            path = root / IMAGE_DIRECTORY / item.prompt.type / name / f"{item.length}_description"
            common.write_file(path / image_name, image.data)
        elif row["image"] and suite.read_image:
            missing_images.append(str(item))
        if "answers" in outcome or "refusal" in outcome:
            common.write_file(
                root / VERDICTS / name / format_file_name(key), _serialize_verdicts(item, outcome)
            )
        elif outcome:
            items_without_verdicts[format_file_name(key)] = outcome
        if suite.ocr and key[0] == "text" and not item.sample and outcome.keys() & _OCR_COLUMNS:
            entry = {"image_name": image_name, "text": " ".join(item.prompt.targets).split()}
            # Boxes and confidences are not stored, and the official script reads neither.
            ocr_results.setdefault(key[2], entry)[ocr.get_results_key(item.length)] = [
                [None, [line, None]] for line in outcome.get("lines", ())
            ]
    if ocr_results:
        path = root / ocr.DIRECTORY / f"{ocr.PREFIX}{name}.json"
        common.write_file(
            path, orjson.dumps(list(ocr_results.values()), option=orjson.OPT_INDENT_2)
        )
    answers = read_answers(index, outcomes)
    counts = index.sum_by_item(answers.correct), answers.resolved * index.question_counts
    return (
        items_without_verdicts,
        np.array([index.sum_by_type(index.sum_by_cell(c)) for c in counts], int),
        missing_images,
    )


def _serialize_verdicts(item: Item, outcome: dict[str, Any]) -> bytes:
    questions = item.prompt.questions
    # A refusal gets every answer wrong, which is how the official scripts can count it.
    answers = outcome.get("answers") or [not question.expected for question in questions]
    content = {
        "attribute": item.prompt.type,
        "desc": f"{item.length}_description",
        "jsonl_file": f"{item.prompt.type}_eval_prompts.jsonl",
        "line_idx": item.prompt.index,
        "questions": [question.text for question in questions],
        "gt_answers": [_ANSWER_TEXTS[question.expected] for question in questions],
        "model_pred": [_ANSWER_TEXTS[answer] for answer in answers],
        "model_output": outcome.get("reply")
        or "\n".join(_ANSWER_TEXTS[answer] for answer in answers),
        EXTRAS: {name: value for name, value in outcome.items() if name != "answers"},
    }
    return orjson.dumps(content, option=orjson.OPT_INDENT_2)


def _write_summary(
    path: Path, index: SuiteIndex, counts: dict[str, np.ndarray], scores: dict[str, Any]
) -> None:
    """Write pandas' layout for two header rows. A type without a score has an empty cell."""
    from openpyxl import Workbook

    cells = [(prompt_type, length) for prompt_type in index.types for length in index.lengths]
    sheets: dict[str, list[list]] = {"Accuracy": [], "Total_Questions": [], "Correct_Answers": []}
    for name, (correct, total) in counts.items():
        fractions = zip(cells, safe_divide(correct, total).ravel().tolist(), strict=True)
        accuracy = [None if scores[name][t][n] is None else round(s, 4) for (t, n), s in fractions]
        available = [fraction for fraction in accuracy if fraction is not None]
        mean = (
            round(fmean(available), 4)
            if len(available) == np.count_nonzero(index.sum_by_type(index.cell_mask))
            else None
        )
        sheets["Accuracy"].append([name, *accuracy, mean])
        sheets["Total_Questions"].append([name, *total.ravel().tolist()])
        sheets["Correct_Answers"].append([name, *correct.ravel().tolist()])
    workbook = Workbook()
    workbook.remove(workbook.worksheets[0])
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        columns = [("Attribute", "Type"), *cells, *[("Mean_Accuracy", "")] * (title == "Accuracy")]
        for row in (*zip(*columns, strict=True), [None], *rows):
            sheet.append(row)
        for cell in (cell for row in sheet.iter_rows() for cell in row if cell.data_type == "f"):
            cell.data_type = "s"  # A type's name may start with "=".
    workbook.save(path)
