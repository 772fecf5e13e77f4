"""Integral images of 16 bits, on images and features at the limits of their range."""

import naive
import numpy as np
import pytest
from partial_pipelines import scan_image
from random_cascades import PROTOTYPES, generate_haar_feature, generate_rect

from haarcli.model import HaarFeatures, LbpFeatures, TreeCascade, Trees, TreeView, lattices
from haarcli.scan import TreeScanner
from haarcli.scan.integral.features import is_in_int16_range, split_into_strips

SIZE = (44, 40)


def compute_pixel_weights(rects, weights):
    return sum(weight * naive.compute_mask(rect, *SIZE) for rect, weight in zip(rects, weights, strict=True))


@pytest.mark.parametrize("seed", range(4))
def test_range_check_is_conservative_and_tight(seed):
    rng = np.random.default_rng(seed)
    generated = [
        generate_haar_feature(rng, SIZE, range(5), lambda weights: weights, 3 + seed % 2) for _ in range(150)
    ]
    rects, weights = zip(*generated, strict=True)
    features = HaarFeatures(np.cumsum([0, *map(len, rects)]), np.vstack(rects), np.hstack(weights))
    pixels = [compute_pixel_weights(*feature) for feature in generated]
    fits = np.array([255 * max(mask[mask > 0].sum(), -mask[mask < 0].sum()) < 2**15 for mask in pixels])
    predicted = is_in_int16_range(features)
    assert not (predicted & ~fits).any()
    assert 0.9 * fits.sum() < predicted.sum() < len(predicted)


def test_range_check_cancels_overlapping_rects_once():
    rects = [(0, 0, 0, 20, 10), (0, 0, 0, 10, 6), (0, 0, 0, 10, 6)]
    assert not is_in_int16_range(HaarFeatures([0, 3], rects, [-1, 1, 1])).any()


@pytest.mark.parametrize("lattice", range(5))
def test_strips_fit_uint16_and_partition_rect(lattice):
    rng = np.random.default_rng(lattice)
    rects = np.array([generate_rect(rng, lattice, (90, 70)) for _ in range(12)], np.int32)
    strips, starts = split_into_strips(rects)
    assert len(strips) > len(rects)
    assert lattices.count_pixels(strips).max() * 255 < 2**16
    for rect, rect_strips in zip(rects, np.split(strips, starts[1:-1]), strict=True):
        assert np.array_equal(
            sum(naive.compute_mask(strip, 90, 70) * 1 for strip in rect_strips),
            naive.compute_mask(rect, 90, 70),
        )


def assert_scan_equals_reference(features, splits, size, image):
    """Compare the scan with the reference, and return whether it used uint16 integrals."""
    count = len(splits)
    trees = Trees(range(count + 1), range(count), [(0, -1)] * count, splits, [-1, 1] * count)
    view = TreeView(TreeCascade(*size, features, trees, [0, count], [count - 0.5]))
    scanner = TreeScanner([view])
    expected = naive.scan_level(view, image, 2, skips=True)
    hits = scan_image([view], image, min_size=size, max_size=size)
    assert 0 < len(expected) < len(naive.extract_windows(image, size, 2)[0])
    assert hits.boxes[:, 1::-1].tolist() == expected[:, :2].tolist()
    return scanner.coarse_cascades.tile_layout.is_uint16


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "cell", [(4, 8), (6, 7), (8, 8), (5, 13), (8, 16), (10, 13), (16, 16), (13, 20)], ids=str
)
@pytest.mark.parametrize("prototype", [0, 2, 6])
def test_haar_scan_is_exact_at_extreme_feature_values(prototype, cell, sign):
    """Small features come first, so that uint16 integrals are selected for any size of the last feature."""
    (columns, rows, parts), (w, h) = PROTOTYPES[prototype], cell
    rects = [(0, 0, 0, columns * w, rows * h)] + [(0, x * w, y * h, m * w, n * h) for x, y, m, n, _ in parts]
    weights = [-1] + [part[4] for part in parts]
    size = (columns * w, rows * h + 2)
    worst = (
        sum(k * naive.compute_mask(rect, *size) for rect, k in zip(rects, weights, strict=True)) * sign > 0
    )
    image = np.tile(np.hstack([worst, ~worst]), (2, 3)).astype(np.uint8) * 255
    starts = [*range(9), 8 + len(rects)]
    features = HaarFeatures(starts, [(0, 0, 0, 1, 1)] * 8 + rects, [1] * 8 + weights)
    assert assert_scan_equals_reference(features, [-1] * 8 + [0.1], size, image)


@pytest.mark.parametrize(
    ("cell", "is_uint16"), [((11, 12), True), ((16, 16), True), ((13, 20), False)], ids=str
)
def test_lbp_scan_is_exact_for_saturated_cells(cell, is_uint16):
    rng = np.random.default_rng(0)
    image = np.kron(rng.integers(0, 2, (6, 9)), np.full(cell[::-1], 255)).astype(np.uint8)
    features = LbpFeatures([(0, 0, *cell)])
    splits = rng.integers(-(2**31), 2**31, (1, 8))
    assert assert_scan_equals_reference(features, splits, (3 * cell[0], 3 * cell[1]), image) == is_uint16
