"""Paths and URIs."""

import os
from pathlib import Path

from tiif_ray.errors import InputError


def is_uri(location: str) -> bool:
    return "://" in location


def resolve_path(location: str | os.PathLike[str], base: Path | None = None) -> str:
    """Return a URI unchanged, or an absolute path from `base` or the current directory."""
    text = os.fspath(location).removeprefix("file://")
    if is_uri(text):
        return text
    # Only a relative path reads the current directory, which Ray can delete during a job.
    # Path.expanduser would raise an error for a value such as "~5".
    return os.path.normpath(Path(base or "", os.path.expanduser(text)).absolute())  # noqa: PTH111


def validate_path_encoding(path: str) -> None:
    """Raise InputError unless `path` is valid UTF-8, which Ray and Arrow require."""
    try:
        path.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"the path {os.fsencode(path)!r} is not valid UTF-8. Rename it."
        ) from error


def get_cache_directory(*parts: str) -> Path:
    """Return a directory under TIIF_RAY_CACHE or the user's cache. It may not exist yet."""
    from platformdirs import user_cache_path

    return Path(os.environ.get("TIIF_RAY_CACHE") or user_cache_path("tiif-ray"), *parts)
