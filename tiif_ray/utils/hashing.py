"""SHA-256 digests of bytes, files and JSON values."""

import hashlib
import json
from pathlib import Path

DIGEST_LENGTH = 32  # Hex digits: 128 bits.


def hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:DIGEST_LENGTH]


def hash_file(path: str) -> str:
    """Return the full SHA-256 of a file, as `sha256sum` prints it."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_digest(*parts: object) -> str:
    """Return the digest of JSON values, independent of the order of any mapping's keys."""
    return hash_bytes(json.dumps(parts, sort_keys=True, separators=(",", ":")).encode())
