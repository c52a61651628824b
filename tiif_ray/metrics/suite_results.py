"""The input of scoring and reporting: one suite and one judge, over any number of models."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from tiif_ray.records import EncodedImage
from tiif_ray.suites.items import Items

if TYPE_CHECKING:
    from tiif_ray.metrics.model_totals import ModelTotals

NO_JUDGE = "no judge"
"""The judge label of a job with `judge: null`."""
JUDGE_PENDING = "no judge yet"
"""The judge label of images from `--only generate`."""

ITEM_RESULT_SCHEMA = pa.schema(
    [
        ("image", pa.string()),  # The id that SuiteResults.read_image accepts.
        ("refusal", pa.string()),  # If set, there is no image and every question counts as wrong.
        ("text", pa.string()),  # Text that the generator returned with the image.
        ("truncated", pa.list_(pa.string())),  # The text encoders that truncated the prompt.
        ("answers", pa.list_(pa.bool_())),  # True for yes, one for each of the prompt's questions.
        ("p_yes", pa.list_(pa.float32())),
        ("mass", pa.list_(pa.float32())),
        ("method", pa.string()),
        ("reply", pa.string()),
        ("input_tokens", pa.int64()),
        ("cached_tokens", pa.int64()),
        ("output_tokens", pa.int64()),
        ("lines", pa.list_(pa.string())),  # From OCR. Empty if it detected no text.
        ("failure", pa.string()),  # The latest failure of an item that is still incomplete.
    ]
)
"""One model's results, a row for each item. Null means missing. Each scorer adds a float column
named by `get_rating_column`."""


def get_rating_column(scorer: str) -> str:
    return f"rating:{scorer}"


def match_model_name(name: str, patterns: Iterable[str]) -> bool:
    """A pattern is a glob or a literal name, and also matches everything below that name."""
    return any(
        f"{name}/".startswith(f"{pattern}/") or fnmatch.fnmatchcase(f"{name}/", f"{pattern}/*")
        for pattern in patterns
    )


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    name: str
    entry: str = ""
    """The name of the job entry that defines it."""
    step: int | None = None
    axes: Mapping[str, Any] = field(default_factory=dict)
    """Its point on the entry's grid."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Its backend and settings, and under `weights` each artifact's location and digest."""
    rewritten: bool = False
    """Whether its generator received other prompt texts than the suite's."""
    dropped_after_prompt_count: int | None = None
    """The prompt count at which a race eliminated it."""
    failure: str | None = None
    """Why the whole model could not be evaluated."""

    # Set by readers, and never stored.
    unranked: str | None = None
    """Why it is excluded from the ranking, the significance tests and completeness."""
    required: bool = True
    """False if the selected job does not name it: its missing results leave the run complete."""
    corrected: int = 0
    """The number of answers that `--labels` changed."""
    published: bool = False
    """Whether it comes from the leaderboard."""

    def to_json(self) -> dict[str, Any]:
        """The keys are part of the storage format."""
        return {
            "name": self.name,
            "entry": self.entry,
            "step": self.step,
            "axes": dict(self.axes),
            "details": dict(self.details),
            "rewritten": self.rewritten,
            "dropped_after": self.dropped_after_prompt_count,
            "failure": self.failure,
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        return cls(
            name=document["name"],
            entry=document["entry"],
            step=document["step"],
            axes=document["axes"],
            details=document["details"],
            rewritten=document["rewritten"],
            dropped_after_prompt_count=document["dropped_after"],
            failure=document["failure"],
        )


@dataclass(frozen=True, kw_only=True)
class SanityCheckResults:
    """The results of the judge and OCR engine on control images. None means not measured."""

    blank_image_yes_rate: float | None = None
    """The judge's yes rate on a blank image, over questions that expect yes."""
    judge_passed: bool | None = None
    """Whether the judge answered yes to any question about a simple drawing."""
    ocr_passed: bool | None = None
    """Whether OCR recognised a rendered word."""

    def to_json(self) -> dict[str, Any]:
        """The `controls` object of the scores document."""
        return {
            "floor": self.blank_image_yes_rate,
            "says_yes": self.judge_passed,
            "ocr_reads": self.ocr_passed,
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> SanityCheckResults:
        return cls(
            blank_image_yes_rate=document["floor"],
            judge_passed=document["says_yes"],
            ocr_passed=document["ocr_reads"],
        )


@dataclass(frozen=True, kw_only=True)
class OtherRun:
    """The latest job that evaluated another dataset or judge in the same run directory."""

    suite: str
    judge: str
    seed: int
    samples: int
    job_id: str
    same_items: bool
    """Whether only the judge differs."""
    command: str
    """The shell command that prints its scores."""

    def to_json(self) -> dict[str, Any]:
        """An element of `others` in the scores document."""
        return {
            "suite": self.suite,
            "judge": self.judge,
            "seed": self.seed,
            "samples": self.samples,
            "job": self.job_id,
            "command": self.command,
        }


def get_null_locations(_model: ModelInfo, image_ids: pa.Array) -> pa.Array:
    return pa.nulls(len(image_ids), pa.string())


@dataclass(frozen=True, kw_only=True)
class SuiteResults:
    items: Items
    judge: str
    """The judge's label, including its protocol; or NO_JUDGE or JUDGE_PENDING."""
    models: Sequence[ModelInfo]
    read_item_results: Callable[[ModelInfo], pa.Table]
    """Read one model's ITEM_RESULT_SCHEMA table. Not cached: a sweep may not fit in memory."""
    read_totals: Callable[[ModelInfo], ModelTotals] | None = None
    """Read one model's cached totals. If None, they are computed from the item results."""
    read_image: Callable[[str], EncodedImage] | None = None
    """Raises CorruptImageError for an image that is corrupt, deleted or was never stored."""
    get_image_locations: Callable[[ModelInfo, pa.Array], pa.Array] = get_null_locations
    """Map one model's image ids to their paths or URIs. An unknown location is null."""
    ocr: str | None = None
    """The OCR engine's label, if OCR results are expected for the prompts that have targets."""
    scorers: Mapping[str, str] = field(default_factory=dict)
    """Each scorer's label, by name."""
    sanity_checks: SanityCheckResults = SanityCheckResults()
    baseline: str | None = None
    confirmation: SuiteResults | None = None
    """The best models and the baseline, evaluated again on independent items."""
    notes: Sequence[str] = ()
    other_runs: Sequence[OtherRun] = ()
    provenance: Mapping[str, Any] = field(default_factory=dict)
    """For a run directory: `id`, `job` (a runnable job), `started`, `versions`, `judge` (identity
    and weights) and `seconds` (`loading` and `working` by stage, and `gpu_held`)."""
