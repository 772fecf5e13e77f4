"""Detection with fern views."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
from random_ferns import generate_fern_view, generate_image

from haarcli import Detections, Detector, blur, load_model
from haarcli.model import BoxRegressor


@pytest.fixture(scope="module")
def view():
    return generate_fern_view(np.random.default_rng(0)).replace_scan_params(min_score=-1e9)


@pytest.mark.parametrize("shape", [(0, 0), (1, 1), (1, 50), (50, 1), (2, 2), (3, 400)])
def test_image_smaller_than_box_gives_no_detections(view, shape):
    assert not len(Detector(view).detect(np.zeros((*shape, 3), np.uint8)))


def test_detections_do_not_depend_on_layout_threads_or_pickling(view):
    image, detector = generate_image(np.random.default_rng(1), 420, 300), Detector(view, threads=1)
    expected = detector.detect(image).records()
    assert expected
    assert detector.detect(np.dstack([image, image[..., 0]])[:, ::-1].copy()[:, ::-1]).records() == expected
    assert pickle.loads(pickle.dumps(detector)).detect(image, threads=3).records() == expected
    grey = image[..., 1]
    assert detector.detect(grey).records() == detector.detect(np.dstack([grey] * 3)).records() != expected


@pytest.mark.parametrize("factor", [1.01, 3.9, 50, 1e300])
def test_extreme_scale_factors_give_finite_scores(view, factor):
    detections = Detector(view, scale_factor=factor).detect(generate_image(np.random.default_rng(1), 80, 70))
    assert len(detections) and all(map(math.isfinite, detections.scores))


@pytest.mark.parametrize("angles", [None, "-30,0,30"])
def test_detections_do_not_depend_on_model_order(demo_image, angles):
    face = load_model("face")
    single_stage = replace(face.views[0].proposer, label="face", size_range=(0, 0))
    forward, backward = (
        Detector(models, angles=angles).detect(demo_image).records()
        for models in ([face, single_stage], [single_stage, face])
    )
    assert forward and forward == backward


@pytest.mark.parametrize("min_neighbors", [None, 0])
def test_box_with_a_zero_side_is_dropped(view, min_neighbors):
    regressor = BoxRegressor(np.empty(0), np.empty((0, 5)), np.array([0, 0, -1, 0, 0]))
    narrow = replace(view, box_size=(2, 8), regressor=regressor).replace_scan_params(first_scale=0.5)
    image = generate_image(np.random.default_rng(1), 80, 70)
    detections = Detector(narrow, angles="30", min_neighbors=min_neighbors).detect(image)
    assert len(detections) and detections.boxes[:, 2:].min() > 0


def test_box_with_a_zero_side_masks_nothing():
    boxes = np.array([(5, 5, 0, 10), (5, 5, 10, 0)], np.int32)
    detections = Detections(boxes, np.zeros(2), np.ones(2), np.ones(2, np.int32), np.array(["face"] * 2))
    assert blur(np.ones((20, 20), np.uint8), detections, mask="solid").all()
