"""Error rates of the statistics, and the cost and regret of jobs/nightly.yaml, by simulation.

    python -m benchmarks.selection [coverage|sweeps|race|nightly] [--trials N]

Verdicts are simulated; the estimates, tests and races are the product's own.
"""

import argparse
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial

import numpy as np
from scipy.special import ndtri

from tiif_ray.metrics.bootstrap import GAP, MEAN
from tiif_ray.metrics.estimates import ALPHA, Estimator, estimate_pairwise_differences
from tiif_ray.metrics.race import EliminationTest, plan_rounds
from tiif_ray.metrics.ranking import Candidate, rank_models
from tiif_ray.metrics.significance import run_paired_tests
from tiif_ray.metrics.suite_index import SuiteIndex
from tiif_ray.metrics.totals import ScoreTotals
from tiif_ray.suites.items import Items
from tiif_ray.suites.official import COUNTS
from tiif_ray.suites.suite import Prompt, Question, Suite

# The variance of a question's latent difficulty, by source. On testmini they give standard errors
# of 1.4 points for a score and 1.6 for a difference; the published models have 1.4 and 1.5.
PROMPT_VARIANCE, IMAGE_VARIANCE, QUESTION_VARIANCE = 0.15, 0.1, 0.75
STEPS = np.linspace(0, 1, 40)
CURVES = {
    "equal": np.full(40, 0.65),
    "rising by 5": 0.65 + 0.05 * STEPS,
    "rising by 27": 0.45 + 0.27 * STEPS,
    "plateau": 0.72 - 0.27 * np.exp(-5 * STEPS),
    "peak": 0.72 - 0.27 * ((STEPS - 0.7) / 0.7) ** 2,
    "one ahead by 3": np.r_[np.full(39, 0.65), 0.68],
    "8 points apart": 0.4 + 0.08 * np.arange(5),
}
"""The true scores of a sweep's checkpoints, in training order."""

type Metrics = dict[str, float]


@cache
def create_estimator(split: str) -> Estimator:
    """`split` is test, testmini, or holdout: the prompts of test that are not in testmini."""
    holdout = {name: count - COUNTS["testmini"][name] for name, count in COUNTS["test"].items()}
    prompts = (
        Prompt(name, row, {"short": "", "long": ""}, (Question(""),) * question_count)
        for name, count in COUNTS.get(split, holdout).items()
        for row in range(count)
        for question_count in [1 if name == "style" else 3 + row % 5]
    )
    return Estimator(SuiteIndex(Items(Suite(split, tuple(prompts)))))


def sample_totals(
    index: SuiteIndex, true_scores: np.ndarray, rng: np.random.Generator, correlation: float = 0
) -> list[ScoreTotals]:
    """Sample new prompts and each model's verdicts on them, from a probit model.

    All models share each prompt's difficulty. `correlation` is that of the remaining noise between
    consecutive models, as between checkpoints that are given the same seeds.
    """

    def sample_normal(variance: float, *shape: int) -> np.ndarray:
        return variance**0.5 * rng.standard_normal(shape, np.float32)

    model_count = len(true_scores)
    noise = sample_normal(IMAGE_VARIANCE, model_count, len(index.item_cell))[:, index.question_item]
    noise += sample_normal(QUESTION_VARIANCE, *noise.shape)
    for row in range(1, model_count):
        noise[row] = correlation * noise[row - 1] + (1 - correlation**2) ** 0.5 * noise[row]
    difficulty = sample_normal(PROMPT_VARIANCE, len(index.prompt_type))
    noise += difficulty[index.item_prompt[index.question_item]]
    correct = noise < ndtri(true_scores)[:, None]
    numerators = np.add.reduceat(correct, index.question_offsets, 1, float)
    denominator = index.sum_by_cell(index.question_counts)
    return [
        ScoreTotals(numerator.reshape(denominator.shape), denominator, ~index.cell_mask)
        for numerator in numerators
    ]


