import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

import haarcli
from haarcli.datasets import read_labels


@pytest.fixture(autouse=True)
def dataset(working_directory):
    os.makedirs("set/images/more")
    shutil.copy("photo.jpg", "set/images/more/a.jpg")
    shutil.copy("blank.png", "set/images/b.png")


@pytest.mark.parametrize("angle", [0, 30])
@pytest.mark.parametrize(
    ("output", "source"),
    [("else/where.json", "else/where.json"), ("set/labels", "set"), ("set/images", "set/images")],
)
def test_labels_round_trip_through_reader(detect, output, source, angle):
    rotation = cv2.getRotationMatrix2D((256, 256), angle, 1)
    cv2.imwrite("set/images/more/a.jpg", cv2.warpAffine(cv2.imread("photo.jpg"), rotation, (512, 400)))
    for _ in range(2):
        rows = detect(
            "set/images", "--angles", angle, "--min-size", 80, "--max-size", 130, "--labels", output
        ).rows
    detections = {Path(row["source"]).name: row["detections"] for row in rows}
    images = {image.path.name: image for image in read_labels(source)}
    assert {name: len(image.boxes) for name, image in images.items()} == {"a.jpg": 1, "b.png": 0}
    (box,) = detections["a.jpg"]
    assert images["a.jpg"].boxes[0] == pytest.approx(
        [box[key] for key in ("x", "y", "w", "h", "angle")], abs=0.1
    )
    assert images["a.jpg"].labels == (box["label"],)


def read_classes(source):
    return {
        image.path.name: tuple(dict.fromkeys(image.labels)) for image in read_labels(source, several=True)
    }


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize("options", [[], ["--overwrite"]])
def test_labels_preserve_manual_corrections(detect, options):
    detect("set", "--labels", "a.json")
    Path("a.json").write_text(json.dumps(json.loads(Path("a.json").read_text()) | {"annotations": []}))
    detect("set/images", "--labels", "set/labels")
    Path("set/labels/more/a.txt").write_text("")
    shutil.copy("photo.jpg", "set/images/a.jpeg")
    for output, source in (("a.json", "a.json"), ("set/labels", "set")):
        assert "overwrite" not in detect("set/images", "--labels", output, *options).stderr
        assert read_classes(source) == {"a.jpg": (), "b.png": (), "a.jpeg": ("frontalface_alt",)}


@pytest.mark.parametrize(
    ("names", "manual_index", "expected_index"),
    [
        ({}, 3, 3),
        ({"flat/classes.txt": "cat\nFrontalface_alt"}, 0, 1),
        ({"flat/classes.txt": "cat\r\ndog"}, 1, 2),
        ({"flat/classes.txt": "cat"}, 2, 3),
        ({"flat/classes.txt": "cat", "data.yaml": "names: [cat, dog, frontalface_alt]"}, 0, 2),
        ({"data.yaml": "names: [cat, dog, frontalface_alt]"}, 0, 2),
    ],
)
def test_yolo_writer_reuses_existing_class_indices(detect, names, manual_index, expected_index):
    write_files(names | {"flat/a.txt": (manual_row := f"{manual_index} .5 .5 .2 .2")})
    for name in ("a", "b"):
        shutil.copy("photo.jpg", f"flat/{name}.jpg")
    manual_classes = read_classes("flat")["a.jpg"]
    for _ in range(2):
        detect("flat", "--labels", "flat", "--overwrite")
        assert Path("flat/a.txt").read_text() == manual_row
        assert set(np.loadtxt("flat/b.txt", ndmin=2)[:, 0]) == {expected_index}
        assert read_classes("flat")["a.jpg"] == manual_classes


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({}, "do not name their classes"),
        ({"set/data.yaml": "names: [cat, dog]"}, "no class 'frontalface_alt'"),
    ],
)
def test_yolo_writer_rejects_unknown_class_index(detect, names, message):
    write_files(names | {"set/labels/b.txt": "0 .5 .5 .2 .2\n1 .5 .5 .2 .2"})
    assert message in detect("set/images", "--labels", "set/labels", status=1).stderr
    assert not Path("set/labels/more/a.txt").exists()


