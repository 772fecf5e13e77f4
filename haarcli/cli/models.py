"""`haar models`."""

import click

from haarcli.cli import options
from haarcli.formatting import escape_control_characters, format_count
lazy from haarcli.model.io import get_opencv_cascade_directory, install_opencv_cascades, list_named_models


@click.command("models")
@click.argument("action", type=click.Choice(["install"]), required=False, metavar="[install]")
@options.overwrite
def command(action: str | None, overwrite: bool) -> None:
    """List the models that are available by name, or install OpenCV's cascades.

    `install` downloads OpenCV 4's wheel with pip, and copies its cascade files to your data directory.
    Your OpenCV installation is not modified.

    \b
    Example:
      haar models install
    """
    if action == "install":
        paths = install_opencv_cascades(overwrite)
        status = f"Installed {format_count(len(paths), 'cascade')}" if paths else "The cascades are already"
        click.echo(f"{status} in {escape_control_characters(str(get_opencv_cascade_directory()))}")
        return
    models = list_named_models()
    width = max(map(len, models))
    for name, path in models.items():
        click.echo(escape_control_characters(f"{name:<{width}}  {path}"))
