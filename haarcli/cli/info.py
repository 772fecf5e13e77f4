"""`haar info`."""

import click

from haarcli.cli import options
lazy from haarcli.filesystem import REPORT, check_output
lazy from haarcli.inspection import describe_view, draw_features
lazy from haarcli.media import write_image
lazy from haarcli.model.io import load_model, resolve_model

HEADING_WIDTH = 11  # characters; fits the longest heading of `describe_view`
HEADING_DEFINITIONS = {
    "window": "the patch that is classified at each position and scale, in pixels",
    "box": "the object's rectangle inside the window",
    "sizes": "the object sizes that are searched, in pixels",
    "scan": "the settings in which the search differs from OpenCV's",
    "threshold": "the default of --min-score",
    "stages": "the points at which a window can be rejected",
    "substages": "the points at which a window can be rejected",
    "trees each": "the number of trees in each substage",
    "per stage": "the number of trees in each stage",
    "tests": "the comparisons that the ferns make, by the channel that they read",
    "proposer": "the fast cascade that selects the windows for this one",
}


@click.command("info")
@click.argument("model", default="face")
@click.option(
    "--draw", metavar="OUT", help="Write an image of the first features, or of the ferns' test positions."
)
@click.option(
    "--count",
    type=click.IntRange(1, 1000),
    default=80,
    show_default=True,
    help="The number of features or ferns to draw.",
)
@options.overwrite
def command(model: str, draw: str | None, count: int, overwrite: bool) -> None:
    """Show each view of a model: its class, window, stages and features.

    MODEL is a file or an installed cascade's name; the default is the bundled face model.

    \b
    Example:
      haar info frontalface_alt2 --draw features.png
    """
    path = resolve_model(model)
    loaded_model = load_model(path)
    if draw is not None:
        check_output(draw, REPORT, [path], overwrite)
        write_image(draw, draw_features(loaded_model, count), REPORT)
    click.echo(f"{'file':<{HEADING_WIDTH}}{click.format_filename(path)}")
    descriptions = list(map(describe_view, loaded_model.views))
    for index, description in enumerate(descriptions):
        click.echo(nl=index > 0)
        for heading, text in description.items():
            click.echo(f"{heading:<{HEADING_WIDTH}}" + text.replace("\n", "\n" + " " * HEADING_WIDTH))
    click.echo(_format_legend(descriptions), err=True)


def _format_legend(descriptions: list[dict[str, str]]) -> str:
    """Define the headings that occur in `descriptions`."""
    lines = [
        f"  {heading}: {definition}"
        for heading, definition in HEADING_DEFINITIONS.items()
        if any(heading in description for description in descriptions)
    ]
    if len(descriptions) > 1:
        lines.insert(0, "  Each block is a view: a detector for one class in one pose or size range.")
    return "\n".join(["\nLegend", *lines])
