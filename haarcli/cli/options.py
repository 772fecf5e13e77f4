"""Options and value types that several commands share."""

import re
from typing import Any

import click

lazy from haarcli.training import OPTION_CHOICES, OPTION_RANGES


class SizeType(click.ParamType):
    name = "WxH"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[int, int]:
        match = re.fullmatch(r"\s*(\d{1,6})\s*(?:[xX,\u00d7]\s*(\d{1,6})\s*)?", value)
        if not match:
            self.fail(f"{value!r} is not a size such as 24x24", param, ctx)
        return int(match[1]), int(match[2] or match[1])


def get_training_option_type(name: str) -> click.ParamType:
    """Return the type that accepts the valid values of the training option `name`."""
    if name in OPTION_CHOICES:
        return click.Choice(OPTION_CHOICES[name])
    minimum, maximum, is_integer = OPTION_RANGES[name]
    return click.IntRange(int(minimum), int(maximum)) if is_integer else click.FloatRange(minimum, maximum)


threads = click.option(
    "--threads", type=click.IntRange(1, 256), metavar="N", help="The thread count.  [default: all cores]"
)
overwrite = click.option("--overwrite", is_flag=True, help="Replace a file that haar did not write.")
seed = click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="The random seed.")
positives = click.option(
    "--pos",
    multiple=True,
    required=True,
    metavar="P",
    help="Positives: a directory of crops, a .vec, or labelled images (CSV, YOLO, VOC, COCO, CVAT and more).",
)
negatives = click.option(
    "--neg",
    multiple=True,
    metavar="N",
    help="Backgrounds: a directory, a list of images or a video without the object. Required with crops.",
)
mirror = click.option(
    "--mirror/--no-mirror",
    default=None,
    help="Also use horizontally flipped positives.  [default: if they resemble the originals]",
)
label = click.option(
    "--label", multiple=True, metavar="CLASS", help="The class to use, if the labels have several."
)
models = click.option(
    "-m",
    "--model",
    "models",
    multiple=True,
    default=["face"],
    type=click.Path(readable=False),
    metavar="MODEL",
    help="A model's path or name. Repeatable.  [default: face]",
)
_DETECTION_OPTIONS = (
    click.option(
        "--scale-factor",
        type=float,
        metavar="F",
        help="The ratio between the object sizes searched. A larger one is faster and finds less.  "
        "[default: the model's: 1.1 for trees, 1.19 or 1.41 for ferns]",
    ),
    click.option(
        "--min-neighbors",
        type=int,
        metavar="N",
        help="Keep boxes that more than N windows agree on; 0 gives the raw windows.  [default: the model's]",
    ),
    click.option(
        "--min-score",
        type=float,
        metavar="S",
        help="Drop boxes that score less. Raise it for fewer false positives.  [default: the model's]",
    ),
    click.option(
        "--min-size", type=SizeType(), metavar="WxH", help="The minimum object size. A larger one is faster."
    ),
    click.option("--max-size", type=SizeType(), metavar="WxH", help="The maximum object size."),
    click.option(
        "--angles",
        metavar="all|A,B|FROM:TO",
        help="The rotations to search, in degrees counter-clockwise.  [default: the model's, or upright]",
    ),
)


def add_detection_options(command: Any) -> Any:
    """Decorate `command` with the options that are keyword arguments of `Detector`."""
    for option in reversed(_DETECTION_OPTIONS):
        command = option(command)
    return command
