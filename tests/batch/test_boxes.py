"""`haar detect --boxes`."""

import json
import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from clips import make_clip

from haarcli import read_frames, read_image
from haarcli.cli.main import main


def run_detect(command_line, status=0):
    result = CliRunner().invoke(main, ["detect", *command_line.split()], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def write_coco(*annotations, **image_fields):
    document = {
        "images": [{"id": 1, "file_name": "white.png", "width": 200, "height": 100} | image_fields],
        "annotations": [{"image_id": 1, "category_id": 1} | annotation for annotation in annotations],
        "categories": [{"id": 1, "name": "plate"}],
    }
    Path("boxes.json").write_text(json.dumps(document))


@pytest.fixture(autouse=True)
def white_image(working_directory):
    cv2.imwrite("white.png", np.full((100, 200, 3), 255, np.uint8))
    write_coco({"bbox": [20, 40, 60, 20]})


def test_boxes_are_printed_drawn_cropped_and_masked():
    options = "--blur out.png --mask solid --draw drawn.png --crop crops --format csv"
    result = run_detect(f"{os.path.abspath('white.png')} --boxes boxes.json {options}")
    assert result.stdout.splitlines()[1].endswith("white.png,,20,40,60,20,0.0,1.0,0,plate")
    masked = read_image("out.png")
    assert not masked[40:60, 20:80].any() and masked[:, 100:].all()
    assert read_image("drawn.png")[40, 50, 0] < 128
    assert read_image("crops/white_1.png").shape == (20, 60, 3)


def test_rotated_box_without_class_is_masked():
    Path("boxes.csv").write_text("image,x,y,w,h,angle\nwhite.png,70,45,60,10,450")
    result = run_detect("white.png --boxes boxes.csv --blur out.png --mask solid --format counts")
    assert result.stdout == "source,object\nwhite.png,1\n"
    masked = read_image("out.png")
    assert not masked[20:80, 95:105].any() and masked[:, :85].all()


def test_ignored_and_overhanging_regions_are_masked_but_not_cropped():
    write_coco(
        {"bbox": [10, 10, 20, 20]},
        {"bbox": [10, 70, 20, 20]},
        {"bbox": [90, 40, 20, 20], "iscrowd": 1},
        {"bbox": [190, 40, 40, 20]},
        {"bbox": [900, 900, 20, 20]},
    )
    run_detect("white.png --boxes boxes.json --blur out.png --mask solid --crop crops")
    masked = read_image("out.png")
    assert not masked[40:60, 90:110].any() and not masked[40:60, 190:].any()
    assert len(os.listdir("crops")) == 2


def test_face_is_masked_as_ellipse_and_crowd_of_faces_as_rectangle():
    write_coco({"bbox": [30, 30, 40, 50]}, {"bbox": [130, 30, 40, 50], "iscrowd": 1})
    Path("boxes.json").write_text(Path("boxes.json").read_text().replace("plate", "Face"))
    run_detect("white.png --boxes boxes.json --blur out.png --mask solid")
    masked = read_image("out.png")
    assert not masked[30:80, 30:70].any() and masked[19, 21].all() and not masked[19, 121].any()


def test_unlisted_image_is_drawn_but_not_blurred(caplog):
    result = run_detect("white.png photo.jpg --boxes boxes.json --blur out", status=1)
    assert "photo.jpg: is not listed in boxes.json" in result.stderr
    assert os.listdir("out") == ["white.png"]
    run_detect("white.png photo.jpg --boxes boxes.json --draw drawn")
    assert "does not list 1 file, such as photo.jpg" in caplog.text
    assert len(os.listdir("drawn")) == 2


def test_incomplete_or_empty_labels_are_reported(caplog):
    write_coco(partial=True)
    run_detect("white.png --boxes boxes.json --blur out.png")
    assert "marks 1 file as incomplete" in caplog.text and "before publishing" in caplog.text
    assert "--min-score" not in caplog.text


def test_resized_image_is_not_blurred():
    write_coco({"bbox": [1, 1, 9, 9]}, width=100, height=50)
    result = run_detect("white.png --boxes boxes.json --blur out.png", status=1)
    assert "white.png: is 200x100, but boxes.json" in result.stderr
    assert not os.path.exists("out.png")


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("boxes.json --model face", 2, "--model cannot be used with --boxes"),
        ("boxes.json --min-score 0", 2, "--min-score cannot"),
        ("boxes.json --within face", 2, "--within cannot"),
        ("boxes.json --labels copy.json", 2, "--labels cannot"),
        ("boxes.json --blur out --review boxes.json --overwrite", 1, "is also an input"),
        ("absent.json", 1, "absent.json: No such file"),
        ("blank.png", 1, "blank.png: has no boxes"),
    ],
)
def test_bad_usage_is_rejected(options, status, message):
    assert message in run_detect(f"white.png --boxes {options}", status).stderr


@pytest.mark.parametrize("labels", ["set.json", "set"])
def test_video_is_masked_from_saved_frames(detect, clip, frames, labels):
    os.mkdir("more")
    make_clip("more/clip.mp4", frames[::-1])
    detect(clip, "more/clip.mp4", "--labels", labels)
    run_detect(f"{clip} more/clip.mp4 --boxes {labels} --blur out --mask solid")
    for path, step, start in (("out/clip.mp4", -10, 224), ("out/more/clip.mp4", 10, 154)):
        masked = list(read_frames(path))
        assert len(masked) == 8
        assert all(frame.pixels[114, start + step * frame.index].max() < 20 for frame in masked)


def test_video_with_unlisted_frames_is_not_blurred(detect, clip):
    detect(clip, "--every", 2, "--labels", "set.json")
    result = run_detect(f"{clip} --boxes set.json --blur out.mp4", status=1)
    assert "clip.mp4: frame 1 is not listed in set.json" in result.stderr
    assert not os.path.exists("out.mp4")
    assert run_detect(f"{clip} --boxes set.json --every 2 --format counts").stdout.endswith("clip.mp4,1\n")


def test_other_video_of_same_name_is_not_blurred(detect, clip, frames):
    detect(clip, "--labels", "set.json")
    os.mkdir("more")
    make_clip("more/clip.mp4", frames[::-1])
    result = run_detect("more/clip.mp4 --boxes set.json --blur out.mp4", status=1)
    assert "are the labels for another video?" in result.stderr
    shutil.copy(clip, "more/clip.mp4")
    run_detect("more/clip.mp4 --boxes set.json --blur out.mp4")
