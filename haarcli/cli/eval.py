"""`haar eval`."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import click

from haarcli.cli import options, process
from haarcli.cli.eval_reports import format_confusion_matrix, format_unsearched_objects
from haarcli.formatting import escape_control_characters, format_table
lazy from haarcli.datasets import read_labels
lazy from haarcli.detection import Options
lazy from haarcli.evaluation import ERROR_MONTAGES, check_plot_output, evaluate, pair_classes, plot_curves
lazy from haarcli.filesystem import REPORT, check_output
lazy from haarcli.media import write_image
lazy from haarcli.model.io import load_model

THRESHOLD_ROWS = (  # title, summary key, template
    ("  Objects found", "hits", "{}"),
    ("  False positives", "false", "{}"),
    ("  False positives per image", "false_per_image", "{:.3g}"),
    ("  Recall", "recall", "{}%"),
    ("  Precision", "precision", "{}%"),
    ("  F1", "f1", "{}%"),
    ("  Median angle error", "median_angle_error", "{} deg"),
)
IOU_ROWS = {"ap_50": "AP at IoU 0.5", "ap_50_95": "AP over IoU 0.5 to 0.95"}
RULE_DESCRIPTIONS = {
    "centre": "a box has about its centre and width",
    "iou": "a box overlaps it with an IoU of at least {iou}",
    "uiuc": "a box matches it by the rule of the UIUC car set",
}
TABLE_LEGEND = """\
Recall is the fraction of objects that are found, and precision the fraction of boxes that are right.
F1 combines both at the threshold, and AP over all thresholds. At equal error, misses equal false positives.
IoU is the overlap of two boxes: their intersection over their union."""


def _parse_counts(ctx: click.Context, param: click.Parameter, text: str) -> list[int]:
    if not re.fullmatch(r"\s*\d{1,9}(\s*,\s*\d{1,9})*\s*", text):
        raise click.BadParameter(f"{text!r} is not a list of counts such as 0,10,100")
    return sorted(set(map(int, text.split(","))))


@click.command("eval")
@click.argument("truth", type=click.Path())
@options.models
@click.option(
    "--label", multiple=True, metavar="CLASS", help="A class to evaluate. Repeatable.  [default: the model's]"
)
@click.option(
    "--match",
    type=click.Choice(["centre", "center", "iou", "uiuc"], case_sensitive=False),
    help="The rule that matches detections to objects.  [default: centre]",
)
@click.option(
    "--iou",
    type=click.FloatRange(0, 1, min_open=True),
    help="The minimum IoU of a match. Implies --match iou.  [default: 0.5]",
)
@click.option(
    "--false-counts",
    default="0,5,10,24,50,100,200",
    show_default=True,
    callback=_parse_counts,
    metavar="N,N",
    help="Report the recall at these false-positive counts.",
)
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["table", "json"]),
    default="table",
    show_default=True,
    help="The format of the printed results.",
)
@click.option("--plot", type=click.Path(), metavar="OUT", help="Plot the curves; requires matplotlib.")
@click.option(
    "--mistakes",
    type=click.Path(file_okay=False),
    help="Write montages of false negatives and false positives.",
)
@options.overwrite
@options.add_detection_options
@options.threads
def command(
    truth: str,
    models: tuple[str, ...],
    label: tuple[str, ...],
    match: str | None,
    iou: float | None,
    false_counts: list[int],
    format_name: str,
    plot: str | None,
    mistakes: str | None,
    overwrite: bool,
    **detection_options: Any,
) -> None:
    """Evaluate models on labelled images.

    TRUTH is a file or directory of labels: CSV, info.dat, YOLO, Pascal VOC, COCO, CVAT, LabelMe, Label
    Studio, imglab or DOTA. For a YOLO data set, the `val` split is evaluated.

    \b
    Examples:
      haar eval test/ -m model.json --mistakes errors/
      haar eval test/ -m model.json -m model.xml --match iou --plot roc.png
    """
    if iou is not None and match not in (None, "iou"):
        raise click.UsageError(f"--iou cannot go with --match {match}.")
    rule = "iou" if iou else "centre" if match in (None, "center") else str(match)

    process.configure_image_libraries()
    with process.translate_usage_errors():
        Options(**detection_options)
    if plot:
        check_plot_output(plot)
    loaded_models = {path: load_model(path) for path in models}
    images = read_labels(truth, label=label, several=True, split="val", crops=False)
    for model in loaded_models.values():
        pair_classes(images, model.labels, label)  # raises on a mismatch before any model runs
    names = _assign_display_names(list(loaded_models))
    montage_paths = {
        (path, error_type): Path(mistakes, f"{name}-{error_type}.png")
        for path, name in names.items()
        for error_type in ERROR_MONTAGES
        if mistakes
    }
    for output in filter(None, (plot, *montage_paths.values())):
        check_output(output, REPORT, (image.path for image in images), overwrite)

    results = {
        path: evaluate(
            images, model, label=label, match=rule, iou=iou or 0.5, progress=True, **detection_options
        )
        for path, model in loaded_models.items()
    }
    summaries = {path: result.summary(false_counts) for path, result in results.items()}
    if format_name == "json":
        for path, summary in summaries.items():
            click.echo(json.dumps({"model": path, **summary}))
    else:
        click.echo(_format_summaries(list(names.values()), list(summaries.values())))
        for path, result in results.items():
            prefix = f"{names[path]}: " * (len(results) > 1)
            if len(result.classes) > 1:
                lines = format_confusion_matrix(result.confusion_matrix)
                click.echo("\n".join([f"\n{prefix}Confusion matrix at the threshold", *lines]))
            for record in summaries[path]["outside_size_range"]:
                lines = format_unsearched_objects(record, summaries[path]["objects"])
                click.echo(f"\n{prefix}" + "\n".join(lines))
    if plot:
        curves = {
            names[path]
            + f", {escape_control_characters(name)}" * (len(result.classes) > 1): class_result.curve
            for path, result in results.items()
            for name, class_result in result.classes.items()
        }
        plot_curves(curves, plot)
    for (path, error_type), montage_path in montage_paths.items():
        write_image(montage_path, ERROR_MONTAGES[error_type](results[path]), REPORT)


def _assign_display_names(paths: list[str]) -> dict[str, str]:
    """Map model paths to names for headings and files. All are numbered if two collide, ignoring case."""
    stems = ["".join(filter(str.isprintable, Path(path).stem)) for path in paths]
    if max(Counter(stem.lower() for stem in stems).values()) > 1:
        stems = [f"{number}-{stem}" for number, stem in enumerate(stems, 1)]
    return dict(zip(paths, stems, strict=True))


def _format_summaries(model_names: list[str], summaries: list[dict[str, Any]]) -> str:
    """Return a heading and a table with one column per model."""

    def format_row(
        title: str, key: Any, template: str, columns: list[dict[Any, Any]] = summaries
    ) -> list[str]:
        values = (column.get(key) for column in columns)
        return [title, *("-" if value is None else template.format(value) for value in values)]

    class_names = dict.fromkeys(
        name for summary in summaries if len(summary["classes"]) > 1 for name in summary["classes"]
    )
    recalls = [summary["recall_at_false"] for summary in summaries]
    has_equal_object_counts = len({summary["objects"] for summary in summaries}) == 1
    rows = [
        ["", *model_names],
        *([] if has_equal_object_counts else [format_row("Objects of its classes", "objects", "{}")]),
        format_row("At the score threshold", "threshold", "{:.3g}"),
        *(format_row(*row) for row in THRESHOLD_ROWS),
        *(format_row(f"Recall at {count} false positives", count, "{}%", recalls) for count in recalls[0]),
        format_row("Recall at equal error", "recall_at_equal_error", "{}%"),
        format_row("Average precision (AP)", "average_precision", "{}%"),
    ]
    for key, title in IOU_ROWS.items():
        rows.append(format_row(f"Mean {title}" if class_names else title, key, "{}%"))
        for name in class_names:
            columns = [summary["classes"].get(name, {}) for summary in summaries]
            rows.append(format_row(f"  {escape_control_characters(name)}", key, "{}%", columns))
    rows.append(format_row("Time per image, one thread", "ms_per_image", "{} ms"))
    first = summaries[0]
    rule = RULE_DESCRIPTIONS[first["match"]].format(iou=first["iou"])
    objects = f"{first['objects']} objects in " if has_equal_object_counts else ""
    heading = f"{objects}{first['images']} images. An object is found if {rule}."
    return "\n".join([heading, "", *format_table(rows), "", TABLE_LEGEND])
