"""TIIF-Bench's own layout: sibling `<split>_prompts` and `<split>_eval_prompts` directories."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import orjson

from tiif_ray.errors import InputError
from tiif_ray.suites.suite import Prompt, Question, Suite
from tiif_ray.suites.targets import extract_quoted_targets
from tiif_ray.suites.taxonomy import DIMENSIONS, TYPES
from tiif_ray.utils.hashing import compute_digest
from tiif_ray.utils.text_io import (
    ErrorHandler,
    iterate_json_lines,
    parse_answer,
    raise_input_error,
    read_bytes,
    validate_name,
    write_bytes,
)

logger = logging.getLogger(__name__)

REPOSITORY = "A113N-W3I/TIIF-Bench"
COMMIT = "3aae7504d2546516eaec2fea82fde9ae445dfea3"

# Prompts in each type of `test` and `testmini`: by dimension, then the types that differ.
_PROMPT_COUNTS = {
    **dict.fromkeys(DIMENSIONS["attribute"], (50, 5)),
    **dict.fromkeys(DIMENSIONS["relation"] + DIMENSIONS["reasoning"], (75, 8)),
    **dict.fromkeys(DIMENSIONS["attribute+relation"], (33, 4)),
    **dict.fromkeys(DIMENSIONS["attribute+reasoning"] + DIMENSIONS["relation+reasoning"], (40, 4)),
    **dict.fromkeys(("text", "style"), (300, 30)),
    **dict.fromkeys(("shape+color", "shape+texture"), (100, 10)),
    **dict.fromkeys(("action+color", "action+texture"), (50, 5)),
    "real_world": (100, 25),
}
COUNTS: dict[str, dict[str, int]] = {
    "testmini": {prompt_type: _PROMPT_COUNTS[prompt_type][1] for prompt_type in TYPES},
    "test": {prompt_type: _PROMPT_COUNTS[prompt_type][0] for prompt_type in TYPES},
}

# Digests of parsed rows, so that a copy with other line ends is still the same data.
CHECKSUMS = {
    "testmini": "4f1c385e4b5a9128afb7ee22cd235f87",
    "test": "3a338699d10ea02dd58593e9cb9fd19c",
}
_MISALIGNED_DIGEST = "9fd4b58731f46df3b6458e4711cdf70f"
_QUESTION_ROWS = (
    *range(23), 65, 23, 24, 70, *range(25, 36), 53, *range(36, 53), *range(54, 65),
    *range(66, 70), *range(71, 75),
)  # fmt: skip
REPAIR_NOTE = (
    "Rows 23 to 70 of the published `comparison` questions belong to other prompts, and were "
    "matched to their own. This moves scores on `test` slightly from the official ones."
)

_Rows = list[tuple[str, dict[str, Any] | None]]


def get_file_names(split: str, prompt_type: str) -> tuple[str, str]:
    """Return the relative paths of a type's prompt file and question file."""
    return (
        f"{split}_prompts/{prompt_type}_prompts.jsonl",
        f"{split}_eval_prompts/{prompt_type}_eval_prompts.jsonl",
    )


def read_official_suite(directory: Path, on_error: ErrorHandler = raise_input_error) -> Suite:
    split = directory.name.removesuffix("_prompts").removesuffix("_eval")
    root = directory.parent
    if not directory.name.endswith("_prompts"):
        splits = sorted([*directory.glob("*_eval_prompts"), *directory.glob("data/*_eval_prompts")])
        hint = f", such as {str(splits[-1]).removesuffix('eval_prompts')}prompts" if splits else ""
        raise InputError(
            f"{directory}: contains no prompts. Give a suite file, an image directory with a "
            f"metadata.csv or metadata.jsonl, or a `<split>_prompts` directory{hint}."
        )
    files = {}
    for name in (f"{split}_prompts", f"{split}_eval_prompts"):
        if not (root / name).is_dir():
            raise InputError(
                f"{root / name}: no such directory. Prompts and questions must be siblings, "
                f"in {split}_prompts and {split}_eval_prompts."
            )
        for path in (root / name).glob("[!.]*.jsonl"):
            files[f"{name}/{path.name}"] = read_bytes(path)
    return parse_official_suite(files, split, str(root), on_error)


def parse_official_suite(
    files: Mapping[str, bytes], split: str, source: str, on_error: ErrorHandler = raise_input_error
) -> Suite:
    """Parse `files`, keyed as by `get_file_names`. Only published data gets a `tiif:` name."""
    prefix, suffix = f"{split}_prompts/", "_prompts.jsonl"
    file_types = {
        n[len(prefix) : -len(suffix)] for n in files if n.startswith(prefix) and n.endswith(suffix)
    }
    if not file_types:
        raise InputError(f"{source}/{prefix}: contains no `<type>{suffix}` files.")
    prompt_types = [*filter(file_types.__contains__, TYPES), *sorted(file_types - set(TYPES))]
    used_names = {name for file_type in file_types for name in get_file_names(split, file_type)}
    notes: list[str] = []
    if unused_names := ", ".join(sorted(set(files) - used_names)):
        notes.append(f"Ignored, since they have no `<type>{suffix}` file: {unused_names}.")
        logger.warning("%s: %s", source, notes[-1])

    prompts: list[Prompt] = []
    digests = {}
    for prompt_type in prompt_types:
        names = get_file_names(split, prompt_type)
        if names[1] not in files:
            on_error(f"{source}/{names[1]}: missing. Add it, or remove {names[0]}.")
            continue
        prompt_rows, question_rows = (
            list(iterate_json_lines(files[name], f"{source}/{name}", on_error)) for name in names
        )
        if len(prompt_rows) != len(question_rows) or not prompt_rows:
            on_error(
                f"{source}/{names[0]} has {len(prompt_rows)} rows, and {names[1]} has "
                f"{len(question_rows)}. Give each prompt one row of questions, in the same order."
            )
        digests[prompt_type] = compute_digest(
            [row for _, row in prompt_rows], [row for _, row in question_rows]
        )
        if digests[prompt_type] == _MISALIGNED_DIGEST:
            question_rows = [question_rows[row] for row in _QUESTION_ROWS]
            notes.append(REPAIR_NOTE)
        prompts += _pair_rows(prompt_type, prompt_rows, question_rows, on_error)

    for published, checksum in CHECKSUMS.items():
        if compute_digest(digests) == checksum:
            meta = {"source": f"github.com/{REPOSITORY}", "commit": COMMIT}
            return Suite(f"tiif:{published}", tuple(prompts), notes=tuple(notes), meta=meta)
    return Suite(f"{split}_prompts", tuple(prompts), notes=tuple(notes))


