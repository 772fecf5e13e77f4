"""Windows that a view accepts, each with the position of its nearest object.

They are collected once, with the original view, so that each fold costs only a fit.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from haarcli.geometry import apply_box_deltas, compute_box_deltas, estimate_overlaps, estimate_paired_ious
from haarcli.model.ferns import DELTA_COUNT
from haarcli.training.data.dataset import BackgroundImage
from haarcli.training.data.mining import MAX_IGNORED_FRACTION

NO_OBJECT = -1
DISTANT_BOX = np.array([[-1e4, -1e4, 1, 1, 0]])  # the nearest object in an image that has none
MIN_OBJECT_IOU = 0.3  # for a window to belong to an object
MAX_CANDIDATE_COUNT = 1500  # windows of one image that are compared with its objects
BACKGROUND_QUOTA = 3  # the background of an image gets the windows of this many objects
TARGET_IOU_RANGE = (0.35, 0.65)  # over which the soft target rises from 0 to 1; centred on evaluation's 0.5
MIN_POSITIVE_TARGET = 0.75  # for a window to be boosted on as a positive
MAX_NEGATIVE_TARGET = 0.25
MAX_CLASS_SIZE = 5000  # windows of each class that are boosted on


class WindowSample(NamedTuple):
    windows: np.ndarray  # cells or pixels
    box_deltas: np.ndarray  # (n, 5), from a window's own box to the nearest object
    scores: np.ndarray  # of the original view, in the units of its leaf values
    image_indices: np.ndarray
    object_ids: np.ndarray  # equal for the windows on one object in one scan, or NO_OBJECT

    def select_rows(self, rows: np.ndarray) -> WindowSample:
        return WindowSample(*(column[rows] for column in self))

    @staticmethod
    def create_empty_sample(window_shape: tuple[int, ...]) -> WindowSample:
        windows, indices = np.empty((0, *window_shape), np.uint8), np.empty(0, int)
        return WindowSample(windows, np.empty((0, DELTA_COUNT)), np.empty(0), indices, indices)

    @staticmethod
    def concatenate_samples(parts: Sequence[WindowSample]) -> WindowSample:
        return WindowSample(*map(np.concatenate, zip(*parts, strict=True)))

    def compute_ious(
        self, box_size: tuple[float, float], predicted_deltas: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the IoU of each window's box, moved by `predicted_deltas`, with its nearest object."""
        box = np.array([[0, 0, *box_size, 0]])
        predicted = box if predicted_deltas is None else apply_box_deltas(box, predicted_deltas)
        return estimate_paired_ious(predicted, apply_box_deltas(box, self.box_deltas))


def compute_soft_targets(ious: np.ndarray) -> np.ndarray:
    low, high = TARGET_IOU_RANGE
    return ((ious - low) / (high - low)).clip(0, 1)


def select_balanced_windows(
    boxes: np.ndarray, logits: np.ndarray, image: BackgroundImage, max_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sample an image's windows by their `logits`, with as many on a faint object as on a clear one.

    Return their ascending indices, their box deltas, and the index of each one's object or NO_OBJECT.
    """
    indices = np.argsort(-logits - rng.gumbel(size=len(boxes)))[:MAX_CANDIDATE_COUNT]
    objects = np.concatenate([DISTANT_BOX, image.objects])
    ious = estimate_overlaps(boxes[indices], objects)[0]
    nearest = ious.argmax(axis=1)
    groups = np.where(ious.max(axis=1) > MIN_OBJECT_IOU, nearest, 0)  # 0 is the background
    is_ignored = (estimate_overlaps(boxes[indices], image.ignored)[1] >= MAX_IGNORED_FRACTION).any(axis=1) & (
        groups == 0
    )
    group_sizes = np.bincount(groups, minlength=1) / np.append(
        BACKGROUND_QUOTA, np.ones(groups.max(initial=0))
    )
    order = np.argsort(np.log(group_sizes.clip(1))[groups] - logits[indices] - rng.gumbel(size=len(indices)))
    order = order[~is_ignored[order]][:max_count]
    order = order[indices[order].argsort()]
    return (
        indices[order],
        compute_box_deltas(boxes[indices[order]], objects[nearest[order]]),
        groups[order] - 1,
    )


def select_boosting_rows(
    targets: np.ndarray, mask: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, int]:
    """Return indices in `mask` of clear positives, then of clear negatives, and the number of positives."""
    positives, negatives = (
        rng.permutation(np.flatnonzero(mask & is_clear))[:MAX_CLASS_SIZE]
        for is_clear in (targets > MIN_POSITIVE_TARGET, targets < MAX_NEGATIVE_TARGET)
    )
    return np.append(positives, negatives), len(positives)
