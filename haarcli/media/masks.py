"""Rendering masks: rotated rectangles, and ellipses with a feathered edge."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
lazy import cv2

from haarcli.errors import HaarError

MASK_TYPES = ("blur", "mosaic", "solid")
MASK_GRID_SIZE = 4  # cells per side whose mean colours a mask retains; more would retain identifying detail
FEATHER_WIDTH = 0.15  # fraction of an ellipse's semi-axes, outside it, over which the opacity falls to 0
SAMPLES_PER_CELL = 8  # per side, in the smoothed grid; enough that its linear interpolation shows no edges
SMOOTHING_SIGMA = 0.45  # cells; the smallest Gaussian that leaves no visible grid
OPACITY_LEVELS = 255  # above 0; so a solid mask on 8-bit white shows each pixel's exact opacity
BAND_PIXEL_COUNT = 1 << 16  # pixels blended at a time, so that the floating-point arrays fit the L2 cache

_RAMP = np.linspace(0, 1, OPACITY_LEVELS + 1)
_SMOOTHSTEP = np.rint(_RAMP**2 * (3 - 2 * _RAMP) * OPACITY_LEVELS).astype(np.float32)


class MaskShape(NamedTuple):
    """The opaque region of a mask, in pixels. The centre of the first pixel is at (0.5, 0.5)."""

    x: float  # of the centre
    y: float
    half_width: float  # before rotation
    half_height: float
    angle: float  # degrees counter-clockwise on screen
    is_ellipse: bool

    def scale_to_plane(self, scale: float) -> MaskShape:
        """Return the shape in a plane of `scale` times the resolution, with its partly covered pixels."""
        half_width, half_height = self.half_width * scale + 0.5, self.half_height * scale + 0.5
        return self._replace(
            x=self.x * scale, y=self.y * scale, half_width=half_width, half_height=half_height
        )

    def compute_bounds(self) -> tuple[float, float, float, float]:
        """Return left, top, right and bottom of the region whose opacity is above 0."""
        cos, sin = abs(math.cos(math.radians(self.angle))), abs(math.sin(math.radians(self.angle)))
        width, height = self.half_width, self.half_height
        if self.is_ellipse:
            x_extent = (1 + FEATHER_WIDTH) * math.hypot(width * cos, height * sin)
            y_extent = (1 + FEATHER_WIDTH) * math.hypot(width * sin, height * cos)
        else:
            x_extent, y_extent = width * cos + height * sin, width * sin + height * cos
        return self.x - x_extent, self.y - y_extent, self.x + x_extent, self.y + y_extent

    def compute_radii(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return each point's distance from the centre, scaled to be 1 on the outline."""
        cos, sin = math.cos(math.radians(self.angle)), math.sin(math.radians(self.angle))
        x, y = x - self.x, y - self.y
        u = x * (cos / self.half_width) - y * (sin / self.half_width)
        v = x * (sin / self.half_height) + y * (cos / self.half_height)
        return cv2.magnitude(u, v) if self.is_ellipse else np.maximum(np.abs(u), np.abs(v))


def check_mask_type(mask: str) -> None:
    if mask not in MASK_TYPES:
        raise HaarError(f"mask must be one of {', '.join(MASK_TYPES)}, not {mask!r}")


def apply_mask(image: np.ndarray, shape: MaskShape, mask: str = "blur", black_level: int = 0) -> None:
    """Replace the pixels of `shape` in place, and blend its feathered edge with the current pixels."""
    bounds = shape.compute_bounds()
    left, top = (max(math.floor(start), 0) for start in bounds[:2])
    region = image[top : max(math.ceil(bounds[3]), 0), left : max(math.ceil(bounds[2]), 0)]
    if not region.size:
        return
    height, width = region.shape[:2]
    if mask == "solid":
        fill = np.full_like(region, black_level)
    else:
        fill = _compute_fill(region, (bounds[2] - bounds[0], bounds[3] - bounds[1]), mask == "blur")
    shape = shape._replace(x=shape.x - left - 0.5, y=shape.y - top - 0.5)
    x, y = np.arange(width, dtype=np.float32), np.arange(height, dtype=np.float32)[:, None]
    band_height = math.ceil(BAND_PIXEL_COUNT / width)
    for start in range(0, height, band_height):
        rows = slice(start, start + band_height)
        opacity = _compute_opacity(shape, x, y[rows])
        blended = cv2.blendLinear(fill[rows], region[rows], opacity, OPACITY_LEVELS - opacity)
        region[rows] = blended.reshape(region[rows].shape)


def _compute_fill(region: np.ndarray, unclipped_size: tuple[float, float], is_smooth: bool) -> np.ndarray:
    """Return an image that depends only on the mean colours of a grid of cells over `region`.

    Downsampling discards the detail, whereas a convolution of `region` could be inverted.
    """
    size = region.shape[1::-1]
    # A mask that the image border clips gets fewer cells, not smaller cells.
    column_count, row_count = (
        min(max(int(MASK_GRID_SIZE * side / unclipped_side), 1), MASK_GRID_SIZE, side)
        for side, unclipped_side in zip(size, unclipped_size, strict=True)
    )
    # Cells of whole pixels are averaged several times as fast.
    divisible = region[: size[1] - size[1] % row_count, : size[0] - size[0] % column_count]
    cells = cv2.resize(divisible, (column_count, row_count), interpolation=cv2.INTER_AREA)
    if not is_smooth:
        return cv2.resize(cells, size, interpolation=cv2.INTER_NEAREST)
    samples = cells.repeat(SAMPLES_PER_CELL, axis=0).repeat(SAMPLES_PER_CELL, axis=1)
    kernel = _get_smoothing_kernel()
    return cv2.resize(cv2.sepFilter2D(samples, -1, kernel, kernel, borderType=cv2.BORDER_REPLICATE), size)


@cache
def _get_smoothing_kernel() -> np.ndarray:
    sigma = SMOOTHING_SIGMA * SAMPLES_PER_CELL
    return cv2.getGaussianKernel(2 * math.ceil(3 * sigma) + 1, sigma, cv2.CV_32F)


def _compute_opacity(shape: MaskShape, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return float32 values: OPACITY_LEVELS inside `shape`, falling to 0 across a feathered edge."""
    radii = shape.compute_radii(x, y)
    if not shape.is_ellipse:
        return (radii <= 1) * np.float32(OPACITY_LEVELS)
    slope = OPACITY_LEVELS / FEATHER_WIDTH
    ramp = cv2.addWeighted(radii, -slope, radii, 0, OPACITY_LEVELS + slope, dtype=cv2.CV_8U)  # saturates
    return cv2.LUT(ramp, _SMOOTHSTEP)
