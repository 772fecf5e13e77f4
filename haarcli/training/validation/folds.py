"""Folds that keep each group of images whole, stratified samples, and a bootstrap over groups."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from haarcli.datasets import LabelledImage
from haarcli.evaluation import Curve, Matches

BOOTSTRAP_COUNT = 200  # resamples; the interval's bounds are then stable to about a point
CONFIDENCE = 0.9  # of the bootstrap interval; its tails hold 10 resamples each


def make_group_folds(
    groups: ArrayLike, object_counts: ArrayLike, fold_count: int, seed: int = 0
) -> np.ndarray:
    """Return a fold index for each item, given its group and its number of objects.

    Folds get about equal numbers of objects, and of items from groups without objects. If groups are too
    few, there are fewer than `fold_count` folds, so that each has objects.
    """
    rng, counts = np.random.default_rng(seed), np.asarray(object_counts)
    groups = np.unique(np.asarray(groups), return_inverse=True)[1]
    has_objects, folds = np.bincount(groups, counts)[groups] > 0, np.zeros(len(groups), int)
    if has_objects.any():
        folds[has_objects] = _partition_groups(groups[has_objects], counts[has_objects], fold_count, rng)
        fold_count = int(folds.max()) + 1
    if empty_count := int((~has_objects).sum()):
        folds[~has_objects] = _partition_groups(groups[~has_objects], np.ones(empty_count), fold_count, rng)
    return folds


def _partition_groups(
    groups: np.ndarray, weights: np.ndarray, fold_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return consecutive fold indices. Oversized groups come last, so that fold 0 has the requested size."""
    groups = np.unique(groups, return_inverse=True)[1]
    sizes, fold_size = np.bincount(groups, weights), weights.sum() / fold_count
    is_oversized = sizes >= 2 * fold_size
    order = rng.permutation(len(sizes))
    order = order[np.argsort(is_oversized[order], kind="stable")]
    midpoints = (sizes[order].cumsum() - sizes[order] / 2)[order.argsort()][groups]
    if sizes[~is_oversized].sum() < fold_size / 2:
        # Too little is left to validate on, as with a fixed camera. Split into runs of consecutive items.
        items = np.flatnonzero(is_oversized[groups])
        items = items[np.argsort(groups[items], kind="stable")]
        midpoints[items] = sizes[~is_oversized].sum() + weights[items].cumsum() - weights[items] / 2
    folds = midpoints // fold_size
    return np.searchsorted(np.unique(folds[weights > 0])[1:], folds, side="right")


def sample_stratified(images: Sequence[LabelledImage], max_count: int, seed: int) -> list[int]:
    """Return the sorted indices of a random sample of up to `max_count` images.

    Images with objects make up at least half of it, or are all included.
    """
    has_objects = np.array([image.boxes is None or len(image.boxes) > 0 for image in images], bool)
    rng = np.random.default_rng(seed)
    positives, negatives = (rng.permutation(np.flatnonzero(mask)) for mask in (has_objects, ~has_objects))
    positives = positives[: math.ceil(max_count * max(0.5, len(positives) / max(len(images), 1)))]
    return sorted([*positives.tolist(), *negatives[: max_count - len(positives)].tolist()])


def bootstrap_average_precision(matches: Sequence[Matches], groups: ArrayLike) -> tuple[float, float] | None:
    """Return the CONFIDENCE interval of the AP, by resampling groups. Two groups must have objects."""
    members: dict[int, list[Matches]] = {}
    for group, image_matches in zip(np.asarray(groups).tolist(), matches, strict=True):
        members.setdefault(group, []).append(image_matches)
    clusters = list(members.values())
    if sum(any(len(image.objects) for image in cluster) for cluster in clusters) < 2:
        return None
    resamples = np.random.default_rng(0).integers(len(clusters), size=(BOOTSTRAP_COUNT, len(clusters)))
    curves = (Curve.of(image for index in indices for image in clusters[index]) for indices in resamples)
    precisions = [curve.average_precision() for curve in curves if curve.objects]
    lower, upper = np.quantile(precisions, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist()
    return lower, upper
