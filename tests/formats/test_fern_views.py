"""Fern views in files, and in `haar info` and `haar rotate`."""

import json
import re
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from random_ferns import generate_fern_view, generate_image

from haarcli import Detector, HaarError
from haarcli.cli.main import main
from haarcli.inspection import draw_features
from haarcli.model import FernCascade, FernView, Model, ScoringParams, TreeView, channels
from haarcli.model.fern_view import CHANNEL_NAMES
from haarcli.model.io import encode_json_model, load_model, save_model

CELL_COUNT = 18 * 6 * 4


def run_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def view():
    fields = {
        "label": "mačka",
        "angle": -26.5,
        "size_range": (0, 90.5),
        "calibration": [(10, -0.3), (40.5, 1.1)],
    }
    return generate_fern_view(np.random.default_rng(0), depth=3, **fields).replace_scan_params(
        angles=(0, 90), min_size=(12, 8)
    )


@pytest.mark.parametrize("name", ["m.json", "m.json.gz"])
def test_fern_and_tree_views_round_trip(view, haar_cascade, name, tmp_path, snapshot):
    model = Model([view, TreeView(haar_cascade), FernView(view.cascade, (5, 7.25), "no regression")])
    save_model(model, tmp_path / name)
    assert snapshot(tmp_path / name) == snapshot(model)


def test_encoder_stores_shared_proposer_once(view, snapshot):
    other_view = generate_fern_view(np.random.default_rng(1))
    proposers = view, other_view, replace(view)
    model = Model(
        [
            replace(other_view, proposer=proposer, horizontal_flip=True, image_type="grey")
            for proposer in proposers
        ]
    )
    stored = encode_json_model(model)
    assert [type(section["proposer"]) for section in json.loads(stored)["views"]] == [dict, dict, int]
    assert snapshot(stored) == snapshot(model)


def test_encoder_separates_proposers_that_differ_in_scoring(view, snapshot):
    retuned = replace(view, scoring=ScoringParams(sum_weight=0.25))
    model = Model([replace(view, proposer=proposer) for proposer in (view, retuned)])
    assert snapshot(encode_json_model(model)) == snapshot(model)


def test_opencv_format_rejects_fern_view(view, tmp_path):
    with pytest.raises(HaarError, match=r"m\.xml: .*json"):
        save_model(Model([view]), tmp_path / "m.xml")
    assert not list(tmp_path.iterdir())


def encode_with_edits(view, *edits):
    """Return the file with the value at each dotted path replaced, or deleted if it is None."""
    document = json.loads(encode_json_model(Model([view])))
    document["views"][0]["ferns"] = {
        "tests": view.cascade.tests.ravel().tolist(),
        "votes": view.cascade.leaf_values.ravel().tolist(),
    }
    for path, value in edits:
        *parents, last = (int(key) if key.lstrip("-").isdigit() else key for key in path.split("."))
        section = document["views"][0]
        for key in parents:
            section = section[key]
        section[last] = value
        if value is None:
            del section[last]
    return json.dumps(document).encode()


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("width", 8, "cell that does not exist"),
        ("width", 14, "multiples of 4"),
        ("width", 516, "each side"),
        ("height", 8.0, "each side"),
        ("depth", 6, "out of range"),
        ("depth", 2, "lacks its leaf values"),
        ("angle", float("nan"), "angle must be"),
        ("label", 7, "must be text"),
        ("ferns.tests.0", -1, "cell that does not exist"),
        ("ferns.tests.0", CELL_COUNT, "cell that does not exist"),
        ("ferns.tests.1", -2, "cell that does not exist"),
        ("ferns.tests.1", 2**32, "invalid number"),
        ("ferns.tests.2", 128, "threshold must be"),
        ("ferns.tests.2", 0.5, "invalid number"),
        ("ferns.tests.2", None, "9 numbers a row"),
        ("ferns.votes.0", 128, "invalid number"),
        ("ferns.votes", [], "lacks its leaf values"),
        ("stages.starts.-1", 13, "do not cover"),
        ("stages.starts.1", 99, "is empty"),
        ("stages.starts.0", -1, "do not cover"),
        ("stages.thresholds.0", 2**15, "invalid number"),
        ("stages.thresholds.0", None, "lacks a threshold"),
        ("regression.cells.0", CELL_COUNT, "reads a cell"),
        ("regression.cells.0", -1, "reads a cell"),
        ("regression.cells.0", None, "needs its weights"),
        ("regression.weights.0", -(2**31), "too large"),
        ("regression.constants.0", 1e39, "invalid number"),
        ("regression.constants.0", None, "lacks an intercept"),
        ("regression", None, 'lacks "regression"'),
        ("sizes.box.0", 0, "box_size is out of range"),
        ("sizes.box.0", None, "box_size is out of range"),
        ("sizes.span.0", -1, "size_range is out of range"),
        ("sizes.calibration", [], "must increase"),
        ("sizes.calibration.2", 10, "must increase"),
        ("sizes.calibration.1", 1e4, "out of range"),
        ("scan.grouping", "opencv", "must have the grouping"),
        ("scan.first_scale", 0.01, "first_scale must be"),
        ("turn", {}, "unknown key"),
        ("ferns.tests", "not base64!", "not a list of numbers"),
        ("ferns.tests", "AAAA", "not a list of numbers"),
        ("ferns.votes", "AAAA", "8 numbers a row"),
        ("both_ways", 1, "true or false"),
        ("pictures", ["grey"], "must be one of"),
        ("proposer", 0, "an earlier view"),
        ("proposer", -1, "an earlier view"),
    ],
)
def test_loader_rejects_invalid_fern_view(view, path, value, message):
    with pytest.raises(HaarError, match=message):
        load_model(encode_with_edits(view, (path, value)))


