"""The steps of post-optimisation that trees and ferns share.

An optimiser relaxes a view's thresholds, and collects the windows that it then accepts. For each fold it
boosts further weak classifiers, searches split thresholds, and refits leaf values by logistic regression.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np

from haarcli.datasets import LabelledImage
from haarcli.model import COLOUR_IMAGES, Size, View
from haarcli.progress import ReportProgress
from haarcli.scan import REJECTED
from haarcli.training.backends.base import FeatureBackend
from haarcli.training.backends.boosting import Booster
from haarcli.training.config.base import BoostingConfig
from haarcli.training.data.backgrounds import BackgroundSampler
from haarcli.training.data.dataset import BackgroundImage, PositiveCrop, TrainingSet
from haarcli.training.data.mining import map_in_batches
from haarcli.training.data.positives import PositiveSampler
from haarcli.training.postopt.dataset import PostoptDataset, jitter_camera_image
from haarcli.training.postopt.logistic import LeafOperator, fit_leaf_changes, fit_score_scale
from haarcli.training.postopt.window_sample import (
    NO_OBJECT,
    WindowSample,
    select_balanced_windows,
    select_boosting_rows,
)

SCANNED_WINDOW_COUNT = 15_000  # collected from images
RENDERED_WINDOW_COUNT = 6000  # rendered from positive crops
FINE_TUNING_BACKGROUND_DIVISOR = 3  # one scanned image in this many is a background, if there are any
MIN_CLASS_SIZE = 30  # clear positives or negatives, for a fit
SEARCH_HIT_RATE = 0.95  # of windows, in the threshold search; an object has many
OBJECT_ID_STRIDE = 2**20  # above the number of scans


@dataclass(frozen=True)
class OptimiserOptions:
    refit: bool  # without it, only split thresholds move
    mirror: bool | None
    threads: int
    report: ReportProgress


class SoftTargetFit(NamedTuple):
    """The hyperparameters of `ViewOptimiser.fit_soft_targets`."""

    boosting: BoostingConfig
    round_count: int
    l2_regularization: float
    step_size: float = 1.0  # factor on the refitted changes of leaf values
    min_negative_count: int = MIN_CLASS_SIZE


class OptimiserTraits[ViewType: View](ABC):
    """What the preparation of a task must know of a type of view."""

    fine_tunes_with_backgrounds: ClassVar[bool]  # else backgrounds select suppression

    @staticmethod
    @abstractmethod
    def get_group_key(view: ViewType) -> Hashable:
        """Views with equal keys are tuned together."""

    @staticmethod
    def get_sample_size(view: ViewType) -> Size | None:
        """Return the size that the samples of a .vec file must have, if any."""
        return None

    @staticmethod
    def extend_size_range(view: ViewType, boxes: np.ndarray) -> ViewType:
        """Return a view that also searches the sizes of the (n, 5) `boxes`."""
        return view

    @staticmethod
    def should_retrain(views: Sequence[ViewType], dataset: PostoptDataset) -> bool:
        """Whether fine-tuning on `dataset` replaces the ferns of the refiner that `views` share."""
        return False

    @staticmethod
    def prefers_labelled_boxes(
        view: ViewType, images: Sequence[LabelledImage], box_deltas: np.ndarray
    ) -> bool:
        """Whether the view was trained on the labels' box convention, although it reports another."""
        return False


