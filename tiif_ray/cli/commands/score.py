from typing import Annotated, Literal

import typer

from tiif_ray.cli import options

app = typer.Typer()


@app.command()
def score(
    paths: options.ResultsPaths,
    suite: options.SuiteOption = None,
    judge: options.JudgeOption = None,
    job: options.JobOption = None,
    models: options.ModelsOption = None,
    include_unranked: options.IncludeUnranked = False,
    baseline: options.BaselineOption = None,
    leaderboard: options.LeaderboardOption = False,
    labels: options.LabelsOption = None,
    ocr: options.OcrOption = None,
    table_format: Annotated[
        Literal["markdown", "latex", "csv"] | None,
        typer.Option("--format", help="Print a table for a paper."),
    ] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAMES",
            help="With --format: score, overall, gned, recall, or a group, dimension, type, skill "
            "or scorer, separated by commas. NAME:LENGTH selects one prompt length.",
        ),
    ] = None,
    intervals: Annotated[
        bool, typer.Option("--intervals", help="With --format: show 95% intervals.")
    ] = False,
    allow_partial: options.AllowPartial = False,
    as_json: options.AsJson = False,
) -> None:
    """Score run directories, or the official scripts' verdicts or OCR results."""
    from tiif_ray.results import load_results

    if as_json and table_format:
        raise typer.BadParameter("--json and --format are mutually exclusive.")
    if (columns or intervals) and not table_format:
        raise typer.BadParameter("--columns and --intervals require --format.")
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
    if as_json:
        options.print_json(results.scores)
    elif table_format:
        from tiif_ray.report.table_formats import format_scores

        print(format_scores(results, table_format, columns=columns or (), intervals=intervals))
    else:
        from tiif_ray.report.terminal.scores import print_scores

        print_scores(results)
    raise typer.Exit(int(not results.complete))
