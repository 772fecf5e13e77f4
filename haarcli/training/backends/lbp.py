"""The backend of LBP features. A split is a feature, and the subset of its 256 codes that goes left.

A code is a byte, so a stage caches the code of every feature on every window. Split search screens all
features on a resample drawn by weight, and fits the best candidates on all windows.
"""

import numpy as np

from haarcli.jit import LANES, Kernel, allocate_aligned
from haarcli.model import LbpFeatures, Size, TreeCascade
from haarcli.parallel import parallel_map, split_range
from haarcli.scan import PatchBuffer
from haarcli.training.backends.boosting import resample_by_weight
from haarcli.training.backends.trees import Split, TreeBackend

CODE_BITS = 8  # a bit for each outer cell of the 3x3 grid
CODE_COUNT = 2**CODE_BITS
MAX_CODE_BYTES = 1 << 26  # of the cached codes; each stage samples as many features as fit
MIN_FEATURE_COUNT = 256  # overrides MAX_CODE_BYTES, so that a stage with many windows has a choice
SCREENING_SAMPLE_COUNT = 1024  # windows; more would rank the features better, and take longer
CANDIDATE_COUNT = 64  # features fitted on all windows; more would tolerate a worse ranking, and take longer
BIT_FLIP_PROBABILITY = 0.05  # for each bit; smooths the histograms, so that a rare code follows similar codes
MIN_FEATURES_PER_THREAD = 256  # fewer would not repay the dispatch to a worker

_compute_codes = Kernel("training.backends.kernels.lbp.compute_codes")
_estimate_gains = Kernel("training.backends.kernels.lbp.estimate_gains")


