"""Integral images on four lattices, and the sums of rectangles."""

import numpy as np
from numpy.typing import ArrayLike

from haarcli.features.validation import LATTICE_ANGLES, check_pixels, parse_lattice, parse_rectangles
from haarcli.model import lattices
from haarcli.scan import compute_table


class IntegralImage:
    """A table that gives the pixel sum of any rectangle at one angle in four look-ups.

    `compute_integral_image` creates it. A rectangle is `x, y, w, h`. Its top corner is at `(x, y)`, where
    `(0, 0)` is the image's top-left corner. Its sides are `w` steps `a` and `h` steps `b` of the lattice:

        angle    a       b        pixels
        0        (1, 0)  (0, 1)   w * h
        26.565   (2, 1)  (-1, 2)  w * h * 5
        45       (1, 1)  (-1, 1)  w * h * 2
        63.435   (1, 2)  (-2, 1)  w * h * 5

    A rectangle contains the pixels whose centres lie inside it. At 45 degrees some centres lie on the
    outline. As in OpenCV, those on the two left sides are included.
    """

    def __init__(self, padded_table: np.ndarray, lattice: int, squared: bool) -> None:
        self._padded_table, self._lattice, self._squared = padded_table, lattice, squared

    def __repr__(self) -> str:
        height, width = self.table.shape
        summands = "squares" if self.squared else "pixels"
        return f"<IntegralImage of {width - 1}x{height - 1} {summands} at {self.angle:.5g} degrees>"

    @property
    def table(self) -> np.ndarray:
        """The (height + 1, width + 1) sums. `table[y, x]` covers the quadrant from (x, y) along -a and -b.

        At 0 and 45 degrees it equals the tables of `cv2.integral3`. No entry overflows: the type is the
        first of int32, uint32 and int64 that holds the sum of a white image of this size. The rows are
        padded in memory, so the array is not contiguous.
        """
        return self._padded_table[:, :-1]

    @property
    def angle(self) -> float:
        """The exact angle of the step `a`, in degrees from the x axis towards the y axis."""
        return LATTICE_ANGLES[self._lattice]

    @property
    def squared(self) -> bool:
        """Whether the table sums the squares of the pixels."""
        return self._squared

    def sum_rectangles(self, rectangles: ArrayLike) -> np.ndarray:
        """Return the exact pixel sum of each rectangle.

        Args:
            rectangles: (n, 4) integers `x, y, w, h`, or one such row. A side may be 0.

        Returns:
            (n,) int64 sums.

        Raises:
            HaarError: A rectangle has a negative side, or extends outside the image.

        Example:
            >>> import numpy as np
            >>> from haarcli.features import compute_integral_image
            >>> integral = compute_integral_image(np.ones((20, 20), np.uint8), 26.5)
            >>> integral.sum_rectangles([(5, 0, 1, 1), (8, 2, 4, 3)]).tolist()
            [5, 60]
        """
        corners = lattices.compute_corners(self._parse_rectangles(rectangles))
        return self._padded_table[corners[..., 1], corners[..., 0]] @ lattices.CORNER_SIGNS

    def count_pixels(self, rectangles: ArrayLike) -> np.ndarray:
        """Return the (n,) numbers of pixels that `sum_rectangles` adds for the same `rectangles`."""
        return lattices.count_pixels(self._parse_rectangles(rectangles))

    def _parse_rectangles(self, rectangles: ArrayLike) -> np.ndarray:
        height, width = self.table.shape
        return parse_rectangles(rectangles, self._lattice, (width - 1, height - 1), "image")


def compute_integral_image(image: np.ndarray, angle: float = 0, *, squared: bool = False) -> IntegralImage:
    """Compute the integral image of `image` for rectangles at `angle`.

    Args:
        image: (height, width) uint8 pixels, with any strides.
        angle: 0 for the summed-area table (SAT), 45 for the rotated summed-area table (RSAT), or 26.5 or
            63.5, which stand for the slopes 1/2 and 2. The exact angles of those slopes are accepted too.
            It is measured from the x axis towards the y axis, which is clockwise on screen.
        squared: Sum the squares of the pixels, from which a rectangle's variance follows.

    Returns:
        An `IntegralImage`, whose `table` has the shape (height + 1, width + 1).

    Raises:
        HaarError: `image` is empty or has another type or shape, or `angle` has no integral image.

    Example:
        >>> import numpy as np
        >>> from haarcli.features import compute_integral_image
        >>> integral = compute_integral_image(np.array([[1, 2, 3], [4, 5, 6]], np.uint8))
        >>> integral.table.tolist()
        [[0, 0, 0, 0], [0, 1, 3, 6], [0, 5, 12, 21]]
        >>> integral.sum_rectangles([(1, 0, 2, 2)]).tolist()
        [16]

    References:
        Lienhart and Maydt (2002), section 2.2. Barczak, Johnson and Messom (2006), section 2.2.
    """
    check_pixels("image", image)
    lattice, squared = parse_lattice(angle), bool(squared)
    return IntegralImage(compute_table(np.ascontiguousarray(image), lattice, squared), lattice, squared)
