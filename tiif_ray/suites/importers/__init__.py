"""Importers for other benchmarks. Each module has a `FILE` pattern and a `read_suite` function."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path

from tiif_ray.errors import InputError
from tiif_ray.suites.jsonl import dump_suite, parse_suite
from tiif_ray.suites.suite import Suite
from tiif_ray.utils.text_io import write_bytes


def import_suite(benchmark: str, path: Path, output_path: Path) -> Suite:
    """Convert a benchmark's data file, or a directory that contains it at any depth."""
    module = import_module(f"{__name__}.{benchmark.replace('-', '_')}")
    files = [path]
    if path.is_dir():
        matches = sorted(path.rglob(module.FILE), key=lambda file: (len(file.parts), file))
        files = [f for f in matches if f.parent == matches[0].parent and not f.name.startswith(".")]
        if not files:
            raise InputError(f"{path}: contains no {module.FILE}. Give the path of {benchmark}.")
    if output_path.exists() and any(file.exists() and output_path.samefile(file) for file in files):
        raise InputError(f"{output_path}: is the file being imported. Choose another name for -o.")
    suite = finalize_suite(module.read_suite(files), benchmark, str(path))
    write_bytes(output_path, dump_suite(suite))
    return suite


def finalize_suite(suite: Suite, benchmark: str, source: str) -> Suite:
    """Validate an imported suite, and put "approximation" in its name for every output to show."""
    meta = {"benchmark": benchmark, "approximation": True}
    data = dump_suite(replace(suite, name=f"{suite.name} (approximation)", meta=meta))
    return parse_suite(data, f"{source}, once converted")
