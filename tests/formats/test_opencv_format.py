"""OpenCV 4 is the reference: for the values that we read, and for the files that we write."""

import re
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from haarcli import HaarError
from haarcli.model import (
    SOFT_TREE_SCAN_PARAMS,
    HaarFeatures,
    Model,
    RotatedFeatures,
    ScoringParams,
    Trees,
    TreeView,
)
from haarcli.model.io import load_model, save_model

STOCK_PATHS = sorted(Path(cv2.data.haarcascades).glob("*.xml"))


def convert_file_node(node):
    if node.isMap():
        return {key: convert_file_node(node.getNode(key)) for key in node.keys()}  # noqa: SIM118
    if node.isSeq():
        return [convert_file_node(node.at(i)) for i in range(node.size())]
    return node.string() if node.isString() else int(node.real()) if node.isInt() else node.real()


def assert_values_match_opencv(path, tmp_path):
    model, converted = load_model(path).view.cascade, str(tmp_path / "converted.xml")
    is_old = b"opencv-haar-classifier" in path.read_bytes()
    assert not is_old or cv2.CascadeClassifier.convert(str(path), converted)
    storage = cv2.FileStorage(converted if is_old else str(path), cv2.FILE_STORAGE_READ)
    expected = convert_file_node(storage.getFirstTopLevelNode())
    trees = [tree for stage in expected["stages"] for tree in stage["weakClassifiers"]]
    nodes = np.concatenate([tree["internalNodes"] for tree in trees]).reshape(len(model.trees.features), -1)
    assert (model.width, model.height) == (expected["width"], expected["height"])
    assert np.diff(model.stage_starts).tolist() == [len(s["weakClassifiers"]) for s in expected["stages"]]
    assert np.array_equal(
        model.stage_thresholds, np.float32([s["stageThreshold"] for s in expected["stages"]])
    )
    assert np.array_equal(model.trees.leaf_values, np.float32([v for t in trees for v in t["leafValues"]]))
    assert np.array_equal(np.column_stack([model.trees.children, model.trees.features]), nodes[:, :3])
    assert np.array_equal(model.trees.splits.ravel(), nodes[:, 3:].ravel().astype(model.trees.splits.dtype))
    if model.is_lbp:
        assert model.features.cells.tolist() == [feature["rect"] for feature in expected["features"]]
    else:
        rects = [[f.get("tilted", 0), *rect] for f in expected["features"] for rect in f["rects"]]
        assert np.array_equal(
            np.column_stack([model.features.rects, model.features.weights]), np.float32(rects)
        )


def test_loader_reads_all_stock_cascades():
    assert len([load_model(path) for path in STOCK_PATHS]) == 17


@pytest.mark.parametrize("name", ["smile", "lefteye_2splits", "license_plate_rus_16stages"])
def test_stock_cascade_values_match_opencv(name, stock, tmp_path):
    assert_values_match_opencv(stock(name), tmp_path)


def test_third_party_cascades_match_opencv_or_are_rejected(public_data, tmp_path):
    expected_errors = {
        "browser_error_text": "message from a browser",
        "checkpoint_params": "params.xml, not a cascade",
        "checkpoint_stage0": "stage's checkpoint",
        "fullbody_swapped_size": "swapped.*width 14 and the height 28",
        "github_page": "saved web page",
        "hog_car": "HOG cascade.*haar train",
        "matlab_hog_stopsign": "HOG cascade.*haar train",
        "stage_file_as_cascade": "stage's checkpoint",
    }
    paths = sorted((public_data / "third-party" / "cascades").glob("*.xml"))
    assert len(paths) > len(expected_errors)
    for path in paths:
        if path.stem in expected_errors:
            with pytest.raises(HaarError, match=expected_errors[path.stem]):
                load_model(path)
        else:
            assert_values_match_opencv(path, tmp_path)


@pytest.mark.parametrize("old_layout", [False, True])
@pytest.mark.parametrize(("name", "output"), [("smile", "m.xml.gz"), ("lefteye_2splits", "m.yml")])
def test_opencv_detects_same_windows_with_saved_cascade(
    name, output, old_layout, stock, tmp_path, opencv_detector
):
    save_model(load_model(stock(name)), tmp_path / output, old_layout=old_layout)
    assert opencv_detector(tmp_path / output) == opencv_detector(stock(name)) != []


