"""The parameters of non-maximum suppression (NMS), which gives one box for each object.

There are two algorithms, both in `kernels`: OpenCV's `groupRectangles`, and weighted box voting.
"""

import math
from typing import NamedTuple

import numpy as np

from haarcli.jit import Kernel, create_record, define_record

OPENCV_EPS = 0.2  # fraction of a box's size by which the edges of similar boxes may differ; OpenCV's default
SCRATCH_PER_BOX = 9  # int64 values that the clustering kernels need
REGRESSED_MIN_COSINE = math.cos(0.6)  # 34 degrees; below 45, so that a box has one orientation that merges

VOTING_RULES = define_record(
    merge_iou=float,
    suppress_iou=float,
    suppress_containment=float,
    min_cosine=float,  # of the angle between two boxes that merge
    # For clusters of tree windows, an angle is the direction of the object's top, the mean angle is circular,
    # and suppression is final. For regressed boxes only the rectangle matters: angles are compared modulo 90
    # degrees, with the sides swapped as needed. A suppressed one may still be merged into a later box.
    is_for_clusters=int,
)

_group_rectangles = Kernel("geometry.kernels.grouping.group_rectangles")


class OverlapThresholds(NamedTuple):
    """The overlaps with a box of higher weight above which a box is merged or suppressed."""

    merge_iou: float
    suppress_iou: float
    suppress_containment: float  # the intersection as a fraction of the smaller box


def create_regression_rules(thresholds: OverlapThresholds) -> np.ndarray:
    return create_record(VOTING_RULES, **thresholds._asdict(), min_cosine=REGRESSED_MIN_COSINE)


def create_cluster_rules(thresholds: OverlapThresholds, min_cosine: float) -> np.ndarray:
    return create_record(VOTING_RULES, **thresholds._asdict(), min_cosine=min_cosine, is_for_clusters=True)


def group_rectangles(
    boxes: np.ndarray, min_neighbors: int, eps: float = OPENCV_EPS
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Apply OpenCV's `groupRectangles` to (n, 4) int32 `boxes`.

    Returns the groups' boxes, their window counts, and the group index of each input box, or -1.
    """
    count = len(boxes)
    labels, groups = np.empty(count, np.int64), np.empty((count, 5), np.int32)
    scratch = np.empty(SCRATCH_PER_BOX * count, np.int64)
    group_count = _group_rectangles(boxes, count, min(min_neighbors, count), eps, scratch, labels, groups)
    return groups[:group_count, :4], groups[:group_count, 4], labels
