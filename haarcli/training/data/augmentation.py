"""Random geometric and photometric transforms, for positives and backgrounds of every backend."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from haarcli.model import Size
from haarcli.training.config.base import (
    HORIZONTAL_FLIP,
    TRANSPOSE,
    VERTICAL_FLIP,
    AugmentationConfig,
    TrainingConfig,
)

LUMA_WEIGHTS = np.array([0.114, 0.587, 0.299])  # BT.601, in BGR order
# The next four are logs of factors at a `lighting_strength` of 1.
LOG_GAIN_RANGE = (-0.4, 0.2)  # underexposure is commoner than overexposure
MAX_LOG_SATURATION = 0.3
LOG_TINT_STD = 0.04
MAX_LOG_GAMMA = 0.4
LOG_CAST_STD = 0.2  # of the channels' gains in a strong tint
MAX_CONTRAST = 2.5  # factor, as in a photocopy
CONTRAST_PIVOT_RANGE = (80, 170)  # grey levels that high contrast maps to mid-grey
BLUR_WEIGHT_RANGE = (-0.5, 0.8)  # of a pixel's four neighbours; a negative weight sharpens

MAX_DIRECTION_ERROR = 14.0  # degrees from any angle to the nearest of the 16 directions
TIGHT_CROP_RANGE = (-0.05, 0.15)  # of a box's side, that each border of a tight crop cuts off
OCCLUDER_SIDE_RANGE = (0.2, 0.55)  # fractions of the window's sides
OCCLUSION_BATCH_SIZE = 8  # windows that share an occluder's position

_TONE_RAMP = np.linspace(0, 1, 256)


class AffineSample(NamedTuple):
    matrices: np.ndarray  # (n, 2, 3), from patch to crop coordinates
    angle_indices: np.ndarray  # (n,), into the view's angles
    box_deltas: np.ndarray  # (n, 5), from the view's box to the object's


def sample_affine(
    boxes: np.ndarray,
    config: TrainingConfig,
    patch_size: Size,
    rng: np.random.Generator,
    *,
    repeat_count: int = 1,
    jitter: float = 1,
    orientation: int | None = None,
) -> AffineSample:
    """Sample `repeat_count` transforms for each of the (n, 5) `boxes` of positive crops.

    The repeats of a box differ only in shift and scale, as neighbouring windows of the scan do. `jitter`
    multiplies those ranges. `orientation` replaces the random flips.
    """
    augmentation, scan_params = config.augmentation, config.scan_params
    count, total = len(boxes), len(boxes) * repeat_count
    angle_indices = rng.integers(len(config.angles), size=count).repeat(repeat_count)
    if orientation is None:
        orientations = rng.integers(
            1 if config.horizontal_flip else augmentation.orientation_count, size=count
        )
    else:
        orientations = np.full(count, orientation)
    boxes, orientations = boxes.repeat(repeat_count, axis=0), orientations.repeat(repeat_count)
    angles = np.array(config.angles)[angle_indices]

    scale_steps = jitter * augmentation.max_scale_steps * rng.uniform(-1, 1, total)
    scale = config.object_size / np.sqrt(boxes[:, 2] * boxes[:, 3]) * scan_params.scale_factor**scale_steps
    if augmentation.limits_upscaling:
        scale = np.minimum(
            scale, scan_params.scale_factor ** rng.uniform(-0.5, 0.5, total) / scan_params.first_scale
        )
    stretch = np.exp(rng.normal(0, augmentation.stretch_std, (count, 1)) * (1, -1)).repeat(
        repeat_count, axis=0
    )
    scales = scale[:, None] * stretch
    if not config.regresses_boxes:  # the object fills the box, whatever its own aspect ratio
        scales *= np.sqrt(
            boxes[:, 3:1:-1] / boxes[:, 2:4] * np.divide(config.box_size, config.box_size[::-1])
        )
    shifts = jitter * np.asarray(augmentation.max_shift) * rng.uniform(-1, 1, (total, 2))
    max_rotation = max(augmentation.max_rotation, MAX_DIRECTION_ERROR * bool(scan_params.angles)) * math.sqrt(
        jitter
    )
    rotations = rng.uniform(-max_rotation, max_rotation, count).repeat(repeat_count)

    signs = np.where(orientations[:, None] & (HORIZONTAL_FLIP, VERTICAL_FLIP), -1, 1)
    is_transposed = (orientations & TRANSPOSE > 0)[:, None]
    to_upright = _build_rotation_matrices(-boxes[:, 4]) * signs[..., None]
    to_upright = np.where(is_transposed[..., None], to_upright[:, ::-1], to_upright) * scales[..., None]
    to_crop = np.linalg.inv(_build_rotation_matrices(angles + rotations) @ to_upright)
    centres = (np.array(patch_size)[:, None] - 1) / 2 + _build_rotation_matrices(angles) @ shifts[..., None]
    matrices = np.concatenate([to_crop, boxes[:, :2, None] - 0.5 - to_crop @ centres], axis=2)

    sides = np.where(is_transposed, boxes[:, 3:1:-1], boxes[:, 2:4]) * scales
    deltas = np.column_stack(
        [shifts / config.box_size, np.log(sides / config.box_size), np.radians(rotations)]
    )
    return AffineSample(matrices, angle_indices, deltas)


def _build_rotation_matrices(degrees: np.ndarray) -> np.ndarray:
    """Return (n, 2, 2) matrices that rotate counter-clockwise on screen."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.stack([cos, sin, -sin, cos], axis=1).reshape(-1, 2, 2)


