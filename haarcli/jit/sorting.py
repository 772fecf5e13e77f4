"""A sort for kernels. Sorting by several keys is one stable sort for each, from the least significant."""

import numpy as np

from haarcli.jit.arrays import Int64s
from haarcli.jit.compiler import inline, jit, offset_pointer

MAGNITUDE_MASK = 2**63 - 1


@inline
def convert_to_key(value: float) -> int:
    """Return an integer that sorts as `value` does."""
    bits = np.float64(value + 0.0).view(np.int64)  # the addition makes -0.0 equal to 0.0
    return int(bits ^ bits >> 63 & MAGNITUDE_MASK)


@jit
def sort_by_key(keys: Int64s, values: Int64s, count: int, buffer: Int64s) -> int:
    """Sort `keys`, and `values` with them, by a stable merge sort. Scratch: `buffer` (2 * count,)."""
    left_keys, left_values = buffer, offset_pointer(buffer, count)
    run_length = 1
    while run_length < count:
        start = 0
        while start + run_length < count:
            right, end = start + run_length, min(start + 2 * run_length, count)
            if keys[right] < keys[right - 1]:
                for index in range(run_length):
                    left_keys[index] = keys[start + index]
                    left_values[index] = values[start + index]
                left = 0
                while left < run_length:  # without branches, since the comparison is unpredictable
                    source = min(right, end - 1)
                    left_key, right_key = left_keys[left], keys[source]
                    takes_right = int((right < end) & (right_key < left_key))
                    target = left + right - run_length
                    keys[target] = left_key ^ (left_key ^ right_key) & -takes_right
                    values[target] = left_values[left] ^ (left_values[left] ^ values[source]) & -takes_right
                    right += takes_right
                    left += 1 - takes_right
            start = end
        run_length *= 2
    return 0
