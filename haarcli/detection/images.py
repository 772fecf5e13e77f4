"""Validation and conversion of the image types that callers may pass."""

import os
from typing import Any, Protocol

import numpy as np
lazy import cv2

from haarcli.errors import HaarError
from haarcli.filesystem import PathLike
from haarcli.media import (
    EncodedImage,
    Frame,
    check_pixel_count,
    convert_pillow_image,
    convert_to_8_bit,
    convert_to_gray,
    read_raster,
)


class PillowImage(Protocol):
    """Identified by a method, so that Pillow need not be imported."""

    def getbands(self) -> tuple[str, ...]: ...


ImageLike = np.ndarray | Frame | PathLike | EncodedImage | PillowImage


def load_pixels(image: Any) -> np.ndarray:
    """Return 8-bit grey or BGR pixels from an array, a frame, a file's path or bytes, or a Pillow image."""
    if isinstance(image, np.ndarray):
        return _normalise_array(image)
    if isinstance(image, str | os.PathLike | EncodedImage):
        image = read_raster(image)
    if isinstance(image, Frame):
        return image.get_edited_pixels()
    return convert_pillow_image(image) if hasattr(image, "getbands") else _normalise_array(image)


def prepare_pixels(image: Any, colour: bool = False) -> np.ndarray:
    """Validate a grey, BGR or BGRA array, and return it as contiguous 8-bit grey, or BGR if `colour`."""
    pixels = _normalise_array(image)
    return np.ascontiguousarray(pixels if colour else convert_to_gray(pixels))


def _normalise_array(image: Any) -> np.ndarray:
    """Validate `image`, and return it with 8 bits and no alpha: (height, width) or (height, width, 3)."""
    if image is None:
        raise HaarError("the image is None; cv2.imread gives that for a file it cannot read")
    if not isinstance(image, np.ndarray):
        raise HaarError(f"the image must be a NumPy array, not {type(image).__name__}")
    if image.dtype.type not in (np.uint8, np.uint16):
        raise HaarError(f"the image is {image.dtype}; scale it to 0-255 and convert it to uint8")
    if image.ndim != 2 and (image.ndim != 3 or image.shape[2] not in (1, 3, 4)):
        raise HaarError(
            f"the image has shape {image.shape}; expected (height, width) with 1, 3 or 4 channels"
        )
    check_pixel_count("the image", image.shape[1], image.shape[0])
    if image.ndim == 3 and (image.shape[2] == 1 or not image.size):
        image = image[..., 0]
    elif image.ndim == 3 and image.shape[2] == 4:
        image = cv2.cvtColor(image.astype(image.dtype.type, copy=False), cv2.COLOR_BGRA2BGR)
    return convert_to_8_bit(image.astype(np.uint16)) if image.itemsize == 2 else image
