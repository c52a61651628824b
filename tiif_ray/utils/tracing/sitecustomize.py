"""An audit hook that reports the modules that a process executes and the files that it opens.

A command's interpreter imports this file at start-up, so it needs only Python 3.8 and the standard
library. Plug-ins use the same hook inside the worker.
"""

# Importing pathlib would slow down every traced interpreter.
# ruff: noqa: PTH100, PTH110, PTH118, PTH120, PTH123

from __future__ import annotations

import hashlib
import json
import os
import re
import sys
from collections.abc import Callable
from typing import Any

LOG_VARIABLE = "TIIF_RAY_TRACE_FILE"
PACKAGE_VARIABLE = "TIIF_RAY_TRACE_PACKAGE"

_WRITE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_TRACING_DIRECTORY = os.path.dirname(os.path.abspath(__file__))
_LIBRARY_DIRECTORIES = (
    os.path.dirname(os.__file__),
    os.path.dirname(os.path.dirname(_TRACING_DIRECTORY)),
)
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR")
_INSTALLED_PATH = re.compile(r".*/(?:site|dist)-packages/([^/.]*)")
_GENERATED_PATH = re.compile(
    r"/(\.cache|\.triton|torchinductor_[^/]*|(transformers|diffusers)_modules)/"
)


def is_user_module(path: str, package: str) -> bool:
    """Return False for the standard library, tiif-ray, generated code and installed packages.

    `package` is the entry point's top-level package, which counts wherever it is installed.
    """
    installed = _INSTALLED_PATH.match(path)
    if installed:
        return installed[1] == package
    directories = (*_LIBRARY_DIRECTORIES, *filter(None, map(os.environ.get, _CACHE_VARIABLES)))
    is_library = any(path.startswith(os.path.join(directory, "")) for directory in directories)
    return not is_library and not _GENERATED_PATH.search(path)


def hash_module(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            return hashlib.sha256(file.read()).hexdigest()
    except OSError:
        return None


def install_hook(report: Callable[[str, str], None]) -> None:
    """Call `report("module", "read" or "write", path)` until the process exits."""

    def handle_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec" and getattr(arguments[0], "co_name", "") == "<module>":
            event, path = "module", arguments[0].co_filename
        elif event == "import" and arguments[1]:  # Only an extension module has a file name here.
            event, path = "module", arguments[1]
        elif event == "os.mkdir" or (event == "open" and arguments[2] & _WRITE_FLAGS):
            event, path = "write", arguments[0]
        elif event == "open" and not str(arguments[0]).endswith((".py", ".pyc")):
            event, path = "read", arguments[0]
        elif event == "os.rename":
            event, path = "write", arguments[1]
        else:
            return
        if isinstance(path, (str, os.PathLike)) and not str(path).startswith("<"):
            try:  # noqa: SIM105 (an exception here would abort the traced operation)
                report(event, os.path.abspath(os.fsdecode(path)))
            except OSError:
                pass

    sys.addaudithook(handle_event)


def _log_events(log_path: str, package: str) -> None:
    descriptor = os.open(log_path, os.O_WRONLY | os.O_APPEND)

    def write_event(event: str, path: str) -> None:
        if event != "module" or is_user_module(path, package):
            digest = hash_module(path) if event == "module" else None
            os.write(descriptor, (json.dumps([event, path, digest]) + "\n").encode())

    write_event("start", sys.executable)
    install_hook(write_event)


def _import_shadowed_sitecustomize() -> None:
    sys.path.remove(_TRACING_DIRECTORY)
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError:
        sys.modules[__name__] = this_module


if __name__ == "sitecustomize":
    _import_shadowed_sitecustomize()
    if os.path.exists(os.environ.get(LOG_VARIABLE, "")):
        _log_events(os.environ[LOG_VARIABLE], os.environ.get(PACKAGE_VARIABLE, ""))
