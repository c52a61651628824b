"""`suite build`: the paper's five stages, from a spec to a suite file."""

import asyncio
import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tiif_ray.config.yaml_reader import read_yaml, validate_config
from tiif_ray.config.yaml_writer import dump_yaml
from tiif_ray.errors import InputError
from tiif_ray.suites.jsonl import dump_suite
from tiif_ray.suites.loader import is_builtin, load_suite
from tiif_ray.suites.suite import Prompt, Suite
from tiif_ray.synthesis.config import BuildConfig, MetaPrompts, read_meta_prompts, read_pools
from tiif_ray.synthesis.deduplication import Deduplicator
from tiif_ray.synthesis.encoders import Encoder
from tiif_ray.synthesis.llm_client import CachedLlmClient, ValidationFailure
from tiif_ray.synthesis.pools import extract_pools, generate_theme_pools
from tiif_ray.synthesis.prompts import Pools, PromptCandidate, compose_prompt, expand_prompt
from tiif_ray.synthesis.questions import write_questions
from tiif_ray.synthesis.stemming import extract_quoted_text
from tiif_ray.utils.concurrency import gather_all
from tiif_ray.utils.paths import resolve_path
from tiif_ray.utils.suggestions import format_suggestion
from tiif_ray.utils.text_io import write_bytes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BuildResult:
    suite: Suite
    path: Path
    """The output path. A suite without prompts is not written."""
    summary: dict[str, Any]


def build_suite(spec: Path) -> BuildResult:
    """Build the suite of `spec`. All inputs are validated before the first model call."""
    spec_directory = spec.absolute().parent
    config = validate_config(BuildConfig, read_yaml(spec), str(spec), spec_directory)
    meta_prompts = read_meta_prompts(config.meta_prompts)
    user_pools = read_pools(config.pools) if config.pools else {}
    prompt_types = _select_types(spec, config, meta_prompts, read_pools() | user_pools)
    sources = _load_prompt_texts(config.sources, spec_directory)
    user_candidates = [
        PromptCandidate(prompt_type, text, targets=tuple(extract_quoted_text(text)))
        for prompt_type, files in (("real_world", config.designer), ("general", config.prompts))
        for text in _load_prompt_texts(files, spec_directory)
    ]
    output_path = Path(config.out or spec_directory / f"{spec.stem}.jsonl")
    cache_path = output_path.with_suffix(".calls")
    if output_path.exists() and not cache_path.exists():
        raise InputError(
            f"{spec}: out: {output_path} exists and is not a build's output. Choose another."
        )
    encoder = Encoder(config.encoder) if config.encoder else None
    deduplicator = Deduplicator(
        _load_prompt_texts(config.off_limits, spec_directory), encoder, config.similarity
    )
    client = CachedLlmClient(config, meta_prompts, cache_path)

    async def run_stages() -> tuple[int, list[Prompt]]:
        try:
            pools = (
                await _build_pools(client, sources, output_path) if prompt_types else read_pools()
            )
            pools |= user_pools
            candidates = _deduplicate_candidates(client, deduplicator, user_candidates)
            candidates += await _compose_candidates(client, pools, deduplicator, prompt_types)
            log.info("Writing questions and long versions for %d prompts", len(candidates))
            finished = await gather_all(
                [_complete_prompt(client, pools, candidate) for candidate in candidates]
            )
            return len(candidates), [prompt for prompt in finished if prompt]
        finally:
            client.close()

    candidate_count, prompts = asyncio.run(run_stages())
    suite = _create_suite(config.name or output_path.stem, prompts, client)
    if prompts:
        write_bytes(output_path, dump_suite(suite))
    target_counts = Counter(candidate.type for candidate in user_candidates)
    target_counts.update(dict.fromkeys(prompt_types, config.count))
    prompt_counts = Counter(prompt.type for prompt in prompts)
    answers = [question.expected for prompt in prompts for question in prompt.questions]
    summary = {
        "suite": suite.name,
        "out": str(output_path) if prompts else None,
        "wanted": target_counts.total(),
        "drafted": candidate_count,
        "prompts": len(prompts),
        "questions": len(answers),
        "expecting_no": answers.count(False),
        "types": {
            prompt_type: {"wanted": count, "prompts": prompt_counts[prompt_type]}
            for prompt_type, count in target_counts.items()
        },
        "rejected": dict(sorted((+client.rejection_counts).items())),
        "usage": asdict(client.usage),
    }
    return BuildResult(suite, output_path, summary)


def _load_prompt_texts(references: tuple[str, ...], base_directory: Path) -> list[str]:
    """Return each prompt's `short` text, or else its first."""
    locations = (r if is_builtin(r) else resolve_path(r, base_directory) for r in references)
    prompts = (prompt for location in locations for prompt in load_suite(location).prompts)
    return [prompt.texts.get("short") or next(iter(prompt.texts.values())) for prompt in prompts]


