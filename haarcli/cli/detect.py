"""`haar detect`."""

import sys
from contextlib import closing
from typing import Any

import click
from click.core import ParameterSource

from haarcli.cli import options, process
from haarcli.errors import HaarError
lazy from haarcli.batch import BatchPipeline, Destinations, LabelledBoxes, RenderOptions, find_inputs
lazy from haarcli.cli.reports import print_results
lazy from haarcli.detection import Detector, check_crop_options
lazy from haarcli.filesystem import BLURRED, CROP, DRAWN
lazy from haarcli.model.io import load_model
lazy from haarcli.parallel import resolve_thread_count


@click.command("detect")
@click.argument("arguments", metavar="SOURCE...", nargs=-1, required=True, type=click.Path(readable=False))
@options.models
@options.add_detection_options
@click.option(
    "--boxes",
    type=click.Path(readable=False),
    metavar="LABELS",
    help="Use the boxes of these labels, in any label format, instead of detecting.",
)
@click.option(
    "--every",
    type=click.IntRange(1),
    default=1,
    metavar="N",
    help="Use every Nth frame of a video. Not with --blur.",
)
@options.threads
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["table", "json", "csv", "counts"], False),
    default="table",
    show_default=True,
    help="The format of the printed results. counts is CSV, with a row for each image or video.",
)
@click.option(
    "--draw", type=click.Path(), metavar="OUT", help="Save with the boxes drawn, to a file or a directory."
)
@click.option("--crop", type=click.Path(), metavar="DIR", help="Save each object, rotated upright.")
@click.option(
    "--blur", type=click.Path(), metavar="OUT", help="Save with the objects masked, to a file or a directory."
)
@click.option(
    "--mask",
    type=click.Choice(["blur", "mosaic", "solid"], False),
    help="How --blur covers an object.  [default: blur]",
)
@click.option(
    "--review", type=click.Path(), metavar="FILE", help="List the --blur outputs to check, as JSON Lines."
)
@click.option(
    "--crop-size",
    type=options.SizeType(),
    metavar="WxH",
    help="Resize the crops, keeping their aspect ratio.",
)
@click.option(
    "--crop-margin",
    type=float,
    metavar="M",
    help="The margin on each side of a crop, as a fraction of the box.",
)
@click.option(
    "--labels",
    type=click.Path(),
    metavar="OUT",
    help="Save as labels: COCO to a .json, or YOLO to a directory. A video's frames are saved too.",
)
@click.option("--within", metavar="LABEL", help="Run the other models only inside the boxes of this class.")
@options.overwrite
def command(
    arguments: tuple[str, ...],
    models: tuple[str, ...],
    boxes: str | None,
    every: int,
    threads: int | None,
    format_name: str,
    draw: str | None,
    crop: str | None,
    blur: str | None,
    mask: str | None,
    review: str | None,
    crop_size: tuple[int, int] | None,
    crop_margin: float | None,
    labels: str | None,
    overwrite: bool,
    **detection_options: Any,
) -> None:
    """Detect objects in images and video.

    SOURCE is a file, a directory, a quoted glob pattern such as 'photos/**/*.jpg', - for standard
    input, a camera index or a stream URL.

    An unreadable file is reported and skipped, and the exit status is then 1.

    \b
    Examples:
      haar detect photo.jpg --draw boxes.jpg
      haar detect photos/ --blur blurred/
      haar detect photos/ --labels faces.json --crop faces/ --crop-size 112
      haar detect clip.mp4 -m face -m haarcascade_eye --within face --format json
      haar detect clip.mp4 --every 5 --format counts
      haar detect photos/ --boxes faces.json --blur blurred/
    """
    if {"", "-"} & {draw, crop, blur, labels}:
        raise click.UsageError("--draw, --crop, --blur and --labels need the path of a file or a directory")
    if review in ("", "-"):
        raise click.UsageError("--review needs the path of a file")
    if (mask or review) and not blur:
        raise click.UsageError(f"{'--mask' if mask else '--review'} works only with --blur OUT")
    if (crop_size or crop_margin is not None) and not crop:
        raise click.UsageError("--crop-size and --crop-margin work only with --crop DIR")
    if every > 1 and blur:
        raise click.UsageError("--every cannot be used with --blur, which must search every frame")
    if boxes is not None:
        _check_boxes_usage(boxes, {"models", "labels", *detection_options})
    if sys.stdout is None:
        raise HaarError("standard output is closed")

    render_options = RenderOptions(mask or "blur", crop_size, crop_margin or 0)
    with process.translate_usage_errors():
        check_crop_options(render_options.crop_size, render_options.crop_margin)
    detector = None if boxes else _create_detector(models, detection_options)
    process.configure_image_libraries()
    paths = {DRAWN: draw, BLURRED: blur, CROP: crop}
    outputs = {output_type: path for output_type, path in paths.items() if path}
    inputs = find_inputs(arguments, outputs, labels)
    with process.translate_usage_errors():
        destinations = Destinations(inputs, outputs, labels, review, overwrite)
    box_source = detector or LabelledBoxes(str(boxes), inputs.opened_sources, is_redacting=bool(blur))
    destinations.check_outputs([boxes] if boxes else [])
    pipeline = BatchPipeline(
        inputs, box_source, destinations, render_options, resolve_thread_count(threads), every
    )
    with closing(pipeline.process_sources()) as results:
        error_count = print_results(results, inputs.sources, format_name, box_source.labels, every)
    pipeline.report_review_list()
    if error_count:
        sys.exit(1)


def _create_detector(models: tuple[str, ...], detection_options: dict[str, Any]) -> Detector:
    with process.suspend_garbage_collection():
        views = [view for model in models for view in load_model(model).views]
    with process.translate_usage_errors():
        return Detector(views, **detection_options)


def _check_boxes_usage(boxes: str, conflicting_names: set[str]) -> None:
    if boxes in ("", "-"):
        raise click.UsageError("--boxes needs the path of a file or a directory")
    context = click.get_current_context()
    for parameter in context.command.params:
        name = parameter.name or ""
        if name in conflicting_names and context.get_parameter_source(name) != ParameterSource.DEFAULT:
            raise click.UsageError(
                f"{parameter.opts[-1]} cannot be used with --boxes, which replaces detection"
            )
