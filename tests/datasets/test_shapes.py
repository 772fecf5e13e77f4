"""Angles, and shapes other than upright boxes."""

import json
import math

import numpy as np
import pytest
from PIL import Image

from haarcli import HaarError
from haarcli.datasets import read_labels
from haarcli.media import read_image, read_image_size

SIZE = {"original_width": 200, "original_height": 100}


def compute_corners(cx, cy, w, h, clockwise):
    """Start at the top left. With the y axis pointing down, multiplying by e^it rotates clockwise."""
    rotation = np.exp(1j * math.radians(clockwise))
    points = [
        complex(cx, cy) + complex(x * w, y * h) / 2 * rotation
        for x, y in ((-1, -1), (1, -1), (1, 1), (-1, 1))
    ]
    return [[point.real, point.imag] for point in points]


def make_coco(*annotations):
    annotations = [{"image_id": 1, **annotation} for annotation in annotations]
    return {"c.json": {"images": [{"id": 1, "file_name": "a.png"}], "annotations": annotations}}


def make_cvat(shapes):
    return {"c.xml": f'<annotations><image name="a.png">{shapes}</image></annotations>'}


def make_labelme(*shapes):
    return {
        "a.json": {
            "shapes": [{"label": "c", "shape_type": name, "points": points} for name, points in shapes]
        }
    }


def make_task(*values, image="a.png", **annotation):
    results = [SIZE | {"id": value.pop("id", None), "value": value} for value in map(dict, values)]
    return {"data": {"image": image}, "annotations": [{"result": results, **annotation}]}


def make_rotated_box_files(format_name, cx, cy, w, h, clockwise):
    points, x, y = compute_corners(cx, cy, w, h, clockwise), cx - w / 2, cy - h / 2
    studio = {"x": points[0][0] / 2, "y": points[0][1], "width": w / 2, "height": h, "rotation": clockwise}
    radians, voc = math.radians(clockwise), "<annotation><object><name>c</name>{}</object></annotation>"
    return {
        "coco": make_coco({"bbox": [x, y, w, h], "attributes": {"rotation": clockwise}}),
        "cvat": make_cvat(
            f'<box label="c" xtl="{x}" ytl="{y}" xbr="{x + w}" ybr="{y + h}" rotation="{clockwise}"/>'
        ),
        "cvat ellipse": make_cvat(
            f'<ellipse label="c" cx="{cx}" cy="{cy}" rx="{w / 2}" ry="{h / 2}" rotation="{clockwise}"/>'
        ),
        "cvat's voc": {
            "a.xml": voc.format(
                f"<bndbox><xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax>"
                "</bndbox><attributes><attribute><name>rotation</name>"
                f"<value>{clockwise}</value></attribute></attributes>"
            )
        },
        "imglab": {
            "d.xml": "<dataset><images><image file='a.png'>"
            f"<box left='{x}' top='{y}' width='{w}' height='{h}' angle='{radians}'/>"
            "</image></images></dataset>"
        },
        "label studio": {"p.json": [make_task(studio)]},
        "label studio min": {"p.json": [{"image": "a.png", "label": [SIZE | studio]}]},
        "rolabelimg": {
            "a.xml": voc.format(
                f"<robndbox><cx>{cx}</cx><cy>{cy}</cy><w>{h}</w><h>{w}</h>"
                f"<angle>{(radians + math.pi / 2) % math.pi}</angle></robndbox>"
            )
        },
        "yolo": {"a.txt": "0 " + " ".join(f"{x / 200:.6f} {y / 100:.6f}" for x, y in points[::-1])},
        "dota": {"a.txt": " ".join(f"{x} {y}" for x, y in points[1:] + points[:1]) + " c 0"},
        "labelme": make_labelme(("rotation", points)),
    }[format_name]


def read_boxes(write_dataset, files, **options):
    (image,) = read_labels(write_dataset({"a.png": None, **files}), several=True, **options)
    image.load()
    return image.boxes


@pytest.mark.parametrize(
    "format_name",
    ["coco", "cvat", "cvat ellipse", "cvat's voc", "imglab", "label studio", "label studio min"],
)
def test_reader_preserves_explicit_angle(format_name, write_dataset):
    for cx, cy, w, h, angle in np.random.default_rng(0).uniform(
        (60, 40, 9, 9, 0), (140, 60, 50, 50, 360), (8, 5)
    ):
        expected = [cx - w / 2, cy - h / 2, w, h, -angle if angle < 180 else 360 - angle]
        assert read_boxes(write_dataset, make_rotated_box_files(format_name, cx, cy, w, h, angle))[
            0
        ] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("format_name", ["rolabelimg", "yolo", "dota", "labelme"])
@pytest.mark.parametrize(
    ("w", "h", "clockwise"),
    [(80, 20, 45), (80, 20, -60), (80, 20, 5), (30, 40, 10), (40, 41, -30), (20, 60, 0)],
)
def test_reader_infers_angle_from_corners(format_name, w, h, clockwise, write_dataset):
    expected = [100 - w / 2, 50 - h / 2, w, h, -clockwise]
    assert read_boxes(write_dataset, make_rotated_box_files(format_name, 100, 50, w, h, clockwise))[
        0
    ] == pytest.approx(expected, abs=0.02)


