"""Estimates the box of one track in the frames where the detector misses it. Points are complex numbers."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from haarcli.detection.detections import Detections
from haarcli.detection.patch_tracking import TIME_TOLERANCE, PatchTracker
from haarcli.detection.tracking import MIN_HITS, TRACK_TIMEOUT
from haarcli.media import Frame

# A track is extended at each end by its own duration, within these limits, since a short one is often false.
MIN_EXTENSION = 0.1  # seconds; also the extension of a track that has no confident observation
MAX_EXTENSION = 0.5  # seconds; longer covers more misses, and more background
MATCHED_GROWTH_RATE = 0.4  # box sizes for each second from an observation, which covers drift and approach
UNMATCHED_GROWTH_RATE = 1.0  # the same where the image gives no position, which covers unknown motion
MAX_PATH_RESIDUAL = 0.5  # box sizes by which a path through a gap may miss the observation at its other end
VELOCITY_OBSERVATION_COUNT = 3  # that give a path's initial velocity; more lag behind a change
MIN_CONFIDENT_DURATION = 0.5  # seconds from a confident track's first high-score observation to its last
MIN_REPORTED_SIZE = 20  # pixels, of a lost box's shorter side; a smaller face is hard to identify


@dataclass(frozen=True)
class QueuedFrame:
    number: int  # consecutive within a source, from 1
    frame: Frame
    masked: Detections  # regardless of tracks

    @property
    def time(self) -> float:
        return self.frame.time or 0.0

    @cached_property
    def luma(self) -> np.ndarray:
        return self.frame.get_original_luma()


class Observation(NamedTuple):
    frame_number: int
    time: float
    detection: Detections  # one row
    is_high_score: bool  # if so, it is masked regardless of its track

    @property
    def size(self) -> complex:
        return complex(*self.detection.boxes[0, 2:].tolist())

    @property
    def centre(self) -> complex:
        return complex(*self.detection.boxes[0, :2].tolist()) + self.size / 2


class _TrackEnd(NamedTuple):
    """A position inside a frame, at which a track's mask appears or disappears."""

    frame_number: int
    time: float
    centre: complex
    size: complex


class _PathPoint(NamedTuple):
    centre: complex
    growth: float  # fraction of the box's size


class _BackwardPath(NamedTuple):
    points: dict[int, _PathPoint]  # by frame number
    has_exited: bool
    end: _TrackEnd | None  # None unless it is inside the frame
    residual: complex | None  # from its last point to the previous observation, if it arrives there


