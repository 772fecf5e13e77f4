"""Select a function at compile time by the dtypes of arrays, so that a kernel compiles only the code it runs.

A marker is an empty array that exists only for its dtype.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from haarcli.jit.compiler import inline


@inline
def do_nothing(*_arguments: Any) -> int:
    return 0


def make_selector(select_function: Callable[..., Any]) -> Any:
    """Return an intrinsic `(marker, values)` that gives `select_function` of their NumPy scalar types."""

    @intrinsic
    def select_by_dtypes(_: Any, marker: Any, values: Any) -> Any:
        function = select_function(np.dtype(marker.dtype.name).type, np.dtype(values.dtype.name).type)
        return types.Dispatcher(function)(marker, values), lambda context, *_: context.get_dummy_value()

    return select_by_dtypes
