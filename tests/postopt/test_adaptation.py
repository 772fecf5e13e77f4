"""Fine-tuning any model on labelled images, and suppressing its false positives on backgrounds."""

import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from toy_data import copy_as_grey, draw_shape, make_square_sampler, write_shape_dataset

import haarcli
from haarcli import HaarError
from haarcli.cli.main import main
from haarcli.datasets import read_labels
from haarcli.evaluation import Rule
from haarcli.model import Model, channels
from haarcli.model.io import encode_json_model
from haarcli.training.postopt.fern_optimiser import FernOptimiser
from haarcli.training.validation.matching import compute_metrics, get_score_threshold, match_images

FERN_OPTIONS = {"features": "planes", "stages": 2, "num_pos": 600, "num_neg": 600, "mirror": False}
TREE_OPTIONS = {
    "size": (14, 14),
    "stages": 5,
    "num_pos": 400,
    "num_neg": 400,
    "mirror": False,
    "false_alarm": 0.2,
}
OPTIONS_BY_TYPE = {
    "refined": FERN_OPTIONS | {"stages": 3, "num_pos": 400, "num_neg": 400},
    "ferns": FERN_OPTIONS | {"refine": False},
    "hard": TREE_OPTIONS,
    "soft": TREE_OPTIONS | {"soft": True, "stages": 2},
    "lbp": TREE_OPTIONS | {"features": "lbp"},
}
TWO_STAGE_RING_MODEL = Path(__file__).parents[1] / "formats" / "version4" / "two_stage.json"

sample_rings = make_square_sampler("ring", side_range=(28, 38))
pytestmark = [pytest.mark.xdist_group("adaptation"), pytest.mark.usefixtures("small_samples")]


def add_distractor(image, rng):
    """Extend `image` by a ring with a small cross in it, which a model of rings has not been trained on."""
    distractor = draw_shape("ring", 32, 32)
    cv2.drawMarker(distractor, (16, 16), (20, 20, 20), cv2.MARKER_CROSS, 8, 2)
    x, y = rng.integers(4, 30), rng.integers(4, 30)
    image = cv2.copyMakeBorder(
        image, 0, 0, 0, 70, cv2.BORDER_REFLECT if image.shape[1] > 150 else cv2.BORDER_REPLICATE
    )
    image[y : y + 32, -70:][:, x : x + 32] = distractor
    return image


def write_distractor_dataset(directory, image_count, sample_shapes, seed):
    rng = np.random.default_rng(seed)
    for path in sorted(write_shape_dataset(directory, image_count, sample_shapes, seed).glob("*.png")):
        cv2.imwrite(str(path), add_distractor(cv2.imread(str(path)), rng))
    return directory


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("adaptation")
    write_shape_dataset(directory / "old", 24, sample_rings)
    write_distractor_dataset(directory / "new", 36, sample_rings, 1)
    write_distractor_dataset(directory / "test", 30, sample_rings, 2)
    (write_distractor_dataset(directory / "camera", 5, lambda _: [], 3) / "truth.csv").unlink()
    main(
        ["samples", str(directory / "new"), "--size", "32x32", "-o", str(directory / "crops")],
        standalone_mode=False,
    )
    return directory


@pytest.fixture(scope="module")
def get_model(data):
    return cache(
        lambda model_type: haarcli.train(data / "old", threads=1, **OPTIONS_BY_TYPE[model_type]).model
    )


@pytest.fixture(scope="module")
def get_fine_tuned(data, get_model):
    return cache(lambda model_type: haarcli.postopt(get_model(model_type), data / "new", threads=1))


@pytest.fixture(scope="module")
def get_suppressed(data, get_model):
    @cache
    def suppress_false_positives(model_type):
        pos = data / ("crops" if model_type in ("refined", "ferns") else "new")  # those would fine-tune
        return haarcli.postopt(get_model(model_type), pos, data / "camera", threads=1)

    return suppress_false_positives


def count_errors(model, directory):
    """Return the numbers of misses and of false boxes at the model's threshold."""
    results = match_images(model.views, read_labels(directory), 1, Rule())
    metrics = compute_metrics(results, get_score_threshold(model.views))
    return metrics.object_count - metrics.hit_count, metrics.false_box_count


