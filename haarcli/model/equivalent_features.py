"""Rotation of Haar features by any angle, with pairs of equivalent features in an enlarged window.

The method is that of Barczak, Johnson and Messom (2006); docs/rotation.md lists the additions.
"""

import math
from dataclasses import dataclass, fields
from numbers import Real

import numpy as np

from haarcli.errors import HaarError
from haarcli.model import lattices, rectangles
from haarcli.model.features import MAX_RECTS_PER_FEATURE, MAX_ROTATED_PIXELS, HaarFeatures, RotatedFeatures
from haarcli.model.rectangles import compute_centres, create_rects, pack_points, unpack_points
from haarcli.model.validation import compute_range_starts, expand_range_indices, require_condition

PAIR_HEADINGS = {"nearest": np.arange(16), "0/45": np.arange(0, 16, 2)}  # usable for each value of `pair`
BLENDED_SCALE = math.sqrt(5)  # of the window; exact on the 26.565 and 63.435 degree lattices
MAX_END_ERROR = 1.2  # upright pixels at a feature's ends before it is split; trades accuracy for rectangles
MAX_ROUNDED_CELLS = 4  # along an axis; rounding each of more cells would change the grid's size too much


@dataclass(frozen=True)
class CellGrids:
    """Features as grids of equal cells, which can be rasterised on any lattice without losing symmetry.

    There is a row for each rectangle. A feature's consecutive rectangles on one lattice form a grid.
    In two-column fields, the axes are along the grid's heading and perpendicular to it.
    """

    source_indices: np.ndarray  # of the feature rectangle that this row is, or is a part of
    centres: np.ndarray  # of the grid
    headings: np.ndarray
    cell_sides: np.ndarray  # pixels
    cell_counts: np.ndarray
    start_edges: np.ndarray  # of the rectangle, in cells
    end_edges: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> CellGrids:
        return CellGrids(*(getattr(self, field.name).take(rows, axis=0) for field in fields(self)))

    @property
    def grid_sides(self) -> np.ndarray:
        return self.cell_sides * self.cell_counts

    @property
    def areas(self) -> np.ndarray:
        sides = (self.end_edges - self.start_edges) * self.cell_sides
        return sides[:, 0] * sides[:, 1]

    def split_grids(self, mask: np.ndarray, axis: int) -> CellGrids:
        """Halve the grids of the rows in `mask` along `axis`. A rectangle may get a row in each half."""
        middle = self.cell_counts[:, axis] / 2
        in_first_half = mask & (self.start_edges[:, axis] < middle)
        in_second_half = mask & (self.end_edges[:, axis] > middle)
        rows, half_indices = np.nonzero(np.column_stack([in_first_half | ~in_second_half, in_second_half]))
        grids, is_split = self[rows], mask[rows]
        step = rectangles.HEADING_STEPS[grids.headings] * 1j**axis
        shifts = (half_indices - 0.5) * grids.grid_sides[:, axis] / 2 * step / np.abs(step)
        grids.centres[is_split] += shifts[is_split]
        # A split through the middle cell leaves a grid of half cells.
        subdivisions = np.where(is_split, 1 + grids.cell_counts[:, axis] % 2, 1)
        grids.cell_sides[:, axis] /= subdivisions
        grids.cell_counts[:, axis] *= subdivisions / (1 + is_split)
        cell_counts = grids.cell_counts[:, axis]
        for edges in (grids.start_edges, grids.end_edges):
            edges[:, axis] = (subdivisions * edges[:, axis] - half_indices * cell_counts).clip(0, cell_counts)
        return grids

    def rasterise_rects(self, centres: np.ndarray, headings: np.ndarray, scale: float) -> np.ndarray:
        """Return the rectangles, enlarged by `scale`, with their grids at `centres` along `headings`."""
        step, lattice = rectangles.HEADING_STEPS[headings], rectangles.HEADING_LATTICES[headings]
        cell = self.cell_sides * (scale / np.abs(step))[:, None]
        cell = np.where(self.cell_counts <= MAX_ROUNDED_CELLS, np.maximum(np.rint(cell), 1), cell)
        start = np.rint(self.start_edges * cell)
        end = np.maximum(np.rint(self.end_edges * cell), start + 1)
        grid_size = pack_points(np.rint(self.cell_counts * cell))
        corners = rectangles.snap_corners(centres - step * grid_size / 2, lattice)
        return create_rects(
            corners + step * pack_points(start + end) / 2, headings, pack_points(end - start), lattice
        )


