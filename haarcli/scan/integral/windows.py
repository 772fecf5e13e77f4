"""Sample and score the windows of a tree view, which are uint8 (count, height, width) arrays."""

import numpy as np

from haarcli.jit import Kernel
from haarcli.model import Size, TreeView
from haarcli.scan.common.windows import REJECTED, SampledWindows, WindowSelector
from haarcli.scan.integral import layout
from haarcli.scan.integral.compiler import CascadeCompiler
from haarcli.scan.integral.scanner import CompiledCascades, TreeScanner, create_level_records

SAMPLING_SCALE_FACTOR = 1.19  # four levels per octave; a random offset covers the scales between them
MIN_SAMPLING_SCALE = 0.25  # a small image is enlarged until a window fits, but no further than this
_MOSAIC_COLUMNS = layout.MAX_LANES  # patches; one row of the mosaic fills a block
_MOSAIC_PATCHES = 1 << 15  # bounds the memory of a mosaic, and keeps its hits within the hit buffer
_extract_windows = Kernel("scan.integral.kernels.integrals.extract_windows")


class PatchScorer:
    """Scores patches by scanning a mosaic of them, with the patch size as the window step."""

    def __init__(self, view: TreeView, threads: int = 1) -> None:
        self._cascades = CompiledCascades([CascadeCompiler(view)], view.cascade.size)
        self._threads = threads

    def score_patches(self, patches: np.ndarray) -> np.ndarray:
        """Return each patch's sum of margins over the stage thresholds, or REJECTED."""
        _, height, width = patches.shape
        scores = np.full(len(patches) + _MOSAIC_COLUMNS, REJECTED)
        for first in range(0, len(patches), _MOSAIC_PATCHES):
            batch = patches[first : first + _MOSAIC_PATCHES]
            batch = np.pad(batch, ((0, -len(batch) % _MOSAIC_COLUMNS), (0, 0), (0, 0)))
            rows = batch.reshape(-1, _MOSAIC_COLUMNS, height, width).transpose(0, 2, 1, 3)
            mosaic = np.ascontiguousarray(rows).reshape(-1, _MOSAIC_COLUMNS * width)
            levels = create_level_records(np.array([mosaic.shape[::-1]]))
            hits = self._cascades.scan_levels(mosaic, levels, self._threads)
            indices = hits[:, layout.HIT_Y] // height * _MOSAIC_COLUMNS + hits[:, layout.HIT_X] // width
            scores[first + indices] = hits[:, layout.HIT_CONFIDENCE].view(np.float32)
        return scores[: len(patches)]

    def filter_accepted_patches(self, patches: np.ndarray) -> np.ndarray:
        return patches[self.score_patches(patches) > REJECTED]


class PixelWindowSampler:
    """The `WindowSampler` of an upright tree view. Its windows are grey pixels."""

    def __init__(self, view: TreeView) -> None:
        self._scanner = TreeScanner([view])
        self._window_size = np.array(view.cascade.size)
        self._box_size = np.array(view.box_size)
        self.window_shape: tuple[int, ...] = view.cascade.size[::-1]
        # A border of one pixel keeps a filter on stacked patches from mixing their windows.
        self.patch_size: Size = view.cascade.width + 2, view.cascade.height + 2

    def extract_windows(self, patches: np.ndarray, angle_indices: np.ndarray) -> np.ndarray:
        return patches[:, 1:-1, 1:-1]

    def sample_windows(
        self,
        image: np.ndarray,
        downscale: int,
        budget: float,
        rng: np.random.Generator,
        select: WindowSelector,
    ) -> SampledWindows:
        size = np.array(image.shape[::-1])
        width, height = self._window_size.tolist()
        levels, scanned_count, position_count = self._sample_levels(size, budget, rng)
        hits = self._scanner.coarse_cascades.scan_levels(image, levels)
        if not len(hits):
            return SampledWindows(np.empty((0, height, width), np.uint8), 0, scanned_count, position_count)
        level_sizes = levels[hits[:, layout.HIT_LEVEL], layout.LEVEL_WIDTH : layout.LEVEL_HEIGHT + 1]
        corners = hits[:, [layout.HIT_X, layout.HIT_Y]]
        scales = size * downscale / level_sizes
        origins = (corners + (self._window_size - self._box_size) / 2) * scales
        boxes = np.column_stack([origins, self._box_size * scales, np.zeros(len(hits))])
        scores = hits.view(np.float32)[:, layout.HIT_CONFIDENCE].astype(float)
        selected = np.column_stack([level_sizes, corners])[select(boxes, scores)]
        windows = np.empty((len(selected), height, width), np.uint8)
        _extract_windows(image, *size.tolist(), selected, len(selected), width, height, windows)
        return SampledWindows(windows, len(hits), scanned_count, position_count)

    def _sample_levels(
        self, size: np.ndarray, budget: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, int, int]:
        """Return levels at a random offset in scale, each limited to a random band of rows.

        Also returns the window counts of the bands and of the full levels.
        """
        sampling, factor = self._scanner.sampling, SAMPLING_SCALE_FACTOR
        max_scale = (size / self._window_size).min()
        first_scale = min(sampling.first_scale, max(max_scale / factor**2, MIN_SAMPLING_SCALE))
        first_scale *= factor ** (rng.random() - 0.5)
        level_count = max(0, int(np.log(max_scale / first_scale) / np.log(factor) + 1))
        sizes = np.rint(size / (first_scale * factor ** np.arange(level_count))[:, None]).astype(np.int64)
        columns, rows = np.maximum(
            (sizes + 2 * sampling.pad - self._window_size) // sampling.coarse_step + 1, 0
        ).T
        position_count = int(columns @ rows)
        band_rows = np.minimum(rows * budget / max(position_count, 1) + rng.random(level_count), rows).astype(
            int
        )
        levels = create_level_records(sizes, sampling.pad)
        levels[:, layout.LEVEL_FIRST_ROW] = rng.integers(rows - band_rows + 1)
        levels[:, layout.LEVEL_END_ROW] = levels[:, layout.LEVEL_FIRST_ROW] + band_rows
        return levels, int(columns @ band_rows), position_count
