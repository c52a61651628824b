"""Collect the modules that a command's Python processes execute, for its cache key."""

import json
import tempfile
from pathlib import Path

from tiif_ray.utils.code_manifests import DependencyRecorder
from tiif_ray.utils.tracing import sitecustomize
from tiif_ray.utils.user_code import UserCode

TRACING_DIRECTORY = str(Path(sitecustomize.__file__).parent)


class CommandTrace:
    """Reads the event log that the injected `sitecustomize` module appends to."""

    def __init__(self, code: UserCode) -> None:
        self._recorder = DependencyRecorder(code)
        self._log = tempfile.NamedTemporaryFile(prefix="tiif-ray-trace-")  # noqa: SIM115
        self._unparsed = b""
        self._is_traced = False
        self._entry_files = code.entry_files
        self._scanned = {path: sitecustomize.hash_module(path) for path in code.scan_modules()}
        self.environment = {
            sitecustomize.LOG_VARIABLE: self._log.name,
            sitecustomize.PACKAGE_VARIABLE: code.package,
        }

    def save(self) -> None:
        """Record the new events. Raises ModelError if the code is not its cache key's."""
        *lines, self._unparsed = (self._unparsed + self._log.read()).split(b"\n")
        for event, path, digest in map(json.loads, lines):
            self._is_traced = True
            if event == "module":
                self._recorder.add_module(path, digest)
            elif event != "start":
                self._recorder.add_access(event, path)
        # `python -I` and `-S` skip sitecustomize: every module that may be imported counts then.
        for path in self._entry_files if self._is_traced else self._scanned:
            self._recorder.add_module(path, self._scanned[path])
        self._recorder.save()

    def close(self) -> None:
        self._log.close()
