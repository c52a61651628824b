import logging
from typing import Annotated

import typer

from tiif_ray.cli import options

app = typer.Typer()


@app.command()
def report(
    paths: options.ResultsPaths,
    output_path: Annotated[
        str | None,
        typer.Option(
            "--out",
            "-o",
            metavar="FILE",
            help="Default: report.html in a single run directory, else in the current directory. "
            "In a run directory, other results than the run's own go to report-custom.html.",
        ),
    ] = None,
    suite: options.SuiteOption = None,
    judge: options.JudgeOption = None,
    job: options.JobOption = None,
    models: options.ModelsOption = None,
    include_unranked: options.IncludeUnranked = False,
    baseline: options.BaselineOption = None,
    leaderboard: options.LeaderboardOption = False,
    labels: options.LabelsOption = None,
    ocr: options.OcrOption = None,
    example_models: Annotated[
        list[str] | None,
        typer.Option("--model", metavar="PATTERN", help="Embed these models' examples first."),
    ] = None,
    allow_partial: options.AllowPartial = False,
) -> None:
    """Write the HTML report for run directories, finished or not, or for official verdicts."""
    from tiif_ray.report.html.builder import save_report
    from tiif_ray.results import load_results
    from tiif_ray.storage.run_directory import is_run_directory

    results = load_results(
        paths,
        suite=suite,
        judge=judge,
        job=job,
        models=models,
        include_unranked=include_unranked,
        baseline=baseline,
        leaderboard=leaderboard,
        labels=labels,
        ocr=ocr,
        allow_partial=allow_partial,
    )
    if output_path is None:
        is_single_run = len(paths) == 1 and is_run_directory(paths[0])
        directory = paths[0].rstrip("/") if is_single_run else "."
        selectors = (suite, judge, job, models, include_unranked, baseline, leaderboard, labels)
        # A run directory's report.html always shows the same results as its scores.json.
        is_custom = (any(selectors) or not is_single_run) and is_run_directory(directory)
        output_path = f"{directory}/{'report-custom' if is_custom else 'report'}.html"
    print(save_report(results, output_path, first=example_models or ()))
    if not results.complete:
        logging.getLogger(__name__).warning("The results are incomplete: see the report's caveats.")
    raise typer.Exit(not results.complete)
