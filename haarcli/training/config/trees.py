"""The hyperparameters of a cascade of Haar or LBP trees."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from haarcli.datasets import LabelledImage
from haarcli.model import OPENCV_SCAN_PARAMS, SOFT_TREE_SCAN_PARAMS, ScanParams, Size
from haarcli.samples import DEFAULT_WINDOW_AREA, compute_window_size, measure_object_sizes
from haarcli.training.config.base import (
    ORIENTATION_COUNT,
    AugmentationConfig,
    BoostingConfig,
    SamplingConfig,
    TrainingConfig,
    check_sample_memory,
)
from haarcli.training.config.options import WINDOW_SIDE_RANGE, TrainingOptions

SOFT_HIT_RATE = 0.999  # of positive windows, in each late stage
SOFT_EARLY_LOSS = 0.03  # an object has many windows, so the first stage, which costs most, may lose these
SOFT_CONTEXT = 1.25  # window side over box side, so that the window includes the object's outline
SOFT_FIRST_SCALE = 0.85  # keeps the smallest detectable box near the window's size despite the context
MIN_SOFT_LEARNING_RATE = 0.3  # one long unshrunk sum would overfit a few objects
FULL_RATE_OBJECT_COUNT = 10_000  # objects at which the learning rate of a soft cascade reaches 1
EARLY_LOSS_DECAY = 0.78  # factor for each stage, so that the loss is near 0.001 by stage 14
STUMP_STAGE_COUNT = 10  # early-loss stages see most windows, where stumps reject most for their cost
UNSHRUNK_STAGE_COUNT = 4  # shrinking the first stages would lengthen them, and slow the scan

WINDOWS_PER_OBJECT = 8  # augmented positives in a stage
POSITIVE_COUNT_RANGE = (4000, 12_000)  # enough to resolve a hit rate of 0.998, and bounded in time
NEGATIVE_COUNT_RANGE = (1000, 5000)
MIN_POSTOPT_OBJECT_COUNT = 1000  # with fewer objects, further augmented windows add little information

FINAL_HIT_RATE = 0.95  # of each stage after a plateau, which gives up the hardest positives
FINAL_FALSE_ALARM_RATE = 0.1
MAX_SHIFT_FRACTION = 1 / 24  # of each window side: one pixel in the usual window, half the scan's step
MAX_ASPECT_MISMATCH = 1.5  # between the window and the median object, above which a warning is logged

TREE_AUGMENTATION = AugmentationConfig(
    limits_upscaling=False,
    stretch_std=0.025,  # there is no box regression, so the window must fit closely
    max_rotation=6.0,
    occlusion_probability=0.15,
    grey_probability=0.0,  # the windows are grey already
    high_contrast_probability=0.05,  # more would clip many dark objects to black
    max_illumination_gradient=0.35,
    blur_probability=0.45,
    noise_probability=0.4,
    max_noise_std=7.0,
)
TREE_SAMPLING = SamplingConfig(
    inverse_temperature=0.0,  # a stage's false-alarm rate is defined on a uniform sample
    max_overlap=0.35,
    probe_count=0,
    jitters_backgrounds=False,  # Haar features are variance-normalised, and late stages scan many images
    paste_probability=0.25,
    reorientation_probability=1.0,
    min_labelled_orientation_count=ORIENTATION_COUNT,
    downscales_large_images=True,
    cache_bytes=512 << 20,
)
TREE_BOOSTING = BoostingConfig(
    "gentle", depth=1, learning_rate=1.0, smoothing=1.0, carry_factor=1.0, max_log_weight=None
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TreeConfig(TrainingConfig):
    """A stage grows until it passes `false_alarm_rate` of the negatives at `hit_rate` of the positives."""

    uses_colour = False
    regresses_boxes = False

    features: str = "extended"
    hit_rate: float = 0.998
    augmentation: AugmentationConfig = TREE_AUGMENTATION
    sampling: SamplingConfig = TREE_SAMPLING
    boosting: BoostingConfig = TREE_BOOSTING
    is_cumulative: bool = False  # whether it is a soft cascade
    false_alarm_rate: float = 0.5
    max_tree_count: int = 200  # in a stage
    early_loss: float = 0.0  # the fraction of positives that the first stage may lose
    refit: bool = True  # without it, post-optimisation is exactly that of Lienhart and Maydt
    final_stage_count: int = 4  # at most, after a plateau

    def resolve_stage(self, stage_index: int) -> Self:
        """Return the hyperparameters of one stage."""
        return self.override_fields(
            depth=1 if self.early_loss and stage_index < STUMP_STAGE_COUNT else self.boosting.depth,
            hit_rate=min(self.hit_rate, 1 - self.early_loss * EARLY_LOSS_DECAY**stage_index),
            learning_rate=self.boosting.learning_rate if stage_index >= UNSHRUNK_STAGE_COUNT else 1.0,
        )

    def resolve_final_stage(self) -> Self:
        """A cascade on a plateau passes too many negatives, so its last stages trade positives for them."""
        return self.override_fields(
            hit_rate=min(self.hit_rate, FINAL_HIT_RATE),
            false_alarm_rate=min(self.false_alarm_rate, FINAL_FALSE_ALARM_RATE),
        )


def create_tree_config(label: str, window_size: Size, scan_params: ScanParams, seed: int) -> TreeConfig:
    """Return the default hyperparameters for a window."""
    width, height = window_size
    box_size = width / scan_params.context, height / scan_params.context
    return TreeConfig(label, window_size, box_size, scan_params, seed).override_fields(
        max_shift=(max(1, MAX_SHIFT_FRACTION * width), max(1, MAX_SHIFT_FRACTION * height)),
        truncation_probability=0.025 * bool(scan_params.overhang),
    )


def plan_tree_view(
    options: TrainingOptions, label: str, images: Sequence[LabelledImage], *, has_backgrounds: bool
) -> TreeConfig:
    """Resolve all that the labels determine. `resolve_sample_counts` completes the result."""
    scan_params = OPENCV_SCAN_PARAMS
    if options.soft:
        context = 1.0 if any(image.boxes is None for image in images) else SOFT_CONTEXT
        scan_params = replace(SOFT_TREE_SCAN_PARAMS, context=context, first_scale=SOFT_FIRST_SCALE)
    object_sizes = measure_object_sizes(images)
    window_size = options.size or select_window_size(object_sizes, scan_params.context)
    _warn_of_aspect_mismatch(object_sizes, window_size)
    config = create_tree_config(label, window_size, scan_params, options.seed)
    if options.soft:
        early_loss = 0.0 if options.hit_rate else SOFT_EARLY_LOSS
        config = config.override_fields(is_cumulative=True, hit_rate=SOFT_HIT_RATE, early_loss=early_loss)
    return config.apply_options(options).override_fields(
        features=options.features or config.features,
        algorithm=options.boost or config.boosting.algorithm,
        false_alarm_rate=options.false_alarm or config.false_alarm_rate,
        max_tree_count=options.max_trees or config.max_tree_count,
        final_stage_count=0 if options.hit_rate else config.final_stage_count,
        refit=options.refit,
        mines_labelled_images=not has_backgrounds,
        builds_mosaics=options.augment,
        paste_probability=config.sampling.paste_probability * options.augment,
        occlusion_probability=config.augmentation.occlusion_probability * options.augment,
    )


def select_window_size(object_sizes: np.ndarray, context: float) -> Size:
    """Return a window of the median aspect ratio, no larger than 90% of the (n, 2) `object_sizes`."""
    widths, heights = object_sizes.T
    aspect = float(np.median(widths / heights))
    default_area = DEFAULT_WINDOW_AREA * math.sqrt(max(aspect, 1 / aspect))  # long objects need more pixels
    area = min(default_area, np.percentile(widths * heights, 10) * context**2)
    width, height = np.clip(compute_window_size(aspect, area), *WINDOW_SIDE_RANGE[:2])
    return int(width), int(height)


def resolve_sample_counts(
    config: TreeConfig, options: TrainingOptions, object_count: int, held_out_count: int
) -> TreeConfig:
    """Resolve all that depends on `object_count`, the number of objects left for training."""
    if options.augment:
        positive_count = options.num_pos or int(
            np.clip(WINDOWS_PER_OBJECT * object_count, *POSITIVE_COUNT_RANGE)
        )
    else:
        available_count = object_count * config.augmentation.orientation_count
        positive_count = min(options.num_pos or available_count, available_count)
        if positive_count < (options.num_pos or 0):
            message = "%d positives were requested; there are %d, with %d more held out."
            log.warning(message, options.num_pos, available_count, held_out_count)
    gains_from_postopt = (
        options.augment
        and not options.soft
        and config.features != "lbp"
        and object_count >= MIN_POSTOPT_OBJECT_COUNT
    )
    soft_learning_rate = min(max(object_count / FULL_RATE_OBJECT_COUNT, MIN_SOFT_LEARNING_RATE), 1)
    config = config.override_fields(
        positive_count=positive_count,
        negative_count=options.num_neg or int(np.clip(positive_count, *NEGATIVE_COUNT_RANGE)),
        learning_rate=soft_learning_rate if options.soft else 1.0,
        postopt=gains_from_postopt if options.postopt is None else options.postopt,
    )
    check_sample_memory(config)
    return config


def _warn_of_aspect_mismatch(object_sizes: np.ndarray, window_size: Size) -> None:
    width, height = np.median(object_sizes, axis=0)
    if not 1 / MAX_ASPECT_MISMATCH < width / height * window_size[1] / window_size[0] < MAX_ASPECT_MISMATCH:
        message = (
            "The median object is %.0fx%.0f pixels, but the model finds only the shape of its %dx%d window."
        )
        log.warning(message, width, height, *window_size)