def test_long_side_is_consistent_within_class(write_dataset):
    shapes = [("car", 40, 15, angle) for angle in (10, 50, 85)] + [
        ("man", 15, 40, angle) for angle in (0, 5, 70)
    ]
    shapes += [("dog", 40, 15, 0), ("dog", 15, 40, 0)]
    rows = [
        f"{' '.join(map(str, np.ravel(compute_corners(100, 50, *rest))))} {name} 0" for name, *rest in shapes
    ]
    boxes = read_boxes(write_dataset, {"a.txt": "\n".join(rows)})
    assert boxes[:, 2:].tolist() == [[w, h, -angle] for _, w, h, angle in shapes]


BOX = "0 .5 .5 .2 .4"
POINTS = ".45 .4 .55 .4 .5 .5 .45 .6 .55 .6"
SQUARE = {"x": 40, "y": 30, "width": 20, "height": 40}


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": f"{BOX} {POINTS}", "d.yaml": "kpt_shape: [5, 2]"},
        {"a.txt": f"{BOX} .45 .4 .55 .4", "d.yaml": "kpt_shape: [2, 2]", "classes.txt": "c"},
        {"a.txt": f"{BOX} .45 .4 2 .55 .4 1"},
        {"a.txt": f"{BOX} .45 .4 1"},
        {"a.txt": "0 .4 .3 .6 .3 .6 .6 .5 .7 .4 .6"},
        make_coco({"bbox": []}, {"bbox": [80, 30, 40, 40]}, {"bbox": None}, {}, {"bbox": [0, 0, 0, 0]}),
        make_coco({"bbox": [], "segmentation": [[80, 30, 120, 30, 100, 70]]}),
        make_cvat(
            '<mask label="c" left="80" top="30" width="40" height="40"/><points label="c" points="1,1"/>'
        ),
        make_labelme(("circle", [[100, 50], [112, 66]]), ("point", [[1, 1]])),
        {"p.json": [make_task({"points": [[40, 30], [60, 30], [50, 70]]}, {"x": 1, "y": 1, "width": 0.3})]},
        {"p.json": [make_task({"x": 50, "y": 50, "radiusX": 10, "radiusY": 20}, {"choices": ["day"]})]},
        {"p.json": [make_task(SQUARE | {"id": "r"}, SQUARE | {"id": "r", "labels": ["c"]})]},
        {
            "p.json": [
                make_task(SQUARE, image="/data/upload/3/0badcafe-a.png"),
                make_task(image="b.png", was_cancelled=1),
            ]
        },
        {"p.json": [make_task(SQUARE, image="/data/local-files/?d=photos%2Fa.png")]},
        {"p.json": [make_task(SQUARE, image="s3://bucket/photos/a.png?signed=1")]},
        {"p.json": [make_task() | {"annotations": make_task(SQUARE)["annotations"] * 2}]},
    ],
)
def test_other_shapes_yield_bounding_box(files, write_dataset):
    assert read_boxes(write_dataset, files).tolist() == [[80, 30, 40, 40, 0]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": f"{BOX} {POINTS}"}, "line 1: could be a polygon, or a box and key points"),
        ({"a.txt": f"{BOX} {POINTS}", "d.yaml": "kpt_shape: [17, 3]"}, "has 15 fields, but the kpt_shape"),
        ({"a.txt": "1 2 3 4 5 6 7 8 car\n1 2 3 car"}, "line 2: expected 'x1 y1"),
        (make_coco({"caption": "a cat"}), "none of its annotations has a 'bbox'"),
        (make_cvat('\n<box label="c" xtl="1"/>'), "line 2: <box> has no 'ytl'"),
        (make_labelme(("polygon", [[1, 2], [3]])), r"shapes\[0\]: expected points"),
        ({"p.json": [make_task({"rle": [1]})]}, "brush masks"),
        ({"p.json": [make_task(image=f"/up/{c * 8}-a.png") for c in "01"]}, "a second task for 'a.png'"),
    ],
)
def test_reader_rejects_ambiguous_or_malformed_shapes(files, message, write_dataset):
    with pytest.raises(HaarError, match=message):
        read_boxes(write_dataset, files)


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": "80 30 120 30 120 70 80 70 c 1"},
        {
            "d.xml": make_rotated_box_files("imglab", 100, 50, 40, 40, 0)["d.xml"].replace(
                "<box", "<box ignore='1'"
            )
        },
    ],
)
def test_ignore_flags_yield_ignored_regions(files, write_dataset):
    (image,) = read_labels(write_dataset({"a.png": None, **files}))
    assert (image.boxes.tolist(), image.ignored.tolist()) == ([], [[80, 30, 40, 40, 0]])


@pytest.mark.parametrize("format_name", ["coco", "cvat", "imglab", "label studio", "labelme", "rolabelimg"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_xml_and_json_accept_byte_order_marks(format_name, encoding, write_dataset):
    ((name, content),) = make_rotated_box_files(format_name, 100, 50, 80, 20, 30).items()
    text = content if isinstance(content, str) else json.dumps(content)
    assert read_boxes(write_dataset, {name: text.encode(encoding)}).tolist() == [[60, 40, 80, 20, -30]]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_header_size_equals_decoded_size(suffix, orientation, tmp_path):
    exif = Image.Exif()
    exif[0x112] = orientation
    Image.new("RGB", (30, 20)).save(path := tmp_path / f"a{suffix}", exif=exif)
    assert read_image_size(path) == read_image(path, gray=True).shape[::-1]


def test_yolo_reader_does_not_decode_images(write_file):
    content = write_file("a.png").read_bytes()
    write_file("a.txt", BOX)
    (image,) = read_labels(write_file("a.png", content[:200]))
    assert image.boxes.tolist() == [[80, 30, 40, 40, 0]]
