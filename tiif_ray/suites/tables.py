"""Suites from plain prompt lists and spreadsheets: `.txt`, `.csv` and `.tsv`."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import orjson

from tiif_ray.errors import InputError
from tiif_ray.suites.jsonl import build_suite
from tiif_ray.suites.suite import Suite
from tiif_ray.utils.text_io import CODE_FENCE, ErrorHandler, iterate_table_rows, iterate_text_lines

PROMPT_COLUMNS = ("prompt", "prompts", "short", "short_description", "text", "caption")
_LONG_COLUMNS = ("long", "long_description")
_COLUMNS_BY_KEY = {"short": PROMPT_COLUMNS, "long": _LONG_COLUMNS, "type": ("type", "category")}
_QUESTION_COLUMN = re.compile(r"questions?(_?\d+)?")
_LIST_SEPARATOR = re.compile(r"\s*(?:\n|\||(?<=\?)\s*;)\s*")


def parse_prompt_list(data: bytes, source: str, on_error: ErrorHandler) -> Suite:
    """Parse one prompt on each line. A spreadsheet's `prompt` header is skipped."""
    lines = [
        line for line in iterate_text_lines(data, source) if not line[1].startswith(CODE_FENCE)
    ]
    if lines and lines[0][1].lower() in ("prompt", "prompts"):
        del lines[0]
    elif lines and "\t" in lines[0][1] and "prompt" in lines[0][1].lower().split("\t"):
        return parse_prompt_table(data, source, on_error)  # Excel saves TSV as .txt.
    rows = ((f"{source}: line {number}", {"short": _clean_text(text)}) for number, text in lines)
    return build_suite(rows, source, on_error)


def parse_prompt_table(data: bytes, source: str, on_error: ErrorHandler) -> Suite:
    table = iterate_table_rows(data, source, PROMPT_COLUMNS + _LONG_COLUMNS)
    return build_suite(merge_question_rows(convert_table_rows(table)), source, on_error)


def get_cell(cells: Mapping[str, Any], columns: Iterable[str]) -> Any:
    """Return the value in the first of `columns` that the table has."""
    return next((cells[column] for column in columns if column in cells), None)


def convert_table_rows(
    table: Iterable[tuple[str, Mapping[str, Any]]],
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Convert table rows to rows of the native format. Other columns are ignored."""
    question_columns = None
    for location, cells in table:
        if question_columns is None:
            question_columns = _find_question_columns(location, cells)
        row = {
            key: _clean_text(get_cell(cells, columns)) for key, columns in _COLUMNS_BY_KEY.items()
        }
        if not (row["short"] or row["long"]):
            raise InputError(f"{location}: the prompt is blank. Fill it in, or remove the row.")
        # `Animals` and `animals.` are one type in a hand-typed column.
        row["type"] = unicodedata.normalize("NFKC", str(row["type"] or "")).lower().rstrip(".")
        row["targets"] = _split_cell(get_cell(cells, ("targets", "target")))
        row["questions"] = [
            question
            for column in question_columns
            for question in _parse_questions(location, cells, column)
        ]
        yield location, {key: value for key, value in row.items() if value}


def _clean_text(value: Any) -> Any:
    """Remove invisible differences in pasted text, which would change its tokens and its seed."""
    if not isinstance(value, str):
        return value
    return unicodedata.normalize("NFC", value).replace("\N{NO-BREAK SPACE}", " ").strip()


def _find_question_columns(location: str, columns: Iterable[str]) -> list[str]:
    """A misspelt column must not turn a suite with questions into one that uses the default."""
    if question_columns := list(filter(_QUESTION_COLUMN.fullmatch, columns)):
        return question_columns
    for column in columns:
        if difflib.get_close_matches(column, ["question", "questions"], cutoff=0.75) and (
            not column.endswith("id")
        ):
            raise InputError(f"{location}: unknown column {column!r}. Did you mean 'questions'?")
    return []


def _parse_questions(location: str, cells: Mapping[str, Any], column: str) -> list[Any]:
    questions = _split_cell(cells.get(column))
    suffix = column.removeprefix("questions").removeprefix("question")
    answers = get_cell(cells, (f"{name}{suffix}" for name in ("answer", "answers", "expected")))
    if not answers:
        return questions
    if not isinstance(answers, list):
        answers = [
            {"true": "yes", "false": "no"}.get(word, word)  # Spreadsheets write TRUE and FALSE.
            for word in re.findall(r"\w+", str(answers).lower())
        ]
    if len(answers) != len(questions):
        raise InputError(
            f"{location}: {column} has {len(questions)} questions for {len(answers)} answers. "
            "Separate questions with | or a line break, and give one answer for each."
        )
    return [
        {"text": text, "answer": answer} for text, answer in zip(questions, answers, strict=True)
    ]


def _split_cell(cell: Any) -> list[Any]:
    if isinstance(cell, list):
        return cell
    text = str(cell or "")
    if text.startswith("["):
        try:
            return list(orjson.loads(text))
        except orjson.JSONDecodeError:
            # pandas writes a list as its Python repr.
            if items := re.findall(r"""(?:^\[|, )(['"])(.+?)\1(?=, ['"]|\]$)""", text[:50_000]):
                return [item for _, item in items]
    return [item for item in _LIST_SEPARATOR.split(text) if item]


def merge_question_rows(
    rows: Iterable[tuple[str, dict[str, Any]]],
) -> Iterable[tuple[str, dict[str, Any]]]:
    """Combine the rows of a table that repeats a prompt for each of its questions."""
    merged: dict[Any, tuple[str, dict[str, Any]]] = {}
    for location, row in rows:
        key = tuple(map(row.get, _COLUMNS_BY_KEY)) if "questions" in row else location
        if key in merged:
            merged[key][1]["questions"] += row["questions"]
        else:
            merged[key] = location, row
    return merged.values()
