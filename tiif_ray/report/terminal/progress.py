"""Format a job's progress for the terminal."""

from collections.abc import Iterator
from datetime import timedelta

from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tiif_ray.report.terminal.formatting import format_table, wrap_paragraph
from tiif_ray.storage.job_record import JobStatus, StageStatus
from tiif_ray.storage.status import RunStatus

_MAX_LISTED_JOBS = 5


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def format_progress_line(status: JobStatus) -> str:
    stages = (f"{name} {_format_stage(stage, status)}" for name, stage in status.stages.items())
    return f"[{format_duration(status.elapsed_seconds)}] " + " | ".join(stages)


def build_progress_table(status: JobStatus) -> Table:
    table = Table.grid(padding=(0, 2))
    for name, stage in status.stages.items():
        bar = ProgressBar(max(stage.total_count, 1), stage.done_count, width=20)
        table.add_row(Text(name), bar, *map(Text, _format_stage_fields(stage, status)))
    return table


def format_status(status: RunStatus, now: float) -> Iterator[str]:
    progress = status.progress
    age = format_duration(max(now - progress.update_time, 0))
    gpus = f", on {progress.gpu_count} GPU(s)" if progress.gpu_count else ""
    yield f"{progress.state}: started {status.job.started}, last update {age} ago{gpus}"
    if progress.cause:
        yield wrap_paragraph(progress.cause)
    for name, stage in progress.stages.items():
        yield f"  {name}: {_format_stage(stage, progress)}"
    yield ""
    has_several_suites = len({model.suite for model in status.models}) > 1
    rows = []
    for model in status.models:
        label = model.name + f" on {model.suite}" * has_several_suites
        label += " (dropped)" * model.is_dropped + " (unranked)" * bool(model.unranked)
        counts = model.expected_count, model.image_count, model.judged_count, model.failed_count
        rows.append([label, *(f"{count:,}" for count in counts)])
    yield from format_table(["model", "expected", "images", "judged", "failed"], rows)
    for model in status.models:
        if message := model.failure or model.unranked:
            yield wrap_paragraph(f"{model.name}: {message}", "- ")
    if len(status.jobs) > 1:
        yield f"Latest of {len(status.jobs):,} jobs (select one with --job ID):"
        for job in status.jobs[:_MAX_LISTED_JOBS]:
            yield f"  {job.id}  {job.started}"


def _format_stage(stage: StageStatus, status: JobStatus) -> str:
    return ", ".join(filter(None, _format_stage_fields(stage, status)))


def _format_stage_fields(stage: StageStatus, status: JobStatus) -> tuple[str, ...]:
    """The count, rate, outlook and failure count. A field that does not apply is empty."""
    if status.state != "running" or not stage.has_remaining_work:
        outlook = ""
    elif stage.waiting_for:
        outlook = f"waiting for {stage.waiting_for}"
    elif stage.remaining_seconds is not None:
        outlook = f"{format_duration(stage.remaining_seconds)} left"
    else:
        outlook = "running" if stage.worker_count else "starting"
    rate = stage.items_per_second
    return (
        f"{stage.done_count:,}/{stage.total_count:,}",
        "" if not rate else f"{rate:.3g}/s" if rate < 100 else f"{rate:,.0f}/s",
        outlook,
        f"{stage.failed_count:,} failed" if stage.failed_count else "",
    )
