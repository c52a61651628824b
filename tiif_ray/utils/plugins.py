"""Load a user's class, named as `my_package.module:ClassName`, and track the code that it runs."""

import functools
import importlib
import inspect
import os
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tiif_ray.errors import InputError, WorkerError
from tiif_ray.utils.booleans import coerce_booleans
from tiif_ray.utils.code_manifests import create_recorder
from tiif_ray.utils.hashing import compute_digest
from tiif_ray.utils.import_scanner import find_module_files
from tiif_ray.utils.paths import is_uri, resolve_path
from tiif_ray.utils.tracing.sitecustomize import hash_module, install_hook, is_user_module
from tiif_ray.utils.user_code import UserCode, get_checkpoint_patterns, is_input_path

PLUGIN = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*")
_DYNAMIC_IMPORT = re.compile(rb"importlib|__import__|hydra|pkgutil|pydoc")

# A module executes once per process, so what is known about it outlives a PluginLoader.
_loaded_digests: dict[str, str | None] = {}
_paths_by_plugin: defaultdict[str, set[str]] = defaultdict(set)
_active_loaders: dict[int, "PluginLoader"] = {}


def is_plugin(backend: str) -> bool:
    return PLUGIN.fullmatch(backend) is not None


def describe_plugin(
    backend: str,
    options: Mapping[str, Any],
    code: Sequence[str] = (),
    checkpoints: Sequence[str] = (),
) -> UserCode:
    """Locate a plug-in's inputs without importing it. URIs in `code` are left to the caller."""
    module = backend.split(":")[0]
    entry_files, search_path = _find_entry_files(module)
    named_paths = dict(_find_option_paths("options", "", options))
    for role, path in list(named_paths.items()):  # The plug-in may resolve it from `__file__`.
        sibling_path = resolve_path(path, Path(entry_files[-1]).parent)
        if sibling_path != resolve_path(path) and os.path.lexists(sibling_path):
            named_paths[f"{role} beside {module}"] = sibling_path
    named_paths |= {f"code[{index}]": path for index, path in enumerate(code) if not is_uri(path)}
    return UserCode(
        program_key=compute_digest(backend, options, len(code), sys.implementation.cache_tag),
        entry_files=entry_files,
        package=module.partition(".")[0],
        search_path=search_path,
        named_paths=named_paths,
        checkpoint_patterns=get_checkpoint_patterns(checkpoints),
    )


def _load_class(backend: str) -> Any:
    module, class_name = backend.split(":")
    try:
        return getattr(importlib.import_module(module), class_name)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise InputError(f"backend {backend}: {type(error).__name__}: {error}") from error


class PluginLoader:
    """Creates one instance of a plug-in, and records the files that it depends on."""

    def __init__(self, backend: str, user_code: UserCode | None) -> None:
        self._backend, self._module = backend, backend.split(":")[0]
        self._package = self._module.partition(".")[0]
        self._recorder = create_recorder(user_code)
        self._module_count = 0
        self._scanned_paths: set[str] = set()
        if user_code and self._recorder:
            self._scanned_paths.update(user_code.scan_modules())
            _install_hook_once()
            self._evict_stale_modules(self._recorder.expected_digests, user_code.search_path)

    def bind_options(self, options: Mapping[str, Any], *methods: str) -> functools.partial[Any]:
        """Import the class, and return its constructor. Raises InputError if it does not fit."""
        with self.track_dependencies():
            plugin_class = _load_class(self._backend)
        for method in methods:
            if not hasattr(plugin_class, method):
                raise InputError(f"backend {self._backend} has no method {method}(). Add one.")
        options = coerce_booleans(options, plugin_class)
        try:
            inspect.signature(plugin_class).bind(**options)
        except TypeError as error:
            raise InputError(f"backend {self._backend}: options: {error}. Correct them.") from error
        return functools.partial(plugin_class, **options)

    def create(self, options: Mapping[str, Any], *methods: str) -> Any:
        constructor = self.bind_options(options, *methods)
        with self.track_dependencies():
            return constructor()

    @contextmanager
    def track_dependencies(self) -> Iterator[None]:
        """Wrap a call into the plug-in. Raises ModelError if its code is not its cache key's."""
        if self._recorder is None:
            yield
            return
        _active_loaders[threading.get_ident()] = self
        try:
            yield
        finally:
            _active_loaders.pop(threading.get_ident(), None)
            if self._module_count != (module_count := len(sys.modules) + len(_loaded_digests)):
                self._module_count = module_count
                for path in self._list_loaded_dependencies():
                    self._recorder.add_module(path, _get_loaded_digest(path))
            self._recorder.save()

    def handle_event(self, event: str, path: str) -> None:
        assert self._recorder
        if event != "module":
            self._recorder.add_access(event, path)
        elif is_user_module(path, self._package):
            _loaded_digests[path] = hash_module(path)
            if self._recorder.add_module(path, _loaded_digests[path]):
                _paths_by_plugin[self._module].add(path)

    def _list_loaded_dependencies(self) -> set[str]:
        """Include modules that were imported before this plug-in, and so raised no event."""
        paths = _paths_by_plugin[self._module] | (self._scanned_paths & _map_modules().keys())
        if any(_has_dynamic_import(path, _get_loaded_digest(path)) for path in paths):
            return paths.union(*_paths_by_plugin.values())
        return paths

    def _evict_stale_modules(
        self, expected_digests: Mapping[str, str], search_path: Sequence[str]
    ) -> None:
        """After an edit, make the next import execute the plug-in's modules again."""
        paths, module_names = self._list_loaded_dependencies(), _map_modules()
        stale_paths = {
            path
            for path in paths
            if _get_loaded_digest(path) != (expected_digests.get(path) or hash_module(path))
        }
        # An earlier job in this process may have imported the same name from another directory.
        for path in _loaded_digests.keys() & module_names.keys() - self._scanned_paths:
            files = list(find_module_files(module_names[path], search_path))
            if _is_found(module_names[path], files) and files[-1] in self._scanned_paths:
                stale_paths.add(path)
        if extensions := [path for path in stale_paths if path.endswith(".so")]:
            raise WorkerError(f"extension module {extensions[0]} changed, and cannot be reloaded.")
        for path in paths | stale_paths if stale_paths else ():
            if path.endswith(".so"):
                continue
            _loaded_digests.pop(path, None)
            for paths_of_plugin in _paths_by_plugin.values():
                paths_of_plugin.discard(path)
            if module_names.get(path, "__main__") != "__main__":
                _unload_module(module_names[path])
        importlib.invalidate_caches()


