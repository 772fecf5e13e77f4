"""`haar export`."""

from typing import Any

import click

from haarcli.cli import options
from haarcli.exporting import TARGET_NAMES
lazy from haarcli.exporting import export


@click.command("export")
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option(
    "--target",
    type=click.Choice(TARGET_NAMES),
    default=TARGET_NAMES[0],
    show_default=True,
    metavar="TARGET",
    help=f"The platform: {', '.join(TARGET_NAMES)}. A native library may run only on this processor model.",
)
@click.option("-o", "--output", required=True, metavar="DIRECTORY", help="Where to write the files.")
@click.option(
    "--name",
    default="haar",
    show_default=True,
    metavar="PREFIX",
    help="The prefix of the files and functions.",
)
@options.add_detection_options
@options.overwrite
def command(models: tuple[str, ...], output: str, **other_options: Any) -> None:
    """Compile a model to a C library or WebAssembly, which runs without haar.

    MODEL is a path or a name. The options of detection are compiled in. The directory gets an example, and a
    README that says how to run it.

    \b
    Example:
      haar export model.json --target aarch64-linux --min-size 40 -o pi/
    """
    library, *_ = export(list(models), output, **other_options)
    size = library.stat().st_size // 1000
    click.echo(
        f"Wrote {click.format_filename(library)}, of {size:,} kB. The README beside it says how to use it.",
        err=True,
    )