def _extract_grids(features: HaarFeatures) -> CellGrids:
    rects = features.rects
    starts_grid = np.diff(rects[:, 0], prepend=-1) != 0
    starts_grid[features.starts[:-1]] = True
    starts = np.flatnonzero(starts_grid)
    grid_indices = expand_range_indices(np.append(starts, len(rects)))

    # Multiplying by the step's conjugate aligns the grid with the axes and keeps its edges integers.
    conjugate = rectangles.STEPS[rects[:, 0]].conj()
    squared_step = (conjugate * conjugate.conj()).real.astype(np.int64)[:, None]
    low = unpack_points(pack_points(rects[:, 1:3]) * conjugate).astype(np.int64)
    high = low + rects[:, 3:] * squared_step
    origin = np.minimum.reduceat(low, starts)[grid_indices]
    low, high = low - origin, high - origin
    size = np.maximum.reduceat(high, starts)[grid_indices]
    cell = np.maximum(np.gcd.reduceat(np.gcd(low, high), starts), 1)[grid_indices]
    return CellGrids(
        source_indices=np.arange(len(rects)),
        centres=compute_centres(rects) + pack_points(size - low - high) / 2 / conjugate,
        headings=rectangles.LATTICE_HEADINGS[rects[:, 0]],
        cell_sides=cell / np.sqrt(squared_step),
        cell_counts=size / cell,
        start_edges=low / cell,
        end_edges=high / cell,
    )


def check_rotation(angle: float, pair: str) -> None:
    """Raise a `HaarError` unless `angle` is a finite number and `pair` is a key of `PAIR_HEADINGS`."""
    if not isinstance(angle, Real) or not math.isfinite(angle):
        raise HaarError(f"the angle must be a number of degrees, not {angle!r}")
    if not isinstance(pair, str) or pair not in PAIR_HEADINGS:
        raise HaarError(f"pair must be {' or '.join(map(repr, PAIR_HEADINGS))}, not {pair!r}")


