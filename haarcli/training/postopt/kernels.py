"""The inner loops of post-optimisation."""

import math

from numba import types

from haarcli.jit import LANES
from haarcli.jit.arrays import Bytes, Doubles, Floats, Int32s
from haarcli.jit.compiler import jit, offset_pointer
from haarcli.jit.simd import broadcast_scalar, convert_lanes, load_vector, reduce_add, store_vector


@jit
def replay_adaboost(
    errors: Bytes,
    count: int,
    first: int,
    end: int,
    min_error: float,
    weights: Floats,
    margins: Floats,
    alphas: Doubles,
) -> int:
    """Run the Discrete AdaBoost rounds `first:end` with fixed trees, and write each round's alpha.

    `errors[tree, window]` is 1 for a misclassification, and otherwise 0. `count` is a multiple of LANES;
    padding windows have a weight of 0.

    In: `errors` (trees, count). In and out: `weights`, `margins` (count,). Out: `alphas` (trees,).
    """
    for tree in range(first, end):
        row = tree * count
        error_sums = weight_sums = broadcast_scalar(types.float32, 0)
        for column in range(0, count, LANES):
            weight = load_vector(weights, column)
            error_sums += weight * convert_lanes(types.float32, load_vector(errors, row + column))
            weight_sums += weight
        total_weight = types.float64(reduce_add(weight_sums))
        error = min(max(reduce_add(error_sums) / total_weight, min_error), 1 - min_error)
        alpha = math.log((1 - error) / error)
        alphas[tree] = alpha
        correct_factor, error_factor = 0.5 / (total_weight * (1 - error)), 0.5 / (total_weight * error)
        for column in range(0, count, LANES):
            is_error = convert_lanes(types.float32, load_vector(errors, row + column))
            factors = is_error * (error_factor - correct_factor) + correct_factor
            store_vector(weights, column, load_vector(weights, column) * factors)
            store_vector(margins, column, load_vector(margins, column) + (is_error * (-2 * alpha) + alpha))
    return 0


@jit
def sum_leaf_values(
    leaf_indices: Int32s, window_count: int, classifier_count: int, leaf_values: Floats, sums: Floats
) -> int:
    """Write `leaf_values[leaf_indices].sum(axis=1)` to `sums`.

    In: `leaf_indices` (window_count, classifier_count), `leaf_values` (leaves,). Out: `sums` (window_count,).
    """
    for window in range(window_count):
        row, even_sum, odd_sum = offset_pointer(leaf_indices, window * classifier_count), 0.0, 0.0
        for column in range(0, classifier_count - 1, 2):  # two accumulators hide the latency of addition
            even_sum += leaf_values[row[column]]
            odd_sum += leaf_values[row[column + 1]]
        remainder = leaf_values[row[classifier_count - 1]] if classifier_count % 2 else 0.0
        sums[window] = even_sum + odd_sum + remainder
    return 0


@jit
def accumulate_by_leaf(
    leaf_indices: Int32s, window_count: int, classifier_count: int, amounts: Floats, totals: Floats
) -> int:
    """Add each window's amount to the total of every leaf that the window reaches.

    In: `leaf_indices` (window_count, classifier_count), `amounts` (window_count,).
    In and out: `totals` (leaves,).
    """
    for window in range(window_count):
        row, amount = offset_pointer(leaf_indices, window * classifier_count), amounts[window]
        if amount:
            for column in range(classifier_count):
                totals[row[column]] += amount
    return 0