def run_race(
    index: SuiteIndex,
    totals: Sequence[ScoreTotals],
    keep: int,
    seed: int,
    exempt: int | None = None,
) -> tuple[dict[int, np.ndarray], int]:
    """Return the prompts on which each dropped model was evaluated, and the number of loads."""
    test, dropped, load_count = EliminationTest(index), {}, 0
    remaining = {str(row): cells for row, cells in enumerate(totals)}
    for prompts in plan_rounds(index.suite, seed):
        load_count += len(remaining)
        if len(remaining) <= keep:
            break
        for name in test.find_eliminated(prompts, remaining, keep) - {str(exempt)}:
            dropped[int(name)] = prompts
            del remaining[name]
    return dropped, load_count


def count_images(index: SuiteIndex, model_count: int, dropped: Mapping[int, np.ndarray]) -> int:
    prompt_count = (model_count - len(dropped)) * len(index.prompt_type)
    return (prompt_count + sum(map(len, dropped.values()))) * len(index.lengths)


def compute_means(estimator: Estimator, totals: Sequence[ScoreTotals]) -> np.ndarray:
    return np.array([estimator.estimate_scores(cells).mean.value for cells in totals])


def average_trials(simulate: Callable[[np.random.Generator], Metrics], trial_count: int) -> Metrics:
    trials = [simulate(np.random.default_rng(seed)) for seed in range(trial_count)]
    return {key: round(float(np.mean([trial[key] for trial in trials])), 4) for key in trials[0]}


def simulate_pair(rng: np.random.Generator) -> Metrics:
    """Whether one model's and one pair's intervals cover the truth, for each dimension."""
    estimator = create_estimator("testmini")
    true_scores = rng.uniform(0.35, 0.85) + np.array([0, 0.03])
    first, second = sample_totals(estimator.index, true_scores, rng)
    scores = estimator.estimate_scores(first).estimates
    difference = estimator.estimate_difference((first, second)).estimates

    def contains(interval: np.ndarray, value: float) -> np.ndarray:
        return (interval[..., 0] <= value) & (value <= interval[..., 1])

    metrics = {"length gap": contains(scores.compute_difference_interval(), 0)[0, GAP]}
    for label, is_covered in (
        ("score", contains(scores.compute_score_interval(), true_scores[0])),
        ("difference", contains(difference.compute_difference_interval(), 0.03)),
    ):
        for row, scope in enumerate(estimator.index.scopes):
            metrics[f"{label}: {' '.join(scope)}"] = is_covered[row, :MEAN].mean()
    return metrics


def simulate_sweep(
    true_scores: np.ndarray, rng: np.random.Generator, *, correlation: float = 0, keep: int = 0
) -> Metrics:
    """Rank one sweep on testmini, after a race if `keep`. Model 0 doubles as the baseline."""
    estimator = create_estimator("testmini")
    index = estimator.index
    totals = sample_totals(index, true_scores, rng, correlation)
    dropped = run_race(index, totals, keep, int(rng.integers(1 << 30)), 0)[0] if keep else {}
    for row, prompts in dropped.items():
        mask = np.isin(np.arange(len(index.prompt_type)), prompts)[:, None]
        cells = totals[row]
        totals[row] = ScoreTotals(cells.numerator * mask, cells.denominator * mask, cells.missing)
    candidates = [
        Candidate(str(row), cells, estimator.estimate_scores(cells), row in dropped)
        for row, cells in enumerate(totals)
    ]
    _, winner = rank_models(estimator, candidates)
    assert winner
    statistic, true_score = candidates[int(winner.model)].statistic, true_scores[int(winner.model)]
    unadjusted = statistic.mean.compute_score_interval()
    best = rng.choice(np.flatnonzero(true_scores == true_scores.max()))
    metrics = {
        "true best in best set": str(best) in winner.best_set,
        "best set size": len(winner.best_set),
        "winner covered": winner.interval[0] <= true_score <= winner.interval[1],
        "winner covered, unadjusted": unadjusted[0] <= true_score <= unadjusted[1],
        "winner bias": winner.score - true_score,
    }
    if not dropped:
        differences = estimate_pairwise_differences([c.statistic for c in candidates])
        is_behind = differences.compute_p_value() / 2 < ALPHA / (len(totals) - 1)
        metrics["Bonferroni set size"] = (~(is_behind & (differences.value > 0)).any(1)).sum()
    if np.ptp(true_scores) == 0:
        pairs = [
            (totals[0], cells) for row, cells in enumerate(totals) if row and row not in dropped
        ]
        tests = run_paired_tests(
            estimator, [estimator.estimate_difference(pair) for pair in pairs], len(dropped)
        )
        details = [row for t in tests for row in (t.overall, *t.dimensions.values())]
        metrics |= {
            "any significant": any(t.mean and t.mean.significant for t in tests),
            "any unadjusted p < 0.05": any(t.mean and t.mean.p < ALPHA for t in tests),
            "any dimension significant": any(
                test and test.significant for row in details for test in row.values()
            ),
        }
    return metrics


