"""Bilinear sampling of an 8-bit plane: along its axes, or by an affine warp. Borders replicate.

Weights are out of 256, and the only rounding is that of the result. A value that has been interpolated
horizontally is an int16: 256 times the pixel value, minus 32768.
"""

from numba import types

from haarcli.jit import LANES
from haarcli.jit.arrays import Bytes, Doubles, Int32s, Vector
from haarcli.jit.compiler import inline, jit
from haarcli.jit.simd import (
    SEGMENT_SIZE,
    Lanes,
    bitcast_lanes,
    broadcast_scalar,
    convert_lanes,
    disable_unrolling,
    extract_lane,
    gather_byte_pairs,
    load_double_width,
    make_lane_indices,
    multiply_add_bytes,
    multiply_high,
    prefetch_element,
    select_lanes,
    shuffle_segments,
    smax,
    smin,
    store_vector,
)
from haarcli.scan.channels import layout
from haarcli.scan.channels.layout import STRIP_WIDTH, ChannelScratch

type Axis = tuple[int, int]  # source pixels per pixel, times RATIO_ONE; and a shift in 1/256 source pixels
type Region = tuple[int, int, int, int]  # left, top, columns, rows
type Plane = tuple[Bytes, int, int]  # the pixels, which PADDING bytes follow; the width; the height

SEGMENT_COLUMNS = SEGMENT_SIZE // 2  # output columns whose pairs of source pixels fill a segment
PREFETCH_DISTANCE = 128  # bytes; to the source pixels of a later strip
FRACTION_BITS = 16  # of a position in a warp
OFFSET_BIAS = 1 << 30  # makes the distance from a vector's first position positive, for an unsigned shift
MAX_POSITION = 1 << 30  # in 1/256 pixels; keeps a vector's positions within int32


@inline
def _interpolate_vertically(upper: Lanes, lower: Lanes, weight: Lanes) -> Lanes:
    """Return the pixels between horizontally interpolated values. `weight` is that of `lower`, times 256."""
    # A negative difference wraps by 2**16, which adds `weight` to the upper half of the product.
    increment = multiply_high(lower - upper, weight) - select_lanes(lower < upper, weight, 0)
    return convert_lanes(types.uint8, (upper + increment + (32768 + 128)) >> 8)


@inline
def _compute_positions(first: int, step: int, shift: int, size: int) -> Lanes:
    """Return LANES positions `(first + lane * step) >> shift`, in 1/256 pixels and clamped to `size`."""
    offsets = (make_lane_indices() * step + ((first & (1 << shift) - 1) + OFFSET_BIAS)) >> shift
    start = min(max(first >> shift, -MAX_POSITION), MAX_POSITION) - (OFFSET_BIAS >> shift)
    return smin(smax(offsets + start, 0), min(256 * (size - 1), MAX_POSITION))


@inline
def _map_to_source(first: int, axis: Axis, size: int) -> tuple[int, Lanes]:
    """Return the source pixel of level pixel `first`, and the positions of LANES level pixels from there."""
    ratio, shift = axis
    position = (2 * first + 1) * ratio - layout.RATIO_ONE + (shift << 9)  # in units of 2**-17 pixels
    origin = min(max(position >> 17, 0), size - 1)
    return origin, _compute_positions(position - (origin << 17), 2 * ratio, 9, size - origin)


@inline
def _map_columns(scratch: ChannelScratch, left: int, axis: Axis, size: int) -> None:
    """Fill the column tables of `scratch` for the strip that starts at column `left`."""
    for column in range(0, STRIP_WIDTH, LANES):
        disable_unrolling()
        origin, positions = _map_to_source(left + column, axis, size)
        sources, weights = positions >> 8, convert_lanes(types.uint16, positions & 255)
        middle = extract_lane(sources, SEGMENT_COLUMNS)
        segment = column // SEGMENT_COLUMNS
        scratch.segment_starts[segment], scratch.segment_starts[segment + 1] = origin, origin + middle
        starts = select_lanes(make_lane_indices() < SEGMENT_COLUMNS, 0, middle)
        # A byte cannot hold the weight 256, so a single pixel is read twice, with the weights 255 and 1.
        indices = convert_lanes(types.uint16, sources - starts) * 257 + (smin(weights, 1) << 8)
        store_vector(scratch.column_indices, column, indices)
        store_vector(scratch.column_weights, column, smax(weights, 1) * 255 + 256)


