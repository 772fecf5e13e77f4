"""Training a class with trees: one view, and one held-out tenth of the data that decides when to stop."""

import math

import numpy as np

from haarcli.datasets import NO_BOXES, LabelledImage
from haarcli.evaluation import Rule
from haarcli.model import TreeView
from haarcli.parallel import parallel_map
from haarcli.training.cascade_trainer import (
    CascadeState,
)
from haarcli.training.class_trainer import ClassTrainer, CrossValidation, Fold
from haarcli.training.config.base import HORIZONTAL_FLIP, VERTICAL_FLIP, ViewPlan
from haarcli.training.config.trees import TreeConfig, plan_tree_view, resolve_sample_counts
from haarcli.training.data.backgrounds import reorient_image
from haarcli.training.data.images import extract_object_images
from haarcli.training.data.inputs import count_objects
from haarcli.training.data.positives import estimate_orientation_count
from haarcli.training.tree_cascade_trainer import TreeCascadeTrainer
from haarcli.training.validation.calibration import (
    select_tree_threshold,
)
from haarcli.training.validation.folds import make_group_folds
from haarcli.training.validation.matching import ImageResult, Metrics, compute_metrics, match_images

HELD_OUT_FRACTION = 0.1
MIN_SPLIT_COUNT = 10  # items; with fewer, none is held out
MAX_HELD_OUT_OBJECT_COUNT = 1000  # enough to measure recall to about a point
MAX_HELD_OUT_BACKGROUND_COUNT = 250
HARD_BACKGROUND_COUNT = 50  # validated after each late stage of a hard cascade, so fewer
VALIDATION_OBJECT_SCALE = 1.5  # minimum object size over box size, so that levels on both sides scan it


def hold_out_items(groups: np.ndarray, object_counts: np.ndarray, max_count: int, seed: int) -> np.ndarray:
    """Return a mask of the items in one fold, which has HELD_OUT_FRACTION of the objects, or `max_count`."""
    total = int(object_counts.sum())
    if total < MIN_SPLIT_COUNT:
        return np.zeros(len(groups), bool)
    fold_count = max(round(1 / HELD_OUT_FRACTION), math.ceil(total / max_count))
    return make_group_folds(groups, object_counts, fold_count, seed) == 0


class TreeClassTrainer(ClassTrainer[TreeView, TreeConfig]):
    """One view and one fold. Labelled images may be incomplete, so objects are validated in isolation."""

    validates_full_images = False

    def plan_views(self) -> list[ViewPlan[TreeConfig]]:
        config = plan_tree_view(
            self.options, self.label, self.images, has_backgrounds=bool(self.inputs.backgrounds)
        )
        return [ViewPlan(config, np.ones(sum(map(count_objects, self.images)), bool))]

    def make_folds(self, groups: np.ndarray) -> list[Fold]:
        options, counts = self.options, self.data.object_counts[: self.data.labelled_count]
        object_count, background_count = int(counts.sum()), len(self.inputs.backgrounds)
        spare_count = object_count - (0 if options.augment else options.num_pos or 0)
        max_count = (
            min(MAX_HELD_OUT_OBJECT_COUNT, spare_count) if spare_count > 0 else MAX_HELD_OUT_OBJECT_COUNT
        )
        # The items are the objects, so that one image can be split, then the images that have none.
        item_images = np.append(np.repeat(np.arange(len(counts)), counts), np.flatnonzero(counts == 0))
        is_object = np.arange(len(item_images)) < object_count
        is_held_out = hold_out_items(groups[item_images], is_object, max_count, options.seed)
        background_mask = hold_out_items(
            np.arange(background_count),
            np.ones(background_count),
            MAX_HELD_OUT_BACKGROUND_COUNT,
            options.seed,
        )
        labelled_mask = ~np.isin(np.arange(len(counts)), item_images[~is_held_out])
        image_mask = np.append(labelled_mask, background_mask)
        if image_mask[self.data.minable_indices].all():  # training needs the only images with background
            image_mask[:] = False
        return [Fold(image_mask, is_held_out[:object_count])]

    def resolve_configs(self, folds: list[Fold]) -> list[TreeConfig]:
        config, object_mask = self.plans[0].config, folds[0].object_mask
        if not config.augmentation.orientation_count:
            config = config.replace_orientation_count(estimate_orientation_count(self.data.crops[0]))
        return [
            resolve_sample_counts(config, self.options, int((~object_mask).sum()), int(object_mask.sum()))
        ]

    def build_validation_images(self, fold: Fold, config: TreeConfig) -> list[LabelledImage]:
        min_size = VALIDATION_OBJECT_SCALE * config.object_size
        objects = extract_object_images(
            self.images, np.flatnonzero(fold.object_mask), min_size, False, self.threads
        )[0]
        indices = [index for index in self.data.minable_indices if fold.image_mask[index]]
        count = len(indices) if config.is_cumulative else min(len(indices), HARD_BACKGROUND_COUNT)
        indices = [indices[position] for position in np.linspace(0, len(indices) - 1, count, dtype=int)]
        return objects + [
            image for image in parallel_map(self._load_as_background, indices, self.threads) if image
        ]

    def _load_as_background(self, index: int) -> LabelledImage | None:
        """Return an image whose objects are ignored regions."""
        if (image := self.data.load_background(index)) is None:
            return None
        if index in self.data.rotated_indices:
            image = reorient_image(image, HORIZONTAL_FLIP | VERTICAL_FLIP)
        ignored = np.concatenate([image.objects, image.ignored]) / np.append(np.full(4, image.downscale), 1)
        source = self.data.images[index]
        return LabelledImage(source.path, source.origin, NO_BOXES, ignored, image.pixels)

    def train_views(
        self, name: str, configs: list[TreeConfig], fold: Fold, *, is_final: bool
    ) -> list[CascadeState[TreeView]]:
        def validate_view(view: TreeView) -> Metrics:
            return compute_metrics(self._match_images(view, fold), -math.inf)

        trainer = TreeCascadeTrainer(
            configs[0], *self.select_training_data(0, configs[0], fold), validate_view, self.threads
        )
        return [self.run_trainer(name, 0, trainer, logs_stages=is_final)]

    def calibrate_views(
        self, states: list[list[CascadeState[TreeView]]], folds: list[Fold]
    ) -> CrossValidation[TreeView]:
        view = states[0][0].view
        results, default = self._match_images(view, folds[0]), view.scan_params.min_score
        offset = 0.0 if default is None else default - select_tree_threshold(results)
        return CrossValidation(states, [offset], [result.offset_scores(offset) for result in results])

    def _match_images(self, view: TreeView, fold: Fold) -> list[ImageResult]:
        return match_images([view], fold.images, self.threads, Rule("centre"), limits_boxes=False)
