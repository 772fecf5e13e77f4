from dataclasses import fields, is_dataclass
from pathlib import Path

import cv2
import numpy as np
import pytest

from haarcli.model import HaarFeatures, LbpFeatures, TreeCascade, Trees
from haarcli.model.io import load_model

VERSION1 = Path(__file__).with_name("version1")


@pytest.fixture
def haar_cascade():
    """Two stages: a stump on an upright edge, then a two-node tree that also uses a tilted edge."""
    rects = [(0, 0, 0, 8, 6), (0, 4, 0, 4, 6), (1, 3, 0, 2, 2), (1, 3, 0, 1, 2)]
    features = HaarFeatures([0, 2, 4], rects, [-1, 2, -1, 2])
    trees = Trees(
        [0, 1, 3], [0, 1, 0], [(0, -1), (1, 0), (-1, -2)], [0.01, -0.2, 0.3], [-1, 1, 0.1, -0.7, 0.9]
    )
    return TreeCascade(8, 6, features, trees, [0, 1, 2], [-0.1, 0.25])


@pytest.fixture
def lbp_cascade():
    rng = np.random.default_rng(0)
    masks = rng.integers(-(2**31), 2**31, (3, 8))
    masks[0, :2] = -(2**31), 2**31 - 1
    trees = Trees([0, 1, 3], [0, 1, 0], [(0, -1), (0, 1), (-1, -2)], masks, [-1, 1, 0.1, -0.7, 0.9])
    return TreeCascade(9, 6, LbpFeatures([(0, 0, 3, 2), (2, 1, 1, 1)]), trees, [0, 1, 2], [0.5, 0.5])


@pytest.fixture
def rotated_soft_model():
    return load_model(VERSION1 / "soft_turned.json")


def _take_snapshot(value):
    if isinstance(value, tuple):
        return tuple(map(_take_snapshot, value))
    if is_dataclass(value):
        return {field.name: _take_snapshot(getattr(value, field.name)) for field in fields(value)}
    return (value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value


@pytest.fixture(scope="session")
def snapshot():
    """Converts a model, a view or a cascade to plain data that compares equal only if every bit does."""
    return lambda model: _take_snapshot(load_model(model))


@pytest.fixture
def opencv_detector(demo_image):
    """Gives OpenCV's ungrouped windows near the demo image's face, each with its last stage's sum."""

    def detect_windows(path):
        result = cv2.CascadeClassifier(str(path)).detectMultiScale3(
            demo_image[50:180, 160:290], 1.2, 0, outputRejectLevels=True
        )
        return sorted((*map(int, box), float(weight)) for box, _, weight in zip(*result, strict=True))

    return detect_windows
