"""The steps that merge the windows of one GROUP, and append the boxes that reach its thresholds."""

import math

import numpy as np

from haarcli.geometry import formulas
from haarcli.geometry.kernels.grouping import group_rectangles, label_clusters
from haarcli.geometry.kernels.voting import clear_sums, divide_by_weight, vote_boxes
from haarcli.geometry.nms import OPENCV_EPS, SCRATCH_PER_BOX
from haarcli.jit.arrays import Int32s, Record, Records
from haarcli.jit.compiler import inline, jit, offset_pointer
from haarcli.jit.sorting import convert_to_key, sort_by_key
from haarcli.pipeline.kernels import allocate_array, extend_array, get_array
from haarcli.pipeline.layout import BOX, RAW_WINDOWS, Context

MIN_WEIGHT = float(np.finfo(float).tiny)
ANGLE_STEPS = 1e6  # per degree, in a merged box; a mean of equal angles is then exact
_wrap_angle = inline(formulas.wrap_angle)


@jit
def _gather_windows(context: Context, group: Record, views: Records) -> tuple[Records, int]:
    """Return a copy of the group's windows, with their absolute angles, and their count."""
    windows, count = get_array(context, context.state.windows, BOX), 0
    for index in range(context.state.windows.count):
        count += 0 <= windows[index].source - group.first_view < group.view_count
    boxes, count = allocate_array(context, count, BOX), 0
    for index in range(context.state.windows.count):
        view_index = windows[index].source - group.first_view
        if 0 <= view_index < group.view_count and views[view_index].weight_factor:
            boxes[count] = windows[index]
            box, view = boxes[count], views[view_index]
            box.angle = view.angle + box.angle * view.regresses_angle
            box.weight *= view.weight_factor
            count += 1
    return boxes, count


@inline
def _is_merged(context: Context, group: Record) -> bool:
    return context.thresholds[group.index].min_neighbors != RAW_WINDOWS


@jit
def _round_boxes(boxes: Records, count: int) -> None:
    """Round the sides of merged boxes, then their corners, to pixels."""
    for index in range(count):
        box = boxes[index]
        box.width = np.rint(box.width)
        box.height = np.rint(box.height)
        box.x = np.rint(box.x - box.width / 2) + box.width / 2
        box.y = np.rint(box.y - box.height / 2) + box.height / 2
        box.angle = _wrap_angle(np.rint(box.angle * ANGLE_STEPS) / ANGLE_STEPS)


@jit
def _append_boxes(context: Context, group: Record, boxes: Records, count: int) -> int:
    thresholds = context.thresholds[group.index]
    for index in range(count):
        box = boxes[index]
        box.source = group.index
        if box.window_count > thresholds.min_neighbors and math.log(box.weight) >= thresholds.min_score:
            extend_array(context, context.state.boxes, 1, BOX)[0] = box
    return 0


@jit
def vote_windows(context: Context, group: Record, views: Records) -> int:
    """Apply box voting to windows whose boxes come from regression."""
    boxes, count = _gather_windows(context, group, views)
    if _is_merged(context, group):
        max_weight = 1.0 if group.power == 1 else 0.0  # dividing by it prevents overflow
        if group.power != 1:
            for index in range(count):
                max_weight = max(max_weight, boxes[index].weight)
            for index in range(count):
                boxes[index].weight = max((boxes[index].weight / max_weight) ** group.power, MIN_WEIGHT)
        count = vote_boxes(context, boxes, count, group.rules)
        _round_boxes(boxes, count)
        for index in range(count):
            boxes[index].weight = group.gain * max_weight * boxes[index].weight ** (1 / group.power)
    return _append_boxes(context, group, boxes, count)


@jit
def _write_rectangle(box: Record, rectangle: Int32s) -> None:
    rectangle[0] = box.x - box.width / 2
    rectangle[1] = box.y - box.height / 2
    rectangle[2] = box.width
    rectangle[3] = box.height


