"""Resize part of a pyramid level and build its integral images, one row at a time.

The resize is bit-identical to OpenCV's INTER_LINEAR_EXACT. The integral images use wrapping integers. The
four corners of a rectangle cancel everything outside it, so the first rows and the borders of an integral
image may hold any values, and edges need no special case.
"""

from typing import NamedTuple

import numpy as np
from numba import types

from haarcli.jit import BYTE_LANES, LANES
from haarcli.jit.arrays import Bytes, Int32s, Int64s, IntegralValues, Uint16s, Vector
from haarcli.jit.compiler import inline, jit
from haarcli.jit.simd import (
    MAX_PAIR_STRIDE,
    PAIR_GROUP,
    bitcast_lanes,
    broadcast_last_lane,
    broadcast_scalar,
    cast_to_array_width,
    compute_prefix_sum,
    compute_reciprocal,
    convert_lanes,
    count_offset_words,
    disable_unrolling,
    encode_pair_position,
    get_lane_count,
    load_adjacent_pairs,
    load_bytes,
    load_double_width,
    load_four_offsets,
    load_full_vector,
    load_matching_lanes,
    load_nearby_pairs,
    load_vector,
    make_zero_vector,
    multiply_add_pairs,
    pack_upper_halves,
    prefetch_element,
    sqrt,
    square_bytes,
    store_vector,
)
from haarcli.scan.integral import layout
from haarcli.scan.integral.kernels.markers import do_nothing, make_selector
from haarcli.scan.integral.layout import MAX_LANES, RING_ROWS, IntegralImages, TileScratch, Tiling

MAX_CACHED_PIXELS = 100_000  # a larger image does not stay in cache beside the integrals, so it is prefetched


class Region(NamedTuple):
    """Part of a level, in pixels."""

    left: int
    top: int
    width: int
    height: int


@inline
def _blend_rows(
    image: Bytes, size: int, upper: int, lower: int, weight: int, count: int, blended: Uint16s
) -> None:
    """Interpolate `count` pixels of the rows at offsets `upper` and `lower`, the latter by `weight` / 256.

    No load reads past the `size` bytes of `image`.
    """
    vector_end = min(count + 2 * LANES - 1, size - lower) // (2 * LANES) * (2 * LANES)
    for x in range(0, vector_end, 2 * LANES):
        disable_unrolling()
        above = convert_lanes(types.uint16, load_double_width(image, upper + x))
        below = convert_lanes(types.uint16, load_double_width(image, lower + x))
        store_vector(blended, x, above * (256 - weight) + below * weight)
    for x in range(vector_end, count):
        blended[x] = image[upper + x] * (256 - weight) + image[lower + x] * weight


@inline
def _map_with_ratio(index: int, size: int, source_size: int, ratio: float) -> tuple[int, int]:
    """Return the source pixel of level pixel `index`, and the next pixel's weight out of 256.

    `ratio` is source pixels per level pixel. The border is replicated.
    """
    position = ratio * (min(max(index, 0), size - 1) + 0.5) - 0.5
    position = min(max(position, 0.0), source_size - 1.0)
    return int(position), int(np.rint(256 * (position - int(position))))


@inline
def _map_to_source(index: int, size: int, source_size: int) -> tuple[int, int]:
    return _map_with_ratio(index, size, source_size, 1 / (size / source_size))


@jit
def _map_columns(
    tiling: Tiling, scratch: TileScratch, left: int, columns: int, width: int, source_width: int
) -> tuple[int, int]:
    """Fill the column maps of the tile that starts at `left`. Returns (first source, source count)."""
    first = _map_to_source(left, width, source_width)[0]
    last = first
    for phase in range(tiling.step):
        for entry in range(columns):
            disable_unrolling()
            last, weight = _map_to_source(left + entry * tiling.step + phase, width, source_width)
            index = phase * tiling.phase_size + entry
            scratch.sources[index] = last - first
            scratch.weights[index] = 256 - weight | weight << 16
            group_source = scratch.sources[index - (entry & PAIR_GROUP - 1)]
            scratch.permutation[index] = encode_pair_position(last - first - group_source)
        # The resize reads pairs of vectors. A wider image may have left indices beyond this one's `blended`.
        store_vector(scratch.sources, phase * tiling.phase_size + columns, broadcast_scalar(types.int32, 0))
    return first, min(last + 2, source_width) - first


@inline
def get_ring_offset(tiling: Tiling, y: int) -> int:
    """Return the offset of pixel row `y` in the ring buffer."""
    return MAX_LANES + (y & RING_ROWS - 1) * (tiling.pitch + MAX_LANES)


