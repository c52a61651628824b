"""Predict the resolution of a sweep before it runs."""

import numpy as np

from tiif_ray.metrics.bootstrap import MEAN, Bootstrap
from tiif_ray.metrics.estimates import Estimates
from tiif_ray.metrics.multiple_comparisons import get_best_set_level
from tiif_ray.metrics.suite_index import SuiteIndex
from tiif_ray.metrics.totals import compute_cell_shares
from tiif_ray.suites.items import Items

# Fitted to the differences between adjacently ranked models in the published Qwen-VL verdicts.
IMAGE_VARIANCE, QUESTION_VARIANCE = 0.06, 0.31
"""The variance of a paired difference on an image with q questions is IMAGE + QUESTION / q²."""
PROMPT_CORRELATION = 0.1
"""The correlation of that difference between two images of one prompt."""


def estimate_detectable_difference(items: Items, model_count: int) -> float | None:
    """Return the difference in overall score that a sweep of `model_count` models would detect.

    The power is 80% at a family-wise error rate of 5%. None if there is nothing to compare.
    """
    index = SuiteIndex(items)
    if model_count < 2 or not index.cell_mask.any():
        return None
    bootstrap = Bootstrap(index, index.cell_mask)
    # The other rules give an image one all-or-nothing score, as a single question does.
    is_averaged = items.suite.rule in ("accuracy", "dependencies")
    counts = np.array([len(p.questions) if is_averaged else 1 for p in items.suite.prompts])
    deviations = np.sqrt(IMAGE_VARIANCE + QUESTION_VARIANCE / counts.clip(1) ** 2)
    terms = compute_cell_shares(index) * bootstrap.overall_weights * deviations[:, None]
    terms /= len(index.lengths)
    variance = PROMPT_CORRELATION * (terms.sum(1) ** 2).sum()
    variance += (1 - PROMPT_CORRELATION) * (terms**2).sum() / items.samples
    size, degrees_of_freedom = bootstrap.effective_size, bootstrap.degrees_of_freedom
    estimates = Estimates(
        np.zeros(size.shape), np.full(size.shape, variance), size, degrees_of_freedom
    )
    return float(estimates[0, MEAN].compute_detectable_difference(get_best_set_level(model_count)))
