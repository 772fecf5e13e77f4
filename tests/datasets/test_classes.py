import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from haarcli import HaarError
from haarcli.cli import eval as eval_command
from haarcli.cli import postopt, samples, train
from haarcli.datasets import LabelledImage, class_names, read_labels, write_vec

ROWS = "image,x,y,w,h,label\na.png,1,1,20,20,dog\na.png,2,2,20,20,Cat\nb.png,3,3,20,20,CAT\nb.png,4,4,9,9,emu"


@pytest.fixture
def label_file(write_file):
    write_file("a.png"), write_file("b.png")
    return write_file("truth.csv", ROWS)


def test_class_names_keep_first_spelling(label_file):
    images = read_labels(label_file, several=True)
    assert [image.labels for image in images] == [("dog", "Cat"), ("Cat", "emu")]
    assert class_names(images) == ["Cat", "dog", "emu"]
    assert class_names(read_labels(label_file, label=["EMU", "cat"], several=True)) == ["Cat", "emu"]
    assert class_names(read_labels(label_file, label=["cat", "CAT"])) == ["Cat"]
    with pytest.raises(HaarError, match="no boxes of class 'cow'"):
        read_labels(label_file, label=["cat", "cow"], several=True)


def test_class_filter_keeps_matching_and_classless_boxes(label_file):
    boxes = np.arange(15.0).reshape(3, 5)
    image = LabelledImage(
        label_file, "", boxes, boxes, labels=("x", None, "Y"), ignored_labels=("y", "x", None)
    ).only("y")
    assert (image.boxes[:, 0].tolist(), image.labels) == ([5, 10], (None, "Y"))
    assert (image.ignored[:, 0].tolist(), image.ignored_labels) == ([0, 10], ("y", None))
    assert LabelledImage(label_file, "", boxes).only("y").labels == (None,) * 3
    assert LabelledImage(label_file, "", boxes[:0]).only("y").boxes.shape == (0, 5)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "image,x,y,w,h,label\na.png,1,1,9,9,\na.png,2,2,9,9,cat"),
        (
            "c.json",
            '{"images": [{"id": 1, "file_name": "a.png"}], "annotations": [{"image_id": 1, '
            '"bbox": [1, 1, 9, 9]}, {"image_id": 1, "bbox": [2, 2, 9, 9], "category_id": "cat"}]}',
        ),
    ],
)
def test_empty_class_name_is_no_class(name, text, write_file):
    write_file("a.png")
    images = read_labels(write_file(name, text))
    assert (images[0].labels, class_names(images)) == ((None, "cat"), ["cat"])


def test_image_load_returns_bgr_on_request(write_file, tmp_path):
    red = write_file("red.png", cv2.imencode(".png", np.full((4, 4, 3), (0, 0, 255), np.uint8))[1].tobytes())
    assert read_labels(red)[0].load(colour=True)[0, 0].tolist() == [0, 0, 255]
    write_vec(tmp_path / "a.vec", np.arange(4, dtype=np.uint8).reshape(1, 2, 2))
    for (image,) in map(read_labels, (write_file("grey.png"), tmp_path / "a.vec")):
        assert np.array_equal(image.load(colour=True), np.dstack([image.load()] * 3))


@pytest.mark.parametrize(
    ("module", "line"),
    [
        (train, "--pos truth.csv -o m.xml"),
        (postopt, "EYE --pos truth.csv -o m.xml"),
        (samples, "truth.csv -o m.vec"),
        (eval_command, "truth.csv"),
    ],
)
def test_repeated_label_option_keeps_every_value(module, line, label_file, stock, monkeypatch):
    monkeypatch.chdir(label_file.parent)
    arguments = [str(stock("eye")) if word == "EYE" else word for word in line.split()]
    result = CliRunner().invoke(module.command, [*arguments, "--label", "cat", "--label", "dog"])
    allows_multiple = module is eval_command  # so it searches the model for the first class
    expected = "finds 'face', not 'cat'" if allows_multiple else "--label names 2 classes ('cat', 'dog')"
    assert expected in str(result.exception)
