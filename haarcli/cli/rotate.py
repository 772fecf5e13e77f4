"""`haar rotate`."""

import click

from haarcli.cli import options
lazy from haarcli.rotation import rotate


@click.command("rotate")
@click.argument("model", default="face")
@click.option("--angle", type=float, metavar="DEGREES", help="The rotation, counter-clockwise on screen.")
@click.option("--mirror", is_flag=True, help="Flip the object horizontally, before the rotation.")
@click.option(
    "--pair",
    type=click.Choice(["nearest", "0/45"]),
    default="nearest",
    show_default=True,
    help="Haar cascades only: blend the two nearest of 16 directions, or multiples of 45 degrees.",
)
@click.option(
    "-o", "--output", required=True, metavar="OUT", help="A .json file; .xml suits multiples of 90 degrees."
)
@options.overwrite
def command(model: str, angle: float | None, mirror: bool, pair: str, output: str, overwrite: bool) -> None:
    """Convert a model to detect its object at an angle, or mirrored.

    MODEL is a path or a name; the default is the bundled face model. A Haar cascade is converted by the
    method of Barczak, Johnson and Messom. A fern model, such as face, only stores the new angle.

    \b
    Examples:
      haar rotate face-haar --angle 30 -o face30.json
      haar rotate haarcascade_profileface --mirror -o other_profile.xml
    """
    if angle is None and not mirror:
        raise click.UsageError("give --angle, --mirror or both")

    rotate(model, angle or 0, mirror=mirror, pair=pair, output=output, overwrite=overwrite)
    changes = ["mirrored"] * mirror + ([f"rotated counter-clockwise by {angle:g} degrees"] if angle else [])
    change = " and ".join(changes) or "at the same angle"
    click.echo(f"Wrote {click.format_filename(output)}, which detects the object {change}.", err=True)
