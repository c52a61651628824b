import logging
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def build(
    spec: Annotated[Path, typer.Argument(metavar="SPEC.yaml")],
    official: Annotated[
        Path | None, typer.Option(help="Also write the official layout into this directory.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Write a new suite with a language model. A rerun resumes from cached responses."""
    import json

    from tiif_ray.errors import FatalError, WorkerError
    from tiif_ray.report.terminal.formatting import wrap_paragraph
    from tiif_ray.suites.official import write_official_suite
    from tiif_ray.synthesis.build import build_suite

    try:
        result = build_suite(spec)
    except (FatalError, WorkerError) as error:
        logging.getLogger(__name__).error("%s The responses so far are cached.", error)
        raise typer.Exit(1) from None
    if official and result.suite.prompts:
        write_official_suite(result.suite, official, result.path.stem)
    summary, usage = result.summary, result.summary["usage"]
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        destination = summary["out"] or "Nothing written"
        print(f"{destination}: {summary['prompts']:,} of {summary['wanted']:,} prompts.")
        print("Questions: {questions:,}, of which {expecting_no:,} expect no.".format(**summary))
        print("Calls: {calls:,} made, {reused:,} reused, {failed:,} failed.".format(**usage))
        print("Tokens: {input_tokens:,} in, {output_tokens:,} out.".format(**usage))
        for reason, count in summary["rejected"].items():
            print(f"{count:>7,} rejected  {reason}")
        if empty_types := [
            prompt_type for prompt_type, counts in summary["types"].items() if not counts["prompts"]
        ]:
            print(
                wrap_paragraph(
                    f"No prompts of: {', '.join(empty_types)}. Raise attempts, or change the model."
                )
            )
    raise typer.Exit(1 if usage["failed"] or not summary["prompts"] else 0)
