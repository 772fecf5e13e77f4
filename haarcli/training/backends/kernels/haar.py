"""The gain of a threshold on a Haar feature: estimated on a resample, and fitted on all windows.

Labels are 1 and -1. A side of a split reduces the squared error by `label_sum**2 / weight`, where `label_sum`
is the weighted sum of its labels.
"""

import math

from numba import types

from haarcli.jit import LANES
from haarcli.jit.arrays import Doubles, Floats, Int32s, Vector
from haarcli.jit.compiler import inline, jit
from haarcli.jit.simd import (
    broadcast_scalar,
    convert_lanes,
    count_trailing_zeros,
    disable_unrolling,
    load_vector,
    make_lane_indices,
    pack_mask_bits,
    reduce_add,
    reduce_max,
    select_lanes,
)
from haarcli.scan.integral.kernels.patches import PatchBatchScratch, evaluate_feature_on_batch

THRESHOLD_COUNT = 7  # evaluated together: each nibble of an int32 counts the values below a threshold
MAX_NIBBLE = 15  # vectors that can be counted before a nibble overflows
NIBBLE_ONES = 0x11111111
EVEN_NIBBLE_MASK = 0x0F0F0F0F  # leaves a byte for each count, in which the sum of 16 lanes fits
THRESHOLD_SPACING = (
    0.42  # standard deviations; the first pass covers the central 80% of a normal distribution
)
REFINEMENT_FACTOR = 3  # divides the spacing in each pass; the new thresholds span the best one's neighbours
MIN_VARIANCE = 1e-14  # avoids a spacing of zero for a constant feature
MIN_VALUE_RANGE = 1e-12  # avoids a bin width of zero for a constant feature
WEIGHT_EPSILON = 1e-4  # of the total weight; avoids division by zero for an empty side, despite rounding
TIE_BREAK_WEIGHT = 1e-6  # on the squared error; small, so that it only orders splits of equal weighted error


@inline
def _count_below_thresholds(values: Floats, first: int, end: int, origin: float, scale: float) -> Vector:
    """In lane `j`, count the `values[first:end]` below `origin + (j + 1) / scale`."""
    lanes, counts = make_lane_indices(), broadcast_scalar(types.int32, 0)
    for start in range(first, end, MAX_NIBBLE * LANES):
        nibbles = broadcast_scalar(types.int32, 0)
        for column in range(start, min(start + MAX_NIBBLE * LANES, end), LANES):
            disable_unrolling()
            bins = (load_vector(values, column) - origin) * scale
            bins = select_lanes(bins < THRESHOLD_COUNT, select_lanes(bins >= 0, bins, 0), THRESHOLD_COUNT)
            nibbles += broadcast_scalar(types.int32, NIBBLE_ONES) << (convert_lanes(types.int32, bins) << 2)
        even, odd = reduce_add(nibbles & EVEN_NIBBLE_MASK), reduce_add(nibbles >> 4 & EVEN_NIBBLE_MASK)
        counts += select_lanes(lanes & 1 < 1, even, odd) >> ((lanes & 6) << 2) & 0xFF
    return convert_lanes(types.float32, counts)


