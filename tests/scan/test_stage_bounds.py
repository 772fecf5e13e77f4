"""The int16 upper bounds of stage sums: they pass every window that the exact stages pass, and few others."""

from dataclasses import replace

import naive
import numpy as np
import pytest
from random_cascades import generate_texture, generate_tree_cascade

from haarcli.model import ScanParams, Trees, TreeView
from haarcli.scan.integral import bounds, layout
from haarcli.scan.integral.compiler import CascadeCompiler
from haarcli.scan.integral.scanner import CompiledCascades, create_level_records

CASCADE_OPTIONS = {
    "stumps": {},
    "trees": {"max_node_count": 3},
    "tilted": {"lattice_choices": (0, 1)},
    "fractional weights": {"weigh": lambda weights: weights * 0.37},
    "large weights": {"weigh": lambda weights: weights * 40},
    "strips": {"size": (40, 30)},
}


@pytest.fixture(autouse=True)
def bound_every_form(monkeypatch):
    monkeypatch.setattr(bounds, "MAX_GENERAL_FRACTION", 1)


def compile_view(view):
    compiler = CascadeCompiler(view)
    compiler.prefers_uint16 = True
    cascades = CompiledCascades([compiler], (1, 1))
    assert (cascades.program.stages[: view.cascade.stage_count, layout.STAGE_FLAGS] & layout.IS_BOUND).all()
    return cascades


def scan_image(cascades, image):
    hits = cascades.scan_levels(image, create_level_records(np.array([image.shape[::-1]])))
    return set(map(tuple, hits[:, [layout.HIT_Y, layout.HIT_X]].tolist()))


def generate_windows(rng, size):
    """Yield windows whose standard deviations range from just over 10 to the maximum."""
    for deviation in (10.8, 11.5, 13, 20, 45, 1e6):
        noise = rng.normal(size=size[::-1])
        noise *= deviation / noise[1:-1, 1:-1].std()
        yield np.clip(rng.uniform(40, 215) + noise, 0, 255).round().astype(np.uint8)


def set_thresholds_to_sums(cascade, window):
    """Return a view that accepts `window` with the smallest possible margins."""
    sums = naive.compute_stage_sums(TreeView(cascade), window[None])[0][:, 0]
    thresholds = (sums + 1e-5).astype(np.float32)
    for _ in range(4):
        is_too_high = thresholds - np.float32(1e-5) > sums
        thresholds[is_too_high] = np.nextafter(thresholds[is_too_high], -np.inf)
    view = TreeView(replace(cascade, stage_thresholds=thresholds), scan_params=ScanParams(min_contrast=10))
    assert len(naive.scan_level(view, window, 1)) == 1
    return view


@pytest.mark.parametrize("variant", CASCADE_OPTIONS)
def test_bounds_pass_window_whose_values_equal_splits(variant):
    rng = np.random.default_rng([*variant.encode()])
    options = CASCADE_OPTIONS[variant]
    cascade = generate_tree_cascade(rng, generate_texture(rng, 70, 40), stages=(1,) * 80, **options)
    trees = cascade.trees
    for window in generate_windows(rng, cascade.size):
        norm_rect = (0, 1, 1, cascade.width - 2, cascade.height - 2)
        inverse_norm = naive.compute_inverse_norms(window[None], norm_rect)[0]
        values = np.hstack(
            [
                naive.compute_haar_values(window[None], cascade.features, i, inverse_norm)
                for i in trees.features
            ]
        )
        for splits in (values, np.nextafter(values, np.inf)):  # every node goes right, then left
            tied_trees = Trees(trees.starts, trees.features, trees.children, splits, trees.leaf_values)
            view = set_thresholds_to_sums(replace(cascade, trees=tied_trees), window)
            assert scan_image(compile_view(view), window) == {(0, 0)}


@pytest.mark.parametrize(
    "options", [{}, {"max_node_count": 3}, {"lbp": True}], ids=["stumps", "trees", "lbp"]
)
def test_bounds_pass_window_whose_sums_equal_thresholds(options):
    rng = np.random.default_rng(0)
    cascade = generate_tree_cascade(
        rng, generate_texture(rng, 60, 30), stages=(1, 2, 3, 8, 30) * 4, **options
    )
    for window in generate_windows(rng, cascade.size):
        assert scan_image(compile_view(set_thresholds_to_sums(cascade, window)), window) == {(0, 0)}


@pytest.mark.parametrize("variant", ["stumps", "trees", "tilted", "strips"])
def test_bounds_alone_pass_few_other_windows(variant):
    rng = np.random.default_rng([*variant.encode()])
    image = generate_texture(rng, 120, 60)
    view = TreeView(generate_tree_cascade(rng, image, **CASCADE_OPTIONS[variant]))
    cascades = compile_view(view)
    exact_hits = scan_image(cascades, image)
    cascades.program.cascades[:, layout.CASCADE_END_STAGE] = view.cascade.stage_count
    bound_hits = scan_image(cascades, image)
    assert exact_hits <= bound_hits
    assert len(bound_hits) < 1.5 * len(exact_hits)


@pytest.mark.parametrize(("threshold", "is_tight"), [(1 - 1e-5, True), (0.8, True), (1 + 1e-7, False)])
def test_bound_is_tight_unless_a_sum_is_just_below_threshold(threshold, is_tight):
    assert bounds.is_bound_tight(np.array([1, -0.3, 1 + 2e-7]), threshold) == is_tight
