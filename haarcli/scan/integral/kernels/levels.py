"""The steps that select the pyramid levels of a tree scan."""

import math

import numpy as np

from haarcli.jit.arrays import Record, Records
from haarcli.jit.compiler import inline, jit, offset_pointer
from haarcli.pipeline.kernels import abort_run, clear_span, extend_array, get_array
from haarcli.pipeline.layout import MAX_SCALES, SCALE_FACTOR_TOO_FINE, TOO_MANY_SCALES, Context
from haarcli.scan.common.step_kernels import applies_to_image, resolve_size_limits
from haarcli.scan.integral import layout
from haarcli.scan.integral.step_layout import ALL_ROWS, OPENCV_COARSE_STEP, OPENCV_FINE_SCALE

MAX_CANDIDATE_SCALES = 20_000  # before the size limits apply; bounds the memory of the levels
OPENCV_STRIPE_WIDTH = 32  # OpenCV makes one stripe of rows per this many window positions of width


@inline
def scale_side(side: float, scale: float) -> float:
    return np.rint(np.float32(scale) * side)


@inline
def _fits_side(scanner: Record, scale: float, window_side: float, image_side: int) -> bool:
    return np.rint(scale * (max(window_side - 2 * scanner.pad, 1) / scanner.enlargement)) <= image_side


@jit
def plan_levels(context: Context, scanner: Record, views: Records) -> int:
    """Write a level for each scale at which a view fits the image. It lists the views within their limits."""
    state, selected_count = context.state, 0
    clear_span(state.levels)
    clear_span(state.scales)
    state.fine_level_count = 0
    scale = scanner.first_scale  # repeated multiplication rounds as OpenCV's loop does
    fits = applies_to_image(context, scanner.image_types) and context.width * context.height > 0
    while fits:
        fits, cascade_mask = False, 0
        for index in range(scanner.view_count):
            view = views[index]
            if _fits_side(scanner, scale, view.window_width, context.width) and _fits_side(
                scanner, scale, view.window_height, context.height
            ):
                fits = True
                sizes = resolve_size_limits(context.limits, view.sizes, 1.0)
                width, height = scale_side(view.box_width, scale), scale_side(view.box_height, scale)
                cascade_mask |= int(sizes[0] <= width <= sizes[2] and sizes[1] <= height <= sizes[3]) << index
        if not fits:
            break
        if state.scales.count == MAX_CANDIDATE_SCALES:
            abort_run(state, SCALE_FACTOR_TOO_FINE, 0)
        extend_array(context, state.scales, 1, np.float32)[0] = scale
        level = extend_array(context, state.levels, layout.LEVEL_SIZE, np.int64)
        reduction = np.float32(scale) / np.float32(scanner.enlargement)
        level[layout.LEVEL_WIDTH] = max(np.rint(np.float32(context.width) / reduction), 1)
        level[layout.LEVEL_HEIGHT] = max(np.rint(np.float32(context.height) / reduction), 1)
        level[layout.LEVEL_PAD] = scanner.pad
        level[layout.LEVEL_FIRST_ROW] = 0
        level[layout.LEVEL_END_ROW] = ALL_ROWS
        level[layout.LEVEL_CASCADES] = cascade_mask
        state.fine_level_count += not scanner.has_fixed_step and np.float32(scale) >= OPENCV_FINE_SCALE
        selected_count += cascade_mask != 0
        scale *= context.limits.scale_factor or scanner.scale_factor
    if selected_count > MAX_SCALES:
        abort_run(state, TOO_MANY_SCALES, selected_count)
    return 0


@jit
def apply_opencv_quirks(context: Context, views: Records) -> int:
    """Limit the levels of one view to exactly the scales and rows that `detectMultiScale` visits."""
    state, view, limits = context.state, views[0], context.limits
    levels, scales = get_array(context, state.levels, np.int64), get_array(context, state.scales, np.float32)
    first, min_distance = 0, math.inf
    for index in range(state.scales.count):
        width, height = scale_side(view.box_width, scales[index]), scale_side(view.box_height, scales[index])
        if not limits.has_max_size and (width > context.width or height > context.height):
            levels[index * layout.LEVEL_SIZE + layout.LEVEL_CASCADES] = 0
        # Without a selected scale, OpenCV scans the one that is nearest to the minimum size.
        distance = (width - limits.min_width) ** 2 + (height - limits.min_height) ** 2
        if levels[index * layout.LEVEL_SIZE + layout.LEVEL_CASCADES]:
            distance = -1.0
        if distance < min_distance:
            first, min_distance = index, distance
    if not state.scales.count:
        return 0
    first_level = offset_pointer(levels, first * layout.LEVEL_SIZE)
    first_level[layout.LEVEL_CASCADES] = 1
    # OpenCV divides levels into stripes with a rounding that can omit the bottom row.
    position_count = first_level[layout.LEVEL_WIDTH] - int(view.window_width) + 1
    stripe_count = max(1, -(-position_count // OPENCV_STRIPE_WIDTH))
    for index in range(state.scales.count - state.fine_level_count):
        level = offset_pointer(levels, index * layout.LEVEL_SIZE)
        row_count = (level[layout.LEVEL_HEIGHT] - int(view.window_height) + 1) // OPENCV_COARSE_STEP
        level[layout.LEVEL_END_ROW] = max(-(-row_count // stripe_count), 1) * stripe_count
    return 0
