"""The entry point. Commands import the library lazily, so that `--help` does not load NumPy or OpenCV."""

import io
import logging
import os
import sys
from importlib import import_module
from typing import Any

import click

from haarcli import __version__
from haarcli.cli.process import EscapingFormatter, handle_termination_signals
from haarcli.errors import HaarError
from haarcli.formatting import escape_control_characters

COMMANDS = (
    "detect",
    "label",
    "train",
    "postopt",
    "rotate",
    "export",
    "eval",
    "samples",
    "info",
    "convert",
    "models",
)


class LazyGroup(click.Group):
    """Imports a command's module on demand, and reports expected errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"haarcli.cli.{cmd_name}").command if cmd_name in COMMANDS else None

    def main(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().main(*args, **kwargs)
        except OSError as error:  # file errors are `HaarError`s, so this is usually a full standard stream
            sys.stdout = None  # otherwise Python flushes it again at exit
            subject = escape_control_characters(str(error.filename or "cannot write the results"))
            sys.exit(f"Error: {subject}: {error.strerror}")

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with handle_termination_signals():
                return super().invoke(ctx)
        except HaarError as error:
            raise click.ClickException(escape_control_characters(str(error))) from error
        except MemoryError as error:
            raise click.ClickException("out of memory") from error


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="haar")
def main() -> None:
    """Train, post-optimise, rotate and run Haar-cascade object detectors.

    \b
    Example:
      haar detect photo.jpg --draw boxes.jpg
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows would give a file or a pipe its legacy code page
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(EscapingFormatter())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("haarcli").setLevel(logging.INFO)


def run_cli() -> None:
    """Run `main`, then exit without finalising the interpreter, which takes longer than a small image."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # commands schedule their own threads
    try:
        main(prog_name="haar")
    except SystemExit as exit_request:
        if exit_request.code:
            raise
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    os._exit(0)
