"""The hyperparameters of a fern cascade, and the views that a class needs, planned from its labels alone.

An object's size is the square root of its box's area. Sizes are in pixels of a pyramid level.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from haarcli.errors import HaarError
from haarcli.geometry import wrap_angle
from haarcli.model import (
    FERN_SCAN_PARAMS,
    MAX_WINDOW_SIDE,
    MIN_FIRST_SCALE,
    ScanParams,
    Size,
    ferns,
)
from haarcli.model.channels import CELL_SIDE, CHANNEL_COUNT
from haarcli.rotation import DIRECTIONS
from haarcli.training.config.base import (
    MIRRORED_ORIENTATION_COUNT,
    TrainingConfig,
    ViewPlan,
    check_sample_memory,
)
from haarcli.training.config.options import TrainingOptions

BOX_SIZE = 20.7  # with WINDOW_MARGIN, a square object gets a 28x28 window
SMALL_BOX_SIZE = 15.5  # in the same window, for classes with many objects below BOX_SIZE
WINDOW_MARGIN = 7.3  # added to each dimension of the box, so that the window includes the outline
MIN_WINDOW_SIDE = 8  # four cells

# Pre-cropped positives have no surroundings. Their window lies inside the crop, so that a shift shows real
# pixels, and they are less like the scanned images, so more negatives must pass.
CROP_WINDOW_MARGIN = -4.0
CROP_BOX_SIZE_RANGE = (27.0, 36.0)
CROP_DETAIL = 0.6  # box size over the median crop size
CROP_SURVIVOR_RANGE = (200, 1000)

OUTLIER_FRACTION = 0.03  # of labelled sizes or angles at each extreme, which do not widen the search
MIN_SIZE_MARGIN = 1.35  # factor by which the search extends below the labelled sizes
MAX_SIZE_MARGIN = 2.5  # and above them; coarse levels cost little
MIN_VIEW_FRACTION = 0.1  # of the class's objects, for a further view
MIN_VIEW_OBJECT_COUNT = 40  # for a further view
MAX_ASPECT_SPREAD = 2.8  # ratio of aspect ratios that box regression reaches from one view
MAX_ASPECT_VIEW_COUNT = 3
MAX_LEVEL_ANGLE = 15.0  # degrees that an upright view tolerates
ANGLE_MARGIN = 20.0  # degrees from a labelled angle within which a direction is searched
MAX_OBJECTS_PER_WINDOW = 1.2  # crops beyond what a stage can sample would only take memory
MIN_NEGATIVE_COUNT = 100  # windows in a stage; fewer leave most leaves of a fern without a negative
SMALL_VIEW_PENALTY = 0.8  # score, so that small false positives do not outrank large objects


@dataclass(frozen=True)
class FernConfig(TrainingConfig):
    """A stage has a fixed length. Its rejection thresholds keep the surviving negatives within a range."""

    uses_colour = True
    regresses_boxes = True

    stage_count: int = 5
    size_range: tuple[float, float] = (0.0, 0.0)  # see `FernView.size_range`
    ferns_per_stage: tuple[int, ...] = (8, 24, 64, 160, 256)  # the last value repeats
    fast_fern_count: int = 32  # the first ferns have twice the learning rate, to reject sooner
    survivor_range: tuple[float, float] = (60, 300)  # negatives in an image that pass 512 ferns
    survivor_decay: float = 1.4  # that range falls with this power of the number of ferns
    noise_quantile: float = 0.75  # a negative that outscores this fraction of positives may lack its label
    l2_regularization: float = 80.0  # of box regression
    max_regression_cell_count: int = 1200
    regression_jitter: float = 1.6  # factor on the shifts and scales of box regression's windows
    regression_choice_count: int = 1  # box regression learns from the best of this many windows of an object
    max_angle_gain: float = 1.6  # on regressed angles, which label noise shrinks
    score_penalty: float = 0.0  # subtracted once the scores are calibrated against the other views'
    is_second_stage: bool = False  # of a two-stage view
    rotated_fraction: float = 0.0  # of a second stage's samples, which come from diagonal scans
    leaf_gain: int = 1  # on a finished second stage's leaf values and thresholds

    @property
    def max_object_count(self) -> float:
        return MAX_OBJECTS_PER_WINDOW * self.sampling.positive_count

    def apply_options(self, options: TrainingOptions) -> Self:
        """Without augmentation, shifts and scales remain, since the scan's own steps cause them."""
        config = super().apply_options(options)
        config = config.override_fields(
            negative_count=max(config.sampling.negative_count, MIN_NEGATIVE_COUNT)
        )
        if not options.augment:
            config = config.override_fields(
                stretch_std=0.0,
                max_rotation=0.0,
                occlusion_probability=0.0,
                truncation_probability=0.0,
                lighting_strength=0.0,
                grey_probability=0.0,
            )
        check_sample_memory(config, CHANNEL_COUNT / CELL_SIDE**2)
        return config

    def replace_orientation_count(self, count: int) -> Self:
        """An object with 180-degree symmetry is searched at one of two opposite angles."""
        angles = self.scan_params.angles
        if angles and count > MIRRORED_ORIENTATION_COUNT:
            angles = tuple(sorted({round(-((90 - angle) % 180 - 90), 6) + 0.0 for angle in angles}))
        return self.override_fields(
            orientation_count=count,
            horizontal_flip=self.is_second_stage and count == MIRRORED_ORIENTATION_COUNT,
            scan_params=replace(self.scan_params, angles=angles),
        )


