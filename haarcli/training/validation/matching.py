"""Running views as detectors on held-out images."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from haarcli.datasets import LabelledImage
from haarcli.detection import Detections, Detector
from haarcli.evaluation import FALSE_POSITIVE, Curve, Matches, Rule, detect_labelled_images, match
from haarcli.media import convert_to_gray
from haarcli.model import View
from haarcli.training.data.images import has_background

IOU_RULE = Rule("iou", 0.5)
MAX_EXTRA_BOX_COUNT = 100  # in an image, beyond BOXES_PER_OBJECT for each object, as COCO limits them
BOXES_PER_OBJECT = 3


class ImageResult(NamedTuple):
    """The detections in one image, at every score."""

    image: LabelledImage
    matches: Matches
    window_counts: np.ndarray  # merged into each detection
    background_pixel_count: int  # 0 if the image is ignored outside its objects

    def offset_scores(self, offset: float) -> ImageResult:
        return self._replace(matches=replace(self.matches, scores=self.matches.scores + offset))


class Metrics(NamedTuple):
    """Totals over images, at a threshold. Only `average_precision` covers every score."""

    average_precision: float
    f1: float
    object_count: int
    hit_count: int
    false_box_count: int
    false_window_count: int
    background_count: int  # images in which false positives are counted
    background_pixel_count: int

    @property
    def recall(self) -> float | None:
        return self.hit_count / self.object_count if self.object_count else None

    @property
    def false_per_image(self) -> float | None:
        return self.false_box_count / self.background_count if self.background_count else None


def match_images(
    views: Sequence[View],
    images: Sequence[LabelledImage],
    threads: int,
    rule: Rule = IOU_RULE,
    *,
    as_grey: bool = False,
    limits_boxes: bool = True,
) -> list[ImageResult]:
    """Detect in `images` at every score, and match the boxes. Skips unreadable images without objects."""
    transform = convert_to_gray if as_grey else None
    outputs = detect_labelled_images(
        Detector(list(views)), images, threads, transform=transform, skip_unreadable=True
    )
    return [
        _match_image(image, found, pixel_count, rule, limits_boxes)
        for image, found, pixel_count, _ in outputs
    ]


def match_classes(
    views: Sequence[View], images: Sequence[LabelledImage], threads: int
) -> list[list[ImageResult]]:
    """As `match_images`, with one detection for all `views`. Return the results for each label."""
    outputs = detect_labelled_images(Detector(list(views)), images, threads, skip_unreadable=True)
    return [
        [
            _match_image(image.only(label), found[found.labels == label], pixel_count, IOU_RULE, True)
            for image, found, pixel_count, _ in outputs
        ]
        for label in dict.fromkeys(view.label for view in views)
    ]


def _match_image(
    image: LabelledImage, detections: Detections, pixel_count: int, rule: Rule, limits_boxes: bool
) -> ImageResult:
    assert image.boxes is not None
    if limits_boxes:
        detections = detections[: MAX_EXTRA_BOX_COUNT + BOXES_PER_OBJECT * len(image.boxes)]
    matches = match(image.boxes, detections, rule, image.ignored)
    return ImageResult(image, matches, detections.neighbors, pixel_count * has_background(image))


def get_score_threshold(views: Sequence[View]) -> float:
    """Return the views' default threshold, or -inf if they report every box."""
    thresholds = (view.scan_params.min_score for view in views)
    return max((threshold for threshold in thresholds if threshold is not None), default=-math.inf)


def compute_average_precision(results: Sequence[ImageResult]) -> float:
    return Curve.of(result.matches for result in results).average_precision()


def compute_metrics(results: Sequence[ImageResult], threshold: float) -> Metrics:
    curve = Curve.of(result.matches.filter_by_score(threshold) for result in results)
    false_window_count = sum(
        int(window_counts[(matches.matched == FALSE_POSITIVE) & (matches.scores >= threshold)].sum())
        for _, matches, window_counts, _ in results
    )
    pixel_counts = [result.background_pixel_count for result in results if result.background_pixel_count]
    return Metrics(
        compute_average_precision(results),
        float(curve.f1[-1]),
        curve.objects,
        int(curve.hits[-1]),
        int(curve.false[-1]),
        false_window_count,
        len(pixel_counts),
        sum(pixel_counts),
    )


def collect_hit_scores(results: Sequence[ImageResult]) -> np.ndarray:
    return np.concatenate([[], *(matches.scores[matches.matched >= 0] for _, matches, *_ in results)])


def collect_false_scores(results: Sequence[ImageResult]) -> np.ndarray:
    return np.concatenate(
        [[], *(matches.scores[matches.matched == FALSE_POSITIVE] for _, matches, *_ in results)]
    )
