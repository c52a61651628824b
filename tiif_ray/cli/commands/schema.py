from typing import Annotated, Literal

import typer

app = typer.Typer()


@app.command("schema")
def print_schema(
    output_format: Annotated[
        Literal["json", "markdown"],
        typer.Option("--format", help="A JSON Schema for editors, or the reference page."),
    ] = "json",
) -> None:
    """Print the schema of the job file."""
    from tiif_ray.config.schema import format_json_schema, format_reference

    print(format_json_schema() if output_format == "json" else format_reference(), end="")