@jit
def _merge_clusters(context: Context, boxes: Records, count: int, rules: Record) -> int:
    """Cluster the integer boxes of each angle, then apply box voting to the clusters' means, in place."""
    keys, order = allocate_array(context, count, np.int64), allocate_array(context, count, np.int64)
    labels, scratch = (
        allocate_array(context, count, np.int64),
        allocate_array(context, SCRATCH_PER_BOX * count, np.int64),
    )
    rectangles, clusters = allocate_array(context, 4 * count, np.int32), allocate_array(context, count, BOX)
    for index in range(count):
        keys[index] = convert_to_key(boxes[index].angle)
        order[index] = index
    sort_by_key(keys, order, count, scratch)
    first = cluster_count = 0
    while first < count:
        end = first
        while end < count and keys[end] == keys[first]:
            _write_rectangle(boxes[order[end]], offset_pointer(rectangles, 4 * (end - first)))
            end += 1
        new_count = label_clusters(rectangles, end - first, OPENCV_EPS, scratch, labels)
        for index in range(new_count):
            clear_sums(clusters[cluster_count + index])
        for index in range(end - first):
            box, sums = boxes[order[first + index]], clusters[cluster_count + labels[index]]
            sums.x += box.weight * box.x
            sums.y += box.weight * box.y
            sums.width += box.weight * box.width
            sums.height += box.weight * box.height
            sums.angle = box.angle
            sums.weight += box.weight
            sums.window_count += box.window_count
        first, cluster_count = end, cluster_count + new_count
    for index in range(cluster_count):  # so that ties do not depend on the order of the views
        keys[index] = convert_to_key(clusters[index].y)
        order[index] = index
    sort_by_key(keys, order, cluster_count, scratch)
    for index in range(cluster_count):
        boxes[index] = clusters[order[index]]
        divide_by_weight(boxes[index])
    count = vote_boxes(context, boxes, cluster_count, rules)
    _round_boxes(boxes, count)
    return count


@jit
def cluster_windows(context: Context, group: Record, views: Records) -> int:
    """Merge tree windows by their total weight."""
    boxes, count = _gather_windows(context, group, views)
    if _is_merged(context, group):
        count = _merge_clusters(context, boxes, count, group.rules)
    return _append_boxes(context, group, boxes, count)


@jit
def merge_label(context: Context, group: Record, first_index: int) -> int:
    """Merge the boxes of the groups from `first_index` to `group`, which have the same label."""
    span = context.state.boxes
    boxes, first = get_array(context, span, BOX), span.count
    while first and boxes[first - 1].source >= first_index:
        first -= 1
    if _is_merged(context, group):
        span.count = first + _merge_clusters(
            context, offset_pointer(boxes, first), span.count - first, group.rules
        )
    for index in range(first, span.count):
        boxes[index].source = group.index
    return 0


@jit
def group_windows(context: Context, group: Record, views: Records) -> int:
    """Merge tree windows of one angle as OpenCV does. A box gets the largest `leaf_sum` of its windows."""
    windows, count = _gather_windows(context, group, views)
    if not _is_merged(context, group):
        return _append_boxes(context, group, windows, count)
    rectangles, means = (
        allocate_array(context, 4 * count, np.int32),
        allocate_array(context, 5 * count, np.int32),
    )
    labels, scratch = (
        allocate_array(context, count, np.int64),
        allocate_array(context, SCRATCH_PER_BOX * count, np.int64),
    )
    for index in range(count):
        _write_rectangle(windows[index], offset_pointer(rectangles, 4 * index))
    min_neighbors = context.thresholds[group.index].min_neighbors
    box_count = group_rectangles(rectangles, count, min_neighbors, OPENCV_EPS, scratch, labels, means)
    boxes = allocate_array(context, box_count, BOX)
    for index in range(box_count):
        box, mean = boxes[index], offset_pointer(means, 5 * index)
        box.width = mean[2]
        box.height = mean[3]
        box.x = mean[0] + box.width / 2
        box.y = mean[1] + box.height / 2
        box.angle = windows[0].angle
        box.weight = box.leaf_sum = 0.0
        box.window_count = mean[4]
    for index in range(count):
        if labels[index] >= 0:
            box = boxes[labels[index]]
            box.weight += windows[index].weight
            box.leaf_sum = max(box.leaf_sum, windows[index].leaf_sum)
    return _append_boxes(context, group, boxes, box_count)
