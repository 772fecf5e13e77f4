"""Every use of Numba's private API. A new minor version of Numba may require changes here, and only here.

By default Numba optimises each helper function twice and emits its machine code, and repeats that within each
caller. This is two thirds of its compile time, and a kernel needs it only once. So compilation is stopped at
LLVM IR, and `compiler` optimises the linked module.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.extending import lower_builtin, models, register_model

from haarcli.jit.target import BOUNDS_CHECKED, ERROR_RESULT

_MANGLED_PACKAGE_PREFIX = "_ZN7haarcli"
_WORD = ir.IntType(64)
_ENTRY_TYPE = ir.FunctionType(_WORD, [_WORD.as_pointer()])
_TARGET_OPTIONS = {
    "nopython": True,
    "nogil": True,
    "error_model": "numpy",  # no test for division by zero
    "no_cfunc_wrapper": True,
    "no_rewrites": True,
    "_nrt": BOUNDS_CHECKED,  # Numba's runtime counts references to arrays, and pointers have none
}


class _Dispatcher(CPUDispatcher):
    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        """Numba would compile a specialisation for each literal argument. LLVM folds constants anyway."""
        return super().get_call_template(tuple(map(_strip_literals, arguments)), keywords)


def _strip_literals(numba_type: Any) -> Any:
    if isinstance(numba_type, types.BaseTuple):
        tuple_class = getattr(numba_type, "instance_class", None)
        return types.BaseTuple.from_types([*map(_strip_literals, numba_type)], tuple_class)
    return types.unliteral(numba_type)


def create_dispatcher(
    function: Callable[..., Any], *, is_inlined: bool = False, has_python_wrapper: bool = False
) -> Any:
    """Unlike `njit`, this ignores NUMBA_DISABLE_JIT, since SIMD intrinsics cannot run in plain Python."""
    options = {"forceinline": is_inlined, "no_cpython_wrapper": not has_python_wrapper}
    return _Dispatcher(function, targetoptions=_TARGET_OPTIONS | options)


class _IrLibrary(JITCodeLibrary):
    """A code library that holds unoptimised IR and emits no machine code."""

    def add_ir_module(self, ir_module: Any) -> None:
        """Only `inline` helpers are inlined: a huge function compiles slowly and spills registers."""
        for function in ir_module.functions:
            is_helper = function.name.startswith(_MANGLED_PACKAGE_PREFIX) and not function.is_declaration
            if is_helper and "alwaysinline" not in function.attributes:
                function.attributes.add("noinline")
        super().add_ir_module(ir_module)

    def _optimize_functions(self, module: Any) -> None:
        pass

    def finalize(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    def _get_module_for_linking(self) -> Any:
        """Numba caches its built-in functions, such as `min`, and the user's code may link them later."""
        if self._shared_module is None:
            self._final_module = _link_libraries(self)
        return super()._get_module_for_linking()


def _link_libraries(library: Any, *others: Any) -> Any:
    """Return a module that contains the functions of the libraries, and their transitive callees."""
    module, visited, pending = (
        library._final_module.clone(),
        {library},
        [*others, *library._linking_libraries],
    )
    while pending:
        if (callee := pending.pop()) in visited:
            continue
        visited.add(callee)
        if isinstance(callee, _IrLibrary) and callee._shared_module is None:
            module.link_in(callee._final_module, preserve=True)
            pending += callee._linking_libraries
        else:
            module.link_in(callee._get_module_for_linking(), preserve=True)
    return module


@contextmanager
def _suppress_machine_code(context: Any) -> Iterator[None]:
    with global_compiler_lock:
        codegen = context.codegen()
        codegen._library_class, codegen.set_env = _IrLibrary, lambda *_: None
        try:
            yield
        finally:
            del codegen._library_class, codegen.set_env


def compile_to_ir(kernel: Any, signature: tuple[Any, ...]) -> None:
    """Compile the dispatcher `kernel` so that other compiled functions can call it, but Python cannot."""
    with _suppress_machine_code(kernel.targetctx):
        kernel.compile(signature)


