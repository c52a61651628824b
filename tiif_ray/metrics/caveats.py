"""The limitations of a set of scores, as sentences that every output shows."""

from collections.abc import Collection, Iterator, Sequence

from tiif_ray.metrics.rules import RULES
from tiif_ray.metrics.schema import ModelScores
from tiif_ray.metrics.suite_results import NO_JUDGE, SuiteResults
from tiif_ray.suites.targets import NOTE_START
from tiif_ray.suites.vqascore import VQASCORE_NOTE


def format_truncated_list(names: Sequence[str], total: int | None = None, limit: int = 3) -> str:
    """Join the first `limit` names, and count the rest of `total`."""
    omitted_count = (len(names) if total is None else total) - len(names[:limit])
    return ", ".join(names[:limit]) + (f" and {omitted_count:,} more" if omitted_count else "")


def get_suite_notes(results: SuiteResults, models: Collection[ModelScores]) -> Iterator[str]:
    suite, controls = results.items.suite, results.sanity_checks
    rule = RULES[suite.rule]
    has_judge = results.judge != NO_JUDGE
    for note in suite.notes:
        if not note.startswith(NOTE_START) and (has_judge or note != VQASCORE_NOTE):
            yield note
    is_explained = any("approximat" in n.lower() or n == VQASCORE_NOTE for n in suite.notes)
    if rule.benchmark and has_judge and not is_explained:
        yield (
            f"An approximation: {rule.benchmark}'s scoring rule with another judge. "
            "The scores are not comparable with published ones."
        )
    yield from results.notes
    if controls.blank_image_yes_rate is not None:
        yield (
            f"Blank-image floor: the judge answered yes to {controls.blank_image_yes_rate:.0%} "
            "of the questions about a blank image."
        )
    counts = [model.verdicts for model in models if not model.published]
    verdict_count = sum(verdicts.count for verdicts in counts)
    if controls.judge_passed is False:
        yield "The judge never answered yes about a control drawing: its verdicts are unreliable."
    elif verdict_count and not any(verdicts.yes for verdicts in counts):
        yield f"The judge never answered yes in {verdict_count:,} verdicts: check its settings."
    if controls.ocr_passed is False:
        yield "The OCR engine could not read a control word: GNED and recall are unreliable."
    if (off_topic_count := sum(verdicts.off_topic for verdicts in counts)) > verdict_count / 10:
        yield (
            f"In {off_topic_count / verdict_count:.0%} of the verdicts, yes and no together had "
            "less than half of the judge's probability."
        )
    if rule.probabilistic and (count := sum(verdicts.without_probability for verdicts in counts)):
        yield f"{count:,} verdicts have no probability, and count as 0 or 1."


def get_model_caveats(model: ModelScores) -> Iterator[str]:
    missing = model.missing
    if model.unranked:
        yield f"Not ranked: {model.unranked}"
    if model.failure:
        yield f"Failed: {model.failure}"
    elif model.dropped:
        score = model.dropped.estimate.mean.score
        estimate = "" if score is None else f", with an estimated score of {100 * score:.1f}"
        yield f"Dropped by the race after {model.dropped.after:,} prompts{estimate}."
    elif not model.complete and not model.published:
        counts = {"verdicts": missing.verdicts, "OCR": missing.ocr, "scorers": missing.ratings}
        summary = ", ".join(f"{label} for {count:,}" for label, count in counts.items() if count)
        examples = format_truncated_list(missing.items, max(len(missing.items), *counts.values()))
        yield f"Missing {summary} of {model.expected_images:,} images: {examples}."
    if missing.failures:
        item, error = next(iter(missing.failures.items()))
        yield f"{missing.failed:,} failed, such as {item}: {error[:300]}"
    if model.partial:
        yield "Partial: the scores average only the existing results."
    if model.corrected:
        yield f"Corrected: labels changed {model.corrected:,} of the answers."
    if model.refusals:
        yield f"Refused {model.refusals:,} of the images, which count as incorrect."
    if truncations := [
        f"{count:,} {length} prompts by {encoder}"
        for encoder, counts in model.truncated.encoders.items()
        for length, count in counts.items()
        if count
    ]:
        yield f"Truncated: {', '.join(truncations)}."
    if model.rewritten:
        yield "The prompts were rewritten before generation."
