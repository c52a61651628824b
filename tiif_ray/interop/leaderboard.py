"""Add the leaderboard's published models to results that are comparable with theirs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from tiif_ray.config.leaderboard_judge import LEADERBOARD_PRESET, get_leaderboard_mismatches
from tiif_ray.errors import InputError
from tiif_ray.interop.official.reader import VerdictReader
from tiif_ray.interop.official.suite import align_suite
from tiif_ray.interop.published_verdicts import load_published_verdicts
from tiif_ray.metrics.suite_results import ModelInfo, SuiteResults
from tiif_ray.suites.items import Items

SUITE = "tiif:testmini"
NAME_PREFIX = "published/"
_JUDGE_LABEL = re.compile(
    rf"((.*/)?qwen2\.5-vl-72b(-instruct)?|{LEADERBOARD_PRESET}) \(official\)", re.IGNORECASE
)
_NOTE = (
    f"Models named {NAME_PREFIX}… are scored from the TIIF-Bench authors' verdicts. As on the "
    "leaderboard, the scores of those with missing images average the existing ones."
)


def add_leaderboard(suites: Sequence[SuiteResults]) -> list[SuiteResults]:
    """Add the published models to each of `suites` that is comparable. At least one must be."""
    mismatches = [list(_find_mismatches(results)) for results in suites]
    if all(mismatches):
        reasons, fixes = zip(*min(mismatches, key=len), strict=True)
        raise InputError(
            f"--leaderboard: these scores are not comparable with the published ones: "
            f"{'; '.join(reasons)}. Run the job with:\n" + "\n".join(f"  {fix}" for fix in fixes)
        )
    return [
        results if mismatch else _add_published_models(results)
        for results, mismatch in zip(suites, mismatches, strict=True)
    ]


def _find_mismatches(results: SuiteResults) -> Iterator[tuple[str, str]]:
    """Yield each reason that `results` is not comparable, and the job key that corrects it."""
    suite = results.items.suite
    if suite.name != SUITE:
        is_subset = suite.name.startswith(f"{SUITE} (subset")
        yield f"the suite is {suite.name}", "subset: null" if is_subset else f"suite: {SUITE}"
    fix = f"judge: {LEADERBOARD_PRESET}"
    if judge := results.provenance.get("judge"):
        if differences := get_leaderboard_mismatches(judge):
            yield f"the judge's {', '.join(differences)}", fix
    elif results.provenance or not _JUDGE_LABEL.fullmatch(results.judge):
        # Official verdict files do not record their judge, so the user has to name it.
        hint = f"  # or, for verdict files from that judge, pass --judge {LEADERBOARD_PRESET}"
        yield f"the judge is {results.judge}", fix if results.provenance else fix + hint


def _add_published_models(results: SuiteResults) -> SuiteResults:
    suite = results.items.suite
    verdicts = {NAME_PREFIX + name: model for name, model in load_published_verdicts().items()}
    if clashes := [model.name for model in results.models if model.name in verdicts]:
        raise InputError(f"--leaderboard: {clashes[0]} is a published model's name. Rename it.")
    align_suite(suite, verdicts.values(), "The published verdicts")
    reader = VerdictReader(Items(suite), verdicts, scorers=results.scorers)

    def read_item_results(model: ModelInfo) -> pa.Table:
        if not model.published:
            return results.read_item_results(model)
        table = reader(model)
        # One image stands for all samples of a prompt, which leaves scores and errors unchanged.
        return table.take(np.arange(len(table)).repeat(results.items.samples))

    models = [
        ModelInfo(name=name, entry=name, details={"ocr": False}, published=True)
        for name in verdicts
    ]
    return replace(
        results,
        models=[*results.models, *models],
        read_item_results=read_item_results,
        notes=[*results.notes, _NOTE],
    )
