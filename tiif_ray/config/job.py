"""The job file's top level: which models to evaluate, on which suites, with which evaluators."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from tiif_ray.config.base import BaseConfig, Location, Text, get_base_directory
from tiif_ray.config.evaluators import (
    AnyJudgeConfig,
    AnyOcrConfig,
    AnyScorerConfig,
    EasyOcrConfig,
    VllmJudgeConfig,
)
from tiif_ray.config.models import ModelEntry
from tiif_ray.config.tracking import TrackingConfig
from tiif_ray.suites.loader import is_builtin
from tiif_ray.utils.paths import resolve_path


def _resolve_suite(reference: str, info: ValidationInfo) -> str:
    return reference if is_builtin(reference) else resolve_path(reference, get_base_directory(info))


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _parse_suite_entry(value: Any) -> Any:
    return value if isinstance(value, dict | SuiteEntry) else {"suite": value}


def _parse_suite_entries(value: Any) -> Any:
    return [_parse_suite_entry(entry) for entry in _wrap_in_list(value)]


Samples = Annotated[int, Field(ge=1, le=1000)]
Names = Annotated[
    tuple[Text, ...], BeforeValidator(_wrap_in_list, json_schema_input_type=str | list[str])
]


class SubsetConfig(BaseConfig):
    """Part of a suite. A bare number is short for `count`."""

    count: PositiveInt | None = None
    """The number of prompts to keep, stratified by type."""
    types: Names | None = None
    """The types or dimensions to keep."""
    lengths: Names | None = None
    """The prompt lengths to keep, such as `short`."""


SubsetOrCount = Annotated[
    SubsetConfig,
    BeforeValidator(
        lambda value: {"count": value} if isinstance(value, int) else value,
        json_schema_input_type=PositiveInt | SubsetConfig,
    ),
]


class SuiteEntry(BaseConfig):
    """One suite. Keys that it omits come from the job."""

    suite: Annotated[Text, AfterValidator(_resolve_suite)]
    """A built-in suite such as `tiif:testmini`, or the path of a suite file or directory."""
    samples: Samples | None = None
    """Images for each prompt of this suite."""
    subset: SubsetOrCount | None = None
    """The part of this suite to evaluate."""
    judge: AnyJudgeConfig | None = None
    """The judge for this suite."""
    settings: dict[str, Any] = {}
    """Generation settings that override each model's own on this suite."""


class RaceConfig(BaseConfig):
    """Early stopping for models that are significantly behind."""

    keep: PositiveInt = 1
    """The minimum number of models to evaluate in full."""


class ConfirmConfig(BaseConfig):
    """A second evaluation of the best models, on evidence that did not select them."""

    top: PositiveInt
    """How many of the best models on the job's first suite to evaluate again, besides the
    baseline."""
    suite: (
        Annotated[
            SuiteEntry, BeforeValidator(_parse_suite_entry, json_schema_input_type=str | SuiteEntry)
        ]
        | None
    ) = None
    """Another suite, from which the selecting prompts are removed. By default, the same suite with
    new seeds."""
    judge: AnyJudgeConfig | None = None
    """Another judge. By default, the one that selected the models."""


class WatchConfig(BaseConfig):
    """Settings of `run --watch`."""

    every: PositiveFloat = 30
    """Seconds between polls for new checkpoints."""
    settle: NonNegativeFloat = 60
    """Seconds for which a checkpoint's files must be unchanged, unless its entry has `ready`."""
    hours: PositiveFloat | None = None
    """Hours after which polling stops. By default it continues until the job is stopped."""


class ResourcesConfig(BaseConfig):
    """Overrides of the automatic placement. None of them changes a result."""

    executor: Literal["ray", "inline"] = "ray"
    """`inline` runs every worker in the calling process, one call at a time, for debugging."""
    gpus: NonNegativeInt | None = None
    """The maximum number of GPUs. Above 0, the job waits for GPU nodes; 0 uses only CPUs."""
    gpu_memory_gb: PositiveFloat | None = None
    """Each GPU's memory in GiB, overriding the detected value."""
    generators: PositiveInt | None = None
    """The maximum number of generator workers."""
    judges: PositiveInt | None = None
    """A fixed number of judge workers. By default it follows the backlog."""
    ocr_workers: PositiveInt | None = None
    """A fixed number of OCR workers. By default it follows the backlog."""
    share: bool = True
    """Whether a judge may share a GPU with a generator when both fit."""
    timeout: PositiveFloat = 3600
    """Seconds that a worker may take to load or to return a batch, and that the job waits for a
    GPU."""
    storage_wait: NonNegativeFloat = 300
    """Seconds for which writes are retried on a full disk or during a storage outage."""


class Job(BaseConfig):
    """An evaluation job."""

    suite: Annotated[
        tuple[SuiteEntry, ...],
        BeforeValidator(
            _parse_suite_entries, json_schema_input_type=str | SuiteEntry | list[str | SuiteEntry]
        ),
        Field(min_length=1),
    ]
    """One suite, or a list of them."""
    models: Annotated[tuple[ModelEntry, ...], Field(min_length=1)]
    """The model entries. Each expands to its checkpoints times its grid points."""
    out: Location
    """The run directory: a path that every node mounts, or an `s3://` URI."""
    seed: int = 0
    """The seed from which every image's seed and every subset is derived."""
    samples: Samples = 1
    """Images for each prompt."""
    subset: SubsetOrCount | None = None
    """The part of each suite to evaluate."""
    judge: AnyJudgeConfig | None = VllmJudgeConfig()
    """The model that answers the questions. Null runs only `scorers` and OCR."""
    ocr: AnyOcrConfig | None = EasyOcrConfig()
    """The OCR engine for prompts with text targets. Null omits GNED and recall."""
    scorers: tuple[AnyScorerConfig, ...] = ()
    """Metrics that give one number for each image, such as CLIPScore."""
    keep_images: bool = True
    """Whether images are stored. If false, they are evaluated from memory."""
    baseline: Text | None = None
    """The model, or the entry with a grid, that every other model is compared with."""
    race: RaceConfig | None = None
    """Stop evaluating models that are significantly behind."""
    confirm: ConfirmConfig | None = None
    """Evaluate the best models again on new evidence."""
    watch: WatchConfig = WatchConfig()
    """How `--watch` polls for checkpoints."""
    track: TrackingConfig | None = None
    """Experiment trackers that receive each model's scores."""
    plugin_paths: tuple[Location, ...] = ()
    """Directories that are searched for plug-in modules. By default, the job file's directory."""
    resources: ResourcesConfig = ResourcesConfig()
    """Overrides of the automatic placement."""

    @model_validator(mode="after")
    def _validate_names(self) -> Self:
        for field, entries in (("models", self.models), ("scorers", self.scorers)):
            names = [entry.name for entry in entries]
            if repeated := next((name for name in names if names.count(name) > 1), None):
                raise ValueError(f"{field}: two entries are named {repeated!r}. Rename one.")
        return self

    @model_validator(mode="after")
    def _validate_judge(self) -> Self:
        if self.judge or all(entry.judge for entry in self.suite):
            return self
        if not self.scorers:
            raise ValueError("judge: null needs at least one entry in scorers. Add one.")
        if key := "race" if self.race else "confirm" if self.confirm else None:
            raise ValueError(f"{key} ranks models by verdicts, but judge is null. Set a judge.")
        return self
