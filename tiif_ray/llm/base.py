"""The interface of a chat model backend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from PIL.Image import Image

from tiif_ray.records import EncodedImage
from tiif_ray.utils.images import decode_image


def get_pixels(image: EncodedImage) -> Image:
    return image.pixels or decode_image(image.data)


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatRequest:
    """A conversation to continue."""

    text: str
    system: str | None = None
    image: EncodedImage | None = None
    """It follows the text."""
    examples: tuple[tuple[str, str], ...] = ()
    """Earlier turns: each user message and its reply."""
    schema: Mapping[str, Any] | None = None
    """A JSON schema that the reply must follow."""
    temperature: float = 1.0
    seed: int = 0
    max_tokens: int = 512
    is_limit_strict: bool = False
    """If false, a server that spends `max_tokens` on reasoning is asked again without a limit."""

    def build_messages(self, image_part: Mapping[str, Any] | None) -> list[dict[str, Any]]:
        """Return the conversation, with `image_part` as the content part for the image."""
        turns: list[tuple[str, Any]] = [("system", self.system)] if self.system else []
        for user_message, reply in self.examples:
            turns += [("user", user_message), ("assistant", reply)]
        parts = [{"type": "text", "text": self.text}, image_part]
        turns.append(("user", parts if image_part else self.text))
        return [{"role": role, "content": content} for role, content in turns]


@dataclass(frozen=True, slots=True, kw_only=True)
class QuestionRequest(ChatRequest):
    """One question. The image comes first, so that all its questions share a prefix."""

    temperature: float = 0.0

    def build_messages(self, image_part: Mapping[str, Any] | None) -> list[dict[str, Any]]:
        return [{"role": "user", "content": [image_part, {"type": "text", "text": self.text}]}]


@dataclass(frozen=True, slots=True)
class ChatResponse:
    text: str = ""
    served_model_id: str | None = None
    """The model ID that the server reported."""
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    is_truncated: bool = False
    """Whether generation stopped at the token limit."""
    probabilities: tuple[float, float] | None = None
    """P(yes) and P(no) for the first token, if they were requested and are available."""


class ChatModel(Protocol):
    """A loaded chat model. Both coroutines are called concurrently on one event loop."""

    async def get_answer_probabilities(
        self, image: EncodedImage, questions: Sequence[str]
    ) -> list[ChatResponse]:
        """Return one response with `probabilities` for each question, asked independently."""

    async def complete(self, request: ChatRequest) -> ChatResponse: ...

    def close(self) -> None: ...
