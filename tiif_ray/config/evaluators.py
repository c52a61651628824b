"""One config class for each judge, OCR, scorer and chat backend."""

import os
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    field_validator,
    model_validator,
)

from tiif_ray.backends import ResourceRequest
from tiif_ray.config.backend_selector import BackendSelector
from tiif_ray.config.base import BaseConfig, Location, ModelLocation, Text
from tiif_ray.config.leaderboard_judge import LEADERBOARD_MODEL, LEADERBOARD_PRESET
from tiif_ray.records import DEFAULT_MIN_MASS
from tiif_ray.utils.plugins import PLUGIN, is_plugin

CLIP = "openai/clip-vit-base-patch32"
DEFAULT_JUDGE_MODEL = "Qwen/Qwen2.5-VL-7B-Instruct"

Device = Literal["any", "gpu", "cpu"]
Fraction = Annotated[float, Field(ge=0, le=1)]
Concurrency = Annotated[int, Field(ge=1, le=1000)]
Name = Annotated[Text, Field(min_length=1)]


class BackendConfig(BaseConfig):
    backend: str
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """Further arguments for the library, the server or the plug-in's constructor."""


class GpuConfig(BackendConfig):
    gpus: PositiveInt = 1
    """The number of GPUs for one worker."""
    memory_gb: PositiveFloat | None = None
    """GPU memory to reserve for one worker, in GiB. By default it is estimated."""


class DeviceConfig(GpuConfig):
    device: Device = "any"
    """Where it runs. `any` takes a GPU if there is one."""

    def create_resource_request(self, estimated_gb: float, batch_size: int) -> ResourceRequest:
        return ResourceRequest(
            device=self.device,
            gpus=self.gpus,
            memory_gb=self.memory_gb or estimated_gb,
            batch_size=batch_size,
        )


class PluginConfig(DeviceConfig):
    backend: Annotated[str, Field(pattern=f"^{PLUGIN.pattern}$")]
    """The plug-in's class, as `my_package.module:ClassName`."""
    identity: Text | None = None
    """A version string that replaces the plug-in's source code in the cache key."""
    code: tuple[Location, ...] = ()
    """Further files and directories, such as weights, whose content is in the cache key."""


class WeightsConfig(GpuConfig):
    model: ModelLocation
    """A hub repository ID, or a directory."""
    revision: Text | None = None
    """The hub branch, tag or commit."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is the weights' own precision, except that transformers uses float32 on a CPU."""
    trust_remote_code: bool = False
    """Whether to run Python code from the model's repository."""
    allow_pickle: bool = False
    """Whether to read `.bin` weights if there are no safetensors."""


class LocalChatConfig(WeightsConfig):
    processor: dict[str, JsonValue] = Field(default_factory=dict)
    """Arguments for the model's image processor, such as `max_pixels`."""


class VllmChatConfig(LocalChatConfig):
    """A model in vLLM's asynchronous engine."""

    backend: Literal["vllm"] = "vllm"
    """Selects vLLM."""
    quantization: str | None = None
    """How vLLM quantises the weights as it loads them, such as `fp8_per_tensor`."""
    concurrency: Concurrency = 64
    """The maximum number of images in the engine."""


class TransformersChatConfig(LocalChatConfig, DeviceConfig):
    """A model in transformers."""

    backend: Literal["transformers"]
    """Selects transformers."""
    concurrency: ClassVar[int] = 64


class OpenAiChatConfig(BackendConfig):
    """A model behind an OpenAI-compatible server."""

    backend: Literal["openai"]
    """Selects the chat completions API."""
    model: Text
    """The server's name for the model."""
    base_url: str | None = None
    """The API's URL. By default, `OPENAI_BASE_URL` or else OpenAI's."""
    identity: Text | None = None
    """A name that replaces `base_url` in the cache key, so that the server may move."""
    api_key_env: str = "OPENAI_API_KEY"
    """The environment variable that holds the API key."""
    api_version: Text | None = None
    """Azure OpenAI's API version. With it, `model` is the name of a deployment."""
    concurrency: Concurrency = 64
    """The maximum number of requests in flight."""
    retries: Annotated[int, Field(ge=0, le=20)] = 8
    """The number of retries of a request after a transient error."""
    timeout: PositiveFloat = 120
    """Seconds to wait for one response."""

    def get_custom_url(self) -> str | None:
        """Return the server's URL, or None for OpenAI's own."""
        return self.base_url or os.environ.get("OPENAI_BASE_URL")

    @field_validator("api_key_env")
    @classmethod
    def _validate_variable_name(cls, name: str) -> str:
        if not name.isidentifier():  # The value may be the key itself, so it is not quoted.
            raise ValueError("give the name of an environment variable, and put the key in that.")
        return name

    @field_validator("base_url")
    @classmethod
    def _validate_base_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("give a URL that starts with https:// or http://.")
        if parts.username or parts.password or parts.query:
            raise ValueError(
                "remove credentials and the query from the URL. The key comes from the variable "
                "that api_key_env names, and Azure's version from api_version."
            )
        return url.rstrip("/")

    @model_validator(mode="after")
    def _validate_azure(self) -> Self:
        if self.api_version and not self.base_url:
            raise ValueError("api_version needs a base_url: https://RESOURCE.openai.azure.com.")
        return self


class JudgeConfig(BackendConfig):
    name: Name | None = None
    """The judge's name in results. By default, its model or class."""
    max_floor: Fraction = 0.9
    """The job stops if the judge says yes to more than this fraction about a blank image."""


