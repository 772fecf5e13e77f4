"""The LBP codes of training windows, and the gain of each feature's codes."""

from numba import types

from haarcli.jit import LANES
from haarcli.jit.arrays import Bytes, Floats, Int32s, Int64s, Vector
from haarcli.jit.compiler import inline, jit
from haarcli.jit.simd import (
    broadcast_scalar,
    convert_lanes,
    load_vector,
    reduce_add,
    select_lanes,
    store_vector,
)

CODE_COUNT = 256  # a code has a bit for each of the 8 outer cells
WEIGHT_EPSILON = 1e-12  # avoids division by the zero weight of an empty side


@inline
def _integrate_patches(
    patches: Bytes, first: int, count: int, width: int, height: int, integral: Int32s
) -> None:
    """Write the integral image of patch `first + lane` to each lane. The last patch repeats as padding."""
    for y in range(height):
        row_offset, row_sums = ((y + 1) * (width + 1) + 1) * LANES, broadcast_scalar(types.int32, 0)
        for lane in range(LANES):
            start = (min(first + lane, count - 1) * height + y) * width
            for x in range(width):
                integral[row_offset + x * LANES + lane] = patches[start + x]
        for offset in range(row_offset, row_offset + width * LANES, LANES):
            row_sums += load_vector(integral, offset)
            store_vector(integral, offset, row_sums + load_vector(integral, offset - (width + 1) * LANES))


@inline
def _load_column_sums(integral: Int32s, offset: int, dx: int) -> tuple[Vector, Vector, Vector]:
    """Return the pixel sums of three adjacent cell columns, above the row of `offset`."""
    a, b = load_vector(integral, offset), load_vector(integral, offset + dx)
    c, d = load_vector(integral, offset + 2 * dx), load_vector(integral, offset + 3 * dx)
    return b - a, c - b, d - c


@jit
def compute_codes(
    patches: Bytes,
    count: int,
    width: int,
    height: int,
    cells: Int64s,
    first: int,
    end: int,
    integral: Int32s,
    codes: Bytes,
    stride: int,
) -> int:
    """Write OpenCV's LBP code of the features `first:end` on every patch, padded to a multiple of LANES.

    In: `patches` (count, height, width), `cells` (features, 4). Out: `codes` (features, stride).
    Scratch: `integral` (height + 1, width + 1, LANES), initially zero.
    """
    pitch = (width + 1) * LANES
    for patch in range(0, count, LANES):
        _integrate_patches(patches, patch, count, width, height, integral)
        for feature in range(first, end):
            corner = cells[4 * feature] * LANES + cells[4 * feature + 1] * pitch
            dx, dy = cells[4 * feature + 2] * LANES, cells[4 * feature + 3] * pitch
            a = _load_column_sums(integral, corner, dx)
            b = _load_column_sums(integral, corner + dy, dx)
            c = _load_column_sums(integral, corner + 2 * dy, dx)
            d = _load_column_sums(integral, corner + 3 * dy, dx)
            centre = c[1] - b[1]
            code = (  # clockwise from the top-left cell
                select_lanes(b[0] - a[0] >= centre, 128, 0)
                | select_lanes(b[1] - a[1] >= centre, 64, 0)
                | select_lanes(b[2] - a[2] >= centre, 32, 0)
                | select_lanes(c[2] - b[2] >= centre, 16, 0)
                | select_lanes(d[2] - c[2] >= centre, 8, 0)
                | select_lanes(d[1] - c[1] >= centre, 4, 0)
                | select_lanes(d[0] - c[0] >= centre, 2, 0)
                | select_lanes(c[0] - b[0] >= centre, 1, 0)
            )
            store_vector(codes, feature * stride + patch, convert_lanes(types.uint8, code))
    return 0


@jit
def estimate_gains(
    codes: Bytes,
    stride: int,
    first: int,
    end: int,
    indices: Int64s,
    weights: Floats,
    positive_count: int,
    count: int,
    histogram: Floats,
    gains: Floats,
) -> int:
    """Write the squared-error gain of the features `first:end`, if each code predicts its majority class.

    In: `codes` (features, stride); the windows' `indices` and `weights` (count,), positives first.
    Out: `gains` (features,). Scratch: `histogram` (2, CODE_COUNT).
    """
    for feature in range(first, end):
        row, zeros = feature * stride, broadcast_scalar(types.float32, 0)
        for offset in range(0, 2 * CODE_COUNT, LANES):
            store_vector(histogram, offset, zeros)
        for sample in range(positive_count):
            histogram[codes[row + indices[sample]]] += weights[sample]
        for sample in range(positive_count, count):
            histogram[CODE_COUNT + codes[row + indices[sample]]] += weights[sample]
        left_sum = left_weight = right_sum = right_weight = zeros
        for code in range(0, CODE_COUNT, LANES):
            positives, negatives = load_vector(histogram, code), load_vector(histogram, CODE_COUNT + code)
            label_sum, weight, goes_left = positives - negatives, positives + negatives, positives < negatives
            left_sum += select_lanes(goes_left, label_sum, 0)
            left_weight += select_lanes(goes_left, weight, 0)
            right_sum += select_lanes(goes_left, 0, label_sum)
            right_weight += select_lanes(goes_left, 0, weight)
        gains[feature] = reduce_add(left_sum) ** 2 / (reduce_add(left_weight) + WEIGHT_EPSILON)
        gains[feature] += reduce_add(right_sum) ** 2 / (reduce_add(right_weight) + WEIGHT_EPSILON)
    return 0
