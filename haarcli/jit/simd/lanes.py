"""The vector type, its operators and conversions, and the IR helpers that all intrinsics use.

Vectors are lowered to portable LLVM IR. A full vector has 64 bytes: one register of AVX-512, two of AVX2, or
four of SSE or NEON. `Lanes` support arithmetic, bitwise and comparison operators, and a scalar right operand
is broadcast. Integers wrap and compare as signed. Floats round after each operation, as in OpenCV.

An intrinsic receives the Numba types of its arguments. It returns its signature and a function that emits IR
for the argument `values`.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from haarcli.jit.numba_internals import emit_bounds_check
from haarcli.jit.target import BOUNDS_CHECKED, LANES

I1 = ir.IntType(1)
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)

type Lowering = tuple[Any, Callable[[Any, Any, Any, Any], Any]]  # the signature and the IR emitter


class Lanes(types.Type):
    """The Numba type of a vector of `count` elements of `dtype`."""

    def __init__(self, dtype: Any, count: int = LANES) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Lanes[{dtype} x {count}]")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element_type = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element_type, lanes.count))


def emit_shuffle(builder: Any, first: Any, second: Any, indices: Iterable[int]) -> Any:
    """Select the lanes at `indices` from the concatenation of `first` and `second`."""
    mask = list(indices)
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(mask))(mask))


def emit_split(builder: Any, vector: Any, size: int) -> list[Any]:
    starts = range(0, vector.type.count, size)
    return [emit_shuffle(builder, vector, vector, range(start, start + size)) for start in starts]


def emit_concatenation(builder: Any, parts: list[Any]) -> Any:
    """Concatenate vectors of equal type, whose count is a power of two."""
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [emit_shuffle(builder, left, right, range(2 * left.type.count)) for left, right in pairs]
    return parts[0]


def emit_opaque_integer(builder: Any, value: Any) -> Any:
    """Return the scalar integer `value`, of which LLVM then knows nothing."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], side_effect=False)


def emit_call(builder: Any, name: str, return_type: Any, *operands: Any) -> Any:
    """Call the LLVM intrinsic `name`."""
    function_type = ir.FunctionType(return_type, [operand.type for operand in operands])
    function = builder.module.globals.get(name) or ir.Function(builder.module, function_type, name)
    return builder.call(function, operands)


def emit_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any, count: int) -> Any:
    """Return a pointer to `array[index : index + count]` as a vector."""
    if BOUNDS_CHECKED:
        array = emit_bounds_check(context, builder, array_type, array, index, count)
    vector_type = ir.VectorType(context.get_value_type(array_type.dtype), count)
    return builder.bitcast(builder.gep(array, [index]), vector_type.as_pointer())


def emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any, lanes: Lanes) -> Any:
    """Broadcast a scalar `value` to the type `lanes`. Return a vector unchanged."""
    if isinstance(value_type, Lanes):
        return value
    undefined = context.get_value_type(lanes)(ir.Undefined)
    vector = builder.insert_element(undefined, context.cast(builder, value, value_type, lanes.dtype), I32(0))
    return emit_shuffle(builder, vector, vector, [0] * lanes.count)


def _define_operator(
    operators: tuple[Any, ...], integer_method: str, float_method: str = "", predicate: str = ""
) -> None:
    """Lower `operators` to the named methods of `IRBuilder`. With a `predicate`, the result is a mask."""

    def infer_result_type(left: Any, right: Any) -> Any:
        if isinstance(left, Lanes) and (right == left or isinstance(right, types.Number | types.Boolean)):
            return Lanes(types.boolean, left.count) if predicate else left
        return None

    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes, right_type = signature.args
        method = getattr(builder, float_method if isinstance(lanes.dtype, types.Float) else integer_method)
        operands = values[0], emit_broadcast(context, builder, values[1], right_type, lanes)
        return method(predicate, *operands) if predicate else method(*operands)

    for python_operator in operators:
        type_callable(python_operator)(lambda _context: infer_result_type)
        lower_builtin(python_operator, Lanes, types.Any)(emit_ir)


