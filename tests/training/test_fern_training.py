"""Complete training jobs with ferns, on shapes that any sound hyperparameters learn."""

import logging
import re
import shutil
import weakref
from dataclasses import replace

import cv2
import numpy as np
import pytest
from fern_jobs import (
    TINY_OPTIONS,
    draw_test_image,
    evaluate_model,
    is_detected,
    run_command,
    shares_multiclass_model,
    train_ferns,
)
from toy_data import draw_shapes, make_square_sampler, write_shape_dataset

import haarcli
from haarcli import Detector, HaarError
from haarcli.model import ferns
from haarcli.training.checkpoint import CheckpointStore
from haarcli.training.config.options import TrainingOptions
from haarcli.training.data.inputs import read_inputs
from haarcli.training.fern_class_trainer import FernClassTrainer

FLAG = ("flag", 36, 36, 0)


@shares_multiclass_model
def test_every_class_is_detected_at_default_threshold(shape_data, multiclass_result):
    assert sorted(path.name for path in (shape_data / "out").iterdir()) == ["m.json", "m.json.held-out.jpg"]
    classes = evaluate_model(shape_data / "out" / "m.json", shape_data / "test")["classes"]
    assert list(classes) == ["blue", "flag", "red"]
    assert min(metrics["ap_50"] for metrics in classes.values()) >= 90
    assert min(metrics["f1"] for metrics in classes.values()) >= 80


@shares_multiclass_model
def test_summary_lists_each_class_and_montage_path(multiclass_result):
    rows = re.findall(r"^(\w+) +(\d+) +[\d.]+%", multiclass_result.summary(), re.M)
    assert [name for name, _ in rows] == ["blue", "flag", "red"]
    assert sum(int(count) for _, count in rows) == multiclass_result.held_out_objects > 0
    assert str(multiclass_result.picture) in multiclass_result.summary()
    assert cv2.imdecode(np.fromfile(multiclass_result.picture, np.uint8), cv2.IMREAD_COLOR).std() > 10


@shares_multiclass_model
def test_refinement_corrects_displaced_proposals(shape_data, multiclass_result):
    def measure_strict_precision(leaf_factor):
        refiner = multiclass_result.model.views[0].refiner
        displacement = replace(ferns.NO_REGRESSION, intercepts=(0.15, -0.1, 0.15, -0.1, 0))
        refiner = replace(
            refiner,
            proposers=[replace(view, regressor=displacement) for view in refiner.proposers],
            regressor=replace(refiner.regressor, leaf_values=leaf_factor * refiner.regressor.leaf_values),
        )
        model = haarcli.Model([replace(view, refiner=refiner) for view in multiclass_result.model.views])
        return evaluate_model(model, shape_data / "test")["ap_50_95"]

    assert measure_strict_precision(1) > measure_strict_precision(0) + 15


def test_single_stage_model_detects_every_class_and_regresses_boxes(shape_data):
    model = train_ferns(shape_data / "train", refine=False, label=["flag", "red"]).model
    classes = evaluate_model(model, shape_data / "test")["classes"]
    assert min(metrics["ap_50"] for metrics in classes.values()) >= 90
    assert min(metrics["f1"] for metrics in classes.values()) >= 80
    unregressed = haarcli.Model([replace(view, regressor=ferns.NO_REGRESSION) for view in model.views])
    with_regression, without_regression = (
        evaluate_model(candidate, shape_data / "test", min_neighbors=0, label="flag")["ap_50_95"]
        for candidate in (model, unregressed)
    )
    assert with_regression > without_regression


@shares_multiclass_model
def test_summary_warns_only_of_classes_that_need_colour(multiclass_result):
    image, boxes = draw_shapes(np.random.default_rng(3), FLAG, ("red", 36, 36, 0))
    detections = Detector(multiclass_result.model).detect(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY))
    assert np.abs(detections[detections.labels == "flag"].boxes[0] - boxes[0][:4]).max() < 8
    warned_labels = re.findall(r"^([\w, ]+): it relies on colour", multiclass_result.summary(), re.M)
    assert warned_labels and "flag" not in "".join(warned_labels)


