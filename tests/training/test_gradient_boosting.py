"""Gradient boosting of ferns with vector leaves, against Newton steps in double precision."""

import naive_channels
import numpy as np
import pytest
from random_ferns import generate_layout

from haarcli.scan import ChannelWindowBatch
from haarcli.training.config.base import BoostingConfig
from haarcli.training.refinement.boosting import HUBER_LOSS, LOGISTIC_LOSS, GradientBooster

CONFIG = BoostingConfig(learning_rate=0.5, smoothing=3.0, candidate_count=256, subsample_size=512)
LAYOUT = generate_layout(np.random.default_rng(0), count=0)
LOSSES = {"logistic": (LOGISTIC_LOSS, 2**-7), "huber": (HUBER_LOSS, 2**-11)}


def fit_ferns(loss, unit, features, targets, outputs, fern_count):
    booster = GradientBooster(
        ChannelWindowBatch(features), LAYOUT, CONFIG, loss, targets, outputs, unit, np.random.default_rng(1)
    )
    return booster.fit_ferns(fern_count, lambda index: None)


def compute_derivatives(loss, targets, outputs):
    """Return the negative gradients and the second derivatives."""
    if loss.huber_delta:
        return (targets - outputs).clip(-loss.huber_delta, loss.huber_delta), np.ones_like(outputs)
    probabilities = 1 / (1 + np.exp(-outputs))
    return targets - probabilities, probabilities * (1 - probabilities)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(("row_count", "output_count"), [(1, 1), (333, 4), (500, 8), (777, 19)])
def test_leaf_values_are_quantised_newton_steps(name, row_count, output_count):
    rng, (loss, unit) = np.random.default_rng(2), LOSSES[name]
    features = rng.integers(128, size=(row_count, 64), dtype=np.uint8)
    targets = rng.random((row_count, output_count))
    outputs = rng.normal(0.5, 0.2 if loss.huber_delta else 1.5, targets.shape)
    if not loss.huber_delta:
        outputs[::50] *= 500  # beyond the range of the kernel's approximation of exp
    tests, leaf_values = fit_ferns(loss, unit, features, targets, outputs, 10)
    assert leaf_values.any()
    for values, leaves in zip(leaf_values, naive_channels.compute_leaf_indices(features, tests), strict=True):
        gradients, curvatures = compute_derivatives(loss, targets, outputs.clip(-50, 50))
        members = np.eye(32)[leaves].T
        steps = CONFIG.learning_rate * (members @ gradients) / (members @ curvatures + CONFIG.smoothing)
        assert np.abs(values - (steps / unit).clip(-127, 127)).max() < 1
        outputs = outputs + unit * values[leaves]


@pytest.mark.parametrize("name", LOSSES)
def test_each_output_learns_its_own_feature(name):
    rng, (loss, unit) = np.random.default_rng(3), LOSSES[name]
    features = rng.integers(128, size=(3000, 64), dtype=np.uint8)
    is_high = features.take([3, 20, 41], axis=1) >= 64
    targets = is_high * 0.2 - 0.1 if loss.huber_delta else is_high * 1.0
    tests, leaf_values = fit_ferns(loss, unit, features[:2000], targets[:2000], np.zeros((2000, 3)), 96)
    leaves = naive_channels.compute_leaf_indices(features[2000:], tests)
    sums = leaf_values[np.arange(len(tests))[:, None], leaves].sum(axis=0)
    assert ((sums > 0) == is_high[2000:]).mean(axis=0).min() > 0.9
