from __future__ import annotations

import re
from typing import TYPE_CHECKING, Annotated

import typer

from tiif_ray.cli import options

if TYPE_CHECKING:
    from tiif_ray.storage.cleanup import CleanupPlan

app = typer.Typer()


@app.command()
def remove(
    path: options.RunDirectoryPath,
    models: Annotated[
        list[str], typer.Option("--models", metavar="GLOB", help="The models. Repeatable.")
    ],
    assume_yes: options.AssumeYes = False,
) -> None:
    """Delete models from a run directory, with their images and results."""
    from tiif_ray.report.html.builder import save_report
    from tiif_ray.results import load_results
    from tiif_ray.storage.cleanup import plan_removal

    plan = plan_removal(path, models)
    _print_names("Models to remove", plan.removed_names)
    _confirm_and_execute(plan, assume_yes)
    results = load_results(path)
    if any(suite.models for suite in results.suites):
        plan.directory.write_json("scores.json", results.scores)
        save_report(results, f"{plan.directory.location}/report.html")


@app.command()
def prune(
    path: options.RunDirectoryPath,
    keep_images: Annotated[
        str,
        typer.Option(
            metavar="best:N|none", help="Keep the images of each ranking's N best models."
        ),
    ],
    assume_yes: options.AssumeYes = False,
) -> None:
    """Delete images from a run directory. All scores stay as they are."""
    from tiif_ray.storage.cleanup import plan_pruning

    if not (match := re.fullmatch(r"best:([0-9]{1,9})|none", keep_images)):
        raise typer.BadParameter(f"--keep-images {keep_images}: expected best:N or none.")
    plan = plan_pruning(path, int(match[1] or 0))
    _print_names("Keeping the images of", [f"{n} ({why})" for n, why in plan.kept_names.items()])
    _confirm_and_execute(plan, assume_yes)


def _print_names(heading: str, names: list[str]) -> None:
    from tiif_ray.report.terminal.formatting import strip_control_characters

    if names:
        print(f"{heading}:", *(f"  {strip_control_characters(name)}" for name in names), sep="\n")


def _confirm_and_execute(plan: CleanupPlan, assume_yes: bool) -> None:
    from rich.filesize import decimal

    from tiif_ray.storage.cleanup import execute_cleanup

    summary = f"{len(plan.image_sizes):,} images, {decimal(plan.freed_bytes)}"
    print(f"To delete: {summary}.", flush=True)
    if not plan.is_empty and not assume_yes:
        typer.confirm("Delete permanently?", abort=True, err=True)
    execute_cleanup(plan)
    print(f"Deleted {summary}.")
