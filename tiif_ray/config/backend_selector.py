"""Validate a union of config classes that is discriminated on the `backend` key."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

from pydantic import GetCoreSchemaHandler, ValidationInfo
from pydantic.fields import FieldInfo
from pydantic_core import CoreSchema, core_schema

from tiif_ray.config.base import BaseConfig
from tiif_ray.utils.plugins import is_plugin
from tiif_ray.utils.redaction import redact_secrets
from tiif_ray.utils.suggestions import format_suggestion

_PLUGIN_TAG = "plug-in"

ConfigClasses = Mapping[str, type[BaseConfig]]
"""By backend. The first is the default."""


@dataclass(frozen=True)
class BackendSelector:
    """`Annotated` metadata for a union whose first member is the default backend.

    Each member declares `backend` as a `Literal`, except the plug-in class, which declares a `str`.
    """

    expand_shorthand: Callable[[Any], Any] | None = None
    """Converts a string, or a mapping with a preset, to a plain mapping."""
    get_classes: Callable[[], ConfigClasses] | None = None
    """Replaces the annotated union, for members that cannot be imported where it is declared."""
    infer_backend: Callable[[Mapping[str, Any]], str | None] = lambda data: None
    """Returns the backend that keys other than `backend` select, if any."""

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        classes = self.get_classes() if self.get_classes else _get_member_classes(union)
        tags = {member: tag for tag, member in classes.items()}
        schema = core_schema.tagged_union_schema(
            {tag: handler.generate_schema(member) for tag, member in classes.items()},
            discriminator=lambda config: tags.get(type(config)),
        )
        input_schema = core_schema.union_schema([core_schema.str_schema(), schema])
        return core_schema.with_info_before_validator_function(
            partial(self._validate_config, classes),
            schema,
            json_schema_input_schema=input_schema if self.expand_shorthand else None,
        )

    def _validate_config(self, classes: ConfigClasses, data: Any, info: ValidationInfo) -> Any:
        """Validate with the selected class directly, so that error locations carry no union tag."""
        if isinstance(data, tuple(classes.values())):
            return data
        if self.expand_shorthand:
            data = self.expand_shorthand(data)
        if not isinstance(data, dict):
            raise ValueError(f"expected a mapping of settings, not {redact_secrets(data)!r:.80}.")
        backend = self.infer_backend(data) or str(data.get("backend", next(iter(classes))))
        selected_class = classes.get(_PLUGIN_TAG if is_plugin(backend) else backend)
        if selected_class is None:
            suggestion = format_suggestion(backend, classes.keys() - {_PLUGIN_TAG})
            if _PLUGIN_TAG in classes:
                suggestion += " A plug-in is named as my_package.module:ClassName."
            raise ValueError(f"backend: unknown backend {backend!r:.80}. {suggestion}")

        data = dict(data)
        for key in [key for key in data if key not in selected_class.model_fields]:
            defaults = _list_defaults(classes, key)
            value = tuple(data[key]) if isinstance(data[key], list) else data[key]
            if value in defaults:  # Another backend's key at its default requests nothing.
                del data[key]
            elif defaults:
                raise ValueError(f"{key} has no effect with backend {backend}. Remove it.")
        return selected_class.model_validate(data, context=info.context)


def get_field_default(field: FieldInfo) -> Any:
    return None if field.is_required() else field.get_default(call_default_factory=True)


def _list_defaults(classes: ConfigClasses, key: str) -> list[Any]:
    if key == "backend":
        return [next(iter(classes))]
    fields = (member.model_fields.get(key) for member in classes.values())
    return [get_field_default(field) for field in fields if field]


def _get_member_classes(union: Any) -> ConfigClasses:
    return {
        (get_args(member.model_fields["backend"].annotation) or [_PLUGIN_TAG])[0]: member
        for member in get_args(union)
    }
