"""Tiles against brute force: the resize, every integral image, and variance normalisation."""

import cv2
import naive
import numpy as np
import pytest
from random_cascades import generate_rect

from haarcli.jit import Kernel
from haarcli.model import HaarFeatures, ScanParams, TreeCascade, Trees, TreeView, lattices
from haarcli.scan.integral import layout
from haarcli.scan.integral.compiler import CascadeCompiler
from haarcli.scan.integral.scanner import CompiledCascades, create_level_records
from haarcli.scan.integral.tiling import TileLayout

LATTICES = range(len(naive.SIDES))
build_tile = Kernel("scan.integral.kernels.integrals.build_tile")
extract_windows = Kernel("scan.integral.kernels.integrals.extract_windows")


def integrate_tile(image, step, level=None, region=None, is_uint16=False):
    """Build a tile in uninitialised memory, and return a function from rectangles to their sums."""
    height, width = image.shape
    level = level or (width, height)
    region = region or (0, 0, *level)
    keys = [(lattice, squared) for lattice in LATTICES for squared in (False, True)]
    tile_layout = TileLayout(keys, region[2:], (step, step), (layout.MAX_LANES, 1), is_uint16=is_uint16)
    scratch = tile_layout.allocate_scratch()._replace(
        blended=np.empty(width + 3 * layout.MAX_LANES, np.uint16)
    )
    for array in (scratch.ring, scratch.sums.values, scratch.squares.values, scratch.blended):
        array[:] = np.random.default_rng(0).integers(0, 2**16, len(array))
    build_tile(image, width, height, tile_layout.tiling, scratch, level, region)

    def sum_rects(rects, squared=False):
        integrals = (scratch.squares if squared else scratch.sums).values
        corners = integrals[
            tile_layout.compute_offsets(rects[..., :1], lattices.compute_corners(rects), squared)
        ]
        return corners @ lattices.CORNER_SIGNS % 256**integrals.itemsize

    return sum_rects


def read_level_pixels(image, step, level, region):
    y, x = np.mgrid[: region[3], : region[2]]
    return integrate_tile(image, step, level, region, is_uint16=step % 2 == 0)(
        np.stack(np.broadcast_arrays(0, x, y, 1, 1), axis=-1)
    )


@pytest.mark.parametrize("step", [1, 2, 3, 4])
@pytest.mark.parametrize("size", [(8, 7), (15, 16), (16, 9), (31, 12), (32, 33), (65, 20)], ids=str)
@pytest.mark.parametrize("is_uint16", [False, True], ids=["int32", "uint16"])
def test_rect_sums_equal_brute_force(size, step, is_uint16):
    rng = np.random.default_rng([step, *size])
    image = rng.integers(0, 256, size[::-1], np.uint8)
    sum_rects = integrate_tile(image, step, is_uint16=is_uint16)
    for lattice in LATTICES:
        cells = np.array([(lattice, x, y, 1, 1) for x in range(size[0] + 2) for y in range(size[1] + 2)])
        cells = cells[lattices.fits_window(cells, *size)]
        x, y = cells[:, 1], cells[:, 2]
        on_border = (x == x.min()) | (x == x.max()) | (y == y.min()) | (y == y.max())
        rects = np.vstack([cells[on_border], *(generate_rect(rng, lattice, size) for _ in range(15))])
        masks = np.array([naive.compute_mask(rect, *size) for rect in rects])
        assert masks.sum(axis=(1, 2)).tolist() == lattices.count_pixels(rects).tolist()
        for power in (1, 2):
            expected = (masks * image.astype(int) ** power).sum(axis=(1, 2)) % 2 ** (
                16 if is_uint16 and power == 1 else 32
            )
            assert sum_rects(rects, power == 2).tolist() == expected.tolist()


def test_rect_sums_are_exact_when_integrals_wrap():
    sum_rects = integrate_tile(np.full((400, 400), 255, np.uint8), 2)
    rects = np.array([(lattice, 330, 320, 20, 20) for lattice in LATTICES])
    assert sum_rects(rects, squared=True).tolist() == [cell * 400 * 255**2 for cell in (1, 2, 5, 5, 2)]


