"""`haar models`, with pip pointed at a wheel that the test builds."""

import hashlib
from functools import partial
from pathlib import Path

import cv2
import pytest
from click.testing import CliRunner
from wheels import use_local_wheels, write_opencv_wheel

from haarcli.cli.main import main
from haarcli.model.io import registry, resolve_model

FILES = {"nose": b"<nose/>", "tail": b"<tail/>"}


def run_models_command(*arguments):
    return CliRunner().invoke(main, ["models", *arguments])


@pytest.fixture(autouse=True)
def install_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry.platformdirs, "user_data_path", lambda *_, **__: tmp_path / "data")
    monkeypatch.setattr(registry, "SYSTEM_PREFIXES", (str(tmp_path / "usr"),))
    monkeypatch.delenv("HAAR_MODELS", raising=False)
    return registry.get_opencv_cascade_directory()


@pytest.fixture
def wheel_writer(tmp_path, monkeypatch):
    use_local_wheels(tmp_path, monkeypatch)
    monkeypatch.setattr(
        registry,
        "STOCK_SHA256",
        {name: hashlib.sha256(content).hexdigest() for name, content in FILES.items()},
    )
    return partial(write_opencv_wheel, tmp_path)


def test_stock_hashes_match_opencv_files():
    directory = Path(cv2.data.haarcascades)
    hashes = {
        registry.derive_label(path): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in directory.glob("*.xml")
    }
    assert hashes == registry.STOCK_SHA256


def test_install_writes_only_missing_cascades(wheel_writer, install_directory, tmp_path):
    wheel_writer(FILES)
    (tmp_path / "pip.py").write_text("raise SystemExit('this is not pip')")
    assert run_models_command("install").stdout == f"Installed 2 cascades in {install_directory}\n"
    assert {
        registry.derive_label(path): path.read_bytes() for path in install_directory.parent.rglob("*.*")
    } == FILES
    assert resolve_model("nose") == install_directory / "haarcascade_nose.xml"

    resolve_model("nose").write_bytes(b"edited")
    assert "--overwrite" in run_models_command("install").stderr
    assert resolve_model("nose").read_bytes() == b"edited"
    assert run_models_command("install", "--overwrite").stdout.startswith("Installed 1 cascade in")

    next(tmp_path.glob("*.whl")).unlink()
    assert run_models_command("install").stdout == f"The cascades are already in {install_directory}\n"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (FILES | {"tail": b"other"}, "haarcascade_tail.xml has the wrong hash"),
        ({"nose": FILES["nose"]}, "not OpenCV's wheel"),
        (None, "No matching distribution"),
    ],
)
def test_install_writes_nothing_from_invalid_wheel(wheel_writer, install_directory, files, message):
    if files:
        wheel_writer(files)
    result = run_models_command("install")
    assert (result.exit_code, list(install_directory.iterdir())) == (1, [])
    assert message in result.stderr


def test_listed_names_resolve_to_their_files(tmp_path, monkeypatch):
    monkeypatch.setenv("HAAR_MODELS", "custom")
    system_file = "usr/share/opencv5/lbpcascades/lbpcascade_eye.xml"
    for file in (
        "custom/eye.json",
        "custom/face.xml",
        "custom/haarcascade_smile.xml",
        "custom/notes.txt",
        system_file,
    ):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    listed = dict(line.split(maxsplit=1) for line in run_models_command().stdout.splitlines())
    assert all(str(resolve_model(name)) == path for name, path in listed.items())
    assert set(listed) >= {"face", "face.xml", "eye", "haarcascade_eye", "lbpcascade_eye", "upperbody"}
    assert not {"haarcascade_smile", "notes"} & set(listed)
