"""Stages 2 to 4: short prompts from sampled concepts, and their long versions."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from tiif_ray.suites.targets import MARKER
from tiif_ray.synthesis.config import fill_template
from tiif_ray.synthesis.llm_client import CachedLlmClient, ResponseSchema, ValidationFailure
from tiif_ray.synthesis.stemming import (
    contains_concept,
    contains_negation,
    extract_quoted_text,
    get_stems,
    split_words,
)
from tiif_ray.utils.hashing import compute_digest

Pools = Mapping[str, Sequence[str]]

_MAX_SHORT_WORDS = 60
_LONG_EXAMPLE = (
    'Prompt: A teal lantern sits next to a golden basket marked "Pears".',
    {
        "long": "In the hush of early evening, a teal lantern sits next to a golden basket marked "
        '"Pears". The last daylight slants across worn floorboards and draws long, soft shadows '
        "from them both. Fine dust drifts in the warm air, the plaster wall behind fades into a "
        "gentle blur, and the whole room has the calm of a place where the day's work is done."
    },
)


@dataclass(frozen=True)
class PromptCandidate:
    type: str
    short: str
    concepts: Mapping[str, str] = field(default_factory=dict)
    """The sampled concept for each meta-prompt placeholder. Empty for a user's prompt."""
    targets: tuple[str, ...] = ()


class _ShortPromptResponse(ResponseSchema, title="_Short"):
    prompt: str


class _TextPromptResponse(ResponseSchema, title="_Lettered"):
    scene: str
    words: list[Annotated[str, Field(pattern=r'^[^ "\\]+$')]] = Field(min_length=1, max_length=5)


class _LongPromptResponse(ResponseSchema, title="_Long"):
    long: str


async def compose_prompt(
    client: CachedLlmClient, pools: Pools, prompt_type: str, index: int, attempt: int
) -> PromptCandidate:
    """Compose one prompt. Each attempt samples new concepts, since some are incompatible."""
    meta_prompt, theme = client.meta_prompts.types[prompt_type], client.config.theme
    rng = random.Random(compute_digest(client.config.seed, prompt_type, index, attempt))
    concepts: dict[str, str] = {}
    for slot, pool in meta_prompt.slots.items():
        unused = [entry for entry in pools[pool] if entry not in concepts.values()] or pools[pool]
        # Styles are assigned round-robin, so that they are equally frequent.
        concepts[slot] = unused[index % len(unused)] if pool == "style" else rng.choice(unused)
    text = fill_template(meta_prompt.ask, concepts) + (f"\nSetting: {theme}" if theme else "")
    example_request, example_response = (
        fill_template(part, client.meta_prompts.samples)
        for part in (meta_prompt.ask, meta_prompt.example)
    )

    if prompt_type == "text":
        example = (example_request, {"scene": example_response, "words": ["Bon", "Voyage"]})
        sign_text = await client.request(
            "compose", text, _TextPromptResponse, example, (index, attempt), max_tokens=200
        )
        if extract_quoted_text(sign_text.scene) or not all(map(split_words, sign_text.words)):
            raise ValidationFailure("its words are not apart from its scene")
        targets = tuple(dict.fromkeys(word.strip(".,") for word in sign_text.words))
        quoted_targets = ", ".join(f'"{word}"' for word in targets)
        concepts.pop("word", None)
        candidate = PromptCandidate(
            prompt_type,
            f"{sign_text.scene.rstrip('.')}, {MARKER} {quoted_targets}.",
            concepts,
            targets,
        )
    else:
        example = (example_request, {"prompt": example_response})
        response = await client.request(
            "compose", text, _ShortPromptResponse, example, (index, attempt), max_tokens=150
        )
        candidate = PromptCandidate(prompt_type, " ".join(response.prompt.split()), concepts)

    if not all(contains_concept(candidate.short, concept) for concept in concepts.values()):
        raise ValidationFailure("a concept is missing")
    if len(split_words(candidate.short)) > _MAX_SHORT_WORDS:
        raise ValidationFailure("too long")
    # A meta-prompt ends with instructions for the model, which describe no image.
    if contains_concept(candidate.short, fill_template(meta_prompt.ask, concepts)):
        raise ValidationFailure("it repeats the instruction")
    return candidate


async def expand_prompt(
    client: CachedLlmClient, short: str, concepts: Sequence[str], attempt: int
) -> str:
    word_count = len(split_words(short))
    response = await client.request(
        "lengthen",
        f"Prompt: {short}",
        _LongPromptResponse,
        _LONG_EXAMPLE,
        attempt,
        max_tokens=300 + 3 * word_count,
    )
    long = " ".join(response.long.split())
    if set(extract_quoted_text(long)) != set(extract_quoted_text(short)):
        raise ValidationFailure("the quoted words changed")
    if not get_stems(" ".join(concepts)) <= get_stems(long) or (
        contains_negation(short) and not contains_negation(long)
    ):
        raise ValidationFailure("a concept was lost")
    if len(split_words(long)) < word_count + 20:
        raise ValidationFailure("hardly longer")
    return long
