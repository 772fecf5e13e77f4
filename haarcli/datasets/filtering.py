"""From a reader's records to labelled images: class selection, merging by path, and box validation."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from haarcli.datasets.common.annotations import Annotation, Box, ImageRecord, LabelledImage
from haarcli.datasets.common.parsing import WarningLimiter, normalise_name, quote_text
from haarcli.datasets.common.shapes import resolve_ambiguous_sides
from haarcli.errors import HaarError
from haarcli.formatting import format_count
from haarcli.media import read_image_size

MAX_CLASSES_SHOWN = 100  # names in an error message; enough for the 80 classes of COCO
MAX_DEGENERATE_SIDE = 1  # pixels; a box this thin is a misclick, and has no pixels to train on
MIN_INSIDE_FRACTION = 0.5  # of a box's area; with less, a crop is mostly replicated border
MIN_OVERHANG = 1  # pixels; less is rounding

LabelFilter = str | Sequence[str] | None  # a class name, several names, or no filter

log = logging.getLogger(__name__)


class ClassSelection(NamedTuple):
    """The classes that the caller requested."""

    names: tuple[str, ...]  # empty for every class
    allows_multiple: bool


def parse_class_names(label: LabelFilter) -> tuple[str, ...]:
    """Return the distinct class names in `label`, ignoring case."""
    values = label if isinstance(label, Iterable) and not isinstance(label, str) else [label]
    names: dict[str, str] = {}
    for name in values:
        if name is not None:
            names.setdefault(normalise_name(str(name)), str(name))
    return tuple(names.values())


def build_labelled_images(
    source: Path, records: list[ImageRecord], selection: ClassSelection, *, may_overhang: bool
) -> list[LabelledImage]:
    """Return an image for each distinct path, with the valid boxes of the selected classes or of no class.

    Unless `may_overhang`, a box that extends beyond its image gets a warning.
    """
    records = resolve_ambiguous_sides(source, records)
    spellings = _choose_classes(source, records, selection)
    merged: dict[str, ImageRecord] = {}
    for record in records:
        target = merged.setdefault(os.path.abspath(record.path), record._replace(annotations=[]))
        for annotation in record.annotations:
            if not annotation.label:  # an empty name is no class
                target.annotations.append(annotation._replace(label=None))
            elif (key := normalise_name(annotation.label)) in spellings:
                target.annotations.append(annotation._replace(label=spellings[key]))
    return list(map(_build_labelled_image, _validate_boxes(source, merged.values(), may_overhang)))


def select_complete_images(images: Sequence[LabelledImage]) -> list[LabelledImage]:
    """Leave out the partial images, in which a correct detection may count as false, with a warning."""
    complete = [image for image in images if not image.is_partial]
    if origin := next((image.origin for image in images if image.is_partial), None):
        if not complete:
            raise HaarError(f"{origin}: is partly labelled, like all the images; mark some as complete")
        count = format_count(len(images) - len(complete), "such image")
        log.warning("%s: is partly labelled, so it is left out (%s in all)", origin, count)
    return complete


def _choose_classes(source: Path, records: list[ImageRecord], selection: ClassSelection) -> dict[str, str]:
    """Return the first spelling of each class to keep, keyed by normalised name."""
    spellings: dict[str, str] = {}
    counts = Counter(
        spellings.setdefault(normalise_name(annotation.label), annotation.label)
        for record in records
        for annotation in record.annotations
        if annotation.label
    )
    if not counts or (not selection.names and (selection.allows_multiple or len(counts) == 1)):
        return spellings
    missing = [name for name in selection.names if normalise_name(name) not in spellings]
    if selection.names and not missing:
        return {key: spellings[key] for key in map(normalise_name, selection.names)}
    listed = ", ".join(
        f"{quote_text(name)} ({count})" for name, count in counts.most_common(MAX_CLASSES_SHOWN)
    )
    problem = f"has no boxes of class {quote_text(missing[0])}" if missing else f"has {len(counts)} classes"
    raise HaarError(f"{source}: {problem}; choose one with --label: {listed}")


def _build_labelled_image(record: ImageRecord) -> LabelledImage:
    objects = [annotation for annotation in record.annotations if not annotation.is_ignored]
    regions = [annotation for annotation in record.annotations if annotation.is_ignored]
    return LabelledImage(
        record.path,
        record.origin,
        boxes=_stack_boxes(objects),
        ignored=_stack_boxes(regions),
        labels=tuple(annotation.label for annotation in objects),
        ignored_labels=tuple(annotation.label for annotation in regions),
        stated_size=record.stated_size,
        is_partial=record.is_partial,
        rejected=np.array(record.rejected, float).reshape(-1, 5),
    )


def _stack_boxes(annotations: list[Annotation]) -> np.ndarray:
    return np.array([annotation.box for annotation in annotations], float).reshape(-1, 5)


def _validate_boxes(source: Path, records: Iterable[ImageRecord], may_overhang: bool) -> list[ImageRecord]:
    """Drop duplicate boxes and convert invalid boxes to ignored regions, with a warning for each.

    Raises if the majority of boxes are invalid, which indicates wrong units or wrong images.
    """
    errors, notices, validated = [], [], []
    valid_count = 0
    for record in records:
        size = record.stated_size
        if size is None and record.annotations:
            with suppress(HaarError):  # `LabelledImage.load` reports a corrupt image
                size = read_image_size(record.path)
        annotations = []
        first_origins: dict[tuple[Box, str | None, bool], str] = {}
        for annotation in record.annotations:
            if (key := (annotation.box, annotation.label, annotation.is_ignored)) in first_origins:
                notices.append(f"{_format_box(annotation)} duplicates {first_origins[key]}; counted once")
                continue
            first_origins[key] = annotation.origin
            if annotation.is_ignored:
                annotations += _convert_to_ignored_regions(annotation)
            elif error := _find_box_error(annotation, record.path, size):
                errors.append(error)
                annotations += _convert_to_ignored_regions(annotation)
            else:
                valid_count += 1
                annotations.append(annotation)
                if size and not may_overhang and (overhang := _measure_overhang(annotation.box, size)):
                    image = _format_image(record.path, size)
                    notices.append(f"{_format_box(annotation)} overhangs {image} by {overhang:.0f} px")
        validated.append(record._replace(annotations=annotations))
    if len(errors) > valid_count:
        raise HaarError(f"{errors[0]}; {len(errors)} of {len(errors) + valid_count} boxes are invalid")
    for messages in ([f"{error}; ignored" for error in errors], notices):
        warnings = WarningLimiter(source)
        for message in messages:
            warnings.log_warning(message)
    return validated


def _find_box_error(annotation: Annotation, image: Path, size: tuple[int, int] | None) -> str | None:
    _, _, w, h, _ = annotation.box
    if min(w, h) <= 0:
        return f"{annotation.origin}: the box is {w:g} wide and {h:g} high; both must be positive"
    if min(w, h) <= MAX_DEGENERATE_SIDE:
        return f"{annotation.origin}: the box is {w:g}x{h:g} pixels, too small to be an object"
    if size and not is_valid_object(annotation.box, size):
        extent = "mostly" if _compute_inside_area(annotation.box, size) else "entirely"
        return f"{_format_box(annotation)} lies {extent} outside {_format_image(image, size)}"
    return None


def is_valid_object(box: Box, size: tuple[int, int]) -> bool:
    """Return whether `read_labels` accepts `box` as an object in an image of `size`."""
    _, _, w, h, _ = box
    is_inside = (
        not _measure_overhang(box, size) or _compute_inside_area(box, size) >= MIN_INSIDE_FRACTION * w * h
    )
    return min(w, h) > MAX_DEGENERATE_SIDE and is_inside


def _compute_inside_area(box: Box, size: tuple[int, int]) -> float:
    x, y, w, h, _ = box
    return max(min(x + w, size[0]) - max(x, 0), 0) * max(min(y + h, size[1]) - max(y, 0), 0)


def _measure_overhang(box: Box, size: tuple[int, int]) -> float:
    """Return the overhang in pixels. It is 0 for a rotated box whose centre is in the image."""
    (x, y, w, h, angle), (width, height) = box, size
    if angle and 0 <= x + w / 2 <= width and 0 <= y + h / 2 <= height:
        return 0
    overhang = max(-x, -y, x + w - width, y + h - height)
    return overhang if overhang >= MIN_OVERHANG else 0


def _convert_to_ignored_regions(annotation: Annotation) -> list[Annotation]:
    """Return a single region with positive sides, or none if the box has no area."""
    x, y, w, h, angle = annotation.box
    box = (min(x, x + w), min(y, y + h), abs(w), abs(h), angle)
    return [annotation._replace(box=box, is_ignored=True)] if w and h else []


def _format_box(annotation: Annotation) -> str:
    return "{}: the box {:g} {:g} {:g} {:g}".format(annotation.origin, *annotation.box[:4])


def _format_image(image: Path, size: tuple[int, int]) -> str:
    return f"{image.name} ({size[0]}x{size[1]})"
