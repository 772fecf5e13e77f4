"""Converting annotation shapes to boxes, which rotate counter-clockwise about their centres."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import cv2
import numpy as np

from haarcli.datasets.common.annotations import Annotation, Box, ImageRecord
from haarcli.datasets.common.parsing import normalise_name, parse_number, quote_text
from haarcli.errors import HaarError

MIN_ELONGATION = 1.15  # long side / short side; below it, labelling noise decides which side is longer
MAX_VERTICAL_TILT = 22.5  # degrees; a side within this is nearer to the vertical than to a diagonal
AXIS_ALIGNED_TOLERANCE = 0.5  # degrees; the rotation that rounding the corners can cause
MAX_CLASSES_LOGGED = 20  # names in a log message; keeps it to a few lines

log = logging.getLogger(__name__)

Points = Sequence[tuple[float, float]]


def parse_points(pairs: Any, origin: str) -> Points:
    """Parse a non-empty list of [x, y]."""
    if not isinstance(pairs, list) or not pairs or any(not isinstance(p, list) or len(p) != 2 for p in pairs):
        raise HaarError(f"{origin}: expected points of two numbers each, not {quote_text(pairs)}")
    return [(parse_number(x, origin), parse_number(y, origin)) for x, y in pairs]


def make_centred_box(cx: float, cy: float, w: float, h: float, clockwise_angle: float = 0) -> Box:
    """`clockwise_angle` is in degrees, the convention of labelling tools."""
    return _round_box((cx - w / 2, cy - h / 2, w, h, 180 - (180 + round(clockwise_angle, 2)) % 360))


def fit_upright_box(points: Points) -> Box:
    xs, ys = zip(*points, strict=True)
    return _round_box((min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys), 0))


def fit_rotated_box(points: Points) -> Box:
    """Return the box of minimum area. Which side is its width is arbitrary."""
    centre = np.mean(points, axis=0)  # subtracted because OpenCV works in single precision
    (cx, cy), (w, h), clockwise_angle = cv2.minAreaRect((np.array(points) - centre).astype(np.float32))
    return make_centred_box(cx + centre[0], cy + centre[1], w, h, clockwise_angle)


def fit_directed_box(points: Points, clockwise_angle: float) -> Box:
    """Return the box of minimum area, with its width along the side nearest to `clockwise_angle` degrees."""
    x, y, w, h, angle = fit_rotated_box(points)
    right_angle_count = round((clockwise_angle + angle) / 90)
    sides = (h, w) if right_angle_count % 2 else (w, h)
    return make_centred_box(x + w / 2, y + h / 2, *sides, 90 * right_angle_count - angle)


def resolve_ambiguous_sides(source: Path, records: list[ImageRecord]) -> list[ImageRecord]:
    """Choose the width of each box with `has_ambiguous_sides`, consistently within each class."""
    by_class: dict[str, list[Annotation]] = defaultdict(list)
    for record in records:
        for annotation in record.annotations:
            if annotation.has_ambiguous_sides:
                by_class[normalise_name(annotation.label or "")].append(annotation)
    if not by_class:
        return records
    long_sides = {
        key: _choose_long_side([annotation.box for annotation in annotations])
        for key, annotations in by_class.items()
    }
    for side in ("width", "height"):
        if names := [quote_text(by_class[key][0].label) for key in by_class if long_sides[key] == side]:
            listed = ", ".join(names[:MAX_CLASSES_LOGGED])
            log.info("%s: the long side is taken as the %s of %s", source, side, listed)

    def orient_annotation(annotation: Annotation) -> Annotation:
        if not annotation.has_ambiguous_sides:
            return annotation
        long_side = long_sides[normalise_name(annotation.label or "")]
        return annotation._replace(box=_orient_box(annotation.box, long_side))

    return [
        record._replace(annotations=list(map(orient_annotation, record.annotations))) for record in records
    ]


def _round_box(box: Box) -> Box:
    """Normalised coordinates usually have six decimals, so rounding to two restores integer pixels."""
    x, y, w, h, angle = (round(float(value), 2) + 0.0 for value in box)
    return x, y, w, h, angle


def _choose_long_side(boxes: list[Box]) -> str | None:
    """Return "width" or "height" for a class's boxes, or None if each should get its smallest rotation."""
    tilts = [
        abs(math.remainder(angle + 90 * (w > h), 180)) for _, _, w, h, angle in boxes if _is_elongated(w, h)
    ]
    if not tilts or all(abs(math.remainder(box[4], 90)) < AXIS_ALIGNED_TOLERANCE for box in boxes):
        return None
    return "height" if median(tilts) < MAX_VERTICAL_TILT else "width"


def _is_elongated(w: float, h: float) -> bool:
    return max(w, h) >= MIN_ELONGATION * min(w, h)


def _orient_box(box: Box, long_side: str | None) -> Box:
    x, y, w, h, angle = box
    swaps_sides = abs(math.remainder(angle, 180)) > 45
    if long_side and _is_elongated(w, h):
        swaps_sides = (w > h) != (long_side == "width")
    if swaps_sides:
        x, y, w, h, angle = x + (w - h) / 2, y + (h - w) / 2, h, w, angle + 90
    return _round_box((x, y, w, h, (angle + 90) % 180 - 90))
