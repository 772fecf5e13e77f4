"""The frames that `haar detect VIDEO --labels` saves."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from clips import make_clip

from haarcli import read_frames
from haarcli.datasets import read_labels


@pytest.mark.parametrize("output", ["out/set.json", "out/set", "."])
@pytest.mark.parametrize("video_count", [1, 2])
def test_labels_load_with_their_frames(detect, clip, output, video_count):
    os.remove("photo.jpg")
    os.remove("blank.png")
    videos = [clip, shutil.copy(clip, "other.mp4")][:video_count]
    for _ in range(2):
        detect(*videos, "--every", 4, "--labels", output)
    images, expected = read_labels(output), list(read_frames(clip))[::4] * video_count
    for image, frame in zip(images, expected, strict=True):
        assert np.array_equal(image.load(colour=True), frame.pixels)
        assert image.boxes[0, 0] == pytest.approx(177 - 10 * frame.index, abs=8)


def test_second_run_does_not_search_saved_frames(detect, clip):
    first, second = (detect(".", "--every", 4, "--labels", "set.json").rows for _ in range(2))
    assert first == second
    assert len(read_labels("set.json")) == 4


@pytest.mark.parametrize("output", ["set.json", "set"])
def test_frame_with_manual_labels_is_not_replaced(detect, clip, frames, output):
    detect(clip, "--every", 8, "--labels", output)
    if output == "set":
        Path("set/clip.mp4/frame_000000.txt").write_text("")
    else:
        Path(output).write_text(json.dumps(json.loads(Path(output).read_text()) | {"annotations": []}))
    original = read_labels(output)[0].load()
    make_clip(clip, frames[::-1])
    detect(clip, "--every", 4, "--labels", output, "--overwrite")
    manual, added = read_labels(output)
    assert np.array_equal(manual.load(), original)
    assert (len(manual.boxes), len(added.boxes)) == (0, 1)


def test_foreign_file_is_not_replaced(detect, clip):
    os.makedirs("set_frames/clip.mp4")
    path = shutil.copy("blank.png", "set_frames/clip.mp4/frame_000003.png")
    assert f"{path}: exists" in detect(clip, "--labels", "set.json", status=1).stderr
    assert Path(path).read_bytes() == Path("blank.png").read_bytes()


def test_unmasked_frames_are_not_saved_among_blurred_outputs(detect, clip):
    result = detect(clip, "--blur", "public/", "--labels", "public/set.json", status=2)
    assert "unmasked frames" in result.stderr


def test_terminated_run_writes_labels_of_saved_frames(detect_command, clip):
    with subprocess.Popen(
        [*detect_command, *[clip] * 500, "--labels", "set.json"], stdout=subprocess.PIPE
    ) as process:
        assert process.stdout.readline() and process.stdout.readline()
        process.terminate()
        process.communicate(timeout=60)
    assert len(read_labels("set.json")[0].boxes) == 1
