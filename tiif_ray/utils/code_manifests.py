"""Manifests of the files that workers loaded for each version of a plug-in or command.

Each worker writes `code/TIME-ID.json` in the run directory before it returns a result.
"""

from __future__ import annotations

import functools
import json
import os
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from tiif_ray.errors import ModelError
from tiif_ray.utils.filesystem import FileInfo, list_directory, list_files, read_file, write_file
from tiif_ray.utils.hashing import compute_digest, hash_file
from tiif_ray.utils.ignored_files import IGNORED_CODE_NAME
from tiif_ray.utils.paths import resolve_path
from tiif_ray.utils.tracing.sitecustomize import hash_module

if TYPE_CHECKING:
    from tiif_ray.utils.user_code import UserCode


@dataclass(frozen=True)
class NamedFile:
    path: str
    size: int | None
    """None if the path does not exist."""
    fingerprint: str

    @classmethod
    def from_info(cls, path: str, info: FileInfo) -> NamedFile:
        return cls(path, info.size, compute_digest(path, info.size, info.change_times_ns))

    def compute_digest(self) -> str:
        return self.fingerprint if self.size is None else _hash_once(self.path, self.fingerprint)


@dataclass
class Manifest:
    program_key: str
    version: str
    entry_directory: str
    modules: dict[str, list[str]] = field(default_factory=dict)
    """By path: the digest, and the name relative to the search path or an empty string."""
    files: dict[str, list[str]] = field(default_factory=dict)
    """By role and relative name: the digest, fingerprint and path."""
    outputs: list[str] = field(default_factory=list)
    """The paths that the program wrote, among those that its configuration names."""


class CodeManifests:
    """The manifests of one run directory."""

    def __init__(self, run_directory: str) -> None:
        self._manifests: list[Manifest] = []
        names = list_directory(f"{run_directory}/code")
        for name in sorted((name for name in names if name.endswith(".json")), reverse=True):
            self._manifests.append(_read_manifest(f"{run_directory}/code/{name}"))
        self._outputs = {path for manifest in self._manifests for path in manifest.outputs}
        self._output_directories = {path.rpartition("/")[0] for path in self._outputs}

    def list_versions(self, program_key: str) -> list[str]:
        """Return the recorded versions, newest first."""
        versions = (m.version for m in self._manifests if m.program_key == program_key)
        return list(dict.fromkeys(versions))

    def select(self, version: str | None) -> list[Manifest]:
        return [manifest for manifest in self._manifests if manifest.version == version]

    def is_output(self, path: str) -> bool:
        return path in self._outputs

    def is_in_output_directory(self, path: str) -> bool:
        return path.rpartition("/")[0] in self._output_directories

    def find_changed_files(
        self, code: UserCode, version: str, named_files: Mapping[str, NamedFile]
    ) -> list[str]:
        """Return the paths that differ from what the workers of `version` loaded."""
        manifests = self.select(version)
        recorded_names = {name for manifest in manifests for name in manifest.files}
        changed = [
            file.path
            for name, file in named_files.items()
            if name not in recorded_names and not self.is_in_output_directory(file.path)
        ]
        for manifest in manifests:
            changed += _find_changed_modules(code, manifest)
            for name, (digest, fingerprint, path) in manifest.files.items():
                if self.is_output(path):
                    continue
                if (file := named_files.get(name)) is None:
                    changed.append(path)
                elif file.fingerprint != fingerprint and file.compute_digest() != digest:
                    changed.append(file.path)
        return list(dict.fromkeys(changed))


