"""Reject windows by an upper bound of a stage's sum, which is computed in int16; see `integral.bounds`."""

from numba import types

from haarcli.jit.arrays import Floats, Int32s, Uint16s, Vector
from haarcli.jit.compiler import inline, offset_pointer
from haarcli.jit.simd import (
    broadcast_word,
    convert_lanes,
    convert_to_native_mask,
    count_offset_words,
    disable_unrolling,
    load_full_vector,
    make_zero_vector,
    multiply_high_signed,
    pack_mask_bits,
    select_lanes,
    store_vector,
)
from haarcli.scan.integral import layout
from haarcli.scan.integral.kernels.features import compute_integer_value
from haarcli.scan.integral.kernels.integrals import compute_rect_sum
from haarcli.scan.integral.kernels.nodes import (
    NodeFunction,
    NodeReader,
    StageGroup,
    add_gain,
    add_stage_gains,
)


@inline
def store_norms(target: Uint16s, index: int, norms: Vector, scale: float) -> None:
    """Store the float32 `norms`, multiplied by `scale` and rounded, at `target[index]`."""
    rounded = convert_lanes(types.int32, norms * scale + 0.5)
    store_vector(target, index, convert_lanes(types.uint16, rounded))


@inline
def _compute_scaled_value(integrals: tuple[Uint16s, ...], record: Int32s) -> Vector:
    """Approximate the value of a GENERAL feature. A strip's sum is halved, so that it fits int16."""
    value, offset = make_zero_vector(integrals, types.uint16), layout.NODE_OPERANDS + 1
    for _ in range(record[layout.NODE_OPERANDS]):
        disable_unrolling()
        half_sum = compute_rect_sum(integrals, record, offset + 1, 0) >> 1
        value += multiply_high_signed(half_sum, broadcast_word(half_sum, record[offset]))
        offset += 1 + count_offset_words(integrals)
    return value


@inline
def _exceeds_threshold(value: Vector, norm: Vector, threshold: int) -> Vector:
    return multiply_high_signed(norm, broadcast_word(norm, threshold)) < value


@inline
def add_haar_bound(
    total: Vector, reader: NodeReader, form: int, integrals: tuple[Uint16s, ...], norm: Vector, record: Int32s
) -> Vector:
    """Add the gain of the Haar node `record`. A value within rounding error takes the larger leaf."""
    if form == layout.GENERAL:
        value = _compute_scaled_value(integrals, record)
    else:
        k = record[layout.NODE_OPERANDS]
        value = compute_integer_value(integrals, record, form, k, layout.NODE_OPERANDS + 1)
    right = _exceeds_threshold(value, norm, record[layout.NODE_THRESHOLD])
    if reader.flags & layout.HAS_TREES and record[layout.NODE_CHILD_MASKS]:
        is_ambiguous = right ^ _exceeds_threshold(value, norm, record[layout.NODE_OPPOSITE_THRESHOLD])
        total = select_lanes(is_ambiguous, layout.BOUND_RANGE, total)
    return add_gain(total, reader, record, convert_to_native_mask(right, total) ^ -1)


@inline
def apply_stage_bounds(
    add_node: NodeFunction,
    reader: NodeReader,
    group: StageGroup,
    integrals: tuple[Uint16s, ...],
    _scores: tuple[Floats, ...],
    norms: tuple[Uint16s, ...],
    alive: int,
) -> int:
    """Return the windows of the bit mask `alive` that may pass `group`."""
    norm = load_full_vector(norms, 0)
    for stage in range(group.length):
        disable_unrolling()
        record = offset_pointer(group.stages, stage * layout.STAGE_SIZE)
        margin = broadcast_word(norm, record[layout.STAGE_INITIAL_MARGIN])
        alive &= pack_mask_bits(add_stage_gains(add_node, margin, reader, integrals, norm, record) >= 0)
    return alive
