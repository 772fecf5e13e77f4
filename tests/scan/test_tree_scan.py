"""The vectorised scan against `naive.scan_level`, on random tree cascades."""

from dataclasses import replace
from itertools import product

import cv2
import naive
import numpy as np
import pytest
from random_cascades import generate_texture, generate_tree_cascade

from haarcli import rotate
from haarcli.model import ScanParams, Trees, TreeView
from haarcli.scan.integral import bounds, layout, tiling
from haarcli.scan.integral.compiler import CascadeCompiler
from haarcli.scan.integral.scanner import CompiledCascades, create_level_records, create_tree_scanners


def generate_quantised_leaves(rng, count):
    return rng.integers(-8, 9, count) / 8


def generate_mixed_magnitudes(rng, count):
    return rng.normal(size=count) * 10.0 ** rng.integers(-2, 4, count)


CASCADE_OPTIONS = {
    "stumps": {},
    "trees": {"max_node_count": 6},
    "tilted": {"lattice_choices": (0, 1), "size": (11, 16)},
    "every lattice": {"lattice_choices": range(5), "max_rect_count": 7, "size": (16, 15)},
    "fractional weights": {"weigh": lambda weights: weights * 0.37},
    "scaled weights": {"weigh": lambda weights: weights * -3},
    "weights past float32": {"weigh": lambda weights: weights * 4099},
    "huge weights": {"weigh": lambda weights: weights * 99_999_989},
    "huge leaves": {"leaves": lambda rng, count: rng.normal(size=count) * 1e30, "max_node_count": 2},
    "tiny leaves": {"leaves": lambda rng, count: rng.normal(size=count) * 1e-5},
    "mixed leaves": {"leaves": generate_mixed_magnitudes, "max_node_count": 3},
    "sums at the threshold": {"leaves": generate_quantised_leaves, "ties": True, "max_node_count": 2},
    "one stage": {"stages": (1,)},
    "long stages": {"stages": (2, 70, 3)},
    "smallest window": {"size": (4, 4), "stages": (2, 2)},
    "large window": {"size": (37, 30), "lattice_choices": range(5), "max_node_count": 2},
    "lbp": {"lbp": True},
    "lbp trees": {"lbp": True, "max_node_count": 4, "size": (9, 17)},
    "soft": {"cumulative": True, "stages": (1, 1, 2, 3, 5, 8)},
    "soft trees": {"cumulative": True, "min_contrast": 20, "max_node_count": 3, "lattice_choices": (0, 1)},
}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """Make a small image several tiles wide and tall."""
    monkeypatch.setattr(tiling, "TILE_WIDTH", 48)
    monkeypatch.setattr(tiling, "TILE_HEIGHT", 20)


@pytest.fixture(autouse=True)
def bound_every_form(monkeypatch):
    """Random cascades have more GENERAL features than trained ones."""
    monkeypatch.setattr(bounds, "MAX_GENERAL_FRACTION", 1)


def generate_tree_view(rng, image, min_contrast=10, **options):
    return TreeView(
        generate_tree_cascade(rng, image, **options), scan_params=ScanParams(min_contrast=min_contrast)
    )


def replace_cascade_fields(view, **changes):
    return view.replace_cascade(replace(view.cascade, **changes))


def scan_views(
    views, image, step, *, size=None, pad=0, skips=False, min_windows=None, is_uint16=None, threads=1
):
    """Return each view's rows, as `naive.scan_level` does. Blocks under `min_windows` are compacted."""
    compilers = [CascadeCompiler(view) for view in views]
    if is_uint16 is not None:
        for compiler in compilers:
            compiler.prefers_uint16 = is_uint16
    cascades = CompiledCascades(compilers, (step, step), skips=skips)
    assert is_uint16 in (None, cascades.tile_layout.is_uint16)
    if min_windows is not None:
        cascades.program.stages[:, layout.STAGE_MIN_BLOCK_WINDOWS :] = min_windows, min(min_windows, 12), 0
    levels = create_level_records(np.array([size or image.shape[::-1]]), pad, 2 ** len(views) - 1)
    hits = cascades.scan_levels(image, levels, threads)
    hits = hits[np.lexsort((hits[:, layout.HIT_X], hits[:, layout.HIT_Y]))]
    scores = hits.view(np.float32)[:, [layout.HIT_CONFIDENCE, layout.HIT_MARGIN]]
    rows = np.hstack([hits[:, [layout.HIT_Y, layout.HIT_X]] + pad, scores])
    return [rows[hits[:, layout.HIT_CASCADE] == index] for index in range(len(views))]


def assert_hits_equal(view, actual, expected):
    assert len(expected) > 5
    np.testing.assert_array_equal(actual[:, :2], expected[:, :2])
    scores = slice(2, 3 if view.cascade.cumulative else 4)
    tolerance = 1e-5 * np.abs(view.cascade.trees.leaf_values).max()
    np.testing.assert_allclose(actual[:, scores], expected[:, scores], rtol=0, atol=tolerance)


@pytest.mark.parametrize("step", [1, 2, 3])
@pytest.mark.parametrize("variant", CASCADE_OPTIONS)
def test_scan_equals_reference_for_any_compaction_and_dtype(variant, step):
    rng = np.random.default_rng([step, *variant.encode()])
    image = generate_texture(rng, rng.integers(130, 150) + 20 * step, rng.integers(55, 65) + 10 * step)
    view = generate_tree_view(rng, image, **CASCADE_OPTIONS[variant])
    skips = step < 3
    expected = naive.scan_level(view, image, step, skips)
    for min_windows, is_uint16 in product((None, 1, 9, 33), (True, False)):
        assert_hits_equal(
            view,
            scan_views([view], image, step, skips=skips, min_windows=min_windows, is_uint16=is_uint16)[0],
            expected,
        )


