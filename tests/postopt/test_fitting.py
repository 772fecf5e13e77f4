"""The numerical steps of post-optimisation, against naive versions."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import haarcli
from haarcli.datasets import LabelledImage
from haarcli.geometry import apply_box_deltas, compute_box_deltas
from haarcli.media import extract_box
from haarcli.model import DEFAULT_SCORING
from haarcli.training.data.augmentation import apply_photometric_jitter
from haarcli.training.data.images import rotate_image
from haarcli.training.postopt.dataset import CAMERA_AUGMENTATION, MIN_DISTINCT_IMAGE_COUNT, probe_backgrounds
from haarcli.training.postopt.fern_optimiser import FernOptimiser, compute_background_score_limit
from haarcli.training.postopt.logistic import (
    REFERENCE_CLASSIFIER_COUNT,
    LeafOperator,
    fit_leaf_changes,
    fit_suppressing_changes,
)
from haarcli.training.postopt.window_sample import WindowSample

LEAF_COUNT = 4  # in each weak classifier


def sample_leaves(rng, window_count, classifier_count):
    """Return a random operator, and the same as a dense matrix."""
    indices = rng.integers(LEAF_COUNT, size=(window_count, classifier_count))
    indices = (indices + LEAF_COUNT * np.arange(classifier_count)).astype(np.int32)
    coefficient_count = LEAF_COUNT * classifier_count
    matrix = np.zeros((window_count, coefficient_count))
    np.put_along_axis(matrix, indices, 1, axis=1)
    return LeafOperator(indices, coefficient_count), matrix


@pytest.mark.parametrize("classifier_count", [1, 6, 7])
def test_leaf_fit_matches_gradient_descent(classifier_count):
    rng, penalty = np.random.default_rng(classifier_count), 0.02
    leaves, matrix = sample_leaves(rng, 500, classifier_count)
    leaf_values, logits, mask = rng.normal(size=matrix.shape[1]), rng.normal(size=500), rng.random(500) < 0.8
    assert leaves.multiply_coefficients(leaf_values) == pytest.approx(matrix @ leaf_values, abs=1e-5)
    targets, expected, intercept = (matrix @ leaf_values + logits > 1).astype(float), 0 * leaf_values, 0.0
    for _ in range(4000):
        residuals = mask / mask.sum() * (1 / (1 + np.exp(-logits - matrix @ expected - intercept)) - targets)
        expected, intercept = (1 - penalty) * expected - matrix.T @ residuals, intercept - residuals.sum()
    actual = fit_leaf_changes(
        leaves, logits, targets, mask, penalty * REFERENCE_CLASSIFIER_COUNT / classifier_count
    )
    assert actual == pytest.approx(expected, abs=0.01)


def test_suppressing_fit_lowers_only_false_windows():
    leaves, matrix = sample_leaves(np.random.default_rng(0), 400, 200)
    is_false = np.arange(400) < 20
    changes = matrix @ fit_suppressing_changes(leaves, 3.0 * is_false, is_false, np.ones(400, bool), 0.01)
    assert changes[is_false].max() < -3 and np.abs(changes[~is_false]).mean() < 0.3


def test_box_deltas_round_trip_and_give_iou():
    boxes, targets = np.random.default_rng(0).uniform((0, 0, 10, 10, -20), (50, 50, 40, 40, 20), (2, 50, 5))
    assert apply_box_deltas(boxes, compute_box_deltas(boxes, targets)) == pytest.approx(targets)
    sample = WindowSample.create_empty_sample((1,))._replace(box_deltas=np.array([[0.5, 0, 0, 0, 0]]))
    assert sample.compute_ious((20, 10)) == pytest.approx([1 / 3])


@pytest.mark.parametrize("angle", [90, -30, 180])
def test_rotated_image_keeps_boxes_on_objects(angle):
    pixels = np.zeros((60, 90), np.uint8)
    pixels[10:20, 50:80] = 255
    image = LabelledImage(Path("a"), "a", np.array([[50.0, 10, 30, 10, 0]]), pixels=pixels)
    rotated = rotate_image(image, angle)
    region = extract_box(rotated.load(), rotated.boxes[0], (30, 10))
    assert region[1:-1, 1:-1].min() > 200 and rotated.boxes[0, 4] % 360 == angle % 360


@pytest.mark.parametrize("distinct_count", [3, MIN_DISTINCT_IMAGE_COUNT - 1, MIN_DISTINCT_IMAGE_COUNT])
def test_frames_of_one_camera_count_as_one_distinct_image(distinct_count):
    rng = np.random.default_rng(0)
    originals = rng.integers(256, size=(distinct_count, 6, 8), dtype=np.uint8).repeat(60, 1).repeat(60, 2)
    frames = [
        apply_photometric_jitter(originals[None, index % distinct_count], CAMERA_AUGMENTATION, rng)[0]
        for index in range(75)
    ]
    images = [LabelledImage(Path("a"), "a", pixels=frame) for frame in frames]
    assert probe_backgrounds(images, 0, 1)[1] == (distinct_count == MIN_DISTINCT_IMAGE_COUNT)


@pytest.mark.parametrize(("min_background_score", "expected"), [(-30, -4), (-10, -1.5), (0, 3)])
def test_background_score_limit_is_clipped_quantile(min_background_score, expected):
    view = replace(haarcli.load_model("face").views[-1].proposer, scoring=DEFAULT_SCORING)
    scores = np.linspace(min_background_score, min_background_score + 10, 101)
    limit = compute_background_score_limit(view.replace_scan_params(min_score=2), scores, 4)
    assert limit == pytest.approx(expected)


def test_widened_search_lowers_min_size_without_adding_max_size():
    view = haarcli.load_model("face").views[-1].replace_scan_params(min_size=(80, 100), max_size=None)
    scan_params = FernOptimiser.extend_size_range(view, np.array([[0.0, 0, 32, 40, 0]] * 10)).scan_params
    assert scan_params.min_size[0] < 32
    assert scan_params.max_size is None
