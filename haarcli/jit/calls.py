"""Calls kernels: as cached object code or, if NUMBA_BOUNDSCHECK is set, through Numba with bounds checks."""

import ctypes
import gc
import logging
import os
import struct
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy as np
lazy import llvmlite.binding as llvm

from haarcli.jit.code_cache import get_object_path, load_object_code
from haarcli.jit.target import BOUNDS_CHECKED, ENTRY_SYMBOL, ERROR_RESULT, create_target_machine
from haarcli.parallel import resolve_thread_count
lazy from haarcli.jit.background import compile_in_background
lazy from haarcli.jit.compiler import call_with_bounds_checks, compile_object_code

CACHE_LINE_BYTES = 64  # on current x86 and most ARM processors
# An array's type code is its `dtype.char`, which is never one of these.
_INTEGER_CODE = "#"
_FLOAT_CODE = "."

_KERNEL_PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)
_pack_integer = struct.Struct("q").pack
_pack_float = struct.Struct("d").pack
_get_first_byte: Any = ctypes.c_char.from_buffer
_load_lock = threading.Lock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_load_lock.acquire, after_in_parent=_load_lock.release, after_in_child=_load_lock.release
    )


class PackedArguments[Value]:
    """Consecutive kernel arguments, packed once for many calls. `value` is the first of the `values`."""

    __slots__ = ("type_codes", "value", "values", "words")

    def __init__(self, value: Value, *other_values: Any) -> None:
        self.value, self.values = value, (value, *other_values)
        self.type_codes, self.words = _pack_arguments(self.values)


class Kernel:
    """A compiled function, named as `package.module.function` within haarcli.

    It takes integers, floats, contiguous arrays, records and named tuples of those, returns an integer, and
    runs without the GIL. An exception in the kernel becomes a `RuntimeError`.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.functions: dict[str, Callable[[bytes], int]] = {}  # by the arguments' type codes
        self._engines: list[Any] = []  # these own the memory of the functions

    def __call__(self, *arguments: Any) -> int:
        if BOUNDS_CHECKED:
            return call_with_bounds_checks(self.name, _expand_arguments(arguments))
        type_codes, words = _pack_arguments(arguments)
        result = (self.functions.get(type_codes) or self.load_function(PackedArguments(*arguments)))(words)
        if result == ERROR_RESULT:
            raise RuntimeError(f"kernel {self.name} raised an exception; set NUMBA_BOUNDSCHECK=1 to see it")
        return result

    def load_function(self, arguments: PackedArguments[Any]) -> Callable[[bytes], int]:
        """Return the native function for arguments of these types. It takes their words."""
        type_codes = arguments.type_codes
        with _load_lock:
            if type_codes not in self.functions:
                code = load_object_code(
                    self.name, type_codes, lambda: _compile_kernel(self.name, arguments.values)
                )
                engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), create_target_machine())
                engine.add_object_file(llvm.ObjectFileRef.from_data(code))
                engine.finalize_object()
                self._engines.append(engine)
                self.functions[type_codes] = _KERNEL_PROTOTYPE(engine.get_function_address(ENTRY_SYMBOL))
            return self.functions[type_codes]


def load_addresses(calls: Sequence[tuple[Kernel, PackedArguments[Any]]]) -> list[int]:
    """Return the address of each kernel's function for those arguments, for `compiler.call_kernel`.

    If several need compiling, a second process compiles them in the opposite order.
    """
    distinct = {
        (kernel.name, arguments.type_codes): arguments.values
        for kernel, arguments in calls
        if arguments.type_codes not in kernel.functions
    }
    missing = [
        (name, values)
        for (name, type_codes), values in distinct.items()
        if not os.path.exists(get_object_path(name, type_codes))
    ]
    is_shared = len(missing) > 1 and resolve_thread_count(None) > 1
    with compile_in_background(missing[:0:-1]) if is_shared else nullcontext():
        functions: list[Any] = [kernel.load_function(arguments) for kernel, arguments in calls]
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]


def allocate_aligned(count: int, dtype: type, *, is_zeroed: bool = True) -> np.ndarray:
    """Return `count` elements that start on a cache line, so that no aligned vector load spans two lines."""
    byte_count = count * np.dtype(dtype).itemsize
    buffer = (np.zeros if is_zeroed else np.empty)(byte_count + CACHE_LINE_BYTES, np.uint8)
    return buffer[-get_address(buffer) % CACHE_LINE_BYTES :][:byte_count].view(dtype)


def _pack_arguments(values: tuple[Any, ...]) -> tuple[str, bytes]:
    """Return a type code and a 64-bit word for each scalar or array in `values`. Tuples are flattened."""
    type_codes, words = "", b""
    for value in values:
        if type(value) is PackedArguments:
            type_code, word = value.type_codes, value.words
        elif type(value) is int:  # the last case, tested early because it is frequent
            type_code, word = _INTEGER_CODE, _pack_integer(value)
        elif isinstance(value, np.ndarray):
            type_code, word = value.dtype.char, _pack_integer(get_address(value))
        elif isinstance(value, tuple):
            type_code, word = _pack_arguments(value)
        elif isinstance(value, float):
            type_code, word = _FLOAT_CODE, _pack_float(value)
        else:
            type_code, word = _INTEGER_CODE, _pack_integer(value)
        type_codes += type_code
        words += word
    return type_codes, words


def get_address(array: np.ndarray) -> int:
    try:
        return ctypes.addressof(_get_first_byte(array))  # a third of the time of `array.ctypes`
    except TypeError, ValueError:  # read-only, empty or strided
        if not array.flags.c_contiguous:
            raise TypeError("kernels take contiguous arrays") from None
        return array.ctypes.data


def _expand_arguments(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Replace each `PackedArguments` by its values."""
    return tuple(
        value
        for argument in arguments
        for value in (argument.values if type(argument) is PackedArguments else [argument])
    )


def _compile_kernel(name: str, arguments: tuple[Any, ...]) -> bytes:
    _log_first_compilation()
    was_gc_enabled = gc.isenabled()
    gc.disable()  # garbage collection would take a tenth of the compile time
    try:
        return compile_object_code(name, _expand_arguments(arguments))
    finally:
        if was_gc_enabled:
            gc.enable()


@cache
def _log_first_compilation() -> None:
    logging.getLogger(__name__).info(
        "Compiling for this processor; this happens once and takes a few seconds."
    )
