"""The labels and background lists of a job. Only videos are decoded here."""

import hashlib
import logging
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from haarcli.datasets import LabelFilter, LabelledImage, quote_text, read_backgrounds, read_labels
from haarcli.errors import HaarError
from haarcli.filesystem import InputFiles, PathLike, translate_os_errors
from haarcli.formatting import format_count
from haarcli.media import VIDEO_SUFFIXES, resize_image, sample_distinct_frames
from haarcli.model import Size
from haarcli.model.io import check_model_output

Sources = PathLike | Sequence[PathLike] | None

# Frames stay in memory, so these bound it.
MAX_FRAME_COUNT = 100  # from all background videos together, but at least one from each
MAX_FRAME_PIXELS = 960 * 540

log = logging.getLogger(__name__)


class Background(NamedTuple):
    image: LabelledImage
    must_rotate: bool = False  # whether it may contain unlabelled upright objects


@dataclass(frozen=True)
class JobInputs:
    images: list[LabelledImage]
    backgrounds: list[Background]
    paths: list[Path]  # of every input
    source_names: str  # of the positives, for messages

    @property
    def has_crops(self) -> bool:
        return any(image.boxes is None for image in self.images)

    def mark_partial(self) -> JobInputs:
        """Return the inputs in which any labelled image may have objects without a box."""
        images = [replace(image, is_partial=image.boxes is not None) for image in self.images]
        return replace(self, images=images)

    def check_output(self, output: PathLike, overwrite: bool) -> None:
        """Raise if a model cannot be saved at `output`. A label file found in a directory is an input too."""
        input_files, label_paths = InputFiles(self.paths), []
        if overwrite and os.path.isfile(output):
            with suppress(HaarError):
                if any(image.path in input_files for image in read_labels(output, several=True)):
                    label_paths.append(output)
        check_model_output(output, [*self.paths, *label_paths], overwrite)

    def check_classes(self, classes: Sequence[str]) -> None:
        """Each class needs objects, and objects without a class are unambiguous only if there is one."""
        for name in classes:
            if not any(count_objects(image.only(name)) for image in self.images):
                raise HaarError(
                    f"{self.source_names}: has no boxes of class {quote_text(name)}, only ignored regions"
                )
        unclassified = (image for image in self.images if image.boxes is None or None in image.labels)
        if len(classes) > 1 and (image := next(unclassified, None)):
            raise HaarError(f"{image.origin}: has no class, and there are several; choose one with --label")

    def compute_digest(self) -> str:
        """Return a hash that changes with any file's size, modification time or labels."""
        digest = hashlib.sha256()
        for image, must_rotate in (*map(Background, self.images), *self.backgrounds):
            with translate_os_errors(image.path):
                status = image.path.stat()
            labels = [] if image.boxes is None else image.boxes.tolist(), image.labels, image.ignored.tolist()
            digest.update(repr((status.st_size, status.st_mtime_ns, labels, must_rotate)).encode())
        return digest.hexdigest()


def count_objects(image: LabelledImage) -> int:
    """A crop is one object."""
    return 1 if image.boxes is None else len(image.boxes)


def parse_paths(sources: Sources) -> list[Path]:
    if sources is None:
        return []
    items = list(sources) if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources]
    for item in items:
        if not isinstance(item, str | os.PathLike):
            raise HaarError(
                f"images are given as paths of files or directories, not as {type(item).__name__}"
            )
    return [Path(item) for item in items]


def read_inputs(
    pos: Sources,
    neg: Sources,
    neg_turned: Sources = None,
    *,
    label: LabelFilter,
    size: Size | None,
    is_multiclass: bool = False,
) -> JobInputs:
    """Read the arguments of `train`. With `is_multiclass`, `label` may select any number of classes."""
    positive_paths = parse_paths(pos)
    if not positive_paths:
        raise HaarError("no positives were given")
    source_names = ", ".join(map(str, positive_paths))
    images = [
        image
        for path in positive_paths
        for image in read_labels(path, label=label, size=size, several=is_multiclass)
    ]
    if not any(map(count_objects, images)):
        raise HaarError(f"{source_names}: has no labelled object")
    background_paths = [
        (path, must_rotate)
        for sources, must_rotate in ((neg, False), (neg_turned, True))
        for source in parse_paths(sources)
        for path in read_backgrounds(source, may_contain_objects=must_rotate, label=label, accepts_video=True)
    ]
    videos = {path for path, _ in background_paths if path.suffix.lower() in VIDEO_SUFFIXES}
    backgrounds = [
        Background(image, must_rotate)
        for path, must_rotate in background_paths
        for image in (
            _sample_frames(path, max(MAX_FRAME_COUNT // len(videos), 1))
            if path in videos
            else [LabelledImage(path, str(path))]
        )
    ]
    _warn_of_positive_backgrounds(backgrounds, images)
    if not backgrounds and all(image.boxes is None for image in images):
        raise HaarError(
            f"{source_names}: has only crops, which contain no background; give backgrounds with --neg"
        )
    paths = [*positive_paths, *parse_paths(neg), *parse_paths(neg_turned), *{image.path for image in images}]
    return JobInputs(images, backgrounds, paths, source_names)


def _sample_frames(path: Path, max_count: int) -> Iterator[LabelledImage]:
    for frame in sample_distinct_frames(path, max_count):
        height, width = frame.pixels.shape[:2]
        scale = min(math.sqrt(MAX_FRAME_PIXELS / (width * height)), 1)
        pixels = resize_image(frame.pixels, (math.ceil(width * scale), math.ceil(height * scale)))
        yield LabelledImage(path, f"{path}, frame {frame.index}", pixels=pixels)


def _warn_of_positive_backgrounds(backgrounds: list[Background], images: list[LabelledImage]) -> None:
    positive_paths = {os.path.abspath(image.path) for image in images if count_objects(image)}
    upright_paths = [image.path for image, must_rotate in backgrounds if not must_rotate]
    if shared_paths := [path for path in upright_paths if os.path.abspath(path) in positive_paths]:
        log.warning(
            "%s: is given as both positive and background (%s in all), so the model learns to reject it",
            shared_paths[0],
            format_count(len(shared_paths), "such image"),
        )
