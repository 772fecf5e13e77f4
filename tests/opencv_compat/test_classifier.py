"""The interface of `CascadeClassifier`, compared with that of `cv2.CascadeClassifier`."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from haarcli import CascadeClassifier, HaarError, rotate
from haarcli.model import SOFT_TREE_SCAN_PARAMS


@pytest.fixture(scope="module")
def classifier(hard_view):
    return CascadeClassifier(hard_view)


@pytest.fixture(scope="module")
def reference(stock):
    return cv2.CascadeClassifier(str(stock("frontalface_alt")))


def describe_types(result):
    """Return the types, dtypes and shapes in `result`, recursively."""
    if isinstance(result, tuple):
        return tuple(map(describe_types, result))
    return type(result), result.dtype, result.shape


@pytest.mark.parametrize("method", ["detectMultiScale", "detectMultiScale2", "detectMultiScale3"])
def test_signatures_and_return_types_match_opencv(classifier, reference, portrait, method):
    options = {"scaleFactor": 1.2, "minNeighbors": 2, "flags": 2, "minSize": (30, 30), "maxSize": (150, 150)}
    options |= {"outputRejectLevels": True} if method.endswith("3") else {}
    for image in (portrait, portrait[:5], np.zeros((50, 50), np.uint8), np.zeros((0, 0), np.uint8), None):
        expected = describe_types(getattr(reference, method)(image=image, **options))
        assert describe_types(getattr(classifier, method)(image=image, **options)) == expected
        assert describe_types(getattr(classifier, method)(image, *options.values())) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"minSize": (500, 500)},
        {"minSize": (100, 100), "maxSize": (50, 50)},
        {"maxSize": (0, 30)},
        {"minSize": (0, 0), "maxSize": (0, 0)},
        {"minSize": (-5, -5)},
        {"minSize": [90, 0]},
        {"minSize": np.array([90, 90]), "maxSize": np.array([110, 110])},
        dict.fromkeys(["scaleFactor", "minNeighbors", "flags", "minSize", "maxSize"]),
        {"minNeighbors": -1},
        {"minNeighbors": np.int64(2), "scaleFactor": np.float32(1.3)},
        {"minNeighbors": 1000},
        {"scaleFactor": 2},
        {"scaleFactor": 1e6},
    ],
    ids=str,
)
def test_unusual_arguments_match_opencv(classifier, reference, portrait, options):
    options = {"minNeighbors": 0} | options
    expected = reference.detectMultiScale(portrait, **options)
    np.testing.assert_array_equal(classifier.detectMultiScale(portrait, **options), expected, strict=True)


@pytest.mark.parametrize(
    "options",
    [
        {"scaleFactor": 1},
        {"scaleFactor": "1.1"},
        {"minNeighbors": 2.5},
        {"minSize": 30},
        {"minSize": (30,)},
        {"minSize": (30.5, 30.5)},
        {"maxSize": (30, 30, 30)},
        {"maxSize": "30"},
    ],
    ids=str,
)
def test_invalid_arguments_raise_as_in_opencv(classifier, reference, portrait, options):
    with pytest.raises(cv2.error):
        reference.detectMultiScale(portrait, **options)
    with pytest.raises(HaarError):
        classifier.detectMultiScale(portrait, **options)


def test_contradictory_limits_scan_nearest_scale(classifier, portrait):
    assert (classifier.detectMultiScale(portrait, minSize=(100, 100), maxSize=(50, 50))[:, 2:] > 50).any()


def test_classifier_accepts_umat(classifier, portrait):
    assert (
        classifier.detectMultiScale(cv2.UMat(portrait)).tolist()
        == classifier.detectMultiScale(portrait).tolist()
    )


def test_detect_multi_scale3_works_without_flag(classifier, hard_view, portrait):
    boxes, levels, weights = classifier.detectMultiScale3(portrait)
    assert (len(boxes), levels.tolist()) == (1, [hard_view.cascade.stage_count])
    assert weights[0] > hard_view.cascade.stage_thresholds[-1]


def test_getters_match_opencv(stock):
    classifier = CascadeClassifier(filename=stock("upperbody"))
    reference = cv2.CascadeClassifier(str(stock("upperbody")))
    for name in ("empty", "getOriginalWindowSize", "getFeatureType", "isOldFormatCascade"):
        assert repr(getattr(classifier, name)()) == repr(getattr(reference, name)())


def test_failed_load_empties_classifier_and_reports_cause(hard_view, tmp_path, portrait, caplog):
    classifier = CascadeClassifier()
    assert classifier.empty()
    assert classifier.load(hard_view) is True
    assert not classifier.empty()
    assert classifier.load(tmp_path / "typo.xml") is False
    assert classifier.empty()
    assert "typo.xml: no such file" in caplog.text
    for call in (lambda: classifier.detectMultiScale(portrait), classifier.getOriginalWindowSize):
        with pytest.raises(HaarError, match=r"empty: .*typo\.xml: no such file"):
            call()


def test_classifier_runs_soft_and_rotated_models(hard_view, portrait):
    thresholds = (hard_view.cascade.stage_thresholds + 1).cumsum() - 1
    cascade = replace(hard_view.cascade, cumulative=True, stage_thresholds=thresholds)
    soft_view = replace(hard_view, cascade=cascade, scan_params=SOFT_TREE_SCAN_PARAMS)
    for view, image in ((soft_view, portrait), (rotate(hard_view, 90), np.rot90(portrait))):
        classifier = CascadeClassifier(view)
        boxes, counts = classifier.detectMultiScale2(image)
        assert (boxes.dtype, counts.dtype) == (np.int32, np.int32)
        assert np.abs(boxes[0, :2] + boxes[0, 2:] / 2 - 100).max() < 8
        assert classifier.detectMultiScale(np.zeros((50, 50), np.uint8)) == ()


def test_fine_scale_factor_matches_opencv_within_size_limits(classifier, reference, portrait):
    options = {"scaleFactor": 1.001, "minNeighbors": 0, "minSize": (96, 96), "maxSize": (100, 100)}
    expected = reference.detectMultiScale(portrait, **options)
    assert len(expected) > 100
    np.testing.assert_array_equal(classifier.detectMultiScale(portrait, **options), expected)


def test_read_loads_file_node(stock, portrait):
    path, classifier = str(stock("lefteye_2splits")), CascadeClassifier()
    storage = cv2.FileStorage(path, cv2.FILE_STORAGE_READ)
    assert classifier.read(storage.getFirstTopLevelNode()) is True
    expected = cv2.CascadeClassifier(path).detectMultiScale(portrait, minNeighbors=0)
    assert classifier.detectMultiScale(portrait, minNeighbors=0).tolist() == expected.tolist()
    assert classifier.read(storage.getNode("absent")) is False
    assert classifier.empty()


def test_convert_writes_new_layout_and_keeps_foreign_file(stock, tmp_path, caplog):
    old = stock("license_plate_rus_16stages")
    new = tmp_path / "new.xml"
    notes = tmp_path / "notes.xml"
    assert CascadeClassifier.convert(old, new) is True
    storage = cv2.FileStorage(str(new), cv2.FILE_STORAGE_READ)
    assert cv2.CascadeClassifier().read(storage.getFirstTopLevelNode())  # it reads only the new layout
    notes.write_text("mine")
    assert CascadeClassifier.convert(old, notes) is CascadeClassifier.convert(notes, new) is False
    assert notes.read_text() == "mine"
    assert "notes.xml: exists" in caplog.text
