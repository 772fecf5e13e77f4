"""The feature channels that ferns read, and how a window's cells move under rotation and mirroring.

A cell is 2x2 pixels of a pyramid level, with a value from 0 to 127 in each channel. A window's cells are
indexed by channel, then row, then column.
"""

import math

import numpy as np

CELL_SIDE = 2  # pixels

CONTRAST, GRADIENT_MAGNITUDE, LUMA, BROAD_CONTRAST, REDNESS, BLUENESS, FIRST_EDGE = range(7)
EDGE_CHANNEL_COUNT = 8  # the gradient to the right, then clockwise in steps of 45 degrees
LINE_CHANNEL_COUNT = 4  # each is the smoothed sum of two opposite edge channels
FIRST_LINE = FIRST_EDGE + EDGE_CHANNEL_COUNT
CHANNEL_COUNT = FIRST_LINE + LINE_CHANNEL_COUNT
# From an edge or line channel to the channel half-way to the next direction. Only rotated views read those.
INTERPOLATED_CHANNEL_OFFSET = CHANNEL_COUNT - FIRST_EDGE
DIRECTION_STEP = 22.5  # degrees between edge directions, including the interpolated channels
TIE_BREAK = 1e-6  # cells; exceeds rounding errors, so that ties resolve equally on every machine


def get_cell_coordinates(width: int, height: int) -> np.ndarray:
    """Return the channel, row and column of every cell of a `width` x `height` pixel window: (3, cells)."""
    return np.mgrid[:CHANNEL_COUNT, : height // CELL_SIDE, : width // CELL_SIDE].reshape(3, -1)


def _rotate_channels(channels: np.ndarray, sign: int, step_count: int) -> np.ndarray:
    """Multiply each channel's direction by `sign`, then rotate it clockwise by `step_count` steps."""
    is_edge = channels < FIRST_LINE
    first_channel = np.where(is_edge, FIRST_EDGE, FIRST_LINE)
    direction_count = 2 * np.where(is_edge, EDGE_CHANNEL_COUNT, LINE_CHANNEL_COUNT)
    direction = (2 * sign * (channels - first_channel) + step_count) % direction_count
    rotated = first_channel + direction // 2 + direction % 2 * INTERPOLATED_CHANNEL_OFFSET
    return np.where(channels < FIRST_EDGE, channels, rotated)


def compute_rotated_cells(width: int, height: int, angle: float) -> np.ndarray:
    """Return each cell's position in a rotated object: (cells, 3) rows of channel, and x, y from the centre.

    This is Barczak's method on channels. An edge is measured by its equivalent among 16 directions, of which
    the eight interpolated ones are each a pair of an upright and a tilted edge. No window is enlarged.
    """
    channels, y, x = get_cell_coordinates(width, height)
    positions = x + 0.5 - width / CELL_SIDE / 2 + 1j * (y + 0.5 - height / CELL_SIDE / 2)
    positions = positions * np.exp(-1j * math.radians(angle)) + TIE_BREAK * (1 + 1j)
    channels = _rotate_channels(channels, 1, round(-angle / DIRECTION_STEP))
    return np.column_stack([channels, np.floor(positions.real), np.floor(positions.imag)]).astype(np.int32)


def compute_mirrored_channels(channels: np.ndarray) -> np.ndarray:
    """Return, for each of `channels`, the channel that has its values after a horizontal flip."""
    return _rotate_channels(channels, -1, round(180 / DIRECTION_STEP))


def compute_mirrored_cells(width: int, height: int) -> np.ndarray:
    """Return, for each cell, the index of the cell that has its value after a horizontal flip."""
    channels, y, x = get_cell_coordinates(width, height)
    column_count, row_count = width // CELL_SIDE, height // CELL_SIDE
    return (compute_mirrored_channels(channels) * row_count + y) * column_count + column_count - 1 - x
