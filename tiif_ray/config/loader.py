"""Load a job from a job file, a job record or a mapping, and apply command-line overrides."""

import functools
import operator
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import orjson

from tiif_ray.config.job import Job
from tiif_ray.config.overrides import KeyPath, apply_override, parse_override
from tiif_ray.config.yaml_reader import copy_plain_data, read_yaml, validate_config
from tiif_ray.errors import InputError
from tiif_ray.utils.filesystem import exists, read_file
from tiif_ray.utils.paths import is_uri, resolve_path, validate_path_encoding
from tiif_ray.utils.plugins import is_plugin
from tiif_ray.utils.redaction import REDACTED, register_secrets

JobLike = Job | Mapping[str, Any] | str | os.PathLike[str]

_MAX_RECORD_BYTES = 64 << 20


def load_job(
    job: JobLike,
    *,
    out: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
) -> tuple[Job, str]:
    """Return the job and its name for error messages. Each of `changes` is `KEY=VALUE`.

    This adds the job's `plugin_paths` to `sys.path` and registers its secrets for redaction.
    """
    source, name, base_directory = "job", "job", Path.cwd()
    if isinstance(job, Job | Mapping):
        data = copy_plain_data(dump_job(job) if isinstance(job, Job) else job, source)
    else:
        source = os.fspath(job)
        data, name = _read_job_file(source), Path(source).stem
        base_directory = base_directory if is_uri(source) else Path(source).absolute().parent
    overridden_paths = [apply_override(data, parse_override(change)) for change in overrides]
    if out is not None or "out" not in data:
        data["out"] = resolve_path(out or f"runs/{name}")
    _reject_redacted_values(data, source)
    register_secrets(data)
    if overridden_paths and base_directory != Path.cwd():
        _resolve_overridden_paths(data, overridden_paths, source)
    loaded_job = validate_config(Job, data, source, base_directory)
    loaded_job = _add_plugin_paths(loaded_job, base_directory)
    for _, text in _iterate_strings(dump_job(loaded_job)):  # Its paths are now absolute.
        validate_path_encoding(text)
    return loaded_job, source


def dump_job(job: Job) -> dict[str, Any]:
    """Return plain data that loads as the same job from any directory. It includes secrets."""
    return job.model_dump(mode="json", exclude_unset=True)


def _read_job_file(location: str) -> dict[str, Any]:
    """Read a YAML job file, or the job in a record (`jobs/<id>.json` of a run directory)."""
    if not location.lower().endswith(".json"):
        if is_uri(location):
            raise InputError(f"{location}: a job file must be local. Download it first.")
        return read_yaml(Path(location))
    try:
        document = orjson.loads(read_file(resolve_path(location), _MAX_RECORD_BYTES))
    except OSError as error:
        raise InputError(f"{location}: {error.strerror or error}.") from error
    except orjson.JSONDecodeError:
        document = None  # The YAML reader names the line.
    if isinstance(document, dict) and isinstance(document.get("job"), dict):
        data = dict(copy_plain_data(document["job"], location))
        run_directory = resolve_path(location).rpartition("/jobs/")[0]
        # The run directory may have been moved since the record was written.
        is_in_run_directory = run_directory and exists(f"{run_directory}/tiif-ray.json")
        return data | {"out": run_directory} if is_in_run_directory else data
    return read_yaml(Path(location))


def _iterate_strings(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _iterate_strings(child, (*path, key))
    elif isinstance(value, str):
        yield path, value


def _reject_redacted_values(data: dict[str, Any], source: str) -> None:
    keys = [".".join(map(str, path)) for path, text in _iterate_strings(data) if REDACTED in text]
    if keys:
        raise InputError(
            f"{source}: {', '.join(keys)}: a secret was replaced by {REDACTED} when this job was "
            f"saved. Give the value again with {' '.join(f'--set {key}=...' for key in keys)}"
        )


def _resolve_overridden_paths(data: dict[str, Any], paths: Sequence[KeyPath], source: str) -> None:
    """Make paths in overrides relative to the current directory, and not to the job file.

    Only the schema knows which values are paths, so the job is validated from the current
    directory, and the overridden values are taken from that result.
    """
    resolved = dump_job(validate_config(Job, data, source, Path.cwd()))
    for path in paths:
        is_lone_suite_key = path[0] == "suite" and len(path) > 1 and isinstance(path[1], str)
        resolved_path = ("suite", 0, *path[1:]) if is_lone_suite_key else path
        with suppress(LookupError, TypeError):  # A later override replaced its parent.
            value = functools.reduce(operator.getitem, resolved_path, resolved)  # type: ignore[arg-type]
            parent: Any = functools.reduce(operator.getitem, path[:-1], data)  # type: ignore[arg-type]
            parent[path[-1]] = value


def _add_plugin_paths(job: Job, base_directory: Path) -> Job:
    """Record `base_directory` in the job if it has a plug-in, so that a saved job finds it too."""
    directory = os.path.normpath(base_directory)
    packages = {
        text.partition(":")[0].partition(".")[0]
        for path, text in _iterate_strings(dump_job(job))
        if path[-1] == "backend" and is_plugin(text)
    }
    if "plugin_paths" not in job.model_fields_set and any(
        PathFinder.find_spec(package, [directory]) for package in packages
    ):
        job = job.model_copy(update={"plugin_paths": (directory,)})
    # They go before the current directory, which may have another module of the same name.
    for plugin_path in job.plugin_paths:
        if plugin_path not in sys.path:
            indices = (i for i, entry in enumerate(sys.path) if entry in ("", str(Path.cwd())))
            sys.path.insert(next(indices, len(sys.path)), plugin_path)
    return job
