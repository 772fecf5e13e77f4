"""Evaluate fern cascades on every window of every level, or on a patch of windows at each proposal."""

import math

from numba import types

from haarcli.jit import BYTE_LANES
from haarcli.jit.arrays import Bytes, Int32s, Int64s, Records
from haarcli.jit.compiler import inline, jit, offset_pointer
from haarcli.jit.simd import (
    bitcast_lanes,
    convert_lanes,
    count_set_bits,
    count_trailing_zeros,
    disable_unrolling,
    fetch_add,
    load_bytes,
    make_vector_loader,
    store_vector,
)
from haarcli.scan.channels import layout
from haarcli.scan.channels.kernels.channels import compute_channels
from haarcli.scan.channels.kernels.ferns import evaluate_block, evaluate_patch
from haarcli.scan.channels.kernels.regression import compute_box_deltas
from haarcli.scan.channels.kernels.resampling import Region
from haarcli.scan.channels.layout import ChannelScratch, ChannelTiling, FernProgram, OctavePyramid
from haarcli.scan.common.kernels import compute_tile_side
from haarcli.scan.common.layout import HIT_COUNT

INTERLEAVED_COLUMNS = 8  # at a time; a patch is too narrow to fill wider vectors evenly
_load_columns = make_vector_loader(INTERLEAVED_COLUMNS)


@inline
def _compute_tile_region(tiling: ChannelTiling, centres: Region) -> Region:
    """Return the cells that the windows with these `centres` depend on."""
    left, top, columns, rows = centres
    x, y = tiling.radius_x + layout.MARGIN, tiling.radius_y + layout.MARGIN
    return left - x, top - y, columns - 1 + 2 * x, rows - 1 + 2 * y


@inline
def _build_tile(
    pyramid: OctavePyramid,
    levels: Int64s,
    level: int,
    tiling: ChannelTiling,
    scratch: ChannelScratch,
    centres: Region,
) -> None:
    """Compute the channels for the windows whose `centres` are (left, top, columns, rows)."""
    axis, region = (levels[level + layout.LEVEL_RATIO], types.int64(0)), _compute_tile_region(tiling, centres)
    compute_channels(pyramid, levels[level + layout.LEVEL_OCTAVE], axis, axis, tiling, scratch, region)


@inline
def _write_hit(
    program: FernProgram, cascade: Int32s, cells: Bytes, hit: tuple[int, int, int, int, int], row: Int32s
) -> None:
    """Fill `row` with `hit` (cascade, level, y, x, sum) and the box deltas of the window at `cells`."""
    (
        row[layout.HIT_CASCADE],
        row[layout.HIT_LEVEL],
        row[layout.HIT_Y],
        row[layout.HIT_X],
        row[layout.HIT_SUM],
    ) = hit
    compute_box_deltas(program, cascade, cells, offset_pointer(row, layout.HIT_DELTAS))


@jit
def _deinterleave_columns(tiling: ChannelTiling, channels: Bytes, columns: int, rows: int) -> int:
    """Move each channel's even and odd columns to the two halves of the preceding plane, without margins."""
    size = tiling.plane_size
    for plane in range(layout.FIRST_PLANE, layout.FIRST_PLANE + tiling.channel_count):
        source, target = offset_pointer(channels, plane * size), offset_pointer(channels, (plane - 1) * size)
        for y in range(layout.MARGIN, rows - layout.MARGIN):
            for cell in range(y * tiling.width, y * tiling.width + columns - layout.MARGIN, BYTE_LANES):
                disable_unrolling()
                pairs = bitcast_lanes(types.uint16, load_bytes(source, cell))
                store_vector(target, cell >> 1, convert_lanes(types.uint8, pairs))
                store_vector(target, size + cell >> 1, convert_lanes(types.uint8, pairs >> 8))
    return 0


