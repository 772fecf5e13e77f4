"""The images on which one class is post-optimised, and their folds."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import cv2
import numpy as np

from haarcli.datasets import NO_BOXES, LabelledImage
from haarcli.errors import HaarError
from haarcli.parallel import parallel_map
from haarcli.scan import is_grey
from haarcli.training.config.base import AugmentationConfig
from haarcli.training.data.augmentation import apply_photometric_jitter
from haarcli.training.data.images import add_lazy_transform
from haarcli.training.postopt.results import HeldOutImages
from haarcli.training.validation.folds import make_group_folds

MIN_OBJECT_COUNT = 10  # fewer cannot show whether a change is better
FOLD_COUNT = 3
LARGE_OBJECT_COUNT = 2500  # from which LARGE_FOLD_COUNT applies
LARGE_FOLD_COUNT = 5
ENOUGH_HELD_OUT_COUNT = 600  # objects, after which no further fold is used
PROBED_BACKGROUND_COUNT = 100
MIN_DISTINCT_IMAGE_COUNT = 60  # among those, for the backgrounds to represent images in general
MAX_THUMBNAIL_CORRELATION = 0.9  # of 16x16 thumbnails, above which two images are near-duplicates
MAX_VALIDATION_BACKGROUND_COUNT = 80  # in a fold
JITTERED_BACKGROUND_COUNT = 60  # over all folds, where no background is held out

# How a fixed camera's image changes over time.
MAX_CAMERA_SHIFT = 8  # pixels
MAX_CAMERA_LOG_ZOOM = 0.05
MAX_CAMERA_ROTATION = 2  # degrees, in half of the images
CAMERA_AUGMENTATION = AugmentationConfig(
    lighting_strength=0.75, grey_probability=0.0, noise_probability=0.7, max_noise_std=8.0
)

log = logging.getLogger(__name__)


class UnsuitableData(Exception):
    """The data cannot tune a class. The message completes a sentence that starts with the class."""


@dataclass(frozen=True)
class PostoptDataset:
    """An index or a mask over the images counts `labelled_images` first, then `backgrounds`."""

    labelled_images: list[LabelledImage]  # whole images, or one small image round each object
    backgrounds: list[LabelledImage]
    folds: list[np.ndarray]  # masks of the images that each holds out
    seed: int
    has_varied_backgrounds: bool = True  # else none is held out
    is_realigned: bool = False  # whether the labels were moved to the model's box convention
    has_crops: bool = False
    held_out_images: HeldOutImages = HeldOutImages.UNKNOWN
    pool_mask: np.ndarray | None = None  # of the `labelled_images` that folds may hold out; None is all
    includes_training_set: bool = False  # whether these images include all that the model was fitted on

    @property
    def object_count(self) -> int:
        return sum(len(image.labels) for image in self.labelled_images)

    @property
    def fold_indices(self) -> np.ndarray:
        """For each image. Those that are never held out have the index after the last fold's."""
        return np.array([*self.folds, np.ones_like(self.folds[0])]).argmax(axis=0)

    @property
    def pool_images(self) -> list[LabelledImage]:
        """The labelled images on which the original model can be measured, unless it has seen them all."""
        images = self.labelled_images
        return images if self.pool_mask is None else list(compress(images, self.pool_mask))

    def limit_folds(self, object_count: int) -> PostoptDataset:
        """Keep the first folds that hold out `object_count` objects together."""
        counts = [
            sum(len(image.labels) for image in self.get_validation_labelled_images(index))
            for index in range(len(self.folds))
        ]
        return replace(self, folds=self.folds[: np.cumsum(counts).searchsorted(object_count) + 1])

    def plan_scan_order(self, count: int, background_count: int) -> list[int]:
        """Return `count` image indices, with `background_count` of any backgrounds evenly among them."""
        rng, labelled_count = np.random.default_rng(self.seed), len(self.labelled_images)
        background_count *= bool(self.backgrounds)
        labelled = np.resize(rng.permutation(labelled_count), count - background_count)
        backgrounds = labelled_count + np.resize(rng.permutation(len(self.backgrounds)), background_count)
        positions = np.concatenate([np.linspace(0, 1, len(indices)) for indices in (labelled, backgrounds)])
        return np.append(labelled, backgrounds)[positions.argsort(kind="stable")].tolist()

    def get_validation_labelled_images(self, fold_index: int) -> list[LabelledImage]:
        return [
            image
            for image, is_held_out in zip(self.labelled_images, self.folds[fold_index], strict=False)
            if is_held_out
        ]

    def sample_validation_backgrounds(self, fold_index: int) -> list[LabelledImage]:
        """Return held-out backgrounds, or jittered copies if all backgrounds are fitted."""
        if self.has_varied_backgrounds or not self.backgrounds:
            indices = np.flatnonzero(self.folds[fold_index][len(self.labelled_images) :])
            sample = np.random.default_rng(self.seed).permutation(indices)[:MAX_VALIDATION_BACKGROUND_COUNT]
            return [self.backgrounds[index] for index in sample]

        def create_jittered_background(number: int) -> LabelledImage:
            index = (
                number * max(len(self.backgrounds), JITTERED_BACKGROUND_COUNT) // JITTERED_BACKGROUND_COUNT
            )
            return add_lazy_transform(
                self.backgrounds[index % len(self.backgrounds)],
                lambda pixels: jitter_camera_image(pixels, np.random.default_rng((self.seed, number, 1))),
            )

        fold_count = len(self.folds)
        return [
            create_jittered_background(row * fold_count + fold_index)
            for row in range(JITTERED_BACKGROUND_COUNT // fold_count)
        ]


def make_folds(
    labelled_images: list[LabelledImage],
    groups: np.ndarray,
    background_count: int,
    holds_out_backgrounds: bool,
    seed: int,
    pool_mask: np.ndarray,
) -> list[np.ndarray]:
    """Return masks over `labelled_images`, then the backgrounds. Only `pool_mask` is held out."""
    counts = np.array([len(image.labels) for image in labelled_images])
    counts, indices = counts[pool_mask], np.full(len(counts), -1)
    max_fold_count = FOLD_COUNT if counts.sum() < LARGE_OBJECT_COUNT else LARGE_FOLD_COUNT
    indices[pool_mask] = make_group_folds(groups[pool_mask], counts, max_fold_count, seed)
    fold_count = int(indices.max()) + 1
    needed_count = np.bincount(indices[pool_mask], counts).cumsum().searchsorted(ENOUGH_HELD_OUT_COUNT) + 1
    background_indices = np.random.default_rng(seed).permutation(background_count) % max_fold_count
    indices = np.append(
        indices, background_indices if holds_out_backgrounds else np.full(background_count, -1)
    )
    return [indices == index for index in range(min(fold_count, int(needed_count)))]


def probe_backgrounds(
    backgrounds: Sequence[LabelledImage], seed: int, threads: int
) -> tuple[list[LabelledImage], bool]:
    """Decode a sample of `backgrounds`.

    Return those not found unreadable, and whether they are varied.
    """

    def load_thumbnail(index: int) -> np.ndarray | None:
        try:
            return cv2.resize(backgrounds[index].load(), (16, 16), interpolation=cv2.INTER_AREA).ravel()
        except HaarError as error:
            log.warning("Skipping a background: %s", error)
            return None

    indices = np.random.default_rng(seed).permutation(len(backgrounds))[:PROBED_BACKGROUND_COUNT].tolist()
    loaded = dict(zip(indices, parallel_map(load_thumbnail, indices, threads), strict=True))
    thumbnails = [thumbnail for thumbnail in loaded.values() if thumbnail is not None]
    if backgrounds and not thumbnails:
        raise HaarError(f"{backgrounds[0].path}: no background can be read")
    readable = [
        replace(image, boxes=NO_BOXES)
        for index, image in enumerate(backgrounds)
        if loaded.get(index, 0) is not None
    ]
    return readable, bool(thumbnails) and _count_distinct_images(
        np.array(thumbnails, float)
    ) >= MIN_DISTINCT_IMAGE_COUNT


def _count_distinct_images(thumbnails: np.ndarray) -> int:
    """Count the rows that resemble none before them."""
    thumbnails = thumbnails - thumbnails.mean(axis=1, keepdims=True)
    thumbnails /= np.linalg.norm(thumbnails, axis=1, keepdims=True) + 1e-9
    return int((np.tril(thumbnails @ thumbnails.T, -1).max(axis=1) < MAX_THUMBNAIL_CORRELATION).sum())


def jitter_camera_image(
    pixels: np.ndarray, rng: np.random.Generator, *, may_add_colour: bool = False
) -> np.ndarray:
    """Return the image with geometric jitter, photometric jitter and noise."""
    height, width = pixels.shape[:2]
    angle, log_zoom = rng.uniform(-1, 1, 2) * np.array(
        [MAX_CAMERA_ROTATION * rng.integers(2), MAX_CAMERA_LOG_ZOOM]
    )
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), angle, math.exp(log_zoom))
    matrix[:, 2] = matrix[:, 2] + rng.uniform(-MAX_CAMERA_SHIFT, MAX_CAMERA_SHIFT, 2)
    moved = cv2.warpAffine(pixels, matrix, (width, height), borderMode=cv2.BORDER_REFLECT)
    config = replace(CAMERA_AUGMENTATION, grey_probability=float(is_grey(pixels) and not may_add_colour))
    return apply_photometric_jitter(moved[None], config, rng)[0]
