"""OpenCV's `groupRectangles`, in time close to linear. Boxes are rows of x, y, width and height."""

import numpy as np

from haarcli.jit.arrays import Int32s, Int64s
from haarcli.jit.compiler import inline, jit, offset_pointer
from haarcli.jit.sorting import sort_by_key

MIN_NESTED_WINDOW_COUNT = 3  # OpenCV drops a nested cluster with fewer, whatever the outer cluster's count


@inline
def _find_root(parents: Int64s, box: int) -> int:
    """The union-find lookup, with path halving."""
    while parents[box] != box:
        parents[box] = parents[parents[box]]
        box = parents[box]
    return box


@inline
def _find_lower_bound(values: Int64s, stride: int, column: int, low: int, high: int, target: float) -> int:
    """Return the first row from `low` to `high` whose value in `column` is at least `target`."""
    while low < high:
        middle = (low + high) // 2
        if values[middle * stride + column] < target:
            low = middle + 1
        else:
            high = middle
    return low


@inline
def _join_rows(
    boxes: Int64s, parents: Int64s, first: tuple[int, int], second: tuple[int, int], min_dx: int, max_dx: int
) -> None:
    """Join the boxes of two index ranges, each (start, end), whose x differ by `min_dx` to `max_dx`."""
    low = high = second[0]
    for box in range(first[0], first[1]):
        while low < second[1] and boxes[4 * low] < boxes[4 * box] + min_dx:
            low += 1
        other = max(low, high - 1)  # the previous box joined all before `high` to each other
        while other < second[1] and boxes[4 * other] <= boxes[4 * box] + max_dx:
            root, other_root = _find_root(parents, box), _find_root(parents, other)
            parents[max(root, other_root)] = min(root, other_root)
            other += 1
        high = other


@jit
def _join_similar_boxes(boxes: Int64s, count: int, eps: float, ends: Int64s, parents: Int64s) -> int:
    """Build a union-find forest with one tree for each connected component of OpenCV's similarity.

    A row is a run of boxes with equal size and y.

    In: `boxes` (count, 4), sorted by width, height, y and x. Out: `parents` (count,).
    Scratch: `ends` (count, 2), the end of each box's row and of the run of boxes with its size.
    """
    for box in range(count - 1, -1, -1):
        current, following = 4 * box, 4 * min(box + 1, count - 1)
        is_same_size = (
            box + 1 < count
            and boxes[current + 2] == boxes[following + 2]
            and boxes[current + 3] == boxes[following + 3]
        )
        is_same_row = is_same_size and boxes[current + 1] == boxes[following + 1]
        ends[2 * box] = ends[2 * box + 2] if is_same_row else box + 1
        ends[2 * box + 1] = ends[2 * box + 3] if is_same_size else box + 1
        parents[box] = box
    row = 0
    while row < count:
        y, width, height = boxes[4 * row + 1], boxes[4 * row + 2], boxes[4 * row + 3]
        size_start = row
        while size_start < count and boxes[4 * size_start + 2] - width <= eps * (width + height):
            size_end = ends[2 * size_start + 1]
            extra_width, extra_height = boxes[4 * size_start + 2] - width, boxes[4 * size_start + 3] - height
            tolerance = int(eps * (width + min(height, height + extra_height)) * 0.5)
            other = _find_lower_bound(boxes, 4, 1, size_start, size_end, y - tolerance - min(extra_height, 0))
            while other < size_end and boxes[4 * other + 1] <= y + tolerance - max(extra_height, 0):
                first, second = (row, ends[2 * row]), (other, ends[2 * other])
                _join_rows(boxes, parents, first, second, -tolerance, tolerance - extra_width)
                other = ends[2 * other]
            size_start = size_end
        row = ends[2 * row]
    return 0


