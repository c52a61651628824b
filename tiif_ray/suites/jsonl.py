"""The native suite format: JSON Lines, with one prompt on each line."""

from collections import Counter
from collections.abc import Iterable
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import AfterValidator, BeforeValidator, Field, StrictInt, model_validator

from tiif_ray.errors import InputError
from tiif_ray.suites.suite import Prompt, Question, Suite
from tiif_ray.suites.vqascore import VQASCORE_NOTE, create_vqascore_question
from tiif_ray.utils.text_io import (
    ErrorHandler,
    iterate_json_lines,
    parse_answer,
    raise_input_error,
    validate_name,
)
from tiif_ray.utils.validation import StrictModel, Text, validate_data

MAX_QUESTIONS = 200
MAX_CHARACTERS = 32_000  # The longest prompt that any hosted model accepts.

SuiteRows = Iterable[tuple[str, dict[str, Any] | None]]
"""Each row's source location and content. The content of a malformed row is None."""


def _validate_not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("is blank. Fill it in or remove it.")
    return text


def _expand_question_shorthand(value: Any) -> Any:
    return {"text": value} if isinstance(value, str) else value


_NonBlankText = Annotated[
    Text, Field(max_length=MAX_CHARACTERS), AfterValidator(_validate_not_blank)
]
_Name = Annotated[Text, AfterValidator(str.strip), AfterValidator(validate_name)]
_Index = Annotated[StrictInt, Field(ge=0, lt=1 << 31)]


class _Header(StrictModel):
    name: _NonBlankText | None = None
    rule: Literal["accuracy", "all-or-nothing", "product", "vqascore", "dependencies"] | None = None
    notes: tuple[str, ...] = ()
    meta: dict[str, Any] = Field(default_factory=dict)


class _HeaderRow(StrictModel):
    suite: _Header


class _QuestionRow(StrictModel):
    text: _NonBlankText
    answer: Annotated[bool, BeforeValidator(parse_answer)] = True
    parents: tuple[_Index, ...] = ()


class _PromptRow(StrictModel):
    type: _Name = "general"
    index: _Index | None = None
    prompt: _NonBlankText | None = None
    short: _NonBlankText | None = None
    long: _NonBlankText | None = None
    texts: dict[_Name, _NonBlankText] = Field(default_factory=dict)
    questions: list[Annotated[_QuestionRow, BeforeValidator(_expand_question_shorthand)]] = Field(
        default_factory=list, max_length=MAX_QUESTIONS
    )
    targets: list[_NonBlankText] = Field(default_factory=list, max_length=MAX_QUESTIONS)
    meta: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _validate_texts_and_parents(self) -> Self:
        if bool(self.prompt or self.short or self.long) == bool(self.texts):
            raise ValueError("give the prompt as `short`, `long` or both, or else under `texts`.")
        if self.prompt and self.short:
            raise ValueError("`prompt` is another name for `short`. Remove one.")
        for index, question in enumerate(self.questions):
            if any(parent == index or parent >= len(self.questions) for parent in question.parents):
                raise ValueError(
                    f"questions[{index}].parents: give the 0-based indices of other questions of "
                    "this prompt."
                )
        return self

    def to_prompt(self, default_index: int) -> Prompt:
        standard_texts = {"short": self.short or self.prompt, "long": self.long}
        texts = self.texts or {length: text for length, text in standard_texts.items() if text}
        questions = tuple(Question(q.text, q.answer, q.parents) for q in self.questions)
        return Prompt(
            self.type,
            default_index if self.index is None else self.index,
            texts,
            questions or (create_vqascore_question(min(texts.values(), key=len)),),
            tuple(self.targets),
            self.meta,
        )


def parse_suite(data: bytes, source: str, on_error: ErrorHandler = raise_input_error) -> Suite:
    return build_suite(iterate_json_lines(data, source, on_error), source, on_error)


def build_suite(rows: SuiteRows, source: str, on_error: ErrorHandler = raise_input_error) -> Suite:
    """Validate rows of the native format. A suite without questions is scored by VQAScore."""
    header = _Header()
    prompts: dict[tuple[str, int], Prompt] = {}
    next_indices: Counter[str] = Counter()
    locations_without_questions = []
    for row_index, (location, row) in enumerate(rows):
        if row is None:
            continue
        if "short_description" in row or "yn_question_list" in row:
            raise InputError(
                f"{location}: this is one file of an official suite. Name its `<split>_prompts` "
                "directory instead."
            )
        try:
            if row_index == 0 and "suite" in row:
                header = validate_data(_HeaderRow, row, location).suite
                continue
            prompt_row = validate_data(_PromptRow, row, location)
        except InputError as error:
            on_error(str(error))
            continue
        if not prompt_row.questions:
            locations_without_questions.append(location)
        prompt = prompt_row.to_prompt(next_indices[prompt_row.type])
        next_indices[prompt.type] = prompt.index + 1
        if prompts.setdefault((prompt.type, prompt.index), prompt) is not prompt:
            on_error(f"{location}: index: {prompt.type} has a prompt {prompt.index} already.")
    if not prompts:
        on_error(f"{source}: contains no prompts. Write one on each line.")
    is_vqascore = len(locations_without_questions) >= len(prompts) > 0
    for location in () if is_vqascore else locations_without_questions:
        on_error(
            f"{location}: questions: is missing, though other prompts have them. Give every "
            "prompt questions, or none."
        )
    return Suite(
        header.name or PurePath(source).stem,
        tuple(prompts.values()),
        header.rule or ("vqascore" if is_vqascore else "accuracy"),
        (*header.notes, VQASCORE_NOTE) if is_vqascore else header.notes,
        header.meta,
    )


def dump_suite(suite: Suite) -> bytes:
    header = {"name": suite.name, "rule": suite.rule, "notes": suite.notes, "meta": suite.meta}
    rows: list[dict[str, Any]] = [{"suite": _drop_empty_values(header)}]
    next_indices: Counter[str] = Counter()
    for prompt in suite.prompts:
        row: dict[str, Any] = {"type": prompt.type}
        if prompt.index != next_indices[prompt.type]:
            row["index"] = prompt.index
        next_indices[prompt.type] = prompt.index + 1
        has_standard_lengths = tuple(prompt.texts) in (("short",), ("long",), ("short", "long"))
        row |= prompt.texts if has_standard_lengths else {"texts": prompt.texts}
        row["questions"] = [_dump_question(question) for question in prompt.questions]
        rows.append(row | _drop_empty_values({"targets": prompt.targets, "meta": prompt.meta}))
    return b"".join(orjson.dumps(row, default=dict) + b"\n" for row in rows)


def _dump_question(question: Question) -> str | dict[str, Any]:
    answer = None if question.expected else "no"
    fields = _drop_empty_values({"answer": answer, "parents": question.parents})
    return {"text": question.text, **fields} if fields else question.text


def _drop_empty_values(row: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if value}
