"""The entry point: registers the commands and maps errors to exit codes."""

import atexit
import errno
import gc
import io
import logging
import pkgutil
import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from tiif_ray import __version__
from tiif_ray.cli import commands
from tiif_ray.errors import FatalError, InputError

app = typer.Typer(
    name="tiif-ray",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # Its tracebacks print local variables, such as keys.
    rich_markup_mode=None,
)
for _module in pkgutil.iter_modules(commands.__path__):
    app.add_typer(import_module(f"{commands.__name__}.{_module.name}").app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"tiif-ray {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Score text-to-image checkpoints on TIIF-Bench across your GPUs."""


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because a live progress display replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def main(arguments: list[str] | None = None) -> None:
    # Garbage collection over imported modules took a quarter of a short command's time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may not be UTF-8.
    log = logging.getLogger("tiif_ray")
    log.handlers, log.propagate = [_StderrHandler()], False
    log.setLevel(logging.INFO)
    if (working_directory := str(Path.cwd())) not in sys.path:
        sys.path.append(working_directory)  # For plug-ins, as under `python -m`.
    try:
        app(arguments, prog_name="tiif-ray")
    except InputError as error:
        log.error("%s", error)
        sys.exit(2)
    except FatalError as error:
        log.error("%s", error)
        sys.exit(1)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        log.error("%s. Free disk space and run the command again.", error)
        sys.exit(1)
