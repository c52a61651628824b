import time

import typer

from tiif_ray.cli import options

app = typer.Typer()


@app.command()
def status(
    path: options.RunDirectoryPath,
    job: options.JobOption = None,
    models: options.ModelsOption = None,
    include_unranked: options.IncludeUnranked = False,
    as_json: options.AsJson = False,
) -> None:
    """Show the progress, rate, remaining time and failures of a job, running or not."""
    from tiif_ray.storage.status import read_status

    run_status = read_status(path, job=job, models=models or (), include_unranked=include_unranked)
    if as_json:
        options.print_json(run_status.to_json())
    else:
        from tiif_ray.report.terminal.progress import format_status

        print("\n".join(format_status(run_status, time.time())).rstrip())
    is_healthy = run_status.is_complete or run_status.progress.state in ("running", "finished")
    raise typer.Exit(not is_healthy)