@jit
def label_clusters(boxes: Int32s, count: int, eps: float, scratch: Int64s, labels: Int64s) -> int:
    """Number the clusters of similar boxes in the order of their first boxes, and return their count.

    In: `boxes` (count, 4). Out: `labels` (count,). Scratch: `scratch` (8 x count,).
    """
    order = scratch
    parents = offset_pointer(scratch, count)
    ends = offset_pointer(scratch, 2 * count)
    sorted_boxes = offset_pointer(scratch, 4 * count)
    for box in range(count):
        order[box], parents[box] = box, (boxes[4 * box + 1] << 32) + boxes[4 * box]
    sort_by_key(parents, order, count, ends)
    for box in range(count):
        parents[box] = (boxes[4 * order[box] + 2] << 32) + boxes[4 * order[box] + 3]
    sort_by_key(parents, order, count, ends)
    for box in range(count):
        for column in range(4):
            sorted_boxes[4 * box + column] = boxes[4 * order[box] + column]
    _join_similar_boxes(sorted_boxes, count, eps, ends, parents)
    root_labels, cluster_count = ends, 0
    for box in range(count):
        labels[order[box]], root_labels[box] = _find_root(parents, box), -1
    for box in range(count):
        if root_labels[labels[box]] < 0:
            root_labels[labels[box]] = cluster_count
            cluster_count += 1
        labels[box] = root_labels[labels[box]]
    return cluster_count


@inline
def _is_nested(groups: Int32s, inner: int, outer: int, eps: float) -> bool:
    """Whether OpenCV drops the group at the offset `inner`, because the group at `outer` contains it."""
    for axis in range(2):
        start, length = groups[outer + axis], groups[outer + axis + 2]
        margin = int(np.rint(length * eps))
        if (
            groups[inner + axis] < start - margin
            or groups[inner + axis] + groups[inner + axis + 2] > start + length + margin
        ):
            return False
    inner_count, outer_count = groups[inner + 4], groups[outer + 4]
    return inner != outer and (
        outer_count > max(MIN_NESTED_WINDOW_COUNT, inner_count) or inner_count < MIN_NESTED_WINDOW_COUNT
    )


@jit
def group_rectangles(
    boxes: Int32s, count: int, min_neighbors: int, eps: float, scratch: Int64s, labels: Int64s, groups: Int32s
) -> int:
    """Write a row of x, y, width, height and window count for each group, and return the group count.

    In: `boxes` (count, 4). Out: `labels` (count,), each box's group or -1, and `groups` (count, 5).
    Scratch: `scratch` (9 x count,).
    """
    cluster_count = label_clusters(boxes, count, eps, scratch, labels)
    means = scratch  # the rows of `groups`, for every cluster
    order = offset_pointer(scratch, 5 * count)
    sorted_xs = offset_pointer(scratch, 6 * count)
    is_kept = offset_pointer(scratch, 7 * count)
    for offset in range(5 * cluster_count):
        means[offset] = 0
    for box in range(count):
        for column in range(5):
            means[5 * labels[box] + column] += boxes[4 * box + column] if column < 4 else 1
    for cluster in range(cluster_count):
        reciprocal = np.float32(1) / np.float32(means[5 * cluster + 4])  # OpenCV rounds in float32
        for column in range(4):
            means[5 * cluster + column] = np.rint(np.float32(means[5 * cluster + column]) * reciprocal)
    for offset in range(5 * cluster_count):
        groups[offset] = means[offset]

    for cluster in range(cluster_count):
        order[cluster], sorted_xs[cluster] = cluster, groups[5 * cluster]
    sort_by_key(sorted_xs, order, cluster_count, is_kept)
    for cluster in range(cluster_count):
        is_kept[cluster] = means[5 * cluster + 4] > min_neighbors
    for outer in range(0, 5 * cluster_count, 5):
        if groups[outer + 4] > min_neighbors:
            x, width = groups[outer], groups[outer + 2]
            first_rank = _find_lower_bound(sorted_xs, 1, 0, 0, cluster_count, x - width * eps - 1)
            for rank in range(first_rank, cluster_count):
                if sorted_xs[rank] > x + width * (1 + eps) + 1:
                    break
                if _is_nested(groups, 5 * order[rank], outer, eps):
                    is_kept[order[rank]] = 0

    group_indices, group_count = order, 0
    for cluster in range(cluster_count):
        for column in range(5):
            groups[5 * group_count + column] = means[5 * cluster + column]
        group_indices[cluster] = group_count if is_kept[cluster] else -1
        group_count += is_kept[cluster]
    for box in range(count):
        labels[box] = group_indices[labels[box]]
    return group_count
