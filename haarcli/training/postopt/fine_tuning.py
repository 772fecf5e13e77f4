"""Fine-tuning on fully labelled images: the model learns its misses and its false positives."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from haarcli.datasets import LabelledImage
from haarcli.model import FernView, View
from haarcli.progress import ReportProgress
from haarcli.training.backends.ferns import FernBackend
from haarcli.training.config.ferns import FernConfig
from haarcli.training.data.dataset import TrainingSet
from haarcli.training.data.images import get_boxes
from haarcli.training.postopt.dataset import PostoptDataset
from haarcli.training.postopt.fern_optimiser import FernOptimiser
from haarcli.training.postopt.optimiser import OptimiserOptions, ViewOptimiser
from haarcli.training.postopt.task import PostoptTask
from haarcli.training.validation.calibration import select_f1_threshold
from haarcli.training.validation.folds import sample_stratified
from haarcli.training.validation.matching import ImageResult, compute_average_precision, compute_metrics

MAX_VALIDATION_IMAGE_COUNT = 300  # labelled images in a fold
BOOTSTRAP_COUNT = 100  # resamples of the images
# The fraction of them in which average precision must rise. It is lenient, since a fold learns from two
# thirds of the new images, and the final model from all.
MIN_WIN_FRACTION = 0.6
F1_TOLERANCE = 0.01  # a loss this small may be chance
MIN_ERROR_REDUCTION = 3.0  # standard errors; accepts a change at equal average precision
EFFORT_IN_TRAINING = 0.4  # images that a view was trained on have less to add


class FineTuning(PostoptTask):
    drops_mislabelled_backgrounds = True
    measures_average_precision = True

    def prepare_view(self, view: View, optimiser_type: type[ViewOptimiser]) -> View:
        return optimiser_type.extend_size_range(
            view, np.concatenate([get_boxes(image) for image in self.dataset.labelled_images])
        )

    def optimise_view(self, optimiser: ViewOptimiser, masks: Sequence[np.ndarray]) -> Iterator[list[View]]:
        return optimiser.fine_tune(masks)

    def sample_validation_images(self, fold_index: int) -> list[LabelledImage]:
        images = self.dataset.get_validation_labelled_images(fold_index)
        sample = [
            images[index]
            for index in sample_stratified(images, MAX_VALIDATION_IMAGE_COUNT, self.dataset.seed)
        ]
        return sample + self.dataset.sample_validation_backgrounds(fold_index)

    def compute_score_offset(
        self, before: Sequence[ImageResult], after: Sequence[ImageResult], threshold: float
    ) -> float:
        return threshold - select_f1_threshold(after, threshold)

    def is_improvement(
        self, before: Sequence[ImageResult], after: Sequence[ImageResult], threshold: float
    ) -> bool:
        """Require a higher average precision that does not depend on a few images, or far fewer errors."""
        old, new = compute_metrics(before, threshold), compute_metrics(after, threshold)
        if new.average_precision < old.average_precision - 1e-9 or new.f1 < old.f1 - F1_TOLERANCE:
            return False
        old_errors, new_errors = (
            metrics.object_count - metrics.hit_count + metrics.false_box_count for metrics in (old, new)
        )
        if old_errors - new_errors > MIN_ERROR_REDUCTION * math.sqrt(old_errors + new_errors):
            return True
        wins = [
            compute_average_precision([after[index] for index in indices])
            > compute_average_precision([before[index] for index in indices])
            for indices in np.random.default_rng(0).integers(len(before), size=(BOOTSTRAP_COUNT, len(before)))
        ]
        return bool(np.mean(wins) >= MIN_WIN_FRACTION)


def fine_tune_new_view(
    view: FernView,
    config: FernConfig,
    data: TrainingSet,
    plan_index: int,
    held_out_mask: np.ndarray,
    mirror: bool | None,
    threads: int,
    report: ReportProgress,
) -> FernView:
    """Fine-tune a view on the data that it was just trained on, without the images in `held_out_mask`."""
    upright_backgrounds = data.images[data.labelled_count : len(data.images) - len(data.rotated_indices)]
    dataset = PostoptDataset(
        data.images[: data.labelled_count], upright_backgrounds, [held_out_mask], config.seed
    )
    options = OptimiserOptions(True, mirror, threads, report)
    optimiser = FernOptimiser(
        view, FernBackend(config, threads), data, data.crops[plan_index], dataset, options
    )
    [[tuned]] = optimiser.fine_tune([held_out_mask], EFFORT_IN_TRAINING)
    return tuned
