"""Create the spec of a judge from its config."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tiif_ray.backends import Evaluator, EvaluatorSpec, ResourceAllocation, ResourceRequest
from tiif_ray.config.evaluators import AnyJudgeConfig, ChatJudgeConfig, PluginJudgeConfig
from tiif_ray.errors import InputError
from tiif_ray.evaluators.judges.protocols import (
    SYSTEM_PROMPT,
    OfficialProtocolJudge,
    PerQuestionJudge,
)
from tiif_ray.evaluators.plugin import create_plugin_spec
from tiif_ray.llm.spec import ChatSpec
from tiif_ray.records import DEFAULT_MIN_MASS
from tiif_ray.utils.artifacts import Artifact
from tiif_ray.utils.hashing import compute_digest
from tiif_ray.utils.redaction import redact_secrets


def create_judge_spec(config: AnyJudgeConfig) -> EvaluatorSpec:
    """Every backend in `CHAT_BACKENDS` is a judge backend."""
    if isinstance(config, PluginJudgeConfig):
        return create_plugin_spec(
            config, _format_label(config, config.backend, config.options), "judge"
        )
    chat_spec = ChatSpec(config)
    label = _format_label(config, config.model, chat_spec.identity["options"])
    return ChatJudgeSpec(config, label, chat_spec)


def _format_label(config: AnyJudgeConfig, default_name: str, options: Mapping[str, Any]) -> str:
    label = f"{config.name or default_name} ({config.protocol})"
    # A digest, since options can be long.
    return (
        f"{label} options={compute_digest(redact_secrets(options))[:6]}"
        if options and not config.name
        else label
    )


@dataclass(frozen=True)
class ChatJudgeSpec:
    config: ChatJudgeConfig
    label: str
    chat_spec: ChatSpec

    @property
    def identity(self) -> Mapping[str, Any]:
        config = self.config
        identity = {**self.chat_spec.identity, "protocol": config.protocol}
        if config.protocol == "official":
            template_digest = compute_digest(SYSTEM_PROMPT, self.templates)
            return identity | {"template": template_digest, "temperature": config.temperature}
        if config.min_mass != DEFAULT_MIN_MASS:
            identity["min_mass"] = config.min_mass
        return identity | {"template": config.instruction}

    @cached_property
    def templates(self) -> tuple[str, ...]:
        """Read once and pickled with the spec, so that workers need no copy."""
        from tiif_ray.suites.download import load_official_templates, read_templates

        if self.config.templates:
            return read_templates(self.config.templates)
        try:
            return load_official_templates()
        except InputError as error:
            raise InputError(
                "judge.protocol: official needs TIIF-Bench's templates, and their download "
                f"failed. {error} Or set judge.templates to its eval/eval_with_vlm.py."
            ) from error

    @property
    def artifacts(self) -> Mapping[str, Artifact]:
        return self.chat_spec.artifacts

    def get_resource_request(self) -> ResourceRequest:
        return self.chat_spec.get_resource_request()

    def validate(self) -> None:
        self.chat_spec.validate()

    def open(self, allocation: ResourceAllocation, /) -> Evaluator:
        config = self.config
        if config.protocol == "per-question":
            chat = self.chat_spec.open(allocation)
            return PerQuestionJudge(chat, config.instruction, config.min_mass)
        templates = self.templates  # Fail before the model loads.
        chat = self.chat_spec.open(allocation)
        return OfficialProtocolJudge(chat, templates, config.temperature, config.attempts)
