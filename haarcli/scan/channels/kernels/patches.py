"""Warp boxes to patches, and pool the patches' channels into features; see `model.patches`."""

import math

from numba import types

from haarcli.jit import LANES
from haarcli.jit.arrays import Bytes, Doubles, Int32s
from haarcli.jit.compiler import inline, jit, offset_pointer
from haarcli.jit.simd import (
    SEGMENT_SIZE,
    bitcast_to_float,
    bitcast_to_int,
    broadcast_scalar,
    convert_lanes,
    disable_unrolling,
    load_vector,
    select_lanes,
    sqrt,
    store_vector,
    transpose_bytes,
)
from haarcli.model.channels import CELL_SIDE
from haarcli.scan.channels import layout
from haarcli.scan.channels.kernels.channels import compute_channels
from haarcli.scan.channels.kernels.resampling import Axis, warp_plane
from haarcli.scan.channels.layout import (
    ChannelScratch,
    ChannelTiling,
    OctavePyramid,
    PatchPooling,
    PatchScratch,
)

MAX_PATCH_RATIO = (
    2.6  # source pixels per patch pixel along the longer axis, from which the next octave is read
)
RECIPROCAL_BITS = 254 << 23  # minus the bits of a float32 power of two, it gives those of the reciprocal


@inline
def _warp_patch(pyramid: OctavePyramid, octave: int, matrix: Doubles, scratch: PatchScratch) -> None:
    scale = 1 / (1 << octave)
    record = offset_pointer(pyramid.octaves, octave * layout.OCTAVE_SIZE)
    for field in range(layout.OCTAVE_BLUE + 1 if pyramid.has_colour else 1):
        disable_unrolling()
        shift = 0 if field == layout.OCTAVE_LUMA else 1
        step = float(1 + shift)
        pixels = offset_pointer(pyramid.pixels, record[field])
        plane = pixels, record[layout.OCTAVE_WIDTH] >> shift, record[layout.OCTAVE_HEIGHT] >> shift
        side = scratch.octaves[layout.OCTAVE_WIDTH] >> shift
        target = offset_pointer(scratch.pixels, scratch.octaves[field])
        warp_plane(plane, matrix, scale / step, step, side, scratch.offsets, target)


@inline
def _create_axis(ratio: float, centre: float, side: int) -> Axis:
    return int(ratio * layout.RATIO_ONE + 0.5), math.floor((centre - ratio * side / 2) * 256 + 0.5)


@jit
def _integrate_channels(
    tiling: ChannelTiling, channels: Bytes, pooling: PatchPooling, is_mirrored: int, scratch: PatchScratch
) -> int:
    """Build an integral image with a lane for each channel."""
    side, cells, integral = pooling.side, scratch.cells, scratch.integral
    pitch = (side + 1) * LANES
    for lane in range(LANES):
        disable_unrolling()
        plane = layout.FIRST_PLANE + pooling.channels[is_mirrored * LANES + lane]
        start = plane * tiling.plane_size + layout.MARGIN * (tiling.width + 1)
        scratch.row_starts[lane], scratch.row_starts[LANES + lane] = start, start + tiling.width
    for y in range(side):
        for x in range(0, 0 if y & 1 else side, SEGMENT_SIZE):
            disable_unrolling()
            target = offset_pointer(cells, 2 * LANES * x)
            transpose_bytes(channels, scratch.row_starts, y * tiling.width + x, target, 2 * LANES)
        row_sum = broadcast_scalar(types.int32, 0)
        for x in range(side):
            disable_unrolling()
            row_sum += convert_lanes(types.int32, load_vector(cells, (2 * x + (y & 1)) * LANES))
            above = y * pitch + (x + 1) * LANES
            store_vector(integral, above + pitch, load_vector(integral, above) + row_sum)
    return 0


@jit
def _pool_rectangles(pooling: PatchPooling, is_mirrored: int, integral: Int32s, features: Bytes) -> int:
    """Write each rectangle's mean in every channel."""
    pitch = (pooling.side + 1) * LANES
    is_sparse = load_vector(pooling.is_sparse, 0) >= 1
    for index in range(pooling.rectangle_count):
        disable_unrolling()
        rectangle = offset_pointer(pooling.rectangles, 4 * (is_mirrored * pooling.rectangle_count + index))
        corner = rectangle[1] * pitch + rectangle[0] * LANES
        right, down = rectangle[2] * LANES, rectangle[3] * pitch
        sums = (
            load_vector(integral, corner + down + right)
            - load_vector(integral, corner + down)
            - load_vector(integral, corner + right)
            + load_vector(integral, corner)
        )
        area, means = rectangle[2] * rectangle[3], convert_lanes(types.float32, sums)
        if area & area - 1:
            means = means / area
        else:  # a power of two has an exact reciprocal, and the divider limits this loop's speed
            disable_unrolling()  # also keeps LLVM from computing both cases
            means = means * bitcast_to_float(RECIPROCAL_BITS - bitcast_to_int(types.float32(area)))
        values = select_lanes(is_sparse, sqrt(means * 127), means) + 0.5
        store_vector(features, index * LANES, convert_lanes(types.uint8, convert_lanes(types.int32, values)))
    return 0


@jit
def extract_patch_features(
    pyramid: OctavePyramid,
    octave_count: int,
    matrices: Doubles,
    count: int,
    tiling: ChannelTiling,
    channel_scratch: ChannelScratch,
    pooling: PatchPooling,
    is_mirrored: int,
    scratch: PatchScratch,
    features: Bytes,
    row_size: int,
) -> int:
    """In: `matrices` (count, 2, 3), from patch pixels to image pixels. Out: `features` (count, row_size)."""
    patch = OctavePyramid(scratch.pixels, scratch.octaves, pyramid.has_colour)
    side, zero = scratch.octaves[layout.OCTAVE_WIDTH], types.int64(0)
    region = zero, zero, side // CELL_SIDE, side // CELL_SIDE
    for index in range(count):
        matrix = offset_pointer(matrices, 6 * index)
        ratio = math.sqrt(max(matrix[0] ** 2 + matrix[3] ** 2, matrix[1] ** 2 + matrix[4] ** 2))
        octave, scale = zero, 1.0
        while ratio * scale >= MAX_PATCH_RATIO and octave < octave_count - 2:
            octave, scale = octave + 1, scale / 2
        is_level = matrix[1] == 0 and matrix[3] == 0 and matrix[0] > 0 and matrix[4] > 0
        if is_level and ratio * scale < MAX_PATCH_RATIO:  # resampling by rows is faster than a warp
            x_axis = _create_axis(matrix[0] * scale, matrix[2] * scale, side)
            y_axis = _create_axis(matrix[4] * scale, matrix[5] * scale, side)
            compute_channels(pyramid, octave, x_axis, y_axis, tiling, channel_scratch, region)
        else:
            _warp_patch(pyramid, octave, matrix, scratch)
            identity = types.int64(layout.RATIO_ONE), zero
            compute_channels(patch, zero, identity, identity, tiling, channel_scratch, region)
        _integrate_channels(tiling, channel_scratch.channels, pooling, is_mirrored, scratch)
        _pool_rectangles(pooling, is_mirrored, scratch.integral, offset_pointer(features, index * row_size))
    return 0
