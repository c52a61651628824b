"""T2I-CompBench++: prompts without questions, which are derived from the prompt text."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tiif_ray.errors import InputError
from tiif_ray.suites.suite import Prompt, Question, Suite
from tiif_ray.utils.text_io import iterate_text_lines, read_bytes

FILE = "*_val.txt"
NOTE = (
    "An approximation of T2I-CompBench++: a yes/no judge stands in for BLIP-VQA, UniDet and CLIP. "
    "Do not set it beside published scores. The benchmark has no overall: ours is the mean of its "
    "categories."
)
_ATTRIBUTES = ("color", "shape", "texture")
CATEGORIES = (*_ATTRIBUTES, "3d_spatial", "non_spatial", "spatial", "numeracy", "complex")
_COUNTED_NOUN = re.compile(
    r"(an?|one|two|three|four|five|six|seven|eight|nine|ten) (.+)", re.IGNORECASE
)
_PHRASE_PAIR = re.compile(
    r"((?:an? )?[\w-]+(?: [\w-]+){1,2}) and ((?:an? )?[\w-]+(?: [\w-]+){1,2})"
)
_FUNCTION_WORDS = frozenset(("the", "is", "are", "with", "has", "have", "in", "on", "of", "and"))


def read_suite(files: Sequence[Path]) -> Suite:
    texts = {}
    for path in files:
        category = path.stem.removesuffix("_val")
        data = read_bytes(path)
        if not category.startswith(CATEGORIES):
            raise InputError(
                f"{path}: its name must start with its category: {', '.join(CATEGORIES)}."
            )
        texts[category] = [text for _, text in iterate_text_lines(data, str(path))]
    return create_compbench_suite(texts)


def create_compbench_suite(texts_by_category: Mapping[str, Sequence[str]]) -> Suite:
    prompts = []
    for category, texts in texts_by_category.items():
        for index, text in enumerate(texts):
            questions = _create_questions(category, " ".join(text.split()).rstrip("."))
            prompts.append(
                Prompt(category, index, {"short": text}, tuple(map(Question, questions)))
            )
    return Suite("T2I-CompBench++", tuple(prompts), "product", (NOTE,))


def _create_questions(category: str, text: str) -> list[str]:
    """Return a question for each noun phrase of a plain list, or else one for the whole text."""
    if category.startswith("numeracy"):
        parts = [_COUNTED_NOUN.fullmatch(part) for part in re.split(r",? and |, ", text)]
        if all(parts):
            return [_create_count_question(part[1].lower(), part[2]) for part in parts if part]
    pair = _PHRASE_PAIR.fullmatch(text) if category.startswith(_ATTRIBUTES) else None
    if pair and not _FUNCTION_WORDS & {*pair[1].lower().split(), *pair[2].lower().split()}:
        return [f"Does the image show {phrase}?" for phrase in pair.groups()]
    return [f'Does the image show "{text}"?']


def _create_count_question(number: str, noun: str) -> str:
    if number in ("a", "an", "one"):
        return f"Is there exactly one {noun} in the image?"
    return f"Are there exactly {number} {noun} in the image?"
