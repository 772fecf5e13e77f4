"""Pixel operations on rotated boxes: drawing and cropping, and montages of the crops."""

import math
from collections.abc import Sequence

import numpy as np
lazy import cv2

from haarcli.geometry import compute_box_corners

Colour = tuple[int, int, int]  # blue, green, red
Box = Sequence[float] | np.ndarray  # x, y, width and height before rotation

COLOURS: tuple[Colour, ...] = ((0, 255, 0), (255, 200, 0), (255, 0, 255), (0, 220, 255), (60, 60, 255))
IMAGE_SIDE_PER_THICKNESS = 400  # pixels of image per pixel of outline, so that outlines survive downscaling
SUBPIXEL_BITS = 4  # fractional bits of the coordinates that OpenCV draws
CUBIC_KERNEL_RADIUS = 2  # pixels that bicubic interpolation reads around a point
MONTAGE_GAP = 2  # pixels; enough to separate adjacent crops


def draw_box(
    image: np.ndarray, box: Box, angle: float = 0, colour: Colour = COLOURS[0], caption: str = ""
) -> None:
    """Outline `box` on `image`, in place. A rotated box gets a marker on the object's top edge."""
    thickness = max(1, round(max(image.shape[:2]) / IMAGE_SIDE_PER_THICKNESS))
    corners = _compute_pixel_corners(box, angle)
    lines = [corners[[0, 1, 2, 3, 0]]]
    if angle:
        top_centre = corners[:2].mean(axis=0)
        lines.append(np.array([top_centre, top_centre + (corners[0] - corners[3]) / 8]))
    points = [_convert_to_fixed_point(line) for line in lines]
    # A black border keeps the line visible on any background.
    cv2.polylines(image, points, False, (0, 0, 0), thickness + 1, cv2.LINE_AA, SUBPIXEL_BITS)
    cv2.polylines(image, points, False, colour, thickness, cv2.LINE_AA, SUBPIXEL_BITS)
    if caption:
        left, top = corners.min(axis=0)
        origin = (max(0, round(left)), max(12 * thickness, round(top) - 4 * thickness))
        cv2.putText(image, caption, origin, cv2.FONT_HERSHEY_SIMPLEX, thickness * 0.4, colour, thickness)


def crop_upright(image: np.ndarray, box: Box, angle: float = 0) -> np.ndarray:
    """Return the pixels of `box`, rotated upright. The image border is replicated where needed."""
    size = max(1, round(box[2])), max(1, round(box[3]))
    top_left, top_right, _, bottom_left = corners = _compute_pixel_corners(box, angle)
    x_step, y_step = (top_right - top_left) / size[0], (bottom_left - top_left) / size[1]
    crop_to_image = np.column_stack([x_step, y_step, top_left + (x_step + y_step) / 2])
    # Only the surrounding region is passed, because warpAffine rejects sides of 32,767 pixels or more.
    padded_corners = np.vstack([corners - CUBIC_KERNEL_RADIUS, corners + CUBIC_KERNEL_RADIUS])
    left, top, region = _get_bounding_region(image, padded_corners)
    crop_to_image[:, 2] -= left, top
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(region, crop_to_image, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)


def resize_image(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize with the interpolation of opencv_createsamples, so that both produce the same .vec file."""
    is_downscale = image.shape[1] >= size[0] and image.shape[0] >= size[1]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if is_downscale else cv2.INTER_LINEAR_EXACT)


def extract_box(image: np.ndarray, box: Box, size: tuple[int, int]) -> np.ndarray:
    """Return an upright crop resized to `size`. The fifth element of `box` is its angle."""
    return resize_image(crop_upright(image, box[:4], box[4]), size)


def extract_boxes(
    image: np.ndarray, boxes: np.ndarray | None, size: tuple[int, int], scale: np.ndarray | float = 1
) -> list[np.ndarray]:
    """Extract each box, scaled about its centre by `scale`: a scalar, or a factor for each axis.

    If `boxes` is None, the only crop is the full image.
    """
    if boxes is None:
        return [resize_image(image, size)]
    sides = boxes[:, 2:4] * scale
    scaled_boxes = np.hstack([boxes[:, :2] + (boxes[:, 2:4] - sides) / 2, sides, boxes[:, 4:]])
    return [extract_box(image, box, size) for box in scaled_boxes]


def build_montage(images: np.ndarray) -> np.ndarray:
    """Arrange equally sized `images` in row-major order on a white, approximately square image."""
    count, height, width, *channel_shape = images.shape
    column_count = min(count, math.ceil(math.sqrt(count * height / width)))
    row_count = math.ceil(count / column_count)
    y_step, x_step = height + MONTAGE_GAP, width + MONTAGE_GAP
    shape = (row_count * y_step + MONTAGE_GAP, column_count * x_step + MONTAGE_GAP, *channel_shape)
    montage = np.full(shape, 255, np.uint8)
    for index, image in enumerate(images):
        row, column = divmod(index, column_count)
        montage[MONTAGE_GAP + row * y_step :, MONTAGE_GAP + column * x_step :][:height, :width] = image
    return montage


def _compute_pixel_corners(box: Box, angle: float) -> np.ndarray:
    """Return the corners in OpenCV's coordinates, where integers are pixel centres."""
    return compute_box_corners(box, float(angle)) - 0.5


def _get_bounding_region(image: np.ndarray, points: np.ndarray) -> tuple[int, int, np.ndarray]:
    """Return the left, the top and a view of the region that bounds `points`. It is never empty."""
    max_coordinates = (image.shape[1] - 1, image.shape[0] - 1)
    left, top = map(math.floor, points.min(axis=0).clip(0, max_coordinates))
    right, bottom = map(math.ceil, points.max(axis=0).clip(0, max_coordinates))
    return left, top, image[top : bottom + 1, left : right + 1]


def _convert_to_fixed_point(points: np.ndarray) -> np.ndarray:
    return np.rint(points * 2**SUBPIXEL_BITS).astype(np.int32)
