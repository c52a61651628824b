from typing import Annotated

import typer

from tiif_ray.cli import options

app = typer.Typer()


@app.command()
def agree(
    a: Annotated[str, typer.Argument(help="A run directory, or official verdicts.")],
    b: Annotated[
        str, typer.Argument(help="Another, a CSV of labels, or A again for its other judge.")
    ],
    suite: options.SuiteOption = None,
    judge_a: Annotated[str | None, typer.Option(help="Select a judge of A.")] = None,
    judge_b: Annotated[str | None, typer.Option(help="Select a judge of B.")] = None,
    job_a: Annotated[str | None, typer.Option(metavar="ID", help="Select a job of A.")] = None,
    job_b: Annotated[str | None, typer.Option(metavar="ID", help="Select a job of B.")] = None,
    models: options.ModelsOption = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure the agreement of two judges, or of a judge and labels, on the same images."""
    from tiif_ray.report.agreement import load_agreement
    from tiif_ray.report.terminal.comparison import format_agreement

    document = load_agreement(
        a, b, suite=suite, judge_a=judge_a, judge_b=judge_b, job_a=job_a, job_b=job_b, models=models
    )
    if as_json:
        options.print_json(document)
    else:
        print("\n".join(format_agreement(document)))
