"""`patch_cv2`, on a `cv2` with only the names that OpenCV 5 has."""

import os
import pickle
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

import haarcli
from haarcli.model.io import registry

CONSTANTS = {name: value for name, value in vars(cv2).items() if name.startswith("CASCADE_")}
FACE = "haarcascade_frontalface_default.xml"


@pytest.fixture
def face_file(stock):
    return stock("frontalface_default")


@pytest.fixture
def expected(face_file, portrait):
    return cv2.CascadeClassifier(str(face_file)).detectMultiScale(portrait).tolist()


@pytest.fixture(autouse=True)
def opencv5(expected, tmp_path, monkeypatch):
    for name in ("CascadeClassifier", "groupRectangles", *CONSTANTS):
        monkeypatch.delattr(cv2, name)
    monkeypatch.setattr(cv2, "data", cv2.data)  # only to have it restored
    monkeypatch.setattr(cv2, "__file__", str(tmp_path / "site/cv2/__init__.py"))
    monkeypatch.setattr(cv2.__spec__, "origin", cv2.__file__)
    monkeypatch.setattr(cv2.data, "haarcascades", f"{tmp_path}/site/cv2/data/")
    monkeypatch.setattr(registry.platformdirs, "user_data_path", lambda *_, **__: tmp_path / "data")
    monkeypatch.setattr(registry, "SYSTEM_PREFIXES", (str(tmp_path / "usr"),))
    monkeypatch.delenv("HAAR_MODELS", raising=False)


def install_file(file, directory):
    directory.mkdir(parents=True)
    shutil.copy(file, directory)


def test_patched_cv2_runs_opencv4_code(face_file, portrait, expected):
    install_file(face_file, registry.get_opencv_cascade_directory())
    for _ in range(2):
        haarcli.patch_cv2()
        for path in (cv2.data.haarcascades + FACE, os.path.join(os.path.dirname(cv2.__file__), "data", FACE)):
            assert os.path.isfile(path)
            classifier = cv2.CascadeClassifier(path)
            assert classifier.detectMultiScale(portrait, flags=cv2.CASCADE_SCALE_IMAGE).tolist() == expected
    assert cv2.groupRectangles is haarcli.groupRectangles
    assert len(CONSTANTS) == 4
    assert all(getattr(cv2, name) == getattr(haarcli, name) == value for name, value in CONSTANTS.items())


@pytest.mark.parametrize("directory", ["site/cv2/data", "usr/share/opencv5/haarcascades"])
def test_patch_finds_cascades_in_other_installations(directory, face_file, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "cv2.data")  # as in a distribution's build
    install_file(face_file, tmp_path / directory)
    haarcli.patch_cv2()
    assert Path(cv2.data.haarcascades + FACE) == tmp_path / directory / FACE
    assert Path(cv2.__file__).parent == tmp_path / "site/cv2"


def test_errors_are_cv2_errors_and_picklable(face_file, portrait):
    haarcli.patch_cv2()
    missing = cv2.CascadeClassifier(cv2.data.haarcascades + FACE)
    loaded = cv2.CascadeClassifier(face_file)
    for message, call in {
        "haar models install": lambda: missing.detectMultiScale(portrait),
        "empty": missing.getFeatureType,
        "float32": lambda: loaded.detectMultiScale(portrait.astype(np.float32)),
        "scale factor": lambda: loaded.detectMultiScale2(portrait, 1),
        "integers": lambda: cv2.groupRectangles([(0.5, 0, 1, 1)], 1),
    }.items():
        with pytest.raises(cv2.error, match=message) as caught:
            call()
        assert isinstance(pickle.loads(pickle.dumps(caught.value)), haarcli.HaarError)
