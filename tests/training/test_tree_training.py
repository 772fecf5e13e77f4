"""Complete training jobs with Haar and LBP trees."""

import re
import time
import tracemalloc

import cv2
import numpy as np
import pytest
import toy_data
from click.testing import CliRunner

import haarcli
from haarcli import HaarError
from haarcli.cli.main import main
from haarcli.datasets import LabelledImage
from haarcli.training.data.inputs import read_inputs

SMALL_OPTIONS = {"features": "extended", "size": (14, 14), "stages": 1, "num_pos": 400, "num_neg": 400}


def train_on_crops(toy, output=None, neg=None, **options):
    return haarcli.train(toy / "crops", neg or toy / "backgrounds", output, **SMALL_OPTIONS | options)


def match_glyphs(detector):
    """Return, for each of 20 new images, whether each box is on its glyph, from the best box down."""
    rng = np.random.default_rng(9)
    images = [toy_data.draw_glyph_image(rng) for _ in range(20)]
    return [np.abs(detector.detect(image).boxes - box).max(axis=1) < 0.25 * box[2] for image, box in images]


def write_clutter(path, width, height):
    cv2.imwrite(str(path), toy_data.draw_clutter(np.random.default_rng(0))[:height, :width])
    return path


@pytest.mark.parametrize("name", ["m.xml", "m.json"])
def test_model_trained_on_crops_detects_new_objects(toy, tmp_path, name):
    result = train_on_crops(toy, tmp_path / name, size=(16, 16), num_pos=1500, num_neg=600, stages=9)
    assert result.model.view.cascade.cumulative == (name == "m.json")
    assert (
        sum(is_hit[:1].any() for is_hit in match_glyphs(haarcli.Detector(tmp_path / name, min_score=0))) >= 18
    )
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("name", ["m.xml", "m.json"])
def test_automatic_stop_and_threshold_give_accurate_model(toy, tmp_path, name):
    options = SMALL_OPTIONS | {"size": (16, 16), "num_pos": 800, "stages": None}
    result = haarcli.train(toy / "photos", None, tmp_path / name, **options)
    matches = match_glyphs(haarcli.Detector(result.model))
    assert result.stages >= 8
    assert sum(is_hit.any() for is_hit in matches) >= 18
    assert sum((~is_hit).sum() for is_hit in matches) <= 2


def test_soft_model_is_saved_with_calibrated_threshold(toy, tmp_path):
    result = train_on_crops(toy, tmp_path / "m.json", stages=2)
    threshold = haarcli.load_model(tmp_path / "m.json").view.scan_params.min_score
    assert threshold > 2 and result.false_per_image == 0


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"boost": "discrete", "features": "basic"},
        {"boost": "real", "depth": 2},
        {"features": "lbp"},
        {"features": "lbp", "boost": "discrete", "depth": 2},
    ],
)
def test_opencv_gives_identical_boxes(toy, tmp_path, options):
    train_on_crops(toy, tmp_path / "m.xml", stages=4, **options)
    image, _ = toy_data.draw_glyph_image(np.random.default_rng(3))
    expected = cv2.CascadeClassifier(str(tmp_path / "m.xml")).detectMultiScale(image, 1.1, 0)
    actual = haarcli.CascadeClassifier(tmp_path / "m.xml").detectMultiScale(image, 1.1, 0)
    assert len(actual)
    assert sorted(actual.tolist()) == sorted(expected.tolist())


@pytest.mark.parametrize(("class_name", "expected_label"), [("flag", "flag"), ("", "p5")])
def test_label_is_class_name_or_output_stem(tmp_path, class_name, expected_label):
    directory = toy_data.write_shape_dataset(tmp_path / "images", 3, toy_data.make_square_sampler("flag"))
    labels_path = directory / "truth.csv"
    labels_path.write_text(labels_path.read_text().replace("flag", class_name))
    haarcli.train(labels_path, output=tmp_path / "p5.xml", size=(8, 8), stages=1, num_pos=50, num_neg=50)
    assert haarcli.load_model(tmp_path / "p5.xml").label == expected_label


def test_exhausted_backgrounds_leave_usable_model(toy, tmp_path, caplog):
    background = write_clutter(tmp_path / "tiny.png", 66, 28)
    result = train_on_crops(
        toy,
        tmp_path / "m.xml",
        background,
        size=(24, 24),
        stages=25,
        num_pos=None,
        num_neg=10_000,
        augment=False,
    )
    assert re.search("ran out of negatives.*distinct windows", result.stop_reason)
    assert 1 <= haarcli.load_model(tmp_path / "m.xml").view.cascade.stage_count == result.stages < 25
    assert f"have only {(66 - 23) * (28 - 23)} distinct windows" in caplog.text