class TrackMasks:
    """Takes the observations of a track ahead of time, and returns its boxes frame by frame."""

    def __init__(self) -> None:
        self._ends: list[_TrackEnd] = []  # whose frame has not been reached
        self._lost_times: list[float] = []  # retained until the track is confident
        self._past: deque[Observation] = deque(maxlen=VELOCITY_OBSERVATION_COUNT)
        self._future: deque[Observation] = deque()
        self._high_score_interval: tuple[float, float] | None = None
        self._start_time = self._end_time = math.nan
        self._confident_count = 0
        self._forward_tracker: PatchTracker | None = None
        self._has_exited_forwards = False
        self._backward_path: _BackwardPath | None = None

    def add_observation(self, observation: Observation, *, is_confident: bool) -> None:
        if not self._past and not self._future:
            self._start_time = observation.time
        self._future.append(observation)
        self._end_time = observation.time
        self._confident_count += is_confident
        if observation.is_high_score:
            self._high_score_interval = (self._high_score_interval or [observation.time])[0], observation.time

    def has_expired(self, time: float) -> bool:
        return not self._future and time - self._end_time > max(MAX_EXTENSION, TRACK_TIMEOUT)

    def estimate_boxes(self, previous: QueuedFrame | None, frames: Sequence[QueuedFrame]) -> list[Detections]:
        """Return the boxes to mask in `frames[0]`, other than a high-score observation.

        Call it for each frame in order. `frames` continues to the latest observation.
        """
        current = frames[0]
        if self._future and self._future[0].frame_number == current.number:
            self._past.append(observation := self._future.popleft())
            self._forward_tracker, self._has_exited_forwards, self._backward_path = None, False, None
            is_masked = self._high_score_interval and not observation.is_high_score
            return [observation.detection] if is_masked else []
        if not self._high_score_interval:
            return []
        if not self._future:
            return self._extend_forwards(previous, current)
        if not self._past:
            return self._extend_backwards(frames)
        return self._bridge_gap(previous, frames)

    def collect_lost_times(self, frame_number: int, boxes: Detections, own_box_count: int) -> list[float]:
        """Return, once, each time at which a confident track's mask starts or stops and no other covers it.

        Call it after `estimate_boxes`, with all `boxes` of that frame and the number that it returned.
        """
        while self._ends and self._ends[0].frame_number <= frame_number:
            end = self._ends.pop(0)
            point, bounds = (end.centre.real, end.centre.imag), boxes.xyxy
            covering_count = ((bounds[:, :2] <= point) & (point <= bounds[:, 2:])).all(axis=1).sum()
            if covering_count <= own_box_count and min(end.size.real, end.size.imag) >= MIN_REPORTED_SIZE:
                self._lost_times.append(end.time)
        if not self._lost_times or not self._is_confident():
            return []
        lost_times, self._lost_times = self._lost_times, []
        return lost_times

    def _is_confident(self) -> bool:
        """Whether the track is very likely a true positive."""
        start, end = self._high_score_interval or (0, 0)
        return self._confident_count >= MIN_HITS and end - start >= MIN_CONFIDENT_DURATION - TIME_TOLERANCE

    def _compute_extension(self) -> float:
        limit = MAX_EXTENSION if self._confident_count else MIN_EXTENSION
        return min(max(self._end_time - self._start_time, MIN_EXTENSION), limit) + TIME_TOLERANCE

    def _extend_forwards(self, previous: QueuedFrame | None, current: QueuedFrame) -> list[Detections]:
        last = self._past[-1]
        if previous and previous.number == last.frame_number:
            self._forward_tracker = _start_tracker(previous, last, self._past[0])
        if not (tracker := self._forward_tracker):
            return []
        tracker.update_position(current.luma, current.time)
        elapsed = current.time - last.time
        if tracker.is_active and elapsed <= self._compute_extension():
            return [_create_box(last, last.size, _get_path_point(tracker, elapsed))]
        self._forward_tracker, self._has_exited_forwards = None, tracker.has_exited
        if tracker.is_centre_visible and not self._future:
            self._ends.append(_TrackEnd(current.number, current.time, tracker.centre, last.size))
        return []

    def _extend_backwards(self, frames: Sequence[QueuedFrame]) -> list[Detections]:
        first, current = self._future[0], frames[0]
        if first.time - current.time > self._compute_extension():
            return []
        if self._backward_path is None:
            self._backward_path = self._trace_backwards(frames)
            if (end := self._backward_path.end) and end.frame_number > 1:  # the source has earlier frames
                self._ends.append(end)
        point = self._backward_path.points.get(current.number)
        return [_create_box(first, first.size, point)] if point else []

    def _bridge_gap(self, previous: QueuedFrame | None, frames: Sequence[QueuedFrame]) -> list[Detections]:
        before, after, current = self._past[-1], self._future[0], frames[0]
        if self._backward_path is None:
            self._backward_path = self._trace_backwards([previous, *frames] if previous else frames)
        path = self._backward_path
        weight = (current.time - before.time) / (after.time - before.time) if after.time > before.time else 0
        size = before.size + (after.size - before.size) * weight
        nearer = before if weight < 0.5 else after
        elapsed = abs(current.time - nearer.time)
        if path.residual is not None:
            centre = path.points[current.number].centre + path.residual * (1 - weight)
            return [_create_box(nearer, size, _PathPoint(centre, MATCHED_GROWTH_RATE * elapsed))]
        # The image does not link the two observations, so every hypothesis is masked. Interpolation is
        # omitted only if the later object came from outside the frame and the earlier one is accounted for.
        boxes = self._extend_forwards(previous, current)
        is_interpolated = not (path.has_exited and (boxes or self._has_exited_forwards))
        boxes += self._extend_backwards(frames)
        if is_interpolated:
            centre = before.centre + (after.centre - before.centre) * weight
            boxes.append(_create_box(nearer, size, _PathPoint(centre, UNMATCHED_GROWTH_RATE * elapsed)))
        return boxes

    def _trace_backwards(self, frames: Sequence[QueuedFrame]) -> _BackwardPath:
        """Follow the next observation back to `frames[0]`, or until the tracker is inactive."""
        first, points = self._future[0], {}
        *earlier, origin = islice(frames, first.frame_number - frames[0].number + 1)
        neighbour = self._future[min(VELOCITY_OBSERVATION_COUNT, len(self._future)) - 1]
        tracker = _start_tracker(
            origin, first, self._past[-1] if neighbour is first and self._past else neighbour
        )
        for frame in reversed(earlier):
            tracker.update_position(frame.luma, frame.time)
            if not tracker.is_active:
                break
            points[frame.number] = _get_path_point(tracker, first.time - frame.time)
        residual = None
        if self._past and (before := self._past[-1]).frame_number in points:
            offset = before.centre - tracker.centre
            if abs(offset) <= MAX_PATH_RESIDUAL * min(before.size.real, before.size.imag):
                residual = offset
        end = _TrackEnd(frame.number, frame.time, tracker.centre, first.size)
        return _BackwardPath(points, tracker.has_exited, end if tracker.is_centre_visible else None, residual)


def _start_tracker(frame: QueuedFrame, observation: Observation, neighbour: Observation) -> PatchTracker:
    """Return a tracker at `observation`, with the mean velocity between it and `neighbour`."""
    elapsed = observation.time - neighbour.time
    velocity = (observation.centre - neighbour.centre) / elapsed if elapsed else 0
    return PatchTracker(frame.luma, frame.time, observation.centre, observation.size, velocity)


def _get_path_point(tracker: PatchTracker, elapsed: float) -> _PathPoint:
    unmatched = tracker.unmatched_duration
    return _PathPoint(
        tracker.centre, MATCHED_GROWTH_RATE * (elapsed - unmatched) + UNMATCHED_GROWTH_RATE * unmatched
    )


def _create_box(observation: Observation, size: complex, point: _PathPoint) -> Detections:
    size *= 1 + point.growth
    box = np.array([[point.centre - size / 2, size]]).view(float)
    return replace(observation.detection, boxes=box.round().astype(np.int32))
