"""Parse a label CSV, usually an exported `verdicts.csv` that was edited in a spreadsheet."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from tiif_ray.errors import InputError
from tiif_ray.metrics.suite_results import SuiteResults
from tiif_ray.suites.items import Item
from tiif_ray.utils.suggestions import format_suggestion
from tiif_ray.utils.text_io import iterate_table_rows, parse_answer, read_bytes

Labels = dict[tuple[int, int], bool]
"""One model's labels, by item row and question position. True means yes."""

_ANSWERS = {**dict.fromkeys(("1", "y", "true"), True), **dict.fromkeys(("0", "n", "false"), False)}


def read_labels(path: Path, suites: Sequence[SuiteResults]) -> list[dict[str, Labels]]:
    """Return the labels by model name for each of `suites`. Rows of other suites are skipped."""
    indexes = [_ItemIndex(suite) for suite in suites]
    column_values = {
        "suite": {suite.items.suite.name for suite in suites},
        "model": {model.name for suite in suites for model in suite.models},
        "type": {prompt.type for suite in suites for prompt in suite.items.suite.prompts},
        "length": {length for suite in suites for length in suite.items.suite.lengths},
        "sample": {str(sample) for suite in suites for sample in range(suite.items.samples)},
    }
    defaults = {name: min(values) for name, values in column_values.items() if len(values) == 1}
    required_columns = [name for name in column_values if name not in defaults]

    @cache
    def resolve_name(column: str, cell: str) -> str:
        matches = _find_matches(cell, column_values[column])
        if len(matches) > 1:
            raise ValueError(f"{column} {cell!r} matches {matches}. Save the file as CSV UTF-8.")
        if not matches and column != "suite":
            suggestion = format_suggestion(cell, column_values[column])
            raise ValueError(f"no {column} {cell!r}. {suggestion}")
        return matches[0] if matches else cell

    for location, cells in _read_rows(path, [*required_columns, "index", "question"]):
        row = defaults | {column: text for column, text in cells.items() if text}
        if "label" not in row:
            continue
        try:
            suite_name = resolve_name("suite", row["suite"])
            if suite_name not in column_values["suite"]:
                continue
            row |= {name: resolve_name(name, row[name]) for name in ("model", "type", "length")}
            for index in indexes:
                if index.suite_name == suite_name and row["model"] in index.models:
                    index.add_label(row)
        except KeyError as error:
            raise InputError(f"{location}: {error} is empty. Fill it in.") from None
        except ValueError as error:
            raise InputError(f"{location}: {error}") from error
    if not any(index.labels for index in indexes):
        raise InputError(
            f"{path}: holds no labels for {', '.join(sorted(column_values['suite']))}. "
            "Enter yes or no in the `label` column."
        )
    return [index.labels for index in indexes]


class _ItemIndex:
    """Maps CSV rows to the questions of one suite, and accumulates their labels."""

    def __init__(self, suite: SuiteResults) -> None:
        self.suite_name = suite.items.suite.name
        self.models = {model.name: model for model in suite.models}
        self.labels: dict[str, Labels] = defaultdict(dict)
        self._items = {
            (item.prompt.type, item.length, item.prompt.index, item.sample): (row_index, item)
            for row_index, item in enumerate(suite.items.rows)
        }
        self._read_image_ids = cache(
            lambda name: suite.read_item_results(self.models[name])["image"]
        )

    def add_label(self, row: dict[str, str]) -> None:
        key = row["type"], row["length"], _parse_int(row, "index"), _parse_int(row, "sample")
        if key not in self._items:
            raise ValueError("no item {}/{}/{} (sample={}). Check these columns.".format(*key))
        row_index, item = self._items[key]
        if "image" in row:
            image_id = self._read_image_ids(row["model"])[row_index].as_py()
            if image_id not in (None, row["image"]):
                raise ValueError(
                    f"the label is for image {row['image']}, but {row['model']} now has "
                    f"{image_id} for {item}. Export again and label the current image."
                )
        word = _normalize_cell(row["label"]).lower().removesuffix(".0")
        label = parse_answer(_ANSWERS.get(word, word))
        labels = self.labels[row["model"]]
        keys = [(row_index, position) for position in _find_positions(item, row)]
        # A prompt may repeat a question: each row labels the next occurrence.
        if labels.setdefault(next((k for k in keys if k not in labels), keys[0]), label) != label:
            raise ValueError("an earlier row gives this question the opposite label. Remove one.")


def _find_positions(item: Item, row: dict[str, str]) -> list[int]:
    texts = [question.text for question in item.prompt.questions]
    matches = _find_matches(row["question"], texts)
    positions = [position for position, text in enumerate(texts) if text in matches]
    if "position" in row and (position := _parse_int(row, "position")) in positions:
        return [position]
    if len(set(matches)) != 1:
        raise ValueError(
            f"{item} has no question {row['question']!r}. Copy it from `tiif-ray export --to csv`."
        )
    return positions


def _parse_int(row: dict[str, str], column: str) -> int:
    # pandas writes 1.0 in an integer column that has empty cells.
    if match := re.fullmatch(r"(\d{1,18})(\.0+)?", _normalize_cell(row[column])):
        return int(match[1])
    raise ValueError(f"{column} is {row[column]!r:.40}. Use whole numbers from 0.")


def _normalize_cell(text: str) -> str:
    """Collapse whitespace, and remove the apostrophe with which the export escapes a formula."""
    return " ".join(unicodedata.normalize("NFC", text).lstrip("'").split())


def _find_matches(cell: str, candidates: Collection[str]) -> list[str]:
    """Return the candidates that equal `cell`, or else those that a spreadsheet saves as `cell`.

    Excel rewrites numbers (1e-4 as 1.00E-04), and its non-UTF-8 formats lose non-ASCII characters.
    """
    if exact := [text for text in candidates if _normalize_cell(text) == _normalize_cell(cell)]:
        return exact
    lossy_cell = _to_lossy_key(cell, r"[\ufffd?]+")
    return [text for text in candidates if _to_lossy_key(text, r"[^\0->@-~]+") == lossy_cell]


def _to_lossy_key(text: str, lost_characters: str) -> str | float:
    with suppress(ValueError):
        return float(text)
    return _normalize_cell(re.sub(lost_characters, "?", text))


def _read_rows(path: Path, required: Iterable[str]) -> Iterator[tuple[str, dict[str, str]]]:
    # Excel's plain CSV uses a code page. `_find_matches` allows for the replaced characters.
    data = read_bytes(path).decode(errors="replace").encode()
    for location, cells in iterate_table_rows(data, str(path), key_columns=("label",)):
        if missing := [column for column in required if column not in cells]:
            raise InputError(
                f"{path}: has no {missing[0]!r} column. Add a 'label' column to the verdicts.csv "
                "of `tiif-ray export --to csv`, and keep the others."
            )
        yield location, cells
