"""The labels of one image, and the edits that change them.

A box is identified by its value. So an edit needs no ids, is valid in any process, and has an inverse.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from haarcli.datasets import DEFAULT_CLASS, MAX_DEGENERATE_SIDE, NO_BOXES, LabelledImage, is_valid_object
from haarcli.errors import HaarError
from haarcli.geometry import wrap_angle
from haarcli.media import read_image_size

DECIMAL_COUNT = 2  # of coordinates and angles, as in the file, so that a box equals its saved copy


class EditConflictError(HaarError):
    """An edit refers to a box that has since changed."""


class Box(NamedTuple):
    """An object or an ignored region, in the pixels of the image as displayed."""

    x: float
    y: float
    w: float
    h: float
    angle: float = 0  # degrees counter-clockwise about the centre
    label: str = ""  # empty for a rejected box, and for an ignored region of every class
    is_ignored: bool = False


def create_box(geometry: Iterable[float], label: str = "", is_ignored: bool = False) -> Box:
    """Round the x, y, width, height and angle in `geometry`, and wrap the angle to (-180, 180]."""
    x, y, w, h, angle = (round(float(value), DECIMAL_COUNT) + 0.0 for value in geometry)
    return Box(x, y, w, h, round(wrap_angle(angle), DECIMAL_COUNT), label, is_ignored)


def stack_boxes(boxes: Sequence[Box]) -> np.ndarray:
    """Return the (n, 5) geometry."""
    return np.array([box[:5] for box in boxes], float).reshape(-1, 5)


@dataclass(frozen=True)
class Edit:
    """A change to one image's labels. Removals apply before additions."""

    add: tuple[Box, ...] = ()
    remove: tuple[Box, ...] = ()
    reject: tuple[Box, ...] = ()
    unreject: tuple[Box, ...] = ()
    is_complete: bool | None = None  # None leaves it unchanged


@dataclass(frozen=True)
class ImageLabels:
    size: tuple[int, int]  # width, height
    boxes: tuple[Box, ...] = ()
    rejected: tuple[Box, ...] = ()
    is_complete: bool = False

    @property
    def is_untouched(self) -> bool:
        return not (self.boxes or self.rejected or self.is_complete)

    @property
    def objects(self) -> list[Box]:
        return [box for box in self.boxes if not box.is_ignored]

    @property
    def ignored_regions(self) -> list[Box]:
        return [box for box in self.boxes if box.is_ignored]

    @staticmethod
    def convert_from_labelled_image(image: LabelledImage) -> ImageLabels:
        """Objects without a class get `DEFAULT_CLASS`, since COCO requires a category."""
        objects = zip(NO_BOXES if image.boxes is None else image.boxes, image.labels, strict=True)
        regions = zip(image.ignored, image.ignored_labels, strict=True)
        boxes = [create_box(row, label or DEFAULT_CLASS) for row, label in objects]
        boxes += [create_box(row, label or "", is_ignored=True) for row, label in regions]
        size = image.stated_size or read_image_size(image.path)
        return ImageLabels(size, tuple(boxes), tuple(map(create_box, image.rejected)), not image.is_partial)

    def convert_to_labelled_image(self, path: str, origin: str) -> LabelledImage:
        objects, regions = self.objects, self.ignored_regions
        return LabelledImage(
            Path(path),
            origin,
            boxes=stack_boxes(objects),
            labels=tuple(box.label for box in objects),
            ignored=stack_boxes(regions),
            ignored_labels=tuple(box.label or None for box in regions),
            stated_size=self.size,
            is_partial=not self.is_complete,
            rejected=stack_boxes(self.rejected),
        )

    def apply_edit(self, edit: Edit) -> ImageLabels:
        """Adding a box that exists changes nothing, so two tabs may accept the same suggestion."""
        if not set(edit.remove) <= set(self.boxes):
            raise EditConflictError("the box was changed in another tab; this is its current state")
        for box in edit.add:
            if not box.is_ignored and not (box.label and is_valid_object(box[:5], self.size)):
                raise HaarError(
                    f"a box needs a class, sides above {MAX_DEGENERATE_SIDE} pixel, and half of its area "
                    "inside the {}x{} image".format(*self.size)
                )
        rejected = (create_box((*box[:4], 0)) for box in edit.reject)  # the file stores no angle for these
        return replace(
            self,
            boxes=_update_boxes(self.boxes, edit.remove, edit.add),
            rejected=_update_boxes(self.rejected, edit.unreject, rejected),
            is_complete=self.is_complete if edit.is_complete is None else edit.is_complete,
        )

    def compute_edit(self, target: ImageLabels) -> Edit:
        """Return the edit that converts these labels to `target`."""
        return Edit(
            add=_update_boxes(target.boxes, self.boxes),
            remove=_update_boxes(self.boxes, target.boxes),
            reject=_update_boxes(target.rejected, self.rejected),
            unreject=_update_boxes(self.rejected, target.rejected),
            is_complete=None if self.is_complete == target.is_complete else target.is_complete,
        )

    def rename_classes(self, names: dict[str, str]) -> ImageLabels:
        """Return `self` if no box has a class among the keys of `names`."""
        boxes = tuple(box._replace(label=names.get(box.label, box.label)) for box in self.boxes)
        return self if boxes == self.boxes else replace(self, boxes=boxes)


def _update_boxes(boxes: Iterable[Box], removed: Iterable[Box], added: Iterable[Box] = ()) -> tuple[Box, ...]:
    removed = set(removed)
    return tuple(dict.fromkeys([*(box for box in boxes if box not in removed), *added]))
