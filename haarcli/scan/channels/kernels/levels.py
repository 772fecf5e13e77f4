"""The steps that select the pyramid levels of a fern scan, and build the octaves that they sample."""

import math

import numpy as np

from haarcli.jit.arrays import Int64s, Record
from haarcli.jit.compiler import inline, jit, offset_pointer
from haarcli.model.channels import CELL_SIDE
from haarcli.model.ferns import LEAF_UNIT
from haarcli.pipeline.kernels import abort_run, allocate_array, clear_span, extend_array, get_array
from haarcli.pipeline.layout import MAX_SCALES, TOO_MANY_SCALES, Context
from haarcli.scan.channels import layout
from haarcli.scan.channels.kernels.octaves import fill_octaves
from haarcli.scan.channels.layout import OctavePyramid
from haarcli.scan.channels.step_layout import FernViews
from haarcli.scan.common.step_kernels import allocate_hits, applies_to_image, reset_tasks, resolve_size_limits

MIN_VISIBLE_FRACTION = 0.7  # of a box's side; the largest boxes overhang the image, to find close-ups
SIZE_RANGE_TOLERANCE = 1.5  # the last level of a `size_range` also finds objects this many times as large
IMAGE_SIZE_TOLERANCE = 1.25  # factor on an image's size that the margins of the size range cover
MIN_SIZE_RATIO = 0.4  # a smaller image is more likely a crop than a downscaled image
WINDOWS_PER_THREAD = 30_000  # fewer do not pay for waking a thread
LEVEL_COST = 1000  # windows that take as long as computing a level's margins


@jit
def count_octaves(context: Context) -> int:
    count = 0
    while min(context.width, context.height) >> count:
        count += 1
    return count


@inline
def get_pyramid(context: Context) -> OctavePyramid:
    state = context.state
    pixels, octaves = (
        get_array(context, state.octave_pixels, np.uint8),
        get_array(context, state.octaves, np.int64),
    )
    return OctavePyramid(pixels, octaves, int(context.channel_count > 1))


@jit
def build_octaves(context: Context) -> int:
    """Build every octave of an image of at least 2x2 pixels, once for all scanners."""
    if context.state.octaves.count:
        return 0
    count, size = count_octaves(context), 0
    octaves = extend_array(context, context.state.octaves, count * layout.OCTAVE_SIZE, np.int64)
    for index in range(count):
        octave = offset_pointer(octaves, index * layout.OCTAVE_SIZE)
        width, height = context.width >> index, context.height >> index
        chroma_size = (width >> 1) * (height >> 1) * (context.channel_count > 1)
        octave[layout.OCTAVE_WIDTH] = width
        octave[layout.OCTAVE_HEIGHT] = height
        octave[layout.OCTAVE_LUMA] = size
        octave[layout.OCTAVE_RED] = size + width * height
        octave[layout.OCTAVE_BLUE] = size + width * height + chroma_size
        size += width * height + 2 * chroma_size
    extend_array(context, context.state.octave_pixels, size + layout.PADDING, np.uint8)
    return fill_octaves(context.image, get_pyramid(context), count)


@inline
def get_level_scale(level: Int64s) -> float:
    return (level[layout.LEVEL_RATIO] << level[layout.LEVEL_OCTAVE]) / layout.RATIO_ONE


@jit
def append_level(context: Context, scale: float) -> Int64s:
    """Append a level with `scale` image pixels per pixel, and return it. The caller sets its windows."""
    level = extend_array(context, context.state.levels, layout.LEVEL_SIZE, np.int64)
    octave = min(max(int(math.log2(scale + 1e-6)), 0), count_octaves(context) - 2)
    level[layout.LEVEL_OCTAVE] = octave
    level[layout.LEVEL_RATIO] = np.rint(min(scale / (1 << octave), layout.MAX_RATIO) * layout.RATIO_ONE)
    level[layout.LEVEL_INITIAL_SUM] = 0
    return level


@inline
def _compute_size_ratio(context: Context, scanner: Record) -> float:
    """Return the factor on the labelled object sizes at which to search, or 0 to skip the scan.

    In an image unlike the training images in size, objects may have kept their size relative to the image.
    """
    size, low, high = (
        math.sqrt(context.width * context.height),
        scanner.min_image_size,
        scanner.max_image_size,
    )
    if min(context.width, context.height) < CELL_SIDE or not applies_to_image(context, scanner.image_types):
        return 0.0
    if not high:
        return 1.0
    if low / IMAGE_SIZE_TOLERANCE <= size <= high * IMAGE_SIZE_TOLERANCE:
        return 0.0
    return max(size / math.sqrt(low * high), MIN_SIZE_RATIO)


