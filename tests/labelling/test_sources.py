"""The sources and outputs of `haar label`."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from clips import make_clip
from label_server import make_box
from PIL import Image

import haarcli
from haarcli.cli.main import main
from haarcli.datasets import read_labels
from haarcli.labelling import video_frames

EXIF_ORIENTATION_TAG = 0x112
COCO_DOCUMENT = {
    "images": [{"id": 7, "file_name": "1.png"}, {"id": 8, "file_name": "2.png"}],
    "categories": [{"id": 3, "name": "ring"}],
    "annotations": [
        {"image_id": 7, "category_id": 3, "bbox": [10, 10, 30, 30], "attributes": {"rotation": 25}},
        {"image_id": 7, "category_id": 3, "bbox": [60, 10, 30, 30], "iscrowd": 1},
    ],
}
COCO_BOXES = [make_box(angle=-25), make_box(60, is_ignored=True)]


def read_served_pixels(client, index):
    return haarcli.read_image(client.http.get(f"/token/api/images/{index}/pixels").data)


@pytest.mark.parametrize("sources", [["photos"], ["photos/old.json", "photos"]])
def test_existing_labels_are_copied_and_not_modified(open_client, sources):
    Path("photos/old.json").write_text(text := json.dumps(COCO_DOCUMENT))
    client = open_client(*sources)
    names = client.request_json("project")["names"]
    assert sorted(names) == [f"{index}.png" for index in range(6)]
    index = names.index("1.png")
    assert client.list_boxes(index) == COCO_BOXES
    assert client.request_json("progress")["images"] == [[index, 2, True], [index + 1, 0, True]]
    client.edit_image(index, add=[make_box(100)])
    saved, _ = read_labels("labels.json")
    assert (saved.boxes[:, 4].tolist(), saved.ignored.tolist()) == ([-25, 0], [[60, 10, 30, 30, 0]])
    assert Path("photos/old.json").read_text() == text


@pytest.mark.parametrize("source", ["photos", "photos/old.json"])
def test_restart_does_not_import_deleted_boxes_again(open_client, source):
    Path("photos/old.json").write_text(json.dumps(COCO_DOCUMENT))
    client = open_client(source, output="photos/new.json")
    index = client.request_json("project")["names"].index("1.png")
    client.edit_image(index, remove=COCO_BOXES, is_complete=False)
    assert open_client(source, output="photos/new.json").list_boxes(index) == []


def test_half_labelled_yolo_directory_leaves_other_images_unlabelled(open_client):
    Path("photos/3.txt").write_text("0 0.5 0.5 0.2 0.4\n")
    assert open_client().request_json("progress")["images"] == [[3, 1, True]]


def test_boxes_without_class_get_default_class(open_client):
    Path("photos/truth.csv").write_text("image,x,y,w,h\n0.png,10,10,30,30\n")
    assert open_client().list_boxes(0) == [make_box(label="object")]


def test_missed_face_is_added_to_detections_and_blurred(open_client, demo_path):
    def run_detection(*flags):
        result = CliRunner().invoke(main, ["detect", "face.jpg", "photos/0.png", *flags])
        assert result.exit_code == 0, result.output

    shutil.copy(demo_path, "face.jpg")
    run_detection("--labels", "faces.json")
    client = open_client("face.jpg", output="faces.json")
    client.edit_image(0, add=[make_box(130, 345, 80, 80, "face")])
    assert len(client.list_boxes(0)) == 2
    run_detection("--boxes", "faces.json", "--blur", "public/")
    difference = haarcli.read_image("public/face.jpg").astype(int) - haarcli.read_image("face.jpg")
    assert np.abs(difference[355:415, 140:200]).mean() > 10 > np.abs(difference[:40]).mean()


def test_labels_file_alone_is_source(client, open_client):
    client.edit_image(4, add=[make_box()])
    assert open_client("labels.json").request_json("project")["names"] == ["4.png"]


def test_awkward_file_name_survives_restart(open_client):
    shutil.copy("photos/0.png", "photos/ #1 50% Mačka.png")
    open_client().edit_image(0, add=[make_box()])
    assert open_client().list_boxes(0) == [make_box()]


def test_exif_rotated_photo_is_served_and_labelled_as_displayed(open_client):
    stored = np.zeros((40, 80, 3), np.uint8)
    stored[:20, :20] = 255
    (exif := Image.Exif())[EXIF_ORIENTATION_TAG] = 6  # displayed a quarter turn clockwise
    Image.fromarray(stored).save("rotated.jpg", exif=exif)
    client = open_client("rotated.jpg")
    served = Image.open(io.BytesIO(client.http.get("/token/api/images/0/pixels").data))
    assert (served.size, served.getexif().get(EXIF_ORIENTATION_TAG)) == ((40, 80), None)
    assert np.array(served)[2:18, 22:38].min() > 200
    client.edit_image(0, add=[make_box(22, 2, 16, 16)])
    (image,) = read_labels("labels.json")
    assert image.stated_size == (40, 80)
    assert image.load()[2:18, 22:38].min() > 200


def test_heic_photo_is_served_as_jpeg(open_client):
    path = Path(__file__).parents[1] / "media" / "rotated.heic"
    client, expected = open_client(shutil.copy(path, ".")), haarcli.read_image(path)
    image, served = client.request_json("images/0"), read_served_pixels(client, 0)
    assert (image["height"], image["width"], 3) == expected.shape == served.shape
    assert np.abs(served.astype(int) - expected).mean() < 8


def test_damaged_or_resized_image_is_reported_alone(client):
    client.edit_image(1, add=[make_box()])
    Path("photos/0.png").write_bytes(Path("photos/0.png").read_bytes()[:200])
    Image.new("RGB", (50, 50)).save("photos/1.png")
    assert "0.png: is a truncated" in client.request_json("images/0/pixels", expected_status=400)["error"]
    assert "resized after labelling" in client.request_json("images/1/pixels", expected_status=400)["error"]
    assert read_served_pixels(client, 2).ndim == 3


@pytest.fixture
def clip_path(true_labels):
    Path("videos").mkdir()
    images = [np.pad(image.load(colour=True)[:64, :160], ((0, 32), (0, 0), (0, 0))) for image in true_labels]
    return make_clip(Path("videos/clip.mp4"), [image for image in images[:3] for _ in range(10)])


@pytest.mark.parametrize("source", ["videos/clip.mp4", "videos"])
def test_video_frames_are_saved_and_reused(open_client, clip_path, source, monkeypatch):
    client = open_client(source)
    assert 3 <= len(client.project.paths) < 30
    assert all(Path(path).parents[2].name == "labels_frames" for path in client.project.paths)
    client.edit_image(1, add=[make_box()])
    assert read_labels("labels.json")[0].load().shape == (96, 160)
    monkeypatch.setattr(video_frames, "sample_distinct_frames", None)
    restarted = open_client(source)
    assert (restarted.project.paths, restarted.list_boxes(1)) == (client.project.paths, [make_box()])


def test_sampling_replaces_no_file(open_client, clip_path):
    edited, deleted, *_ = map(Path, open_client(clip_path).project.paths)
    edited.write_bytes(b"edited")
    deleted.unlink()
    open_client(clip_path)
    assert (edited.read_bytes(), deleted.exists()) == (b"edited", True)


@pytest.mark.parametrize(
    ("model", "expected_path", "expected_class"),
    [
        (None, "labels.model.json", "object"),
        ("new.json", "new.json", "object"),
        ("saved.json", "saved.json", "face"),
        ("face", "labels.model.json", "face"),
    ],
)
def test_model_option_selects_output_and_initial_model(open_client, model, expected_path, expected_class):
    haarcli.save_model(haarcli.load_model("face"), "saved.json")
    client = open_client(model=model)
    status = client.request_json("status")
    assert client.request_json("project")["model_path"] == expected_path
    assert (status["classes"][0]["name"], status["has_model"]) == (expected_class, expected_class == "face")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent", "absent: No such file"),
        ("empty", "empty: contains no images"),
        ("broken.mp4", "broken.mp4: is not an image or a video"),
        ("photos -o labels.txt", "must end in .json"),
        ("photos -o old.json", "old.json: exists, and haar did not write it"),
        ("old.json -o old.json", "old.json: exists, and haar did not write it"),
        ("photos -m labels.json", "both the labels file and the model"),
        ("photos -m old.json", "old.json: "),
        ("photos -m absent.xml", "absent.xml: no such file"),
    ],
)
def test_invalid_arguments_give_one_line(true_labels, arguments, message):
    Path("empty").mkdir()
    Path("broken.mp4").write_text("text")
    Path("old.json").write_text(text := json.dumps(COCO_DOCUMENT))
    result = CliRunner().invoke(main, ["label", "--no-browser", *arguments.split()])
    assert (result.exit_code, result.output.count("\n")) == (1, 1)
    assert message in result.output
    assert Path("old.json").read_text() == text
