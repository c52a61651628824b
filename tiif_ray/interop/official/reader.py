"""Read a directory of the official scripts' results, or an export to their layout."""

import io
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.json

from tiif_ray.errors import InputError
from tiif_ray.interop.official import suite as official_suite
from tiif_ray.interop.official.ocr import LENGTHS, OcrFile, find_ocr_files
from tiif_ray.interop.official.verdicts import (
    ModelVerdicts,
    dump_failure,
    find_model_directories,
    format_file_name,
    get_item_key,
    read_model_verdicts,
)
from tiif_ray.metrics.caveats import format_truncated_list
from tiif_ray.metrics.suite_results import (
    ITEM_RESULT_SCHEMA,
    ModelInfo,
    SuiteResults,
    get_rating_column,
)
from tiif_ray.suites.items import Items
from tiif_ray.suites.loader import load_suite

log = logging.getLogger(__name__)

VERDICTS = "eval_results"
MANIFEST = "tiif-ray-manifest.json"
_QUESTION_MISMATCH_ROW = dump_failure(
    "its verdict file has other questions than this prompt. Judge it again, or score it separately."
)


def read_official_results(
    path: Path,
    *,
    suite: str | None = None,
    judge: str | None = None,
    ocr: Path | None = None,
    allow_partial: bool = False,
) -> list[SuiteResults]:
    """`path` is a model's directory, `eval_results` or its parent, or a file of OCR results."""
    root = path / VERDICTS if (path / VERDICTS).is_dir() else path
    if path.is_dir() and (manifests := _find_manifests(path, root)):
        if ocr is not None:
            raise InputError(f"{path} is an export, which has its own OCR results. Omit --ocr.")
        return _read_exports(manifests, root, suite)

    named_suite = load_suite(suite) if suite else None
    lengths = named_suite.lengths if named_suite else LENGTHS
    directories = find_model_directories(root, lengths) if path.is_dir() else {}
    models = {name: read_model_verdicts(directory) for name, directory in directories.items()}
    is_ocr_file = path.is_file() and path.suffix.lower() == ".json"
    ocr_files = find_ocr_files(path, path if is_ocr_file else ocr)
    if not models and not ocr_files:
        raise InputError(
            f"{path}: neither a run directory nor official results. Name a job's `out`, or the "
            "directory that contains <model>/<type>/short/0.json."
        )
    if not models:
        resolved = official_suite.create_text_suite(named_suite, ocr_files.values())
    elif named_suite:
        resolved = official_suite.align_suite(named_suite, models.values(), str(path))
    else:
        resolved = official_suite.infer_suite(
            models.values(), str(path), allow_partial=allow_partial
        )
    label = f"{judge or 'an unnamed judge'} (official)" if models else "OCR alone"
    models = models or {name: ModelVerdicts() for name in ocr_files}
    if ocr_files := _match_ocr_files(ocr_files, models, is_explicit=bool(ocr and ocr.is_file())):
        resolved = official_suite.add_targets(resolved, ocr_files.values())
    items = Items(resolved)
    results = SuiteResults(
        items=items,
        judge=label,
        models=[
            ModelInfo(
                name=name, entry=name, details={"ocr": name in ocr_files} if ocr_files else {}
            )
            for name in models
        ],
        read_item_results=VerdictReader(items, models, ocr_files=ocr_files),
        ocr="PaddleOCR (official)" if ocr_files else None,
    )
    return [results]


def _match_ocr_files(
    ocr_files: dict[str, OcrFile], models: Mapping[str, ModelVerdicts], *, is_explicit: bool
) -> dict[str, OcrFile]:
    """A file that `--ocr` names belongs to the only model, whatever its name."""
    if is_explicit and len(models) == 1:
        return dict(zip(models, ocr_files.values(), strict=True))
    if unmatched := [file.path.name for name, file in ocr_files.items() if name not in models]:
        log.warning("Ignoring OCR files that match no model: %s.", format_truncated_list(unmatched))
    return {name: file for name, file in ocr_files.items() if name in models}


def _find_manifests(path: Path, root: Path) -> list[Path]:
    """Return the manifest of the export that contains `root`, else one for each suite in `path`."""
    candidates = (directory / MANIFEST for directory in (root, root.parent))
    enclosing = [manifest for manifest in candidates if manifest.is_file()]
    return enclosing[:1] or sorted(path.glob(f"[0-9]*-*/{VERDICTS}/{MANIFEST}"))


