"""Greedy selection of a fern's tests by population counts. Each bit is a window resampled by weight."""

import numpy as np
from numba import types

from haarcli.jit import LANES
from haarcli.jit.arrays import Int32s, Int64s, Vector
from haarcli.jit.compiler import inline, jit, offset_pointer
from haarcli.jit.simd import (
    broadcast_scalar,
    convert_lanes,
    count_lane_bits,
    count_set_bits,
    count_trailing_zeros,
    load_vector,
    pack_mask_bits,
    reduce_max,
    store_vector,
)

L2_REGULARISATION = 4.0  # windows, added to each leaf's size so that a tiny pure leaf has a low gain


@inline
def _count_true_results(
    results: Int32s, results_offset: int, masks: Int32s, mask_offset: int, word_count: int
) -> Vector:
    """For each of LANES tests, count the windows of a leaf on which the test is true."""
    counts = broadcast_scalar(types.int32, 0)
    for word in range(word_count):
        bits = load_vector(results, results_offset + word * LANES) & masks[mask_offset + word]
        counts += count_lane_bits(bits)
    return counts


@inline
def _update_true_counts(
    results: Int32s, leaf_masks: Int32s, word_count: int, leaf_count: int, true_counts: Int32s
) -> None:
    """Count the true results of LANES tests in each class of each leaf, given those in the leaves' parents.

    Only the second child of a parent is counted. The first keeps the parent's index, and the remainder.
    """
    half, parent_count = word_count // 2, leaf_count // 2
    for index in range(2 * parent_count, 2 * leaf_count):
        counts = _count_true_results(results, (index & 1) * half * LANES, leaf_masks, index * half, half)
        store_vector(true_counts, index * LANES, counts)
        if parent_count:
            parent = (index - 2 * parent_count) * LANES
            store_vector(true_counts, parent, load_vector(true_counts, parent) - counts)


@inline
def _compute_leaf_gain(positives: Vector, negatives: Vector) -> Vector:
    return (positives - negatives) * (positives - negatives) / (positives + negatives + L2_REGULARISATION)


@jit
def select_fern_tests(
    results: Int32s,
    test_count: int,
    word_count: int,
    depth: int,
    leaf_masks: Int32s,
    class_counts: Int64s,
    true_counts: Int32s,
    selected: Int64s,
) -> int:
    """At each depth, select the test with the largest reduction of squared error, summed over the leaves.

    A bit set has `word_count` int32, with the positives in its first half. The classes have equal weight.

    In: `results` (test_count / LANES, word_count, LANES), the bit set of the windows on which a test is true.
    In and out: `leaf_masks` (2**depth, word_count), the bit set of each leaf; row 0 is the input.
    Out: `selected` (depth,), test indices. Scratch: `class_counts` (2**depth,), and `true_counts`
    (test_count / LANES, 2**depth, LANES).
    """
    half, negative_weight = word_count // 2, np.float32(1)
    for level in range(depth):
        leaf_count = 1 << level
        for index in range(2 * leaf_count):
            class_counts[index] = 0
            for word in range(index * half, (index + 1) * half):
                class_counts[index] += count_set_bits(leaf_masks[word] & 0xFFFFFFFF)
        if not level:
            negative_weight = np.float32(class_counts[0] / max(class_counts[1], 1))
        best_gain = np.float32(-1)
        for test in range(0, test_count, LANES):
            gains, counts = broadcast_scalar(types.float32, 0), offset_pointer(true_counts, test << depth)
            test_results = offset_pointer(results, test * word_count)
            _update_true_counts(test_results, leaf_masks, word_count, leaf_count, counts)
            for leaf in range(leaf_count):
                positives = convert_lanes(types.float32, load_vector(counts, 2 * leaf * LANES))
                negatives = convert_lanes(types.float32, load_vector(counts, (2 * leaf + 1) * LANES))
                other_positives = positives * -1 + class_counts[2 * leaf]
                other_negatives = negatives * -1 + class_counts[2 * leaf + 1]
                true_gain = _compute_leaf_gain(positives, negatives * negative_weight)
                gains += true_gain + _compute_leaf_gain(other_positives, other_negatives * negative_weight)
            if reduce_max(gains) > best_gain:
                best_gain = reduce_max(gains)
                selected[level] = test + count_trailing_zeros(pack_mask_bits(gains >= best_gain))
        offset = selected[level] // LANES * LANES * word_count + selected[level] % LANES
        for leaf in range(leaf_count):
            for word in range(word_count):
                true_bits = leaf_masks[leaf * word_count + word] & results[offset + word * LANES]
                leaf_masks[(leaf_count + leaf) * word_count + word] = true_bits
                leaf_masks[leaf * word_count + word] ^= true_bits
    return 0
