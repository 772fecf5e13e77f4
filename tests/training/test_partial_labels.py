"""Learning from images in which only some objects have a box."""

import json
from dataclasses import replace

import numpy as np
import pytest
from fern_jobs import SMALL_OPTIONS, TINY_OPTIONS, evaluate_model, run_command
from toy_data import make_square_sampler, write_shape_dataset

import haarcli
from haarcli import Detector, HaarError
from haarcli.datasets import read_labels
from haarcli.training import train_draft_model
from haarcli.training.config.options import TrainingOptions
from haarcli.training.data.inputs import JobInputs, read_inputs
from haarcli.training.partial_labels import complete_labels

pytestmark = pytest.mark.xdist_group("partial_labels")


@pytest.fixture(scope="module")
def ring_data(tmp_path_factory):
    """Every image has four rings. In "partial" and "single", only the first has a box."""
    directory, one_box = tmp_path_factory.mktemp("rings"), make_square_sampler("ring", *["ring?"] * 3)
    write_shape_dataset(directory / "partial", 6, one_box)
    write_shape_dataset(directory / "single", 1, one_box)
    write_shape_dataset(directory / "full", 6, make_square_sampler(*["ring"] * 4))
    write_shape_dataset(directory / "test", 8, make_square_sampler(*["ring"] * 4), 1)
    return directory


def read_partial_images(directory):
    return [replace(image, is_partial=True) for image in read_labels(directory)]


def test_partial_finds_objects_that_plain_training_rejects(ring_data):
    plain, partial = (
        haarcli.train(ring_data / "partial", partial=is_partial, **SMALL_OPTIONS)
        for is_partial in (False, True)
    )
    plain_f1, partial_f1 = (
        evaluate_model(result.model, ring_data / "test")["f1"] for result in (plain, partial)
    )
    assert partial_f1 >= 95 and plain_f1 < 90
    assert "look incomplete" in plain.summary() and "look incomplete" not in partial.summary()
    assert "had no box in 6 partly labelled images" in partial.summary()


def test_complete_labels_get_no_note(ring_data):
    assert "--partial" not in haarcli.train(ring_data / "full", **SMALL_OPTIONS).summary()


def test_single_image_with_unboxed_objects_gets_note(ring_data):
    assert "look incomplete" in haarcli.train(ring_data / "single", **TINY_OPTIONS).summary()


def test_draft_from_one_box_finds_other_objects(ring_data):
    model = train_draft_model(read_partial_images(ring_data / "single"))
    (truth,) = read_labels(ring_data / "full")[:1]
    found = Detector(model).detect(truth.path)
    assert (haarcli.evaluation.match(truth.boxes, found).matched >= 0).sum() >= 3


def test_draft_requires_object(ring_data):
    (image,) = read_partial_images(ring_data / "single")
    with pytest.raises(HaarError, match="no object"):
        train_draft_model([image.only("other")])


def test_rejected_boxes_and_complete_images_get_no_added_box(ring_data):
    images, truth = read_partial_images(ring_data / "partial"), read_labels(ring_data / "full")
    images[0], images[1] = (
        replace(images[0], rejected=truth[0].boxes[1:]),
        replace(images[1], is_partial=False),
    )
    completed = complete_labels(JobInputs(images, [], [], ""), ["ring"], TrainingOptions(), 2)
    counts = [len(image.boxes) + len(image.ignored) for image in completed.inputs.images]
    assert completed.inputs.images[1] is images[1] and completed.added_count > 0
    assert len(completed.inputs.images[0].boxes) == 1 and min(counts[2:]) > 1


def test_command_trains_haar_cascade_from_partial_labels(ring_data, tmp_path):
    flags = "--stages", 2, "--num-pos", 100, "--num-neg", 100, "--size", "14x14"
    result = run_command(
        "train", "--pos", ring_data / "partial", "--partial", "-o", tmp_path / "m.xml", *flags
    )
    assert result.exit_code == 0 and "partly labelled" in result.output


def write_coco_file(directory, **fields):
    image = {"id": 1, "file_name": str(directory / "0.png"), **fields}
    annotations = [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 30, 30]}]
    document = {"images": [image], "annotations": annotations, "categories": [{"id": 1, "name": "ring"}]}
    return json.dumps(document)


def test_coco_file_marks_partial_image(ring_data, tmp_path):
    path = tmp_path / "labels.json"
    path.write_text(write_coco_file(ring_data / "single", partial=True, rejected_bboxes=[[5, 6, 7, 8]]))
    (image,) = read_labels(path)
    assert image.is_partial and image.rejected.tolist() == [[5, 6, 7, 8, 0]]
    path.write_text(write_coco_file(ring_data / "single"))
    assert not read_labels(path)[0].is_partial


@pytest.mark.parametrize("rejected", [3, [[1, 2]], [["a", 1, 2, 3]]], ids=str)
def test_invalid_rejected_boxes_are_refused(ring_data, tmp_path, rejected):
    (path := tmp_path / "labels.json").write_text(
        write_coco_file(ring_data / "single", rejected_bboxes=rejected)
    )
    with pytest.raises(HaarError, match=r"labels\.json"):
        read_labels(path)


@pytest.mark.parametrize("features", ["planes", "lbp"])
def test_video_supplies_backgrounds(ring_data, tmp_path, features):
    frames = (
        np.random.default_rng(0).integers(256, size=(6, 8, 12, 3), dtype=np.uint8).repeat(8, 1).repeat(8, 2)
    )
    with haarcli.write_frames(video := tmp_path / "empty.mp4") as write_frame:
        for frame in frames:
            write_frame(frame)
    inputs = read_inputs(ring_data / "full", video, label=None, size=None)
    assert [background.image.load().shape for background in inputs.backgrounds] == [(64, 96)] * 6
    result = haarcli.train(ring_data / "full", video, features=features, **TINY_OPTIONS)
    assert len(result.model.training_record.backgrounds) == 6


def test_evaluation_and_postopt_leave_out_partial_images(ring_data, tmp_path, caplog):
    partial_images, images = read_partial_images(ring_data / "partial"), read_labels(ring_data / "test")
    model = haarcli.load_model("face-haar").view.replace_label("ring")
    assert len(haarcli.evaluate([*partial_images, *images], model).images) == len(images)
    assert "6 such images" in caplog.text
    (path := tmp_path / "labels.json").write_text(write_coco_file(ring_data / "single", partial=True))
    with pytest.raises(HaarError, match="mark some as complete"):
        haarcli.postopt(model, path)
