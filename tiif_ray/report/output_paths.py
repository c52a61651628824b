"""Directory names for the report, the exports and the trackers."""

import re
from collections.abc import Iterable

from tiif_ray.utils.hashing import compute_digest


def create_directory_names(names: Iterable[str]) -> list[str]:
    """Return a path component for each name, unique even on a case-insensitive filesystem."""
    used_names: dict[str, str] = {}
    for name in names:
        directory = re.sub(r"[^\w.,=+@ -]|^[.=+@ -]|[. ]$", "_", name) or "_"
        if directory.lower() in used_names or len(directory.encode()) > 200:
            directory = (
                f"{directory[-45:].lstrip('.=+@ -')}-{compute_digest(name, len(used_names))[:8]}"
            )
        used_names[directory.lower()] = directory
    return list(used_names.values())
