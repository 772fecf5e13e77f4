"""Compute Haar and LBP features on blocks of windows.

`integrals` start at the block's origin, and `offset` is that of a feature's look-ups in `nodes`.
"""

from numba import types

from haarcli.jit.arrays import Int32s, IntegralValues, Vector
from haarcli.jit.compiler import inline, offset_pointer
from haarcli.jit.simd import (
    average_lanes,
    bitcast_lanes,
    bitcast_to_float,
    broadcast_word,
    compare_unsigned_ge,
    compute_power_of_two,
    concatenate_blocks,
    convert_lanes,
    count_offset_words,
    disable_unrolling,
    expand_mask,
    load_four_offsets,
    load_full_vector,
    load_two_integral_offsets,
    make_zero_vector,
    select_lanes,
    shuffle_bytes,
    sign_extend,
    subtract_with_barrier,
)
from haarcli.scan.integral import layout
from haarcli.scan.integral.kernels.integrals import compute_rect_sum, load_four_corners


@inline
def _sum_four_corners(integrals: IntegralValues, nodes: Int32s, offset: int, first: int) -> Vector:
    a, b, c, d = load_four_corners(integrals, nodes, offset, first)
    return a + b + c + d


@inline
def _sum_weighted_rects(integrals: IntegralValues, nodes: Int32s, count: int, offset: int) -> Vector:
    value = make_zero_vector(integrals, types.float32)
    total = make_zero_vector(integrals, types.int32)
    for _ in range(count):
        disable_unrolling()
        total += convert_lanes(types.int32, compute_rect_sum(integrals, nodes, offset + 1, 0))
        if nodes[offset]:
            value += convert_lanes(types.float32, total) * bitcast_to_float(nodes[offset])
            total = make_zero_vector(integrals, types.int32)
        offset += 1 + count_offset_words(integrals)
    return value


@inline
def compute_integer_value(integrals: IntegralValues, nodes: Int32s, form: int, k: int, offset: int) -> Vector:
    """Return the value of an EDGE, PAIR or CHECKER feature. `k` is the form's first operand.

    It is exact, as OpenCV's floats are in that range: integrals may wrap, but values do not.
    """
    if form == layout.CHECKER:
        centre = load_full_vector(integrals, load_two_integral_offsets(integrals, nodes, offset, 8)[0])
        outer_sum = _sum_four_corners(integrals, nodes, offset, 0) - (
            _sum_four_corners(integrals, nodes, offset, 4) << 1
        )
        return (outer_sum + (centre << 2)) * broadcast_word(centre, k)
    value = compute_rect_sum(integrals, nodes, offset, 0)
    if form == layout.PAIR:
        return value + compute_rect_sum(integrals, nodes, offset, 4) * broadcast_word(value, k)
    a, b = load_two_integral_offsets(integrals, nodes, offset, 4)
    return value + (load_full_vector(integrals, a) - load_full_vector(integrals, b) << 1)


@inline
def compute_haar_value(integrals: IntegralValues, nodes: Int32s, form: int, k: int, offset: int) -> Vector:
    """Return a Haar feature's float32 value before normalisation."""
    if form == layout.GENERAL:
        return _sum_weighted_rects(integrals, nodes, k, offset)
    value = compute_integer_value(integrals, nodes, form, k, offset)
    return convert_lanes(types.float32, sign_extend(types.int32, value))


@inline
def _load_corner_differences(
    block: IntegralValues, start: int, columns: tuple[int, int, int, int], sign_bit: int
) -> tuple[Vector, Vector, Vector]:
    """Subtract adjacent corners of the grid row at `start`, after XORing every second one with `sign_bit`."""
    row = (offset_pointer(block, start),)
    a, b = load_full_vector(row, columns[0]), load_full_vector(row, columns[1]) ^ sign_bit
    c, d = load_full_vector(row, columns[2]), load_full_vector(row, columns[3]) ^ sign_bit
    return subtract_with_barrier(b, a), subtract_with_barrier(c, b), subtract_with_barrier(d, c)


@inline
def _prepend_code_bit(code: Vector, below: Vector, above: Vector, centre: Vector) -> Vector:
    """Shift `code` right, and set its top bit where the cell is below `centre`, by averaging with a mask."""
    return average_lanes(code, expand_mask(subtract_with_barrier(below, above) < centre, code))


@inline
def _compute_inverted_code(
    block: IntegralValues, columns: tuple[int, int, int, int], row_pitch: int
) -> Vector:
    """Return the complement of the LBP code, in the upper byte of uint16 lanes."""
    # Each cell has one corner whose sign bit is flipped, so a signed comparison orders the unsigned sums.
    sign_bit = 1 << 8 * count_offset_words(block) - 1
    r1 = _load_corner_differences(block, row_pitch, columns, sign_bit)
    r2 = _load_corner_differences(block, 2 * row_pitch, columns, 0)
    centre = subtract_with_barrier(r2[1], r1[1])
    code = (
        expand_mask(subtract_with_barrier(r2[0], r1[0]) < centre, make_zero_vector((block,), types.uint16))
        << 15
    )
    r3 = _load_corner_differences(block, 3 * row_pitch, columns, sign_bit)
    code = _prepend_code_bit(code, r3[0], r2[0], centre)
    code = _prepend_code_bit(code, r3[1], r2[1], centre)
    code = _prepend_code_bit(code, r3[2], r2[2], centre)
    code = _prepend_code_bit(code, r2[2], r1[2], centre)
    r0 = _load_corner_differences(block, 0, columns, 0)
    code = _prepend_code_bit(code, r1[2], r0[2], centre)
    code = _prepend_code_bit(code, r1[1], r0[1], centre)
    return _prepend_code_bit(code, r1[0], r0[0], centre)


@inline
def evaluate_lbp_split(integrals: tuple[IntegralValues, ...], nodes: Int32s, offset: int) -> Vector:
    """Return the mask of windows whose LBP code is not in the node's 256-bit subset, and so go right."""
    columns = load_four_offsets(integrals, nodes, offset + 8, 0)
    row_pitch = load_two_integral_offsets(integrals, nodes, offset + 8, 4)[0] - columns[0]
    # One block at a time, since two would spill registers.
    first = _compute_inverted_code(integrals[0], columns, row_pitch)
    last = _compute_inverted_code(integrals[-1], columns, row_pitch)
    code = bitcast_lanes(types.uint8, first >> 8 | last)
    byte = code >> 3 & 15
    subset_byte = select_lanes(
        code < 0, shuffle_bytes(nodes, offset + 4, byte), shuffle_bytes(nodes, offset, byte)
    )
    bits = bitcast_lanes(types.uint16, subset_byte & compute_power_of_two(code & 7))
    return compare_unsigned_ge(
        make_zero_vector(integrals, types.uint16), concatenate_blocks(integrals, bits & 0xFF, bits >> 8)
    )
