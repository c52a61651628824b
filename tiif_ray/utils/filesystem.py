"""One file interface for local paths, `s3://bucket/key` and `hf://org/name[@commit]/path`."""

import functools
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISDIR
from typing import IO, Any

from tiif_ray.errors import InputError
from tiif_ray.utils.hub import download_hub_file, list_hub_files, resolve_hub_commit
from tiif_ray.utils.paths import is_uri

type Location = str | os.PathLike[str]
type IgnoreRule = Callable[[str, bool], bool]
"""Receives an entry's location and whether it is a directory."""

_HUB_URI = re.compile(r"hf://(?P<repo>[^/]+/[^/@]+)(?:@(?P<commit>\w+))?/?(?P<path>.*)")


@dataclass(frozen=True, slots=True)
class FileInfo:
    name: str
    """The path relative to the listed location; empty if that location is this file."""
    size: int
    change_times_ns: tuple[int, ...]
    """Modification times in nanoseconds."""


def read_file(location: Location, limit: int | None = None) -> bytes:
    """Return the first `limit` bytes of a file, by default all of them."""
    with _get_adapter(location).open(os.fspath(location)) as file:
        return bytes(file.read() if limit is None else file.read(limit))


def write_file(
    location: Location, data: bytes, *, durable: bool = True, sync_directory: bool = False
) -> None:
    """Write atomically: a reader sees the whole file or none of it, even if the writer is killed.

    `durable` flushes the content to the disk, and `sync_directory` the directory entry as well.
    """
    _get_adapter(location).write(os.fspath(location), data, durable, sync_directory)


def copy_to_local(location: str, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    _get_adapter(location).copy_to_local(location, destination)


def delete_file(location: Location) -> None:
    """Delete a file if it exists."""
    with suppress(FileNotFoundError):
        _get_adapter(location).delete(os.fspath(location))


def exists(location: Location) -> bool:
    return _get_adapter(location).exists(os.fspath(location))


def list_directory(location: Location) -> dict[str, bool]:
    """Return whether each child is a directory, by name. Empty if `location` is no directory."""
    try:
        return _get_adapter(location).list_directory(os.fspath(location))
    except (FileNotFoundError, NotADirectoryError):
        return {}


def list_files(location: Location, is_ignored: IgnoreRule = lambda *_: False) -> list[FileInfo]:
    """List a directory recursively, or one file, sorted by name. Raises FileNotFoundError."""
    files = _get_adapter(location).list_files(os.fspath(location), is_ignored)
    return sorted(files, key=lambda file: file.name)


class _LocalAdapter:
    """Uses `os`, because pyarrow.fs and fsspec expose neither fsync nor a nanosecond ctime."""

    def open(self, location: str) -> IO[bytes]:
        return Path(location).open("rb")

    def write(self, location: str, data: bytes, durable: bool, sync_directory: bool) -> None:
        path = Path(location)
        temporary_path = path.with_name(f".{uuid.uuid4().hex}")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            temporary_path.replace(path)
        except BaseException:
            temporary_path.unlink(missing_ok=True)
            raise
        if sync_directory:
            descriptor = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def copy_to_local(self, location: str, destination: Path) -> None:
        shutil.copyfile(location, destination)

    def delete(self, location: str) -> None:
        Path(location).unlink()

    def exists(self, location: str) -> bool:
        return Path(location).exists()

    def list_directory(self, location: str) -> dict[str, bool]:
        with os.scandir(location) as entries:
            return {entry.name: entry.is_dir() for entry in entries}

    def list_files(
        self, location: str, is_ignored: IgnoreRule, name: str = ""
    ) -> Iterator[FileInfo]:
        status = os.stat(location)  # noqa: PTH116 (Path is slower, over thousands of checkpoints)
        if not S_ISDIR(status.st_mode):
            # ctime changes even when a copy preserves mtime.
            yield FileInfo(name, status.st_size, (status.st_mtime_ns, status.st_ctime_ns))
            return
        for child, is_directory in self.list_directory(location).items():
            if not is_ignored(path := f"{location}/{child}", is_directory):
                yield from self.list_files(path, is_ignored, f"{name}/{child}".lstrip("/"))


class _S3Adapter:
    def __init__(self, bucket: str, endpoint: str | None, region: str | None) -> None:
        from pyarrow import fs

        # Without a region, the AWS SDK asks the EC2 metadata service for one.
        region = region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket))
        self._fs, self._client = fs, fs.S3FileSystem(region=region, endpoint_override=endpoint)

    def open(self, location: str) -> Any:
        return self._client.open_input_stream(_get_s3_path(location), compression=None)

    def write(self, location: str, data: bytes, durable: bool, sync_directory: bool) -> None:
        # An object appears, complete and durable, when its stream closes.
        with self._client.open_output_stream(_get_s3_path(location), compression=None) as stream:
            stream.write(data)

    def copy_to_local(self, location: str, destination: Path) -> None:
        self._fs.copy_files(
            _get_s3_path(location),
            str(destination),
            source_filesystem=self._client,
            destination_filesystem=self._fs.LocalFileSystem(),
        )

    def delete(self, location: str) -> None:
        self._client.delete_file(_get_s3_path(location))

    def exists(self, location: str) -> bool:
        info = self._client.get_file_info(_get_s3_path(location))
        return bool(info.type != self._fs.FileType.NotFound)

    def list_directory(self, location: str) -> dict[str, bool]:
        selector = self._fs.FileSelector(_get_s3_path(location), allow_not_found=True)
        return {info.base_name: not info.is_file for info in self._client.get_file_info(selector)}

    def list_files(self, location: str, is_ignored: IgnoreRule) -> Iterator[FileInfo]:
        path = _get_s3_path(location)
        infos = [self._client.get_file_info(path)]
        if not infos[0].is_file:
            infos = self._client.get_file_info(self._fs.FileSelector(path, recursive=True))
        for info in infos:
            name = info.path.removeprefix(path).lstrip("/")
            if info.is_file and not _is_ignored_below(location, name, is_ignored):
                yield FileInfo(name, info.size, (info.mtime_ns,))


