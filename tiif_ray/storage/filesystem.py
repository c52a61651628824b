"""Whole-file reads and writes by name, under one local or S3 directory."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tiif_ray.utils import filesystem
from tiif_ray.utils.paths import resolve_path

_MAX_LISTING_ATTEMPTS = 10


@dataclass(frozen=True, slots=True)
class Storage:
    root: str
    read_only: bool = False
    """If true, `write` and `delete` raise PermissionError."""

    def read(self, name: str) -> bytes:
        return filesystem.read_file(f"{self.root}/{name}")

    def write(
        self, name: str, data: bytes, *, durable: bool = True, sync_directory: bool = False
    ) -> None:
        path = self._get_writable_path(name)
        filesystem.write_file(path, data, durable=durable, sync_directory=sync_directory)

    def list_names(self, directory: str) -> list[str]:
        """Return the sorted names of a directory's children, without temporary files."""
        names = filesystem.list_directory(f"{self.root}/{directory}")
        return sorted(name for name in names if not name.startswith("."))

    def list_files(self, directory: str) -> dict[str, tuple[int, int]]:
        """Return the size and mtime_ns of each file below `directory`, by relative path."""
        location = f"{self.root}/{directory}".rstrip("/")
        for _ in range(_MAX_LISTING_ATTEMPTS):
            try:
                files = filesystem.list_files(location, _is_temporary)
                return {file.name: (file.size, file.change_times_ns[0]) for file in files}
            except FileNotFoundError:
                # Unless the directory is absent, compaction deleted a file during the listing.
                if not filesystem.exists(location):
                    break
        return {}

    def delete_directory(self, directory: str) -> None:
        """Delete a local directory if it is empty. S3 has no directories."""
        with suppress(OSError):
            Path(self.root, directory).rmdir()

    def delete(self, name: str) -> None:
        filesystem.delete_file(self._get_writable_path(name))

    def _get_writable_path(self, name: str) -> str:
        if self.read_only:
            raise PermissionError(f"{self.root} was opened with read_only=True")
        return f"{self.root}/{name}"


def open_storage(location: str) -> Storage:
    return Storage(resolve_path(location).rstrip("/"))


def _is_temporary(location: str, is_directory: bool) -> bool:
    return location.rpartition("/")[2].startswith(".")
