"""The steps that scan the planned levels with tree cascades, and convert the hits to windows."""

import numpy as np

from haarcli.jit.arrays import Record, Records
from haarcli.jit.compiler import inline, jit, offset_pointer
from haarcli.jit.simd import bitcast_to_float
from haarcli.pipeline.kernels import allocate_array, extend_array, get_array
from haarcli.pipeline.layout import BOX, Context
from haarcli.scan.common.layout import FIRST_TASK_COUNTER
from haarcli.scan.common.step_kernels import allocate_hits, compute_level_weight, reset_tasks, sort_hits
from haarcli.scan.integral import layout
from haarcli.scan.integral.kernels.levels import scale_side
from haarcli.scan.integral.kernels.scan import scan_levels
from haarcli.scan.integral.layout import Program, TileScratch, Tiling, WindowScratch

PIXELS_PER_THREAD = 40_000  # waking a thread costs about as much as scanning half this many
# OpenCV's weights for grey, which sum to 1 << GREY_BITS
BLUE_WEIGHT = 3735
GREEN_WEIGHT = 19235
RED_WEIGHT = 9798
GREY_BITS = 15


@jit
def start_scan(context: Context) -> int:
    """Convert a BGR image to grey, once for all scanners, and prepare the counters and the hits."""
    state, image, pixel_count = context.state, context.image, 0
    levels = get_array(context, state.levels, np.int64)
    for index in range(state.levels.count // layout.LEVEL_SIZE):
        level = offset_pointer(levels, index * layout.LEVEL_SIZE)
        if level[layout.LEVEL_CASCADES]:
            pixel_count += level[layout.LEVEL_WIDTH] * level[layout.LEVEL_HEIGHT]
    if pixel_count and context.channel_count > 1 and not state.grey.count:
        grey = extend_array(context, state.grey, context.width * context.height, np.uint8)
        for index in range(context.width * context.height):
            total = BLUE_WEIGHT * image[3 * index] + GREEN_WEIGHT * image[3 * index + 1]
            grey[index] = (
                np.uint32(total + RED_WEIGHT * image[3 * index + 2] + (1 << GREY_BITS - 1)) >> GREY_BITS
            )
    reset_tasks(context, 1 + pixel_count // PIXELS_PER_THREAD)
    allocate_hits(context, layout.HIT_SIZE)
    return 0


@jit
def scan_pass(
    context: Context,
    is_fine: int,
    tiling: Tiling,
    program: Program,
    tile: TileScratch,
    scratch: WindowScratch,
) -> int:
    """Scan the levels that use the fine window step if `is_fine`, or else the others. It is parallel."""
    state = context.state
    count = state.levels.count // layout.LEVEL_SIZE
    coarse_count = count - state.fine_level_count
    if not (state.fine_level_count if is_fine else coarse_count):
        return 0
    all_levels = get_array(context, state.levels, np.int64)
    levels = allocate_array(context, state.levels.count, np.int64)
    for index in range(state.levels.count):
        levels[index] = all_levels[index]
    for index in range(coarse_count if is_fine else 0):  # they stay, so that a hit's level indexes the scales
        levels[index * layout.LEVEL_SIZE + layout.LEVEL_CASCADES] = 0
    blended = allocate_array(context, context.width + 3 * layout.MAX_LANES, np.uint16)
    return scan_levels(
        get_array(context, state.grey, np.uint8) if state.grey.count else context.image,
        context.width,
        context.height,
        levels,
        count if is_fine else coarse_count,
        tiling,
        program,
        TileScratch(
            blended, tile.sources, tile.weights, tile.permutation, tile.ring, tile.sums, tile.squares
        ),
        scratch,
        context.counters,
        get_array(context, state.hits, np.int32),
        state.hits.count // layout.HIT_SIZE,
        FIRST_TASK_COUNTER + is_fine,
    )


@jit
def finish_scan(context: Context) -> int:
    return sort_hits(context, layout.HIT_SIZE)


@inline
def _map_to_image(
    scanner: Record, position: int, scale: float, ratio: float, window_side: float, box_side: float
) -> tuple[float, float]:
    """Return a box's centre and side along one axis, in OpenCV's precision. `ratio` is image over level."""
    side, half = scale_side(box_side, scale), np.float32(0.5)
    start = (np.float32(position) + window_side * half) * ratio - side * half
    if scanner.matches_opencv:  # the sides differ only if a rotation by 90 degrees swapped the window's
        start = (np.float32(position) + (window_side - box_side) * half) * scale
    return np.rint(start) + side / 2, side


@jit
def collect_windows(context: Context, scanner: Record, views: Records) -> int:
    """Append a window for each hit. With a fixed step, its weight includes the scale space that it covers."""
    state, count, coverage = context.state, sort_hits(context, layout.HIT_SIZE), 1.0
    if scanner.has_fixed_step:
        coverage = scanner.window_area * compute_level_weight(
            context.limits.scale_factor or scanner.scale_factor,
            scanner.unit_scale_factor,
            scanner.max_scale_factor,
        )
    hits, levels = get_array(context, state.hits, np.int32), get_array(context, state.levels, np.int64)
    windows = extend_array(context, state.windows, count, BOX)
    for index in range(count):
        hit, window = offset_pointer(hits, index * layout.HIT_SIZE), windows[index]
        view, level = (
            views[hit[layout.HIT_CASCADE]],
            offset_pointer(levels, hit[layout.HIT_LEVEL] * layout.LEVEL_SIZE),
        )
        scale = get_array(context, state.scales, np.float32)[hit[layout.HIT_LEVEL]]
        x_ratio = np.float32(context.width) / np.float32(level[layout.LEVEL_WIDTH])
        y_ratio = np.float32(context.height) / np.float32(level[layout.LEVEL_HEIGHT])
        window.x, window.width = _map_to_image(
            scanner, hit[layout.HIT_X], scale, x_ratio, view.window_width, view.box_width
        )
        window.y, window.height = _map_to_image(
            scanner, hit[layout.HIT_Y], scale, y_ratio, view.window_height, view.box_height
        )
        window.angle = 0
        window.weight = (bitcast_to_float(hit[layout.HIT_CONFIDENCE]) + 1.0) * coverage
        window.leaf_sum = bitcast_to_float(hit[layout.HIT_MARGIN])
        window.window_count = 1
        window.source = view.source
    return 0
