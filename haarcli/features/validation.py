"""Checks of the arguments of `haarcli.features`. The kernels check nothing."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from haarcli.errors import HaarError
from haarcli.model import Size, lattices, require_window_size

LATTICE_ANGLES = tuple(math.degrees(math.atan2(y, x)) for x, y in lattices.STEPS[:4].tolist())  # by lattice
LATTICE_ANGLE_TOLERANCE = 0.07  # degrees; the paper writes 26.5 for 26.565 and 63.5 for 63.435
MAX_COORDINATE = 2**31 - 1  # keeps the arithmetic on corners within int64


def check_pixels(name: str, pixels: Any, axis_names: tuple[str, ...] = ("height", "width")) -> None:
    """Require a uint8 array with an axis for each of `axis_names`, and a height and a width above 0."""
    if not isinstance(pixels, np.ndarray):
        raise HaarError(f"{name} must be a NumPy array, not {type(pixels).__name__}")
    if pixels.dtype != np.uint8:
        raise HaarError(
            f"{name} must be uint8, not {pixels.dtype}; scale the values to 0-255 and convert them"
        )
    if pixels.ndim != len(axis_names):
        advice = "; convert colour to grey with cv2.cvtColor" * (pixels.ndim == len(axis_names) + 1)
        raise HaarError(f"{name} must have the shape ({', '.join(axis_names)}), not {pixels.shape}{advice}")
    if 0 in pixels.shape[-2:]:
        raise HaarError(f"{name} has no pixels: the shape is {pixels.shape}")


def parse_lattice(angle: Any) -> int:
    """Return the index of the lattice at `angle` degrees."""
    if isinstance(angle, int | float | Real):  # the built-in types are faster to test
        for lattice, lattice_angle in enumerate(LATTICE_ANGLES):
            if (
                lattice_angle - LATTICE_ANGLE_TOLERANCE
                <= float(angle)
                <= lattice_angle + LATTICE_ANGLE_TOLERANCE
            ):
                return lattice
    raise HaarError(f"angle must be 0, 26.5, 45 or 63.5, which have an integral image, not {angle!r:.40}")


def parse_window_size(window_size: Any) -> Size:
    """Return (width, height) from a pair or from one side."""
    sides = window_size if np.iterable(window_size) else (window_size, window_size)
    sides = tuple(sides)
    if len(sides) != 2 or not all(isinstance(side, Integral) for side in sides):
        raise HaarError(f"window_size must be an integer or (width, height), not {window_size!r:.40}")
    width, height = map(int, sides)
    require_window_size(width, height)
    return width, height


def parse_rectangles(rectangles: Any, lattice: int, size: Size, container_name: str) -> np.ndarray:
    """Convert rows of (x, y, w, h), or one such row, to the (n, 5) rectangles of `lattices`.

    Their pixels must lie in an image of `size`, which error messages call `container_name`.
    """
    try:
        rows = np.asarray(rectangles)
    except ValueError:
        raise HaarError("rectangles must be rows of x, y, w, h, but the rows differ in length") from None
    if rows.shape not in ((0,), (4,)) and (rows.ndim != 2 or rows.shape[1] != 4):
        raise HaarError(f"rectangles must have the shape (n, 4), with rows of x, y, w, h, not {rows.shape}")
    if rows.dtype.kind not in "iuf":
        raise HaarError(f"rectangles must be integers, not {rows.dtype}")
    rows = rows.reshape(-1, 4)

    def require_rows(is_valid: np.ndarray, problem: str) -> None:
        if not is_valid.all():
            index = np.nonzero(~is_valid)[0][0]
            raise HaarError(f"rectangle {index}, {tuple(rows[index].tolist())}, {problem}")

    if rows.dtype.kind == "f":
        require_rows(np.isfinite(rows) & (rows == np.floor(rows)), "must consist of integers")
    require_rows(rows[:, 2:] >= 0, "has a negative side")
    rects = np.full((len(rows), 5), lattice, np.int64)
    rects[:, 1:] = rows.astype(np.float64).clip(-MAX_COORDINATE, MAX_COORDINATE)
    require_rows(
        lattices.fits_window(rects, *size),
        f"at {LATTICE_ANGLES[lattice]:.5g} degrees extends outside the {size[0]}x{size[1]} {container_name}",
    )
    return rects
