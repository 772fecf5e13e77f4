"""Edits, and the COCO file that stores them."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from label_server import make_box

from haarcli import HaarError
from haarcli.datasets import read_labels
from haarcli.labelling import label_file


def test_file_lists_only_touched_images_with_their_flags(client):
    client.edit_image(0, add=[make_box()], reject=[make_box(70, 20)])
    client.edit_image(2, is_complete=True)
    partial, complete = read_labels("labels.json")
    assert (partial.path.name, partial.is_partial, partial.labels) == ("0.png", True, ("ring",))
    assert partial.boxes.tolist() == [[10, 10, 30, 30, 0]]
    assert partial.rejected.tolist() == [[70, 20, 30, 30, 0]]
    assert (complete.path.name, complete.is_partial, complete.labels) == ("2.png", False, ())
    assert client.request_json("progress")["images"] == [[0, 1, False], [2, 0, True]]


def test_pycocotools_reads_file(client):
    coco_module = pytest.importorskip("pycocotools.coco")
    client.edit_image(0, add=[make_box(), make_box(60, label="", is_ignored=True)])
    client.edit_image(1, add=[make_box(label="flag")])
    client.edit_image(0, add=[make_box(100)])
    coco = coco_module.COCO("labels.json")
    assert sorted(image["file_name"] for image in coco.imgs.values()) == ["0.png", "1.png"]
    rows = [(coco.cats[item["category_id"]]["name"], item["iscrowd"]) for item in coco.anns.values()]
    assert sorted(rows) == [("", 1), ("flag", 0), ("ring", 0), ("ring", 0)]


def test_restart_restores_everything(client, open_client):
    client.request_json("classes", {"new_name": "unused"})
    boxes = [
        make_box(10.25, angle=-33.35),
        make_box(60, label="Mačka"),
        make_box(90, label="", is_ignored=True),
    ]
    client.edit_image(1, add=boxes, reject=[make_box(120)], is_complete=True)
    restarted = open_client()
    image = restarted.request_json("images/1")
    assert (image["boxes"], image["rejected_count"], image["is_complete"]) == (boxes, 1, True)
    assert [item["name"] for item in restarted.request_json("status")["classes"]] == [
        "unused",
        "ring",
        "Mačka",
    ]


@pytest.mark.parametrize(
    "edit",
    [
        {"add": [make_box(60), make_box()]},
        {"remove": [make_box()], "add": [make_box(12)]},
        {"reject": [make_box(60, angle=20)]},
        {"is_complete": True},
    ],
)
def test_inverse_undoes_edit(client, edit):
    client.edit_image(0, add=[make_box()])
    before = client.request_json("images/0") | {"revision": 0}
    reply = client.edit_image(0, **edit)
    assert reply["image"] | {"revision": 0} != before
    assert client.edit_image(0, **reply["inverse"])["image"] | {"revision": 0} == before


def test_undoing_only_edit_unlists_image_even_with_file_among_images(open_client):
    client = open_client(output="photos/labels.json")
    client.edit_image(0, **client.edit_image(0, add=[make_box()])["inverse"])
    assert json.loads(Path("photos/labels.json").read_text())["images"] == []
    assert len(open_client(output="photos/labels.json").project.paths) == 6


def test_edit_of_changed_box_is_conflict(client):
    client.edit_image(0, add=[make_box()])
    client.edit_image(0, remove=[make_box()], add=[make_box(20)])
    assert "another tab" in client.edit_image(0, 409, remove=[make_box()], add=[make_box(30)])["error"]
    assert client.list_boxes(0) == [make_box(20)]


def test_concurrent_projects_on_one_file_lose_no_box(open_client):
    clients = [open_client(), open_client()]

    def add_boxes(index):
        for x in range(20):
            clients[index].edit_image(0, add=[make_box(x, index, label=f"class {index}")])

    with ThreadPoolExecutor() as executor:
        list(executor.map(add_boxes, range(2)))
    assert len(read_labels("labels.json", several=True)[0].boxes) == 40
    assert [len(client.list_boxes(0)) for client in clients] == [40, 40]


def test_project_keeps_labels_of_images_that_it_does_not_list(open_client):
    first, second = open_client("photos/0.png"), open_client("photos/1.png")
    first.edit_image(0, add=[make_box()])
    second.edit_image(0, add=[make_box()])
    assert [image.path.name for image in read_labels("labels.json")] == ["0.png", "1.png"]


def test_failed_write_changes_nothing(client, monkeypatch):
    def refuse_write(path, content):
        raise HaarError(f"{path}: No space left on device")

    client.edit_image(0, add=[make_box()])
    monkeypatch.setattr(label_file, "write_atomically", refuse_write)
    assert "labels.json: No space" in client.edit_image(0, 400, add=[make_box(60)])["error"]
    assert client.list_boxes(0) == [make_box()]


def test_damaged_file_is_reported_and_kept(client):
    client.edit_image(0, add=[make_box()])
    damaged = Path("labels.json").read_text()[:-10]
    Path("labels.json").write_text(damaged)
    assert "labels.json" in client.edit_image(1, 400, add=[make_box()])["error"]
    assert Path("labels.json").read_text() == damaged


def test_labels_move_with_their_images(client, open_client):
    client.edit_image(0, add=[make_box()])
    shutil.copytree("photos", "moved/photos")
    shutil.move("labels.json", "moved")
    moved = open_client("moved/photos", output="moved/labels.json")
    assert (len(moved.project.paths), moved.list_boxes(0)) == (6, [make_box()])


def test_classes_are_renamed_and_removed(client):
    client.edit_image(0, add=[make_box(), make_box(60, label="RING"), make_box(90, label="flag")])
    client.request_json("classes", {"old_name": "ring", "new_name": " tyre "})
    assert read_labels("labels.json", several=True)[0].labels == ("tyre", "tyre", "flag")
    assert "exists" in client.request_json("classes", {"old_name": "tyre", "new_name": "Flag"}, 400)["error"]
    assert "has boxes" in client.request_json("classes", {"old_name": "flag"}, 400)["error"]
    client.edit_image(0, remove=[make_box(90, label="flag")])
    assert client.request_json("classes", {"old_name": "flag"})["classes"] == [
        {"name": "tyre", "box_count": 2}
    ]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ([], "must be a JSON object"),
        ({"move": []}, "no option 'move'"),
        ({"add": {}}, "add must be of type list"),
        ({"add": [{"x": 1}]}, "y must be a finite number"),
        ({"add": [make_box(float("nan"))]}, "x must be a finite number"),
        ({"add": [make_box(10**400)]}, "x must be a finite number"),
        ({"reject": [make_box(w=-3)]}, "must be positive"),
        ({"add": [make_box(w=1)]}, "sides above 1"),
        ({"add": [make_box(-20)]}, "half of its area"),
        ({"add": [make_box(label=" ")]}, "needs a class"),
        ({"add": [make_box(label=3)]}, "label must be of type str"),
        ({"is_complete": "yes"}, "is_complete must be of type bool"),
    ],
)
def test_invalid_edit_is_refused(client, body, message):
    assert message in client.request_json("images/0/edits", body, 400)["error"]
    assert not Path("labels.json").exists()
