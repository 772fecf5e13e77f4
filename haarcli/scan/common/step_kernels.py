"""What the steps of both backends do alike: applying the limits, and starting and finishing a scan."""

import math

import numpy as np

from haarcli.jit.arrays import Record
from haarcli.jit.compiler import inline, jit, offset_pointer
from haarcli.jit.sorting import sort_by_key
from haarcli.pipeline.kernels import (
    abort_run,
    allocate_array,
    clear_span,
    compute_aligned_size,
    extend_array,
    get_array,
)
from haarcli.pipeline.layout import TOO_MANY_HITS, USED_BYTES, Context
from haarcli.scan.common.layout import HIT_COUNT

MIN_BYTES_PER_HIT = 128  # for a hit and its sorting
HIT_KEY_COUNT = 4  # both backends' hits start with the cascade, level, row and column


@jit
def resolve_size_limits(limits: Record, defaults: Record, ratio: float) -> tuple[float, float, float, float]:
    """Return the minimum and the maximum box size in an image that is `ratio` times smaller.

    A limit that the caller gives overrides a contradictory one of a view's SIZE_DEFAULTS.
    """
    given_min = np.ceil(limits.min_width / ratio), np.ceil(limits.min_height / ratio)
    given_max = np.ceil(limits.max_width / ratio), np.ceil(limits.max_height / ratio)
    low = given_min if limits.has_min_size else (defaults.min_width, defaults.min_height)
    high = given_max if limits.has_max_size else (defaults.max_width, defaults.max_height)
    return low + high if low[0] <= high[0] and low[1] <= high[1] else given_min + given_max


@inline
def applies_to_image(context: Context, image_types: int) -> bool:
    """An image is classified only if some scanner depends on its type."""
    return not context.state.image_type & ~image_types


@inline
def compute_level_weight(scale_factor: float, unit_scale_factor: float, max_scale_factor: float) -> float:
    """Return the interval of log scale that one level covers, relative to that at `unit_scale_factor`."""
    return math.log(min(scale_factor, max_scale_factor)) / math.log(unit_scale_factor)


@jit
def reset_tasks(context: Context, useful_threads: int) -> None:
    context.state.useful_threads = useful_threads
    for index in range(USED_BYTES):
        context.counters[index] = 0


@jit
def allocate_hits(context: Context, hit_size: int) -> None:
    """Make room for as many hits as can be sorted in the free memory."""
    clear_span(context.state.hits)
    capacity = (context.memory_size - context.counters[USED_BYTES]) // MIN_BYTES_PER_HIT
    extend_array(context, context.state.hits, capacity * hit_size, np.int32)


@jit
def sort_hits(context: Context, hit_size: int) -> int:
    """Finish a scan, and free all that it allocated from `allocate_hits` on but its hits.

    The hits are sorted, so that no result depends on the threads. Returns their count.
    """
    span, count = context.state.hits, context.counters[HIT_COUNT]
    if count * hit_size > span.count:
        abort_run(context.state, TOO_MANY_HITS, count)
    context.state.hit_count += count
    span.count = span.capacity = count * hit_size
    used_bytes = context.counters[USED_BYTES] = span.offset + compute_aligned_size(4 * span.count)
    hits, unsorted = get_array(context, span, np.int32), allocate_array(context, span.count, np.int32)
    keys = allocate_array(context, 4 * count, np.int64)
    order = offset_pointer(keys, count)
    for index in range(count):
        keys[index] = 0
        order[index] = index
    for column in range(HIT_KEY_COUNT):
        low = high = 0
        for index in range(count):
            low, high = min(low, hits[index * hit_size + column]), max(high, hits[index * hit_size + column])
        for index in range(count):
            keys[index] = keys[index] * (high - low + 1) + hits[index * hit_size + column]
    sort_by_key(keys, order, count, offset_pointer(keys, 2 * count))
    for index in range(span.count):
        unsorted[index] = hits[index]
    for index in range(count):
        for column in range(hit_size):
            hits[index * hit_size + column] = unsorted[order[index] * hit_size + column]
    context.counters[USED_BYTES] = used_bytes
    return count
