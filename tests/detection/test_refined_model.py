"""Every use of a trained model with a refinement stage."""

import json
import math
import pickle
from dataclasses import replace

import cv2
import numpy as np
import pytest
from fern_jobs import draw_test_image, run_command, shares_multiclass_model

import haarcli
from haarcli import Detector, Model
from haarcli.datasets import read_labels

pytestmark = shares_multiclass_model
LABELS = ("red", "blue", "flag")


@pytest.fixture
def model(multiclass_result):
    return multiclass_result.model


@pytest.fixture
def model_path(shape_data, multiclass_result):
    return shape_data / "out" / "m.json"


@pytest.fixture
def scene():
    """An image with one object of each class, and their boxes by label."""
    image, boxes = draw_test_image(*((label, 36, 36, 0) for label in LABELS))
    return image, dict(zip(LABELS, np.array(boxes, float)[:, :4], strict=True))


@pytest.fixture
def confused_model(model):
    """Its "blue" class has nearly the scores of "red", so both would report a red ring."""
    red = next(view for view in model.views if view.label == "red")
    return Model([red, red.replace_label("blue").offset_scores(-0.2)])


def assert_finds_exactly(detections, boxes_by_label, tolerance=0.15):
    assert sorted(detections.labels) == sorted(boxes_by_label)
    for label, box in zip(detections.labels, detections.boxes, strict=True):
        assert np.abs(box - boxes_by_label[label]).max() < tolerance * boxes_by_label[label][2]


@pytest.mark.parametrize("scale", [0.45, 0.6, 1, 4, 8])
def test_objects_are_detected_at_other_resolutions(model, scene, scale):
    image, boxes = scene
    resized = cv2.resize(
        image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    )
    assert_finds_exactly(
        Detector(model).detect(resized), {label: scale * box for label, box in boxes.items()}
    )


def test_objects_of_labelled_size_are_detected_in_very_large_image(model, scene):
    image, boxes = scene
    padded = np.full((1500, 2000, 3), 128, np.uint8)
    padded[1300 : 1300 + image.shape[0], 1700 : 1700 + image.shape[1]] = image
    assert_finds_exactly(
        Detector(model).detect(padded),
        {label: np.add(box, (1700, 1300, 0, 0)) for label, box in boxes.items()},
    )


@pytest.mark.parametrize("shape", [(1, 1), (2, 2, 3), (1, 300, 3), (300, 3), (12, 12, 3), (70, 200, 3)])
def test_tiny_or_blank_image_has_no_object(model, shape):
    assert not len(Detector(model, min_size=(1, 1)).detect(np.zeros(shape, np.uint8)))


def test_detections_are_equal_at_any_thread_count_and_after_pickling(model, scene):
    detector, image = Detector(model, min_score=-math.inf), np.tile(scene[0], (2, 1, 1))
    expected = detector.detect(image, threads=1).records()
    assert len(expected) > 6
    assert detector.detect(image, threads=3).records() == expected
    assert pickle.loads(pickle.dumps(detector)).detect(image).records() == expected


def test_size_limits_apply_to_reported_boxes_in_image_pixels(model):
    image, boxes = draw_test_image(("red", 28, 28, 0), ("blue", 44, 44, 0))
    image, (red, blue) = image.repeat(4, axis=0).repeat(4, axis=1), 4 * np.array(boxes)[:, :4]
    assert_finds_exactly(Detector(model, min_size=(144, 144)).detect(image), {"blue": blue})
    assert_finds_exactly(Detector(model, max_size=(144, 144)).detect(image), {"red": red})


def test_second_label_of_object_is_reported_only_below_threshold(confused_model, scene):
    image, boxes = scene
    assert_finds_exactly(Detector(confused_model.views[1]).detect(image), {"blue": boxes["red"]})
    assert_finds_exactly(Detector(confused_model).detect(image), {"red": boxes["red"]})
    detector = Detector(confused_model)
    ranked = detector.detect(image, min_score=-math.inf)
    assert ranked.labels[:2].tolist() == ["red", "blue"]
    assert ranked.scores[1] == pytest.approx(detector.min_scores()["blue"] - 0.2, abs=0.05)


def test_class_with_extended_refiner_still_competes(confused_model, scene):
    red, blue = confused_model.views
    ensemble = blue.refiner.classifier
    extended = replace(
        ensemble,
        tests=np.concatenate([ensemble.tests, ensemble.tests[:1]]),
        leaf_values=np.concatenate([ensemble.leaf_values, 0 * ensemble.leaf_values[:1]]),
    )
    unrelated = replace(ensemble, tests=ensemble.tests[::-1], leaf_values=ensemble.leaf_values[::-1])
    for classifier, expected in ((extended, ["red"]), (unrelated, ["red", "blue"])):
        views = [red, replace(blue, refiner=replace(blue.refiner, classifier=classifier))]
        assert Detector(views).detect(scene[0]).labels.tolist() == expected


