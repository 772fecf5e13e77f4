"""Compute the channels of a tile. Cells within MARGIN of the tile's border are undefined.

Each step is a pass over a plane, in vertical strips of STRIP_WIDTH cells, so that it can keep the previous
rows in registers. It skips the cells that no defined cell depends on. After resampling, the steps run on one
band of rows at a time, so that their intermediate planes stay in the cache.
"""

from numba import types

from haarcli.jit import has_feature
from haarcli.jit.arrays import Bytes, Uint16s
from haarcli.jit.compiler import inline, jit, offset_pointer
from haarcli.jit.simd import (
    Lanes,
    average_lanes,
    bitcast_lanes,
    convert_lanes,
    disable_unrolling,
    load_bytes,
    make_vector_loader,
    multiply_add_bytes,
    multiply_high,
    smax,
    smin,
    store_vector,
    umax,
    umin,
    usub_sat,
)
from haarcli.model.channels import (
    BROAD_CONTRAST,
    CONTRAST,
    FIRST_EDGE,
    FIRST_LINE,
    GRADIENT_MAGNITUDE,
    INTERPOLATED_CHANNEL_OFFSET,
    LUMA,
    REDNESS,
)
from haarcli.scan.channels import layout
from haarcli.scan.channels.kernels.resampling import Axis, Plane, Region, resample_plane
from haarcli.scan.channels.layout import (
    MARGIN,
    POOL_RADIUS,
    STRIP_WIDTH,
    ChannelScratch,
    ChannelTiling,
    OctavePyramid,
)

type Band = tuple[int, int, int]  # the columns and rows, with their margins; the items in a plane's row

POOL_SIDE = 2 * POOL_RADIUS + 1
GAIN_MARGIN = 1 + POOL_RADIUS  # cells; where the gain and the unsmoothed channels are undefined
# These define the channels, so every trained fern model depends on them.
ENERGY_EPSILON = 1000.0  # added to the pooled gradient energy, so that noise in a flat area stays small
EDGE_GAIN = 5.2e6  # divided by the pooled energy, it scales edges to 7 bits, in units of 2**-16
# An axis pair is two perpendicular directions. Its weight is 64 divided by the length of its pixel step.
UPRIGHT_WEIGHT = 64
DIAGONAL_WEIGHT = 45
INTERPOLATED_WEIGHT = 57
ENERGY_WEIGHT = 26  # scales the gradient magnitude channel to 7 bits

SUM_LANES = 32 if has_feature("avx512bw") else 16  # cells in `_sum_cells`; more would spill registers

_load_sums = make_vector_loader(SUM_LANES)
_load_sum_pixels = make_vector_loader(2 * SUM_LANES)
_load_strip = make_vector_loader(STRIP_WIDTH)


@inline
def _find_first_column(columns: int, margin: int, lane_count: int) -> int:
    """Return where the fewest strips of `lane_count` start that cover all but `margin` columns at each side.

    It is 0 if possible, which keeps the strips aligned. For a narrow tile, the margins may save a strip.
    """
    spare_count = (2 * margin - columns) & (lane_count - 1)
    return max(margin - spare_count, 0)


@inline
def _compute_distance(a: Lanes, b: Lanes) -> Lanes:
    return usub_sat(a, b) | usub_sat(b, a)


@inline
def _sum_cell_pixels(upper: Lanes, lower: Lanes, weight: int) -> Lanes:
    return multiply_add_bytes(upper, weight) + multiply_add_bytes(lower, weight)


@inline
def _compute_magnitudes(pixels: Bytes, centre: int, steps: tuple[int, int]) -> Lanes:
    """Return the larger magnitude of the gradients along the two `steps` of an axis pair."""
    return umax(
        _compute_distance(
            _load_sum_pixels(pixels, centre + steps[0]), _load_sum_pixels(pixels, centre - steps[0])
        ),
        _compute_distance(
            _load_sum_pixels(pixels, centre + steps[1]), _load_sum_pixels(pixels, centre - steps[1])
        ),
    )


@inline
def _sum_magnitudes(pixels: Bytes, upper: int, lower: int, steps: tuple[int, int], weight: int) -> Lanes:
    return _sum_cell_pixels(
        _compute_magnitudes(pixels, upper, steps), _compute_magnitudes(pixels, lower, steps), weight
    )


