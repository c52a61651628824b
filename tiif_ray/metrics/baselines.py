"""Resolve the `baseline` name, and pair each model with its baseline's grid point."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from tiif_ray.errors import InputError
from tiif_ray.metrics.suite_results import ModelInfo, SuiteResults
from tiif_ray.utils.suggestions import format_suggestion


class GridPoint(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def axes(self) -> Mapping[str, Any]: ...


def get_checkpoint_name(model: GridPoint) -> str:
    """Return the model's name without its grid point: `sana/step-100` or `sana`."""
    return model.name.rpartition("/")[0] if model.axes else model.name


def find_baseline_models(models: Iterable[GridPoint], name: str | None) -> list[str]:
    """Return the model called `name`, or else all grid points of the checkpoint called `name`."""
    models = list(models)
    exact = [model.name for model in models if model.name == name]
    return exact or [model.name for model in models if get_checkpoint_name(model) == name]


def pair_with_baselines(models: Sequence[ModelInfo], name: str | None) -> dict[str, str | None]:
    """Map each other model to its baseline, or to None if no single grid point matches."""
    baseline_names = find_baseline_models(models, name)
    points = [model for model in models if model.name in baseline_names]
    others = [model for model in models if model.name not in baseline_names]
    if baseline_names == [name]:
        return {model.name: name for model in others}
    return {model.name: _find_grid_point(points, model) for model in others if points}


def _find_grid_point(points: Sequence[ModelInfo], model: ModelInfo) -> str | None:
    """Match on the shared axes, then on the settings that differ between the remaining points."""
    points = [
        point
        for point in points
        if all(model.axes.get(axis, value) == value for axis, value in point.axes.items())
    ]
    for key, value in model.details.get("settings", {}).items():
        values = [point.details.get("settings", {}).get(key) for point in points]
        if any(other != values[0] for other in values):
            points = [point for point, other in zip(points, values, strict=True) if other == value]
    return points[0].name if len(points) == 1 else None


def set_baseline(results: SuiteResults, name: str) -> SuiteResults:
    """Return `results` with another baseline. The confirmation gets it if it has that model."""
    if not find_baseline_models(results.models, name):
        names = {model.name for model in results.models}
        names |= {get_checkpoint_name(model) for model in results.models}
        raise InputError(
            f"--baseline: {results.items.suite.name} has no model {name!r}. "
            f"{format_suggestion(name, names)}"
        )
    confirmation = results.confirmation and replace(results.confirmation, baseline=name)
    return replace(results, baseline=name, confirmation=confirmation)