class ViewOptimiser[ViewType: View, CascadeType](OptimiserTraits[ViewType]):
    """`fine_tune` and `suppress_false_positives` yield candidates in the order to try them.

    A candidate has one view for each of `masks`, fitted without the images in that mask.
    """

    min_orientation_count: ClassVar[int] = 1  # in which labelled images are scanned
    scan_budget: ClassVar[float] = math.inf  # windows scanned in one image
    inverse_temperature: ClassVar[float] = 0.0  # on the scores by which scanned windows are sampled

    backend: FeatureBackend[ViewType, CascadeType]
    relaxed_view: ViewType
    sample: WindowSample

    def __init__(
        self,
        view: ViewType,
        backend: FeatureBackend[ViewType, CascadeType],
        data: TrainingSet,
        crops: Sequence[PositiveCrop],
        dataset: PostoptDataset,
        options: OptimiserOptions,
    ) -> None:
        self.view, self.backend, self.data, self.crops = view, backend, data, crops
        self.dataset, self.options, self.report = dataset, options, options.report

    @classmethod
    @abstractmethod
    def create_optimisers(
        cls, views: Sequence[ViewType], dataset: PostoptDataset, options: OptimiserOptions
    ) -> dict[int, Self]:
        """Return an optimiser for each of the `views` that `dataset` can tune, by index."""

    @abstractmethod
    def fine_tune(self, masks: Sequence[np.ndarray]) -> Iterator[list[ViewType]]: ...

    @abstractmethod
    def suppress_false_positives(self, masks: Sequence[np.ndarray]) -> Iterator[list[ViewType]]: ...

    @abstractmethod
    def jitter_labelled_image(self, image: BackgroundImage, rng: np.random.Generator) -> BackgroundImage: ...

    @abstractmethod
    def append_weak_classifiers(
        self, cascade: CascadeType, booster: Booster, scores: np.ndarray
    ) -> tuple[CascadeType, np.ndarray]:
        """Return `cascade` with the booster's weak classifiers, and the sample's new `scores`."""

    @abstractmethod
    def search_thresholds(
        self, cascade: CascadeType, scores: np.ndarray, rows: np.ndarray, positive_count: int
    ) -> tuple[CascadeType, np.ndarray]:
        """Run Figure 7 on the sample's `rows`. Return the new cascade and the sample's new `scores`."""

    @abstractmethod
    def compute_leaf_operator(self, cascade: CascadeType) -> LeafOperator:
        """Return the leaves that the sample reaches, among those that may change."""

    @abstractmethod
    def add_leaf_changes(
        self, cascade: CascadeType, changes: np.ndarray, positive_leaves: np.ndarray, rng: np.random.Generator
    ) -> CascadeType: ...

    def get_boosting_windows(self, rows: np.ndarray) -> np.ndarray:
        return self.sample.windows[rows]

    def adjust_scores(self, boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Add what a scan adds to the `scores` of windows with these `boxes`."""
        return scores

    @property
    def positives(self) -> PositiveSampler:
        window_sampler = self.backend.create_window_sampler(self.view)
        return PositiveSampler(self.crops, self.backend.config, window_sampler, self.options.threads)

    def scan_images(
        self,
        view: ViewType,
        order: list[int],
        windows_per_image: int,
        max_count: int,
        *,
        favours_scores: bool = True,
    ) -> WindowSample:
        """Collect accepted windows from jittered images, in `order`, until there are `max_count`."""
        window_sampler = self.backend.create_window_sampler(view)

        def scan_image(position: int) -> WindowSample | None:
            rng, index = np.random.default_rng([self.dataset.seed, position]), order[position]
            if (image := self._load_jittered_image(index, rng)) is None:
                return None
            columns: list[np.ndarray] = []

            def select_windows(boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
                scores = self.adjust_scores(boxes, scores)
                logits = self.inverse_temperature * favours_scores * scores
                rows, deltas, objects = select_balanced_windows(boxes, logits, image, windows_per_image, rng)
                object_ids = np.where(objects < 0, NO_OBJECT, objects * OBJECT_ID_STRIDE + position)
                columns.extend([deltas, scores[rows], np.full(len(rows), index), object_ids])
                return rows

            sampled = window_sampler.sample_windows(
                image.pixels, image.downscale, self.scan_budget, rng, select_windows
            )
            return WindowSample(sampled.windows, *columns) if columns else None

        parts = [WindowSample.create_empty_sample(window_sampler.window_shape)]
        for end, batch in map_in_batches(scan_image, range(len(order)), self.options.threads):
            parts += batch
            self.report(f"scanned {end} of {len(order)} images")
            if sum(len(part.scores) for part in parts) >= max_count:
                break
        return WindowSample.concatenate_samples(parts)

    def _load_jittered_image(self, index: int, rng: np.random.Generator) -> BackgroundImage | None:
        if index < self.data.labelled_count:
            config = self.backend.config
            config = config.override_fields(
                paste_probability=0.0, min_labelled_orientation_count=self.min_orientation_count
            )
            image = BackgroundSampler(self.data, [index], [], config).sample_image(0, rng)
            return image and self.jitter_labelled_image(image, rng)
        image, may_add_colour = self.data.load_background(index), self.view.image_type == COLOUR_IMAGES
        return image and image._replace(
            pixels=jitter_camera_image(image.pixels, rng, may_add_colour=may_add_colour)
        )

    def render_positives(self, count: float, rng: np.random.Generator, jitter: float = 1.0) -> WindowSample:
        """Render about `count` windows of the objects, rotated as whole images cannot be. Scores are left 0.

        Each fold's are rendered separately, and attributed to one of its images.
        """
        image_indices, positives, parts = (
            np.array([crop.image_index for crop in self.crops]),
            self.positives,
            [],
        )
        fold_indices = self.dataset.fold_indices[image_indices]
        for fold_index in np.unique(fold_indices):
            rows = np.flatnonzero(fold_indices == fold_index)
            size = math.ceil(count * len(rows) / len(image_indices))
            windows, deltas = positives.select_crops(rows).sample_windows(size, rng, jitter=jitter)
            parts.append(
                WindowSample(
                    windows,
                    deltas,
                    np.zeros(size),
                    np.full(size, image_indices[rows[0]]),
                    np.full(size, NO_OBJECT),
                )
            )
        return WindowSample.concatenate_samples(parts)

    def rescore_sample(self, sample: WindowSample, offset: float = 0.0) -> WindowSample:
        """Score `sample` with the relaxed view, and drop what that rejects."""
        scores = self.backend.score_windows(self.relaxed_view, sample.windows) + offset
        return sample._replace(scores=scores).select_rows(scores > REJECTED)

    def fit_soft_targets(
        self,
        cascade: CascadeType,
        scores: np.ndarray,
        targets: np.ndarray,
        mask: np.ndarray,
        fit: SoftTargetFit,
        rng: np.random.Generator,
    ) -> CascadeType | None:
        """Change `cascade`, which gives the sample these `scores`, so that they predict `targets` in `mask`.

        Return None if there are too few clear positives or negatives.
        """
        self.report("fitting")
        rows, positive_count = select_boosting_rows(targets, mask, rng)
        if positive_count < MIN_CLASS_SIZE or len(rows) - positive_count < fit.min_negative_count:
            return None
        slope, offset = fit_score_scale(scores, targets, mask)
        if self.options.refit:
            initial_scores = fit.boosting.carry_factor * (slope * scores + offset)[rows]
            booster = self.backend.create_booster(
                self.get_boosting_windows(rows), positive_count, initial_scores, fit.boosting, rng
            )
            while len(booster) < fit.round_count and booster.run_round():
                pass
            if len(booster):
                cascade, scores = self.append_weak_classifiers(cascade, booster, scores)
        cascade, scores = self.search_thresholds(cascade, scores, rows, positive_count)
        if not self.options.refit:
            return cascade
        leaves = self.compute_leaf_operator(cascade)
        changes = fit_leaf_changes(leaves, slope * scores + offset, targets, mask, fit.l2_regularization)
        return self.add_leaf_changes(
            cascade, fit.step_size * changes / slope, leaves.leaf_indices[rows[:positive_count]], rng
        )
