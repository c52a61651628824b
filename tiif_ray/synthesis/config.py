"""The build spec, the concept pools and the meta-prompts."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Self, TypeVar

from pydantic import BeforeValidator, Field, model_validator

from tiif_ray.config.base import BaseConfig, Location, ModelLocation, Text
from tiif_ray.config.evaluators import AnyChatConfig
from tiif_ray.config.yaml_reader import read_yaml, validate_config
from tiif_ray.errors import InputError
from tiif_ray.utils.suggestions import format_suggestion
from tiif_ray.utils.text_io import validate_name

_DATA_DIRECTORY = Path(__file__).parent
PLACEHOLDER = re.compile(r"\{(?P<slot>(?P<pool>[a-z0-9]+)(?:_[ab])?)\}")

T = TypeVar("T")
_OneOrMore = Annotated[tuple[T, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
_Phrase = Annotated[Text, Field(min_length=1, max_length=200)]


class BuildConfig(BaseConfig):
    llm: AnyChatConfig
    """The model that writes the prompts and questions."""
    name: _Phrase | None = None
    out: Location | None = None
    """The suite file to write. Default: the spec's path with the suffix .jsonl."""
    seed: int = 0
    count: Annotated[int, Field(ge=1, le=1000)] = 10
    """The number of prompts of each type."""
    types: _OneOrMore[str] | None = None
    """By default all, or none if `prompts` is given."""
    theme: _Phrase | None = None
    sources: _OneOrMore[Text] = ()
    """Suites, or files with a prompt on each line, to extract the pools from."""
    pools: Location | None = None
    meta_prompts: Location | None = None
    designer: _OneOrMore[Text] = ()
    """Existing prompts for the `real_world` type."""
    prompts: _OneOrMore[Text] = ()
    """Existing prompts, which get only long versions and questions."""
    off_limits: _OneOrMore[Text] = ()
    """Suites or prompt files whose near-duplicates are rejected."""
    encoder: ModelLocation | None = None
    """A text encoder, to reject semantic near-duplicates as well as lexical ones."""
    similarity: Annotated[float, Field(gt=0, le=1)] = 0.85
    contrasts: bool = True
    """Add questions whose expected answer is no."""
    verify: bool = True
    """Have the model answer the questions from the prompt, and drop the mismatches."""
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    attempts: Annotated[int, Field(ge=1, le=20)] = 3

    @model_validator(mode="after")
    def _validate_not_empty(self) -> Self:
        if self.types == () and not self.prompts and not self.designer:
            raise ValueError("types, prompts and designer are all empty. Set at least one.")
        return self


class MetaPrompt(BaseConfig):
    ask: str
    example: str

    @property
    def slots(self) -> dict[str, str]:
        """The pool of each placeholder."""
        return {match["slot"]: match["pool"] for match in PLACEHOLDER.finditer(self.ask)}


class MetaPrompts(BaseConfig):
    stages: dict[str, str] = Field(default_factory=dict)
    samples: dict[str, _Phrase] = Field(default_factory=dict)
    types: dict[str, MetaPrompt] = Field(default_factory=dict)


class _PoolsFile(BaseConfig):
    pools: dict[str, Annotated[list[_Phrase], Field(min_length=1)]]


def fill_template(text: str, concepts: Mapping[str, str]) -> str:
    return PLACEHOLDER.sub(lambda match: concepts.get(match["slot"], match[0]), text)


def read_pools(path: Path | str = _DATA_DIRECTORY / "pools.yaml") -> dict[str, list[str]]:
    pools = validate_config(_PoolsFile, {"pools": read_yaml(Path(path))}, str(path), Path()).pools
    if any(pair.count(" / ") != 1 for pair in pools.get("opposites", ())):
        raise InputError(f"{path}: opposites: write each as `left / right`.")
    return {name: list(dict.fromkeys(entries)) for name, entries in pools.items()}


def read_meta_prompts(user_path: str | None) -> MetaPrompts:
    """Return the built-in meta-prompts, overridden by the entries of `user_path`."""
    defaults = _read_meta_prompts(_DATA_DIRECTORY / "meta_prompts.yaml")
    overrides = _read_meta_prompts(Path(user_path)) if user_path else MetaPrompts()
    for stage in overrides.stages.keys() - defaults.stages.keys():
        raise InputError(
            f"{user_path}: stages: unknown key {stage!r}. "
            + format_suggestion(stage, defaults.stages)
        )
    for prompt_type in overrides.types:
        try:
            validate_name(prompt_type)
        except ValueError as error:
            raise InputError(f"{user_path}: types: {error}") from None
    return MetaPrompts(**{key: value | getattr(overrides, key) for key, value in defaults})


def _read_meta_prompts(path: Path) -> MetaPrompts:
    return validate_config(MetaPrompts, read_yaml(path), str(path), Path())