@inline
def _map_rows(scratch: ChannelScratch, top: int, count: int, axis: Axis, plane: Plane) -> None:
    """Fill the row tables of `scratch` for `count` rows from `top`."""
    for row in range(0, count, LANES):
        disable_unrolling()
        origin, positions = _map_to_source(top + row, axis, plane[2])
        starts = (convert_lanes(types.int64, positions >> 8) + origin) * plane[1]
        weights = positions & 255
        store_vector(scratch.upper_rows, row, starts)
        store_vector(
            scratch.lower_rows, row, starts + convert_lanes(types.int64, smin(weights, 1) * plane[1])
        )
        store_vector(scratch.row_weights, row, weights * 0x01000100)


@jit
def resample_plane(
    plane: Plane,
    x_axis: Axis,
    y_axis: Axis,
    region: Region,
    scratch: ChannelScratch,
    target: Bytes,
    pitch: int,
) -> int:
    """Write `region` to `target`. Its columns are rounded up to whole strips."""
    pixels, width, _ = plane
    is_wide = x_axis[0] > 2 * layout.RATIO_ONE  # whether SEGMENT_COLUMNS read two source segments
    _map_rows(scratch, region[1], region[3], y_axis, plane)
    for x in range(0, region[2], STRIP_WIDTH):
        _map_columns(scratch, region[0] + x, x_axis, width)
        table = scratch.segment_starts
        starts = table[0], table[1], table[2], table[3]
        weights = bitcast_lanes(types.uint8, load_double_width(scratch.column_weights, 0))
        indices = bitcast_lanes(types.uint8, load_double_width(scratch.column_indices, 0))
        first, second = select_lanes(indices < SEGMENT_SIZE, indices, 255), indices - SEGMENT_SIZE
        for y in range(region[3]):
            disable_unrolling()
            upper_row, lower_row = scratch.upper_rows[y], scratch.lower_rows[y]
            prefetch_element(pixels, lower_row + starts[0] + PREFETCH_DISTANCE)
            upper = shuffle_segments(pixels, upper_row, starts, first)
            lower = shuffle_segments(pixels, lower_row, starts, first)
            if is_wide:
                upper = upper | shuffle_segments(pixels, upper_row + SEGMENT_SIZE, starts, second)
                lower = lower | shuffle_segments(pixels, lower_row + SEGMENT_SIZE, starts, second)
            weight = bitcast_lanes(types.uint16, broadcast_scalar(types.int32, scratch.row_weights[y]))
            values = _interpolate_vertically(
                multiply_add_bytes(weights, upper ^ 128), multiply_add_bytes(weights, lower ^ 128), weight
            )
            store_vector(target, y * pitch + x, values)
    return 0


@inline
def _interpolate_pairs(pairs: Vector, weights: Vector) -> Vector:
    """Interpolate horizontally between the two bytes of each of `pairs`."""
    return ((pairs << 8) + ((pairs >> 8) - (pairs & 255)) * weights) ^ 32768


@jit
def warp_plane(
    plane: Plane, matrix: Doubles, scale: float, step: float, side: int, offsets: Int32s, target: Bytes
) -> int:
    """Sample `side` x `side` pixels. Up to LANES further bytes of `target` are overwritten.

    `matrix` (2, 3) maps patch pixels from the patch's centre to the image. A pixel of `target` is `step`
    patch pixels, and a pixel of the image is `scale` pixels of `plane`. `offsets` is scratch, (2, LANES).
    """
    pixels, width, height = plane
    one, start = float(1 << FRACTION_BITS), (0.5 - side / 2) * step
    x_step, y_step = int(matrix[0] * step * scale * one), int(matrix[3] * step * scale * one)
    for row in range(side):
        v = start + row * step
        x = int(((matrix[0] * start + matrix[1] * v + matrix[2]) * scale - 0.5) * one)
        y = int(((matrix[3] * start + matrix[4] * v + matrix[5]) * scale - 0.5) * one)
        for column in range(0, side, LANES):
            xs = _compute_positions(x + column * x_step, x_step, FRACTION_BITS - 8, width)
            ys = _compute_positions(y + column * y_step, y_step, FRACTION_BITS - 8, height)
            upper_offsets = (ys >> 8) * width + (xs >> 8)
            store_vector(offsets, 0, upper_offsets)
            store_vector(offsets, LANES, upper_offsets + select_lanes(ys < 256 * (height - 1), width, 0))
            disable_unrolling()  # also makes the gathers load the offsets; extracting lanes is slower
            x_weights = convert_lanes(types.uint16, xs & 255)
            upper = _interpolate_pairs(gather_byte_pairs(pixels, offsets, 0), x_weights)
            lower = _interpolate_pairs(gather_byte_pairs(pixels, offsets, LANES), x_weights)
            values = _interpolate_vertically(upper, lower, convert_lanes(types.uint16, ys & 255) << 8)
            store_vector(target, row * side + column, values)
    return 0
