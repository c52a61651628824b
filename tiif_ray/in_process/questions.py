"""Choose each image's questions, and detect reward prompts that are also evaluation prompts."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

from tiif_ray.errors import InputError
from tiif_ray.suites.items import Items
from tiif_ray.suites.jsonl import build_suite
from tiif_ray.suites.suite import Prompt, Suite

QuestionList = Sequence[str | Mapping[str, Any]]
"""As in a suite file: a string expects yes, and a mapping has `text` and `answer`."""


class SuiteOverlapWarning(UserWarning):
    """A model is rewarded and evaluated on the same prompts, which inflates its scores."""


_prompt_texts: dict[str, dict[str, tuple[str, set[str]]]] = {"reward": {}, "evaluation": {}}
"""For each use in this process: each suite's name and prompts, by checksum."""


def register_suite(suite: Suite, use: Literal["reward", "evaluation"]) -> None:
    """Record how a suite is used. The first time, warn if it overlaps one of the other use."""
    if suite.checksum in _prompt_texts[use]:
        return
    texts = {_normalize_text(text).casefold() for p in suite.prompts for text in p.texts.values()}
    _prompt_texts[use][suite.checksum] = suite.name, texts
    other_use = "evaluation" if use == "reward" else "reward"
    for other_name, other_texts in _prompt_texts[other_use].values():
        if overlap := texts & other_texts:
            warnings.warn(
                f"The {use} suite {suite.name} and the {other_use} suite {other_name} have "
                f"{len(overlap):,} prompt(s) in common, such as {min(overlap)!r:.80}. A model that "
                "is trained on them gets inflated scores. Use disjoint suites.",
                SuiteOverlapWarning,
                stacklevel=3,
            )


class QuestionIndex:
    """Returns each image's prompt, questions and scoring rule as a suite of one item."""

    def __init__(self, suite: Suite | None) -> None:
        self._suite = suite
        self._prompts: dict[str, Prompt] = {}
        for prompt in suite.prompts if suite else ():
            for text in prompt.texts.values():
                self._prompts.setdefault(_normalize_text(text), prompt)

    def resolve_items(
        self,
        image_count: int,
        prompts: str | Sequence[str],
        questions: Sequence[QuestionList | None] | QuestionList | None,
    ) -> list[Items]:
        lists: Sequence[Any] = [None] * image_count if questions is None else questions
        for name, values in (("prompts", prompts), ("questions", lists)):
            if not isinstance(values, Collection):
                raise InputError(f"{name}: expected a list, got {type(values).__name__}.")
        if isinstance(prompts, str):
            prompts = [prompts] * image_count
        is_flat = not isinstance(lists, str) and all(isinstance(q, str | Mapping) for q in lists)
        if is_flat and len(set(map(str, prompts))) == 1:  # One prompt, and its questions.
            lists = [lists] * image_count
        for name, values in (("prompts", prompts), ("questions", lists)):
            if len(values) != image_count:
                raise InputError(
                    f"{name}: expected {image_count}, one per image, got {len(values)}."
                )
        pairs = zip(prompts, lists, strict=True)
        return [Items(self._create_suite(index, *pair)) for index, pair in enumerate(pairs)]

    def _create_suite(self, index: int, text: str, questions: Any) -> Suite:
        if not isinstance(text, str):
            raise InputError(f"prompts[{index}]: expected a string, got {type(text).__name__}.")
        if questions is None and self._suite:
            if prompt := self._prompts.get(_normalize_text(text)):
                prompts = (Prompt(prompt.type, prompt.index, {"short": text}, prompt.questions),)
                return Suite(self._suite.name, prompts, self._suite.rule)
            # The text is constant, so that Python shows it once and remembers one warning.
            warnings.warn(
                f"A prompt is not in the suite {self._suite.name}, so it is scored by VQAScore.",
                stacklevel=5,
            )
        if questions is not None and not (isinstance(questions, list | tuple) and questions):
            raise InputError(
                f"questions[{index}]: expected a non-empty list, got {questions!r:.80}."
            )
        row = {"prompt": text, "questions": [] if questions is None else list(questions)}
        return build_suite([(f"images[{index}]", row)], "score")


def _normalize_text(text: str) -> str:
    return " ".join(text.split())
