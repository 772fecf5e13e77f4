"""The steps that convert merged boxes to the detections that a run returns."""

import math

import numpy as np

from haarcli.detection.layout import NO_LABEL
from haarcli.geometry import formulas
from haarcli.geometry.kernels.overlap import Box, compute_intersection_area
from haarcli.geometry.kernels.voting import RADIANS_PER_DEGREE
from haarcli.jit.arrays import Int64s, Record
from haarcli.jit.compiler import inline, jit, offset_pointer
from haarcli.jit.sorting import convert_to_key, sort_by_key
from haarcli.pipeline.kernels import allocate_array, clear_span, extend_array, get_array
from haarcli.pipeline.layout import BOX, DETECTION, RAW_WINDOWS, Context

MIN_SCORE_GAP = 0.01  # below the threshold, so that a rounded score does not reach it

_compute_iou = inline(formulas.compute_iou)


@inline
def _round_axis(centre: float, side: float, limit: int, is_clipped: bool) -> tuple[float, float]:
    """Return the start and the length of a box along one axis."""
    start = np.rint(centre - side / 2)
    end = start + np.rint(side)
    if is_clipped:
        start, end = max(start, 0.0), min(end, float(limit))
    return start, end - start


@jit
def _sort_detections(context: Context) -> None:
    """Sort by falling score. Equal scores keep their order."""
    span = context.state.detections
    unsorted, count = get_array(context, span, DETECTION), span.count
    keys = allocate_array(context, 4 * count, np.int64)
    order = offset_pointer(keys, count)
    for index in range(count):
        keys[index] = convert_to_key(-unsorted[index].score)
        order[index] = index
    sort_by_key(keys, order, count, offset_pointer(keys, 2 * count))
    clear_span(span)
    detections = extend_array(context, span, count, DETECTION)
    for index in range(count):
        detections[index] = unsorted[order[index]]


@jit
def write_detections(context: Context, reports_margins: int) -> int:
    """Round the boxes, clip the upright ones to the image, and sort them.

    If `reports_margins`, as OpenCV does, a score is the last stage's margin, and the order stays.
    """
    boxes = get_array(context, context.state.boxes, BOX)
    for index in range(context.state.boxes.count):
        box = boxes[index]
        left, width = _round_axis(box.x, box.width, context.width, not box.angle)
        top, height = _round_axis(box.y, box.height, context.height, not box.angle)
        if width > 0 and height > 0:  # regression can shrink a box, or move it out of the image
            detection = extend_array(context, context.state.detections, 1, DETECTION)[0]
            detection.left, detection.top, detection.width, detection.height = left, top, width, height
            detection.angle = box.angle
            detection.score = box.leaf_sum if reports_margins else math.log(box.weight)
            detection.window_count = box.window_count
            detection.source = box.source
            detection.is_duplicate = 0
    if not reports_margins:
        _sort_detections(context)
    return 0


@inline
def _convert_to_box(detection: Record) -> Box:
    width, height = float(detection.width), float(detection.height)
    return detection.left + width / 2, detection.top + height / 2, width, height, detection.angle


@inline
def _compute_half_extent(side: float, other_side: float, angle: float) -> float:
    return (
        side * abs(math.cos(angle * RADIANS_PER_DEGREE))
        + other_side * abs(math.sin(angle * RADIANS_PER_DEGREE))
    ) / 2


@jit
def mark_duplicates(context: Context, labels: Int64s, min_iou: float, threshold: float) -> int:
    """Mark each box that coincides with a better one of another of the `labels`, which are indexed by group.

    Its score falls below `threshold` by their difference, so a lower threshold still shows an object's second
    most likely class. If `threshold` is infinite, the scores stay.
    """
    if threshold < math.inf and context.thresholds[0].min_neighbors == RAW_WINDOWS:
        return 0
    detections, total = (
        get_array(context, context.state.detections, DETECTION),
        context.state.detections.count,
    )
    keys = allocate_array(context, 4 * total, np.int64)
    order, count = offset_pointer(keys, total), 0
    values = allocate_array(context, 3 * total, np.float64)  # the score, the right edge and half the height
    for index in range(total):
        box = _convert_to_box(detections[index])
        half_width = _compute_half_extent(box[2], box[3], box[4])
        values[3 * index] = detections[index].score
        values[3 * index + 1] = box[0] + half_width
        values[3 * index + 2] = _compute_half_extent(box[3], box[2], box[4])
        keys[count] = convert_to_key(box[0] - half_width)
        order[count] = index
        count += labels[detections[index].source] != NO_LABEL
    sort_by_key(keys, order, count, offset_pointer(keys, 2 * total))
    for position in range(count):
        right_key = convert_to_key(values[3 * order[position] + 1])
        for other_position in range(position + 1, count):
            if keys[other_position] > right_key:
                break
            better, worse = (
                min(order[position], order[other_position]),
                max(order[position], order[other_position]),
            )
            if labels[detections[better].source] == labels[detections[worse].source]:
                continue
            box, other = _convert_to_box(detections[better]), _convert_to_box(detections[worse])
            if abs(box[1] - other[1]) < values[3 * better + 2] + values[3 * worse + 2]:
                area = compute_intersection_area(box, other)
                if _compute_iou(area, box[2] * box[3], other[2] * other[3]) > min_iou:
                    demoted_score = threshold - MIN_SCORE_GAP - (values[3 * better] - values[3 * worse])
                    detections[worse].score = min(detections[worse].score, demoted_score)
                    detections[worse].is_duplicate = 1
    _sort_detections(context)
    return 0


@jit
def drop_demoted_detections(context: Context) -> int:
    detections, count = get_array(context, context.state.detections, DETECTION), 0
    for index in range(context.state.detections.count):
        detections[count] = detections[index]
        count += detections[count].score >= context.thresholds[detections[count].source].label_min_score
    context.state.detections.count = count
    return 0
