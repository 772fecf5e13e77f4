import json
import struct

import cv2
import numpy as np
import pytest

from haarcli import HaarError
from haarcli.datasets import read_labels

NAME = "Mačka ü (1) 2"
EXPECTED = {f"{NAME}.JPG": [[10, 20, 30, 40, 0], [100, 10, 50, 20, 0]], "empty.png": []}


def make_voc(*objects, size=(200, 100)):
    text = "<annotation>\n<filename>stale.jpg</filename><size><width>{}</width><height>{}</height></size>\n"
    item = "<object><name>{}</name><difficult>{}</difficult><bndbox><xmin>{}</xmin><ymin>{}</ymin>"
    item += "<xmax>{}</xmax><ymax>{}</ymax></bndbox></object>\n"
    return text.format(*size) + "".join(item.format(*fields) for fields in objects) + "</annotation>\n"


def make_coco(*annotations, names=(f"{NAME}.JPG", "empty.png")):
    document = {
        "images": [{"id": i, "file_name": name, "width": 200, "height": 100} for i, name in enumerate(names)],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
        "annotations": [{"image_id": 0, "category_id": 1, **annotation} for annotation in annotations],
    }
    return json.dumps(document, indent=1, ensure_ascii=False)


def make_labelme(*shapes):
    shapes = [{"label": "cat", "shape_type": shape_type, "points": points} for shape_type, points in shapes]
    return json.dumps({"version": "5.4", "shapes": shapes, "imagePath": "stale.jpg"}, indent=1)


def make_label_studio(*tasks):
    size = {"original_width": 200, "original_height": 100}
    keys = ("x", "y", "width", "height")
    document = [
        {
            "annotations": [
                {"result": [size | {"value": dict(zip(keys, box, strict=True))} for box in boxes]}
            ],
            "data": {"image": name},
        }
        for name, *boxes in tasks
    ]
    return json.dumps(document, indent=1, ensure_ascii=False)


YOLO = "0 0.125 0.4 0.15 0.4\n0 0.625 0.2 0.25 0.2\n"
IMAGE = f"images/{NAME}.JPG"
FORMATS = {
    "info": {"info.dat": f"{IMAGE} 2 10 20 30 40 100 10 50 20\nimages/empty.png 0\n"},
    "info, quoted, repeated": {
        "pos.TXT": f'"{IMAGE}"\t1\t10 20 30 40\nimages/empty.png 0\n{IMAGE} 1\n100 10 50 20\n'
    },
    "info, semicolons": {"pos.lst": f"{IMAGE};2;10,0;20;30;40;100;10;50;20\nimages/empty.png;0\n"},
    "info, commas": {"pos.lst": f"{IMAGE},2,10,20,30,40,100,10,50,20\nimages/empty.png,0\n"},
    "csv": {
        "truth.csv": f"image,x,y,w,h,angle\n{IMAGE},10,20,30,40,0\n"
        f"{IMAGE},100,10,50,20,\nimages/empty.png,,,,,\n"
    },
    "csv, spreadsheet": {
        "My labels.CSV": f"sep=;\nCats\nImage ;X;Y;Width (px);Height (px);\n{IMAGE};10,0;20;30;40;\n;;;;;\n"
        f'"{IMAGE}"; 100;10;50;20,00\nimages/empty.png\n'
    },
    "csv, corners": {
        "labels.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\n"
        f"{NAME}.JPG,200,100,cat,10,20,40,60\n{NAME}.JPG,200,100,Cat,100,10,150,30\nempty.png,200,100,,,,,\n"
    },
    "yolo": {f"labels/{NAME}.txt": YOLO, "labels/empty.txt": ""},
    "yolo, beside": {f"images/{NAME}.TXT": YOLO.replace(".", ","), "images/classes.txt": "cat\n"},
    "yolo, polygon": {f"labels/{NAME}.txt": "0 .05 .2 .2 .2 .1 .6\n0 .5 .1 .75 .1 .75 .3 .5 .3\n"},
    "voc": {
        f"Annotations/{NAME}.xml": make_voc(("cat", 0, 11, 21, 40, 60), ("cat", 0, 101, 11, 150, 30)),
        "Annotations/empty.XML": make_voc(),
    },
    "coco": {"annotations/all.json": make_coco({"bbox": [10, 20, 30, 40]}, {"bbox": [100, 10, 50, 20]})},
    "yolo, darknet": {
        "Obj.DATA": "classes = 1\ntrain = data/all.TXT\nnames = data/obj.NAMES\n",
        "obj.NAMES": "cat\n",
        "all.TXT": f"{IMAGE}\nimages/empty.png\n",
        f"Labels/{NAME}.txt": YOLO.replace(" ", "\t"),
    },
    "yolo, pose": {
        "Data.YML": "path: .\ntrain: images/\nkpt_shape: [1, 2]\nnames:\n  0: cat\n",
        f"labels/{NAME}.txt": YOLO.replace("\n", " .1 .3\n").replace(" ", ","),
    },
    "yolo, oriented": {f"labels/{NAME}.txt": "0;.05;.2;.2;.2;.2;.6;.05;.6\n0;.75;.1;.75;.3;.5;.3;.5;.1\n"},
    "dota": {
        f"labelTxt/{NAME}.TXT": "imagesource:GoogleEarth\ngsd:0.1\n"
        "10 20 40 20 40 60 10 60 cat 0\n100,10,150,10,150,30,100,30,Cat\n",
        "labelTxt/empty.txt": "GSD:null\n",
    },
    "voc, image set": {
        f"Annotations/{NAME}.xml": make_voc(("cat", 0, 11, 21, 40, 60), ("cat", 0, 101, 11, 150, 30)),
        "Annotations/empty.xml": make_voc(),
        "Annotations/other.xml": make_voc(),
        "imagesets/MAIN/Train.TXT": f"{NAME}\nEMPTY\t-1\n",
    },
    "cvat": {
        "Annotations.XML": f'<annotations>\n<image name="{IMAGE}" width="200" height="100">\n'
        '<box label="cat" xtl="10" ytl="20" xbr="40" ybr="60"/>\n'
        '<polygon label="CAT" points="100,10;150,10;120,30"/>\n'
        '</image><image name="images/empty.png"><tag label="night"/></image></annotations>\n'
    },
    "imglab": {
        "faces.xml": f"<dataset>\n<images>\n<image file='{IMAGE}'>"
        "<box top='20' left='10' width='30' height='40'/>"
        "\n<box top='10' left='100' width='50' height='20'/></image>\n"
        "<image file='images/empty.png'/></images></dataset>\n"
    },
    "labelme": {
        f"images/{NAME}.JSON": make_labelme(
            ("rectangle", [[40, 60], [10, 20]]), ("polygon", [[100, 10], [150, 10], [120, 30]])
        ),
        "images/empty.json": make_labelme(),
    },
    "label studio": {
        "project-1.JSON": make_label_studio(
            (f"/data/upload/1/{NAME}.JPG", (5, 20, 15, 40), (50, 10, 25, 20)), ("/data/upload/1/empty.png",)
        )
    },
}
TEXT_VARIANTS = {
    "clean": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "blank lines": lambda text: "\n" + text.replace("\n", " \n\n"),
    "backslashes": lambda text: text.replace("images/", ".\\images\\"),
    "windows": lambda text: text.replace("images/", "C:\\Users\\me\\IMAGES\\").replace(".JPG", ".jpg"),
    "macos": lambda text: text.replace("ü", "u\u0308"),
}


