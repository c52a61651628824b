from typing import Annotated, Literal

import typer

from tiif_ray.cli import options

app = typer.Typer()


@app.command()
def export(
    paths: options.ResultsPaths,
    output_directory: Annotated[str, typer.Argument(metavar="DIR", help="The output directory.")],
    layout: Annotated[
        Literal["official", "csv", "geneval", "dpg"], typer.Option("--to", help="The layout.")
    ],
    suite: options.SuiteOption = None,
    judge: options.JudgeOption = None,
    job: options.JobOption = None,
    models: options.ModelsOption = None,
    include_unranked: options.IncludeUnranked = False,
    labels: options.LabelsOption = None,
    allow_partial: options.AllowPartial = False,
) -> None:
    """Write results in another tool's layout."""
    from tiif_ray.errors import InputError
    from tiif_ray.report.exports import export_results
    from tiif_ray.results import load_results
    from tiif_ray.storage.run_directory import is_run_directory

    results = load_results(
        paths,
        suite=suite,
        judge=judge,
        job=job,
        models=models,
        include_unranked=include_unranked,
        labels=labels,
        allow_partial=allow_partial,
    )
    if output_directory not in paths and is_run_directory(output_directory):
        raise InputError(f"{output_directory} is a run directory. Pass the output directory last.")
    is_exported = export_results(results, layout, output_directory)
    raise typer.Exit(int(not (is_exported and results.complete)))
