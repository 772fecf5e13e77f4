from pathlib import Path

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from haarcli.cli.main import main
from haarcli.datasets import read_labels
from haarcli.datasets.formats.vec import read_vec

NO_DISTORTION = "--max-x-angle 0 --max-y-angle 0 --max-z-angle 0 --max-brightness 0"


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch, demo_image):
    """A 2:1 sign, 200 on the left and 100 on the right, with a hole. Backgrounds are uniformly 20."""
    monkeypatch.chdir(tmp_path)
    sign = np.full((100, 180, 4), (0, 255, 0, 0), np.uint8)
    sign[10:90, 10:90], sign[10:90, 90:170] = (200, 200, 200, 255), (100, 100, 100, 255)
    sign[30:70, 30:70] = (0, 255, 0, 0)
    cv2.imwrite("sign.png", sign)
    cv2.imwrite("sign16.png", sign.astype(np.uint16) * 257)
    cv2.imwrite("green.png", sign[..., :3])
    cv2.imwrite("astronaut.png", demo_image)
    Path("bg").mkdir()
    for name, shape in (("a", (300, 400)), ("b", (200, 150)), ("c", (10, 10))):
        cv2.imwrite(f"bg/{name}.png", np.full(shape, 20, np.uint8))


def run_samples_command(arguments, exit_code=0):
    result = CliRunner().invoke(main, ["samples", *arguments.split()], catch_exceptions=False)
    assert result.exit_code == exit_code, result.stderr
    return result.stderr


def create_expected_sample(left=200, right=100):
    expected = np.full((20, 40), left)
    expected[:, 20:], expected[5:15, 5:15] = right, 20
    return expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("sign.png", create_expected_sample()),
        ("sign16.png", create_expected_sample()),
        ("green.png --bg-color 00ff00", create_expected_sample()),
        ("sign.png --invert 1", create_expected_sample(55, 155)),
    ],
)
def test_undistorted_sample_equals_cutout(source, expected):
    run_samples_command(f"--cutout {source} --bg bg --size 40x20 --num 4 {NO_DISTORTION} -o a.vec")
    assert np.array_equal(read_vec("a.vec", (40, 20)), [expected] * 4)


def test_brightness_jitter_affects_only_object():
    run_samples_command(
        f"--cutout sign.png --bg bg --size 40x20 --num 100 {NO_DISTORTION} --max-brightness 30 -o a.vec"
    )
    samples = read_vec("a.vec", (40, 20))
    assert set(samples[:, 10, 10]) == {20}
    assert 70 <= samples[:, 10, 30].min() < 75 and 125 < samples[:, 10, 30].max() <= 130


def test_rotated_cutout_is_unclipped_and_within_max_angle():
    run_samples_command(
        f"--cutout sign.png --bg bg --size 160x80 --num 50 {NO_DISTORTION} --max-z-angle 30 -o a.vec"
    )
    angles = []
    for sample in read_vec("a.vec", (160, 80)):
        _, sides, _ = cv2.minAreaRect(cv2.findNonZero((sample > 60).astype(np.uint8)))
        assert max(sides) / min(sides) == pytest.approx(2, abs=0.1)
        assert (sample > 60).sum() == pytest.approx(7 / 8 * sides[0] * sides[1], rel=0.05)
        dy, dx = np.argwhere(abs(sample - 100.0) < 2).mean(axis=0) - (39.5, 79.5)
        angles.append(np.degrees(np.arctan2(dy, dx)))
    assert -32 < min(angles) < -22 and 22 < max(angles) < 32


def test_output_depends_on_seed_and_not_on_thread_count():
    inputs = "--cutout sign.png --cutout astronaut.png --bg bg --bg astronaut.png"
    for name, options in {"a": "--threads 1", "b": "--threads 3", "c": "--seed 1"}.items():
        run_samples_command(f"{inputs} --num 30 {options} -o {name}.vec")
    single_threaded, multi_threaded, reseeded = (Path(f"{name}.vec").read_bytes() for name in "abc")
    assert single_threaded == multi_threaded != reseeded


def test_synthetic_ground_truth_boxes_are_tight(caplog):
    Path("bg/damaged.png").write_text("no image")
    run_samples_command("--cutout sign.png --bg bg --scenes --num 12 --max-brightness 0 -o scenes")
    assert caplog.messages[:2] == [
        "bg/c.png: is smaller than 34x17; skipped",
        "bg/damaged.png: is not an image in a known format; skipped",
    ]
    images = read_labels("scenes")
    assert len(images) == 12
    for image in images:
        ((x, y, w, h, _),) = image.boxes
        left, top, width, height = cv2.boundingRect((image.load() > 45).astype(np.uint8))
        assert (left + width / 2, top + height / 2) == pytest.approx((x + w / 2, y + h / 2), abs=1)
        assert min(w - width, h - height) == pytest.approx(0, abs=2)
        assert 34 <= w <= 0.7 * image.load().shape[1]


def test_labelled_boxes_are_cropped_upright(demo_image):
    Path("t.csv").write_text(
        "image,x,y,w,h,angle\nastronaut.png,170,60,96,48,0\nastronaut.png,100,100,48,24,90\n"
    )
    run_samples_command("t.csv --size 48x24 -o a.vec")
    upright, rotated = read_vec("a.vec", (48, 24))
    assert np.array_equal(
        upright, cv2.resize(demo_image[60:108, 170:266], (48, 24), interpolation=cv2.INTER_AREA)
    )
    assert np.array_equal(rotated, np.rot90(demo_image[88:136, 112:136], -1))
    run_samples_command("t.csv --num 1 -o b.vec")
    assert len(read_vec("b.vec", (34, 17))) == 1


def test_vec_converts_to_directory_and_montage():
    run_samples_command("--cutout astronaut.png --num 5 -o a.vec")
    Path("crops").mkdir()
    run_samples_command("a.vec -o crops")
    run_samples_command("crops -o b.vec")
    assert Path("a.vec").read_bytes() == Path("b.vec").read_bytes()
    assert sorted(path.name for path in Path("crops").iterdir()) == [
        f"000{number}.png" for number in range(1, 6)
    ]
    run_samples_command("a.vec -o montage.png")
    montage = cv2.imread("montage.png", cv2.IMREAD_GRAYSCALE)
    assert montage.shape == (102, 152)
    assert np.array_equal(montage[52:100:2, 52:100:2], read_vec("a.vec")[4])


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        ("-o a.vec", 2, "either LABELS or --cutout"),
        ("sign.png --bg bg -o a.vec", 2, "--bg works only with --cutout"),
        ("--cutout sign.png --scenes -o out", 2, "needs --bg"),
        ("--cutout sign.png --bg-color green -o a.vec", 2, "neither a grey level"),
        ("--cutout sign.png -o sign.png", 1, "is also an input"),
        ("bg -o bg/a.png", 1, "is also an input"),
        ("--cutout sign.png --num 1 -o bg", 1, "is not a sample as haar wrote it"),
        ("--cutout bg/a.png --bg-color 0 -o a.vec", 1, "a.png: is empty after its background"),
        ("--cutout sign.png --num 900000 -o a.vec", 1, "over the limit"),
        ("--cutout sign.png --size 0x5 -o a.vec", 1, "sides must be"),
        ("--cutout sign.png --max-x-angle nan -o a.vec", 1, "max_x_angle must be"),
        ("--cutout sign.png --bg bg/c.png --scenes -o out", 1, "no other background"),
    ],
)
def test_failed_command_leaves_files_unchanged(arguments, exit_code, message, tmp_path):
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    assert message in run_samples_command(arguments, exit_code)
    assert before == {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
