"""Selecting score thresholds from held-out results, and the score offsets that depend on object size."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from haarcli.model import FernView, RefinedView
from haarcli.training.validation.matching import ImageResult, collect_false_scores, collect_hit_scores

IMAGES_PER_FALSE_POSITIVE = 30  # the target on backgrounds
MIN_BACKGROUND_PIXELS = 5_000_000  # on less, an absence of false positives is weak evidence
MIN_TREE_THRESHOLD = 1.0  # score; above that of one weak window
MIN_UNPROVEN_TREE_THRESHOLD = 2.0  # score, with under MIN_BACKGROUND_PIXELS

THRESHOLD_STEP = 0.05  # score
SCORE_SMOOTHING = 0.3  # scale of the sigmoid that counts a box, so that a few boxes give a smooth curve
MIN_THRESHOLD_GAP = 1.0  # score; thresholds are tried at least this far below the lowest hit
UNBOUNDED_GAP = 12.0  # score; replaces the gap from the lowest hit to the next box, if there is none
F1_TOLERANCE = 0.008  # given up for recall: a user sees a false box, but never a miss
PRIOR_HIT_COUNT = 50  # at which the threshold that they select counts as much as the prior one
BREAK_EVEN_PRECISION = 0.4  # of the boxes at the score where views are aligned with each other

# The next two are in natural logs of object size.
SIZE_KNOT_STEP = 0.25
SIZE_BANDWIDTH = 0.3  # of the kernel density estimate
MIN_SIZE_DENSITY = 0.01  # so that a size without labels is penalised, but still detectable
SIZE_DENSITY_WEIGHT = 0.375  # score per log of density
LOG_SIZE_WEIGHT = 0.5  # score per log of size; large objects have fewer windows to err on
LARGE_SET_SIZE_WEIGHT = 0.4  # in its place, where a refinement stage has learnt how common each size is
COMMON_SIZE_QUANTILES = (0.03, 0.5, 0.9)


def select_f1_threshold(results: Sequence[ImageResult], default: float) -> float:
    """Return the lowest threshold whose F1 is nearly the best."""
    thresholds, hit_counts, false_counts = _count_boxes_by_threshold(results, default)
    object_count = sum(len(result.matches.objects) for result in results)
    f1 = 2 * hit_counts / (hit_counts + false_counts + object_count + 1e-9)
    return float(thresholds[np.argmax(f1 >= f1.max() - F1_TOLERANCE)])


def select_class_offsets(results_by_class: Sequence[Sequence[ImageResult]], threshold: float) -> list[float]:
    """Return the score offset of each class that makes `threshold` nearly the best for F1.

    With few held-out objects, a class gets nearly the offset of all classes together, and that is nearly 0.
    """

    def shrink_threshold(results: Sequence[ImageResult], prior: float) -> float:
        hit_count = len(collect_hit_scores(results))
        return prior + hit_count / (hit_count + PRIOR_HIT_COUNT) * (
            select_f1_threshold(results, prior) - prior
        )

    pooled = shrink_threshold([result for results in results_by_class for result in results], threshold)
    return [threshold - shrink_threshold(results, pooled) for results in results_by_class]


def select_break_even_threshold(results: Sequence[ImageResult], default: float) -> float:
    """Return the score at which a box is about as likely true as false."""
    thresholds, hit_counts, false_counts = _count_boxes_by_threshold(results, default)
    return float(
        thresholds[np.argmax((1 - BREAK_EVEN_PRECISION) * hit_counts - BREAK_EVEN_PRECISION * false_counts)]
    )


def select_tree_threshold(results: Sequence[ImageResult]) -> float:
    """Return the lowest threshold at which few backgrounds have a box."""
    is_proven = sum(result.background_pixel_count for result in results) >= MIN_BACKGROUND_PIXELS
    minimum = MIN_TREE_THRESHOLD if is_proven else MIN_UNPROVEN_TREE_THRESHOLD
    return max(minimum, _select_false_positive_threshold(results))


def _select_false_positive_threshold(results: Sequence[ImageResult]) -> float:
    """Return the lowest threshold that meets IMAGES_PER_FALSE_POSITIVE on the images without objects."""
    backgrounds = [result for result in results if not len(result.matches.objects)]
    scores, allowed_count = (
        np.sort(collect_false_scores(backgrounds))[::-1],
        len(backgrounds) // IMAGES_PER_FALSE_POSITIVE,
    )
    return round(float(scores[allowed_count]) + 1e-3, 3) if allowed_count < len(scores) else -np.inf


def _count_boxes_by_threshold(results: Sequence[ImageResult], default: float) -> tuple[np.ndarray, ...]:
    """Return thresholds, and the smoothed numbers of hits and of false positives above each."""
    hit_scores, thresholds = collect_hit_scores(results), np.array([default])
    if len(hit_scores):
        scores = np.concatenate([result.matches.scores for result in results])
        lower_scores = scores[scores < hit_scores.min()]
        gap = hit_scores.min() - lower_scores.max() if len(lower_scores) else UNBOUNDED_GAP
        thresholds = np.arange(
            hit_scores.min() - max(gap / 2, MIN_THRESHOLD_GAP), hit_scores.max(), THRESHOLD_STEP
        )
    counts = (
        np.array(
            [(1 + np.tanh((scores - threshold) / SCORE_SMOOTHING / 2)).sum() / 2 for threshold in thresholds]
        )
        for scores in (hit_scores, collect_false_scores(results))
    )
    return thresholds, *counts


def add_size_prior[ViewType: (FernView, RefinedView)](
    view: ViewType, sizes: np.ndarray, log_size_weight: float = LOG_SIZE_WEIGHT
) -> ViewType:
    """Favour the labelled object `sizes`, and the larger among them. The median size keeps its score."""
    log_sizes = np.log(sizes)
    knots = np.arange(
        log_sizes.min() - 3 * SIZE_BANDWIDTH, log_sizes.max() + 4 * SIZE_BANDWIDTH, SIZE_KNOT_STEP
    )
    density = np.array([np.exp(-(((knot - log_sizes) / SIZE_BANDWIDTH) ** 2) / 2).mean() for knot in knots])
    offsets = SIZE_DENSITY_WEIGHT * np.log(density + MIN_SIZE_DENSITY) + log_size_weight * knots
    offsets += view.calibration[0, 1] - np.interp(np.median(log_sizes), knots, offsets)
    return replace(view, calibration=np.column_stack([np.exp(knots), offsets]).round(3))


def favour_large_objects(view: RefinedView, sizes: np.ndarray) -> RefinedView:
    """Raise the scores with the log of the size, over the common `sizes`. The median size keeps its score."""
    small, median, large = np.quantile(sizes, COMMON_SIZE_QUANTILES) * (0.99, 1, 1.01)
    offsets = view.calibration[0, 1] + LARGE_SET_SIZE_WEIGHT * np.log(np.array([small, large]) / median)
    return replace(view, calibration=np.column_stack([(small, large), offsets]).round(3))


def extend_size_prior[ViewType: (FernView, RefinedView)](
    view: ViewType, sizes: np.ndarray, log_size_weight: float = LOG_SIZE_WEIGHT
) -> ViewType:
    """Favour `sizes` too. No size loses score."""
    constant = np.array([[1, np.interp(np.median(sizes), *view.calibration.T)]])
    prior = add_size_prior(replace(view, calibration=constant), sizes, log_size_weight).calibration
    knots = np.unique(np.append(prior[:, 0], view.calibration[:, 0]).astype(float).round(1).clip(0.1))
    offsets = np.maximum(np.interp(knots, *prior.T), np.interp(knots, *view.calibration.T))
    return replace(view, calibration=np.column_stack([knots, offsets]).round(3))
