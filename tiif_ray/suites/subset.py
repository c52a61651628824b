"""Select a stratified subset of a suite."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from tiif_ray.errors import InputError
from tiif_ray.suites.suite import Prompt, Suite
from tiif_ray.suites.targets import add_target_note
from tiif_ray.suites.taxonomy import get_dimension
from tiif_ray.utils.hashing import compute_digest
from tiif_ray.utils.suggestions import format_suggestion


def select_subset(
    suite: Suite,
    *,
    count: int | None = None,
    types: Collection[str] | None = None,
    lengths: Collection[str] | None = None,
    seed: int = 0,
) -> Suite:
    """Return at most `count` prompts of the given `types` (or dimensions) and `lengths`.

    A larger count contains every prompt of a smaller one, so its images are reused.
    """
    prompts, labels = list(suite.prompts), []
    if types:
        available_types = {prompt.type for prompt in prompts}
        _validate_names(
            suite, "type", types, available_types | set(map(get_dimension, available_types))
        )
        prompts = [p for p in prompts if p.type in types or get_dimension(p.type) in types]
        if len(prompts) < len(suite.prompts):
            labels += sorted(types) if len(types) <= 3 else [f"{len(types)} types"]
    if lengths and set(lengths) != set(suite.lengths):
        _validate_names(suite, "length", lengths, suite.lengths)
        selected_texts = ({n: text for n, text in p.texts.items() if n in lengths} for p in prompts)
        prompts = [
            replace(p, texts=texts)
            for p, texts in zip(prompts, selected_texts, strict=True)
            if texts
        ]
        labels += [length for length in suite.lengths if length in lengths]
    if count is not None and count < len(prompts):
        prompts = _sample_prompts(prompts, count, seed)
        labels.append(f"{count} prompts" + (f", seed {seed}" if seed else ""))
    if not prompts:
        raise InputError(f"{suite.name}: the subset contains no prompts. Add types or lengths.")
    if not labels:
        return suite
    note = f"A subset of {suite.name}: its scores are not comparable with the whole suite's."
    name = f"{suite.name} (subset: {', '.join(labels)})"
    return add_target_note(
        replace(suite, name=name, prompts=tuple(prompts), notes=(*suite.notes, note))
    )


def _validate_names(
    suite: Suite, field: str, requested: Iterable[str], available: Collection[str]
) -> None:
    for name in requested:
        if name not in available:
            raise InputError(
                f"{suite.name} has no {field} {name!r}. {format_suggestion(name, available)}"
            )


def _sample_prompts(prompts: Sequence[Prompt], count: int, seed: int) -> list[Prompt]:
    """Select one prompt of each dimension, then one of each type, then in proportion to size."""
    indices_by_type: dict[str, list[int]] = defaultdict(list)
    random_keys = [compute_digest(seed, prompt.type, prompt.index) for prompt in prompts]
    for index in sorted(range(len(prompts)), key=random_keys.__getitem__):
        indices_by_type[prompts[index].type].append(index)
    ranked = []
    type_counts: dict[str, int] = defaultdict(int)
    for prompt_type, indices in sorted(
        indices_by_type.items(), key=lambda pair: compute_digest(seed, pair[0])
    ):
        type_rank = type_counts[get_dimension(prompt_type)]
        type_counts[get_dimension(prompt_type)] += 1
        ranked += [
            (rank / len(indices), type_rank, random_keys[index], index)
            for rank, index in enumerate(indices)
        ]
    return [prompts[index] for index in sorted(row[-1] for row in heapq.nsmallest(count, ranked))]
