"""Format the scores as a table for a paper: Markdown, LaTeX or CSV."""

import csv
import io
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from tiif_ray.metrics.serialization import Document
from tiif_ray.metrics.suite_results import NO_JUDGE, SuiteResults
from tiif_ray.report.table_columns import SCORE_COLUMN, Cell, Column, read_cells, select_columns
from tiif_ray.report.terminal.formatting import strip_control_characters
from tiif_ray.report.terminal.scores import format_caveats, format_markers
from tiif_ray.results import Results

log = logging.getLogger(__name__)

FORMULA_PATTERN = r"^(\s*[=+\-@]|[\t\r])"
"""Matches the start of a cell that a spreadsheet would evaluate."""

# The directories of a URI, or of an absolute, home or relative path. A repo_id does not match.
_DIRECTORY_PATTERN = re.compile(r"(?<![\w/])(?:\w+:/|~|\.{1,2})?/(?:[^/,;()\n]*/)*(?=\w)")
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "†": r"$\dagger$",
        # At the start of a row, these would be parsed as arguments of the preceding line break.
        **{character: f"{{{character}}}" for character in "[]*"},
    }
)
_MARKER_DESCRIPTIONS = {
    "partial": "Partial: averages only the available verdicts.",
    "rewritten": "Rewritten: the model received rewritten prompts.",
    "dropped": "Dropped: eliminated early by the race.",
    "unranked": "Unranked: evaluated under other settings, and not compared.",
    "corrected": "Corrected: some of the judge's answers were replaced by labels.",
}


@dataclass(frozen=True)
class _Row:
    name: str
    model: Document
    cells: list[Cell]
    is_tied_with_best: bool


@dataclass(frozen=True)
class _Table:
    scores: Document
    columns: list[Column]
    rows: list[_Row]
    caption: str
    show_intervals: bool


def format_scores(
    results: Results, table_format: str, *, columns: Sequence[str] = (), intervals: bool = False
) -> str:
    """Return a table for each suite and confirmation. `columns` may hold comma-separated lists."""
    formatters = {"markdown": _format_markdown, "latex": _format_latex, "csv": _format_csv}
    names = [name.strip() for entry in columns for name in entry.split(",") if name.strip()]
    suites = []
    for scores, suite in zip(results.documents, results.suites, strict=True):
        suites.append((scores, suite, ""))
        if suite.confirmation:
            suites.append((scores["confirmation"], suite.confirmation, "Confirmation on "))
    selections = select_columns([scores for scores, _, _ in suites], names)
    tables = []
    for (scores, suite, prefix), selection in zip(suites, selections, strict=True):
        if not selection:
            continue
        rows = _build_rows(scores, selection)
        caption = prefix + _build_caption(scores, suite, selection, rows, intervals)
        tables.append(
            "\n".join(formatters[table_format](_Table(scores, selection, rows, caption, intervals)))
        )
        # Caveats can hold paths and error text, so they go to stderr instead of the caption.
        for caveat in format_caveats(scores):
            if caveat not in caption:
                log.warning("%s", caveat)
    return "\n\n".join(tables)


def _build_rows(scores: Document, columns: list[Column]) -> list[_Row]:
    ranked_names = [row["model"] for row in scores["ranking"]]
    models = {name: scores["models"][name] for name in (*ranked_names, *scores["models"])}
    best_set = {row["model"] for row in scores["ranking"] if row["tied_with_best"]}
    all_cells = read_cells(scores, models, columns)
    return [
        _Row(name + format_markers(model), model, cells, name in best_set and len(ranked_names) > 1)
        for (name, model), cells in zip(models.items(), all_cells, strict=True)
    ]


