"""Selecting the density and the threshold of the proposal stage from held-out objects."""

import math
from pathlib import Path

import numpy as np
import pytest
from random_ferns import generate_refined_model

from haarcli.datasets import NO_BOXES, LabelledImage
from haarcli.evaluation import FALSE_POSITIVE, Matches
from haarcli.training.config.proposers import SCAN_DENSITIES
from haarcli.training.validation import scan_selection
from haarcli.training.validation.matching import ImageResult, compute_average_precision
from haarcli.training.validation.scan_selection import (
    ObjectPrecisions,
    ProposalSettings,
    compute_object_precisions,
    select_density,
    select_min_score,
    validate_proposal_settings,
)


def create_result(object_count, scores, matched):
    boxes = np.zeros((len(scores), 5))
    matches = Matches(np.zeros((object_count, 5)), boxes, np.array(scores, float), np.array(matched, int))
    return ImageResult(None, matches, np.ones(len(scores)), 0)


def create_precisions(values):
    return ObjectPrecisions(np.array(values, float), np.full(len(values), 1 / len(values)))


def create_images(count, side=8):
    pixels, boxes = np.zeros((side, side), np.uint8), np.ones((1, 5))
    return [
        LabelledImage(Path(f"{index}.png"), "", boxes, NO_BOXES, pixels, labels=("a",))
        for index in range(count)
    ]


def test_object_precisions_sum_to_mean_average_precision():
    first = [
        create_result(2, [9, 8, 7], [1, FALSE_POSITIVE, 0]),
        create_result(2, [6, 6], [1, FALSE_POSITIVE]),
    ]
    absent, second = (
        [create_result(0, [5], [FALSE_POSITIVE])],
        [create_result(1, [2, 1], [FALSE_POSITIVE, 0])],
    )
    values, weights = compute_object_precisions([first, absent, second])
    np.testing.assert_allclose(values, [2 / 3, 1, 0, 3 / 5, 1 / 2])
    assert weights @ values == pytest.approx(np.mean([*map(compute_average_precision, (first, second))]))


@pytest.mark.parametrize(
    ("missed_counts", "expected_index"), [((0, 0), 0), ((2, 0), 0), ((10, 2), 1), ((10, 10), 2)]
)
def test_finer_density_requires_significant_loss(missed_counts, expected_index):
    counts = dict(zip(SCAN_DENSITIES, (*missed_counts, 0), strict=True))
    density = select_density(lambda density: create_precisions(np.arange(100) >= counts[density]))
    assert density == SCAN_DENSITIES[expected_index]


def select_for_proposal_scores(scores):
    return select_min_score(lambda min_score: create_precisions(np.array(scores) >= min_score))


def test_min_score_has_larger_margin_with_fewer_objects():
    few, many = (select_for_proposal_scores(np.linspace(0, 5, count)) for count in (25, 100))
    assert -3 < few < many < 0


def test_min_score_ignores_rare_outlier_only_among_many_objects():
    few, many = (select_for_proposal_scores([-2, *[1] * count]) for count in (50, 500))
    assert few < -2 and 0 < many < 1


def test_gain_in_precision_does_not_offset_lost_objects():
    scores = np.array([-1] * 5 + [6] * 95)
    assert (
        select_min_score(lambda score: create_precisions((scores >= score) * (0.5 + 0.5 * (score > -1)))) < -1
    )


@pytest.mark.parametrize("values", [[0] * 50, [1] * 3 + [0] * 47])
def test_few_detected_objects_give_no_min_score(values):
    assert select_min_score(lambda _: create_precisions(values)) == -math.inf


def test_min_score_stays_low_for_easy_objects():
    assert 1 < select_for_proposal_scores([20] * 500) < 2


def test_objects_below_every_candidate_give_no_min_score():
    assert select_for_proposal_scores([-50] * 50) == -math.inf


@pytest.mark.parametrize("images_by_fold", [[], [create_images(6)] * 3])
def test_few_held_out_objects_select_finest_scan(images_by_fold):
    settings = validate_proposal_settings([[]] * len(images_by_fold), images_by_fold, 1)
    assert settings == (SCAN_DENSITIES[-1], -math.inf)


@pytest.mark.parametrize(("side", "expected_count"), [(8, 100), (1000, 20), (4000, 8)])
def test_validation_pools_folds_within_pixel_limit(monkeypatch, side, expected_count):
    image_counts = set()

    def match_classes(views, images, threads):
        image_counts.add(len(images))
        refiner = views[0].refiner
        is_hit = refiner.proposers[0].scan_params.step == 2 and refiner.min_proposal_score <= 1
        return [[create_result(1, [1], [0 if is_hit else FALSE_POSITIVE]) for _ in images]]

    monkeypatch.setattr(scan_selection, "match_classes", match_classes)
    views = generate_refined_model(np.random.default_rng(0)).views
    density, min_score = validate_proposal_settings([views] * 3, [create_images(120, side)] * 3, 1)
    assert image_counts == {expected_count} and density == SCAN_DENSITIES[1]
    assert min_score == pytest.approx(1 - scan_selection.SCORE_MARGIN / (3 * expected_count) ** 0.5, abs=1e-3)


def test_settings_compensate_scores_for_density_and_never_lower_threshold():
    views = generate_refined_model(np.random.default_rng(0)).views
    fine = ProposalSettings(SCAN_DENSITIES[-1], 1.5).configure_views(views)
    coarse = ProposalSettings(SCAN_DENSITIES[0], 0.5).configure_views(fine)
    assert len({view.refiner for view in coarse}) == 1 and coarse[0].refiner.min_proposal_score == 1.5
    for before, after in zip(fine[0].refiner.proposers, coarse[0].refiner.proposers, strict=True):
        assert (after.scan_params.step, after.scan_params.scale_factor) == SCAN_DENSITIES[0]
        assert after.calibration[0, 1] - before.calibration[0, 1] == pytest.approx(math.log(8), abs=1e-3)