def test_evaluation_of_one_class_equals_that_in_whole_model(confused_model, shape_data):
    images = read_labels(shape_data / "test", several=True)[:4]
    whole, single = (
        haarcli.evaluate(images, confused_model, label=label).classes["blue"].reported
        for label in (None, "blue")
    )
    assert [matches.boxes.tolist() for matches in single] == [matches.boxes.tolist() for matches in whole]
    assert list(haarcli.evaluate(images, confused_model, label="blue").classes) == ["blue"]


def test_blur_reports_one_label_for_each_object(confused_model, scene, tmp_path):
    haarcli.save_model(confused_model, tmp_path / "m.json")
    cv2.imwrite(str(tmp_path / "in.png"), scene[0])
    options = "--blur", tmp_path / "out.png", "--format", "json", "--angles", 0
    records = json.loads(
        run_command("detect", tmp_path / "in.png", "-m", tmp_path / "m.json", *options).stdout
    )["detections"]
    x, y, width, height = scene[1]["red"].astype(int)
    assert [record["label"] for record in records if abs(record["x"] - x) < 6 > abs(record["y"] - y)] == [
        "red"
    ]
    before, after = (
        image[y : y + height, x : x + width] for image in (scene[0], cv2.imread(str(tmp_path / "out.png")))
    )
    assert after.std(axis=(0, 1)).max() < before.std(axis=(0, 1)).max() / 2


def test_blur_masks_rotated_object(model_path, tmp_path):
    image, [(x, y, width, height, _)] = draw_test_image(("flag", 36, 36, 180))
    cv2.imwrite(str(tmp_path / "in.png"), image)
    run_command("detect", tmp_path / "in.png", "-m", model_path, "--blur", tmp_path / "out.png")
    before, after = (
        np.abs(np.diff(pixels[y : y + height, x : x + width].astype(int), axis=1)).max()
        for pixels in (image, cv2.imread(str(tmp_path / "out.png")))
    )
    assert after < before / 4


@pytest.mark.parametrize(("angle", "mirror"), [(90, False), (0, True), (-90, True)])
def test_rotated_model_detects_only_transformed_object(model_path, tmp_path, angle, mirror):
    image, [box] = draw_test_image(("flag", 36, 36, 0))
    mask = np.zeros(image.shape[:2], np.uint8)
    mask[box[1] : box[1] + 36, box[0] : box[0] + 36] = 1
    transformed, mask = (
        np.rot90(pixels[:, ::-1] if mirror else pixels, angle // 90) for pixels in (image, mask)
    )
    run_command("rotate", model_path, "--angle", angle, *["--mirror"] * mirror, "-o", tmp_path / "r.json")
    detections = Detector(tmp_path / "r.json").detect(transformed)
    assert_finds_exactly(detections, {"flag": np.array(cv2.boundingRect(mask.copy()))})
    assert detections.angles[0] == angle
    assert Detector(tmp_path / "r.json").detect(image).scores.max(initial=-99) < detections.scores[0] - 2


def test_angles_option_reports_each_object_once_at_its_angle(model):
    image, boxes = draw_test_image(("flag", 36, 36, 45), ("flag", 36, 36, -45))
    detections = Detector(model, angles="-45,0,45").detect(image)
    order = (-detections.angles).argsort()
    assert detections.angles[order] == pytest.approx([45, -45], abs=10)
    assert np.abs(detections.boxes[order] - np.array(boxes)[:, :4]).max() < 6


def test_within_searches_only_inside_regions(model, scene):
    image, boxes = scene
    flag = next(view for view in model.views if view.label == "flag")
    red = next(view for view in model.views if view.label == "red")
    # A copy of the "red" class whose boxes are enlarged gives a region round that ring.
    regressor = replace(red.refiner.regressor, intercepts=(0, 0, 0.5, 0.5))
    region = replace(red, label="region", refiner=replace(red.refiner, regressor=regressor, pass_count=1))
    assert_finds_exactly(Detector([red, flag], within=region).detect(image), {"red": boxes["red"]})


def test_info_describes_and_draws_every_class(model_path, tmp_path):
    result = run_command("info", model_path, "--draw", tmp_path / "features.png")
    assert result.stdout.count("refinement stage") == 3 and all(label in result.stdout for label in LABELS)
    assert cv2.imread(str(tmp_path / "features.png")).std() > 10


def test_convert_renames_single_class(model, model_path, scene, tmp_path):
    assert (
        "would merge them"
        in run_command("convert", model_path, "--label", "x", "-o", tmp_path / "x.json").stderr
    )
    haarcli.save_model(Model([view for view in model.views if view.label == "flag"]), tmp_path / "flag.json")
    run_command("convert", tmp_path / "flag.json", "--label", "x", "-o", tmp_path / "x.json")
    assert_finds_exactly(Detector(tmp_path / "x.json").detect(scene[0]), {"x": scene[1]["flag"]})
