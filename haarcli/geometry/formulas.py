"""The formulas of boxes. NumPy applies them to arrays, and kernels compile them for scalars.

This module must not import Numba, since a warm process imports it.
"""

from typing import Any

import numpy as np


def compute_parallel_intersection(
    dx: Any, dy: Any, width: Any, height: Any, other_width: Any, other_height: Any
) -> Any:
    """Return the intersection area of two parallel boxes whose centres are (`dx`, `dy`) apart."""
    x_overlap = np.minimum(np.minimum(width, other_width), (width + other_width) / 2 - abs(dx))
    y_overlap = np.minimum(np.minimum(height, other_height), (height + other_height) / 2 - abs(dy))
    return np.maximum(x_overlap, 0.0) * np.maximum(y_overlap, 0.0)


def compute_iou(intersection: Any, area: Any, other_area: Any) -> Any:
    return intersection / (area + other_area - intersection)


def wrap_angle(angle: float) -> float:
    """Return the equivalent angle in (-180, 180]."""
    angle %= 360
    return angle - 360 if angle > 180 else angle


def compute_corrected_box(box: Any, deltas: Any) -> tuple[Any, Any, Any, Any, Any]:
    """Apply five `deltas`, as `model.ferns` defines them, to a centre's x and y, two sides and an angle."""
    x, y, width, height, angle = box
    radians = angle * (np.pi / 180)
    cos, sin = np.cos(radians), np.sin(radians)
    dx, dy = deltas[0] * width, deltas[1] * height
    return (
        x + (dx * cos + dy * sin),
        y + (dy * cos - dx * sin),
        width * np.exp(deltas[2]),
        height * np.exp(deltas[3]),
        angle + deltas[4] * (180 / np.pi),
    )
