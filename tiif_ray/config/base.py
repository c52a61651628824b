"""The base class and the field types of all config classes."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, ConfigDict, ValidationInfo

from tiif_ray.utils.hub import HUB_ID
from tiif_ray.utils.paths import resolve_path
from tiif_ray.utils.validation import StrictModel
from tiif_ray.utils.validation import Text as Text  # Config modules import their field types here.


class BaseConfig(StrictModel):
    """Field docstrings become the job reference and the JSON Schema."""

    model_config = ConfigDict(use_attribute_docstrings=True)


def get_base_directory(info: ValidationInfo) -> Path:
    """Return the directory that relative paths start from: see `validate_config`."""
    return (info.context or {}).get("base_directory") or Path.cwd()


def _resolve_location(value: str, info: ValidationInfo) -> str:
    return resolve_path(value, get_base_directory(info))


def _resolve_model_location(value: str, info: ValidationInfo) -> str:
    is_hub_id = HUB_ID.fullmatch(value) and not (get_base_directory(info) / value).exists()
    return value if is_hub_id else _resolve_location(value, info)


Location = Annotated[Text, AfterValidator(_resolve_location)]
"""A path or URI, made absolute."""

ModelLocation = Annotated[Text, AfterValidator(_resolve_model_location)]
"""A hub id, or else a Location. An existing directory has priority over a hub id."""
