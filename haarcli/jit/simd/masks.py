"""Masks, the results of comparisons. AVX-512 holds a mask as bits, and other processors as full lanes."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from haarcli.jit.compiler import inline
from haarcli.jit.simd.lanes import (
    I1,
    I8,
    I32,
    I64,
    Lanes,
    Lowering,
    emit_broadcast,
    emit_call,
    emit_pointer,
    emit_shuffle,
)
from haarcli.jit.target import has_feature, is_wasm_target

MASKS_ARE_BITS = has_feature("avx512bw")


@intrinsic
def compare_unsigned_ge(_: Any, lanes: Any, other: Any) -> Lowering:
    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        right = emit_broadcast(context, builder, values[1], other, lanes)
        return builder.icmp_unsigned(">=", values[0], right)

    return Lanes(types.boolean, lanes.count)(lanes, other), emit_ir


@intrinsic
def select_lanes(_: Any, mask: Any, if_true: Any, if_false: Any) -> Lowering:
    """Select lane by lane. Either operand may be a scalar; if both are, the result is int32."""
    vector_types = [operand for operand in (if_true, if_false) if isinstance(operand, Lanes)]
    lanes = vector_types[0] if vector_types else Lanes(types.int32, mask.count)

    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.select(
            values[0],
            emit_broadcast(context, builder, values[1], if_true, lanes),
            emit_broadcast(context, builder, values[2], if_false, lanes),
        )

    return lanes(mask, if_true, if_false), emit_ir


def _emit_wasm_bitmask(builder: Any, mask: Any) -> Any:
    """LLVM aborts on the portable form for over 16 lanes, which it would also rebuild from parts."""
    lanes, bits = builder.sext(mask, ir.VectorType(I8, mask.type.count)), I64(0)
    for start in range(0, mask.type.count, 16):
        part = emit_shuffle(builder, lanes, lanes.type(None), range(start, start + 16))
        part_bits = builder.zext(emit_call(builder, "llvm.wasm.bitmask.v16i8", I32, part), I64)
        bits = builder.or_(bits, builder.shl(part_bits, I64(start)))
    return bits


@intrinsic
def pack_mask_bits(_: Any, mask: Any) -> Lowering:
    """Return `mask` as an integer, with lane 0 in bit 0."""

    def emit_ir(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        if is_wasm_target():
            return _emit_wasm_bitmask(builder, values[0])
        return builder.zext(builder.bitcast(values[0], ir.IntType(mask.count)), I64)

    return types.int64(mask), emit_ir


def emit_optimisation_barrier(builder: Any, operation: str, result_type: Any, *operands: Any) -> Any:
    """Emit an integer `operation` as a vector-predication intrinsic, which LLVM does not rewrite."""
    count = result_type.count
    overload_types = (
        [result_type, operands[0].type] if len(operands) == 1 else [result_type]
    )  # a cast has two
    suffix = ".".join(f"v{count}i{vector_type.element.width}" for vector_type in overload_types)
    full_mask = ir.VectorType(I1, count)([1] * count)
    return emit_call(builder, f"llvm.vp.{operation}.{suffix}", result_type, *operands, full_mask, I32(count))


@intrinsic
def subtract_with_barrier(_: Any, lanes: Any, other: Any) -> Lowering:
    """Like `-`, but exempt from reassociation, which would undo the reuse of common differences."""

    def emit_ir(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return emit_optimisation_barrier(builder, "sub", values[0].type, *values)

    return lanes(lanes, lanes), emit_ir


@intrinsic
def expand_mask(_: Any, mask: Any, like: Any) -> Lowering:
    """Return integers of the type of `like`, which have all bits set where `mask` is, and are 0 elsewhere."""

    def emit_ir(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return emit_optimisation_barrier(builder, "sext", values[1].type, values[0])

    return like(mask, like), emit_ir


convert_to_native_mask = inline(lambda mask, like: mask) if MASKS_ARE_BITS else expand_mask
"""`convert_to_native_mask(mask, like)` is the form that is fastest to combine, store and apply to the
integers `like`. `^ -1` inverts it."""


@intrinsic
def add_masked(_: Any, mask: Any, lanes: Any, amount: Any) -> Lowering:
    """Add `amount` to the `lanes` in which `mask` is set. `mask` may be boolean or native."""

    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        is_set, total = values[0], values[1]
        addend = emit_broadcast(context, builder, values[2], amount, lanes)
        if MASKS_ARE_BITS:
            return builder.select(
                is_set, emit_optimisation_barrier(builder, "add", total.type, total, addend), total
            )
        masked_addend = builder.and_(builder.sext(is_set, total.type), addend)
        return emit_optimisation_barrier(builder, "add", total.type, total, masked_addend)

    return lanes(mask, lanes, amount), emit_ir


def _emit_mask_pointer(
    context: Any, builder: Any, words_type: Any, words: Any, index: Any, mask: Lanes
) -> Any:
    word_count = 2 if MASKS_ARE_BITS else mask.count * mask.dtype.bitwidth // 32
    mask_type = ir.IntType(mask.count) if MASKS_ARE_BITS else context.get_value_type(mask)
    return builder.bitcast(
        emit_pointer(context, builder, words_type, words, index, word_count), mask_type.as_pointer()
    )


@intrinsic
def store_mask(_: Any, words: Any, index: Any, mask: Any) -> Lowering:
    """Store a native `mask` at `words[index]`. It occupies at most one int32 for each lane."""

    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        bits = builder.bitcast(values[2], ir.IntType(mask.count)) if MASKS_ARE_BITS else values[2]
        builder.store(bits, _emit_mask_pointer(context, builder, words, values[0], values[1], mask), align=4)

    return types.void(words, types.int64, mask), emit_ir


@intrinsic
def load_mask(_: Any, words: Any, index: Any, like: Any) -> Lowering:
    """Load a native mask with the type of `like` from `words[index]`."""

    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        pointer = _emit_mask_pointer(context, builder, words, values[0], values[1], like)
        return builder.bitcast(builder.load(pointer, align=4), values[2].type)

    return like(words, types.int64, like), emit_ir
