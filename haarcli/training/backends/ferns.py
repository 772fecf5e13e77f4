"""The backend of channel features, whose weak classifiers are ferns.

A fern's test compares one cell, or the difference of two cells in one channel, with a threshold.
"""

from collections.abc import Mapping

import numpy as np

from haarcli.jit import Kernel
from haarcli.model import FernCascade, FernView, Size, ferns
from haarcli.model.channels import CELL_SIDE, CHANNEL_COUNT, CONTRAST
from haarcli.scan import ChannelWindowBatch, ChannelWindowSampler, score_channel_windows
from haarcli.training.backends.base import FeatureBackend
from haarcli.training.backends.boosting import Booster, WeakClassifier, resample_by_weight
from haarcli.training.config.base import BoostingConfig
from haarcli.training.config.ferns import FernConfig

FERNS_PER_SUBSAMPLE = 8  # evaluating the candidate tests dominates, so their results are reused
MAX_WEIGHT_GROWTH = 1.3  # factor since the subsample was drawn, up to which a window's weight counts in full
CONTRAST_TEST_FRACTION = 0.125  # of the candidate tests; this channel is the only unsmoothed one
PAIR_TEST_FRACTION = 0.7  # of the candidate tests, which compare two cells
NEAR_PAIR_FRACTION = 0.6  # of those, whose cells are within MAX_NEAR_DISTANCE
MAX_NEAR_DISTANCE = 3  # cells

_select_fern_tests = Kernel("training.backends.kernels.ferns.select_fern_tests")


