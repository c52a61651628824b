"""Plain-text tables and paragraphs. Names and prompts are never interpreted as markup."""

import shutil
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

NONE = "-"
MIN_NAME_WIDTH = 26


def get_terminal_width() -> int:
    return max(shutil.get_terminal_size().columns, 80) if sys.stdout.isatty() else 80


def strip_control_characters(text: str) -> str:
    """Replace each character that a terminal could interpret with a space."""
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def format_percent(value: float | None, sign: str = "", places: int = 1) -> str:
    return NONE if value is None else f"{100 * value:{sign}.{places}f}"


def format_percent_interval(
    value: float | None, interval: Sequence[float] | None, sign: str = ""
) -> str:
    if value is None or interval is None:
        return NONE
    low, high = (format_percent(bound, sign) for bound in interval)
    return f"{format_percent(value, sign)} ({low} to {high})"


def format_p_value(p_value: float) -> str:
    return "<0.001" if p_value < 0.001 else f"{p_value:.3f}"


def format_test(test: Mapping[str, Any] | None) -> list[str]:
    """Return a paired test's difference, adjusted p-value and detectable difference."""
    if test is None:
        return [NONE, f"{NONE} ", NONE]
    return [
        format_percent_interval(test["difference"], test["interval"], "+"),
        format_p_value(test["p_adjusted"]) + ("*" if test["significant"] else " "),
        format_percent(test["detectable_difference"]),
    ]


def wrap_paragraph(text: str, prefix: str = "") -> str:
    return textwrap.fill(
        strip_control_characters(text),
        get_terminal_width(),
        initial_indent=prefix,
        subsequent_indent=" " * len(prefix),
        break_long_words=False,
        break_on_hyphens=False,
    )


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield the lines of a table with names in its first column. A newline splits a heading.

    A name is never truncated, because checkpoints differ in their suffixes: a long one gets its own
    line. Columns that exceed the terminal's width continue in another block.
    """
    headings = [heading.split("\n") for heading in header]
    height = max(map(len, headings))
    header_rows = zip(*([""] * (height - len(lines)) + lines for lines in headings), strict=True)
    table = [[strip_control_characters(cell) for cell in row] for row in (*header_rows, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    max_width, values_width = get_terminal_width(), sum(widths[1:]) + len(widths) - 1
    name_width = min(widths[0], max(max_width - values_width, MIN_NAME_WIDTH))
    padding = 2 if name_width + values_width + len(widths) - 1 <= max_width else 1
    blocks: list[list[int]] = [[]]
    for column in range(1, len(widths)):
        block_width = name_width + sum(widths[c] + padding for c in (*blocks[-1], column))
        if blocks[-1] and block_width > max_width:
            blocks.append([])
        blocks[-1].append(column)
    for block in blocks:
        for row in table:
            name = row[0]
            if len(name) > name_width:
                yield name
                name = ""
            values = "".join(row[column].rjust(widths[column] + padding) for column in block)
            yield (name.ljust(name_width) + values).rstrip()
        yield ""