@pytest.mark.parametrize(
    "edits",
    [
        {"sizes.box": [2, 2], "scan.first_scale": 0.5, "scan.scale_factor": 4, "scan.min_size": None},
        {"sizes.box": [2, 60], "scan.overhang": 0.4, "scan.min_size": None},
        {"width": 512, "angle": 45},
        {"height": 512, "ferns.tests.0": 18 * 6 * 256 - 1, "ferns.tests.1": 0},
        {"ferns.tests.0": CELL_COUNT - 1, "ferns.tests.1": 0, "ferns.tests.2": -128},
        {"regression.constants": [3e38, -3e38, -3e38, 3e38, 3e38]},
        {"regression.cells": [0], "regression.weights": [2**24, -(2**24)] * 2 + [0]},
        {"sizes.calibration": [1, 200], "ferns.votes": [127] * 96},
        {"sizes.calibration": [1e-30, -200, 3e38, -200], "ferns.votes": [-128] * 96},
        {
            "sizes.calibration": [1, 200],
            "ferns.votes": [127] * 96,
            "scoring.sum_weight": 1,
            "scoring.rotated_power": 8,
            "scoring.rotated_gain": 1000,
        },
        {"scoring.nms": [0, 0, 0], "scoring.rotated_nms": [0, 0, 0], "scoring.max_box_delta": 0},
        {"scoring.nms": [1, 1, 1], "scoring.rotated_nms": [1, 1, 1], "scoring.max_box_delta": 2},
    ],
)
def test_detector_runs_fern_view_at_limits(view, edits):
    model = load_model(encode_with_edits(view, ("stages.thresholds", [-32768] * 4), *edits.items()))
    detections = Detector(model, min_score=-np.inf).detect(generate_image(np.random.default_rng(0), 61, 47))
    assert len(detections) and np.isfinite([detections.scores, detections.angles]).all()
    assert np.abs(detections.boxes).max() < 1000
    assert draw_features(model).size


@pytest.fixture
def small_view():
    """Two ferns on a window of 4x2 cells."""
    red, edge = 8 * channels.REDNESS, 8 * (channels.FIRST_EDGE + 2)
    tests = [[(red + 1, -1, 64), (edge + 6, edge + 1, 0)], [(red + 1, red + 7, 3), (red, -1, 70)]]
    cascade = FernCascade(8, 4, tests, np.zeros((2, 4)), [0, 1, 2], [0, 0])
    view = FernView(cascade, (6, 3), "cell", angle=10, size_range=(0, 10 * 18**0.5))
    return view.replace_scan_params(angles=(0, 90), min_size=(12, 3), max_size=(600, 300), min_score=1.5)


def test_info_prints_fern_view_properties(small_view, tmp_path):
    save_model(Model([small_view]), tmp_path / "m.json")
    assert run_cli("info", tmp_path / "m.json", "--draw", tmp_path / "f.png").stdout.splitlines()[1:] == [
        "label      cell",
        "type       ferns on channels, soft cascade",
        "window     8x4",
        "box        6x3",
        "sizes      12x6 to 60x30",
        "angles     10, 100 degrees",
        "threshold  1.5",
        "substages  2",
        "ferns      2 of depth 2",
        "tests      4",
        "           3 redness",
        "           1 edge down",
    ]
    assert np.array_equal(cv2.imread(str(tmp_path / "f.png")), draw_features(Model([small_view])))


def test_montage_shows_cell_read_counts(small_view):
    read_counts = small_view.cascade.count_cell_reads(2)
    assert len(read_counts) == len(CHANNEL_NAMES) and read_counts.sum() == 6
    assert read_counts[CHANNEL_NAMES.index("redness")].tolist() == [[1, 2, 0, 0], [0, 0, 0, 1]]
    white = [(draw_features(Model([small_view]), count) == 255).all(axis=2).sum() for count in (1, 2)]
    assert np.round(np.array(white) / 60**2).tolist() == [3, 1]  # cells that have the maximum count


def test_rotate_adds_angles_and_mirror_is_involution(view, tmp_path, snapshot):
    save_model(Model([view]), tmp_path / "a.json")
    for source, target in ("ab", "bc"):
        arguments = (
            "rotate",
            tmp_path / f"{source}.json",
            "--mirror",
            "--angle",
            40,
            "-o",
            tmp_path / f"{target}.json",
        )
        assert run_cli(*arguments).exit_code == 0
    rotated = load_model(tmp_path / "b.json").view
    assert (rotated.angle, rotated.scan_params.angles) == (66.5, (0, -90))
    assert snapshot(tmp_path / "c.json") == snapshot(view)


def test_documentation_example_detects_red():
    text = (Path(__file__).parents[2] / "docs" / "formats.md").read_text(encoding="utf-8")
    [example] = [block for block in re.findall(r"(?s)```json\n(.*?)```", text) if '"ferns"' in block]
    image = np.full((40, 40, 3), 128, np.uint8)
    assert not len(Detector(example.encode()).detect(image))
    image[10:30, 10:30] = 0, 0, 255
    assert len(Detector(example.encode()).detect(image))
