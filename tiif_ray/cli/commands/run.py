import io
from contextlib import redirect_stdout, suppress
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tiif_ray.cli.options import AsJson, print_json
from tiif_ray.errors import InputError

if TYPE_CHECKING:
    from tiif_ray.config.job import Job

app = typer.Typer()

Out = Annotated[
    str | None, typer.Option(metavar="URI", help="The run directory, overriding the job's `out`.")
]
Changes = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a job key, such as samples=4."),
]


@app.command()
def run(
    job_file: Annotated[
        str | None,
        typer.Argument(metavar="JOB", help="A job file, or a job record: RUN/jobs/ID.json."),
    ] = None,
    preset: Annotated[
        str | None, typer.Option(metavar="NAME", help="A model from `tiif-ray presets`.")
    ] = None,
    models: Annotated[
        list[str] | None,
        typer.Option("--model", metavar="PATH_OR_ID", help="A pipeline or a plug-in. Repeatable."),
    ] = None,
    checkpoints: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Checkpoints of that model, in quotes. Repeatable."),
    ] = None,
    images: Annotated[
        str | None, typer.Option(metavar="DIR", help="Evaluate the images in this directory.")
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The model's name in the results.")
    ] = None,
    suites: Annotated[
        list[str] | None,
        typer.Option("--suite", metavar="SUITE", help="Repeatable. [default: tiif:testmini]"),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(metavar="N", help="Evaluate N prompts, stratified by type.")
    ] = None,
    judge: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="A model, a judge preset, a plug-in, or `none`."),
    ] = None,
    changes: Changes = None,
    out: Out = None,
    only: Annotated[
        Literal["generate", "judge"] | None, typer.Option(help="Run one phase of the job.")
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep evaluating checkpoints as they are written.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the remaining work without running it.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Run a job's remaining work, on the cluster it was submitted to or on this machine."""
    from tiif_ray.config.job_options import JobOptions

    options = JobOptions(
        preset=preset,
        models=models or (),
        checkpoints=checkpoints or (),
        images=images,
        name=name,
        suites=suites or (),
        limit=limit,
        judge=judge,
        changes=changes or (),
    )
    if job_file and options.has_model_options:
        raise InputError(
            f"{job_file} was taken as a job file, which excludes --preset, --model, --checkpoints, "
            "--images and --name. Use --set to change its models. If the shell expanded a glob, "
            "put the glob in quotes."
        )
    job = job_file or options.build_job(out)
    overrides = options.get_overrides() if job_file else []

    from tiif_ray import api
    from tiif_ray.report.terminal.scores import print_scores

    if dry_run:
        from tiif_ray.report.terminal.dry_run import format_dry_run

        with redirect_stdout(io.StringIO()):
            estimate = api.dry_run_job(job, out=out, changes=overrides, only=only, watch=watch)
        if as_json:
            print_json(estimate.to_json())
        else:
            print("\n".join(format_dry_run(estimate)))
        return
    try:
        # Ray prints to stdout for each worker crash, which the engine already logs.
        with redirect_stdout(io.StringIO()):
            result = api.run_job(job, out=out, changes=overrides, only=only, watch=watch)
    except BaseException as error:
        if not isinstance(error, InputError):
            with suppress(OSError):
                _save_job(job)
        raise
    _save_job(job)
    if as_json:
        print_json(result.results.scores)
    elif only != "generate":
        print_scores(result.results)
    raise typer.Exit(not result.summary.is_complete)


def _save_job(job: "Job | str") -> None:
    """Save a job that was built from options, once its run directory exists."""
    from tiif_ray.config.job_options import save_job_file
    from tiif_ray.utils.filesystem import list_directory

    if not isinstance(job, str) and list_directory(f"{job.out}/jobs"):
        save_job_file(job)
