"""Create the spec of an OCR engine from its config."""

from collections.abc import Callable
from typing import Any

from tiif_ray.backends import EvaluatorSpec
from tiif_ray.config.evaluators import AnyOcrConfig, EasyOcrConfig, PluginOcrConfig, RapidOcrConfig
from tiif_ray.evaluators.ocr.easyocr_backend import EasyOcrSpec
from tiif_ray.evaluators.ocr.rapidocr_backend import RapidOcrSpec
from tiif_ray.evaluators.plugin import create_plugin_spec

OCR_BACKENDS: dict[type, Callable[[Any], EvaluatorSpec]] = {
    EasyOcrConfig: EasyOcrSpec,
    RapidOcrConfig: RapidOcrSpec,
    PluginOcrConfig: lambda config: create_plugin_spec(config, config.backend, "read"),
}


def create_ocr_spec(config: AnyOcrConfig) -> EvaluatorSpec:
    return OCR_BACKENDS[type(config)](config)
