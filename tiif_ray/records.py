"""The typed values that pass between stages."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from PIL.Image import Image

DEFAULT_MIN_MASS = 0.5
"""A verdict from probabilities needs P(yes) + P(no) above this."""


@dataclass(frozen=True, slots=True)
class Picture:
    """A generator's output for one prompt: an image, or a refusal."""

    image: Image | bytes | None = None
    """Bytes are an encoded file, which is stored unchanged."""
    refusal: str | None = None
    """Why the model refused. Every question about a refused prompt counts as incorrect."""
    text: str | None = None
    """Reasoning or a revised prompt that came with the image."""
    truncated: tuple[str, ...] = ()
    """The text encoders that truncated the prompt."""


@dataclass(frozen=True, slots=True)
class EncodedImage:
    id: str
    """The digest of `data`, then the extension of its format."""
    data: bytes
    pixels: Image | None = field(default=None, compare=False, repr=False)
    """The decoded RGB image, if the caller has it. `data` may then be empty."""


@dataclass(frozen=True, slots=True)
class EvaluationInput:
    """What an evaluator needs to know about an image's item."""

    questions: tuple[str, ...]
    prompt: str
    seed: int


@dataclass(frozen=True, slots=True)
class JudgeResult:
    """A judge's answers to all the questions about one image, in their order."""

    answers: tuple[bool, ...]
    method: Literal["probabilities", "text"]
    p_yes: tuple[float, ...] | None = None
    """P(yes) / (P(yes) + P(no))."""
    mass: tuple[float, ...] | None = None
    """P(yes) + P(no), for the first token of the reply."""
    reply: str | None = None
    served_model_id: str | None = None
    """The model ID that the server reported."""
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    finish_reason: Literal["stop"] = "stop"
    """A truncated reply is never a result. Stored rows without this value were not validated."""


@dataclass(frozen=True, slots=True)
class OcrResult:
    """The lines of text that OCR found in one image."""

    lines: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class ScorerResult:
    """A scorer's value for one image and its prompt."""

    value: float


EvaluationResult = JudgeResult | OcrResult | ScorerResult
