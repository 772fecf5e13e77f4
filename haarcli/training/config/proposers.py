"""The hyperparameters of a refiner's proposers, planned from the labels alone.

Refinement corrects a proposal's box and rejects false ones, so a proposer is short and its scan is coarse.
An object's size is the square root of its box's area.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from haarcli.model import FERN_SCAN_PARAMS, MIN_FIRST_SCALE, ScanParams
from haarcli.model.channels import CELL_SIDE
from haarcli.training.config.base import FLIPPED_ORIENTATION_COUNT, ViewPlan
from haarcli.training.config.ferns import (
    BOX_SIZE,
    MIN_SIZE_MARGIN,
    OUTLIER_FRACTION,
    SMALL_BOX_SIZE,
    SMALL_VIEW_PENALTY,
    FernConfig,
    compute_window_and_box,
    has_enough_objects,
    plan_scan,
    split_by_aspect,
)
from haarcli.training.config.options import TrainingOptions
from haarcli.training.config.refinement import LARGE_SET_CONFIG, MAX_LEVEL_PIXELS, PROPOSER_WINDOW_COUNT


class ScanDensity(NamedTuple):
    """The fields of `ScanParams` that set the distance between windows, in position and in scale."""

    step: int
    scale_factor: float

    @property
    def score_offset(self) -> float:
        """The log of the volume of scale space that a window covers, relative to a single-stage view's."""
        level_ratio = math.log(self.scale_factor, FERN_SCAN_PARAMS.scale_factor)
        return math.log((self.step / CELL_SIDE) ** 2 * level_ratio)


# From coarse to fine. Proposers are trained for the first, and validation selects one.
SCAN_DENSITIES = (ScanDensity(4, 2**0.5), ScanDensity(2, 2**0.5), ScanDensity(2, 2**0.25))
TRAINING_DENSITY = SCAN_DENSITIES[0]

MAX_FITTED_SCALE = 2.0  # image pixels per level pixel; a coarser first level is cheap with any box size
LEVEL_COVERAGE = 0.4  # levels by which `min_size` is below the first level's box; from 0.5 it adds a level
FULL_MARGIN_OBJECT_COUNT = 30  # with more objects, the margin below their sizes shrinks from MIN_SIZE_MARGIN
MIN_PROPOSER_OBJECT_COUNT = 10  # for a further shape
FULL_EFFORT_PROPOSER_COUNT = 2  # more proposers share the windows of this many
PROPOSER_OVERRIDES = {
    "stage_count": 4,
    "windows_per_image": (70,),  # fewer images with more windows each are mined faster
    "survivor_range": (100, 240),  # at a step of one cell
    "max_shift": TRAINING_DENSITY.step / 2,
    "max_scale_steps": 0.5,
    "max_regression_cell_count": 400,  # every accepted window reads them
    "max_level_pixels": MAX_LEVEL_PIXELS,
    "min_labelled_orientation_count": 1,
}

LARGE_SET_WINDOW_COUNT = 32_000  # in place of PROPOSER_WINDOW_COUNT
LARGE_SET_OVERRIDES = PROPOSER_OVERRIDES | {
    "stage_count": 6,
    "windows_per_image": (40,),
    "max_level_pixels": 1_000_000,
    "max_overlap": 0.35,
    "noise_quantile": 1.0,  # among so many negatives, a missing label does little harm
    "carry_factor": 0.9,
    "max_log_weight": 4.0,
    "max_rotation": 20.0,
    "occlusion_probability": 0.04,
    "truncation_probability": 0.04,
    **{
        name: getattr(LARGE_SET_CONFIG.augmentation, name)
        for name in ("stretch_std", "lighting_strength", "grey_probability", "tint_probability")
    },
}
ANY_SIZE_RATIO = 16.0  # between the largest and the smallest objects of a large set, apart from outliers


class SizeBand(NamedTuple):
    """A proposer for some of the object sizes."""

    box_size: float
    scale_range: tuple[float, float] = (0.0, 0.0)  # of the pyramid levels that it scans; 0 is no limit
    learnt_sizes: tuple[float, float] = (0.0, math.inf)
    overrides: dict[str, Any] = {}  # noqa: RUF012


# For a large set with both small and large objects. The blur of small objects would make one proposer accept
# any blob, and a larger window proposes more accurate boxes. Only the cheapest scans the finest level.
SIZE_BANDS = (
    SizeBand(BOX_SIZE, (1.41, 2.05), (22.0, math.inf)),
    SizeBand(2 * BOX_SIZE, (1.41, 0.0), (36.0, math.inf)),
    SizeBand(
        SMALL_BOX_SIZE,
        (0.0, 1.05),
        (0.0, 28.0),
        {"max_scale_steps": 1.0, "survivor_range": (70, 170), "score_penalty": SMALL_VIEW_PENALTY},
    ),
)


