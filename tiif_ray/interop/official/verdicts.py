"""The official scripts' verdict files: `<model>/<type>/<length>/<index>.json`.

Further samples of one prompt, which only exports have, are `<index>_1.json` and so on.
"""

import codecs
import functools
import io
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import orjson

from tiif_ray.errors import InputError
from tiif_ray.suites.items import Item
from tiif_ray.utils.text_io import parse_answer

EXTRAS = "tiif_ray"
"""The key under which an exported verdict file stores the other columns of its item."""
MAX_BYTES = 1 << 20
_FILE_NAME = re.compile(r"(\d{1,9})(?:_(\d{1,9}))?\.(?i:json)")

Key = tuple[str, str, int, int]  # Type, length, index, sample.
QuestionSet = tuple[tuple[str, bool], ...]  # Questions, with their expected answers.


class VerdictFile(NamedTuple):
    questions: QuestionSet | None
    """None if the file is invalid."""
    row: bytes
    """A row of ITEM_RESULT_SCHEMA, as JSON."""


@dataclass
class ModelVerdicts:
    files: dict[Key, VerdictFile] = field(default_factory=dict)
    unmatched_files: list[str] = field(default_factory=list)


def get_item_key(item: Item) -> Key:
    return item.prompt.type, item.length, item.prompt.index, item.sample


def format_file_stem(key: Key) -> str:
    return f"{key[2]}_{key[3]}" if key[3] else str(key[2])


def format_file_name(key: Key) -> str:
    return f"{key[0]}/{key[1]}/{format_file_stem(key)}.json"


def dump_failure(message: str) -> bytes:
    return orjson.dumps({"failure": message})


def find_model_directories(root: Path, lengths: Collection[str]) -> dict[str, Path]:
    """Return the model directories in `root` by name, or `root` if it is one."""

    def has_verdicts(directory: Path) -> bool:
        # A model may be called `short`, so a subdirectory named like a length is not enough.
        patterns = (f"*/{length}/[0-9]*.[jJ][sS][oO][nN]" for length in lengths)
        return any(path for pattern in patterns for path in directory.glob(pattern))

    if has_verdicts(root):
        return {root.name: root}
    return {e.name: Path(e) for e in _list_entries(root) if e.is_dir() and has_verdicts(Path(e))}


def read_model_verdicts(directory: Path, *, exported: bool = False) -> ModelVerdicts:
    model = ModelVerdicts()
    for prompt_type in filter(os.DirEntry.is_dir, _list_entries(directory)):
        for length in filter(os.DirEntry.is_dir, _list_entries(prompt_type)):
            file_names: dict[Key, str] = {}
            for entry in _list_entries(length):
                if match := _FILE_NAME.fullmatch(entry.name):
                    key = prompt_type.name, length.name, int(match[1]), int(match[2] or 0)
                    if file_names.setdefault(key, entry.name) != entry.name:
                        raise InputError(
                            f"{length.path}: {file_names[key]} and {entry.name} are verdicts on "
                            "the same image. Remove one of them."
                        )
                    model.files[key] = _read_verdict_file(entry, exported)
                elif entry.name.lower().endswith(".json"):
                    model.unmatched_files.append(f"{prompt_type.name}/{length.name}/{entry.name}")
    return model


def _list_entries(directory: os.PathLike[str]) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as entries:
            return sorted((e for e in entries if e.name[0] != "."), key=lambda e: e.name)
    except OSError as error:
        raise InputError(f"{os.fspath(directory)}: {error.strerror}.") from error


def _read_verdict_file(entry: os.DirEntry[str], exported: bool) -> VerdictFile:
    try:
        with io.FileIO(entry) as file:
            if file.seek(0, os.SEEK_END) > MAX_BYTES:
                raise OSError(f"it exceeds the limit of {MAX_BYTES >> 20} MiB")
            file.seek(0)
            return parse_verdict_file(file.readall(), entry.name, exported=exported)
    except OSError as error:
        return VerdictFile(None, dump_failure(f"{entry.name} is unreadable: {error}."))


def parse_verdict_file(data: bytes, name: str, *, exported: bool = False) -> VerdictFile:
    """An invalid file becomes one failed item, and affects no other."""
    try:
        content = orjson.loads(data.removeprefix(codecs.BOM_UTF8))
        questions = _parse_questions(tuple(content["questions"]), tuple(content["gt_answers"]))
        answers = _parse_answers(tuple(content["model_pred"]))
        if len(answers) != len(questions):
            raise ValueError(f"it has {len(answers)} answers to {len(questions)} questions")
        if (extras := content.get(EXTRAS)) is not None:
            row = {**extras, "answers": None if extras.get("refusal") else answers}
            if any(len(extras.get(key, questions)) != len(questions) for key in ("p_yes", "mass")):
                raise ValueError("its probabilities do not match its questions")
        elif exported:
            raise ValueError("it is not from this export, and may be another judge's")
        else:
            row = {"answers": answers, "method": "text"}
            if isinstance(reply := content.get("model_output"), str):
                row["reply"] = reply
        return VerdictFile(questions, orjson.dumps(row))
    except orjson.JSONDecodeError as error:
        reason = f"it is not complete UTF-8 JSON ({error.msg}, line {error.lineno})"
    except KeyError as error:
        reason = f"it has no key {error}"
    except (AttributeError, TypeError):
        reason = "it does not have the structure of a verdict file"
    except ValueError as error:
        reason = str(error).rstrip(".")
    return VerdictFile(None, dump_failure(f"{name} is invalid: {reason}."))


# Cached because all models' files repeat the same questions, and a few answer patterns.
@functools.lru_cache(1 << 14)
def _parse_questions(questions: tuple[str, ...], expected: tuple[object, ...]) -> QuestionSet:
    if not questions or len(questions) != len(expected):
        raise ValueError(f"it has {len(expected)} expected answers to {len(questions)} questions")
    return tuple(zip(map(str.strip, questions), _parse_answers(expected), strict=True))


@functools.lru_cache(1 << 14)
def _parse_answers(words: tuple[object, ...]) -> tuple[bool, ...]:
    return tuple(map(parse_answer, words))
