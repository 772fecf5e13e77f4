"""Grouping near-duplicate images, such as video frames and augmented copies, by their content."""

import itertools
import math
from collections.abc import Sequence

import cv2
import numpy as np

from haarcli.datasets import LabelledImage
from haarcli.errors import HaarError
from haarcli.parallel import parallel_map

THUMBNAIL_SIDE = 32  # pixels; enough for the layout of a scene, too few for noise and compression artefacts
DESCRIPTOR_SIDE = 12  # samples; chance correlations of 144 values stay below MIN_CORRELATION
DESCRIPTOR_EXTENT = 0.75  # of the image's side; rotated copies have padding in the rest
BAND_PASS_SIGMAS = (1.0, 3.0)  # thumbnail pixels; tolerates the steps below, and removes lighting gradients
ALIGNMENT_SCALES = (1.0, 0.87, 0.75)  # of the side, down to a crop of about half the area
ALIGNMENT_ANGLES = (-39, -26, -13, 0, 13, 26, 39)  # degrees; with the quarter turns, they cover the circle
ALIGNMENT_SHIFTS = (-4, -2, 0, 2, 4)  # thumbnail pixels; as far as the smallest crop can be off centre
MIN_CORRELATION = 0.7  # of aligned descriptors; at 0.6, unrelated images chain into large groups
MIN_CROP_CORRELATION = 0.95  # crops of one class are aligned and alike without being copies
MIN_CANDIDATE_COUNT = 24  # nearest neighbours aligned with each image; keeps alignment linear in a large set
ALIGNED_PAIR_COUNT = 50_000  # a smaller set aligns more neighbours, up to about a second of CPU time
BLOCK_SIZE = 1024  # images searched for neighbours together; makes the search linear in the image count
MAX_GROUP_FRACTION = 1 / 3  # of the images; similarity chains must leave groups for three folds


