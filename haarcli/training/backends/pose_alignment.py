"""Mirroring positives so that all face one direction, without labels for the direction.

A cascade learns one direction better than both, and the scan also evaluates its mirror image. A small cascade
is trained on half of the positives and assigns the direction of the other half, repeatedly.
"""

import math
from collections.abc import Sequence

import numpy as np

from haarcli.model import Size
from haarcli.model.channels import FIRST_LINE, compute_mirrored_cells, get_cell_coordinates
from haarcli.scan import WindowSampler, score_channel_windows
from haarcli.training.backends.ferns import FernBackend
from haarcli.training.config.base import BoostingConfig
from haarcli.training.data.dataset import PositiveCrop
from haarcli.training.data.positives import PositiveSampler

ITERATION_COUNT = 10  # each reassigns half of the positives
FERN_COUNT = 64  # in each cascade; more would memorise the current directions
MAX_NEGATIVE_COUNT = 8000  # windows
BOOSTING = BoostingConfig(depth=4, smoothing=20.0, candidate_count=1024, subsample_size=2048)
COVARIANCE_SHRINKAGE = 0.3  # of the negatives' mean variance, added to their covariance
MIN_WINDOW_COUNT = 20  # of each class; with fewer, the crops stay as they are


def align_crops(
    crops: Sequence[PositiveCrop], negatives: np.ndarray, backend: FernBackend, window_sampler: WindowSampler
) -> Sequence[PositiveCrop]:
    """Return `crops`, some of them flipped horizontally."""
    if min(len(crops), len(negatives)) < MIN_WINDOW_COUNT:
        return crops
    config, rng = backend.config, np.random.default_rng(backend.config.seed)
    unjittered = config.override_fields(stretch_std=0, lighting_strength=0, grey_probability=0)
    positives = PositiveSampler(crops, unjittered, window_sampler, backend.threads)
    windows = positives.sample_windows(len(crops), rng, jitter=0, orientation=0, shuffle=False).windows
    mirrored_cells = compute_mirrored_cells(*config.window_size)
    mirrors = windows.take(np.r_[mirrored_cells, len(mirrored_cells) : windows.shape[1]], axis=1)

    is_flipped = _estimate_directions(windows, negatives, config.window_size) < 0
    for _ in range(ITERATION_COUNT):
        is_used = rng.permutation(len(crops)) % 2 == 0
        samples = np.concatenate([windows[is_used & ~is_flipped], mirrors[is_used & is_flipped], negatives])
        booster = backend.create_booster(samples, int(is_used.sum()), np.zeros(len(samples)), BOOSTING, rng)
        for _ in range(FERN_COUNT):
            booster.run_round()
        cascade = backend.build_stage(booster, {FERN_COUNT: -math.inf})
        scores = [score_channel_windows(cascade, batch, backend.threads) for batch in (windows, mirrors)]
        is_flipped = np.where(is_used, is_flipped, scores[0] < scores[1])
    return [crop.flip_horizontally() if flip else crop for crop, flip in zip(crops, is_flipped, strict=True)]


def _estimate_directions(positives: np.ndarray, negatives: np.ndarray, window_size: Size) -> np.ndarray:
    """Project `positives` on the left-right asymmetry that varies most in them, relative to `negatives`.

    Only line channels are read, since they do not show the direction of the lighting.
    """
    channel, y, x = get_cell_coordinates(*window_size)
    stride = max(2, max(window_size) // 24)
    left = np.flatnonzero((channel >= FIRST_LINE) & (2 * x < x.max()) & (x % stride == 1) & (y % stride == 0))
    right = compute_mirrored_cells(*window_size)[left]
    signal, noise = (windows[:, left].astype(float) - windows[:, right] for windows in (positives, negatives))
    covariance = noise.T @ noise / len(noise)
    covariance += (COVARIANCE_SHRINKAGE * covariance.diagonal().mean() + 1) * np.eye(len(covariance))
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), signal.T).T
    projections = whitened @ np.linalg.eigh(whitened.T @ whitened)[1][:, -1]
    return projections * np.sign(projections.sum() or 1)  # an eigenvector's sign differs between machines