@pytest.mark.parametrize("fixture_name", ["haar_cascade", "lbp_cascade"])
@pytest.mark.parametrize("name", ["m.xml", "m.yaml", "m.yml.gz", "M.XML"])
def test_opencv_format_round_trips(fixture_name, name, request, tmp_path, snapshot, opencv_detector):
    model = request.getfixturevalue(fixture_name)
    save_model(model, tmp_path / name)
    assert snapshot(load_model(tmp_path / name)) == snapshot(model)
    assert opencv_detector(tmp_path / name)


def test_old_layout_stores_feature_in_each_node(haar_cascade, tmp_path):
    save_model(haar_cascade, tmp_path / "old.xml", old_layout=True)
    assert_values_match_opencv(tmp_path / "old.xml", tmp_path)
    assert load_model(tmp_path / "old.xml").view.cascade.features.rects[::2, 0].tolist() == [0, 1, 0]


def test_loader_reads_opencv_json_with_comments(haar_cascade, tmp_path, snapshot, opencv_detector):
    path = tmp_path / "m.json"
    path.write_text("""{ "cascade": { "type_id": "opencv-cascade-classifier",
        "stageType": "BOOST", "featureType": "HAAR", "height": 6, "width": 8,
        "featureParams": { "maxCatCount": 0 },
        "stages": [
            // stage 0
            { "stageThreshold": -0.1, "weakClassifiers": [
                { "internalNodes": [ 0, -1, 0, 1e-2 ], "leafValues": [ -1.0, 1.0 ] } ] },
            { "stageThreshold": 0.25, "weakClassifiers": [
                { "internalNodes": [ 1, 0, 1, -0.2, -1, -2, 0, 0.3 ], "leafValues": [0.1, -0.7, 0.9] } ] } ],
        "features": [ { "rects": [ [ 0, 0, 8, 6, -1.0 ], [ 4, 0, 4, 6, 2.0 ] ] },
            { "rects": [ [ 3, 0, 2, 2, -1.0 ], [ 3, 0, 1, 2, 2.0 ] ], "tilted": 1 } ] } }""")
    assert opencv_detector(path)
    assert snapshot(load_model(path)) == snapshot(TreeView(haar_cascade, label="m"))


def test_loader_wraps_unsigned_lbp_mask_words(lbp_cascade, tmp_path, snapshot, opencv_detector):
    save_model(lbp_cascade, tmp_path / "a.xml")
    text, changes = re.subn(r"-\d{6,}", lambda m: str(int(m[0]) + 2**32), (tmp_path / "a.xml").read_text())
    (tmp_path / "b.xml").write_text(text)
    assert changes and opencv_detector(tmp_path / "b.xml") == opencv_detector(tmp_path / "a.xml") != []
    assert snapshot(load_model(tmp_path / "b.xml")) == snapshot(lbp_cascade)


def create_stump_cascade(haar_cascade, children):
    trees = Trees([0, 1, 2], [0, 1], children, [0.01, -0.2], [-1, 1, 0.5, -0.5])
    return replace(haar_cascade, trees=trees)


def test_loader_ignores_child_fields_of_stumps(haar_cascade, tmp_path, opencv_detector):
    save_model(create_stump_cascade(haar_cascade, [(0, -1)] * 2), tmp_path / "a.xml")
    modified, changes = re.subn(r"\b0 -1 ", "-1 7 ", (tmp_path / "a.xml").read_text())
    (tmp_path / "b.xml").write_text(modified)
    assert changes == 2
    assert opencv_detector(tmp_path / "b.xml") == opencv_detector(tmp_path / "a.xml") != []
    assert load_model(tmp_path / "b.xml").view.cascade.trees.children.tolist() == [[0, -1]] * 2


@pytest.mark.parametrize("old_layout", [False, True])
def test_encoder_orders_stump_leaves_left_to_right(old_layout, haar_cascade, tmp_path):
    save_model(
        create_stump_cascade(haar_cascade, [(-1, 0), (-1, -1)]), tmp_path / "m.xml", old_layout=old_layout
    )
    assert load_model(tmp_path / "m.xml").view.cascade.trees.leaf_values.tolist() == [1, -1, -0.5, -0.5]


def test_loader_drops_zero_weight_rects(haar_cascade, tmp_path):
    save_model(haar_cascade, tmp_path / "m.xml")
    text = re.sub(r"0 0 8 6 -1\.", "0 0 8 6 0.", (tmp_path / "m.xml").read_text())
    features = load_model(re.sub(r"3 0 \d 2 -?\d\.", "0 0 5 5 0.", text).encode()).view.cascade.features
    assert features.starts.tolist() == [0, 1, 2]
    assert features.rects.tolist() == [[0, 4, 0, 4, 6], [0, 0, 0, 0, 0]]


