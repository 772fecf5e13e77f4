"""The offset of each integral-image value in a tile, and the recurrences that compute the values."""

from collections.abc import Iterable

import numpy as np

from haarcli.jit import BOUNDS_CHECKED, BYTE_LANES, allocate_aligned, count_block_lanes
from haarcli.model import lattices
from haarcli.scan.integral import layout
from haarcli.scan.integral.layout import (
    MAX_LANES,
    Blocks,
    IntegralImages,
    Program,
    Queue,
    TileScratch,
    Tiling,
    WindowScratch,
)

# Pixels of window positions. Larger tiles overlap less, but the integral images should fit the L2 cache.
TILE_WIDTH = 384
TILE_HEIGHT = 96
MAX_PANEL_LINES = 8  # cache lines per block; copying more takes longer than a panel saves

type IntegralKey = tuple[int, bool]  # a lattice, and whether the image integrates squares


class TileLayout:
    """The integral images of one tile: those of pixels in one array, and those of squares in another."""

    def __init__(
        self,
        keys: Iterable[IntegralKey],
        window_size: tuple[int, int],
        steps: tuple[int, int],
        window_counts: tuple[int, int] | None = None,
        *,
        is_uint16: bool = False,
    ) -> None:
        width, height = window_size
        self._step, row_step = steps
        keys = sorted(set(keys))
        self.is_uint16 = is_uint16
        self.dtype = np.uint16 if is_uint16 else np.int32
        self.lanes = lanes = BYTE_LANES // np.dtype(self.dtype).itemsize
        self.block_lanes = count_block_lanes(np.iinfo(self.dtype).bits)
        columns, rows = window_counts or (
            self._round_up_to_vectors(max(TILE_WIDTH, 4 * width) // self._step),
            max(TILE_HEIGHT, 3 * height) // row_step,
        )
        self._phase_size = self._round_up_to_vectors(columns + (width + 1) // self._step)
        self._phase_size |= lanes * (self._step > 4)  # many phases must also map to different cache sets
        self._bases = np.zeros((2, len(lattices.CELLS)), np.int64)
        counts = [0, 0]
        for lattice, is_squared in keys:
            self._bases[int(is_squared), lattice] = (
                MAX_LANES + counts[is_squared] * self._step * self._phase_size
            )
            counts[is_squared] += 1
        # An odd count of cache lines spreads the rows over the cache sets.
        self._pitch = max(counts) * self._step * self._phase_size | lanes
        self._keys = keys
        buffer_rows = max(
            (rows - 1) * row_step + height + 2, layout.SHARED_ROWS * (is_uint16 and not window_counts)
        )
        self._size = buffer_rows * self._pitch + 3 * MAX_LANES
        self.max_offset = (height + 2) * self._pitch + MAX_LANES
        self.tiling = Tiling(*steps, columns, rows, *window_size, self._phase_size, self._pitch, buffer_rows)

    def _round_up_to_vectors(self, count: int) -> int:
        return -(-count // self.lanes) * self.lanes

    def compute_offsets(
        self, lattice: np.ndarray | int, points: np.ndarray, is_squared: bool = False
    ) -> np.ndarray:
        """Return the offsets of the tile's first window's look-ups at (..., 2) `points`."""
        column, phase = np.divmod(points[..., 0], self._step)
        return (
            self._bases[int(is_squared), lattice]
            + points[..., 1] * self._pitch
            + phase * self._phase_size
            + column
        )

    def plan_panel(self, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the segments of a panel for the look-ups at the tile's `offsets`, and their offsets in it.

        A panel is a copy of what a chunk reads. A segment fills a cache line with the values of two blocks,
        so each load fits one line; one that spans two takes twice as long.
        If a block itself fills a line, or the copy is too large, there are no segments and the tile is read.
        """
        lanes = self.block_lanes
        rows, row_offsets = np.divmod(offsets - MAX_LANES, self._pitch)
        columns = row_offsets % self._phase_size
        positions = columns - (columns - 1).clip(min=0) // lanes * lanes  # from 0 to `lanes` inclusive
        segments, indices = np.unique(row_offsets - positions, return_inverse=True)
        if lanes == self.lanes or len(segments) * self.tiling.row_step > MAX_PANEL_LINES:
            return offsets[:0], offsets
        return segments + MAX_LANES, (rows * len(segments) + indices) * self.lanes + positions

    def compute_norm_offsets(self, norm_rect: np.ndarray, strips: np.ndarray) -> np.ndarray:
        """Return the offsets for the squares in `norm_rect`, then for the sums in its `strips`."""
        squares = self.compute_offsets(norm_rect[0], lattices.compute_corners(norm_rect), is_squared=True)
        return (
            np.append(squares, self.compute_offsets(norm_rect[0], lattices.compute_corners(strips)))
            .astype(self.dtype)
            .view(np.int32)
        )

    def allocate_scratch(self) -> TileScratch:
        """`blended` is empty, since its size depends on the image; `scan_pass` allocates it."""

        def allocate_integrals(is_squared: bool, dtype: type) -> IntegralImages:
            used_lattices = (lattice for lattice, has_squares in self._keys if has_squares == is_squared)
            recurrences = [
                row
                for lattice in used_lattices
                for row in create_recurrences(self.tiling, lattice, self._bases[int(is_squared), lattice])
            ]
            # Code with bounds checks compiles slowly, so one kernel runs every lattice.
            is_upright = not BOUNDS_CHECKED and not any(
                row[layout.RECURRENCE_PIXEL_COUNT] for row in recurrences
            )
            return IntegralImages(
                len(recurrences),
                np.array(recurrences, np.int32),
                allocate_aligned(self._size * bool(recurrences), dtype),
                np.empty(0, layout.UPRIGHT_MARKER if is_upright else layout.LATTICE_MARKER),
            )

        ring = allocate_aligned(layout.RING_ROWS * (self._pitch + MAX_LANES) + 2 * MAX_LANES, np.uint16)
        sources, weights, permutation = (
            allocate_aligned(self._pitch + MAX_LANES, np.int32) for _ in range(3)
        )
        return TileScratch(
            np.empty(0, np.uint16),
            sources,
            weights,
            permutation,
            ring,
            allocate_integrals(False, self.dtype),
            allocate_integrals(True, np.int32),
        )


def allocate_window_scratch(tile_layout: TileLayout, program: Program, node_mask_size: int) -> WindowScratch:
    """Return one thread's memory for running `program`."""
    tiling, cascades = tile_layout.tiling, program.cascades
    queue_size = tiling.columns * tiling.rows + MAX_LANES
    segment_counts = cascades[:, layout.CASCADE_END_SEGMENT] - cascades[:, layout.CASCADE_FIRST_SEGMENT]
    panel_rows = (layout.CHUNK_BLOCKS - 1) * tiling.row_step + tiling.window_height + 2
    panel_size = panel_rows * int(segment_counts.max()) * tile_layout.lanes
    compacted_size = int(cascades[:, layout.CASCADE_COMPACTED_SIZE].max())
    return WindowScratch(
        blocks=Blocks(
            live=np.zeros(layout.BLOCK_COUNT, np.int64),
            starts=np.zeros(layout.BLOCK_COUNT, np.int64),
            origins=np.zeros(layout.BLOCK_COUNT, np.int64),
            alive=np.zeros(layout.BLOCK_COUNT, np.int64),
            initial_alive=np.zeros(layout.BLOCK_COUNT, np.int64),
            norm_sums=allocate_aligned(2 * layout.BLOCK_COUNT * MAX_LANES, np.int32),
            scores=allocate_aligned(layout.SCORES_SIZE, np.float32),
            norms=allocate_aligned(layout.BLOCK_COUNT * MAX_LANES, np.uint16),
            node_masks=allocate_aligned(node_mask_size, np.int32),
        ),
        skips=np.zeros(program.cascade_count * tiling.rows, np.int64),
        tiles=np.zeros(layout.MAX_TILES * layout.TILE_SIZE, np.int64),
        queue=Queue(*(np.zeros(queue_size, dtype) for dtype in (np.int32, np.int32, np.float32, np.float32))),
        copied=allocate_aligned(max(panel_size, compacted_size), tile_layout.dtype),
    )


def create_recurrences(tiling: Tiling, lattice: int, base: int) -> list[list[int]]:
    """Return the recurrence records of an integral image that starts at the offset `base`; see `layout`."""
    if lattice == lattices.UPRIGHT:
        return [[base] + [0] * (layout.RECURRENCE_SIZE - 1)]

    def get_column_offset(x: int) -> int:
        return x % tiling.step * tiling.phase_size + x // tiling.step

    ax, ay = lattices.STEPS[lattice].tolist()
    backwards = (ax, ay), (-ay, ax), (ax - ay, ay + ax)
    cell = lattices.CELLS[lattice]
    recurrences = []
    for x in range(tiling.step):
        parents = [
            get_column_offset(x - dx) - get_column_offset(x) - dy * tiling.pitch for dx, dy in backwards
        ]
        pixels = [value for dx, dy in cell for value in (-dy, get_column_offset(x + dx))]
        recurrence = [base + get_column_offset(x), ax + ay, len(cell), *parents, *pixels]
        recurrences.append(recurrence + [0] * (layout.RECURRENCE_SIZE - len(recurrence)))
    return recurrences
