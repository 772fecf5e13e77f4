"""Conventions of the exporters of Label Studio, CVAT, LabelMe and X-AnyLabeling."""

import csv
import io
import json

import numpy as np
import pytest
from PIL import Image

from haarcli import HaarError
from haarcli.datasets import read_backgrounds, read_labels

EXPECTED_BOX = [80, 30, 40, 40, 0]
REGION = {"x": 40, "y": 30, "width": 20, "height": 40, "original_width": 200, "original_height": 100}


@pytest.fixture
def read_image_labels(write_dataset):
    def read_single_image(files):
        (image,) = read_labels(write_dataset({"images/a.jpg": None} | files), several=True)
        image.load()
        return image

    return read_single_image


def make_coco(annotations, **sections):
    images = [{"id": 1, "file_name": "a.jpg", "width": 200, "height": 100}]
    annotations = [{"image_id": 1} | annotation for annotation in annotations]
    return {"c.json": sections | {"images": images, "annotations": annotations}}


def make_labelme(*shapes):
    return {"images/a.json": {"shapes": [{"label": "person"} | shape for shape in shapes]}}


@pytest.mark.parametrize(("name", "delimiter"), [("r.csv", ","), ("r.tsv", "\t"), ("r.csv", ";")])
def test_label_studio_table_uses_last_annotation(name, delimiter, read_image_labels):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(
        [
            ["annotation_id", "annotator", "id", "image", "label", "lead_time"],
            [1, 1, 1, "/data/upload/1/a.jpg", json.dumps([REGION | {"x": 0}] * 2000), ""],
            [2, 2, 1, "/data/upload/1/a.jpg", json.dumps([REGION | {"rectanglelabels": ["dog"]}]), ""],
            ["", "", 2, "/data/upload/1/unlabelled.jpg", "", ""],
        ]
    )
    image = read_image_labels({name: text.getvalue()})
    assert (image.boxes.tolist(), image.labels) == ([EXPECTED_BOX], ("dog",))


def test_unknown_table_with_json_boxes_is_not_read_as_crops(read_image_labels):
    with pytest.raises(HaarError, match="looks like labels"):
        read_image_labels({"r.csv": 'image,label\na.jpg,"[{""x"": 4, ""y"": 3, ""w"": 9, ""h"": 9}]"\n'})


def test_label_studio_notes_are_not_coco(read_image_labels):
    notes = {"categories": [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}]}
    image = read_image_labels(
        {"notes.json": notes, "classes.txt": "cat\ndog", "labels/a.txt": "1 .5 .5 .2 .4"}
    )
    assert (image.boxes.tolist(), image.labels) == ([EXPECTED_BOX], ("dog",))


def test_coco_detection_skips_long_category_list(read_image_labels):
    categories = [{"id": index, "name": f"class {index}"} for index in range(500)]
    files = make_coco([{"bbox": EXPECTED_BOX[:4], "category_id": 7}], categories=categories)
    assert read_image_labels(files).labels == ("class 7",)


def test_size_before_exif_rotation_is_accepted_only_from_label_studio(read_image_labels):
    exif, jpeg = Image.Exif(), io.BytesIO()
    exif[0x112] = 6
    Image.new("L", (200, 100)).save(jpeg, "JPEG", exif=exif)
    files = make_coco([{"bbox": [40, 60, 20, 80]}], info={"contributor": "Label Studio"})
    image = read_image_labels(files | {"images/a.jpg": jpeg.getvalue()})
    assert image.boxes.tolist() == [[40, 60, 20, 80, 0]]
    with pytest.raises(HaarError, match="EXIF"):
        read_image_labels(make_coco([{"bbox": [40, 10, 20, 80]}]) | {"images/a.jpg": jpeg.getvalue()})