@jit
def _sum_cells(pixels: Bytes, band: Band, scratch: ChannelScratch) -> int:
    """Write each cell's gradient energy and luma, and their sums over the POOL_SIDE rows that end at it."""
    columns, rows, width = band
    pitch = 2 * width
    for x in range(_find_first_column(columns, 1, SUM_LANES), columns - 1, SUM_LANES):
        energy_sums = luma_sums = _load_sums(scratch.energy, 0) & 0
        for y in range(1, rows - 1):
            disable_unrolling()
            cell, upper = y * width + x, 2 * (y * pitch + x)
            lower = upper + pitch
            upright = _sum_magnitudes(pixels, upper, lower, (1, pitch), 1)
            diagonal = _sum_magnitudes(pixels, upper, lower, (pitch + 1, pitch - 1), DIAGONAL_WEIGHT)
            energy = (upright + ((diagonal + 1) >> 6)) >> 1  # the mean, divided by UPRIGHT_WEIGHT
            luma = _sum_cell_pixels(_load_sum_pixels(pixels, upper), _load_sum_pixels(pixels, lower), 1)
            store_vector(scratch.energy, cell, energy)
            store_vector(scratch.luma, cell, luma)
            energy_sums, luma_sums = energy_sums + energy, luma_sums + luma
            store_vector(scratch.energy_sums, cell, energy_sums)
            store_vector(scratch.luma_sums, cell, luma_sums)
            if y >= POOL_SIDE:
                energy_sums -= _load_sums(scratch.energy, cell - (POOL_SIDE - 1) * width)
                luma_sums -= _load_sums(scratch.luma, cell - (POOL_SIDE - 1) * width)
    return 0


@inline
def _sum_neighbourhood(column_sums: Uint16s, offset: int) -> Lanes:
    total = _load_strip(column_sums, offset - POOL_RADIUS)
    for dx in range(1 - POOL_RADIUS, POOL_RADIUS + 1):
        total += _load_strip(column_sums, offset + dx)
    return total


@inline
def _divide_gain(local_energy: Lanes) -> Lanes:
    divisor = convert_lanes(types.float32, local_energy) + ENERGY_EPSILON
    return convert_lanes(types.int32, (bitcast_lanes(types.float32, local_energy & 0) + EDGE_GAIN) / divisor)


@inline
def _store_bytes(target: Bytes, offset: int, words: Lanes) -> None:
    """Store int16 `words`, saturated to int8, which is one instruction."""
    store_vector(target, offset, convert_lanes(types.uint8, smax(smin(words, 127), -128)))


@jit
def _normalise_cells(band: Band, scratch: ChannelScratch, contrast: Bytes, unsmoothed: Bytes) -> int:
    """Write the gains, the `contrast` channel, and `unsmoothed` planes of gradient magnitude and luma.

    A cell's gain is inversely proportional to the gradient energy of its neighbourhood.
    """
    columns, rows, width = band
    first_column = _find_first_column(columns, GAIN_MARGIN, STRIP_WIDTH)
    for y in range(GAIN_MARGIN, rows - GAIN_MARGIN):
        for cell in range(y * width + first_column, y * width + columns - GAIN_MARGIN, STRIP_WIDTH):
            disable_unrolling()
            last_row = cell + POOL_RADIUS * width
            pairs = bitcast_lanes(types.int32, _sum_neighbourhood(scratch.energy_sums, last_row))
            gain = bitcast_lanes(types.uint16, _divide_gain(pairs & 0xFFFF) | _divide_gain(pairs >> 16) << 16)
            store_vector(scratch.gains, cell, gain)
            energy, luma = _load_strip(scratch.energy, cell), _load_strip(scratch.luma, cell)
            _store_bytes(unsmoothed, cell, multiply_high(energy * ENERGY_WEIGHT, gain))
            _store_bytes(unsmoothed, rows * width + cell, luma >> 3)
            scaled_luma, local_luma = luma * POOL_SIDE**2, _sum_neighbourhood(scratch.luma_sums, last_row)
            contrast_gain = (gain * 5) >> 5
            above = multiply_high(usub_sat(scaled_luma, local_luma), contrast_gain)
            below = multiply_high(usub_sat(local_luma, scaled_luma), contrast_gain)
            _store_bytes(contrast, cell, usub_sat(above + layout.NEUTRAL, below))
    return 0


