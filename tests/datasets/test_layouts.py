"""Discovery of images, labels and splits from a directory or a config file."""

import numpy as np
import pytest

from haarcli import HaarError, evaluate
from haarcli.datasets import class_names, read_labels
from haarcli.model.io import load_model, save_model

BOX = "0 .5 .5 .2 .4"
VOC = (
    "<annotation><object><name>c</name><bndbox><xmin>81</xmin><ymin>31</ymin>"
    "<xmax>120</xmax><ymax>70</ymax></bndbox></object></annotation>"
)
DETECTIONS = "source,frame,x,y,w,h,angle,score,neighbors,label\na.png,,1,1,9,9,0,1,5,face\n"


def make_yolo_files(*images):
    labels = {name.replace("images/", "labels/").replace(".png", ".txt"): BOX for name in images}
    return dict.fromkeys(images) | labels


def make_voc_files(**lists):
    files = {f"ImageSets/Main/{name}.txt": text for name, text in lists.items()}
    return (
        files
        | {"JPEGImages/a.png": None, "JPEGImages/b.png": None, "Annotations/a.xml": VOC}
        | {"Annotations/b.xml": VOC}
    )


def read_stems(source, **options):
    return "".join(image.path.stem for image in read_labels(source, **options))


SPLIT_FILES = make_yolo_files("images/train2017/a.png", "images/val2017/b.png")
FLAT_FILES = make_yolo_files("images/a.png", "images/b.png")
LISTS = {"train.txt": "data/images/a.png", "test.txt": "data/images/b.png"}
YAML = "train: images/train2017\nval: images/val2017\n"
ROBOFLOW = make_yolo_files(
    "train/images/a.png", "valid/images/b.png", "test/images/c.png", "../train/images/z.png"
)
CVAT = '<annotations><image name="a.png" subset="Train"/><image name="b.png" subset="Test"/></annotations>'


@pytest.mark.parametrize(
    ("source", "files"),
    [
        *((source, SPLIT_FILES | {"d.YAML": YAML}) for source in ("d.YAML", "", "images", "labels")),
        (
            "../cfg/d.yaml",
            SPLIT_FILES | {"../cfg/d.yaml": "path: ../set\n" + YAML, "../cfg/results.png": None},
        ),
        ("d.yaml", SPLIT_FILES | {"d.yaml": "path: /content/drive/gone\n" + YAML}),
        ("d.yaml", SPLIT_FILES | {"d.yaml": YAML.replace("images/", "C:\\me\\Images\\")}),
        (
            "d.yaml",
            ROBOFLOW | {"d.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images"},
        ),
        ("d.yaml", FLAT_FILES | LISTS | {"d.yaml": "train: [train.txt]\nval:\ntest: test.txt"}),
        (
            "o.data",
            FLAT_FILES
            | {"1.txt": "images/a.png", "2.txt": "images/b.png", "o.data": "train=1.txt\nvalid=2.txt"},
        ),
        *((source, FLAT_FILES | LISTS) for source in ("", "images")),
        *(
            (source, make_voc_files(train="a", test="b", trainval="a\nb"))
            for source in ("", "JPEGImages", "Annotations")
        ),
        ("", make_voc_files(trainval="a", val="a", test="b")),
        ("", {"c.xml": CVAT, "images/Train/a.png": None, "images/Test/b.png": None}),
        ("", {"t.csv": "image,x,y,w,h,split\na.png,,,,,train\nb.png,,,,,VAL", "a.png": None, "b.png": None}),
    ],
)
def test_split_option_selects_named_split(source, files, write_dataset):
    path = write_dataset(files) / source
    assert (read_stems(path, crops=False), read_stems(path, crops=False, split="val")) == ("a", "b")


def test_evaluate_reads_validation_split(write_dataset):
    assert [image.path.stem for image in evaluate(write_dataset(SPLIT_FILES | {"d.yaml": YAML})).images] == [
        "b"
    ]


