"""The manifest of an export: everything that the official layout cannot store."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import orjson

from tiif_ray.errors import InputError
from tiif_ray.metrics.suite_results import ModelInfo, SanityCheckResults, SuiteResults
from tiif_ray.suites.items import Items
from tiif_ray.suites.jsonl import dump_suite, parse_suite
from tiif_ray.utils.text_io import decode_text, read_bytes

FORMAT = 1

Unjudged = dict[str, dict[str, Any]]
"""The rows of the items that have no verdict file, by the name that the file would have."""


@dataclass(frozen=True)
class Manifest:
    items: Items
    models: dict[str, ModelInfo]
    """By directory name, as is `unjudged`."""
    unjudged: dict[str, Unjudged]
    metadata: dict[str, Any]
    """Keyword arguments of SuiteResults."""


def dump_manifest(
    results: SuiteResults, models: dict[str, ModelInfo], unjudged: dict[str, Unjudged]
) -> bytes:
    content = {
        "format": FORMAT,
        "suite": dump_suite(results.items.suite).decode(),
        "samples": results.items.samples,
        "seed": results.items.seed,
        "controls": results.sanity_checks.to_json(),
        "judge": results.judge,
        "ocr": results.ocr,
        "scorers": results.scorers,
        "baseline": results.baseline,
        "notes": results.notes,
        "models": {directory: _dump_model(model) for directory, model in models.items()},
        "unjudged": unjudged,
    }
    return orjson.dumps(content, default=dict, option=orjson.OPT_INDENT_2)


def read_manifest(path: Path) -> Manifest:
    try:
        content = orjson.loads(decode_text(read_bytes(path), str(path)))
        if content["format"] > FORMAT:
            raise InputError(f"{path}: written by a later release. Upgrade tiif-ray.")
        suite = parse_suite(content["suite"].encode(), str(path))
        return Manifest(
            Items(suite, content["samples"], content["seed"]),
            {directory: _parse_model(model) for directory, model in content["models"].items()},
            content["unjudged"],
            {"sanity_checks": SanityCheckResults.from_json(content["controls"])}
            | {key: content[key] for key in ("judge", "ocr", "scorers", "baseline", "notes")},
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: corrupt manifest ({error}). Export again.") from error


def _dump_model(model: ModelInfo) -> dict[str, Any]:
    state = {"unranked": model.unranked, "required": model.required, "corrected": model.corrected}
    return model.to_json() | state


def _parse_model(document: dict[str, Any]) -> ModelInfo:
    return replace(
        ModelInfo.from_json(document),
        unranked=document.get("unranked"),
        required=document.get("required", True),
        corrected=document.get("corrected", 0),
    )
