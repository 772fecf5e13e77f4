"""The boxes of a label file, which `--boxes` uses in place of detections."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from operator import eq
from pathlib import Path

import numpy as np

from haarcli.datasets import DEFAULT_CLASS
from haarcli.detection import Detections, RedactionCandidates
from haarcli.errors import HaarError
from haarcli.formatting import format_count
from haarcli.geometry import wrap_angle
from haarcli.media import Frame, MediaType, Source, are_visibly_distinct, read_image_size
lazy from haarcli.datasets import (
    FRAME_DIRECTORY_SUFFIX,
    LabelledImage,
    class_names,
    parse_frame_index,
    read_labels,
)

MAX_COORDINATE = 1 << 24  # pixels; drawing uses int32 with four fractional bits

FrameLabels = dict[int, "LabelledImage"]  # by frame index; an image file has only index 0

log = logging.getLogger(__name__)


class LabelledBoxes:
    """Looks up the boxes of each frame of `sources` in the labels at `path`.

    With `is_redacting`, a frame that the labels do not list is an error, since its copy would have no mask.
    """

    def __init__(self, path: str, sources: Sequence[Source], *, is_redacting: bool) -> None:
        self._path, self._is_redacting = path, is_redacting
        images = read_labels(path, several=True, crops=False)
        has_unnamed_boxes = any(None in image.labels for image in images)
        self.labels = tuple(dict.fromkeys([*class_names(images), *[DEFAULT_CLASS] * has_unnamed_boxes]))
        self._frame_labels = _match_sources(images, sources)
        if is_redacting:
            matched = (image for frames in self._frame_labels.values() for image in frames.values())
            _log_names(path, "marks {} as incomplete", [image.path for image in matched if image.is_partial])
        else:
            absent_names = [source.name for source in sources if source not in self._frame_labels]
            _log_names(path, "does not list {}", absent_names)

    def find_candidates(self, source: Source, frame: Frame) -> RedactionCandidates:
        """Return the objects of `frame`. Its ignored regions are masked too, since they may be crowds."""
        image = self._frame_labels.get(source, {}).get(frame.index or 0)
        if image is None or image.boxes is None:
            if not self._is_redacting:
                return RedactionCandidates(Detections.create_empty())
            subject = "is" if frame.index is None else f"frame {frame.index} is"
            raise HaarError(f"{subject} not listed in {self._path}, so no blurred copy is written")
        if (size := image.stated_size or read_image_size(image.path)) != frame.size:
            raise HaarError("is {}x{}, but {} is for {}x{}".format(*frame.size, image.origin, *size))
        # A video is matched by its name only, which cameras reuse.
        if frame.index is not None and are_visibly_distinct(
            image.load(colour=True), frame.get_original_pixels()
        ):
            raise HaarError(
                f"frame {frame.index} differs from {image.path}; are the labels for another video?"
            )
        return RedactionCandidates(
            _convert_to_detections(image.boxes, image.labels, image.origin),
            # Without its class, a crowd of faces is masked as a rectangle.
            _convert_to_detections(image.ignored, [None] * len(image.ignored), image.origin),
        )


def _match_sources(images: Sequence[LabelledImage], sources: Sequence[Source]) -> dict[Source, FrameLabels]:
    """Match an image file by its real path, and a video by the name of the directory of its frames."""
    by_path: dict[str, LabelledImage] = {}
    by_directory: dict[str, FrameLabels] = defaultdict(dict)
    for image in images:
        # A link may be listed beside its target, so each is also found by its own path.
        by_path[os.path.abspath(image.path)] = image
        by_path.setdefault(os.path.realpath(image.path), image)
        if (index := parse_frame_index(image.path.name)) is not None:
            by_directory[os.path.abspath(image.path.parent)][index] = image
    matches: dict[Source, FrameLabels] = {}
    for source in sources:
        if source.fallback_name:
            continue
        name = os.path.abspath(source.name)
        if source.media_type is not MediaType.IMAGE and (
            directory := _find_frame_directory(name, by_directory)
        ):
            matches[source] = by_directory[directory]
        elif source.media_type is not MediaType.VIDEO and (
            listed := by_path.get(name) or by_path.get(os.path.realpath(name))
        ):
            matches[source] = {0: listed}
    return matches


def _find_frame_directory(video: str, directories: Iterable[str]) -> str | None:
    """Return the directory named after `video` whose parents match best, and of those the least nested."""
    video_path = Path(video)

    def rank_directory(directory: str) -> tuple[int, int]:
        parts = Path(directory).parent.parts
        are_equal = map(eq, parts[::-1], video_path.parent.parts[::-1], strict=False)
        return sum(takewhile(bool, are_equal)), -len(parts)

    names = (video_path.name, video_path.name + FRAME_DIRECTORY_SUFFIX)
    candidates = (directory for directory in directories if os.path.basename(directory) in names)
    return max(candidates, key=rank_directory, default=None)


def _convert_to_detections(boxes: np.ndarray, labels: Sequence[str | None], origin: str) -> Detections:
    if (np.abs(boxes[:, :4]) > MAX_COORDINATE).any():
        raise HaarError(f"{origin}: has a box with a coordinate beyond {MAX_COORDINATE}")
    starts, ends = boxes[:, :2].round(), (boxes[:, :2] + boxes[:, 2:4]).round()
    return Detections(
        boxes=np.hstack([starts, np.maximum(ends - starts, 1)]).astype(np.int32),
        angles=np.array([wrap_angle(angle) for angle in boxes[:, 4]], float),
        scores=np.ones(len(boxes)),
        neighbors=np.zeros(len(boxes), np.int32),
        labels=np.array([label or DEFAULT_CLASS for label in labels], str),
    )


def _log_names(path: str, template: str, names: Sequence[object]) -> None:
    if names:
        problem = template.format(format_count(len(names), "file"))
        log.warning("Warning: %s: %s, such as %s", path, problem, names[0])
