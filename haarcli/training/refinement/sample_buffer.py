"""The samples of one round of the refinement stage: the features and targets of boxes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from haarcli.model import ferns


class BoxSamples(NamedTuple):
    features: np.ndarray  # uint8 (n, row size)
    ious: np.ndarray  # float32 (n, classes), with the nearest object of each class
    deltas: np.ndarray  # (n, 5), to the nearest object; NaN if the regressor does not use the sample
    offsets: np.ndarray  # float32 (n,); what the proposal's score adds to each logit

    @classmethod
    def concatenate_rows(cls, parts: Sequence[BoxSamples]) -> BoxSamples:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def select_rows(self, rows: np.ndarray | slice) -> BoxSamples:
        return BoxSamples(*(column[rows] for column in self))


class SampleBuffer:
    """Collects samples without a second copy. Those with an IoU of `min_iou` come first, for regression."""

    def __init__(self, capacity: int, row_size: int, class_count: int, min_iou: float) -> None:
        self._rows = BoxSamples(
            np.empty((capacity, row_size), np.uint8),
            np.empty((capacity, class_count), np.float32),
            np.empty((capacity, ferns.DELTA_COUNT)),
            np.empty(capacity, np.float32),
        )
        self._min_iou, self.near_count, self._count = min_iou, 0, 0

    @property
    def is_full(self) -> bool:
        return self._count == len(self._rows.features)

    def get_samples(self) -> BoxSamples:
        return self._rows.select_rows(slice(self._count))

    def add_samples(self, parts: Sequence[BoxSamples]) -> None:
        """Samples beyond the capacity are dropped."""
        if not parts:
            return
        samples = BoxSamples.concatenate_rows(parts).select_rows(
            slice(len(self._rows.features) - self._count)
        )
        is_near = (samples.ious.max(axis=1) >= self._min_iou) & ~np.isnan(samples.deltas[:, 0])
        near_end, end = self.near_count + int(is_near.sum()), self._count + len(is_near)
        displaced = slice(self.near_count, min(near_end, self._count))
        for rows, new in zip(self._rows, samples, strict=True):
            rows[max(near_end, self._count) : end] = np.concatenate([rows[displaced], new[~is_near]])
            rows[self.near_count : near_end] = new[is_near]
        self.near_count, self._count = near_end, end
