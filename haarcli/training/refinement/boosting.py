"""Gradient boosting of ferns with a vector in each leaf, for the classifier and the box regressor."""

from typing import NamedTuple

import numpy as np

from haarcli.jit import Kernel
from haarcli.model import PatchLayout, channels, ferns
from haarcli.model.patches import FEATURE_CHANNEL_COUNT
from haarcli.progress import ReportProgress
from haarcli.scan import OUTPUT_LANES, ChannelWindowBatch
from haarcli.training.backends.boosting import MAX_QUANTISED_LEAF, MIN_WEIGHT, resample_by_weight
from haarcli.training.backends.ferns import FERNS_PER_SUBSAMPLE, FernSelector
from haarcli.training.config.base import BoostingConfig

LEAF_COUNT = 2**ferns.MAX_FERN_DEPTH
NEIGHBOUR_COUNT = 10  # rectangles nearest to another, in position and shape
# The probabilities that a test's second feature is absent, in a neighbouring rectangle, in any rectangle,
# or in another channel.
TEST_KIND_PROBABILITIES = (0.25, 0.35, 0.15, 0.25)
GEOMETRY_TEST_FRACTION = 0.03  # on the aspect ratio or the size

_add_leaf_values = Kernel("training.refinement.kernels.add_leaf_values")
_sum_leaf_gradients = Kernel("training.refinement.kernels.sum_leaf_gradients")


class Loss(NamedTuple):
    huber_delta: float  # 0 selects the logistic loss
    joint_probability: float  # that a fern's tests are selected for the sum of all outputs


LOGISTIC_LOSS = Loss(0.0, 0.3)  # that sum separates objects of any class from the background
HUBER_LOSS = Loss(0.15, 0.0)


class PatchTestSampler:
    """Draws the pairs of features that tests compare."""

    def __init__(self, layout: PatchLayout) -> None:
        self._layout = layout
        edges = np.hstack([layout.rectangles[:, :2], layout.rectangles[:, :2] + layout.rectangles[:, 2:]])
        distances = ((edges[:, None] - edges) ** 2).sum(axis=2)
        self._neighbours = distances.argsort(axis=1, kind="stable")[:, 1 : NEIGHBOUR_COUNT + 1]

    def sample_features(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        rectangles, far = rng.integers(len(self._neighbours), size=(2, count))
        near = self._neighbours[rectangles, rng.integers(self._neighbours.shape[1], size=count)]
        lanes = rng.integers(FEATURE_CHANNEL_COUNT, size=count)
        other_lanes = np.where(
            lanes < channels.FIRST_EDGE,
            rng.integers(channels.FIRST_EDGE, size=count),
            rng.integers(channels.FIRST_EDGE, FEATURE_CHANNEL_COUNT, count),
        )
        first = rectangles * FEATURE_CHANNEL_COUNT + lanes
        second = rng.choice(len(TEST_KIND_PROBABILITIES), count, p=TEST_KIND_PROBABILITIES).choose(
            [
                first,
                near * FEATURE_CHANNEL_COUNT + lanes,
                far * FEATURE_CHANNEL_COUNT + lanes,
                rectangles * FEATURE_CHANNEL_COUNT + other_lanes,
            ]
        )
        is_geometric = rng.random(count) < GEOMETRY_TEST_FRACTION
        return (
            np.where(is_geometric, self._layout.aspect_feature + lanes % 2, first),
            np.where(is_geometric | (first == second), ferns.NO_CELL, second),
        )


class GradientBooster:
    """Adds ferns to `ensemble`, whose outputs on the samples of `batch` are `outputs`.

    A fern's tests are selected for one output, or for the sum of all. Its leaves take a Newton step in every
    output.
    """

    def __init__(
        self,
        batch: ChannelWindowBatch,
        layout: PatchLayout,
        config: BoostingConfig,
        loss: Loss,
        targets: np.ndarray,
        outputs: np.ndarray,
        unit: float,
        rng: np.random.Generator,
    ) -> None:
        self._selector, self._test_sampler = FernSelector(batch, config), PatchTestSampler(layout)
        self._config, self._unit, self._huber_delta, self._rng = config, unit, loss.huber_delta, rng
        self._output_count, self._joint_probability = targets.shape[1], loss.joint_probability
        padding = (0, 0), (0, -self._output_count % OUTPUT_LANES)
        self._targets, self._outputs = (
            np.pad(rows.astype(np.float32), padding) for rows in (targets, outputs)
        )
        self._residuals = np.empty_like(self._targets)
        self._apply_fern(np.zeros(len(targets), np.uint8), np.zeros(self._targets.shape[1]))

    def fit_ferns(self, fern_count: int, report: ReportProgress) -> tuple[np.ndarray, np.ndarray]:
        """Return the tests and leaf values of `fern_count` further ferns."""
        config, width = self._config, self._targets.shape[1]
        tests = np.empty((fern_count, ferns.MAX_FERN_DEPTH, 3), np.int32)
        leaf_values = np.empty((fern_count, LEAF_COUNT, self._output_count), np.int8)
        for index in range(fern_count):
            if index % FERNS_PER_SUBSAMPLE == 0:
                report(f"boosting fern {index + 1:,} of {fern_count:,}")
                indices, direction, sampled_residuals = self._resample_rows()
            weight_ratios = self._residuals[indices] @ direction / sampled_residuals
            tests[index], leaves = self._selector.select_fern(weight_ratios, self._rng)
            sums = np.zeros((LEAF_COUNT, 2, width), np.float32)
            is_logistic = int(not self._huber_delta)
            _sum_leaf_gradients(leaves, len(leaves), width, is_logistic, self._targets, self._residuals, sums)
            steps = config.learning_rate * sums[:, 0] / (sums[:, 1] + config.smoothing)
            steps = np.rint(steps / self._unit).clip(-MAX_QUANTISED_LEAF, MAX_QUANTISED_LEAF)
            leaf_values[index] = steps[:, : self._output_count]
            self._apply_fern(leaves, steps * self._unit)
        return tests, leaf_values

    def _apply_fern(self, leaves: np.ndarray, leaf_values: np.ndarray) -> None:
        _add_leaf_values(
            leaves,
            leaf_values.astype(np.float32),
            *self._targets.shape,
            float(self._huber_delta),
            self._targets,
            self._outputs,
            self._residuals,
        )

    def _resample_rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Draw a direction in output space, then samples by the size of their residual along it.

        Return the samples, whose first half has positive residuals, the direction, and those residuals.
        """
        rng, direction = self._rng, np.zeros(self._targets.shape[1], np.float32)
        if rng.random() < self._joint_probability:
            direction[: self._output_count] = 1
        else:
            losses = np.abs(self._residuals[:: 1 + len(self._residuals) // 4000, : self._output_count])
            losses = np.sqrt(losses.sum(axis=0, dtype=float)) + MIN_WEIGHT
            direction[rng.choice(self._output_count, p=losses / losses.sum())] = 1
        residuals, half = (self._residuals @ direction).astype(float), self._config.subsample_size // 2
        weights = np.concatenate([residuals, -residuals]).clip(MIN_WEIGHT)
        rows = resample_by_weight(weights, (half, half), rng, [len(residuals)])
        indices = rows % len(residuals)
        self._selector.set_subsample(
            indices, *self._test_sampler.sample_features(self._config.candidate_count, rng), rng
        )
        return indices, direction, np.where(rows < len(residuals), 1, -1) * weights[rows]
