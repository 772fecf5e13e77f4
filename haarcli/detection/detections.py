"""The result of detection in one image."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from haarcli.errors import HaarError
from haarcli.geometry import compute_box_corners

NO_ID = 0  # in `Detections.ids`, for a track that is not confirmed yet; ids start at 1
_RECORD_KEYS = ("x", "y", "w", "h", "angle", "score", "neighbors", "label")


@dataclass(frozen=True, eq=False)
class Detections:
    """The n objects in one image, as parallel arrays, best first.

    Index it with a slice, a mask or indices to get a subset. If nothing is found, n is 0.

    Attributes:
        boxes: int32 (n, 4): x, y, width and height in pixels, before rotation.
        angles: (n,): degrees about the box's centre, counter-clockwise on screen, in (-180, 180].
        scores: (n,): higher is more likely a true positive.
        neighbors: (n,): the number of raw windows that were merged into the box.
        labels: (n,): the class names.
        ids: (n,): the track ids from a `Tracker`, with 0 for an unconfirmed track; otherwise None.

    Example:
        >>> detections = haarcli.Detector().detect("photo.jpg")
        >>> len(detections[detections.labels == "face"])
        1
    """

    boxes: np.ndarray
    angles: np.ndarray
    scores: np.ndarray
    neighbors: np.ndarray
    labels: np.ndarray
    ids: np.ndarray | None = None

    @staticmethod
    @cache
    def create_empty() -> Detections:
        return Detections(
            np.empty((0, 4), np.int32), np.empty(0), np.empty(0), np.empty(0, np.int32), np.empty(0, str)
        )

    @staticmethod
    def concatenate_rows(parts: Sequence[Detections]) -> Detections:
        """Return the rows of all `parts`, in the given order and without their ids."""
        columns = (
            (part.boxes, part.angles, part.scores, part.neighbors, part.labels)
            for part in (Detections.create_empty(), *parts)
        )
        return Detections(*map(np.concatenate, zip(*columns, strict=True)))

    @property
    def xyxy(self) -> np.ndarray:
        """(n, 4): left, top, right and bottom of the axis-aligned bounds of each rotated box."""
        corners = self.corners()
        return np.hstack([corners.min(axis=1), corners.max(axis=1)])

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: Any) -> Detections:
        # A single row is selected in constant time, so that a loop over the rows is linear.
        is_scalar = isinstance(index, int | np.integer)
        rows = [index] if is_scalar else np.atleast_1d(np.arange(len(self))[index])
        return Detections(**{name: value[rows] for name, value in vars(self).items() if value is not None})

    def records(self) -> list[dict[str, Any]]:
        """Return a dictionary for each detection, as `haar detect --format json` writes it."""
        columns = (*self.boxes.T, self.angles.round(1), self.scores.round(4), self.neighbors, self.labels)
        rows = zip(*(column.tolist() for column in columns), strict=True)
        records = [dict(zip(_RECORD_KEYS, row, strict=True)) for row in rows]
        if self.ids is not None:
            for record, track_id in zip(records, self.ids.tolist(), strict=True):
                record["id"] = None if track_id == NO_ID else track_id
        return records

    def corners(self) -> np.ndarray:
        """Return the (n, 4, 2) corners of the rotated boxes, clockwise from the object's top left."""
        return compute_box_corners(self.boxes, self.angles)

    def to_supervision(self, labels: Sequence[str] | None = None) -> Any:
        """Return a `supervision.Detections` with the same rows. It needs supervision 0.30 or later.

        `confidence` is the logistic function of the score, and `tracker_id` is -1 for an unconfirmed track.
        `data` has the class names, and the corners if any box is rotated.

        Args:
            labels: All labels that can occur, such as `Detector.labels`. `class_id` is an index into them,
                so give them to keep it constant between images. The default is the sorted labels present.
        """
        try:
            import supervision  # type: ignore[import-not-found]
        except ImportError as error:
            raise HaarError(
                f"to_supervision needs supervision ({error}); run `pip install supervision`"
            ) from error
        names = self.labels.tolist()
        class_ids = {
            name: index for index, name in enumerate(sorted(set(names)) if labels is None else labels)
        }
        if unknown_names := set(names) - class_ids.keys():
            raise HaarError(f"labels must include {min(unknown_names)!r}, the class of a detection")
        data: dict[str, Any] = {"class_name": self.labels.copy()}
        if self.angles.any():
            data["xyxyxyxy"] = self.corners()
        return supervision.Detections(
            xyxy=self.xyxy,
            confidence=(1 + np.tanh(self.scores / 2)) / 2,
            class_id=np.array([class_ids[name] for name in names], int),
            tracker_id=None if self.ids is None else np.where(self.ids == NO_ID, -1, self.ids),
            data=data,
        )


def argsort_by_score(detections: Detections) -> np.ndarray:
    """Return the row indices by falling score. Equal scores keep their order."""
    return np.argsort(-detections.scores, kind="stable")


def find_unsuppressed_rows(row_count: int, rows: np.ndarray, suppressors: np.ndarray) -> np.ndarray:
    """Return the mask of greedy suppression: `suppressors[k]`, if it is kept, removes `rows[k]`.

    `rows` is sorted, and each suppressor is an earlier row than the one that it removes.
    """
    is_kept = np.ones(row_count, bool)
    for row, suppressor in zip(rows.tolist(), suppressors.tolist(), strict=True):
        is_kept[row] &= not is_kept[suppressor]
    return is_kept
