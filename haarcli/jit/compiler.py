"""The decorators of kernels, and their compilation to object code or with bounds checks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from numba import config, from_dtype, typeof, types
from numba.extending import intrinsic

from haarcli.jit.numba_internals import (
    RecordPointer,
    build_linked_module,
    compile_to_ir,
    create_dispatcher,
    emit_array_view,
    emit_kernel_call,
    emit_overflow_error,
)
from haarcli.jit.target import BOUNDS_CHECKED, ENTRY_SYMBOL, create_target_machine


def jit(function: Callable[..., Any]) -> Any:
    """Decorate a kernel, or a helper that LLVM must not inline."""
    return create_dispatcher(function)


def inline(function: Callable[..., Any]) -> Any:
    """Decorate a helper that LLVM must inline."""
    return create_dispatcher(function, is_inlined=True)


@intrinsic
def _advance_pointer(_: Any, pointer: Any, count: Any) -> Any:
    def emit_ir(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.gep(values[0], [values[1]])

    return pointer(pointer, types.int64), emit_ir


offset_pointer = inline(lambda array, count: array[count:]) if BOUNDS_CHECKED else _advance_pointer
"""`offset_pointer(array, count)` is `array` without its first `count` elements."""


def _create_pointer_type(dtype: Any) -> Any:
    return RecordPointer(dtype) if isinstance(dtype, types.Record) else types.CPointer(dtype)


@intrinsic
def get_item_size(_: Any, dtype: Any) -> Any:
    """Return the size in bytes of a scalar type or a record type."""

    def emit_ir(context: Any, *_: Any) -> Any:
        return context.get_constant(types.int64, context.get_abi_sizeof(context.get_data_type(dtype.dtype)))

    return types.int64(dtype), emit_ir


@intrinsic
def view_array(_: Any, memory: Any, offset: Any, count: Any, dtype: Any) -> Any:
    """Return the bytes of `memory` from `offset` as `count` elements of `dtype`."""
    result = types.Array(dtype.dtype, 1, "C") if BOUNDS_CHECKED else _create_pointer_type(dtype.dtype)

    def emit_ir(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        if BOUNDS_CHECKED:
            return emit_array_view(context, builder, memory, values[0], values[1], values[2], result)
        return builder.bitcast(builder.gep(values[0], [values[1]]), context.get_value_type(result))

    return result(memory, types.int64, types.int64, dtype), emit_ir


@intrinsic
def call_kernel(_: Any, address: Any, first_argument: Any, words: Any) -> Any:
    """Write the flat tuple `first_argument` to the start of `words`, and pass those to another kernel."""
    return types.int64(types.int64, first_argument, words), emit_kernel_call


@intrinsic
def raise_overflow(_: Any) -> Any:
    """Raise `OverflowError`. A `raise` statement would allocate memory."""
    return types.void(), emit_overflow_error


@contextmanager
def _enable_jit() -> Iterator[None]:
    """Override NUMBA_DISABLE_JIT, which would stop Numba from compiling built-ins such as `min`."""
    was_disabled, config.DISABLE_JIT = config.DISABLE_JIT, False
    try:
        yield
    finally:
        config.DISABLE_JIT = was_disabled


def compile_object_code(name: str, arguments: tuple[Any, ...]) -> bytes:
    """Return a self-contained object file that exports `int64 ENTRY_SYMBOL(int64 *words)`.

    `words` holds each scalar and each array pointer of `arguments`, whose types the code is specialised for.
    """
    return compile_library({ENTRY_SYMBOL: (name, arguments)}, "", [ENTRY_SYMBOL])


@_enable_jit()
def compile_library(
    calls: dict[str, tuple[str, tuple[Any, ...]]], other_ir: str, exports: list[str]
) -> bytes:
    """Return an object file with `other_ir`, and such an entry point for each of the `calls`, by symbol."""
    module = build_linked_module(
        {
            symbol: (_import_kernel(name), tuple(map(_infer_numba_type, arguments)))
            for symbol, (name, arguments) in calls.items()
        }
    )
    machine, tuning = create_target_machine(), llvm.create_pipeline_tuning_options(speed_level=3)
    other_module = llvm.parse_assembly(other_ir)
    for part in (module, other_module):  # Numba's IR is for the host, but does not depend on it
        part.triple, part.data_layout = machine.triple, str(machine.target_data)
    module.link_in(other_module)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name not in exports:
            symbol.linkage = "internal"
    tuning.loop_vectorization, tuning.slp_vectorization = True, False  # Numba's defaults
    pass_builder = llvm.create_pass_builder(machine, tuning)
    pass_builder.getModulePassManager().run(module, pass_builder)
    return machine.emit_object(module)


def _infer_numba_type(value: Any) -> Any:
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([*map(_infer_numba_type, value)], type(value))
    if isinstance(value, np.ndarray):
        return _create_pointer_type(from_dtype(value.dtype)) if value.ndim else from_dtype(value.dtype)
    return types.float64 if isinstance(value, float) else types.int64


@_enable_jit()
def call_with_bounds_checks(name: str, arguments: tuple[Any, ...]) -> int:
    """Run a kernel on flat arrays instead of pointers, so that an index out of bounds raises `IndexError`."""
    values = tuple(map(_convert_argument, arguments))
    return int(_create_checked_wrapper(name, tuple(map(typeof, values)))(values))


def _convert_argument(value: Any) -> Any:
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_convert_argument, value))
    if isinstance(value, np.ndarray):  # a read-only array would need another specialisation
        return value.reshape(-1, copy=not value.flags.writeable) if value.ndim else value[()]
    return value if isinstance(value, float) else int(value)


@cache
def _create_checked_wrapper(name: str, signature: tuple[Any, ...]) -> Any:
    """Only the wrapper is compiled to machine code, with the kernel and its callees linked in."""
    kernel = _import_kernel(name)
    compile_to_ir(kernel, signature)
    return create_dispatcher(lambda values: kernel(*values), has_python_wrapper=True)


def _import_kernel(name: str) -> Any:
    module_name, _, function_name = name.rpartition(".")
    return getattr(import_module(f"haarcli.{module_name}"), function_name)
