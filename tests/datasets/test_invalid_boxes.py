"""Duplicate, tiny and out-of-image boxes, in every format."""

import pytest

from haarcli import HaarError
from haarcli.datasets import read_labels

VALID_BOX = (80, 30, 40, 40)
FORMATS = ["csv", "info", "yolo", "coco", "cvat", "dota"]


def make_label_files(format_name, boxes):
    def join_rows(format_row):
        return "".join(format_row(*box) + "\n" for box in boxes)

    cvat_rows = join_rows(
        lambda x, y, w, h: f'<box label="c" xtl="{x}" ytl="{y}" xbr="{x + w}" ybr="{y + h}"/>'
    )
    annotations = [{"image_id": 1, "bbox": box} for box in boxes]
    return {"a.png": None} | {
        "csv": {"t.csv": "image,x,y,w,h\n" + join_rows("a.png,{},{},{},{}".format)},
        "info": {"info.dat": join_rows("a.png 1 {} {} {} {}".format)},
        "yolo": {
            "a.txt": join_rows(
                lambda x, y, w, h: f"0 {(x + w / 2) / 200} {(y + h / 2) / 100} {w / 200} {h / 100}"
            )
        },
        "coco": {"c.json": {"images": [{"id": 1, "file_name": "a.png"}], "annotations": annotations}},
        "cvat": {"c.xml": f'<annotations><image name="a.png">{cvat_rows}</image></annotations>'},
        "dota": {"a.txt": join_rows(lambda x, y, w, h: f"{x} {y} {x + w} {y} {x + w} {y + h} {x} {y + h} c")},
    }[format_name]


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize(
    ("box", "message", "ignored"),
    [
        (VALID_BOX, "duplicates", []),
        ((10, 10, 0.5, 0.5), "too small", [[10, 10, 0.5, 0.5, 0]]),
        ((10, 10, 0, 20), "must be positive", []),
        ((-24, 10, 40, 20), "mostly outside a.png (200x100)", [[-24, 10, 40, 20, 0]]),
        ((900, 10, 40, 20), "entirely outside", [[900, 10, 40, 20, 0]]),
    ],
)
def test_single_invalid_box_logs_warning(format_name, box, message, ignored, write_dataset, caplog):
    (image,) = read_labels(write_dataset(make_label_files(format_name, [VALID_BOX, box])))
    image.load()
    assert (image.boxes.tolist(), image.ignored.tolist()) == ([[*VALID_BOX, 0]], ignored)
    (warning,) = caplog.messages
    assert message in warning
    assert {"csv": "t.csv, line 3: ", "coco": "c.json, annotations[1]: "}.get(
        format_name, ", line 2: "
    ) in warning


@pytest.mark.parametrize("format_name", FORMATS)
def test_majority_of_invalid_boxes_raises(format_name, write_dataset):
    files = make_label_files(format_name, [VALID_BOX, (190, 0, 40, 40), (195, 0, 40, 40)])
    with pytest.raises(HaarError, match=r"mostly outside .* 2 of 3 boxes are invalid"):
        read_labels(write_dataset(files))


def test_swapped_corners_become_ignored_region(write_dataset):
    (image,) = read_labels(write_dataset(make_label_files("cvat", [VALID_BOX, (30, 10, -20, 20)])))
    assert image.ignored.tolist() == [[10, 10, 20, 20, 0]]


def test_deduplication_keeps_boxes_of_other_classes_and_images(write_dataset, caplog):
    rows = "image,x,y,w,h,class\na.png,1,2,30,40,cat\na.png,1,2,30,40,dog\nb.png,1,2,30,40,cat\n"
    images = read_labels(write_dataset({"a.png": None, "b.png": None, "t.csv": rows}), several=True)
    assert [image.labels for image in images] == [("cat", "dog"), ("cat",)]
    assert not caplog.messages
