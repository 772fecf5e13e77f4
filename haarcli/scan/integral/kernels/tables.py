"""Integrate a whole image with the scan's row functions.

A tile's borders may hold any values. Here they are exact, so that each entry is a sum of the image's pixels.
"""

from haarcli.jit import LANES
from haarcli.jit.arrays import Bytes, Int32s, IntegralValues
from haarcli.jit.compiler import inline, jit
from haarcli.scan.integral.kernels.integrals import (
    get_ring_offset,
    integrate_lattice_row,
    integrate_upright_row,
)
from haarcli.scan.integral.layout import (
    RECURRENCE_PARENTS,
    RECURRENCE_TARGET,
    TABLE_SIDE_MARGIN,
    Tiling,
)


@inline
def _copy_to_ring(image: Bytes, tiling: Tiling, y: int, ring: Bytes, column: int) -> int:
    """Copy row `y` of `image` to `column` of the ring buffer's row, and return its offset there."""
    source, target = y * tiling.window_width, get_ring_offset(tiling, y) + column
    for x in range(tiling.window_width):
        ring[target + x] = image[source + x]
    return target


@jit
def integrate_upright_image(
    image: Bytes, tiling: Tiling, is_squared: int, ring: Bytes, recurrence: Int32s, values: IntegralValues
) -> int:
    """Compute the summed-area table of `image`, or of its squares. The window of `tiling` is the image.

    In: `image` (height, width), one `recurrence` record. Out: `values`, whose row 0 must hold zeros.
    Scratch: `ring`.
    """
    width, height = tiling.window_width, tiling.window_height
    for y in range(height):
        pixels, start = image, y * width
        if start + width + LANES > width * height:  # the last vector would read past the image
            pixels, start = ring, _copy_to_ring(image, tiling, y, ring, 0)
        row = recurrence[RECURRENCE_TARGET] + (y + 1) * tiling.pitch
        if is_squared:  # a constant argument lets LLVM remove the branch from the loop
            integrate_upright_row(tiling, pixels, start, values, True, 1, row, width + 1)
        else:
            integrate_upright_row(tiling, pixels, start, values, False, 1, row, width + 1)
    return 0


@jit
def integrate_lattice_image(
    image: Bytes, tiling: Tiling, is_squared: int, ring: Bytes, recurrence: Int32s, values: IntegralValues
) -> int:
    """Like `integrate_upright_image`, for another lattice. `ring`, and the rows to row 0, must hold zeros.

    The recurrence is applied to the columns from -1 to width + 1. No cell further out contains a pixel, so
    there I(p) = I(p - b) on the left, and I(p) = I(p - a) on the right.
    """
    width = tiling.window_width
    for y in range(1, tiling.window_height + 1):
        _copy_to_ring(image, tiling, y - 1, ring, 1)
        row = recurrence[RECURRENCE_TARGET] + y * tiling.pitch
        if is_squared:
            integrate_lattice_row(tiling, ring, recurrence, values, True, 0, y, row - 1, width + 3)
        else:
            integrate_lattice_row(tiling, ring, recurrence, values, False, 0, y, row - 1, width + 3)
        for distance in range(2, TABLE_SIDE_MARGIN + 1):
            left, right = row - distance, row + width + distance
            values[left] = values[left + recurrence[RECURRENCE_PARENTS + 1]]
            values[right] = values[right + recurrence[RECURRENCE_PARENTS]]
    return 0
