"""The entries under `models:`: base classes, and the union of every backend's config class."""

import functools
import glob
import re
from collections.abc import Mapping
from importlib import import_module
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tiif_ray.config.backend_selector import BackendSelector, get_field_default
from tiif_ray.config.base import BaseConfig, Location, ModelLocation, Text, get_base_directory
from tiif_ray.config.presets import Offload, Precision, Preset, load_presets
from tiif_ray.utils.hub import HUB_ID
from tiif_ray.utils.paths import resolve_path
from tiif_ray.utils.suggestions import format_suggestion

_CHECKPOINT_KEYS = ("step_pattern", "every", "every_steps", "last", "ready", "component")


def _resolve_checkpoint_location(value: str, info: ValidationInfo) -> str:
    # A pattern may match a directory that does not exist yet, so on the hub it needs hf://.
    base_directory = get_base_directory(info)
    is_local = glob.has_magic(value) or (base_directory / value.split("/")[0]).exists()
    is_hub_id = value.startswith("hf://") or (HUB_ID.fullmatch(value) and not is_local)
    return value if is_hub_id else resolve_path(value, base_directory)


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


_ONE_OR_MANY = BeforeValidator(_wrap_in_list, json_schema_input_type=str | list[str])
_CheckpointLocation = Annotated[Text, AfterValidator(_resolve_checkpoint_location)]


class BaseModelEntry(BaseConfig):
    """A key that only other backends accept reads as its default, as `checkpoints` does here."""

    backend_type: ClassVar[str]
    """The union's tag, and the backend's name in the registry."""

    name: Text
    """The model's name, and the prefix of its checkpoints' and grid points' names."""

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in (defaults := _collect_key_defaults()):
            return super().__getattr__(key)  # type: ignore[misc]
        return defaults[key]

    @property
    def preset_defaults(self) -> Preset:
        return load_presets()[self.preset] if self.preset else Preset()

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        parts = re.split(r"[/\\]", name)
        if not name.isprintable() or len(name) > 100 or {"", ".", ".."} & {*map(str.strip, parts)}:
            raise ValueError(f"{name!r:.110} cannot be a name. Use up to 100 printable characters.")
        return name


class ImagesEntry(BaseModelEntry):
    """Images that were generated elsewhere, and are only evaluated."""

    backend_type = "images"

    images: Location
    """A directory of images: in the official, GenEval or T2I-CompBench layout, with a Hugging Face
    metadata.csv or metadata.jsonl, or numbered."""


class GeneratorEntry(BaseModelEntry):
    """The keys of every generator backend."""

    settings: dict[str, JsonValue] = Field(default_factory=dict)
    """Generation settings, which override the preset's."""
    grid: dict[str, list[JsonValue]] = Field(default_factory=dict)
    """A list of values for each setting to sweep. Every combination is one model."""
    rewrites: Location | None = None
    """A JSON Lines file of texts that the generator receives instead of the suite's prompts."""

    @field_validator("grid")
    @classmethod
    def _validate_grid(cls, grid: dict[str, list[Any]]) -> dict[str, list[Any]]:
        for axis, values in grid.items():
            if not values or len(set(map(repr, values))) < len(values):
                raise ValueError(f"{axis} needs one or more values, each given once.")
        return grid


class LocalEntry(GeneratorEntry):
    """The keys of backends that load weights on the job's own workers."""

    model: ModelLocation | None = None
    """The base model's hub id, directory or s3:// URI."""
    revision: Text | None = None
    """The hub revision of `model`, or of the checkpoints when there is no `model`."""
    checkpoints: Annotated[tuple[_CheckpointLocation, ...], _ONE_OR_MANY] = ()
    """Checkpoint paths or glob patterns: local, s3:// or hf://."""
    step_pattern: str | None = None
    """A regular expression whose one group is the training step in a checkpoint's path."""
    every: PositiveInt = 1
    """Evaluate every Nth checkpoint."""
    every_steps: PositiveInt | None = None
    """Evaluate the checkpoints whose step is a multiple of this."""
    last: PositiveInt | None = None
    """Evaluate only the last N checkpoints."""
    ready: str | None = None
    """The file that marks a checkpoint as complete: a name inside it, or a suffix to its path."""
    device: Literal["gpu", "any", "cpu"] = "any"
    """`gpu` requires a GPU, `any` uses one if there is one, and `cpu` uses none."""
    batch_size: PositiveInt | None = None
    """The maximum number of images in one call. An out-of-memory error halves it."""
    memory_gb: PositiveFloat | None = None
    """The GPU memory of one worker in GiB, for placement."""

    @field_validator("step_pattern")
    @classmethod
    def _validate_step_pattern(cls, pattern: str | None) -> str | None:
        try:
            if pattern is not None and re.compile(pattern).groups != 1:
                raise re.error("it needs exactly one group")
        except re.error as error:
            raise ValueError(rf"{error}. Write it like 'iter(\d+)'.") from error
        return pattern

    @model_validator(mode="after")
    def _require_checkpoints(self) -> Self:
        for key in () if self.checkpoints else _CHECKPOINT_KEYS:
            if getattr(self, key) != _collect_key_defaults()[key]:
                raise ValueError(f"{key} has no effect without checkpoints. Add them.")
        return self


