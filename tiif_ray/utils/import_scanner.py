"""Find the user modules that Python files may import, without executing any of them."""

import ast
import functools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tiif_ray.utils.tracing.sitecustomize import is_user_module


def find_module_files(module: str, search_path: Sequence[str]) -> Iterator[str]:
    """Yield the file of each package in a dotted name, then of the module itself."""
    for part in filter(None, module.split(".")):
        candidates = (
            Path(directory, name)
            for directory in search_path
            for name in (f"{part}/__init__.py", f"{part}.py")
        )
        if file := next(filter(Path.is_file, candidates), None):
            yield str(file)
            search_path = [str(file.parent)] if file.name == "__init__.py" else []
        else:  # A namespace package, or no module at all.
            search_path = [f"{d}/{part}" for d in search_path if Path(d, part).is_dir()]


def scan_imports(files: Iterable[str], search_path: Sequence[str], package: str) -> list[str]:
    """Return `files` and the user modules that their import statements reach."""
    find_files = functools.cache(lambda *arguments: list(find_module_files(*arguments)))
    reachable = list(dict.fromkeys(files))
    visited = set(reachable)
    for file in reachable:
        for module, level in _parse_imports(file):
            roots = tuple(map(str, Path(file).parents[level - 1 : level]) if level else search_path)
            for path in find_files(module, roots):
                if path not in visited and is_user_module(path, package):
                    visited.add(path)
                    reachable.append(path)
    return reachable


def _parse_imports(file: str) -> Iterator[tuple[str, int]]:
    """Yield each imported name, and its number of leading dots."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):  # The worker reports it.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, 0) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((f"{node.module or ''}.{alias.name}", node.level) for alias in node.names)
