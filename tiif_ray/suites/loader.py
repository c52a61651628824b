"""Load a suite from a built-in name, a file or a directory."""

from importlib.resources import files
from pathlib import Path

from tiif_ray.errors import InputError
from tiif_ray.suites.official import COUNTS, read_official_suite
from tiif_ray.suites.suite import Suite
from tiif_ray.suites.targets import add_target_note
from tiif_ray.utils.paths import is_uri, resolve_path
from tiif_ray.utils.text_io import ErrorHandler, raise_input_error, read_bytes

BUILTIN = (*(f"tiif:{split}" for split in COUNTS), "starter")
MAX_TYPES = 200
MAX_LENGTHS = 10


def is_builtin(reference: str) -> bool:
    """Whether `reference` is a name and not a path. A misspelt `tiif:` name counts as a name."""
    return reference == "starter" or reference.startswith("tiif:")


def load_suite(reference: str, on_error: ErrorHandler = raise_input_error) -> Suite:
    """Load a built-in suite, a suite file, an official split or a captioned image directory."""
    suite = _read_suite(str(reference), on_error)
    # Scoring allocates arrays of prompts by lengths by types.
    for field, count, limit in (
        ("types", len({prompt.type for prompt in suite.prompts}), MAX_TYPES),
        ("lengths", len(suite.lengths), MAX_LENGTHS),
    ):
        if count > limit:
            on_error(f"{reference}: has {count:,} {field}, and the limit is {limit}. Merge some.")
    return add_target_note(suite)


def _read_suite(reference: str, on_error: ErrorHandler) -> Suite:
    if reference.startswith("tiif:") and reference in BUILTIN:
        from tiif_ray.suites.download import load_published_suite

        return load_published_suite(reference.removeprefix("tiif:"))
    path = Path(resolve_path(reference))
    if path.name.endswith("_prompts") and any(path.glob("*_prompts.jsonl")):
        return read_official_suite(path, on_error)

    from tiif_ray.suites import jsonl, tables  # Pydantic is slow to import.

    if reference == "starter":
        data = (files("tiif_ray.suites") / "starter.jsonl").read_bytes()
        return jsonl.parse_suite(data, "starter")
    if is_uri(reference) or not path.exists():
        raise InputError(
            f"{reference}: no such suite. Give {', '.join(BUILTIN)}, or the local path of a suite "
            "file or directory."
        )
    if path.is_dir():
        from tiif_ray.suites.image_directory import ImageDirectory

        return ImageDirectory(str(path)).read_suite() or read_official_suite(path, on_error)
    if path.name in ("metadata.csv", "metadata.jsonl") and b"file_name" in read_bytes(path):
        return _read_suite(str(path.parent), on_error)
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".numbers", ".docx", ".rtf", ".parquet"):
        raise InputError(f"{reference}: {suffix} files cannot be read. Save it as UTF-8 CSV.")
    parse = {
        ".txt": tables.parse_prompt_list,
        ".csv": tables.parse_prompt_table,
        ".tsv": tables.parse_prompt_table,
    }.get(suffix, jsonl.parse_suite)
    return parse(read_bytes(path), reference, on_error)
