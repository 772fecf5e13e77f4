"""The overlap of boxes, and the search for overlapping pairs.

Boxes are rows of x, y, width, height and angle. Bounds are rows of left, top, right and bottom.
`compute_*` functions are exact; `estimate_*` functions are faster for rotated boxes.
"""

import numpy as np
lazy import cv2

from haarcli.geometry.formulas import compute_iou, compute_parallel_intersection

MAX_DENSE_PAIRS = 4096  # up to this many, testing every pair is faster than building a grid


def compute_intersection_areas(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the intersection area of each row of `boxes` with the same row of `others`.

    Either may be a single box, which is broadcast.
    """
    boxes, others = np.broadcast_arrays(np.atleast_2d(boxes), others)
    areas = _estimate_intersection_areas(boxes.T, others.T)
    for row in np.flatnonzero((boxes[:, 4] - others[:, 4]) % 90):
        _, points = cv2.rotatedRectangleIntersection(
            _convert_to_rotated_rect(boxes[row]), _convert_to_rotated_rect(others[row])
        )
        areas[row] = 0 if points is None else cv2.contourArea(cv2.convexHull(points))
    return areas


def compute_ious(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the IoU of each row of `boxes` with the same row of `others`; 0 where they do not intersect."""
    intersections = compute_intersection_areas(boxes, others)
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.where(intersections > 0, _divide_by_union(intersections, boxes, others), 0.0)


def compute_inside_fractions(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the fraction of the area of each row of `boxes` that is inside the same row of `others`."""
    intersections = compute_intersection_areas(boxes, others)
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.where(intersections > 0, intersections / _compute_areas(boxes), 0.0)


def _divide_by_union(shared: np.ndarray, box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the IoUs from the intersection areas."""
    return compute_iou(shared, _compute_areas(box), _compute_areas(others))


def estimate_overlaps(boxes: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n, m) IoUs of n `boxes` with m `others`, and the fractions of `boxes` inside `others`.

    Both are exact where two boxes are parallel or perpendicular.
    """
    columns, other_columns = boxes.T[..., None], others.T
    areas, other_areas = columns[2] * columns[3], other_columns[2] * other_columns[3]
    intersections = _estimate_intersection_areas(columns, other_columns)
    return compute_iou(intersections, areas, other_areas), intersections / areas


def estimate_paired_ious(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Estimate the IoU of each row of `boxes` with the same row of `others`. A single box is broadcast."""
    return estimate_overlaps(boxes, others[None])[0][:, 0]


def _estimate_intersection_areas(columns: np.ndarray, other_columns: np.ndarray) -> np.ndarray:
    """Intersect boxes, given as their five broadcastable columns, in the axes of the other boxes.

    A box is replaced by a parallel one, whose sides are interpolated between its width and its height.
    """
    x, y, width, height, angle = columns
    other_x, other_y, other_width, other_height, other_angle = other_columns
    dx, dy = x + width / 2 - (other_x + other_width / 2), y + height / 2 - (other_y + other_height / 2)
    area = width * height
    if angle.any() or other_angle.any():
        cos, sin = np.cos(np.radians(other_angle)), np.sin(np.radians(other_angle))
        dx, dy = dx * cos - dy * sin, dx * sin + dy * cos
        weight = np.sin(np.radians(angle - other_angle)) ** 2
        width, height = width + (height - width) * weight, height + (width - height) * weight
    return np.minimum(compute_parallel_intersection(dx, dy, width, height, other_width, other_height), area)


def _compute_areas(boxes: np.ndarray) -> np.ndarray:
    return boxes[..., 2] * boxes[..., 3]


def _convert_to_rotated_rect(box: np.ndarray) -> tuple[tuple[float, float], tuple[float, float], float]:
    x, y, width, height, angle = box.tolist()
    return (x + width / 2, y + height / 2), (width, height), -angle  # OpenCV's angles are clockwise


def compute_bounds(centres: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Return the bounds of circles with (n, 2) `centres` and (n,) `radii`."""
    return np.hstack([centres - radii[:, None], centres + radii[:, None]])


def find_overlapping_pairs(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices `(i, j)` for which the bounds `first[i]` and `second[j]` overlap or touch.

    Pairs are sorted by `i`, then `j`. Each octave of box size has a separate uniform grid, so the time is
    near-linear in the number of boxes and pairs, also where sizes are mixed.
    """
    if len(first) * len(second) <= MAX_DENSE_PAIRS:
        i, j = np.nonzero(_are_overlapping(first[:, None], second))
        return i, j
    first_octaves, second_octaves = (
        np.frexp((bounds[:, 2:] - bounds[:, :2]).max(axis=1).clip(1))[1] for bounds in (first, second)
    )
    parts = []
    for octave in np.union1d(first_octaves, second_octaves):  # a pair belongs to its larger box's octave
        parts.append(_query_grid(first, first_octaves == octave, second, second_octaves <= octave))
        parts.append(_query_grid(second, second_octaves == octave, first, first_octaves < octave)[::-1])
    i, j = np.hstack(parts)
    order = np.lexsort((j, i))
    return i[order], j[order]


def _query_grid(
    queries: np.ndarray, query_mask: np.ndarray, targets: np.ndarray, target_mask: np.ndarray
) -> np.ndarray:
    """Return the (2, n) indices of the overlapping pairs among the masked `queries` and `targets`."""
    query_indices, target_indices = np.flatnonzero(query_mask), np.flatnonzero(target_mask)
    if not len(query_indices) or not len(target_indices):
        return np.empty((2, 0), np.intp)
    bounds = np.vstack([queries[query_indices], targets[target_indices]])
    # A cell is larger than every box, so the top left corners of a pair are in adjacent cells.
    columns, rows = (bounds[:, :2] // ((bounds[:, 2:] - bounds[:, :2]).max(axis=0) + 1)).T
    query_keys, target_keys = np.split(rows + 1j * columns, [len(query_indices)])  # sort by row, then column
    order = target_keys.argsort()
    row_keys = (query_keys[:, None] + (-1, 0, 1)).ravel()
    starts = target_keys[order].searchsorted(row_keys - 1j)
    counts = target_keys[order].searchsorted(row_keys + 1j, "right") - starts
    positions = np.arange(counts.sum()) + np.repeat(starts + counts - counts.cumsum(), counts)
    pairs = np.stack([query_indices.repeat(3).repeat(counts), target_indices[order[positions]]])
    return pairs[:, _are_overlapping(queries[pairs[0]], targets[pairs[1]])]


def _are_overlapping(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return ((first[..., :2] <= second[..., 2:]) & (second[..., :2] <= first[..., 2:])).all(axis=-1)
