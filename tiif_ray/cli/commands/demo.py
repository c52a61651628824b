from pathlib import Path
from typing import Annotated

import typer

from tiif_ray.cli.commands.run import run
from tiif_ray.cli.options import AsJson

app = typer.Typer()


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="The run directory.")] = Path("runs/demo"),
    as_json: AsJson = False,
) -> None:
    """Run a small real sweep on this machine, with or without a GPU."""
    from tiif_ray.demo.unpack import unpack_demo

    run(str(unpack_demo(out)), out=str(out), as_json=as_json)
