"""Evaluate every window of every pyramid level, one cache-sized tile at a time.

Horizontally adjacent windows start as a block. When few windows of a block are alive, they move to a queue.
Stream compaction then copies their integral values into full vectors, which are evaluated as one more block.
"""

from typing import NamedTuple

from numba import types

from haarcli.jit import BYTE_LANES
from haarcli.jit.arrays import Bytes, Floats, Int32s, Int64s, IntegralValues, Vector
from haarcli.jit.compiler import inline, jit, offset_pointer
from haarcli.jit.simd import (
    bitcast_to_float,
    bitcast_to_int,
    compute_reciprocal,
    convert_lanes,
    count_set_bits,
    count_trailing_zeros,
    disable_unrolling,
    fetch_add,
    get_lane_count,
    load_full_vector,
    load_matching_lanes,
    load_two_offsets,
    make_transpose,
    make_zero_vector,
    pack_mask_bits,
    select_lanes,
    store_vector,
)
from haarcli.scan.common.kernels import compute_tile_side
from haarcli.scan.common.layout import HIT_COUNT
from haarcli.scan.integral import layout
from haarcli.scan.integral.kernels.blocks import evaluate_stage_group
from haarcli.scan.integral.kernels.bounds import store_norms
from haarcli.scan.integral.kernels.integrals import (
    Region,
    build_tile,
    compute_norms,
    sum_norm_rect,
)
from haarcli.scan.integral.layout import (
    Blocks,
    IntegralImages,
    Program,
    Queue,
    TileScratch,
    Tiling,
    WindowScratch,
)