@inline
def _interpolate_pixels(scratch: TileScratch, index: int, is_local: bool) -> Vector:
    """Return 16 horizontally interpolated pixels, in the upper halves of int32 lanes."""
    if is_local:
        pairs = load_nearby_pairs(scratch.blended, scratch.sources, scratch.permutation, index)
    else:
        pairs = load_adjacent_pairs(scratch.blended, scratch.sources, index)
    # The XOR makes the pairs signed. The constant restores that bias and adds a half for rounding.
    return multiply_add_pairs(pairs ^ -0x7FFF8000, load_vector(scratch.weights, index)) + (257 << 15)


@inline
def _resize_phase(scratch: TileScratch, row: int, index: int, end: int, is_local: bool) -> None:
    while index < end:
        disable_unrolling()
        store_vector(
            scratch.ring,
            row + index,
            pack_upper_halves(
                _interpolate_pixels(scratch, index, is_local),
                _interpolate_pixels(scratch, index + LANES, is_local),
            ),
        )
        index += 2 * LANES


@inline
def _resize_row(tiling: Tiling, scratch: TileScratch, y: int, columns: int, scale: float) -> None:
    """Resample the blended source rows into row `y` of the ring buffer, by phase, 32 pixels at a time."""
    for phase in range(tiling.step):
        disable_unrolling()
        row, index = get_ring_offset(tiling, y), phase * tiling.phase_size
        if scale * tiling.step <= MAX_PAIR_STRIDE:
            _resize_phase(scratch, row, index, index + columns, True)
        else:
            _resize_phase(scratch, row, index, index + columns, False)


@inline
def _copy_row(
    tiling: Tiling, scratch: TileScratch, y: int, image: Bytes, start: int, size: int, count: int
) -> None:
    """Replace `_resize_row` for a level of the image's size and a step of 1 or 2."""
    for phase in range(tiling.step):  # in order, since a phase's last vector may overlap the next phase
        disable_unrolling()
        index = get_ring_offset(tiling, y) + phase * tiling.phase_size
        x = phase
        while x < count and start + x + BYTE_LANES <= size:
            disable_unrolling()
            if tiling.step == 1:
                store_vector(
                    scratch.ring, index, convert_lanes(types.uint16, load_double_width(image, start + x))
                )
            else:
                store_vector(
                    scratch.ring, index, bitcast_lanes(types.uint16, load_bytes(image, start + x)) & 0xFF
                )
            index, x = index + MAX_LANES, x + MAX_LANES * tiling.step
        while x < count:  # never read past the image
            disable_unrolling()
            scratch.ring[index] = image[start + x]
            index, x = index + 1, x + tiling.step


@jit
def extract_windows(
    image: Bytes,
    width: int,
    height: int,
    windows: Int64s,
    count: int,
    window_width: int,
    window_height: int,
    patches: Bytes,
) -> int:
    """Copy windows, given as (level width, level height, x, y), with exactly the pixels that the scan reads.

    In: `image` (height, width), `windows` (count, 4). Out: `patches` (count, window_height, window_width).
    """
    for index in range(count):
        for y in range(window_height):
            row, y_weight = _map_to_source(windows[4 * index + 3] + y, windows[4 * index + 1], height)
            upper, lower = row * width, min(row + 1, height - 1) * width
            for x in range(window_width):
                left, x_weight = _map_to_source(windows[4 * index + 2] + x, windows[4 * index], width)
                right = min(left + 1, width - 1)
                above = image[upper + left] * (256 - x_weight) + image[upper + right] * x_weight
                below = image[lower + left] * (256 - x_weight) + image[lower + right] * x_weight
                patches[(index * window_height + y) * window_width + x] = (
                    above * (256 - y_weight) + below * y_weight + 32768
                ) >> 16
    return 0


@inline
def _load_summand(pixels: Bytes | Uint16s, values: IntegralValues, is_squared: bool, index: int) -> Vector:
    """Load `pixels`, or their squares, in the integer type of `values`."""
    summand = cast_to_array_width(values, load_matching_lanes(values, pixels, index))
    return square_bytes(summand) if is_squared else summand


