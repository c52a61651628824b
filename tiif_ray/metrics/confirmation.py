"""Select the models that `confirm` evaluates again on independent items."""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice

from tiif_ray.metrics.baselines import pair_with_baselines
from tiif_ray.metrics.suite_results import SuiteResults
from tiif_ray.metrics.suite_scorer import SuiteScorer


def select_finalists(
    results: SuiteResults, top: int, can_confirm: Callable[[str], bool] = lambda name: True
) -> list[str]:
    """Return the `top` best ranked models, best first, followed by their baselines.

    A model for which `can_confirm` is false is skipped, so the next best replaces it.
    """
    ranking = SuiteScorer(replace(results, baseline=None, confirmation=None)).scores.ranking
    finalists = list(islice(filter(can_confirm, (row.model for row in ranking)), top))
    baselines = pair_with_baselines(results.models, results.baseline)
    names = dict.fromkeys([*finalists, *filter(None, map(baselines.get, finalists))])
    return [name for name in names if name in finalists or can_confirm(name)]
