"""Training one class: hold out folds, train its views on each, calibrate them, and train the final views."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np

from haarcli.datasets import LabelledImage
from haarcli.errors import HaarError
from haarcli.formatting import escape_control_characters, format_count
from haarcli.model import View
from haarcli.training.cascade_trainer import ALL_STAGES_TRAINED, CascadeState, CascadeTrainer
from haarcli.training.checkpoint import CheckpointStore
from haarcli.training.config.base import SeededConfig, TrainingConfig, ViewPlan
from haarcli.training.config.options import TrainingOptions
from haarcli.training.data.backgrounds import BackgroundSampler
from haarcli.training.data.dataset import PositiveCrop, TrainingSet
from haarcli.training.data.images import has_background
from haarcli.training.data.inputs import JobInputs
from haarcli.training.trained_class import TrainedClass
from haarcli.training.validation.matching import ImageResult, get_score_threshold

ORIENTATION_NAMES = {
    1: "not mirrored",
    2: "mirrored too",
    4: "mirrored and flipped",
    8: "in all eight orientations",
}

log = logging.getLogger(__name__)


class Fold(NamedTuple):
    """What one training holds out."""

    image_mask: np.ndarray  # over `TrainingSet.images`
    object_mask: np.ndarray  # over all objects of the class
    images: Sequence[LabelledImage] = ()  # on which the views are validated


class CrossValidation[ViewType: View](NamedTuple):
    states: list[list[CascadeState[ViewType]]]  # by fold, then by view
    score_offsets: Sequence[float]  # for each view, which make its default threshold the selected one
    results: list[ImageResult]  # of all folds, with the offsets applied
    is_fine_tuned: bool = False


class ClassTrainer[ViewType: View, Config: TrainingConfig](ABC):
    """The constructor plans the views from the labels, and refuses what cannot be trained."""

    validates_full_images: ClassVar[bool]  # else objects and backgrounds are validated separately

    def __init__(
        self, label: str, inputs: JobInputs, options: TrainingOptions, threads: int, shows_progress: bool
    ) -> None:
        self.label, self.inputs, self.options = label, inputs, options
        self.threads, self.shows_progress = threads, shows_progress
        self.images = self.select_images()
        if not inputs.backgrounds and not any(map(has_background, self.images)):
            raise HaarError(f"{label}: ignored regions cover all its images; give backgrounds with --neg")
        self.plans = self.plan_views()

    def select_images(self) -> list[LabelledImage]:
        return [image.only(self.label) for image in self.inputs.images]

    def list_configs(self) -> list[SeededConfig]:
        """Return the hyperparameters whose hash names the checkpoint."""
        return [plan.config for plan in self.plans]

    @abstractmethod
    def plan_views(self) -> list[ViewPlan[Config]]: ...

    @abstractmethod
    def make_folds(self, groups: np.ndarray) -> list[Fold]:
        """`groups` has a group index for each labelled image. Return no fold if none can be held out."""

    @abstractmethod
    def resolve_configs(self, folds: list[Fold]) -> list[Config]:
        """Complete the planned hyperparameters, from the decoded data."""

    @abstractmethod
    def build_validation_images(self, fold: Fold, config: Config) -> list[LabelledImage]: ...

    @abstractmethod
    def train_views(
        self, name: str, configs: list[Config], fold: Fold, *, is_final: bool
    ) -> list[CascadeState[ViewType]]:
        """Train every view on all that `fold` does not hold out."""

    @abstractmethod
    def calibrate_views(
        self, states: list[list[CascadeState[ViewType]]], folds: list[Fold]
    ) -> CrossValidation[ViewType]: ...

    def keeps_fold_views(self) -> bool:
        """Whether the first fold's views are final, and not trained again on all data."""
        return True

    def cross_validate(self, configs: list[Config], folds: list[Fold]) -> CrossValidation[ViewType]:
        states = [
            self.train_views(f"fold {number}", configs, fold, is_final=self.keeps_fold_views())
            for number, fold in enumerate(folds, 1)
        ]
        return self.calibrate_views(states, folds)

    def train_final_views(
        self, configs: list[Config], fold: Fold, validation: CrossValidation[ViewType]
    ) -> list[CascadeState[ViewType]]:
        return self.train_views("all", configs, fold, is_final=True)

    def measure_grey_loss(self, validation: CrossValidation[ViewType], folds: list[Fold]) -> float:
        """Return how much average precision is lost on grey copies of held-out images."""
        return 0.0

    def train_classes(self, store: CheckpointStore, groups: np.ndarray) -> list[TrainedClass]:
        self.store = store
        self.data = TrainingSet(self.images, self.inputs.backgrounds, self.plans, self.threads)
        object_count = int(self.data.object_counts.sum())
        folds = self.make_folds(groups)
        configs = self.resolve_configs(folds)
        log.info(
            "Class %s: learning from %s, %s, scaled to a window of %s pixels.",
            self.label,
            format_count(object_count, "object"),
            ORIENTATION_NAMES[configs[0].augmentation.orientation_count],
            ", ".join("{}x{}".format(*config.window_size) for config in configs),
        )
        folds = [fold._replace(images=self.build_validation_images(fold, configs[0])) for fold in folds]
        validation = self.cross_validate(configs, folds)
        if folds and self.keeps_fold_views():
            states = validation.states[0]
        else:
            states = self.train_final_views(configs, self.create_empty_fold(), validation)
        views = [
            state.view.offset_scores(offset)
            for state, offset in zip(states, validation.score_offsets, strict=True)
        ]
        store.save_finished_views(self.label, views)
        reported, grey_loss = self.select_reported_state(states), self.measure_grey_loss(validation, folds)
        del self.data  # or a job would keep the cache of every class
        return [self.summarise_class(views, object_count, reported, validation.results, groups, grey_loss)]

    def create_empty_fold(self) -> Fold:
        return Fold(np.zeros(len(self.data.images), bool), np.zeros(self.data.object_counts.sum(), bool))

    @staticmethod
    def select_reported_state(states: Sequence[CascadeState[ViewType]]) -> CascadeState[ViewType]:
        """The summary gives one reason for stopping, so a view that stopped early has priority."""
        return min(states, key=lambda state: (state.stop_reason == ALL_STAGES_TRAINED, -state.stage_count))

    def summarise_class(
        self,
        views: Sequence[View],
        object_count: int,
        state: CascadeState[ViewType],
        results: list[ImageResult],
        groups: np.ndarray,
        grey_loss: float,
    ) -> TrainedClass:
        group_by_origin = {
            (image.path, image.origin): group
            for image, group in zip(self.images, groups.tolist(), strict=True)
        }
        return TrainedClass(
            views=views,
            object_count=object_count,
            stage_count=state.stage_count,
            stop_reason=state.stop_reason,
            results=results,
            result_groups=[
                group_by_origin.get((result.image.path, result.image.origin), len(groups) + index)
                for index, result in enumerate(results)
            ],
            threshold=get_score_threshold(views),
            has_full_images=self.validates_full_images,
            grey_loss=grey_loss,
        )

    def select_training_data(
        self, plan_index: int, config: Config, fold: Fold
    ) -> tuple[list[PositiveCrop], BackgroundSampler]:
        """Return the crops of one plan and the backgrounds that `fold` does not hold out."""
        crops = [crop for crop in self.data.crops[plan_index] if not fold.object_mask[crop.object_index]]
        indices = [index for index in self.data.minable_indices if not fold.image_mask[index]]
        return crops, BackgroundSampler(self.data, indices, crops, config)

    def run_trainer(
        self,
        name: str,
        view_index: int,
        trainer: CascadeTrainer[ViewType, Config],
        *,
        logs_stages: bool = False,
    ) -> CascadeState[ViewType]:
        """Run one training to its end, from its checkpoint if it has one."""
        key = self.label, view_index, name
        state = trainer.train_cascade(
            self.store.get_state(key),
            partial(self.store.save_state, key),
            f"{escape_control_characters(self.label)}, {name}",
            shows_progress=self.shows_progress,
            logs_stages=logs_stages,
        )
        if not state.stage_count:
            names = f"{self.inputs.source_names}: {self.label}"
            raise HaarError(f"{names}: nothing was trained, because {state.stop_reason}")
        return state
