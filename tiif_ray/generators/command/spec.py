"""The `command` backend's config class and cache key."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, ValidationInfo, field_validator

from tiif_ray.backends import ResourceRequest
from tiif_ray.config.base import Text, get_base_directory
from tiif_ray.config.models import UserCodeEntry
from tiif_ray.config.sweep import ModelVariant
from tiif_ray.errors import InputError
from tiif_ray.generators.base import (
    BackendDefinition,
    GeneratorSpec,
    get_default_resource_request,
    resolve_user_sources,
)
from tiif_ray.generators.command.backend import CommandBackend, get_python_path
from tiif_ray.utils.hashing import compute_digest
from tiif_ray.utils.import_scanner import find_module_files
from tiif_ray.utils.paths import is_uri, resolve_path
from tiif_ray.utils.user_code import UserCode, get_checkpoint_patterns, is_input_path

_INTERPRETER = re.compile(r"(python|pypy)[\d.]*t?")
_ASSIGNMENT = re.compile(r"[-+\w.]+=")


def _split_command(command: Any) -> Any:
    return shlex.split(command) if isinstance(command, str) else command


class CommandEntry(UserCodeEntry):
    """Your own program, in any environment or language."""

    backend_type = "command"

    backend: Literal["command"] = "command"
    """The backend's name. `command` implies it."""
    command: Annotated[
        tuple[Text, ...],
        Field(min_length=1),
        BeforeValidator(_split_command, json_schema_input_type=str | list[str | int]),
    ]
    """The program and its arguments. Paths in it are relative to the job file."""
    timeout: PositiveFloat | None = None
    """Seconds that one batch may take; 600 by default."""

    @field_validator("command")
    @classmethod
    def _resolve_paths(cls, argv: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        base_directory = get_base_directory(info)

        def resolve_argument(argument: str) -> str:
            if option := re.match(r"--?[\w-]+=", argument):
                return option[0] + resolve_argument(argument[option.end() :])
            # A bare word may be a program on PATH or a value, even if a file has that name.
            is_path = argument.startswith(("./", "../", "~/")) or (
                re.search(r"[./]", argument) and os.path.lexists(base_directory / argument)
            )
            return resolve_path(argument, base_directory) if is_path else argument

        return tuple(map(resolve_argument, argv))


def _create_spec(model: ModelVariant) -> GeneratorSpec:
    entry = model.entry
    argv, named_paths, interpreters = [], {}, []
    for index, (prefix, name, value) in enumerate(_parse_arguments(entry.command)):
        if _INTERPRETER.fullmatch(Path(value).name) and (not index or shutil.which(value)):
            # Every virtual environment links to the same binary, so its directory counts too.
            interpreter = Path(shutil.which(value) or value)
            interpreters += [str(interpreter.parent), str(interpreter.resolve())]
            argv.append(f"{prefix}python")
            continue
        if name != "-c" and is_input_path(name, value):
            named_paths[f"command[{index}]"] = value
        if value.startswith("/") and re.search(r"\w", value):
            # Its content is in the key, and its directory changes with each Ray job submission.
            value = Path(value).name if entry.identity else f"<path {index}>"
        argv.append(prefix + value)
    sources = resolve_user_sources(model)
    if entry.identity:
        return GeneratorSpec(model, {"command": argv, "source": entry.identity}, sources)
    program_key = compute_digest(argv, interpreters, len(entry.code))
    user_code = _describe_program(model, program_key, named_paths)
    return GeneratorSpec(model, {"command": argv, "interpreter": interpreters}, sources, user_code)


def _parse_arguments(argv: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    """Yield each argument's `name=` prefix, the name of its option, and its value."""
    for previous, argument in zip(("", *argv), argv, strict=False):
        if assignment := _ASSIGNMENT.match(argument):
            yield assignment[0], assignment[0][:-1], argument[assignment.end() :]
        else:
            # A script after a flag, as in `python -O run.py`, is not the flag's value.
            is_value = re.fullmatch(r"-[-\w]+", previous) and not argument.endswith(".py")
            yield "", previous if is_value else "", argument


def _describe_program(
    model: ModelVariant, program_key: str, named_paths: dict[str, str]
) -> UserCode:
    entry, argv = model.entry, model.entry.command
    files = [resolve_path(path) for path in named_paths.values() if os.path.isfile(path)]  # noqa: PTH113
    scripts = [path for path in files if path.endswith(".py")]
    module = argv[argv.index("-m") + 1] if "-m" in argv[:-1] and not scripts else ""
    if not (files or module or entry.code or "-c" in argv):
        raise InputError(
            f"command {argv[0]} names no existing file, so a change to the program would not "
            "change its cache key. Correct its path, list its source under code, or set identity."
        )
    directories = [str(Path(script).parent) for script in scripts[:1]] or [str(Path.cwd())]
    search_path = tuple(map(resolve_path, (*directories, *get_python_path(entry.code))))
    module_files = list(find_module_files(module and f"{module}.__main__", search_path))
    for index, location in enumerate(entry.code):
        if not is_uri(location):
            named_paths[f"code[{index}]"] = location
    return UserCode(
        program_key=program_key,
        entry_files=tuple(module_files or scripts[:1]),
        package=module.partition(".")[0],
        search_path=search_path,
        named_paths=named_paths,
        checkpoint_patterns=get_checkpoint_patterns(entry.checkpoints),
    )


def _get_resource_request(spec: GeneratorSpec) -> ResourceRequest:
    if "/" in spec.model.entry.command[0]:  # A bare name may be on the workers' PATH only.
        _validate_executable(spec)
    return get_default_resource_request(spec)


def _validate_executable(spec: GeneratorSpec) -> None:
    if not shutil.which(executable := spec.model.entry.command[0]):
        raise InputError(f"command: {executable} is not an executable file. Correct its path.")


COMMAND = BackendDefinition(
    entry_class=CommandEntry,
    create_spec=_create_spec,
    create_backend=CommandBackend,
    get_resource_request=_get_resource_request,
    validate=_validate_executable,
)
