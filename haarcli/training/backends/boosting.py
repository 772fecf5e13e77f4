"""Discrete, Real and Gentle AdaBoost, over any weak learner."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from haarcli.model import THRESHOLD_TOLERANCE
from haarcli.training.config.base import BoostingConfig

MIN_ERROR = 1e-5  # weighted error; bounds the alpha of a perfect tree
MIN_WEIGHT = 1e-30  # keeps weights clear of float32 denormals
MAX_INITIAL_LOG_WEIGHT = 8.0  # over the class's median, for the scores that a soft cascade carries in
MAX_QUANTISED_LEAF = 127  # a signed byte


class WeakClassifier(NamedTuple):
    """A partition of the windows into leaves. The booster assigns the leaf values."""

    splits: Any  # only the backend that fitted them reads them
    leaf_indices: np.ndarray  # for each window
    leaf_count: int


class WeakLearner(Protocol):
    def fit_weak_classifier(self, weights: np.ndarray, rng: np.random.Generator) -> WeakClassifier | None:
        """Fit to the windows' `weights`, positives first. Return None if no feature separates them."""


class Booster:
    """Adds weak classifiers to one stage. `scores` are the windows' sums so far, positives first."""

    def __init__(
        self,
        learner: WeakLearner,
        config: BoostingConfig,
        positive_count: int,
        initial_scores: np.ndarray,
        rng: np.random.Generator,
        leaf_unit: float | None = None,
    ) -> None:
        """With a `leaf_unit`, leaf values are quantised to signed bytes of that unit."""
        self._learner, self._config, self._rng, self._leaf_unit = learner, config, rng, leaf_unit
        self.positive_count, self.scores = positive_count, initial_scores.copy()
        self.splits: list[Any] = []
        self.leaf_values: list[np.ndarray] = []
        self._classes = slice(positive_count), slice(positive_count, None)
        class_sizes = positive_count, len(self.scores) - positive_count
        self._labels = np.repeat([1.0, -1.0], class_sizes)
        self._medians = np.repeat([np.median(self.scores[rows]) for rows in self._classes], class_sizes)
        self._weights = self._compute_balanced_weights(config.max_log_weight or MAX_INITIAL_LOG_WEIGHT)

    def __len__(self) -> int:
        return len(self.splits)

    def run_round(self) -> bool:
        """Add one weak classifier. Return False if no feature separates the windows."""
        config, classifier = self._config, self._learner.fit_weak_classifier(self._weights, self._rng)
        if classifier is None:
            return False
        positive_weights, negative_weights = (
            np.bincount(classifier.leaf_indices[rows], self._weights[rows], classifier.leaf_count)
            for rows in self._classes
        )
        leaf_values = self._compute_leaf_values(positive_weights, negative_weights) * config.learning_rate
        leaf_values = leaf_values.astype(np.float32).astype(np.float64)
        if unit := self._leaf_unit:
            leaf_values = np.rint(leaf_values / unit).clip(-MAX_QUANTISED_LEAF, MAX_QUANTISED_LEAF) * unit
        outputs = leaf_values.take(classifier.leaf_indices)
        self.scores += outputs
        if config.max_log_weight:
            self._weights = self._compute_balanced_weights(config.max_log_weight)
        else:
            # Discrete AdaBoost multiplies its errors by exp(alpha), which is exp(-y f / 2), renormalised.
            self._weights *= np.exp(-self._labels * outputs * (0.5 if config.algorithm == "discrete" else 1))
            self._weights = np.maximum(self._weights / self._weights.sum(), MIN_WEIGHT)
        self.splits.append(classifier.splits)
        self.leaf_values.append(leaf_values)
        return True

    def _compute_balanced_weights(self, max_log_weight: float) -> np.ndarray:
        weights = np.exp(np.minimum(self._labels * (self._medians - self.scores), max_log_weight))
        for rows in self._classes:
            weights[rows] /= 2 * weights[rows].sum()
        return weights

    def _compute_leaf_values(self, positive_weights: np.ndarray, negative_weights: np.ndarray) -> np.ndarray:
        if self._config.algorithm == "discrete":
            alpha = compute_discrete_alpha(np.minimum(positive_weights, negative_weights).sum())
            return np.where(positive_weights > negative_weights, 1, -1) * alpha
        smoothing = self._config.smoothing / len(self.scores)
        if self._config.algorithm == "real":
            return np.log((positive_weights + smoothing) / (negative_weights + smoothing)) / 2
        return (positive_weights - negative_weights) / (positive_weights + negative_weights + smoothing)


def resample_by_weight(
    weights: np.ndarray,
    sample_counts: Sequence[int],
    rng: np.random.Generator,
    boundaries: Sequence[int] = (),
) -> np.ndarray:
    """Return ascending indices of `weights`, drawn by systematic resampling.

    `boundaries` split `weights` into strata, and stratum `s` supplies `sample_counts[s]` indices. An index
    repeats in proportion to its weight within its stratum, to within one.
    """
    offset, indices = rng.random(), []
    for start, stratum, count in zip(
        (0, *boundaries), np.split(weights, boundaries), sample_counts, strict=True
    ):
        cumulative = stratum.cumsum()
        indices.append(start + cumulative.searchsorted((np.arange(count) + offset) / count * cumulative[-1]))
    return np.concatenate(indices)


def compute_discrete_alpha(error: float) -> float:
    """Return the weight of a Discrete AdaBoost tree that has this weighted `error`."""
    error = min(max(error, MIN_ERROR), 1 - MIN_ERROR)
    return math.log((1 - error) / error)


def find_threshold(scores: np.ndarray, hit_rate: float) -> float:
    """Return the highest threshold that passes at least `hit_rate` of `scores`."""
    miss_count = min(int((1 - hit_rate) * len(scores) + 1e-9), len(scores) - 1)
    return float(np.partition(scores, miss_count)[miss_count])


def compute_pass_rate(scores: np.ndarray, threshold: float) -> float:
    """Return the fraction of `scores` that pass a tree stage with this `threshold`."""
    return np.count_nonzero(scores >= threshold - float(THRESHOLD_TOLERANCE)) / len(scores)
