"""Regression tests for the accuracy in docs/benchmarks.md, with a margin of about a percentage point."""

import cv2
import numpy as np
import pytest

import haarcli


@pytest.mark.parametrize(
    ("model", "name", "recall", "false"),
    [
        ("face", "cmu-upright", 91, 22),
        ("face", "faces-validation", 97, 45),
        ("face-haar", "cmu-upright", 91, 10),
        ("face-haar", "faces-validation", 94, 32),
    ],
)
def test_accuracy_at_default_threshold_meets_documented_values(public_data, model, name, recall, false):
    summary = haarcli.evaluate(public_data / name / "truth.csv", model).summary()
    assert summary["recall"] >= recall
    assert summary["false"] <= false


@pytest.mark.parametrize("angle", [0, 40, 90, 150, 280])
def test_rotated_face_yields_single_box(demo_path, angle):
    matrix = cv2.getRotationMatrix2D((224, 130), angle, 1)
    matrix[:, 2] += -64, 10
    rotated = cv2.warpAffine(cv2.imread(str(demo_path)), matrix, (320, 280), borderValue=(40, 40, 40))
    [actual] = haarcli.Detector(angles="all").detect(rotated).records()
    assert abs((actual["angle"] - angle + 180) % 360 - 180) < 12


@pytest.mark.parametrize("colour", [False, True])
def test_face_of_2000_pixels_is_detected(demo_path, colour):
    image = cv2.imread(str(demo_path), int(colour))[20:220, 150:300]
    [small] = haarcli.Detector().detect(image).boxes
    [large] = haarcli.Detector(min_size=(500, 500)).detect(cv2.resize(image, None, fx=22, fy=22)).boxes
    assert np.abs(large / 22 - small).max() < 8


@pytest.mark.parametrize("logo_side", [1, 120])
def test_coloured_logo_does_not_change_detections_in_grey_image(demo_image, logo_side):
    image = cv2.cvtColor(demo_image, cv2.COLOR_GRAY2BGR)
    image[:logo_side, :logo_side] = 30, 60, 220
    grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    actual, expected = (haarcli.Detector().detect(pixels) for pixels in (image, grey))
    assert actual.boxes.tolist() == expected.boxes.tolist()
    assert actual.scores == pytest.approx(expected.scores, abs=0.5)


@pytest.mark.parametrize(("model", "colour"), [("face", False), ("face", True), ("face-haar", False)])
def test_recall_on_augmented_faces(demo_path, model, colour):
    rng, detector, hit_count = np.random.default_rng(0), haarcli.Detector(model), 0
    source = cv2.GaussianBlur(cv2.imread(str(demo_path), int(colour)), (0, 0), 1)
    for _ in range(40):
        matrix = cv2.getRotationMatrix2D((224, 114), rng.uniform(-15, 15), rng.uniform(0.25, 0.7))
        matrix[:, 2] += (60 - 224, 60 - 114)
        image = cv2.warpAffine(source, matrix, (120, 120)) * rng.uniform(0.5, 1)
        boxes = detector.detect(rng.normal(image, 4).clip(0, 255).astype(np.uint8)).boxes
        hit_count += (np.abs(boxes[:, :2] + boxes[:, 2:] / 2 - 60) < 10).all(axis=1).any()
    assert hit_count >= 38