@pytest.fixture
def image_paths(write_file):
    return write_file(IMAGE), write_file("images/empty.png")


def read_boxes_by_name(source, **options):
    return {image.path.name: image.boxes.tolist() for image in read_labels(source, **options)}


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
@pytest.mark.parametrize("layout", FORMATS)
def test_all_formats_yield_equal_boxes(layout, variant, write_file, image_paths, tmp_path):
    files = [write_file(name, TEXT_VARIANTS[variant](text)) for name, text in FORMATS[layout].items()]
    assert read_boxes_by_name(tmp_path) == EXPECTED
    if len(files) == 1 and "yolo" not in layout:
        assert read_boxes_by_name(files[0]) == EXPECTED
    assert read_boxes_by_name(tmp_path / "images") == EXPECTED
    assert [image.load().shape for image in read_labels(tmp_path)] == [(100, 200)] * 2


@pytest.mark.parametrize(
    ("layout", "subdirectory"),
    [("yolo", "images"), ("yolo", "labels"), ("voc", "images"), ("voc", "Annotations")],
)
def test_image_and_label_directories_resolve_each_other(
    layout, subdirectory, write_file, image_paths, tmp_path
):
    for name, text in FORMATS[layout].items():
        write_file(name, text)
    assert read_boxes_by_name(tmp_path / subdirectory) == EXPECTED


def test_image_list_yields_crops_unless_label_files_exist(write_file, image_paths):
    list_file = write_file("train.txt", f"{IMAGE}\nimages/empty.png\n")
    assert [image.boxes for image in read_labels(list_file)] == [None, None]
    write_file(f"labels/{NAME}.txt", YOLO)
    assert read_boxes_by_name(list_file) == EXPECTED


