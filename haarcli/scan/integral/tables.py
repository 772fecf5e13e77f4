"""The integral image of a whole image, in an integer type that cannot overflow."""

from functools import lru_cache

import numpy as np

from haarcli.jit import LANES, Kernel, PackedArguments, allocate_aligned
from haarcli.model import lattices
from haarcli.scan.integral.layout import MAX_LANES, RING_ROWS, TABLE_SIDE_MARGIN, TABLE_TOP_MARGIN, Tiling
from haarcli.scan.integral.tiling import create_recurrences

_integrate_upright_image = Kernel("scan.integral.kernels.tables.integrate_upright_image")
_integrate_lattice_image = Kernel("scan.integral.kernels.tables.integrate_lattice_image")


def compute_table(image: np.ndarray, lattice: int, is_squared: bool) -> np.ndarray:
    """Return the integral image of a contiguous, non-empty uint8 `image`, or that of its squares.

    The shape is (height + 1, width + 2), since the corner of a 45 degree rectangle may lie right of the
    image. The type is the first of int32, uint32 and int64 that holds the sum of a white image.
    """
    height, width = image.shape
    max_sum = image.size * 255 ** (1 + is_squared)
    tiling, recurrence = _plan_table(width, height, lattice)
    pitch = tiling.value.pitch
    values = allocate_aligned(
        tiling.value.buffer_rows * pitch, np.int32 if max_sum < 2**32 else np.int64, is_zeroed=False
    )
    values[: (TABLE_TOP_MARGIN + 1) * pitch] = 0
    ring = np.zeros(RING_ROWS * (pitch + MAX_LANES) + MAX_LANES, np.uint8)
    kernel = _integrate_upright_image if lattice == lattices.UPRIGHT else _integrate_lattice_image
    kernel(image, tiling, int(is_squared), ring, recurrence, values)
    table = values.reshape(-1, pitch)[TABLE_TOP_MARGIN:, LANES : LANES + width + 2]
    return table.view(np.uint32) if 2**31 <= max_sum < 2**32 else table


@lru_cache(maxsize=32)  # planning takes as long as integrating 100,000 pixels
def _plan_table(
    width: int, height: int, lattice: int
) -> tuple[PackedArguments[Tiling], PackedArguments[np.ndarray]]:
    """Return the layout and the recurrence. Column 0 follows a margin of one vector, so it is aligned."""
    pitch = ((width + TABLE_SIDE_MARGIN) // LANES + 2) * LANES
    tiling = Tiling(1, 1, 1, 1, width, height, pitch, pitch, TABLE_TOP_MARGIN + height + 1)
    recurrence = create_recurrences(tiling, lattice, TABLE_TOP_MARGIN * pitch + LANES)
    return PackedArguments(tiling), PackedArguments(np.array(recurrence, np.int32))