@pytest.mark.parametrize("model_type", OPTIONS_BY_TYPE)
def test_fine_tuning_halves_errors_without_forgetting(data, get_model, get_fine_tuned, model_type):
    original, result = get_model(model_type), get_fine_tuned(model_type)
    assert result.accepted and result.classes[0].fold_count == 3
    assert sum(count_errors(result.model, data / "test")) < sum(count_errors(original, data / "test")) / 2
    assert sum(count_errors(result.model, data / "old")) <= sum(count_errors(original, data / "old")) + 1


@pytest.mark.parametrize("model_type", OPTIONS_BY_TYPE)
def test_suppression_halves_false_positives_and_keeps_recall(data, get_model, get_suppressed, model_type):
    result = get_suppressed(model_type)
    old_miss_count, old_false_count = count_errors(get_model(model_type), data / "test")
    miss_count, false_count = count_errors(result.model, data / "test")
    assert result.accepted and "validated as copies" in result.summary()
    assert false_count < old_false_count / 2 and miss_count <= old_miss_count + 1


@pytest.mark.parametrize("model_type", ["hard", "lbp"])
def test_suppressed_cascade_matches_opencv_and_accepts_subset(
    data, get_model, get_suppressed, model_type, tmp_path
):
    haarcli.save_model(get_suppressed(model_type).model, tmp_path / "m.xml")
    image = cv2.imread(str(data / "test" / "0.png"), cv2.IMREAD_GRAYSCALE)
    old, new = (
        haarcli.Detector(model, min_neighbors=0).detect(image).boxes
        for model in (get_model(model_type), tmp_path / "m.xml")
    )
    opencv = cv2.CascadeClassifier(str(tmp_path / "m.xml")).detectMultiScale(image, minNeighbors=0)
    old, new, opencv = ({*map(tuple, boxes.tolist())} for boxes in (old, new, opencv))
    assert new == opencv and new < old


@pytest.mark.parametrize("model_type", ["refined", "ferns", "hard"])
def test_command_matches_library_at_any_thread_count(data, get_model, get_fine_tuned, model_type, tmp_path):
    haarcli.save_model(get_model(model_type), tmp_path / "m.json")
    command = [
        "postopt",
        tmp_path / "m.json",
        "--pos",
        data / "new",
        "-o",
        tmp_path / "a.json",
        "--threads",
        2,
    ]
    run, expected = CliRunner().invoke(main, list(map(str, command))), get_fine_tuned(model_type)
    assert run.stdout.splitlines()[:-1] == expected.summary().splitlines()[:-1]
    assert (tmp_path / "a.json").read_bytes() == encode_json_model(expected.model)


def test_worse_model_is_returned_only_with_force(data, get_model, monkeypatch):
    original = get_model("ferns")
    cascade = replace(original.view.cascade, leaf_values=-original.view.cascade.leaf_values)
    worse = original.view.replace_cascade(cascade)
    monkeypatch.setattr(FernOptimiser, "fine_tune", lambda self, masks: iter([[worse] * len(masks)]))
    result = haarcli.postopt(original, data / "new", threads=1)
    assert result.model is original and "not clearly better" in result.summary()
    assert haarcli.postopt(original, data / "new", force=True, threads=1).model.view.cascade is cascade


@pytest.mark.parametrize("model_type", ["ferns", "hard"])
@pytest.mark.parametrize("object_angle", [0, 90])
def test_rotated_model_is_tuned_upright(tmp_path, model_type, object_angle):
    def make_sampler(angle):
        return lambda rng: [("flag", 32, 32, angle), ("bar?", 30, 30, angle), ("ring?", 30, 30, 0)]

    old = write_shape_dataset(tmp_path / "old", 12, lambda rng: [("flag", 32, 32, 0)])
    options = OPTIONS_BY_TYPE[model_type] | {"stages": 1 if model_type == "ferns" else 4}
    rotated = haarcli.rotate(haarcli.train(old, threads=1, **options).model, 90)
    new = write_shape_dataset(tmp_path / "new", 24, make_sampler(object_angle), 1)
    test = write_shape_dataset(tmp_path / "test", 20, make_sampler(90), 2)
    tuned = haarcli.postopt(rotated, new, force=True, threads=1).model
    assert tuned.view.angle == 90 and tuned.view.cascade.stage_count > rotated.view.cascade.stage_count
    assert sum(count_errors(tuned, test)) <= sum(count_errors(rotated, test))
    assert haarcli.evaluate(test, tuned).curve.average_precision() > 0.9