def _unload_module(name: str) -> None:
    spec = sys.modules.pop(name).__spec__
    parent, _, child = name.rpartition(".")
    if parent in sys.modules:  # `from parent import child` would return the old module.
        vars(sys.modules[parent]).pop(child, None)
    # Bytecode is validated by size and whole seconds, which a quick edit can leave equal.
    if spec and spec.cached:
        with suppress(OSError):
            Path(spec.cached).unlink()


def _get_loaded_digest(path: str) -> str | None:
    if path not in _loaded_digests:
        _loaded_digests[path] = hash_module(path)
    return _loaded_digests[path]


def _map_modules() -> dict[str, str]:
    """Return the name of each loaded module by file. Reading `__dict__` spares lazy modules."""
    files = ((getattr(m, "__dict__", {}).get("__file__"), n) for n, m in sys.modules.copy().items())
    return {file: name for file, name in files if isinstance(file, str)}


@functools.cache
def _has_dynamic_import(path: str, digest: str | None) -> bool:
    try:
        return path.endswith(".py") and bool(_DYNAMIC_IMPORT.search(Path(path).read_bytes()))
    except OSError:
        return False


@functools.cache
def _install_hook_once() -> None:
    def dispatch_event(event: str, path: str) -> None:
        if loader := _active_loaders.get(threading.get_ident()):
            loader.handle_event(event, path)
        elif threading.current_thread() is not threading.main_thread():
            for loader in list(_active_loaders.values()):  # It may be a plug-in's own thread.
                loader.handle_event(event, path)

    install_hook(dispatch_event)


def _find_entry_files(module: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the files that importing `module` executes, and the search path that finds them."""
    search_path = [str(Path(directory).absolute()) for directory in sys.path]
    if not _is_found(module, files := list(find_module_files(module, search_path))):
        # An editable install can register a finder instead of a directory.
        importlib.invalidate_caches()
        if (spec := find_spec(module.partition(".")[0])) is not None:
            locations = spec.submodule_search_locations or [spec.origin or ""]
            search_path += [str(Path(location).parent) for location in locations]
        files = list(find_module_files(module, search_path))
    if not _is_found(module, files):
        raise InputError(
            f"backend module {module} has no source file on the module search path. Install it, "
            "or put it beside the job file, in the current directory or on PYTHONPATH."
        )
    return tuple(files), tuple(dict.fromkeys(search_path))


def _is_found(module: str, files: Sequence[str]) -> bool:
    path = "/" + module.replace(".", "/")
    return bool(files) and files[-1].endswith((f"{path}.py", f"{path}/__init__.py"))


def _find_option_paths(role: str, name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for key, child in value.items():
            yield from _find_option_paths(f"{role}.{key}", key, child)
    elif isinstance(value, list):
        for index, child in enumerate(value):
            yield from _find_option_paths(f"{role}[{index}]", name, child)
    elif is_input_path(name, value):
        yield role, value
