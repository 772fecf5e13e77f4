"""Slow, literal reference implementations. They use no integral image and no code from the package."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

SIDES = [(1, 0), (1, 1), (2, 1), (1, 2), (1, 1)]  # by lattice: the direction of a rectangle's first side
# By lattice: the point of a pixel that must lie inside a rectangle.
SAMPLE_POINTS = [(0.5, 0.5), (1.0, 0.5), (0.5, 0.5), (0.5, 0.5), (0.5, 1.0)]
LBP_RING = [(0, 0), (1, 0), (2, 0), (2, 1), (2, 2), (1, 2), (0, 2), (0, 1)]  # from the highest bit


def compute_mask(rect, width, height):
    """Return the pixels of a rectangle, by Euclidean geometry."""
    lattice, x, y, m, n = map(int, rect)
    (ax, ay), (px, py) = SIDES[lattice], SAMPLE_POINTS[lattice]
    rows, columns = np.mgrid[:height, :width]
    dx, dy = columns + px - x, rows + py - y
    u = (dx * ax + dy * ay) / (ax * ax + ay * ay)
    v = (dy * ax - dx * ay) / (ax * ax + ay * ay)
    return (u > 0) & (u < m) & (v > 0) & (v < n)


def compute_rect_sums(windows, rect):
    return windows[:, compute_mask(rect, windows.shape[2], windows.shape[1])].sum(axis=1, dtype=np.int64)


def compute_inverse_norms(windows, rect):
    """Return 1 / (area * standard deviation), and the area."""
    area = int(compute_mask(rect, windows.shape[2], windows.shape[1]).sum())
    squared_norm = (
        area * compute_rect_sums(windows.astype(np.int64) ** 2, rect) - compute_rect_sums(windows, rect) ** 2
    )
    with np.errstate(divide="ignore"):
        return (1 / np.sqrt(squared_norm)).astype(np.float32), area


def compute_haar_values(windows, features, index, inverse):
    value = np.zeros(len(windows), np.float32)
    for row in range(features.starts[index], features.starts[index + 1]):
        value += features.weights[row] * compute_rect_sums(windows, features.rects[row]).astype(np.float32)
    with np.errstate(invalid="ignore"):
        return value * inverse


def compute_lbp_codes(windows, cell):
    x, y, w, h = cell
    centre, code = compute_rect_sums(windows, (0, x + w, y + h, w, h)), 0
    for column, row in LBP_RING:
        code = 2 * code + (compute_rect_sums(windows, (0, x + column * w, y + row * h, w, h)) >= centre)
    return code


def compute_stage_sums(view, windows):
    """Return the (stages, windows) sums of leaves, and whether each window has enough contrast."""
    cascade = view.cascade
    window = view.rotation or view.cascade
    trees = view.cascade.trees
    if cascade.is_lbp:
        has_contrast = np.ones(len(windows), bool)
    else:
        norm = (
            view.rotation.normalisation_rect
            if view.rotation
            else (0, 1, 1, cascade.width - 2, cascade.height - 2)
        )
        inverse, area = compute_inverse_norms(windows, norm)
        has_contrast = area * inverse.astype(float) < 1 / view.scan_params.min_contrast

    def is_left_branch(node):
        if cascade.is_lbp:
            code = compute_lbp_codes(windows, window.features.cells[trees.features[node]])
            return trees.splits[node][code // 32] >> code % 32 & 1 == 1
        return (
            compute_haar_values(windows, window.features, trees.features[node], inverse) < trees.splits[node]
        )

    def evaluate_tree(tree, node=0):
        first = trees.starts[tree]
        left, right = (
            evaluate_tree(tree, child) if child > 0 else trees.leaf_values[first + tree - child]
            for child in trees.children[first + node]
        )
        return np.where(is_left_branch(first + node), left, right)

    sums = np.zeros((len(cascade.stage_thresholds), len(windows)))
    for stage, total in enumerate(sums):
        for tree in range(cascade.stage_starts[stage], cascade.stage_starts[stage + 1]):
            total += evaluate_tree(tree)
    return sums.cumsum(axis=0) if cascade.cumulative else sums, has_contrast


def extract_windows(level, size, step):
    """Return every window in row-major order, and the (y, x) of each."""
    grid = sliding_window_view(level, size[::-1])[::step, ::step]
    return grid.reshape(-1, *size[::-1]), np.argwhere(np.ones(grid.shape[:2])) * step


def scan_level(view, level, step, skips=False):
    """Return (y, x, confidence, last stage's margin) for each accepted window."""
    cascade, window = view.cascade, view.rotation or view.cascade
    windows, positions = extract_windows(level, (window.width, window.height), step)
    sums, has_contrast = compute_stage_sums(view, windows)
    margins = sums.T - (cascade.stage_thresholds - np.float32(1e-5))
    hits, skipped = [], None
    for (y, x), window_margins, usable in zip(
        positions.tolist(), margins.tolist(), has_contrast, strict=True
    ):
        if (y, x) == skipped or not usable:
            continue
        if skips and window_margins[0] < 0:
            skipped = y, x + step
        if min(window_margins) >= 0:
            hits.append(
                (y, x, window_margins[-1] if cascade.cumulative else sum(window_margins), window_margins[-1])
            )
    return np.reshape(hits, (-1, 4))


def find_clusters(boxes):
    """Return OpenCV's clusters as lists of indices, ordered by their first index."""

    def is_similar(a, b):
        tolerance = 0.2 * (min(a[2], b[2]) + min(a[3], b[3])) * 0.5
        edges = a[0] - b[0], a[1] - b[1], a[0] + a[2] - b[0] - b[2], a[1] + a[3] - b[1] - b[3]
        return max(map(abs, edges)) <= tolerance

    boxes, unassigned, components = boxes.tolist(), set(range(len(boxes))), []
    while unassigned:
        component = [min(unassigned)]
        unassigned.remove(component[0])
        for index in component:
            neighbours = {other for other in unassigned if is_similar(boxes[index], boxes[other])}
            component += neighbours
            unassigned -= neighbours
        components.append(sorted(component))
    return components
