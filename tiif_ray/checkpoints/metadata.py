"""Inspecting an artifact from the driver, without downloading its weights."""

import json
from typing import Any

from tiif_ray.utils.artifacts import Artifact


def read_json(artifact: Artifact, name: str) -> dict[str, Any] | None:
    """None if the file is missing, and empty if it is corrupt, which the worker reports."""
    try:
        value = json.loads(artifact.read_bytes(name))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def is_float32(artifact: Artifact, name: str) -> bool:
    """Read from the header of a safetensors file. Hub files are not downloaded for this."""
    if artifact.commit or not name.endswith(".safetensors"):
        return False
    header = artifact.read_bytes(name, 1 << 14)
    return header.count(b'"F32"') > header.count(b'F16"')