def _pair_rows(
    prompt_type: str, prompt_rows: _Rows, question_rows: _Rows, on_error: ErrorHandler
) -> list[Prompt]:
    prompts = []
    for index, ((prompt_location, prompt_row), (question_location, question_row)) in enumerate(
        zip(prompt_rows, question_rows, strict=False)
    ):
        if prompt_row is None or question_row is None:
            continue
        location = prompt_location
        try:
            texts = _parse_texts(_validate_row_type(prompt_row, prompt_type))
            location = question_location
            questions = _parse_questions(_validate_row_type(question_row, prompt_type))
        except ValueError as error:
            on_error(f"{location}: {error}")
            continue
        prompts.append(
            Prompt(prompt_type, index, texts, questions, _extract_targets(prompt_type, texts))
        )
    return prompts


def _extract_targets(prompt_type: str, texts: Mapping[str, str]) -> tuple[str, ...]:
    return extract_quoted_targets(texts.get("short", "")) if prompt_type == "text" else ()


def _validate_row_type(row: dict[str, Any], prompt_type: str) -> dict[str, Any]:
    if row.get("type", prompt_type) != validate_name(prompt_type):
        raise ValueError(f"type: {row['type']!r:.40} in the file of {prompt_type!r}. Move the row.")
    return row


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _parse_texts(row: dict[str, Any]) -> dict[str, str]:
    for key in ("short_description", "long_description"):
        if not _is_text(row.get(key)):
            raise ValueError(f"{key}: is missing or blank. Give the prompt's text.")
    return {"short": row["short_description"], "long": row["long_description"]}


def _parse_questions(row: dict[str, Any]) -> tuple[Question, ...]:
    texts, answers = row.get("yn_question_list"), row.get("yn_answer_list")
    if not (texts and isinstance(texts, list) and all(map(_is_text, texts))):
        raise ValueError("yn_question_list: give a list of questions, none of them blank.")
    if not isinstance(answers, list) or len(answers) != len(texts):
        raise ValueError(f"yn_answer_list: give one answer for each of the {len(texts)} questions.")
    return tuple(Question(q.strip(), parse_answer(a)) for q, a in zip(texts, answers, strict=True))


def write_official_suite(suite: Suite, directory: Path | str, split: str) -> None:
    """Write `<split>_prompts` and `<split>_eval_prompts`, with each type's prompts in order.

    The layout needs both lengths, so a prompt that lacks one repeats its other text.
    """
    files: dict[str, list[bytes]] = defaultdict(list)
    for prompt in sorted(suite.prompts, key=lambda prompt: prompt.index):
        fallback = next(iter(prompt.texts.values()))
        rows: tuple[dict[str, Any], ...] = (
            {f"{key}_description": prompt.texts.get(key, fallback) for key in ("short", "long")},
            {
                "yn_question_list": [question.text for question in prompt.questions],
                "yn_answer_list": ["yes" if q.expected else "no" for q in prompt.questions],
            },
        )
        for name, row in zip(get_file_names(split, prompt.type), rows, strict=True):
            files[name].append(orjson.dumps({"type": prompt.type, **row}) + b"\n")
    parents = [Path(directory, name).parent for name in get_file_names(split, "")]
    written = {Path(directory, name) for name in files}
    if stale := sorted(
        {path for parent in parents for path in parent.glob("[!.]*.jsonl")} - written
    ):
        raise InputError(
            f"{stale[0]}: would be read as part of this suite. Choose a new directory."
        )
    for name, lines in files.items():
        write_bytes(Path(directory, name), b"".join(lines))
    if dropped := _find_unsupported_features(suite):
        logger.warning("The official layout cannot store the suite's %s.", " or ".join(dropped))


def _find_unsupported_features(suite: Suite) -> list[str]:
    prompt_counts = Counter(prompt.type for prompt in suite.prompts)
    features = {
        "scoring rule": suite.rule != "accuracy",
        "other lengths": bool(set(suite.lengths) - {"short", "long"}),
        "numbering": any(prompt.index >= prompt_counts[prompt.type] for prompt in suite.prompts),
        "OCR targets": any(p.targets != _extract_targets(p.type, p.texts) for p in suite.prompts),
    }
    return [feature for feature, is_used in features.items() if is_used]