def sample_lbp_features(size: Size, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` random features that fit a window of `size`, or all if there are no more.

    A feature is the (x, y, width, height) of the top-left cell of its grid.
    """
    columns, rows = (
        np.array(
            [(start, side) for side in range(1, length // 3 + 1) for start in range(length - 3 * side + 1)]
        )
        for length in size
    )
    pool_size = len(columns) * len(rows)
    column, row = np.divmod(np.sort(rng.choice(pool_size, min(count, pool_size), replace=False)), len(rows))
    return np.column_stack([columns[column, 0], rows[row, 0], columns[column, 1], rows[row, 1]])


def compute_lbp_codes(patches: PatchBuffer, size: Size, features: np.ndarray, threads: int) -> np.ndarray:
    """Return the (features, patches) codes. The last column repeats, up to a multiple of LANES."""
    codes = np.empty((len(features), -(-patches.count // LANES) * LANES), np.uint8)

    def compute_chunk(chunk: range) -> None:
        integral = allocate_aligned((size[0] + 1) * (size[1] + 1) * LANES, np.int32)
        inputs = patches.pixels, patches.count, *size, features
        _compute_codes(*inputs, chunk.start, chunk.stop, integral, codes, codes.shape[1])

    parallel_map(compute_chunk, split_range(len(features), threads, MIN_FEATURES_PER_THREAD), threads)
    return codes


def find_best_partition(histograms: np.ndarray, minimises_error: bool) -> tuple[int, np.ndarray]:
    """Return the index of the best feature, and the mask of its codes that go left.

    `histograms` are the (features, 2, codes) weights of the positives and the negatives. The best partition
    of a feature's codes is a threshold on their mean labels.
    """
    label_sums = histograms[:, 0] - histograms[:, 1]
    weights = histograms.sum(axis=1) + np.finfo(np.float32).tiny
    order = np.argsort(label_sums / weights, kind="stable")
    sorted_arrays = [np.take_along_axis(values, order, 1) for values in (label_sums, weights)]
    left_sums, left_weights = (values.cumsum(1)[:, :-1] for values in sorted_arrays)
    right_sums, right_weights = (values[:, ::-1].cumsum(1)[:, -2::-1] for values in sorted_arrays)
    if minimises_error:
        gains = right_sums - left_sums
    else:
        gains = left_sums**2 / left_weights + right_sums**2 / right_weights
    feature_index, last_left = np.unravel_index(gains.argmax(), gains.shape)
    return int(feature_index), np.isin(np.arange(histograms.shape[2]), order[feature_index, : last_left + 1])


def _smooth_histograms(histograms: np.ndarray) -> np.ndarray:
    """Return the expected histograms if each bit of a code flips with BIT_FLIP_PROBABILITY."""
    for bit in range(CODE_BITS):
        flipped = histograms.take(np.arange(CODE_COUNT) ^ 1 << bit, -1)
        histograms = histograms + BIT_FLIP_PROBABILITY * (flipped - histograms)
    return histograms


class LbpSplitSearch:
    """The `SplitSearch` over LBP features."""

    def __init__(self, size: Size, threads: int) -> None:
        self._size, self._threads = size, threads
        self._patches: PatchBuffer | None = None  # those whose codes are cached

    def build_features(self, rows: np.ndarray) -> LbpFeatures:
        return LbpFeatures(rows)

    def find_best_split(
        self,
        patches: PatchBuffer,
        indices: np.ndarray,
        weights: np.ndarray,
        positive_count: int,
        minimises_error: bool,
        rng: np.random.Generator,
    ) -> Split | None:
        if patches is not self._patches:
            feature_count = max(MAX_CODE_BYTES // patches.count, MIN_FEATURE_COUNT)
            self._features = sample_lbp_features(self._size, feature_count, rng)
            self._codes = compute_lbp_codes(patches, self._size, self._features, self._threads)
            self._patches = patches
        candidates = self._screen_features(indices, weights, positive_count, rng)
        codes = self._codes[candidates].take(indices, 1)
        class_offsets = CODE_COUNT * (np.arange(len(indices)) >= positive_count)
        histograms = np.array([np.bincount(row + class_offsets, weights, 2 * CODE_COUNT) for row in codes])
        histograms = _smooth_histograms(histograms.reshape(-1, 2, CODE_COUNT))
        best_index, is_left_code = find_best_partition(histograms, minimises_error)
        goes_left = is_left_code[codes[best_index]]
        if goes_left.all() or not goes_left.any():
            return None
        subset = np.packbits(is_left_code, bitorder="little").view("<i4")
        return Split(self._features[candidates[best_index]], subset, goes_left)

    def _screen_features(
        self, indices: np.ndarray, weights: np.ndarray, positive_count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the indices of the CANDIDATE_COUNT features with the highest estimated gain."""
        resampled = resample_by_weight(weights, [SCREENING_SAMPLE_COUNT], rng)
        distinct, repeat_counts = np.unique(resampled, return_counts=True)
        counts = int(distinct.searchsorted(positive_count)), len(distinct)
        resample = indices[distinct], repeat_counts.astype(np.float32), *counts
        gains = np.empty(len(self._features), np.float32)

        def estimate_chunk(chunk: range) -> None:
            histogram = allocate_aligned(2 * CODE_COUNT, np.float32)
            stride = self._codes.shape[1]
            _estimate_gains(self._codes, stride, chunk.start, chunk.stop, *resample, histogram, gains)

        chunks = split_range(len(gains), self._threads, MIN_FEATURES_PER_THREAD)
        parallel_map(estimate_chunk, chunks, self._threads)
        return np.argsort(-gains, kind="stable")[:CANDIDATE_COUNT]


class LbpBackend(TreeBackend):
    is_lbp = True

    def create_split_search(self) -> LbpSplitSearch:
        return LbpSplitSearch(self.config.window_size, self.threads)

    def compute_node_values(self, stage: TreeCascade, windows: np.ndarray) -> np.ndarray:
        assert isinstance(stage.features, LbpFeatures)
        features = stage.features.cells.astype(np.int64)
        return compute_lbp_codes(PatchBuffer(windows), stage.size, features, self.threads)[:, : len(windows)]
