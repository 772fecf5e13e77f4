"""The bundled `face` model, which has two-stage views."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from haarcli import Detector, Model, load_model, rotate


@pytest.fixture
def image(demo_path):
    return cv2.imread(str(demo_path))[14:214, 124:325].copy()


def test_same_views_serve_grey_and_colour_images(image):
    assert {view.image_type for view in load_model("face").views} == {"any"}
    sepia = (image.mean(axis=2, keepdims=True) * (0.6, 0.8, 1)).astype(np.uint8)
    scores = [Detector("face").detect(pixels).scores.item() for pixels in (image, image[..., 1], sepia)]
    assert min(scores) > 0.7 * max(scores)


def test_stored_views_for_one_image_type_ignore_the_other(image):
    view = load_model("face").views[0]
    views = {"grey": view, "colour": view.offset_scores(3)}
    detector = Detector(Model([replace(view, image_type=name) for name, view in views.items()]))
    for name, pixels in (("grey", image[..., [1, 1, 1]]), ("colour", image)):
        expected = Detector([views[name]]).detect(pixels).records()
        assert expected and detector.detect(pixels).records() == expected


@pytest.mark.parametrize("bounds", [(75, 180, 184, 268), (20, 220, 200, 330), (95, 230, 150, 300)])
def test_tightly_cropped_or_truncated_face_is_detected(demo_path, bounds):
    top, bottom, left, right = bounds
    assert len(Detector("face").detect(cv2.imread(str(demo_path))[top:bottom, left:right])) == 1


def test_second_stage_scores_only_proposals(image):
    views = load_model("face").views
    disabled = [replace(view, proposer=replace(view.proposer, calibration=[(1, -100)])) for view in views]
    assert (len(Detector(views).detect(image)), len(Detector(disabled).detect(image))) == (1, 0)


def test_rotated_and_mirrored_models_detect_transformed_face(image):
    upright = Detector("face").detect(image)
    rotated = Detector(rotate("face", 90)).detect(np.rot90(image))
    mirrored = Detector(rotate("face", 0, mirror=True)).detect(image[:, ::-1])
    x, y = upright.boxes[0, :2] + upright.boxes[0, 2:] / 2
    assert abs(rotated.angles[0] - 90) < 15
    assert rotated.boxes[0, :2] + rotated.boxes[0, 2:] / 2 == pytest.approx((y, image.shape[1] - x), abs=4)
    assert abs(image.shape[1] - mirrored.xyxy[0, 2] - upright.boxes[0, 0]) <= 3
    assert mirrored.scores[0] > upright.scores[0] - 1.5
