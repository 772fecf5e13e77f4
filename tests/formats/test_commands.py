"""`haar info` and `haar convert`."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from haarcli.cli.main import main
from haarcli.inspection import WINDOW_COLOUR, describe_view, draw_features
from haarcli.model import HaarFeatures, Model, TreeView, lattices
from haarcli.model.io import load_model, save_model


def run_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_info_prints_tree_view_properties(haar_cascade, tmp_path):
    save_model(TreeView(haar_cascade, label="a\x1b[2J"), tmp_path / "m.json")
    assert run_cli("info", tmp_path / "m.json").stdout.splitlines() == [
        f"file       {tmp_path / 'm.json'}",
        r"label      a\x1b[2J",
        "type       Haar, hard cascade",
        "window     8x6",
        "stages     2",
        "trees      2 (3 nodes, depth up to 2)",
        "per stage  1 1",
        "features   2",
        "           1 upright edge",
        "           1 tilted edge",
    ]


@pytest.mark.parametrize(("model", "is_fern_model"), [("face", True), ("face-haar", False)])
def test_info_legend_defines_only_printed_headings(model, is_fern_model):
    legend = run_cli("info", model).stderr
    assert "  window: " in legend
    assert ("  tests: " in legend) == ("is a view" in legend) == is_fern_model


@pytest.mark.parametrize(
    ("fixture_name", "expected"),
    [("lbp_cascade", "2 LBP"), ("rotated_soft_model", "-26.5 degrees, in a 24x22")],
)
def test_info_draw_writes_montage(fixture_name, expected, request, tmp_path):
    model = request.getfixturevalue(fixture_name)
    save_model(model, tmp_path / "m.json")
    assert expected in run_cli("info", tmp_path / "m.json", "--draw", tmp_path / "f.png").stdout
    assert np.array_equal(cv2.imread(str(tmp_path / "f.png")), draw_features(load_model(model)))


def test_montage_shows_edge_feature_as_black_then_white(haar_cascade):
    montage = draw_features(load_model(replace(haar_cascade, width=12)), count=1)
    top, left = np.argwhere((montage == 0).all(-1)).min(0)
    expected = np.repeat([(0, 0, 0), (255, 255, 255), WINDOW_COLOUR], 80, axis=0)
    assert (montage[top : top + 120, left : left + 240] == expected).all()


def test_count_types_classifies_features_by_grid():
    shapes = {
        "upright edge": [(0, 0, 0, 2, 4), (0, 0, 2, 2, 2)],
        "upright line": [(0, 0, 0, 4, 2), (0, 1, 0, 2, 2)],
        "upright diagonal": [(0, 0, 0, 4, 4), (0, 0, 0, 2, 2), (0, 2, 2, 2, 2)],
        "upright other": [(0, 0, 0, 4, 4)],
        "tilted line": [(1, 3, 0, 1, 3), (1, 2, 1, 1, 1)],
        "tilted centre-surround": [(1, 3, 0, 3, 3), (1, 3, 2, 1, 1)],
        "mixed": [(0, 0, 0, 1, 1), (1, 3, 0, 1, 1)],
    }
    for feature_type, rects in shapes.items():
        features = HaarFeatures([0, len(rects), 2 * len(rects)], rects * 2, np.ones(2 * len(rects)))
        assert features.count_types() == {feature_type: 2}


def test_pixel_weights_match_opencv_tilted_integral(demo_image):
    window, (x, y, m, n) = demo_image[100:112, 200:212], (4, 1, 5, 3)
    integral = cv2.integral3(window)[2]
    expected = (
        integral[y, x] - integral[y + n, x - n] - integral[y + m, x + m] + integral[y + m + n, x + m - n]
    )
    weights = HaarFeatures([0, 1], [(lattices.TILTED, x, y, m, n)], [1]).compute_pixel_weights(0, 12, 12)
    assert (weights * window).sum() == expected


def test_convert_round_trips_old_layout(stock, tmp_path, snapshot):
    name = "license_plate_rus_16stages"
    assert run_cli("convert", name, "-o", tmp_path / "a.json", "--label", "plate").exit_code == 0
    assert run_cli("convert", tmp_path / "a.json", "-o", tmp_path / "b.xml").exit_code == 0
    assert run_cli("convert", tmp_path / "b.xml", "-o", tmp_path / "c.xml", "--old-layout").exit_code == 0
    assert "<internalNodes>" in (tmp_path / "b.xml").read_text()
    assert "<left_val>" in (tmp_path / "c.xml").read_text()
    assert snapshot(load_model(tmp_path / "c.xml")) == snapshot(
        replace(load_model(stock(name)).view, label="plate")
    )


@pytest.mark.parametrize("command", [("convert", "-o"), ("info", "--draw")])
def test_command_rejects_input_as_output(command, haar_cascade, tmp_path):
    save_model(haar_cascade, tmp_path / "m.xml")
    result = run_cli(command[0], tmp_path / "m.xml", command[1], tmp_path / "." / "m.xml")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "is also an input" in result.stderr


def test_info_and_convert_handle_multiple_labels(haar_cascade, lbp_cascade, tmp_path):
    path = tmp_path / "m.json"
    save_model(Model([TreeView(haar_cascade, "a"), TreeView(lbp_cascade, "b")]), path)
    lines = run_cli("info", path, "--draw", tmp_path / "f.png").stdout.splitlines()
    assert [line.split()[1] for line in lines if line.startswith(("label", "window"))] == [
        "a",
        "8x6",
        "b",
        "9x6",
    ]
    assert len(cv2.imread(str(tmp_path / "f.png"))) == sum(
        len(draw_features(load_model(cascade))) for cascade in (haar_cascade, lbp_cascade)
    )
    assert "would merge them" in run_cli("convert", path, "-o", tmp_path / "n.json", "--label", "c").stderr


def test_describe_view_reports_substages_of_soft_cascade(rotated_soft_model):
    properties = describe_view(rotated_soft_model.view)
    assert properties["substages"] == "2" and "stages" not in properties