def test_unlabelled_directory_yields_crops(write_file, image_paths, tmp_path):
    write_file("README.txt", "Cats from 2020, version 1.2\n")
    write_file("images/._junk.jpg", "not an image")
    assert [(image.path, image.boxes) for image in read_labels(tmp_path)] == [
        (path, None) for path in image_paths
    ]
    with pytest.raises(HaarError, match="has no boxes"):
        read_labels(tmp_path, crops=False)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train/a.png": None, "val/a.png": None}, "name one of them: train, val"),
        ({"pos/a.png": None, "neg/a.png": None}, "also contains backgrounds"),
        ({"a.png": None, "a.dat": "a.png 0", "b.dat": "a.png 0"}, "2 label files"),
        ({"a.png": None, "a.json": '{"faces": []}'}, "a.json: looks like labels in an unknown format"),
        ({"a.png": None, "boxes.csv": "a.png,1,2,30,40,cat\n"}, "boxes.csv, line 1: needs a header"),
        ({"a.png": None, "boxes.csv": "pic,a,b,c,d\na.png,1,2,30,40\n"}, "boxes.csv, line 1: needs a header"),
        ({"a.png": None, "pos.txt": "a.png 1 1 2 30 40".encode("utf-16")}, "pos.txt, line 1: is not UTF-8"),
        ({"a.png": None, "labels.json": ""}, "labels.json: is empty"),
        (
            {"a.png": None, "p.json": "// export\n" + make_label_studio(("a.png",))},
            "p.json, line 1: is not valid",
        ),
        ({"a.png": None, "l.json": '{"a.png": [{"x": 1, "y": 2}]}'}, "l.json: looks like labels"),
        ({"notes.md": "nothing"}, "contains no images"),
    ],
)
def test_ambiguous_directory_is_rejected(files, message, write_file, tmp_path):
    for name, content in files.items():
        write_file(name, content)
    with pytest.raises(HaarError, match=message):
        read_labels(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        {"classes.txt": "cat\ndog\n"},
        {"data.yaml": "nc: 2\nnames: ['cat', \"dog\"]  # pets\n"},
        {"data.yaml": "names:\n  0: cat\n\n  1: dog\nnc: 2\n"},
        {"data.yaml": "names:\r\n- cat\r\n- dog\r\n"},
        {"pets.yml": "names: {0: cat, 1: dog}"},
    ],
)
def test_label_option_selects_yolo_class(names, write_file, tmp_path):
    for name, text in {**names, "labels/a.txt": "0 .5 .5 .2 .2", "labels/b.txt": "1 .5 .5 .1 .2"}.items():
        write_file(name, text)
    write_file("images/a.png"), write_file("images/b.png")
    with pytest.raises(HaarError, match=r"2 classes; choose one with --label: 'cat' \(1\), 'dog' \(1\)"):
        read_labels(tmp_path)
    with pytest.raises(HaarError, match="no boxes of class 'cow'"):
        read_labels(tmp_path, label="cow")
    assert read_boxes_by_name(tmp_path, label="Dog") == {"a.png": [], "b.png": [[90, 40, 20, 20, 0]]}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.xml", make_voc(("cat", 1, 11, 21, 40, 60), ("cat", 0, 0, 1, 9, 9), ("dog", 1, 1, 1, 5, 5))),
        (
            "a.json",
            make_coco({"bbox": [10, 20, 30, 40], "iscrowd": 1}, {"bbox": [0, 0, 9, 9]}, names=["a.png"]),
        ),
    ],
)
def test_crowd_and_difficult_flags_yield_ignored_regions(name, text, write_file):
    write_file("a.png")
    (image,) = read_labels(write_file(name, text), label="cat")
    assert (image.boxes.tolist(), image.ignored.tolist()) == ([[0, 0, 9, 9, 0]], [[10, 20, 30, 40, 0]])


