"""Computing and matching the image fingerprints of a `TrainingRecord`.

Stored models depend on the definition, which docs/formats.md specifies, so it never changes.
"""

import zlib
from collections.abc import Sequence

import numpy as np

from haarcli.datasets import LabelledImage
from haarcli.model import FINGERPRINT_WORDS
from haarcli.training.validation.similarity import read_thumbnails

FREQUENCY_COUNT = 8  # on each axis; the perceptual hash has a bit for each pair
MAX_HAMMING_DISTANCE = 6  # bits between the perceptual hashes of an image and a re-encoded or resized copy
MAX_BACKGROUND_COUNT = 128  # that one job decodes for their fingerprints
MATCH_BLOCK_SIZE = 256  # fingerprints; bounds the memory of the distance matrix


def compute_fingerprints(thumbnails: np.ndarray) -> np.ndarray:
    """Return a row of FINGERPRINT_WORDS for each of the square uint8 `thumbnails`."""
    side = thumbnails.shape[1]
    basis = np.cos(np.pi / side * np.outer(np.arange(FREQUENCY_COUNT), np.arange(side) + 0.5))
    coefficients = (basis @ thumbnails @ basis.T).reshape(len(thumbnails), FREQUENCY_COUNT**2)
    bits = coefficients > np.median(coefficients, axis=1, keepdims=True)
    fingerprints = np.empty((len(thumbnails), FINGERPRINT_WORDS), np.uint32)
    fingerprints[:, :2] = np.packbits(bits, axis=1, bitorder="little").view("<u4")
    fingerprints[:, 2] = [zlib.crc32(thumbnail.tobytes()) for thumbnail in thumbnails]
    return fingerprints


def compute_background_fingerprints(backgrounds: Sequence[LabelledImage], threads: int) -> np.ndarray:
    """Return the fingerprints of up to MAX_BACKGROUND_COUNT evenly spaced `backgrounds`."""
    if not backgrounds:
        return np.empty((0, FINGERPRINT_WORDS), np.uint32)
    sample = backgrounds[:: (len(backgrounds) - 1) // MAX_BACKGROUND_COUNT + 1]
    return compute_fingerprints(read_thumbnails(sample, threads))


def find_identical(fingerprints: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return a mask of the `fingerprints` whose checksum is among those of `references`."""
    return np.isin(fingerprints[:, 2], references[:, 2])


def find_similar(fingerprints: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return a mask of the `fingerprints` whose perceptual hash is near that of one of `references`."""
    hashes, reference_hashes = (
        np.ascontiguousarray(rows[:, :2]).view(np.uint64) for rows in (fingerprints, references)
    )
    is_similar = np.zeros(len(hashes), bool)
    for start in range(0, len(hashes), MATCH_BLOCK_SIZE):
        block = slice(start, start + MATCH_BLOCK_SIZE)
        distances = np.bitwise_count(hashes[block] ^ reference_hashes.T)
        is_similar[block] = (distances <= MAX_HAMMING_DISTANCE).any(axis=1)
    return is_similar
