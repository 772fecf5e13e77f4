"""Training a class with ferns: folds select the orientations, the threshold and whether to fine-tune."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from haarcli.datasets import NO_BOXES, LabelledImage
from haarcli.formatting import escape_control_characters
from haarcli.model import FernView
from haarcli.progress import ignore_progress, show_stage_progress
from haarcli.training.cascade_trainer import (
    CascadeState,
)
from haarcli.training.class_trainer import ClassTrainer, CrossValidation, Fold
from haarcli.training.config.base import FLIPPED_ORIENTATION_COUNT, MIRRORED_ORIENTATION_COUNT, ViewPlan
from haarcli.training.config.ferns import FernConfig, plan_fern_views
from haarcli.training.data.backgrounds import BackgroundSampler
from haarcli.training.data.images import get_boxes, has_background
from haarcli.training.fern_cascade_trainer import FernCascadeTrainer
from haarcli.training.postopt.fine_tuning import fine_tune_new_view
from haarcli.training.validation import calibration
from haarcli.training.validation.folds import make_group_folds, sample_stratified
from haarcli.training.validation.matching import ImageResult, compute_average_precision, match_images
from haarcli.training.validation.orientations import select_orientation_count

FOLD_COUNT = 3
LARGE_OBJECT_COUNT = 5000  # from which one small fold is held out, and its views are final
LARGE_HELD_OUT_FRACTION = 0.07
MAX_VALIDATION_IMAGE_COUNT = 300  # labelled images in a fold
MAX_VALIDATION_BACKGROUND_COUNT = 100
PASTED_IMAGE_COUNT = 40  # backgrounds on which held-out crops are pasted
GREY_IMAGE_COUNT = 60  # on which the loss without colour is measured
PILOT_STAGE_COUNT = 3  # of the short training that selects orientations
PILOT_WINDOW_COUNT = 2500
MAX_FINE_TUNED_PRECISION = 0.9  # held-out average precision above which fine-tuning gains nothing
PRECISION_NOISE = 0.01  # a loss of average precision this small may be chance


def should_try_fine_tuning(postopt: bool | None, results: Sequence[ImageResult]) -> bool:
    """Unless `postopt` decides, fine-tuning is tried on a class whose held-out `results` are poor."""
    if postopt is not None:
        return postopt
    return bool(results) and compute_average_precision(results) < MAX_FINE_TUNED_PRECISION


def should_keep_fine_tuning(
    postopt: bool | None, before: Sequence[ImageResult], after: Sequence[ImageResult]
) -> bool:
    """Unless `postopt` requires it, fine-tuning is dropped if it lowers the held-out average precision."""
    gain = compute_average_precision(after) - compute_average_precision(before)
    return bool(postopt) or gain > -PRECISION_NOISE


class FernClassTrainer(ClassTrainer[FernView, FernConfig]):
    validates_full_images = True
    enough_held_out_count = 100  # objects, after which no further fold is trained

    def plan_views(self) -> list[ViewPlan[FernConfig]]:
        images = self.images
        boxes_by_image, has_crops = [*map(get_boxes, images)], any(image.boxes is None for image in images)
        boxes = np.concatenate(boxes_by_image)
        # Crops, and objects in fully ignored images, say nothing about the sizes in real images.
        boxes_with_background = boxes[np.repeat([*map(has_background, images)], [*map(len, boxes_by_image)])]
        self._object_sizes = (
            np.empty(0) if has_crops else np.sqrt(boxes_with_background[:, 2] * boxes_with_background[:, 3])
        )
        return self.plan_boxes(boxes, has_crops=has_crops)

    def plan_boxes(self, boxes: np.ndarray, *, has_crops: bool) -> list[ViewPlan[FernConfig]]:
        return plan_fern_views(self.options, self.label, boxes, has_crops=has_crops)

    def count_views(self) -> int:
        """The first plans are those of the views."""
        return len(self.plans)

    def keeps_fold_views(self) -> bool:
        return bool(self.data.object_counts.sum() >= LARGE_OBJECT_COUNT)

    def make_folds(self, groups: np.ndarray) -> list[Fold]:
        data, counts = self.data, self.data.object_counts
        groups = np.append(groups, np.arange(data.labelled_count, len(counts)))  # one for each background
        fold_count = round(1 / LARGE_HELD_OUT_FRACTION) if self.keeps_fold_views() else FOLD_COUNT
        fold_indices = make_group_folds(groups, counts, fold_count, self.options.seed)
        folds: list[Fold] = []
        for mask in (fold_indices == index for index in range(fold_indices.max() + 1)):
            if mask[data.minable_indices].all():  # the only backgrounds must serve both sides
                mask[data.labelled_count :] = False
            has_positives = all(any(not mask[crop.image_index] for crop in crops) for crops in data.crops)
            is_needed = sum(fold.object_mask.sum() for fold in folds) < self.enough_held_out_count
            if has_positives and is_needed and not mask[data.minable_indices].all():
                folds.append(Fold(mask, mask.repeat(counts)))
        return folds

    def resolve_configs(self, folds: list[Fold]) -> list[FernConfig]:
        configs = [plan.config for plan in self.plans]
        if configs[0].augmentation.orientation_count:
            return configs
        count = self._run_pilot(folds[0]) if folds else MIRRORED_ORIENTATION_COUNT
        return [config.replace_orientation_count(count) for config in configs]

    def _run_pilot(self, fold: Fold) -> int:
        """Train briefly without flips, and return in how many orientations held-out objects are accepted."""
        if not any(fold.object_mask[crop.object_index] for crop in self.data.crops[-1]):
            return MIRRORED_ORIENTATION_COUNT
        config = self.plans[-1].config.replace_orientation_count(1)
        config = config.override_fields(
            stage_count=PILOT_STAGE_COUNT,
            positive_count=PILOT_WINDOW_COUNT,
            negative_count=PILOT_WINDOW_COUNT,
        )
        trainer = self._create_trainer(-1, config, fold)
        state = self.run_trainer("pilot", len(self.plans) - 1, trainer)
        request = trainer.request_negatives(state, PILOT_WINDOW_COUNT)
        negatives = trainer.mine_negatives(state, request, ignore_progress).probes
        assert negatives is not None
        held_out = self._create_trainer(-1, config, Fold(~fold.image_mask, ~fold.object_mask)).positives
        count = select_orientation_count(state.view.cascade, held_out, negatives, config.seed)
        # Transposing would confuse views that differ in angle or shape.
        return (
            min(count, FLIPPED_ORIENTATION_COUNT)
            if len(config.angles) > 1 or self.count_views() > 1
            else count
        )

    def _create_trainer(self, plan_index: int, config: FernConfig, fold: Fold) -> FernCascadeTrainer:
        return FernCascadeTrainer(config, *self.select_training_data(plan_index, config, fold), self.threads)

    def build_validation_images(self, fold: Fold, config: FernConfig) -> list[LabelledImage]:
        """Return labelled images and backgrounds as they are, or with held-out crops pasted in."""
        data = self.data
        indices = [index for index in data.minable_indices if fold.image_mask[index]]
        labelled = [data.images[index] for index in indices if index < data.labelled_count]
        labelled = [
            labelled[index] for index in sample_stratified(labelled, MAX_VALIDATION_IMAGE_COUNT, config.seed)
        ]
        crops = [
            crop
            for crops in data.crops
            for crop in crops
            if fold.object_mask[crop.object_index] and data.images[crop.image_index].boxes is None
        ]
        if not crops:
            upright = [
                index
                for index in indices
                if index >= data.labelled_count and index not in data.rotated_indices
            ]
            sample = (
                np.random.default_rng(config.seed)
                .permutation(upright)[:MAX_VALIDATION_BACKGROUND_COUNT]
                .tolist()
            )
            return labelled + [
                replace(data.images[index], boxes=NO_BOXES) for index in sample if data.load_background(index)
            ]
        sampler = BackgroundSampler(
            data, indices or data.minable_indices, crops, config.override_fields(paste_probability=1.0)
        )
        pasted = (
            sampler.sample_image(position, np.random.default_rng([config.seed, position]))
            for position in range(PASTED_IMAGE_COUNT)
        )
        source = data.images[crops[0].image_index]
        return labelled + [
            LabelledImage(source.path.parent, source.origin, image.objects, image.ignored, image.pixels)
            for image in pasted
            if image
        ]

    def train_views(
        self, name: str, configs: list[FernConfig], fold: Fold, *, is_final: bool
    ) -> list[CascadeState[FernView]]:
        states = []
        for index in range(self.count_views()):
            state = self.train_view(name, index, configs, fold, is_final=is_final)
            if len(self._object_sizes):
                state = replace(state, view=calibration.add_size_prior(state.view, self._object_sizes))
            states.append(state)
        return states

    def train_view(
        self, name: str, index: int, configs: list[FernConfig], fold: Fold, *, is_final: bool
    ) -> CascadeState[FernView]:
        trainer = self._create_trainer(index, configs[index], fold)
        return self.run_trainer(name, index, trainer, logs_stages=is_final)

    def cross_validate(self, configs: list[FernConfig], folds: list[Fold]) -> CrossValidation[FernView]:
        validation = super().cross_validate(configs, folds)
        if not should_try_fine_tuning(configs[0].postopt, validation.results):
            return validation
        states = [
            self._fine_tune_views(states, configs, fold)
            for states, fold in zip(validation.states, folds, strict=True)
        ]
        tuned = self.calibrate_views(states, folds)._replace(is_fine_tuned=True)
        return (
            tuned
            if should_keep_fine_tuning(configs[0].postopt, validation.results, tuned.results)
            else validation
        )

    def train_final_views(
        self, configs: list[FernConfig], fold: Fold, validation: CrossValidation[FernView]
    ) -> list[CascadeState[FernView]]:
        states = super().train_final_views(configs, fold, validation)
        return self._fine_tune_views(states, configs, fold) if validation.is_fine_tuned else states

    def _fine_tune_views(
        self, states: list[CascadeState[FernView]], configs: list[FernConfig], fold: Fold
    ) -> list[CascadeState[FernView]]:
        tuned, description = [], f"{escape_control_characters(self.label)}, post-optimising"
        with show_stage_progress(0, len(states), self.shows_progress, description) as (bar, report):
            for index, (state, config) in enumerate(zip(states, configs, strict=True)):
                view = fine_tune_new_view(
                    state.view,
                    config,
                    self.data,
                    index,
                    fold.image_mask,
                    self.options.mirror,
                    self.threads,
                    report,
                )
                tuned.append(replace(state, view=view))
                bar.update()
        return tuned

    def calibrate_views(
        self, states: list[list[CascadeState[FernView]]], folds: list[Fold]
    ) -> CrossValidation[FernView]:
        """The views are aligned with each other, then offset together."""
        configs = [plan.config for plan in self.plans[: self.count_views()]]
        offsets, default = np.zeros(len(configs)), configs[0].scan_params.min_score or 0.0
        if not any(fold.images for fold in folds):
            return CrossValidation(states, offsets.tolist(), [])

        def match_folds(indices: Sequence[int]) -> list[ImageResult]:
            results = []
            for fold_states, fold in zip(states, folds, strict=True):
                views = [fold_states[index].view.offset_scores(offsets[index]) for index in indices]
                results += match_images(views, fold.images, self.threads)
            return results

        indices = range(len(configs))
        for index in indices if len(indices) > 1 else ():
            threshold = calibration.select_break_even_threshold(match_folds([index]), default)
            offsets[index] = -(threshold + configs[index].score_penalty)
        results = match_folds(indices)
        offset = default - self.select_threshold(results, default)
        return CrossValidation(
            states, (offsets + offset).tolist(), [result.offset_scores(offset) for result in results]
        )

    def select_threshold(self, results: Sequence[ImageResult], default: float) -> float:
        """If there are several views, `results` have each one's break-even score at minus its penalty."""
        return calibration.select_f1_threshold(results, default)

    def measure_grey_loss(self, validation: CrossValidation[FernView], folds: list[Fold]) -> float:
        if not validation.results:
            return 0.0
        images = folds[0].images
        sample = {
            images[index]: None for index in sample_stratified(images, GREY_IMAGE_COUNT, self.options.seed)
        }
        pairs = zip(validation.states[0], validation.score_offsets, strict=True)
        views = [state.view.offset_scores(offset) for state, offset in pairs]
        in_colour = [result for result in validation.results if result.image in sample]
        in_grey = match_images(views, list(sample), self.threads, as_grey=True)
        return compute_average_precision(in_colour) - compute_average_precision(in_grey)
