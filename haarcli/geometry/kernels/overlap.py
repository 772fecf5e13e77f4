"""The exact intersection of two rotated boxes."""

import math

from haarcli.geometry.kernels.voting import RADIANS_PER_DEGREE
from haarcli.jit.compiler import inline, jit

type Box = tuple[float, float, float, float, float]  # the centre's x and y, the sides, and degrees
MIN_EDGE_SPAN = 1e-6  # pixels; below it, dividing by the span would lose precision


@inline
def _clip_value(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)


@inline
def _integrate_clipped(x: float, limit: float) -> float:
    """Return the integral of `_clip_value` from 0 to `x`."""
    clipped = _clip_value(x, limit)
    return clipped * (x - clipped / 2)


@jit
def compute_intersection_area(box: Box, other: Box) -> float:
    """By Green's theorem: integrate x dy along the edges of `other`, with both clipped to `box`."""
    max_x, max_y = box[2] / 2, box[3] / 2
    cos, sin = math.cos(box[4] * RADIANS_PER_DEGREE), math.sin(box[4] * RADIANS_PER_DEGREE)
    dx, dy = other[0] - box[0], other[1] - box[1]
    x, y = dx * cos - dy * sin, dx * sin + dy * cos
    radians = (other[4] - box[4]) * RADIANS_PER_DEGREE
    cos, sin = math.cos(radians), math.sin(radians)
    length, next_length = other[2], other[3]
    x -= (length * cos + next_length * sin) / 2
    y -= (next_length * cos - length * sin) / 2
    area = 0.0
    for _ in range(4):
        dx, dy = length * cos, -length * sin
        first_y, last_y = _clip_value(y, max_y), _clip_value(y + dy, max_y)
        if first_y != last_y:
            first_x, last_x = x + dx * (first_y - y) / dy, x + dx * (last_y - y) / dy
            mean_x = _clip_value(first_x, max_x)
            if abs(last_x - first_x) > MIN_EDGE_SPAN:
                mean_x = (_integrate_clipped(last_x, max_x) - _integrate_clipped(first_x, max_x)) / (
                    last_x - first_x
                )
            area += mean_x * (last_y - first_y)
        x, y = x + dx, y + dy
        cos, sin, length, next_length = sin, -cos, next_length, length
    return area
