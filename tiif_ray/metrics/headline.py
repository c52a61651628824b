"""The conclusions of a sweep, as the sentences that every output shows first."""

from collections.abc import Iterator

from tiif_ray.metrics.caveats import format_truncated_list
from tiif_ray.metrics.schema import Interval, SuiteScores


def format_headline(scores: SuiteScores) -> list[str]:
    sentences = [*_describe_winner(scores), *_describe_baseline(scores)]
    sentences += _describe_leaderboard(scores)
    if not (confirmation := scores.confirmation):
        return sentences
    source = "new seeds" if confirmation.checksum == scores.checksum else confirmation.suite
    judge = "" if confirmation.judge == scores.judge else f", judged by {confirmation.judge}"
    if (winner := confirmation.winner) and confirmation.complete:
        estimate = _format_estimate(winner.score, winner.interval)
        conclusion = " ".join(confirmation.headline) or f"{winner.model} scores {estimate}."
        best = scores.winner and scores.winner.model
        if best and best not in confirmation.models and not scores.models[best].published:
            conclusion += f" It does not include {best}, which ranks first in the selection."
    else:
        conclusion = "incomplete."
    selection = [f"Selection on {scores.suite}: {' '.join(sentences)}"] if sentences else []
    return [f"Confirmation on {source}{judge}: {conclusion}", *selection]


def _format_estimate(value: float, interval: Interval, sign: str = "") -> str:
    value_text, low, high = (f"{100 * number:{sign}.1f}" for number in (value, *interval))
    return f"{value_text} (95% interval {low} to {high})"


def _describe_winner(scores: SuiteScores) -> Iterator[str]:
    winner = scores.winner
    if winner is None or winner.candidate_count == 1:
        return
    count, estimate = winner.candidate_count, _format_estimate(winner.score, winner.interval)
    rivals = [name for name in winner.best_set if name != winner.model]
    tied = [name for name in rivals if not scores.models[name].dropped]
    if not rivals:
        yield f"{winner.model} is the best of {count:,} models, at {estimate}."
    else:
        tie = f", but is tied with {format_truncated_list(tied)}" if tied else ""
        yield f"{winner.model} ranks first of {count:,} models, at {estimate}{tie}."
    if dropped_count := len(rivals) - len(tied):
        yield f"Of the models that the race dropped early, {dropped_count:,} cannot be ruled out."
    if winner.detectable_difference:
        points = 100 * winner.detectable_difference
        yield f"Differences under {points:.1f} points may go undetected."


def _describe_baseline(scores: SuiteScores) -> Iterator[str]:
    tests = {
        name: model.versus_baseline.mean
        for name, model in scores.models.items()
        if model.versus_baseline and model.versus_baseline.mean
    }
    if leader := next((row.model for row in scores.ranking if row.model in tests), None):
        test = tests[leader]
        verdict = "significant" if test.significant else "not significant"
        estimate = _format_estimate(test.difference, test.interval, "+")
        yield f"Against the baseline {scores.baseline}, {leader} is {estimate}: {verdict}."
    if len(tests) > 1:
        signs = [test.difference > 0 for test in tests.values() if test.significant]
        yield (
            f"Of {len(tests):,} models, {sum(signs):,} are significantly above the baseline and "
            f"{len(signs) - sum(signs):,} below it."
        )


def _describe_leaderboard(scores: SuiteScores) -> Iterator[str]:
    for row in scores.ranking:
        if tests := scores.models[row.model].versus_published:
            # The first such row is the user's best model, so only published ones are above it.
            signs = [test.difference > 0 for test in tests.values() if test.significant]
            yield (
                f"Among {len(tests)} published models, {row.model} ranks {row.rank}: "
                f"significantly above {sum(signs)} and below {len(signs) - sum(signs)}."
            )
            return