def build_linked_module(entry_points: dict[str, tuple[Any, tuple[Any, ...]]]) -> Any:
    """Return an unoptimised LLVM module with an entry point for each kernel, and the callees."""
    entry_module, libraries = ir.Module(), []
    for symbol, (kernel, signature) in entry_points.items():
        compile_to_ir(kernel, signature)
        libraries.append(kernel.overloads[signature].library)
        _emit_entry_point(entry_module, symbol, kernel, signature)
    with _suppress_machine_code(kernel.targetctx):
        module = _link_libraries(*libraries)
    entry_module.triple, entry_module.data_layout = module.triple, module.data_layout
    module.link_in(llvm.parse_assembly(str(entry_module)))
    return module


def _emit_entry_point(module: Any, symbol: str, kernel: Any, signature: tuple[Any, ...]) -> None:
    """Define `int64 symbol(int64 *words)`, which returns the kernel's result or ERROR_RESULT."""
    context, compiled = kernel.targetctx, kernel.overloads[signature]
    entry_point = ir.Function(module, _ENTRY_TYPE, symbol)
    builder, word_indices = ir.IRBuilder(entry_point.append_basic_block()), count()

    def load_argument(numba_type: Any) -> Any:
        if isinstance(numba_type, types.BaseTuple):
            return context.make_tuple(builder, numba_type, [*map(load_argument, numba_type)])
        pointer = builder.gep(entry_point.args[0], [_WORD(next(word_indices))])
        return builder.load(builder.bitcast(pointer, context.get_value_type(numba_type).as_pointer()))

    arguments, return_type = [*map(load_argument, signature)], compiled.signature.return_type
    function_type = context.call_conv.get_function_type(return_type, signature)
    callee = ir.Function(module, function_type, compiled.fndesc.mangled_name)
    status, result = context.call_conv.call_function(builder, callee, return_type, signature, arguments)
    result = context.cast(builder, result, return_type, types.int64)
    builder.ret(builder.select(status.is_error, _WORD(ERROR_RESULT), result))


def emit_kernel_call(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
    """Call the entry point at an address, after storing a tuple's members in its first words."""
    address, members, words = values
    for index, member in enumerate(cgutils.unpack_tuple(builder, members)):
        builder.store(member, builder.bitcast(builder.gep(words, [_WORD(index)]), member.type.as_pointer()))
    return builder.call(builder.inttoptr(address, _ENTRY_TYPE.as_pointer()), [words])


def emit_overflow_error(context: Any, builder: Any, *_: Any) -> None:
    context.call_conv.return_user_exc(builder, OverflowError)
    builder.position_at_end(builder.append_basic_block("unreachable"))


class RecordPointer(types.CPointer):
    """Numba's own pointer would load a record by value, but it represents a record by its address."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"RecordPointer({dtype})"


register_model(RecordPointer)(models.PointerModel)


@lower_builtin(operator.getitem, RecordPointer, types.Integer)
def _emit_record_address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.int64)])


@lower_builtin(operator.setitem, RecordPointer, types.Integer, types.Any)
def _emit_record_copy(context: Any, builder: Any, signature: Any, values: Any) -> None:
    target = _emit_record_address(context, builder, signature, values)
    cgutils.raw_memmove(builder, target, values[2], _WORD(1), signature.args[0].dtype.size)


def emit_array_view(
    context: Any, builder: Any, memory_type: Any, memory: Any, offset: Any, count: Any, array_type: Any
) -> Any:
    """Return an array of `count` elements at `offset` in the byte array `memory`, with a bounds check."""
    item_type = context.get_data_type(array_type.dtype)
    item_size = _WORD(context.get_abi_sizeof(item_type))
    data = emit_bounds_check(context, builder, memory_type, memory, offset, builder.mul(count, item_size))
    array = context.make_array(array_type)(context, builder)
    data = builder.bitcast(builder.gep(data, [offset]), item_type.as_pointer())
    context.populate_array(
        array, data=data, shape=[count], strides=[item_size], itemsize=item_size, meminfo=None
    )
    return array._getvalue()


def emit_bounds_check(context: Any, builder: Any, array_type: Any, array: Any, index: Any, size: Any) -> Any:
    """Raise `IndexError` unless `array[index : index + size]` is in bounds. Return the data pointer."""
    fields = context.make_array(array_type)(context, builder, array)
    is_before_start = builder.icmp_signed("<", index, _WORD(0))
    is_past_end = builder.icmp_signed(
        ">", builder.add(index, _WORD(size) if isinstance(size, int) else size), fields.nitems
    )
    with builder.if_then(builder.or_(is_before_start, is_past_end), likely=False):
        context.call_conv.return_user_exc(builder, IndexError, ("vector index is out of bounds",))
    return fields.data