def plan_proposers(
    options: TrainingOptions,
    boxes: np.ndarray,
    group_masks: dict[str, np.ndarray],
    orientation_count: int,
    effort: float = 1.0,
    *,
    is_large_set: bool = False,
) -> list[ViewPlan[FernConfig]]:
    """Plan a proposer for each shape and size band of each group, which is a mask of the (n, 5) `boxes`."""
    plans = []
    for name, group_mask in group_masks.items():
        group_plans = plan_group(options, name, boxes, group_mask, SIZE_BANDS, is_large_set=is_large_set)
        # Transposing would confuse proposers that differ in angle or shape.
        is_transposable = len(group_plans) == 1 and len(group_plans[0].config.angles) == 1
        count = orientation_count if is_transposable else min(orientation_count, FLIPPED_ORIENTATION_COUNT)
        plans += [ViewPlan(config.replace_orientation_count(count), mask) for config, mask in group_plans]
    full_count = LARGE_SET_WINDOW_COUNT if is_large_set else PROPOSER_WINDOW_COUNT
    window_count = round(effort * full_count * min(FULL_EFFORT_PROPOSER_COUNT / len(plans), 1) ** 0.75)
    overrides = {"positive_count": window_count, "negative_count": window_count}
    user_options = replace(options, mirror=None, augment=True)  # the plans have applied these two
    return [
        ViewPlan(config.override_fields(**overrides).apply_options(user_options), mask)
        for config, mask in plans
    ]


def plan_group(
    options: TrainingOptions,
    name: str,
    boxes: np.ndarray,
    group_mask: np.ndarray,
    bands: Sequence[SizeBand],
    *,
    is_large_set: bool,
) -> list[ViewPlan[FernConfig]]:
    """Every group is searched at the angles of all `boxes`. Only a large set uses `bands`."""
    rows = np.flatnonzero(group_mask)
    sizes, log_aspects = np.sqrt(boxes[rows, 2] * boxes[rows, 3]), np.log(boxes[rows, 2] / boxes[rows, 3])
    masks = [rows >= 0] if options.size else split_by_aspect(log_aspects, MIN_PROPOSER_OBJECT_COUNT)
    plans = []
    for mask in masks:
        aspect = float(np.exp(np.median(log_aspects[mask])))
        has_bands = is_large_set and not options.size and _needs_size_bands(sizes[mask])
        for band in bands if has_bands else [SizeBand(_select_box_size(sizes))]:
            window_size, box_size = compute_window_and_box(options.size, band.box_size, aspect)
            scan_params = _plan_coarse_scan(boxes[:, 4], box_size, sizes)
            if is_large_set and has_any_size(sizes):
                scan_params = replace(scan_params, max_size=None)
            config = FernConfig(name, window_size, box_size, scan_params, options.seed).override_fields(
                size_range=tuple(round(scale * band.box_size, 3) for scale in band.scale_range),
                **(LARGE_SET_OVERRIDES if is_large_set else PROPOSER_OVERRIDES) | band.overrides,
            )
            is_learnt = mask & (band.learnt_sizes[0] <= sizes) & (sizes < band.learnt_sizes[1])
            plans.append(
                ViewPlan(config.apply_options(options), np.isin(np.arange(len(boxes)), rows[is_learnt]))
            )
    return plans


def _needs_size_bands(sizes: np.ndarray) -> bool:
    extremes = sizes < SMALL_BOX_SIZE, sizes > 2 * BOX_SIZE
    return all(has_enough_objects(mask, sizes >= 0) for mask in extremes)


def has_any_size(sizes: np.ndarray) -> bool:
    """Whether `sizes` vary so much that neither they nor the image's size limit the objects to search for."""
    small, large = np.quantile(sizes, (OUTLIER_FRACTION, 1 - OUTLIER_FRACTION))
    return bool(large >= ANY_SIZE_RATIO * small)


def _estimate_min_size(sizes: np.ndarray) -> float:
    """Return the size of the smallest objects to search for.

    Few `sizes` understate their range, and the median object must be found in a slightly downscaled image.
    """
    margin = MIN_SIZE_MARGIN ** min(FULL_MARGIN_OBJECT_COUNT / len(sizes), 1)
    return float(min(np.quantile(sizes, OUTLIER_FRACTION) / margin, np.median(sizes) / MIN_SIZE_MARGIN))


def _select_box_size(sizes: np.ndarray) -> float:
    """Return the box size at which the smallest objects fill the box in the coarsest possible level.

    The first level has half of the pyramid's pixels, so its scale decides the cost of the channels.
    """
    min_size = _estimate_min_size(sizes)
    scale = _floor_to_level(float(np.clip(min_size / SMALL_BOX_SIZE, 1, MAX_FITTED_SCALE)))
    return float(np.clip(min_size / scale, SMALL_BOX_SIZE, BOX_SIZE))


def _plan_coarse_scan(angles: np.ndarray, box_size: tuple[float, float], sizes: np.ndarray) -> ScanParams:
    """Return a scan at TRAINING_DENSITY. It enlarges the image only if the median object needs that."""
    object_size, scale_factor = math.sqrt(math.prod(box_size)), TRAINING_DENSITY.scale_factor
    median_scale = _floor_to_level(float(np.median(sizes)) / object_size * math.sqrt(scale_factor))
    min_scale = _estimate_min_size(sizes) / object_size
    if min_scale >= 1:
        cheap_scale = max(min_scale / MIN_SIZE_MARGIN, MAX_FITTED_SCALE)
        min_scale = min(_floor_to_level(min_scale) / scale_factor**LEVEL_COVERAGE, cheap_scale)
    return replace(
        plan_scan(angles, box_size, sizes),
        step=TRAINING_DENSITY.step,
        scale_factor=scale_factor,
        first_scale=round(float(np.clip(median_scale, MIN_FIRST_SCALE, 1)), 3),
        min_size=(math.ceil(min_scale * box_size[0]), math.ceil(min_scale * box_size[1])),
    )


def _floor_to_level(scale: float) -> float:
    """Return the largest scale of a pyramid level that does not exceed `scale`, beyond rounding error."""
    scale_factor = TRAINING_DENSITY.scale_factor
    return float(scale_factor ** math.floor(math.log(scale, scale_factor) + 0.01))
