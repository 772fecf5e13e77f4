"""Graphical reports: plots of curves, and montages of false negatives and false positives."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
lazy from matplotlib.figure import Figure

from haarcli.datasets import LabelledImage
from haarcli.errors import HaarError
from haarcli.evaluation.matching import FALSE_POSITIVE
from haarcli.evaluation.metrics import Curve, Evaluation
from haarcli.filesystem import REPORT, PathLike, replace_atomically
from haarcli.media import Colour, build_montage, draw_box, extract_box

PLOT_SUFFIXES = (".png", ".jpg", ".jpeg", ".svg", ".pdf")
LINEAR_AXIS_LIMIT = 10  # false positives; the axis is linear up to here, to include 0, and then logarithmic

MAX_THUMBNAIL_COUNT = 400  # per montage; a grid of 20x20 is about 3,000 pixels wide
THUMBNAIL_SIDE = 144  # pixels; wide enough for a caption
CONTEXT_SCALE = 1.8  # thumbnail side / longer box side; trades detail for context
CAPTION_HEIGHT = 16  # pixels; a line of text at CAPTION_FONT_SCALE
CAPTION_BASELINE = THUMBNAIL_SIDE + 11  # pixels from the top of a tile; leaves room for descenders
CAPTION_FONT_SCALE = 0.38  # of OpenCV's Hershey font; fits a score and a file name under a thumbnail
MAX_STEM_LENGTH = 16  # characters of the file name that fit in a caption
TITLE_HEIGHT = 26  # pixels; a line of text at TITLE_FONT_SCALE
TITLE_BASELINE = 19  # pixels from the top of a title; leaves room for descenders
TITLE_FONT_SCALE = 0.55  # of the same font; distinguishes titles from captions

RED = (40, 40, 255)  # BGR, for false positives
AMBER = (0, 190, 255)  # BGR, for false negatives
GREEN = (60, 220, 60)  # BGR, for true positives


class Thumbnail(NamedTuple):
    image: LabelledImage
    box: np.ndarray
    caption: str


def check_plot_output(path: PathLike) -> None:
    """Raise the errors of `plot_curves` early, before a long evaluation."""
    if Path(path).suffix.lower() not in PLOT_SUFFIXES:
        raise HaarError(f"{path}: a plot's name must end in one of {', '.join(PLOT_SUFFIXES)}")
    if find_spec("matplotlib") is None:
        raise HaarError(f"{path}: plotting needs matplotlib; install it with: pip install matplotlib")


def plot_curves(curves: Mapping[str, Curve], path: PathLike) -> None:
    """Plot recall against false positives, and precision against recall. It requires matplotlib.

    Args:
        curves: A mapping from each name in the legend to its `Curve`.
        path: A PNG, JPEG, SVG or PDF file.

    Example:
        >>> from haarcli.evaluation import plot_curves
        >>> plot_curves({"model": haarcli.evaluate("test", "model.json").curve}, "curves.png")
    """
    check_plot_output(path)
    figure = Figure(figsize=(11, 4.8), layout="constrained")
    roc_axes, precision_axes = figure.subplots(1, 2)
    for curve in curves.values():
        roc_axes.step(curve.false, 100 * curve.recall, where="post", marker="o", markevery=[-1])
        precision_axes.plot(100 * curve.recall[1:], 100 * curve.precision[1:])
    roc_axes.set_xscale("symlog", linthresh=LINEAR_AXIS_LIMIT)
    roc_axes.xaxis.set_major_formatter("{x:g}")
    max_false_count = max(LINEAR_AXIS_LIMIT, *(curve.false[-1] for curve in curves.values()))
    roc_axes.set(
        xlabel="False detections", ylabel="Recall (%)", xlim=(0, 1.2 * max_false_count), ylim=(0, 101)
    )
    precision_axes.set(xlabel="Recall (%)", ylabel="Precision (%)", xlim=(0, 101), ylim=(0, 101))
    for axes in (roc_axes, precision_axes):
        axes.grid(alpha=0.3)
    names = [f"{name} (AP {100 * curve.average_precision():.1f}%)" for name, curve in curves.items()]
    for text in roc_axes.legend(roc_axes.lines, names, loc="lower right").get_texts():
        text.set_parse_math(False)
    is_jpeg = Path(path).suffix.lower() in (".jpg", ".jpeg")
    tag: Any = {"pil_kwargs": {"comment": REPORT.tag}} if is_jpeg else {"metadata": {"Creator": REPORT.tag}}
    with replace_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=120, **tag)


def draw_false_negatives(result: Evaluation) -> np.ndarray:
    """Return a montage of the missed objects, in label order, captioned with their widths."""
    thumbnails = [
        Thumbnail(image, box, f"{box[2]:.0f}px")
        for image, matches in zip(result.images, result.reported, strict=True)
        for box in matches.get_missed_boxes()
    ]
    return _draw_montage(thumbnails, AMBER)


def draw_false_positives(result: Evaluation) -> np.ndarray:
    """Return a montage of the false positives, captioned with their scores, in descending order."""
    scored = [
        (matches.scores[index], image, matches.boxes[index])
        for image, matches in zip(result.images, result.reported, strict=True)
        for index in np.flatnonzero(matches.matched == FALSE_POSITIVE)
    ]
    scored.sort(key=lambda item: -item[0])
    return _draw_montage([Thumbnail(image, box, f"{score:.3g}") for score, image, box in scored], RED)


ERROR_MONTAGES = {"missed": draw_false_negatives, "false": draw_false_positives}  # by file name suffix


def draw_titled_rows(rows: Sequence[tuple[str, list[Thumbnail], Colour]], columns: int) -> np.ndarray:
    """Return an image with each row's title, and up to `columns` thumbnails below it."""
    strips = []
    for title, thumbnails, colour in rows:
        strips.append(np.full((TITLE_HEIGHT, columns * THUMBNAIL_SIDE, 3), 255, np.uint8))
        _draw_text(strips[-1], title, TITLE_BASELINE, TITLE_FONT_SCALE)
        if thumbnails:
            strips.append(np.hstack(list(_draw_tiles(thumbnails, colour, columns))))
    return np.vstack(strips)