class NativeEntry(LocalEntry):
    """The keys of backends whose checkpoints tiif-ray loads itself."""

    preset: Text | None = None
    """A known model, which supplies defaults for `model`, `dtype` and `settings`."""
    dtype: Precision | None = None
    """The precision. By default the preset's or bfloat16 on a GPU, and float32 on a CPU."""
    missing_keys: Annotated[tuple[str, ...], _ONE_OR_MANY] = ()
    """Patterns of the weights that a checkpoint may lack. They keep the base model's values."""
    unexpected_keys: Annotated[tuple[str, ...], _ONE_OR_MANY] = ()
    """Patterns of a checkpoint's keys to ignore."""
    lora_alpha: PositiveFloat | None = None
    """The alpha that a LoRA was trained with, for checkpoints that do not record it."""
    allow_pickle: bool = False
    """Load checkpoints that contain arbitrary pickled objects, which can execute code."""

    @property
    def effective_offload(self) -> Offload:
        return self.offload or (self.preset_defaults.offload if self.gpus == 1 else "none")

    @field_validator("preset")
    @classmethod
    def _validate_preset(cls, preset: str | None) -> str | None:
        if preset is not None and preset not in load_presets():
            suggestion = format_suggestion(preset.lower(), load_presets())
            raise ValueError(f"unknown preset {preset!r}. {suggestion}")
        return preset

    @model_validator(mode="after")
    def _require_weights(self) -> Self:
        if self.preset and self.preset_defaults.backend != self.backend_type:
            raise ValueError(
                f"preset {self.preset} is not a {self.backend_type} model. Remove backend."
            )
        if not (self.model or self.preset or self.checkpoints):
            raise ValueError("nothing to evaluate. Give a preset, model, checkpoints or images.")
        return self


class UserCodeEntry(LocalEntry):
    """The keys of backends that run the user's own code."""

    gpus: PositiveInt = 1
    """The number of GPUs that one worker gets."""
    code: Annotated[tuple[Location, ...], _ONE_OR_MANY] = ()
    """More files and directories whose content is part of the cache key."""
    identity: Text | None = None
    """A version label that replaces modules, named files and the interpreter in the cache key."""

    @model_validator(mode="after")
    def _require_one_source_of_weights(self) -> Self:
        if self.model and self.checkpoints:
            raise ValueError("model and checkpoints both name the weights to load. Remove one.")
        return self


def get_entry_classes() -> dict[str, type[BaseModelEntry]]:
    """Return each backend's config class, by tag."""
    # Each class is defined in its backend's module, which imports this one.
    backends = import_module("tiif_ray.generators.registry").load_backends()
    return {kind: backend.entry_class for kind, backend in backends.items()} | {
        "images": ImagesEntry
    }


def _infer_backend(entry: Mapping[str, Any]) -> str | None:
    if entry.get("images"):
        return "images"
    if "backend" in entry:
        return None
    if entry.get("command"):
        return "command"
    return load_presets().get(str(entry.get("preset")), Preset()).backend


@functools.cache
def _collect_key_defaults() -> dict[str, Any]:
    return {
        key: get_field_default(field)
        for cls in reversed(get_entry_classes().values())
        for key, field in cls.model_fields.items()
    }


ModelEntry = Annotated[
    BaseModelEntry, BackendSelector(get_classes=get_entry_classes, infer_backend=_infer_backend)
]
"""One entry of any backend: a union that is discriminated by `backend`, built on first use."""
