"""Single Haar features, and pools of every feature that fits a window."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from numbers import Integral
from typing import Any, overload

import numpy as np

from haarcli.errors import HaarError
from haarcli.features.validation import LATTICE_ANGLES, parse_lattice, parse_rectangles, parse_window_size
from haarcli.model import PROTOTYPES, HaarFeaturePool, HaarFeatures, Size, compute_range_starts


@dataclass(frozen=True)
class HaarFeature:
    """A weighted sum of the pixel sums of rectangles in a window. Index a pool for one, or create your own.

    Args:
        window_size: (width, height) in pixels, or one side of a square; from 3 to 512.
        rectangles: 1 to 16 rows of `x, y, w, h` inside the window; see `IntegralImage`.
        weights: One number for each rectangle.
        angle: That of the rectangles: 0, 26.5, 45 or 63.5.
        prototype: The name of the feature's shape, if it comes from a pool.

    Raises:
        HaarError: A rectangle is empty or extends outside the window, or another argument is invalid.

    Example:
        >>> import numpy as np
        >>> from haarcli.features import HaarFeature, compute_haar_features
        >>> line = HaarFeature(24, [(5, 3, 6, 2), (7, 3, 2, 2)], [-1, 3])
        >>> images = np.zeros((1, 24, 24), np.uint8)
        >>> images[0, :, 7:9] = 10
        >>> compute_haar_features(images, line).tolist()
        [[80.0]]

    References:
        Lienhart and Maydt (2002), section 2.1, which has this example.
    """

    window_size: Size
    rectangles: tuple[tuple[int, int, int, int], ...]
    weights: tuple[float, ...]
    angle: float = 0
    prototype: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        size, lattice = parse_window_size(self.window_size), parse_lattice(self.angle)
        rects = parse_rectangles(self.rectangles, lattice, size, "window")
        if not (len(rects) and rects[:, 3:].all()):
            raise HaarError("rectangles must have at least one row, and no side of 0")
        weights = HaarFeatures(np.array([0, len(rects)]), rects, self.weights).weights  # type: ignore[arg-type]
        object.__setattr__(self, "window_size", size)
        object.__setattr__(self, "rectangles", tuple(map(tuple, rects[:, 1:].tolist())))
        object.__setattr__(self, "weights", tuple(weights.tolist()))
        object.__setattr__(self, "angle", LATTICE_ANGLES[lattice])


class FeaturePool:
    """An immutable sequence of `HaarFeature`s, which `enumerate_haar_features` creates.

    An integer index gives a feature. A slice, an array of indices or a boolean mask gives a smaller pool.
    Features are generated on demand, so a pool of millions takes little memory.

    Example:
        >>> from haarcli.features import enumerate_haar_features
        >>> pool = enumerate_haar_features(24, "basic")
        >>> pool[0].prototype, pool[0].rectangles, pool[0].weights
        ('edge-x', ((0, 0, 2, 1), (1, 0, 1, 1)), (-1.0, 2.0))
        >>> len(pool[::100]), len(pool[[3, 5]]), len(pool.select_prototypes("edge-x", "edge-y"))
        (1624, 2, 86400)
    """

    def __init__(self, source: HaarFeaturePool, indices: range | np.ndarray) -> None:
        self._source, self._indices = source, indices

    @property
    def window_size(self) -> Size:
        """The (width, height) of the window, in pixels."""
        return self._source.size

    def __repr__(self) -> str:
        return "<FeaturePool of {:,} features in a {}x{} window>".format(len(self), *self.window_size)

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[HaarFeature]:
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, key: int | np.integer) -> HaarFeature: ...
    @overload
    def __getitem__(self, key: slice | Sequence[int] | np.ndarray) -> FeaturePool: ...
    def __getitem__(self, key: Any) -> HaarFeature | FeaturePool:
        if isinstance(key, slice):
            return FeaturePool(self._source, self._indices[key])
        if not isinstance(key, Integral):
            return FeaturePool(self._source, self._get_source_indices(self._parse_indices(key)))
        rows = self._source.get_features(self._get_source_indices(self._parse_indices([int(key)])))
        prototype, features = self._source.prototypes[rows[0, 0]], self._source.build_features(rows)
        rectangles, weights = features.rects[:, 1:].tolist(), features.weights.tolist()
        return HaarFeature(
            self.window_size, rectangles, weights, LATTICE_ANGLES[prototype.lattice], prototype.name
        )

    def count_prototypes(self) -> dict[str, int]:
        """Return the number of features of each prototype of the feature set, by name."""
        return {name: len(indices) for name, indices in self._split_by_prototype().items()}

    def select_prototypes(self, *names: str) -> FeaturePool:
        """Return the pool of the features whose prototype has one of `names`, in the order of `names`."""
        indices_by_name = self._split_by_prototype()
        for name in names:
            if not isinstance(name, str) or name not in indices_by_name:
                raise HaarError(f"there is no prototype {name!r}; the pool has {', '.join(indices_by_name)}")
        parts = [indices_by_name[name] for name in names] or [range(0)]
        if len(parts) == 1:
            return FeaturePool(self._source, parts[0])
        return FeaturePool(self._source, np.concatenate([_expand_indices(part) for part in parts]))

    def _split_by_prototype(self) -> dict[str, range | np.ndarray]:
        """Return the source indices of each prototype's features. A full pool needs no array for them."""
        starts = self._source.compute_prototype_starts().tolist()
        spans = {
            prototype.name: range(*bounds)
            for prototype, bounds in zip(self._source.prototypes, pairwise(starts), strict=True)
        }
        if isinstance(self._indices, range) and self._indices == range(len(self._source)):
            return dict(spans)
        indices = _expand_indices(self._indices)
        return {
            name: indices[(span.start <= indices) & (indices < span.stop)] for name, span in spans.items()
        }

    def _parse_indices(self, key: Any) -> np.ndarray:
        """Return the non-negative indices that an array of indices or a mask selects."""
        indices = np.asarray(key)
        if indices.dtype == bool and indices.shape == (len(self),):
            return np.flatnonzero(indices)
        if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
            raise IndexError(
                f"an index must be an integer, a slice, an array of integers or {len(self):,} booleans, "
                f"not {key!r:.40}"
            )
        if (is_outside := (indices < -len(self)) | (indices >= len(self))).any():
            raise IndexError(f"index {indices[is_outside][0]} is outside a pool of {len(self):,} features")
        return indices.astype(np.int64) % max(len(self), 1)

    def _get_source_indices(self, indices: np.ndarray) -> np.ndarray:
        if isinstance(self._indices, range):
            return self._indices.start + self._indices.step * indices
        return self._indices[indices]

    def _get_rows(self) -> np.ndarray:
        """Return the features as rows of `HaarFeaturePool`. It is internal to this package."""
        return self._source.get_features(_expand_indices(self._indices))


