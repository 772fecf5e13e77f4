"""Compile fern cascades to the records that the kernels run, and lay out their tiles; see `layout`."""

from collections.abc import Sequence

import numpy as np

from haarcli.jit import BYTE_LANES, LANES, allocate_aligned
from haarcli.model import BoxRegressor, FernCascade, FernView, ferns
from haarcli.model.channels import (
    CELL_SIDE,
    CHANNEL_COUNT,
    INTERPOLATED_CHANNEL_OFFSET,
    compute_rotated_cells,
)
from haarcli.scan.channels import layout
from haarcli.scan.channels.layout import ChannelScratch, ChannelTiling, FernProgram
from haarcli.scan.channels.step_layout import PATCH_TILING

TILE_WINDOWS = 128, 96  # columns and rows; larger tiles overlap less, but should fit the L2 cache
PATCH_WINDOWS = layout.PATCH_SIDE, layout.PATCH_SIDE


class ChannelTileLayout:
    """A tile for `views`.

    Each view's `offsets` locate its cells for the tile's first window. Their second row is for deinterleaved
    columns.
    """

    def __init__(self, views: Sequence[FernView], window_counts: tuple[int, int] = TILE_WINDOWS) -> None:
        self.tiling, view_cells = _fit_tiling(views, window_counts)
        self.offsets = [_compute_tile_offsets(self.tiling, cells) for cells in view_cells]

    def allocate_scratch(self) -> ChannelScratch:
        return allocate_channel_scratch(self.tiling)


class InterleavedPatchLayout:
    """A patch for each of the `groups` of views, with only the cells and the channels that the group reads.

    Each view has a record in `tilings`, and one row of `offsets` into the interleaved channels.
    """

    def __init__(self, groups: Sequence[Sequence[FernView]]) -> None:
        tilings: list[ChannelTiling] = []
        self.offsets: list[np.ndarray] = []
        for views in groups:
            tiling, view_cells = _fit_tiling(views, PATCH_WINDOWS)
            width, pitch = tiling.interleaved_width, tiling.interleaved_pitch
            origin = layout.PADDING + tiling.radius_y * pitch + tiling.radius_x * layout.PATCH_SIDE
            self.offsets += [origin + cells[None] @ (width, layout.PATCH_SIDE, pitch) for cells in view_cells]
            tilings += [tiling] * len(views)
        self.tilings = np.array(tilings, PATCH_TILING)

    def allocate_scratch(self) -> ChannelScratch:
        radii = int(self.tilings["radius_x"].max()), int(self.tilings["radius_y"].max())
        return allocate_channel_scratch(create_tiling(CHANNEL_COUNT, PATCH_WINDOWS, radii))


def _fit_tiling(
    views: Sequence[FernView], window_counts: tuple[int, int]
) -> tuple[ChannelTiling, list[np.ndarray]]:
    """Return the smallest tiling for `views`, and the (n, 3) channel, x and y of each view's cells in it."""
    view_cells = [compute_rotated_cells(*view.cascade.size, view.angle) for view in views]
    if is_interpolated := all(cells[:, 0].max() >= CHANNEL_COUNT for cells in view_cells):
        for cells in view_cells:
            cells[cells[:, 0] >= CHANNEL_COUNT, 0] -= INTERPOLATED_CHANNEL_OFFSET
    channel_count, radius_x, radius_y = np.max(
        [np.maximum(cells.max(axis=0) + 1, -cells.min(axis=0)) for cells in view_cells], axis=0
    ).tolist()
    tiling = create_tiling(channel_count, window_counts, (radius_x, radius_y))
    return tiling._replace(is_interpolated=int(is_interpolated)), view_cells


