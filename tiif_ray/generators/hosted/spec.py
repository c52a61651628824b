"""The config classes, request settings and cache keys of the `openai` and `bfl` backends."""

import os
import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal
from urllib.parse import urlsplit

from pydantic import PositiveFloat, PositiveInt, field_validator

from tiif_ray.backends import ResourceRequest
from tiif_ray.config.base import Text
from tiif_ray.config.models import GeneratorEntry
from tiif_ray.config.sweep import ModelVariant
from tiif_ray.errors import InputError
from tiif_ray.generators.base import (
    BackendDefinition,
    GeneratorClient,
    GeneratorSpec,
    normalize_settings,
)

SELF_HOSTED_SETTINGS = {"output_format": "png", "response_format": "b64_json"}
"""SGLang otherwise returns a lossy JPEG, behind a URL."""


class HostedEntry(GeneratorEntry):
    """The keys of backends that call an HTTP API."""

    provider_url: ClassVar[str]
    default_key_variable: ClassVar[str]

    model: Text
    """The provider's name for the model."""
    base_url: str | None = None
    """The URL of a compatible server; by default the provider's."""
    identity: Text | None = None
    """Replaces `base_url` in the cache key, so that stored images survive a change of URL."""
    api_key_env: str | None = None
    """The environment variable with the API key; by default OPENAI_API_KEY or BFL_API_KEY."""
    concurrency: PositiveInt = 4
    """The maximum number of requests in flight."""
    requests_per_minute: PositiveFloat | None = None
    """The maximum request rate."""
    timeout: PositiveFloat | None = None
    """Seconds that one image may take; 600 by default."""

    def get_base_url(self) -> str:
        return self.base_url or self.provider_url

    def get_key_variable(self) -> str:
        return self.api_key_env or self.default_key_variable

    def read_api_key(self) -> str:
        """Raises InputError if it is unset and the server is the provider's, which needs one."""
        api_key = os.environ.get(self.get_key_variable(), "").strip()
        if not api_key and self.get_base_url() == self.provider_url:
            raise InputError(f"no API key. Set {self.get_key_variable()} on every node.")
        return api_key

    def build_request_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Add defaults, so that the server varies nothing from one prompt to the next."""
        if reserved := settings.keys() & {"prompt", "model", "n", "seed", "stream"}:
            raise InputError(f"{min(reserved)} is set by tiif-ray. Remove it from settings.")
        merged = self._apply_defaults(dict(settings))
        return {name: value for name, value in merged.items() if value is not None}

    def _apply_defaults(self, settings: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError

    @field_validator("base_url")
    @classmethod
    def _validate_base_url(cls, url: str | None) -> str | None:
        parts = urlsplit(url or "")
        if url and (parts.scheme not in ("http", "https") or "@" in parts.netloc or parts.query):
            raise ValueError("write it like https://host/v1, and keep the key in the environment.")
        return url and url.rstrip("/")


class OpenAiEntry(HostedEntry):
    """OpenAI's image API, or a compatible server such as SGLang or vLLM-Omni."""

    backend_type = "openai"
    provider_url = "https://api.openai.com/v1"
    default_key_variable = "OPENAI_API_KEY"

    backend: Literal["openai"] = "openai"
    """The backend's name."""

    def get_base_url(self) -> str:
        # If OPENAI_BASE_URL is set, OPENAI_API_KEY belongs to that server.
        return (self.base_url or os.environ.get("OPENAI_BASE_URL") or self.provider_url).rstrip("/")

    def is_self_hosted(self) -> bool:
        """Return False for OpenAI's own models, also behind Azure or a proxy: they take no seed."""
        hostname = urlsplit(self.get_base_url()).hostname or ""
        is_openai_model = re.search("gpt-image|dall-e", self.model)
        return not is_openai_model and not hostname.endswith((".openai.com", ".azure.com"))

    def _apply_defaults(self, settings: dict[str, Any]) -> dict[str, Any]:
        defaults = {"size": "1024x1024"}
        if self.get_base_url() == self.provider_url:
            defaults["quality"] = "medium"
        return defaults | (SELF_HOSTED_SETTINGS if self.is_self_hosted() else {}) | settings


class BflEntry(HostedEntry):
    """Black Forest Labs' API."""

    backend_type = "bfl"
    provider_url = "https://api.bfl.ai/v1"
    default_key_variable = "BFL_API_KEY"

    backend: Literal["bfl"] = "bfl"
    """The backend's name."""

    def _apply_defaults(self, settings: dict[str, Any]) -> dict[str, Any]:
        takes_ratio = re.search("ultra|kontext", self.model)
        size = {"aspect_ratio": "1:1"} if takes_ratio else {"width": 1024, "height": 1024}
        settings = {**size, "output_format": "png", "prompt_upsampling": False, **settings}
        if re.match(r"flux-2-(pro|max)", self.model):
            # These rewrite the prompt by default, and take disable_pup, not prompt_upsampling.
            settings.setdefault("disable_pup", not settings.pop("prompt_upsampling"))
        return settings


def _create_spec(model: ModelVariant) -> GeneratorSpec:
    entry = model.entry
    parameters = {
        "model": entry.model,
        "server": entry.identity or entry.get_base_url(),
        "settings": entry.build_request_settings(normalize_settings(model.settings)),
        "seeded": isinstance(entry, OpenAiEntry) and entry.is_self_hosted(),
    }
    return GeneratorSpec(model, parameters)


def _get_resource_request(spec: GeneratorSpec) -> ResourceRequest:
    # The batch size stays 1, so that each image is stored as soon as it is billed.
    in_flight = spec.model.entry.concurrency
    return ResourceRequest(device="remote", max_in_flight=in_flight, is_paid=True)


def _create_client(entry: Any) -> GeneratorClient:
    from tiif_ray.generators.hosted.clients import BflClient, OpenAiClient

    return OpenAiClient(entry) if isinstance(entry, OpenAiEntry) else BflClient(entry)


OPENAI, BFL = (
    BackendDefinition(
        entry_class=entry_class,
        create_spec=_create_spec,
        create_client=_create_client,
        get_resource_request=_get_resource_request,
        validate=lambda spec: spec.model.entry.read_api_key(),
    )
    for entry_class in (OpenAiEntry, BflEntry)
)
