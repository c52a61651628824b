"""The job file's JSON Schema and its Markdown reference, both built from the config classes."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from tiif_ray.config.job import Job
from tiif_ray.utils.booleans import BOOLEAN_WORDS

Schema = dict[str, Any]

_REFERENCE_INTRODUCTION = """\
# Job file reference

Every key of a job file. [Jobs](jobs.md) explains the syntax, paths, overrides and limits.
A subheading names the backends that accept the keys below it. A key with no default is optional.
`tiif-ray schema --format markdown` generates this page from the config classes.
"""
_TABLE_HEADER = "| Key | Type | Default | Description |\n| --- | --- | --- | --- |\n"
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


class _SchemaGenerator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def bool_schema(self, schema: Any) -> JsonSchemaValue:
        return {"anyOf": [{"type": "boolean"}, {"enum": list(BOOLEAN_WORDS)}]}

    def tagged_union_schema(self, schema: Any) -> JsonSchemaValue:
        # `backend` is optional, so more than one class can match.
        return {"anyOf": super().tagged_union_schema(schema)["oneOf"]}

    def get_default_value(self, schema: Any) -> Any:
        default = super().get_default_value(schema)
        if hasattr(default, "model_dump"):  # Omit the nested defaults, which have their own keys.
            return default.model_dump(mode="json", include={"backend"})
        return default


def build_json_schema() -> Schema:
    schema = Job.model_json_schema(schema_generator=_SchemaGenerator)
    schema["required"].remove("out")  # The loader derives it from the file name.
    for definition in (schema, *schema["$defs"].values()):
        for documented in (definition, *definition.get("properties", {}).values()):
            if "description" in documented:
                documented["description"] = " ".join(documented["description"].split())
    return {"$schema": _SchemaGenerator.schema_dialect, **schema, "title": "tiif-ray job"}


def format_json_schema() -> str:
    return json.dumps(build_json_schema(), indent=1, ensure_ascii=False) + "\n"


def format_reference() -> str:
    """Return a section for the top level, and for each key that takes a mapping."""
    schema = build_json_schema()
    definitions, sections = schema["$defs"], [_REFERENCE_INTRODUCTION]
    headings: dict[str, str] = {}
    queue = [("Top level", [schema])]
    for heading, classes in queue:
        for config_class in classes:
            for key, field in config_class["properties"].items():
                names = [n for n in _iterate_references(field) if "properties" in definitions[n]]
                if new_names := [name for name in dict.fromkeys(names) if name not in headings]:
                    path = key if config_class is schema else f"{heading}.{key}"
                    headings |= dict.fromkeys(new_names, path)
                    queue.append((path, [definitions[name] for name in new_names]))
    for heading, classes in queue:
        sections.append(f"## {heading}\n\n{_format_tables(classes, headings)}")
    return "\n".join(sections)


def _iterate_references(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict) and "$ref" in schema:
        yield schema["$ref"].rpartition("/")[2]
    elif isinstance(schema, dict | list):
        for child in schema.values() if isinstance(schema, dict) else schema:
            yield from _iterate_references(child)


def _format_tables(classes: list[Schema], headings: dict[str, str]) -> str:
    """Return a table for each set of backends that share keys, the largest set first."""
    backends_by_row: dict[str, list[str]] = {}
    for config_class in classes:
        for key, field in config_class["properties"].items():
            row = _format_row(key, field, key in config_class.get("required", ()), headings)
            backends_by_row.setdefault(row, []).append(_get_backend_name(config_class))
    tables: dict[str, str] = {}
    for row, backends in sorted(backends_by_row.items(), key=lambda item: -len(item[1])):
        heading = "" if len(backends) == len(classes) else f"### {', '.join(backends)}\n\n"
        tables[heading] = tables.get(heading, heading + _TABLE_HEADER) + row
    return "\n".join(tables.values())


def _format_row(key: str, field: Schema, is_required: bool, headings: dict[str, str]) -> str:
    default = json.dumps(field.get("default"), ensure_ascii=False)
    types = [name for name in dict.fromkeys(_format_types(field, headings)) if name != default]
    default = "" if default in ("null", "[]", "{}", '""') else f"`{default}`"
    description = field.get("description", "").replace("|", "\\|")
    cells = (f"`{key}`", " or ".join(types), "required" if is_required else default, description)
    return f"| {' | '.join(cells)} |\n"


def _get_backend_name(config_class: Schema) -> str:
    properties = config_class["properties"]
    if "images" in config_class.get("required", ()):
        return "images"
    return str(properties.get("backend", {}).get("const", "plug-in"))


def _format_types(field: Schema, headings: dict[str, str]) -> Iterator[str]:
    if "anyOf" in field:
        options = [option for option in field["anyOf"] if option != {"enum": list(BOOLEAN_WORDS)}]
        if {"type": "string"} in options:  # `Text` also takes an integer, as its digits.
            options = [option for option in options if option != {"type": "integer"}]
        for option in options:
            yield from _format_types(option, headings)
    elif "$ref" in field:
        heading = headings.get(field["$ref"].rpartition("/")[2])
        yield f"[{heading}](#{heading.replace('.', '')})" if heading else "any"
    elif "const" in field or "enum" in field:
        yield from (f"`{value}`" for value in field.get("enum") or [field["const"]])
    elif field.get("type") == "array":
        item_types = dict.fromkeys(_format_types(field.get("items", {}), headings))
        yield f"list of {'/'.join(item_types)}"
    else:
        bounds = ", ".join(f"{sign} {field[key]}" for key, sign in _BOUNDS.items() if key in field)
        yield f"{field.get('type', 'any').replace('object', 'mapping')} {bounds}".strip()
