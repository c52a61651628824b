"""Checks for suite content that would make scores wrong without causing an error."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tiif_ray.errors import InputError
from tiif_ray.suites.alignment import find_misplaced_questions
from tiif_ray.suites.loader import load_suite
from tiif_ray.suites.suite import Prompt, Suite
from tiif_ray.suites.targets import find_missing_targets
from tiif_ray.suites.taxonomy import TYPES

logger = logging.getLogger(__name__)

_MAX_LISTED_ISSUES = 4


@dataclass(frozen=True, slots=True)
class ValidationIssue:
    kind: str
    message: str
    is_error: bool = False
    """Whether a job rejects the suite. Other issues are logged as warnings."""


def check_suite(reference: str) -> tuple[Suite, list[ValidationIssue]]:
    """Return the readable part of a suite, and all of its issues."""
    errors: list[str] = []
    suite = load_suite(reference, errors.append)
    issues = [ValidationIssue("unreadable", message, is_error=True) for message in errors]
    return suite, issues + _find_issues(suite)


def validate_suite(suite: Suite) -> None:
    """Raise InputError if question rows are swapped or shifted, and log all other issues."""
    if suite.name.startswith("tiif:") and "commit" in suite.meta:
        return  # The published data matched its checksum, and its known faults are in its notes.
    issues = _find_issues(suite)
    errors = [issue for issue in issues if issue.is_error]
    if errors and not suite.meta.get("allow_misplaced_questions"):
        raise InputError(
            f"{suite.name}: the questions of {len(errors)} prompts belong to other prompts. "
            f"{_format_messages(errors)} Put the rows in the same order; `tiif-ray suite check` "
            "lists all of them."
        )
    for kind in dict.fromkeys(issue.kind for issue in issues):
        messages = _format_messages([issue for issue in issues if issue.kind == kind])
        logger.warning("%s: %s: %s", suite.name, kind, messages)


def format_issue_summary(issues: Sequence[ValidationIssue]) -> str:
    counts = Counter(issue.kind for issue in issues)
    return ", ".join(f"{kind}: {count}" for kind, count in counts.items()) or "no faults found"


def _format_messages(issues: Sequence[ValidationIssue]) -> str:
    text = " ".join(issue.message for issue in issues[:_MAX_LISTED_ISSUES])
    omitted_count = len(issues) - _MAX_LISTED_ISSUES
    return f"{text} ({omitted_count} more.)" if omitted_count > 0 else text


def _find_issues(suite: Suite) -> list[ValidationIssue]:
    return [
        *_check_alignment(suite),
        *_check_duplicates(suite),
        *_check_targets(suite),
        *_check_lengths(suite),
        *_check_type_names(suite),
    ]


def _normalize_text(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))


def _check_alignment(suite: Suite) -> Iterator[ValidationIssue]:
    for match in find_misplaced_questions(suite.prompts):
        if match.is_whole_row:
            problem = f"its questions, such as {match.question!r}, fit {match.other_prompt.id}"
            problem += " and not their own prompt"
        else:
            problem = f"{match.question!r} shares no content word with its prompt, but does with "
            problem += match.other_prompt.id
        message = f"{match.prompt.id}: {problem}."
        yield ValidationIssue("misplaced questions", message, match.is_confirmed)


def _check_duplicates(suite: Suite) -> Iterator[ValidationIssue]:
    first_prompts: dict[tuple[str, str], Prompt] = {}
    for prompt in suite.prompts:
        originals = {
            length: first_prompts.setdefault((length, _normalize_text(text)), prompt)
            for length, text in prompt.texts.items()
        }
        if lengths := [length for length, original in originals.items() if original is not prompt]:
            message = f"{prompt.id}: its {lengths[0]} prompt repeats {originals[lengths[0]].id}."
            yield ValidationIssue("duplicate prompts", message)
        answers_by_question: dict[str, list[bool]] = defaultdict(list)
        for question in prompt.questions:
            if answers := answers_by_question[_normalize_text(question.text)]:
                conflict = "" if question.expected in answers else ", expecting the opposite answer"
                message = f"{prompt.id}: asks {question.text!r} again{conflict}."
                yield ValidationIssue("duplicate questions", message)
            answers.append(question.expected)


def _check_targets(suite: Suite) -> Iterator[ValidationIssue]:
    for prompt in suite.prompts:
        if prompt.type == "text" and not prompt.targets:
            yield ValidationIssue("missing targets", f"{prompt.id}: has no target words for OCR.")
        for length in prompt.texts:
            if missing := ", ".join(map(repr, find_missing_targets(prompt, length))):
                message = f"{prompt.id}: the {length} prompt lacks {missing}."
                yield ValidationIssue("missing targets", message)


def _check_lengths(suite: Suite) -> Iterator[ValidationIssue]:
    for prompt in suite.prompts:
        if missing := [length for length in suite.lengths if length not in prompt.texts]:
            message = f"{prompt.id}: has no {missing[0]} prompt, as others do."
            yield ValidationIssue("missing lengths", message)


def _check_type_names(suite: Suite) -> Iterator[ValidationIssue]:
    """`Text` for `text` would be scored as a separate dimension."""
    spellings = {_normalize_text(prompt_type): prompt_type for prompt_type in TYPES}
    for prompt_type in dict.fromkeys(prompt.type for prompt in suite.prompts):
        canonical = spellings.setdefault(_normalize_text(prompt_type), prompt_type)
        if canonical != prompt_type:
            message = f"{prompt_type!r} is scored separately from {canonical!r}."
            yield ValidationIssue("misspelt types", message)
