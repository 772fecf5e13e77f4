"""What `haar_detect` does around the steps of the pipeline, in place of `pipeline.runner`."""

import numpy as np

from haarcli.exporting import layout
from haarcli.jit import ERROR_RESULT
from haarcli.jit.arrays import Bytes, Int64s, Record, Records
from haarcli.jit.compiler import get_item_size, inline, jit, offset_pointer, view_array
from haarcli.pipeline.kernels import compute_aligned_size, get_array, run_steps
from haarcli.pipeline.layout import (
    COUNTER_BYTES,
    COUNTER_COUNT,
    DETECTION,
    SCALE_FACTOR_TOO_FINE,
    STATE,
    STEP,
    TOO_MANY_SCALES,
    Context,
)


@inline
def _pack_row(source: Bytes, width: int, channel_count: int, target: Bytes) -> None:
    """Copy a row without its alpha channel."""
    if channel_count == 4:
        for x in range(width):
            target[3 * x] = source[4 * x]
            target[3 * x + 1] = source[4 * x + 1]
            target[3 * x + 2] = source[4 * x + 2]
    else:
        for index in range(width * channel_count):
            target[index] = source[index]


@jit
def detect_objects(
    pixels: Bytes,
    width: int,
    height: int,
    stride: int,
    channel_count: int,
    workspace: Bytes,
    workspace_size: int,
    results: Records,
    capacity: int,
    bases: Int64s,
    program: Record,
    relocations: Records,
    limits: Record,
    thresholds: Records,
    labels: Int64s,
) -> int:
    """Write the best `capacity` detections, and return their count or an error code.

    The entry point has checked the pointers and the image's size. `labels` has each group's label index.
    """
    if channel_count not in (1, 3, 4) or stride < width * channel_count or capacity < 0:
        return layout.INVALID_ARGUMENT
    for index in range(program.words_offset):
        workspace[index] = 0
    words = view_array(workspace, program.words_offset, program.word_count, np.int64)
    for index in range(program.word_count):
        words[index] = relocations[index].offset + bases[relocations[index].base]
    image, offset, packed_count = pixels, program.memory_offset, min(channel_count, 3)
    if stride != width * packed_count:
        image = offset_pointer(workspace, offset)
        offset += compute_aligned_size(width * height * packed_count)
        for y in range(height):
            _pack_row(
                offset_pointer(pixels, y * stride),
                width,
                channel_count,
                offset_pointer(image, y * width * packed_count),
            )
    state = view_array(workspace, COUNTER_BYTES, 1, STATE)[0]
    context = Context(
        image,
        width,
        height,
        packed_count,
        1,
        limits,
        thresholds,
        offset_pointer(workspace, offset),
        workspace_size - offset,
        view_array(workspace, 0, COUNTER_COUNT, np.int64),
        state,
    )
    steps = view_array(workspace, program.words_offset, program.step_count, STEP)
    arguments = offset_pointer(words, program.step_count * get_item_size(STEP) // 8)
    if run_steps(context, steps, arguments, 0, program.step_count) == ERROR_RESULT:
        has_too_many_scales = state.error in (TOO_MANY_SCALES, SCALE_FACTOR_TOO_FINE)
        return layout.TOO_MANY_SCALES if has_too_many_scales else layout.TOO_MANY_WINDOWS
    detections, count = get_array(context, state.detections, DETECTION), min(state.detections.count, capacity)
    for index in range(count):
        detection, result = detections[index], results[index]
        result.x, result.y, result.w, result.h = (
            detection.left,
            detection.top,
            detection.width,
            detection.height,
        )
        result.angle, result.score, result.label = detection.angle, detection.score, labels[detection.source]
    return count