def _select_types(
    spec: Path, config: BuildConfig, meta_prompts: MetaPrompts, pools: Pools
) -> list[str]:
    default_types = () if config.prompts else meta_prompts.types
    prompt_types = list(dict.fromkeys(default_types if config.types is None else config.types))
    for prompt_type in prompt_types:
        if prompt_type not in meta_prompts.types:
            raise InputError(
                f"{spec}: types: unknown type {prompt_type!r}. "
                + format_suggestion(prompt_type, meta_prompts.types)
            )
        for pool in set(meta_prompts.types[prompt_type].slots.values()) - pools.keys():
            raise InputError(
                f"{config.meta_prompts}: types.{prompt_type}: no pool is named {pool!r}. "
                + format_suggestion(pool, pools)
            )
    return prompt_types


async def _build_pools(
    client: CachedLlmClient, sources: list[str], output_path: Path
) -> dict[str, Any]:
    generated_pools = {}
    if sources:
        log.info("Extracting concept pools from %d prompts", len(sources))
        generated_pools = await extract_pools(client, sources)
    if client.config.theme:
        generated_pools |= await generate_theme_pools(client, client.config.theme)
    if generated_pools:
        write_bytes(
            output_path.with_suffix(".found-pools.yaml"), dump_yaml(generated_pools).encode()
        )
    return read_pools() | generated_pools


async def _compose_candidates(
    client: CachedLlmClient, pools: Pools, deduplicator: Deduplicator, prompt_types: list[str]
) -> list[PromptCandidate]:
    """Compose in rounds and deduplicate in a fixed order, independent of response timing."""
    slots = [
        (prompt_type, index) for index in range(client.config.count) for prompt_type in prompt_types
    ]
    accepted: dict[tuple[str, int], PromptCandidate] = {}

    async def compose_candidate(slot: tuple[str, int], attempt: int) -> PromptCandidate | None:
        try:
            return await compose_prompt(client, pools, *slot, attempt)
        except ValidationFailure as reason:
            client.rejection_counts[f"prompt: {reason}"] += 1
            return None

    for attempt in range(client.config.attempts):
        if open_slots := [slot for slot in slots if slot not in accepted]:
            log.info("Composing %d prompts%s", len(open_slots), " again" if attempt else "")
        candidates = await gather_all([compose_candidate(slot, attempt) for slot in open_slots])
        unique = _deduplicate_candidates(client, deduplicator, list(filter(None, candidates)))
        accepted_ids = set(map(id, unique))
        accepted |= {
            slot: candidate
            for slot, candidate in zip(open_slots, candidates, strict=True)
            if candidate and id(candidate) in accepted_ids
        }
    return [
        accepted[slot]
        for slot in sorted(accepted, key=lambda key: (prompt_types.index(key[0]), key[1]))
    ]


def _deduplicate_candidates(
    client: CachedLlmClient, deduplicator: Deduplicator, candidates: list[PromptCandidate]
) -> list[PromptCandidate]:
    reasons = deduplicator.add_unique([candidate.short for candidate in candidates])
    client.rejection_counts.update(f"prompt: {reason}" for reason in reasons if reason)
    for candidate, reason in zip(candidates, reasons, strict=True):
        if reason and not candidate.concepts:
            log.warning("Dropped as %s: %r", reason, candidate.short[:200])
    return [candidate for candidate, reason in zip(candidates, reasons, strict=True) if not reason]


async def _complete_prompt(
    client: CachedLlmClient, pools: Pools, candidate: PromptCandidate
) -> Prompt | None:
    """Write the questions first: they list the concepts that the long version must keep."""
    if result := await client.retry_until_valid(
        "questions", lambda attempt: write_questions(client, pools, candidate, attempt)
    ):
        questions, concepts = result
        if long := await client.retry_until_valid(
            "long", lambda attempt: expand_prompt(client, candidate.short, concepts, attempt)
        ):
            texts = {"short": candidate.short, "long": long}
            return Prompt(candidate.type, 0, texts, tuple(questions), candidate.targets)
    if not candidate.concepts:
        missing_part = "long version" if result else "questions"
        log.warning("Dropped, no valid %s: %r", missing_part, candidate.short[:200])
    return None


def _create_suite(name: str, prompts: list[Prompt], client: CachedLlmClient) -> Suite:
    config, counters = client.config, defaultdict[str, Iterator[int]](itertools.count)
    model_ids = ", ".join(sorted(client.served_model_ids)) or config.llm.model
    notes = [f"Model-written and model-labelled: built by {model_ids}."]
    if config.contrasts:
        notes.append("About half of its questions expect no, so a blank image scores about 50.")
    meta = {
        "written_by": {
            "backend": config.llm.backend,
            "model": config.llm.model,
            "served": sorted(client.served_model_ids),
        },
        **config.model_dump(include={"seed", "theme", "verify"}),
    }
    indexed_prompts = (replace(prompt, index=next(counters[prompt.type])) for prompt in prompts)
    return Suite(name, tuple(indexed_prompts), notes=tuple(notes), meta=meta)