class _HubAdapter:
    """Read-only. A URI without a commit refers to the default branch."""

    def open(self, location: str) -> IO[bytes]:
        return Path(download_hub_file(*self._parse_uri(location))).open("rb")

    def exists(self, location: str) -> bool:
        return bool(self._get_sizes(location))

    def list_directory(self, location: str) -> dict[str, bool]:
        return {name.partition("/")[0]: "/" in name for name in self._get_sizes(location) if name}

    def list_files(self, location: str, is_ignored: IgnoreRule) -> Iterator[FileInfo]:
        if not (sizes := self._get_sizes(location)):
            raise FileNotFoundError(location)
        for name, size in sizes.items():
            if not _is_ignored_below(location, name, is_ignored):
                yield FileInfo(name, size, ())

    def _get_sizes(self, location: str) -> dict[str, int]:
        repo_id, commit, path = self._parse_uri(location)
        return {
            name.removeprefix(path).lstrip("/"): size
            for name, size in list_hub_files(repo_id, commit).items()
            if not path or f"{name}/".startswith(f"{path}/")
        }

    def _parse_uri(self, location: str) -> tuple[str, str, str]:
        if not (uri := _HUB_URI.fullmatch(location)):
            raise InputError(f"{location} names no repository. Write hf://org/name/path.")
        commit = uri["commit"] or resolve_hub_commit(uri["repo"], None)
        return uri["repo"], commit, uri["path"].rstrip("/")

    def __getattr__(self, operation: str) -> Any:
        raise InputError(f"hf:// locations do not support {operation}. Use a path or an s3:// URI.")


def _get_adapter(location: Location) -> _LocalAdapter | _S3Adapter | _HubAdapter:
    if not is_uri(location := os.fspath(location)):
        return _LocalAdapter()
    scheme, path = location.split("://", 1)
    if scheme == "hf":
        return _HubAdapter()
    if scheme != "s3":
        raise InputError(f"{location}: scheme {scheme!r} is unsupported. Use a path or s3://.")
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    return _connect_s3(path.split("/")[0], endpoint, region)


_connect_s3 = functools.cache(_S3Adapter)


def _get_s3_path(location: str) -> str:
    return location.removeprefix("s3://").rstrip("/")


def _is_ignored_below(location: str, name: str, is_ignored: IgnoreRule) -> bool:
    """Apply `is_ignored` to each component of `name`, as a directory walk would."""
    parts = name.split("/") if name else []
    return any(
        is_ignored(posixpath.join(location, *parts[:depth]), depth < len(parts))
        for depth in range(1, len(parts) + 1)
    )
