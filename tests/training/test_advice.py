"""The causes that training names for held-out errors, and its warning about uncertain figures."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from haarcli import Detections
from haarcli.datasets import LabelledImage
from haarcli.evaluation import Rule, match
from haarcli.training.advice import list_advice
from haarcli.training.cascade_trainer import ALL_STAGES_TRAINED
from haarcli.training.trained_class import TrainedClass
from haarcli.training.validation.matching import ImageResult

OBJECTS = {"cat": (0, 0, 40, 40), "dog": (100, 0, 40, 40)}
CAUSES = "missing labels", "confused classes", "loose boxes", "too few examples"


def make_class(label, false_box=None, *, image_count=40, object_count=500, group_count=40, found_every=1):
    """Each image has the `OBJECTS`. `false_box` outscores the hit in every second image."""
    results = []
    for index in range(image_count):
        rows = [(*false_box, 9.0)] * (index % 2) if false_box else []
        rows = np.reshape(rows + [(*OBJECTS[label], 5.0)] * (index % found_every == 0), (-1, 5))
        counts = np.ones(len(rows), int)
        found = Detections(rows[:, :4], counts * 0.0, rows[:, 4], counts, np.full(len(rows), label))
        image = LabelledImage(Path(f"{index}.png"), "", np.array([(*OBJECTS[label], 0.0)]))
        results.append(ImageResult(image, match(image.boxes, found, Rule("iou")), counts, 10**5))
    views, groups = [SimpleNamespace(label=label)], [index % group_count for index in range(image_count)]
    return TrainedClass(views, object_count, 4, ALL_STAGES_TRAINED, results, groups, 2.0, True, 0.0)


@pytest.mark.parametrize(
    ("false_box", "expected"),
    [
        ((200, 200, 40, 40), "missing labels"),
        (OBJECTS["dog"], "confused classes"),
        ((20, 0, 40, 40), "loose boxes"),
    ],
)
def test_only_actual_cause_is_named(false_box, expected):
    lines = list_advice([make_class("cat", false_box), make_class("dog")])
    [line] = [line for line in lines if line.startswith(tuple(OBJECTS))]
    assert line.startswith("cat: ") and [cause for cause in CAUSES if cause in line] == [expected]
    assert ("most often dog" in line) == (expected == "confused classes")


def test_classes_with_few_examples_share_one_line():
    classes = [make_class(label, object_count=60, found_every=2) for label in OBJECTS]
    assert list_advice(classes)[0].startswith("cat, dog: too few examples")


def test_accurate_and_well_measured_class_gets_no_advice():
    assert list_advice([make_class("cat")]) == []


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"image_count": 8}, "cat is measured on only 8 objects"),
        ({"group_count": 3}, "only 3 distinct scenes"),
        ({"found_every": 2}, "varies much"),
    ],
)
def test_uncertain_average_precision_is_explained(options, expected):
    assert expected in list_advice([make_class("cat", **options)])[-1]
