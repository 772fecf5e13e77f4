from dataclasses import replace

import numpy as np
import pytest

from haarcli import Detector, HaarError, evaluate
from haarcli.datasets import NO_BOXES, LabelledImage
from haarcli.evaluation import detect_labelled_images

FACE_BOXES = np.array([[77, 66, 95, 95, 0.0]])


@pytest.fixture
def face_image(demo_image, demo_path):
    return LabelledImage(demo_path, "", FACE_BOXES, pixels=demo_image[:240, 100:340].copy())


def test_detection_ignores_min_score_and_applies_transform(face_image, stock):
    detector = Detector(stock("frontalface_alt"), min_score=1e6)
    (output,) = detect_labelled_images(detector, [face_image], 1)
    assert (len(output.detections), output.pixel_count) == (1, 240 * 240)
    (output,) = detect_labelled_images(detector, [face_image], 1, transform=np.zeros_like)
    assert len(output.detections) == 0


def test_unreadable_image_is_skipped_only_without_objects_and_on_request(face_image, stock, tmp_path):
    detector = Detector(model := stock("frontalface_alt"))
    missing = LabelledImage(tmp_path / "missing.png", "", NO_BOXES)
    outputs = detect_labelled_images(detector, [missing, face_image], 2, skip_unreadable=True)
    assert [output.image for output in outputs] == [face_image]
    with pytest.raises(HaarError, match=r"missing\.png"):
        detect_labelled_images(detector, [replace(missing, boxes=FACE_BOXES)], 1, skip_unreadable=True)
    with pytest.raises(HaarError, match=r"missing\.png"):
        evaluate([face_image, missing], model)
