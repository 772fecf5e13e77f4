"""Validation shared by the components of a model, and helpers for ranges stored as start offsets."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from haarcli.errors import HaarError

MIN_WINDOW_SIDE = 3  # pixels; contrast is measured inside a one-pixel border
MAX_WINDOW_SIDE = 512  # pixels; bounds the scan's buffers
MAX_ANGLE = 360  # degrees, in either direction


def require_condition(condition: Any, message: str) -> None:
    """Raise `HaarError(message)` unless `condition`, or every element of an array, is true."""
    # `np.all` has a high call overhead, and a model has a hundred checks.
    if not (np.count_nonzero(condition) == condition.size if type(condition) is np.ndarray else condition):
        raise HaarError(message)


def freeze_array(
    instance: object, field: str, dtype: DTypeLike, row_shape: tuple[int, ...] = ()
) -> np.ndarray:
    """Replace a field by a read-only copy of shape (n, *row_shape). Reject values outside `dtype`."""
    source = getattr(instance, field)
    try:
        has_dtype = type(source) is np.ndarray and source.dtype == dtype
        source = source if has_dtype else np.asarray(source, np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise HaarError(f"{field} is not an array of numbers") from error
    has_shape = source.ndim == 1 + len(row_shape) and source.shape[1:] == row_shape
    require_condition(has_shape, f"{field} has the wrong shape")
    with np.errstate(all="ignore"):
        array = source.astype(dtype, order="C")
    is_valid = np.isfinite(array) if array.dtype.kind == "f" else array == source
    require_condition(is_valid, f"{field} contains an invalid number")
    array.flags.writeable = False
    object.__setattr__(instance, field, array)
    return array


def require_window_size(width: int, height: int, max_side: int = MAX_WINDOW_SIDE) -> None:
    require_condition(
        all(isinstance(side, int) and MIN_WINDOW_SIDE <= side <= max_side for side in (width, height)),
        f"the window is {width}x{height}; each side must be an integer from {MIN_WINDOW_SIDE} to {max_side}",
    )


def require_angle(angle: float) -> None:
    require_condition(abs(angle) <= MAX_ANGLE, f"the angle must be from -{MAX_ANGLE} to {MAX_ANGLE}")


def require_ranges(starts: np.ndarray, item_count: int, range_name: str) -> None:
    """`starts` must partition `item_count` items into consecutive, non-empty ranges."""
    require_condition(len(starts) > 1, f"there is no {range_name}")
    require_condition(
        starts[0] == 0 and starts[-1] == item_count, f"the {range_name} ranges do not cover their items"
    )
    require_condition(starts[1:] > starts[:-1], f"a {range_name} is empty")


def expand_range_indices(starts: np.ndarray) -> np.ndarray:
    """Return, for each item, the index of the range that contains it."""
    return np.arange(len(starts) - 1).repeat(starts[1:] - starts[:-1])


def compute_range_starts(lengths: Any) -> np.ndarray:
    """Return the start offsets of consecutive ranges of these lengths, followed by the total."""
    return np.append(0, np.cumsum(lengths, dtype=np.int64))
