"""The decisions that are made from held-out results: score offsets, and whether to try or keep a change."""

import numpy as np
import pytest

from haarcli.evaluation import FALSE_POSITIVE, Matches
from haarcli.training.fern_class_trainer import should_keep_fine_tuning, should_try_fine_tuning
from haarcli.training.postopt.fine_tuning import FineTuning
from haarcli.training.postopt.suppression import Suppression
from haarcli.training.validation.matching import ImageResult


def make_result(hit_scores, false_scores, object_count):
    matched = np.append(np.arange(len(hit_scores)), np.full(len(false_scores), FALSE_POSITIVE))
    objects, boxes = np.ones((object_count, 5)), np.ones((len(matched), 5))
    matches = Matches(objects, boxes, np.append(hit_scores, false_scores), matched)
    return ImageResult(None, matches, np.ones(len(matched), int), 1)


GOOD = make_result([5.0], [1.0], 1)  # the hit outscores the false positive
BAD = make_result([1.0], [5.0], 1)


def test_suppression_offset_restores_lowest_scoring_hits():
    scores = np.linspace(2, 12, 1000)
    before, after = ([make_result(hits, [], 1000)] for hits in (scores, scores - (scores - 2) / 2))
    assert Suppression(None).compute_score_offset(before, after, 2) == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize(
    ("lost_count", "false_count", "expected"),
    [(0, 15, True), (2, 15, False), (2, 5, True), (3, 0, False), (0, 20, False)],
)
def test_suppression_must_outperform_higher_threshold(lost_count, false_count, expected):
    hit_scores, false_scores = np.linspace(1, 9, 200), np.repeat([0.5, 5], 10)
    before = make_result(hit_scores, false_scores, 200)
    after = make_result(hit_scores[lost_count:], false_scores[:false_count], 200)
    assert Suppression(None).is_improvement([before], [after], 0) == expected


def test_fine_tuning_requires_gain_under_resampling_and_at_threshold():
    task, before = FineTuning(None), [GOOD] * 20 + [BAD] * 10
    assert task.is_improvement(before, [GOOD] * 27 + [BAD] * 3, 0)
    assert not task.is_improvement([GOOD] * 150 + [BAD] * 150, [BAD] * 149 + [GOOD] * 151, 0)
    assert not task.is_improvement(before, [GOOD.offset_scores(-9)] * 30, 0)


@pytest.mark.parametrize(
    ("postopt", "results", "expected"),
    [
        (None, [GOOD], False),
        (None, [BAD], True),
        (None, [], False),
        (False, [BAD], False),
        (True, [GOOD], True),
    ],
)
def test_training_attempts_fine_tuning_on_low_validation_metrics(postopt, results, expected):
    assert should_try_fine_tuning(postopt, results) == expected


@pytest.mark.parametrize(
    ("postopt", "before", "after", "expected"),
    [(None, BAD, GOOD, True), (None, BAD, BAD, True), (None, GOOD, BAD, False), (True, GOOD, BAD, True)],
)
def test_training_drops_harmful_fine_tuning_unless_required(postopt, before, after, expected):
    assert should_keep_fine_tuning(postopt, [before], [after]) == expected