def _compute_tile_offsets(tiling: ChannelTiling, cells: np.ndarray) -> np.ndarray:
    """Return the (2, n) offsets of (n, 3) `cells`: before and after the columns are deinterleaved."""
    origin = layout.FIRST_PLANE, tiling.radius_x + layout.MARGIN, tiling.radius_y + layout.MARGIN
    planes, x, y = (cells + origin).T
    size, positions = tiling.plane_size, y * tiling.width + x
    return np.array([planes * size + positions, (planes - 1) * size + x % 2 * size // 2 + positions // 2])


def create_tiling(
    channel_count: int, window_counts: tuple[int, int], radii: tuple[int, int]
) -> ChannelTiling:
    columns, rows = (
        count + 2 * (radius + layout.MARGIN) for count, radius in zip(window_counts, radii, strict=True)
    )
    width = columns + -columns % layout.STRIP_WIDTH
    line_count = -(-rows * width // BYTE_LANES) | 1  # an odd count spreads the planes over the cache sets
    # Interleaved channels are unpadded, to fit the L1 cache, so the last vector of each overlaps the next.
    interleaved_width = (2 * radii[0] + layout.PATCH_SIDE) * layout.PATCH_SIDE
    interleaving = interleaved_width, channel_count * interleaved_width + BYTE_LANES
    return ChannelTiling(
        channel_count,
        0,
        *window_counts,
        *radii,
        width,
        line_count * BYTE_LANES,
        *(interleaving if window_counts == PATCH_WINDOWS else (0, 0)),
    )


def allocate_channel_scratch(tiling: ChannelTiling) -> ChannelScratch:
    band_size = min((layout.BAND_ROWS + 2 * layout.MARGIN) * tiling.width, tiling.plane_size)
    row_count = CELL_SIDE * tiling.plane_size // tiling.width + LANES
    return ChannelScratch(
        segment_starts=np.zeros(layout.STRIP_WIDTH // 8, np.int64),
        column_indices=allocate_aligned(layout.STRIP_WIDTH, np.uint16),
        column_weights=allocate_aligned(layout.STRIP_WIDTH, np.uint16),
        upper_rows=allocate_aligned(row_count, np.int64),
        lower_rows=allocate_aligned(row_count, np.int64),
        row_weights=allocate_aligned(row_count, np.int32),
        pixels=allocate_aligned(CELL_SIDE**2 * tiling.plane_size, np.uint8),
        energy=allocate_aligned(band_size, np.uint16),
        luma=allocate_aligned(band_size, np.uint16),
        energy_sums=allocate_aligned(band_size, np.uint16),
        luma_sums=allocate_aligned(band_size, np.uint16),
        gains=allocate_aligned(band_size, np.uint16),
        unsmoothed=allocate_aligned(4 * band_size, np.uint8),
        channels=allocate_aligned(
            (layout.FIRST_PLANE + tiling.channel_count) * tiling.plane_size + layout.PADDING, np.uint8
        ),
        interleaved=allocate_aligned(
            2 * tiling.radius_y * tiling.interleaved_pitch + 2 * layout.PADDING, np.uint8
        ),
        sums=allocate_aligned(BYTE_LANES, np.int16),
    )


def compile_tests(tests: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the records of (..., 3) `tests`, given the `offsets` of the cells."""
    records = np.empty(tests.shape, np.int32)
    records[..., : ferns.TEST_THRESHOLD] = np.append(offsets, 0)[tests[..., : ferns.TEST_THRESHOLD]]
    records[..., ferns.TEST_THRESHOLD] = (
        tests[..., ferns.TEST_THRESHOLD].astype(np.uint8) * np.uint32(0x01010101)
    ).view(np.int32)
    return records


def compile_ferns(tests: np.ndarray, leaf_values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the records of ferns, which have no leaf table if `leaf_values` has no columns.

    A fern with fewer than five tests is padded with tests that are false.
    """
    size = layout.FERN_SIZE if leaf_values.shape[1] else layout.FERN_TESTS_SIZE
    records = allocate_aligned(len(tests) * size, np.int32).reshape(-1, size)
    records[:, ferns.TEST_THRESHOLD : layout.FERN_TESTS_SIZE : layout.TEST_SIZE] = np.uint32(0x80808080).view(
        np.int32
    )
    word_count = tests.shape[1] * layout.TEST_SIZE
    records[:, :word_count] = compile_tests(tests, offsets).reshape(-1, word_count)
    records.view(np.int8)[:, 4 * layout.FERN_TESTS_SIZE :][:, : leaf_values.shape[1]] = leaf_values
    return records


def compile_leaf_tables(leaf_values: np.ndarray) -> np.ndarray:
    """Return the (outputs, ferns, LEAF_TABLE_SIZE) tables of int8 (ferns, 32, outputs) `leaf_values`."""
    by_output = leaf_values.view(np.uint8).transpose(2, 0, 1)
    tables = allocate_aligned(by_output.size, np.uint8).reshape(by_output.shape)
    return np.add(by_output, layout.LEAF_BIAS, out=tables).view(np.int32)


def _compile_regressor(regressor: BoxRegressor, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the `terms` and `weights` of a `FernProgram`. A term is repeated until its weights fit int16."""
    limit, cells, weights = np.iinfo(np.int16).max, regressor.cells, regressor.weights
    cell_parts, weight_parts = [cells[:0]], [weights[:0]]
    while len(cells):
        cell_parts.append(cells)
        weight_parts.append(weights.clip(-limit, limit))
        remainders = weights - weight_parts[-1]
        has_remainder = remainders.any(axis=1)
        cells, weights = cells[has_remainder], remainders[has_remainder]
    terms = offsets[np.concatenate(cell_parts)]
    padding = (0, -len(terms) % LANES)
    vectors = np.pad(np.concatenate(weight_parts), (padding, (0, 0))).reshape(-1, LANES, ferns.DELTA_COUNT)
    return np.pad(terms, padding), np.ascontiguousarray(vectors.transpose(0, 2, 1), np.int16).view(np.int32)


def compile_program(cascades: Sequence[tuple[FernCascade, BoxRegressor, np.ndarray]]) -> FernProgram:
    """Compile `cascades`, each given with its regressor and one or two rows of offsets of its cells."""
    parts, fern, stage, term = [], 0, 0, 0
    for row in range(len(cascades[0][2])):
        for cascade, regressor, offsets in cascades:
            stages = np.column_stack(
                [fern + cascade.stage_starts[1:] * layout.FERN_SIZE, cascade.stage_thresholds]
            )
            records = compile_ferns(cascade.tests, cascade.leaf_values, offsets[row])
            terms, weights = _compile_regressor(regressor, offsets[row])
            record = np.array([fern, stage, stage + stages.size, cascade.depth, term, term + len(terms)])
            parts.append((record, stages, records, terms, weights))
            fern += records.size
            stage += stages.size
            term += len(terms)
    return FernProgram(len(cascades), *(_concatenate_aligned(arrays) for arrays in zip(*parts, strict=True)))


def _concatenate_aligned(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Return the flat int32 concatenation of `arrays`, which starts on a cache line."""
    return np.concatenate(
        arrays, axis=None, out=allocate_aligned(sum(array.size for array in arrays), np.int32)
    )
