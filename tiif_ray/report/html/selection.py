"""Select the models that fit the page's budgets, and their priority for examples."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import chain

import numpy as np

from tiif_ray.metrics.serialization import Document

MAX_MODELS = 1000
MAX_MODELS_WITH_EXAMPLES = 150
MAX_TIMELINE_SERIES = 4
MAX_TIMELINE_FRAMES = 10


@dataclass(frozen=True)
class ModelSelection:
    indices: dict[str, int]
    """The index in the page's data of each model whose scores are shown."""
    thumbnail_order: list[str]
    """The default pair, the requested models, then the rest by rank."""
    pair: list[str]
    """The default comparison: the reference, then the best model."""
    checkpoint_series: list[list[str]]
    """The models of each timeline."""
    example_order: list[str]
    """The models that get examples, by priority."""


def match_names(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in names if any(name == p or fnmatchcase(name, p) for p in patterns)]


def select_models(scores: Document, first: Sequence[str], budget_fraction: float) -> ModelSelection:
    """`budget_fraction` is this suite's fraction of the page's budgets."""
    models = scores["models"]
    # Among models without a rank, the one with the most images has the most to show.
    by_progress = sorted(models, key=lambda name: -models[name]["images"])
    by_rank = _merge_unique((row["model"] for row in scores["ranking"]), by_progress)
    by_rank.sort(key=lambda name: (models[name]["published"], bool(models[name]["unranked"])))
    requested = match_names(by_rank, first)
    leader = (requested or by_rank)[:1]
    baselines = [tests["baseline"] for n in leader if (tests := models[n]["versus_baseline"])]
    pair = _merge_unique(leader, baselines, requested, by_rank)[:2]
    series = _select_checkpoint_series(models, _merge_unique(requested, by_rank))

    example_order = _merge_unique(pair, requested, *series, by_rank)
    model_limit = max(int(MAX_MODELS * budget_fraction), MAX_MODELS_WITH_EXAMPLES)
    shown = {*by_rank[:2], *scores["baseline_models"], *example_order[:model_limit]}
    shown.update(name for name in models if models[name]["published"])
    return ModelSelection(
        indices={name: index for index, name in enumerate(n for n in models if n in shown)},
        thumbnail_order=_merge_unique(pair, requested, by_rank),
        pair=pair[::-1],
        checkpoint_series=series,
        example_order=example_order[: max(int(MAX_MODELS_WITH_EXAMPLES * budget_fraction), 2)],
    )


def _merge_unique(*sequences: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(chain(*sequences)))


def _select_checkpoint_series(models: Document, by_rank: list[str]) -> list[list[str]]:
    """Return evenly spaced checkpoints of the best training runs, or else the best models."""
    names = [n for n in by_rank if not (models[n]["published"] or models[n]["unranked"])]
    runs = defaultdict(list)
    for name in names:
        if models[name]["step"] is not None and models[name]["images"]:
            runs[models[name]["entry"], repr(models[name]["axes"])].append(name)
    series = []
    for run in [run for run in runs.values() if len(run) > 1][:MAX_TIMELINE_SERIES]:
        by_step = sorted(run, key=lambda name: models[name]["step"])
        frame_count = min(MAX_TIMELINE_FRAMES, len(run))
        indices = np.linspace(0, len(run) - 1, frame_count).round().astype(int)
        if (best_index := by_step.index(run[0])) not in indices:
            indices[1 + np.abs(indices[1:-1] - best_index).argmin()] = best_index
        series.append([by_step[index] for index in indices])
    return series or ([names[:MAX_TIMELINE_FRAMES]] if len(names) > 1 else [])