@pytest.mark.parametrize("seed", range(40))
def test_resize_equals_inter_linear_exact(seed):
    rng = np.random.default_rng(seed)
    image = rng.integers(0, 256, rng.integers(1, rng.choice([8, 90, 700]), 2), np.uint8)
    scale = rng.choice([0.45, 0.9, 1, 1.1, 1.21, 2, 3.7, 4.1, 9, 30])
    level = tuple(int(np.clip(round(side / scale), 1, 300)) for side in image.shape[::-1])
    pad = 3
    expected = cv2.resize(image, level, interpolation=cv2.INTER_LINEAR_EXACT)
    expected = np.pad(expected, pad, mode="edge")
    left, top = (int(rng.choice([0, rng.integers(side)])) for side in level)
    expected = expected[top:, left:]
    region = (left - pad, top - pad, *expected.shape[::-1])
    np.testing.assert_array_equal(read_level_pixels(image, 1 + seed % 4, level, region), expected)

    patch = np.empty_like(expected)
    extract_windows(image, *image.shape[::-1], np.array([*level, *region[:2]]), 1, *region[2:], patch)
    np.testing.assert_array_equal(patch, expected)


def is_accepted(window, split=0.0, min_contrast=10, feature=None):
    """Return whether `window` has contrast, and `feature` (left half minus right) is at least `split`."""
    height, width = window.shape
    halves = HaarFeatures([0, 2], [(0, 0, 0, width, height), (0, 0, 0, width // 2, height)], [-1, 2])
    stump = Trees([0, 1], [0], [(0, -1)], [split], [-1, 1])
    cascade = TreeCascade(width, height, feature or halves, stump, [0, 1], [0])
    view = TreeView(cascade, scan_params=ScanParams(min_contrast=min_contrast))
    levels = create_level_records(np.array([(width, height)]))
    return len(CompiledCascades([CascadeCompiler(view)], (1, 1)).scan_levels(window, levels)) == 1


def create_step_edge(mean, deviation, side=10):
    return np.tile(np.repeat([mean + deviation, mean - deviation], side // 2), (side, 1)).astype(np.uint8)


@pytest.mark.parametrize(("mean", "deviation", "side"), [(20, 11, 10), (128, 127, 10), (240, 15, 250)])
def test_normalisation_cancels_brightness_and_contrast(mean, deviation, side):
    """The last window's sum of squares is beyond 2**31."""
    window = create_step_edge(mean, deviation, side)
    value = side**2 / (side - 2) ** 2
    assert is_accepted(window, value * (1 - 1e-6))
    assert not is_accepted(window, value * (1 + 1e-6))


@pytest.mark.parametrize("min_contrast", [10, 4])
def test_window_contrast_must_exceed_minimum(min_contrast):
    results = [
        is_accepted(create_step_edge(100, deviation), -1, min_contrast)
        for deviation in (0, min_contrast - 1, min_contrast, min_contrast + 1)
    ]
    assert results == [False, False, False, True]


@pytest.mark.parametrize("weight", [2, 5001, 0.3])
def test_feature_values_round_as_float32(weight):
    """With 5001, a product is beyond 2**24, where the exact integer would differ."""
    windows = np.random.default_rng(0).integers(0, 256, (30, 10, 10), np.uint8)
    inverse = naive.compute_inverse_norms(windows, (0, 1, 1, 8, 8))[0]
    feature = HaarFeatures([0, 2], [(0, 0, 0, 10, 10), (0, 1, 2, 7, 7)], [-1, weight])
    for window, value in zip(windows, naive.compute_haar_values(windows, feature, 0, inverse), strict=True):
        assert is_accepted(window, value, feature=feature)
        assert not is_accepted(window, np.nextafter(value, np.float32(np.inf)), feature=feature)
