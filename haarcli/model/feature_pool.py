"""The prototypes of Haar features, and the pool of all their positions and sizes in a window."""

from typing import NamedTuple

import numpy as np

from haarcli.model import lattices
from haarcli.model.features import HaarFeatures
from haarcli.model.lattices import TILTED, UPRIGHT
from haarcli.model.scan_params import Size
from haarcli.model.validation import compute_range_starts, expand_range_indices


class Prototype(NamedTuple):
    """The shape of a Haar feature, in cells."""

    name: str
    lattice: int
    grid_size: tuple[int, int]  # of the outer rectangle, whose weight is -1
    inner_rects: tuple[tuple[int, int, int, int], ...]  # weighted so that the feature has zero mean

    @property
    def rects(self) -> list[tuple[int, int, int, int]]:
        return [(0, 0, *self.grid_size), *self.inner_rects]

    @property
    def weights(self) -> list[float]:
        inner_area = sum(width * height for *_, width, height in self.inner_rects)
        return [-1] + [self.grid_size[0] * self.grid_size[1] / inner_area] * len(self.inner_rects)


_EDGES = (
    Prototype("edge-x", UPRIGHT, (2, 1), ((1, 0, 1, 1),)),
    Prototype("edge-y", UPRIGHT, (1, 2), ((0, 1, 1, 1),)),
)
_THIN_LINES = (
    Prototype("line-x", UPRIGHT, (3, 1), ((1, 0, 1, 1),)),
    Prototype("line-y", UPRIGHT, (1, 3), ((0, 1, 1, 1),)),
)
_THICK_LINES = (
    Prototype("thick-line-x", UPRIGHT, (4, 1), ((1, 0, 2, 1),)),
    Prototype("thick-line-y", UPRIGHT, (1, 4), ((0, 1, 1, 2),)),
)
_CENTRE_SURROUND = Prototype("centre-surround", UPRIGHT, (3, 3), ((1, 1, 1, 1),))
_DIAGONAL = Prototype("diagonal", UPRIGHT, (2, 2), ((0, 0, 1, 1), (1, 1, 1, 1)))
_TWO_RECT_PROTOTYPES = (*_EDGES, *_THIN_LINES, *_THICK_LINES, _CENTRE_SURROUND)
PROTOTYPES = {  # by feature set
    "basic": (*_EDGES, *_THIN_LINES, _DIAGONAL),
    "upright": (*_TWO_RECT_PROTOTYPES, _DIAGONAL),
    "extended": (
        *_TWO_RECT_PROTOTYPES,
        *(
            upright._replace(name=f"tilted-{upright.name}", lattice=TILTED)
            for upright in _TWO_RECT_PROTOTYPES
        ),
    ),
}


class HaarFeaturePool:
    """Every Haar feature of a feature set that fits a window.

    A feature is a row of (prototype index, x, y, cell width, cell height). A shape is a feature at (0, 0).
    """

    def __init__(self, size: Size, feature_set: str) -> None:
        self.size, self.prototypes = size, PROTOTYPES[feature_set]
        self.lattices = np.array([prototype.lattice for prototype in self.prototypes])
        self._grid_sizes = np.array([prototype.grid_size for prototype in self.prototypes])
        shapes = np.mgrid[: len(self.prototypes), :1, :1, 1 : size[0] + 1, 1 : size[1] + 1].reshape(5, -1).T
        self._shapes = shapes[(self._compute_position_ranges(shapes)[1] > 0).all(axis=1)]
        self._min_x, position_counts = self._compute_position_ranges(self._shapes)
        self._column_counts = position_counts[:, 0]
        self._shape_starts = compute_range_starts(position_counts.prod(axis=1))
        self._rect_starts = compute_range_starts([len(prototype.rects) for prototype in self.prototypes])
        self._rects = np.concatenate([prototype.rects for prototype in self.prototypes])
        self._weights = np.concatenate([prototype.weights for prototype in self.prototypes])

    def __len__(self) -> int:
        return int(self._shape_starts[-1])

    def get_features(self, indices: np.ndarray) -> np.ndarray:
        """Return the features at `indices`. The order is by prototype, cell width, cell height, y and x."""
        shape_indices = self._shape_starts.searchsorted(indices, "right") - 1
        features = self._shapes[shape_indices]
        y, x = np.divmod(indices - self._shape_starts[shape_indices], self._column_counts[shape_indices])
        features[:, 1], features[:, 2] = x + self._min_x[shape_indices], y
        return features

    def compute_prototype_starts(self) -> np.ndarray:
        """Return the index of each prototype's first feature, followed by the feature count."""
        return self._shape_starts[self._shapes[:, 0].searchsorted(np.arange(len(self.prototypes) + 1))]

    def sample_features(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `count` random features, or all if there are no more. They are sorted for cache locality."""
        indices = np.arange(len(self)) if len(self) <= count else np.sort(rng.integers(len(self), size=count))
        return self.get_features(indices)

    def perturb_features(
        self, features: np.ndarray, repeat_count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Vary each position and cell size by up to a pixel, `repeat_count` times. Keep those that fit."""
        perturbed = np.repeat(features, repeat_count, axis=0)
        perturbed[:, 1:] += rng.choice([-1, 0, 0, 1], (len(perturbed), 4))
        min_x, position_counts = self._compute_position_ranges(perturbed)
        positions = perturbed[:, 1:3] - min_x[:, None] * (1, 0)
        is_valid = (positions >= 0) & (positions < position_counts) & (perturbed[:, 3:] > 0)
        return perturbed[is_valid.all(axis=1)]

    def build_features(self, features: np.ndarray) -> HaarFeatures:
        """Convert feature rows to the model's weighted rectangles."""
        starts = compute_range_starts(np.diff(self._rect_starts)[features[:, 0]])
        feature_indices = expand_range_indices(starts)
        prototype_indices, x, y, cell_width, cell_height = features[feature_indices].T
        rows = self._rect_starts[prototype_indices] + np.arange(starts[-1]) - starts[feature_indices]
        dx, dy, width, height = self._rects[rows].T * (cell_width, cell_height, cell_width, cell_height)
        lattice = self.lattices[prototype_indices]
        step_x, step_y = lattices.STEPS[lattice].T
        corner = x + dx * step_x - dy * step_y, y + dx * step_y + dy * step_x
        return HaarFeatures(starts, np.column_stack([lattice, *corner, width, height]), self._weights[rows])

    def _compute_position_ranges(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the minimum x of each feature's shape, and its (n, 2) numbers of positions in x and y."""
        sides = self._grid_sizes[features[:, 0]] * features[:, 3:]
        is_tilted = self.lattices[features[:, 0]] == TILTED
        extents = np.where(is_tilted[:, None], sides.sum(axis=1, keepdims=True), sides)
        return sides[:, 1] * is_tilted, np.add(self.size, 1) - extents
