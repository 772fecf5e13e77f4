"""Operations on vectors of bytes: pairwise products, gathering, transposition and bounded accesses."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from haarcli.jit.simd.lanes import (
    I1,
    I8,
    I16,
    I32,
    I64,
    Lanes,
    Lowering,
    emit_broadcast,
    emit_call,
    emit_concatenation,
    emit_pointer,
    emit_shuffle,
    emit_split,
)
from haarcli.jit.simd.shuffles import SEGMENT_SIZE, emit_segment_shuffle, find_byte_shuffle
from haarcli.jit.target import has_feature

# The required CPU feature, LLVM intrinsic and byte count of each form of PMADDUBSW, widest first.
_X86_PAIR_PRODUCTS = (
    ("avx512bw", "llvm.x86.avx512.pmaddubs.w.512", 64),
    ("avx2", "llvm.x86.avx2.pmadd.ub.sw", 32),
    ("ssse3", "llvm.x86.ssse3.pmadd.ub.sw.128", 16),
)


@intrinsic
def multiply_add_bytes(_: Any, unsigned: Any, signed: Any) -> Lowering:
    """Return the dot product of each pair of `unsigned` and `signed` bytes, which must fit an int16.

    `signed` may be a scalar.
    """
    result = Lanes(types.uint16, unsigned.count // 2)

    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        operands = values[0], emit_broadcast(context, builder, values[1], signed, unsigned)
        for feature, name, size in _X86_PAIR_PRODUCTS:
            if size <= unsigned.count and has_feature(feature):
                chunks = zip(*(emit_split(builder, operand, size) for operand in operands), strict=True)
                parts = [emit_call(builder, name, ir.VectorType(I16, size // 2), *chunk) for chunk in chunks]
                return emit_concatenation(builder, parts)
        word_type = ir.VectorType(I16, result.count)
        left, right = (builder.bitcast(operand, word_type) for operand in operands)
        shift = word_type([8] * result.count)
        low = (
            builder.and_(left, word_type([255] * result.count)),
            builder.ashr(builder.shl(right, shift), shift),
        )
        high = builder.lshr(left, shift), builder.ashr(right, shift)
        return builder.add(builder.mul(*low), builder.mul(*high))

    return result(unsigned, signed), emit_ir


@intrinsic
def transpose_bytes(
    _: Any, source: Any, row_starts: Any, source_offset: Any, target: Any, target_pitch: Any
) -> Lowering:
    """Copy `source[row_starts[row] + source_offset + column]` to `target[column * target_pitch + row]`.

    There are 2 * SEGMENT_SIZE rows and SEGMENT_SIZE columns.
    """
    size, half = SEGMENT_SIZE, SEGMENT_SIZE // 2

    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        def load_row(row: int) -> Any:
            start = builder.load(emit_pointer(context, builder, row_starts, values[1], I64(row), 1), align=8)
            index = builder.add(values[2], builder.extract_element(start, I32(0)))
            return builder.load(emit_pointer(context, builder, source, values[0], index, size), align=1)

        def interleave_segments(first: Any, second: Any, start: int) -> Any:
            indices = (
                lane // size * size + start + lane % size // 2 + lane % 2 * 2 * size
                for lane in range(2 * size)
            )
            return emit_shuffle(builder, first, second, indices)

        rows = [emit_concatenation(builder, [load_row(row), load_row(row + size)]) for row in range(size)]
        for _stage in range(4):  # each rotates the 8 bits of (row, column) by one
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [interleave_segments(*pair, start) for pair in pairs for start in (0, half)]
        for column, vector in enumerate(rows):
            index = builder.mul(values[4], I64(column))
            builder.store(vector, emit_pointer(context, builder, target, values[3], index, 2 * size), align=1)

    return types.void(source, row_starts, types.int64, target, types.int64), emit_ir


@intrinsic
def gather_byte_pairs(_: Any, array: Any, offsets: Any, start: Any) -> Lowering:
    """Return the uint16 `array[i] | array[i + 1] << 8` for each `i` of the uint32 `offsets[start:][:16]`."""
    result = Lanes(types.uint16)

    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        pointer = emit_pointer(context, builder, offsets, values[1], values[2], result.count)
        pointer, pairs = builder.bitcast(pointer, I32.as_pointer()), context.get_value_type(result)(None)
        for lane in range(result.count):
            index = builder.zext(builder.load(builder.gep(pointer, [I64(lane)])), I64)
            pair = builder.bitcast(
                emit_pointer(context, builder, array, values[0], index, 2), I16.as_pointer()
            )
            pairs = builder.insert_element(pairs, builder.load(pair, align=1), I32(lane))
        return pairs

    return result(array, offsets, types.int64), emit_ir


@intrinsic
def shuffle_segments(_: Any, array: Any, offset: Any, starts: Any, indices: Any) -> Lowering:
    """Return `array[offset + starts[lane // SEGMENT_SIZE] + indices[lane]]` for each lane of byte `indices`.

    `starts` is a tuple of int64. An index is below SEGMENT_SIZE, or has its top bit set, which gives 0.
    """

    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        offsets = (builder.add(values[1], builder.extract_value(values[2], i)) for i in range(len(starts)))
        pointers = [emit_pointer(context, builder, array, values[0], i, SEGMENT_SIZE) for i in offsets]
        if find_byte_shuffle(indices.count):
            segments = emit_concatenation(builder, [builder.load(pointer, align=1) for pointer in pointers])
            return emit_segment_shuffle(builder, segments, values[3])
        zeros = values[3].type(None)
        result = positions = builder.and_(values[3], zeros.type([SEGMENT_SIZE - 1] * indices.count))
        for lane in range(indices.count):
            position = builder.zext(builder.extract_element(positions, I32(lane)), I32)
            segment = builder.bitcast(pointers[lane // SEGMENT_SIZE], I8.as_pointer())
            result = builder.insert_element(result, builder.load(builder.gep(segment, [position])), I32(lane))
        return builder.select(builder.icmp_signed("<", values[3], zeros), zeros, result)

    return indices(array, types.int64, starts, indices), emit_ir


@intrinsic
def deinterleave_triples(_: Any, lanes: Any) -> Lowering:
    """Return three vectors: of the first, the second and the third lane of each triple."""
    result = types.UniTuple(Lanes(lanes.dtype, lanes.count // 3), 3)

    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        parts = [
            emit_shuffle(builder, values[0], values[0], range(start, lanes.count, 3)) for start in range(3)
        ]
        return context.make_tuple(builder, result, parts)

    return result(lanes), emit_ir


def _emit_tail_copy(builder: Any, target: Any, source: Any, count: Any) -> None:
    pointers = (builder.bitcast(pointer, I8.as_pointer()) for pointer in (target, source))
    emit_call(builder, "llvm.memcpy.p0.p0.i64", ir.VoidType(), *pointers, count, I1(0))


def _emit_stack_slot(builder: Any, vector_type: Any) -> Any:
    with builder.goto_entry_block():
        return builder.alloca(vector_type)


def make_bounded_loader(count: int) -> Any:
    """Return an intrinsic `(array, index, end)` that loads `count` bytes. Lanes from `end` on are 0."""

    @intrinsic
    def load_bounded(_: Any, array: Any, index: Any, end: Any) -> Lowering:
        def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            slot, remaining = (
                _emit_stack_slot(builder, ir.VectorType(I8, count)),
                builder.sub(values[2], values[1]),
            )
            with builder.if_else(builder.icmp_signed(">=", remaining, I64(count)), likely=True) as (
                whole,
                tail,
            ):
                with whole:
                    whole_pointer = emit_pointer(context, builder, array, values[0], values[1], count)
                    whole_block = builder.block
                with tail:
                    builder.store(ir.VectorType(I8, count)(None), slot)
                    _emit_tail_copy(
                        builder,
                        slot,
                        emit_pointer(context, builder, array, values[0], values[1], 1),
                        remaining,
                    )
                    tail_block = builder.block
            pointer = builder.phi(slot.type)
            pointer.add_incoming(whole_pointer, whole_block)
            pointer.add_incoming(slot, tail_block)
            return builder.load(pointer, align=1)

        return Lanes(types.uint8, count)(array, types.int64, types.int64), emit_ir

    return load_bounded


@intrinsic
def store_bounded(_: Any, array: Any, index: Any, end: Any, lanes: Any) -> Lowering:
    """Store byte `lanes` at `array[index]`, except those from `end` on."""

    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        slot, remaining = _emit_stack_slot(builder, values[3].type), builder.sub(values[2], values[1])
        with builder.if_else(builder.icmp_signed(">=", remaining, I64(lanes.count)), likely=True) as (
            whole,
            tail,
        ):
            with whole:
                builder.store(
                    values[3],
                    emit_pointer(context, builder, array, values[0], values[1], lanes.count),
                    align=1,
                )
            with tail:
                builder.store(values[3], slot)
                _emit_tail_copy(
                    builder, emit_pointer(context, builder, array, values[0], values[1], 1), slot, remaining
                )

    return types.void(array, types.int64, types.int64, lanes), emit_ir
