"""The backend of Haar features: split search without a feature-by-window matrix.

Split search uses successive halving. It estimates the gain of many features on a small resample drawn by
weight, then of the best features and their perturbations on a larger resample, and fits thresholds on all
windows for the remaining candidates. Late in a stage many features have a similar gain, so a screening
returns more candidates, and several boosting rounds reuse them.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from haarcli.jit import LANES, Kernel, allocate_aligned
from haarcli.model import HaarFeaturePool, HaarFeatures, Size, TreeCascade
from haarcli.parallel import parallel_map, split_range
from haarcli.scan import HaarFeatureEvaluator, PatchBuffer, compute_feature_values
from haarcli.training.backends.boosting import resample_by_weight
from haarcli.training.backends.trees import Split, TreeBackend

MAX_POOL_SIZE = 200_000  # features; a larger pool is sampled, which bounds the memory of its records
# The next constants trade search time for the chance of finding the best split.
COARSE_FEATURE_COUNT = 40_000  # at most, in the coarse screening round
COARSE_SAMPLE_COUNT = 240  # windows; 15 vectors, which the kernel's 4-bit counters hold without a flush
COARSE_PASS_COUNT = 1  # threshold grids for each feature
FINE_FEATURE_COUNT = 1200  # the best of the coarse round, which enter the fine round
FINE_SAMPLE_COUNT = 1536  # windows
FINE_PASS_COUNT = 2  # threshold grids for each feature
PERTURBED_FEATURE_COUNT = 16  # the best of the fine round, whose neighbours the coarse round may have skipped
PERTURBATIONS_PER_FEATURE = 32
CANDIDATE_COUNT = 32  # features for each boosting round, whose thresholds are fitted on all windows
BIN_COUNT = 512  # thresholds for each candidate; the histogram takes 8 kB, and fits the L1 cache

FIRST_REUSE_ROUND = 24  # earlier boosting rounds change the weights too much to reuse a screening
ROUNDS_PER_REUSE = 8  # a screening serves a further boosting round for each so many that have passed
MAX_REUSE_COUNT = 8  # boosting rounds for each screening; bounds the candidates' memory and fitting time
MIN_FEATURES_PER_THREAD = 64  # fewer would not repay the dispatch to a worker

_estimate_gains = Kernel("training.backends.kernels.haar.estimate_gains")
_fit_thresholds = Kernel("training.backends.kernels.haar.fit_thresholds")


class _NodeSamples(NamedTuple):
    """The windows that reach a tree node, positives first."""

    patches: PatchBuffer
    indices: np.ndarray
    weights: np.ndarray
    positive_count: int


class _ScreeningRound:
    """Estimates the gains of features on a resample of the windows."""

    def __init__(
        self, evaluator: HaarFeatureEvaluator, sample_count: int, pass_count: int, threads: int
    ) -> None:
        self.batch, self._pass_count = evaluator.create_batch(sample_count), pass_count
        self._value_buffers = [allocate_aligned(self.batch.count, np.float32) for _ in range(threads)]
        self._positive_count, self._positive_fraction = 0, 0.0

    def resample_windows(
        self, samples: _NodeSamples, positive_fraction: float, rng: np.random.Generator
    ) -> None:
        """The positives have `positive_fraction` of the weight. Each class fills at least one vector."""
        count = self.batch.count
        vector_count = min(max(round(positive_fraction * count / LANES), 1), count // LANES - 1)
        self._positive_count, self._positive_fraction = vector_count * LANES, positive_fraction
        class_counts = self._positive_count, count - self._positive_count
        resampled = resample_by_weight(samples.weights, class_counts, rng, [samples.positive_count])
        self.batch.load_patches(samples.patches, samples.indices[resampled])

    def estimate_gains(self, records: np.ndarray, first: int = 0, step: int = 1) -> np.ndarray:
        """Return the gains of `records[first::step]`, which `batch.compile_features` returned."""
        gains = np.empty(len(records), np.float32)
        chunks = split_range(len(gains[first::step]), len(self._value_buffers), MIN_FEATURES_PER_THREAD)
        resample = self.batch.scratch, self._positive_count, self.batch.count, self._positive_fraction

        def estimate_chunk(index: int) -> None:
            start, stop = first + chunks[index].start * step, first + chunks[index].stop * step
            values = self._value_buffers[index]
            _estimate_gains(*resample, records, start, stop, step, self._pass_count, values, gains)

        parallel_map(estimate_chunk, range(len(chunks)), len(chunks))
        return gains[first::step]


def _select_top_indices(gains: np.ndarray, count: int) -> np.ndarray:
    """Return the ascending indices of the `count` largest gains. Ties may add up to `count` more."""
    rank = -min(count, len(gains))
    return np.flatnonzero(gains >= np.partition(gains, rank)[rank])[: 2 * count]


class _Candidates(NamedTuple):
    features: np.ndarray
    values: np.ndarray  # (features, windows), padded to a multiple of LANES windows


@dataclass
class _RootCache:
    """The candidates of a stage's latest screening for a root node."""

    patches: PatchBuffer  # identifies the stage
    round_index: int = 0
    expiry_round: int = 0
    candidates: _Candidates = field(init=False)


