"""The main effect of each grid axis of an entry, such as EMA against raw weights."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tiif_ray.metrics.baselines import get_checkpoint_name
from tiif_ray.metrics.estimates import Estimator
from tiif_ray.metrics.schema import AxisEffect
from tiif_ray.metrics.significance import run_mean_tests
from tiif_ray.metrics.suite_results import ModelInfo
from tiif_ray.metrics.totals import ScoreTotals


def compute_axis_effects(
    estimator: Estimator, models: Sequence[ModelInfo], totals: Mapping[str, ScoreTotals]
) -> list[AxisEffect]:
    """Test each value of each axis against the axis's first value, as one family.

    An effect is the mean difference over all pairs of models that differ only in that axis. Pairs
    with a race-dropped model are included, on the prompts that all have: omitting them would
    select pairs by their scores.
    """
    contrasts = list(_iterate_contrasts([model for model in models if model.name in totals]))
    if not contrasts:
        return []
    differences = [
        estimator.estimate_difference(*((totals[first], totals[second]) for first, second in pairs))
        for _, pairs in contrasts
    ]
    tests = run_mean_tests(estimator, differences)
    return [
        AxisEffect(**labels, pair_count=len(pairs), **vars(test))
        for (labels, pairs), test in zip(contrasts, tests, strict=True)
        if test
    ]


def _iterate_contrasts(
    models: Sequence[ModelInfo],
) -> Iterator[tuple[dict[str, Any], list[tuple[str, str]]]]:
    """Yield the labels of each effect and the names of its matched pairs."""
    # Values may be lists or dicts, so they are keyed by repr.
    grids: dict[tuple[str, str], dict[str, dict[str, ModelInfo]]] = defaultdict(dict)
    for model in models:
        for axis, value in model.axes.items():
            other_axes = sorted((key, repr(v)) for key, v in model.axes.items() if key != axis)
            by_context = grids[model.entry, axis].setdefault(repr(value), {})
            by_context[repr((get_checkpoint_name(model), other_axes))] = model
    for (entry, axis), by_value in grids.items():
        references, *alternatives = by_value.values()
        for by_context in alternatives:
            pairs = [(references[key], by_context[key]) for key in references if key in by_context]
            if pairs:
                reference, value = (model.axes[axis] for model in pairs[0])
                labels = {"entry": entry, "axis": axis, "value": value, "reference": reference}
                yield labels, [(first.name, second.name) for first, second in pairs]
