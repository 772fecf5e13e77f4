"""Properties of labelled images, and images that are derived from them."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

import cv2
import numpy as np

from haarcli.datasets import LabelledImage
from haarcli.errors import HaarError
from haarcli.media import convert_to_gray, extract_box, read_image_size
from haarcli.parallel import parallel_map
from haarcli.scan import is_grey
from haarcli.training.config.base import TRANSPOSE
from haarcli.training.data.augmentation import reorient_boxes, reorient_pixels
from haarcli.training.data.inputs import count_objects

GREY_PROBE_COUNT = 8  # images decoded to decide whether a set has colour
OBJECT_IMAGE_EXTENT = 2.5  # side of an object's image over the object's longer side
CROP_BORDER = 0.4  # of a crop's longer side, reflected round it so that the scan has context
MAX_OBJECT_SIZE = 64  # pixels; a larger object is downscaled, since no window uses more detail


def get_image_size(image: LabelledImage) -> tuple[int, ...]:
    if isinstance(image, _TransformedImage) and image.transformed_size:
        return image.transformed_size
    return read_image_size(image.path) if image.pixels is None else image.pixels.shape[1::-1]


def get_boxes(image: LabelledImage) -> np.ndarray:
    """Return the (n, 5) boxes. A crop is one box."""
    return np.array([[0.0, 0, *get_image_size(image), 0]]) if image.boxes is None else image.boxes


def has_background(image: LabelledImage) -> bool:
    """False for a crop, and for an image that one ignored region covers."""
    from_origin = image.ignored[(image.ignored[:, :2] <= 0).all(axis=1)]
    ends = from_origin[:, :2] + from_origin[:, 2:4]
    return image.boxes is not None and not (len(ends) and (ends >= get_image_size(image)).all(axis=1).any())


def are_grey(images: Sequence[LabelledImage]) -> bool:
    """Decide from a sample of `images`, skipping unreadable ones."""
    for image in images[:: len(images) // GREY_PROBE_COUNT + 1]:
        with suppress(HaarError):
            if not is_grey(image.load(colour=True)):
                return False
    return True


@dataclass(frozen=True, eq=False)
class _TransformedImage(LabelledImage):
    source: Any = None
    transform: Any = None
    transformed_size: tuple[int, ...] | None = None  # if it differs from the file's

    def load(self, *, colour: bool = False) -> np.ndarray:
        return self.transform(self.source.load(colour=colour))


def add_lazy_transform(
    image: LabelledImage, transform: Callable[[np.ndarray], np.ndarray], size: tuple[int, ...] | None = None
) -> LabelledImage:
    """Return an image with the same labels, whose pixels go through `transform` whenever they are loaded."""
    values = {field.name: getattr(image, field.name) for field in fields(LabelledImage)}
    return _TransformedImage(
        **values,
        source=image,
        transform=transform,
        transformed_size=size or getattr(image, "transformed_size", None),
    )


def remove_colour(image: LabelledImage) -> LabelledImage:
    def desaturate_pixels(pixels: np.ndarray) -> np.ndarray:
        return pixels if pixels.ndim == 2 else cv2.cvtColor(convert_to_gray(pixels), cv2.COLOR_GRAY2BGR)

    return add_lazy_transform(image, desaturate_pixels)


def reorient_labelled_image(image: LabelledImage, orientation: int) -> LabelledImage:
    """Flip or transpose an image and its boxes, as the bits of `orientation` say."""
    assert image.boxes is not None
    size = get_image_size(image)
    boxes, ignored = (reorient_boxes(rows, size, orientation) for rows in (image.boxes, image.ignored))
    new_size = size[::-1] if orientation & TRANSPOSE else size
    reoriented = add_lazy_transform(image, lambda pixels: reorient_pixels(pixels, orientation), new_size)
    return replace(reoriented, boxes=boxes, ignored=ignored)


def rotate_image(image: LabelledImage, angle: float, *, keeps_boxes_level: bool = False) -> LabelledImage:
    """Rotate an image and its boxes by `angle` degrees counter-clockwise, on a canvas that contains it."""
    size = np.array(get_image_size(image))
    matrix = cv2.getRotationMatrix2D(((size - 1) / 2).tolist(), angle, 1)
    canvas_size = np.ceil((np.abs(matrix[:, :2]) @ size).round(6)).astype(int)
    matrix[:, 2] += (canvas_size - size) / 2

    def transform_boxes(boxes: np.ndarray, box_angle: float) -> np.ndarray:
        centres = (boxes[:, :2] + boxes[:, 2:4] / 2 - 0.5) @ matrix[:, :2].T + matrix[:, 2] + 0.5
        sides = boxes[:, 3:1:-1] if round((angle - box_angle) / 90) % 2 else boxes[:, 2:4]
        return np.column_stack([centres - sides / 2, sides, (boxes[:, 4] + box_angle + 180) % 360 - 180])

    def warp_pixels(pixels: np.ndarray) -> np.ndarray:
        return cv2.warpAffine(pixels, matrix, canvas_size.tolist(), borderMode=cv2.BORDER_REPLICATE)

    assert image.boxes is not None
    return replace(
        add_lazy_transform(image, warp_pixels, tuple(canvas_size.tolist())),
        boxes=transform_boxes(image.boxes, 0 if keeps_boxes_level else angle),
        ignored=transform_boxes(image.ignored, angle),
    )


def replace_surroundings(
    image: LabelledImage, background: LabelledImage, rng: np.random.Generator
) -> LabelledImage:
    """Return `image` with a random region of `background` round its one box, which is level."""
    assert image.boxes is not None
    pixels, source = image.load(colour=True), background.load(colour=True)
    rows, columns = (
        (rng.integers(max(source_side - side, 0) + 1) + np.arange(side)).clip(max=source_side - 1)
        for side, source_side in zip(pixels.shape[:2], source.shape[:2], strict=True)
    )
    (x, y, width, height, _), pasted = image.boxes[0], source[np.ix_(rows, columns)]
    inside = np.s_[max(round(y), 0) : round(y + height), max(round(x), 0) : round(x + width)]
    pasted[inside] = pixels[inside]
    return LabelledImage(image.path, image.origin, image.boxes, image.ignored, pasted, labels=image.labels)


def extract_object_images(
    images: Sequence[LabelledImage], object_indices: np.ndarray, min_size: float, colour: bool, threads: int
) -> tuple[list[LabelledImage], np.ndarray]:
    """Return a small image round each selected object, and the index of its source image.

    `object_indices` ascend, and count the objects of all `images`. An object is enlarged to `min_size` pixels
    if it is smaller. Everything else in its image is an ignored region.
    """
    counts = [count_objects(image) for image in images]
    image_indices, starts = np.repeat(np.arange(len(images)), counts)[object_indices], np.cumsum([0, *counts])

    def extract_from_image(index: int) -> list[LabelledImage]:
        image = images[index]
        pixels = image.load(colour=colour)
        rows = object_indices[image_indices == index] - starts[index]
        boxes, labels = get_boxes(image)[rows], image.labels or (None,)
        if image.boxes is None:
            border = math.ceil(CROP_BORDER * max(pixels.shape[:2]))
            pixels = cv2.copyMakeBorder(pixels, border, border, border, border, cv2.BORDER_REFLECT)
            boxes[:, :2] += border
        return [
            replace(_extract_object_image(image, pixels, box, min_size), labels=(labels[row],))
            for row, box in zip(rows, boxes, strict=True)
        ]

    by_image = parallel_map(extract_from_image, np.unique(image_indices).tolist(), threads)
    return [extracted for part in by_image for extracted in part], image_indices


def _extract_object_image(
    image: LabelledImage, pixels: np.ndarray, box: np.ndarray, min_size: float
) -> LabelledImage:
    size, centre = math.sqrt(box[2] * box[3]), box[:2] + box[2:4] / 2
    scale = np.clip(size, min_size, max(min_size, MAX_OBJECT_SIZE)) / size
    radius, image_size = OBJECT_IMAGE_EXTENT / 2 * box[2:4].max(), np.array(pixels.shape[1::-1])
    corner = np.floor(centre - radius).clip(0, image_size - 1)
    sides = np.ceil(centre + radius).clip(corner + 1, image_size) - corner
    width, height = np.ceil(sides * scale).astype(int).tolist()
    moved_box = np.append((box[:4] - (*corner, 0, 0)) * np.tile((width, height) / sides, 2), box[4])
    ignored = np.array([[-width, -height, 3 * width, 3 * height, 0.0]])
    region = extract_box(pixels, (*corner, *sides, 0), (width, height))
    return LabelledImage(image.path, image.origin, moved_box[None], ignored, region)
