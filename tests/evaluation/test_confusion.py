"""The confusion matrix, and its text report."""

from pathlib import Path

import numpy as np
import pytest

from haarcli import Detections, HaarError
from haarcli.cli.eval_reports import MAX_LINE_WIDTH, format_confusion_matrix
from haarcli.datasets import LabelledImage
from haarcli.evaluation import ConfusionMatrix, Rule, compute_confusion_matrix


def make_boxes(positions):
    return np.array([(x, 0, 20, 20, 0) for x in positions], float).reshape(-1, 5)


def make_image(objects, ignored=()):
    """`objects` maps each box's x to its class."""
    labels = tuple(objects.values())
    return LabelledImage(Path("a.png"), "a.csv:1", make_boxes(objects), make_boxes(ignored), labels=labels)


def make_detections(*rows):
    """Each row is a box's x, its class and its score."""
    positions, labels, scores = zip(*rows, strict=True)
    boxes = make_boxes(positions)
    return Detections(
        boxes[:, :4].astype(np.int32),
        boxes[:, 4],
        np.array(scores, float),
        np.ones(len(rows)),
        np.array(labels),
    )


@pytest.mark.parametrize(
    ("detections", "expected"),
    [
        ([(0, "cat", 1)], [[1, 0, 0], [0, 0, 1], [0, 0, 0]]),
        ([(0, "DOG", 1)], [[0, 1, 0], [0, 0, 1], [0, 0, 0]]),
        ([(0, "dog", 0.9)], [[0, 0, 1], [0, 0, 1], [0, 0, 0]]),
        ([(200, "dog", 1)], [[0, 0, 1], [0, 0, 1], [0, 1, 0]]),
        ([(300, "dog", 1)], [[0, 0, 1], [0, 0, 1], [0, 0, 0]]),
        ([(0, "dog", 5), (0, "cat", 1)], [[1, 0, 0], [0, 0, 1], [0, 1, 0]]),
        ([(0, "dog", 5), (1, "dog", 4), (100, "cat", 1)], [[0, 1, 0], [1, 0, 0], [0, 1, 0]]),
        ([(0, "cat", 5), (100, "cat", 1)], [[1, 0, 0], [1, 0, 0], [0, 0, 0]]),
    ],
    ids=["hit", "confusion", "low-score", "false", "ignored", "second-label", "duplicate", "after-hit"],
)
def test_each_object_and_detection_is_counted_once(detections, expected):
    image = make_image({0: "cat", 100: "dog"}, ignored=[300])
    matrix = compute_confusion_matrix([image] * 2, [make_detections(*detections)] * 2, 1)
    assert matrix.classes == ("cat", "dog")
    np.testing.assert_array_equal(matrix.counts, 2 * np.array(expected))


def test_highest_score_claims_missed_object():
    found = make_detections((0, "ant", 1), (2, "dog", 2))
    matrix = compute_confusion_matrix([make_image({0: "cat"})], [found], 0)
    assert matrix.classes == ("cat", "ant", "dog")
    assert matrix.list_confusions() == [("cat", "dog", 1)]


def test_thresholds_by_class_and_rule_apply():
    images, found = [make_image({0: "cat", 100: "dog"})], [make_detections((4, "dog", 2), (104, "cat", 2))]
    matrix = compute_confusion_matrix(images, found, {"dog": 1, "cat": 3})
    assert (matrix.classes, matrix.list_confusions()) == (("dog", "cat"), [("cat", "dog", 1)])
    assert compute_confusion_matrix(images, found, 0, Rule("iou", 0.9)).list_confusions() == []


def test_empty_input_gives_background_only():
    assert compute_confusion_matrix([], [], 0).counts.tolist() == [[0]]
    matrix = compute_confusion_matrix(
        [make_image({0: "cat"}), make_image({})], [Detections.create_empty()] * 2, 0
    )
    assert matrix.counts.tolist() == [[0, 1], [0, 0]]


def test_invalid_input_is_rejected():
    with pytest.raises(HaarError, match="of 1 images, not of 0"):
        compute_confusion_matrix([make_image({})], [], 0)
    with pytest.raises(HaarError, match="without a class"):
        compute_confusion_matrix([make_image({0: None})], [make_detections((0, "a", 1), (0, "b", 1))], 0)


def test_small_matrix_has_named_columns():
    matrix = ConfusionMatrix(("cat", "dog"), np.array([[10, 2, 0], [0, 7, 1], [3, 0, 0]]))
    assert format_confusion_matrix(matrix)[1:] == [
        "              cat  dog  (background)",
        "cat            10    2             .",
        "dog             .    7             1",
        "(background)    3    .             .",
    ]


@pytest.mark.parametrize(("class_count", "marker"), [(2, "[2J1  "), (10, "#10"), (80, "largest entries")])
def test_report_fits_terminal_and_escapes_names(class_count, marker):
    names = tuple(f"class\x1b[2J{index}" for index in range(class_count))
    lines = format_confusion_matrix(ConfusionMatrix(names, np.full((class_count + 1,) * 2, 99)))
    assert marker in "\n".join(lines)
    assert len(lines) < 30
    assert all(line.isprintable() and len(line) <= MAX_LINE_WIDTH for line in lines)


def test_large_matrix_lists_largest_entries_and_totals():
    counts = np.diag([5] * 80 + [0])
    counts[np.arange(1, 13), 0], counts[7, -1], counts[-1, 9] = np.arange(1, 13), 4, 6
    lines = format_confusion_matrix(ConfusionMatrix(tuple(f"c{index}" for index in range(80)), counts))
    assert [" ".join(line.split()) for line in lines[1:]] == [
        "Detected as the labelled class 400",
        "Detected as another class (labelled -> detected) 78",
        *(f"c{count} -> c0 {count}" for count in range(12, 2, -1)),
        "(2 more) 3",
        "Not detected 4",
        "c7 4",
        "Detections of background 6",
        "c9 6",
    ]
