"""YAML 1.1's boolean words, which YAML 1.2 reads as strings."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

BOOLEAN_WORDS = {"yes": True, "no": False, "on": True, "off": False}


def coerce_booleans(arguments: Mapping[str, Any], function: Callable[..., Any]) -> dict[str, Any]:
    """Convert yes, no, on and off in `arguments` where `function` declares a bool parameter.

    A parameter is boolean if its default is a bool, or if its annotation has bool and not str.
    """
    words = {
        name: BOOLEAN_WORDS[value.lower()]
        for name, value in arguments.items()
        if isinstance(value, str) and value.lower() in BOOLEAN_WORDS
    }
    parameters = inspect.signature(function).parameters if words else {}
    return dict(arguments) | {
        name: value
        for name, value in words.items()
        if name in parameters and _is_boolean(parameters[name])
    }


def _is_boolean(parameter: inspect.Parameter) -> bool:
    type_names = set(re.findall(r"\w+", str(parameter.annotation)))
    return isinstance(parameter.default, bool) or ("bool" in type_names and "str" not in type_names)