EVEN_BITS = 0x155555555  # of the 32 lanes and the carry
_transpose_run = make_transpose(layout.RUN_BYTES)
_transpose_short_run = make_transpose(layout.RUN_BYTES // 2)


class HitContext(NamedTuple):
    """The cascade and tiles that hits come from, and the buffer that they are written to."""

    cascade_index: int
    tiles: Int64s
    last_tile: int
    counters: Int64s
    hits: Int32s
    capacity: int


@inline
def _compute_skip_mask(rejected: int, first_is_skipped: int) -> int:
    """Return the windows that OpenCV skips: every second one from the start of a run of `rejected` windows.

    Adding a run's first bit carries through the run, which marks the runs that start on odd lanes.
    """
    rejected &= ~first_is_skipped
    follows = rejected << 1 | first_is_skipped
    odd_starts = rejected & ~EVEN_BITS & ~follows
    return (EVEN_BITS ^ (odd_starts + rejected) << 1) & follows


@inline
def _bound_squared_norms(square_sums: Vector, pixel_sums: Vector, area: float) -> Vector:
    """Return an upper bound of the squared norms, in float32. `square_sums` are unsigned."""
    pixel_sum = convert_lanes(types.float32, pixel_sums)
    return convert_lanes(types.float32, (square_sums >> 1) + 1) * (2.00001 * area) - pixel_sum * pixel_sum


@jit
def _normalise_blocks(
    cascade: Int32s,
    nodes: Int32s,
    sums: IntegralValues,
    squares: Int32s,
    blocks: Blocks,
    count: int,
    present: int,
) -> int:
    """Compute the norms of the first `count` blocks, and list those where a `present` window has contrast."""
    area, lanes, live_count = float(cascade[layout.CASCADE_NORM_AREA]), get_lane_count((sums,)), 0
    first, end = int(cascade[layout.CASCADE_FIRST_NORM]), int(cascade[layout.CASCADE_END_NORM])
    max_inverse_norm = bitcast_to_float(cascade[layout.CASCADE_MAX_INVERSE_NORM])
    min_squared_norm = 0.999 / float(max_inverse_norm * max_inverse_norm)
    for block in range(count):
        disable_unrolling()
        start, alive = blocks.starts[block], present
        if area:
            square_sums, pixel_sums = sum_norm_rect(
                (offset_pointer(sums, start),), offset_pointer(squares, start), nodes, first, end
            )
            store_vector(blocks.norm_sums, 2 * block * lanes, square_sums)
            store_vector(blocks.norm_sums, (2 * block + 1) * lanes, pixel_sums)
            alive &= pack_mask_bits(_bound_squared_norms(square_sums, pixel_sums, area) >= min_squared_norm)
        store_vector(
            blocks.scores, block * lanes + layout.CONFIDENCE, make_zero_vector((sums,), types.float32)
        )
        blocks.alive[block], blocks.live[live_count] = alive, block
        live_count += alive != 0
    # In a separate loop, the square roots and divisions of consecutive blocks overlap.
    norm_scale = bitcast_to_float(cascade[layout.CASCADE_NORM_SCALE])
    for index in range(live_count if area else 0):
        disable_unrolling()
        block = blocks.live[index]
        norms, inverse_norms = compute_norms(
            load_matching_lanes((sums,), blocks.norm_sums, 2 * block * lanes),
            load_matching_lanes((sums,), blocks.norm_sums, (2 * block + 1) * lanes),
            area,
        )
        store_vector(blocks.scores, block * lanes + layout.INVERSE_NORM, inverse_norms)
        store_norms(blocks.norms, block * lanes, norms, norm_scale)
        blocks.alive[block] &= pack_mask_bits(inverse_norms < max_inverse_norm)
    return live_count


@jit
def _copy_panel(
    tiling: Tiling, cascade: Int32s, nodes: Int32s, sums: IntegralValues, scratch: WindowScratch, count: int
) -> int:
    """Copy what the `count` live blocks read to a panel, if `cascade` has one, and set their origins."""
    blocks, lanes = scratch.blocks, get_lane_count(sums)
    first, end = cascade[layout.CASCADE_FIRST_SEGMENT], cascade[layout.CASCADE_END_SEGMENT]
    pitch, top = (end - first) * lanes, blocks.live[0]
    for index in range(count):
        disable_unrolling()
        block = blocks.live[index]
        blocks.origins[block] = (block - top) * tiling.row_step * pitch if pitch else blocks.starts[block]
    row_count = (blocks.live[count - 1] - top) * tiling.row_step + cascade[layout.CASCADE_HEIGHT] + 2
    for segment in range(first, end):
        source, target = blocks.starts[top] + nodes[segment], (segment - first) * lanes
        for _ in range(row_count):
            disable_unrolling()
            store_vector(scratch.copied, target, load_full_vector(sums, source))
            source, target = source + tiling.pitch, target + pitch
    return 0


@inline
def _enqueue_windows(
    queue: Queue, index: int, stage: int, scores: Floats, alive: int, start: int, starts: Int32s
) -> int:
    """Store the windows of `alive`, given as for `_write_hits`, from `index` on. Returns the next index."""
    while alive:
        lane = count_trailing_zeros(alive)
        queue.starts[index], queue.stages[index] = starts[lane] if start < 0 else start + lane, stage
        queue.inverse_norms[index] = scores[layout.INVERSE_NORM + lane]
        queue.confidences[index] = scores[layout.CONFIDENCE + lane]
        index, alive = index + 1, alive & alive - 1
    return index


@jit
def _write_hits(
    tiling: Tiling, scores: Floats, alive: int, start: int, starts: Int32s, context: HitContext
) -> int:
    """Write the windows of the bit mask `alive` as hits.

    `start` is the offset of the first of adjacent windows. If it is negative, `starts` has each one's offset.
    """
    hit = fetch_add(context.counters, HIT_COUNT, count_set_bits(alive))
    while alive and hit < context.capacity:
        lane = count_trailing_zeros(alive)
        row = offset_pointer(context.hits, hit * layout.HIT_SIZE)
        offset = starts[lane] if start < 0 else start + lane
        y, tile = offset // tiling.pitch, context.last_tile * layout.TILE_SIZE
        while y < context.tiles[tile + layout.TILE_FIRST_ROW]:
            tile -= layout.TILE_SIZE
        row[layout.HIT_CASCADE] = context.cascade_index
        row[layout.HIT_LEVEL] = context.tiles[tile + layout.TILE_LEVEL]
        row[layout.HIT_X] = context.tiles[tile + layout.TILE_LEFT] + (offset - y * tiling.pitch) * tiling.step
        row[layout.HIT_Y] = (
            context.tiles[tile + layout.TILE_TOP] + y - context.tiles[tile + layout.TILE_FIRST_ROW]
        )
        row[layout.HIT_CONFIDENCE] = bitcast_to_int(scores[layout.CONFIDENCE + lane])
        row[layout.HIT_MARGIN] = bitcast_to_int(scores[layout.MARGIN + lane])
        hit += 1
        alive &= alive - 1
    return 0


@jit
def _evaluate_chunk(
    tiling: Tiling,
    program: Program,
    cascade: Int32s,
    sums: IntegralValues,
    scratch: WindowScratch,
    rows: int,
    count: int,
    skips: Int64s,
    queued_count: int,
    is_last: bool,
    context: HitContext,
) -> int:
    """Evaluate the `count` live blocks of `rows` until compaction is cheaper. Returns the queue's length."""
    blocks = scratch.blocks
    stage = int(cascade[layout.CASCADE_FIRST_STAGE])
    end, lanes = cascade[layout.CASCADE_END_STAGE], get_lane_count((sums,))
    has_panel = cascade[layout.CASCADE_FIRST_SEGMENT] < cascade[layout.CASCADE_END_SEGMENT]
    integrals = scratch.copied if has_panel else sums
    if count:
        _copy_panel(tiling, cascade, program.nodes, sums, scratch, count)
    for block in range(rows):
        disable_unrolling()
        blocks.initial_alive[block] = blocks.alive[block]
    stage = evaluate_stage_group(program, cascade, stage, 0, integrals, blocks, count)
    for block in range(rows if cascade[layout.CASCADE_SKIPS] else 0):
        disable_unrolling()
        skipped = _compute_skip_mask(blocks.initial_alive[block] & ~blocks.alive[block], skips[block])
        skips[block] = skipped >> lanes
        blocks.alive[block] &= ~skipped
    while count and stage < end:
        record = offset_pointer(program.stages, stage * layout.STAGE_SIZE)
        is_tail = is_last and not queued_count and count <= record[layout.STAGE_MAX_TAIL_BLOCKS]
        min_windows = 1 if is_tail else record[layout.STAGE_MIN_BLOCK_WINDOWS]
        kept_count = evicted = 0
        for index in range(count):
            disable_unrolling()
            block = blocks.live[index]
            alive_count = count_set_bits(blocks.alive[block])
            blocks.live[kept_count] = block
            kept_count += alive_count >= min_windows
            evicted |= ((alive_count > 0) & (alive_count < min_windows)) << block
        while evicted:
            block, evicted = count_trailing_zeros(evicted), evicted & evicted - 1
            scores = offset_pointer(blocks.scores, block * lanes)
            queued_count = _enqueue_windows(
                scratch.queue,
                queued_count,
                stage,
                scores,
                blocks.alive[block],
                blocks.starts[block],
                scratch.queue.starts,
            )
        count = kept_count
        stage = evaluate_stage_group(program, cascade, stage, 0, integrals, blocks, count)
    for index in range(count):
        block = blocks.live[index]
        if blocks.alive[block]:
            scores = offset_pointer(blocks.scores, block * lanes)
            _write_hits(
                tiling, scores, blocks.alive[block], blocks.starts[block], scratch.queue.starts, context
            )
    return queued_count


@jit
def _compact_windows(
    cascade: Int32s, runs: Int32s, integrals: IntegralValues, starts: Int32s, compacted: IntegralValues
) -> int:
    """Copy the integral values of the windows at `starts` to the block `compacted`."""
    short_length = layout.RUN_BYTES // 2 * get_lane_count(integrals) // BYTE_LANES
    for run in range(cascade[layout.CASCADE_FIRST_RUN], cascade[layout.CASCADE_END_RUN]):
        source, target = load_two_offsets(runs, run * layout.RUN_SIZE + layout.RUN_SOURCE)
        if runs[run * layout.RUN_SIZE + layout.RUN_LENGTH] > short_length:
            _transpose_run(offset_pointer(integrals, source), starts, 0, compacted, target)
        else:
            disable_unrolling()  # also stops LLVM from moving both branches' loads away from their uses
            _transpose_short_run(offset_pointer(integrals, source), starts, 0, compacted, target)
    return 0


@jit
def _evaluate_queue(
    tiling: Tiling,
    program: Program,
    cascade: Int32s,
    integrals: IntegralValues,
    scratch: WindowScratch,
    count: int,
    context: HitContext,
) -> int:
    """Compact and evaluate `count` queued windows. Returns how many are queued again, for later stages."""
    blocks = scratch.blocks
    queue = scratch.queue
    block = (integrals,)
    lanes = get_lane_count(block)
    slot = layout.COMPACTED_BLOCK * lanes
    node_offset = int(cascade[layout.CASCADE_COMPACTED_NODES])
    scores = offset_pointer(blocks.scores, slot)
    end = cascade[layout.CASCADE_END_STAGE]
    queued_count = 0
    for lane in range(lanes):
        disable_unrolling()
        queue.starts[count + lane] = queue.starts[count - 1]
        queue.stages[count + lane] = end
    blocks.live[0] = layout.COMPACTED_BLOCK
    for first in range(0, count, lanes):
        starts = offset_pointer(queue.starts, first)
        first_stages = load_matching_lanes(block, queue.stages, first)
        _compact_windows(cascade, program.runs, integrals, starts, scratch.copied)
        inverse_norms = load_matching_lanes(block, queue.inverse_norms, first)
        store_vector(scores, layout.INVERSE_NORM, inverse_norms)
        store_norms(
            blocks.norms,
            slot,
            compute_reciprocal(inverse_norms),
            bitcast_to_float(cascade[layout.CASCADE_NORM_SCALE]),
        )
        # A lane is inactive until its window's next stage is reached.
        inactive = pack_mask_bits(first_stages < end)
        alive = 0
        stage = int(cascade[layout.CASCADE_FIRST_STAGE])
        while stage < end and inactive | alive:
            record = stage * layout.STAGE_SIZE
            if inactive:
                confidences = select_lanes(
                    first_stages >= stage,
                    load_matching_lanes(block, queue.confidences, first),
                    load_matching_lanes(block, scores, layout.CONFIDENCE),
                )
                disable_unrolling()  # also stops LLVM from using a masked store, which is slow on AMD
                store_vector(scores, layout.CONFIDENCE, confidences)
                alive |= inactive & pack_mask_bits(first_stages < stage + 1)
                inactive &= ~alive
            elif (
                count > lanes
                and count_set_bits(alive) < program.stages[record + layout.STAGE_MIN_COMPACTED_WINDOWS]
            ):
                break
            blocks.alive[layout.COMPACTED_BLOCK] = alive
            stage = evaluate_stage_group(
                program, cascade, stage, node_offset, scratch.copied, blocks, int(alive != 0)
            )
            alive = blocks.alive[layout.COMPACTED_BLOCK]
        if alive and stage == end:
            _write_hits(tiling, scores, alive, -1, starts, context)
        else:
            queued_count = _enqueue_windows(queue, queued_count, stage, scores, alive, -1, starts)
    return queued_count


@inline
def _evaluate_tile(
    tiling: Tiling,
    program: Program,
    tile: TileScratch,
    scratch: WindowScratch,
    columns: int,
    rows: int,
    queued_count: int,
    is_last_tile: bool,
    context: HitContext,
) -> int:
    """Evaluate one cascade on the latest tile, and return the queue's length.

    If `is_last_tile`, no further tile adds to the queue before it is drained.
    """
    cascade = offset_pointer(program.cascades, context.cascade_index * layout.CASCADE_SIZE)
    sums = tile.sums.values
    first_row = context.tiles[context.last_tile * layout.TILE_SIZE + layout.TILE_FIRST_ROW]
    lanes, chunk_rows = get_lane_count((sums,)), compute_tile_side(max(rows, 1), layout.CHUNK_BLOCKS, 1)
    for top in range(0, rows, chunk_rows):
        block_count = min(rows - top, chunk_rows)
        skips = offset_pointer(scratch.skips, context.cascade_index * tiling.rows + top)
        for column in range(0, columns, lanes):
            for block in range(block_count):
                disable_unrolling()
                scratch.blocks.starts[block] = (
                    first_row + (top + block) * tiling.row_step
                ) * tiling.pitch + column
            is_last = is_last_tile and top + block_count == rows and column + lanes >= columns
            present = (1 << min(columns - column, lanes)) - 1
            count = _normalise_blocks(
                cascade, program.nodes, sums, tile.squares.values, scratch.blocks, block_count, present
            )
            queued_count = _evaluate_chunk(
                tiling,
                program,
                cascade,
                sums,
                scratch,
                block_count,
                count,
                skips,
                queued_count,
                is_last,
                context,
            )
    return queued_count


@inline
def _drain_queue(
    tiling: Tiling,
    program: Program,
    tile: TileScratch,
    scratch: WindowScratch,
    queued_count: int,
    context: HitContext,
) -> int:
    cascade = offset_pointer(program.cascades, context.cascade_index * layout.CASCADE_SIZE)
    while queued_count:
        queued_count = _evaluate_queue(
            tiling, program, cascade, tile.sums.values, scratch, queued_count, context
        )
    return 0


@inline
def _count_positions(
    tiling: Tiling, cascades: Int32s, index: int, levels: Int64s, row: int
) -> tuple[int, int]:
    """Return how many columns and rows of windows the cascade `index` has on the level at offset `row`."""
    if not levels[row + layout.LEVEL_CASCADES] >> index & 1:
        return 0, 0
    cascade = index * layout.CASCADE_SIZE
    padding = 2 * levels[row + layout.LEVEL_PAD]
    column_count = (
        levels[row + layout.LEVEL_WIDTH] + padding - cascades[cascade + layout.CASCADE_WIDTH]
    ) // tiling.step + 1
    row_count = (
        levels[row + layout.LEVEL_HEIGHT] + padding - cascades[cascade + layout.CASCADE_HEIGHT]
    ) // tiling.row_step + 1
    return column_count, min(row_count, levels[row + layout.LEVEL_END_ROW])


@inline
def _offset_values(integrals: IntegralImages, offset: int) -> IntegralImages:
    count, recurrences, values, marker = integrals
    return IntegralImages(count, recurrences, offset_pointer(values, offset), marker)


@inline
def _offset_integrals(tile: TileScratch, offset: int) -> TileScratch:
    """Return `tile` with its integral images advanced by `offset` values."""
    sums, squares = _offset_values(tile.sums, offset), _offset_values(tile.squares, offset)
    return TileScratch(tile.blended, tile.sources, tile.weights, tile.permutation, tile.ring, sums, squares)


@jit
def scan_levels(
    image: Bytes,
    width: int,
    height: int,
    levels: Int64s,
    level_count: int,
    tiling: Tiling,
    program: Program,
    tile: TileScratch,
    scratch: WindowScratch,
    counters: Int64s,
    hits: Int32s,
    capacity: int,
    task_counter: int,
) -> int:
    """Scan bands of tiles until none is left, and return the hit count so far.

    Threads with the same `counters` and `hits` divide the work: they claim bands by `task_counter`.
    In: `image` (height, width), `levels` (level_count, LEVEL_SIZE). Scratch: `tile`, `scratch`.
    Out: `hits` (capacity, HIT_SIZE); further hits are counted but not stored.
    """
    band, claimed = -1, fetch_add(counters, task_counter, 1)
    tiles = scratch.tiles
    tile_count = 0
    used_rows = 0
    used_windows = 0
    queued_count = 0
    for level in range(level_count):
        row, column_count, row_count = level * layout.LEVEL_SIZE, 0, 0
        for index in range(program.cascade_count):
            disable_unrolling()
            positions = _count_positions(tiling, program.cascades, index, levels, row)
            column_count = max(column_count, positions[0])
            row_count = max(row_count, positions[1])
        first_row = levels[row + layout.LEVEL_FIRST_ROW]
        pad = levels[row + layout.LEVEL_PAD]
        if column_count <= 0 or row_count <= first_row:
            continue
        rows = compute_tile_side(row_count - first_row, tiling.rows, 1)
        columns = compute_tile_side(column_count, tiling.columns, get_lane_count(tile.sums.values))
        level_size = levels[row + layout.LEVEL_WIDTH], levels[row + layout.LEVEL_HEIGHT]
        for band_row in range(first_row, row_count, rows):
            band += 1
            if band != claimed:
                continue
            for flag in range(program.cascade_count * tiling.rows):
                disable_unrolling()
                scratch.skips[flag] = 0
            for column in range(0, column_count, columns):
                left = column * tiling.step - pad
                top = band_row * tiling.row_step - pad
                tile_width = (min(columns, column_count - column) - 1) * tiling.step + tiling.window_width
                tile_height = (min(rows, row_count - band_row) - 1) * tiling.row_step + tiling.window_height
                window_count = min(rows, row_count - band_row) * min(columns, column_count - column)
                fits = used_rows + tile_height + 2 <= tiling.buffer_rows and tile_count < layout.MAX_TILES
                if not fits or 2 * (used_windows + window_count) > tiling.columns * tiling.rows:
                    context = HitContext(0, tiles, tile_count - 1, counters, hits, capacity)
                    tile_count = used_rows = used_windows = queued_count = _drain_queue(
                        tiling, program, tile, scratch, queued_count, context
                    )
                record = offset_pointer(tiles, tile_count * layout.TILE_SIZE)
                record[layout.TILE_FIRST_ROW] = used_rows
                record[layout.TILE_LEVEL] = level
                record[layout.TILE_LEFT], record[layout.TILE_TOP] = left, top
                region = Region(left, top, tile_width, tile_height)
                build_tile(
                    image,
                    width,
                    height,
                    tiling,
                    _offset_integrals(tile, used_rows * tiling.pitch),
                    level_size,
                    region,
                )
                defers_queue = program.cascade_count == 1 and level + 1 < level_count
                for index in range(program.cascade_count):
                    positions = _count_positions(tiling, program.cascades, index, levels, row)
                    extent = min(columns, positions[0] - column), min(rows, positions[1] - band_row)
                    context = HitContext(index, tiles, tile_count, counters, hits, capacity)
                    queued_count = _evaluate_tile(
                        tiling,
                        program,
                        tile,
                        scratch,
                        extent[0],
                        extent[1],
                        queued_count,
                        not defers_queue,
                        context,
                    )
                    if not defers_queue:
                        queued_count = _drain_queue(tiling, program, tile, scratch, queued_count, context)
                if defers_queue:
                    tile_count += 1
                    used_rows += tile_height + 2
                    used_windows += window_count
                else:
                    tile_count = used_rows = used_windows = 0
            claimed = fetch_add(counters, task_counter, 1)
    _drain_queue(
        tiling,
        program,
        tile,
        scratch,
        queued_count,
        HitContext(0, tiles, tile_count - 1, counters, hits, capacity),
    )
    return counters[HIT_COUNT]