@pytest.mark.parametrize("suffix", ["xml", "yml"])
@pytest.mark.parametrize(
    "label",
    [
        "",
        "12",
        "-1.5",
        "no",
        "Mačka ü",
        '"a"',
        "</label>&",
        "a: [b] # cascade",
        "a\n\x1b\0",
        " 5%20 ",
        "a  b",
    ],
)
def test_label_round_trips_as_text(label, suffix, haar_cascade, tmp_path):
    path = tmp_path / f"m.{suffix}"
    save_model(TreeView(haar_cascade, label=label), path)
    assert load_model(path).label == label
    assert not cv2.CascadeClassifier(str(path)).empty()


def create_rotated_view(haar_cascade, **changes):
    features = HaarFeatures([0, 2, 3], [(0, 0, 0, 6, 8), (0, 0, 0, 6, 4), (1, 3, 0, 2, 2)], [-1, 2, 1])
    return TreeView(
        haar_cascade, rotation=replace(RotatedFeatures(90, 1, 6, 8, features, [0, 1, 1, 4, 6]), **changes)
    )


def test_encoder_flattens_right_angle_rotation(haar_cascade, tmp_path, snapshot, caplog):
    rotated = create_rotated_view(haar_cascade)
    save_model(rotated, tmp_path / "m.xml")
    assert "reports angle 0" in caplog.text
    expected = replace(haar_cascade, width=6, height=8, features=rotated.rotation.features)
    assert snapshot(load_model(tmp_path / "m.xml")) == snapshot(expected)
    assert cv2.CascadeClassifier(str(tmp_path / "m.xml")).getOriginalWindowSize() == (6, 8)


def replace_rects(haar_cascade, *rects):
    features = HaarFeatures([0, 1, 1 + len(rects)], [(0, 0, 0, 1, 1), *rects], np.ones(1 + len(rects)))
    return replace(haar_cascade, features=features)


@pytest.mark.parametrize("old_layout", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda cascade: replace(cascade, cumulative=True), "soft cascade.*-o model.xml"),
        (lambda cascade: TreeView(cascade, scan_params=SOFT_TREE_SCAN_PARAMS), "scan parameters"),
        (lambda cascade: TreeView(cascade, scoring=ScoringParams(unit_area=2)), "scoring parameters"),
        (lambda cascade: Model([TreeView(cascade), TreeView(cascade)]), "2 views"),
        (lambda cascade: create_rotated_view(cascade, angle=45), "rotated by 45"),
        (lambda cascade: create_rotated_view(cascade, scale=2), "rotated by 90"),
        (lambda cascade: create_rotated_view(cascade, normalisation_rect=[0, 0, 0, 4, 6]), "rotated by 90"),
        (lambda cascade: replace_rects(cascade, *[(0, 0, 0, 1, 1)] * 4), "over 3 rectangles"),
        (lambda cascade: replace_rects(cascade, (4, 3, 0, 1, 1)), "other than its upright and tilted"),
        (lambda cascade: replace_rects(cascade, (0, 3, 0, 1, 1), (1, 3, 0, 1, 1)), "partly tilted"),
        (lambda cascade: replace_rects(cascade, (1, 7, 0, 2, 1)), "corner outside the window"),
        (lambda cascade: TreeView(cascade, label="x" * 5000), "label is too long"),
    ],
)
def test_encoder_rejects_unsupported_model(change, message, old_layout, haar_cascade, tmp_path):
    path = tmp_path / "m.xml"
    path.write_text("earlier")
    with pytest.raises(HaarError, match=f"m.xml: .*{message}"):
        save_model(change(haar_cascade), path, old_layout=old_layout)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_old_layout_rejects_lbp_and_json(haar_cascade, lbp_cascade, tmp_path):
    with pytest.raises(HaarError, match="cannot hold LBP"):
        save_model(lbp_cascade, tmp_path / "m.xml", old_layout=True)
    with pytest.raises(HaarError, match="old layout is OpenCV's"):
        save_model(haar_cascade, tmp_path / "m.json", old_layout=True)


def test_repaired_swapped_size_matches_stock_cascade(public_data, stock):
    content = (public_data / "third-party" / "cascades" / "fullbody_swapped_size.xml").read_bytes()
    content = content.replace(b"<height>14<", b"<height>28<").replace(b"<width>28<", b"<width>14<")
    repaired, current = (load_model(source).view.cascade for source in (content, stock("fullbody")))
    assert (repaired.width, repaired.height) == (current.width, current.height)
    assert repaired.features.rects.tolist() == current.features.rects.tolist()
    assert repaired.stage_thresholds.tolist() == current.stage_thresholds.tolist()
