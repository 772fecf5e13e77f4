"""Compute Haar feature values of patches, 16 patches per vector, with the scan's arithmetic."""

import math

from numba import types

from haarcli.jit import LANES
from haarcli.jit.arrays import Bytes, Floats, Int32s, Int64s, Vector
from haarcli.jit.compiler import inline, jit, offset_pointer
from haarcli.jit.simd import (
    bitcast_lanes,
    broadcast_scalar,
    convert_lanes,
    disable_unrolling,
    load_two_offsets,
    load_vector,
    select_lanes,
    store_vector,
    transpose_block,
)
from haarcli.scan.integral.kernels.features import compute_haar_value
from haarcli.scan.integral.kernels.integrals import (
    compute_norms,
    get_ring_offset,
    integrate_row,
    sum_norm_rect,
)
from haarcli.scan.integral.layout import FEATURE_SIZE, PatchBatchScratch, Tiling


@inline
def _transpose_row(patches: Bytes, tiling: Tiling, batch: PatchBatchScratch, y: int, column: int) -> None:
    """Copy row `y` of 16 patches into the ring buffer, with one phase per pixel column."""
    width, row = tiling.window_width, get_ring_offset(tiling, y) + column
    for x in range(width):
        disable_unrolling()
        if x % 64 == 0:
            transpose_block(patches, batch.starts, y * width + x, batch.words, 0)
        values = load_vector(batch.words, x % 64 // 4 * LANES) >> x % 4 * 8 & 0xFF
        store_vector(batch.tile.ring, row + x * tiling.phase_size, convert_lanes(types.uint16, values))


@jit
def integrate_patches(
    patches: Bytes, indices: Int64s, first: int, count: int, tiling: Tiling, batch: PatchBatchScratch
) -> int:
    """Compute the integral images and norms of the patches `indices[first:first + count]`.

    In: `patches` (n, height, width), followed by 64 bytes of padding. Out: `batch`.
    """
    size = tiling.window_width * tiling.window_height
    vector_count = (count + LANES - 1) // LANES
    for y in range(tiling.window_height + 1):
        for vector in range(vector_count if y < tiling.window_height else 0):
            for lane in range(LANES):
                batch.starts[lane] = indices[first + min(vector * LANES + lane, count - 1)] * size
            _transpose_row(patches, tiling, batch, y, vector * LANES)
        integrate_row(tiling, batch.tile, y + 1, count)
    for column in range(0, count, LANES):
        sums = offset_pointer(batch.tile.sums.values, column)
        squares = offset_pointer(batch.tile.squares.values, column)
        inverse_norm = broadcast_scalar(types.float32, 1)
        if batch.norm_area:
            square_sums, pixel_sums = sum_norm_rect(sums, squares, batch.norm, 0, 8)
            inverse_norm = compute_norms(square_sums, pixel_sums, batch.norm_area)[1]
        store_vector(batch.inverse_norm, column, inverse_norm)
    return 0


@inline
def evaluate_feature_on_batch(
    batch: PatchBatchScratch, features: Int32s, feature: int, count: int, values: Floats
) -> tuple[Vector, Vector]:
    """Write a feature's `values` on `count` patches. Returns the lanes' sums and sums of squares.

    `features` come from `IntegralImageBatch.compile_features`. The training kernels call this function.
    """
    row = feature * FEATURE_SIZE
    form, k = load_two_offsets(features, row)
    total = squares = broadcast_scalar(types.float32, 0)
    for column in range(0, count, LANES):
        disable_unrolling()
        integrals = offset_pointer(batch.tile.sums.values, column)
        value = compute_haar_value(integrals, features, form, k, row + 2) * load_vector(
            batch.inverse_norm, column
        )
        store_vector(values, column, value)
        total, squares = total + value, squares + value * value
    return total, squares


@inline
def _evaluate_record(batch: PatchBatchScratch, features: Int32s, row: int) -> Vector:
    form, k = load_two_offsets(features, row)
    return compute_haar_value(batch.tile.sums.values, features, form, k, row + 2)


@jit
def compute_feature_values(
    patches: Bytes,
    indices: Int64s,
    first: int,
    end: int,
    tiling: Tiling,
    batch: PatchBatchScratch,
    features: Int32s,
    feature_count: int,
    feature_size: int,
    values: Floats,
    stride: int,
) -> int:
    """Write `values[:, first:end]`, in full vectors.

    In: `patches` as for `integrate_patches`, `indices` (n,), `features` (feature_count, feature_size).
    Out: `values` (feature_count, stride). Scratch: `batch`.
    """
    for start in range(first, end, LANES):
        integrate_patches(patches, indices, start, min(LANES, end - start), tiling, batch)
        inverse_norm = load_vector(batch.inverse_norm, 0)
        for feature in range(feature_count):
            value = _evaluate_record(batch, features, feature * feature_size)
            store_vector(values, feature * stride + start, value * inverse_norm)
    return 0


@jit
def write_feature_values(
    patches: Bytes,
    indices: Int64s,
    count: int,
    tiling: Tiling,
    batch: PatchBatchScratch,
    features: Int32s,
    feature_count: int,
    feature_size: int,
    scale: float,
    block: Int32s,
    values: Int32s,
    stride: int,
) -> int:
    """Like `compute_feature_values`, but write a row for each of `count` patches, multiplied by `scale`.

    A patch without contrast gets zeros. Out: `values` (count, stride), the bits of float32. No column from
    `feature_count` on is written. Scratch: `block` (16, 16).
    """
    for start in range(0, count, LANES):
        patch_count = min(LANES, count - start)
        integrate_patches(patches, indices, start, patch_count, tiling, batch)
        inverse_norm = load_vector(batch.inverse_norm, 0)
        factors = select_lanes(inverse_norm < math.inf, inverse_norm * scale, 0)
        for lane in range(LANES):
            batch.starts[lane] = lane * LANES
        for first in range(0, feature_count, LANES):
            column_count = min(LANES, feature_count - first)
            for column in range(column_count):
                disable_unrolling()
                value = _evaluate_record(batch, features, (first + column) * feature_size)
                store_vector(block, column * LANES, bitcast_lanes(types.int32, value * factors))
            transpose_block(block, batch.starts, 0, batch.words, 0)
            for patch in range(patch_count):
                disable_unrolling()
                target = (start + patch) * stride + first
                if column_count == LANES:
                    store_vector(values, target, load_vector(batch.words, patch * LANES))
                else:
                    for column in range(column_count):
                        values[target + column] = batch.words[patch * LANES + column]
    return 0
