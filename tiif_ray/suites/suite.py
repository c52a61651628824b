"""A suite: prompts, and the questions that check them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tiif_ray.utils.hashing import compute_digest


@dataclass(frozen=True, slots=True)
class Question:
    text: str
    expected: bool = True
    parents: tuple[int, ...] = ()
    """The indices, within the same prompt, of the questions that this one depends on."""


@dataclass(frozen=True, slots=True)
class Prompt:
    type: str
    index: int
    """The index within its type, which names its files in the official layouts."""
    texts: Mapping[str, str]
    """The prompt text for each length, usually `short` and `long`."""
    questions: tuple[Question, ...]
    targets: tuple[str, ...] = ()
    """The text that the image must show. OCR reads the images of prompts that have any."""
    meta: Mapping[str, Any] = field(default_factory=dict)

    @property
    def id(self) -> str:
        return f"{self.type}/{self.index}"


@dataclass(frozen=True)
class Suite:
    name: str
    prompts: tuple[Prompt, ...]
    rule: str = "accuracy"
    """The name of the rule that aggregates verdicts into a score."""
    notes: tuple[str, ...] = ()
    """Caveats that are shown with its scores."""
    meta: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def lengths(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(length for prompt in self.prompts for length in prompt.texts))

    @cached_property
    def checksum(self) -> str:
        """A digest of all content that a score depends on."""
        rows = [
            (
                p.type,
                p.index,
                p.texts,
                p.targets,
                [(q.text, q.expected, q.parents) for q in p.questions],
            )
            for p in self.prompts
        ]
        return compute_digest(self.rule, rows)