def _read_exports(manifests: list[Path], root: Path, suite: str | None) -> list[SuiteResults]:
    exports = [_read_export(manifest, root) for manifest in manifests]
    if selected := [export for export in exports if suite in (None, export.items.suite.name)]:
        return selected
    if len(exports) > 1:
        names = ", ".join(export.items.suite.name for export in exports)
        raise InputError(f"{root} has no suite {suite}. Choose from: {names}.")
    return [_read_export(manifests[0], root, suite)]


def _read_export(manifest_path: Path, requested: Path, suite: str | None = None) -> SuiteResults:
    from tiif_ray.interop.official.manifest import read_manifest  # Pydantic is slow to import.

    manifest, root = read_manifest(manifest_path), manifest_path.parent
    items = replace(manifest.items, suite=load_suite(suite)) if suite else manifest.items
    infos = manifest.models
    if requested.parent == root:
        if requested.name not in infos:
            raise InputError(f"{requested} is not in {manifest_path}. Move it out of the export.")
        infos = {requested.name: infos[requested.name]}
    elif unlisted := [name for name in find_model_directories(root, LENGTHS) if name not in infos]:
        names = format_truncated_list(unlisted)
        log.warning("%s: ignoring models whose judge is unknown: %s.", root, names)
    models = {info.name: ModelVerdicts() for info in infos.values()}
    models |= {
        info.name: read_model_verdicts(root / directory, exported=True)
        for directory, info in infos.items()
        if (root / directory).is_dir()
    }
    unjudged = {info.name: manifest.unjudged.get(name, {}) for name, info in infos.items()}
    reader = VerdictReader(items, models, unjudged=unjudged, scorers=manifest.metadata["scorers"])
    return SuiteResults(
        items=items, models=list(infos.values()), read_item_results=reader, **manifest.metadata
    )


class VerdictReader:
    """Builds a model's item results from its parsed files: the `outcomes` of SuiteResults."""

    def __init__(
        self,
        items: Items,
        models: Mapping[str, ModelVerdicts],
        *,
        ocr_files: Mapping[str, OcrFile] = {},
        unjudged: Mapping[str, Mapping[str, Any]] = {},
        scorers: Mapping[str, str] = {},
    ) -> None:
        self._models, self._ocr_files, self._unjudged = models, ocr_files, unjudged
        self._questions = {
            get_item_key(item): official_suite.get_question_set(item.prompt) for item in items.rows
        }
        ratings = [pa.field(get_rating_column(name), pa.float64()) for name in scorers]
        self._schema = pa.schema([*ITEM_RESULT_SCHEMA, *ratings])
        text_indices = {key[2] for key in self._questions if key[0] == "text"}
        for name, model in models.items():
            unmatched = [format_file_name(key) for key in model.files if key not in self._questions]
            unmatched += model.unmatched_files
            if name in ocr_files:
                indices = sorted(ocr_files[name].targets.keys() - text_indices)
                unmatched += [f"OCR of {index}.png" for index in indices]
            if unmatched:
                names = format_truncated_list(unmatched, limit=9)
                log.warning("%s: ignoring files that match no prompt: %s.", name, names)

    def __call__(self, model: ModelInfo) -> pa.Table:
        files, unjudged = self._models[model.name].files, self._unjudged.get(model.name)
        lines = self._ocr_files[model.name].lines if model.name in self._ocr_files else {}
        rows = []
        for key, questions in self._questions.items():
            if (file := files.get(key)) is None:
                row = orjson.dumps(unjudged.get(format_file_name(key), {})) if unjudged else b"{}"
            else:
                row = file.row if file.questions in (questions, None) else _QUESTION_MISMATCH_ROW
            if lines and key[0] == "text" and key[1:3] in lines:
                row = orjson.dumps({**orjson.loads(row), "lines": lines[key[1:3]]})
            rows.append(row)
        # Building arrays from Python values would import pandas: a third of this command's time.
        data = b"\n".join(rows)
        try:
            return pyarrow.json.read_json(
                io.BytesIO(data),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
                pyarrow.json.ParseOptions(self._schema, unexpected_field_behavior="ignore"),
            )
        except pa.ArrowInvalid as error:
            raise InputError(f"{model.name}: corrupt export ({error}). Export again.") from error
