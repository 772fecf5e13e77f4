"""Flattens a pipeline to constant data, a plan of the workspace, and the words that point into both."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from haarcli.exporting import layout
from haarcli.jit import PackedArguments, create_record
from haarcli.pipeline import Step, create_placeholder_context
from haarcli.pipeline.layout import HEADER_BYTES, compute_aligned_size

type Word = tuple[int, int]  # a RELOCATION


class Program:
    """The `steps` for one thread. `kernels` has the name and the arguments of each distinct function."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.data = bytearray()
        self.kernels: list[tuple[str, tuple[Any, ...]]] = []
        self._data_offsets: dict[bytes, int] = {}
        self._workspace_size = compute_aligned_size(HEADER_BYTES)
        context, get_scratch = create_placeholder_context(), cache(self._allocate_scratch)
        function_indices: dict[tuple[str, str], int] = {}
        table: list[Word] = []
        words: list[Word] = []
        for step in steps:
            scratch, scratch_words = get_scratch(step.allocate_scratch)
            arguments = context, *step.constants, *scratch
            key = step.kernel.name, PackedArguments(*arguments).type_codes
            if key not in function_indices:
                function_indices[key] = len(self.kernels)
                self.kernels.append((step.kernel.name, arguments))
            table += (
                (0, layout.FIRST_FUNCTION_BASE + function_indices[key]),
                *map(self._convert_constant, (len(words), 0)),
            )
            words += [(0, layout.LITERAL_BASE)] * len(context)
            words += *map(self._convert_constant, _flatten_values(step.constants)), *scratch_words
        self.relocations = np.array(table + words, layout.RELOCATION)
        self.fixed_size = compute_aligned_size(self._workspace_size + 8 * len(self.relocations))
        self.record = create_record(
            layout.PROGRAM,
            step_count=len(steps),
            word_count=len(self.relocations),
            words_offset=self._workspace_size,
            memory_offset=self.fixed_size,
        )

    def add_data(self, array: np.ndarray) -> int:
        """Return the offset of `array` in `data`. Equal arrays are stored once."""
        content = array.tobytes()
        if content not in self._data_offsets:
            self.data += bytes(compute_aligned_size(len(self.data)) - len(self.data))
            self._data_offsets[content] = len(self.data)
            self.data += content
        return self._data_offsets[content]

    def _convert_constant(self, value: Any) -> Word:
        if isinstance(value, np.ndarray):
            return self.add_data(value), layout.DATA_BASE
        return int(np.frombuffer(PackedArguments(value).words, np.int64)[0]), layout.LITERAL_BASE

    def _allocate_scratch(self, allocate: Any) -> tuple[tuple[Any, ...], list[Word]]:
        scratch, words = allocate(), []
        for value in _flatten_values(scratch):
            if isinstance(value, np.ndarray) and not value.any():
                words.append((self._workspace_size, layout.WORKSPACE_BASE))
                self._workspace_size += compute_aligned_size(value.nbytes)
            else:
                words.append(self._convert_constant(value))
        return scratch, words


def _flatten_values(values: tuple[Any, ...]) -> Iterator[Any]:
    for value in values:
        yield from _flatten_values(value) if isinstance(value, tuple) else [value]