@inline
def _compute_gradients(pixels: Bytes, centre: int, steps: tuple[int, int, int, int]) -> tuple[Lanes, ...]:
    """Return the gradient in each of an axis pair's four directions, minus the perpendicular one."""
    a, b = load_bytes(pixels, centre + steps[0]), load_bytes(pixels, centre - steps[0])
    c, d = load_bytes(pixels, centre + steps[1]), load_bytes(pixels, centre - steps[1])
    if steps[2]:
        a = average_lanes(a, load_bytes(pixels, centre + steps[2]))
        b = average_lanes(b, load_bytes(pixels, centre - steps[2]))
        c = average_lanes(c, load_bytes(pixels, centre + steps[3]))
        d = average_lanes(d, load_bytes(pixels, centre - steps[3]))
    forward, right, backward, left = usub_sat(a, b), usub_sat(c, d), usub_sat(b, a), usub_sat(d, c)
    parallel, perpendicular = forward | backward, right | left
    return (
        usub_sat(forward, perpendicular),
        usub_sat(right, parallel),
        usub_sat(backward, perpendicular),
        usub_sat(left, parallel),
    )


@jit
def _compute_edges(
    pixels: Bytes, band: Band, steps: tuple[int, int, int, int], weight: int, gains: Uint16s, target: Bytes
) -> int:
    """Write four planes of unsmoothed edges, in clockwise order.

    `steps` are the offsets to a pixel's neighbours on two perpendicular axes; then either zeros, or the
    offsets to the neighbours that those are averaged with.
    """
    columns, rows, width = band
    size, first_column = rows * width, _find_first_column(columns, GAIN_MARGIN, STRIP_WIDTH)
    for y in range(GAIN_MARGIN, rows - GAIN_MARGIN):
        for x in range(first_column, columns - GAIN_MARGIN, STRIP_WIDTH):
            disable_unrolling()
            cell, centre = y * width + x, 4 * y * width + 2 * x
            upper = _compute_gradients(pixels, centre, steps)
            lower = _compute_gradients(pixels, centre + 2 * width, steps)
            gain = _load_strip(gains, cell)
            for index in range(4):
                sums = _sum_cell_pixels(upper[index], lower[index], weight)
                _store_bytes(target, cell + index * size, multiply_high(sums, gain))
    return 0


@inline
def _apply_binomial_filter(before: Lanes, middle: Lanes, after: Lanes) -> Lanes:
    return average_lanes(average_lanes(before, after), middle)


@inline
def _load_cells(source: Bytes, cell: int, addend_offset: int) -> Lanes:
    cells = _load_strip(source, cell)
    return umin(cells + _load_strip(source, cell + addend_offset), 127) if addend_offset else cells


@inline
def _smooth_horizontally(source: Bytes, cell: int, addend_offset: int) -> Lanes:
    return _apply_binomial_filter(
        _load_cells(source, cell - 1, addend_offset),
        _load_cells(source, cell, addend_offset),
        _load_cells(source, cell + 1, addend_offset),
    )


@inline
def _smooth_strips(source: Bytes, addend_offset: int, band: Band, margin: int, target: Bytes) -> None:
    columns, rows, width = band
    for x in range(_find_first_column(columns, margin, STRIP_WIDTH), columns - margin, STRIP_WIDTH):
        cell, end = margin * width + x, (rows - margin) * width
        above = _smooth_horizontally(source, cell - width, addend_offset)
        middle = _smooth_horizontally(source, cell, addend_offset)
        while cell < end:
            disable_unrolling()
            below = _smooth_horizontally(source, cell + width, addend_offset)
            store_vector(target, cell, _apply_binomial_filter(above, middle, below))
            above, middle, cell = middle, below, cell + width


@jit
def _smooth_plane(source: Bytes, addend_offset: int, band: Band, margin: int, target: Bytes) -> int:
    """Smooth all but `margin` cells at each side of `source`.

    Unless `addend_offset` is 0, the plane at that offset in `source` is added first, with saturation.
    """
    if addend_offset:  # each case gets a loop without this test
        _smooth_strips(source, addend_offset, band, margin, target)
    else:
        _smooth_strips(source, 0, band, margin, target)
    return 0


