"""Read text, JSON Lines and CSV files, with errors that name the file and line."""

import csv
import errno
import io
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson

from tiif_ray.errors import InputError
from tiif_ray.utils.filesystem import write_file

MAX_BYTES = 512 << 20
MAX_LINES = 1_000_000
CODE_FENCE = "```"  # Text copied from Markdown keeps these lines.
_MAX_TITLE_LINES = 20
_DELIMITERS = ",;\t|"

ErrorHandler = Callable[[str], None]
"""Receives the message for each invalid row. If it returns, reading continues without that row."""


def raise_input_error(message: str) -> None:
    raise InputError(message) from None


def read_bytes(path: Path, max_bytes: int | None = None) -> bytes:
    max_bytes = max_bytes or MAX_BYTES
    try:
        with path.open("rb") as file:
            # A pipe reports size 0, so the read is limited too.
            data = file.read(max_bytes + 1) if path.stat().st_size <= max_bytes else None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    if data is None or len(data) > max_bytes:
        raise InputError(f"{path}: larger than the limit of {max_bytes >> 20} MiB.")
    return data


@contextmanager
def translate_write_errors(location: str) -> Iterator[None]:
    """Convert an OSError to an InputError, unless the disk is full: that is not bad input."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        reason = error.strerror or error
        raise InputError(
            f"{location}: cannot be written: {reason}. Choose another path."
        ) from error


def write_bytes(path: Path, data: bytes) -> None:
    """Write atomically, so that a reader never sees a partial file."""
    with translate_write_errors(str(path)):
        write_file(path, data)


def decode_text(data: bytes, source: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f'{source}: line {line_number}: not UTF-8. Save the file as UTF-8 (in Excel, "CSV '
            'UTF-8").'
        ) from error


def _split_lines(data: bytes, source: str) -> list[str]:
    if b"\0" in data:
        raise InputError(f"{source}: contains NUL bytes. Save the file as UTF-8 text.")
    if max(data.count(b"\n"), data.count(b"\r")) > MAX_LINES:
        raise InputError(f"{source}: more than the limit of {MAX_LINES:,} lines.")
    # Not splitlines(): it also splits at U+2028, which JSON allows inside a string.
    return io.StringIO(decode_text(data, source), newline=None).readlines()


def iterate_text_lines(data: bytes, source: str) -> Iterator[tuple[int, str]]:
    """Yield the line number and stripped text of each line that is not blank."""
    for line_number, line in enumerate(_split_lines(data, source), 1):
        if stripped := line.strip():
            yield line_number, stripped


def iterate_json_lines(
    data: bytes, source: str, on_error: ErrorHandler = raise_input_error
) -> Iterator[tuple[str, dict[str, Any] | None]]:
    """Yield each row's source location and object. A malformed row is None, so no index shifts."""
    for line_number, line in iterate_text_lines(data, source):
        location = f"{source}: line {line_number}"
        try:
            row, problem = orjson.loads(line), "not a JSON object"
        except orjson.JSONDecodeError as error:
            row, problem = None, f"not JSON ({error.msg}, column {error.colno})"
        if not isinstance(row, dict):
            on_error(f"{location}: {problem}. Write one complete {{...}} object on each line.")
            row = None
        yield location, row


def iterate_table_rows(
    data: bytes, source: str, key_columns: Collection[str]
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the source location and stripped cells of each non-empty row of a CSV or TSV file.

    The header is the first line that has one of `key_columns`, and it determines the delimiter.
    Column names are converted to lower case, with underscores for spaces and hyphens.
    """
    lines = _split_lines(data, source)
    header_index, delimiter, columns = _find_header(lines, source, key_columns)
    if duplicate := next((name for name in columns if name and columns.count(name) > 1), None):
        raise InputError(f"{source}: two columns are named {duplicate!r}. Rename one.")
    reader = _create_csv_reader(lines[header_index + 1 :], delimiter)
    while True:
        location = f"{source}: line {header_index + reader.line_num + 2}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise InputError(
                f'{location}: {error}. Enclose the whole cell in quotes, and write "" for each '
                "quote inside it."
            ) from None
        if cells is None:
            return
        cells = [cell.strip() for cell in cells]
        if any(cells[len(columns) :]):
            raise InputError(
                f"{location}: has {len(cells)} cells, and the header has {len(columns)}. Quote "
                f"each cell that contains {delimiter!r}."
            )
        if any(cells) and cells != [CODE_FENCE]:
            pairs = itertools.zip_longest(columns, cells, fillvalue="")
            yield location, {name: cell for name, cell in pairs if name}


def _create_csv_reader(lines: list[str], delimiter: str) -> Any:
    """Programs write TSV without quoting, and spreadsheets with it. Read unquoted TSV literally."""
    quoted_cell = re.compile(r'"([^"]|"")*("\s*|\n)')
    is_unquoted = delimiter == "\t" and any(
        cell.startswith('"') and not quoted_cell.fullmatch(cell)
        for line in lines
        for cell in line.split("\t")
    )
    return csv.reader(
        (
            re.sub(r'(?<=")[ ]+$', "", line) if line.endswith((" ", " \n")) else line
            for line in lines
        ),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )


def _find_header(
    lines: list[str], source: str, key_columns: Collection[str]
) -> tuple[int, str, list[str]]:
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        candidates = []
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[:50_000]], delimiter=delimiter, skipinitialspace=True))
            columns = [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]
            if any(name in key_columns for name in columns):
                candidates.append((index, delimiter, columns))
        if candidates:
            header = max(candidates, key=lambda candidate: len(candidate[2]))
            is_one_tsv_column = len(header[2]) == 1 and source.lower().endswith(".tsv")
            return (index, "\t", header[2]) if is_one_tsv_column else header
    first_line = lines[0].strip() if lines else ""
    raise InputError(
        f"{source}: has no {next(iter(key_columns))!r} column; its first line is "
        f"{first_line!r:.80}. Add a header line that names the columns."
    )


def parse_answer(answer: object) -> bool:
    if isinstance(answer, bool):
        return answer
    word = str(answer).strip().rstrip(".").lower()
    if word not in ("yes", "no"):
        raise ValueError(f"the answer {answer!r:.40} is neither yes nor no. Correct it.")
    return word == "yes"


def validate_name(name: str) -> str:
    """Check a type or length name, which becomes a directory name in the official layouts."""
    if not re.fullmatch(r"[^./\\][^/\\]{0,99}", name) or not name.isprintable():
        raise ValueError(
            f"{name!r:.40} is not a valid directory name. Use up to 100 characters, without a "
            "slash or a leading dot."
        )
    return name
