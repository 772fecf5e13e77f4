"""Training all classes together: proposers for groups of similar classes, then one refinement stage."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from haarcli.datasets import LabelledImage
from haarcli.formatting import format_count
from haarcli.model import DEFAULT_SCORING, FERN_SCAN_PARAMS, FernView, RefinedView, Refiner
from haarcli.progress import show_stage_progress
from haarcli.scan import PatchExtractor
from haarcli.training.advice import format_labels
from haarcli.training.cascade_trainer import CascadeState
from haarcli.training.checkpoint import FINISHED, CheckpointStore
from haarcli.training.class_trainer import ORIENTATION_NAMES, Fold
from haarcli.training.config.base import MIRRORED_ORIENTATION_COUNT, SeededConfig, ViewPlan
from haarcli.training.config.ferns import FernConfig
from haarcli.training.config.options import TrainingOptions
from haarcli.training.config.proposers import SCAN_DENSITIES, TRAINING_DENSITY, has_any_size, plan_proposers
from haarcli.training.config.refinement import (
    LARGE_SET_CONFIG,
    PATCH_DETAIL,
    VALIDATION_EFFORT,
    RefinementConfig,
    create_patch_layout,
    is_large_set,
)
from haarcli.training.data.dataset import TrainingSet
from haarcli.training.data.images import are_grey, get_boxes, remove_colour
from haarcli.training.data.inputs import JobInputs
from haarcli.training.fern_cascade_trainer import FernCascadeTrainer
from haarcli.training.fern_class_trainer import GREY_IMAGE_COUNT, FernClassTrainer
from haarcli.training.refinement.dataset import RefinementSet
from haarcli.training.refinement.grouping import group_classes
from haarcli.training.refinement.trainer import configure_for_large_set, create_empty_refiner, extend_refiner
from haarcli.training.trained_class import TrainedClass
from haarcli.training.validation import calibration
from haarcli.training.validation.folds import sample_stratified
from haarcli.training.validation.matching import (
    ImageResult,
    compute_average_precision,
    get_score_threshold,
    match_classes,
)
from haarcli.training.validation.orientations import cross_validate_orientations
from haarcli.training.validation.overlaps import measure_overlaps
from haarcli.training.validation.scan_selection import ProposalSettings, validate_proposal_settings

MAX_NAMED_CLASS_COUNT = 3  # in a proposer's label
FEW_OBJECT_COUNT = 10  # in a class

INITIAL_SCORE_OFFSET = 0.8  # suits most sets, and stays if nothing can be held out
FINAL_SCORE_GAIN = 0.6  # of the final model over the validated one, which has fewer ferns and objects

# The `rotated_gain` with `any_angle`. A search at all angles then gives about as many false boxes at its
# default threshold as an upright search does.
ANY_ANGLE_GAIN = 1.5

type ClassResults = list[list[ImageResult]]  # by class, then by image

log = logging.getLogger(__name__)


class RefinedTrainer(FernClassTrainer):
    """To the inherited methods, the objects of all `labels` are one class."""

    enough_held_out_count = 40
    refinement: RefinementConfig

    def __init__(
        self,
        labels: Sequence[str],
        inputs: JobInputs,
        options: TrainingOptions,
        threads: int,
        shows_progress: bool,
    ) -> None:
        self.labels = labels
        super().__init__(
            format_labels(labels, MAX_NAMED_CLASS_COUNT), inputs, options, threads, shows_progress
        )

    def select_images(self) -> list[LabelledImage]:
        return [image.only(*self.labels) for image in self.inputs.images]

    def plan_views(self) -> list[ViewPlan[FernConfig]]:
        """The final plans depend on the pixels. These check the options, and name the checkpoint."""
        self._boxes = np.concatenate([*map(get_boxes, self.images)])
        self._is_large_set = is_large_set(len(self.images), len(self._boxes))
        group_masks = {self.label: np.ones(len(self._boxes), bool)}
        return plan_proposers(self.options, self._boxes, group_masks, 1, is_large_set=self._is_large_set)

    def list_configs(self) -> list[SeededConfig]:
        return [*super().list_configs(), self._create_config()]

    def _create_config(self) -> RefinementConfig:
        config = (LARGE_SET_CONFIG if self._is_large_set else RefinementConfig()).apply_options(self.options)
        # Labels with angles already teach the regressor to rotate a box.
        return replace(config, angle_tolerance=0.0) if self._boxes[:, 4].any() else config

    def train_draft(self, effort: float, *, mines_proposals: bool = True) -> list[RefinedView]:
        """Train once on all images, without validation. Mirroring could confuse several classes.

        Unless it `mines_proposals`, the refinement stage does not learn the images' backgrounds. A proposer
        memorises them if it has few objects, so its score then counts less.
        """
        self._is_large_set = False  # its longer training does not suit a draft
        self._prepare_objects(CheckpointStore(None, ""))
        mirror = len(self.labels) == 1 if self.options.mirror is None else self.options.mirror
        self._plan_training(1 + mirror, MIRRORED_ORIENTATION_COUNT, effort)
        if not mines_proposals:
            self.refinement = replace(self.refinement, image_scene_count=0)
        self.data = TrainingSet(self.images, self.inputs.backgrounds, self.plans, self.threads, PATCH_DETAIL)
        views = self._train_model("draft", self.create_empty_fold(), ProposalSettings(SCAN_DENSITIES[1]))
        factor = 1 if mines_proposals else min(len(self._boxes) / len(self.labels) / FEW_OBJECT_COUNT, 1)
        refiner = replace(views[0].refiner, proposal_weight=factor * views[0].refiner.proposal_weight)
        return [replace(view, refiner=refiner) for view in views]

    def train_classes(self, store: CheckpointStore, groups: np.ndarray) -> list[TrainedClass]:
        options = self.options
        self._prepare_objects(store)
        selects_orientations, count = options.mirror is None and options.augment, 1 + bool(options.mirror)
        self._plan_training(count, count, 1)
        self._log_plans()
        self.data = TrainingSet(self.images, self.inputs.backgrounds, self.plans, self.threads, PATCH_DETAIL)
        folds = [
            fold._replace(images=self.build_validation_images(fold, self.plans[0].config))
            for fold in self.make_folds(groups)
        ]
        self._plan_training(count, count, VALIDATION_EFFORT)
        views_by_fold = [self._train_fold(number, fold) for number, fold in enumerate(folds, 1)]
        images_by_fold = [fold.images for fold in folds]
        settings = validate_proposal_settings(
            views_by_fold, images_by_fold, self.threads, selects_density=not self._is_large_set
        )
        views_by_fold = [settings.configure_views(views) for views in views_by_fold]
        results = self._match_folds(views_by_fold, folds)
        proposer_count = count
        if selects_orientations:
            count = cross_validate_orientations(views_by_fold, images_by_fold, self.threads)
            proposer_count = max(count, MIRRORED_ORIENTATION_COUNT)
        log.info(
            "Training on all %s, %s.", format_count(len(self._boxes), "object"), ORIENTATION_NAMES[count]
        )
        self._plan_training(count, proposer_count, 1)
        views = self._train_model("all", self.create_empty_fold(), settings)

        offsets = calibration.select_class_offsets(results, get_score_threshold(views))
        views = [
            view.offset_scores(offset - FINAL_SCORE_GAIN) for view, offset in zip(views, offsets, strict=True)
        ]
        store.save_model(FINISHED, views)
        grey_losses = (
            self._measure_grey_losses(views_by_fold[0], folds[0], results) if folds else [0.0] * len(views)
        )
        return [
            self.summarise_class(
                [view],
                int(np.sum(self._objects.classes == index)),
                self._reported_state,
                [result.offset_scores(offsets[index]) for result in results[index]],
                groups,
                grey_losses[index],
            )
            for index, view in enumerate(views)
        ]

    def _prepare_objects(self, store: CheckpointStore) -> None:
        self.store, self._layout = store, create_patch_layout()
        class_indices = {label: index for index, label in enumerate(self.labels)}
        self._objects = RefinementSet(self.images, class_indices, self._create_config(), self.threads)
        self._overlaps = measure_overlaps([*map(get_boxes, self.images)], self._objects.classes_by_image)
        self._group_masks = self._group_objects()

    def _group_objects(self) -> dict[str, np.ndarray]:
        """Return a mask of the objects of each group of similar classes, by the group's name."""
        objects, masks = self._objects, {}
        for group in group_classes(
            objects.scenes, len(self.labels), PatchExtractor(self._layout), self.threads
        ):
            name = format_labels([self.labels[index] for index in group], MAX_NAMED_CLASS_COUNT)
            masks[name] = np.isin(objects.classes, group)
        return masks

    def _plan_training(self, orientation_count: int, proposer_count: int, effort: float) -> None:
        """Proposers need not tell classes apart, so they may use more orientations than refinement does."""
        config = self._create_config().scale_effort(effort).replace_orientation_count(orientation_count)
        self.refinement = replace(config, round_count=min(config.round_count, 2)) if effort < 1 else config
        self.plans = plan_proposers(
            self.options,
            self._boxes,
            self._group_masks,
            proposer_count,
            math.sqrt(effort),
            is_large_set=self._is_large_set,
        )

    def _log_plans(self) -> None:
        for number, (config, mask) in enumerate(self.plans, 1):
            message = "Proposal cascade %d has a %dx%d window, for %s: %s."
            objects = format_count(int(mask.sum()), "object")
            log.info(message, number, *config.window_size, objects, config.label)

    def _train_fold(self, number: int, fold: Fold) -> list[RefinedView]:
        images = format_count(len(fold.images), "held-out image")
        log.info("Training a smaller model, to validate it on %s.", images)
        return self._train_model(f"fold {number}", fold, ProposalSettings())

    def _match_folds(self, views_by_fold: list[list[RefinedView]], folds: list[Fold]) -> ClassResults:
        results = [list[ImageResult]() for _ in self.labels]
        for views, fold in zip(views_by_fold, folds, strict=True):
            for class_results, new in zip(
                results, match_classes(views, fold.images, self.threads), strict=True
            ):
                class_results += new
        return results

    def _measure_grey_losses(
        self, views: list[RefinedView], fold: Fold, results: ClassResults
    ) -> list[float]:
        """Return how much average precision each class loses on grey copies of held-out images."""
        if are_grey(fold.images):
            return [0.0] * len(views)
        sample = [
            fold.images[index]
            for index in sample_stratified(fold.images, GREY_IMAGE_COUNT, self.options.seed)
        ]
        origins = {(image.path, image.origin) for image in sample}
        return [
            compute_average_precision(
                [result for result in in_colour if (result.image.path, result.image.origin) in origins]
            )
            - compute_average_precision(in_grey)
            for in_colour, in_grey in zip(
                results, match_classes(views, [*map(remove_colour, sample)], self.threads), strict=True
            )
        ]

    def _train_model(self, name: str, fold: Fold, settings: ProposalSettings) -> list[RefinedView]:
        """Train on all that `fold` does not hold out."""
        states = [
            self.run_trainer(
                f"{name}, proposal cascade {index + 1}", index, self._create_proposer_trainer(index, fold)
            )
            for index in range(len(self.plans))
        ]
        self._reported_state = self.select_reported_state(states)
        if stored := self.store.get_model(name):
            return cast(list[RefinedView], list(stored.views))
        config = self.refinement
        round_names = [f"{name}, round {number}" for number in range(config.round_count)]
        first_round, refiner = 0, settings.configure_refiner(self._create_empty_refiner(states))
        for number in range(1, config.round_count):
            if stored := self.store.get_model(round_names[number]):
                first_round, refiner = number, cast(RefinedView, stored.views[0]).refiner
        scenes, backgrounds = self._objects.select_scenes(self.data, fold.image_mask, self.plans, config)
        description = f"{name}, refinement stage"
        with show_stage_progress(first_round, config.round_count, self.shows_progress, description) as (
            bar,
            report,
        ):
            for number in range(first_round + 1, config.round_count + 1):
                refiner = extend_refiner(
                    refiner,
                    config.configure_round(number - 1),
                    scenes,
                    backgrounds,
                    self._objects.classes_by_image,
                    self.threads,
                    report,
                )
                refiner = settings.configure_refiner(refiner)  # mining may have lowered `min_proposal_score`
                views = [self._create_view(refiner, index, fold) for index in range(len(self.labels))]
                stored_name = name if number == config.round_count else round_names[number]
                self.store.save_model(stored_name, views, replaces=round_names[number - 1])
                bar.update()
        return views

    def _create_empty_refiner(self, states: Sequence[CascadeState[FernView]]) -> Refiner:
        config = self.refinement
        scoring = replace(DEFAULT_SCORING, proposal_nms=self._overlaps.select_proposal_nms())
        refiner = create_empty_refiner(
            [
                replace(state.view, scoring=scoring).offset_scores(
                    TRAINING_DENSITY.score_offset - plan.config.score_penalty
                )
                for state, plan in zip(states, self.plans, strict=True)
            ],
            self._layout,
            len(self.labels),
            bool(self._boxes[:, 4].any() or config.angle_tolerance),
            self._overlaps.select_exclusive_iou(),
        )
        refiner = replace(refiner, angle_tolerance=config.angle_tolerance)
        if self._is_large_set:
            refiner = configure_for_large_set(refiner, config)
            if has_any_size(np.sqrt(self._boxes[:, 2] * self._boxes[:, 3])):
                return refiner
        return replace(refiner, image_size_range=self._objects.measure_image_sizes())

    def _create_proposer_trainer(self, index: int, fold: Fold) -> FernCascadeTrainer:
        """The crops of a rare class are repeated, as its scenes are for refinement."""
        config = self.plans[index].config
        crops, backgrounds = self.select_training_data(index, config, fold)
        classes = self._objects.classes[[crop.object_index for crop in crops]]
        counts = np.bincount(classes)
        repeats = np.rint((counts.max() / counts[classes]) ** self.refinement.balance_power).astype(int)
        crops = [crop for crop, count in zip(crops, repeats, strict=True) for _ in range(count)]
        return FernCascadeTrainer(config, crops, backgrounds, self.threads)

    def _create_view(self, refiner: Refiner, class_index: int, fold: Fold) -> RefinedView:
        is_member = self._objects.classes == class_index
        nms = self._overlaps.select_nms(class_index)
        gain = ANY_ANGLE_GAIN if refiner.angle_tolerance else DEFAULT_SCORING.rotated_gain
        view = RefinedView(
            refiner,
            class_index,
            int(np.argmax([(mask & is_member).sum() for _, mask in self.plans])),
            self.labels[class_index],
            replace(FERN_SCAN_PARAMS, angles=refiner.proposers[0].scan_params.angles),
            scoring=replace(DEFAULT_SCORING, nms=nms, rotated_nms=nms, rotated_gain=gain),
        ).offset_scores(INITIAL_SCORE_OFFSET)
        boxes = self._boxes[is_member & ~fold.object_mask]
        if not len(sizes := np.sqrt(boxes[:, 2] * boxes[:, 3])):
            return view
        if self._is_large_set:
            return calibration.favour_large_objects(view, sizes)
        return calibration.add_size_prior(view, sizes, 0)