def test_only_labelled_classes_change_and_unknown_classes_are_logged(data, get_model, tmp_path, caplog):
    ring = get_model("refined").view
    model = Model((replace(ring, label="wheel"), ring))
    directory = shutil.copytree(data / "new", tmp_path / "new")
    with (directory / "truth.csv").open("a") as file:
        file.write("\n0.png,1,1,9,9,0,speck")
    result = haarcli.postopt(model, directory, threads=1)
    assert result.model.views[0] is model.views[0] and result.model.views[1] is not ring
    assert "wheel: unchanged; it has no labels here" in result.summary()
    assert "no class 'speck'" in caplog.text
    with pytest.raises(HaarError, match="not 'speck'"):
        haarcli.postopt(model, directory, label="speck")


def test_other_box_convention_does_not_move_detections(data, get_model, tmp_path):
    directory = shutil.copytree(data / "new", tmp_path / "new")
    header, *rows = (directory / "truth.csv").read_text().splitlines()
    labels = [(row.split(",")[0], *map(int, row.split(",")[1:5])) for row in rows]
    tight_rows = [f"{name},{x + 5},{y + 5},{w - 10},{h - 10},0,ring" for name, x, y, w, h in labels]
    (directory / "truth.csv").write_text("\n".join([header, *tight_rows]))
    result = haarcli.postopt(get_model("refined"), directory, threads=1)
    assert result.accepted and "box the objects differently" in result.summary()
    assert haarcli.evaluate(data / "test", result.model, match="iou", iou=0.7).curve.recall[-1] > 0.9


def test_background_with_object_is_logged_and_dropped(data, get_model, tmp_path, caplog):
    camera = shutil.copytree(data / "camera", tmp_path / "camera")
    ring = cv2.imread(str(data / "old" / "0.png"))
    cv2.imwrite(str(camera / "rings.png"), np.hstack([ring, ring[::-1], ring[:, ::-1]]))
    (camera / "broken.png").write_bytes(b"not an image")
    result = haarcli.postopt(get_model("refined"), data / "new", camera, threads=1)
    assert "rings.png: is given as background" in caplog.text and "broken.png" in caplog.text
    assert count_errors(result.model, data / "test")[0] <= 1


def test_colour_ferns_are_frozen_if_only_objects_are_grey(data, get_model, tmp_path):
    camera = shutil.copytree(data / "camera", tmp_path / "camera")
    for path in camera.iterdir():
        cv2.imwrite(str(path), (cv2.imread(str(path)) * (0.6, 0.9, 1)).astype(np.uint8))
    grey = copy_as_grey(data / "new", tmp_path / "grey")
    old = get_model("ferns").view.cascade
    new = haarcli.postopt(get_model("ferns"), grey, camera, force=True).model.view.cascade
    test_channels = channels.get_cell_coordinates(*old.size)[0][old.tests[..., 0]]
    uses_colour = np.isin(test_channels, (channels.REDNESS, channels.BLUENESS)).any(axis=1)
    is_changed = (new.leaf_values[: len(old)] != old.leaf_values).any(axis=1)
    assert is_changed.any() and uses_colour.any() and not (is_changed & uses_colour).any()


def test_grey_and_colour_views_are_tuned_separately(data, get_model):
    model = Model([replace(get_model("ferns").view, image_type=name) for name in ("colour", "grey")])
    result = haarcli.postopt(model, data / "new", threads=1)
    assert [(change.image_type, change.accepted) for change in result.classes] == [
        ("colour", True),
        ("grey", True),
    ]
    assert [view.image_type for view in result.model.views] == ["colour", "grey"]


def test_two_stage_model_is_tuned_and_keeps_proposers(data):
    original = haarcli.load_model(TWO_STAGE_RING_MODEL)
    assert original.view.proposer
    tuned = haarcli.postopt(original, data / "new", force=True, threads=1).model
    assert all(new.proposer is old.proposer for new, old in zip(tuned.views, original.views, strict=True))
    assert sum(count_errors(tuned, data / "test")) < sum(count_errors(original, data / "test"))


@pytest.mark.parametrize(
    ("image_count", "sample_shapes", "message"),
    [
        (12, lambda _: [("bar", 32, 32, 0)], "found in only 0 of 12 boxes"),
        (4, sample_rings, "has only 4 objects"),
        (1, lambda rng: sample_rings(rng) * 12, "two or more labelled images"),
    ],
)
def test_unsuitable_data_is_rejected_with_reason(get_model, tmp_path, image_count, sample_shapes, message):
    with pytest.raises(HaarError, match=message):
        haarcli.postopt(get_model("refined"), write_shape_dataset(tmp_path / "p", image_count, sample_shapes))
