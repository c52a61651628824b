"""The two protocols for asking a chat model an image's questions.

A verdict needs most of the first token's probability on yes and no, or a complete reply.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tiif_ray.errors import InvalidReplyError
from tiif_ray.llm.answer_parser import REASONING_TAG, parse_answers, parse_single_answer
from tiif_ray.llm.base import ChatModel, ChatRequest, ChatResponse, QuestionRequest
from tiif_ray.llm.validity import get_reply_token_limit
from tiif_ray.records import EncodedImage, EvaluationInput, JudgeResult
from tiif_ray.utils.concurrency import gather_all

SYSTEM_PROMPT = "You are a professional image critic."
QUESTIONS_PLACEHOLDER = "##YNQuestions##"
_FALLBACK_ATTEMPTS = 3
_FALLBACK_MAX_TOKENS = 128
_REASONING_MAX_TOKENS = 4096


@dataclass(frozen=True)
class PerQuestionJudge:
    """Reads each answer from the first token's probabilities, or else from a complete reply."""

    chat: ChatModel
    instruction: str
    min_mass: float

    async def evaluate(self, image: EncodedImage, item: EvaluationInput, /) -> JudgeResult:
        prompts = [f"{question.strip()} {self.instruction}".strip() for question in item.questions]
        responses = await self.chat.get_answer_probabilities(image, prompts)
        probabilities = [response.probabilities for response in responses]
        valid_pairs = [pair for pair in probabilities if pair and sum(pair) > self.min_mass]
        if len(valid_pairs) == len(prompts):
            return JudgeResult(
                answers=tuple(p_yes > p_no for p_yes, p_no in valid_pairs),
                method="probabilities",
                p_yes=tuple(p_yes / (p_yes + p_no) for p_yes, p_no in valid_pairs),
                mass=tuple(map(sum, valid_pairs)),
                **_sum_usage(responses),
            )
        answers = await gather_all(
            self._get_answer(image, prompt, pair, responses)
            for prompt, pair in zip(prompts, probabilities, strict=True)
        )
        return JudgeResult(tuple(answers), "text", **_sum_usage(responses))

    def close(self) -> None:
        self.chat.close()

    async def _get_answer(
        self,
        image: EncodedImage,
        prompt: str,
        probabilities: tuple[float, float] | None,
        responses: list[ChatResponse],
    ) -> bool:
        """Return one question's answer, and append every further response to `responses`."""
        mass = sum(probabilities or ())
        if probabilities and mass > self.min_mass:
            return probabilities[0] > probabilities[1]
        if not math.isfinite(mass):
            raise InvalidReplyError("the judge's logits are not finite. Set judge.dtype: float32.")
        # A model that returns probabilities must answer at once. One that returns none is a
        # hosted reasoning model, and may reason first.
        request = QuestionRequest(
            text=prompt,
            image=image,
            max_tokens=_FALLBACK_MAX_TOKENS if probabilities else _REASONING_MAX_TOKENS,
            is_limit_strict=bool(probabilities),
        )
        for _ in range(_FALLBACK_ATTEMPTS):
            responses.append(response := await self.chat.complete(request))
            if probabilities and REASONING_TAG.search(response.text):
                break
            answer = parse_single_answer(response.text)
            if answer is not None and not response.is_truncated:
                return answer
        details = f"P(yes) + P(no) is {mass:.2g} (min_mass={self.min_mass:g}), and "
        raise InvalidReplyError(
            f"{details if probabilities else ''}the reply is not a direct, complete yes or no: "
            f"{response.text[:200]!r}"
        )


@dataclass(frozen=True)
class OfficialProtocolJudge:
    """The benchmark's conversation: all the questions, then the image, and a sampled reply."""

    chat: ChatModel
    templates: tuple[str, ...]
    temperature: float
    attempts: int

    async def evaluate(self, image: EncodedImage, item: EvaluationInput, /) -> JudgeResult:
        template = self.templates[item.seed % len(self.templates)]
        questions = "\n".join(question.strip() for question in item.questions)
        max_tokens = get_reply_token_limit(len(item.questions))
        responses = []
        for attempt in range(self.attempts):
            request = ChatRequest(
                system=SYSTEM_PROMPT,
                text=template.replace(QUESTIONS_PLACEHOLDER, questions),
                image=image,
                temperature=self.temperature,
                seed=(item.seed + attempt) % 2**31,
                max_tokens=max_tokens,
            )
            responses.append(response := await self.chat.complete(request))
            answers = parse_answers(response.text)
            if response.is_truncated:
                max_tokens = max(max_tokens, min(2 * max_tokens, _REASONING_MAX_TOKENS))
            elif len(answers) == len(item.questions):
                usage = _sum_usage(responses)
                return JudgeResult(tuple(answers), "text", reply=response.text, **usage)
        cause = f"had {len(answers)} answers to {len(item.questions)} questions"
        if response.is_truncated:
            cause = f"was truncated at max_tokens={request.max_tokens}"
        raise InvalidReplyError(
            f"no valid reply in {self.attempts} attempts. The last {cause}: "
            f"{response.text[:1000]!r}"
        )

    def close(self) -> None:
        self.chat.close()


def _sum_usage(responses: Sequence[ChatResponse]) -> dict[str, Any]:
    model_ids = sorted(
        {response.served_model_id for response in responses if response.served_model_id}
    )
    if len(model_ids) > 1:
        raise RuntimeError(f"the server changed its model within one image: {', '.join(model_ids)}")
    return {
        "served_model_id": model_ids[0] if model_ids else None,
        "input_tokens": sum(response.input_tokens for response in responses),
        "cached_tokens": sum(response.cached_tokens for response in responses),
        "output_tokens": sum(response.output_tokens for response in responses),
    }