def test_missing_positives_and_unreadable_background_are_reported_once(toy, tmp_path, caplog, monkeypatch):
    load_pixels = LabelledImage.load

    def load_with_delay(image, *arguments, **options):
        """Several threads then read the unreadable file concurrently."""
        time.sleep(0.1 * (image.path.name == "broken.png"))
        return load_pixels(image, *arguments, **options)

    monkeypatch.setattr(LabelledImage, "load", load_with_delay)
    (tmp_path / "broken.png").write_bytes(b"not an image")
    backgrounds = [toy / "backgrounds" / "0.png", tmp_path / "broken.png"]
    result = train_on_crops(toy, neg=backgrounds, augment=False, threads=4)
    assert result.stages == 1
    assert "400 positives were requested; there are 53, with 7 more held out" in caplog.text
    assert caplog.text.count("broken.png") == 1
    assert "distinct windows" not in caplog.text


def test_command_prints_summary(toy, tmp_path):
    paths = ["--pos", toy / "crops", "--neg", toy / "backgrounds", "-o", tmp_path / "new" / "m.xml"]
    options = "--stages 2 --size 12x12 --num-pos 400"
    result = CliRunner().invoke(main, ["train", *map(str, paths), *options.split()])
    assert result.exit_code == 0
    assert result.stdout.startswith("Trained 1 view of 2 stages (")
    assert re.search(r"^m +7 +- +- +[\d.]+% +- +[\d.]+$", result.stdout, re.M)
    assert "backgrounds have 0.12 megapixels" in result.stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"neg": None}, "give backgrounds with --neg"),
        ({"pos": "missing"}, "missing: No such file"),
        ({"output": "m.txt"}, "must end in .xml"),
        ({"numStages": 3}, "no option 'numStages'; the options are .*stages, threads"),
        ({"threads": "2"}, "threads must be an integer"),
        ({"pos": np.zeros((5, 24, 24), np.uint8)}, "given as paths of files or directories, not as ndarray"),
        ({"soft": True}, "cannot store a soft cascade"),
        ({"size": (4, 900)}, "size must be"),
        ({"hit_rate": float("nan")}, "hit_rate must be"),
        ({"boost": "logit"}, "boost must be one of"),
        ({"num_neg": 10**7}, "the limit is 2 GB"),
    ],
)
def test_invalid_arguments_raise_without_output(toy, tmp_path, options, message):
    arguments = {"pos": toy / "crops", "neg": toy / "backgrounds", "output": tmp_path / "m.xml"}
    with pytest.raises(HaarError, match=message):
        haarcli.train(**arguments | options)
    assert not list(tmp_path.iterdir())


def test_uniform_positives_are_rejected(toy, tmp_path):
    cv2.imwrite(str(tmp_path / "flat.png"), np.full((20, 20), 90, np.uint8))
    with pytest.raises(HaarError, match="nothing was trained, because no positive is left with a contrast"):
        haarcli.train(tmp_path, toy / "backgrounds", augment=False)


def test_positive_among_upright_backgrounds_logs_warning(toy, caplog):
    read_inputs(toy / "crops", toy / "backgrounds", toy / "crops", label=None, size=None)
    assert not caplog.text
    read_inputs(toy / "crops", [toy / "backgrounds", toy / "crops" / "3.png"], label=None, size=None)
    assert "3.png: is given as both positive and background (1 such image in all)" in caplog.text


@pytest.mark.parametrize("size", [(900, 12), (4, 5)])
def test_single_crop_of_extreme_size_trains(toy, tmp_path, size):
    cv2.imwrite(str(tmp_path / "a.png"), cv2.resize(toy_data.draw_glyph(np.random.default_rng(0)), size))
    result = haarcli.train(tmp_path, toy / "backgrounds", **SMALL_OPTIONS | {"size": None})
    assert result.summary().startswith("Trained 1 view of 1 stage (")


@pytest.mark.parametrize(
    "options", [{"size": (6, 6)}, {"num_pos": 1}, {"num_neg": 1}, {"hit_rate": 1}, {"max_turn": 180}]
)
def test_option_at_range_limit_trains(two_images, options):
    assert haarcli.train(two_images, label="flag", **SMALL_OPTIONS | options).stages == 1


def test_background_smaller_than_window_gives_negatives(toy, tmp_path):
    assert train_on_crops(toy, neg=write_clutter(tmp_path / "a.png", 12, 10)).stages == 1


def test_finished_job_reruns_with_other_options(toy, tmp_path):
    for side, stage_count in ((14, 2), (12, 1)):
        train_on_crops(toy, tmp_path / "m.xml", size=(side, side), stages=stage_count)
        model = haarcli.load_model(tmp_path / "m.xml")
        assert (model.view.cascade.width, model.view.cascade.stage_count) == (side, stage_count)


def test_large_window_trains_in_bounded_memory(toy):
    tracemalloc.start()
    try:
        result = train_on_crops(toy, size=(80, 40))  # millions of features
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (result.model.view.cascade.width, result.stages) == (80, 1)
    assert peak_bytes < 500e6
