"""The official OCR step's results: one `ocr_results_<model>.json` for each model."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson

from tiif_ray.errors import InputError
from tiif_ray.utils.text_io import decode_text, read_bytes

PREFIX = "ocr_results_"
DIRECTORY = "ocr_results"
LENGTHS = ("short", "long")
_IMAGE_NAME = re.compile(r"(\d{1,9})\.\w+")


@dataclass
class OcrFile:
    path: Path
    lines: dict[tuple[str, int], list[str]] = field(default_factory=dict)
    """By length and index."""
    targets: dict[int, tuple[str, ...]] = field(default_factory=dict)
    """Empty for an image whose `text` was never merged in."""


def get_results_key(length: str) -> str:
    return f"{length}_image_ocr_results"


def find_ocr_files(directory: Path, location: Path | None) -> dict[str, OcrFile]:
    """Return by model the results in the file or directory `location`, else in `directory`."""
    if location is None:
        paths = [*directory.glob(f"{PREFIX}*.json"), *directory.glob(f"{DIRECTORY}/{PREFIX}*.json")]
    elif not (paths := list(location.glob("[!.]*.json")) if location.is_dir() else [location]):
        raise InputError(f"{location}: contains no OCR results, such as {PREFIX}<model>.json.")
    files: dict[str, OcrFile] = {}
    for path in sorted(paths):
        if (name := path.stem.removeprefix(PREFIX)) in files:
            raise InputError(f"{files[name].path} and {path} are for one model. Remove one.")
        files[name] = _read_ocr_file(path)
    return files


def _read_ocr_file(path: Path) -> OcrFile:
    try:
        rows = orjson.loads(decode_text(read_bytes(path), str(path)))
    except orjson.JSONDecodeError as error:
        raise InputError(
            f"{path}: line {error.lineno}: not JSON ({error.msg}). Run OCR again."
        ) from error
    if not rows or not isinstance(rows, list):
        raise InputError(
            f"{path}: expected a list of OCR results, one for each image. To score verdicts, name "
            "their directory."
        )
    file = OcrFile(path)
    for entry_number, row in enumerate(rows, 1):
        try:
            _add_entry(file, row)
        except ValueError as error:
            raise InputError(f"{path}: entry {entry_number}: {error}") from error
    return file


def _add_entry(file: OcrFile, row: Any) -> None:
    match = _IMAGE_NAME.fullmatch(str(row.get("image_name"))) if isinstance(row, dict) else None
    if not match:
        raise ValueError('image_name: expected the image\'s file name, such as "0.png".')
    if (index := int(match[1])) in file.targets:
        raise ValueError(f"image_name: image {index} has an entry already. Remove one of them.")
    words = row.get("text") or []
    words = [words] if isinstance(words, str) else words
    if not isinstance(words, list) or not all(isinstance(word, str | int) for word in words):
        raise ValueError("text: expected a list of the target words.")
    file.targets[index] = tuple(word for word in map(str, words) if word.strip())
    for length in LENGTHS:
        if (key := get_results_key(length)) in row:
            file.lines[length, index] = _parse_lines(key, row[key] or [])


def _parse_lines(key: str, results: Any) -> list[str]:
    lines = []
    for result in results if isinstance(results, list) else [None]:
        match result:
            case [_, [str(text), _]]:
                lines.append(text)
            case _:
                raise ValueError(f"{key}: expected null, or a list of [box, [text, confidence]].")
    return lines