def _build_caption(
    scores: Document, suite: SuiteResults, columns: list[Column], rows: list[_Row], intervals: bool
) -> str:
    """Each sentence maps to whether it applies. `suite.notes` describe the run, and are omitted."""
    cells = [cell for row in rows for cell in row.cells]
    has_best_set = any(row.is_tied_with_best for row in rows)
    sentences = {
        f"{scores['suite']}.": suite.judge == NO_JUDGE,
        f"{scores['suite']}, judged by {suite.judge}.": suite.judge != NO_JUDGE,
        "Scores in percent.": any(column.is_percent for column in columns),
        "Brackets give 95% intervals.": intervals and any(cell.interval for cell in cells),
        "The top score's interval is adjusted for selection.": (
            intervals and has_best_set and SCORE_COLUMN in columns
        ),
        "Bold: best in its column.": any(cell.is_best for cell in cells),
        "†: tied with the best, at 95% confidence over all comparisons.": has_best_set,
        **{
            description: any(row.model[marker] for row in rows)
            for marker, description in _MARKER_DESCRIPTIONS.items()
        },
        **{note: note not in suite.notes for note in scores["notes"]},
    }
    return " ".join(_DIRECTORY_PATTERN.sub("", text) for text, shown in sentences.items() if shown)


def _format_rows(
    table: _Table, escape: Callable[[str], str], bold_template: str, interval_template: str
) -> Iterator[list[str]]:
    for row in table.rows:
        texts = [escape(row.name + "†" * row.is_tied_with_best)]
        for cell in row.cells:
            text = bold_template % cell.text if cell.is_best else cell.text or "-"
            if table.show_intervals and cell.interval:
                text += interval_template % cell.interval
            texts.append(text)
        yield texts


def _escape_markdown(text: str) -> str:
    special = r"([\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_]))"
    return re.sub(special, r"\\\1", strip_control_characters(text))


def _format_markdown(table: _Table) -> Iterator[str]:
    header = ["model", *(_escape_markdown(column.get_title(" ")) for column in table.columns)]
    alignments = ["---", *["---:"] * len(table.columns)]
    yield from (_escape_markdown(table.caption), "")
    for cells in (
        header,
        alignments,
        *_format_rows(table, _escape_markdown, "**%s**", " [%s, %s]"),
    ):
        yield f"| {' | '.join(cells)} |"


def _escape_latex(text: str) -> str:
    return strip_control_characters(text).translate(_LATEX_ESCAPES)


def _format_latex(table: _Table) -> Iterator[str]:
    def join_cells(*cells: str) -> str:
        return " & ".join(cells) + r" \\"

    groups = [
        rf"\multicolumn{{{len(list(group))}}}{{c}}{{{_escape_latex(name)}}}"
        for name, group in groupby(table.columns, lambda column: column.name)
    ]
    yield r"% Needs \usepackage{booktabs,graphicx}."
    yield from (r"\begin{table*}", r"\centering", rf"\caption{{{_escape_latex(table.caption)}}}")
    yield r"\medskip"
    yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    yield from (rf"\begin{{tabular}}{{l{'r' * len(table.columns)}}}", r"\toprule")
    yield join_cells("", *groups)
    yield join_cells("model", *(_escape_latex(column.length or "") for column in table.columns))
    yield r"\midrule"
    for cells in _format_rows(table, _escape_latex, r"\textbf{%s}", r" {\scriptsize [%s, %s]}"):
        yield join_cells(*cells)
    yield from (r"\bottomrule", r"\end{tabular}}", r"\end{table*}")


def _format_csv(table: _Table) -> Iterator[str]:
    def escape_formulas(*cells: str | None) -> list[str]:
        return [re.sub(FORMULA_PATTERN, r"'\1", cell or "") for cell in cells]

    suffixes = ("", "_low", "_high") if table.show_intervals else ("",)
    header = [column.get_title("_") + suffix for column in table.columns for suffix in suffixes]
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(
        escape_formulas("model", *header, "suite", "judge", "caveats", "tied_with_best")
    )
    for row in table.rows:
        values = ((cell.text, *(cell.interval or ("", "")))[: len(suffixes)] for cell in row.cells)
        labels = table.scores["suite"], table.scores["judge"], " ".join(row.model["caveats"])
        writer.writerow(
            [
                *escape_formulas(row.name),
                *(value for cell_values in values for value in cell_values),
                *escape_formulas(*labels),
                str(row.is_tied_with_best).lower(),
            ]
        )
    yield buffer.getvalue().removesuffix("\n")
