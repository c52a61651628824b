"""`Results`, the input of every output, and `load_results`, which reads it from directories."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from tiif_ray.errors import InputError
from tiif_ray.metrics.baselines import find_baseline_models, set_baseline
from tiif_ray.metrics.comparison import compare_models
from tiif_ray.metrics.cross_suite import compare_suites
from tiif_ray.metrics.serialization import Document
from tiif_ray.metrics.suite_results import ModelInfo, SuiteResults, match_model_name
from tiif_ray.metrics.suite_scorer import SuiteScorer
from tiif_ray.metrics.tables import TableBuilder, build_score_table
from tiif_ray.storage.merging import merge_results
from tiif_ray.utils.paths import is_uri, resolve_path
from tiif_ray.utils.suggestions import format_suggestion

PathLike = str | os.PathLike[str]


class Results:
    """The scores of models on one or more suites, computed on first use."""

    def __init__(
        self,
        suites: Sequence[SuiteResults],
        *,
        allow_partial: bool = False,
        work: Mapping[str, Any] | None = None,
    ) -> None:
        self.suites = tuple(suites)
        self.allow_partial = allow_partial
        self.work = work

    @cached_property
    def suite_scorers(self) -> dict[str, SuiteScorer]:
        """By suite name."""
        return {
            name: SuiteScorer(suite, allow_partial=self.allow_partial)
            for name, suite in self._suites_by_name.items()
        }

    @cached_property
    def _suites_by_name(self) -> dict[str, SuiteResults]:
        """A repeated suite name is disambiguated by the judge, then by an index."""
        name_counts = Counter(suite.items.suite.name for suite in self.suites)
        suites: dict[str, SuiteResults] = {}
        for index, suite in enumerate(self.suites, 1):
            name = suite.items.suite.name
            name = name if name_counts[name] == 1 else f"{name}, {suite.judge}"
            suites[f"{name} #{index}" if name in suites else name] = suite
        return suites

    @property
    def documents(self) -> list[Document]:
        """The scores on each suite, in the order of `suites`."""
        return [scorer.document for scorer in self.suite_scorers.values()]

    @cached_property
    def scores(self) -> Document:
        """The document that `score --json` prints."""
        work = {} if self.work is None else {"work": dict(self.work)}
        if len(self.suite_scorers) == 1:
            return self.documents[0] | work
        suites = {name: scorer.document for name, scorer in self.suite_scorers.items()}
        return {"suites": suites, "comparison": compare_suites(self.suite_scorers), **work}

    @property
    def complete(self) -> bool:
        """Whether every model that the job names has all its results, or was dropped by a race."""
        return all(document["complete"] for document in self.documents)

    def compare(self, a: str, b: str) -> Document:
        """Model `b` minus model `a`: the document that `compare --json` prints."""
        self._validate_names([a, b])
        documents = {}
        for name, suite in self._suites_by_name.items():
            models = {model.name: model for model in suite.models}
            if a in models and b in models:
                pair = models[a], models[b]
                documents[name] = compare_models(suite, *pair, allow_partial=self.allow_partial)
        if not documents:
            evaluations = "; ".join(
                f"{model.name} on {suite.items.suite.name} (seed={suite.items.seed}, "
                f"samples={suite.items.samples}) judged by {suite.judge}"
                for suite in self.suites
                for model in suite.models
                if model.name in (a, b)
            )
            raise InputError(
                f"{a} and {b} have no suite, seed, samples and judge in common: {evaluations}. "
                "Run both with the same, or select with --suite and --judge."
            )
        return {"suites": documents} if len(self.suites) > 1 else documents.popitem()[1]

    def scores_table(self) -> pa.Table:
        """A row for each model, metric and length. `.to_pandas()` converts it to a data frame."""
        return build_score_table(self.documents)

    def verdicts_table(self, *models: str) -> pa.Table:
        """A row for each verdict of the named models, or of all."""
        return self._build_table(TableBuilder.build_verdicts_table, models)

    def images_table(self, *models: str) -> pa.Table:
        """A row for each image of the named models, or of all, with its score and location."""
        return self._build_table(TableBuilder.build_images_table, models)

    def _build_table(
        self, build_rows: Callable[[TableBuilder, ModelInfo], pa.Table], names: Sequence[str]
    ) -> pa.Table:
        self._validate_names(names)
        tables = []
        for suite in self.suites:
            builder = TableBuilder(suite)
            tables += [build_rows(builder, m) for m in suite.models if not names or m.name in names]
        return pa.concat_tables(tables, promote_options="default") if tables else pa.table({})

    def _validate_names(self, names: Sequence[str]) -> None:
        known_names = _list_model_names(self.suites)
        for name in names:
            if name not in known_names:
                suggestion = format_suggestion(name, known_names)
                raise InputError(f"These results have no model {name!r}. {suggestion}")

    def __repr__(self) -> str:
        suites = (f"{len(s.models)} models on {name}" for name, s in self._suites_by_name.items())
        return f"<Results: {'; '.join(suites)}>"


def load_results(
    path: PathLike | Sequence[PathLike],
    *,
    suite: PathLike | None = None,
    judge: str | None = None,
    job: str | None = None,
    models: str | Sequence[str] | None = None,
    include_unranked: bool = False,
    baseline: str | None = None,
    leaderboard: bool = False,
    labels: PathLike | None = None,
    ocr: PathLike | None = None,
    allow_partial: bool = False,
) -> Results:
    """Read one or more run directories, directories of official verdicts, or official OCR results.

    In a run directory, `suite`, `judge` and `job` select among its jobs; the default is the latest.
    For official files, `suite` names the expected suite, `judge` names their judge, and `ocr` is a
    file or directory of OCR results. The other parameters are the options of `tiif-ray score`;
    `models` takes glob patterns, and `include_unranked` is `--all`.
    """
    paths = [path] if isinstance(path, str | os.PathLike) else path
    locations = list(dict.fromkeys(resolve_path(p).rstrip("/") for p in paths))
    if not locations:
        raise InputError("path is an empty list. Pass at least one directory.")
    if job is not None and len(locations) > 1:
        raise InputError(f"--job {job} selects a job of one run directory. Pass a single path.")
    patterns = [models] if isinstance(models, str) else list(models or ())
    if patterns and baseline and not (leaderboard and baseline.startswith("published/")):
        patterns.append(baseline)
    read = partial(
        _read_directory,
        suite=suite,
        judge=judge,
        job=job,
        include_unranked=include_unranked,
        ocr=ocr,
        allow_partial=allow_partial,
    )
    if len(locations) == 1 and labels is None:
        suites = _read_matching_models(partial(read, locations[0]), patterns)
    else:
        directories = {name: read(loc) for name, loc in _name_directories(locations).items()}
        suites = merge_results(directories, trust_judge_labels=judge is not None)
        if labels is not None:
            from tiif_ray.labels.corrections import apply_labels

            suites = apply_labels(suites, Path(resolve_path(labels)))
        suites = _filter_models(suites, patterns, list(directories))
    if leaderboard:
        from tiif_ray.interop.leaderboard import add_leaderboard

        suites = add_leaderboard(suites)
    if baseline is not None:
        has_baseline = [bool(find_baseline_models(s.models, baseline)) for s in suites]
        # If no suite has it, `set_baseline` raises.
        suites = [
            set_baseline(suite, baseline) if has_model or not any(has_baseline) else suite
            for suite, has_model in zip(suites, has_baseline, strict=True)
        ]
    return Results(suites, allow_partial=allow_partial)


def load_comparison(
    path: str,
    a: str,
    b: str,
    *,
    path_b: str | None = None,
    job: str | None = None,
    job_b: str | None = None,
    suite: str | None = None,
    judge: str | None = None,
    include_unranked: bool = False,
    allow_partial: bool = False,
) -> Document:
    """Model `b` of `path_b` and `job_b`, which default to those of `a`, minus model `a`."""
    locations = [resolve_path(p).rstrip("/") for p in (path, path_b or path)]
    read = partial(
        _read_directory,
        suite=suite,
        judge=judge,
        include_unranked=include_unranked,
        allow_partial=allow_partial,
    )
    if locations[0] == locations[1] and job_b is None:
        suites = read(locations[0], job=job, models=[a, b])
        if not {a, b} <= _list_model_names(suites):
            suites = read(locations[0], job=job)  # All names, for the error's suggestion.
        return Results(suites, allow_partial=allow_partial).compare(a, b)
    is_same_directory = locations[0] == locations[1]
    names = ["a", "b"] if is_same_directory else list(_name_directories(locations))
    directories = {
        name: _read_matching_models(partial(read, location, job=job_id), [model])
        for name, location, job_id, model in zip(
            names, locations, (job, job_b), (a, b), strict=True
        )
    }
    suites = merge_results(directories, trust_judge_labels=judge is not None)
    pair = (f"{names[0]}/{a}", f"{names[1]}/{b}") if a == b else (a, b)
    return Results(suites, allow_partial=allow_partial).compare(*pair)


def _read_directory(
    location: str,
    *,
    suite: PathLike | None,
    judge: str | None,
    job: str | None,
    include_unranked: bool,
    allow_partial: bool,
    ocr: PathLike | None = None,
    models: Sequence[str] = (),
) -> list[SuiteResults]:
    """`models` only saves work: the result may include other models."""
    suite = None if suite is None else os.fspath(suite)
    # Not `is_run_directory`: importing storage takes as long as scoring the published verdicts.
    if is_uri(location) or Path(location, "tiif-ray.json").exists():
        if ocr is not None:
            raise InputError(f"{location} is a run directory with its own OCR results. Omit --ocr.")
        from tiif_ray.storage.reader import read_suite_results

        return read_suite_results(
            location,
            suite=suite,
            judge=judge,
            job=job,
            models=models,
            include_unranked=include_unranked,
        )
    if not Path(location).exists():
        raise InputError(f"{location}: no such directory. Pass a job's `out` or official verdicts.")
    if job is not None:
        raise InputError(f"{location} is not a run directory, so it has no jobs. Omit --job.")
    from tiif_ray.interop.official.reader import read_official_results

    ocr_path = None if ocr is None else Path(resolve_path(ocr))
    return read_official_results(
        Path(location), suite=suite, judge=judge, ocr=ocr_path, allow_partial=allow_partial
    )


def _read_matching_models(
    read: Callable[..., list[SuiteResults]], patterns: Sequence[str]
) -> list[SuiteResults]:
    try:
        return _filter_models(read(models=patterns), patterns)
    except InputError:
        return _filter_models(read(), patterns)  # Raises again, with all names to suggest from.


def _filter_models(
    suites: list[SuiteResults], patterns: Sequence[str], directory_names: Sequence[str] = ()
) -> list[SuiteResults]:
    """A pattern matches a name with or without its directory prefix."""
    if not patterns:
        return suites
    known_names, selected_names = _list_model_names(suites), set()
    for pattern in patterns:
        variants = [pattern, *(f"{directory}/{pattern}" for directory in directory_names)]
        matches = {name for name in known_names if match_model_name(name, variants)}
        if not matches:
            suggestion = format_suggestion(pattern, known_names)
            raise InputError(f"no ranked model matches {pattern!r}. {suggestion}")
        selected_names |= matches

    def filter_suite(suite: SuiteResults | None) -> SuiteResults | None:
        if suite is None or not (models := [m for m in suite.models if m.name in selected_names]):
            return None
        return replace(suite, models=models, confirmation=filter_suite(suite.confirmation))

    return [suite for suite in map(filter_suite, suites) if suite]


def _list_model_names(suites: Iterable[SuiteResults]) -> set[str]:
    return {model.name for suite in suites for model in suite.models}


def _name_directories(locations: Sequence[str]) -> dict[str, str]:
    """Each location by its fewest last path components that make all names distinct."""
    component_count = 1
    while True:
        names = {"/".join(loc.split("/")[-component_count:]).lstrip("/"): loc for loc in locations}
        if len(names) == len(locations):
            return names
        component_count += 1
