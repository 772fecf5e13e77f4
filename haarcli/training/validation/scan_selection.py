"""Selecting the cheapest proposal stage that loses no accuracy on held-out images.

Settings are compared object by object, which cancels most of the noise in their average precisions.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from haarcli.datasets import LabelledImage
from haarcli.evaluation import Curve
from haarcli.model import RefinedView, Refiner
from haarcli.training.config.proposers import SCAN_DENSITIES, TRAINING_DENSITY, ScanDensity
from haarcli.training.data.images import get_image_size
from haarcli.training.validation.matching import ImageResult, match_classes

MAX_IMAGE_COUNT = 100  # in a fold
MIN_IMAGE_COUNT = 8
MAX_PIXEL_COUNT = 20_000_000  # in a fold's images together, unless that leaves fewer than MIN_IMAGE_COUNT
MIN_OBJECT_COUNT = 20  # fewer cannot show that a setting is harmless
MAX_LOSS = 0.005  # of mean average precision
STANDARD_ERROR_COUNT = 2.0  # by which a coarse scan's loss must exceed MAX_LOSS to count
# The candidates for `min_proposal_score`. Few false proposals exceed the last, so a higher one would save
# little time, and lose objects in images that are unlike the held-out ones.
PROPOSAL_SCORES = tuple(np.arange(-5, 2.5, 0.5).tolist())
SCORE_MARGIN = 8.0  # over the square root of the object count; subtracted from the best candidate


class ProposalSettings(NamedTuple):
    density: ScanDensity = TRAINING_DENSITY
    min_score: float = -math.inf

    def configure_refiner(self, refiner: Refiner) -> Refiner:
        """Return `refiner` with these settings. Its `min_proposal_score` is never lowered."""
        params = refiner.proposers[0].scan_params
        # A proposal's score sums the weights of its windows, so fewer windows must weigh more.
        offset = self.density.score_offset - ScanDensity(params.step or 0, params.scale_factor).score_offset
        proposers = tuple(
            view.replace_scan_params(**self.density._asdict()).offset_scores(offset)
            for view in refiner.proposers
        )
        min_score = max(refiner.min_proposal_score, self.min_score)
        return replace(refiner, proposers=proposers, min_proposal_score=min_score)

    def configure_views(self, views: Sequence[RefinedView]) -> list[RefinedView]:
        refiner = self.configure_refiner(views[0].refiner)
        return [replace(view, refiner=refiner) for view in views]


class ObjectPrecisions(NamedTuple):
    """`weights @ values` is the mean average precision."""

    values: np.ndarray  # for each object: the interpolated precision at its detection, or 0 if it is missed
    weights: np.ndarray  # they sum to 1, and every class has the same total


def compute_object_precisions(results_by_class: Sequence[Sequence[ImageResult]]) -> ObjectPrecisions:
    by_class = []
    for results in results_by_class:
        curve = Curve.of(result.matches for result in results)
        envelope, by_image = curve.precision_envelope, []
        for _, matches, *_ in results:
            values, is_hit = np.zeros(len(matches.objects)), matches.matched >= 0
            points = np.searchsorted(-curve.thresholds, -matches.scores[is_hit])
            values[matches.matched[is_hit]] = envelope[points]
            by_image.append(values)
        by_class.append(np.concatenate([[], *by_image]))
    counts = np.array([len(values) for values in by_class])
    return ObjectPrecisions(np.concatenate(by_class), 1 / counts.repeat(counts) / np.count_nonzero(counts))


def validate_proposal_settings(
    views_by_fold: Sequence[Sequence[RefinedView]],
    images_by_fold: Sequence[Sequence[LabelledImage]],
    threads: int,
    *,
    selects_density: bool = True,
) -> ProposalSettings:
    """Return the settings for a model like those of `views_by_fold`, from each fold's held-out images."""
    samples = [_sample_images(images) for images in images_by_fold]
    if sum(len(image.labels) for images in samples for image in images) < MIN_OBJECT_COUNT:
        return ProposalSettings(SCAN_DENSITIES[-1])

    @cache
    def measure_precisions(settings: ProposalSettings) -> ObjectPrecisions:
        by_fold = [
            match_classes(settings.configure_views(views), images, threads)
            for views, images in zip(views_by_fold, samples, strict=True)
        ]
        return compute_object_precisions(
            [[result for results in parts for result in results] for parts in zip(*by_fold, strict=True)]
        )

    density = TRAINING_DENSITY
    if selects_density:
        density = select_density(lambda density: measure_precisions(ProposalSettings(density)))
    min_score = select_min_score(lambda score: measure_precisions(ProposalSettings(density, score)))
    return ProposalSettings(density, min_score)


def select_density(measure_precisions: Callable[[ScanDensity], ObjectPrecisions]) -> ScanDensity:
    """Return the coarsest of SCAN_DENSITIES that is not significantly less accurate than the finest.

    On average a coarse scan is as accurate, but it changes single objects' precisions in both directions.
    """
    reference, weights = measure_precisions(SCAN_DENSITIES[-1])

    def is_accurate(density: ScanDensity) -> bool:
        losses = reference - measure_precisions(density).values
        standard_error = np.linalg.norm(weights * (losses - weights @ losses))
        return bool(weights @ losses <= MAX_LOSS + STANDARD_ERROR_COUNT * standard_error)

    return next(filter(is_accurate, SCAN_DENSITIES))


def select_min_score(measure_precisions: Callable[[float], ObjectPrecisions]) -> float:
    """Return a `min_proposal_score` that is safely below the lowest one that loses objects.

    Gains do not offset losses here, so that a chance gain cannot hide a lost object.
    """
    reference, weights = measure_precisions(-math.inf)
    if np.count_nonzero(reference) < MIN_OBJECT_COUNT / 2:
        return -math.inf

    def loses_objects(min_score: float) -> bool:
        return bool(weights @ (reference - measure_precisions(min_score).values).clip(0) > MAX_LOSS)

    index = bisect_left(PROPOSAL_SCORES, True, key=loses_objects)
    margin = SCORE_MARGIN / math.sqrt(len(reference))
    return round(PROPOSAL_SCORES[index - 1] - margin, 3) if index else -math.inf


def _sample_images(images: Sequence[LabelledImage]) -> list[LabelledImage]:
    """Return a random sample of the `images` with objects, within the limits on images and pixels."""
    images = [image for image in images if image.labels]
    images = [images[index] for index in np.random.default_rng(0).permutation(len(images))[:MAX_IMAGE_COUNT]]
    pixel_counts = np.cumsum([math.prod(get_image_size(image)) for image in images])
    return images[: max(int(np.sum(pixel_counts <= MAX_PIXEL_COUNT)), MIN_IMAGE_COUNT)]
