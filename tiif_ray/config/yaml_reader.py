"""Read YAML 1.2 into plain data and config classes, within fixed size limits."""

import logging
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from tiif_ray.errors import InputError
from tiif_ray.utils.booleans import BOOLEAN_WORDS
from tiif_ray.utils.text_io import read_bytes
from tiif_ray.utils.validation import validate_data

logger = logging.getLogger(__name__)

MAX_BYTES = 1 << 20
MAX_DEPTH = 20
MAX_VALUES = 200_000
MAX_CHARACTERS = 4 << 20

_TAG_PREFIX = "tag:yaml.org,2002:"
_UNTYPED_SECTIONS = frozenset(("settings", "options", "grid", "processor"))
_FLAG_NAME = re.compile(
    r"(use|do|enable|disable|is|has|allow|enforce|force|skip|return|apply|trust|clean|keep)_\w+"
    r"|\w+_(enabled|disabled|upsampling)|enabled|disabled|verbose"
)
_SYNTAX_HINTS = {
    "alias": "Quote a value that starts with *.",
    "'\\t'": "Indent with spaces.",
    "escape": "Use single quotes around text with backslashes.",
    "mapping values": "Put a plain space after each key's colon, and quote a value that has one.",
}
_TEXT_NAME = re.compile(r"(\w+_)?(prompt|text)(_\d)?")


def read_yaml(path: Path) -> dict[str, Any]:
    data = parse_yaml(read_bytes(path, MAX_BYTES), str(path))
    if not isinstance(data, dict):
        raise InputError(f"{path}: expected a mapping, with one `key: value` on each line.")
    return data


def parse_yaml(document: bytes | str, source: str, key_path: tuple[str, ...] = ()) -> Any:
    """Return the document as plain data, with every alias expanded into an independent copy.

    `key_path` holds the keys that lead to the document, if it is one value of a larger config.
    """
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH + 1
    try:
        node = yaml.compose(document)
    except MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        problem = " ".join(filter(None, (error.context, error.problem)))
        if "depth" in problem:
            problem = f"nested more than {MAX_DEPTH} levels deep"
        hint = next((hint for word, hint in _SYNTAX_HINTS.items() if word in problem), "")
        raise InputError(f"{source}: {line}{problem:.200}. {hint or 'Correct the YAML.'}") from None
    except ReaderError as error:
        raise InputError(
            f"{source}: {error.reason} at offset {error.position}. Save the file as UTF-8."
        ) from None
    except (AssertionError, OverflowError, ValueError) as error:  # A bad directive or escape.
        raise InputError(f"{source}: {error}. Correct the YAML.") from None
    return node and _DataBuilder(yaml, source).build(node, key_path, depth=0)


def copy_plain_data(data: Any, source: str) -> Any:
    """Copy `data` that did not come from YAML, applying the same limits as `parse_yaml`."""
    limits = _Limits()

    def copy(value: Any, depth: int) -> Any:
        limits.add(value, depth)
        if isinstance(value, Mapping):
            return {copy(k, depth + 1): copy(v, depth + 1) for k, v in value.items()}
        return [copy(v, depth + 1) for v in value] if isinstance(value, list | tuple) else value

    try:
        return copy(data, 0)
    except ValueError as error:
        raise InputError(f"{source}: {error}") from None


def validate_config[T](
    schema: type[T], data: Mapping[str, Any], source: str, base_directory: Path
) -> T:
    """Return `data` as `schema`, with relative paths resolved from `base_directory`."""
    return validate_data(schema, dict(data), source, {"base_directory": base_directory})


@dataclass
class _Limits:
    """Counts values after alias expansion, since a short file can describe a huge value."""

    value_count: int = 0
    character_count: int = 0

    def add(self, value: Any, depth: int) -> None:
        self.value_count += 1
        self.character_count += len(value) if isinstance(value, str) else 0
        if depth > MAX_DEPTH:
            raise ValueError(f"nested more than {MAX_DEPTH} levels deep.")
        if self.value_count > MAX_VALUES or self.character_count > MAX_CHARACTERS:
            raise ValueError(
                f"exceeds the limit of {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters, "
                "counting every use of an alias."
            )
        if isinstance(value, str) and re.search("[\0\ud800-\udfff]", value):
            raise ValueError("a string contains NUL or an unpaired surrogate. Remove it.")
        if (isinstance(value, int) and not -(1 << 63) <= value < 1 << 64) or (
            isinstance(value, float) and not math.isfinite(value)
        ):
            raise ValueError("a number must be finite and fit in 64 bits. If it is text, quote it.")