def test_cvat_masks_are_objects_and_are_not_rotated_twice(read_image_labels):
    mask = {"segmentation": {"counts": [], "size": [100, 200]}, "iscrowd": 1}
    ellipse = mask | {"bbox": EXPECTED_BOX[:4], "attributes": {"occluded": False, "rotation": 30}}
    image = read_image_labels(make_coco([ellipse, mask | {"bbox": [1, 2, 30, 40]}]))
    assert (image.boxes.tolist(), image.ignored.tolist()) == ([EXPECTED_BOX], [[1, 2, 30, 40, 0]])


def test_labelme_merges_groups_and_handles_reserved_labels(read_image_labels):
    corner = [[5, 5], [40, 5], [40, 40]]
    image = read_image_labels(
        make_labelme(
            {"points": [[80, 30], [120, 30], [120, 45]], "group_id": 0},
            {"points": corner, "group_id": 0, "label": "hat"},
            {"points": [[80, 55], [120, 70], [80, 70]], "group_id": 0},
            {"points": corner, "label": "__ignore__"},
            {"points": corner, "label": "_background_"},
        )
    )
    assert (image.boxes.tolist(), image.labels) == ([EXPECTED_BOX, [5, 5, 35, 35, 0]], ("person", "hat"))
    assert (image.ignored.tolist(), image.ignored_labels) == ([[5, 5, 35, 35, 0]], (None,))


@pytest.mark.parametrize("shape_type", ["oriented_rectangle", "rotation"])
@pytest.mark.parametrize("angle", [0, -30, -120, 180, 90, 135])
def test_labelme_direction_is_kept(shape_type, angle, read_image_labels):
    radians = -np.radians(angle)
    corners = 100 + 50j + np.array([-15 - 20j, 15 - 20j, 15 + 20j, -15 + 20j]) * np.exp(1j * radians)
    shape = {"shape_type": shape_type, "points": [[corner.real, corner.imag] for corner in corners]}
    if shape_type == "rotation":  # the order of the points depends on how the mouse was dragged
        shape |= {"direction": radians % (2 * np.pi), "points": shape["points"][::-1]}
    assert read_image_labels(make_labelme(shape)).boxes[0] == pytest.approx([85, 30, 30, 40, angle], abs=0.02)


@pytest.mark.parametrize("shape_type", ["quadrilateral", "cuboid"])
def test_anylabeling_shapes_yield_bounding_box(shape_type, read_image_labels, caplog):
    shape = {"shape_type": shape_type, "points": [[80, 30], [120, 32], [118, 70], [81, 68]]}
    image = read_image_labels(make_labelme(shape, shape | {"shape_type": "star"}, {"points": []}))
    assert (image.boxes.tolist(), image.ignored.tolist()) == ([EXPECTED_BOX], [EXPECTED_BOX])
    assert "shapes[1]: shape_type 'star' is unknown" in caplog.text


@pytest.mark.parametrize("track_id", [0, 1, 37])
@pytest.mark.parametrize(
    ("row", "config"),
    [
        ("0 .5 .5 .2 .4", ""),
        ("0 .4 .3 .6 .3 .6 .7 .4 .7", ""),
        ("0 .4 .3 .6 .3 .6 .6 .5 .7 .4 .6", ""),
        ("0 .5 .5 .2 .4 .45 .4 2", "kpt_shape: [1, 3]"),
    ],
)
def test_yolo_track_id_is_dropped(row, config, track_id, read_image_labels):
    image = read_image_labels({"labels/a.txt": f"{row} {track_id}", "d.yaml": f"names: [car]\n{config}"})
    assert image.boxes.tolist() == [EXPECTED_BOX]


@pytest.mark.parametrize("read", [read_labels, read_backgrounds])
def test_readers_reject_video(read, write_file):
    video = write_file("videos/clip.MP4", b"\0\0\0\x20ftypisom\xff")
    for source in (video, video.parent):
        with pytest.raises(HaarError, match=r"clip\.MP4: is a video"):
            read(source)


def test_read_backgrounds_accepts_video_on_request(write_file):
    video = write_file("videos/clip.MP4", b"\0\0\0\x20ftypisom\xff")
    for source in (video, video.parent):
        assert read_backgrounds(source, accepts_video=True) == [video]
