"""Stage 5: a yes/no question for each concept, and a contrast question that expects no."""

import random
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, create_model

from tiif_ray.suites.suite import Question
from tiif_ray.synthesis.llm_client import CachedLlmClient, ResponseSchema, ValidationFailure
from tiif_ray.synthesis.prompts import Pools, PromptCandidate
from tiif_ray.synthesis.stemming import contains_concept, contains_negation, get_stems
from tiif_ray.utils.hashing import compute_digest

_NOUN_POOLS = ("object", "creature")
_YesNoQuestion = Annotated[str, Field(pattern=r"^(Is|Are|Does|Do|Has|Have|Can) [^?\n]+\?$")]
_EXAMPLE = (
    "Prompt: A teal lantern sits to the left of three baskets.",
    {
        "concepts": [
            {"concept": concept, "question": question, "contrast": contrast}
            for concept, question, contrast in (
                ("lantern", "Is there a lantern?", "Is there a torch instead of a lantern?"),
                ("teal", "Is the lantern teal?", "Is the lantern red?"),
                (
                    "three baskets",
                    "Are there exactly three baskets?",
                    "Are there exactly two baskets?",
                ),
                (
                    "to the left of",
                    "Is the lantern to the left of the baskets?",
                    "Is the lantern to the right of the baskets?",
                ),
            )
        ]
    },
)
_VERIFY_EXAMPLE = (
    f"{_EXAMPLE[0]}\n1. Is there a lantern?\n2. Is the lantern red?\n3. Is the lantern lit?\n"
    "4. Are there exactly three baskets?",
    {"answers": ["yes", "no", "unclear", "yes"]},
)


# The class name is a `$defs` key of the hashed schema, which a title cannot override.
class _Concept(ResponseSchema):
    concept: str
    question: _YesNoQuestion
    contrast: _YesNoQuestion


class _QuestionsResponse(ResponseSchema, title="_Concepts"):
    concepts: list[_Concept] = Field(min_length=1, max_length=20)


async def write_questions(
    client: CachedLlmClient, pools: Pools, candidate: PromptCandidate, attempt: int
) -> tuple[list[Question], list[str]]:
    """Return a prompt's questions, and the concepts that they check."""
    rng = random.Random(compute_digest(client.config.seed, candidate.short))
    if candidate.type == "text" or (candidate.type == "style" and "style" in candidate.concepts):
        pairs, concepts = (
            _write_template_questions(candidate, pools, rng),
            list(candidate.concepts.values()),
        )
    else:
        pairs, concepts = await _write_model_questions(client, pools, candidate, attempt, rng)
    positives = dict.fromkeys(question for question, _ in pairs)
    negatives = dict.fromkeys(
        contrast for _, contrast in pairs if contrast and contrast not in positives
    )
    if not client.config.contrasts:
        negatives = {}
    elif 2 * len(negatives) < len(positives):
        raise ValidationFailure("too few questions that expect no")
    questions = [*map(Question, positives), *(Question(text, expected=False) for text in negatives)]
    rng.shuffle(questions)  # The official protocol shows all at once: order must reveal nothing.
    return questions, concepts


def _write_template_questions(
    candidate: PromptCandidate, pools: Pools, rng: random.Random
) -> list[tuple[str, str | None]]:
    if candidate.targets:
        template, values, pool = "Is the text '{}' in the image?", candidate.targets, pools["word"]
    else:
        template, values, pool = (
            "Is the image in {} style?",
            (candidate.concepts["style"],),
            pools["style"],
        )
    distractors = _sample_distractors(pool, candidate, rng)
    return [
        (
            template.format(value),
            (distractor := next(distractors, None)) and template.format(distractor),
        )
        for value in values
    ]


