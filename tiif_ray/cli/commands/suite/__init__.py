"""The `suite` command group, with one module for each subcommand."""

import pkgutil
from importlib import import_module

import typer

app = typer.Typer(name="suite", no_args_is_help=True, help="Fetch, check and build prompt suites.")
for _module in pkgutil.iter_modules(__path__):
    app.add_typer(import_module(f"{__name__}.{_module.name}").app)
