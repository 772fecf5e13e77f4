"""Evaluating and reweighting the trees of one stage on a fixed sample of windows."""

import math
from dataclasses import dataclass, replace

import numpy as np

from haarcli.model import TreeCascade, Trees
from haarcli.training.backends.boosting import compute_pass_rate, find_threshold
from haarcli.training.postopt.logistic import DenseOperator, fit_logistic_regression

POSITIVE_LOSS_FRACTION = 0.95  # a stage operates where a miss costs far more than a false alarm
FACTOR_L2_REGULARIZATION = 5e-5  # pulls the trees' factors together, and so towards the stage as it is
FACTOR_ITERATION_COUNT = 24


@dataclass(frozen=True)
class StageInputs:
    """Windows as one stage sees them, positives first."""

    values: np.ndarray  # (nodes, windows) feature values or LBP codes
    positive_count: int
    carried_sums: np.ndarray  # from earlier stages; zeros unless the cascade is soft

    @property
    def negative_count(self) -> int:
        return len(self.carried_sums) - self.positive_count

    @property
    def is_positive(self) -> np.ndarray:
        return np.arange(len(self.carried_sums)) < self.positive_count

    def compute_weights(self, positive_fraction: float) -> np.ndarray:
        """Return weights that are equal within each class, and add up to 1."""
        weights = positive_fraction / self.positive_count, (1 - positive_fraction) / self.negative_count
        return np.where(self.is_positive, *weights).astype(np.float32)

    def compute_outputs(self, trees: Trees) -> np.ndarray:
        """Return the (trees, windows) leaf values."""
        return np.array(
            [self.compute_subtree_outputs(trees, trees.splits, root) for root in trees.starts[:-1]]
        )

    def compute_leaf_indices(self, trees: Trees) -> np.ndarray:
        """Return the (windows, trees) indices into `trees.leaf_values`."""
        numbered = replace(trees, leaf_values=np.arange(len(trees.leaf_values)))
        return self.compute_outputs(numbered).T.astype(np.int32, order="C")

    def compute_scores(self, trees: Trees) -> np.ndarray:
        return self.carried_sums + self.compute_outputs(trees).sum(axis=0, dtype=np.float64)

    def compute_subtree_outputs(self, trees: Trees, splits: np.ndarray, node: int) -> np.ndarray:
        """Return the leaf value that each window reaches from `node`, if the trees had these `splits`."""
        left, right = (
            trees.leaf_values[leaf] if child < 0 else self.compute_subtree_outputs(trees, splits, child)
            for child, leaf in zip(trees.child_nodes[node], trees.child_leaves[node], strict=True)
        )
        if splits.ndim == 1:
            goes_left = self.values[node] < splits[node]
        else:
            code_set = np.unpackbits(splits[node].astype("<i4").view(np.uint8), bitorder="little").view(bool)
            goes_left = code_set.take(self.values[node])
        return goes_left * left + ~goes_left * right  # several times as fast as np.where

    def compute_false_alarm_rate(self, scores: np.ndarray, hit_rate: float) -> float:
        """At the highest threshold that reaches `hit_rate`."""
        return compute_pass_rate(
            scores[self.positive_count :], find_threshold(scores[: self.positive_count], hit_rate)
        )

    def compute_threshold_sums(self, stage: TreeCascade) -> np.ndarray:
        """Return the (thresholds, windows) cumulative sums. Only a soft stage has several thresholds."""
        sums = np.add.reduceat(self.compute_outputs(stage.trees), stage.stage_starts[:-1], dtype=np.float64)
        return self.carried_sums + sums.cumsum(axis=0)

    def count_errors(self, stage: TreeCascade) -> tuple[int, int]:
        """Return the numbers of misses and of false alarms."""
        passes = (self.compute_threshold_sums(stage) >= stage.effective_thresholds[:, None]).all(axis=0)
        return int(np.sum(~passes[: self.positive_count])), int(np.sum(passes[self.positive_count :]))


def compute_leaf_ranges(trees: Trees) -> tuple[np.ndarray, np.ndarray]:
    """Return each tree's lowest and highest leaf value."""
    starts = trees.starts[:-1] + np.arange(len(trees))
    return np.minimum.reduceat(trees.leaf_values, starts), np.maximum.reduceat(trees.leaf_values, starts)


def scale_trees(trees: Trees, factors: np.ndarray) -> Trees:
    """Multiply each tree's leaf values by its factor."""
    return replace(trees, leaf_values=trees.leaf_values * np.repeat(factors, np.diff(trees.starts) + 1))


def refit_tree_weights(trees: Trees, inputs: StageInputs) -> Trees:
    """Scale all trees jointly by logistic regression.

    Boosting fixes each weight before it sees the next tree.
    """
    terms = np.vstack([inputs.compute_outputs(trees), inputs.carried_sums], dtype=np.float32)
    terms -= terms.mean(axis=1, keepdims=True)
    total = terms.sum(axis=0)
    if not (std := float(total.std())):
        return trees
    # A term's factor is 1, plus an unpenalised part that all share, plus its own. Columns have similar norms.
    gain = math.sqrt(len(terms))
    coefficients = fit_logistic_regression(
        DenseOperator(np.vstack([terms * gain, total]) / std),
        total / std + math.log(POSITIVE_LOSS_FRACTION / (1 - POSITIVE_LOSS_FRACTION)),
        inputs.is_positive,
        inputs.compute_weights(POSITIVE_LOSS_FRACTION),
        np.append(np.full(len(terms), FACTOR_L2_REGULARIZATION), 0),
        FACTOR_ITERATION_COUNT,
    ).coefficients
    factors = 1 + coefficients[-1] + gain * coefficients[:-1]
    # The sum keeps its scale: scores depend on it, and a carried sum cannot be rescaled.
    unit = factors[-1] if inputs.carried_sums.any() else (factors @ terms).std() / std
    return scale_trees(trees, factors[:-1] / unit) if unit > 0 else trees