async def _write_model_questions(
    client: CachedLlmClient,
    pools: Pools,
    candidate: PromptCandidate,
    attempt: int,
    rng: random.Random,
) -> tuple[list[tuple[str, str | None]], list[str]]:
    text = f"Prompt: {candidate.short}"
    response = await client.request(
        "question",
        text,
        _QuestionsResponse,
        _EXAMPLE,
        attempt,
        max_tokens=1200,
        low_temperature=True,
    )
    entries = [
        entry
        for entry in {entry.question: entry for entry in response.concepts}.values()
        if get_stems(entry.concept) & get_stems(entry.question)
        and contains_concept(candidate.short, entry.concept)
    ]
    if not entries:
        raise ValidationFailure("no question is about the prompt")
    expected = {entry.contrast: "no" for entry in entries if client.config.contrasts}
    expected |= {entry.question: "yes" for entry in entries}
    verified = (
        await _verify_questions(client, text, expected) if client.config.verify else set(expected)
    )
    entries = [entry for entry in entries if entry.question in verified]
    covered_text = " ".join(f"{entry.question} {entry.concept}" for entry in entries)
    if not entries or not contains_concept(covered_text, " ".join(candidate.concepts.values())):
        raise ValidationFailure("a concept has no sound question")

    distractors = _sample_distractors(pools["object"], candidate, rng)
    pairs = []
    for entry in entries:
        is_contrast_verified = entry.contrast in verified and expected[entry.contrast] == "no"
        contrast = _substitute_concept(entry.question, _get_substitutions(candidate, pools)) or (
            entry.contrast if is_contrast_verified else None
        )
        if not contrast and (distractor := next(distractors, None)):
            nouns = [
                value for slot, value in candidate.concepts.items() if slot.startswith(_NOUN_POOLS)
            ]
            contrast = _substitute_concept(entry.question, dict.fromkeys(nouns, distractor))
        pairs.append((entry.question, contrast))
    return pairs, [*candidate.concepts.values(), *(entry.concept for entry in entries)]


async def _verify_questions(
    client: CachedLlmClient, text: str, expected: Mapping[str, str]
) -> set[str]:
    """Return the questions that the model answers as expected from the prompt alone."""
    questions = sorted(expected, key=compute_digest)
    answers: Any = (
        list[Literal["yes", "no", "unclear"]],
        Field(min_length=len(questions), max_length=len(questions)),
    )
    schema = create_model("Answers", __base__=ResponseSchema, answers=answers)
    numbered_questions = "".join(f"\n{n}. {question}" for n, question in enumerate(questions, 1))
    response: Any = await client.request(
        "verify",
        text + numbered_questions,
        schema,
        _VERIFY_EXAMPLE,
        0,
        max_tokens=300,
        low_temperature=True,
    )
    return {
        q for q, answer in zip(questions, response.answers, strict=True) if answer == expected[q]
    }


def _get_substitutions(candidate: PromptCandidate, pools: Pools) -> dict[str, str]:
    """Map each relation to its opposite, and each attribute or number to the other object's."""
    substitutions = {}
    for pair in pools["opposites"]:
        for relation, opposite in (pair.split(" / "), pair.split(" / ")[::-1]):
            if any(relation in concept for concept in candidate.concepts.values()):
                substitutions[relation] = opposite
    for slot, first in candidate.concepts.items():
        second = candidate.concepts.get(slot.removesuffix("_a") + "_b")
        if second and second != first and not slot.startswith(_NOUN_POOLS):
            substitutions |= {first: second, second: first}
    return substitutions


def _substitute_concept(question: str, replacements: Mapping[str, str]) -> str | None:
    """Replace one concept. Return None for a negated question, whose answer could stay yes."""
    if contains_negation(question):
        return None
    for old, new in replacements.items():
        substituted, count = re.subn(rf"\b{re.escape(old)}\b", new.replace("\\", ""), question)
        if count and not contains_concept(question, new):
            return substituted
    return None


def _sample_distractors(
    pool: Sequence[str], candidate: PromptCandidate, rng: random.Random
) -> Iterator[str]:
    return (
        entry
        for entry in rng.sample(pool, len(pool))
        if not get_stems(entry) & get_stems(candidate.short)
    )
