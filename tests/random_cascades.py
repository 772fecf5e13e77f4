"""Small random cascades whose stages each pass a large fraction of an image's windows."""

from dataclasses import replace

import cv2
import naive
import numpy as np

from haarcli.model import HaarFeatures, LbpFeatures, TreeCascade, Trees, TreeView, lattices

# Column and row counts, then the (x, y, m, n, weight) of the cells added to the full grid of weight -1.
PROTOTYPES = [
    (2, 1, [(1, 0, 1, 1, 2)]),
    (1, 2, [(0, 0, 1, 1, 2)]),
    (3, 1, [(1, 0, 1, 1, 3)]),
    (1, 3, [(0, 1, 1, 1, 2)]),
    (4, 1, [(1, 0, 2, 1, 2)]),
    (3, 3, [(1, 1, 1, 1, 9)]),
    (2, 2, [(0, 0, 1, 1, 2), (1, 1, 1, 1, 2)]),
    (2, 2, [(1, 0, 1, 1, 2), (0, 1, 1, 1, 2)]),
]


def generate_texture(rng, width, height):
    """Return smooth noise whose contrast falls to zero on the left, with saturated regions."""
    noise = cv2.GaussianBlur(rng.normal(0, 300, (height, width)), (0, 0), 1.2)
    return np.clip(128 + noise * np.clip(np.linspace(-0.4, 3, width), 0, 1.5), 0, 255).astype(np.uint8)


def generate_rect(rng, lattice, size, cells=(1, 1)):
    while True:
        sides = rng.integers(1, max(size) // 2 + 1, (200, 2)) * cells
        rects = np.column_stack([np.full(200, lattice), rng.integers(0, size, (200, 2)), sides])
        if (is_inside := lattices.fits_window(rects, *size)).any():
            return rects[is_inside.argmax()]


def generate_haar_feature(rng, size, lattice_choices, weigh, max_rect_count):
    if rng.random() < 0.3:
        count = rng.integers(1, max_rect_count + 1)
        rects = [generate_rect(rng, rng.choice(lattice_choices), size) for _ in range(count)]
        if max_rect_count == 3:  # OpenCV has one lattice a feature
            rects = [generate_rect(rng, rects[0][0], size) for _ in range(count)]
        return rects, weigh(rng.choice([-3, -1, 1, 2], count))
    column_count, row_count, parts = PROTOTYPES[rng.integers(len(PROTOTYPES))]
    lattice, x, y, m, n = full_rect = generate_rect(
        rng, rng.choice(lattice_choices), size, (column_count, row_count)
    )
    (ax, ay), m, n = naive.SIDES[lattice], m // column_count, n // row_count
    rects = [
        (lattice, x + i * m * ax - j * n * ay, y + i * m * ay + j * n * ax, w * m, h * n)
        for i, j, w, h, _ in parts
    ]
    return [full_rect, *rects], weigh(np.array([-1] + [part[4] for part in parts]))


def _generate_children(rng, node_count):
    """Return the children of a tree of random shape."""
    children, free_slots = np.zeros((node_count, 2), int), [(0, 0), (0, 1)]
    for node in range(1, node_count):
        children[free_slots.pop(rng.integers(len(free_slots)))] = node
        free_slots += [(node, 0), (node, 1)]
    for leaf, slot in enumerate(free_slots):
        children[slot] = -leaf
    return children


def generate_tree_cascade(
    rng,
    image,
    *,
    size=(13, 12),
    stages=(3, 4, 6, 5),
    max_node_count=1,
    lattice_choices=(0,),
    max_rect_count=3,
    weigh=lambda weights: weights,
    leaves=lambda rng, count: rng.normal(size=count),
    lbp=False,
    cumulative=False,
    ties=False,
):
    """Each split is a feature value in `image`. With `ties`, each stage threshold is a sum in `image`."""
    windows = naive.extract_windows(image, size, 3)[0]
    windows = windows[windows[:, 1:-1, 1:-1].std(axis=(1, 2)) > 15]
    counts = rng.integers(1, max_node_count + 1, sum(stages))
    node_count = counts.sum()
    if lbp:
        sides = rng.integers(1, np.array(size) // 3 + 1, (node_count, 2))
        features = LbpFeatures(np.hstack([rng.integers(0, size - 3 * sides + 1), sides]))
        splits = rng.integers(-(2**31), 2**31, (node_count, 8))
    else:
        generated = [
            generate_haar_feature(rng, size, lattice_choices, weigh, max_rect_count)
            for _ in range(node_count)
        ]
        rects, weights = zip(*generated, strict=True)
        features = HaarFeatures(np.cumsum([0, *map(len, rects)]), np.vstack(rects), np.hstack(weights))
        inverse = naive.compute_inverse_norms(windows, (0, 1, 1, size[0] - 2, size[1] - 2))[0]
        values = [naive.compute_haar_values(windows, features, index, inverse) for index in range(node_count)]
        splits = [np.quantile(node_values, rng.uniform(0.3, 0.7), method="nearest") for node_values in values]
    children = np.vstack([_generate_children(rng, count) for count in counts])
    trees = Trees(
        np.cumsum([0, *counts]),
        np.arange(node_count),
        children,
        splits,
        leaves(rng, node_count + len(counts)),
    )
    cascade = TreeCascade(*size, features, trees, np.cumsum([0, *stages]), np.zeros(len(stages)), cumulative)
    thresholds = []
    for sums in naive.compute_stage_sums(TreeView(cascade), windows)[0]:
        threshold = np.quantile(sums, 0.4, method="nearest")
        next_lower_sum = sums[sums < threshold].max(initial=sums.min() - 1)
        thresholds.append(
            np.float32(threshold) + np.float32(1e-5) if ties else (threshold + next_lower_sum) / 2
        )
    return replace(cascade, stage_thresholds=thresholds)
