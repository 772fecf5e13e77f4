"""Lighting correction, from the integral images of pixels and of their squares."""

import numpy as np
from numpy.typing import ArrayLike

from haarcli.errors import HaarError
from haarcli.features.integral_images import compute_integral_image
from haarcli.features.validation import check_pixels, parse_lattice
from haarcli.model import lattices
from haarcli.ranges import Range

_DEVIATION_FACTOR_RANGE = Range(0.001, 1000)


def compute_rectangle_statistics(
    image: np.ndarray, rectangles: ArrayLike, angle: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the mean and the standard deviation of each rectangle's pixels, in eight look-ups.

    Args:
        image: (height, width) uint8 pixels.
        rectangles: (n, 4) integers `x, y, w, h`, or one such row; see `IntegralImage`.
        angle: That of the rectangles: 0, 26.5, 45 or 63.5.

    Returns:
        (n,) float64 means, and (n,) float64 population standard deviations.

    Raises:
        HaarError: A rectangle is empty or extends outside the image, or another argument is invalid.

    Example:
        >>> import numpy as np
        >>> from haarcli.features import compute_rectangle_statistics
        >>> image = np.array([[10, 30, 30], [10, 30, 30]], np.uint8)
        >>> means, deviations = compute_rectangle_statistics(image, [(0, 0, 2, 2), (1, 0, 2, 2)])
        >>> means.tolist(), deviations.tolist()
        ([20.0, 30.0], [10.0, 0.0])

    References:
        Lienhart and Maydt (2002), section 2.3.
    """
    integral = compute_integral_image(image, angle)
    pixel_counts = integral.count_pixels(rectangles)
    if not pixel_counts.all():
        raise HaarError(f"rectangle {pixel_counts.argmin()} has a side of 0, so it has no mean")
    sums = integral.sum_rectangles(rectangles)
    square_sums = compute_integral_image(image, angle, squared=True).sum_rectangles(rectangles)
    # Subtracting the rounded mean in integers avoids cancellation in a bright rectangle of low contrast.
    offsets = np.rint(sums / pixel_counts).astype(np.int64)
    residuals = sums - offsets * pixel_counts
    square_residuals = square_sums - offsets * (sums + residuals)
    return sums / pixel_counts, np.sqrt(square_residuals / pixel_counts - (residuals / pixel_counts) ** 2)


def correct_lighting(
    image: np.ndarray, rectangle: ArrayLike | None = None, angle: float = 0, *, deviation_factor: float = 2
) -> np.ndarray:
    """Return `(image - mean) / (deviation_factor * deviation)`, which removes brightness and contrast.

    To correct feature values without correcting each pixel, pass `normalise` to `compute_haar_features`.

    Args:
        image: (height, width) uint8 pixels.
        rectangle: The `x, y, w, h` whose mean and standard deviation apply. The default is the whole image.
        angle: That of `rectangle`: 0, 26.5, 45 or 63.5.
        deviation_factor: The paper's constant c.

    Returns:
        (height, width) float32 values. They are all 0 if the rectangle has no contrast.

    Raises:
        HaarError: `rectangle` is empty or extends outside the image, or another argument is invalid.

    Example:
        >>> import numpy as np
        >>> from haarcli.features import correct_lighting
        >>> correct_lighting(np.array([[10, 30], [30, 10]], np.uint8)).tolist()
        [[-0.5, 0.5], [0.5, -0.5]]

    References:
        Lienhart and Maydt (2002), section 2.3.
    """
    check_pixels("image", image)
    _DEVIATION_FACTOR_RANGE.check_value("deviation_factor", deviation_factor)
    if rectangle is None:
        if parse_lattice(angle) != lattices.UPRIGHT:
            raise HaarError(f"angle {angle} needs a rectangle; without one, the whole image is measured")
        rectangle = (0, 0, *image.shape[::-1])
    means, deviations = compute_rectangle_statistics(image, rectangle, angle)
    if len(means) != 1:
        raise HaarError(f"rectangle must be one row of x, y, w, h, not {len(means)} rows")
    if not deviations[0]:
        return np.zeros(image.shape, np.float32)
    return ((np.arange(256) - means[0]) / (deviation_factor * deviations[0])).astype(np.float32)[image]
