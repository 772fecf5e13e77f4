"""The window of rotated features, and its position in an image."""

from typing import Any

import numpy as np
lazy import cv2

from haarcli.model import RotatedFeatures


def create_centred_transform(window: RotatedFeatures, centre: Any, zoom: float = 1) -> np.ndarray:
    """Return the (2, 3) matrix from the pixels of `window` to those of an image that is enlarged by `zoom`.

    `centre` is the (x, y) of the window's centre in the image before that, from its top-left corner.
    """
    scale = zoom / window.scale
    offsets = np.multiply(centre, zoom) - 0.5 - scale * (np.array([window.width, window.height]) - 1) / 2
    return np.column_stack([np.eye(2) * scale, offsets])


def extract_rotated_windows(images: np.ndarray, window: RotatedFeatures) -> np.ndarray:
    """Return `window` at the centre of each image, enlarged bilinearly. The border is replicated."""
    matrix = create_centred_transform(window, np.divide(images.shape[:0:-1], 2))
    size, flags = (window.width, window.height), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return np.stack(
        [
            cv2.warpAffine(image, matrix, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
            for image in images
        ]
    )
