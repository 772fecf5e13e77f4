"""Operations that move values between lanes: reductions, table look-ups and transposition."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from haarcli.jit.simd.lanes import (
    I8,
    I16,
    I32,
    I64,
    Lanes,
    Lowering,
    emit_call,
    emit_concatenation,
    emit_pointer,
    emit_shuffle,
    emit_split,
)
from haarcli.jit.target import LANES, count_block_lanes, get_target_triple, has_feature, is_wasm_target

SEGMENT_SIZE = 16  # bytes; x86 and ARM shuffle and interleave lanes within such a segment
_SEGMENT_BITS = 8 * SEGMENT_SIZE
_ARMV7_BYTE_SHUFFLE = "llvm.arm.neon.vtbl2"  # its operands are halves of vectors
# The required CPU feature, LLVM intrinsic and lane count of each form of PSHUFB, widest first.
_X86_BYTE_SHUFFLES = (
    ("avx512bw", "llvm.x86.avx512.pshuf.b.512", 64),
    ("avx2", "llvm.x86.avx2.pshuf.b", 32),
    ("ssse3", "llvm.x86.ssse3.pshuf.b.128", 16),
)


@intrinsic
def compute_prefix_sum(_: Any, lanes: Any) -> Lowering:
    """Return the inclusive prefix sum of integer `lanes`."""

    def emit_ir(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        total, zeros, count = values[0], values[0].type(None), lanes.count
        for size in (1 << power for power in range(count.bit_length() - 1)):
            # Each odd block of `size` lanes adds the last lane of the block before it.
            indices = (lane // size * size - 1 if lane & size else count + lane for lane in range(count))
            total = builder.add(total, emit_shuffle(builder, total, zeros, indices))
        return total

    return lanes(lanes), emit_ir


def _make_reduction(emit_operation: Callable[[Any, Any, Any], Any]) -> Any:
    @intrinsic
    def reduce_lanes(_: Any, lanes: Any) -> Lowering:
        """Reduce a vector by repeatedly combining its halves."""

        def emit_ir(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            vector = values[0]
            for size in (lanes.count >> power for power in range(1, lanes.count.bit_length())):
                lower = emit_shuffle(builder, vector, vector, range(size))
                upper = emit_shuffle(builder, vector, vector, range(size, 2 * size))
                vector = emit_operation(builder, lower, upper)
            return builder.extract_element(vector, I32(0))

        return lanes.dtype(lanes), emit_ir

    return reduce_lanes


def _emit_sum(builder: Any, left: Any, right: Any) -> Any:
    return builder.add(left, right) if left.type.element == I32 else builder.fadd(left, right)


def _emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), right, left)


reduce_add = _make_reduction(_emit_sum)  # of int32 or floats
reduce_max = _make_reduction(_emit_maximum)  # of floats


@intrinsic
def broadcast_last_lane(_: Any, lanes: Any) -> Lowering:
    def emit_ir(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return emit_shuffle(builder, values[0], values[0], [lanes.count - 1] * lanes.count)

    return lanes(lanes), emit_ir


@intrinsic
def pack_upper_halves(_: Any, first: Any, second: Any) -> Lowering:
    """Concatenate the upper 16 bits of each int32 of `first` and `second` in a uint16 vector."""
    count = 2 * first.count

    def emit_ir(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        left, right = (builder.bitcast(value, ir.VectorType(I16, count)) for value in values)
        return emit_shuffle(builder, left, right, range(1, 2 * count, 2))

    return Lanes(types.uint16, count)(first, second), emit_ir


def find_byte_shuffle(max_lane_count: int) -> tuple[str, int] | None:
    """Return the target's byte-shuffle intrinsic and its lane count. LLVM derives none from portable IR."""
    if get_target_triple().startswith(("aarch64", "arm64")):
        return "llvm.aarch64.neon.tbl1.v16i8", 16
    if get_target_triple().startswith("armv7") and has_feature("neon"):
        return _ARMV7_BYTE_SHUFFLE, 16
    if is_wasm_target():
        return "llvm.wasm.swizzle", 16
    for feature, name, lane_count in _X86_BYTE_SHUFFLES:
        if lane_count <= max_lane_count and has_feature(feature):
            return name, lane_count
    return None


def _emit_shuffle_call(builder: Any, name: str, table: Any, indices: Any) -> Any:
    """Call an intrinsic of `find_byte_shuffle`."""
    if name != _ARMV7_BYTE_SHUFFLE:
        return emit_call(builder, name, table.type, table, indices)
    low, high = emit_split(builder, table, 8)
    parts = [emit_call(builder, name, low.type, low, high, part) for part in emit_split(builder, indices, 8)]
    return emit_concatenation(builder, parts)


def emit_segment_shuffle(builder: Any, segments: Any, indices: Any) -> Any:
    """Index each of `segments` by the bytes of `indices` at its position. The target must have a shuffle."""
    instruction = find_byte_shuffle(indices.type.count)
    assert instruction
    name, size = instruction
    chunks = zip(*(emit_split(builder, part, size) for part in (segments, indices)), strict=True)
    return emit_concatenation(builder, [_emit_shuffle_call(builder, name, *chunk) for chunk in chunks])