class ChatJudgeConfig(JudgeConfig):
    preset: Literal["tiif-leaderboard"] | None = None
    """Defaults for `model`, `protocol` and `gpus` that reproduce the leaderboard's judge."""
    protocol: Literal["per-question", "official"] = "per-question"
    """One request for each question, or the benchmark's conversation with a sampled reply."""
    instruction: str = "Answer yes or no."
    """The text that follows each question under `per-question`."""
    min_mass: Fraction = DEFAULT_MIN_MASS
    """The P(yes) + P(no) that a `per-question` verdict must exceed. 0 is for random weights."""
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    """The sampling temperature under `official`."""
    templates: Location | None = None
    """A copy of upstream's `eval_with_vlm.py` to read the `official` templates from."""
    attempts: Annotated[int, Field(ge=1, le=100)] = 5
    """The maximum number of requests under `official` for a complete, parseable reply."""

    @model_validator(mode="after")
    def _validate_protocol_keys(self) -> Self:
        is_official = self.protocol == "official"
        unused = ("instruction",) if is_official else ("temperature", "templates", "attempts")
        for key in unused:
            if getattr(self, key) != ChatJudgeConfig.model_fields[key].default:
                raise ValueError(f"{key} has no effect under protocol {self.protocol}. Remove it.")
        return self


class VllmJudgeConfig(VllmChatConfig, ChatJudgeConfig):
    """A vision model in vLLM's asynchronous engine."""

    model: ModelLocation = DEFAULT_JUDGE_MODEL
    """A hub repository ID, or a directory."""


class TransformersJudgeConfig(TransformersChatConfig, ChatJudgeConfig):
    """A vision model in transformers."""

    model: ModelLocation = DEFAULT_JUDGE_MODEL
    """A hub repository ID, or a directory."""


class OpenAiJudgeConfig(OpenAiChatConfig, ChatJudgeConfig):
    """A vision model behind an OpenAI-compatible server."""


class PluginJudgeConfig(PluginConfig, JudgeConfig):
    """A class with a method `judge(image, questions)`."""

    protocol: ClassVar[str] = "per-question"


class EasyOcrConfig(DeviceConfig):
    """EasyOCR."""

    backend: Literal["easyocr"] = "easyocr"
    """Selects EasyOCR."""
    device: Device = "cpu"
    """Where it runs. `any` takes a GPU if there is one."""
    gpus: Annotated[int, Field(ge=1, le=1)] = 1
    """EasyOCR uses one GPU at most."""
    languages: Annotated[tuple[str, ...], Field(min_length=1)] = ("en",)
    """EasyOCR's language codes."""
    weights: Location | None = None
    """A directory that holds EasyOCR's weights, for machines that cannot download them."""


class RapidOcrConfig(BackendConfig):
    """PaddleOCR's models on ONNX Runtime, on a CPU."""

    backend: Literal["rapidocr"]
    """Selects RapidOCR."""


class PluginOcrConfig(PluginConfig):
    """A class with a method `read(image)`."""

    device: Device = "cpu"
    """Where it runs. `any` takes a GPU if there is one."""


class ClipScoreConfig(WeightsConfig, DeviceConfig):
    """CLIPScore."""

    backend: Literal["clipscore"] = "clipscore"
    """Selects CLIPScore."""
    name: Name = "clipscore"
    """The scorer's name in results."""
    model: ModelLocation = CLIP
    """A CLIP model: a hub repository ID, or a directory."""


class PluginScorerConfig(PluginConfig):
    """A class with a method `score(image, prompt)`."""

    name: Name = ""
    """The scorer's name in results. By default, the name of its class."""

    @model_validator(mode="before")
    @classmethod
    def _set_default_name(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {"name": str(data.get("backend")).partition(":")[2], **data}


def expand_judge_shorthand(value: Any) -> Any:
    """Convert a preset name, a backend or a model to a mapping, and apply a preset's defaults."""
    if isinstance(value, str):
        is_backend = is_plugin(value) or value in ("vllm", "transformers", "openai")
        key = "preset" if value == LEADERBOARD_PRESET else "backend" if is_backend else "model"
        value = {key: value}
    if isinstance(value, dict) and value.get("preset") == LEADERBOARD_PRESET:
        # The weights take 137 GiB, and the 64 attention heads must divide among the GPUs.
        resources = {} if value.get("backend") == "openai" else {"gpus": 4}
        return {"model": LEADERBOARD_MODEL, "protocol": "official", **resources, **value}
    return value


def _expand_backend_shorthand(value: Any) -> Any:
    return {"backend": value} if isinstance(value, str) else value


AnyChatConfig = Annotated[
    VllmChatConfig | TransformersChatConfig | OpenAiChatConfig, BackendSelector()
]
AnyJudgeConfig = Annotated[
    VllmJudgeConfig | TransformersJudgeConfig | OpenAiJudgeConfig | PluginJudgeConfig,
    BackendSelector(expand_judge_shorthand),
]
AnyOcrConfig = Annotated[
    EasyOcrConfig | RapidOcrConfig | PluginOcrConfig, BackendSelector(_expand_backend_shorthand)
]
AnyScorerConfig = Annotated[
    ClipScoreConfig | PluginScorerConfig, BackendSelector(_expand_backend_shorthand)
]


def parse_judge_config(data: Any) -> AnyJudgeConfig:
    """Validate the value of a job's `judge` key, with paths relative to the current directory."""
    return TypeAdapter(AnyJudgeConfig).validate_python(data)
