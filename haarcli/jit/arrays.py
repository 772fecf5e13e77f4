"""Type aliases for kernel parameters. Arrays are flat pointers, so each kernel documents their shapes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Bytes = NDArray[np.uint8]
type Int8s = NDArray[np.int8]
type Int16s = NDArray[np.int16]
type Uint16s = NDArray[np.uint16]
type Int32s = NDArray[np.int32]
type Int64s = NDArray[np.int64]
type Floats = NDArray[np.float32]
type Doubles = NDArray[np.float64]
type IntegralValues = NDArray[np.uint16] | NDArray[np.int32]  # an integral image of either bit width
type Record = Any  # see `records`
type Records = Any
type Vector = Any  # a SIMD value, whose Numba type is `simd.Lanes`