@inline
def _evaluate_tile(
    tiling: ChannelTiling,
    program: FernProgram,
    scratch: ChannelScratch,
    levels: Int64s,
    level_index: int,
    centres: Region,
    counters: Int64s,
    hits: Int32s,
    capacity: int,
) -> None:
    """Evaluate every cascade on each block, by columns, since vertical neighbours read the same cells.

    With a step of 2, the columns are deinterleaved, so that every lane is a window to evaluate. Any other
    step masks lanes, and restarts in each block.
    """
    left, top, columns, rows = centres
    level = offset_pointer(levels, level_index * layout.LEVEL_SIZE)
    step, visited = level[layout.LEVEL_STEP], 0
    shift = 1 if step == 2 else 0  # from lanes to columns
    if shift:
        _, _, tile_columns, tile_rows = _compute_tile_region(tiling, centres)
        _deinterleave_columns(tiling, scratch.channels, tile_columns, tile_rows)
    for lane in range(0, BYTE_LANES, step >> shift):
        disable_unrolling()
        visited |= 1 << lane
    for column in range(0, columns, BYTE_LANES << shift):
        lane_count = columns - column + shift >> shift
        inside = visited if lane_count >= BYTE_LANES else visited & (1 << lane_count) - 1
        for row in range(0, rows, step):
            cells = offset_pointer(scratch.channels, row * tiling.width + column >> shift)
            for index in range(program.cascade_count):
                if not level[layout.LEVEL_CASCADES] >> index & 1:
                    continue
                record_index = shift * program.cascade_count + index
                cascade = offset_pointer(program.cascades, record_index * layout.CASCADE_SIZE)
                alive = evaluate_block(
                    program, cascade, cells, inside, level[layout.LEVEL_INITIAL_SUM], scratch.sums
                )
                hit = fetch_add(counters, HIT_COUNT, count_set_bits(alive)) if alive else capacity
                while alive and hit < capacity:
                    lane = count_trailing_zeros(alive)
                    x, total = left + column + (lane << shift), types.int64(scratch.sums[lane])
                    fields, record = (
                        (index, level_index, top + row, x, total),
                        offset_pointer(hits, hit * layout.HIT_SIZE),
                    )
                    _write_hit(program, cascade, offset_pointer(cells, lane), fields, record)
                    alive, hit = alive & alive - 1, hit + 1


@jit
def scan_levels(
    pyramid: OctavePyramid,
    levels: Int64s,
    level_count: int,
    tiling: ChannelTiling,
    program: FernProgram,
    scratch: ChannelScratch,
    counters: Int64s,
    hits: Int32s,
    capacity: int,
    task_counter: int,
) -> int:
    """Scan tiles until none is left.

    Threads with the same `counters` and `hits` divide the work: they claim tiles by `task_counter`.
    In: `levels` (level_count, LEVEL_SIZE). Out: `hits` (capacity, HIT_SIZE); further hits are only counted.
    """
    tile, claimed = -1, fetch_add(counters, task_counter, 1)
    for level_index in range(level_count):
        level = level_index * layout.LEVEL_SIZE
        column_count = levels[level + layout.LEVEL_COLUMNS]
        row_count = levels[level + layout.LEVEL_ROWS]
        rows = compute_tile_side(row_count, tiling.rows, 1)
        columns = compute_tile_side(column_count, tiling.columns, BYTE_LANES)
        for row in range(0, row_count, rows):
            for column in range(0, column_count, columns):
                tile += 1
                if tile == claimed:
                    left = levels[level + layout.LEVEL_LEFT] + column
                    top = levels[level + layout.LEVEL_TOP] + row
                    centres = left, top, min(columns, column_count - column), min(rows, row_count - row)
                    _build_tile(pyramid, levels, level, tiling, scratch, centres)
                    _evaluate_tile(
                        tiling, program, scratch, levels, level_index, centres, counters, hits, capacity
                    )
                    claimed = fetch_add(counters, task_counter, 1)
    return 0


@jit
def extract_windows(
    pyramid: OctavePyramid,
    levels: Int64s,
    tiling: ChannelTiling,
    scratch: ChannelScratch,
    hits: Int32s,
    count: int,
    offsets: Int32s,
    size: int,
    windows: Bytes,
) -> int:
    """Copy the cells of each hit's window, in its cascade's order. `offsets` is (cascades, size)."""
    for index in range(count):
        hit = index * layout.HIT_SIZE
        centre = hits[hit + layout.HIT_X] + 0, hits[hit + layout.HIT_Y] + 0, 1, 1
        _build_tile(
            pyramid, levels, hits[hit + layout.HIT_LEVEL] * layout.LEVEL_SIZE, tiling, scratch, centre
        )
        first = hits[hit + layout.HIT_CASCADE] * size
        for cell in range(size):
            disable_unrolling()
            windows[index * size + cell] = scratch.channels[offsets[first + cell]]
    return 0