def test_voc_image_set_is_accepted_as_source(write_dataset):
    root = write_dataset(make_voc_files(train="a", test="b", cat_test="b -1\nb  1  2"))
    assert [read_stems(root / f"ImageSets/Main/{name}.txt") for name in ("test", "cat_test")] == ["b", "b"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (SPLIT_FILES, "name one of them: images/train2017, images/val2017"),
        (make_yolo_files("Train/a.png", "Test/b.png"), "name one of them: Test, Train"),
        (make_yolo_files("TrainImages/a.png", "my-test-set/b.png"), "has several splits"),
        (make_yolo_files("a.png", "test/b.png"), "name one of them: test"),
        (FLAT_FILES | {"xml/train/a.xml": VOC, "xml/val/b.xml": VOC}, "xml/train, xml/val"),
        (make_voc_files(test="b"), "has no train split, only test"),
        (make_voc_files(train="a\ngone"), "train.txt, line 2: Annotations has no XML file for 'gone'"),
        (FLAT_FILES | {"d.yaml": "train: /gone/train/images"}, "cannot find '/gone/train/images'"),
        ({"images/a.png": None, "d.yaml": "train: images"}, "cannot find the label file"),
        (FLAT_FILES | {"d.yaml": "names: [a\ntrain: b"}, "d.yaml, line 2: is not valid YAML"),
        (SPLIT_FILES | {"d.yaml": YAML, "e.yml": YAML}, "2 label files"),
    ],
)
def test_ambiguous_splits_are_rejected(files, message, write_dataset):
    with pytest.raises(HaarError, match=message):
        read_labels(write_dataset(files))


@pytest.mark.parametrize(
    ("files", "warning"),
    [
        (SPLIT_FILES | {"i.dat": "images/train2017/a.png 0\nimages/val2017/b.png 0"}, "mixes the images of"),
        (FLAT_FILES | {"d.yaml": "train: images"}, "its training images are read"),
        (FLAT_FILES | {"d.yaml": "train: images\nval: images"}, "its val split is its train split"),
    ],
)
def test_mixed_splits_log_warning(files, warning, write_dataset, caplog):
    assert read_stems(write_dataset(files), split="val") == "ab"
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("names: ['tench, Tinca', b]", ["b", "tench, Tinca"]),
        ('names:\n- "caf\\xE9"\n- C# sign # a comment', ["C# sign", "café"]),
        ("names: {1: no, 0: 007}", ["007", "no"]),
        ("\ufeff#" + "x" * 5000 + "\r\nnames: [a, b]\r\n", ["a", "b"]),
    ],
)
def test_class_names_follow_yaml_syntax(text, expected, write_dataset):
    root = write_dataset({"images/a.png": None, "labels/a.txt": f"{BOX}\n1 .5 .5 .2 .2", "d.yaml": text})
    for source in (root, root / "d.yaml", root / "images"):
        assert class_names(read_labels(source, several=True)) == expected


@pytest.mark.parametrize(
    ("source", "files"),
    [
        *(
            (source, {"JPEGImages/a.png": None, "labels/a.txt": BOX})
            for source in ("", "JPEGImages", "labels")
        ),
        *(
            (source, {"JPEGImages/s/a.png": None, "Annotations/s/a.xml": VOC})
            for source in ("", "JPEGImages/s")
        ),
        *((source, {"photos/a.png": None, "xmls/a.xml": VOC}) for source in ("", "photos")),
        ("train.txt", {"train.txt": "data/obj/a.png", "obj/a.png": None, "obj/a.TXT": BOX}),
        ("all.txt", {"all.txt": "a.png", "a.png": None, "a.xml": VOC}),
        ("a.png", {"a.png": None, "a.xml": VOC}),
        ("images/train", {"images/train/a.png": None, "images/val/b.png": None, "Annotations/a.xml": VOC}),
        ("pos", {"pos/a.png": None, "b.png": None, "pos.txt": "pos/a.png 1 80 30 40 40\nb.png 0"}),
        ("x/y", {"x/y/a.png": None, "labels/all.csv": "image,x,y,w,h\nx/y/a.png,80,30,40,40"}),
    ],
)
def test_labels_are_discovered_from_images(source, files, write_dataset):
    assert [image.boxes.tolist() for image in read_labels(write_dataset(files) / source)] == [
        [[80, 30, 40, 40, 0]]
    ]


