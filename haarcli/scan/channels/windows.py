"""Sample and score the windows of a fern view.

Windows are uint8 (count, row size) arrays of cells. A row is padded to a multiple of 64 cells.
"""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from haarcli.jit import BYTE_LANES, LANES, Kernel, allocate_aligned
from haarcli.model import FernCascade, FernView, Size, expand_mirrored_views, ferns
from haarcli.model.channels import CELL_SIDE, compute_mirrored_cells
from haarcli.parallel import parallel_map, split_range
from haarcli.pipeline import Pipeline, ScanLimits, ScratchPool, Step, convert_to_rows, create_request
from haarcli.pipeline.layout import BOX
from haarcli.scan.channels import layout
from haarcli.scan.channels.compiler import ChannelTileLayout, compile_ferns, compile_program, compile_tests
from haarcli.scan.channels.layout import OctavePyramid, WindowBlocks
from haarcli.scan.channels.two_stage import create_fern_scanner
from haarcli.scan.common.windows import REJECTED, SampledWindows, WindowSelector

MAX_SAMPLING_STEP = 32  # windows; the step restarts in each block of 64, so a larger one would be biased
_MIN_BLOCKS_PER_TASK = 32  # fewer do not pay for waking a thread
_extract_windows = Kernel("scan.channels.kernels.scan.extract_windows")
_PYRAMID_OUTPUTS = {"octave_pixels": np.uint8, "octaves": np.int64}
_octave_pipeline = Pipeline([Step(Kernel("scan.channels.kernels.levels.build_octaves"))], **_PYRAMID_OUTPUTS)
_transpose_blocks = Kernel("scan.channels.kernels.windows.transpose_blocks")
_score_blocks = Kernel("scan.channels.kernels.windows.score_blocks")
_compute_leaf_indices = Kernel("scan.channels.kernels.windows.compute_leaf_indices")
_evaluate_tests = Kernel("scan.channels.kernels.windows.evaluate_tests")


