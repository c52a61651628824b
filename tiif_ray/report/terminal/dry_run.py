"""Format a dry run for the terminal."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.filesize import decimal

from tiif_ray.report.terminal.progress import format_duration

if TYPE_CHECKING:
    from tiif_ray.diagnostics.dry_run import DryRunReport, ModelWork

MAX_LISTED_MODELS = 50
MAX_LISTED_CHANGES = 10


def format_dry_run(report: DryRunReport) -> Iterator[str]:
    yield from _format_table(report)
    yield ""
    if not report.has_work:
        yield "There is nothing to do."
        return
    yield from _format_changes(report.models)
    if unhashed_count := sum(not model.weights_known for model in report.models):
        yield f"{unhashed_count:,} model(s) have unhashed weights, so all their work is counted."
    if report.race:
        yield "The counts assume that the race eliminates no model."
    if report.confirmation_images:
        yield f"confirm: up to {report.confirmation_images:,} more images, which the time excludes"
    for name, description in report.placement.items():
        yield f"{name}: {description}"
    if report.paid_calls:
        yield f"paid calls: {report.paid_calls:,}"
    yield from _format_disk(report)
    yield "time: " + (
        "unknown until each stage has run in this run directory; `doctor --smoke` estimates it"
        if report.seconds is None
        else f"about {format_duration(report.seconds)} at the latest measured rates, plus start-up"
    )
    for name, difference in report.detectable_difference.items():
        if difference is not None:
            points = f"{difference * 100:.1f} points"
            yield f"smallest detectable difference, {name}: {points} (an estimate)"


def _format_table(report: DryRunReport) -> Iterator[str]:
    has_several_suites = len({model.suite for model in report.models}) > 1
    rows: list[tuple[str, ModelWork | DryRunReport]] = [
        (f"{model.name} on {model.suite}" if has_several_suites else model.name, model)
        for model in report.models[:MAX_LISTED_MODELS]
    ]
    rows.append((f"all {len(report.models):,}", report))
    width = max(len("model"), *(len(name) for name, _ in rows))
    yield f"{'model':{width}}  images to do      done  questions to do       done"
    for name, row in rows:
        if row is report and len(report.models) > MAX_LISTED_MODELS:
            yield f"and {len(report.models) - MAX_LISTED_MODELS:,} more, which --json lists"
        yield (
            f"{name:{width}}  {row.images.to_do:12,} {row.images.done:9,}  "
            f"{row.questions.to_do:15,} {row.questions.done:10,}"
        )


def _format_changes(models: list[ModelWork]) -> Iterator[str]:
    """One line for each group of models that are evaluated again for the same reasons."""
    names_by_reason: dict[str, dict[str, None]] = {}
    for model in (model for model in models if model.changes):
        names_by_reason.setdefault("; ".join(model.changes), {})[model.name] = None
    for reason, names in list(names_by_reason.items())[:MAX_LISTED_CHANGES]:
        others = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        yield f"{next(iter(names))}{others} will be evaluated again: {reason}"
    if len(names_by_reason) > MAX_LISTED_CHANGES:
        yield f"and {len(names_by_reason) - MAX_LISTED_CHANGES:,} more reasons, which --json lists"


def _format_disk(report: DryRunReport) -> Iterator[str]:
    free_bytes = report.free_disk_bytes
    free = "" if free_bytes is None else f", which has {decimal(free_bytes)} free"
    yield f"disk: about {decimal(report.disk_bytes)} in {report.out}{free}"
    if free_bytes is not None and report.disk_bytes > free_bytes:
        yield "warning: the images will not fit. Free some space, or set `keep_images: false`."