def simulate_race(split: str, rng: np.random.Generator) -> Metrics:
    """Race 20 models that are half a point apart, and compare with evaluating all of them."""
    estimator = create_estimator(split)
    totals = sample_totals(estimator.index, 0.7 - 0.005 * np.arange(20), rng)
    dropped, load_count = run_race(estimator.index, totals, 1, int(rng.integers(1 << 30)))
    return {
        "same winner": int(compute_means(estimator, totals).argmax()) not in dropped,
        "image fraction": count_images(estimator.index, 20, dropped)
        / 20
        / len(estimator.index.items),
        "checkpoint loads": load_count,
    }


def simulate_nightly(true_scores: np.ndarray, rng: np.random.Generator, *, top: int = 3) -> Metrics:
    """Race on testmini and confirm the `top` best on the rest of test, or run all on test."""
    testmini, holdout, test = map(create_estimator, ("testmini", "holdout", "test"))
    totals = sample_totals(testmini.index, true_scores, rng)
    dropped, _ = run_race(testmini.index, totals, top, int(rng.integers(1 << 30)))
    means = compute_means(testmini, totals)
    means[list(dropped)] = -1
    finalists = np.argsort(-means)[:top]
    confirmed = compute_means(holdout, sample_totals(holdout.index, true_scores[finalists], rng))
    exhaustive = compute_means(test, sample_totals(test.index, true_scores, rng))
    image_count = count_images(testmini.index, len(totals), dropped) + top * len(
        holdout.index.items
    )
    regrets = 100 * (true_scores.max() - true_scores)
    return {
        "images": image_count,
        "image fraction": image_count / len(totals) / len(test.index.items),
        "regret": regrets[finalists[confirmed.argmax()]],
        "regret, race only": regrets[finalists[0]],
        "regret, all on test": regrets[exhaustive.argmax()],
    }


def iterate_scenarios(name: str) -> Iterator[tuple[str, Callable[[np.random.Generator], Metrics]]]:
    if name == "coverage":
        yield "pair", simulate_pair
    if name == "sweeps":
        for label, curve in CURVES.items():
            yield label, partial(simulate_sweep, curve)
        for label in ("equal", "rising by 5"):
            yield f"{label}, correlated", partial(simulate_sweep, CURVES[label], correlation=0.9)
        for label in ("equal", "rising by 27"):
            yield f"{label}, raced", partial(simulate_sweep, CURVES[label], keep=3)
    if name == "race":
        for split in COUNTS:
            yield split, partial(simulate_race, split)
    if name == "nightly":
        for label in ("rising by 27", "plateau", "peak", "rising by 5", "one ahead by 3"):
            yield label, partial(simulate_nightly, CURVES[label])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.selection", description=__doc__)
    parser.add_argument("name", choices=["coverage", "sweeps", "race", "nightly"])
    parser.add_argument("--trials", type=int, default=1000)
    options = parser.parse_args(arguments)
    for label, simulate in iterate_scenarios(options.name):
        print(
            json.dumps({"scenario": label} | average_trials(simulate, options.trials)), flush=True
        )


if __name__ == "__main__":
    main()
