"""The shape of each detection's mask: an ellipse for a face, and a rectangle for any other class."""

import math
import re

from haarcli.detection.detections import Detections
from haarcli.media import MaskShape

# The second alternative matches OpenCV's cascades, whose label is the file name, such as frontalface_alt2.
FACE_LABEL_PATTERN = re.compile(r"faces?|(\w+cascade_)?(frontal|profile)face(_\w+)?", re.IGNORECASE)
RECTANGLE_SCALE = 1.5  # of the box's sides, which covers localisation error
ELLIPSE_SCALE = 1.42  # of the box's sides; from the square root of 2, the ellipse contains the box's corners
ELLIPSE_PADDING = 10.0  # pixels added to each semi-axis, since small boxes have larger relative errors
FACE_ASPECT_RATIO = 1.3  # median height by width of a labelled face; a squarer box is extended to it
FOREHEAD_FRACTION = 0.6  # of that extension, which is added above the box


def compute_mask_shapes(detections: Detections) -> list[MaskShape]:
    """Return the shape for each row of `detections`. It contains the rotated box."""
    rows = zip(detections.boxes.tolist(), detections.angles.tolist(), detections.labels.tolist(), strict=True)
    return [_compute_mask_shape(box, angle, label) for box, angle, label in rows]


def _is_face(label: str) -> bool:
    return FACE_LABEL_PATTERN.fullmatch(label) is not None


def _compute_mask_shape(box: list[float], angle: float, label: str) -> MaskShape:
    left, top, width, height = box
    x, y = left + width / 2, top + height / 2
    if not _is_face(label):
        return MaskShape(x, y, RECTANGLE_SCALE * width / 2, RECTANGLE_SCALE * height / 2, angle, False)
    # The limit applies to a wide box, such as one that the image border clips.
    extension = max(FACE_ASPECT_RATIO * min(width, height) - height, 0)
    shift, radians = (FOREHEAD_FRACTION - 0.5) * extension, math.radians(angle)
    half_width, half_height = (
        ELLIPSE_SCALE * side / 2 + ELLIPSE_PADDING for side in (width, height + extension)
    )
    x, y = x - shift * math.sin(radians), y - shift * math.cos(radians)
    return MaskShape(x, y, half_width, half_height, angle, True)