@jit
def estimate_gains(
    batch: PatchBatchScratch,
    positive_count: int,
    count: int,
    positive_fraction: float,
    records: Int32s,
    first: int,
    end: int,
    step: int,
    pass_count: int,
    values: Floats,
    gains: Floats,
) -> int:
    """Estimate the gain of the features `first:end:step` on a `batch` of `count` windows, positives first.

    The positives have `positive_fraction` of the weight, and the windows of a class have equal weights.
    Each of `pass_count` passes evaluates a finer grid of thresholds around the best threshold so far.

    In: `records` (features, FEATURE_SIZE). Out: `gains` (features,). Scratch: `values` (count,).
    """
    positive_weight = positive_fraction / positive_count
    negative_weight = (1 - positive_fraction) / (count - positive_count)
    label_sum = 2 * positive_fraction - 1
    for feature in range(first, end, step):
        sums, squares = evaluate_feature_on_batch(batch, records, feature, count, values)
        centre = reduce_add(sums) / count
        variance = max(reduce_add(squares) / count - centre * centre, MIN_VARIANCE)
        spacing = THRESHOLD_SPACING * math.sqrt(variance)
        for _ in range(pass_count):
            origin, scale = centre - (THRESHOLD_COUNT + 1) / 2 * spacing, 1 / spacing
            positives = _count_below_thresholds(values, 0, positive_count, origin, scale) * positive_weight
            negatives = (
                _count_below_thresholds(values, positive_count, count, origin, scale) * negative_weight
            )
            left_sum, left_weight = positives - negatives, positives + negatives
            right_sum = left_sum - label_sum  # negated, which its square cancels
            right_weight = broadcast_scalar(types.float32, 1 + WEIGHT_EPSILON) - left_weight
            gain = left_sum * left_sum / (left_weight + WEIGHT_EPSILON) + right_sum * right_sum / right_weight
            gains[feature] = reduce_max(gain)
            centre = origin + (count_trailing_zeros(pack_mask_bits(gain >= gains[feature])) + 1) * spacing
            spacing /= REFINEMENT_FACTOR
    return 0


@inline
def _compute_split_gain(
    left_sum: float, left_weight: float, right_sum: float, right_weight: float, minimises_error: int
) -> float:
    squared_gain = left_sum * left_sum / left_weight + right_sum * right_sum / right_weight
    if minimises_error:
        return abs(left_sum) + abs(right_sum) + TIE_BREAK_WEIGHT * squared_gain
    return squared_gain


@jit
def fit_thresholds(
    values: Floats,
    stride: int,
    first: int,
    end: int,
    weights: Doubles,
    positive_count: int,
    count: int,
    minimises_error: int,
    bin_count: int,
    histogram: Doubles,
    gains: Doubles,
    thresholds: Doubles,
) -> int:
    """Find the best threshold for the features `first:end`, among the edges of `bin_count` equal bins.

    The criterion is the weighted error if `minimises_error`, and otherwise the squared error.

    In: `values` (features, stride), padded to a multiple of LANES; `weights` (count,), positives first.
    Out: `gains`, `thresholds` (features,). Scratch: `histogram` (bin_count, 2).
    """
    for feature in range(first, end):
        row = feature * stride
        minima = maxima = load_vector(values, row)
        for column in range(row, row + count, LANES):
            value = load_vector(values, column)
            minima = select_lanes(value < minima, value, minima)
            maxima = select_lanes(maxima < value, value, maxima)
        minimum = -reduce_max(minima * -1)
        scale = types.float32((bin_count - 0.5) / max(reduce_max(maxima) - minimum, MIN_VALUE_RANGE))
        for offset in range(2 * bin_count):
            histogram[offset] = 0
        for index in range(positive_count):
            histogram[2 * int((values[row + index] - minimum) * scale)] += weights[index]
        for index in range(positive_count, count):
            histogram[2 * int((values[row + index] - minimum) * scale) + 1] += weights[index]
        label_sum = total_weight = 0.0
        for offset in range(0, 2 * bin_count, 2):
            label_sum += histogram[offset] - histogram[offset + 1]
            total_weight += histogram[offset] + histogram[offset + 1]
        best_gain, best_edge, left_sum, left_weight = 0.0, 0, 0.0, 0.0
        for offset in range(0, 2 * bin_count - 2, 2):
            left_sum += histogram[offset] - histogram[offset + 1]
            left_weight += histogram[offset] + histogram[offset + 1]
            if 0 < left_weight < total_weight:
                right_sum, right_weight = label_sum - left_sum, total_weight - left_weight
                gain = _compute_split_gain(left_sum, left_weight, right_sum, right_weight, minimises_error)
                if gain > best_gain:
                    best_gain, best_edge = gain, offset // 2 + 1
        gains[feature], thresholds[feature] = best_gain, minimum + best_edge / scale
    return 0
