"""Keeps an object masked in the frames where it is missed, and reports where a track is lost."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from haarcli.detection.detections import Detections
from haarcli.detection.detector import Detector
from haarcli.detection.drawing import build_mask_edit
from haarcli.detection.redaction import RedactionCandidates, RedactionDetector
from haarcli.detection.track_masks import Observation, QueuedFrame, TrackMasks
from haarcli.detection.tracking import TRACK_TIMEOUT, Track, Tracker, assign_track_ids
from haarcli.media import Frame

OUTPUT_DELAY = TRACK_TIMEOUT  # seconds for which a frame is queued, so that every gap in a track has ended
MAX_QUEUED_FRAMES = 120  # bounds memory at high frame rates, by shortening the delay
MAX_QUEUED_PIXELS = 250_000_000  # the same for large frames: 750 MB as BGR
CONFIDENT_MARGIN = 2.0  # score above the model's threshold, which few false positives reach repeatedly


class FrameMasks(NamedTuple):
    """A frame and the boxes to mask in it."""

    frame: Frame
    boxes: Detections
    # The times, in any order and not limited to this frame's, at which the mask of a confident track appears
    # or disappears inside the frame. The object may be visible before or after them.
    lost_times: list[float]


class MaskTracker:
    """Takes the frames of one source in order, and returns them after a delay with the boxes to mask."""

    def __init__(self) -> None:
        self._tracker = Tracker()
        self._queue: deque[QueuedFrame] = deque()
        self._previous: QueuedFrame | None = None
        self._track_masks: dict[Track, TrackMasks] = {}
        self._frame_count = 0

    def enqueue_frame(self, frame: Frame, candidates: RedactionCandidates) -> Detections:
        """Queue `frame`, and return its detected objects, which in video have track ids."""
        objects = candidates.objects
        self._frame_count += 1
        self._queue.append(QueuedFrame(self._frame_count, frame, candidates.masked))
        if frame.time is None:
            return objects
        tracks = self._tracker.update_tracks(objects, candidates.low_score, frame.time)
        detections = Detections.concatenate_rows([objects, candidates.low_score])
        for row, track in enumerate(tracks):
            threshold = candidates.min_scores.get(detections.labels[row], -math.inf)
            self._track_masks.setdefault(track, TrackMasks()).add_observation(
                Observation(self._frame_count, frame.time, detections[row], row < len(objects)),
                is_confident=bool(detections.scores[row] >= threshold + CONFIDENT_MARGIN),
            )
        return assign_track_ids(objects, tracks)

    def dequeue_frames(self, *, end: bool = False) -> Iterator[FrameMasks]:
        """Dequeue the frames whose delay has elapsed, or all frames at the `end` of the source."""
        while self._queue and (end or self._has_delay_elapsed()):
            current = self._queue[0]
            estimates = {
                track: masks.estimate_boxes(self._previous, self._queue)
                for track, masks in self._track_masks.items()
            }
            boxes = Detections.concatenate_rows([current.masked, *chain.from_iterable(estimates.values())])
            lost_times = []
            for track, masks in list(self._track_masks.items()):
                lost_times += masks.collect_lost_times(current.number, boxes, len(estimates[track]))
                if masks.has_expired(current.time):
                    del self._track_masks[track]
            self._previous = self._queue.popleft()
            yield FrameMasks(current.frame, boxes, lost_times)

    def _has_delay_elapsed(self) -> bool:
        first, last, count = self._queue[0].frame, self._queue[-1].frame, len(self._queue)
        if first.time is None or last.time is None or last.time - first.time > OUTPUT_DELAY:
            return True
        return count > MAX_QUEUED_FRAMES or count * last.size[0] * last.size[1] > MAX_QUEUED_PIXELS


def hide(frames: Iterable[Frame], detector: Detector | None = None, *, mask: str = "blur") -> Iterator[Frame]:
    """Yield each `Frame` with its objects masked, as by `haar detect --blur`.

    It searches every angle, lowers the threshold for small boxes, and follows missed objects in video.

    Args:
        frames: The frames of one image or video, from `read_frames`.
        detector: A `Detector`. The default finds faces.
        mask: "blur", "mosaic" or "solid".

    Example:
        >>> with haarcli.write_frames("public.jpg") as write_frame:
        ...     for frame in haarcli.hide(haarcli.read_frames("photo.jpg")):
        ...         write_frame(frame)
    """
    redaction_detector, mask_tracker = RedactionDetector(detector or Detector()), MaskTracker()

    def mask_ready_frames(*, end: bool = False) -> Iterator[Frame]:
        for frame, boxes, _ in mask_tracker.dequeue_frames(end=end):
            frame.apply_edit(build_mask_edit(boxes, mask))
            yield frame

    for frame in frames:
        mask_tracker.enqueue_frame(frame, redaction_detector.find_candidates(frame))
        yield from mask_ready_frames()
    yield from mask_ready_frames(end=True)
