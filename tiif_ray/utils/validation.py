"""Validate plain data against a pydantic schema, with errors that name the field and the fix."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from tiif_ray.errors import InputError
from tiif_ray.utils.redaction import redact_secrets
from tiif_ray.utils.suggestions import format_suggestion


class StrictModel(BaseModel):
    """A frozen model that rejects an unknown key and suggests the closest field."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                field = cls.model_fields.get("backend")
                backend = field and data.get("backend", field.default)
                scope = f" for backend {backend}" if isinstance(backend, str) else ""
                suggestion = format_suggestion(str(key), cls.model_fields)
                raise ValueError(f"unknown key {key!r:.80}{scope}. {suggestion}")
        return data


def _convert_to_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path | int) and not isinstance(value, bool) else value


Text = Annotated[str, BeforeValidator(_convert_to_text, json_schema_input_type=str | int)]
"""A string, which YAML or JSON may have parsed as an integer."""


def validate_data[T](
    schema: type[T], data: Any, source: str, context: Mapping[str, Any] | None = None
) -> T:
    """Return `data` as `schema`, or raise an InputError that starts with `source`."""
    try:
        return _get_adapter(schema).validate_python(data, context=context)  # type: ignore[arg-type]
    except ValidationError as error:
        details = error.errors()[0]
        path = _find_input_path(data, details["loc"], details)
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
        parts = (source, field.lstrip("."), _format_message(details))
        raise InputError(": ".join(filter(None, parts))) from None


@functools.lru_cache(maxsize=64)
def _get_adapter(schema: Any) -> TypeAdapter[Any]:
    return TypeAdapter(schema)


def _find_input_path(
    node: Any, location: Sequence[str | int], details: ErrorDetails
) -> list[str | int]:
    """Return the parts of pydantic's error `location` that the user wrote.

    Union members and the levels that a shorthand expands to are dropped. Such a level can equal a
    key, so the longest path wins, and on a tie the one that skips the first part.
    """
    if not location:
        return []
    part, remaining = location[0], location[1:]
    if not remaining and details["type"] == "missing":
        return [part]
    skipped = _find_input_path(node, remaining, details)
    if isinstance(node, Mapping):
        exists = part in node
    else:
        exists = isinstance(node, list | tuple) and isinstance(part, int) and part < len(node)
    if not exists:
        return skipped
    path = [part, *_find_input_path(node[part], remaining, details)]
    return path if len(path) > len(skipped) else skipped


def _format_message(details: ErrorDetails) -> str:
    value, context = details["input"], details.get("ctx", {})
    match details["type"]:
        case "value_error":
            return details["msg"].removeprefix("Value error, ")
        case "missing":
            return "is missing. Add it."
        case "literal_error" if isinstance(value, str):
            choices = re.findall(r"'([^']+)'", context["expected"])
            return f"unknown value {value!r:.80}. {format_suggestion(value, choices)}"
        case "string_type" if value is None:
            return "has no value. Add one."
        case "string_type" if isinstance(value, float | bool):
            return f"expected text, got {value!r}. Put the value in quotes."
        case "model_type" | "dict_type" | "model_attributes_type":
            message = "expected a mapping of `key: value` pairs"
        case "tuple_type" | "list_type":
            message = "expected a list"
        case _:
            message = details["msg"]
    return f"{message}, not {redact_secrets(value)!r:.80}."
