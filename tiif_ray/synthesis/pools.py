"""Stage 1: the concept pools, from other prompts or from a theme."""

import logging
import random
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field, create_model

from tiif_ray.synthesis.llm_client import CachedLlmClient, ResponseSchema
from tiif_ray.synthesis.stemming import contains_concept, get_stems, split_words
from tiif_ray.utils.concurrency import gather_all

log = logging.getLogger(__name__)

MAX_SOURCES = 2000
_PROMPTS_PER_CALL = 5
_MIN_POOL_SIZE = 4

_EXAMPLE = (
    "Two cats pushing a round wooden tray behind a red sofa\n"
    "A jug taller than a cup, to the left of a vase with no flowers\n"
    "Two doors, one open, the other shut",
    {
        "object": ["tray", "sofa", "jug", "cup", "vase", "flower", "door"],
        "creature": ["cat"],
        "color": ["red"],
        "shape": ["round"],
        "texture": ["wooden"],
        "2d": ["to the left of"],
        "3d": ["behind"],
        "action": ["pushing"],
        "numeracy": ["two"],
        "differentiation": ["one open, the other shut"],
        "comparison": ["taller than"],
        "negation": ["with no"],
    },
)
_THEME_EXAMPLE = (
    "Theme: the seaside",
    {
        "object": ["deck chair", "buoy", "surfboard", "lighthouse", "parasol", "sandcastle", "oar"],
        "creature": ["lifeguard", "seagull", "crab", "surfer", "seal"],
    },
)


def _create_schema(name: str, pools: Mapping[str, Any], max_length: int) -> type[ResponseSchema]:
    fields: dict[str, Any] = {pool: (list[str], Field(max_length=max_length)) for pool in pools}
    return create_model(name, __base__=ResponseSchema, **fields)


_ExtractedPools, _ThemePools = (
    _create_schema("Pools", _EXAMPLE[1], 15),
    _create_schema("Theme", _THEME_EXAMPLE[1], 60),
)


async def extract_pools(client: CachedLlmClient, prompts: Sequence[str]) -> dict[str, list[str]]:
    """Extract pools from `prompts`, keeping only concepts that occur in them."""
    unique_prompts = list(dict.fromkeys(prompts))
    if len(unique_prompts) > MAX_SOURCES:
        log.info("  reading a sample of %d of the %d prompts", MAX_SOURCES, len(unique_prompts))
        unique_prompts = random.Random(client.config.seed).sample(unique_prompts, MAX_SOURCES)

    async def extract_concepts(text: str) -> list[tuple[str, str]]:
        response = await client.retry_until_valid(
            "pools",
            lambda index: client.request(
                "extract",
                text,
                _ExtractedPools,
                _EXAMPLE,
                index,
                max_tokens=700,
                low_temperature=True,
            ),
        )
        concepts = [(pool, entry) for pool, entries in response or () for entry in entries]
        grounded_concepts = [
            (pool, entry) for pool, entry in concepts if contains_concept(text, entry)
        ]
        client.rejection_counts["pools: a concept is not in the prompts"] += len(concepts) - len(
            grounded_concepts
        )
        return grounded_concepts

    starts = range(0, len(unique_prompts), _PROMPTS_PER_CALL)
    batches = await gather_all(
        [
            extract_concepts("\n".join(unique_prompts[index : index + _PROMPTS_PER_CALL]))
            for index in starts
        ]
    )
    return _group_into_pools([pair for batch in batches for pair in batch], _EXAMPLE[1])


async def generate_theme_pools(client: CachedLlmClient, theme: str) -> dict[str, list[str]]:
    text = f"Theme: {theme}\nList 60 things and 20 people or animals."
    response = await client.retry_until_valid(
        "theme",
        lambda index: client.request(
            "theme", text, _ThemePools, _THEME_EXAMPLE, index, max_tokens=900
        ),
    )
    concepts = [(pool, entry) for pool, entries in response or () for entry in entries]
    return _group_into_pools(concepts, _THEME_EXAMPLE[1])


def _group_into_pools(
    concepts: Sequence[tuple[str, str]], names: Mapping[str, Any]
) -> dict[str, list[str]]:
    """Group concepts by pool. Drop duplicates, and pools below `_MIN_POOL_SIZE`."""
    pools: dict[str, dict[frozenset[str], str]] = {name: {} for name in names}
    for pool, entry in concepts:
        if get_stems(entry) and len(split_words(entry)) <= 8:
            pools[pool].setdefault(frozenset(get_stems(entry)), " ".join(entry.lower().split()))
    if small_pools := [name for name, entries in pools.items() if len(entries) < _MIN_POOL_SIZE]:
        log.warning(
            "Too few concepts were found for %s. Using the built-in pools.", ", ".join(small_pools)
        )
    return {
        name: list(entries.values()) for name, entries in pools.items() if name not in small_pools
    }
