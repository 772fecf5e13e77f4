"""Scoring patches and sampling windows of tree views, against the reference."""

from dataclasses import replace

import naive
import numpy as np
import pytest
from random_cascades import generate_texture, generate_tree_cascade

from haarcli.model import OPENCV_SCAN_PARAMS, SOFT_TREE_SCAN_PARAMS, TreeView, create_empty_cascade
from haarcli.scan import REJECTED, PatchScorer, PixelWindowSampler


@pytest.fixture(params=[False, True], ids=["hard", "soft"])
def case(request):
    rng = np.random.default_rng(0)
    image = generate_texture(rng, 200, 150)
    cascade = generate_tree_cascade(rng, image, max_node_count=2, cumulative=request.param)
    return (
        TreeView(cascade, scan_params=SOFT_TREE_SCAN_PARAMS if request.param else OPENCV_SCAN_PARAMS),
        image,
        rng,
    )


def test_patch_scores_equal_reference(case):
    view, image, _ = case
    patches, positions = naive.extract_windows(image, view.cascade.size, 5)
    confidences = PatchScorer(view, 2).score_patches(patches)
    expected = naive.scan_level(view, image, 5)
    accepted = confidences > REJECTED
    assert positions[accepted].tolist() == expected[:, :2].tolist() != []
    np.testing.assert_allclose(confidences[accepted], expected[:, 2], atol=1e-4)


def test_sampler_keeps_budget_and_extracts_accepted_windows(case):
    view, image, rng = case
    sample = PixelWindowSampler(view).sample_windows(
        image, 1, 5000, rng, lambda boxes, scores: rng.permutation(len(boxes))[:40]
    )
    assert len(sample.windows) == 40 < sample.accepted_count < sample.scanned_count < sample.position_count
    assert sample.scanned_count == pytest.approx(5000, rel=0.1)
    assert all(len(naive.scan_level(view, window, 1)) == 1 for window in sample.windows)


@pytest.mark.parametrize("downscale", [1, 2])
def test_sampler_extracts_only_selected_boxes(case, downscale):
    view, image, rng = case
    image[:, :100], image[:, 100:] = image[:, :100] // 2, image[:, 100:] // 2 + 128
    sampler = PixelWindowSampler(replace(view, cascade=create_empty_cascade(view.cascade.size)))
    sample = sampler.sample_windows(
        image, downscale, 1e6, rng, lambda boxes, scores: np.flatnonzero(boxes[:, 0] > 102 * downscale)
    )
    assert len(sample.windows) > 20 and sample.windows.min() >= 128
