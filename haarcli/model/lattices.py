"""Lattices: the orientations of an integral image, on which a rectangle's pixel sum takes four look-ups.

A lattice has perpendicular steps `a = (ax, ay)` and `b = (-ay, ax)`, with y pointing down. Its
integral image obeys `I(p) = I(p-a) + I(p-b) - I(p-a-b) + cell(p)`, where `cell(p)` sums a few pixels
at fixed offsets from `p`. The rectangle `(lattice, x, y, m, n)` contains the cells at
`(x, y) + i*a + j*b` for `1 <= i <= m` and `1 <= j <= n`.
"""

import numpy as np

# Lattice indices, as files store them. Angles are clockwise on screen.
UPRIGHT = 0
TILTED = 1  # 45 degrees; OpenCV's, with a cell two pixels tall
SHALLOW = 2  # 26.565 degrees
STEEP = 3  # 63.435 degrees
TILTED_WIDE = 4  # 45 degrees, with a cell two pixels wide: TILTED after a 90 degree rotation

STEPS = np.array([(1, 0), (1, 1), (2, 1), (1, 2), (1, 1)])  # (ax, ay) in pixels, by lattice
CELLS = (  # the (dx, dy) offsets of a cell's pixels, by lattice
    ((-1, -1),),
    ((-1, -1), (-1, -2)),
    ((-1, -2), (-2, -2), (0, -2), (-1, -3), (-1, -1)),
    ((0, -2), (-1, -2), (1, -2), (0, -3), (0, -1)),
    ((-1, -2), (0, -2)),
)
CELL_SIZES = np.array([len(cell) for cell in CELLS])  # pixels
CORNER_SIGNS = np.array([1, 1, -1, -1])  # in the order of `compute_corners`


def get_inner_rect(width: int, height: int) -> np.ndarray:
    """Return an upright window without its one-pixel border. Its contrast normalises the features."""
    return np.array([UPRIGHT, 1, 1, width - 2, height - 2], np.int32)


def compute_corners(rects: np.ndarray) -> np.ndarray:
    """Convert (..., 5) rectangles to (..., 4, 2) look-up points, to be summed with `CORNER_SIGNS`."""
    rects = rects.astype(np.int64)
    origin, step = rects[..., 1:3], STEPS[rects[..., 0]]
    side_a, side_b = step * rects[..., 3:4], step[..., ::-1] * (-1, 1) * rects[..., 4:5]
    return np.stack([origin, origin + side_a + side_b, origin + side_a, origin + side_b], axis=-2)


def count_pixels(rects: np.ndarray) -> np.ndarray:
    """Return the exact number of pixels that each rectangle sums."""
    return CELL_SIZES[rects[..., 0]] * rects[..., 3] * rects[..., 4]


def fits_window(rects: np.ndarray, width: int, height: int) -> np.ndarray:
    """Return whether each rectangle's pixels lie in the window. No side may be negative.

    A 45 degree cell lies half a pixel left of its corners (above them, if wide), so its last
    corner may lie one pixel outside the window.
    """
    lattice, x, y, m, n = (rects[..., column].astype(np.int64) for column in range(5))
    ax, ay = STEPS[:, 0][lattice], STEPS[:, 1][lattice]
    inside_x = (x - n * ay >= 0) & (x + m * ax <= width + (lattice == TILTED))
    return inside_x & (y >= 0) & (y + m * ay + n * ax <= height + (lattice == TILTED_WIDE))