@inline
def _compute_band(tiling: ChannelTiling, scratch: ChannelScratch, top: int, band: Band) -> None:
    """Compute the channels that depend on luma, in the `band` that starts at the tile's row `top`."""
    width, plane_size, unsmoothed = tiling.width, tiling.plane_size, scratch.unsmoothed
    size, pitch = band[1] * width, 2 * width
    pixels = offset_pointer(scratch.pixels, 2 * top * pitch)
    channels = offset_pointer(scratch.channels, layout.FIRST_PLANE * plane_size + top * width)
    contrast = offset_pointer(channels, CONTRAST * plane_size)
    _sum_cells(pixels, band, scratch)
    _normalise_cells(band, scratch, contrast, unsmoothed)
    _smooth_plane(contrast, 0, band, MARGIN, offset_pointer(channels, BROAD_CONTRAST * plane_size))
    _smooth_plane(unsmoothed, 0, band, MARGIN, offset_pointer(channels, GRADIENT_MAGNITUDE * plane_size))
    _smooth_plane(
        offset_pointer(unsmoothed, size), 0, band, MARGIN, offset_pointer(channels, LUMA * plane_size)
    )
    neighbours = 1, pitch + 1, pitch, pitch - 1, -1  # clockwise from the right
    for index in range(2 * (tiling.channel_count - FIRST_EDGE) // INTERPOLATED_CHANNEL_OFFSET):
        disable_unrolling()
        axis_pair, is_interpolated = index & 1, index >> 1 | tiling.is_interpolated
        steps = (
            neighbours[axis_pair],
            neighbours[axis_pair + 2],
            neighbours[axis_pair + 1] * is_interpolated,
            neighbours[axis_pair + 3] * is_interpolated,
        )
        weight = INTERPOLATED_WEIGHT if is_interpolated else DIAGONAL_WEIGHT if axis_pair else UPRIGHT_WEIGHT
        _compute_edges(pixels, band, steps, weight, scratch.gains, unsmoothed)
        first = axis_pair + (index >> 1) * INTERPOLATED_CHANNEL_OFFSET
        for direction in range(4):
            disable_unrolling()
            edges = offset_pointer(channels, (FIRST_EDGE + first + 2 * direction) * plane_size)
            _smooth_plane(offset_pointer(unsmoothed, direction * size), 0, band, MARGIN - 1, edges)
        for channel in range(first, first + 4, 2):
            disable_unrolling()
            edges = offset_pointer(channels, (FIRST_EDGE + channel) * plane_size)
            lines = offset_pointer(channels, (FIRST_LINE + channel) * plane_size)
            _smooth_plane(edges, 4 * plane_size, band, MARGIN, lines)


@inline
def _resample_interior(
    plane: Plane, x_axis: Axis, y_axis: Axis, region: Region, margin: int, scratch: ChannelScratch, pitch: int
) -> None:
    """Write all of `region` but `margin` pixels at each side to `scratch.pixels`."""
    left, top, columns, rows = region
    x = _find_first_column(columns, margin, STRIP_WIDTH)
    interior = left + x, top + margin, columns - margin - x, rows - 2 * margin
    target = offset_pointer(scratch.pixels, margin * pitch + x)
    resample_plane(plane, x_axis, y_axis, interior, scratch, target, pitch)


@jit
def compute_channels(
    pyramid: OctavePyramid,
    octave_index: int,
    x_axis: Axis,
    y_axis: Axis,
    tiling: ChannelTiling,
    scratch: ChannelScratch,
    region: Region,
) -> int:
    """Compute `region`, in cells, of an octave resampled along the two axes."""
    left, top, columns, rows = region
    octave = offset_pointer(pyramid.octaves, octave_index * layout.OCTAVE_SIZE)
    source_width, source_height, width = (
        octave[layout.OCTAVE_WIDTH],
        octave[layout.OCTAVE_HEIGHT],
        tiling.width,
    )
    for index in range(2):
        disable_unrolling()
        target = offset_pointer(scratch.channels, (layout.FIRST_PLANE + REDNESS + index) * tiling.plane_size)
        if pyramid.has_colour:
            chroma = offset_pointer(pyramid.pixels, octave[layout.OCTAVE_RED + index])
            _resample_interior(
                (chroma, source_width >> 1, source_height >> 1),
                (x_axis[0], x_axis[1] >> 1),
                (y_axis[0], y_axis[1] >> 1),
                (left, top, columns, rows),
                MARGIN - 1,
                scratch,
                width,
            )
            _smooth_plane(scratch.pixels, 0, (columns, rows, width), MARGIN, target)
        else:
            for cell in range(0, rows * width, STRIP_WIDTH):
                disable_unrolling()
                store_vector(target, cell, (_load_strip(target, 0) & 0) + layout.NEUTRAL)
    luma = offset_pointer(pyramid.pixels, octave[layout.OCTAVE_LUMA]), source_width, source_height
    pixel_region = 2 * left, 2 * top, 2 * columns, 2 * rows
    _resample_interior(luma, x_axis, y_axis, pixel_region, 1, scratch, 2 * width)
    for band_top in range(0, rows - 2 * MARGIN, layout.BAND_ROWS):
        band = columns, min(rows - band_top, layout.BAND_ROWS + 2 * MARGIN), width
        _compute_band(tiling, scratch, band_top, band)
    return 0
