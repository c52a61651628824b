"""Agreement between two judges, or a judge and a set of labels, on the same images."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from tiif_ray.metrics.answers import read_answers, to_numpy
from tiif_ray.metrics.cross_suite import compute_spearman
from tiif_ray.metrics.estimates import Estimator
from tiif_ray.metrics.serialization import Document, to_json_value
from tiif_ray.metrics.suite_index import SuiteIndex
from tiif_ray.metrics.suite_results import ModelInfo, SuiteResults
from tiif_ray.metrics.totals import ScoreTotals, safe_divide

MAX_DISPUTED_QUESTIONS = 15


@dataclass(frozen=True)
class PairedLabels:
    """Two answers to each of some questions about one model's images."""

    model: str
    questions: np.ndarray
    """Question indices in the first judge's SuiteIndex."""
    first: np.ndarray
    second: np.ndarray
    mismatched_image_count: int = 0
    """The number of items excluded because the two judges saw different images."""


def pair_judge_labels(
    index: SuiteIndex, a: SuiteResults, b: SuiteResults
) -> Iterator[PairedLabels]:
    """Models are matched by name, unless each side has only one."""
    index_b = SuiteIndex(b.items)
    indices_b = {key: question for question, key in enumerate(_iterate_question_keys(index_b))}
    matches = np.array([indices_b.get(key, -1) for key in _iterate_question_keys(index)], int)
    questions_a = np.flatnonzero(matches >= 0)
    questions_b = matches[questions_a]
    items_a, items_b = index.question_item[questions_a], index_b.question_item[questions_b]
    for model_a, model_b in _match_models(a, b):
        table_a, table_b = a.read_item_results(model_a), b.read_item_results(model_b)
        answers_a, answers_b = read_answers(index, table_a), read_answers(index_b, table_b)
        is_judged = answers_a.judged[items_a] & answers_b.judged[items_b]
        differs = pc.not_equal(table_a["image"].take(items_a), table_b["image"].take(items_b))
        is_mismatched = is_judged & (to_numpy(differs.fill_null(False).combine_chunks()) > 0)
        is_paired = is_judged & ~is_mismatched
        yield PairedLabels(
            model_a.name,
            questions_a[is_paired],
            answers_a.yes[questions_a[is_paired]],
            answers_b.yes[questions_b[is_paired]],
            len(set(items_a[is_mismatched].tolist())),
        )


def _match_models(a: SuiteResults, b: SuiteResults) -> list[tuple[ModelInfo, ModelInfo]]:
    if len(a.models) == len(b.models) == 1:
        return [(a.models[0], b.models[0])]
    models_b = {model.name: model for model in b.models}
    return [(model, models_b[model.name]) for model in a.models if model.name in models_b]


def _iterate_question_keys(index: SuiteIndex) -> Iterator[tuple]:
    occurrences: Counter[tuple] = Counter()
    for row, item in zip(index.item_prompt.tolist(), index.items.rows, strict=True):
        prompt_index = item.prompt.index
        # The published `testmini` verdicts are numbered by `test` rows, but in the same order.
        if index.suite.name == "tiif:testmini":
            prompt_index = row - int(np.argmax(index.prompt_type == index.prompt_type[row]))
        for question in item.prompt.questions:
            key = (item.prompt.type, prompt_index, item.length, item.sample, question.text.strip())
            occurrences[key] += 1  # A prompt may repeat a question.
            yield *key, occurrences[key]


def compute_agreement(index: SuiteIndex, paired_labels: Iterable[PairedLabels]) -> Document:
    estimator = Estimator(index)
    dimensions = index.type_dimension[index.prompt_type[index.item_prompt[index.question_item]]]
    dimension_matrices = np.zeros((len(index.dimensions), 2, 2), int)
    question_matrices = np.zeros((len(index.questions), 2, 2), int)
    models, mismatched_image_count = {}, 0
    for labels in paired_labels:
        mismatched_image_count += labels.mismatched_image_count
        if not len(labels.questions):
            continue
        answers = labels.first.astype(int), labels.second.astype(int)
        np.add.at(dimension_matrices, (dimensions[labels.questions], *answers), 1)
        np.add.at(question_matrices, (index.question_source[labels.questions], *answers), 1)
        models[labels.model] = {
            "a": _compute_accuracy(estimator, labels.questions, labels.first),
            "b": _compute_accuracy(estimator, labels.questions, labels.second),
            "verdicts": len(labels.questions),
            "agreement": float(np.mean(labels.first == labels.second)),
        }
    scores_a, scores_b = ([model[side] for model in models.values()] for side in "ab")
    return {
        **_summarize_confusion_matrix(dimension_matrices.sum(0)),
        "other_images": mismatched_image_count,
        "dimensions": {
            name: _summarize_confusion_matrix(matrix)
            for name, matrix in zip(index.dimensions, dimension_matrices, strict=True)
            if matrix.any()
        },
        "spearman": compute_spearman(scores_a, scores_b),
        "models": models,
        "disputed": list(_iterate_disputed_questions(index, question_matrices)),
    }


def _compute_accuracy(estimator: Estimator, questions: np.ndarray, yes: np.ndarray) -> float:
    """Return the overall accuracy on the shared `questions`, so that only the judges differ."""
    index = estimator.index
    items, correct = index.question_item[questions], yes == index.expected[questions]
    numerator, denominator = (
        index.sum_by_cell(np.bincount(items, weights, len(index.item_cell)))
        for weights in (correct, None)
    )
    totals = ScoreTotals(numerator, denominator, np.zeros_like(index.cell_mask))
    scores = estimator.estimate_scores(totals).estimates.value
    return to_json_value(np.nanmean(scores[0, : len(index.lengths)]))


def _summarize_confusion_matrix(counts: np.ndarray) -> Document:
    """`counts` has the first judge's no and yes as rows, and the second's as columns."""
    shares = safe_divide(counts, counts.sum())
    observed, expected = shares.trace(), shares.sum(0) @ shares.sum(1)
    return {
        "verdicts": int(counts.sum()),
        "agreement": to_json_value(observed),
        "kappa": to_json_value(safe_divide(observed - expected, 1 - expected)),
        "yes": {"a": to_json_value(shares[1].sum()), "b": to_json_value(shares[:, 1].sum())},
    }


def _iterate_disputed_questions(index: SuiteIndex, matrices: np.ndarray) -> Iterator[Document]:
    disagreements, totals = matrices[:, 0, 1] + matrices[:, 1, 0], matrices.sum((1, 2))
    prompts = [prompt for prompt in index.suite.prompts for _ in prompt.questions]
    count = min(MAX_DISPUTED_QUESTIONS, np.count_nonzero(disagreements))
    for question in np.lexsort((totals, -disagreements))[:count]:
        yield {
            "type": prompts[question].type,
            "index": prompts[question].index,
            "question": index.questions[question].text,
            "verdicts": int(totals[question]),
            "only_a_yes": int(matrices[question, 1, 0]),
            "only_b_yes": int(matrices[question, 0, 1]),
        }
