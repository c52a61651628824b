"""Create the spec of a scorer from its config."""

from collections.abc import Callable
from typing import Any

from tiif_ray.backends import EvaluatorSpec
from tiif_ray.config.evaluators import AnyScorerConfig, ClipScoreConfig, PluginScorerConfig
from tiif_ray.evaluators.plugin import create_plugin_spec
from tiif_ray.evaluators.scorers.clipscore import ClipScoreSpec

SCORER_BACKENDS: dict[type, Callable[[Any], EvaluatorSpec]] = {
    ClipScoreConfig: ClipScoreSpec,
    PluginScorerConfig: lambda config: create_plugin_spec(config, config.name, "score"),
}


def create_scorer_spec(config: AnyScorerConfig) -> EvaluatorSpec:
    return SCORER_BACKENDS[type(config)](config)