class ChannelWindowSampler:
    """The `WindowSampler` of a fern view at `angles`. Rotated or mirrored, cells are in the view's order."""

    def __init__(self, view: FernView, angles: Sequence[float]) -> None:
        views = [replace(view, angle=angle, regressor=ferns.NO_REGRESSION) for angle in angles]
        self._scanner = create_fern_scanner(
            [variant for rotated in views for variant in expand_mirrored_views(rotated)]
        )
        self._plan_pipeline = Pipeline([self._scanner.create_plan_step()], levels=np.int64)
        self._angles = np.array(angles)
        tile = ChannelTileLayout(views, (1, 1))
        self._tiling = tile.tiling
        self._scratch_pool = ScratchPool(tile.allocate_scratch)
        cells = np.arange(view.cascade.cell_count)
        cell_orders = [cells, compute_mirrored_cells(*view.cascade.size)][: 1 + view.horizontal_flip]
        self._views_per_angle = len(cell_orders)
        offsets = [view_offsets[0, order] for view_offsets in tile.offsets for order in cell_orders]
        self._offsets = np.pad(offsets, ((0, 0), (0, -view.cascade.cell_count % BYTE_LANES))).astype(np.int32)
        self.window_shape: tuple[int, ...] = self._offsets.shape[1:]
        self.patch_size: Size = (
            2 * CELL_SIDE * (tile.tiling.radius_x + layout.MARGIN),
            2 * CELL_SIDE * (tile.tiling.radius_y + layout.MARGIN),
        )

    def extract_windows(self, patches: np.ndarray, angle_indices: np.ndarray) -> np.ndarray:
        """Return the window at the centre of each BGR patch of `patch_size`, at the angle with that index."""
        count, height, width, _ = patches.shape
        records = np.zeros((count, layout.HIT_SIZE), np.int32)
        records[:, layout.HIT_CASCADE] = np.multiply(angle_indices, self._views_per_angle)
        records[:, layout.HIT_X] = width // CELL_SIDE // 2
        records[:, layout.HIT_Y] = (2 * np.arange(count) + 1) * (height // CELL_SIDE // 2)
        level = np.zeros(layout.LEVEL_SIZE, np.int64)
        level[layout.LEVEL_RATIO] = layout.RATIO_ONE
        pixels, octaves = _octave_pipeline.run_steps(patches.reshape(-1, width, 3))
        return self._extract_hits(OctavePyramid(pixels, octaves, 1), level, records)

    @cached_property
    def _scan_pipeline(self) -> Pipeline:
        steps = self._scanner.list_window_steps(range(len(self._offsets)))
        return Pipeline(steps, levels=np.int64, hits=np.int32, windows=BOX, **_PYRAMID_OUTPUTS)

    def sample_windows(
        self,
        image: np.ndarray,
        downscale: int,
        budget: float,
        rng: np.random.Generator,
        select: WindowSelector,
    ) -> SampledWindows:
        scanner = self._scanner
        jitter = scanner.scale_factor ** (rng.random() - 0.5)
        request = create_request(ScanLimits(downscale=downscale, jitter=jitter))
        levels = self._plan_pipeline.run_steps(image, request)[0].reshape(-1, layout.LEVEL_SIZE)
        window_counts = levels[:, layout.LEVEL_COLUMNS : layout.LEVEL_ROWS + 1]
        position_count = int(window_counts.prod(axis=1).sum()) * len(self._offsets)
        max_step = MAX_SAMPLING_STEP if scanner.supports_level_step else 1
        step = int(np.clip(math.sqrt(position_count / budget), 1, max_step))
        starts = rng.integers(step, size=window_counts.shape)
        levels[:, layout.LEVEL_LEFT : layout.LEVEL_TOP + 1] += starts
        window_counts -= starts
        if scanner.supports_level_step:
            levels[:, layout.LEVEL_STEP] = step
        levels = levels[window_counts.min(axis=1) > 0]
        if not len(levels):
            return SampledWindows(np.empty((0, *self.window_shape), np.uint8), 0, 0, position_count)
        levels, hits, regressed, pixels, octaves = self._scan_pipeline.run_steps(
            image, inputs={"levels": levels}
        )
        if not scanner.supports_level_step:  # a patch gives only its best window
            position_count = len(levels) // layout.LEVEL_SIZE * self._views_per_angle
        boxes, records = convert_to_rows(regressed) * downscale, hits.reshape(-1, layout.HIT_SIZE)
        boxes[:, 4] = self._angles[regressed["source"] // self._views_per_angle]
        pyramid = OctavePyramid(pixels, octaves, int(image.ndim == 3))
        windows = self._extract_hits(pyramid, levels, records[select(boxes, regressed["leaf_sum"])])
        return SampledWindows(windows, len(records), position_count / step**2, position_count)

    def _extract_hits(self, pyramid: OctavePyramid, levels: np.ndarray, records: np.ndarray) -> np.ndarray:
        count, size = len(records), self._offsets.shape[1]
        windows = np.empty((count, size), np.uint8)
        scratch = self._scratch_pool.acquire_scratch()
        _extract_windows(pyramid, levels, self._tiling, scratch, records, count, self._offsets, size, windows)
        self._scratch_pool.release_scratch(scratch)
        return windows


def score_channel_windows(cascade: FernCascade, windows: np.ndarray, threads: int = 1) -> np.ndarray:
    """Return each window's sum of leaf values, or REJECTED."""
    indices = pad_indices(len(windows))
    sums = np.zeros(len(indices), np.int16)
    alive = np.zeros(len(indices) // BYTE_LANES, np.int64)
    program = compile_program([(cascade, ferns.NO_REGRESSION, compute_block_offsets(windows.shape[1])[None])])
    run_on_blocks(_score_blocks, windows, indices, threads, program, sums, alive)
    is_accepted = np.unpackbits(alive.view(np.uint8), bitorder="little")
    return np.where(is_accepted, sums * ferns.LEAF_UNIT, REJECTED)[: len(windows)]


class ChannelWindowBatch:
    """Windows with a transposed copy, so that evaluating a fern reads only the cells that it tests."""

    def __init__(self, windows: np.ndarray, threads: int = 1) -> None:
        self.windows, self._threads = windows, threads
        indices = pad_indices(len(windows))
        self._offsets = compute_block_offsets(windows.shape[1])
        self._block_count = len(indices) // BYTE_LANES
        self._blocks = allocate_aligned(len(indices) * (windows.shape[1] + 1), np.uint8)
        run_on_blocks(_transpose_blocks, windows, indices, threads, self._blocks)

    def select_first(self, count: int) -> Self:
        """Return a batch of the first `count` windows, which shares this one's memory."""
        batch = copy(self)
        batch.windows, batch._block_count = self.windows[:count], math.ceil(count / BYTE_LANES)
        return batch

    def compute_leaf_indices(self, tests: np.ndarray) -> np.ndarray:
        """Return the (ferns, windows) leaf indices for (ferns, depth, 3) `tests`."""
        leaves = np.empty((len(tests), self._block_count * BYTE_LANES), np.uint8)
        records = compile_ferns(tests, leaves[:, :0], self._offsets)
        _compute_leaf_indices(
            self._blocks, self.windows.shape[1], self._block_count, records, len(tests), leaves
        )
        return leaves[:, : len(self.windows)]

    def evaluate_tests(self, tests: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Return the results of (n, 3) `tests` on m windows, as the bits of int32 (n / 16, m / 32, 16)."""
        shape = len(tests) // LANES, len(indices) // 32, LANES
        results = allocate_aligned(math.prod(shape), np.int32)
        arguments = compile_tests(tests, self._offsets), len(tests), shape[1], results
        run_on_blocks(_evaluate_tests, self.windows, indices, self._threads, *arguments)
        return results.reshape(shape)


def compute_block_offsets(row_size: int) -> np.ndarray:
    """Return the offset of each cell in a transposed block, which starts with a zero vector."""
    return (1 + np.arange(row_size)) * BYTE_LANES


def pad_indices(count: int) -> np.ndarray:
    """Return `range(count)`, with the last index repeated to fill a block."""
    return np.minimum(np.arange(count + -count % BYTE_LANES), count - 1)


def allocate_window_blocks(windows: np.ndarray, indices: np.ndarray) -> WindowBlocks:
    """Return `windows` and the `indices` of their blocks, with one thread's scratch memory."""
    return WindowBlocks(
        windows,
        windows.shape[1],
        indices,
        starts=np.zeros(BYTE_LANES, np.int64),
        leaves=allocate_aligned(layout.FERN_BATCH_SIZE * BYTE_LANES, np.uint8),
        totals=allocate_aligned(BYTE_LANES, np.uint16),
        block=allocate_aligned((windows.shape[1] + 1) * BYTE_LANES, np.uint8),
    )


def run_on_blocks(
    kernel: Kernel, windows: np.ndarray, indices: np.ndarray, threads: int, *arguments: object
) -> None:
    def run_range(blocks: range) -> None:
        kernel(allocate_window_blocks(windows, indices), blocks.start, blocks.stop, *arguments)

    parallel_map(run_range, split_range(len(indices) // BYTE_LANES, threads, _MIN_BLOCKS_PER_TASK), threads)