def _expand_indices(indices: range | np.ndarray) -> np.ndarray:
    return np.arange(indices.start, indices.stop, indices.step) if isinstance(indices, range) else indices


type Features = FeaturePool | HaarFeature | Sequence[HaarFeature]


def parse_features(features: Features) -> tuple[FeaturePool | Sequence[HaarFeature], Size | None]:
    """Return `features` as a sequence, and their common window size. That of an empty list is None."""
    if isinstance(features, FeaturePool):
        return features, features.window_size
    items = [features] if isinstance(features, HaarFeature) else features
    items = list(items) if np.iterable(items) else [items]  # type: ignore[list-item]
    for item in items:
        if not isinstance(item, HaarFeature):
            raise HaarError(
                f"features must be a FeaturePool or HaarFeature objects, not {type(item).__name__}"
            )
    sizes = sorted({item.window_size for item in items})
    if len(sizes) > 1:
        raise HaarError(f"features must have one window_size, but have {sizes[0]} and {sizes[1]}")
    return items, sizes[0] if sizes else None


def build_model_features(features: FeaturePool | Sequence[HaarFeature]) -> HaarFeatures:
    """Convert at least one feature to the model's flat arrays."""
    if isinstance(features, FeaturePool):
        return features._source.build_features(features._get_rows())
    rects = [(parse_lattice(feature.angle), *row) for feature in features for row in feature.rectangles]
    weights = [weight for feature in features for weight in feature.weights]
    starts = compute_range_starts([len(feature.weights) for feature in features])
    return HaarFeatures(starts, np.array(rects), np.array(weights))


def enumerate_haar_features(window_size: int | Size, feature_set: str = "extended") -> FeaturePool:
    """Return every position and size of each prototype in a window: the pool that `haar train` searches.

    A feature is its outer rectangle with the weight -1, plus inner rectangles that make its mean 0.

    Args:
        window_size: (width, height) in pixels, or one side of a square; from 3 to 512.
        feature_set: "basic" has the five prototypes of Viola and Jones: "edge-x", "edge-y", "line-x",
            "line-y" and "diagonal". "upright" adds "thick-line-x", "thick-line-y" and "centre-surround".
            "extended" has the 14 of Lienhart and Maydt: all of those except "diagonal", both upright and at
            45 degrees. The names of the latter start with "tilted-".

    Returns:
        A `FeaturePool`, ordered by prototype, width, height, y and x.

    Raises:
        HaarError: `window_size` or `feature_set` is invalid.

    Example:
        >>> from haarcli.features import enumerate_haar_features
        >>> len(enumerate_haar_features(24, "basic"))
        162336
        >>> enumerate_haar_features((24, 24)).count_prototypes()["centre-surround"]
        8464

    References:
        Lienhart and Maydt (2002), section 2.1 and Table 1.
    """
    size = parse_window_size(window_size)
    if not isinstance(feature_set, str) or feature_set not in PROTOTYPES:
        raise HaarError(f"feature_set must be one of {', '.join(PROTOTYPES)}, not {feature_set!r:.40}")
    source = HaarFeaturePool(size, feature_set)
    return FeaturePool(source, range(len(source)))
