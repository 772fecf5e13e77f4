from pathlib import Path

import cv2
import pytest

from haarcli import HaarError
from haarcli.model.io import load_model, registry, resolve_model


@pytest.fixture(autouse=True)
def isolated_search_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HAAR_MODELS", raising=False)
    monkeypatch.setattr(registry, "SYSTEM_PREFIXES", (str(tmp_path / "usr"),))
    monkeypatch.setattr(registry, "get_opencv_cascade_directory", lambda: tmp_path / "stock")
    monkeypatch.setattr(registry, "BUNDLED_DIRECTORY", create_file(tmp_path / "bundled" / "face.json").parent)


def create_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


@pytest.mark.parametrize("name", ["eye", "eye.xml", "haarcascade_eye", "haarcascade_eye.xml"])
def test_resolve_model_accepts_stock_name_variants(name, stock):
    assert resolve_model(name) == stock("eye")
    assert load_model(name).label == "eye"


def test_resolve_model_searches_system_directories(tmp_path):
    path = create_file(tmp_path / "usr/share/opencv4/lbpcascades/lbpcascade_silverware.xml")
    assert resolve_model("lbpcascade_silverware") == resolve_model("silverware") == path


def test_resolve_model_treats_cv2_data_path_as_name(tmp_path):
    path = create_file(tmp_path / "usr/share/opencv4/haarcascades/haarcascade_nose.xml")
    assert resolve_model(cv2.data.haarcascades + "haarcascade_nose.xml") == path


def test_resolve_model_follows_precedence(tmp_path, monkeypatch):
    monkeypatch.setenv("HAAR_MODELS", "custom")
    custom_model = create_file(tmp_path / "custom" / "eye.json")
    (tmp_path / "eye").mkdir()  # such as a directory of crops
    assert resolve_model("eye") == custom_model
    create_file(tmp_path / "eye.xml"), create_file(tmp_path / "face")
    assert resolve_model("eye.xml") == Path("eye.xml")
    assert resolve_model("face") == tmp_path / "bundled" / "face.json"
    assert resolve_model("./face") == Path("face")


@pytest.mark.parametrize("name", ["models/haarcascade_eye.xml", "./eye.xml", "face.json", "face.xml"])
def test_resolve_model_rejects_missing_path(name, tmp_path):
    with pytest.raises(HaarError) as error:
        resolve_model(name)
    assert str(error.value).startswith(f"{tmp_path / name}: no such file")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("frontalfce_alt2", r"cv2.data\. Did you mean frontalface_alt2\?"),
        ("haarcascade_eyes.xml", r"Did you mean haarcascade_eye\?"),
        ("lbpcascade_frontalface", r"cv2.data\. .*opencv-data"),
        ("nose", "haar models install"),
        (".", "is a directory"),
        ("", "name is empty"),
        ("a\0b", "no such file"),
        ("a" * 300, "no such file"),
        ("<?xml version", "given as bytes"),
    ],
)
def test_resolve_model_explains_unknown_name(name, message):
    with pytest.raises(HaarError, match=message):
        resolve_model(name)


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("lbpcascade_cat.XML.gz", "cat"),
        ("cars.v2.yml", "cars.v2"),
        (".xml", "object"),
        ("\udce9.xml", "\ufffd"),
    ],
)
def test_derive_label_strips_prefix_and_suffix(name, label):
    assert registry.derive_label(Path(name)) == label
