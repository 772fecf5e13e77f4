"""Evaluate ferns on a block of 64 windows and, when few are alive, on shorter runs.

Surviving windows form small clusters. A run that starts at one costs less than a block, and needs no copy.
"""

from functools import cache
from typing import Any

from numba import types

from haarcli.jit import BYTE_LANES, has_feature
from haarcli.jit.arrays import Bytes, Int16s, Int32s, Vector
from haarcli.jit.compiler import inline, jit, offset_pointer
from haarcli.jit.simd import (
    MASKS_ARE_BITS,
    add_saturating,
    broadcast_word,
    count_trailing_zeros,
    disable_unrolling,
    extract_lane,
    load_two_offsets,
    make_vector_loader,
    pack_mask_bits,
    select_lanes,
    shuffle_bytes,
    sign_extend,
    store_vector,
)
from haarcli.scan.channels import layout
from haarcli.scan.channels.layout import FernProgram

type Progress = tuple[int, int, int]  # a bit for each window that is alive; the next stage; its first fern

# With AVX2, 32 lanes take as many instructions as 16.
RUN_LANES = 32 if has_feature("avx2") and not MASKS_ARE_BITS else 16
RUN_MASK = (1 << RUN_LANES) - 1
PATCH_LANES = layout.PATCH_SIDE**2


@inline
def look_up_leaves(tables: Int32s, start: int, codes: Vector, fifth_results: Vector) -> Vector:
    """Index the 32 bytes at `tables[start]` by the `codes` of four tests and the mask of the fifth."""
    upper = shuffle_bytes(tables, start + layout.LEAF_TABLE_SIZE // 2, codes)
    return select_lanes(fifth_results, upper, shuffle_bytes(tables, start, codes))


@inline
def _find_run_start(alive: int) -> int:
    start = count_trailing_zeros(alive)
    return start if start < BYTE_LANES - RUN_LANES else BYTE_LANES - RUN_LANES


@inline
def _exclude_runs(alive: int) -> int:
    """Return `alive` without its first runs, as many as have the lanes of half a block."""
    for _ in range(BYTE_LANES // 2 // RUN_LANES):
        alive &= ~(RUN_MASK << _find_run_start(alive))
    return alive


@cache
def create_fern_functions(lane_count: int) -> tuple[Any, Any, Any]:
    """Return `is_below`, `compute_leaves` and `run_stages` for vectors of `lane_count` windows."""
    load_cells = make_vector_loader(lane_count)

    @inline
    def is_below(cells: Bytes, tests: Int32s, test: int) -> Vector:
        """Return whether a test's first cell minus its second is below its threshold."""
        first, second = load_two_offsets(tests, test)
        difference = load_cells(cells, first) - load_cells(cells, second)
        return difference < broadcast_word(difference, tests[test + 2])

    @inline
    def compute_codes(cells: Bytes, ferns: Int32s, fern: int) -> Vector:
        """Return the results of a fern's first four tests, as the bits of each lane."""
        codes = load_cells(cells, 0) & 0
        for bit in range(4):
            codes = select_lanes(
                is_below(cells, ferns, fern + bit * layout.TEST_SIZE), codes + (1 << bit), codes
            )
        return codes

    @inline
    def compute_leaves(cells: Bytes, ferns: Int32s, fern: int) -> Vector:
        codes = compute_codes(cells, ferns, fern)
        return select_lanes(is_below(cells, ferns, fern + 4 * layout.TEST_SIZE), codes + 16, codes)

    @inline
    def run_stages(
        program: FernProgram, cascade: Int32s, cells: Bytes, progress: Progress, totals: Vector
    ) -> tuple[Progress, Vector]:
        """Run stages until none is left or no window is alive. A block also stops when runs are faster."""
        alive, stage, fern = progress
        ferns, end, depth = program.ferns, cascade[layout.CASCADE_END_STAGE], cascade[layout.CASCADE_DEPTH]
        while stage < end and (_exclude_runs(alive) if lane_count == BYTE_LANES else alive):
            end_fern = program.stages[stage + layout.STAGE_END_FERN]
            while fern < end_fern:
                disable_unrolling()
                codes = compute_codes(cells, ferns, fern)
                if depth > 4:
                    fifth_results = is_below(cells, ferns, fern + 4 * layout.TEST_SIZE)
                    leaf_values = look_up_leaves(ferns, fern + layout.FERN_TESTS_SIZE, codes, fifth_results)
                else:
                    leaf_values = shuffle_bytes(ferns, fern + layout.FERN_TESTS_SIZE, codes)
                totals = add_saturating(totals, sign_extend(types.int16, leaf_values))
                fern += layout.FERN_SIZE
            alive &= pack_mask_bits(totals >= program.stages[stage + layout.STAGE_THRESHOLD])
            stage += layout.STAGE_SIZE
        return (alive, stage, fern), totals

    return is_below, compute_leaves, run_stages


_run_block_stages = create_fern_functions(BYTE_LANES)[2]
_run_short_stages = create_fern_functions(RUN_LANES)[2]
_run_patch_stages = create_fern_functions(PATCH_LANES)[2]
_load_block = make_vector_loader(BYTE_LANES)
_load_run = make_vector_loader(RUN_LANES)
_load_patch = make_vector_loader(PATCH_LANES)


@inline
def _create_progress(cascade: Int32s, alive: int) -> Progress:
    return (
        alive,
        types.int64(cascade[layout.CASCADE_FIRST_STAGE]),
        types.int64(cascade[layout.CASCADE_FIRST_FERN]),
    )


@jit
def evaluate_block(
    program: FernProgram, cascade: Int32s, cells: Bytes, alive: int, initial_sum: int, sums: Int16s
) -> int:
    """Return the bits of `alive` that pass the cascade with the record `cascade`, and write their `sums`.

    `cells` is the tile's channel buffer, offset by the position of the block's first window.
    """
    totals = (_load_block(sums, 0) & 0) + initial_sum
    (alive, stage, fern), totals = _run_block_stages(
        program, cascade, cells, _create_progress(cascade, alive), totals
    )
    store_vector(sums, 0, totals)
    pending = alive if stage < cascade[layout.CASCADE_END_STAGE] else 0
    alive &= ~pending
    while pending:
        start = _find_run_start(pending)
        progress = pending >> start & RUN_MASK, stage, fern
        pending &= ~(RUN_MASK << start)
        progress, run_totals = _run_short_stages(
            program, cascade, offset_pointer(cells, start), progress, _load_run(sums, start)
        )
        passed = progress[0]
        alive |= passed << start
        while passed:  # the last run may overlap the previous one
            lane = count_trailing_zeros(passed)
            sums[start + lane] = extract_lane(run_totals, lane)
            passed &= passed - 1
    return alive


@jit
def evaluate_patch(program: FernProgram, cascade: Int32s, cells: Bytes, sums: Int16s) -> int:
    """As `evaluate_block`, for all windows of a patch, whose interleaved channels are `cells`."""
    progress = _create_progress(cascade, (1 << PATCH_LANES) - 1)
    progress, totals = _run_patch_stages(program, cascade, cells, progress, _load_patch(sums, 0) & 0)
    store_vector(sums, 0, totals)
    return progress[0]