class FernSelector:
    """Selects a fern's tests one depth at a time, among random tests, on windows resampled by weight.

    The resampled windows have equal weights, so that evaluating a split is counting bits.
    """

    def __init__(self, batch: ChannelWindowBatch, config: BoostingConfig) -> None:
        self._batch, self._depth = batch, config.depth
        self._leaf_masks = np.zeros((2**config.depth, config.subsample_size // 32), np.int32)
        self._true_counts = np.empty(config.candidate_count << config.depth, np.int32)

    def set_subsample(
        self, indices: np.ndarray, first: np.ndarray, second: np.ndarray, rng: np.random.Generator
    ) -> None:
        """Evaluate tests of the cells `first` and `second` on the windows at `indices`, positives first.

        Each threshold lies between the values of two of those windows, so that it splits them.
        """
        windows, examples = self._batch.windows, rng.choice(indices, (2, len(first)))
        values = windows[examples, first].astype(int) - windows[examples, second] * (second != ferns.NO_CELL)
        thresholds = (values.sum(axis=0) // 2 + 1).clip(max=np.iinfo(np.int8).max)
        self._tests = np.column_stack([first, second, thresholds])
        self._results = self._batch.evaluate_tests(self._tests, indices)

    def select_fern(
        self, weight_ratios: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a fern's tests, and the leaf of every window.

        `weight_ratios` are the factors by which the subsample's weights have changed since it was drawn.
        Rejection sampling by them approximates a new subsample.
        """
        depth, masks = self._depth, self._leaf_masks
        is_kept = weight_ratios > MAX_WEIGHT_GROWTH * rng.random(len(weight_ratios))
        masks[0] = np.packbits(is_kept, bitorder="little").view(np.int32)
        selected, totals = np.zeros(depth, np.int64), np.empty(2**depth, np.int64)
        _select_fern_tests(
            self._results, len(self._tests), masks.shape[1], depth, masks, totals, self._true_counts, selected
        )
        tests = self._tests[selected]
        return tests, self._batch.compute_leaf_indices(tests[None])[0]


class FernLearner:
    """The weak learner of a fern cascade."""

    def __init__(
        self, batch: ChannelWindowBatch, positive_count: int, window_size: Size, config: BoostingConfig
    ) -> None:
        self._selector, self._config = FernSelector(batch, config), config
        self._positive_count, self._window_size = positive_count, window_size
        self._fern_count = 0

    def fit_weak_classifier(self, weights: np.ndarray, rng: np.random.Generator) -> WeakClassifier:
        if self._fern_count % FERNS_PER_SUBSAMPLE == 0:
            half = self._config.subsample_size // 2
            self._indices = resample_by_weight(weights, (half, half), rng, [self._positive_count])
            self._sampled_weights = weights[self._indices]
            self._selector.set_subsample(self._indices, *self._sample_cells(rng), rng)
        self._fern_count += 1
        tests, leaves = self._selector.select_fern(weights[self._indices] / self._sampled_weights, rng)
        return WeakClassifier(tests, leaves, 2**self._config.depth)

    def _sample_cells(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        count, (column_count, row_count) = (
            self._config.candidate_count,
            np.array(self._window_size) // CELL_SIDE,
        )
        is_contrast = rng.random(count) < CONTRAST_TEST_FRACTION
        channels = np.where(is_contrast, CONTRAST, rng.integers(CHANNEL_COUNT, size=count))
        first_points, far_points = rng.integers((column_count, row_count), size=(2, count, 2))
        near_points = first_points + rng.integers(-MAX_NEAR_DISTANCE, MAX_NEAR_DISTANCE + 1, (count, 2))
        near_points = near_points.clip(0, (column_count - 1, row_count - 1))
        second_points = np.where(rng.random((count, 1)) < NEAR_PAIR_FRACTION, near_points, far_points)
        first, second = (
            channels * row_count * column_count + points @ (1, column_count)
            for points in (first_points, second_points)
        )
        is_pair = ((rng.random(count) < PAIR_TEST_FRACTION) | (channels == CONTRAST)) & (first != second)
        return first, np.where(is_pair, second, ferns.NO_CELL)


class FernBackend(FeatureBackend[FernView, FernCascade]):
    """Windows are rows of channel cells. A window's score is the sum of its leaf values."""

    config: FernConfig

    def create_empty_view(self) -> FernView:
        config, depth = self.config, self.config.boosting.depth
        tests, leaf_values = np.zeros((1, depth, 3)), np.zeros((1, 2**depth))
        return FernView(
            FernCascade(*config.window_size, tests, leaf_values, np.array([0, 1]), np.zeros(1)),
            config.box_size,
            config.label,
            config.scan_params,
            size_range=config.size_range,
            horizontal_flip=config.horizontal_flip,
        )

    def create_window_sampler(self, view: FernView) -> ChannelWindowSampler:
        return ChannelWindowSampler(view, self.config.angles)

    def score_windows(self, view: FernView, windows: np.ndarray) -> np.ndarray:
        return score_channel_windows(view.cascade, windows, self.threads)

    def reshape_to_channels(self, windows: np.ndarray) -> np.ndarray:
        column_count, row_count = np.array(self.config.window_size) // CELL_SIDE
        cells = windows[:, : CHANNEL_COUNT * row_count * column_count]
        return cells.reshape(len(windows), CHANNEL_COUNT, row_count, column_count)

    def create_booster(
        self,
        windows: np.ndarray,
        positive_count: int,
        initial_scores: np.ndarray,
        boosting: BoostingConfig,
        rng: np.random.Generator,
    ) -> Booster:
        learner = FernLearner(
            ChannelWindowBatch(windows, self.threads), positive_count, self.config.window_size, boosting
        )
        return Booster(learner, boosting, positive_count, initial_scores, rng, ferns.LEAF_UNIT)

    def build_stage(self, booster: Booster, thresholds: Mapping[int, float]) -> FernCascade:
        return FernCascade(
            *self.config.window_size,
            np.array(booster.splits),
            np.array(booster.leaf_values) / ferns.LEAF_UNIT,
            np.array([0, *thresholds]),
            quantise_thresholds(np.array([*thresholds.values()]) / ferns.LEAF_UNIT),
        )

    def append_stage(self, cascade: FernCascade, stage: FernCascade) -> FernCascade:
        return cascade.append_stages(stage)

    def compute_stage_sums(self, cascade: FernCascade, windows: np.ndarray) -> np.ndarray:
        """Return the (stages, windows) cumulative sums in leaf units, without rejection."""
        leaf_indices = ChannelWindowBatch(windows, self.threads).compute_leaf_indices(cascade.tests)
        outputs = np.take_along_axis(cascade.leaf_values, leaf_indices, axis=1)
        return np.add.reduceat(outputs, cascade.stage_starts[:-1], dtype=np.int32).cumsum(axis=0)


def quantise_thresholds(thresholds: np.ndarray) -> np.ndarray:
    """Round rejection thresholds in leaf units down, into the range of int16."""
    return np.floor(thresholds).clip(-(2**15), 2**15 - 1)
