import csv
import io
import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from clips import make_clip, read_audio_packets

from haarcli import read_frames


def list_files(directory):
    return sorted(str(path.relative_to(directory)) for path in Path(directory).rglob("*") if path.is_file())


def test_json_reports_image_without_detections(detect):
    face, blank = detect("photo.jpg", "blank.png").rows
    assert blank == {"source": "blank.png", "width": 60, "height": 40, "detections": []}
    assert list(face["detections"][0]) == ["x", "y", "w", "h", "angle", "score", "neighbors", "label"]


def test_csv_and_table_match_json(detect):
    arguments = ("photo.jpg", "blank.png", "--min-neighbors", 5)
    (box,) = detect(*arguments).rows[0]["detections"]
    assert list(csv.reader(io.StringIO(detect(*arguments, format="csv").stdout))) == [
        ["source", "frame", *box],
        ["photo.jpg", "", *map(str, box.values())],
        ["blank.png"] + [""] * 9,
    ]
    assert [line.split() for line in detect(*arguments, format="table").stdout.splitlines()] == [
        ["source", *box],
        ["photo.jpg", *map(str, (box | {"score": f"{box['score']:.2f}"}).values())],
        ["blank.png", "nothing", "found"],
    ]


def test_formatters_escape_file_names(detect):
    for name in ('=1+1,"a".png', "\x1b[2J\n.png", "caf\udce9.png", "a\r=b.png"):
        shutil.copy("blank.png", name)
        assert detect(name).rows[0]["source"] == name
        assert all(line.isprintable() for line in detect(name, format="table").stdout.split("\n"))
        assert len(list(csv.reader(io.StringIO(detect(name, format="csv").stdout, newline="")))) == 2
    assert detect('=1+1,"a".png', format="csv").stdout.splitlines()[1].startswith('"./=1+1,""a"".png",')
    assert detect("\x1bc.png", status=1).stderr == "Error: \\x1bc.png: No such file or directory\n"


def test_detections_carry_label_of_each_model(detect, stock):
    labels = [
        box["label"]
        for box in detect("photo.jpg", "-m", stock("eye"), "--draw", "a.png").rows[0]["detections"]
    ]
    assert len(set(labels)) == 2
    assert labels.count("eye") >= 2


