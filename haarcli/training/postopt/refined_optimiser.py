"""Post-optimising the classes of a refiner together: its proposers, then its refinement stage."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from haarcli.errors import HaarError
from haarcli.evaluation import Rule
from haarcli.model import FernView, RefinedView, Refiner
from haarcli.training.config.base import HORIZONTAL_FLIP, ViewPlan
from haarcli.training.config.refinement import MAX_LEVEL_PIXELS, PATCH_DETAIL, RefinementConfig
from haarcli.training.data.dataset import TrainingSet
from haarcli.training.data.images import reorient_labelled_image, replace_surroundings
from haarcli.training.data.inputs import Background
from haarcli.training.postopt.dataset import PostoptDataset
from haarcli.training.postopt.fern_optimiser import FernOptimiser, create_view_config
from haarcli.training.postopt.optimiser import OptimiserOptions, OptimiserTraits
from haarcli.training.postopt.results import HeldOutImages
from haarcli.training.refinement.dataset import RefinementSet
from haarcli.training.refinement.ensembles import create_empty_ensembles
from haarcli.training.refinement.trainer import extend_refiner
from haarcli.training.validation.calibration import extend_size_prior
from haarcli.training.validation.folds import sample_stratified
from haarcli.training.validation.matching import compute_metrics, match_images
from haarcli.training.validation.orientations import validate_orientations

FULL_EFFORT_OBJECT_COUNT = 100  # fewer objects get fewer samples and ferns, so that they cannot undo training
# Tuning the proposers doubles the time, and gains nothing where they already find the objects.
MIN_PROPOSAL_RECALL = 0.7
RECALL_RULE = Rule("iou", 0.3)  # from which regression can correct a box
RECALL_IMAGE_COUNT = 32
PROPOSER_EFFORT = 0.4
SUPPRESSION_EFFORTS = (0.4, 0.1)  # in the order tried


class RefinedOptimiser(OptimiserTraits[RefinedView]):
    """The objects of `dataset` have the labels of `views`, which are upright and share a refiner."""

    fine_tunes_with_backgrounds = True

    def __init__(
        self, views: Sequence[RefinedView], dataset: PostoptDataset, options: OptimiserOptions
    ) -> None:
        if views[0].is_mirrored:
            labelled, backgrounds = (
                [reorient_labelled_image(image, HORIZONTAL_FLIP) for image in part]
                for part in (dataset.labelled_images, dataset.backgrounds)
            )
            dataset = replace(dataset, labelled_images=labelled, backgrounds=backgrounds)
        if dataset.has_crops:
            dataset = _vary_surroundings(dataset)
        self._views, self._refiner, self._dataset, self._options = views, views[0].refiner, dataset, options
        images, threads = dataset.labelled_images, options.threads
        self._objects = RefinementSet(
            images, {view.label: view.class_index for view in views}, RefinementConfig(dataset.seed), threads
        )
        self._boxes = np.concatenate([image.boxes for image in images if image.boxes is not None])
        self._masks = [*dataset.folds, np.zeros_like(dataset.folds[0])]
        if options.mirror is None:
            count = validate_orientations(
                [replace(view, is_mirrored=False) for view in views], dataset.pool_images, threads
            )
        else:
            count = 1 + options.mirror
        self._config = RefinementConfig(dataset.seed).replace_orientation_count(count)

    @staticmethod
    def get_group_key(view: RefinedView) -> Hashable:
        return view.refiner, view.angle, view.is_mirrored

    @staticmethod
    def should_retrain(views: Sequence[RefinedView], dataset: PostoptDataset) -> bool:
        """New ferns are more accurate than extended ones, which overfit the smaller set.

        They need every class and image that the old ferns were fitted on, and a comparison on other images.
        """
        return (
            len({view.class_index for view in views}) == views[0].refiner.classifier.output_count
            and dataset.includes_training_set
            and dataset.held_out_images != HeldOutImages.SEEN
        )

    def fine_tune(self) -> Iterator[list[list[RefinedView]]]:
        """Yield one candidate: the views as tuned for every fold, then on all data."""
        proposers = extend_proposer_sizes(self._views, self._boxes, self._objects.classes)
        proposers_by_mask = [list(proposers) for _ in self._masks]
        optimisers = {}
        if self._measure_proposal_recall() < MIN_PROPOSAL_RECALL:
            optimisers = FernOptimiser.create_optimisers(proposers, self._dataset, self._options)
        while optimisers:
            index, optimiser = optimisers.popitem()
            for row, view in zip(
                proposers_by_mask, next(optimiser.fine_tune(self._masks, PROPOSER_EFFORT)), strict=True
            ):
                row[index] = view
        (low, high), new_sizes = self._refiner.image_size_range, self._objects.measure_image_sizes()
        refiner = replace(self._refiner, image_size_range=(min(low, new_sizes[0]), max(high, new_sizes[1])))
        sizes = np.sqrt(self._boxes[:, 2] * self._boxes[:, 3])
        views = [
            extend_size_prior(view, class_sizes, 0)
            if len(class_sizes := sizes[self._objects.classes == view.class_index])
            else view
            for view in self._views
        ]
        if self.should_retrain(self._views, self._dataset):
            config = _limit_fern_counts(self._config, refiner)
            ensembles = create_empty_ensembles(refiner.classifier.output_count, refiner.regresses_angles)
            refiner = replace(refiner, **ensembles._asdict())
        else:
            config = self._config.scale_effort(min(1, len(self._boxes) / FULL_EFFORT_OBJECT_COUNT))
        yield self._extend_views(views, refiner, proposers_by_mask, config)

    def suppress_false_positives(self) -> Iterator[list[list[RefinedView]]]:
        """Yield candidates in which only the classifier changes."""
        for effort in SUPPRESSION_EFFORTS:
            config = replace(
                self._config.scale_effort(effort), regressor_fern_count=0, truncation_probability=0.0
            )
            config = replace(config, image_scene_count=self._config.image_scene_count)
            proposers = [self._refiner.proposers] * len(self._masks)
            yield self._extend_views(self._views, self._refiner, proposers, config)

    def _measure_proposal_recall(self) -> float:
        """Return the fraction of the objects that have a box of any class and score nearby."""
        images = [image for image in self._dataset.pool_images if image.labels]
        images = [
            images[index] for index in sample_stratified(images, RECALL_IMAGE_COUNT, self._dataset.seed)
        ]
        views = [replace(view, is_mirrored=False) for view in self._views]
        results = match_images(views, images, self._options.threads, RECALL_RULE, limits_boxes=False)
        return compute_metrics(results, -math.inf).recall or 0.0

    def _extend_views(
        self,
        views: Sequence[RefinedView],
        refiner: Refiner,
        proposers_by_mask: Sequence[Sequence[FernView]],
        config: RefinementConfig,
    ) -> list[list[RefinedView]]:
        dataset, options, all_objects = self._dataset, self._options, np.ones(len(self._boxes), bool)
        plans = [
            ViewPlan(
                create_view_config(view, dataset.seed).override_fields(max_level_pixels=MAX_LEVEL_PIXELS),
                all_objects,
            )
            for view in proposers_by_mask[0]
        ]
        backgrounds = [*map(Background, dataset.backgrounds)]
        data = TrainingSet(dataset.labelled_images, backgrounds, plans, options.threads, PATCH_DETAIL)
        candidate = []
        for mask, proposers in zip(self._masks, proposers_by_mask, strict=True):
            tuned = extend_refiner(
                replace(refiner, proposers=tuple(proposers)),
                config,
                *self._objects.select_scenes(data, mask, plans, config),
                self._objects.classes_by_image,
                options.threads,
                options.report,
            )
            if all(new.cascade is old.cascade for new, old in zip(proposers, refiner.proposers, strict=True)):
                # The proposals' scores are unchanged, so the threshold that training selected still applies.
                tuned = replace(tuned, min_proposal_score=refiner.min_proposal_score)
            candidate.append([replace(view, refiner=tuned) for view in views])
        return candidate


def extend_proposer_sizes(
    views: Sequence[RefinedView], boxes: np.ndarray, classes: np.ndarray
) -> list[FernView]:
    """Return the proposers, each also searching the sizes of those `boxes` whose classes it was trained on.

    Small sizes take most of the scan's time. The proposers of one group of classes have the same label.
    """
    proposers = []
    for proposer in views[0].refiner.proposers:
        mask = np.isin(classes, [view.class_index for view in views if view.proposer.label == proposer.label])
        proposers.append(FernOptimiser.extend_size_range(proposer, boxes[mask]) if mask.any() else proposer)
    return proposers


def _limit_fern_counts(config: RefinementConfig, refiner: Refiner) -> RefinementConfig:
    """Return `config` for ensembles that are no larger than those of `refiner`."""
    first_count = min(config.first_fern_count, len(refiner.regressor) // 2)
    return replace(
        config,
        first_fern_count=first_count,
        regressor_fern_count=min(config.regressor_fern_count, len(refiner.regressor) - first_count),
        classifier_fern_count=min(config.classifier_fern_count, len(refiner.classifier)),
    )


def _vary_surroundings(dataset: PostoptDataset) -> PostoptDataset:
    """Paste every second object on a background.

    A patch shows the reflected border of a crop, by which the classifier would otherwise recognise objects.
    """
    rng, images = np.random.default_rng(dataset.seed), list(dataset.labelled_images)
    for index in range(0, len(images), 2):
        with suppress(HaarError):  # an unreadable background is reported when it is mined
            background = dataset.backgrounds[rng.integers(len(dataset.backgrounds))]
            images[index] = replace_surroundings(images[index], background, rng)
    return replace(dataset, labelled_images=images)
