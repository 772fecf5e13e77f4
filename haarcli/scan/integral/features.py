"""Compile features to look-ups in integral images, and decide whether uint16 integrals suffice.

Integrals that wrap at 16 bits are exact for small rectangles and for features whose values fit int16. Any
other rectangle is split into strips.
"""

from dataclasses import dataclass

import numpy as np

from haarcli.model import HaarFeatures, LbpFeatures, expand_range_indices, lattices
from haarcli.scan.integral import layout

EXACT_IN_FLOAT32 = 2**24  # the integers below this are exact
MAX_AREA = (2**16 - 1) // 255  # pixels whose sum fits uint16
MAX_MASS = (2**15 - 1) // 255  # sum of same-signed pixel weights whose value fits int16
MAX_STRIPS = 32  # per feature; bounds the size of a node's record
_MERGED_FEATURE_COST = 2  # in rectangles, of a feature whose shared corners are merged
_EARLY_NODE_COUNT = 100  # the first nodes of a cascade take most of the time
_MAX_UINT16_COST_RATIO = 1.5  # of look-ups; uint16 has twice the lanes, but not twice the speed
_EXTRA_OPERAND_COUNTS = np.array([6, 8, 10, 0, 14])  # after the first operand, by form


@dataclass(frozen=True)
class FeatureLookups:
    """The form and operands of each feature; see `layout`."""

    forms: np.ndarray
    sizes: np.ndarray  # operand counts
    constants: np.ndarray  # (features, operands); 0 where the operand is a look-up
    slots: np.ndarray  # the same shape: the look-up's row in `points`, or -1 for a constant
    points: np.ndarray  # distinct (lattice, x, y) rows

    def resolve_operands(self, offsets: np.ndarray) -> np.ndarray:
        """Return the operands, given the `offsets` of `points` in the integral images."""
        return self.constants + np.append(offsets, 0).astype(np.int32)[self.slots]


def compile_lookups(
    features: HaarFeatures | LbpFeatures,
    is_uint16: bool = False,
    is_general: np.ndarray | np.bool = np.False_,
) -> FeatureLookups:
    """Return the look-ups of `features`, for uint16 or int32 integral images.

    The Haar features in the mask `is_general` get the GENERAL form, even if a cheaper one is exact.
    """
    if isinstance(features, LbpFeatures):
        forms, constants, keys = _compile_lbp(features)
    else:
        forms, constants, keys = _compile_haar(features, is_uint16, is_general)
    ordered = np.sort(keys[keys >= 0])
    distinct = np.append(-1, ordered[np.diff(ordered, prepend=-1) != 0])  # `np.unique` would import `np.ma`
    points = np.stack([distinct[1:] >> 22, distinct[1:] & 2047, distinct[1:] >> 11 & 2047], axis=1)
    sizes = 1 + np.where(forms == layout.GENERAL, 5 * constants[:, 0], _EXTRA_OPERAND_COUNTS[forms])
    return FeatureLookups(forms, sizes, constants.astype(np.int32), distinct.searchsorted(keys) - 1, points)