@shares_multiclass_model
@pytest.mark.parametrize(("side", "override"), [(12, {"min_size": (10, 10)}), (220, {"max_size": (0, 0)})])
def test_stored_size_range_can_be_overridden(multiclass_result, side, override):
    views = [view for view in multiclass_result.model.views if view.label == "flag"]
    # In an image that is unlike the training images in size, relative sizes would be searched too.
    views = [replace(view, refiner=replace(view.refiner, image_size_range=(1, 1e6))) for view in views]
    assert not is_detected(views, ("flag", side, side, 0))
    assert is_detected(views, ("flag", side, side, 0), **override)


@shares_multiclass_model
def test_upright_model_supports_rotation_and_mirroring(shape_data, multiclass_result, tmp_path):
    image, [(x, y, width, height, _)] = draw_test_image(("flag", 36, 36, 60))
    rotated_path, mirrored_path = tmp_path / "rotated.json", tmp_path / "mirrored.json"
    assert (
        run_command("rotate", shape_data / "out" / "m.json", "--angle", 60, "-o", rotated_path).exit_code == 0
    )
    assert run_command("rotate", rotated_path, "--mirror", "-o", mirrored_path).exit_code == 0
    for detections, left, angle in (
        (Detector(rotated_path).detect(image), x, 60),
        (Detector(mirrored_path).detect(image[:, ::-1]), image.shape[1] - x - width, -60),
        (Detector(multiclass_result.model, angles="all").detect(image), x, 60),
    ):
        flags = detections[detections.labels == "flag"]
        assert np.abs(flags.boxes[0] - (left, y, width, height)).max() < 8
        assert abs(flags.angles[0] - angle) < 12
    assert "flag" not in Detector(multiclass_result.model).detect(image).labels


def test_stored_angles_can_be_overridden(tmp_path):
    images = write_shape_dataset(tmp_path / "p", 15, lambda rng: [("bar", 48, 20, rng.uniform(35, 70))] * 2)
    model = train_ferns(images).model
    assert is_detected(model, ("bar", 48, 20, 50))
    assert not is_detected(model, ("bar", 48, 20, -40))
    assert is_detected(model, ("bar", 48, 20, -40), angles="all")


@pytest.mark.parametrize(
    ("shapes", "proposer_count"),
    [((("flag", 56, 20, 0), ("flag", 20, 56, 0)), 2), ((("ring", 15, 15, 0), ("ring", 44, 44, 0)), 1)],
)
def test_each_aspect_ratio_gets_one_proposer_for_all_sizes(tmp_path, shapes, proposer_count):
    model = train_ferns(write_shape_dataset(tmp_path / "p", 14, lambda _: shapes * 3), stages=2).model
    assert (len(model.view.refiner.proposers), len(model.labels)) == (proposer_count, 1)
    assert all(is_detected(model, shape) for shape in shapes)


@pytest.mark.parametrize(("name", "is_mirrored"), [("flag", False), ("ring", True)])
def test_pilot_selects_mirroring_of_single_stage_views(tmp_path, caplog, name, is_mirrored):
    images = write_shape_dataset(tmp_path / "p", 9, make_square_sampler(name, name))
    with caplog.at_level(logging.INFO, "haarcli"):
        train_ferns(images, **TINY_OPTIONS | {"mirror": None, "refine": False})
    assert (re.search(r"18 objects, (.*?),", caplog.text)[1] != "not mirrored") == is_mirrored


def test_repeated_label_option_selects_classes(shape_data, tmp_path):
    options = "--stages 1 --num-pos 100 --num-neg 100 --size 16 --no-mirror"
    command = ["train", "--pos", shape_data / "train", "-o", tmp_path / "m.json", *options.split()]
    assert run_command(*command, "--label", "red", "--label", "flag").exit_code == 0
    assert haarcli.load_model(tmp_path / "m.json").labels == ("red", "flag")
    assert "no boxes of class 'cat'" in run_command(*command, "--label", "cat").stderr