def test_yolo_writer_does_not_shadow_sibling_directory(detect):
    write_files({"set/labels/b.txt": "0 .5 .5 .2 .2", "set/classes.txt": "cat"})
    detect("set", "--labels", "set")
    assert read_classes("set") == {"a.jpg": ("frontalface_alt",), "b.png": ("cat",)}


@pytest.mark.parametrize("file_name", ["b.png", "images/b.png", "C:\\me\\images\\b.png"])
def test_coco_writer_appends_to_manual_file(detect, file_name):
    manual = {
        "images": [{"id": 7, "file_name": file_name}],
        "annotations": [{"id": 4, "image_id": 7, "category_id": 5, "bbox": [1, 2, 30, 40], "note": "x"}],
        "categories": [{"id": 5, "name": "cat"}, {"id": 9, "name": "frontalface_alt"}],
    }
    Path("set/a.json").write_text(json.dumps(manual))
    for _ in range(2):
        detect("set/images", "--labels", "set/a.json", "--overwrite")
        document = json.loads(Path("set/a.json").read_text())
        assert {key: document[key][: len(items)] for key, items in manual.items()} == manual
        added = document["annotations"][1]
        assert (added["id"], added["image_id"], added["category_id"]) == (5, 8, 9)
        assert len(document["images"]) == 2
        assert read_classes("set/a.json") == {"b.png": ("cat",), "a.jpg": ("frontalface_alt",)}


@pytest.mark.parametrize("text", ['{"shapes": []}', '{"images": [{"id": 1, "file_name": "a.jpg"},]}', "[{}]"])
def test_coco_writer_rejects_other_json(detect, text):
    Path("a.json").write_text(text)
    stderr = detect("set", "--labels", "a.json", "--overwrite", status=1).stderr
    assert "is not valid COCO" in stderr
    assert "overwrite" not in stderr
    assert Path("a.json").read_text() == text


def test_coco_file_names_match_cvat_task(detect, clip):
    for source, expected in (("set/images", ["b.png", "more/a.jpg"]), (clip, ["frame_000000.png"])):
        detect(source, "--labels", "a.json")
        names = sorted(image["file_name"] for image in json.loads(Path("a.json").read_text())["images"])
        assert names[: len(expected)] == expected


@pytest.mark.parametrize("angle", [0, 30])
def test_yolo_writer_limits_out_of_bounds_box(angle):
    cv2.imwrite("close.png", np.zeros((100, 100), np.uint8))
    detections = haarcli.Detector().detect("photo.jpg")[:1]
    detections = replace(detections, boxes=np.array([[-10.0, -5, 120, 110]]), angles=np.array([float(angle)]))
    haarcli.write_labels(".", {"close.png": detections})
    points = np.loadtxt("close.txt")[1:].reshape(-1, 2)
    if angle:
        assert np.ptp(points, axis=0).max() == pytest.approx(1, abs=1e-5)
        assert read_labels("close.png")[0].boxes[0, 4] == pytest.approx(angle, abs=0.01)
    else:
        assert points.tolist() == [[0.5, 0.5], [1, 1]]


def test_yolo_writer_keeps_class_indices_across_runs(detect, stock):
    detect("photo.jpg", "--labels", "yolo")
    haarcli.write_labels(
        "yolo", {"set/images/more/a.jpg": haarcli.Detector(stock("eye")).detect("photo.jpg")}
    )
    assert Path("yolo/classes.txt").read_text().split() == ["frontalface_alt", "eye"]
    assert set(np.loadtxt("yolo/a.txt")[:, 0]) == {1}


def test_yolo_writer_rejects_colliding_stems(detect):
    shutil.copy("blank.png", "photo.png")
    assert "would share" in detect("photo.jpg", "photo.png", "--labels", "yolo", status=1).stderr


def test_labels_cover_every_video_frame(detect, clip):
    detect(clip, "--labels", "a.json")
    annotations = json.loads(Path("a.json").read_text())["annotations"]
    assert [(annotation["image_id"], annotation["attributes"]["track_id"]) for annotation in annotations] == [
        (n + 1, 1) for n in range(8)
    ]
    detect(clip, "--labels", "yolo")
    expected = [f"frame_{n:06}.{suffix}" for n in range(8) for suffix in ("png", "txt")]
    assert sorted(os.listdir("yolo/clip.mp4")) == expected
