"""Functions that the kernels of both backends inline."""

from haarcli.jit.compiler import inline


@inline
def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


@inline
def compute_tile_side(total: int, max_side: int, multiple: int) -> int:
    """Return the side, a multiple of `multiple`, that divides `total` into the fewest tiles of equal size."""
    return _divide_rounding_up(total, multiple * _divide_rounding_up(total, max_side)) * multiple
