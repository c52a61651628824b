"""Load both sides of `agree`, and return its document."""

from collections.abc import Sequence
from pathlib import Path

from tiif_ray.errors import InputError
from tiif_ray.metrics.agreement import compute_agreement, pair_judge_labels
from tiif_ray.metrics.caveats import format_truncated_list
from tiif_ray.metrics.serialization import Document
from tiif_ray.metrics.suite_index import SuiteIndex
from tiif_ray.metrics.suite_results import SuiteResults
from tiif_ray.results import load_results
from tiif_ray.utils.paths import resolve_path


def load_agreement(
    a: str,
    b: str,
    *,
    suite: str | None = None,
    judge_a: str | None = None,
    judge_b: str | None = None,
    job_a: str | None = None,
    job_b: str | None = None,
    models: Sequence[str] | None = None,
) -> Document:
    """Either path may be a CSV of labels, which then becomes side B."""
    if _is_label_file(a):
        a, b, judge_a, job_a = b, a, judge_a or judge_b, job_a or job_b
    if _is_label_file(a):
        raise InputError(f"{a} and {b} are both files. One must be a directory of verdicts.")

    def load_suite_results(path: str, judge: str | None, job: str | None) -> SuiteResults:
        suites = load_results(
            path, suite=suite, judge=judge, job=job, models=models, allow_partial=True
        ).suites
        if len(suites) > 1:
            names = ", ".join(results.items.suite.name for results in suites)
            raise InputError(f"{path} has several suites. Choose one with --suite: {names}.")
        return suites[0]

    first = load_suite_results(a, judge_a, job_a)
    index = SuiteIndex(first.items)
    if _is_label_file(b):
        from tiif_ray.report.labels import pair_with_labels

        label_b, hint = f"the labels in {b}", "Label images that have verdicts."
        paired_labels = pair_with_labels(index, first, Path(resolve_path(b)))
    else:
        is_same_run = resolve_path(a) == resolve_path(b) and bool(first.provenance)
        if is_same_run and judge_b is None and job_b is None:
            job_b = _find_other_judge_job(a, first)
        second = load_suite_results(b, judge_b, job_b)
        if is_same_run and first.provenance["judge"] == second.provenance["judge"]:
            raise InputError(
                f"A and B are both {first.judge} in {a}. Choose another with --judge-b or --job-b."
            )
        label_b, paired_labels = f"{second.judge} in {b}", pair_judge_labels(index, first, second)
        names = (format_truncated_list([m.name for m in side.models]) for side in (first, second))
        hint = "They need the same models, prompts and images. A has {}; B has {}.".format(*names)
    document = compute_agreement(index, paired_labels)
    if not document["verdicts"]:
        raise InputError(f"{a} and {b} answer no question about the same image. {hint}")
    return {"suite": index.suite.name, "a": f"{first.judge} in {a}", "b": label_b, **document}


def _is_label_file(path: str) -> bool:
    return path.lower().endswith(".csv") or Path(resolve_path(path)).is_file()


def _find_other_judge_job(path: str, results: SuiteResults) -> str:
    """Return the id of the job in which the only other judge evaluated the same items."""
    runs = [run for run in results.other_runs if run.same_items]
    if len(runs) != 1:
        choices = "; ".join(f"{run.job_id} ({run.judge})" for run in runs)
        fix = (
            f"Choose with --judge-b or --job-b: {choices}." if runs else "Run another judge on it."
        )
        raise InputError(
            f"{path} has {len(runs)} judges besides {results.judge} for the same images. {fix}"
        )
    return runs[0].job_id
