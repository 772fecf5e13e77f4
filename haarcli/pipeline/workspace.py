"""The memory of a run, and its reuse by later runs."""

from collections.abc import Callable

import numpy as np

from haarcli.jit import PackedArguments, allocate_aligned
from haarcli.pipeline.layout import (
    COUNTER_BYTES,
    COUNTER_COUNT,
    HEADER_BYTES,
    STATE,
    USED_BYTES,
    compute_aligned_size,
)

_EMPTY_HEADER = bytes(HEADER_BYTES)
_WORD_INDICES = {name: COUNTER_COUNT + field[1] // 8 for name, field in dict(STATE.fields or {}).items()}


class ScratchPool[Scratch]:
    """A thread-safe free list. It allocates as many items as are ever in use at the same time.

    It is not a context manager, since that would be slower than the scan of a small crop.
    """

    def __init__(self, allocate: Callable[[], Scratch]) -> None:
        self._allocate = allocate
        self._free: list[Scratch] = []
        self.release_scratch = self._free.append

    def acquire_scratch(self) -> Scratch:
        try:
            return self._free.pop()
        except IndexError:
            return self._allocate()


class Workspace:
    """The counters, the state and `size` bytes for arrays. Only the pages that a run writes take memory."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._memory = allocate_aligned(size, np.uint8, is_zeroed=False)
        header = allocate_aligned(HEADER_BYTES, np.uint8)
        self._header_bytes = header.data
        self._header_words = header.view(np.int64).data  # faster to index than an array
        self.state = header[COUNTER_BYTES:].view(STATE).reshape(())
        self.arguments = PackedArguments(
            self._memory, size, header[:COUNTER_BYTES].view(np.int64), self.state
        )

    def reset_state(self) -> None:
        self._header_bytes[:] = _EMPTY_HEADER

    def read_integer(self, name: str) -> int:
        """Return the field `name` of the state."""
        return int(self._header_words[_WORD_INDICES[name]])

    def write_array(self, name: str, array: np.ndarray) -> None:
        """Copy `array` to the span `name` of the state."""
        offset = self._header_words[USED_BYTES]
        np.ndarray(array.shape, array.dtype, self._memory, offset)[...] = array
        self.state[name] = offset, array.size, array.size
        self._header_words[USED_BYTES] += compute_aligned_size(array.nbytes)

    def read_array(self, name: str, dtype: np.dtype) -> np.ndarray:
        """Return a copy of the span `name` of the state."""
        index = _WORD_INDICES[name]
        offset, count = self._header_words[index], self._header_words[index + 1]
        if not count:
            return np.empty(0, dtype)
        # NumPy copies records field by field, which is slower than copying their bytes.
        return np.frombuffer(self._memory[offset : offset + count * dtype.itemsize].copy(), dtype)
