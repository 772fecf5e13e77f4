"""`haar convert`."""

lazy from dataclasses import replace

import click

from haarcli.cli import options
from haarcli.errors import HaarError
lazy from haarcli.model.io import check_model_output, is_checkpoint, load_model, resolve_model, save_model
lazy from haarcli.training import load_checkpoint_model


@click.command("convert")
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="OUT", help="The output file.")
@click.option("--old-layout", is_flag=True, help="Write the XML layout of OpenCV 1.")
@click.option("--label", metavar="TEXT", help="Rename the model's class.")
@options.overwrite
def command(model: str, output: str, old_layout: bool, label: str | None, overwrite: bool) -> None:
    """Convert a model to another format, or a training checkpoint to a model.

    OUT ends in .xml or .yml for OpenCV's format, or in .json for haar's. Add .gz to compress it.

    \b
    Examples:
      haar convert haarcascade_eye -o eye.json
      haar convert cars.json.5e0f1c2ab37d.checkpoint -o early.json
    """
    path = resolve_model(model)
    check_model_output(output, [path], overwrite)
    loaded_model = load_checkpoint_model(path) if is_checkpoint(path) else load_model(path)
    if label is not None:
        if len(loaded_model.labels) > 1:
            raise HaarError(f"{path}: has {len(loaded_model.labels)} labels, and --label would merge them")
        loaded_model = replace(
            loaded_model, views=tuple(view.replace_label(label) for view in loaded_model.views)
        )
    save_model(loaded_model, output, old_layout=old_layout, overwrite=overwrite)
    click.echo(f"Wrote {click.format_filename(output)}", err=True)
