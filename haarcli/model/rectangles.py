"""The exact geometry of lattice rectangles: their 16 directions, and lossless flips and 90 degree rotations.

A point is the complex number `x + iy`. As y points down, multiplying by `i` rotates it clockwise on screen.
A heading is an index into the 16 directions, clockwise from the x axis.
"""

from dataclasses import dataclass, replace

import numpy as np

from haarcli.geometry import wrap_angle
from haarcli.model import lattices
from haarcli.model.features import HaarFeatures, LbpFeatures
from haarcli.model.trees import TreeCascade

SNAP_TOLERANCE = 0.05  # degrees; lets 26.6 denote 26.565...
ROUNDING_BIAS = 0.5 + 1e-6  # pixels; rounds halves up despite floating-point error

STEPS = lattices.STEPS @ (1, 1j)  # by lattice
# How far a lattice's pixels lie from the outline through its look-up points: half a pixel at 45 degrees.
_CELL_CENTRES = np.array([np.mean(cell, axis=0) @ (1, 1j) for cell in lattices.CELLS])
_PIXEL_OFFSETS = np.round(2 * _CELL_CENTRES + (1 + STEPS) * (1 + 1j)) / 2

_QUADRANT_LATTICES = [lattices.UPRIGHT, lattices.SHALLOW, lattices.TILTED, lattices.STEEP]
HEADING_LATTICES = np.tile(_QUADRANT_LATTICES, 4)
HEADING_STEPS = np.outer([1, 1j, -1, -1j], STEPS[_QUADRANT_LATTICES]).ravel()
HEADING_DEGREES = np.angle(HEADING_STEPS, deg=True) % 360
LATTICE_HEADINGS = np.searchsorted(HEADING_DEGREES, np.angle(STEPS, deg=True))

DIRECTIONS = tuple(sorted(wrap_angle(angle) for angle in HEADING_DEGREES.tolist()))
"""The angles, in degrees, at which an upright feature has an exact rotated form."""

# The position, relative to the centre, of the cell behind each bit of an LBP code, lowest bit first.
_LBP_NEIGHBOURS = np.array([-1, -1 + 1j, 1j, 1 + 1j, 1, 1 - 1j, -1j, -1 - 1j])


def snap_angle(angle: float) -> float:
    """Wrap `angle`, and replace it by one of `DIRECTIONS` if that is within `SNAP_TOLERANCE`."""
    matches = (direction for direction in DIRECTIONS if abs(wrap_angle(angle - direction)) <= SNAP_TOLERANCE)
    return next(matches, wrap_angle(angle))


def pack_points(pairs: np.ndarray) -> np.ndarray:
    return pairs[..., 0] + 1j * pairs[..., 1]


def unpack_points(points: np.ndarray) -> np.ndarray:
    return np.stack([points.real, points.imag], axis=-1)


def round_points(points: np.ndarray) -> np.ndarray:
    return np.floor(points.real + ROUNDING_BIAS) + 1j * np.floor(points.imag + ROUNDING_BIAS)


def compute_centres(rects: np.ndarray) -> np.ndarray:
    """Return the centroid of each rectangle's pixels."""
    lattice = rects[..., 0]
    diagonals = STEPS[lattice] * pack_points(rects[..., 3:])
    return pack_points(rects[..., 1:3]) + diagonals / 2 + _PIXEL_OFFSETS[lattice]


def snap_corners(points: np.ndarray, lattice: np.ndarray) -> np.ndarray:
    """Return the nearest positions at which the corner of a rectangle's pixels can lie."""
    return round_points(points - _PIXEL_OFFSETS[lattice]) + _PIXEL_OFFSETS[lattice]


def create_rects(
    centres: np.ndarray, headings: np.ndarray, sides: np.ndarray, lattice: np.ndarray
) -> np.ndarray:
    """Return rectangles at `centres`, `sides.real` steps along `headings` and `sides.imag` steps wide."""
    sides = np.where(headings & 4, sides.imag + 1j * sides.real, sides)
    corners = round_points(centres - STEPS[lattice] * sides / 2 - _PIXEL_OFFSETS[lattice])
    return np.stack([lattice, corners.real, corners.imag, sides.real, sides.imag], axis=-1).astype(np.int32)


def compute_pixel_bounds(rects: np.ndarray) -> tuple[complex, complex]:
    """Return the top left and bottom right of the smallest window that contains `rects`."""
    lattice, x, y, m, n = rects.T
    ax, ay = lattices.STEPS[lattice].T
    right = x + m * ax - (lattice == lattices.TILTED)
    bottom = y + m * ay + n * ax - (lattice == lattices.TILTED_WIDE)
    return complex((x - n * ay).min(), y.min()), complex(right.max(), bottom.max())


@dataclass(frozen=True)
class Symmetry:
    """An optional horizontal flip of a window, then a counter-clockwise rotation by right angles."""

    width: int
    height: int
    right_angle_count: int = 0
    mirror: bool = False

    @property
    def size(self) -> tuple[int, int]:
        """The size of the transformed window."""
        return (self.height, self.width) if self.right_angle_count % 2 else (self.width, self.height)

    def transform_rects(self, rects: np.ndarray) -> np.ndarray:
        headings = LATTICE_HEADINGS[rects[:, 0]]
        headings = ((8 - headings if self.mirror else headings) - 4 * self.right_angle_count) % 16
        lattice = HEADING_LATTICES[headings]
        has_wide_cell = (rects[:, 0] == lattices.TILTED_WIDE) != bool(self.right_angle_count % 2)
        lattice[has_wide_cell & (lattice == lattices.TILTED)] = lattices.TILTED_WIDE
        offsets = self._transform_vectors(compute_centres(rects) - complex(self.width, self.height) / 2)
        return create_rects(offsets + complex(*self.size) / 2, headings, pack_points(rects[:, 3:]), lattice)

    def transform_haar_features(self, features: HaarFeatures) -> HaarFeatures:
        return replace(features, rects=self.transform_rects(features.rects))

    def transform_cascade(self, cascade: TreeCascade) -> TreeCascade:
        features, trees = cascade.features, cascade.trees
        if isinstance(features, LbpFeatures):
            features = self._transform_lbp_features(features)
            trees = replace(trees, splits=self._transform_lbp_masks(trees.splits))
        else:
            features = self.transform_haar_features(features)
        width, height = self.size
        return replace(cascade, width=width, height=height, features=features, trees=trees)

    def _transform_vectors(self, vectors: np.ndarray) -> np.ndarray:
        return (-vectors.conj() if self.mirror else vectors) * (1, -1j, -1, 1j)[self.right_angle_count % 4]

    def _transform_lbp_features(self, features: LbpFeatures) -> LbpFeatures:
        grids = self.transform_rects(np.insert(features.cells * (1, 1, 3, 3), 0, lattices.UPRIGHT, axis=1))
        return LbpFeatures(grids[:, 1:] // (1, 1, 3, 3))

    def _transform_lbp_masks(self, masks: np.ndarray) -> np.ndarray:
        """Return each node's set of codes, with the bits of every code permuted as their cells are."""
        new_bits = (self._transform_vectors(_LBP_NEIGHBOURS)[:, None] == _LBP_NEIGHBOURS).argmax(axis=1)
        new_codes = (np.arange(256)[:, None] >> np.arange(8) & 1) @ (1 << new_bits)
        has_code = np.unpackbits(masks.astype("<i4").view(np.uint8), axis=1, bitorder="little")
        new_masks = np.packbits(has_code[:, np.argsort(new_codes)], axis=1, bitorder="little")
        return np.ascontiguousarray(new_masks).view("<i4")
