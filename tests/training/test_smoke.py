"""One small training for each backend, and one post-optimisation for each model type.

CI repeats this file with bounds checks and for the generic processor.
"""

from functools import cache

import pytest
from toy_data import make_square_sampler, write_shape_dataset

import haarcli

COMMON_OPTIONS = {"size": (16, 16), "num_pos": 300, "num_neg": 300, "mirror": False}
OPTIONS_BY_FEATURES = {
    "extended": {"stages": 4, "false_alarm": 0.1, "boost": "discrete", "postopt": True},
    "lbp": {"stages": 4, "false_alarm": 0.1},
    "planes": {"stages": 2},
    "single-stage": {"features": "planes", "stages": 2, "refine": False},
}

pytestmark = pytest.mark.xdist_group("smoke")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("smoke")
    write_shape_dataset(directory / "train", 12, make_square_sampler("flag"))
    for seed, name in enumerate(("tune", "test"), 1):
        write_shape_dataset(directory / name, 12, make_square_sampler("flag", "ring?"), seed)
    return directory


@pytest.fixture(scope="module")
def get_model(data):
    @cache
    def train_model(features):
        options = COMMON_OPTIONS | {"features": features} | OPTIONS_BY_FEATURES[features]
        return haarcli.train(data / "train", **options).model

    return train_model


def count_final_weak_classifiers(view):
    refiner = view.get_refiner()
    return len(refiner.classifier) if refiner else view.cascade.stage_starts[-1]


def measure_average_precision(model, directory):
    return haarcli.evaluate(directory, model).curve.average_precision()


@pytest.mark.parametrize("features", OPTIONS_BY_FEATURES)
def test_trained_model_detects_new_objects(data, get_model, features):
    assert measure_average_precision(get_model(features), data / "test") > 0.8


@pytest.mark.parametrize("features", ["extended", "planes", "single-stage"])
def test_postoptimised_model_detects_new_objects(data, get_model, features):
    original = get_model(features)
    tuned = haarcli.postopt(original, data / "tune", force=True).model
    assert count_final_weak_classifiers(tuned.view) > count_final_weak_classifiers(original.view)
    assert measure_average_precision(tuned, data / "test") > 0.9