_define_operator((operator.add, operator.iadd), "add", "fadd")
_define_operator((operator.sub, operator.isub), "sub", "fsub")
_define_operator((operator.mul, operator.imul), "mul", "fmul")
_define_operator((operator.truediv,), "", "fdiv")
_define_operator((operator.and_,), "and_")
_define_operator((operator.or_,), "or_")
_define_operator((operator.xor,), "xor")
_define_operator((operator.lshift,), "shl")
_define_operator((operator.rshift,), "lshr")
_define_operator((operator.lt,), "icmp_signed", "fcmp_ordered", "<")
_define_operator((operator.ge,), "icmp_signed", "fcmp_ordered", ">=")


@intrinsic
def broadcast_scalar(_: Any, dtype: Any, value: Any) -> Lowering:
    """Return LANES copies of `value` as `dtype`."""
    lanes = Lanes(dtype.instance_type)

    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return emit_broadcast(context, builder, values[1], value, lanes)

    return lanes(dtype, value), emit_ir


@intrinsic
def broadcast_word(_: Any, lanes: Any, word: Any) -> Lowering:
    """Fill a vector like `lanes` with the int32 `word`. Broadcasting fewer bits from memory is slower."""
    words = Lanes(types.int32, lanes.count * lanes.dtype.bitwidth // 32)

    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.bitcast(emit_broadcast(context, builder, values[1], word, words), values[0].type)

    return lanes(lanes, word), emit_ir


@intrinsic
def make_lane_indices(_: Any) -> Lowering:
    """Return the int32 vector 0, 1, ..., LANES - 1."""
    return Lanes(types.int32)(), lambda *_: ir.VectorType(I32, LANES)(list(range(LANES)))


@intrinsic
def extract_lane(_: Any, lanes: Any, index: Any) -> Lowering:
    def emit_ir(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.extract_element(*values)

    return lanes.dtype(lanes, types.int64), emit_ir


def _lower_cast(signature: Any, instruction: str) -> Lowering:
    """Apply the LLVM cast `instruction` to the last argument, giving the return type of `signature`."""

    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(values[-1], context.get_value_type(signature.return_type))

    return signature, emit_ir


def _select_conversion(source: Any, target: Any) -> str:
    is_from_float, is_to_float = isinstance(source, types.Float), isinstance(target, types.Float)
    if is_from_float != is_to_float:
        return "sitofp" if is_to_float else "fptosi"
    if target.bitwidth > source.bitwidth:
        return "fpext" if is_to_float else "zext"
    return "fptrunc" if is_to_float else "trunc"


@intrinsic
def convert_lanes(_: Any, dtype: Any, lanes: Any) -> Lowering:
    """Convert each lane to `dtype`. Integers are zero-extended; floats are truncated towards zero."""
    result = Lanes(dtype.instance_type, lanes.count)
    return _lower_cast(result(dtype, lanes), _select_conversion(lanes.dtype, result.dtype))


@intrinsic
def cast_to_array_width(_: Any, array: Any, lanes: Any) -> Lowering:
    """Like `convert_lanes`, to the element type of `array`."""
    result = Lanes(array.dtype, lanes.count)
    return _lower_cast(result(array, lanes), _select_conversion(lanes.dtype, result.dtype))


@intrinsic
def bitcast_lanes(_: Any, dtype: Any, lanes: Any) -> Lowering:
    """Reinterpret the bits of `lanes` as lanes of `dtype`."""
    count = lanes.count * lanes.dtype.bitwidth // dtype.instance_type.bitwidth
    return _lower_cast(Lanes(dtype.instance_type, count)(dtype, lanes), "bitcast")


@intrinsic
def bitcast_to_float(_: Any, word: Any) -> Lowering:
    """Reinterpret a scalar int32 as float32."""
    return _lower_cast(types.float32(types.int32), "bitcast")


@intrinsic
def bitcast_to_int(_: Any, value: Any) -> Lowering:
    """Reinterpret a scalar float32 as int32."""
    return _lower_cast(types.int32(types.float32), "bitcast")


@intrinsic
def disable_unrolling(_: Any) -> Lowering:
    """Stop LLVM from unrolling the enclosing loop. For a short loop, the set-up costs more than it saves."""

    def emit_ir(_context: Any, builder: Any, _signature: Any, _values: Any) -> None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)

    return types.void(), emit_ir
