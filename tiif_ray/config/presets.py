"""Model presets, read from presets.yaml."""

import functools
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from tiif_ray.config.base import BaseConfig
from tiif_ray.config.yaml_reader import read_yaml

Precision = Literal["bfloat16", "float16", "float32"]
Offload = Literal["none", "model", "sequential"]


class Preset(BaseConfig):
    """The defaults of a model entry. These field defaults apply to an entry without a preset."""

    backend: str = "diffusers"
    model: str | None = None
    dtype: Precision | None = None
    """The precision on a GPU."""
    component_dtypes: dict[str, Precision] = Field(default_factory=dict)
    """The components whose precision on a GPU differs from `dtype`."""
    batch_size: int | None = None
    memory_gb: float | None = None
    offload: Offload = "none"
    settings: dict[str, Any] = Field(default_factory=dict)
    source: str = ""
    """The origin of its settings."""


@functools.cache
def load_presets() -> dict[str, Preset]:
    document = read_yaml(Path(__file__).with_suffix(".yaml"))
    return {name: Preset(**fields) for name, fields in document.items()}