@inline
def integrate_upright_row(
    tiling: Tiling,
    pixels: Bytes | Uint16s,
    start: int,
    values: IntegralValues,
    is_squared: bool,
    step: int,
    row: int,
    columns: int,
) -> None:
    """Compute the row of `values` at offset `row`, from the previous row and from `pixels[start:]`."""
    carry, column = make_zero_vector(values, values), 0
    while column < columns:
        disable_unrolling()
        phase_sum = summand = _load_summand(pixels, values, is_squared, start + column)
        for phase in range(1, step):
            disable_unrolling()
            phase_sum += _load_summand(pixels, values, is_squared, start + column + phase * tiling.phase_size)
        if step == 1 and not is_squared:  # a vector's sum fits 16 bits, which take fewer shuffles
            narrow_pixels = convert_lanes(types.uint16, load_matching_lanes(values, pixels, start + column))
            narrow_sum = compute_prefix_sum(narrow_pixels)
            total = carry + cast_to_array_width(values, narrow_sum - narrow_pixels)
            carry += cast_to_array_width(values, broadcast_last_lane(narrow_sum))
        else:
            prefix_sum = compute_prefix_sum(phase_sum)
            total = carry + prefix_sum - phase_sum
            carry += broadcast_last_lane(prefix_sum)
        store_vector(values, row + column, load_full_vector(values, row - tiling.pitch + column) + total)
        for phase in range(1, step):
            disable_unrolling()
            entry, total = column + phase * tiling.phase_size, total + summand
            store_vector(values, row + entry, load_full_vector(values, row - tiling.pitch + entry) + total)
            summand = _load_summand(pixels, values, is_squared, start + entry)
        column += get_lane_count(values)


@inline
def _get_cell_pixel_offset(tiling: Tiling, recurrences: Int32s, recurrence: int, y: int, pixel: int) -> int:
    pair = recurrence + layout.RECURRENCE_PIXELS + 2 * pixel
    return get_ring_offset(tiling, y - recurrences[pair]) + recurrences[pair + 1]


@inline
def integrate_lattice_row(
    tiling: Tiling,
    ring: Bytes | Uint16s,
    recurrences: Int32s,
    values: IntegralValues,
    is_squared: bool,
    recurrence: int,
    y: int,
    row: int,
    columns: int,
) -> None:
    """Apply I(p) = I(p - a) + I(p - b) - I(p - a - b) + cell(p) to one phase of row `y`."""
    parents = recurrence + layout.RECURRENCE_PARENTS
    parent_a = row + recurrences[parents]
    parent_b = row + recurrences[parents + 1]
    parent_ab = row + recurrences[parents + 2]
    c0 = _get_cell_pixel_offset(tiling, recurrences, recurrence, y, 0)
    c1 = _get_cell_pixel_offset(tiling, recurrences, recurrence, y, 1)
    c2 = c3 = c4 = x = 0
    has_five_pixels = recurrences[recurrence + layout.RECURRENCE_PIXEL_COUNT] == 5
    if has_five_pixels:
        c2 = _get_cell_pixel_offset(tiling, recurrences, recurrence, y, 2)
        c3 = _get_cell_pixel_offset(tiling, recurrences, recurrence, y, 3)
        c4 = _get_cell_pixel_offset(tiling, recurrences, recurrence, y, 4)
    while x < columns:
        disable_unrolling()
        cell = _load_summand(ring, values, is_squared, c0 + x) + _load_summand(
            ring, values, is_squared, c1 + x
        )
        if has_five_pixels:
            cell += (
                _load_summand(ring, values, is_squared, c2 + x)
                + _load_summand(ring, values, is_squared, c3 + x)
                + _load_summand(ring, values, is_squared, c4 + x)
            )
        parent_sum = load_full_vector(values, parent_a + x) + load_full_vector(values, parent_b + x)
        store_vector(values, row + x, parent_sum - load_full_vector(values, parent_ab + x) + cell)
        x += get_lane_count(values)


_select_lattice_integrator = make_selector(
    lambda marker, _: do_nothing if marker is layout.UPRIGHT_MARKER else integrate_lattice_row
)


@inline
def _apply_recurrences(
    tiling: Tiling, ring: Uint16s, integrals: IntegralImages, is_squared: bool, y: int, columns: int
) -> None:
    recurrence_count, recurrences, values, marker = integrals
    start = get_ring_offset(tiling, y - 1)
    for index in range(recurrence_count):
        recurrence = index * layout.RECURRENCE_SIZE
        row = recurrences[recurrence + layout.RECURRENCE_TARGET] + y * tiling.pitch
        if recurrences[recurrence + layout.RECURRENCE_PIXEL_COUNT]:
            if y >= recurrences[recurrence + layout.RECURRENCE_FIRST_ROW]:
                integrate = _select_lattice_integrator(marker, values)
                integrate(tiling, ring, recurrences, values, is_squared, recurrence, y, row, columns)
        elif tiling.step == 2:  # a constant step lets LLVM remove the loops over phases
            integrate_upright_row(tiling, ring, start, values, is_squared, 2, row, columns)
        elif tiling.step == 1:
            integrate_upright_row(tiling, ring, start, values, is_squared, 1, row, columns)
        else:
            integrate_upright_row(tiling, ring, start, values, is_squared, tiling.step, row, columns)


