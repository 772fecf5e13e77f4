"""The box size, the first pyramid level and the NMS that proposers get from the labels."""

import math

import numpy as np
import pytest

from haarcli.model import RefinedView
from haarcli.pipeline import ScanLimits
from haarcli.scan.channels.scanner import FernScanner
from haarcli.training.backends.ferns import FernBackend
from haarcli.training.config.options import TrainingOptions
from haarcli.training.config.proposers import plan_proposers
from haarcli.training.config.refinement import create_patch_layout
from haarcli.training.refinement.trainer import create_empty_refiner
from haarcli.training.validation.overlaps import measure_overlaps


def plan_first_level(object_size, object_count=3000, aspect=1.0, median_ratio=2.0, **options):
    """Return the scale of the first level and its box size in the image.

    The smallest objects have `object_size`, and the others are `median_ratio` times as large.
    """
    boxes = np.tile([0, 0, object_size * aspect**0.5, object_size / aspect**0.5, 0], (object_count, 1))
    boxes[object_count // 4 :] *= median_ratio
    masks = {"a": np.ones(object_count, bool)}
    [(config, _)] = plan_proposers(TrainingOptions(soft=True, **options), boxes, masks, 1)
    view = FernBackend(config, 1).create_empty_view()
    scale = (
        np.min(FernScanner([view]).list_box_sizes((2000, 2000), ScanLimits()), axis=0)[0] / view.box_size[0]
    )
    return scale, scale * config.object_size


@pytest.mark.parametrize("aspect", [1, 0.25, 3])
@pytest.mark.parametrize(
    ("size", "expected_scale"),
    [(2, 0.5), (5.5, 2**-0.5), (7, 1), (21, 1), (23, 2**0.5), (30, 2**0.5), (32, 2), (50, 2), (115, 4)],
)
def test_first_level_is_coarsest_that_resolves_objects(size, expected_scale, aspect):
    assert plan_first_level(size, aspect=aspect)[0] == pytest.approx(expected_scale, 1e-3)


@pytest.mark.parametrize("options", [{}, {"size": (16, 16)}])
def test_first_box_is_close_below_smallest_objects(options):
    for size in np.geomspace(16, 400, 40):
        assert size / 1.7 < plan_first_level(size, **options)[1] <= size * 1.01


def test_equal_sizes_extend_search_to_smaller_sizes():
    assert plan_first_level(32, median_ratio=1)[1] <= 32 / 1.3


def test_few_objects_extend_search_to_smaller_sizes():
    assert plan_first_level(32, object_count=10)[1] <= 32 / 1.3


@pytest.mark.parametrize("classes", [(0, 0), (0, 1)])
@pytest.mark.parametrize(("shift", "expected_iou"), [(30, 0.47), (9, 0.48), (2, 0.55)])
def test_proposal_nms_keeps_labelled_overlaps(classes, shift, expected_iou):
    boxes = np.array([[0.0, 0, 20, 20, 0], [shift, 0, 20, 20, 0]])
    thresholds = measure_overlaps([boxes], [np.array(classes)]).select_proposal_nms()
    assert math.isclose(thresholds.merge_iou, expected_iou) and thresholds[1:] == (expected_iou, 1)


def plan_large_set(min_size, max_size):
    sizes = np.geomspace(min_size, max_size, 6000)
    boxes, masks = np.outer(sizes, (0, 0, 1, 1, 0)), {"a": sizes > 0}
    return plan_proposers(TrainingOptions(soft=True), boxes, masks, 1, is_large_set=True)


def test_size_bands_cover_every_size_without_gaps():
    plans = plan_large_set(9, 400)
    views = [FernBackend(config, 1).create_empty_view() for config, _ in plans]
    sizes = np.unique(FernScanner(views).list_box_sizes((4000, 4000), ScanLimits())[:, 0])
    assert len(plans) == 3 and np.any([mask for _, mask in plans], axis=0).all()
    assert sizes[0] < 16 and sizes[-1] > 4000 and (sizes[1:] / sizes[:-1]).max() < 1.9


def test_large_set_of_similar_sizes_gets_one_bounded_proposer():
    [(config, _)] = plan_large_set(30, 120)
    assert config.scan_params.max_size and config.size_range == (0, 0)


def test_description_lists_every_size_band():
    proposers = [FernBackend(config, 1).create_empty_view() for config, _ in plan_large_set(9, 400)]
    view = RefinedView(create_empty_refiner(proposers, create_patch_layout(), 1, False, 1.0), 0)
    assert view.describe_properties()["sizes"] == "16x16 to 16x16, 29x29 to 42x42, 58x58 and larger"
