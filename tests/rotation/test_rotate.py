import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from haarcli import Detector, HaarError, load_model, rotate, save_model
from haarcli.cli.rotate import command

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.fixture(scope="module")
def upright_cascade(random_cascade_factory):
    return random_cascade_factory(15, 22)


@pytest.fixture(scope="module")
def stock_model(stock):
    return load_model(stock("frontalface_alt"))


@pytest.mark.parametrize(
    ("requested", "angle"),
    [(190, -170), (-180, 180), (735, 15), (np.int64(7), 7), (89.97, 90), (26.6, 26.565051), (26.5, 26.5)],
)
def test_rotate_wraps_and_snaps_angle(upright_cascade, requested, angle):
    assert rotate(upright_cascade, requested).view.angle == pytest.approx(angle)


@pytest.mark.parametrize("angle", [0, 360, -720, -1e-20, 0.01])
def test_rotate_by_zero_adds_no_rotation(upright_cascade, angle):
    assert rotate(upright_cascade, angle).view.rotation is None


def test_rotate_composes_without_accumulating_error(upright_cascade, mask_renderer):
    once = rotate(upright_cascade, 10)
    assert np.array_equal(mask_renderer(rotate(once, 25)), mask_renderer(rotate(upright_cascade, 35)))
    assert rotate(once, -10).view.rotation is None


def test_mirror_negates_existing_angle(upright_cascade, mask_renderer):
    mirrored = rotate(rotate(upright_cascade, 10), 3, mirror=True)
    assert np.array_equal(mask_renderer(mirrored), mask_renderer(rotate(upright_cascade, -7, mirror=True)))


@pytest.mark.parametrize("angle", [float("nan"), float("inf"), "30", None])
def test_rotate_rejects_invalid_angle(upright_cascade, angle):
    with pytest.raises(HaarError, match="the angle must be a number"):
        rotate(upright_cascade, angle)


def test_rotate_rejects_invalid_pair(upright_cascade):
    with pytest.raises(HaarError, match="pair must be 'nearest' or '0/45'"):
        rotate(upright_cascade, 5, pair="45")


def test_rotate_rejects_input_as_output(upright_cascade, tmp_path):
    path = tmp_path / "model.json"
    save_model(upright_cascade, path)
    with pytest.raises(HaarError, match="is also an input"):
        rotate(path, 10, output=path)
    assert load_model(path).view.rotation is None


def test_rotate_rejects_xml_output_for_oblique_angle(stock_model, tmp_path):
    with pytest.raises(HaarError, match=r"write a \.json model"):
        rotate(stock_model, 30, output=tmp_path / "turned.xml")
    assert not list(tmp_path.iterdir())


def test_rotate_command_matches_library(upright_cascade, mask_renderer, tmp_path):
    source, output = tmp_path / "in.json", tmp_path / "out.json"
    save_model(upright_cascade, source)
    arguments = [str(source), "--angle", "-20", "--mirror", "--pair", "0/45", "-o", str(output)]
    assert CliRunner().invoke(command, arguments).exit_code == 0
    assert np.array_equal(
        mask_renderer(load_model(output)),
        mask_renderer(rotate(upright_cascade, -20, mirror=True, pair="0/45")),
    )


def test_rotate_command_requires_angle_or_mirror(tmp_path):
    result = CliRunner().invoke(command, ["-o", str(tmp_path / "out.json")])
    assert result.exit_code == 2
    assert "give --angle, --mirror or both" in result.stderr


@pytest.mark.parametrize("angle", [10, 26.565, 45, 90, 125, -100, -153.435])
def test_rotated_model_detects_rotated_face(stock_model, demo_image, angle):
    face = demo_image[13:213, 124:324]
    rotated = cv2.warpAffine(face, cv2.getRotationMatrix2D((99.5, 99.5), angle, 1), (200, 200))
    detections = Detector(rotate(stock_model, angle), min_size=(50, 50)).detect(rotated)
    assert len(detections) == 1
    x, y, w, h = detections.boxes[0]
    assert (x + w / 2, y + h / 2, w) == pytest.approx((100, 100, 97), abs=8)
    assert detections.angles[0] == pytest.approx(angle, abs=0.001)


def test_opencv_runs_right_angle_rotation(stock_model, demo_image, tmp_path):
    rotate(stock_model, 90, output=tmp_path / "turned.xml")
    classifier = cv2.CascadeClassifier(str(tmp_path / "turned.xml"))
    [box] = classifier.detectMultiScale(np.rot90(demo_image[13:213, 124:324]).copy(), minSize=(50, 50))
    assert box.tolist() == pytest.approx([52, 52, 97, 97], abs=8)


def run_script(name, *arguments):
    command = [sys.executable, SCRIPTS / name, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, encoding="utf-8").stdout


def test_rotation_errors_are_below_published_errors(public_data, tmp_path):
    table = run_script("rotation_error.py", "--data", public_data, "-o", tmp_path, "--step", 21)
    rows = [line.split("|")[1:-1] for line in table.splitlines() if "| Enlarged |" in line]
    assert len(rows) == 4
    for pair, _, _, *figures in rows:
        first, last, worst, _, paper = (np.array(cell.strip(" °").split("/"), float) for cell in figures)
        assert (worst < paper).all()
        assert "45" in pair or last[0] < first[0]


def test_recall_script_rotates_labels_and_resumes(stock, demo_image, tmp_path):
    cv2.imwrite(str(tmp_path / "face.png"), demo_image[:220, 130:400])
    (tmp_path / "truth.csv").write_text("image,x,y,w,h,angle\nface.png,47,66,95,95,0\n")
    arguments = [tmp_path / "truth.csv", "-m", stock("frontalface_alt"), "-o", tmp_path, "--angles", 110]
    first = run_script("rotation_recall.py", *arguments)
    assert "| 110 | 100.0 (100.0) |" in first
    cv2.imwrite(str(tmp_path / "face.png"), np.zeros((220, 270), np.uint8))
    assert run_script("rotation_recall.py", *arguments) == first
