"""The hyperparameters of two-stage views, which a large set of one class gets. WIDER FACE selected them.

The first stage is a proposer like a refiner's. The second is a long cascade on a larger window, which is
evaluated on 16 adjacent windows at each proposal's own scale.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from haarcli.geometry import OverlapThresholds
from haarcli.model import ScoringParams
from haarcli.training.config.base import ViewPlan
from haarcli.training.config.ferns import (
    BOX_SIZE,
    SMALL_BOX_SIZE,
    WINDOW_MARGIN,
    FernConfig,
    compute_window_and_box,
)
from haarcli.training.config.options import TrainingOptions
from haarcli.training.config.proposers import SizeBand, plan_group

WINDOW_COUNT = 48_000  # positives in a stage, and as many negatives
MAX_FIRST_STAGE_WINDOW_COUNT = 72_000
STAGE_COUNT = 10  # training stages of the second stage's cascade
OVERHANG = 0.4  # of a box's side, beyond the image's border

SCORING = ScoringParams(
    nms=OverlapThresholds(0.35, 0.35, 0.95),
    rotated_nms=OverlapThresholds(0.35, 0.25, 0.55),
    rotated_power=2,
    rotated_gain=1.4,
    min_rotated_proposal_score=1.0,
    proposal_nms=OverlapThresholds(0.65, 0.65, 1.0),  # several proposals for an object find a better box
)

# One view serves colour, grey and tinted images, prints, and objects that the border cuts.
SHARED_OVERRIDES = {
    "grey_probability": 0.25,
    "tint_probability": 0.06,
    "high_contrast_probability": 0.08,
    "noise_probability": 0.05,
    "max_noise_std": 8.0,
    "truncation_probability": 0.03,
    "max_truncation": 0.35,
    "tight_crop_probability": 0.04,
}
FIRST_STAGE_OVERRIDES = {
    "survivor_decay": 0.875,
    "carry_factor": 0.8,
    "max_log_weight": 3.0,
    "inverse_temperature": 1.0,
}
SECOND_STAGE_OVERRIDES = {
    "is_second_stage": True,
    "rotated_fraction": 0.12,
    "ferns_per_stage": (64, 160, 256, 512),
    "windows_per_image": (64, 48, 32, 24),
    "fast_fern_count": 0,
    "max_shift": 1.3,
    "max_scale_steps": 0.35,
    "limits_upscaling": False,  # each proposal is resampled at its own size
    "max_rotation": 10.0,
    "hit_rate": 0.993,
    "survivor_decay": 0.25,
    "regression_jitter": 3.0,
    "regression_choice_count": 3,
    "max_regression_cell_count": 1200,
    "max_angle_gain": 1.1,
}


class ViewPreset(NamedTuple):
    first_stage_count: int
    first_survivor_range: tuple[float, float]  # see `FernConfig.survivor_range`
    # The second stage
    survivor_range: tuple[float, float]
    box_size: float
    window_margin: float = WINDOW_MARGIN
    stage_fraction: float = 1.0  # of the requested stages
    leaf_gain: int = 1


MAIN_VIEW = ViewPreset(8, (180, 400), (45, 200), 35.0)
# Fine levels have most of the windows, so this view is cheaper. A small object is recognised by its context.
# The shorter cascade has a narrower range of sums; the gain lets a clear object outrank other views' errors.
SMALL_VIEW = ViewPreset(6, (85, 180), (25, 80), BOX_SIZE, 15.0, 0.6, 2)
SIZE_BANDS = (
    SizeBand(BOX_SIZE, (1.41, 0.0), (22.0, math.inf)),
    SizeBand(SMALL_BOX_SIZE, (0.0, 1.45), (0.0, 36.0), {"max_scale_steps": 0.6, "score_penalty": 1.1}),
)


def plan_two_stage_views(
    options: TrainingOptions, label: str, boxes: np.ndarray
) -> list[ViewPlan[FernConfig]]:
    """Return the plan of each view's second stage, then those of the first stages in the same order."""
    first_plans, second_plans = [], []
    all_objects = np.ones(len(boxes), bool)
    for config, mask in plan_group(options, label, boxes, all_objects, SIZE_BANDS, is_large_set=True):
        preset = SMALL_VIEW if round(config.object_size, 1) < BOX_SIZE else MAIN_VIEW
        scan_params = replace(config.scan_params, overhang=OVERHANG)
        config = config.override_fields(scan_params=scan_params, **SHARED_OVERRIDES)
        first_plans.append(ViewPlan(_configure_first_stage(config, preset, options), mask))
        second_plans.append(ViewPlan(_configure_second_stage(config, preset, options), mask))
    return second_plans + first_plans


def _configure_first_stage(config: FernConfig, preset: ViewPreset, options: TrainingOptions) -> FernConfig:
    positive_count, negative_count = (
        min(count or WINDOW_COUNT, MAX_FIRST_STAGE_WINDOW_COUNT)
        for count in (options.num_pos, options.num_neg)
    )
    config = config.override_fields(survivor_range=preset.first_survivor_range, **FIRST_STAGE_OVERRIDES)
    return config.apply_options(
        replace(
            options,
            stages=min(options.stages or STAGE_COUNT, preset.first_stage_count),
            num_pos=positive_count,
            num_neg=negative_count,
        )
    )


def _configure_second_stage(config: FernConfig, preset: ViewPreset, options: TrainingOptions) -> FernConfig:
    width, height = config.box_size
    window_size, box_size = compute_window_and_box(
        None, preset.box_size, width / height, preset.window_margin
    )
    config = config.override_fields(
        window_size=window_size,
        box_size=box_size,
        survivor_range=preset.survivor_range,
        leaf_gain=preset.leaf_gain,
        positive_count=WINDOW_COUNT,
        negative_count=WINDOW_COUNT,
        **SECOND_STAGE_OVERRIDES,
    )
    stage_count = math.ceil(preset.stage_fraction * (options.stages or STAGE_COUNT))
    return config.apply_options(replace(options, stages=stage_count))
