"""The part of a cache key that covers a plug-in's or command's code and the files that it names.

What a program imports is known only after it has run, so this works like ccache's direct mode.
Workers record what they loaded under a version label (code_manifests.py). The driver reuses a
version while all its recorded files are unchanged, and otherwise starts a new one.
"""

import dataclasses
import glob
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from tiif_ray.errors import InputError
from tiif_ray.utils.code_manifests import CodeManifests, NamedFile
from tiif_ray.utils.filesystem import list_files
from tiif_ray.utils.hashing import compute_digest, hash_file
from tiif_ray.utils.ignored_files import is_ignored_code_file
from tiif_ray.utils.import_scanner import scan_imports
from tiif_ray.utils.paths import is_uri, resolve_path

MAX_NAMED_FILES = 100_000
_MAX_LABEL_FILE_BYTES = 16 << 20
_OUTPUT_NAME = re.compile(
    r"(^|[^a-z])(o|out|output|log|cache|tmp|temp|scratch)s?[-_]?(dir|directory|folder|path|file)?$"
)
_DIRECTORY_NAME = re.compile(r"^$|dir|path|root|folder|repo")
_CONFIG_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".py", ".txt")


@dataclass(frozen=True, kw_only=True)
class UserCode:
    program_key: str
    """The digest of its options or arguments and its interpreter, but of no file's content."""
    entry_files: tuple[str, ...]
    package: str
    """The top-level package of the entry point, if it is a module."""
    search_path: tuple[str, ...]
    named_paths: Mapping[str, str]
    """The paths that its configuration may name, by a role such as `options.config`."""
    checkpoint_patterns: Sequence[str] = ()
    """Left out of named directories, because each checkpoint has its own key."""
    version: str | None = None
    """This and the remaining fields are set by CodeVersionResolver."""
    run_directory: str | None = None
    changed_files: tuple[str, ...] = ()
    """What differs from the latest recorded version, if this version is new."""

    @property
    def identity(self) -> dict[str, str]:
        return {"code": self.version or self.compute_label()}

    def scan_modules(self) -> list[str]:
        return scan_imports(self.entry_files, self.search_path, self.package)

    def list_named_files(self) -> dict[str, NamedFile]:
        """Return the files under `named_paths`, by role and relative name."""
        named_files = {}
        for role, named_path in self.named_paths.items():
            root = resolve_path(named_path)
            # TensorFlow and others name a checkpoint by the prefix of its files.
            is_present = os.path.exists(root)  # noqa: PTH110 (False for a name that is too long)
            paths = [root] if is_present else glob.glob(f"{glob.escape(root)}.*")  # noqa: PTH207
            for path in paths if is_present or "/" in named_path else ():
                for name, file in self._list_files(role, path).items():
                    named_files[role + path.removeprefix(root) + name] = file
            if not paths and named_path.startswith("/"):  # It may exist on other nodes.
                named_files[role] = NamedFile(root, None, compute_digest(root))
        return named_files

    def compute_label(self) -> str:
        """Return a label for a new version that is equal for equal code in any run directory."""
        files = {
            name: hash_file(file.path)
            if file.size is not None and file.size <= _MAX_LABEL_FILE_BYTES
            else file.fingerprint
            for name, file in self.list_named_files().items()
        }
        return compute_digest(self.program_key, files, list(map(hash_file, self.scan_modules())))

    def _list_files(self, role: str, root: str) -> dict[str, NamedFile]:
        entry_count = 0

        def is_ignored(path: str, is_directory: bool) -> bool:
            nonlocal entry_count
            if (entry_count := entry_count + 1) > MAX_NAMED_FILES:
                raise InputError(
                    f"{role} names {root}, which has more than {MAX_NAMED_FILES:,} files to hash "
                    "into the cache key. Name a smaller directory, or set identity."
                )
            is_checkpoint = any(map(PurePath(path).match, self.checkpoint_patterns))
            return (
                (is_checkpoint and not path.endswith(_CONFIG_SUFFIXES))
                or not os.access(path, os.R_OK)
                or is_ignored_code_file(path, is_directory)
            )

        if not (Path(root).is_file() or Path(root).is_dir()):  # A device, pipe or socket.
            return {}
        return {
            (name := file.name and f"/{file.name}"): NamedFile.from_info(root + name, file)
            for file in list_files(root, is_ignored)
        }


def is_input_path(name: str, value: object) -> bool:
    """Return whether the `value` of the option `name` could be the path of an input."""
    if not isinstance(value, str) or not re.fullmatch(r"[^\n\0]{1,1024}", value) or is_uri(value):
        return False
    if _OUTPUT_NAME.search(name.lower()) or value.rstrip("/") in ("", tempfile.gettempdir()):
        return False
    return not value.startswith(("/dev/", "/proc/", "/sys/")) and bool(
        re.search(r"\w", value) or _DIRECTORY_NAME.search(name.lower())
    )


def get_checkpoint_patterns(locations: Sequence[str]) -> tuple[str, ...]:
    """Return the local patterns, and `/run/step-*` for `/run/step-*/lora`."""
    local = [location for location in locations if location.startswith("/")]
    parents = (re.match(r"[^*?]*/[^/*?]+[*?][^/]*", location) for location in local)
    return (*local, *(parent[0] for parent in parents if parent))


class CodeVersionResolver:
    """Assigns versions in the driver. It only reads the run directory."""

    def __init__(self, run_directory: str) -> None:
        self._run_directory = resolve_path(run_directory).rstrip("/")
        self._manifests: CodeManifests | None = None
        self._resolved: dict[str, UserCode] = {}
        self._previous_versions: dict[str, str | None] = {}

    def pin_version[S](self, spec: S) -> S:
        """Return a generator or evaluator spec whose `user_code`, if it has any, has a version."""
        untyped_spec: Any = spec
        if (code := getattr(spec, "user_code", None)) is None:
            return spec
        key = compute_digest(code.program_key, code.named_paths, code.checkpoint_patterns)
        if key not in self._resolved:
            try:
                self._resolved[key] = self._resolve_version(code, self._previous_versions.get(key))
            except OSError as error:
                raise InputError(f"cannot read a file of the cache key: {error}") from error
            self._previous_versions[key] = self._resolved[key].version
        return dataclasses.replace(untyped_spec, user_code=self._resolved[key])

    def refresh(self) -> None:
        """Make the next `pin` look for edits."""
        self._manifests = None
        self._resolved.clear()

    def _resolve_version(self, code: UserCode, previous_version: str | None) -> UserCode:
        manifests = self._manifests = self._manifests or CodeManifests(self._run_directory)
        code = dataclasses.replace(code, run_directory=self._run_directory)
        versions = manifests.list_versions(code.program_key)
        if previous_version and previous_version not in versions:  # No worker has loaded it yet.
            return dataclasses.replace(code, version=previous_version)
        named_files, changed_files = code.list_named_files(), None
        for version in sorted(versions, key=lambda version: version != previous_version):
            changes = manifests.find_changed_files(code, version, named_files)
            if not changes:
                return dataclasses.replace(code, version=version)
            changed_files = changed_files or changes
        label = code.compute_label()
        while label in versions:  # Only a module that the scan cannot find has changed.
            label = compute_digest(label)
        return dataclasses.replace(code, version=label, changed_files=tuple(changed_files or ()))
