"""Evaluation of multi-class models."""

import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from random_ferns import generate_fern_view, generate_image

import haarcli
from haarcli.cli.main import main
from haarcli.datasets import read_labels


def run_eval(*arguments):
    return CliRunner().invoke(main, ["eval", *arguments], catch_exceptions=False)


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    """A random model of three classes. Half of its boxes in classes a and b are labelled, with size noise."""
    dataset_directory, rng, rows = (
        tmp_path_factory.mktemp("set"),
        np.random.default_rng(0),
        ["image,x,y,w,h,label"],
    )
    calibration = [(1, 0), (100, 1)]  # pycocotools ranks equal scores by their order
    views = [
        generate_fern_view(rng, stage_count=8, box_size=(20, 20), label=name, calibration=calibration)
        for name in "abc"
    ]
    model = haarcli.Model(
        [v.replace_scan_params(min_score=s, max_size=(40, 40)) for v, s in zip(views, (2, 3, 4), strict=True)]
    )
    haarcli.save_model(model, dataset_directory / "m.json")
    haarcli.save_model(model.views[1], dataset_directory / "b.json")
    haarcli.save_model(replace(model.views[1], label="other"), dataset_directory / "other.json")
    for index in range(4):
        cv2.imwrite(str(dataset_directory / f"{index}.png"), image := generate_image(rng, 160, 120))
        all_detections = haarcli.Detector(model, min_score=-np.inf).detect(image)
        for record in all_detections[
            (rng.random(len(all_detections)) < 0.5) & (all_detections.labels != "c")
        ].records():
            box = [record[key] * rng.uniform(0.8, 1.1) if key in "wh" else record[key] for key in "xywh"]
            rows.append(",".join(map(str, [f"{index}.png", *box, record["label"].replace("a", "A")])))
    (dataset_directory / "truth.csv").write_text("\n".join(rows))
    return dataset_directory


@pytest.fixture(autouse=True)
def working_directory(dataset_directory, monkeypatch):
    monkeypatch.chdir(dataset_directory)


def compute_summary(*arguments):
    return json.loads(run_eval("truth.csv", "--format", "json", *arguments).stdout)


def make_coco(annotations):
    coco = COCO()
    coco.dataset = {
        "images": [{"id": index} for index in range(4)],
        "categories": [{"id": 1}],
        "annotations": [
            {"id": n, "category_id": 1, "area": 1, "iscrowd": 0, **annotation}
            for n, annotation in enumerate(annotations, 1)
        ],
    }
    coco.createIndex()
    return coco


def test_class_and_mean_average_precision_equal_pycocotools():
    summary, expected = compute_summary("-m", "m.json"), []
    detector = haarcli.Detector("m.json", min_score=-np.inf)
    for name in "ab":
        truths, detections = [], []
        for image_id, image in enumerate(read_labels("truth.csv", label=name)):
            all_detections = detector.detect(cv2.imread(str(image.path)))
            class_detections = all_detections[all_detections.labels == name]
            truths += [{"image_id": image_id, "bbox": box} for box in image.boxes[:, :4].tolist()]
            pairs = zip(class_detections.boxes.tolist(), class_detections.scores, strict=True)
            detections += [{"image_id": image_id, "bbox": box, "score": score} for box, score in pairs]
        reference = COCOeval(make_coco(truths), make_coco(detections), "bbox")
        reference.params.recThrs = np.arange(1, len(truths) + 1) / len(truths)  # every recall, not 101
        reference.evaluate()
        reference.accumulate()
        precision = 100 * reference.eval["precision"][:, :, 0, 0, -1]
        expected.append((precision[0].mean(), precision.mean()))
    actual = [
        (record["ap_50"], record["ap_50_95"]) for record in (*map(summary["classes"].get, "ab"), summary)
    ]
    assert 5 < actual[2][1] < actual[2][0] < 95
    np.testing.assert_allclose(actual, [*expected, np.mean(expected, axis=0)], atol=0.051)


def test_totals_sum_class_counts_at_class_thresholds():
    summary = compute_summary("-m", "m.json")
    classes = summary["classes"]
    assert [record["threshold"] for record in classes.values()] == [2, 3, 4]
    assert (classes["c"]["objects"], classes["c"]["ap_50"]) == (0, None)
    for key in ("objects", "hits", "false"):
        assert summary[key] == sum(record[key] for record in classes.values())
    all_detections = [haarcli.Detector("m.json").detect(cv2.imread(f"{index}.png")) for index in range(4)]
    assert summary["hits"] + summary["false"] == sum(map(len, all_detections))
    missed = sum(
        len(record.get_missed_boxes()) for record in haarcli.evaluate("truth.csv", "m.json").reported
    )
    assert missed == summary["objects"] - summary["hits"]


def test_label_option_and_single_label_model_select_class():
    all_classes = compute_summary("-m", "m.json")["classes"]
    assert compute_summary("-m", "m.json", "--label", "B", "--label", "a")["classes"] == {
        k: all_classes[k] for k in "ba"
    }
    for arguments in (["m.json", "--label", "b"], ["b.json"], ["other.json", "--label", "b"]):
        assert compute_summary("-m", *arguments)["classes"] == {"b": all_classes["b"]}


def test_table_has_row_per_class(tmp_path):
    outputs = "--plot", str(tmp_path / "roc.svg"), "--mistakes", str(tmp_path)
    rows = [
        line.split()
        for line in run_eval("truth.csv", "-m", "m.json", "-m", "b.json", *outputs).stdout.splitlines()
    ]
    summary = compute_summary("-m", "m.json")
    for title, key in (("Mean AP at IoU 0.5", "ap_50"), ("Mean AP over IoU 0.5 to 0.95", "ap_50_95")):
        mean, a, b = (f"{record[key]}%" for record in (summary, *map(summary["classes"].get, "ab")))
        first = rows.index([*title.split(), mean, b])
        assert rows[first + 1 : first + 4] == [["a", a, "-"], ["b", b, b], ["c", "-", "-"]]
    assert "m, a (AP" in (tmp_path / "roc.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["other.json"],
            "the model finds 'other', but the classes here are 'A', 'b'; choose one with --label",
        ),
        (["b.json", "--label", "a", "--label", "b"], "the model finds 'b', not 'a'"),
        (["m.json", "--label", "d"], "no boxes of class 'd'"),
    ],
)
def test_eval_rejects_unpaired_classes(arguments, message):
    result = run_eval("truth.csv", "-m", *arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


def test_confusion_matrix_agrees_with_class_counts():
    lines = Path("truth.csv").read_text().splitlines()
    Path("swapped.csv").write_text(
        "\n".join(line.replace(",A", ",b") if index % 2 else line for index, line in enumerate(lines))
    )
    summary = json.loads(run_eval("swapped.csv", "-m", "m.json", "--format", "json").stdout)
    assert summary["confusion_matrix"]["classes"] == list("abc")
    counts = np.array(summary["confusion_matrix"]["counts"])
    assert counts[1, 0] > 0
    for index, record in enumerate(summary["classes"].values()):
        assert counts[index, index] == record["hits"]
        assert counts[index].sum() == record["objects"]
        assert counts[:, index].sum() == record["hits"] + record["false"]

    report = run_eval("swapped.csv", "-m", "m.json", "-m", "b.json").stdout
    assert report.count("Confusion matrix") == report.count("m: Confusion matrix") == 1
    assert ["b", *(str(count or ".") for count in counts[1])] in [
        line.split() for line in report.splitlines()
    ]
