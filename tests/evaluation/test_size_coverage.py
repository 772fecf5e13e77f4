"""The range of sizes that a detector searches, and the report of labelled objects outside it."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

import haarcli
from haarcli.cli.main import main
from haarcli.detection import Options, compute_search_range
from haarcli.model import HaarFeatures, ScanParams, TreeCascade, Trees, TreeView


@pytest.mark.parametrize("image_size", [(60, 45), (150, 200)])
@pytest.mark.parametrize("options", [{}, {"min_size": (30, 30)}, {"max_size": (40, 40), "scale_factor": 1.3}])
def test_tree_range_is_within_half_step_of_scanned_boxes(image_size, options):
    stump = Trees([0, 1], [0], [(0, -1)], [0], [1, 1])  # accepts every window
    cascade = TreeCascade(20, 20, HaarFeatures([0, 1], [(0, 0, 0, 2, 2)], [1]), stump, [0, 1], [0])
    view = TreeView(cascade, scan_params=ScanParams(min_contrast=0.1))
    image = np.random.default_rng(0).integers(0, 256, image_size[::-1], np.uint8)
    sizes = haarcli.Detector(view, min_neighbors=0, **options).detect(image).boxes[:, 2]
    minimum, maximum = compute_search_range([view], image_size, Options(**options))
    half_step = options.get("scale_factor", 1.1) ** 0.5
    assert minimum == pytest.approx(max(sizes.min() / half_step, options.get("min_size", [0])[0]))
    assert maximum == pytest.approx(min(sizes.max() * half_step, options.get("max_size", [np.inf])[0]))


def test_fern_range_depends_on_image_size_and_options():
    views = haarcli.load_model("face").views
    small, large = (compute_search_range(views, (side, side), Options()) for side in (100, 800))
    assert 12 < small.minimum == large.minimum < 17
    assert 100 < small.maximum < 160
    assert large.maximum == pytest.approx(8 * small.maximum, 0.01)
    limited = compute_search_range(views, (800, 800), Options(min_size=(50, 50), max_size=(90, 90)))
    assert 50 <= limited.minimum < 60 < 75 < limited.maximum <= 90  # the boxes are taller than wide
    assert compute_search_range(views, (4, 4), Options()).is_empty


@pytest.fixture
def run_eval(tmp_path, demo_image, monkeypatch):
    """Evaluates an image with a labelled face, and further `rows` of labels."""
    monkeypatch.chdir(tmp_path)
    cv2.imwrite("a.png", demo_image[:240, 100:340])
    cv2.imwrite("tiny.png", demo_image[:6, :6])

    def run_command(*arguments, rows=()):
        (tmp_path / "truth.csv").write_text("\n".join(["image,x,y,w,h", "a.png,77,66,95,95", *rows]))
        return CliRunner().invoke(main, ["eval", "truth.csv", *arguments], catch_exceptions=False).stdout

    return run_command


@pytest.mark.parametrize("model", ["face", "face-haar"])
@pytest.mark.parametrize(("option", "limit"), [("min_size", 170), ("max_size", 40)])
@pytest.mark.parametrize("is_stored", [False, True], ids=["option", "stored"])
def test_suggested_option_recovers_missed_object(run_eval, model, option, limit, is_stored):
    flag, arguments = "--" + option.replace("_", "-"), ["-m", "limited.json"]
    limits = {"min_size": None, "max_size": None, option: (limit, limit) if is_stored else None}
    loaded = haarcli.load_model(model)
    haarcli.save_model(
        replace(loaded, views=[view.replace_scan_params(**limits) for view in loaded.views]), "limited.json"
    )
    limited = arguments if is_stored else [*arguments, flag, str(limit)]
    [record] = json.loads(run_eval(*limited, "--format", "json"))["outside_size_range"]
    assert (record["option"], record["objects"], record["missed"], record["reachable"]) == (option, 1, 1, 1)
    low, high = record["extreme"]["searched"]
    assert record["extreme"]["size"] == 95
    assert not low <= 95 <= high
    report = run_eval(*limited)
    assert f"{low:g} to {high:g} px" in report
    assert f"{flag} {record['suggested']} extends the search to all of them" in report

    summary = json.loads(run_eval(*arguments, flag, str(record["suggested"]), "--format", "json"))
    assert (summary["hits"], summary["outside_size_range"]) == (1, [])


def test_report_separates_objects_that_no_option_reaches(run_eval):
    assert "sizes searched" not in run_eval()
    report = run_eval("--min-size", "50", rows=["a.png,0,0,30,30", "a.png,0,200,4,4", "a.png,200,0,5,5"])
    assert "Smaller than the sizes searched: 3 of 4 labelled objects, with 3 missed." in report
    assert "The smallest is 4 px" in report
    assert "--min-size 3 extends the search to 1 of them." in report
    assert "No --min-size reaches the others; enlarge the images" in report


def test_range_is_that_of_each_image(run_eval):
    report = run_eval("-m", "face-haar", rows=["tiny.png,0,0,6,6"])
    assert "1 of 2 labelled objects" in report
    assert "covered no size" in report
    assert "extends" not in report