def plan_fern_views(
    options: TrainingOptions, label: str, boxes: np.ndarray, *, has_crops: bool
) -> list[ViewPlan[FernConfig]]:
    """Plan a view for each size band and aspect ratio that has enough of the (n, 5) `boxes`."""
    sizes, log_aspects = np.sqrt(boxes[:, 2] * boxes[:, 3]), np.log(boxes[:, 2] / boxes[:, 3])
    all_objects = np.ones(len(boxes), bool)
    if options.postopt and has_crops:
        raise HaarError(f"{label}: --postopt for ferns requires labelled images, not crops")
    excludes_postopt = has_crops or options.stages is not None or not options.augment
    postopt = False if options.postopt is None and excludes_postopt else options.postopt
    if options.size or has_crops:
        crop_size = float(np.clip(CROP_DETAIL * np.median(sizes), *CROP_BOX_SIZE_RANGE))
        bands = [(crop_size if has_crops else BOX_SIZE, (0.0, 0.0), all_objects)]
    else:
        bands = _split_by_size(sizes)
    aspect_masks = [all_objects] if options.size else split_by_aspect(log_aspects)

    plans = []
    for object_size, size_range, band in bands:
        is_divisible = all(has_enough_objects(band & mask, band) for mask in aspect_masks)
        for mask in [band & mask for mask in aspect_masks] if is_divisible else [band]:
            aspect = float(np.exp(np.median(log_aspects[mask])))
            margin = CROP_WINDOW_MARGIN if has_crops else WINDOW_MARGIN
            window_size, box_size = compute_window_and_box(options.size, object_size, aspect, margin)
            scan_params = plan_scan(boxes[mask, 4], box_size, None if has_crops else sizes)
            config = FernConfig(label, window_size, box_size, scan_params, options.seed).override_fields(
                size_range=size_range, score_penalty=SMALL_VIEW_PENALTY * bool(size_range[1]), postopt=postopt
            )
            if has_crops:
                config = config.override_fields(survivor_range=CROP_SURVIVOR_RANGE, paste_probability=0.5)
            plans.append(ViewPlan(config.apply_options(options), mask))
    return plans


def has_enough_objects(
    subset: np.ndarray, superset: np.ndarray, min_count: int = MIN_VIEW_OBJECT_COUNT
) -> bool:
    """Whether the objects in the mask `subset` justify a view of their own."""
    return bool(subset.sum() >= max(min_count, MIN_VIEW_FRACTION * superset.sum()))


def compute_window_and_box(
    requested_size: Size | None, object_size: float, aspect: float, margin: float = WINDOW_MARGIN
) -> tuple[Size, tuple[float, float]]:
    """Return the sizes of the window, and of the box at its centre."""
    stretch = np.array([aspect, 1 / aspect]) ** 0.5
    nominal_size = BOX_SIZE if object_size == SMALL_BOX_SIZE else object_size
    sides = (
        np.array(requested_size)
        if requested_size
        else (nominal_size * stretch + margin).clip(max=MAX_WINDOW_SIDE)
    )
    window = np.maximum(np.rint(sides / ferns.SIDE_MULTIPLE) * ferns.SIDE_MULTIPLE, MIN_WINDOW_SIDE)
    if requested_size:
        object_size = float(np.sqrt(np.prod(np.maximum(window - margin, window / 2))))
    box = (object_size * stretch).clip(2, 2 * MAX_WINDOW_SIDE)
    return (int(window[0]), int(window[1])), tuple(box.round(3).tolist())


