"""Score every model on one suite under one judge, and compare the models."""

from dataclasses import replace
from functools import cached_property

from tiif_ray.metrics.axis_effects import compute_axis_effects
from tiif_ray.metrics.baselines import find_baseline_models, pair_with_baselines
from tiif_ray.metrics.bootstrap import GAP
from tiif_ray.metrics.caveats import get_model_caveats, get_suite_notes
from tiif_ray.metrics.estimates import Estimates, Estimator
from tiif_ray.metrics.headline import format_headline
from tiif_ray.metrics.model_scores import compute_model_scores
from tiif_ray.metrics.model_totals import ModelTotals, compute_model_totals
from tiif_ray.metrics.ranking import Candidate, rank_models
from tiif_ray.metrics.schema import BaselineTests, ModelScores, SuiteScores
from tiif_ray.metrics.serialization import Document, to_document
from tiif_ray.metrics.significance import run_holm_tests, run_paired_tests
from tiif_ray.metrics.suite_index import SuiteIndex
from tiif_ray.metrics.suite_results import NO_JUDGE, ModelInfo, SuiteResults
from tiif_ray.metrics.totals import ScoreTotals
from tiif_ray.suites.targets import NOTE_START


def load_model_totals(index: SuiteIndex, results: SuiteResults, model: ModelInfo) -> ModelTotals:
    """Return the cached totals of `model`, or compute them from its item results."""
    if results.read_totals and not model.published:
        return results.read_totals(model)
    return compute_model_totals(
        index,
        results.read_item_results(model),
        read_ocr=bool(results.ocr and model.details.get("ocr", True)),
        scorers=() if model.published else results.scorers,
        judged=results.judge != NO_JUDGE,
    )


class SuiteScorer:
    """Reads one model's item results at a time, and keeps only their totals in memory."""

    def __init__(self, results: SuiteResults, *, allow_partial: bool = False) -> None:
        self.results, self.allow_partial = results, allow_partial
        self.index = SuiteIndex(results.items)
        self.estimator = Estimator(self.index)
        self.candidates: dict[str, Candidate] = {}
        self._models: dict[str, ModelScores] = {}
        for model in results.models:
            totals = load_model_totals(self.index, results, model)
            scores, self.candidates[model.name] = compute_model_scores(
                self.estimator, model, totals, allow_partial=allow_partial
            )
            for scorer in results.scorers:  # Published models have no scorer results.
                scores.scorers.setdefault(scorer, dict.fromkeys(self.index.lengths))
            scores.caveats += get_model_caveats(scores)
            self._models[model.name] = scores
        self._rankable = [model for model in results.models if not model.unranked]

    @cached_property
    def document(self) -> Document:
        """The JSON form of `scores`, which all outputs read."""
        return to_document(self.scores)

    @cached_property
    def scores(self) -> SuiteScores:
        results, suite, models = self.results, self.results.items.suite, self._models
        self._test_length_gaps()
        self._test_against_baseline()
        self._test_against_published()
        candidates = [self.candidates[m.name] for m in self._rankable if self._has_score(m.name)]
        ranking, winner = rank_models(self.estimator, candidates)
        unbiased_totals = {
            c.name: c.totals
            for c in candidates
            if c.is_dropped or not models[c.name].missing.verdicts
        }
        confirmation = (
            SuiteScorer(results.confirmation, allow_partial=self.allow_partial).scores
            if results.confirmation
            else None
        )
        required = [models[m.name] for m in self._rankable if m.required and not m.published]
        baseline_models = find_baseline_models(results.models, results.baseline)
        scores = SuiteScores(
            suite=suite.name,
            checksum=suite.checksum,
            judge=results.judge,
            rule=suite.rule,
            lengths=list(self.index.lengths),
            samples=results.items.samples,
            taxonomy=self.index.dimensions,
            ocr=results.ocr,
            ocr_note=next((note for note in suite.notes if note.startswith(NOTE_START)), None),
            scorers=dict(results.scorers),
            controls=results.sanity_checks.to_json(),
            baseline=results.baseline if baseline_models else None,
            baseline_models=baseline_models,
            complete=bool(models)
            and all(model.complete or model.dropped for model in required)
            and (confirmation is None or confirmation.complete),
            allow_partial=self.allow_partial,
            headline=[],
            notes=list(dict.fromkeys(get_suite_notes(results, models.values()))),
            others=[other.to_json() for other in results.other_runs],
            winner=winner,
            ranking=ranking,
            axis_effects=compute_axis_effects(self.estimator, self._rankable, unbiased_totals),
            models=models,
            confirmation=confirmation,
        )
        return replace(scores, headline=format_headline(scores))

    def get_totals(self, name: str) -> ScoreTotals:
        """Return the totals behind a model's scores. A dropped model's are all missing."""
        candidate = self.candidates[name]
        if candidate.is_dropped:
            return replace(candidate.totals, missing=self.index.cell_mask)
        return candidate.totals

    def _has_score(self, name: str) -> bool:
        model = self._models[name]
        mean = model.dropped.estimate.mean if model.dropped else model.mean
        return mean.score is not None and self.results.judge != NO_JUDGE

    def _test_length_gaps(self) -> None:
        candidates = [c for c in self.candidates.values() if not c.is_dropped]
        gaps = Estimates.stack([candidate.statistic.estimates[0, GAP] for candidate in candidates])
        for candidate, test in zip(candidates, run_holm_tests(gaps), strict=True):
            self._models[candidate.name].length_gap = test

    def _test_against_baseline(self) -> None:
        pairs = {}
        for name, baseline in pair_with_baselines(
            self.results.models, self.results.baseline
        ).items():
            model = self._models[name]
            if model.unranked or model.published:
                continue
            if baseline:
                pairs[name] = baseline
            else:
                model.caveats.append(
                    f"No single grid point of the baseline {self.results.baseline} has these "
                    "settings. Name one as the baseline to compare with it."
                )
        differences = [
            self.estimator.estimate_difference((self.get_totals(baseline), self.get_totals(name)))
            for name, baseline in pairs.items()
        ]
        dropped_count = sum(self.candidates[name].is_dropped for name in pairs)
        all_tests = run_paired_tests(self.estimator, differences, dropped_count)
        for (name, baseline), tests in zip(pairs.items(), all_tests, strict=True):
            self._models[name].versus_baseline = BaselineTests(**vars(tests), baseline=baseline)

    def _test_against_published(self) -> None:
        published = [model.name for model in self._rankable if model.published]
        names = [m.name for m in self._rankable if not m.published and self._has_score(m.name)]
        tested = [name for name in names if not self.candidates[name].is_dropped]
        if not (pairs := [(other, name) for name in tested for other in published]):
            return
        means = [
            self.estimator.estimate_difference((self.get_totals(other), self.get_totals(name))).mean
            for other, name in pairs
        ]
        tests = run_holm_tests(Estimates.stack(means), len(names) * len(published) - len(pairs))
        for (other, name), test in zip(pairs, tests, strict=True):
            model = self._models[name]
            if test:
                model.versus_published = (model.versus_published or {}) | {other: test}
