"""Select the columns of a paper's table, and read their values from the scores."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tiif_ray.errors import InputError
from tiif_ray.metrics.serialization import Document
from tiif_ray.metrics.suite_results import NO_JUDGE
from tiif_ray.metrics.tables import iterate_metrics
from tiif_ray.suites.taxonomy import GROUPS
from tiif_ray.utils.suggestions import format_suggestion


@dataclass(frozen=True)
class Column:
    level: str
    """A level of `iterate_metrics`, or `mean` for the ranked score."""
    name: str
    length: str | None

    @property
    def is_percent(self) -> bool:
        return self.level not in ("ocr", "scorer")

    def get_title(self, separator: str) -> str:
        return separator.join(filter(None, (self.name, self.length)))

    def format_value(self, value: float) -> str:
        return f"{100 * value:.2f}" if self.is_percent else f"{value:.3f}"


SCORE_COLUMN = Column("mean", "score", None)


@dataclass(frozen=True)
class Cell:
    text: str
    """Empty if the value is missing."""
    interval: tuple[str, ...] | None
    is_best: bool


def select_columns(suites: Sequence[Document], names: Sequence[str]) -> list[list[Column]]:
    """Return each suite's columns for `names`, which are `NAME` or `NAME:LENGTH`.

    Without `names`, return the paper's columns. A suite omits the names that only others have.
    """
    available = [_index_columns(scores) for scores in suites]
    known_names = dict.fromkeys(name for columns in available for name in columns)
    for name in names:
        if name not in known_names:
            raise InputError(
                f"--columns: no column {name!r}. {format_suggestion(name, known_names)}"
            )
    return [
        [
            column
            for name in dict.fromkeys(names or _get_default_names(scores))
            for column in columns.get(name, ())
        ]
        for scores, columns in zip(suites, available, strict=True)
    ]


def read_cells(
    scores: Document, models: Mapping[str, Document], columns: Sequence[Column]
) -> Iterator[list[Cell]]:
    """Yield a row for each of `models`. Equal best values are all marked."""
    metrics = {name: _read_metrics(model) for name, model in models.items()}
    if winner := scores["winner"]:  # Its interval is adjusted for the selection.
        metrics[winner["model"]][SCORE_COLUMN] = winner["score"], winner["interval"]
    contenders = [name for name, model in models.items() if not model["unranked"]]
    best_texts = {}
    for column in columns:
        values = [v for name in contenders if (v := metrics[name][column][0]) is not None]
        if len(values) > 1:
            select_best = min if (column.level, column.name) == ("ocr", "gned") else max
            best_texts[column] = column.format_value(select_best(values))
    for name in models:
        cells = []
        for column in columns:
            value, interval = metrics[name][column]
            text = "" if value is None else column.format_value(value)
            bounds = tuple(map(column.format_value, interval)) if interval else None
            cells.append(Cell(text, bounds, text == best_texts.get(column) and name in contenders))
        yield cells


def _read_metrics(model: Document) -> dict[Column, tuple[float | None, list | None]]:
    return {
        SCORE_COLUMN: (model["mean"]["score"], model["mean"]["interval"]),
        **{
            Column(level, name, length): (value, interval)
            for level, name, length, value, interval in iterate_metrics(model)
            if level != "soft"
        },
    }


def _index_columns(scores: Document) -> dict[str, list[Column]]:
    """Map each accepted name to its columns. Where levels share a name, the broadest wins."""
    index: dict[str, list[Column]] = {}
    for model in list(scores["models"].values())[:1]:
        for column in _read_metrics(model):
            if column.level == "ocr" and not scores["ocr"]:
                continue
            same_name = index.setdefault(column.name, [])
            if not same_name or same_name[0].level == column.level:
                same_name.append(column)
                index.setdefault(column.get_title(":"), [column])
    return index


def _get_default_names(scores: Document) -> Iterator[str]:
    """Yield overall, then each group before its dimensions, as in the paper."""
    if scores["judge"] == NO_JUDGE or not scores["taxonomy"]:
        yield from (*scores["scorers"], "gned", "recall")
        return
    yield "overall"
    groups = {group for model in scores["models"].values() for group in model["groups"]}
    for group, dimensions in GROUPS.items():
        if group in groups:
            yield group
            yield from sorted(dimensions, key=lambda name: name == "text")  # Style precedes text.
    yield from scores["taxonomy"]
