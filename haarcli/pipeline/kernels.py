"""The entry point that runs the steps, and the allocation of their arrays in the workspace."""

from typing import Any

import numpy as np

from haarcli.jit import ERROR_RESULT
from haarcli.jit.arrays import Int64s, Record, Records
from haarcli.jit.compiler import (
    call_kernel,
    get_item_size,
    inline,
    jit,
    offset_pointer,
    raise_overflow,
    view_array,
)
from haarcli.jit.simd import fetch_add
from haarcli.pipeline import layout
from haarcli.pipeline.layout import OUT_OF_MEMORY, USED_BYTES, Context

MIN_GROWN_CAPACITY = 64  # elements

compute_aligned_size = inline(layout.compute_aligned_size)


@jit
def run_steps(context: Context, steps: Records, words: Int64s, first: int, end: int) -> int:
    """Run the steps from `first` to `end`, and return the index of the first that did not run.

    It stops before a parallel step that gains from more threads. `words` holds the steps' arguments.
    """
    for index in range(first, end):
        step = steps[index]
        if step.is_parallel and context.max_threads > 1 and context.state.useful_threads > 1:
            return index
        if call_kernel(step.function, context, offset_pointer(words, step.first_word)) == ERROR_RESULT:
            return ERROR_RESULT
    return end


@jit
def abort_run(state: Record, error: int, value: int) -> None:
    state.error = error
    state.error_value = value
    raise_overflow()


@jit
def _reserve_bytes(context: Context, byte_count: int) -> int:
    size = compute_aligned_size(byte_count)
    offset = fetch_add(context.counters, USED_BYTES, size)
    if offset + size > context.memory_size:
        abort_run(context.state, OUT_OF_MEMORY, offset + size)
    return offset


@inline
def allocate_array(context: Context, count: int, dtype: Any) -> Any:
    """Return `count` uninitialised elements. Any thread may call this."""
    return view_array(context.memory, _reserve_bytes(context, count * get_item_size(dtype)), count, dtype)


@inline
def get_array(context: Context, span: Record, dtype: Any) -> Any:
    return view_array(context.memory, span.offset, span.count, dtype)


@jit
def _extend_span(context: Context, span: Record, count: int, item_size: int) -> int:
    """Return the offset of `count` further elements. The capacity doubles, so the total time is linear."""
    byte_count = span.count * item_size
    if span.count + count > span.capacity or not span.capacity:
        span.capacity = max(span.count + count, 2 * span.count + MIN_GROWN_CAPACITY)
        offset = _reserve_bytes(context, span.capacity * item_size)
        target = view_array(context.memory, offset, byte_count, np.uint8)
        source = view_array(context.memory, span.offset, byte_count, np.uint8)
        for index in range(byte_count):
            target[index] = source[index]
        span.offset = offset
    span.count += count
    return span.offset + byte_count


@inline
def extend_array(context: Context, span: Record, count: int, dtype: Any) -> Any:
    """Append `count` uninitialised elements to `span`, and return them. Its earlier elements may move."""
    return view_array(context.memory, _extend_span(context, span, count, get_item_size(dtype)), count, dtype)


@inline
def clear_span(span: Record) -> None:
    """Empty `span`. Its former elements stay readable, since it will not reuse their memory."""
    span.count = 0
    span.capacity = 0