def orient_features(
    features: HaarFeatures, size: tuple[int, int], angle: float, pair: str
) -> RotatedFeatures:
    """Rotate the `features` of a window of `size`: losslessly by right angles, and otherwise as pairs."""
    inner_rect = lattices.get_inner_rect(*size)
    if angle % 90:
        return rotate_features(features, inner_rect, angle, pair)
    symmetry = rectangles.Symmetry(*size, int(angle // 90))
    [normalisation_rect] = symmetry.transform_rects(inner_rect[None])
    return RotatedFeatures(
        angle, 1.0, *symmetry.size, symmetry.transform_haar_features(features), normalisation_rect
    )


def rotate_features(
    features: HaarFeatures,
    normalisation_rect: np.ndarray,
    angle: float,
    pair: str,
    *,
    as_published: bool = False,
) -> RotatedFeatures:
    """Rotate `features` about the centre of the upright window's `normalisation_rect`.

    With `as_published`, as in the paper, the window is not enlarged and long features are not split.
    """
    headings, blend_weights = _select_pairs(np.array([-angle]), pair)
    nearest_heading = headings[:, blend_weights.argmax()]
    step = float(np.abs(rectangles.HEADING_STEPS[nearest_heading[0]]))
    # Enlarging by the lattice's step makes every side an integer number of steps.
    scale = 1.0 if as_published else step if blend_weights.max() == 1 else BLENDED_SCALE

    lattice = rectangles.HEADING_LATTICES[nearest_heading]
    sides = rectangles.round_points(pack_points(normalisation_rect[3:]) * scale / step)
    rotated_normalisation = create_rects(np.zeros(1), nearest_heading, sides, lattice)
    require_condition(
        lattices.count_pixels(rotated_normalisation) <= MAX_ROTATED_PIXELS,
        "the window is too large to rotate by other than multiples of 90 degrees; up to 116x116 always fits",
    )
    centre = compute_centres(rotated_normalisation)
    outline = create_rects(centre, nearest_heading, sides + 2 + 2j, lattice)

    headings, blend_weights = _select_pairs(rectangles.HEADING_DEGREES - angle, pair)
    feature_indices, grids = expand_range_indices(features.starts), _extract_grids(features)
    if not as_published:
        grids = _split_long_grids(grids, feature_indices, _compute_angle_errors(headings, blend_weights))
    rows, pair_indices, starts = _expand_pairs(
        feature_indices[grids.source_indices], blend_weights[grids.headings]
    )
    grids = grids[rows]
    offsets = (
        (grids.centres - compute_centres(normalisation_rect)) * scale * np.exp(-1j * math.radians(angle))
    )
    rects = grids.rasterise_rects(centre + offsets, headings[grids.headings, pair_indices], scale)

    # Each rectangle's mean keeps its coefficient, so a constant image gives every feature its upright value.
    upright_areas = grids.areas / lattices.count_pixels(normalisation_rect)
    rotated_areas = lattices.count_pixels(rects) / lattices.count_pixels(rotated_normalisation)
    weights = features.weights[grids.source_indices] * blend_weights[grids.headings, pair_indices]
    weights = weights * upright_areas / rotated_areas

    width, height, shift = _fit_window(np.concatenate([rects, outline]), centre[0])
    rotated_features = HaarFeatures(starts, rects + shift, weights)
    return RotatedFeatures(angle, scale, width, height, rotated_features, rotated_normalisation[0] + shift)


def _select_pairs(clockwise_degrees: np.ndarray, pair: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the two headings adjacent to each angle, and their weights by equations 2.5 and 2.6."""
    headings = PAIR_HEADINGS[pair]
    knots = np.append(rectangles.HEADING_DEGREES[headings], 360)
    position = np.interp(clockwise_degrees % 360, knots, np.arange(len(knots))).round(9)
    index, fraction = position.astype(int), position % 1
    return headings[(index[:, None] + (0, 1)) % len(headings)], np.stack([1 - fraction, fraction], axis=1)


def _compute_angle_errors(headings: np.ndarray, blend_weights: np.ndarray) -> np.ndarray:
    """Return the root mean square difference, in radians, of each pair's headings from the true angle."""
    gaps = np.angle(rectangles.HEADING_STEPS[headings[:, 1]] / rectangles.HEADING_STEPS[headings[:, 0]])
    return gaps * np.sqrt(blend_weights.prod(axis=1))


def _split_long_grids(grids: CellGrids, feature_indices: np.ndarray, angle_errors: np.ndarray) -> CellGrids:
    """Halve the grids whose ends would err by over `MAX_END_ERROR`, to centre each half separately."""
    for axis in (0, 1):
        row_features = feature_indices[grids.source_indices]
        # Each rectangle becomes two halves on two headings.
        has_capacity = 4 * np.bincount(row_features)[row_features] <= MAX_RECTS_PER_FEATURE
        is_long = grids.grid_sides[:, axis] / 2 * angle_errors[grids.headings] > MAX_END_ERROR
        # The centre of a centre-surround feature is already positioned correctly.
        is_interior = ((grids.start_edges > 0) & (grids.end_edges < grids.cell_counts)).all(axis=1)
        if (mask := has_capacity & is_long & ~is_interior).any():
            grids = grids.split_grids(mask, axis)
    return grids


def _expand_pairs(
    row_features: np.ndarray, blend_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each new rectangle's source row and index in its pair, and the start of each feature."""
    pair_indices, rows = np.nonzero(blend_weights.T)
    rect_features = row_features[rows]
    rect_counts = np.bincount(rect_features)
    require_condition(
        rect_counts <= MAX_RECTS_PER_FEATURE,
        f"a feature of over {MAX_RECTS_PER_FEATURE // 2} rectangles cannot become a pair",
    )
    order = np.argsort(rect_features, kind="stable")
    return rows[order], pair_indices[order], compute_range_starts(rect_counts)


def _fit_window(rects: np.ndarray, centre: complex) -> tuple[int, int, np.ndarray]:
    """Return the size of the smallest window centred on `centre` that contains `rects`, and their shift."""
    low, high = rectangles.compute_pixel_bounds(rects)
    half_size = np.maximum(unpack_points(np.array(centre - low)), unpack_points(np.array(high - centre)))
    x, y = half_size - (centre.real, centre.imag)
    return int(2 * half_size[0]), int(2 * half_size[1]), np.array([0, x, y, 0, 0], np.int32)