def _encode_points(lattice: np.ndarray | int, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (lattice << 22 | y << 11 | x).astype(np.int32)


def _compile_lbp(features: LbpFeatures) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    x, y, width, height = features.cells.T[..., None]
    rows, columns = np.array([(0, 0, 0, 0, 1, 1), (0, 1, 2, 3, 0, 0)])
    keys = _encode_points(lattices.UPRIGHT, x + columns * width, y + rows * height)
    keys = np.column_stack([np.full((len(keys), 9), -1, np.int32), keys])
    return np.full(len(keys), layout.LBP), np.zeros_like(keys), keys


def _compile_general_form(
    starts: np.ndarray, rects: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the constants and point keys of the GENERAL form, as (features, rectangles, 5) arrays."""
    feature_indices = expand_range_indices(starts)
    shape = (len(starts) - 1, max(3, np.diff(starts).max()), 5)
    rect_indices = np.arange(len(feature_indices)) - starts[feature_indices]
    points = lattices.compute_corners(rects)
    constants = np.zeros(shape, np.int32)
    keys = np.full(shape, -1, np.int32)
    keys[feature_indices, rect_indices, 1:] = _encode_points(rects[:, :1], points[..., 0], points[..., 1])
    constants[feature_indices, rect_indices, 0] = weights.view(np.int32)
    return constants, keys


def _compile_haar(
    features: HaarFeatures, is_uint16: bool, is_general: np.ndarray | np.bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each feature's form, constants and point keys, in the cheapest form that is exact."""
    count = len(features)
    sizes = np.diff(features.starts)
    feature_indices = expand_range_indices(features.starts)
    rects = features.rects.copy()
    rects[features.weights == 0, 3:] = 0  # a weight of 0 would mark it as a strip of the next rectangle
    constants, keys = _compile_general_form(features.starts, rects, features.weights)

    max_abs_values = np.bincount(
        feature_indices, np.abs(features.weights) * 255.0 * lattices.count_pixels(rects)
    )
    fractional = np.bincount(feature_indices, features.weights % 1 != 0)
    in_range = (is_in_int16_range(features) if is_uint16 else True) & ~is_general
    exact = np.flatnonzero((sizes <= 3) & (fractional == 0) & (max_abs_values < EXACT_IN_FLOAT32) & in_range)
    weights = constants[exact, :3, :1].view(np.float32).astype(np.int32) * lattices.CORNER_SIGNS
    merged, factors = _merge_corners(
        keys[exact, :3, 1:].reshape(-1, 12), weights.reshape(-1, 12).astype(np.int32)
    )

    if is_uint16:
        rects, starts = split_into_strips(rects)
        weights = np.zeros(len(rects), np.float32)
        weights[starts[1:] - 1] = features.weights
        sizes = np.diff(starts[features.starts])
        constants, keys = _compile_general_form(starts[features.starts], rects, weights)
    forms = np.full(count, layout.GENERAL)
    keys = np.column_stack([np.full(count, -1, np.int32), keys.reshape(count, -1)])
    constants = np.column_stack([sizes, constants.reshape(count, -1)])
    first, fifth = factors[:, :1], factors[:, 4:5]
    outer = np.array([1, 1, -1, -1, 0, 0, 0, 0, 0, 0, 0, 0])
    for form, k, pattern in (
        (layout.EDGE, fifth, outer + np.array([0, 0, 0, 0, 2, -2, 0, 0, 0, 0, 0, 0])),
        (layout.PAIR, fifth, outer + fifth * np.array([0, 0, 0, 0, 1, 1, -1, -1, 0, 0, 0, 0])),
        (layout.CHECKER, first, first * np.array([1, 1, 1, 1, -2, -2, -2, -2, 4, 0, 0, 0])),
    ):
        match = (factors == pattern).all(axis=1) & (k[:, 0] != 0)
        rows, k = exact[match], (k & 0xFFFF) * 0x10001 if is_uint16 else k
        forms[rows], keys[rows], constants[rows] = form, -1, 0
        keys[rows, 1:10] = np.where(factors != 0, merged, -1)[match, :9]
        constants[rows, 0] = k[match, 0]
    keys[forms == layout.CHECKER, 10] = keys[forms == layout.CHECKER, 9]  # look-ups are loaded in pairs
    operand_count = 1 + max(10, 5 * sizes[forms == layout.GENERAL].max(initial=0))
    return forms, constants[:, :operand_count], keys[:, :operand_count]


def _merge_corners(keys: np.ndarray, factors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sum the `factors` of equal `keys` in each row, and order them 1, -1, 2, -2, ... with zeros last."""
    rows = np.arange(len(keys))[:, None]
    order = keys.argsort(axis=1)
    keys, factors = keys[rows, order], factors[rows, order]
    for column in range(1, keys.shape[1]):
        carried = factors[:, column - 1] * (keys[:, column] == keys[:, column - 1])
        factors[:, column] += carried
        factors[:, column - 1] -= carried
    order = (2 * np.abs(factors) - (factors > 0) - 1).astype(np.uint32).argsort(axis=1, kind="stable")
    return keys[rows, order], factors[rows, order]


def _count_strips(rects: np.ndarray) -> np.ndarray:
    """Return how many strips of at most MAX_AREA pixels each rectangle needs; 2**20 if impossible."""
    sides = rects[:, 3:].astype(np.int64)
    row_area = lattices.CELL_SIZES[rects[:, 0]] * np.maximum(sides.min(axis=1), 1)
    return np.where(
        row_area > MAX_AREA,
        2**20,
        np.maximum(-(-sides.max(axis=1) // np.maximum(MAX_AREA // row_area, 1)), 1),
    )


def split_into_strips(rects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the strips of `rects`, and the index of each rectangle's first strip."""
    counts = _count_strips(rects)
    starts = np.append(0, counts.cumsum())
    rect_indices = expand_range_indices(starts)
    strips = rects[rect_indices]
    strip_indices = np.arange(len(rect_indices)) - starts[rect_indices]
    counts = counts[rect_indices]
    rows = np.arange(len(rect_indices))
    is_tall = strips[:, 4] > strips[:, 3]
    length = strips[rows, 3 + is_tall]
    step = lattices.STEPS[strips[:, 0]]
    first = length * strip_indices // counts
    end = length * (strip_indices + 1) // counts
    strips[:, 1:3] += first[:, None] * np.where(is_tall[:, None], step[:, ::-1] * (-1, 1), step)
    strips[rows, 3 + is_tall] = end - first
    return strips, starts


def is_in_int16_range(features: HaarFeatures) -> np.ndarray:
    """Return whether each feature's value fits int16 for all pixel values."""
    feature_indices = expand_range_indices(features.starts)
    rects = features.rects
    weights = features.weights.astype(np.float64)
    first_rects = features.starts[feature_indices]
    masses = weights * lattices.count_pixels(rects)
    # Where a later rectangle overlaps the first with the opposite sign, that much of both cancels.
    opposed = np.where(
        weights * weights[first_rects] < 0, np.minimum(np.abs(weights), np.abs(weights[first_rects])), 0
    )
    cancelled = np.bincount(feature_indices, opposed * _count_common_pixels(rects, rects[first_rects]))
    sizes = np.diff(features.starts)
    third = features.starts[:-1][sizes == 3] + 2
    double_counted = np.abs(weights[third - 2]) * _count_common_pixels(rects[third], rects[third - 1])
    cancelled[sizes == 3] = np.maximum(cancelled[sizes == 3] - double_counted, 0)
    largest = np.maximum(
        np.bincount(feature_indices, masses.clip(min=0)), np.bincount(feature_indices, (-masses).clip(min=0))
    )
    return largest - cancelled * (sizes <= 3) <= MAX_MASS


def _count_common_pixels(rects: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the intersection area of each pair of rectangles, or 0 unless they consist of the same cells."""
    ax, ay = lattices.STEPS[rects[:, 0]].T
    dx, dy = (others[:, 1:3] - rects[:, 1:3]).T
    areas = lattices.CELL_SIZES[rects[:, 0]] * (rects[:, 0] == others[:, 0])
    for side, distance in ((3, dx * ax + dy * ay), (4, dy * ax - dx * ay)):
        cells, remainder = np.divmod(distance, ax * ax + ay * ay)
        areas *= (np.minimum(rects[:, side], cells + others[:, side]) - cells.clip(min=0)).clip(min=0) * (
            remainder == 0
        )
    return areas


def prefers_uint16(
    features: HaarFeatures | LbpFeatures, node_features: np.ndarray, norm_rect: np.ndarray
) -> bool:
    """Return whether a cascade whose nodes use `node_features` is exact, and faster, on uint16 integrals."""
    if isinstance(features, LbpFeatures):
        return bool((features.cells[:, 2] * features.cells[:, 3]).max() <= MAX_AREA)
    counts = np.add.reduceat(_count_strips(features.rects), features.starts[:-1])
    if max(counts.max(), _count_strips(norm_rect[None])[0]) > MAX_STRIPS:
        return False
    early_features = node_features[:_EARLY_NODE_COUNT]
    uint16_cost = np.where(is_in_int16_range(features), _MERGED_FEATURE_COST, counts)[early_features].sum()
    return bool(
        uint16_cost
        <= _MAX_UINT16_COST_RATIO
        * np.maximum(np.diff(features.starts), _MERGED_FEATURE_COST)[early_features].sum()
    )