class _DataBuilder:
    """Converts composed nodes to plain data. The library's constructor would share aliased values
    and expand merge keys without a limit."""

    def __init__(self, yaml: YAML, source: str) -> None:
        self._constructor, self._source, self._limits = yaml.constructor, source, _Limits()

    def build(self, node: Node, key_path: tuple[str, ...], depth: int) -> Any:
        try:
            value = self._build_scalar(node, key_path) if isinstance(node, ScalarNode) else None
            self._limits.add(value, depth)
            if isinstance(node, SequenceNode):
                return [self.build(child, key_path, depth + 1) for child in node.value]
            if isinstance(node, MappingNode):
                return self._build_mapping(node, key_path, depth + 1)
        except ValueError as error:
            raise InputError(f"{self._format_location(node, key_path)}: {error}") from None
        return value

    def _build_mapping(
        self, node: MappingNode, key_path: tuple[str, ...], depth: int
    ) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        explicit: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, ScalarNode):
                raise ValueError("a key must be plain text. Quote a value that starts with {{.")
            if key_node.tag == f"{_TAG_PREFIX}merge":
                value = self.build(value_node, key_path, depth)
                for mapping in reversed(value) if isinstance(value, list) else [value]:
                    if not isinstance(mapping, dict):
                        raise ValueError("`<<` takes a mapping or a list of mappings.")
                    merged |= mapping
                continue
            key = self.build(key_node, (), depth)
            if key in explicit:
                location = self._format_location(key_node, ())
                raise InputError(f"{location}: duplicate key {key!r:.80}. Remove one of the two.")
            explicit[key] = self.build(value_node, (*key_path, str(key)), depth)
        return merged | explicit

    def _build_scalar(self, node: ScalarNode, key_path: tuple[str, ...]) -> Any:
        tag = str(node.tag).removeprefix(_TAG_PREFIX)
        if tag == "str" and not node.style and node.value.lower() in BOOLEAN_WORDS:
            return self._build_boolean_word(node, key_path)
        if tag in ("str", "timestamp", "value", "merge"):  # The core schema has no dates.
            return node.value
        if tag not in ("null", "bool", "int", "float"):
            raise ValueError(f"the tag {tag:.80} is not supported. Remove it, or quote the value.")
        try:
            return getattr(self._constructor, f"construct_yaml_{tag}")(node)
        except (LookupError, ValueError):
            raise ValueError(
                f"{node.value!r:.40} is not a valid 64-bit {tag}. If it is text, quote it."
            ) from None

    def _build_boolean_word(self, node: ScalarNode, key_path: tuple[str, ...]) -> bool | str:
        """An unquoted yes, no, on or off is text, which pydantic converts for a bool field.

        Untyped sections have no such field, and "no" is truthy. There, a key that is named like a
        flag gets a bool, and `coerce_booleans` converts the rest by the receiver's signature.
        """
        if _UNTYPED_SECTIONS.isdisjoint(key_path[:-1]) or _TEXT_NAME.fullmatch(key_path[-1]):
            return str(node.value)
        value = BOOLEAN_WORDS[node.value.lower()]
        if _FLAG_NAME.fullmatch(key_path[-1]):
            return value
        logger.warning(
            '%s: %s is text in YAML 1.2, unless the parameter is declared bool. Write %s or "%s".',
            *(self._format_location(node, key_path), node.value, str(value).lower(), node.value),
        )
        return str(node.value)

    def _format_location(self, node: Node, key_path: tuple[str, ...]) -> str:
        return ": ".join((self._source, f"line {node.start_mark.line + 1}", *key_path[-1:]))[:500]
