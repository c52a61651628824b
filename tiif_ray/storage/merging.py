"""Combine the results of several directories."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tiif_ray.errors import CorruptImageError, InputError
from tiif_ray.metrics.baselines import find_baseline_models
from tiif_ray.metrics.model_totals import ModelTotals
from tiif_ray.metrics.suite_results import NO_JUDGE, ModelInfo, SuiteResults
from tiif_ray.records import EncodedImage


def merge_results(
    directories: Mapping[str, Sequence[SuiteResults]], *, trust_judge_labels: bool = False
) -> list[SuiteResults]:
    """Return one SuiteResults for each dataset and judge in `directories`, keyed by their names.

    A model name that occurs in several directories gets its directory's name as a prefix. Official
    verdict files do not identify their judge, and are merged only with `trust_judge_labels`.
    """
    name_counts = Counter(
        name
        for suites in directories.values()
        for name in {model.name for suite in suites for model in suite.models}
    )
    clashing_names = {name for name, count in name_counts.items() if count > 1}
    groups: dict[Hashable, dict[str, SuiteResults]] = defaultdict(dict)
    for directory, suites in directories.items():
        for index, suite in enumerate(suites):
            judge = suite.provenance.get("judge", {})
            if "key" in judge:
                judge_id: Hashable = judge["key"], judge.get("served")
            elif trust_judge_labels or suite.judge == NO_JUDGE:
                judge_id = suite.judge
            else:
                judge_id = directory
            key = suite.items.suite.checksum, suite.items.samples, suite.items.seed, judge_id
            # Two suites of one job may have equal prompts but other generation settings.
            group = groups[(key, index) if directory in groups[key] else key]
            group[directory] = _add_prefix(suite, directory, clashing_names)
    return [_concatenate_results(group) for group in groups.values()]


def _add_prefix(suite: SuiteResults, directory: str, names: set[str]) -> SuiteResults:
    entries = {model.entry for model in suite.models if model.name in names}
    originals, models = {}, []
    for model in suite.models:
        name = f"{directory}/{model.name}" if model.name in names else model.name
        entry = f"{directory}/{model.entry}" if model.entry in entries else model.entry
        originals[name] = model
        models.append(replace(model, name=name, entry=entry))
    is_baseline_renamed = not names.isdisjoint(find_baseline_models(suite.models, suite.baseline))
    totals = suite.read_totals
    return replace(
        suite,
        models=models,
        read_item_results=lambda model: suite.read_item_results(originals[model.name]),
        read_totals=totals and (lambda model: totals(originals[model.name])),
        baseline=f"{directory}/{suite.baseline}" if is_baseline_renamed else suite.baseline,
        confirmation=suite.confirmation and _add_prefix(suite.confirmation, directory, names),
    )


def _concatenate_results(directories: Mapping[str, SuiteResults]) -> SuiteResults:
    suites = list(directories.values())
    first = suites[0]
    if len(suites) == 1:
        return first
    ocr = next((suite.ocr for suite in suites if suite.ocr), None)
    scorers = {
        name: label
        for name, label in first.scorers.items()
        if all(suite.scorers.get(name) == label for suite in suites)
    }
    sources: dict[str, SuiteResults] = {}
    models: list[ModelInfo] = []
    for suite in suites:
        for model in suite.models:
            if sources.setdefault(model.name, suite) is not suite:
                raise InputError(f"two models are named {model.name!r}. Rename a directory.")
            details = model.details if suite.ocr == ocr else {**model.details, "ocr": False}
            models.append(replace(model, details=details))
    notes = list(dict.fromkeys(note for suite in suites for note in suite.notes))
    has_same_stages = all((suite.ocr, suite.scorers) == (ocr, scorers) for suite in suites)
    if not has_same_stages:
        notes.append("OCR and scorer results are shown only where the directories' engines agree.")

    def read_totals(model: ModelInfo) -> ModelTotals:
        totals = sources[model.name].read_totals
        assert totals is not None
        return totals(model)

    return replace(
        first,
        models=models,
        read_item_results=lambda model: sources[model.name].read_item_results(model),
        read_totals=read_totals
        if has_same_stages and all(suite.read_totals for suite in suites)
        else None,
        read_image=partial(_read_image, suites) if any(s.read_image for s in suites) else None,
        get_image_locations=lambda model, ids: sources[model.name].get_image_locations(model, ids),
        ocr=ocr,
        scorers=scorers,
        baseline=next((suite.baseline for suite in suites if suite.baseline), None),
        confirmation=None,  # It confirmed the ranking of a single directory.
        notes=notes,
        other_runs=[other for suite in suites for other in suite.other_runs],
        provenance={**first.provenance, "directories": list(directories)},
    )


def _read_image(suites: Sequence[SuiteResults], image_id: str) -> EncodedImage:
    for suite in suites:
        with contextlib.suppress(CorruptImageError):
            if suite.read_image:
                return suite.read_image(image_id)
    raise CorruptImageError(f"image {image_id} is in none of the directories")
