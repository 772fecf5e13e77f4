import struct

import cv2
import numpy as np
import pytest

from haarcli import HaarError
from haarcli.datasets import read_labels, write_vec
from haarcli.datasets.formats.vec import read_vec

TWO_SAMPLES = b"\0" + struct.pack("<4h", 0, 1, 2, 255) + b"\0" + struct.pack("<4h", 9, 8, 7, 6)
PIXELS = [[[0, 1], [2, 255]], [[9, 8], [7, 6]]]


def pack_header(count, area=4):
    return struct.pack("<iihh", count, area, 0, 0)


def test_writer_produces_expected_bytes(tmp_path):
    write_vec(tmp_path / "a.vec", np.array(PIXELS, np.uint8))
    assert (tmp_path / "a.vec").read_bytes() == pack_header(2)[:8] + b"haar" + TWO_SAMPLES


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (pack_header(2) + TWO_SAMPLES, ""),
        (pack_header(1000) + TWO_SAMPLES, "contains 2 samples, but its header states 1000"),
        (pack_header(1) + TWO_SAMPLES, "contains 2 samples, but its header states 1"),
        (pack_header(3) + TWO_SAMPLES + b"\0\1", "is truncated; using its 2 complete samples"),
    ],
)
def test_sample_count_comes_from_file_size(content, warning, write_file, caplog):
    images = read_labels(write_file("a.VEC", content))
    assert [(image.load().tolist(), image.boxes) for image in images] == [(sample, None) for sample in PIXELS]
    assert [message.partition(": ")[2] for message in caplog.messages] == [warning] * bool(warning)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a .vec"),
        (b"<html><body>Not found</body></html>", "not a .vec"),
        (pack_header(5), "contains no samples"),
        (pack_header(3) + TWO_SAMPLES + b"\0" + b"\xff" * 8, "sample 3: is corrupt"),
    ],
)
def test_reader_rejects_corrupt_file(content, message, write_file):
    with pytest.raises(HaarError, match=message):
        read_vec(write_file("a.vec", content))


@pytest.mark.parametrize("size", [(24, 24), (50, 20), (80, 20), (18, 32)])
def test_reader_checks_size_against_inferred_width(size, demo_image, tmp_path, caplog):
    width, height = size
    corners = np.random.default_rng(0).integers(0, 300, (40, 2))
    crops = [demo_image[y : y + 2 * height, x : x + 2 * width] for x, y in corners]
    samples = np.array([cv2.resize(crop, size, interpolation=cv2.INTER_AREA) for crop in crops])
    write_vec(path := tmp_path / "a.vec", samples)
    assert np.array_equal(read_vec(path, size), samples)
    assert not caplog.messages
    with pytest.raises(HaarError, match=f"look like {width}x{height}, which does not fit the size 30x30"):
        read_vec(path, (30, 30))
    if width == height:
        assert np.array_equal(read_vec(path), samples)
    else:  # 80x20 and 18x32 have the areas of squares
        with pytest.raises(HaarError, match=f"look like {width}x{height}; .* --size"):
            read_vec(path)
        read_vec(path, (height, width))
        assert f"are read as {height}x{width}" in caplog.text


@pytest.mark.parametrize(
    ("name", "shape"),
    [("ball_20x20", (187, 20, 20)), ("chess_24x24", (102, 24, 24)), ("gui_38x38", (40, 38, 38))],
)
def test_reader_parses_third_party_files(name, shape, public_data):
    assert read_vec(public_data / "third-party" / "vec" / f"{name}.vec").shape == shape
