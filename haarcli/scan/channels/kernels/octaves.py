"""Convert an image to luma and chroma at every octave.

A row's last vector extends into the next row, which is written afterwards. Only the end of a plane, and of
the image, which has no padding, bounds a vector.
"""

from numba import types

from haarcli.jit import LANES
from haarcli.jit.arrays import Bytes
from haarcli.jit.compiler import inline, jit, offset_pointer
from haarcli.jit.simd import (
    Lanes,
    bitcast_lanes,
    convert_lanes,
    deinterleave_triples,
    disable_unrolling,
    load_double_width,
    load_vector,
    make_bounded_loader,
    multiply_add_bytes,
    smax,
    smin,
    store_bounded,
)
from haarcli.scan.channels import layout
from haarcli.scan.channels.layout import OctavePyramid

RED_GAIN = 23  # out of 32; that of Cr in YCrCb
BLUE_GAIN = 18  # out of 32; that of Cb
PIXEL_LANES = 2 * LANES

_load_grey_pixels = make_bounded_loader(PIXEL_LANES)
_load_colour_pixels = make_bounded_loader(3 * PIXEL_LANES)


@jit
def _convert_to_luma(image: Bytes, has_colour: int, size: int, luma: Bytes) -> int:
    for index in range(0, size, PIXEL_LANES):
        disable_unrolling()
        if has_colour:
            components = deinterleave_triples(_load_colour_pixels(image, 3 * index, 3 * size))
            blue = bitcast_lanes(types.uint16, components[0])
            green = bitcast_lanes(types.uint16, components[1])
            red = bitcast_lanes(types.uint16, components[2])
            even = (blue & 255) * 29 + (green & 255) * 150 + (red & 255) * 77 + 128
            odd = (blue >> 8) * 29 + (green >> 8) * 150 + (red >> 8) * 77 + 128
            values = bitcast_lanes(types.uint8, even >> 8 | odd & 0xFF00)
        else:
            values = _load_grey_pixels(image, index, size)
        store_bounded(luma, index, size, values)
    return 0


@inline
def _sum_four_pixels(upper: Lanes, lower: Lanes) -> Lanes:
    return multiply_add_bytes(upper, 1) + multiply_add_bytes(lower, 1)


@jit
def _downsample_image(source: Bytes, width: int, height: int, target: Bytes) -> int:
    """Write the means of 2x2 pixels. An odd last row or column is dropped."""
    columns, rows = width >> 1, height >> 1
    for y in range(rows):
        for x in range(0, columns, LANES):
            disable_unrolling()
            upper = 2 * (y * width + x)
            sums = _sum_four_pixels(
                load_double_width(source, upper), load_double_width(source, upper + width)
            )
            store_bounded(
                target, y * columns + x, rows * columns, convert_lanes(types.uint8, (sums + 2) >> 2)
            )
    return 0


@inline
def _compute_differences(upper: Lanes, lower: Lanes, luma: Lanes, gain: int) -> Lanes:
    """Return the chroma of 2x2 pixels, from two rows of one component and their mean `luma`."""
    scaled = (_sum_four_pixels(upper, lower) - luma * 4) * gain + (128 * layout.NEUTRAL + 64)
    return convert_lanes(types.uint8, smin(smax(scaled, 0), 128 * 127) >> 7)


@jit
def _compute_chroma(image: Bytes, luma: Bytes, width: int, height: int, red: Bytes, blue: Bytes) -> int:
    """Write the differences between two components of the BGR `image` and the half-size `luma`."""
    columns, rows, image_size = width >> 1, height >> 1, 3 * width * height
    for y in range(rows):
        for x in range(0, columns, LANES):
            disable_unrolling()
            cell, start = y * columns + x, 6 * (y * width + x)
            upper = deinterleave_triples(_load_colour_pixels(image, start, image_size))
            lower = deinterleave_triples(_load_colour_pixels(image, start + 3 * width, image_size))
            means = convert_lanes(types.uint16, load_vector(luma, cell))
            store_bounded(
                red, cell, rows * columns, _compute_differences(upper[2], lower[2], means, RED_GAIN)
            )
            store_bounded(
                blue, cell, rows * columns, _compute_differences(upper[0], lower[0], means, BLUE_GAIN)
            )
    return 0


@jit
def fill_octaves(image: Bytes, pyramid: OctavePyramid, count: int) -> int:
    """Fill `count` octaves from a grey or BGR `image`. The last octave must be at least 1x1."""
    pixels, octaves = pyramid.pixels, pyramid.octaves
    size = octaves[layout.OCTAVE_WIDTH] * octaves[layout.OCTAVE_HEIGHT]
    _convert_to_luma(image, pyramid.has_colour, size, offset_pointer(pixels, octaves[layout.OCTAVE_LUMA]))
    for row in range(0, (count - 1) * layout.OCTAVE_SIZE, layout.OCTAVE_SIZE):
        next_row = row + layout.OCTAVE_SIZE
        width = octaves[row + layout.OCTAVE_WIDTH]
        height = octaves[row + layout.OCTAVE_HEIGHT]
        next_luma = offset_pointer(pixels, octaves[next_row + layout.OCTAVE_LUMA])
        _downsample_image(offset_pointer(pixels, octaves[row + layout.OCTAVE_LUMA]), width, height, next_luma)
        if not pyramid.has_colour:
            continue
        red = offset_pointer(pixels, octaves[row + layout.OCTAVE_RED])
        blue = offset_pointer(pixels, octaves[row + layout.OCTAVE_BLUE])
        if row:
            previous = offset_pointer(octaves, row - layout.OCTAVE_SIZE)
            _downsample_image(offset_pointer(pixels, previous[layout.OCTAVE_RED]), width, height, red)
            _downsample_image(offset_pointer(pixels, previous[layout.OCTAVE_BLUE]), width, height, blue)
        else:
            _compute_chroma(image, next_luma, width, height, red, blue)
    return 0
