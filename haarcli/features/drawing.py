"""Drawing a Haar feature, or its pair of equivalent features, on an image."""

from numbers import Integral

import numpy as np
lazy import cv2

from haarcli.errors import HaarError
from haarcli.features.pools import HaarFeature, build_model_features
from haarcli.features.rotated_windows import create_centred_transform
from haarcli.features.validation import check_pixels
from haarcli.media import check_pixel_count, convert_to_colour
from haarcli.model import (
    RotatedFeatures,
    Size,
    check_rotation,
    compute_centres,
    lattices,
    orient_features,
    snap_angle,
)
from haarcli.ranges import Range

OPACITY = 0.7  # of the largest weights; the image stays visible below them
LATTICE_COLOURS = (  # BGR, by lattice
    (255, 160, 0),  # blue
    (0, 130, 255),  # orange
    (60, 200, 0),  # green
    (220, 60, 230),  # magenta
    (0, 130, 255),  # orange
)
_SUBPIXEL_BITS = 4  # of the outlines' coordinates
_ZOOM_RANGE = Range(1, 64, is_integer=True)


def draw_haar_feature(
    image: np.ndarray,
    feature: HaarFeature,
    *,
    angle: float = 0,
    pair: str = "nearest",
    origin: tuple[int, int] | None = None,
    zoom: int = 8,
) -> np.ndarray:
    """Draw the pixels that `compute_haar_features` reads for a feature: white adds, and black subtracts.

    Each rectangle's outline has the colour of its lattice: blue at 0 degrees, green at 26.5, orange at 45
    and magenta at 63.5. So the two features of a pair of equivalent features (PEF) differ in colour.

    Args:
        image: (height, width) grey or (height, width, 3) BGR uint8 pixels. It is not changed.
        feature: A `HaarFeature`, such as `pool[index]`.
        angle, pair: As for `compute_haar_features`.
        origin: The (x, y) of the upright window's top-left corner in `image`. By default the window is
            centred. Whatever lies outside the image is clipped.
        zoom: The integer factor by which the image is enlarged.

    Returns:
        (zoom * height, zoom * width, 3) BGR uint8 pixels.

    Raises:
        HaarError: An argument is invalid.

    Example:
        >>> import numpy as np
        >>> from haarcli.features import HaarFeature, draw_haar_feature
        >>> edge = HaarFeature(24, [(4, 6, 16, 12), (12, 6, 8, 12)], [-1, 2])
        >>> draw_haar_feature(np.full((24, 24), 128, np.uint8), edge, angle=15).shape
        (192, 192, 3)

    References:
        Barczak, Johnson and Messom (2006), Figures 4 and 5.
    """
    is_bgr = isinstance(image, np.ndarray) and image.shape[2:] == (3,)
    check_pixels("image", image[..., 0] if is_bgr else image)
    if not isinstance(feature, HaarFeature):
        raise HaarError(f"feature must be a HaarFeature, such as pool[0], not {type(feature).__name__}")
    check_rotation(angle, pair)
    _ZOOM_RANGE.check_value("zoom", zoom)
    size = image.shape[1] * int(zoom), image.shape[0] * int(zoom)
    check_pixel_count(f"the image at zoom {zoom}", *size)
    centre = _compute_window_centre(origin, feature.window_size, image)
    window = orient_features(
        build_model_features([feature]), feature.window_size, snap_angle(float(angle)), pair
    )
    matrix = create_centred_transform(window, centre, zoom)

    rendered = window.features.render_feature(0, window.width, window.height).astype(np.float32)
    intensities = cv2.warpAffine(rendered, matrix, size, flags=cv2.INTER_NEAREST)
    canvas = convert_to_colour(image).repeat(zoom, axis=0).repeat(zoom, axis=1)
    is_read = intensities != 0
    weights = intensities[is_read][:, None]
    canvas[is_read] = np.rint(
        canvas[is_read] + OPACITY * np.abs(weights) * (255.0 * (weights > 0) - canvas[is_read])
    )
    _draw_outlines(canvas, window, matrix)
    return canvas


def _compute_window_centre(
    origin: tuple[int, int] | None, window_size: Size, image: np.ndarray
) -> np.ndarray:
    if origin is None:
        return np.divide(image.shape[1::-1], 2)
    coordinates = tuple(origin) if np.iterable(origin) else ()
    if len(coordinates) != 2 or not all(isinstance(value, Integral) for value in coordinates):
        raise HaarError(f"origin must be two integers (x, y), not {origin!r:.40}")
    if not all(
        -side < value < end
        for value, side, end in zip(coordinates, window_size, image.shape[1::-1], strict=True)
    ):
        raise HaarError(
            f"the window at origin {coordinates} lies outside the {image.shape[1]}x{image.shape[0]} image"
        )
    return np.add(coordinates, np.divide(window_size, 2))


def _draw_outlines(canvas: np.ndarray, window: RotatedFeatures, matrix: np.ndarray) -> None:
    rects = window.features.rects
    corners, centres = lattices.compute_corners(rects)[:, [0, 2, 1, 3]], compute_centres(rects)
    # At 45 degrees, a rectangle's pixels are centred half a pixel from its look-up points.
    corners = (
        corners - corners.mean(axis=1, keepdims=True) + np.column_stack([centres.real, centres.imag])[:, None]
    )
    points = np.rint(((corners - 0.5) @ matrix[:, :2].T + matrix[:, 2]) * 2**_SUBPIXEL_BITS).astype(np.int32)
    for lattice, outline in zip(rects[:, 0], points, strict=True):
        cv2.polylines(canvas, [outline], True, LATTICE_COLOURS[lattice], 1, cv2.LINE_AA, _SUBPIXEL_BITS)
