"""GenEval: each detector check becomes a question, and an image must pass them all."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from tiif_ray.errors import InputError
from tiif_ray.suites.jsonl import SuiteRows
from tiif_ray.suites.suite import Prompt, Question, Suite
from tiif_ray.utils.text_io import iterate_json_lines, read_bytes
from tiif_ray.utils.validation import validate_data

FILE = "evaluation_metadata.jsonl"
NOTE = (
    "An approximation of GenEval: a yes/no judge stands in for its Mask2Former detector and CLIP "
    "colour classifier. Do not set it beside published scores; `export --to geneval` writes the "
    "images for the official tool."
)
_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_PLURALS = {
    "person": "people",
    "knife": "knives",
    "sheep": "sheep",
    "computer mouse": "computer mice",
}
_PAIRS = ("scissors", "skis")
_RELATIONS = {"left of": "to the left of", "right of": "to the right of"}


class _Object(BaseModel):
    name: str = Field(alias="class", min_length=1)
    count: PositiveInt
    color: str | None = None
    position: tuple[str, NonNegativeInt] | None = None


class _Row(BaseModel):
    tag: str
    prompt: str
    include: list[_Object] = Field(min_length=1)
    exclude: list[_Object] = []


def read_suite(files: Sequence[Path]) -> Suite:
    return create_geneval_suite(iterate_json_lines(read_bytes(files[0]), str(files[0])))


def create_geneval_suite(rows: SuiteRows) -> Suite:
    prompts, counts = [], Counter[str]()
    for line_index, (location, line) in enumerate(rows):
        row = validate_data(_Row, line, location)
        if any(o.position and o.position[1] >= len(row.include) for o in row.include):
            raise InputError(f"{location}: position: refers to an object that `include` lacks.")
        meta = {"line": line_index, "metadata": line}
        texts = {"short": row.prompt}
        prompts.append(
            Prompt(row.tag, counts[row.tag], texts, tuple(_create_questions(row)), meta=meta)
        )
        counts[row.tag] += 1
    return Suite("GenEval", tuple(prompts), "all-or-nothing", (NOTE,))


def _create_questions(row: _Row) -> Iterator[Question]:
    exclusions = {(entity.name, entity.count): entity for entity in row.exclude}
    for entity in row.include:
        exact = exclusions.pop((entity.name, entity.count + 1), None) is not None
        yield Question(_create_count_question(entity, exact))
        is_singular = entity.count == 1 and entity.name not in _PAIRS
        subject = (
            f"Is the {entity.name}" if is_singular else f"Are the {_pluralize_noun(entity.name)}"
        )
        if entity.color:
            yield Question(f"{subject} {entity.color}?")
        if entity.position:
            relation, other_index = entity.position
            relation = _RELATIONS.get(relation, relation)
            yield Question(f"{subject} {relation} the {row.include[other_index].name}?")
    for entity in exclusions.values():
        yield Question(_create_count_question(entity, exact=False), expected=False)


def _create_count_question(entity: _Object, exact: bool) -> str:
    noun = f"pair of {entity.name}" if entity.name in _PAIRS else entity.name
    if entity.count == 1:
        amount = "exactly one" if exact else "an" if noun[0] in "aeiou" else "a"
        return f"Is there {amount} {noun} in the image?"
    number = _NUMBERS[entity.count] if entity.count < len(_NUMBERS) else entity.count
    nouns = f"pairs of {entity.name}" if entity.name in _PAIRS else _pluralize_noun(entity.name)
    return f"Are there {'exactly' if exact else 'at least'} {number} {nouns} in the image?"


def _pluralize_noun(noun: str) -> str:
    if noun in _PAIRS:
        return noun
    return _PLURALS.get(noun) or noun + ("es" if noun.endswith(("s", "ch", "sh", "x")) else "s")
