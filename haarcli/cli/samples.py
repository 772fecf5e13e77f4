"""`haar samples`."""

import logging
import re
from operator import attrgetter
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from haarcli.cli import options, process
lazy from haarcli import samples
lazy from haarcli.datasets import read_backgrounds, read_labels
lazy from haarcli.samples import check_samples_output, is_previous_sample

COMMON_OPTIONS = ("size", "num", "threads")  # valid with both LABELS and --cutout
DEFAULT_COPY_COUNT = 1000  # as in opencv_createsamples
DEFAULT_SCENE_COUNT = 100  # fewer than copies, since each is a full-size image

log = logging.getLogger(__name__)


def _parse_colour(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    """Return a grey level or an RRGGBB value as a BGR tuple."""
    if text is None:
        return None
    if re.fullmatch(r"#?[0-9a-fA-F]{6}", text):
        return tuple(bytes.fromhex(text[-6:])[::-1])
    if re.fullmatch(r"\d{1,3}", text) and int(text) <= 255:
        return (int(text),) * 3
    raise click.BadParameter(f"{text!r} is neither a grey level from 0 to 255 nor a colour such as 00ff00")


def _create_range_option(name: str, maximum: int, default: float, description: str) -> Any:
    value_type = click.FloatRange(0, maximum)
    return click.option(
        name, type=value_type, default=default, show_default=True, metavar="N", help=description
    )


@click.command("samples")
@click.argument("labels", nargs=-1, type=click.Path())
@click.option("-o", "--output", required=True, type=click.Path(), help="A .vec, an image or a directory.")
@click.option(
    "--size",
    type=options.SizeType(),
    help="The sample size.  [default: the objects' aspect ratio, near 24x24]",
)
@click.option(
    "--num",
    type=click.IntRange(1),
    metavar="N",
    help=f"The sample count.  [default: all objects, {DEFAULT_COPY_COUNT} copies "
    f"or {DEFAULT_SCENE_COUNT} scenes]",
)
@options.label
@click.option(
    "--cutout", multiple=True, type=click.Path(), help="An image of the object, or a directory or list."
)
@click.option("--bg", multiple=True, type=click.Path(), help="Backgrounds: a directory, a list or an image.")
@click.option(
    "--bg-color",
    callback=_parse_colour,
    metavar="GREY|RRGGBB",
    help="The colour to make transparent in the cut-out.",
)
@_create_range_option("--bg-threshold", 255, 30, "The tolerance around --bg-color, in grey levels.")
@_create_range_option("--max-x-angle", 80, 20, "The maximum rotation about the x axis, in degrees.")
@_create_range_option("--max-y-angle", 80, 20, "The maximum rotation about the y axis, in degrees.")
@_create_range_option("--max-z-angle", 180, 10, "The maximum in-plane rotation, in degrees.")
@_create_range_option("--max-brightness", 255, 40, "The maximum brightness offset, in grey levels.")
@_create_range_option("--invert", 1, 0, "The fraction of copies with inverted intensities.")
@click.option("--scenes", is_flag=True, help="Write full images and a truth.csv, instead of crops.")
@_create_range_option(
    "--max-scale", 1, 0.7, "With --scenes, the maximum object size as a fraction of the image."
)
@options.overwrite
@options.seed
@options.threads
def command(labels: tuple[str, ...], output: str, overwrite: bool, **arguments: Any) -> None:
    """Generate, convert or view positive samples.

    Crops the objects in LABELS, or pastes distorted copies of each --cutout on backgrounds.

    \b
    Examples:
      haar samples --cutout logo.png --bg backgrounds/ -o logo.vec
      haar samples labelled/ --size 24x24 -o objects.vec
      haar samples objects.vec -o montage.png
    """
    _check_usage(labels, output, arguments)
    process.configure_image_libraries()

    def exclude_previous_outputs(items: list[Any], get_path: Any = Path) -> list[Any]:
        """Drop the samples that a previous run wrote to `output`, unless there is no other input."""
        return [item for item in items if not is_previous_sample(get_path(item), output)] or items

    size, count, threads = arguments["size"], arguments["num"], arguments["threads"]
    if labels:
        images = [
            image for source in labels for image in read_labels(source, label=arguments["label"], size=size)
        ]
        images = exclude_previous_outputs(images, attrgetter("path"))
        check_samples_output(output, {*labels, *(image.path for image in images)}, overwrite)
        patches = samples.crop_samples(images, size, count, threads)
    else:
        cutouts, backgrounds = (
            exclude_previous_outputs(
                [path for source in arguments[option] for path in read_backgrounds(source)]
            )
            for option in ("cutout", "bg")
        )
        check_samples_output(
            output, [*arguments["cutout"], *arguments["bg"], *cutouts, *backgrounds], overwrite
        )
        synthesiser = samples.Synthesiser(
            [samples.Cutout(path, arguments["bg_color"], arguments["bg_threshold"]) for path in cutouts],
            backgrounds,
            samples.Distortion(**{name: arguments[name] for name in vars(samples.Distortion())}),
            arguments["seed"],
            threads,
        )
        if arguments["scenes"]:
            count = count or DEFAULT_SCENE_COUNT
            synthesiser.write_scenes(output, count, size, arguments["max_scale"], overwrite=overwrite)
            log.info("Wrote %d images, and their labels as truth.csv, to %s", count, output)
            return
        patches = synthesiser.samples(count or DEFAULT_COPY_COUNT, size)
    samples.write_samples(output, patches, overwrite=overwrite)
    log.info(
        "Wrote %d samples of %dx%d pixels to %s", len(patches), patches.shape[2], patches.shape[1], output
    )


def _check_usage(labels: tuple[str, ...], output: str, arguments: dict[str, Any]) -> None:
    if bool(labels) == bool(arguments["cutout"]):
        raise click.UsageError("Give either LABELS or --cutout.")
    get_source = click.get_current_context().get_parameter_source
    for name in arguments:
        if (
            name not in COMMON_OPTIONS
            and get_source(name) != ParameterSource.DEFAULT
            and bool(labels) != (name == "label")
        ):
            requirement = "--cutout IMAGE" if labels else "LABELS"
            raise click.UsageError(f"--{name.replace('_', '-')} works only with {requirement}.")
    if arguments["scenes"] and (
        not arguments["bg"] or Path(output).suffix.lower() in (".vec", ".png", ".jpg")
    ):
        raise click.UsageError("--scenes needs --bg, and a directory as its output.")
