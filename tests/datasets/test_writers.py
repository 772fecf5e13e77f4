from pathlib import Path

import cv2
import numpy as np
import pytest

from haarcli import Detections, write_labels
from haarcli.datasets import read_labels

DOG = Detections(np.array([[10, 20, 20, 20]]), np.zeros(1), np.ones(1), np.ones(1, int), np.array(["dog"]))


@pytest.fixture
def detections(tmp_path, monkeypatch):
    """A dog in each of two images, of which `a.png` has a manual label."""
    monkeypatch.chdir(tmp_path)
    for directory in ("set/images", "set/labels"):
        Path(directory).mkdir(parents=True)
    Path("set/labels/a.txt").write_text("0 .5 .5 .2 .2")
    Path("set/data.yaml").write_text("names: [cat, bird, dog]")
    paths = ["set/images/a.png", "set/images/b.png"]
    for path in paths:
        cv2.imwrite(path, np.zeros((50, 100), np.uint8))
    return dict.fromkeys(paths, DOG)


@pytest.mark.parametrize("output_directory", ["set/labels", "set/images"])
def test_write_labels_keeps_manual_labels_and_yaml_class_indices(detections, output_directory):
    write_labels(output_directory, detections)
    assert Path(output_directory, "b.txt").read_text() == "2 0.200000 0.600000 0.200000 0.400000\n"
    assert [image.labels for image in read_labels("set", several=True)] == [("cat",), ("dog",)]