@pytest.mark.parametrize("angle", [13, 26.565, 45, 90, 135, -63.435, -100])
@pytest.mark.parametrize("soft", [False, True], ids=["hard", "soft"])
def test_rotated_scan_equals_reference_on_padded_level(angle, soft):
    rng = np.random.default_rng(1)
    image, size, pad = generate_texture(rng, 110, 60), (231, 127), 7
    view = rotate(
        generate_tree_view(rng, image, lattice_choices=(0, 1), max_node_count=2, cumulative=soft), angle
    ).view
    level = np.pad(cv2.resize(image, size, interpolation=cv2.INTER_LINEAR_EXACT), pad, mode="edge")
    step = round(2 * view.rotation.scale)
    assert_hits_equal(
        view, scan_views([view], image, step, size=size, pad=pad)[0], naive.scan_level(view, level, step)
    )


@pytest.mark.parametrize("threads", [1, 3])
def test_mixed_cascades_equal_reference_on_same_tiles(threads):
    rng = np.random.default_rng(2)
    image = generate_texture(rng, 210, 150)
    variants = ("tilted", "long stages", "smallest window", "every lattice", "trees")
    views = [generate_tree_view(rng, image, **CASCADE_OPTIONS[variant]) for variant in variants]
    for view, actual in zip(views, scan_views(views, image, 2, skips=True, threads=threads), strict=True):
        assert_hits_equal(view, actual, naive.scan_level(view, image, 2, skips=True))


def test_haar_and_lbp_views_get_separate_scanners():
    rng = np.random.default_rng(2)
    image = generate_texture(rng, 60, 30)
    views = [
        generate_tree_view(rng, image, **CASCADE_OPTIONS[variant]) for variant in ("stumps", "lbp", "trees")
    ]
    assert [list(indices) for _, indices in create_tree_scanners(views)] == [[0, 2], [1]]


@pytest.mark.parametrize("variant", ["trees", "tilted", "lbp", "soft"])
def test_stacked_levels_equal_separate_scans(monkeypatch, variant):
    monkeypatch.setattr(tiling, "TILE_WIDTH", 512)
    monkeypatch.setattr(tiling, "TILE_HEIGHT", 192)
    rng = np.random.default_rng(7)
    image = generate_texture(rng, 66, 60)
    view = generate_tree_view(rng, image, **CASCADE_OPTIONS[variant])
    sizes = [(66 - n, 60 - n) for n in range(0, 44, 2)]
    cascades = CompiledCascades([CascadeCompiler(view)], (2, 2), skips=True)
    hits = cascades.scan_levels(image, create_level_records(np.array(sizes)))
    for index, size in enumerate(sizes):
        expected = naive.scan_level(
            view, cv2.resize(image, size, interpolation=cv2.INTER_LINEAR_EXACT), 2, True
        )
        level_hits = hits[hits[:, layout.HIT_LEVEL] == index]
        assert sorted(level_hits[:, [layout.HIT_Y, layout.HIT_X]].tolist()) == expected[:, :2].tolist()
        separate_hits = cascades.scan_levels(image, create_level_records(np.array([size])))
        assert sorted(level_hits[:, layout.HIT_CONFIDENCE]) == sorted(separate_hits[:, layout.HIT_CONFIDENCE])
    assert len(set(hits[:, layout.HIT_LEVEL].tolist())) > layout.MAX_TILES


def test_scan_equals_reference_for_any_image_width():
    rng = np.random.default_rng(3)
    image = generate_texture(rng, 200, 18)
    view = generate_tree_view(rng, image, stages=(2, 2), lattice_choices=(0, 1))
    for width in range(view.cascade.width - 2, 120, 3):
        crop, step = np.ascontiguousarray(image[:, -width:]), 1 + width % 2
        expected = (
            naive.scan_level(view, crop, step, True) if width >= view.cascade.width else np.empty((0, 4))
        )
        np.testing.assert_array_equal(scan_views([view], crop, step, skips=True)[0][:, :2], expected[:, :2])


@pytest.mark.parametrize("stages", [(3,), (3, 1)], ids=["last stage", "earlier stage"])
@pytest.mark.parametrize(("margin", "passes"), [(-(2.0**-26), False), (0, True), (2.0**-26, True)])
def test_stage_sum_is_refined_near_threshold(stages, margin, passes):
    rng = np.random.default_rng(4)
    image = generate_texture(rng, 60, 20)
    view = generate_tree_view(rng, image, stages=stages)
    count, trees = sum(stages), view.cascade.trees
    leaves = [1000, 0, 0, 1000, margin, 0, 1, 1][: 2 * count]
    always_left = Trees(trees.starts, trees.features, [(0, -1)] * count, [1e30] * count, leaves)
    view = replace_cascade_fields(view, trees=always_left, stage_thresholds=[1000, 0][: len(stages)])
    expected = naive.scan_level(view, image, 1)
    assert bool(len(expected)) == passes
    np.testing.assert_array_equal(scan_views([view], image, 1)[0][:, :2], expected[:, :2])


@pytest.mark.parametrize("threshold", [-1e6, -1e30, np.finfo(np.float32).min])
def test_scan_handles_extreme_stage_threshold(threshold):
    rng = np.random.default_rng(5)
    image = generate_texture(rng, 90, 40)
    view = generate_tree_view(rng, image)
    view = replace_cascade_fields(view, stage_thresholds=[threshold, *view.cascade.stage_thresholds[1:]])
    actual = scan_views([view], image, 1)[0]
    expected = naive.scan_level(view, image, 1)
    np.testing.assert_array_equal(actual[:, :2], expected[:, :2])
    np.testing.assert_allclose(actual[:, 3], expected[:, 3], atol=1e-5)
