"""Deciding from held-out objects which flips and transpositions preserve a class."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from haarcli.datasets import LabelledImage
from haarcli.model import FernCascade, View
from haarcli.scan import score_channel_windows
from haarcli.training.config.base import (
    HORIZONTAL_FLIP,
    MIRRORED_ORIENTATION_COUNT,
    ORIENTATION_COUNT,
    TRANSPOSE,
    VERTICAL_FLIP,
)
from haarcli.training.data.images import get_boxes, reorient_labelled_image
from haarcli.training.data.positives import PositiveSampler
from haarcli.training.validation.folds import sample_stratified
from haarcli.training.validation.matching import Metrics, compute_metrics, get_score_threshold, match_classes

WINDOW_COUNT = 600  # for each orientation; the mean score is then stable
# An orientation is used if positives keep this fraction of their mean margin over negatives in it. Mirroring
# rarely hurts, so it needs least.
MIN_MARGIN_FRACTIONS = {HORIZONTAL_FLIP: 0.55, VERTICAL_FLIP: 0.72, TRANSPOSE: 0.68}
# For a whole model: the fraction of the average precision that must remain. A wrong vertical flip loses ten
# times what a right one gains.
MIN_FLIPPED_FRACTION = 0.93
MIN_MIRRORED_FRACTION = 0.7
MIN_FALSE_PER_OBJECT = 0.1  # further false positives in mirrored images, from which mirroring hurts
FALSE_POSITIVE_MARGIN = 1.5  # score below the threshold, from which they are counted
MAX_IMAGE_COUNT = 32
MIN_FLIPPED_OBJECT_COUNT = 30  # fewer cannot show that a vertical flip is harmless
MAX_UNDIRECTED_ANGLE_RANGE = 200.0  # degrees; labels with a wider range tell an object's top from its bottom


def select_orientation_count(
    cascade: FernCascade, positives: PositiveSampler, negatives: np.ndarray, seed: int
) -> int:
    """Return in how many orientations `cascade`, which was trained on the first, accepts `positives`."""
    cascade = replace(cascade, stage_thresholds=np.full(cascade.stage_count, np.iinfo(np.int16).min))
    negative_score = float(score_channel_windows(cascade, negatives).mean())

    def measure_margin(orientation: int) -> float:
        windows = positives.sample_windows(
            WINDOW_COUNT, np.random.default_rng(seed), orientation=orientation
        ).windows
        return float(score_channel_windows(cascade, windows).mean()) - negative_score

    margin = measure_margin(0)
    # The first bit that fails is also the number of orientations before it.
    failing_bits = (
        bit for bit, fraction in MIN_MARGIN_FRACTIONS.items() if measure_margin(bit) < fraction * margin
    )
    return next(failing_bits, ORIENTATION_COUNT)


def validate_orientations(views: Sequence[View], images: Sequence[LabelledImage], threads: int) -> int:
    """Return in how many orientations the `views` of a model detect the objects in `images`."""
    images = [image for image in images if image.labels]
    images = [images[index] for index in sample_stratified(images, MAX_IMAGE_COUNT, 0)]
    angles = np.concatenate([get_boxes(image)[:, 4] for image in images])
    may_flip = len(angles) >= MIN_FLIPPED_OBJECT_COUNT and np.ptp(angles) <= MAX_UNDIRECTED_ANGLE_RANGE

    def measure_metrics(orientation: int) -> Metrics:
        reoriented = [reorient_labelled_image(image, orientation) for image in images]
        results = [result for results in match_classes(views, reoriented, threads) for result in results]
        return compute_metrics(results, get_score_threshold(views) - FALSE_POSITIVE_MARGIN)

    original, mirrored = measure_metrics(0), measure_metrics(HORIZONTAL_FLIP)
    if mirrored.average_precision < MIN_MIRRORED_FRACTION * original.average_precision:
        # Objects that merely face one way are missed. Mirroring hurts only if it also creates false objects.
        excess_count = mirrored.false_box_count - original.false_box_count
        return 1 if excess_count >= MIN_FALSE_PER_OBJECT * len(angles) else MIRRORED_ORIENTATION_COUNT
    for bit in (VERTICAL_FLIP, TRANSPOSE):
        is_allowed = may_flip and original.average_precision > 0 and not (bit == TRANSPOSE and angles.any())
        min_precision = MIN_FLIPPED_FRACTION * original.average_precision
        if not is_allowed or measure_metrics(bit).average_precision < min_precision:
            return bit  # the number of orientations before it
    return ORIENTATION_COUNT


def cross_validate_orientations(
    views_by_fold: Sequence[Sequence[View]], images_by_fold: Sequence[Sequence[LabelledImage]], threads: int
) -> int:
    """Return the first fold's orientation count. Beyond mirroring, every other fold must confirm it."""
    counts = (
        validate_orientations(views, images, threads)
        for views, images in zip(views_by_fold, images_by_fold, strict=True)
    )
    count = next(counts, MIRRORED_ORIENTATION_COUNT)
    if count <= MIRRORED_ORIENTATION_COUNT:
        return count
    return max(min([count, *counts]), MIRRORED_ORIENTATION_COUNT)
