"""How much labelled boxes overlap, which bounds what non-maximum suppression may remove."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from haarcli.geometry import (
    OverlapThresholds,
    compute_bounds,
    compute_box_centres,
    compute_inside_fractions,
    compute_ious,
    find_overlapping_pairs,
)

OVERLAP_QUANTILE = 0.97  # of the objects; rarer overlaps do not repay the duplicates that they would admit
OVERLAP_MARGIN = 0.1  # detected boxes overlap more than labelled ones
SUPPRESS_IOU_RANGE = (0.4, 0.7)
PROPOSAL_IOU_RANGE = (0.47, 0.55)  # below it, loose proposals absorb accurate ones
MIN_MERGE_IOU = 0.45
MIN_CONTAINMENT = 0.75
MIN_EXCLUSIVE_IOU = 0.55


class LabelOverlaps(NamedTuple):
    """For each object, the largest overlap with another in its image."""

    classes: np.ndarray
    ious: np.ndarray  # within its class
    containments: np.ndarray  # the fraction of it inside another of its class
    rival_ious: np.ndarray  # with another class

    def select_nms(self, class_index: int) -> OverlapThresholds:
        mask = self.classes == class_index
        suppress_iou = _select_threshold(self.ious[mask], *SUPPRESS_IOU_RANGE)
        containment = _select_threshold(self.containments[mask], MIN_CONTAINMENT, 1)
        return OverlapThresholds(max(suppress_iou, MIN_MERGE_IOU), suppress_iou, containment)

    def select_proposal_nms(self) -> OverlapThresholds:
        """Merge the windows of a proposer as far as the labelled boxes allow, so that few are refined."""
        iou = _select_threshold(np.maximum(self.ious, self.rival_ious), *PROPOSAL_IOU_RANGE)
        return OverlapThresholds(iou, iou, 1.0)

    def select_exclusive_iou(self) -> float:
        return _select_threshold(self.rival_ious, MIN_EXCLUSIVE_IOU, 1)


def _select_threshold(overlaps: np.ndarray, minimum: float, maximum: float) -> float:
    overlap = np.quantile(overlaps, OVERLAP_QUANTILE, method="lower") if len(overlaps) else 0
    return round(float(np.clip(overlap + OVERLAP_MARGIN, minimum, maximum)), 2)


def measure_overlaps(
    boxes_by_image: Sequence[np.ndarray], classes_by_image: Sequence[np.ndarray]
) -> LabelOverlaps:
    parts = []
    for boxes, classes in zip(boxes_by_image, classes_by_image, strict=True):
        bounds = compute_bounds(compute_box_centres(boxes), np.hypot(boxes[:, 2], boxes[:, 3]) / 2)
        first, second = find_overlapping_pairs(bounds, bounds)
        first, second = first[first != second], second[first != second]
        ious, is_same = compute_ious(boxes[first], boxes[second]), classes[first] == classes[second]
        containments, maxima = (
            compute_inside_fractions(boxes[first], boxes[second]),
            np.zeros((len(boxes), 3)),
        )
        np.maximum.at(
            maxima, first, np.column_stack([ious * is_same, containments * is_same, ious * ~is_same])
        )
        parts.append(maxima)
    return LabelOverlaps(np.concatenate(classes_by_image), *np.concatenate(parts).T)