class HaarSplitSearch:
    """The `SplitSearch` over the pool of `feature_set`."""

    def __init__(self, size: Size, feature_set: str, seed: int, threads: int) -> None:
        self.pool, self._threads = HaarFeaturePool(size, feature_set), threads
        self._evaluator = HaarFeatureEvaluator(self.pool, threads)
        self._coarse_round = _ScreeningRound(self._evaluator, COARSE_SAMPLE_COUNT, COARSE_PASS_COUNT, threads)
        self._fine_round = _ScreeningRound(self._evaluator, FINE_SAMPLE_COUNT, FINE_PASS_COUNT, threads)
        self._features = self.pool.sample_features(MAX_POOL_SIZE, np.random.default_rng(seed))
        self._coarse_records = self._coarse_round.batch.compile_features(self._features)
        self._root_cache: _RootCache | None = None

    def build_features(self, rows: np.ndarray) -> HaarFeatures:
        return self.pool.build_features(rows)

    def find_best_split(
        self,
        patches: PatchBuffer,
        indices: np.ndarray,
        weights: np.ndarray,
        positive_count: int,
        minimises_error: bool,
        rng: np.random.Generator,
    ) -> Split | None:
        samples = _NodeSamples(patches, indices, weights, positive_count)
        if len(indices) == patches.count:
            features, values = self._get_root_candidates(samples, rng)
        else:
            features, values = self._screen_features(samples, CANDIDATE_COUNT, rng)
        gains, thresholds = np.empty((2, len(features)))

        def fit_chunk(chunk: range) -> None:
            targets = weights, positive_count, len(indices), int(minimises_error)
            outputs = BIN_COUNT, np.empty(2 * BIN_COUNT), gains, thresholds
            _fit_thresholds(values, values.shape[1], chunk.start, chunk.stop, *targets, *outputs)

        parallel_map(fit_chunk, split_range(len(features), self._threads, 1), self._threads)
        best_index = gains.argmax()
        best_values = values[best_index, : len(indices)]
        goes_left = best_values < np.float32(thresholds[best_index])
        if goes_left.all() or not goes_left.any():
            return None
        threshold = (best_values[goes_left].max() + best_values[~goes_left].min()) / 2
        return Split(features[best_index], float(threshold), best_values < threshold)

    def _get_root_candidates(self, samples: _NodeSamples, rng: np.random.Generator) -> _Candidates:
        if self._root_cache is None or self._root_cache.patches is not samples.patches:
            self._root_cache = _RootCache(samples.patches)
        cache = self._root_cache
        if cache.round_index == cache.expiry_round:
            reuse_count = 1
            if cache.round_index >= FIRST_REUSE_ROUND:
                reuse_count = min(cache.round_index // ROUNDS_PER_REUSE, MAX_REUSE_COUNT)
            cache.candidates = self._screen_features(samples, CANDIDATE_COUNT * reuse_count, rng)
            cache.expiry_round += reuse_count
        cache.round_index += 1
        return cache.candidates

    def _screen_features(self, samples: _NodeSamples, count: int, rng: np.random.Generator) -> _Candidates:
        """Return about `count` candidates, and their values on all `samples`."""
        coarse, fine = self._coarse_round, self._fine_round
        cumulative_weights = samples.weights.cumsum()
        positive_fraction = float(cumulative_weights[samples.positive_count - 1] / cumulative_weights[-1])
        coarse.resample_windows(samples, positive_fraction, rng)
        fine.resample_windows(samples, positive_fraction, rng)

        step = -(-len(self._features) // COARSE_FEATURE_COUNT)
        first = int(rng.integers(step))
        coarse_gains = coarse.estimate_gains(self._coarse_records, first, step)
        features = self._features[first::step][_select_top_indices(coarse_gains, FINE_FEATURE_COUNT)]
        gains = fine.estimate_gains(fine.batch.compile_features(features))

        top_features = features[_select_top_indices(gains, PERTURBED_FEATURE_COUNT)]
        perturbed = self.pool.perturb_features(top_features, PERTURBATIONS_PER_FEATURE, rng)
        perturbed_gains = fine.estimate_gains(fine.batch.compile_features(perturbed))

        selected = _select_top_indices(np.append(gains, perturbed_gains), CANDIDATE_COUNT)
        if (
            count > CANDIDATE_COUNT
        ):  # perturbations are highly correlated, so later rounds need other features
            selected = np.append(selected, _select_top_indices(gains, count - CANDIDATE_COUNT))
        candidates = np.unique(np.concatenate([features, perturbed])[selected], axis=0)
        return _Candidates(
            candidates, self._evaluator.compute_values(samples.patches, samples.indices, candidates)
        )


class HaarBackend(TreeBackend):
    is_lbp = False

    def create_split_search(self) -> HaarSplitSearch:
        return HaarSplitSearch(self.config.window_size, self.config.features, self.config.seed, self.threads)

    def compute_node_values(self, stage: TreeCascade, windows: np.ndarray) -> np.ndarray:
        assert isinstance(stage.features, HaarFeatures)
        return compute_feature_values(stage.features, windows, self.threads)