CSV_HEADER = "image,x,y,w,h\n"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("i.dat", "a.png 0\n\na.png 2 1 2 3 4\n", "i.dat, line 3: a count of 2 needs 8 numbers, but 4"),
        ("i.dat", "a.png 1 1 2 3O 4\n", "i.dat, line 1: '3O' is not a number"),
        ("i.dat", "a.png 0\na.png\n", "line 2: the image has no count"),
        ("i.dat", "a.png 0\nb.png 0\n", "line 2: cannot find 'b.png'"),
        ("i.dat", "a.png 0\n\x1b[2J\n", r"line 2: expected .*'\\x1b\[2J'"),
        ("i.dat", "a.png 0\na.png 1 190 0 30 30\n", "line 2: .* mostly outside a.png \\(200x100\\)"),
        ("i.dat", "a.png 0\na.png 1 0 0 -5 30\n", "line 2: .* must be positive"),
        (
            "t.csv",
            CSV_HEADER + "a.png,1,2,3,4\na.png,500,2,3,4\na.png,600,2,3,4",
            "line 3: .* entirely outside",
        ),
        ("t.csv", CSV_HEADER + "a.png,1,2,,4", "line 2: the box has no w"),
        ("t.csv", CSV_HEADER + "a.png,1,5,2,30,40", "line 2: has 6 fields"),
        ("t.csv", CSV_HEADER + 'a.png,"1,234",2,30,40', "line 2: '1,234' is ambiguous"),
        ("t.csv", "image;x;y;w;h\na.png;1.100;2;30,5;40", "line 2: '1.100' is ambiguous"),
        ("t.csv", "image;x;y;w;h\na.png;1,100;2;30.5;40", "line 2: '1,100' is ambiguous"),
        ("t.csv", CSV_HEADER + "a.png,inf,2,30,40", "line 2: 'inf' is out of range"),
        ("t.csv", CSV_HEADER + "a.png,.1,.2,.3,.4", "line 2: .* too small"),
        ("t.csv", CSV_HEADER + 'a.png,"1,2,3,4', "line 2: unexpected end"),
        ("t.csv", CSV_HEADER.encode() + b"\xfc.png,1,2,3,4", "line 2: is not UTF-8"),
        (
            "a.txt",
            "0 .5 .5 .1 .1\n0 50 50 10 10\n0 9 9 9 9",
            "a.txt, line 2: YOLO coordinates must be from 0 to 1",
        ),
        ("a.txt", "0 .5 .5 .1", "a.txt, line 1: expected"),
        ("a.xml", make_voc(("cat", 0, 1, 1, 9, 9), ("cat", 0, 1, "?", 9, 9)), "a.xml, line 4: '\\?' is not"),
        ("a.xml", make_voc(("cat", 0, 1, 1, 9, 9))[:-5], "a.xml, line 4: is not valid XML"),
        ("a.xml", make_voc(size=(100, 200)), "for a 100x200 image; .* EXIF"),
        ("a.xml", make_voc(size=(400, 200)), "for a 400x200 image; .* resized"),
        ("c.json", make_coco({"bbox": [1, 2, 3]}, names=["a.png"]), r"c.json, annotations\[0\]: bbox must"),
        (
            "c.json",
            make_coco({"bbox": [1, 2, 3, 4], "image_id": 7}, names=["a.png"]),
            "no image has the id '7'",
        ),
        ("c.json", '{"images": [\n\n}', "c.json, line 3: is not valid JSON"),
    ],
)
def test_error_names_invalid_line_or_box(name, text, message, write_file, tmp_path):
    write_file("a.png")
    source = write_file(name, text)
    with pytest.raises(HaarError, match=message):
        for image in read_labels(tmp_path if name == "a.txt" else source):
            image.load()


@pytest.mark.parametrize("row", ["a.png,1.125,2,30,40", "a.png;1,125;2;30;40", "a.png;1.125;2.000;30.000;40"])
def test_csv_accepts_unambiguous_three_decimals(row, write_file):
    write_file("a.png")
    assert read_boxes_by_name(write_file("t.csv", CSV_HEADER.replace(",", row[5]) + row)) == {
        "a.png": [[1.125, 2, 30, 40, 0]]
    }


def test_overhanging_box_is_kept_with_single_warning(write_file, caplog):
    write_file("a.png"), write_file("small.png", size=(40, 40))
    images = read_labels(write_file("i.dat", "a.png 1 13 0 30 30\nsmall.png 1 13 0 30 30\n"))
    for image in images * 2 + read_labels(write_file("t.csv", CSV_HEADER + "small.png,13,0,30,30")):
        image.load()
    assert images[1].boxes.tolist() == [[13, 0, 30, 30, 0]]
    (message,) = caplog.messages
    assert message.endswith("i.dat, line 2: the box 13 0 30 30 overhangs small.png (40x40) by 3 px")


def test_read_labels_does_not_decode_images(write_file):
    write_file("a.png", "corrupt")
    (image,) = read_labels(write_file("i.dat", "a.png 1 1 2 3 4"))
    with pytest.raises(HaarError, match=r"a\.png"):
        image.load()


EXIF_TRANSFORMS = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: np.transpose,
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).T,
    8: lambda a: np.rot90(a, -1),
}


@pytest.mark.parametrize("orientation", EXIF_TRANSFORMS)
def test_boxes_follow_exif_orientation(orientation, write_file, tmp_path):
    displayed = np.zeros((100, 200), np.uint8)
    displayed[20:60, 10:40] = 255
    jpeg = cv2.imencode(".jpg", EXIF_TRANSFORMS[orientation](displayed).copy())[1].tobytes()
    exif = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 0x112, 3, 1, orientation, 0)
    write_file("a.jpg", jpeg[:2] + b"\xff\xe1" + struct.pack(">H", len(exif) + 2) + exif + jpeg[2:])
    write_file("a.txt", "0 0.125 0.4 0.15 0.4")
    (image,) = read_labels(tmp_path)
    assert image.boxes.tolist() == [[10, 20, 30, 40, 0]]
    assert cv2.boundingRect((image.load() > 128).astype(np.uint8)) == (10, 20, 30, 40)
