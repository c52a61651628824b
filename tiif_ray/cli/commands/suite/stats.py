import logging
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def stats(
    suites: Annotated[
        list[str], typer.Argument(metavar="SUITE...", help="Suites, or .txt files of prompts.")
    ],
    encoder: Annotated[
        str | None,
        typer.Option(help="A CLIP or sentence-transformers model. [default: CLIP ViT-B/32]"),
    ] = None,
    length: Annotated[str, typer.Option(help="Which length of each prompt.")] = "short",
    similarity: Annotated[
        float, typer.Option(min=0, max=1, help="The cosine above which two prompts are duplicates.")
    ] = 0.85,
    page: Annotated[
        Path | None,
        typer.Option("-o", "--out", help="The page. [default: suite-stats.html; none with --json]"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Measure the diversity of suites, side by side."""
    import json

    from tiif_ray.config.evaluators import CLIP
    from tiif_ray.report.html.diversity import build_diversity_page, format_diversity_table
    from tiif_ray.synthesis.diversity import compute_diversity_statistics
    from tiif_ray.utils.text_io import write_bytes

    statistics = compute_diversity_statistics(suites, encoder or CLIP, length, similarity)
    print(
        json.dumps(statistics.document, indent=2)
        if as_json
        else "\n".join(format_diversity_table(statistics.document))
    )
    if page or not as_json:
        page = page or Path("suite-stats.html")
        write_bytes(
            page,
            build_diversity_page(statistics.document, statistics.compute_projection()).encode(),
        )
        logging.getLogger(__name__).info("Plots: %s", page)
