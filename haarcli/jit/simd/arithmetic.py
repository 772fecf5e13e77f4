"""Lane-wise arithmetic that has no Python operator, and bit counts. Names follow LLVM's intrinsics."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from haarcli.jit.simd.lanes import (
    I1,
    I8,
    I16,
    I32,
    Lanes,
    Lowering,
    emit_broadcast,
    emit_call,
    emit_concatenation,
    emit_shuffle,
    emit_split,
)
from haarcli.jit.simd.masks import emit_optimisation_barrier
from haarcli.jit.target import is_wasm_target


def _format_intrinsic_name(operation: str, lanes: Lanes) -> str:
    element_class = "f" if isinstance(lanes.dtype, types.Float) else "i"
    return f"llvm.{operation}.v{lanes.count}{element_class}{lanes.dtype.bitwidth}"


def _make_unary_intrinsic(operation: str, *flags: Any) -> Any:
    @intrinsic
    def apply_unary_operation(_: Any, lanes: Any) -> Lowering:
        def emit_ir(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            name = _format_intrinsic_name(operation, lanes)
            return emit_call(builder, name, values[0].type, values[0], *flags)

        return lanes(lanes), emit_ir

    return apply_unary_operation


sqrt = _make_unary_intrinsic("sqrt")
abs_lanes = _make_unary_intrinsic("abs", I1(0))  # the flag defines the result for the minimum integer
count_lane_bits = _make_unary_intrinsic("ctpop")


def _make_binary_intrinsic(operation: str) -> Any:
    @intrinsic
    def apply_binary_operation(_: Any, lanes: Any, other: Any) -> Lowering:
        def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            right = emit_broadcast(context, builder, values[1], other, lanes)
            return emit_call(builder, _format_intrinsic_name(operation, lanes), right.type, values[0], right)

        return lanes(lanes, other), emit_ir

    return apply_binary_operation


usub_sat = _make_binary_intrinsic("usub.sat")  # unsigned subtraction that saturates at 0
umin = _make_binary_intrinsic("umin")
umax = _make_binary_intrinsic("umax")
smin = _make_binary_intrinsic("smin")
smax = _make_binary_intrinsic("smax")
add_saturating = _make_binary_intrinsic("sadd.sat")  # signed


def _make_widening_intrinsic(emit_operation: Callable[[Any, Any, Any], Any], extension: str = "zext") -> Any:
    """The LLVM cast `extension` doubles the operands' bit width, and the result is truncated.

    The barriers stop LLVM from moving or merging a cast, which then could not fuse with the operation.
    """

    @intrinsic
    def apply_widening_operation(_: Any, lanes: Any, other: Any) -> Lowering:
        def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            extended_type = ir.VectorType(ir.IntType(2 * lanes.dtype.bitwidth), lanes.count)
            right = emit_broadcast(context, builder, values[1], other, lanes)
            operands = (
                emit_optimisation_barrier(builder, extension, extended_type, value)
                for value in (values[0], right)
            )
            return emit_optimisation_barrier(builder, "trunc", right.type, emit_operation(builder, *operands))

        return lanes(lanes, other), emit_ir

    return apply_widening_operation


def _emit_average(builder: Any, left: Any, right: Any) -> Any:
    ones = left.type([1] * left.type.count)
    return builder.lshr(builder.add(builder.add(left, right), ones), ones)


def _emit_high_product(builder: Any, left: Any, right: Any) -> Any:
    return builder.lshr(builder.mul(left, right), left.type([16] * left.type.count))


@intrinsic
def _multiply_high_by_dot_products(_: Any, lanes: Any, other: Any) -> Lowering:
    """WebAssembly has no high product. Dot products with every second lane cleared are its fastest form."""

    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        def blend_lanes(even: Any, odd: Any) -> Any:
            operands = (builder.bitcast(vector, ir.VectorType(I8, 16)) for vector in (even, odd))
            indices = (I32(index + 8 * (index & 2)) for index in range(16))
            blended = emit_call(builder, "llvm.wasm.shuffle", ir.VectorType(I8, 16), *operands, *indices)
            return builder.bitcast(blended, ir.VectorType(I16, 8))

        def multiply_part(left: Any, right: Any) -> Any:
            even, odd = (
                emit_call(builder, "llvm.wasm.dot", ir.VectorType(I32, 4), left, blend_lanes(*pair))
                for pair in ((right, right.type(None)), (right.type(None), right))
            )
            return blend_lanes(builder.lshr(even, even.type([16] * 4)), odd)

        right = emit_broadcast(context, builder, values[1], other, lanes)
        parts = zip(emit_split(builder, values[0], 8), emit_split(builder, right, 8), strict=True)
        return emit_concatenation(builder, [multiply_part(*part) for part in parts])

    return lanes(lanes, other), emit_ir


average_lanes = _make_widening_intrinsic(_emit_average)  # unsigned, rounded up
multiply_high = _make_widening_intrinsic(_emit_high_product)  # the upper 16 bits of a uint16 product
multiply_high_signed = (  # of an int16 product
    _multiply_high_by_dot_products
    if is_wasm_target()
    else _make_widening_intrinsic(_emit_high_product, "sext")
)


@intrinsic
def sign_extend(_: Any, dtype: Any, lanes: Any) -> Lowering:
    result = Lanes(dtype.instance_type, lanes.count)

    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        if is_wasm_target():  # LLVM would merge it with a conversion to float, and scalarise that
            return emit_optimisation_barrier(builder, "sext", context.get_value_type(result), values[1])
        return builder.sext(values[1], context.get_value_type(result))

    return result(dtype, lanes), emit_ir


@intrinsic
def compute_reciprocal(_: Any, lanes: Any) -> Lowering:
    def emit_ir(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.fdiv(values[0].type([1.0] * lanes.count), values[0])

    return lanes(lanes), emit_ir


@intrinsic
def square_bytes(_: Any, lanes: Any) -> Lowering:
    """Square values from 0 to 255 by 16-bit multiplication, which is faster than 32-bit."""

    def emit_ir(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        shorts = builder.bitcast(values[0], ir.VectorType(I16, lanes.count * lanes.dtype.bitwidth // 16))
        return builder.bitcast(builder.mul(shorts, shorts), values[0].type)

    return lanes(lanes), emit_ir


@intrinsic
def multiply_add_pairs(_: Any, words: Any, weights: Any) -> Lowering:
    """Return the dot product of the two int16 in each lane of `words` and of `weights`, as x86's PMADDWD."""
    count = 2 * words.count

    def emit_ir(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        short_type, extended_type = ir.VectorType(I16, count), ir.VectorType(I32, count)
        left, right = (builder.sext(builder.bitcast(value, short_type), extended_type) for value in values)
        products = builder.mul(left, right)
        even, odd = (emit_shuffle(builder, products, products, range(start, count, 2)) for start in (0, 1))
        return builder.add(even, odd)

    return words(words, weights), emit_ir


@intrinsic
def count_set_bits(_: Any, word: Any) -> Lowering:
    """Return the population count of a scalar int64."""
    return types.int64(types.int64), lambda _context, builder, _signature, values: builder.ctpop(values[0])


@intrinsic
def count_trailing_zeros(_: Any, word: Any) -> Lowering:
    """Return the index of the lowest set bit of a scalar int64, or 64 for zero."""

    def emit_ir(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], I1(0))

    return types.int64(types.int64), emit_ir
