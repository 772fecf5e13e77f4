"""Weighted box voting for rotated boxes, in time close to linear. Boxes are `pipeline.layout.BOX` records."""

import math

import numpy as np

from haarcli.geometry import formulas
from haarcli.jit.arrays import Int64s, Record, Records
from haarcli.jit.compiler import inline, jit, offset_pointer
from haarcli.jit.sorting import convert_to_key, sort_by_key
from haarcli.pipeline.kernels import allocate_array
from haarcli.pipeline.layout import BOX, USED_BYTES, Context

REMAINING, SUPPRESSED, MERGED = range(3)  # the states of a box
SEARCH_RADIUS = 1.5  # in longer sides of a box; includes the centres of much larger boxes that contain it
IOU_SEARCH_RADIUS = 0.375  # the same without containment, since boxes of high IoU have close centres
RADIANS_PER_DEGREE = math.pi / 180

_compute_parallel_intersection = inline(formulas.compute_parallel_intersection)
_compute_iou = inline(formulas.compute_iou)


@jit
def _find_lower_bound(boxes: Records, bands: Int64s, count: int, band: int, x: float) -> int:
    """Return the index of the first box whose band and x are not below (`band`, `x`)."""
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        if bands[middle] < band or (bands[middle] == band and boxes[middle].x < x):
            low = middle + 1
        else:
            high = middle
    return low


@inline
def _vote_for_seed(
    seed: Record, other: Record, axis: tuple[float, float], rules: Record, sums: Record
) -> int:
    """Return the state that `seed`, whose x axis is `axis`, gives `other`. If it merges, add it to `sums`.

    Overlaps treat `other` as parallel to `seed`. The `leaf_sum` of `sums` collects the angles' cosines.
    """
    width, height, angle = other.width, other.height, other.angle - seed.angle
    if not rules.is_for_clusters and abs(angle) >= 45:  # use the equivalent rectangle at the smallest angle
        right_angle_count = math.floor(angle / 90 + 0.5)
        angle -= 90 * right_angle_count
        if right_angle_count & 1:
            width, height = height, width
    dx, dy = other.x - seed.x, other.y - seed.y
    intersection = _compute_parallel_intersection(
        dx * axis[0] - dy * axis[1], dx * axis[1] + dy * axis[0], seed.width, seed.height, width, height
    )
    area, other_area = seed.width * seed.height, width * height
    iou = _compute_iou(intersection, area, other_area)
    cosine = math.cos(angle * RADIANS_PER_DEGREE) if iou > rules.merge_iou and angle else 1.0
    if not sums.window_count or (iou > rules.merge_iou and cosine > rules.min_cosine):
        weight = other.weight
        sums.x += weight * other.x
        sums.y += weight * other.y
        sums.width += weight * width
        sums.height += weight * height
        sums.angle += weight * (math.sin(angle * RADIANS_PER_DEGREE) if rules.is_for_clusters else angle)
        sums.leaf_sum += weight * cosine
        sums.weight += weight
        sums.window_count += other.window_count
        return MERGED
    is_contained = intersection > rules.suppress_containment * min(area, other_area)
    return SUPPRESSED if is_contained or iou > rules.suppress_iou else REMAINING


@jit
def clear_sums(box: Record) -> None:
    box.x = box.y = box.width = box.height = box.angle = box.weight = box.leaf_sum = 0.0
    box.window_count = 0


@jit
def divide_by_weight(box: Record) -> None:
    """Convert the weighted sums of the centres and sides to their means."""
    box.x /= box.weight
    box.y /= box.weight
    box.width /= box.weight
    box.height /= box.weight


@inline
def _sort_boxes(
    boxes: Records, count: int, sorted_boxes: Records, bands: Int64s, ranking: Int64s, scratch: Int64s
) -> float:
    """Sort by horizontal band, then by x, and return the height of a band. Scratch: (4 * count,).

    Bands of about one box height bound the neighbour search in y. `ranking` indexes the sorted boxes by
    falling weight.
    """
    keys, order, buffer = scratch, offset_pointer(scratch, count), offset_pointer(scratch, 2 * count)
    height_sum = 0.0
    for index in range(count):
        keys[index] = convert_to_key(boxes[index].x)
        order[index] = index
        height_sum += boxes[index].height
    sort_by_key(keys, order, count, buffer)
    band_height = max(height_sum / count, 1.0)
    for index in range(count):
        box = boxes[order[index]]
        ranking[index] = order[index]
        keys[index] = convert_to_key(-box.weight)
        bands[index] = math.floor(box.y / band_height)
    sort_by_key(keys, ranking, count, buffer)
    sort_by_key(bands, order, count, buffer)
    for index in range(count):
        sorted_boxes[index] = boxes[order[index]]
        buffer[order[index]] = index
    for index in range(count):
        ranking[index] = buffer[ranking[index]]
        scratch[index] = REMAINING
    return band_height


@jit
def vote_boxes(context: Context, boxes: Records, count: int, rules: Record) -> int:
    """By falling weight, let each remaining box merge or suppress its neighbours, as the VOTING_RULES allow.

    The weighted means replace the first of the `boxes`. Returns their count.
    """
    used_bytes = context.counters[USED_BYTES]
    sorted_boxes = allocate_array(context, count, BOX)
    bands, ranking = allocate_array(context, count, np.int64), allocate_array(context, count, np.int64)
    states = allocate_array(context, 4 * count, np.int64)
    band_height = _sort_boxes(boxes, count, sorted_boxes, bands, ranking, states)
    search_radius = SEARCH_RADIUS if rules.suppress_containment < 1 else IOU_SEARCH_RADIUS
    final_state = SUPPRESSED if rules.is_for_clusters else MERGED
    merged_count = 0
    for rank in range(count):
        if states[ranking[rank]] != REMAINING:
            continue
        seed, sums = sorted_boxes[ranking[rank]], boxes[merged_count]
        axis = math.cos(seed.angle * RADIANS_PER_DEGREE), math.sin(seed.angle * RADIANS_PER_DEGREE)
        radius = search_radius * max(seed.width, seed.height)
        clear_sums(sums)
        index, band = ranking[rank], math.floor((seed.y - radius) / band_height)
        following = _find_lower_bound(sorted_boxes, bands, count, band, seed.x - radius)
        while index < count:  # the seed itself is first
            if states[index] < final_state and abs(sorted_boxes[index].y - seed.y) <= radius:
                states[index] = max(
                    states[index], _vote_for_seed(seed, sorted_boxes[index], axis, rules, sums)
                )
            index = following
            while index < count and (bands[index] > band or sorted_boxes[index].x > seed.x + radius):
                band = max(band + 1, bands[index])
                if band * band_height > seed.y + radius:
                    index = count
                else:
                    index = _find_lower_bound(sorted_boxes, bands, count, band, seed.x - radius)
            following = index + 1
        divide_by_weight(sums)
        if rules.is_for_clusters:
            sums.angle = seed.angle + math.atan2(sums.angle, sums.leaf_sum) / RADIANS_PER_DEGREE
        else:
            sums.angle = seed.angle + sums.angle / sums.weight
        sums.source = seed.source
        merged_count += 1
    context.counters[USED_BYTES] = used_bytes
    return merged_count
