"""The records that format readers return, and the labelled image that the rest of the package uses."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from haarcli.datasets.common.parsing import normalise_name
from haarcli.errors import HaarError
from haarcli.media import convert_to_colour, convert_to_gray, read_image

NO_BOXES = np.empty((0, 5))

DEFAULT_CLASS = "object"  # of the objects in a format without classes
Box = tuple[float, float, float, float, float]  # x, y, width, height, degrees counter-clockwise


class Annotation(NamedTuple):
    """A labelled box, of any class."""

    box: Box
    origin: str  # file and line, for messages
    label: str | None = None
    is_ignored: bool = False
    has_ambiguous_sides: bool = False  # a rotated box whose format does not say which side is the width


class ImageRecord(NamedTuple):
    """What a label file states about an image. Several records may refer to the same image."""

    path: Path
    origin: str
    annotations: list[Annotation]
    stated_size: tuple[int, int] | None = None  # width, height
    split_name: str = ""  # as written in the label file, such as `Train`
    is_partial: bool = False
    rejected: tuple[Box, ...] = ()


@dataclass(frozen=True, eq=False)
class LabelledImage:
    """An image and its n objects, as `read_labels` returns it. Boxes refer to the image as displayed.

    Attributes:
        path: The image file.
        origin: The label file and line, for messages.
        boxes: (n, 5): x, y, width, height and angle. None for a crop, which is one object.
        labels: The class of each box; None where the format has no classes.
        ignored: (m, 5): the regions that are neither object nor background.
        ignored_labels: The class of each of those.
        is_partial: Whether objects may lack a box, so that the rest of the image is unknown.
        rejected: (k, 5): in a partial image, boxes that are known to frame no object.
    """

    path: Path
    origin: str  # file and line, for messages
    boxes: np.ndarray | None = None  # None if the image is a crop of the object
    ignored: np.ndarray = field(default_factory=lambda: NO_BOXES)  # neither objects nor background
    pixels: np.ndarray | None = None  # of an image without a file, such as a .vec sample
    stated_size: tuple[int, int] | None = None  # the width and height that the label file gives
    labels: tuple[str | None, ...] = ()  # the class of each box; None where the format has no classes
    ignored_labels: tuple[str | None, ...] = ()
    is_partial: bool = False
    rejected: np.ndarray = field(default_factory=lambda: NO_BOXES)

    def __post_init__(self) -> None:
        for name, boxes in (("labels", self.boxes), ("ignored_labels", self.ignored)):
            if boxes is not None and not getattr(self, name):
                object.__setattr__(self, name, (None,) * len(boxes))

    def only(self, *labels: str) -> LabelledImage:
        """Return the image with only the boxes and ignored regions of these classes, or of no class."""
        if self.boxes is None:
            return self
        keys = set(map(normalise_name, labels))
        box_mask, region_mask = (
            np.array([name is None or normalise_name(name) in keys for name in names], bool)
            for names in (self.labels, self.ignored_labels)
        )
        return replace(
            self,
            boxes=self.boxes[box_mask],
            labels=tuple(compress(self.labels, box_mask)),
            ignored=self.ignored[region_mask],
            ignored_labels=tuple(compress(self.ignored_labels, region_mask)),
        )

    def load(self, *, colour: bool = False) -> np.ndarray:
        """Return the grey image, or BGR if `colour`. Raises if its size is not `stated_size`."""
        if self.pixels is not None:
            return convert_to_colour(self.pixels) if colour else convert_to_gray(self.pixels)
        pixels = read_image(self.path, gray=not colour)
        self._check_size(pixels.shape[1], pixels.shape[0])
        return pixels

    def _check_size(self, width: int, height: int) -> None:
        if self.stated_size not in (None, (width, height)):
            is_transposed = self.stated_size == (height, width)
            cause = "labelled without its EXIF orientation" if is_transposed else "resized after labelling"
            size, image = "{}x{}".format(*self.stated_size), f"{self.path.name} ({width}x{height})"
            raise HaarError(f"{self.origin}: the labels are for a {size} image; was {image} {cause}?")


def class_names(images: Iterable[LabelledImage]) -> list[str]:
    """Return the classes that have objects in `images`, sorted, each in its first spelling."""
    names: dict[str, str] = {}
    for image in images:
        for name in image.labels:
            if name is not None:
                names.setdefault(normalise_name(name), name)
    return [names[key] for key in sorted(names)]