def group_similar_images(images: Sequence[LabelledImage], thumbnails: np.ndarray, threads: int) -> np.ndarray:
    """Return a group index for each image. Video frames and augmented copies of an image share one.

    This is single-linkage clustering, most similar pairs first, with a limit on the size of a group.
    `thumbnails` is the result of `read_thumbnails`.
    """
    # Contrast is invariant to flips and gain, so most copies fall in one block.
    order = np.argsort(thumbnails.std(axis=(1, 2)) / (thumbnails.mean(axis=(1, 2)) + 1), kind="stable")
    are_crops = all(image.boxes is None for image in images)
    candidate_count = max(MIN_CANDIDATE_COUNT, ALIGNED_PAIR_COUNT // len(images))
    pairs = [
        (-correlation, block[first], block[second])
        for block in np.array_split(order, math.ceil(len(images) / BLOCK_SIZE))
        for correlation, first, second in _find_similar_pairs(
            thumbnails[block], candidate_count, are_crops, threads
        )
    ]
    groups, members = np.arange(len(images)), [[index] for index in range(len(images))]
    for _, first, second in sorted(pairs):
        smaller, larger = sorted(groups[[first, second]], key=lambda group: len(members[group]))
        if smaller != larger and len(members[smaller]) + len(members[larger]) <= MAX_GROUP_FRACTION * len(
            images
        ):
            groups[members[smaller]] = larger
            members[larger] += members[smaller]
    return groups


def read_thumbnails(images: Sequence[LabelledImage], threads: int) -> np.ndarray:
    """Return grey (n, side, side) thumbnails. The fingerprints in stored models depend on their values."""
    return np.array(parallel_map(_read_thumbnail, images, threads))


def _read_thumbnail(image: LabelledImage) -> np.ndarray:
    try:
        return cv2.resize(image.load(), (THUMBNAIL_SIDE, THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA)
    except HaarError:  # training reports the error, if it uses this image
        return np.zeros((THUMBNAIL_SIDE, THUMBNAIL_SIDE), np.uint8)


def _find_similar_pairs(
    thumbnails: np.ndarray, candidate_count: int, are_crops: bool, threads: int
) -> list[tuple[float, int, int]]:
    """Return the correlation and the indices of each pair that is similar once aligned. Crops are aligned."""
    fine, coarse = (_blur_thumbnails(thumbnails, sigma) for sigma in BAND_PASS_SIGMAS)
    band_pass = fine - coarse
    band_pass = np.sign(band_pass) * np.sqrt(np.abs(band_pass))  # so that one strong edge does not dominate
    references = _sample_oriented_descriptors(band_pass)
    # Neighbours are ranked before alignment, so by low frequencies, which a crop or rotation changes least.
    ranked = references if are_crops else _sample_oriented_descriptors(fine)
    similarities = np.full((len(ranked), len(ranked)), -np.inf, np.float32)
    for oriented in ranked.swapaxes(0, 1):
        np.maximum(similarities, ranked[:, 0] @ oriented.T, out=similarities)
    np.fill_diagonal(similarities, -np.inf)
    transforms = itertools.product(ALIGNMENT_SCALES, ALIGNMENT_ANGLES, ALIGNMENT_SHIFTS, ALIGNMENT_SHIFTS)
    alignments = np.concatenate([*itertools.starmap(_make_sampling_grid, transforms)])
    min_correlation = MIN_CROP_CORRELATION if are_crops else MIN_CORRELATION

    def find_neighbours(index: int) -> list[tuple[float, int, int]]:
        candidates = np.argsort(-similarities[index], kind="stable")[: min(candidate_count, len(ranked) - 1)]
        correlations = similarities[index, candidates]
        if not are_crops:
            aligned = _sample_descriptors(band_pass[index], alignments)
            correlations = np.tensordot(references[candidates], aligned.T, 1).max(axis=(1, 2))
        pairs = zip(correlations.tolist(), candidates.tolist(), strict=True)
        return [(correlation, index, other) for correlation, other in pairs if correlation >= min_correlation]

    indices = np.flatnonzero(similarities.max(axis=1) >= (min_correlation if are_crops else -1))
    return [pair for pairs in parallel_map(find_neighbours, indices.tolist(), threads) for pair in pairs]


def _blur_thumbnails(thumbnails: np.ndarray, sigma: float) -> np.ndarray:
    """Apply a Gaussian filter to all (n, side, side) `thumbnails` at once, as a matrix on each axis."""
    matrix = cv2.GaussianBlur(np.eye(THUMBNAIL_SIDE, dtype=np.float32), (1, 0), sigma)
    return matrix @ thumbnails @ matrix.T


def _sample_oriented_descriptors(thumbnails: np.ndarray) -> np.ndarray:
    """Return the (n, 8, DESCRIPTOR_SIDE**2) descriptors of each flip and quarter turn of `thumbnails`."""
    positions = _make_sampling_grid(1, 0, 0, 0)[0, :, :1]
    interpolation = (1 - np.abs(positions - np.arange(THUMBNAIL_SIDE, dtype=np.float32))).clip(0)
    samples = interpolation @ thumbnails @ interpolation.T
    samples = _normalise_descriptors(samples).reshape(samples.shape)
    oriented = [np.rot90(flip, count, (1, 2)) for flip in (samples, samples[:, ::-1]) for count in range(4)]
    return np.stack(oriented, axis=1).reshape(len(samples), len(oriented), -1)


def _make_sampling_grid(scale: float, degrees: float, dx: float, dy: float) -> np.ndarray:
    """Return the thumbnail coordinates of a descriptor's samples, as a map for `cv2.remap`."""
    axis = np.linspace(-0.5, 0.5, DESCRIPTOR_SIDE) * DESCRIPTOR_EXTENT * THUMBNAIL_SIDE * scale
    points = (axis + 1j * axis[:, None]) * np.exp(1j * math.radians(degrees)) + complex(dx, dy)
    return (np.dstack([points.real, points.imag]) + (THUMBNAIL_SIDE - 1) / 2).astype(np.float32)


def _sample_descriptors(thumbnail: np.ndarray, grids: np.ndarray) -> np.ndarray:
    samples = cv2.remap(
        thumbnail, grids[..., 0], grids[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT
    )
    return _normalise_descriptors(samples)


def _normalise_descriptors(samples: np.ndarray) -> np.ndarray:
    """Return a row of zero mean and unit norm for each grid of samples. A uniform grid gives zeros."""
    samples = samples.reshape(-1, DESCRIPTOR_SIDE**2)
    samples = samples - samples.mean(axis=1, keepdims=True)
    return samples / np.maximum(np.linalg.norm(samples, axis=1, keepdims=True), 1)