UNSUPPORTED_FILES = {
    "KITTI": (
        "label_2/a.txt",
        "Car 0.00 0 -1.58 587.01 173.33 614.12 200.12 1.65 1.67 3.64 -0.65 1.7 46.7 -1.59",
    ),
    "WIDER FACE": ("gt.txt", "0--Parade/a.jpg\n1\n449 330 122 149 0 0 0 0 0 0 \n"),
    "VGG Image Annotator": ("via.json", {"a": {"filename": "a.png", "regions": [{"shape_attributes": {}}]}}),
    "Create ML": ("l.json", [{"image": "a.png", "annotations": [{"coordinates": {"x": 1}}]}]),
    "Supervisely": ("ann/a.png.json", {"objects": [{"classTitle": "c"}]}),
    "Open Images": ("b.csv", "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax\na,x,c,1,0,1,0,1"),
    "TFRecord": ("a.TFRecord", b"\0"),
    "MATLAB": ("annos.mat", b"\0"),
    "CVAT for video": ("v.xml", "<annotations><track/></annotations>"),
    "masks": ("masks/a.png", None),
    "unknown format": ("metadata.jsonl", '{"file_name": "a.png", "objects": {"bbox": [[1, 2, 3, 4]]}}'),
    "matches no image": ("labels/renamed.txt", BOX),
}


@pytest.mark.parametrize("format_name", UNSUPPORTED_FILES)
def test_unsupported_format_is_named_in_error(format_name, write_dataset):
    root = write_dataset(dict([("images/a.png", None), UNSUPPORTED_FILES[format_name]]))
    sources = [root] if format_name in ("CVAT for video",) else [root, root / "images"]
    if format_name not in ("masks", "matches no image"):
        sources.append(root / UNSUPPORTED_FILES[format_name][0])
    for source in sources:
        with pytest.raises(HaarError, match=format_name):
            read_labels(source)


def test_crops_ignore_labels_of_other_images(write_dataset):
    others = {"photos/a.png": None, "truth.csv": "image,x,y,w,h\nphotos/a.png,1,1,9,9", "gone.dat": "z.png 0"}
    others |= FLAT_FILES | {
        "Annotations/a.xml": VOC.replace("<object>", "<filename>a.png</filename><object>")
    }
    crops = {"crops/a.png": None, "crops/README.txt": "Sizes: 24, 32, 48, 64", "crops/c.yml": "train: true"}
    assert [image.boxes for image in read_labels(write_dataset(others | crops) / "crops")] == [None]


@pytest.mark.parametrize("labels", [{}, {"a.txt": BOX}, {"a.xml": VOC}, {"i.dat": "a.png 1 80 30 40 40"}])
def test_discovery_skips_models_and_results(labels, write_dataset, stock):
    results = {"results.json": {"source": "a.png", "detections": []}, "m.json.0123.checkpoint": b"PK"}
    results["results.txt"] = "source  x y w h angle score neighbors  label\na.png 1 1 9 9 0 1 5 face"
    root = write_dataset({"a.png": None} | labels | results | ({"results.csv": DETECTIONS} if labels else {}))
    for name in ("a.json", "a.yml", "m.xml", "../a.xml"):
        save_model(load_model(stock("eye")), root / name)
    (image,) = read_labels(root)
    assert image.boxes.tolist() == [[80, 30, 40, 40, 0]] if labels else image.boxes is None
    for name in ("a.json", "a.yml", "m.xml"):
        with pytest.raises(HaarError, match="contains a model"):
            read_labels(root / name)


def test_detection_results_require_explicit_path(write_dataset):
    root = write_dataset({"a.png": None, "results.csv": DETECTIONS})
    assert read_labels(root / "results.csv")[0].labels == ("face",)
    with pytest.raises(HaarError, match="contains detections; name it"):
        read_labels(root)


@pytest.mark.parametrize("tool", ["cvat", "rolabelimg", "labelme", "labelstudio"])
def test_tool_exports_equal_published_boxes(tool, public_data):
    truth = {image.path.name: image.boxes for image in read_labels(public_data / "objects/thermal-cars/test")}
    images = read_labels(public_data / "awkward/labels" / tool, label="car")
    assert len(images) == 6
    for image in images:
        expected = truth[image.path.name] * [1, 1, 1, 1, tool in ("cvat", "rolabelimg")]
        np.testing.assert_allclose(image.boxes, expected, atol=0.1)
