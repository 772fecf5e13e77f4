"""Multi-object tracking: constant-velocity prediction, camera-shift compensation and greedy matching.

Most frames have few boxes, for which Python scalars are much faster than arrays. Points are complex numbers.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

import numpy as np

from haarcli.detection.detections import NO_ID, Detections
from haarcli.geometry import compute_bounds, find_overlapping_pairs

TRACK_TIMEOUT = 1.0  # seconds without a detection; longer bridges more gaps, and risks id switches
MIN_GATE = 0.6  # box sizes from a track's position to a matching box; above the box jitter
GATE_GROWTH_RATE = 3.0  # box sizes for each second without a detection, which allows for acceleration
MAX_GATE = 1.5  # box sizes; a wider gate matches neighbouring objects
MAX_SIZE_RATIO = 1.8  # between two observations of a track; above the jitter of a few pyramid levels
VELOCITY_TIME_CONSTANT = 0.15  # seconds; longer averages out more jitter, but lags behind a change
MIN_HITS = 3  # high-score detections that confirm a track; a false positive rarely lasts three frames
MAX_CAMERA_SHIFT = 3.0  # box sizes between two frames; a larger range adds chance alignments
SHIFT_TOLERANCE = 0.25  # box sizes by which a track may deviate from a camera shift; above the box jitter
MAX_SHIFT_TRACKS = 32  # tracks sampled to estimate the camera shift, which bounds its cost in a crowd
MIN_RELATIVE_SUPPORT = 0.8  # of the best shift's; regularly spaced objects support several shifts


class _Box(NamedTuple):
    label: str
    centre: complex
    size: float  # the square root of the area


@dataclass(eq=False)
class Track:
    box: _Box  # of the last observation
    time: float  # of the last observation, in seconds
    velocity: complex = 0  # pixels a second
    observation_count: int = 1
    high_score_count: int = 0
    id: int = NO_ID  # assigned when the track is confirmed

    def add_observation(self, box: _Box, time: float) -> None:
        elapsed = max(time - self.time, 0)
        displacement = self.velocity * VELOCITY_TIME_CONSTANT + box.centre - self.box.centre
        self.velocity = displacement / (VELOCITY_TIME_CONSTANT + elapsed)
        self.box, self.time = box, time
        self.observation_count += 1

    def predict_centre(self, time: float) -> complex:
        return self.box.centre + self.velocity * min(max(time - self.time, 0), TRACK_TIMEOUT)

    def compute_gate(self, time: float) -> float:
        """Return the maximum distance of a matching box, in box sizes."""
        return min(MIN_GATE + GATE_GROWTH_RATE * (time - self.time), MAX_GATE)

    def compute_search_bounds(self, time: float) -> tuple[float, float, float, float]:
        """Return left, top, right and bottom of a region that contains the centre of every matching box."""
        last, predicted = self.box.centre, self.predict_centre(time)
        left, right = sorted((last.real, predicted.real))
        top, bottom = sorted((last.imag, predicted.imag))
        margin = self.compute_gate(time) * self.box.size * MAX_SIZE_RATIO
        return left - margin, top - margin, right + margin, bottom + margin

    def compute_cost(self, box: _Box, time: float) -> float | None:
        """Return the cost of matching `box`, or None if it cannot match.

        The gate applies to the last position as well as the predicted one, since the object may have stopped.
        """
        size, distance = max(box.size, self.box.size), abs(box.centre - self.predict_centre(time))
        if min(distance, abs(box.centre - self.box.centre)) > size * self.compute_gate(time):
            return None
        if not _are_compatible(box, self.box):
            return None
        size_change, age = abs(math.log(box.size / self.box.size)), (time - self.time) / TRACK_TIMEOUT
        return distance / size + size_change / 2 + age / 2


class Tracker:
    """Assigns track ids to the detections of one video, frame by frame.

    Example:
        >>> detector, tracker = haarcli.Detector(), haarcli.Tracker()
        >>> for frame in haarcli.read_frames("clip.mp4"):
        ...     detections = tracker.update(detector.detect(frame), frame.time)
        >>> detections.ids.tolist()
        [1]
    """

    def __init__(self) -> None:
        self._tracks: list[Track] = []
        self._ids = count(1)
        self._time, self._frame_count = 0.0, 0

    def update(self, found: Detections, time: float) -> Detections:
        """Return `found` with its `ids`, which are 0 until a track is confirmed.

        Args:
            found: The `Detections` of the next frame.
            time: The frame's time, in seconds.
        """
        return assign_track_ids(found, self.update_tracks(found, Detections.create_empty(), time))

    def update_tracks(self, high_score: Detections, low_score: Detections, time: float) -> list[Track]:
        """Return the track of each `high_score` detection, then of each `low_score` one.

        Low-score detections continue a track, but do not confirm it.
        """
        # The tracks of the previous frame survive a pause of any length.
        self._tracks = [
            track for track in self._tracks if track.time >= min(time - TRACK_TIMEOUT, self._time)
        ]
        boxes = [*_convert_to_boxes(high_score), *_convert_to_boxes(low_score)]
        visible = [track for track in self._tracks if track.time == self._time and track.high_score_count]
        if shift := _estimate_camera_shift(visible, boxes, time):
            for shifted in self._tracks:
                shifted.box = shifted.box._replace(centre=shifted.box.centre + shift)
        self._time, self._frame_count = time, self._frame_count + 1
        min_hits = min(MIN_HITS, self._frame_count)  # as in SORT, so that the first frames have ids
        matches, tracks = self._match_boxes(boxes, len(high_score)), []
        for row, box in enumerate(boxes):
            if track := matches.get(row):
                track.add_observation(box, time)
            else:
                self._tracks.append(track := Track(box, time))
            track.high_score_count += row < len(high_score)
            if track.id == NO_ID and track.high_score_count >= min_hits:
                track.id = next(self._ids)
            tracks.append(track)
        return tracks

    def _match_boxes(self, boxes: list[_Box], high_score_count: int) -> dict[int, Track]:
        """Return the track of each matched row of `boxes`, chosen greedily by cost.

        High-score boxes, which are the first rows, take precedence, then tracks that have had such a box.
        """
        bounds = [track.compute_search_bounds(self._time) for track in self._tracks]
        pairs = [
            (row >= high_score_count, not self._tracks[index].high_score_count, cost, row, index)
            for index, row in _find_boxes_in_bounds(np.array(bounds), boxes)
            if (cost := self._tracks[index].compute_cost(boxes[row], self._time)) is not None
        ]
        matches: dict[int, Track] = {}
        matched_indices = set()
        for *_, row, index in sorted(pairs):
            if row not in matches and index not in matched_indices:
                matches[row] = self._tracks[index]
                matched_indices.add(index)
        return matches


def assign_track_ids(detections: Detections, tracks: list[Track]) -> Detections:
    """Return `detections` with the ids of the first `tracks`."""
    return replace(detections, ids=np.array([track.id for track in tracks[: len(detections)]], np.int64))


def _convert_to_boxes(detections: Detections) -> Iterator[_Box]:
    for (x, y, width, height), label in zip(
        detections.boxes.tolist(), detections.labels.tolist(), strict=True
    ):
        yield _Box(label, complex(x + width / 2, y + height / 2), math.sqrt(max(width, 1) * max(height, 1)))


def _are_compatible(box: _Box, other: _Box) -> bool:
    return box.label == other.label and abs(math.log(box.size / other.size)) <= math.log(MAX_SIZE_RATIO)


def _find_boxes_in_bounds(bounds: np.ndarray, boxes: list[_Box]) -> Iterator[tuple[int, int]]:
    """Return the index pairs `(i, j)` for which `bounds[i]` contains the centre of `boxes[j]`."""
    centres = np.array([(box.centre, box.centre) for box in boxes], complex).view(float)
    i, j = find_overlapping_pairs(bounds.reshape(-1, 4), centres.reshape(-1, 4))
    return zip(i.tolist(), j.tolist(), strict=True)


def _estimate_camera_shift(tracks: list[Track], boxes: list[_Box], time: float) -> complex:
    """Return the translation from the predicted centres of `tracks` to `boxes`, by consensus.

    It is 0 unless it aligns a majority of `tracks`, which must be unaligned without it.
    """
    if len(tracks) < 2:
        return 0
    tracks = tracks[:: math.ceil(len(tracks) / MAX_SHIFT_TRACKS)]
    centres = np.array([track.predict_centre(time) for track in tracks])
    sizes = np.array([track.box.size for track in tracks])
    bounds = compute_bounds(centres[:, None].view(float), MAX_CAMERA_SHIFT * sizes)
    pairs = [
        (i, j) for i, j in _find_boxes_in_bounds(bounds, boxes) if _are_compatible(tracks[i].box, boxes[j])
    ]
    track_indices = np.array([i for i, _ in pairs], int)
    shifts = np.array([boxes[j].centre for _, j in pairs]) - centres[track_indices]

    def find_inliers(shift: complex) -> np.ndarray:
        return np.abs(shifts - shift) <= SHIFT_TOLERANCE * sizes[track_indices]

    def count_support(shift: complex) -> int:
        return len(set(track_indices[find_inliers(shift)].tolist()))

    if not pairs or 2 * count_support(0) >= len(tracks):
        return 0
    supports = np.array([count_support(shift) for shift in shifts])
    if 2 * supports.max() <= len(tracks):
        return 0
    smallest = min(shifts[supports >= MIN_RELATIVE_SUPPORT * supports.max()], key=abs)
    return complex(shifts[find_inliers(smallest)].mean())