def test_class_with_only_ignored_regions_is_rejected(two_images, tmp_path):
    box = 'left="5" top="5" width="30" height="30"'
    boxes = f'<box {box}><label>a</label></box><box {box} ignore="1"><label>b</label></box>'
    shutil.copy(two_images / "0.png", tmp_path)
    (tmp_path / "l.xml").write_text(
        f'<dataset><images><image file="0.png">{boxes}</image></images></dataset>'
    )
    with pytest.raises(HaarError, match="no boxes of class 'b'"):
        train_ferns(tmp_path / "l.xml", label=["a", "b"])


def test_finished_class_releases_decoded_images(two_images):
    class ObservedTrainer(FernClassTrainer):
        def make_folds(self, groups):
            self.data_reference = weakref.ref(self.data)
            return super().make_folds(groups)

    inputs = read_inputs(two_images, None, label="flag", size=None)
    trainer = ObservedTrainer("flag", inputs, TrainingOptions(**TINY_OPTIONS), 1, False)
    result = trainer.train_classes(CheckpointStore(None, ""), np.arange(2))[0]
    assert result.views and trainer.data_reference() is None


@pytest.mark.parametrize("source", ["crops", "vec"])
def test_model_trained_on_crops_detects_in_full_images(toy, tmp_path, source):
    pos = toy / "crops" if source == "crops" else tmp_path / "a.vec"
    assert run_command("samples", toy / "crops", "--size", "32x32", "-o", tmp_path / "a.vec").exit_code == 0
    result = train_ferns(pos, tmp_path / "glyph.json", toy / "backgrounds")
    assert result.model.labels == ("glyph",) and result.picture.exists()
    metrics = evaluate_model(result.model, toy / "photos")
    assert metrics["ap_50"] >= 85 and metrics["f1"] >= 70


def test_rotated_backgrounds_may_contain_upright_objects(toy):
    result = train_ferns(toy / "crops", neg_turned=toy / "photos")
    assert evaluate_model(result.model, toy / "photos")["ap_50"] >= 85


def test_labelled_images_and_backgrounds_are_both_mined(tmp_path):
    """Blue rings occur only in the labelled images, and black rings only in the backgrounds."""
    images = write_shape_dataset(tmp_path / "p", 15, make_square_sampler("red", "blue?"))
    backgrounds = write_shape_dataset(tmp_path / "b", 15, make_square_sampler("ring?", "ring?"))
    test_images = write_shape_dataset(tmp_path / "t", 12, make_square_sampler("red", "blue?", "ring?"), 1)
    metrics = evaluate_model(train_ferns(images, neg=sorted(backgrounds.glob("*.png"))).model, test_images)
    assert metrics["ap_50"] >= 90 and metrics["f1"] >= 80


def test_training_tolerates_missing_labels(shape_data, tmp_path):
    images = write_shape_dataset(tmp_path / "p", 18, make_square_sampler("flag", "flag", "flag?"))
    assert evaluate_model(train_ferns(images, stages=4).model, shape_data / "test")["ap_50"] >= 85


def test_single_image_trains_without_validation(tmp_path):
    images = write_shape_dataset(tmp_path / "p", 1, make_square_sampler("flag"))
    result = train_ferns(images, tmp_path / "m.json", mirror=None)
    assert (result.recall, result.picture) == (None, None)
    assert "none could be held out" in result.summary()
    assert evaluate_model(result.model, images)["hits"] == 1


def test_options_change_trained_cascade(two_images):
    options = TINY_OPTIONS | {"label": "flag", "size": (24, 16), "depth": 2}
    short, long, unaugmented = (
        train_ferns(two_images, **options | changes).model.view.cascade
        for changes in ({}, {"stages": 2}, {"augment": False})
    )
    assert (short.size, short.depth) == ((24, 16), 2)
    assert len(short) < len(long)
    assert not np.array_equal(short.leaf_values, unaugmented.leaf_values)


@pytest.mark.parametrize(
    "options",
    [
        {"size": (6, 6)},
        {"size": (6, 120)},
        {"num_pos": 1},
        {"num_neg": 1},
        {"depth": 1},
        {"hit_rate": 1},
        {"max_turn": 180},
    ],
)
def test_option_at_range_limit_trains(two_images, options):
    assert train_ferns(two_images, label="flag", **TINY_OPTIONS | options).stages == 1
