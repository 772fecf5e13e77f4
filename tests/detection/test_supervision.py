"""`Detections.to_supervision`."""

import sys
from dataclasses import replace

import numpy as np
import pytest

from haarcli import Detections, HaarError

DETECTIONS = Detections(
    boxes=np.array([[10, 20, 40, 10], [0, 0, 8, 6]], np.int32),
    angles=np.array([90.0, 0]),
    scores=np.array([1000.0, 0]),
    neighbors=np.array([3, 1]),
    labels=np.array(["dog", "cat"]),
)


@pytest.fixture
def supervision():
    return pytest.importorskip("supervision")


def test_conversion_keeps_every_field(supervision):
    converted = DETECTIONS.to_supervision()
    assert isinstance(converted, supervision.Detections)
    assert converted.xyxy == pytest.approx(np.array([[25, 5, 35, 45], [0, 0, 8, 6]]))
    assert converted.confidence.tolist() == [1, 0.5]
    assert converted.class_id.tolist() == [1, 0]
    assert converted["class_name"].tolist() == ["dog", "cat"]
    assert np.array_equal(converted["xyxyxyxy"], DETECTIONS.corners())
    assert converted.tracker_id is None
    assert replace(DETECTIONS, ids=np.array([7, 0])).to_supervision().tracker_id.tolist() == [7, -1]


def test_labels_determine_class_ids(supervision):
    assert DETECTIONS[:1].to_supervision(["cat", "cow", "dog"]).class_id.tolist() == [2]
    with pytest.raises(HaarError, match="labels must include 'dog'"):
        DETECTIONS.to_supervision(["cat"])


def test_empty_detections_convert(supervision):
    assert len(Detections.create_empty().to_supervision()) == 0


def test_missing_package_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "supervision", None)
    with pytest.raises(HaarError, match="pip install supervision"):
        DETECTIONS.to_supervision()
