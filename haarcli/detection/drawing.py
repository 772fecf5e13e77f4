"""Outlining, masking and cropping detections."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from haarcli.detection.detections import NO_ID, Detections
from haarcli.detection.images import ImageLike, load_pixels
from haarcli.detection.mask_shapes import compute_mask_shapes
from haarcli.errors import HaarError
from haarcli.media import (
    COLOURS,
    Frame,
    PixelEdit,
    apply_mask,
    check_mask_type,
    check_pixel_count,
    convert_to_colour,
    crop_upright,
    draw_box,
    resize_image,
)

MAX_CROP_MARGIN = 10  # box sides; a larger value is probably a percentage or a pixel count
MAX_CROP_SIDE = 8192  # pixels; bounds a resized crop to 200 MB


def draw(image: ImageLike, found: Detections, *, labels: Sequence[str] | None = None) -> np.ndarray:
    """Outline the boxes, and return the uint8 pixels: (height, width, 3) in BGR, or an array's own shape.

    Args:
        image: A path, an encoded image's bytes, a Pillow image, a `Frame` or an array. The last two are
            changed in place.
        found: The `Detections` to draw.
        labels: All labels that can occur, so that each has the same colour in every image.

    Example:
        >>> haarcli.draw("photo.jpg", haarcli.Detector().detect("photo.jpg")).shape
        (512, 512, 3)
    """
    pixels = _get_writable_pixels(image)
    all_labels = list(dict.fromkeys([*(labels or ()), *sorted(found.labels.tolist())]))
    for row, label in enumerate(found.labels.tolist()):
        track_id = NO_ID if found.ids is None else found.ids[row]
        caption = [label] * (len(all_labels) > 1) + ([] if track_id == NO_ID else [str(track_id)])
        colour: Any = COLOURS[all_labels.index(label) % len(COLOURS)]
        colour = (255,) if pixels.ndim == 2 else (*colour, 255)
        draw_box(pixels, found.boxes[row], found.angles[row], colour, " ".join(caption))
    return pixels


def blur(image: ImageLike, found: Detections, *, mask: str = "blur") -> np.ndarray:
    """Cover the boxes, and return the pixels as `draw` does. To publish an image, prefer `hide`.

    A face gets an ellipse with a feathered edge, and any other class a rectangle.

    Args:
        image: A path, an encoded image's bytes, a Pillow image, a `Frame` or an array. The last two are
            changed in place.
        found: The `Detections` to cover.
        mask: "blur", "mosaic" or "solid".

    Example:
        >>> haarcli.blur("photo.jpg", haarcli.Detector().detect("photo.jpg"), mask="mosaic").shape
        (512, 512, 3)
    """
    apply_masks, pixels = build_mask_edit(found, mask), _get_writable_pixels(image)
    apply_masks(pixels, 1, 0)
    return pixels


def build_mask_edit(found: Detections, mask: str) -> PixelEdit:
    """Return the edit that covers each box with a mask of the type `mask`."""
    check_mask_type(mask)
    shapes = compute_mask_shapes(found[found.boxes[:, 2:].min(axis=1) > 0])  # an empty box covers no pixel
    # Each mask reads the result of the earlier ones, so it cannot restore their detail. Small masks come
    # first, so that their finer cells do not show inside a large one.
    shapes.sort(key=lambda shape: shape.half_width * shape.half_height)

    def apply_masks(pixels: np.ndarray, scale: float, black_level: int) -> None:
        for shape in shapes:
            apply_mask(pixels, shape.scale_to_plane(scale), mask, black_level)

    return apply_masks


def crop(
    image: ImageLike, found: Detections, *, size: tuple[int, int] | None = None, margin: float = 0
) -> list[np.ndarray]:
    """Return a list with an array for each object, rotated to be upright.

    Args:
        image: A path, an encoded image's bytes, a Pillow image, a `Frame` or an array.
        found: The `Detections` to crop.
        size: (width, height). Each box is enlarged to that aspect ratio, then resized.
        margin: The fraction of the box's width and height to add on each side.

    Example:
        >>> [face] = haarcli.crop("photo.jpg", haarcli.Detector().detect("photo.jpg"), size=(96, 112))
        >>> face.shape
        (112, 96, 3)
    """
    check_crop_options(size, margin)
    pixels, crops = image.pixels if isinstance(image, Frame) else load_pixels(image), []
    for box, angle in zip(found.boxes, found.angles, strict=True):
        sides = box[2:] * (1 + 2 * margin)
        if size:
            sides = np.multiply(size, (sides / size).max())
        check_pixel_count("a crop", *sides.round().astype(int).tolist())
        upright = crop_upright(pixels, [*(box[:2] + (box[2:] - sides) / 2), *sides], angle)
        crops.append(resize_image(upright, size) if size else upright)
    return crops


def check_crop_options(size: tuple[int, int] | None, margin: float) -> None:
    if not 0 <= margin <= MAX_CROP_MARGIN:
        raise HaarError(f"the crop margin must be from 0 to {MAX_CROP_MARGIN}, not {margin}")
    if size and not 1 <= min(size) <= max(size) <= MAX_CROP_SIDE:
        raise HaarError(f"the crop size must have sides from 1 to {MAX_CROP_SIDE}, not {size[0]}x{size[1]}")


def _get_writable_pixels(image: ImageLike) -> np.ndarray:
    """Return the buffer of an array or a frame, or else a new BGR array."""
    if isinstance(image, Frame):
        return image.pixels
    pixels = load_pixels(image)
    if not isinstance(image, np.ndarray):
        return convert_to_colour(pixels)
    if image.dtype != np.uint8 or not image.flags.writeable or not image.flags.c_contiguous:
        raise HaarError("to be marked in place, an array must be uint8, contiguous and writable; pass a copy")
    return image
