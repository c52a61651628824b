from typing import Annotated

import typer

from tiif_ray.cli import options

app = typer.Typer()


@app.command()
def compare(
    path: options.ResultsPath,
    a: Annotated[str, typer.Argument(help="The reference model.")],
    b: Annotated[str, typer.Argument(help="The candidate. Differences are B minus A.")],
    path_b: Annotated[
        str | None, typer.Option("--run-b", metavar="PATH", help="Read B from this directory.")
    ] = None,
    suite: options.SuiteOption = None,
    judge: options.JudgeOption = None,
    job: options.JobOption = None,
    job_b: Annotated[
        str | None, typer.Option(metavar="ID", help="Read B as this job defined it.")
    ] = None,
    models: options.ModelsOption = None,
    include_unranked: options.IncludeUnranked = False,
    fail_if_worse: Annotated[
        bool,
        typer.Option(
            "--fail-if-worse", help="Exit 1 if B is significantly worse, overall or in a dimension."
        ),
    ] = False,
    allow_partial: options.AllowPartial = False,
    as_json: options.AsJson = False,
) -> None:
    """Show the paired difference of two models, and the prompts that changed most."""
    from tiif_ray.metrics.suite_results import NO_JUDGE, match_model_name
    from tiif_ray.report.terminal.comparison import format_comparison
    from tiif_ray.results import load_comparison

    for name in (a, b):
        if models and not match_model_name(name, models):
            raise typer.BadParameter(f"--models excludes the model {name!r}.")
    comparison = load_comparison(
        path,
        a,
        b,
        path_b=path_b,
        job=job,
        job_b=job_b,
        suite=suite,
        judge=judge,
        include_unranked=include_unranked,
        allow_partial=allow_partial,
    )
    documents = list(comparison["suites"].values()) if "suites" in comparison else [comparison]
    if fail_if_worse and any(document["judge"] == NO_JUDGE for document in documents):
        raise typer.BadParameter("--fail-if-worse needs a judge: a scorer has no known direction.")
    if as_json:
        options.print_json(comparison)
    else:
        print("\n\n".join("\n".join(format_comparison(document)) for document in documents))
    has_failed = any(not d["complete"] or (fail_if_worse and d["regressions"]) for d in documents)
    raise typer.Exit(int(has_failed))
