"""The hyperparameters that every feature backend shares.

The defaults suit ferns; `trees.py` overrides those that differ for trees.
"""

import json
import math
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from haarcli.errors import HaarError
from haarcli.model import ScanParams, Size
from haarcli.training.config.options import TrainingOptions

# An orientation is a combination of these bits. A view that uses n orientations uses 0 to n - 1.
HORIZONTAL_FLIP = 1
VERTICAL_FLIP = 2
TRANSPOSE = 4
MIRRORED_ORIENTATION_COUNT = 2
FLIPPED_ORIENTATION_COUNT = 4
ORIENTATION_COUNT = 8

MAX_SAMPLE_BYTES = 2 << 30  # for all the windows of one stage


@dataclass(frozen=True)
class AugmentationConfig:
    """The random transforms of positives. Photometric ones may apply to backgrounds too."""

    is_enabled: bool = True
    orientation_count: int = 0  # 1, 2, 4 or 8; 0 until it is selected from the data
    max_shift: float | tuple[float, float] = 1.4  # pixels; slightly over half the scan's step
    max_scale_steps: float = 0.7  # pyramid levels; slightly over half of one
    limits_upscaling: bool = True  # whether a small object stays as small as the scan's first level shows it
    stretch_std: float = 0.08  # log of the change in width, and of the inverse change in height
    max_rotation: float = 15.0  # degrees
    occlusion_probability: float = 0.3
    truncation_probability: float = 0.0  # for each side of a box, that the image ends there
    max_truncation: float = 0.15  # of a box's side; a tree view's box may overhang the image this far
    tight_crop_probability: float = 0.0  # that the image ends near all four sides of a box
    lighting_strength: float = 1.0  # factor on the ranges of gain, gamma, tint and saturation
    grey_probability: float = 0.08
    tint_probability: float = 0.0  # of a strong colour cast, as from sepia toning or stage lighting
    high_contrast_probability: float = 0.0
    max_illumination_gradient: float = 0.0  # relative change in brightness across a patch
    blur_probability: float = 0.0  # of blurring or sharpening
    noise_probability: float = 0.0
    max_noise_std: float = 12.0  # grey levels


@dataclass(frozen=True)
class SamplingConfig:
    """How many windows a stage uses, and how its negatives are mined."""

    positive_count: int = 5000
    negative_count: int = 5000
    windows_per_image: tuple[int, ...] = (35,)  # mined in each stage; the last value repeats
    inverse_temperature: float = 2.0  # a window's odds of being mined are exp(score * up to this)
    max_overlap: float = 0.3  # the IoU with an object at which a window stops being a negative
    probe_count: int = 8  # further negatives from each image, sampled uniformly to measure pass rates
    mines_labelled_images: bool = True
    jitters_backgrounds: bool = True  # else the booster may learn the photometric jitter itself
    builds_mosaics: bool = True  # of small backgrounds
    paste_probability: float = 0.0  # that a background gets positives pasted in, to supply near misses
    reorientation_probability: float = 0.3  # that a background may be flipped vertically or transposed
    min_labelled_orientation_count: int = MIRRORED_ORIENTATION_COUNT
    downscales_large_images: bool = False  # else a region of a large image is mined at full resolution
    max_level_pixels: float = math.inf  # in the finest pyramid level; of a larger image, a region is mined
    cache_bytes: int = 250 << 20  # of decoded backgrounds

    def get_windows_per_image(self, stage_index: int) -> int:
        return min(get_stage_value(self.windows_per_image, stage_index), self.negative_count)


@dataclass(frozen=True)
class BoostingConfig:
    """How weak classifiers are fitted and weighted."""

    algorithm: str = "real"  # "discrete", "real" or "gentle" AdaBoost
    depth: int = 5
    learning_rate: float = 0.25
    smoothing: float = 5.0  # pseudo-count of windows of each class in every leaf
    carry_factor: float = 0.5  # on the earlier stages' score, in a window's initial weight
    # If set, the classes are rebalanced in every round, and a window weighs at most exp(this) times as much
    # as one at its class's initial median score. Wrong labels then cannot dominate.
    max_log_weight: float | None = 3.0
    candidate_count: int = 0  # ferns only: random tests that compete for each split
    subsample_size: int = 0  # ferns only: windows on which they are compared


