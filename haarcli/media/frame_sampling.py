"""Sampling visibly distinct frames from the whole length of a video."""

import os
from collections.abc import Iterator

import numpy as np
lazy import cv2

from haarcli.errors import HaarError
from haarcli.filesystem import PathLike, translate_os_errors
from haarcli.media.frame import Frame, convert_to_colour
from haarcli.media.sources import Source, open_file

CANDIDATES_PER_SAMPLE = 4  # frames compared for each one requested, so that a duplicate can be replaced
DECODED_FRAMES_PER_SAMPLE = 10  # trades decoding time against the spacing of the samples between key frames
MIN_FRAME_BUDGET = 1000  # a video with no more frames is decoded in full
THUMBNAIL_SIDE = 32  # pixels; averages out noise, and retains an object of 1/50 of the frame's side
MIN_DIFFERENCE = 24  # 8-bit levels, in any pixel of two thumbnails; above flicker and compression artefacts


def sample_distinct_frames(path: PathLike, max_count: int) -> Iterator[Frame]:
    """Yield up to `max_count` frames from the whole of a video, in order, that all differ visibly.

    Each `Frame` has its `index` and `time` in the source. A static scene gives one frame. The result is
    deterministic. Of a long video, only excerpts are decoded, and only thumbnails are retained.

    Args:
        path: A video, an animation or an image file.
        max_count: The maximum number of frames.

    Example:
        >>> from haarcli.media import sample_distinct_frames
        >>> next(sample_distinct_frames("clip.mp4", 10)).index
        0
    """
    if max_count < 1:
        raise HaarError(f"max_count must be at least 1, not {max_count}")
    with translate_os_errors(path):
        os.stat(path)
    return _select_distinct_frames(_read_candidates(open_file(os.fspath(path)), max_count), max_count)


def are_visibly_distinct(image: np.ndarray, other: np.ndarray) -> bool:
    """Return whether two grey or BGR images differ by more than noise and compression artefacts."""
    return _differs_from_all(_compute_thumbnail(image), _compute_thumbnail(other)[None])


def _read_candidates(source: Source, max_count: int) -> Iterator[Frame]:
    """Yield frames whose `source_frame_count` is exact."""
    if source.read_excerpts:
        frame_budget = max(MIN_FRAME_BUDGET, DECODED_FRAMES_PER_SAMPLE * max_count)
        yield from source.read_excerpts(2 * max_count, frame_budget)
        return
    frame_count = sum(1 for _ in source.read_frames())
    for frame in source.read_frames():
        frame.source_frame_count = frame_count
        yield frame


def _select_distinct_frames(frames: Iterator[Frame], max_count: int) -> Iterator[Frame]:
    """The quota grows with the position in the video, so what a static part leaves is used after it."""
    thumbnails = np.empty((0, THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3), np.int16)
    previous_slot = -1
    for frame in frames:
        slot = (frame.index or 0) * max_count * CANDIDATES_PER_SAMPLE // max(frame.source_frame_count, 1)
        if slot == previous_slot or len(thumbnails) > slot // CANDIDATES_PER_SAMPLE:
            continue
        previous_slot, thumbnail = slot, _compute_thumbnail(frame.get_original_pixels())
        if _differs_from_all(thumbnail, thumbnails):
            thumbnails = np.concatenate([thumbnails, thumbnail[None]])
            yield frame
            if len(thumbnails) == max_count:
                return


def _compute_thumbnail(image: np.ndarray) -> np.ndarray:
    thumbnail = cv2.resize(image, (THUMBNAIL_SIDE, THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA)
    return convert_to_colour(thumbnail).astype(np.int16)


def _differs_from_all(thumbnail: np.ndarray, others: np.ndarray) -> bool:
    return bool((np.abs(others - thumbnail).max(axis=(1, 2, 3)) >= MIN_DIFFERENCE).all())
