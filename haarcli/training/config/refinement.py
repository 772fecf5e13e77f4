"""The hyperparameters of the refinement stage."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from haarcli.model import PatchLayout
from haarcli.training.config.base import AugmentationConfig, BoostingConfig
from haarcli.training.config.options import TrainingOptions

PATCH_SIDE = 20  # cells
PATCH_CONTEXT = 1.2  # detail on the object matters more than its surroundings
PATCH_DETAIL = 1.6  # a patch's box over a proposer's, in pixels
# The width, height, horizontal stride and vertical stride of each grid of rectangles, in cells.
RECTANGLE_GRIDS = (
    (2, 2, 2, 2),
    (4, 4, 2, 2),
    (2, 6, 2, 7),
    (6, 2, 7, 2),
    (8, 8, 4, 4),
    (2, 20, 2, 1),
    (20, 2, 1, 2),
    (12, 12, 4, 4),
    (16, 16, 4, 4),
    (20, 20, 1, 1),
)

VALIDATION_EFFORT = 0.4  # the best threshold hardly depends on the effort, so validation trains briefly
MIN_EFFORT = 0.05
MAX_EFFORT = 1.5  # bounds the memory of the samples
MAX_LEVEL_PIXELS = 300_000  # in a mined image; bounds the time for small objects in large images
PROPOSER_WINDOW_COUNT = 4000  # positives in a stage, and as many negatives
LARGE_SET_IMAGE_COUNT = 1000  # a set with this many labelled images, and this many objects, is large
LARGE_SET_OBJECT_COUNT = 5000
ANGLE_TOLERANCE = 22.5  # degrees; with `any_angle`, a proposal scan every 45 degrees then covers all angles


@dataclass(frozen=True)
class RefinementConfig:
    seed: int = 0
    augmentation: AugmentationConfig = AugmentationConfig(
        blur_probability=0.3, noise_probability=0.2, max_noise_std=8.0
    )

    # Scenes
    warp_probability: float = 0.7  # the others keep the sharpness of real images
    min_resolution: float = 0.6  # factor on a warped scene's size
    truncation_probability: float = 0.08  # that the border of an object's scene cuts the object
    rescales_objects: bool = False  # whether objects shrink with a warped scene; else only their detail does
    tight_crop_probability: float = 0.0  # that an object's scene ends near all four sides of its box
    # With level labels, the regressor learns rotations of up to this many degrees; 0 leaves boxes level.
    angle_tolerance: float = 0.0
    full_rotation_probability: float = 0.25  # with an `angle_tolerance`, that an image gets any rotation
    size_noise_stds: tuple[float, ...] = (
        0.08,
        0.08,
        0.08,
        0.5,
    )  # one is drawn, for a scene's log size feature

    # Samples
    object_scene_count: int = 4500
    jitters: tuple[float, ...] = (0.04, 0.07, 0.07, 0.12, 0.12, 0.2, 0.2, 0.3)  # std of each box's deltas
    balance_power: float = 0.5  # an object is sampled in proportion to its class's count to minus this
    image_scene_count: int = 700
    first_image: int = 0  # position in the sequence of images to mine
    proposals_per_scene: int = 60
    max_stored_objects: int = 2000  # objects whose scenes are in memory
    max_sample_count: float = math.inf  # in a round; bounds the memory
    mines_ignored_images: bool = False  # whether an image that an ignored region covers gives its objects
    raw_fraction: float = 0.35  # of the proposals, which are kept as they are and not corrected
    target_ious: tuple[float, float] = (0.35, 0.75)  # over which a class's target rises from 0 to 1
    min_regression_iou: float = 0.3

    # Boosting
    round_count: int = 1  # each samples new boxes, and boosts further ferns on them
    later_fern_fraction: float = 1.0  # of the counts below, in each round after the first
    first_fern_count: int = 400  # of the regressor that corrects the mined proposals
    regressor_fern_count: int = 1400
    classifier_fern_count: int = 3600
    classifier: BoostingConfig = BoostingConfig(
        learning_rate=0.2, smoothing=5.0, candidate_count=384, subsample_size=2560
    )
    regressor: BoostingConfig = BoostingConfig(
        learning_rate=0.22, smoothing=50.0, candidate_count=512, subsample_size=2560
    )

    def scale_effort(self, effort: float) -> Self:
        """Multiply the numbers of samples and ferns by `effort`, or for ferns by at most 1."""
        names = [name for name in vars(self) if name.endswith(("_scene_count", "_fern_count"))]
        factors = {name: min(effort, 1) if "fern" in name else effort for name in names}
        counts = {name: math.ceil(getattr(self, name) * max(factors[name], MIN_EFFORT)) for name in names}
        return replace(self, **counts)  # type: ignore[arg-type]

    def apply_options(self, options: TrainingOptions) -> Self:
        """Fewer windows or stages for the proposers shorten refinement in proportion."""
        augmentation = self.augmentation
        if options.max_turn is not None:
            augmentation = replace(augmentation, max_rotation=options.max_turn)
        round_count = (options.rounds or self.round_count) + bool(options.postopt)
        config = replace(self, seed=options.seed, augmentation=augmentation, round_count=round_count)
        if options.any_angle:
            augmentation = replace(augmentation, max_rotation=max(augmentation.max_rotation, ANGLE_TOLERANCE))
            config = replace(config, augmentation=augmentation, angle_tolerance=ANGLE_TOLERANCE)
        if not options.augment:
            augmentation = AugmentationConfig(lighting_strength=0.0, grey_probability=0.0)
            config = replace(
                config, augmentation=augmentation, warp_probability=0.0, truncation_probability=0.0
            )
        window_ratio = min((options.num_pos or PROPOSER_WINDOW_COUNT) / PROPOSER_WINDOW_COUNT, MAX_EFFORT)
        return config.scale_effort(window_ratio * min((options.stages or 4) / 4, 1))

    def configure_round(self, index: int) -> Self:
        fraction = self.later_fern_fraction if index else 1
        return replace(
            self,
            first_image=index * self.image_scene_count,
            regressor_fern_count=math.ceil(fraction * self.regressor_fern_count),
            classifier_fern_count=math.ceil(fraction * self.classifier_fern_count),
        )

    def compute_targets(self, ious: np.ndarray) -> np.ndarray:
        low, high = self.target_ious
        return ((ious - low) / (high - low)).clip(0, 1)

    def replace_orientation_count(self, count: int) -> Self:
        return replace(self, augmentation=replace(self.augmentation, orientation_count=count))


# A large set has too many proposals for one sample, so each round mines further images. Its objects vary
# enough with little augmentation, except in colour.
LARGE_SET_CONFIG = RefinementConfig(
    augmentation=AugmentationConfig(
        max_rotation=10.0,
        stretch_std=0.04,
        lighting_strength=0.7,
        grey_probability=0.2,
        tint_probability=0.1,
        high_contrast_probability=0.05,
        blur_probability=0.1,
        noise_probability=0.05,
        max_noise_std=8.0,
    ),
    warp_probability=0.6,
    truncation_probability=0.4,
    rescales_objects=True,
    tight_crop_probability=0.25,
    size_noise_stds=(0.1,),
    max_stored_objects=15_000,
    object_scene_count=2500,
    image_scene_count=5000,
    proposals_per_scene=600,
    max_sample_count=400_000,
    mines_ignored_images=True,
    jitters=(0.03, 0.05, 0.08, 0.12, 0.2),
    target_ious=(0.38, 0.6),
    round_count=3,
    later_fern_fraction=0.5,
    first_fern_count=0,
    regressor_fern_count=400,
    classifier_fern_count=1000,
    classifier=BoostingConfig(learning_rate=0.2, smoothing=20.0, candidate_count=3072, subsample_size=16384),
    regressor=BoostingConfig(learning_rate=0.3, smoothing=100.0, candidate_count=3072, subsample_size=16384),
)


def is_large_set(image_count: int, object_count: int) -> bool:
    return image_count >= LARGE_SET_IMAGE_COUNT and object_count >= LARGE_SET_OBJECT_COUNT


def create_patch_layout() -> PatchLayout:
    rectangles = [
        (x, y, width, height)
        for width, height, x_stride, y_stride in RECTANGLE_GRIDS
        for y in range(0, PATCH_SIDE - height + 1, y_stride)
        for x in range(0, PATCH_SIDE - width + 1, x_stride)
    ]
    return PatchLayout(PATCH_SIDE, PATCH_CONTEXT, np.array(rectangles))