def plan_scan(angles: np.ndarray, box_size: tuple[float, float], sizes: np.ndarray | None) -> ScanParams:
    """Return scan parameters that cover the labelled `angles` and, if they are known, `sizes`."""
    scan_params = replace(FERN_SCAN_PARAMS, angles=_select_angles(angles))
    if sizes is None:
        return scan_params
    object_size = math.sqrt(math.prod(box_size))
    small, large = np.quantile(sizes, (OUTLIER_FRACTION, 1 - OUTLIER_FRACTION))
    min_scale = small / MIN_SIZE_MARGIN / object_size
    max_scale = max(large * MAX_SIZE_MARGIN, sizes.max() * MIN_SIZE_MARGIN, object_size) / object_size
    first_scale = float(np.clip(np.median(sizes) / MIN_SIZE_MARGIN / object_size, MIN_FIRST_SCALE, 1))
    min_size, max_size = (
        (math.ceil(scale * box_size[0]), math.ceil(scale * box_size[1])) for scale in (min_scale, max_scale)
    )
    return replace(scan_params, first_scale=round(first_scale, 3), min_size=min_size, max_size=max_size)


def _split_by_size(sizes: np.ndarray) -> list[tuple[float, tuple[float, float], np.ndarray]]:
    """Return the box size, size range and object mask of each band.

    Objects below BOX_SIZE get a smaller box with more context, which is cheaper than enlarging the image.
    """
    all_objects, boundary = np.ones(len(sizes), bool), BOX_SIZE * FERN_SCAN_PARAMS.scale_factor
    if not has_enough_objects(sizes < BOX_SIZE, all_objects):
        return [(BOX_SIZE, (0, 0), all_objects)]
    if not has_enough_objects(sizes > boundary, all_objects):
        return [(SMALL_BOX_SIZE, (0, 0), all_objects)]
    # The bands overlap, and the small view also learns from large objects, downscaled.
    min_size = min(SMALL_BOX_SIZE / MIN_SIZE_MARGIN, np.quantile(sizes, MIN_VIEW_FRACTION))
    return [(SMALL_BOX_SIZE, (0, BOX_SIZE), sizes > min_size), (BOX_SIZE, (boundary, 0), sizes > BOX_SIZE)]


def split_by_aspect(log_aspects: np.ndarray, min_count: int = MIN_VIEW_OBJECT_COUNT) -> list[np.ndarray]:
    """Return masks of objects whose aspect ratios box regression can reach from one box."""
    low, high = np.quantile(log_aspects, (MIN_VIEW_FRACTION, 1 - MIN_VIEW_FRACTION))
    bin_count = min(math.ceil((high - low) / math.log(MAX_ASPECT_SPREAD)), MAX_ASPECT_VIEW_COUNT)
    bins = np.digitize(log_aspects, np.linspace(low, high, bin_count + 1)[1:-1])
    masks, all_objects = [bins == index for index in range(bin_count)], np.ones(len(bins), bool)
    return [mask for mask in masks if has_enough_objects(mask, all_objects, min_count)] or [all_objects]


def _select_angles(labelled_angles: np.ndarray) -> tuple[float, ...] | None:
    """Return the directions near `labelled_angles`, or None if those are all 0."""
    if not labelled_angles.any():
        return None
    distances = np.abs((labelled_angles[:, None] - DIRECTIONS + 180) % 360 - 180)
    if np.quantile(distances[:, DIRECTIONS.index(0)], 1 - OUTLIER_FRACTION) <= MAX_LEVEL_ANGLE:
        return (0.0,)
    is_common = (distances <= ANGLE_MARGIN).mean(axis=0) > OUTLIER_FRACTION / len(DIRECTIONS)
    return tuple(round(wrap_angle(angle), 6) for angle in np.array(DIRECTIONS)[is_common].tolist())
