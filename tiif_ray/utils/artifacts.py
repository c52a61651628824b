"""Weights and code on a disk, in S3 or on the hub, and the digests of their content."""

import json
import posixpath
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from tiif_ray.errors import InputError
from tiif_ray.utils import filesystem
from tiif_ray.utils.filesystem import FileInfo
from tiif_ray.utils.hashing import compute_digest, hash_file
from tiif_ray.utils.hub import HUB_ID, download_hub_snapshot, resolve_hub_commit
from tiif_ray.utils.ignored_files import is_ignored_code_file, is_ignored_weight_file
from tiif_ray.utils.paths import get_cache_directory, is_uri


@dataclass(frozen=True, slots=True)
class Artifact:
    """A file or directory on a disk or in S3, or in a hub repository pinned to a commit."""

    location: str
    commit: str | None = None
    path: str = ""
    """A file or directory within a hub repository."""
    is_code: bool = False
    """Whether user code reads it, which selects the rule for ignored files."""

    def __str__(self) -> str:
        return _join_location(self.location, self.path)

    @property
    def uri(self) -> str:
        """Its location for `tiif_ray.utils.filesystem`."""
        if self.commit:
            return _join_location(f"hf://{self.location}@{self.commit}", self.path)
        return self.location

    def list_files(self) -> list[FileInfo]:
        """Raises FileNotFoundError if it is absent. An index's shards are named `../SHARD`."""
        is_ignored = is_ignored_code_file if self.is_code else is_ignored_weight_file
        files = filesystem.list_files(self.uri, is_ignored)
        for name in self._read_shard_names():
            files.append(
                replace(filesystem.list_files(_join_location(self.uri, name))[0], name=name)
            )
        return files

    def get_file_sizes(self) -> dict[str, int]:
        return {file.name: file.size for file in self.list_files()}

    def read_bytes(self, name: str, limit: int | None = None) -> bytes:
        """Read one of its files without downloading the others. Raises FileNotFoundError."""
        return filesystem.read_file(_join_location(self.uri, name), limit)

    def compute_fingerprint(self) -> str:
        """Return a digest of metadata, which changes whenever the content may have changed."""
        if self.commit:
            return compute_digest(self.commit, self.path)
        return compute_digest(
            self.location,
            [(file.name, file.size, file.change_times_ns) for file in self.list_files()],
        )

    def compute_content_digest(self) -> str:
        """Return a digest that is independent of location. Reads every byte, except on the hub."""
        if self.commit:
            return self.compute_fingerprint()
        root, names = self.get_local_path(), [file.name for file in self.list_files()]
        with ThreadPoolExecutor(4) as pool:
            return compute_digest(
                names, list(pool.map(hash_file, (_join_location(root, n) for n in names)))
            )

    def get_local_path(self) -> str:
        """Return a path on this machine. A remote artifact is downloaded once per machine."""
        if self.commit:
            paths = [_join_location(self.path, file.name) for file in self.list_files()]
            return str(download_hub_snapshot(self.location, self.commit, paths) / self.path)
        return self._download_files() if is_uri(self.location) else self.location

    def get_download_directory(self) -> Path:
        return get_cache_directory("weights", self.compute_fingerprint())

    def _download_files(self) -> str:
        from filelock import FileLock

        directory, base_name = self.get_download_directory(), Path(self.location).name
        with FileLock(directory.with_suffix(".lock")):
            if not (directory / base_name).exists():
                partial_directory = directory.with_suffix(".partial")
                for stale_directory in (directory, partial_directory):
                    shutil.rmtree(stale_directory, ignore_errors=True)
                for file in self.list_files():
                    destination = partial_directory / _join_location(base_name, file.name)
                    filesystem.copy_to_local(_join_location(self.location, file.name), destination)
                partial_directory.rename(directory)
        return str(directory / base_name)

    def _read_shard_names(self) -> list[str]:
        if not self.uri.endswith(".index.json"):
            return []
        try:
            shards = set(json.loads(self.read_bytes(""))["weight_map"].values())
            return [f"../{shard}" for shard in sorted(shards) if ".." not in shard.split("/")]
        except (ValueError, LookupError, TypeError, AttributeError):  # The loader reports it.
            return []


def resolve_artifact(
    location: str, revision: str | None = None, *, is_code: bool = False
) -> Artifact:
    """Return the artifact at an absolute path, an s3:// URI or a hub id (`org/name[/path]`)."""
    if hub_id := HUB_ID.fullmatch(location):
        commit = resolve_hub_commit(hub_id["repo"], revision)
        return Artifact(hub_id["repo"], commit, hub_id["path"] or "", is_code)
    if not is_uri(location) and not Path(location).exists():
        raise InputError(f"{location} does not exist. Give a path, or a hub id such as org/name.")
    return Artifact(location, is_code=is_code)


def _join_location(location: str, name: str) -> str:
    if name.startswith("../"):
        location, name = posixpath.dirname(location), name.removeprefix("../")
    return posixpath.join(location, name) if name else location