def _draw_montage(thumbnails: list[Thumbnail], colour: Colour) -> np.ndarray:
    """An extra tile gives the number of omitted thumbnails, or says that there are none."""
    shown = thumbnails[:MAX_THUMBNAIL_COUNT]
    has_extra_tile = len(shown) < len(thumbnails) or not thumbnails
    tiles = _draw_tiles(shown, colour, len(shown) + has_extra_tile)
    if has_extra_tile:
        _draw_text(tiles[-1], f"and {len(thumbnails) - len(shown)} more" if thumbnails else "none")
    return build_montage(tiles)


def _draw_tiles(thumbnails: list[Thumbnail], colour: Colour, tile_count: int) -> np.ndarray:
    """Return `tile_count` captioned tiles, blank beyond `thumbnails`. Each image is decoded once."""
    tiles = np.full((tile_count, THUMBNAIL_SIDE + CAPTION_HEIGHT, THUMBNAIL_SIDE, 3), 255, np.uint8)
    tiles_by_image = defaultdict(list)
    for tile, thumbnail in zip(tiles, thumbnails, strict=False):
        tiles_by_image[thumbnail.image].append((tile, thumbnail))
    for image, image_tiles in tiles_by_image.items():
        pixels = image.load(colour=True)
        for tile, (_, (x, y, w, h, angle), caption) in image_tiles:
            crop_side = CONTEXT_SCALE * max(w, h)
            crop_box = (x + (w - crop_side) / 2, y + (h - crop_side) / 2, crop_side, crop_side, 0)
            tile[:THUMBNAIL_SIDE] = extract_box(pixels, crop_box, (THUMBNAIL_SIDE, THUMBNAIL_SIDE))
            sides = np.array([w, h]) * THUMBNAIL_SIDE / crop_side
            draw_box(tile, [*(THUMBNAIL_SIDE - sides) / 2, *sides], angle, colour)
            _draw_text(tile, f"{caption} {image.path.stem[-MAX_STEM_LENGTH:]}")
    return tiles


def _draw_text(
    canvas: np.ndarray, text: str, baseline: int = CAPTION_BASELINE, font_scale: float = CAPTION_FONT_SCALE
) -> None:
    text = text.encode("ascii", "replace").decode()  # the font has only ASCII glyphs
    cv2.putText(canvas, text, (1, baseline), cv2.FONT_HERSHEY_SIMPLEX, font_scale, (0, 0, 0), 1, cv2.LINE_AA)