def reorient_pixels(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Apply the flips, then the transposition, that the bits of `orientation` name."""
    if flips := orientation & (HORIZONTAL_FLIP | VERTICAL_FLIP):
        pixels = cv2.flip(pixels, {HORIZONTAL_FLIP: 1, VERTICAL_FLIP: 0}.get(flips, -1))
    return cv2.transpose(pixels) if orientation & TRANSPOSE else pixels


def reorient_boxes(
    boxes: np.ndarray, image_size: Sequence[float] | np.ndarray, orientation: int
) -> np.ndarray:
    """Return the (n, 5) `boxes` of an image after `reorient_pixels`."""
    boxes = boxes.astype(float)
    for axis, flip in enumerate((HORIZONTAL_FLIP, VERTICAL_FLIP)):
        if orientation & flip:
            boxes[:, axis] = image_size[axis] - boxes[:, axis] - boxes[:, axis + 2]
            boxes[:, 4] *= -1
    return boxes[:, [1, 0, 3, 2, 4]] * (1, 1, 1, 1, -1) if orientation & TRANSPOSE else boxes


def apply_photometric_jitter(
    images: np.ndarray, config: AugmentationConfig, rng: np.random.Generator
) -> np.ndarray:
    """Change the lighting of (n, height, width) grey or (n, height, width, 3) BGR `images`, all alike."""
    strength = config.lighting_strength
    if not strength and not config.grey_probability:
        return images
    pixels = images.reshape(-1, *images.shape[2:])
    saturation = (rng.random() >= config.grey_probability) * math.exp(
        strength * rng.uniform(-1, 1) * MAX_LOG_SATURATION
    )
    has_colour = saturation > 0 and pixels.ndim == 3
    gains = np.exp(
        strength * (rng.uniform(*LOG_GAIN_RANGE) + rng.normal(0, LOG_TINT_STD, (3, 1)) * has_colour)
    )
    if pixels.ndim == 3 and _sample_event(config.tint_probability, rng):
        cast = rng.normal(0, LOG_CAST_STD, (3, 1))
        gains *= np.exp(cast - cast.max() / 2)
    tone_curve = _sample_tone_curve(config, rng)
    mixing = (
        (saturation * np.eye(3) + (1 - saturation) * LUMA_WEIGHTS) * gains if pixels.ndim == 3 else gains[:1]
    )
    pixels = cv2.LUT(cv2.transform(pixels, mixing), tone_curve)

    if config.max_illumination_gradient:
        height, width = images.shape[1:3]
        slopes = (
            rng.uniform(-1, 1, (2, len(images), 1, 1)).astype(np.float32) * config.max_illumination_gradient
        )
        x, y = (np.arange(side, dtype=np.float32) / side - 0.5 for side in (width, height))
        shading = (1 + slopes[0] * x + slopes[1] * y[:, None]).reshape(-1, width)
        pixels = cv2.multiply(pixels, _match_channels(shading, pixels), dtype=cv2.CV_8U)
    if _sample_event(config.blur_probability, rng):
        side = (weight := rng.uniform(*BLUR_WEIGHT_RANGE)) / 4
        pixels = cv2.filter2D(pixels, -1, np.array([[0, side, 0], [side, 1 - weight, side], [0, side, 0]]))
    if _sample_event(config.noise_probability, rng):
        noise = rng.standard_normal(pixels.shape if has_colour else pixels.shape[:2], np.float32)
        noise = noise * rng.uniform(0, config.max_noise_std)
        pixels = cv2.add(pixels, _match_channels(noise, pixels), dtype=cv2.CV_8U)
    return pixels.reshape(images.shape)


def _sample_tone_curve(config: AugmentationConfig, rng: np.random.Generator) -> np.ndarray:
    curve = 255 * _TONE_RAMP ** math.exp(config.lighting_strength * rng.uniform(-1, 1) * MAX_LOG_GAMMA)
    if _sample_event(config.high_contrast_probability, rng):
        curve = ((curve - rng.uniform(*CONTRAST_PIVOT_RANGE)) * MAX_CONTRAST ** rng.random() + 128).clip(
            0, 255
        )
    return np.rint(curve).astype(np.uint8)


def _sample_event(probability: float, rng: np.random.Generator) -> bool:
    return bool(probability) and rng.random() < probability


def _match_channels(values: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    return values if values.ndim == pixels.ndim else cv2.merge([values] * 3)


def truncate_patches(patches: np.ndarray, config: TrainingConfig, rng: np.random.Generator) -> None:
    """Replicate a row or column outwards in some of the upright `patches`, as if the image ended there."""
    augmentation = config.augmentation
    if not augmentation.truncation_probability:
        return
    is_truncated = rng.random((len(patches), 4)) < augmentation.truncation_probability
    is_tight = np.array([_sample_event(augmentation.tight_crop_probability, rng) for _ in patches])
    for index, side in np.argwhere(is_truncated | is_tight[:, None]).tolist():
        patch, box_side = np.rot90(patches[index], side), config.box_size[1 - side % 2]
        margin = (len(patch) - box_side) / 2
        if is_tight[index]:
            row = int(margin + rng.uniform(*TIGHT_CROP_RANGE) * box_side)
        else:
            row = int(rng.random() * (margin + augmentation.max_truncation * box_side))
        patch[:row] = patch[row]


def occlude_windows(
    windows: np.ndarray, occluders: np.ndarray, probability: float, rng: np.random.Generator
) -> None:
    """Overwrite a rectangle of some `windows` with that of a random occluder.

    Both are (n, channels, h, w).
    """
    size = np.array(windows.shape[:1:-1])
    for start in range(0, len(windows), OCCLUSION_BATCH_SIZE):
        if rng.random() < probability:
            sides = (rng.uniform(*OCCLUDER_SIDE_RANGE, 2) * size).astype(int)
            corner, batch = rng.integers(size) - sides // 2, windows[start : start + OCCLUSION_BATCH_SIZE]
            (left, top), (right, bottom) = corner.clip(0), corner + sides
            indices = rng.integers(len(occluders), size=len(batch))
            batch[..., top:bottom, left:right] = occluders[indices, :, top:bottom, left:right]
