"""What the default trainer learns from the layout of the labels, and its smallest inputs."""

import cv2
import numpy as np
import pytest
from fern_jobs import TINY_OPTIONS, draw_test_image, evaluate_model, is_detected, train_ferns
from toy_data import draw_shape, draw_shapes, make_square_sampler, write_shape_dataset

from haarcli import Detector
from haarcli.training.fern_class_trainer import FernClassTrainer


@pytest.fixture
def single_fold(monkeypatch):
    """One fold calibrates toy data well enough, in half the time."""
    make_folds = FernClassTrainer.make_folds
    monkeypatch.setattr(FernClassTrainer, "make_folds", lambda *arguments: make_folds(*arguments)[:1])


def append_labels(directory, *rows):
    with (directory / "truth.csv").open("a") as file:
        file.writelines(f"\n{row}" for row in rows)


def test_object_gets_both_labels_if_labels_overlap(tmp_path, single_fold):
    images = write_shape_dataset(tmp_path / "p", 12, make_square_sampler("red", "blue"))
    rows = (images / "truth.csv").read_text().splitlines()[1:]
    append_labels(images, *(row.rsplit(",", 1)[0] + ",ring" for row in rows))
    detections = Detector(train_ferns(images).model).detect(draw_test_image(("red", 36, 36, 0))[0])
    assert sorted(detections.labels) == ["red", "ring"]


def test_nested_boxes_of_one_class_are_both_reported(tmp_path, single_fold):
    def draw_nested_flags(rng):
        image, [(x, y, side, _, _)] = draw_shapes(rng, ("flag", *[int(rng.integers(62, 72))] * 2, 0))
        image[y + side - 34 : y + side - 6, x + side - 34 : x + side - 6] = draw_shape("flag", 28, 28)
        return image, [(x, y, side, side), (x + side - 34, y + side - 34, 28, 28)]

    rng, rows = np.random.default_rng(0), ["image,x,y,w,h"]
    for index in range(12):
        image, boxes = draw_nested_flags(rng)
        cv2.imwrite(str(tmp_path / f"{index}.png"), image)
        rows += [",".join(map(str, (f"{index}.png", *box))) for box in boxes]
    (tmp_path / "truth.csv").write_text("\n".join(rows))
    image, expected = draw_nested_flags(rng)
    boxes = Detector(train_ferns(tmp_path).model).detect(image).boxes
    assert len(boxes) == 2 and np.abs(boxes[(-boxes[:, 2]).argsort()] - expected).max() < 8


def test_few_thin_objects_in_two_directions_are_detected(tmp_path, single_fold):
    shapes = ("bar", 72, 16, 0), ("flag", 16, 72, 0)
    images = write_shape_dataset(tmp_path / "p", 12, lambda _: shapes)
    (images / "truth.csv").write_text((images / "truth.csv").read_text().replace("flag", "bar"))
    model = train_ferns(images, stages=2).model
    assert sorted(np.greater(*view.box_size) for view in model.view.refiner.proposers) == [False, True]
    assert all(is_detected(model, shape) for shape in shapes)


def test_left_and_right_arrows_are_not_confused_by_mirroring(tmp_path, single_fold):
    images, test_images = (
        write_shape_dataset(tmp_path / str(seed), 12, make_square_sampler("left", "right"), seed)
        for seed in (0, 1)
    )
    classes = evaluate_model(train_ferns(images, mirror=None).model, test_images)["classes"]
    assert min(metrics["f1"] for metrics in classes.values()) >= 90


def test_object_that_faces_one_way_is_also_detected_mirrored(tmp_path, single_fold):
    images = write_shape_dataset(tmp_path / "p", 12, make_square_sampler("left"))
    detector = Detector(train_ferns(images, mirror=None).model)
    assert len(detector.detect(draw_test_image(("right", 36, 36, 0))[0])) == 1


def test_class_with_single_object_is_trained(tmp_path):
    shapes = iter([("red", "flag"), *[("red",)] * 5])
    images = write_shape_dataset(tmp_path / "p", 6, lambda rng: make_square_sampler(*next(shapes))(rng))
    model = train_ferns(images, **TINY_OPTIONS | {"mirror": None, "size": None}).model
    assert evaluate_model(model, images)["classes"]["flag"]["ap_50"] == 100


def test_single_image_with_several_classes_is_trained(tmp_path):
    images = write_shape_dataset(tmp_path / "p", 1, make_square_sampler("red", "flag"))
    assert evaluate_model(train_ferns(images, mirror=None).model, images)["ap_50"] == 100


@pytest.mark.parametrize("label", ["flag", "speck"])
def test_boxes_of_one_pixel_do_not_prevent_training(tmp_path, single_fold, label):
    images = write_shape_dataset(tmp_path / "p", 3, make_square_sampler("flag"))
    boxes = ("0,0,1,1", "119,5,1,1", "3,3,1,40")
    append_labels(images, *(f"{index}.png,{box},0,{label}" for index, box in enumerate(boxes)))
    model = train_ferns(images, stages=2, num_pos=200, num_neg=200, mirror=None).model
    assert is_detected([view for view in model.views if view.label == "flag"], ("flag", 36, 36, 0))


def test_very_large_images_are_trained_on(tmp_path, single_fold):
    rng, rows = np.random.default_rng(0), ["image,x,y,w,h"]
    for index in range(3):
        image, [box] = draw_shapes(rng, ("flag", 36, 36, 0))
        cv2.imwrite(str(tmp_path / f"{index}.jpg"), cv2.resize(image, None, fx=32, fy=32))
        rows.append(",".join(map(str, (f"{index}.jpg", *np.multiply(box[:4], 32)))))
    (tmp_path / "truth.csv").write_text("\n".join(rows))
    assert evaluate_model(train_ferns(tmp_path, stages=2).model, tmp_path)["ap_50"] == 100
