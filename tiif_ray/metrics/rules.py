"""Scoring rules, which reduce the verdicts on one image to its score. A suite names one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tiif_ray.metrics.answers import Answers, create_answers
from tiif_ray.metrics.suite_index import SuiteIndex
from tiif_ray.records import JudgeResult
from tiif_ray.suites.items import Items
from tiif_ray.suites.suite import Prompt, Question, Suite


@dataclass(frozen=True)
class Rule:
    score_items: Callable[[SuiteIndex, Answers], np.ndarray]
    """Return each item's score, from 0 to 1."""
    weighted_by_questions: bool = False
    """Within a type, an item's weight is its question count instead of 1."""
    pooled: bool = False
    """Overall is the mean over prompts instead of over dimensions."""
    probabilistic: bool = False
    benchmark: str | None = None
    """The benchmark whose aggregation this reproduces, without its detector or judge."""


def compute_question_mean(index: SuiteIndex, question_values: np.ndarray) -> np.ndarray:
    """Return each item's mean over its questions."""
    return index.sum_by_item(question_values) / np.maximum(index.question_counts, 1)


def _score_accuracy(index: SuiteIndex, answers: Answers) -> np.ndarray:
    return compute_question_mean(index, answers.correct)


def _score_all_or_nothing(index: SuiteIndex, answers: Answers) -> np.ndarray:
    return (index.sum_by_item(~answers.correct) == 0).astype(float)


def _score_product(index: SuiteIndex, answers: Answers, mass: np.ndarray | float = 1) -> np.ndarray:
    probabilities = np.where(np.isnan(answers.p_correct), answers.correct, answers.p_correct)
    scores = np.ones(len(index.question_counts))
    np.multiply.at(scores, index.question_item, probabilities * mass)
    return scores


def _score_vqa(index: SuiteIndex, answers: Answers) -> np.ndarray:
    """Use the probability of "Yes" over the whole vocabulary, not renormalised against "No"."""
    return _score_product(index, answers, np.nan_to_num(answers.mass, nan=1))


def _score_dependencies(index: SuiteIndex, answers: Answers) -> np.ndarray:
    """Mark children of incorrect parents incorrect, in one ordered pass, as DPG-Bench does."""
    correct = answers.correct.copy()
    for children, parents in index.dependencies:
        correct[children[~correct[parents]]] = False
    return compute_question_mean(index, correct)


RULES = {
    "accuracy": Rule(_score_accuracy, weighted_by_questions=True),
    "all-or-nothing": Rule(_score_all_or_nothing, benchmark="GenEval"),
    "product": Rule(_score_product, probabilistic=True, benchmark="T2I-CompBench"),
    "vqascore": Rule(_score_vqa, pooled=True, probabilistic=True, benchmark="GenAI-Bench"),
    "dependencies": Rule(_score_dependencies, pooled=True, benchmark="DPG-Bench"),
}


def score_images(
    rule: str, questions: Sequence[Sequence[Question]], results: Sequence[JudgeResult]
) -> list[tuple[float, float | None]]:
    """Return each image's score under `rule`, and its soft score if it has probabilities."""
    if not results:
        return []
    prompts = tuple(Prompt("", row, {"": ""}, tuple(q)) for row, q in enumerate(questions))
    index = SuiteIndex(Items(Suite("", prompts, rule)))
    rows = [(r.answers, r.p_yes, r.mass, [np.nan] * len(r.answers)) for r in results]
    columns = (np.concatenate([row[column] or row[-1] for row in rows]) for column in range(3))
    judged = np.ones(len(results), bool)
    answers = create_answers(index, judged, ~judged, *columns)
    scores = RULES[rule].score_items(index, answers).tolist()
    soft_scores = compute_question_mean(index, answers.p_correct).tolist()
    return [(a, None if np.isnan(b) else b) for a, b in zip(scores, soft_scores, strict=True)]
