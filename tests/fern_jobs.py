"""Small fern trainings, and checks of their models."""

import math

import numpy as np
import pytest
from click.testing import CliRunner
from toy_data import draw_shapes

import haarcli
from haarcli.cli.main import main
from haarcli.training.config import refinement

SMALL_OPTIONS = {"stages": 3, "num_pos": 400, "num_neg": 400, "mirror": False, "soft": True}
TINY_OPTIONS = SMALL_OPTIONS | {"size": (16, 16), "stages": 1, "num_pos": 100, "num_neg": 100}

shares_multiclass_model = pytest.mark.xdist_group("multiclass_ferns")


def train_ferns(pos, output=None, neg=None, **options):
    return haarcli.train(pos, neg, output, **SMALL_OPTIONS | options)


def lower_large_set_limits(monkeypatch):
    monkeypatch.setattr(refinement, "LARGE_SET_IMAGE_COUNT", 12)
    monkeypatch.setattr(refinement, "LARGE_SET_OBJECT_COUNT", 12)


def run_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def evaluate_model(model, directory, **options):
    return haarcli.evaluate(directory, model, match="iou", **options).summary()


def draw_test_image(*shapes):
    return draw_shapes(np.random.default_rng(5), *shapes)


def is_detected(model, shape, **options):
    """Whether the best box in a new image is on `shape`, at its angle modulo 180 degrees."""
    image, [(x, y, width, height, angle)] = draw_test_image(shape)
    best = haarcli.Detector(model, min_score=-math.inf, **options).detect(image)[:1]
    box_errors = np.abs(best.boxes - (x, y, width, height)).max(axis=1)
    angle_errors = np.abs((best.angles - angle + 90) % 180 - 90)
    return bool(((box_errors < 0.25 * max(width, height)) & (angle_errors < 15)).any())
