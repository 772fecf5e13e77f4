"""Positive windows, rendered from crops with random augmentation."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from haarcli.parallel import parallel_map, split_range
from haarcli.scan import WindowSampler
from haarcli.training.config.base import MIRRORED_ORIENTATION_COUNT, TrainingConfig
from haarcli.training.data.augmentation import apply_photometric_jitter, sample_affine, truncate_patches
from haarcli.training.data.dataset import PositiveCrop

BATCH_SIZE = 32  # windows that share their photometric jitter, which amortises its overhead
MAX_SYMMETRY_PROBE_COUNT = 2000  # windows
MIN_ASYMMETRIC_FRACTION = 0.7  # of windows that share an asymmetry; 0.5 is chance


class PositiveWindows(NamedTuple):
    windows: np.ndarray
    box_deltas: np.ndarray  # (n, 5), from the view's box to the object's


class PositiveSampler:
    def __init__(
        self,
        crops: Sequence[PositiveCrop],
        config: TrainingConfig,
        window_sampler: WindowSampler,
        threads: int,
    ) -> None:
        self.crops, self._config, self._window_sampler, self._threads = crops, config, window_sampler, threads
        self._boxes = np.array([crop.box for crop in crops])

    def select_crops(self, indices: np.ndarray) -> PositiveSampler:
        crops = [self.crops[index] for index in indices.tolist()]
        return PositiveSampler(crops, self._config, self._window_sampler, self._threads)

    def sample_windows(
        self,
        count: int,
        rng: np.random.Generator,
        *,
        repeat_count: int = 1,
        jitter: float = 1,
        orientation: int | None = None,
        shuffle: bool = True,
    ) -> PositiveWindows:
        """Return `count * repeat_count` windows, spread evenly over the crops; see `sample_affine`."""
        indices = np.resize(rng.permutation(len(self.crops)) if shuffle else range(len(self.crops)), count)
        width, height = patch_size = self._window_sampler.patch_size
        matrices, angle_indices, box_deltas = sample_affine(
            self._boxes[indices],
            self._config,
            patch_size,
            rng,
            repeat_count=repeat_count,
            jitter=jitter,
            orientation=orientation,
        )
        sources = [self.crops[index].pixels for index in indices.repeat(repeat_count).tolist()]
        windows = np.empty((len(sources), *self._window_sampler.window_shape), np.uint8)
        seed, flags = int(rng.integers(2**62)), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP

        def render_batch(batch: range) -> None:
            patches = np.empty((len(batch), height, width, *sources[0].shape[2:]), np.uint8)
            for patch, index in zip(patches, batch, strict=True):
                cv2.warpAffine(
                    sources[index], matrices[index], patch_size, patch, flags, cv2.BORDER_REPLICATE
                )
            batch_rng, rows = np.random.default_rng([seed, batch.start]), slice(batch.start, batch.stop)
            patches = apply_photometric_jitter(patches, self._config.augmentation, batch_rng)
            truncate_patches(patches, self._config, batch_rng)
            windows[rows] = self._window_sampler.extract_windows(patches, angle_indices[rows])

        parallel_map(render_batch, split_range(len(sources), len(sources), BATCH_SIZE), self._threads)
        return PositiveWindows(windows, box_deltas)


def stack_labelled_windows(crops: Sequence[PositiveCrop]) -> np.ndarray:
    """Return the (n, height, width) windows of grey `crops`, exactly as they are labelled."""
    return np.array([crop.window for crop in crops])


def estimate_orientation_count(crops: Sequence[PositiveCrop]) -> int:
    """Return 1 if the grey `crops` share a left-right asymmetry, as text does, and otherwise 2."""
    pixels = stack_labelled_windows(crops[:: len(crops) // MAX_SYMMETRY_PROBE_COUNT + 1]).astype(np.float32)
    pixels = (pixels - pixels.mean((1, 2), keepdims=True)) / (pixels.std((1, 2), keepdims=True) + 1)
    asymmetry = (pixels - pixels[..., ::-1]).reshape(len(pixels), -1)
    agreement = (asymmetry * (asymmetry.sum(axis=0) - asymmetry)).sum(axis=1)
    is_symmetric = len(crops) > 1 and np.mean(agreement > 0) < MIN_ASYMMETRIC_FRACTION
    return MIRRORED_ORIENTATION_COUNT if is_symmetric else 1
