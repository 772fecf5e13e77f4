"""Compiles kernels in a second process, since Numba and LLVM compile on one thread."""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np

from haarcli.errors import HaarError
from haarcli.parallel import start_process
lazy from haarcli.jit.calls import Kernel, PackedArguments

type Calls = Sequence[tuple[str, tuple[Any, ...]]]  # the name and the arguments of each kernel


@contextmanager
def compile_in_background(calls: Calls) -> Iterator[None]:
    """Fill the code cache with the kernels of `calls`, until the block ends.

    Nothing waits for the child, so its failure only leaves the work to this process.
    """
    with ExitStack() as stack:
        with suppress(HaarError):
            stripped = [(name, _strip_arrays(arguments)) for name, arguments in calls]
            stack.enter_context(start_process(_load_kernels, (stripped,), subprocess.DEVNULL))
        yield


def _load_kernels(calls: Calls) -> None:
    for name, arguments in calls:
        Kernel(name).load_function(PackedArguments(*arguments))


def _strip_arrays(value: Any) -> Any:
    """Compilation needs only the types of the arguments."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_strip_arrays, value))
    return np.empty(0, value.dtype) if isinstance(value, np.ndarray) and value.ndim else value
