"""The features that a tree cascade evaluates in a window: Haar-like features and local binary patterns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from haarcli.model import lattices
from haarcli.model.validation import (
    compute_range_starts,
    freeze_array,
    require_angle,
    require_condition,
    require_ranges,
    require_window_size,
)

MAX_RECTS_PER_FEATURE = 16  # rotation can split each of four rectangles into two halves on two lattices
MAX_WEIGHT = 1e9  # of a rectangle; keeps weighted pixel sums finite in float32
MAX_ROTATED_SIDE = 1024  # pixels; rotation enlarges a window
MAX_ROTATED_SCALE = 5  # leaves room above the square root of 5, which rotation uses
MAX_ROTATED_PIXELS = 2**32 // 255**2  # more would overflow the 32-bit sum of squares

LATTICE_NAMES = ("upright", "tilted", "26.6 degrees", "63.4 degrees", "tilted")  # by lattice
SHAPE_NAMES = {(1, 2): "edge", (1, 3): "line", (2, 2): "diagonal", (3, 3): "centre-surround"}  # by grid size
LBP_INTENSITIES = np.array([(-1, -0.6, -1), (-0.6, 1, -0.6), (-1, -0.6, -1)])  # adjacent cells differ


def _require_valid_rects(rects: np.ndarray) -> None:
    require_condition(
        (rects[:, 0] >= 0) & (rects[:, 0] < len(lattices.CELLS)), "a rectangle has an unknown lattice"
    )
    require_condition(rects[:, 3:] >= 0, "a rectangle has a negative side")


@dataclass(frozen=True, eq=False)
class HaarFeatures:
    """Weighted sums of rectangles. Feature `i` consists of the rows `starts[i]:starts[i + 1]`."""

    starts: np.ndarray
    rects: np.ndarray  # (lattice, x, y, m, n) rows; see `lattices`
    weights: np.ndarray

    def __post_init__(self) -> None:
        rects = freeze_array(self, "rects", np.int32, (5,))
        weights = freeze_array(self, "weights", np.float32)
        require_ranges(freeze_array(self, "starts", np.int32), len(rects), "feature")
        require_condition(np.diff(self.starts) <= MAX_RECTS_PER_FEATURE, "a feature has too many rectangles")
        require_condition(len(weights) == len(rects), "each rectangle needs one weight")
        require_condition(np.abs(weights) <= MAX_WEIGHT, f"a rectangle's weight exceeds {MAX_WEIGHT:g}")
        _require_valid_rects(rects)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def fits_window(self, width: int, height: int) -> bool:
        return bool(lattices.fits_window(self.rects, width, height).all())

    @classmethod
    def concatenate_features(cls, parts: Sequence[Self]) -> Self:
        return cls(
            compute_range_starts(np.concatenate([np.diff(part.starts) for part in parts])),
            np.concatenate([part.rects for part in parts]),
            np.concatenate([part.weights for part in parts]),
        )

    def select_features(self, indices: np.ndarray) -> HaarFeatures:
        rows = np.concatenate([np.arange(*self.starts[index : index + 2]) for index in indices])
        starts = compute_range_starts(np.diff(self.starts)[indices])
        return HaarFeatures(starts, self.rects[rows], self.weights[rows])

    def count_types(self) -> Counter[str]:
        """Count the features by type, such as "tilted edge"."""
        return Counter(_classify_feature(rects.tolist()) for rects in np.split(self.rects, self.starts[1:-1]))

    def compute_pixel_weights(self, index: int, width: int, height: int) -> np.ndarray:
        """Return the weight that feature `index` gives each pixel of its window."""
        weights = np.zeros((height, width))
        for row in range(self.starts[index], self.starts[index + 1]):
            lattice, x, y, m, n = self.rects[row]
            (ax, ay), (i, j) = lattices.STEPS[lattice], np.ogrid[1 : m + 1, 1 : n + 1]
            for dx, dy in lattices.CELLS[lattice]:
                weights[y + i * ay + j * ax + dy, x + i * ax - j * ay + dx] += self.weights[row]
        return weights

    def render_feature(self, index: int, width: int, height: int) -> np.ndarray:
        """Return the pixel weights of feature `index`, scaled to between -1 and 1."""
        weights = self.compute_pixel_weights(index, width, height)
        max_magnitudes = np.where(weights > 0, weights.max(), -weights.min())
        return np.divide(weights, max_magnitudes, out=np.zeros_like(weights), where=weights != 0)


def _classify_feature(rects: list[list[int]]) -> str:
    """Name a feature by the grid into which its rectangles' sides divide it."""
    lattice = rects[0][0]
    if any(rect[0] != lattice for rect in rects):
        return "mixed"
    ax, ay = lattices.STEPS[lattice].tolist()
    step = ax * ax + ay * ay
    edges_a = {x * ax + y * ay + end * step for _, x, y, m, _ in rects for end in (0, m)}
    edges_b = {y * ax - x * ay + end * step for _, x, y, _, n in rects for end in (0, n)}
    short_side, long_side = sorted((len(edges_a) - 1, len(edges_b) - 1))
    return f"{LATTICE_NAMES[lattice]} {SHAPE_NAMES.get((short_side, long_side), 'other')}"


