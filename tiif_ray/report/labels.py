"""Pair a judge's verdicts with a label CSV, for `agree`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tiif_ray.labels.reader import read_labels
from tiif_ray.metrics.agreement import PairedLabels
from tiif_ray.metrics.answers import read_answers
from tiif_ray.metrics.suite_index import SuiteIndex
from tiif_ray.metrics.suite_results import SuiteResults


def pair_with_labels(index: SuiteIndex, suite: SuiteResults, path: Path) -> Iterator[PairedLabels]:
    (labels_by_model,) = read_labels(path, [suite])
    for model in suite.models:
        if labels := labels_by_model.get(model.name):
            answers = read_answers(index, suite.read_item_results(model))
            rows, positions = np.array(list(labels)).T
            is_judged = answers.judged[rows]
            questions = (index.question_offsets[rows] + positions)[is_judged]
            values = np.array(list(labels.values()))[is_judged]
            yield PairedLabels(model.name, questions, answers.yes[questions], values)