@dataclass(frozen=True)
class TrainingConfig:
    """All hyperparameters of one view. `TreeConfig` and `FernConfig` add those of their stage rules."""

    uses_colour: ClassVar[bool]
    regresses_boxes: ClassVar[bool]

    label: str
    window_size: Size
    box_size: tuple[float, float]  # pixels, at the window's centre
    scan_params: ScanParams  # its threshold is calibrated last
    seed: int
    features: str = "planes"
    stage_count: int | None = None  # None adds stages until a stopping rule applies
    hit_rate: float = 0.99
    postopt: bool | None = False  # None selects it from the data
    horizontal_flip: bool = False  # whether the scan mirrors the view, so that positives are not flipped
    augmentation: AugmentationConfig = AugmentationConfig()
    sampling: SamplingConfig = SamplingConfig()
    boosting: BoostingConfig = BoostingConfig()

    @property
    def angles(self) -> tuple[float, ...]:
        return self.scan_params.angles or (0.0,)

    @property
    def object_size(self) -> float:
        """The square root of the box's area, in pixels."""
        return math.sqrt(math.prod(self.box_size))

    @property
    def finest_scale(self) -> float:
        """Image pixels per pixel of the first pyramid level."""
        return max(self.scan_params.first_scale, (self.scan_params.min_size or (0, 0))[0] / self.box_size[0])

    @property
    def max_object_count(self) -> float:
        """How many objects are kept in memory, at most."""
        return math.inf

    def override_fields(self, **changes: Any) -> Self:
        """Return a copy with these fields changed, whether they are its own or those of a section."""
        for name in ("augmentation", "sampling", "boosting"):
            section = changes.get(name, getattr(self, name))
            changes[name] = replace(
                section, **{key: changes.pop(key) for key in vars(section) & changes.keys()}
            )
        return replace(self, **changes)

    def apply_options(self, options: TrainingOptions) -> Self:
        """Return a copy with the values that the user has set."""
        changes = {
            "stage_count": options.stages,
            "depth": options.depth,
            "hit_rate": options.hit_rate,
            "positive_count": options.num_pos,
            "negative_count": options.num_neg,
            "max_rotation": options.max_turn,
            "is_enabled": options.augment,
        }
        config = self.override_fields(**{name: value for name, value in changes.items() if value is not None})
        if options.mirror is None and options.augment:
            return config
        return config.replace_orientation_count(1 + bool(options.mirror))

    def replace_orientation_count(self, count: int) -> Self:
        return self.override_fields(orientation_count=count)


class SeededConfig(Protocol):
    """A dataclass of options or hyperparameters."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def seed(self) -> int: ...


class ViewPlan[Config: TrainingConfig](NamedTuple):
    config: Config
    object_mask: np.ndarray  # the boxes of the class that the view learns


def get_stage_value(values: tuple[int, ...], stage_index: int) -> int:
    """Return the entry for a stage. The last entry repeats."""
    return values[min(stage_index, len(values) - 1)]


def serialise_config(config: SeededConfig) -> str:
    """Return canonical JSON. Numbers become floats, so that an option of 8 equals one of 8.0."""
    values = json.loads(json.dumps(asdict(config), default=np.generic.item), parse_int=float)
    return json.dumps(values | {"seed": int(config.seed)}, sort_keys=True)


def check_sample_memory(config: TrainingConfig, bytes_per_pixel: float = 1) -> None:
    width, height = config.window_size
    window_count = config.sampling.positive_count + config.sampling.negative_count
    if (byte_count := width * height * window_count * bytes_per_pixel) > MAX_SAMPLE_BYTES:
        raise HaarError(
            f"{window_count:,} samples of {width}x{height} take {byte_count / 2**30:.1f} GB; the limit is "
            f"{MAX_SAMPLE_BYTES / 2**30:.0f} GB, so use a smaller window or fewer samples"
        )