@inline
def integrate_row(tiling: Tiling, scratch: TileScratch, y: int, columns: int) -> None:
    """Compute `columns` entries of each phase in row `y` of every integral image, from the ring buffer."""
    _apply_recurrences(tiling, scratch.ring, scratch.sums, False, y, columns)
    _apply_recurrences(tiling, scratch.ring, scratch.squares, True, y, columns)


@jit
def build_tile(
    image: Bytes,
    width: int,
    height: int,
    tiling: Tiling,
    scratch: TileScratch,
    level_size: tuple[int, int],
    region: Region,
) -> int:
    """Resize the `region` of a level of `level_size`, and integrate it.

    In: `image` (height, width). Out: the integral images in `scratch`.
    """
    left, top, tile_width, tile_height = region
    columns = ((tile_width + 1) // tiling.step + LANES) // LANES * LANES
    is_inside = min(left, top) >= 0 and left + tile_width <= width and top + tile_height <= height
    is_copy = level_size[0] == width and level_size[1] == height and is_inside and tiling.step <= 2
    first, count = (0, 0) if is_copy else _map_columns(tiling, scratch, left, columns, level_size[0], width)
    scale = width / level_size[0]
    y_ratio = 1 / (level_size[1] / height)
    prefetch_distance = 2 * int(height / level_size[1]) * width
    for y in range(tile_height + 2):
        # No step reads what the previous step wrote, since a load that spans two recent stores stalls.
        if is_copy:
            _copy_row(
                tiling,
                scratch,
                y,
                image,
                (top + y) * width + left,
                width * height,
                tile_width * (y < tile_height),
            )
        else:
            row, weight = _map_with_ratio(top + y, level_size[1], height, y_ratio)
            upper = row * width + first
            lower = min(row + 1, height - 1) * width + first
            _blend_rows(image, width * height, upper, lower, weight, count, scratch.blended)
            x = prefetch_distance
            while width * height > MAX_CACHED_PIXELS and x < prefetch_distance + count + 63:
                disable_unrolling()
                prefetch_element(image, lower + x)
                prefetch_element(image, lower + width + x)
                x += 64
        if y:
            integrate_row(tiling, scratch, y, columns)
        if not is_copy:
            _resize_row(tiling, scratch, y, columns, scale)
    return 0


@inline
def load_four_corners(
    integrals: IntegralValues, words: Int32s, word: int, first: int
) -> tuple[Vector, Vector, Vector, Vector]:
    a, b, c, d = load_four_offsets(integrals, words, word, first)
    return (
        load_full_vector(integrals, a),
        load_full_vector(integrals, b),
        load_full_vector(integrals, c),
        load_full_vector(integrals, d),
    )


@inline
def compute_rect_sum(integrals: IntegralValues, words: Int32s, word: int, first: int) -> Vector:
    a, b, c, d = load_four_corners(integrals, words, word, first)
    return a + b - c - d


@inline
def sum_norm_rect(
    sums: IntegralValues, squares: Int32s, offsets: Int32s, first: int, end: int
) -> tuple[Vector, Vector]:
    """Return each window's unsigned sums of squares and of pixels in the normalisation rectangle."""
    a, b, c, d = load_four_offsets(sums, offsets, first, 0)
    wrapped_squares = load_matching_lanes(sums, squares, a) + load_matching_lanes(sums, squares, b)
    wrapped_squares -= load_matching_lanes(sums, squares, c) + load_matching_lanes(sums, squares, d)
    total = make_zero_vector(sums, types.int32)
    while first + count_offset_words(sums) < end:
        disable_unrolling()
        first += count_offset_words(sums)
        total += convert_lanes(types.int32, compute_rect_sum(sums, offsets, first, 0))
    return wrapped_squares, total


@inline
def compute_norms(square_sums: Vector, pixel_sums: Vector, area: float) -> tuple[Vector, Vector]:
    """Return area * standard deviation in float32, and its inverse as OpenCV rounds it."""
    square_sum = convert_lanes(types.float64, square_sums ^ -(2**31)) + 2.0**31
    pixel_sum = convert_lanes(types.float64, pixel_sums)
    norms = sqrt(square_sum * area - pixel_sum * pixel_sum)
    return convert_lanes(types.float32, norms), convert_lanes(types.float32, compute_reciprocal(norms))