@inline
def _compute_scale_range(
    context: Context, scanner: Record, view: Record, downscale: float
) -> tuple[float, float]:
    limits, width, height = context.limits, context.width * downscale, context.height * downscale
    sizes = resolve_size_limits(limits, view.sizes, context.state.size_ratio)
    # An explicit minimum size may enlarge the image further than the view's first scale does.
    first_scale = scanner.min_first_scale if limits.min_width or limits.min_height else view.first_scale
    if view.angle and (width < height) != (view.box_width < view.box_height):
        width, height = height, width
    filling_scale = min(width / view.box_width, height / view.box_height) / MIN_VISIBLE_FRACTION
    min_scale = max(sizes[0] / view.box_width, sizes[1] / view.box_height)
    if min_scale <= view.range_end * SIZE_RANGE_TOLERANCE:
        min_scale = min(min_scale, view.range_end)
    max_scale = min(min(sizes[2] / view.box_width, sizes[3] / view.box_height), view.range_end)
    return max(max(first_scale, min_scale), view.range_start), min(filling_scale, max_scale)


@inline
def _place_windows(level: Int64s, axis: int, cell_count: float, inset: float) -> None:
    origin = int(max(min(inset, cell_count / 2 - 0.5), 0.0))
    level[layout.LEVEL_LEFT + axis] = origin
    level[layout.LEVEL_COLUMNS + axis] = np.rint(cell_count) + 1 - 2 * origin


@jit
def plan_levels(context: Context, constants: FernViews) -> int:
    """Write levels at powers of the scale factor. A view gets those nearest to a size in its range."""
    state, scanner = context.state, constants.scanner
    clear_span(state.levels)
    state.size_ratio = _compute_size_ratio(context, scanner)
    if not state.size_ratio:
        return 0
    downscale = context.limits.downscale / state.size_ratio
    scale_factor = context.limits.scale_factor or scanner.scale_factor
    exponents = allocate_array(context, 2 * scanner.view_count, np.float64)  # each view's first and last
    exponent, last = math.inf, -math.inf
    for index in range(scanner.view_count):
        min_scale, max_scale = _compute_scale_range(context, scanner, constants.views[index], downscale)
        is_empty = min_scale > max_scale
        exponents[2 * index] = math.inf if is_empty else np.rint(math.log(min_scale) / math.log(scale_factor))
        exponents[2 * index + 1] = (
            -math.inf if is_empty else np.rint(math.log(max_scale) / math.log(scale_factor))
        )
        exponent, last = min(exponent, exponents[2 * index]), max(last, exponents[2 * index + 1])
    if last - exponent > MAX_SCALES:
        abort_run(state, TOO_MANY_SCALES, 0)
    for _ in range(int(max(last - exponent + 1, 0.0))):
        cascade_mask = 0
        for index in range(scanner.view_count):
            cascade_mask |= int(exponents[2 * index] <= exponent <= exponents[2 * index + 1]) << index
        if cascade_mask:
            scale = scale_factor**exponent * context.limits.jitter / downscale
            level = append_level(context, scale)
            _place_windows(level, 0, context.width / scale / CELL_SIDE, scanner.inset)
            _place_windows(level, 1, context.height / scale / CELL_SIDE, scanner.inset)
            level[layout.LEVEL_STEP] = scanner.level_step
            level[layout.LEVEL_CASCADES] = cascade_mask
            octaves = math.log2(get_level_scale(level) * downscale / scanner.finest_scale)
            biased_octaves = min(max(octaves - scanner.bias_start_octave, 0.0), scanner.bias_max_octaves)
            level[layout.LEVEL_INITIAL_SUM] = int(scanner.bias_per_octave * biased_octaves / LEAF_UNIT)
        exponent += 1
    return 0


@jit
def start_scan(context: Context) -> int:
    """Prepare the octaves, the counters and the hits for a scan of the current levels."""
    levels, cost = get_array(context, context.state.levels, np.int64), 0
    for index in range(context.state.levels.count // layout.LEVEL_SIZE):
        level = offset_pointer(levels, index * layout.LEVEL_SIZE)
        cost += level[layout.LEVEL_COLUMNS] * level[layout.LEVEL_ROWS] + LEVEL_COST
    if cost:
        build_octaves(context)
    reset_tasks(context, 1 + cost // WINDOWS_PER_THREAD)
    allocate_hits(context, layout.HIT_SIZE)
    return 0
