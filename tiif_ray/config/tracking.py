"""The `track` section: experiment trackers that receive scores by training step."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from tiif_ray.config.base import BaseConfig, Location, Text
from tiif_ray.utils.paths import is_uri


def _validate_local(location: str) -> str:
    if is_uri(location):
        raise ValueError(f"{location} is a URI. Give a local directory.")
    return location


def _expand_project_shorthand(value: Any) -> Any:
    return {"project": value} if isinstance(value, str) else value


_LocalDirectory = Annotated[Location, AfterValidator(_validate_local)]


class WandbConfig(BaseConfig):
    """Weights & Biases. Omitted keys and the API key come from its own environment variables."""

    project: Text = "tiif-ray"
    """The W&B project."""
    entity: Text | None = None
    """The W&B user or team."""
    name: Text | None = None
    """The name of the W&B run. By default, the name of the run directory."""
    mode: Literal["online", "offline"] | None = None
    """`offline` writes the run to `dir`, for `wandb sync` to upload later."""
    dir: _LocalDirectory | None = None
    """The local directory for W&B's files."""


class TrackingConfig(BaseConfig):
    """Experiment trackers."""

    tensorboard: _LocalDirectory | None = None
    """A local TensorBoard log directory."""
    wandb: (
        Annotated[
            WandbConfig,
            BeforeValidator(_expand_project_shorthand, json_schema_input_type=str | WandbConfig),
        ]
        | None
    ) = None
    """A W&B project name, or W&B settings."""
