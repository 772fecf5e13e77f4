"""Vector loads and stores, prefetching and atomics.

Some intrinsics take their lane count from an array: as many of its elements as fill a vector, which is 32 of
uint16 or 16 of int32. A kernel that uses them runs on integral images of either bit width. In place of that
array they accept a tuple of one or two arrays. Each then supplies a block of `count_block_lanes` lanes, and
the blocks are concatenated.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from haarcli.jit.simd.lanes import (
    I8,
    I32,
    I64,
    Lanes,
    Lowering,
    emit_call,
    emit_opaque_integer,
    emit_pointer,
    emit_shuffle,
)
from haarcli.jit.target import BOUNDS_CHECKED, BYTE_LANES, LANES, count_block_lanes


def make_vector_loader(count: int) -> Any:
    """Return an intrinsic `(array, index)` that loads `count` elements."""

    @intrinsic
    def load_elements(_: Any, array: Any, index: Any) -> Lowering:
        def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            return builder.load(emit_pointer(context, builder, array, values[0], values[1], count), align=1)

        return Lanes(array.dtype, count)(array, types.int64), emit_ir

    return load_elements


load_vector = make_vector_loader(LANES)
load_double_width = make_vector_loader(2 * LANES)
load_bytes = make_vector_loader(BYTE_LANES)


@intrinsic
def store_vector(_: Any, array: Any, index: Any, lanes: Any) -> Lowering:
    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        pointer = emit_pointer(context, builder, array, values[0], values[1], lanes.count)
        builder.store(values[2], pointer, align=1)

    return types.void(array, types.int64, lanes), emit_ir


def _list_array_types(arrays: Any) -> tuple[Any, ...]:
    return tuple(arrays) if isinstance(arrays, types.BaseTuple) else (arrays,)


def _get_dtype(arrays: Any) -> Any:
    return _list_array_types(arrays)[0].dtype


def _count_lanes(arrays: Any) -> int:
    bit_width = _get_dtype(arrays).bitwidth
    if isinstance(arrays, types.BaseTuple):
        return len(arrays) * count_block_lanes(bit_width)
    return BYTE_LANES * 8 // bit_width


def _emit_pointers(context: Any, builder: Any, arrays_type: Any, arrays: Any, index: Any, count: int) -> Any:
    """Return a pointer into each of `arrays`, which together address `count` elements."""
    if not isinstance(arrays_type, types.BaseTuple):
        return [emit_pointer(context, builder, arrays_type, arrays, index, count)]
    return [
        emit_pointer(
            context,
            builder,
            array_type,
            builder.extract_value(arrays, part),
            index,
            count // len(arrays_type),
        )
        for part, array_type in enumerate(arrays_type)
    ]


def _lower_concatenated_load(signature: Any) -> Lowering:
    """The last two arguments of `signature` are the array, or pair of arrays, and the index."""

    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        count = signature.return_type.count
        pointers = _emit_pointers(context, builder, signature.args[-2], values[-2], values[-1], count)
        parts = [builder.load(pointer, align=1) for pointer in pointers]
        return emit_shuffle(builder, parts[0], parts[1], range(count)) if len(parts) == 2 else parts[0]

    return signature, emit_ir


@intrinsic
def get_lane_count(_: Any, array: Any) -> Lowering:
    return types.int64(array), lambda *_: I64(_count_lanes(array))


@intrinsic
def load_full_vector(_: Any, array: Any, index: Any) -> Lowering:
    """Load `get_lane_count(array)` elements of `array`."""
    return _lower_concatenated_load(Lanes(_get_dtype(array), _count_lanes(array))(array, types.int64))


@intrinsic
def load_matching_lanes(_: Any, integral: Any, array: Any, index: Any) -> Lowering:
    """Load `get_lane_count(integral)` elements of `array`."""
    lanes = Lanes(_get_dtype(array), _count_lanes(integral))
    return _lower_concatenated_load(lanes(integral, array, types.int64))


@intrinsic
def concatenate_blocks(_: Any, arrays: Any, first: Any, last: Any) -> Lowering:
    """Concatenate the vectors `first` and `last` if `arrays` has two blocks, and otherwise return `first`."""
    lanes = Lanes(first.dtype, len(arrays) * first.count)

    def emit_ir(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return emit_shuffle(builder, values[1], values[2], range(lanes.count))

    return lanes(arrays, first, first), emit_ir


@intrinsic
def store_split_vector(_: Any, arrays: Any, index: Any, lanes: Any) -> Lowering:
    """Split `lanes` into equal parts, and store one at `index` in each of the tuple `arrays`."""

    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        size = lanes.count // len(arrays)
        pointers = _emit_pointers(context, builder, arrays, values[0], values[1], lanes.count)
        for part, pointer in enumerate(pointers):
            indices = range(part * size, (part + 1) * size)
            builder.store(emit_shuffle(builder, values[2], values[2], indices), pointer, align=1)

    return types.void(arrays, types.int64, lanes), emit_ir


@intrinsic
def make_zero_vector(_: Any, integral: Any, dtype: Any) -> Lowering:
    """Return `get_lane_count(integral)` zeros. `dtype` is a type, or an array that has the element type."""
    lanes = Lanes(getattr(dtype, "instance_type", None) or _get_dtype(dtype), _count_lanes(integral))
    return lanes(integral, dtype), lambda context, *_: context.get_value_type(lanes)(None)


def _emit_offset_loads(
    context: Any, builder: Any, words_type: Any, words: Any, index: Any, count: int, bit_width: int
) -> Any:
    """Return a tuple of `count` unsigned fields of `bit_width` bits, from the int32 at `words[index:]`.

    Each load reads up to 64 bits, because loads rather than arithmetic limit the scan's speed.
    """

    offsets, load_width = [], min(count * bit_width, 64)
    base = emit_pointer(context, builder, words_type, words, index, count * bit_width // 32)
    base = builder.bitcast(base, ir.IntType(load_width).as_pointer())
    for first_bit in range(0, count * bit_width, load_width):
        bits = builder.load(builder.gep(base, [I64(first_bit // load_width)]), align=2)
        for shift in range(0, load_width, bit_width):
            shifted = builder.lshr(builder.zext(bits, I64), I64(shift))
            offset = builder.and_(shifted, I64(2**bit_width - 1))
            # Otherwise LLVM scales a 16-bit offset by a separate instruction, not in the address.
            offsets.append(emit_opaque_integer(builder, offset) if bit_width == 16 else offset)
    return context.make_tuple(builder, types.UniTuple(types.int64, count), offsets)


@intrinsic
def load_two_offsets(_: Any, words: Any, index: Any) -> Lowering:
    """Return the int32 `words[index]` and `words[index + 1]` as unsigned, by a single load."""

    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return _emit_offset_loads(context, builder, words, values[0], values[1], 2, 32)

    return types.UniTuple(types.int64, 2)(words, types.int64), emit_ir


def _make_offset_loader(count: int) -> Any:
    @intrinsic
    def load_offsets(_: Any, integral: Any, words: Any, word_index: Any, offset_index: Any) -> Lowering:
        """Return `count` offsets into `integral`, which have the bit width of its elements.

        The offsets are packed from `words[word_index]`. Loading starts at `offset_index`, which is even.
        """
        bit_width = _get_dtype(integral).bitwidth

        def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            index = builder.add(values[2], builder.sdiv(values[3], I64(32 // bit_width)))
            return _emit_offset_loads(context, builder, words, values[1], index, count, bit_width)

        return types.UniTuple(types.int64, count)(integral, words, types.int64, types.int64), emit_ir

    return load_offsets


load_two_integral_offsets = _make_offset_loader(2)
load_four_offsets = _make_offset_loader(4)


@intrinsic
def count_offset_words(_: Any, integral: Any) -> Lowering:
    """Return the number of int32 that four offsets into `integral` occupy."""
    return types.int64(integral), lambda *_: I64(_get_dtype(integral).bitwidth // 8)


@intrinsic
def prefetch_element(_: Any, array: Any, index: Any) -> Lowering:
    """Start loading `array[index]` into the cache. `index` may be out of bounds."""

    def emit_ir(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        if not BOUNDS_CHECKED:
            pointer = builder.bitcast(builder.gep(values[0], [values[1]]), I8.as_pointer())
            is_write, locality, is_data = I32(0), I32(3), I32(1)
            emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, is_write, locality, is_data)

    return types.void(array, types.int64), emit_ir


@intrinsic
def fetch_add(_: Any, counters: Any, index: Any, amount: Any) -> Lowering:
    """Atomically add `amount` to the int64 `counters[index]`, and return its previous value."""

    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        pointer = emit_pointer(context, builder, counters, values[0], values[1], 1)
        return builder.atomic_rmw("add", builder.bitcast(pointer, I64.as_pointer()), values[2], "monotonic")

    return types.int64(counters, types.int64, types.int64), emit_ir
