"""The typed form of the scores. Field names are the keys of `scores.json`: do not rename them.

Scores are fractions, and None is a value that cannot be computed. See docs/scoring.md.
"""

from dataclasses import dataclass, field
from typing import Any

type ByLength[T] = dict[str, T]
type Scores = ByLength[float | None]
type Interval = list[float]
"""The lower and upper bound of a 95% confidence interval."""


@dataclass(frozen=True, kw_only=True)
class ByScope[T]:
    overall: ByLength[T]
    groups: dict[str, ByLength[T]]
    dimensions: dict[str, ByLength[T]]


@dataclass(frozen=True, kw_only=True)
class MeanScore:
    """Overall, averaged over the prompt lengths."""

    score: float | None
    interval: Interval | None


@dataclass(frozen=True, kw_only=True)
class PairedTest:
    """`interval` and `p` are those of this test alone; the other fields allow for its family."""

    difference: float
    interval: Interval
    p: float
    p_adjusted: float
    significant: bool
    detectable_difference: float
    """The smallest true difference that is significant with 80% probability."""


@dataclass(frozen=True, kw_only=True)
class PairedTests:
    mean: PairedTest | None
    overall: ByLength[PairedTest | None]
    dimensions: dict[str, ByLength[PairedTest | None]]


@dataclass(frozen=True, kw_only=True)
class BaselineTests(PairedTests):
    baseline: str


@dataclass(frozen=True, kw_only=True)
class AxisEffect(PairedTest):
    """`value` minus `reference` on one grid axis, averaged over the entry's matched models."""

    entry: str
    axis: str
    value: Any
    reference: Any
    pair_count: int


@dataclass(frozen=True, kw_only=True)
class PartialEstimate:
    overall: Scores
    mean: MeanScore


@dataclass(frozen=True, kw_only=True)
class Elimination:
    after: int
    """The number of prompts after which the race dropped the model."""
    estimate: PartialEstimate


@dataclass(frozen=True, kw_only=True)
class TruncationCounts:
    """The number of prompts truncated by any text encoder, and by each."""

    prompts: ByLength[int]
    encoders: dict[str, ByLength[int]]


@dataclass(frozen=True, kw_only=True)
class MissingResults:
    """Item counts, and the names and errors of the first items."""

    verdicts: int
    ocr: int
    ratings: int
    types: dict[str, ByLength[int]]
    items: list[str]
    failed: int
    failures: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class VerdictCounts:
    count: int
    yes: int
    without_probability: int
    off_topic: int


@dataclass(kw_only=True)
class ModelScores:
    complete: bool
    partial: bool
    images: int
    expected_images: int
    entry: str
    step: int | None
    axes: dict[str, Any]
    rewritten: bool
    failure: str | None
    dropped: Elimination | None
    unranked: str | None
    corrected: int
    published: bool
    overall: Scores
    groups: dict[str, Scores]
    dimensions: dict[str, Scores]
    types: dict[str, Scores]
    mean: MeanScore
    intervals: ByScope[Interval | None]
    length_gap: PairedTest | None = None
    skills: dict[str, Scores] = field(metadata={"omit_if_empty": True})
    soft: ByScope[float | None] | None
    ocr: dict[str, Scores]
    scorers: dict[str, Scores]
    refusals: int
    truncated: TruncationCounts
    missing: MissingResults
    verdicts: VerdictCounts
    tokens: dict[str, int]
    versus_baseline: BaselineTests | None = None
    versus_published: dict[str, PairedTest] | None = None
    caveats: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class RankedModel:
    model: str
    score: float
    interval: Interval
    """For the first model, adjusted for its selection."""
    rank: int
    tied_with_best: bool
    tied_with_next: bool | None
    p: float | None
    """The unadjusted p-value of the difference from the next model."""


@dataclass(frozen=True, kw_only=True)
class Winner:
    model: str
    score: float
    interval: Interval
    candidate_count: int
    best_set: list[str]
    """The models that may be the best, including any that a race dropped."""
    detectable_difference: float | None


@dataclass(frozen=True, kw_only=True)
class SuiteScores:
    suite: str
    checksum: str
    judge: str
    rule: str
    lengths: list[str]
    samples: int
    taxonomy: dict[str, list[str]]
    ocr: str | None
    ocr_note: str | None
    scorers: dict[str, str]
    controls: dict[str, Any]
    baseline: str | None
    baseline_models: list[str]
    complete: bool
    allow_partial: bool
    headline: list[str]
    notes: list[str]
    others: list[dict[str, Any]]
    winner: Winner | None
    ranking: list[RankedModel]
    axis_effects: list[AxisEffect]
    models: dict[str, ModelScores]
    confirmation: "SuiteScores | None"
