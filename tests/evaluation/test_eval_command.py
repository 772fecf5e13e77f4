import json
import shutil
import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

import haarcli
from haarcli.cli.main import main
from haarcli.datasets import read_labels
from haarcli.evaluation import reports
from haarcli.model import SOFT_TREE_SCAN_PARAMS, TreeView


@pytest.fixture
def truth(tmp_path, demo_image, monkeypatch):
    """A labelled face, an unlabelled face, and a label without a face."""
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        cv2.imwrite(f"{name}.png", demo_image[:240, 100:340])
    cv2.imwrite("c.png", np.full((100, 100), 90, np.uint8))
    (tmp_path / "truth.csv").write_text(
        "image,x,y,w,h,angle\na.png,77,66,95,95,4\nb.png\nc.png,10,10,50,50,0\n"
    )
    return "truth.csv"


@pytest.fixture
def model(stock):
    return str(stock("frontalface_alt"))


def run_eval(*arguments):
    return CliRunner().invoke(main, ["eval", *arguments], catch_exceptions=False)


def test_json_output_has_expected_metrics(truth, model):
    summary = json.loads(run_eval(truth, "-m", model, "--format", "json", "--false-counts", "1,0").stdout)
    assert summary.pop("seconds") >= 0 <= summary.pop("ms_per_image")
    [class_summary] = summary.pop("classes").values()
    assert class_summary.items() < summary.items()
    assert 0 < summary.pop("ap_50_95") <= 25
    assert summary == {
        "model": model,
        "match": "centre",
        "iou": None,
        "images": 3,
        "objects": 2,
        "threshold": None,
        "hits": 1,
        "false": 1,
        "recall": 50,
        "precision": 50,
        "false_per_image": 0.3333,
        "median_angle_error": 4,
        "recall_at_false": {"0": 0, "1": 50},
        "recall_at_equal_error": 50,
        "average_precision": 25,
        "ap_50": 25,
        "f1": 50,
        "best_f1": 50,
        "confusion_matrix": {"classes": ["frontalface_alt"], "counts": [[1, 1], [1, 0]]},
        "outside_size_range": [],
    }


@pytest.mark.parametrize(
    ("options", "hits", "false"),
    [
        (["--iou", "0.5"], 1, 1),
        (["--iou", "0.99"], 0, 2),
        (["--min-size", "200x200"], 0, 0),
        (["--min-neighbors", "500"], 0, 0),
        (["--threads", "1", "--match", "uiuc"], 1, 1),
    ],
)
def test_options_affect_detection_and_matching(options, hits, false, truth, model):
    summary = json.loads(run_eval(truth, "-m", model, "--format", "json", *options).stdout)
    assert (summary["hits"], summary["false"]) == (hits, false)


def test_min_score_changes_counts_but_not_curve(truth, model):
    summary = haarcli.evaluate(truth, model, min_score=1e6).summary()
    assert (summary["hits"], summary["precision"], summary["recall_at_false"][5]) == (0, None, 50)


@pytest.mark.parametrize("options", [{}, {"min_neighbors": 0}])
@pytest.mark.parametrize("threshold", [-50, 50])
def test_soft_cascade_counts_equal_detector_output(threshold, options, truth, model):
    hard = haarcli.load_model(model).view.cascade
    summed = np.cumsum(hard.stage_thresholds)
    soft = TreeView(
        replace(hard, stage_thresholds=summed, cumulative=True), scan_params=SOFT_TREE_SCAN_PARAMS
    )
    soft = soft.replace_scan_params(min_score=threshold)
    result = haarcli.evaluate(truth, soft, **options)
    detector = haarcli.Detector(soft, **options)
    assert [len(m.boxes) for m in result.reported] == [len(detector.detect(i.load())) for i in result.images]
    assert result.curve.hits[-1] == 1


def test_recall_is_undefined_without_objects(truth, model, tmp_path):
    (tmp_path / "none.dat").write_text("b.png 0")
    summary = haarcli.evaluate("none.dat", model).summary()
    assert (summary["false"], summary["recall"], summary["average_precision"]) == (1, None, None)


def test_models_with_equal_names_are_numbered(truth, model, tmp_path):
    (tmp_path / "old").mkdir()
    models = [shutil.copy(model, name) for name in ("_m$^$.xml", "old/_m$^$.xml")]
    result = run_eval(".", "-m", models[0], "-m", models[1], "--plot", "out/roc.svg", "--mistakes", "out")
    rows = [line.split() for line in result.stdout.splitlines()]
    assert ["1-_m$^$", "2-_m$^$"] in rows
    assert ["Average", "precision", "(AP)", "25.0%", "25.0%"] in rows
    assert "2-_m$^$ (AP 25.0%)" in (tmp_path / "out/roc.svg").read_text()
    missed, false = (
        cv2.imread(f"out/2-_m$^$-{error_type}.png")[50:100, 50:100] for error_type in ("missed", "false")
    )
    assert np.all(missed == 90)
    assert false.std() > 10


def test_montage_limits_thumbnail_count(truth, model, monkeypatch):
    monkeypatch.setattr(reports, "MAX_THUMBNAIL_COUNT", 3)
    montage = reports.draw_false_positives(haarcli.evaluate(truth, model, min_neighbors=0))
    assert montage.shape == (2 * 162 + 2, 3 * 146 + 2, 3)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["a.png"], 1, "a.png: has no boxes"),
        (["gone.csv"], 1, "gone.csv: No such file"),
        (["truth.csv", "--plot", "a.png"], 1, "a.png: is also an input"),
        (["truth.csv", "--plot", "roc.txt"], 1, "must end in"),
        (["truth.csv", "--scale-factor", "0.9"], 2, "scale"),
        (["truth.csv", "--match", "uiuc", "--iou", "0.3"], 2, "cannot go with"),
        (["truth.csv", "--false-counts", "5,x"], 2, "not a list of counts"),
    ],
)
def test_invalid_arguments_report_error(arguments, status, message, truth, model):
    result = run_eval(*arguments, "-m", model)
    assert (result.exit_code, result.stdout) == (status, "")
    assert message in result.stderr


def test_plot_requires_matplotlib(truth, model, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = run_eval(truth, "-m", model, "--plot", "roc.png")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "pip install matplotlib" in result.stderr


def test_multi_label_model_requires_label_for_classless_boxes(truth, model):
    view = haarcli.load_model(model).view
    two_label_model, images = (
        haarcli.Model([replace(view, label="a"), replace(view, label="b")]),
        read_labels(truth),
    )
    with pytest.raises(haarcli.HaarError, match="finds 'a', 'b'; choose one"):
        haarcli.evaluate(images, two_label_model)
    selected, single_view = (
        haarcli.evaluate(images, two_label_model, label="b").summary(),
        haarcli.evaluate(images, view).summary(),
    )
    assert (selected["hits"], selected["false"]) == (single_view["hits"], single_view["false"])
