"""Apply `--set KEY=VALUE` overrides to a job's plain data."""

import re
from dataclasses import dataclass
from typing import Any

from tiif_ray.config.evaluators import expand_judge_shorthand
from tiif_ray.config.yaml_reader import parse_yaml
from tiif_ray.errors import InputError
from tiif_ray.utils.suggestions import format_suggestion

KeyPath = tuple[str | int, ...]

_SHORTHAND_KEYS = {
    "subset": "count",
    "wandb": "project",
    "suite": "suite",
    "scorers": "backend",
    "ocr": "backend",
}
"""For a key that takes a scalar in place of a mapping, the mapping key that the scalar sets."""


@dataclass(frozen=True, slots=True)
class Override:
    key: str
    value: Any


def parse_override(assignment: str) -> Override:
    key, separator, text = assignment.partition("=")
    key = re.sub(r"\[([^\]]*)\]", r".\1", key.strip()).strip(".")
    if not separator or not key:
        raise InputError(f"--set {assignment:.80}: write KEY=VALUE, such as judge.model=org/name.")
    # YAML would read a glob as an alias, and a colour as a comment.
    is_literal = text.startswith(("*", "#"))
    value = text if is_literal else parse_yaml(text, f"--set {key}", tuple(key.split(".")))
    return Override(key, value)


def apply_override(data: dict[str, Any], override: Override) -> KeyPath:
    """Modify `data`, which must not share containers, and return the path of the new value."""
    node: Any = data
    path: KeyPath = ()
    remaining_key = override.key
    selector: str | int
    while True:
        if isinstance(node, list):
            selector, remaining_key = _select_entry(node, remaining_key, path, override)
        else:
            selector, remaining_key = _select_key(node, remaining_key)
        path += (selector,)
        if not remaining_key:
            node[selector] = override.value
            return path
        child = node.get(selector) if isinstance(node, dict) else node[selector]
        node[selector] = _expand_shorthand(child, path, remaining_key)
        node = node[selector]
        if not isinstance(node, dict | list):
            raise InputError(
                f"--set {override.key}: {_format_path(path)} is a single value, so it has no key "
                f"{remaining_key!r}."
            )


def _expand_shorthand(value: Any, path: KeyPath, remaining_key: str) -> Any:
    if value is None:
        return {}
    key = str(path[-2] if isinstance(path[-1], int) else path[-1])
    if path == ("suite",) and not isinstance(value, list):
        # A lone suite takes its keys directly, and is also entry 0.
        return [value] if re.match(r"0(\.|$)", remaining_key) else _expand_entry(key, value)
    if key == "judge" and isinstance(value, str):
        judge = expand_judge_shorthand(value)
        # A preset's defaults depend on the other keys, so validation applies them later.
        return {"preset": value} if "preset" in judge else judge
    return _expand_entry(key, value)


def _expand_entry(key: str, value: Any) -> Any:
    is_shorthand = key in _SHORTHAND_KEYS and not isinstance(value, dict | list)
    return {_SHORTHAND_KEYS[key]: value} if is_shorthand else value


def _select_key(mapping: dict[Any, Any], key: str) -> tuple[str, str]:
    """Split `key` after the longest existing key, which may contain dots, or at its first dot."""
    candidates = [name for name in mapping if f"{key}.".startswith(f"{name}.")]
    name = max(map(str, candidates), key=len, default=key.partition(".")[0])
    return name, key[len(name) + 1 :]


def _select_entry(
    entries: list[Any], key: str, path: KeyPath, override: Override
) -> tuple[int, str]:
    indices = {str(index): index for index in range(len(entries))}
    is_named = path[-1] in ("models", "suite", "scorers")
    names = {_get_name(entry): index for index, entry in enumerate(entries) if is_named}
    selector, remaining_key = _select_key(indices | names, key)
    if selector not in indices | names:
        raise InputError(
            f"--set {override.key}: {_format_path(path)} has no entry {selector!r}. "
            + format_suggestion(selector, list(names or indices)[:50])
        )
    return (indices | names)[selector], remaining_key


def _get_name(entry: Any) -> str:
    if isinstance(entry, dict):
        return str(entry.get("name") or entry.get("suite") or entry.get("backend") or "")
    return str(entry)


def _format_path(path: KeyPath) -> str:
    return ".".join(map(str, path))