def test_draw_blur_and_crop_use_unedited_pixels(detect):
    (row,) = detect("photo.jpg", "--draw", "drawn.png", "--blur", "blurred.png", "--crop", "crops").rows
    x, y, w, h = (row["detections"][0][key] for key in "xywh")
    original, drawn, blurred = map(cv2.imread, ("photo.jpg", "drawn.png", "blurred.png"))
    assert np.array_equal(cv2.imread("crops/photo_1.png"), original[y : y + h, x : x + w])
    assert np.array_equal(
        drawn[y + 4 : y + h - 4, x + 4 : x + w - 4], original[y + 4 : y + h - 4, x + 4 : x + w - 4]
    )
    assert drawn[y - 1 : y + 1, x + w // 2, 1].max() > 150 > drawn[y - 1 : y + 1, x + w // 2, 2].min()
    assert np.abs(np.diff(blurred[y - 9 : y + h + 9, x - 9 : x + w + 9].astype(int), axis=0)).max() < 10
    assert detect("blurred.png").rows[0]["detections"] == []


def test_crop_rotates_face_upright(detect):
    rotation = cv2.getRotationMatrix2D((256, 256), 60, 1)
    cv2.imwrite("rotated.png", cv2.warpAffine(cv2.imread("photo.jpg"), rotation, (512, 512)))
    box = detect("rotated.png", "--angles", "all", "--crop", "crops").rows[0]["detections"][0]
    assert box["angle"] == pytest.approx(60, abs=12)
    cv2.imwrite("padded.png", np.pad(cv2.imread("crops/rotated_1.png"), ((20, 20), (20, 20), (0, 0)), "edge"))
    assert len(detect("padded.png").rows[0]["detections"]) == 1


def test_video_outputs_cover_every_frame(detect, clip):
    detect(clip, "--blur", "blurred.mp4", "--draw", "drawn.gif", "--crop", "crops")
    assert [row["detections"] for row in detect("blurred.mp4").rows] == [[]] * 8
    assert [(frame.size, frame.time) for frame in read_frames("drawn.gif")] == [
        ((320, 240), n / 10) for n in range(8)
    ]
    assert list_files("crops") == [f"clip.mp4/00000{frame}_1.png" for frame in range(8)]


def test_damaged_video_leaves_no_output(detect, frames, clip):
    data = Path(make_clip("a.mp4", frames * 3, options={"movflags": "faststart"})).read_bytes()
    Path("a.mp4").write_bytes(data[: len(data) * 3 // 4].ljust(len(data), b"\0"))
    result = detect("a.mp4", "blank.png", "--blur", "out", status=1)
    assert "a.mp4: is a truncated or damaged video" in result.stderr
    assert len(result.rows) > 2
    assert list_files("out") == ["blank.png"]


def test_colliding_output_names_are_numbered(detect):
    for name in ("in/a/x.jpg", "in/b/x.jpg", "in/b/x.png", "in/b/X.jpg", "in/b/x-2.jpg"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy("photo.jpg", name)
    detect("in/a/x.jpg", "in/b", "--min-neighbors", 5, "--draw", "drawn", "--crop", "crops")
    assert list_files("drawn") == ["a/x.jpg", "b/X.jpg", "b/x-2.jpg", "b/x-3.jpg", "b/x.png"]
    assert list_files("crops") == ["a/x_1.png", "b/X_1.png", "b/x-2_1.png", "b/x-3_1.png", "b/x-4_1.png"]


@pytest.mark.parametrize(
    "arguments",
    [
        "photo.jpg --blur photo.jpg",
        "photo.jpg --draw .",
        ". --blur .",
        "link.jpg --blur photo.jpg",
        "photo.jpg --blur hard.jpg",
        "photo.jpg --blur new/../photo.jpg",
        "clip.mp4 --blur new/../clip.mp4",
        "photo.jpg photo_1.png --crop .",
    ],
)
def test_outputs_never_overwrite_inputs(detect, working_directory, clip, arguments):
    os.symlink("photo.jpg", "link.jpg")
    os.link("photo.jpg", "hard.jpg")
    shutil.copy("blank.png", "photo_1.png")
    before = {name: Path(name).read_bytes() for name in list_files(working_directory)}
    assert "is also an input" in detect(*arguments.split(), status=1).stderr
    assert {name: Path(name).read_bytes() for name in list_files(working_directory)} == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("photo.jpg blank.png --draw a.jpg", "need a directory"),
        ("photo.jpg --draw a.mp4", "use one of"),
        ("clip.mp4 --draw a.jpg", "use one of"),
        ("photo.jpg --draw a.jgp", "cannot write .jgp"),
        ("photo.jpg --draw out --blur ./out/", "different outputs"),
        ("photo.jpg --draw out --blur out/photo.jpg", "both write"),
        ("photo.jpg --crop blank.png", "is a file"),
    ],
)
def test_invalid_output_is_usage_error(detect, clip, arguments, message):
    assert message in detect(*arguments.split(), status=2).stderr


def test_blur_logs_outputs_and_spans_to_review(detect, frames, caplog):
    detect("photo.jpg", "--blur", "blurred")
    detect("blank.png", "--draw", "drawn")
    assert not caplog.messages
    make_clip("gap.mp4", frames + [frames[0] * 0] * 20 + frames, times=range(0, 3600, 100))
    detect("blank.png", "photo.jpg", "gap.mp4", "--blur", "out")
    assert caplog.messages[1:-1] == ["  out/blank.png", "  out/gap.mp4  0:00.8-0:02.8"]


def test_video_outputs_each_copy_audio(detect, frames):
    make_clip("talk.mp4", frames, sound="aac")
    detect("talk.mp4", "--draw", "a.mkv", "--blur", "b.mp4")
    assert read_audio_packets("a.mkv") == read_audio_packets("b.mp4") == read_audio_packets("talk.mp4")


def test_mask_and_crop_options_are_applied(detect):
    detect(
        "photo.jpg",
        "--blur",
        "a.png",
        "--mask",
        "solid",
        "--crop",
        "c",
        "--crop-size",
        "50x60",
        "--crop-margin",
        1,
    )
    assert not cv2.imread("a.png")[70:160, 180:270].any()
    assert cv2.imread("c/photo_1.png").shape == (60, 50, 3)


def test_csv_includes_video_times_and_track_ids(detect, clip):
    rows = csv.DictReader(io.StringIO(detect(clip, "blank.png", format="csv").stdout))
    assert [(row["time"], row["id"]) for row in rows] == [(str(n / 10), "1") for n in range(8)] + [("", "")]


def test_shell_expanded_pattern_excludes_previous_output(detect):
    first = detect("photo.jpg", "--draw", "drawn.jpg").rows
    assert detect("drawn.jpg", "photo.jpg", "--draw", "drawn.jpg").rows == first
