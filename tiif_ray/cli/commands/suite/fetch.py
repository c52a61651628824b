import logging
from pathlib import Path
from typing import Annotated

import typer

from tiif_ray.errors import InputError

logger = logging.getLogger(__name__)
app = typer.Typer()


@app.command()
def fetch(
    source: Annotated[
        Path | None,
        typer.Option("--from", help="A local clone, data directory, or zip or tar archive to use."),
    ] = None,
) -> None:
    """Download TIIF-Bench and its published verdicts into the cache, and verify them."""
    from tiif_ray.suites.download import (
        fetch_from,
        get_data_directory,
        load_official_templates,
        load_published_suite,
    )
    from tiif_ray.suites.official import COUNTS

    if source:
        suites = fetch_from(source, required=not _fetch_verdicts(source))
    else:
        suites = [load_published_suite(split) for split in COUNTS]
        try:
            load_official_templates()
        except InputError as error:
            logger.warning("No templates for `protocol: official`. %s", error)
        _fetch_verdicts(None)
    for suite in suites:
        print(f"{suite.name}: {len(suite.prompts):,} prompts, verified, in {get_data_directory()}")


def _fetch_verdicts(source: Path | None) -> bool:
    from tiif_ray.interop.published_verdicts import fetch_published_verdicts

    try:
        fetch_published_verdicts(source)
    except InputError as error:
        logger.warning("No published verdicts for --leaderboard. %s", error)
        return False
    print("leaderboard: published verdicts, verified")
    return True
