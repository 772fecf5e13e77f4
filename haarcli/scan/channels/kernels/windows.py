"""Evaluate extracted windows in blocks of 64, where each cell is one vector, as it is in a tile."""

from typing import Any

from numba import types

from haarcli.jit import BYTE_LANES, LANES
from haarcli.jit.arrays import Bytes, Int16s, Int32s, Int64s
from haarcli.jit.compiler import inline, jit, offset_pointer
from haarcli.jit.simd import (
    SEGMENT_SIZE,
    bitcast_lanes,
    disable_unrolling,
    make_vector_loader,
    pack_mask_bits,
    store_vector,
    transpose_bytes,
)
from haarcli.scan.channels import layout
from haarcli.scan.channels.kernels.ferns import create_fern_functions, evaluate_block, look_up_leaves
from haarcli.scan.channels.layout import FernProgram, WindowBlocks

_is_below, _compute_leaves, _ = create_fern_functions(BYTE_LANES)


@jit
def _transpose_windows(source: WindowBlocks, index: int, lane_count: int, block: Bytes) -> int:
    """Fill `block`, after its zero vector, with at least `lane_count` windows of the block `index`."""
    for lane in range(BYTE_LANES):
        disable_unrolling()
        source.starts[lane] = source.indices[index * BYTE_LANES + lane] * source.size
    for cell in range(0, source.size, SEGMENT_SIZE):
        for lane in range(0, lane_count, 2 * SEGMENT_SIZE):
            disable_unrolling()
            target = offset_pointer(block, (1 + cell) * BYTE_LANES + lane)
            transpose_bytes(source.windows, offset_pointer(source.starts, lane), cell, target, BYTE_LANES)
    return 0


@jit
def transpose_blocks(source: WindowBlocks, first: int, end: int, blocks: Bytes) -> int:
    """Fill `blocks[first:end]`, each (size + 1, 64)."""
    for index in range(first, end):
        _transpose_windows(
            source, index, BYTE_LANES, offset_pointer(blocks, index * (source.size + 1) * BYTE_LANES)
        )
    return 0


@jit
def score_blocks(
    source: WindowBlocks, first: int, end: int, program: FernProgram, sums: Int16s, alive: Int64s
) -> int:
    """Evaluate the blocks `first:end`. Out: `sums` (blocks, 64), and `alive`, with one bit per window."""
    for index in range(first, end):
        _transpose_windows(source, index, BYTE_LANES, source.block)
        alive[index] = evaluate_block(
            program, program.cascades, source.block, -1, 0, offset_pointer(sums, index * BYTE_LANES)
        )
    return 0


@jit
def compute_leaf_indices(
    blocks: Bytes, size: int, count: int, ferns: Int32s, fern_count: int, leaves: Bytes
) -> int:
    """Write `leaves[fern, window]` for `count` blocks of `size` cells."""
    for block in range(count):
        cells = offset_pointer(blocks, block * (size + 1) * BYTE_LANES)
        for index in range(fern_count):
            codes = _compute_leaves(cells, ferns, index * layout.FERN_TESTS_SIZE)
            store_vector(leaves, (index * count + block) * BYTE_LANES, codes)
    return 0


def _create_batch_summer(lane_count: int) -> Any:
    compute_leaves = create_fern_functions(lane_count)[1]
    load_leaves, load_totals = make_vector_loader(lane_count), make_vector_loader(lane_count // 2)

    @inline
    def store_leaves(source: WindowBlocks, ferns: Int32s, fern_count: int) -> None:
        for fern in range(fern_count):
            disable_unrolling()
            leaves = compute_leaves(source.block, ferns, fern * layout.FERN_TESTS_SIZE)
            store_vector(source.leaves, fern * lane_count, leaves)

    @inline
    def sum_output(source: WindowBlocks, tables: Int32s, fern_count: int) -> None:
        """Write an output's sums over `source.leaves` to `source.totals`: even lanes, then odd ones."""
        pair_sums = odd_sums = load_totals(source.totals, 0) & 0
        for fern in range(fern_count):
            disable_unrolling()
            leaves = load_leaves(source.leaves, fern * lane_count)
            values = look_up_leaves(tables, fern * layout.LEAF_TABLE_SIZE, leaves & 15, leaves >= 16)
            pairs = bitcast_lanes(types.uint16, values)
            pair_sums, odd_sums = pair_sums + pairs, odd_sums + (pairs >> 8)
        store_vector(source.totals, 0, pair_sums - (odd_sums << 8))
        store_vector(source.totals, BYTE_LANES // 2, odd_sums)

    return store_leaves, sum_output


_store_block_leaves, _sum_block_output = _create_batch_summer(BYTE_LANES)
_store_half_leaves, _sum_half_output = _create_batch_summer(BYTE_LANES // 2)


@jit
def sum_leaf_vectors(
    source: WindowBlocks,
    first: int,
    end: int,
    ferns: Int32s,
    fern_count: int,
    leaf_values: Int32s,
    width: int,
    count: int,
    sums: Int32s,
) -> int:
    """Add the leaf values of the blocks `first:end` to `sums` (count, width).

    `leaf_values` is (width, fern_count, LEAF_TABLE_SIZE), and each of its bytes is a value plus LEAF_BIAS.
    """
    for index in range(first, end):
        lane_count = min(BYTE_LANES, count - index * BYTE_LANES)
        is_half = lane_count <= BYTE_LANES // 2
        _transpose_windows(source, index, lane_count, source.block)
        for start in range(0, fern_count, layout.FERN_BATCH_SIZE):
            batch_size = min(layout.FERN_BATCH_SIZE, fern_count - start)
            batch = offset_pointer(ferns, start * layout.FERN_TESTS_SIZE)
            if is_half:
                _store_half_leaves(source, batch, batch_size)
            else:
                _store_block_leaves(source, batch, batch_size)
            for output in range(width):
                tables = offset_pointer(leaf_values, (output * fern_count + start) * layout.LEAF_TABLE_SIZE)
                if is_half:
                    _sum_half_output(source, tables, batch_size)
                else:
                    _sum_block_output(source, tables, batch_size)
                for lane in range(lane_count):
                    disable_unrolling()
                    total = source.totals[(lane & 1) * BYTE_LANES // 2 + (lane >> 1)]
                    row = (index * BYTE_LANES + lane) * width
                    sums[row + output] += total - layout.LEAF_BIAS * batch_size
    return 0


@jit
def evaluate_tests(
    source: WindowBlocks,
    first: int,
    end: int,
    tests: Int32s,
    test_count: int,
    word_count: int,
    results: Int32s,
) -> int:
    """Write test results as the bits of `results[test // 16, window // 32, test % 16]`.

    `word_count` is the length of the second axis.
    """
    for index in range(first, end):
        _transpose_windows(source, index, BYTE_LANES, source.block)
        for test in range(test_count):
            disable_unrolling()
            bits = pack_mask_bits(_is_below(source.block, tests, test * layout.TEST_SIZE))
            offset = ((test >> 4) * word_count + 2 * index) * LANES + (test & 15)
            results[offset], results[offset + LANES] = bits, bits >> 32
    return 0