@jit
def _interleave_rows(tiling: ChannelTiling, scratch: ChannelScratch) -> int:
    """Interleave four rows of cells, so that one cell of all 16 windows of a patch is one 16-byte vector."""
    width, pitch = tiling.width, tiling.interleaved_pitch
    for channel in range(tiling.channel_count):
        for x in range(0, tiling.interleaved_width // layout.PATCH_SIDE, INTERLEAVED_COLUMNS):
            source = (layout.FIRST_PLANE + channel) * tiling.plane_size + layout.MARGIN * (width + 1) + x
            target = layout.PADDING + channel * tiling.interleaved_width + x * layout.PATCH_SIDE
            column = convert_lanes(types.int32, _load_columns(scratch.channels, 0)) & 0
            for y in range(1 - layout.PATCH_SIDE, 2 * tiling.radius_y):
                disable_unrolling()
                column = (
                    column >> 8 | convert_lanes(types.int32, _load_columns(scratch.channels, source)) << 24
                )
                store_vector(
                    scratch.interleaved,
                    target + max(y, 0) * pitch,
                    bitcast_lanes(types.uint8, column),
                )
                source += width
    return 0


@inline
def _find_best_window(scratch: ChannelScratch, alive: int, score_unit: float) -> tuple[int, int]:
    """Return the lane with the highest sum, and the log-sum-exp of the `alive` lanes, in units of a sum."""
    sums, best, weight, pending = scratch.sums, count_trailing_zeros(alive), 0.0, alive
    while pending:
        lane, pending = count_trailing_zeros(pending), pending & pending - 1
        best = lane if sums[lane] > sums[best] else best
    while alive:
        weight += math.exp(score_unit * (sums[count_trailing_zeros(alive)] - sums[best]))
        alive &= alive - 1
    return best, sums[best] + int(math.log(weight) / score_unit + 0.5)


@jit
def scan_patches(
    pyramid: OctavePyramid,
    levels: Int64s,
    level_count: int,
    tilings: Records,
    program: FernProgram,
    scratch: ChannelScratch,
    score_unit: float,
    counters: Int64s,
    hits: Int32s,
    capacity: int,
    task_counter: int,
) -> int:
    """As `scan_levels`, but each level is one patch, and gives at most one hit per cascade.

    `tilings` has a PATCH_TILING for each cascade. `score_unit` converts a window's integer sum to its score.
    """
    level_index = fetch_add(counters, task_counter, 1)
    while level_index < level_count:
        level = level_index * layout.LEVEL_SIZE
        left = levels[level + layout.LEVEL_LEFT]
        top = levels[level + layout.LEVEL_TOP]
        tiling = tilings[levels[level + layout.LEVEL_FIRST_CASCADE]]
        _build_tile(
            pyramid, levels, level, tiling, scratch, (left, top, layout.PATCH_SIDE + 0, layout.PATCH_SIDE + 0)
        )
        _interleave_rows(tiling, scratch)
        for index in range(
            levels[level + layout.LEVEL_FIRST_CASCADE], levels[level + layout.LEVEL_END_CASCADE]
        ):
            cascade = offset_pointer(program.cascades, index * layout.CASCADE_SIZE)
            alive = evaluate_patch(program, cascade, scratch.interleaved, scratch.sums)
            hit = fetch_add(counters, HIT_COUNT, 1) if alive else capacity
            if hit < capacity:
                lane, total = _find_best_window(scratch, alive, score_unit)
                fields = (
                    index,
                    level_index,
                    top + lane % layout.PATCH_SIDE,
                    left + lane // layout.PATCH_SIDE,
                    total,
                )
                _write_hit(
                    program,
                    cascade,
                    offset_pointer(scratch.interleaved, lane),
                    fields,
                    offset_pointer(hits, hit * layout.HIT_SIZE),
                )
        level_index = fetch_add(counters, task_counter, 1)
    return 0