@dataclass(frozen=True, eq=False)
class LbpFeatures:
    """Local binary patterns: 3x3 grids of equal cells."""

    cells: np.ndarray  # (x, y, width, height) of each grid's top-left cell

    def __post_init__(self) -> None:
        require_condition(
            freeze_array(self, "cells", np.int32, (4,)) >= 0, "an LBP cell has a negative coordinate"
        )

    def __len__(self) -> int:
        return len(self.cells)

    def fits_window(self, width: int, height: int) -> bool:
        return bool((self.cells[:, :2] + 3 * self.cells[:, 2:].astype(np.int64) <= (width, height)).all())

    @classmethod
    def concatenate_features(cls, parts: Sequence[Self]) -> Self:
        return cls(np.concatenate([part.cells for part in parts]))

    def select_features(self, indices: np.ndarray) -> LbpFeatures:
        return LbpFeatures(self.cells[indices])

    def count_types(self) -> Counter[str]:
        return Counter({"LBP": len(self)})

    def render_feature(self, index: int, width: int, height: int) -> np.ndarray:
        """Return a window that is 1 in the feature's centre cell, negative in the others and 0 elsewhere."""
        x, y, cell_width, cell_height = self.cells[index]
        intensities = np.zeros((height, width))
        grid = np.kron(LBP_INTENSITIES, np.ones((cell_height, cell_width)))
        intensities[y : y + 3 * cell_height, x : x + 3 * cell_width] = grid
        return intensities


@dataclass(frozen=True, eq=False)
class RotatedFeatures:
    """A cascade's features, converted to detect the object at an angle.

    They have a separate window, with the object at its centre and `scale` times as large as in training.
    """

    angle: float  # degrees, counter-clockwise on screen
    scale: float
    width: int
    height: int
    features: HaarFeatures  # one for each upright feature, in the same order
    normalisation_rect: np.ndarray  # the rectangle whose contrast normalises them

    def __post_init__(self) -> None:
        require_angle(self.angle)
        require_condition(
            1 <= self.scale <= MAX_ROTATED_SCALE,
            f"a rotated window's scale must be from 1 to {MAX_ROTATED_SCALE}",
        )
        require_window_size(self.width, self.height, MAX_ROTATED_SIDE)
        rect = freeze_array(self, "normalisation_rect", np.int32)
        require_condition(len(rect) == 5, "normalisation_rect must be a single rectangle")
        _require_valid_rects(rect[None])
        require_condition(
            self.features.fits_window(self.width, self.height)
            and lattices.fits_window(rect, self.width, self.height),
            "a rotated feature leaves the window",
        )
        require_condition(
            0 < lattices.count_pixels(rect) <= MAX_ROTATED_PIXELS, "the window is too large to rotate"
        )
