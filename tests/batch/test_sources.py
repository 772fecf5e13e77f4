import os
import shutil
import threading
from pathlib import Path
from unittest.mock import Mock

import cv2
import pytest
from clips import make_clip
from PIL import Image, ImageOps

from haarcli import read_frames


def get_source_names(result):
    return [row["source"] for row in result.rows]


def get_boxes(row):
    return sorted([box[key] for key in "xywh"] for box in row["detections"])


@pytest.fixture
def image_tree():
    for name in ("album/b.JPG", "album/Mačka ü/img (1).jpg", "album/a[1].jpg", "album/.hidden.jpg"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy("blank.png", name)
    Path("album/notes.txt").write_text("not an image")
    return ["album/Mačka ü/img (1).jpg", "album/a[1].jpg", "album/b.JPG"]


@pytest.mark.parametrize("outputs", [(), ("--draw", "out.jpg")])
def test_boxes_match_opencv(detect, stock, outputs):
    grey = cv2.cvtColor(cv2.imread("photo.jpg"), cv2.COLOR_BGR2GRAY)
    expected = cv2.CascadeClassifier(str(stock("frontalface_alt"))).detectMultiScale(grey, 1.1, 3)
    (row,) = detect("photo.jpg", *outputs).rows
    assert get_boxes(row) == sorted(expected.tolist())


def test_exif_orientations_yield_identical_boxes(detect):
    upright = Image.open("photo.jpg").crop((0, 0, 400, 300))
    for orientation in range(1, 9):
        upright.getexif()[0x112] = {6: 8, 8: 6}.get(orientation, orientation)  # the inverse
        exif = Image.Exif()
        exif[0x112] = orientation
        ImageOps.exif_transpose(upright).save(f"rotated{orientation}.png", exif=exif)
    rows = detect("rotated*.png").rows
    assert len(get_boxes(rows[0])) == 1
    assert [(row["width"], get_boxes(row)) for row in rows] == [(400, get_boxes(rows[0]))] * 8


def test_directories_and_patterns_expand_to_sorted_files(detect, image_tree):
    assert (
        get_source_names(detect("album"))
        == get_source_names(detect("album/**"))
        == get_source_names(detect("alb*"))
        == image_tree
    )
    assert get_source_names(detect("album/**/*.jpg")) == image_tree[:2]
    assert get_source_names(detect("album/a[1].jpg")) == ["album/a[1].jpg"]


@pytest.mark.parametrize("threads", [1, 2, 8])
def test_results_preserve_input_order(detect, clip, threads):
    sources = ["photo.jpg", "blank.png", clip, "blank.png", "blank.png", "photo.jpg"]
    expected = [row for source in sources for row in detect(source, "--threads", 1).rows]
    assert detect(*sources, "--threads", threads).rows == expected


def test_video_results_have_index_time_and_track_id(detect, clip):
    rows = detect(clip).rows
    assert [(row["frame"], row["time"], row["detections"][0]["id"]) for row in rows] == [
        (n, n / 10, 1) for n in range(8)
    ]
    for row in rows:
        ((x, _, width, _),) = get_boxes(row)
        assert x + width / 2 == pytest.approx(224 - 10 * row["frame"], abs=4)


def test_gif_has_frame_indices_only_if_animated(detect, frames):
    first, *rest = (Image.fromarray(frame[..., ::-1]) for frame in frames[:3])
    first.save("still.gif")
    first.save("moving.gif", save_all=True, append_images=rest, duration=80)
    rows = detect("still.gif", "moving.gif").rows
    assert [(row.get("frame"), len(row["detections"])) for row in rows] == [(None, 1), (0, 1), (1, 1), (2, 1)]


@pytest.mark.parametrize("name", ["photo.jpg", "clip.mp4"])
def test_stdin_matches_file_input(detect, clip, name):
    assert detect("-", input=Path(name).read_bytes()).rows == [
        row | {"source": "-"} for row in detect(name).rows
    ]


def test_directory_files_are_identified_by_content(detect, frames, caplog):
    os.mkdir("in")
    for name in ("b.mpo", "c.jpg_large", "d"):
        shutil.copy("photo.jpg", f"in/{name}")
    os.rename(make_clip("e.mpg", frames[:2], codec="mpeg2video"), "in/e.vob")
    Path("in/notes.txt").write_text("text")
    Path("in/code.ts").write_text("let a = 1")
    Path("in/data.bin").write_bytes(bytes(range(256)) * 99)
    Image.new("L", (9, 9)).save("in/raw.dng", "TIFF", tiffinfo={254: 1})
    assert get_source_names(detect("in", "--blur", "out")) == [
        "in/b.mpo",
        "in/c.jpg_large",
        "in/d",
        "in/e.vob",
        "in/e.vob",
    ]
    assert sorted(os.listdir("out")) == ["b.jpg", "c.jpg", "d.jpg", "e.mp4"]
    assert "in: skipped 4 files" in caplog.text


def test_named_pipe_matches_file_input(detect):
    os.mkfifo("pipe")
    threading.Thread(
        target=Path("pipe").write_bytes, args=[Path("photo.jpg").read_bytes()], daemon=True
    ).start()
    assert get_boxes(detect("pipe").rows[0]) == get_boxes(detect("photo.jpg").rows[0])


def test_unreadable_files_are_reported_and_skipped(detect, clip):
    Path("truncated.jpg").write_bytes(Path("photo.jpg").read_bytes()[:9000])
    Path("truncated.mp4").write_bytes(Path(clip).read_bytes()[:5000])
    Path("page.mp4").write_text("<html>")
    Path("phone").mkdir()
    Path("phone/a.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    Path("empty").mkdir()
    arguments = "truncated.jpg photo.jpg missing.jpg truncated.mp4 page.mp4 phone empty *.tif - blank.png"
    result = detect(*arguments.split(), status=1)
    assert get_source_names(result) == ["photo.jpg", "blank.png"]
    assert result.stderr.splitlines() == [
        "Error: truncated.jpg: is a truncated or damaged JPEG image",
        "Error: missing.jpg: No such file or directory",
        "Error: truncated.mp4: is a truncated or damaged video, or not in a known format",
        "Error: page.mp4: is not an image or a video in a known format",
        "Error: phone/a.HEIC: is a truncated or damaged HEIC image",
        "Error: empty: no images or videos found",
        "Error: *.tif: no images or videos found",
        "Error: -: is empty",
    ]


def test_camera_recording_is_saved_after_disconnection(detect, frames, monkeypatch):
    camera = Mock(
        **{"get.return_value": 0, "read.side_effect": [(True, f) for f in frames] + [(False, None)]}
    )
    open_file = cv2.VideoCapture
    monkeypatch.setattr(
        cv2, "VideoCapture", lambda *args: open_file(*args) if args[1:] else {1: camera}[args[0]]
    )
    result = detect("1", "--draw", "recording.mp4", status=1)
    camera.release.assert_called_once()
    assert result.stderr == "Error: camera 1: stopped sending frames\n"
    assert [(row["frame"], len(row["detections"])) for row in result.rows] == [(n, 1) for n in range(8)]
    assert len(list(read_frames("recording.mp4"))) == 8


def test_existing_file_takes_precedence_over_camera_index(detect, monkeypatch):
    monkeypatch.setattr(cv2, "VideoCapture", Mock(**{"return_value.isOpened.return_value": False}))
    assert detect("0", status=1).stderr == "Error: camera 0: cannot be opened\n"
    shutil.copy("blank.png", "0")
    assert detect("0").rows[0]["width"] == 60


@pytest.mark.parametrize(
    "option",
    [
        "--scale-factor=1",
        "--scale-factor=nan",
        "--min-neighbors=-1",
        "--min-score=nan",
        "--min-size=big",
        "--min-size=90 --max-size=30",
        "--angles=sideways",
        "--threads=0",
        "--draw=",
        "--draw=-",
        "--mask=solid",
        "--crop-size=20",
        "--crop=a --crop-size=0",
        "--crop=a --crop-margin=nan",
        "--labels=a.xml",
        "--within=nothing",
    ],
)
def test_invalid_option_value_is_usage_error(detect, option):
    assert detect("photo.jpg", *option.split(), status=2).rows == []


def test_missing_model_exits_with_status_1(detect):
    assert "missing.xml" in detect("photo.jpg", "-m", "missing.xml", status=1).stderr
