"""The score thresholds that are selected from held-out results."""

import numpy as np
import pytest

from haarcli.evaluation import FALSE_POSITIVE, Matches
from haarcli.training.validation.calibration import (
    select_class_offsets,
    select_f1_threshold,
    select_tree_threshold,
)
from haarcli.training.validation.matching import ImageResult, compute_metrics


def make_result(hit_scores=(), false_scores=(), miss_count=0, pixel_count=0):
    matched = np.append(np.arange(len(hit_scores)), np.full(len(false_scores), FALSE_POSITIVE))
    objects, boxes = np.ones((len(hit_scores) + miss_count, 5)), np.ones((len(matched), 5))
    matches = Matches(objects, boxes, np.append(hit_scores, false_scores), matched)
    return ImageResult(None, matches, np.ones(len(matched), int), pixel_count)


def test_tree_threshold_allows_one_false_positive_in_30_images():
    backgrounds = [make_result(false_scores=[3.0, 8, 6, 7, 5], pixel_count=10**6)]
    results = [make_result([9, 6.5, 4], miss_count=1), *backgrounds, *[make_result(pixel_count=10**6)] * 59]
    threshold = select_tree_threshold(results)
    metrics = compute_metrics(results, threshold)
    assert (threshold, metrics.false_per_image, metrics.recall) == (6.001, 1 / 30, 0.5)


@pytest.mark.parametrize(("pixel_count", "expected"), [(10**7, 1), (10**6, 2)])
def test_min_tree_threshold_rises_with_few_background_pixels(pixel_count, expected):
    assert select_tree_threshold([make_result([5.0]), make_result(pixel_count=pixel_count)]) == expected


def test_f1_threshold_leaves_margin_between_separated_classes():
    assert -5 < select_f1_threshold([make_result([10.0] * 10, [-10.0] * 10)], 0) < 8


def test_class_with_few_objects_gets_nearly_offset_of_all_classes():
    common, rare = [make_result([8.0] * 1000, [6.0] * 1000)], [make_result([1.0] * 2, [-1.0] * 2)]
    common_offset, rare_offset = select_class_offsets([common, rare], 2.0)
    assert 6 + common_offset < 2 < 8 + common_offset
    assert abs(rare_offset - common_offset) < 0.7
    assert select_class_offsets([[], []], 2.0) == [0, 0]
