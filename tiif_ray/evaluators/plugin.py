"""A user's class as a judge, an OCR engine or a scorer."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, Literal

import numpy as np
from PIL.Image import Image

from tiif_ray.backends import Evaluator, ResourceAllocation, ResourceRequest
from tiif_ray.config.evaluators import PluginConfig
from tiif_ray.errors import ItemError
from tiif_ray.evaluators.base import SyncEvaluatorAdapter
from tiif_ray.records import (
    EvaluationInput,
    EvaluationResult,
    JudgeResult,
    OcrResult,
    ScorerResult,
)
from tiif_ray.utils.artifacts import Artifact, resolve_artifact
from tiif_ray.utils.paths import is_uri
from tiif_ray.utils.plugins import PluginLoader, describe_plugin
from tiif_ray.utils.user_code import UserCode

MethodName = Literal["judge", "read", "score"]


def create_plugin_spec(config: PluginConfig, label: str, method_name: MethodName) -> "PluginSpec":
    user_code = None
    if not config.identity:
        user_code = describe_plugin(config.backend, config.options, config.code)
    return PluginSpec(config, label, method_name, user_code)


@dataclass(frozen=True)
class PluginSpec:
    config: PluginConfig
    label: str
    method_name: MethodName
    user_code: UserCode | None
    """None if `identity` replaces the code in the cache key. The engine pins its version."""

    @property
    def identity(self) -> Mapping[str, Any]:
        code = self.user_code.identity if self.user_code else {"source": self.config.identity}
        return {"backend": self.config.backend, "options": self.config.options, **code}

    @cached_property
    def artifacts(self) -> Mapping[str, Artifact]:
        """The entries of `code` that `user_code` does not cover."""
        return {
            f"code{index}": resolve_artifact(location, is_code=True)
            for index, location in enumerate(self.config.code)
            if is_uri(location) or not self.user_code
        }

    def get_resource_request(self) -> ResourceRequest:
        return self.config.create_resource_request(0.0, batch_size=8)

    def validate(self) -> None:
        PluginLoader(self.config.backend, None).bind_options(self.config.options, self.method_name)

    def open(self, allocation: ResourceAllocation, /) -> Evaluator:
        loader = PluginLoader(self.config.backend, self.user_code)
        plugin = loader.create(self.config.options, self.method_name)

        def evaluate(image: Image, item: EvaluationInput) -> EvaluationResult:
            with loader.track_dependencies():
                return _METHOD_ADAPTERS[self.method_name](plugin, image, item)

        def close() -> None:
            with loader.track_dependencies():
                plugin.close()

        return SyncEvaluatorAdapter(evaluate, close if hasattr(plugin, "close") else None)


def _call_judge(plugin: Any, image: Image, item: EvaluationInput) -> JudgeResult:
    output = plugin.judge(image, list(item.questions))
    answers = output.tolist() if hasattr(output, "tolist") else output  # An array or a tensor.
    if not isinstance(answers, list | tuple) or len(answers) != len(item.questions):
        raise ItemError(f"judge() must return {len(item.questions)} answers, not {answers!r:.200}")
    if all(isinstance(answer, bool | np.bool_) for answer in answers):
        return JudgeResult(tuple(map(bool, answers)), "text")
    p_yes = tuple(float(answer) if isinstance(answer, Real) else math.nan for answer in answers)
    if not all(0 <= probability <= 1 for probability in p_yes):
        raise ItemError(f"judge() must return booleans or floats from 0 to 1, not {answers!r:.200}")
    return JudgeResult(tuple(probability > 0.5 for probability in p_yes), "probabilities", p_yes)


def _call_read(plugin: Any, image: Image, item: EvaluationInput) -> OcrResult:
    lines = plugin.read(image)
    if not isinstance(lines, list | tuple) or not all(isinstance(line, str) for line in lines):
        raise ItemError(f"read() must return a list of strings, not {lines!r:.200}")
    return OcrResult(tuple(lines))


def _call_score(plugin: Any, image: Image, item: EvaluationInput) -> ScorerResult:
    value = plugin.score(image, item.prompt)
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise ItemError(f"score() must return a finite number, not {value!r:.200}")
    return ScorerResult(float(value))


_METHOD_ADAPTERS: dict[str, Callable[[Any, Image, EvaluationInput], EvaluationResult]] = {
    "judge": _call_judge,
    "read": _call_read,
    "score": _call_score,
}