class DependencyRecorder:
    """Collects what one instance of a program loads, in the worker. Create it before the load."""

    def __init__(self, code: UserCode) -> None:
        assert code.run_directory and code.version
        self._code, self._run_directory = code, code.run_directory
        self._location = f"{code.run_directory}/code/{time.time_ns()}-{uuid.uuid4().hex[:8]}.json"
        self._manifest = Manifest(code.program_key, code.version, _get_entry_directory(code))
        self._roots = [f"{resolve_path(path)}/" for path in code.named_paths.values()]
        self._written_paths: set[str] = set()
        self._conflicts: list[str] = []
        self._is_saved = self._is_verified = False
        self._lock = threading.RLock()
        siblings = CodeManifests(code.run_directory).select(code.version)
        self.expected_digests = {p: row[0] for m in siblings for p, row in m.modules.items()}
        """The modules that other workers loaded for this version."""
        known_digests = {row[1]: row[0] for m in siblings for row in m.files.values()}

        def create_row(file: NamedFile) -> list[str]:
            digest = known_digests.get(file.fingerprint) or file.compute_digest()
            return [digest, file.fingerprint, file.path]

        named_files = code.list_named_files()
        with ThreadPoolExecutor(4) as pool:
            rows = pool.map(create_row, named_files.values())
            self._manifest.files = dict(zip(named_files, rows, strict=True))
        self._names_by_path = {
            file.path: name for name, file in named_files.items() if file.size is not None
        }
        self._read_paths: set[str] = set()

    def add_module(self, path: str, digest: str | None) -> bool:
        """Return whether it is a dependency, as opposed to a module that the program generated."""
        with self._lock:
            if digest is None or path in self._written_paths:
                return False
            if path not in self._manifest.modules:
                self._manifest.modules[path] = [digest, _get_import_name(self._code, path)]
                self._is_saved = self._is_verified = False
            elif self._manifest.modules[path][0] != digest:
                self._conflicts.append(path)
            return True

    def add_access(self, event: str, path: str) -> None:
        if event == "write":
            self._add_write(path)
        elif path in self._names_by_path:
            self._read_paths.add(path)

    def _add_write(self, path: str) -> None:
        is_named = not path.startswith(f"{self._run_directory}/") and any(
            not any(map(IGNORED_CODE_NAME.fullmatch, path[len(root) :].split("/")))
            for root in self._roots
            if f"{path}/".startswith(root)
        )
        with self._lock:
            if (is_named or path.endswith((".py", ".so"))) and path not in self._written_paths:
                self._written_paths.add(path)
                if is_named:
                    self._manifest.outputs.append(path)
                    self._is_saved = False

    def save(self) -> None:
        """Write the manifest. Raises ModelError if this version ran with other files elsewhere."""
        with self._lock:
            self._conflicts += self._find_files_read_after_edit()
            if not self._is_verified:
                self._conflicts += self._find_conflicts()
                self._is_verified = True
            if self._conflicts:
                raise ModelError(
                    f"{self._conflicts[0]} changed after the job started, so results of two "
                    "versions would share a cache key. Run the job again, or set identity."
                )
            if not self._is_saved:
                content = json.dumps(asdict(self._manifest)).encode()
                write_file(self._location, content, sync_directory=True)
                self._is_saved = True

    def _find_files_read_after_edit(self) -> Iterator[str]:
        """A program that reads its config again for each checkpoint would see an edit."""
        while self._read_paths:
            if (path := self._read_paths.pop()) in self._written_paths:
                continue
            with suppress(FileNotFoundError):
                file = NamedFile.from_info(path, list_files(path)[0])
                digest, fingerprint, _ = self._manifest.files[self._names_by_path[path]]
                is_edited = file.fingerprint != fingerprint and file.compute_digest() != digest
                if is_edited and not CodeManifests(self._run_directory).is_output(path):
                    yield path

    def _find_conflicts(self) -> Iterator[str]:
        manifests, own = CodeManifests(self._run_directory), self._manifest
        for sibling in manifests.select(own.version):
            for path in own.modules.keys() & sibling.modules.keys():
                if own.modules[path][0] != sibling.modules[path][0]:
                    yield path
            for name in own.files.keys() & sibling.files.keys():
                digest, _, path = own.files[name]
                is_output = path in self._written_paths or manifests.is_in_output_directory(path)
                if digest != sibling.files[name][0] and not is_output:
                    yield path


def create_recorder(code: UserCode | None) -> DependencyRecorder | None:
    """Return None if `identity` replaces tracking, or if no run directory stores the results."""
    return DependencyRecorder(code) if code and code.run_directory else None


def _read_manifest(location: str) -> Manifest:
    with suppress(ValueError, TypeError):
        return Manifest(**json.loads(read_file(location)))
    return Manifest("", "", "")


def _find_changed_modules(code: UserCode, manifest: Manifest) -> Iterator[str]:
    """The project may have moved, as it does with every `ray job submit --working-dir`."""
    for path, (digest, import_name) in manifest.modules.items():
        if import_name and (current_path := _find_on_search_path(code, import_name)):
            candidates = [current_path]
        else:
            relative_path = os.path.relpath(path, manifest.entry_directory)
            moved_path = os.path.normpath(f"{_get_entry_directory(code)}/{relative_path}")
            candidates = [p for p in {path, moved_path} if Path(p).exists()] or [path]
        yield from (candidate for candidate in candidates if hash_module(candidate) != digest)


def _get_import_name(code: UserCode, path: str) -> str:
    names = (path[len(root) + 1 :] for root in code.search_path if path.startswith(f"{root}/"))
    name = min(names, key=len, default="")
    return name if name and _find_on_search_path(code, name) == path else ""


def _find_on_search_path(code: UserCode, name: str) -> str | None:
    return next((f"{root}/{name}" for root in code.search_path if Path(root, name).exists()), None)


def _get_entry_directory(code: UserCode) -> str:
    return str(Path(code.entry_files[-1]).parent) if code.entry_files else "/"


@functools.lru_cache(1024)
def _hash_once(path: str, fingerprint: str) -> str:
    return hash_file(path)
