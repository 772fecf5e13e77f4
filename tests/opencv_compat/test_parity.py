"""`CascadeClassifier` returns OpenCV 4's boxes in the same order. scripts/compare_opencv.py tests more."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from random_cascades import generate_texture, generate_tree_cascade

from haarcli import CascadeClassifier, Detector, save_model
from haarcli.jit import BOUNDS_CHECKED


def assert_detections_equal(classifier, reference, image, **options):
    """Compare the results of both classifiers, and return the box count."""
    for actual, expected in zip(
        classifier.detectMultiScale2(image, **options),
        reference.detectMultiScale2(image, **options),
        strict=True,
    ):
        np.testing.assert_array_equal(actual, expected, strict=True, err_msg=f"{image.shape} {options}")
    actual, expected = (
        implementation.detectMultiScale3(image, outputRejectLevels=True, **options)
        for implementation in (classifier, reference)
    )
    for column in range(3):
        np.testing.assert_allclose(actual[column], expected[column], rtol=0, atol=1e-4, strict=True)
    return len(expected[0])


def load_both_classifiers(cascade, directory):
    save_model(cascade, directory / "model.xml")
    return CascadeClassifier(directory / "model.xml"), cv2.CascadeClassifier(str(directory / "model.xml"))


@pytest.mark.parametrize(
    "name",
    ["frontalface_default", "frontalface_alt", "frontalface_alt2", "upperbody", "smile", "lefteye_2splits"],
)
def test_stock_cascades_match_opencv(load_stock_view, stock, demo_image, name):
    classifier = CascadeClassifier(load_stock_view(name))
    reference = cv2.CascadeClassifier(str(stock(name)))
    assert assert_detections_equal(
        classifier, reference, demo_image[:, :451], scaleFactor=1.15, minNeighbors=0
    )
    assert_detections_equal(classifier, reference, demo_image[:200, 120:330], minNeighbors=2)


@pytest.mark.parametrize(
    "cascade_options",
    [
        {},
        {"max_node_count": 4},
        {"lattice_choices": (0, 1), "size": (9, 20)},
        {"lbp": True, "max_node_count": 2},
    ],
    ids=["stumps", "trees", "tilted", "lbp"],
)
def test_random_cascades_match_opencv_at_random_limits(tmp_path, cascade_options):
    rng = np.random.default_rng(0)
    image = generate_texture(rng, 300, 80)
    cascade = generate_tree_cascade(rng, image, stages=(3, 4, 6, 5, 4, 4), **cascade_options)
    # OpenCV requires a tilted rectangle's last corner to be inside the window.
    classifier, reference = load_both_classifiers(replace(cascade, width=cascade.width + 1), tmp_path)
    box_count = 0
    for _ in range(100):
        options = {
            "scaleFactor": rng.choice([1.02, 1.1, 1.3, 2, 2.5]),
            "minNeighbors": int(rng.integers(-1, 4)),
        }
        options |= {
            name: rng.integers(0, 50, 2).tolist() for name in ("minSize", "maxSize") if rng.random() < 0.4
        }
        width, height = rng.integers(8, 80, 2)
        box_count += assert_detections_equal(classifier, reference, image[:height, -width:], **options)
    assert box_count > 500


def test_only_classifier_omits_bottom_row(tmp_path):
    rng = np.random.default_rng(1)
    image = generate_texture(rng, 200, 60)
    cascade = generate_tree_cascade(rng, image, stages=(2, 2))
    classifier, reference = load_both_classifiers(cascade, tmp_path)
    image = image[: cascade.height + 4, -40:]
    assert assert_detections_equal(classifier, reference, image, scaleFactor=2, minNeighbors=0)
    assert classifier.detectMultiScale(image, 2, 0)[:, 1].max() == 2
    assert Detector(cascade, scale_factor=2, min_neighbors=0).detect(image).boxes[:, 1].max() == 4


def test_box_order_matches_opencv_for_equal_box_sizes(tmp_path):
    rng = np.random.default_rng(2)
    image = generate_texture(rng, 200, 150)
    classifier, reference = load_both_classifiers(
        generate_tree_cascade(rng, image, stages=(4,) * 14), tmp_path
    )
    assert (
        assert_detections_equal(
            classifier, reference, image, scaleFactor=1.01, minNeighbors=1, maxSize=(15, 15)
        )
        > 10
    )


@pytest.mark.parametrize("threshold", [-1e5, -1e30])
def test_level_weights_match_opencv_for_extreme_threshold(tmp_path, threshold):
    rng = np.random.default_rng(3)
    image = generate_texture(rng, 80, 40)
    cascade = generate_tree_cascade(rng, image)
    relaxed = replace(cascade, stage_thresholds=[*cascade.stage_thresholds[:-1], threshold])
    assert assert_detections_equal(*load_both_classifiers(relaxed, tmp_path), image, minNeighbors=0)


def test_single_stage_cascade_omits_constant_windows(tmp_path):
    """OpenCV's detectMultiScale3 reports them, unlike its other two methods."""
    rng = np.random.default_rng(4)
    image = generate_texture(rng, 120, 30)
    classifier, reference = load_both_classifiers(generate_tree_cascade(rng, image, stages=(3,)), tmp_path)
    expected = reference.detectMultiScale(image, 1.3, 0)
    assert len(reference.detectMultiScale3(image, 1.3, 0, outputRejectLevels=True)[0]) > len(expected)
    np.testing.assert_array_equal(
        classifier.detectMultiScale3(image, 1.3, 0, outputRejectLevels=True)[0], expected
    )


def test_colour_images_match_opencv_on_several_threads(hard_view, stock, demo_path):
    classifier = CascadeClassifier(hard_view)
    reference = cv2.CascadeClassifier(str(stock("frontalface_alt")))
    colour = cv2.imread(str(demo_path))[:250, 100:400]
    for image in (colour, cv2.cvtColor(colour, cv2.COLOR_BGR2BGRA), colour[:, ::-1], colour[..., 1:2]):
        cv2.setNumThreads(1)
        expected = reference.detectMultiScale(image, 1.2, 0)
        cv2.setNumThreads(4)
        np.testing.assert_array_equal(classifier.detectMultiScale(image, 1.2, 0), expected)


def test_detector_boxes_match_opencv(hard_view, stock, portrait):
    reference = cv2.CascadeClassifier(str(stock("frontalface_alt")))
    for neighbors in (0, 3):
        detections = Detector(hard_view, min_neighbors=neighbors).detect(portrait)
        boxes, counts = reference.detectMultiScale2(portrait, minNeighbors=neighbors)
        assert sorted(np.c_[detections.boxes, detections.neighbors].tolist()) == sorted(
            np.c_[boxes, counts].tolist()
        )


@pytest.mark.skipif(BOUNDS_CHECKED, reason="with bounds checks, every process compiles the scan")
@pytest.mark.usefixtures("public_data")
def test_third_party_cascades_match_opencv():
    script = Path(__file__).parents[2] / "scripts" / "compare_opencv.py"
    run = subprocess.run([sys.executable, script, "--photos", "1"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "| palm_old_trees |" in run.stdout
