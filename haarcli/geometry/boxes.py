"""Rotated boxes and their regression deltas.

A box is a row of x, y, width and height before rotation. A fifth column is the angle about its centre, in
degrees counter-clockwise on screen.
"""

import numpy as np
from numpy.typing import ArrayLike

from haarcli.geometry.formulas import compute_corrected_box


def compute_box_centres(boxes: np.ndarray) -> np.ndarray:
    """Return the (n, 2) centres."""
    return boxes[:, :2] + boxes[:, 2:4] / 2


def compute_box_corners(boxes: ArrayLike, angles: ArrayLike, scale: float = 1) -> np.ndarray:
    """Return the (..., 4, 2) corners of boxes enlarged by `scale`, clockwise from the object's top left."""
    origin, size = np.split(np.asarray(boxes, float)[..., None, :4], 2, axis=-1)
    dx, dy = np.moveaxis(size * scale * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) / 2, -1, 0)
    radians = np.radians(angles)[..., None]
    cos, sin = np.cos(radians), np.sin(radians)
    return origin + size / 2 + np.stack([dx * cos + dy * sin, dy * cos - dx * sin], axis=-1)


def compute_box_deltas(boxes: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the (n, 5) deltas from `boxes` to `targets`, as `model.ferns` defines them.

    A target's width is whichever of its sides is more nearly parallel to the box's width.
    """
    right_angle_counts = np.rint((targets[:, 4] - boxes[:, 4]) / 90)
    sides = np.where(right_angle_counts[:, None] % 2, targets[:, 3:1:-1], targets[:, 2:4])
    centres, target_centres = (_convert_to_complex(compute_box_centres(rows)) for rows in (boxes, targets))
    shift = (target_centres - centres) * np.exp(1j * np.radians(boxes[:, 4]))
    angles = np.radians(targets[:, 4] - boxes[:, 4] - 90 * right_angle_counts)
    return np.column_stack(
        [shift.real / boxes[:, 2], shift.imag / boxes[:, 3], np.log(sides / boxes[:, 2:4]), angles]
    )


def apply_box_deltas(boxes: np.ndarray, deltas: np.ndarray) -> np.ndarray:
    """Return the (n, 5) targets. This is the inverse of `compute_box_deltas`."""
    x, y, width, height, angle = compute_corrected_box(
        (*compute_box_centres(boxes).T, *boxes.T[2:5]), deltas.T
    )
    return np.column_stack([x - width / 2, y - height / 2, width, height, angle])


def _convert_to_complex(points: np.ndarray) -> np.ndarray:
    return points @ np.array([1, 1j])
