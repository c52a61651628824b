"""Fetch and cache the authors' Qwen2.5-VL-72B verdicts on the leaderboard's models."""

import gzip
import logging
import zlib
from collections.abc import Mapping
from pathlib import Path

import orjson

from tiif_ray.errors import InputError
from tiif_ray.interop.official.ocr import LENGTHS
from tiif_ray.interop.official.suite import PUBLISHED_ROWS
from tiif_ray.interop.official.verdicts import (
    Key,
    ModelVerdicts,
    VerdictFile,
    format_file_name,
    parse_verdict_file,
)
from tiif_ray.suites import download
from tiif_ray.suites.official import COMMIT, COUNTS, REPOSITORY
from tiif_ray.utils.hashing import compute_digest

log = logging.getLogger(__name__)

MODELS = (
    "sd3", "sd35", "sd1_5", "sd2_1", "sd_xl", "sana", "sana_1_5", "sana_sprint", "DALLE3",
    "FluxPro", "GPT-4o", "HunyuanDiT", "Infinity", "Janus-Pro", "LightGen", "LlamaGen",
    "Lumina-Next", "MidJourney_v6_0429", "MidJourney_v7_0429", "PixArt-Alpha", "PixArt-Delta",
    "PixArt-Sigma", "Playergroundv2", "Playergroundv2.5", "Show-o",
)  # fmt: skip
CHECKSUM = "4daff9d58b64b6a6efddd72ceff8cab7"
"""The digest of all their questions and answers, as cached."""
CACHE_FILE = "leaderboard.json.gz"
UPSTREAM_DIRECTORY = "eval-results/testmini_subset_eval_results/testmini_subset_eval_results_QwenVL"

_KEYS: dict[str, Key] = {
    format_file_name(key := (prompt_type, length, index, 0)): key
    for prompt_type, count in COUNTS["testmini"].items()
    for length in LENGTHS
    for index in PUBLISHED_ROWS.get(prompt_type, range(count))
}
_FILE_NAMES = [f"{model}/{name}" for model in MODELS for name in _KEYS]


def load_published_verdicts() -> dict[str, ModelVerdicts]:
    """Read the verdicts from the cache, downloading them if they are absent or corrupt."""
    path = download.get_data_directory() / CACHE_FILE
    try:
        data = gzip.decompress(path.read_bytes())
    except (OSError, EOFError, zlib.error):
        log.info("Downloading the published verdicts into %s", path.parent)
        data = _cache_verdicts(_download_verdicts(), "download")
    models = {model: ModelVerdicts() for model in MODELS}
    for name, (questions, answers) in orjson.loads(data).items():
        model, _, file_name = name.partition("/")
        row = orjson.dumps({"answers": answers, "method": "text"})
        models[model].files[_KEYS[file_name]] = VerdictFile(tuple(map(tuple, questions)), row)
    return models


def fetch_published_verdicts(source: Path | None) -> None:
    """Cache the verdicts from a clone, a directory of them or an archive, else by download."""
    if source is None:
        load_published_verdicts()
    else:
        _cache_verdicts(_read_verdicts(source), str(source))


def _download_verdicts() -> dict[str, bytes]:
    if download.get_mirror_url():
        download.download_files(UPSTREAM_DIRECTORY, _FILE_NAMES[:1])  # Fail fast if it has none.
        return download.download_files(UPSTREAM_DIRECTORY, _FILE_NAMES, missing_ok=True)
    # GitHub would rate-limit 13,850 requests.
    with download.download_repository() as archive:
        return _read_verdicts(archive)


def _read_verdicts(source: Path) -> dict[str, bytes]:
    # Upstream has other judges' verdicts under the same names, so the parent directory must match.
    upstream = Path(UPSTREAM_DIRECTORY)
    for parent, roots in (
        (upstream.name, [source / upstream.parent, source / ".." / upstream.parent, source / ".."]),
        ("eval_results", [source, source / ".."]),
    ):
        if files := download.read_copy(source, [f"{parent}/{name}" for name in _FILE_NAMES], roots):
            return {name.partition("/")[2]: data for name, data in files.items()}
    raise InputError(f"{source}: does not contain {UPSTREAM_DIRECTORY}. Name a complete clone.")


def _cache_verdicts(files: Mapping[str, bytes], origin: str) -> bytes:
    verdicts = {}
    for name in sorted(files):
        file = parse_verdict_file(files[name], name)
        verdicts[name] = file.questions, orjson.loads(file.row).get("answers")
    if compute_digest(verdicts) != CHECKSUM:
        raise InputError(
            f"{origin}: the checksum of its {len(files):,} verdict files is not that of "
            f"{REPOSITORY} at commit {COMMIT[:7]}. Use a complete copy of that commit."
        )
    data = orjson.dumps(verdicts)
    download.write_cache_file(CACHE_FILE, gzip.compress(data, 6))
    return data
