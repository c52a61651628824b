"""Compare two models prompt by prompt."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from tiif_ray.metrics.answers import read_answers
from tiif_ray.metrics.model_totals import read_ratings
from tiif_ray.metrics.serialization import Document, to_document, to_json_value
from tiif_ray.metrics.significance import iterate_tests, run_paired_tests
from tiif_ray.metrics.suite_index import SuiteIndex
from tiif_ray.metrics.suite_results import ModelInfo, SuiteResults, get_rating_column
from tiif_ray.metrics.suite_scorer import SuiteScorer
from tiif_ray.metrics.totals import safe_divide

MAX_CHANGED_PROMPTS = 10


def compare_models(
    results: SuiteResults, a: ModelInfo, b: ModelInfo, *, allow_partial: bool
) -> Document:
    """Return the document of `compare --json`: `b` minus `a`."""
    tables = {model.name: results.read_item_results(model) for model in (a, b)}
    pair = replace(
        results,
        models=(a, b),
        baseline=None,
        confirmation=None,
        read_item_results=lambda m: tables[m.name],
    )
    scorer = SuiteScorer(pair, allow_partial=allow_partial)
    index, estimator, document = scorer.index, scorer.estimator, scorer.document
    totals = scorer.get_totals(a.name), scorer.get_totals(b.name)
    tests = to_document(run_paired_tests(estimator, [estimator.estimate_difference(totals)])[0])

    scores_a, scores_b = (safe_divide(t.numerator, t.denominator).ravel() for t in totals)
    changes = np.nan_to_num(scores_b - scores_a).round(12)
    # Among equal changes, prompts with more questions come first.
    order = np.lexsort((-totals[0].denominator.ravel(), -abs(changes)))
    correct_a, correct_b = (read_answers(index, tables[model.name]).correct for model in (a, b))
    flips = correct_b.astype(int) - correct_a

    def list_changes(sign: int) -> list[Document]:
        return [
            _describe_cell(index, cell, flips)
            | {"a": to_json_value(scores_a[cell]), "b": to_json_value(scores_b[cell])}
            | {"difference": float(changes[cell])}
            for cell in order[np.sign(changes[order]) == sign][:MAX_CHANGED_PROMPTS].tolist()
        ]

    return {
        **{key: document[key] for key in ("suite", "judge", "lengths", "allow_partial", "notes")},
        "a": a.name,
        "b": b.name,
        "complete": not any(model["missing"]["verdicts"] for model in document["models"].values()),
        **tests,
        "regressions": [
            {"scope": scope, "length": length, **test}
            for scope, length, test in iterate_tests(tests)
            if test and test["significant"] and test["difference"] < 0
        ],
        "scorers": {
            name: _compare_ratings(
                index, *(tables[m.name][get_rating_column(name)] for m in (a, b))
            )
            for name in results.scorers
        },
        "changed": {"worse": list_changes(-1), "better": list_changes(1)},
        "models": document["models"],
    }


def _compare_ratings(index: SuiteIndex, a: pa.ChunkedArray, b: pa.ChunkedArray) -> Document | None:
    """Return a paired t-test of a scorer's prompt means, over the images that both models have."""
    from scipy.stats import ttest_1samp  # Takes a second to import.

    differences = read_ratings(b) - read_ratings(a)
    is_paired = ~np.isnan(differences)
    counts = np.bincount(index.item_prompt[is_paired])
    sums = np.bincount(index.item_prompt[is_paired], differences[is_paired])
    if not len(means := sums[counts > 0] / counts[counts > 0]):
        return None
    test = ttest_1samp(means, 0) if np.ptp(means) > 1e-12 else None
    return {
        "difference": to_json_value(means.mean()),
        "interval": test and to_json_value(np.array(test.confidence_interval())),
        "p": test and float(test.pvalue),
    }


def _describe_cell(index: SuiteIndex, cell: int, flips: np.ndarray) -> Document:
    prompt_index, length_index = divmod(cell, len(index.lengths))
    prompt, length = index.suite.prompts[prompt_index], index.lengths[length_index]
    cell_flips = flips[index.item_cell[index.question_item] == cell]
    net_flips = cell_flips.reshape(-1, len(prompt.questions)).sum(0)
    questions = list(zip(prompt.questions, net_flips, strict=True))
    return {
        "type": prompt.type,
        "index": prompt.index,
        "length": length,
        "prompt": prompt.texts[length],
        "lost": [question.text for question, flip in questions if flip < 0],
        "gained": [question.text for question, flip in questions if flip > 0],
    }
