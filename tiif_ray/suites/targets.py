"""OCR targets: the words that a text-rendering prompt requests."""

import re
from dataclasses import replace

from tiif_ray.suites.suite import Prompt, Suite

MARKER = "with the text on it:"
NOTE_START = "Long-prompt OCR figures: "


def extract_quoted_targets(short_text: str) -> tuple[str, ...]:
    """Return the quoted strings after the benchmark's marker."""
    return tuple(
        re.findall(r'["“]([^"“”]+)["”]', " ".join(short_text.split()).partition(MARKER)[2])
    )


def find_missing_targets(prompt: Prompt, length: str) -> list[str]:
    """Return the targets that the text at `length` lacks as whole words, ignoring case."""
    text = _normalize_text(prompt.texts[length])
    return [t for t in prompt.targets if not _contains_whole_words(text, _normalize_text(t))]


def _contains_whole_words(text: str, words: str) -> bool:
    # Compiling a regular expression for each target would take most of a suite's load time.
    start = text.find(words)
    while start >= 0:
        end = start + len(words)
        if not (text[max(start - 1, 0) : start].isalnum() or text[end : end + 1].isalnum()):
            return True
        start = text.find(words, start + 1)
    return False


def add_target_note(suite: Suite) -> Suite:
    """Return `suite` with a note on how many long prompts lack an OCR target."""
    prompts = [p for p in suite.prompts if p.targets and "long" in p.texts]
    notes = [note for note in suite.notes if not note.startswith(NOTE_START)]
    if mismatch_count := sum(bool(find_missing_targets(prompt, "long")) for prompt in prompts):
        notes.append(
            f"{NOTE_START}{mismatch_count} of the {len(prompts)} long text prompts drop or garble "
            "a target word, which GNED and recall still look for."
        )
    return replace(suite, notes=tuple(notes))


def _normalize_text(text: str) -> str:
    return " ".join(text.casefold().replace("’", "'").split())