def _emit_table_look_up(builder: Any, table: Any, indices: Any) -> Any:
    """Return `table[indices]`, for a `table` of one segment."""
    segments = emit_shuffle(
        builder, table, table, (lane % SEGMENT_SIZE for lane in range(indices.type.count))
    )
    return emit_segment_shuffle(builder, segments, indices)


@intrinsic
def shuffle_bytes(_: Any, words: Any, start: Any, indices: Any) -> Lowering:
    """Look up byte `indices` from 0 to 15 in the table that is the four int32 `words[start : start + 4]`."""

    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        pointer = emit_pointer(context, builder, words, values[0], values[1], 4)
        if find_byte_shuffle(indices.count):
            table = builder.bitcast(builder.load(pointer, align=4), ir.VectorType(I8, SEGMENT_SIZE))
            return _emit_table_look_up(builder, table, values[2])
        pointer, result = builder.bitcast(pointer, I8.as_pointer()), values[2]
        for lane in map(I32, range(indices.count)):
            index = builder.zext(builder.extract_element(values[2], lane), I32)
            result = builder.insert_element(result, builder.load(builder.gep(pointer, [index])), lane)
        return result

    return indices(words, types.int64, indices), emit_ir


@intrinsic
def compute_power_of_two(_: Any, exponents: Any) -> Lowering:
    """Return `1 << exponents` for bytes from 0 to 7. It uses a table, since x86 cannot shift bytes."""

    def emit_ir(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        if find_byte_shuffle(exponents.count):
            powers = [1 << lane % 8 for lane in range(SEGMENT_SIZE)]
            return _emit_table_look_up(builder, ir.VectorType(I8, len(powers))(powers), values[0])
        return builder.shl(values[0].type([1] * exponents.count), values[0])

    return exponents(exponents), emit_ir


def _emit_segment_transposes(builder: Any, rows: list[Any]) -> list[Any]:
    """Transpose the square matrix in each 128-bit segment of `rows`. Shuffles within a segment are cheap."""
    size, row_type = len(rows), rows[0].type
    row_bits = row_type.count * row_type.element.width

    def emit_interleave(first: Any, second: Any, bit_width: int, half: int) -> Any:
        count, segment = row_bits // bit_width, _SEGMENT_BITS // bit_width
        indices = (
            lane // segment * segment + (half * segment + lane % segment) // 2 + lane % 2 * count
            for lane in range(count)
        )
        vector_type = ir.VectorType(ir.IntType(bit_width), count)
        first, second = builder.bitcast(first, vector_type), builder.bitcast(second, vector_type)
        return builder.bitcast(emit_shuffle(builder, first, second, indices), row_type)

    for distance in (1 << power for power in range(size.bit_length() - 1)):
        pairs = [(rows[top], rows[top + distance]) for top in range(size) if not top & distance]
        bit_width = distance * row_type.element.width
        rows = [emit_interleave(*pair, bit_width, half) for pair in pairs for half in (0, 1)]
    return rows


def make_transpose(byte_count: int) -> Any:
    """Return an intrinsic like `transpose_block` that stores the first `byte_count` bytes of each row."""

    @intrinsic
    def transpose_rows(
        _: Any, source: Any, row_starts: Any, source_offset: Any, target: Any, target_offset: Any
    ) -> Lowering:
        """Load a row from each `source[row_starts[row] + source_offset]`, in whole 128-bit segments.

        Elements have the type of `target`, and `row_count` is `count_block_lanes` of that type.
        Each goes to `target[target_offset + column * row_count + row]`.
        """
        bit_width, source_step = target.dtype.bitwidth, _SEGMENT_BITS // source.dtype.bitwidth
        row_count, size = count_block_lanes(bit_width), _SEGMENT_BITS // bit_width
        column_count = 8 * byte_count // bit_width

        def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> None:
            def load_segment(row: int, segment: int) -> Any:
                start = builder.load(
                    emit_pointer(context, builder, row_starts, values[1], I64(row), 1), align=4
                )
                index = builder.add(values[2], I64(segment * source_step))
                index = builder.add(index, builder.sext(builder.extract_element(start, I32(0)), I64))
                pointer = emit_pointer(context, builder, source, values[0], index, source_step)
                return builder.bitcast(
                    builder.load(pointer, align=1), ir.VectorType(ir.IntType(bit_width), size)
                )

            for segment, first in enumerate(range(0, column_count, size)):
                rows = [
                    emit_concatenation(
                        builder, [load_segment(row, segment) for row in range(top, row_count, size)]
                    )
                    for top in range(size)
                ]
                columns = _emit_segment_transposes(builder, rows)[: column_count - first]
                for column, vector in enumerate(columns, first):
                    index = builder.add(values[4], I64(column * row_count))
                    builder.store(
                        vector, emit_pointer(context, builder, target, values[3], index, row_count), align=1
                    )

        return types.void(source, row_starts, types.int64, target, types.int64), emit_ir

    return transpose_rows


transpose_block = make_transpose(4 * LANES)  # a 16x16 matrix of int32
