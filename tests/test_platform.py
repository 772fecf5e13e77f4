"""End-to-end commands in subprocesses. `make platforms` runs these on ARM and on Windows too."""

import json
import os
import shutil
import subprocess
import sys
from subprocess import PIPE

import av
import cv2
import numpy as np
import pytest
import toy_data

import haarcli

HAAR_COMMAND = [sys.executable, "-m", "haarcli"]
UNICODE_NAME = "Mačka 猫"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")  # what Windows gives a redirected stream


def run_haar(*arguments, status=0):
    process = subprocess.run([*HAAR_COMMAND, *map(str, arguments)], input=b"", capture_output=True)
    assert process.returncode == status, process.stderr
    assert b"Traceback" not in process.stderr
    return process


def run_detect(*arguments):
    return [
        json.loads(row)["detections"]
        for row in run_haar("detect", *arguments, "--format", "json").stdout.splitlines()
    ]


def is_face_box(box, x_offset=0):
    return abs(box["x"] + box["w"] / 2 + x_offset - 224) < 15 and abs(box["y"] + box["h"] / 2 - 114) < 15


def test_default_model_detects_face(demo_path):
    ((box,),) = run_detect(demo_path, "--draw", f"{UNICODE_NAME}.jpg")
    assert is_face_box(box)
    assert cv2.imdecode(np.fromfile(f"{UNICODE_NAME}.jpg", np.uint8), cv2.IMREAD_COLOR).shape == (512, 512, 3)


def test_video_is_detected_and_drawn(demo_path):
    image, x_offsets = cv2.imread(str(demo_path)), range(60, 80, 4)
    writer = cv2.VideoWriter("in.avi", cv2.CAP_OPENCV_MJPEG, cv2.VideoWriter.fourcc(*"MJPG"), 25, (320, 240))
    for x_offset in x_offsets:
        writer.write(image[:240, x_offset : x_offset + 320].copy())
    writer.release()
    detections = run_detect("in.avi", "--draw", "out.mp4")
    assert all(is_face_box(boxes[0], x_offset) for boxes, x_offset in zip(detections, x_offsets, strict=True))
    with av.open("out.mp4") as video:
        sizes = [(frame.width, frame.height) for frame in video.decode(video=0)]
    assert sizes == [(320, 240)] * len(x_offsets)


@pytest.mark.parametrize(
    "options",
    ["-o m.json --features planes --stages 3", "-o m.xml --stages 8", "-o m.xml --features lbp --stages 8"],
)
def test_trained_model_detects_objects(options, tmp_path):
    size_options = "--size 16x16 --num-pos 800 --num-neg 400"
    run_haar(
        "train",
        "--pos",
        toy_data.write_glyph_dataset(tmp_path) / "photos",
        *options.split(),
        *size_options.split(),
    )
    detector, rng = haarcli.Detector(options.split()[1], min_score=0), np.random.default_rng(9)
    examples = [toy_data.draw_glyph_image(rng) for _ in range(10)]
    relative_errors = [
        np.abs(detector.detect(image).boxes[:1] - box).max(axis=1) / box[2] for image, box in examples
    ]
    assert (np.concatenate(relative_errors) < 0.25).sum() >= 8


def test_outputs_support_inputs_on_two_drives(demo_path, tmp_path):
    """Under Wine, the checkout is on Z: and the temporary directory on C:."""
    shutil.copy(demo_path, demo_path.name)
    run_haar("detect", demo_path, demo_path.name, "--draw", "drawn/", "--labels", "yolo/")
    assert len([*tmp_path.glob("drawn/**/astronaut.jpg"), *tmp_path.glob("yolo/**/astronaut.txt")]) == 4
    run_haar("detect", demo_path, demo_path.name, "--labels", "coco.json")
    document = json.loads((tmp_path / "coco.json").read_bytes())
    root, images = tmp_path / document["info"]["image_root"], document["images"]
    assert [(root / image["file_name"]).samefile(demo_path) for image in images] == [True, False]


def test_redirected_output_is_utf8(demo_path, tmp_path):
    shutil.copy(demo_path, f"{UNICODE_NAME}.jpg")
    (tmp_path / "boxes.csv").write_bytes(run_haar("detect", f"{UNICODE_NAME}.jpg", "--format", "csv").stdout)
    rows = (tmp_path / "boxes.csv").read_text(encoding="utf-8").splitlines()
    assert rows[1].startswith(f"{UNICODE_NAME}.jpg,")
    run_haar("eval", "boxes.csv")
    run_haar("convert", "face", "-o", "named.json", "--label", UNICODE_NAME)
    assert UNICODE_NAME in run_haar("info", "named.json").stdout.decode()


def test_damaged_jpeg_is_reported(demo_path, tmp_path):
    content = demo_path.read_bytes()
    (tmp_path / "damaged.jpg").write_bytes(content[: len(content) // 3] + content[-len(content) // 3 :])
    assert b"damaged.jpg: " in run_haar("detect", "damaged.jpg", status=1).stderr


def test_closed_pipe_exits_silently(demo_path):
    run_haar("detect", demo_path)  # fills the code cache, since compilation is logged
    reader, writer = os.pipe()
    os.close(reader)
    process = subprocess.run([*HAAR_COMMAND, "detect", demo_path], input=b"", stdout=writer, stderr=PIPE)
    os.close(writer)
    assert process.stderr == b""
