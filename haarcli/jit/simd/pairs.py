"""Gather pairs of adjacent uint16 elements at ascending indices, for linear interpolation."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from haarcli.jit.compiler import inline
from haarcli.jit.simd.lanes import (
    I8,
    I32,
    I64,
    Lanes,
    Lowering,
    broadcast_scalar,
    disable_unrolling,
    emit_call,
    emit_concatenation,
    emit_pointer,
    emit_shuffle,
)
from haarcli.jit.simd.masks import select_lanes
from haarcli.jit.simd.memory import load_vector
from haarcli.jit.simd.shuffles import emit_segment_shuffle, find_byte_shuffle
from haarcli.jit.target import LANES, has_feature

_HAS_UINT16_PERMUTE = has_feature("avx512bw")  # one instruction permutes the 16-bit lanes of two vectors
# `load_nearby_pairs` reads one table for each group of PAIR_GROUP lanes. It needs a shuffle instruction,
# and indices that grow by at most MAX_PAIR_STRIDE per lane.
PAIR_GROUP = LANES if _HAS_UINT16_PERMUTE else 2
MAX_PAIR_STRIDE = 4 if _HAS_UINT16_PERMUTE else 5 if find_byte_shuffle(2 * LANES) else 0


@inline
def encode_pair_position(position: int) -> int:
    """Return the `controls` word of `load_nearby_pairs` for a pair at `position` in its group's table."""
    return position * 0x10001 + 0x10000 if _HAS_UINT16_PERMUTE else position * 0x02020202 + 0x03020100


@intrinsic
def _permute_pairs(_: Any, array: Any, start: Any, indices: Any) -> Lowering:
    """Index the uint16 `array[start : start + 64]` by each half of `indices`. Requires AVX-512."""

    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        lower, upper = (
            builder.load(emit_pointer(context, builder, array, values[0], index, 32), align=1)
            for index in (values[1], builder.add(values[1], I64(32)))
        )
        name = "llvm.x86.avx512.vpermi2var.hi.512"
        result = emit_call(builder, name, lower.type, lower, builder.bitcast(values[2], lower.type), upper)
        return builder.bitcast(result, values[2].type)

    return Lanes(types.int32)(array, types.int64, indices), emit_ir


@intrinsic
def _gather_pairs(_: Any, array: Any, indices: Any, offset: Any) -> Lowering:
    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        index_pointer = emit_pointer(context, builder, indices, values[1], values[2], LANES)
        index_pointer = builder.bitcast(index_pointer, I64.as_pointer())
        result = ir.VectorType(I32, LANES)(ir.Undefined)
        for lane in range(LANES):
            index_pair = builder.load(builder.gep(index_pointer, [I64(lane // 2)]), align=4)
            index = builder.sext(builder.trunc(builder.lshr(index_pair, I64(lane % 2 * 32)), I32), I64)
            pointer = emit_pointer(context, builder, array, values[0], index, 2)
            pair = builder.load(builder.bitcast(pointer, I32.as_pointer()), align=2)
            result = builder.insert_element(result, pair, I32(lane))
        return result

    return Lanes(types.int32)(array, indices, types.int64), emit_ir


@inline
def _load_pairs_by_permutation(array: Any, indices: Any, offset: int) -> Any:
    pairs, start, positions = broadcast_scalar(types.int32, 0), indices[offset], load_vector(indices, offset)
    while start <= indices[offset + LANES - 1]:
        disable_unrolling()
        relative = positions - start
        index_pairs = (relative | relative << 16) + 0x10000
        pairs = select_lanes(relative >= 0, _permute_pairs(array, start, index_pairs), pairs)
        start += 63  # 64 elements contain 63 adjacent pairs
    return pairs


load_adjacent_pairs = _load_pairs_by_permutation if _HAS_UINT16_PERMUTE else _gather_pairs
"""`load_adjacent_pairs(array, indices, offset)` is `array[i] | array[i + 1] << 16` for each `i` of the
ascending `indices[offset : offset + 16]`. `array` is uint16, and may be read up to 64 elements further."""


@intrinsic
def _shuffle_pairs(_: Any, array: Any, indices: Any, controls: Any, offset: Any) -> Lowering:
    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        def load_elements(argument: int, index: Any, count: int) -> Any:
            array_type = (array, indices, controls)[argument]
            return builder.load(
                emit_pointer(context, builder, array_type, values[argument], index, count), align=1
            )

        def load_table(lane: int) -> Any:
            start = builder.extract_element(load_elements(1, builder.add(values[3], I64(lane)), 1), I32(0))
            return load_elements(0, builder.sext(start, I64), 8)

        result_type, byte_type = ir.VectorType(I32, LANES), ir.VectorType(I8, 4 * LANES)
        positions = builder.bitcast(load_elements(2, values[3], LANES), byte_type)
        # A 128-bit segment of the result has two groups, so it is blended from two shuffles.
        tables = (emit_concatenation(builder, [*map(load_table, range(first, LANES, 4))]) for first in (0, 2))
        lower, upper = (
            builder.bitcast(
                emit_segment_shuffle(builder, builder.bitcast(table, byte_type), positions), result_type
            )
            for table in tables
        )
        return emit_shuffle(builder, lower, upper, (lane + LANES * (lane // 2 % 2) for lane in range(LANES)))

    return Lanes(types.int32)(array, indices, controls, types.int64), emit_ir


if _HAS_UINT16_PERMUTE:
    load_nearby_pairs = inline(
        lambda array, indices, controls, offset: _permute_pairs(
            array, indices[offset], load_vector(controls, offset)
        )
    )
elif MAX_PAIR_STRIDE:
    load_nearby_pairs = _shuffle_pairs
else:
    load_nearby_pairs = inline(
        lambda array, indices, _controls, offset: _gather_pairs(array, indices, offset)
    )
"""`load_nearby_pairs(array, indices, controls, offset)` is `load_adjacent_pairs` for small strides."""
