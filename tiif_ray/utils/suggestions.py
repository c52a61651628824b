"""Spelling suggestions for error messages."""

import difflib
from collections.abc import Iterable


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the choice closest to `word`, or else lists all `choices`."""
    choices = sorted(choices)
    if matches := difflib.get_close_matches(word[:200], choices, n=1):
        return f"Did you mean {matches[0]!r}?"
    return f"Choose from: {', '.join(choices)}."
