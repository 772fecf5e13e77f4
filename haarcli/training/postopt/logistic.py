"""Logistic regression by conjugate gradients, and the three fits of post-optimisation that use it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from haarcli.jit import Kernel

LINE_SEARCH_STEP_COUNT = 3  # Newton steps along each direction
MIN_GRADIENT_NORM = 1e-7  # at which the fit has converged
MAX_INTERCEPT_STEP = 2.0  # logits; a longer Newton step may overshoot
REFERENCE_CLASSIFIER_COUNT = 640  # at which a penalty applies as given; more can do as much with less change
SCALE_ITERATION_COUNT = 8
SCALE_L2_REGULARIZATION = 1e-3  # keeps the slope finite on separable scores
MIN_SCALE_SLOPE = 0.5  # logits per standard deviation of the scores
TARGET_ITERATION_COUNT = 20
SUPPRESSION_ITERATION_COUNT = 40  # its penalty may be lower, so it converges more slowly

_sum_leaf_values = Kernel("training.postopt.kernels.sum_leaf_values")
_accumulate_by_leaf = Kernel("training.postopt.kernels.accumulate_by_leaf")


class LinearOperator(Protocol):
    """A (samples, coefficients) design matrix."""

    @property
    def coefficient_count(self) -> int: ...

    def multiply_coefficients(self, coefficients: np.ndarray) -> np.ndarray: ...

    def accumulate_gradient(self, residuals: np.ndarray, gradient: np.ndarray) -> None:
        """Add the transposed product with the float32 `residuals` to `gradient`."""


@dataclass(frozen=True)
class DenseOperator:
    columns: np.ndarray  # float32 (coefficients, samples)

    @property
    def coefficient_count(self) -> int:
        return len(self.columns)

    def multiply_coefficients(self, coefficients: np.ndarray) -> np.ndarray:
        return coefficients.astype(np.float32) @ self.columns

    def accumulate_gradient(self, residuals: np.ndarray, gradient: np.ndarray) -> None:
        gradient += self.columns @ residuals


@dataclass(frozen=True)
class LeafOperator:
    """The one-hot encoding of the leaves that windows reach. Its coefficients are leaf values."""

    leaf_indices: np.ndarray  # int32 (windows, weak classifiers), into the coefficients
    coefficient_count: int

    def multiply_coefficients(self, coefficients: np.ndarray) -> np.ndarray:
        sums = np.empty(len(self.leaf_indices), np.float32)
        _sum_leaf_values(
            self.leaf_indices, *self.leaf_indices.shape, coefficients.astype(np.float32).ravel(), sums
        )
        return sums

    def accumulate_gradient(self, residuals: np.ndarray, gradient: np.ndarray) -> None:
        _accumulate_by_leaf(self.leaf_indices, *self.leaf_indices.shape, residuals, gradient)

    def scale_penalty(self, l2_regularization: float) -> float:
        return l2_regularization * (self.leaf_indices.shape[1] / REFERENCE_CLASSIFIER_COUNT)


class LogisticFit(NamedTuple):
    coefficients: np.ndarray
    intercept: float


def fit_logistic_regression(
    operator: LinearOperator,
    logits: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    l2_regularization: float | np.ndarray,
    iteration_count: int,
    *,
    fits_intercept: bool = True,
) -> LogisticFit:
    """Fit additions to `logits` that minimise the cross-entropy with `targets`, which lie from 0 to 1.

    `weights` add up to 1. `l2_regularization` is one penalty, or one for each coefficient. The intercept is
    not penalised. Directions follow Polak and Ribière.
    """
    coefficients, direction, intercept = (
        np.zeros(operator.coefficient_count),
        np.zeros(operator.coefficient_count),
        0.0,
    )
    previous_gradient: np.ndarray = np.ones(operator.coefficient_count)
    for _ in range(iteration_count):
        for _ in range(2 * fits_intercept):
            probabilities = _compute_sigmoid(logits)
            shift = (
                weights @ (targets - probabilities) / (weights @ (probabilities - probabilities**2) + 1e-4)
            )
            shift = np.clip(shift, -MAX_INTERCEPT_STEP, MAX_INTERCEPT_STEP)
            logits, intercept = logits + shift, intercept + shift
        probabilities = _compute_sigmoid(logits)
        residuals, curvatures = (
            weights * (probabilities - targets),
            weights * probabilities * (1 - probabilities),
        )
        # Centring with these weights makes every direction conjugate to the intercept.
        centring = fits_intercept * curvatures / (curvatures.sum() + 1e-12)
        gradient = (l2_regularization * coefficients).astype(np.float32)
        operator.accumulate_gradient((residuals - centring * residuals.sum()).astype(np.float32), gradient)
        if np.linalg.norm(gradient) < MIN_GRADIENT_NORM:
            break
        momentum = max(0, gradient @ (gradient - previous_gradient) / (previous_gradient @ previous_gradient))
        direction, previous_gradient = momentum * direction - gradient, gradient

        changes = operator.multiply_coefficients(direction)
        mean_change, step = centring @ changes, 0.0
        changes = changes - mean_change
        for _ in range(LINE_SEARCH_STEP_COUNT):
            probabilities = _compute_sigmoid(logits + step * changes)
            # Far from its target a sample has almost no curvature, and a plain Newton step would overshoot.
            bounds = np.maximum(probabilities * (1 - probabilities), np.abs(probabilities - targets) / 8)
            slope = (
                weights * (probabilities - targets) @ changes
                + l2_regularization * (coefficients + step * direction) @ direction
            )
            step -= slope / (
                np.maximum(weights * bounds, curvatures / 2) @ changes**2
                + l2_regularization * direction @ direction
                + 1e-300
            )
        coefficients, logits = coefficients + step * direction, logits + step * changes
        intercept -= step * mean_change
    return LogisticFit(coefficients, float(intercept))


def _compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(logits / 2)) / 2


def fit_score_scale(scores: np.ndarray, targets: np.ndarray, mask: np.ndarray) -> tuple[float, float]:
    """Return the positive slope and the offset that map the `scores` in `mask` to the logits of `targets`."""
    mean, std = scores.mean(), scores.std() + 1e-9
    operator = DenseOperator(((scores - mean) / std).astype(np.float32)[None])
    fit = fit_logistic_regression(
        operator,
        np.zeros(len(scores)),
        targets,
        mask / mask.sum(),
        SCALE_L2_REGULARIZATION,
        SCALE_ITERATION_COUNT,
    )
    slope = max(fit.coefficients[0], MIN_SCALE_SLOPE) / std
    return float(slope), float(fit.intercept - slope * mean)


def fit_leaf_changes(
    leaves: LeafOperator, logits: np.ndarray, targets: np.ndarray, mask: np.ndarray, l2_regularization: float
) -> np.ndarray:
    """Return the changes of leaf values that move the `logits` in `mask` towards `targets`."""
    penalty = leaves.scale_penalty(l2_regularization)
    return fit_logistic_regression(
        leaves, logits, targets, mask / mask.sum(), penalty, TARGET_ITERATION_COUNT
    ).coefficients


def fit_suppressing_changes(
    leaves: LeafOperator, excess: np.ndarray, is_false: np.ndarray, mask: np.ndarray, l2_regularization: float
) -> np.ndarray:
    """Return the changes of leaf values that take `excess` below 0 where `is_false`, and to 0 elsewhere.

    The other windows anchor the cascade, so that it learns the false positives and not their images' style.
    """
    class_sizes = np.bincount(is_false, mask, 2).clip(1)
    weights, penalty = mask / class_sizes[is_false.astype(int)] / 2, leaves.scale_penalty(l2_regularization)
    return fit_logistic_regression(
        leaves, excess, 0.5 * ~is_false, weights, penalty, SUPPRESSION_ITERATION_COUNT, fits_intercept=False
    ).coefficients
