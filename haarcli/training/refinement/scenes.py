"""Scenes: labelled pixels under random flips, warps, crops and lighting.

A scene is a whole image, in which proposals are mined, or a small region round one object.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from haarcli.datasets import LabelledImage
from haarcli.geometry import compute_box_centres
from haarcli.parallel import parallel_map
from haarcli.training.config.refinement import RefinementConfig
from haarcli.training.data.augmentation import apply_photometric_jitter
from haarcli.training.data.dataset import BackgroundImage, halve_image

MAX_OBJECT_SIDE = 88  # pixels in an object's scene; a patch reads no more detail
OBJECT_SCENE_RADIUS = 1.1  # over the object's longer side; includes the patches of jittered boxes
MAX_TRUNCATION = 0.4  # of a box's side
TIGHT_MARGIN_RANGE = (-0.12, 0.25)  # of a box's side, between it and the border of a tight crop
MIN_VISIBLE_FRACTION = 0.5  # of a box's area; an object with less becomes an ignored region


class Scene(NamedTuple):
    """Boxes are in the scene's own pixels."""

    pixels: np.ndarray
    objects: np.ndarray  # (n, 5)
    classes: np.ndarray  # (n,) indices
    ignored: np.ndarray
    downscale: float = 1.0  # the size of the source image over that of `pixels`

    @classmethod
    def convert_image(cls, image: BackgroundImage, classes: np.ndarray) -> Scene:
        scale = np.array([*[1 / image.downscale] * 4, 1])
        return cls(image.pixels, image.objects * scale, classes, image.ignored * scale, image.downscale)


class ObjectScene(NamedTuple):
    """A region whose first object is at its centre."""

    image: BackgroundImage
    classes: np.ndarray
    image_index: int


def extract_object_scenes(
    images: Sequence[LabelledImage], classes: Sequence[np.ndarray], masks: Sequence[np.ndarray], threads: int
) -> list[ObjectScene]:
    """Return a scene for each object in `masks`. Those and `classes` have an array for each image."""

    def extract_from_image(index: int) -> list[ObjectScene]:
        image, scenes = images[index], []
        assert image.boxes is not None
        octaves, centres = [image.load(colour=True)], compute_box_centres(image.boxes)
        for row in np.flatnonzero(masks[index]):
            side = image.boxes[row, 2:4].max()
            octave = max(0, math.ceil(math.log2(side / MAX_OBJECT_SIDE)))
            while len(octaves) <= octave:
                octaves.append(halve_image(octaves[-1], 1))
            pixels, downscale, radius = octaves[octave], 2**octave, OBJECT_SCENE_RADIUS * side
            size = np.array(pixels.shape[1::-1])
            start = np.floor((centres[row] - radius) / downscale).clip(0, size - 1).astype(int)
            end = np.ceil((centres[row] + radius) / downscale).clip(start + 1, size).astype(int)
            distances = np.abs(centres - centres[row]).max(axis=1)
            distances[row] = -1
            rows = np.flatnonzero(distances < radius + image.boxes[:, 2:4].max(axis=1) / 2)
            rows, offset = rows[distances[rows].argsort()], np.append(start * downscale, (0, 0, 0))
            region = pixels[start[1] : end[1], start[0] : end[0]].copy()
            moved = BackgroundImage(region, downscale, image.boxes[rows] - offset, image.ignored - offset)
            scenes.append(ObjectScene(moved, classes[index][rows], index))
        return scenes

    indices = [index for index, mask in enumerate(masks) if mask.any()]
    return [scene for scenes in parallel_map(extract_from_image, indices, threads) for scene in scenes]


def augment_scene(
    scene: Scene, config: RefinementConfig, has_angles: bool, rng: np.random.Generator
) -> Scene:
    """Warp and relight `scene`. Boxes rotate with it if `has_angles`, and otherwise stay level."""
    if rng.random() < config.warp_probability:
        scene = _warp_scene(scene, config, has_angles, rng)
    return scene._replace(pixels=apply_photometric_jitter(scene.pixels[None], config.augmentation, rng)[0])


def _warp_scene(scene: Scene, config: RefinementConfig, has_angles: bool, rng: np.random.Generator) -> Scene:
    augmentation, size = config.augmentation, np.array(scene.pixels.shape[1::-1])
    degrees = augmentation.max_rotation * rng.uniform(-1, 1)
    resolution = config.min_resolution ** (rng.random() ** 2)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    stretch = math.exp(rng.normal(0, augmentation.stretch_std)) if not has_angles else 1.0
    linear = np.array([[cos * stretch, sin * stretch], [-sin / stretch, cos / stretch]]) * resolution
    new_size = np.ceil(size * resolution * (stretch, 1 / stretch)).clip(2)
    shift = new_size / 2 - linear @ size / 2
    matrix = np.column_stack([linear, shift + linear.sum(axis=1) / 2 - 0.5])
    pixels = cv2.warpAffine(
        scene.pixels, matrix, new_size.astype(int).tolist(), borderMode=cv2.BORDER_REPLICATE
    )

    boxes = np.concatenate([scene.objects, scene.ignored])
    centres = compute_box_centres(boxes) @ linear.T + shift
    if has_angles:
        boxes[:, 2:4] *= resolution
        boxes[:, 4] += degrees
    else:
        # The object is taken to be the ellipse in its box. A rectangle would enlarge the box too much.
        boxes[:, 2:4] = np.sqrt(boxes[:, 2:4] ** 2 @ linear.T**2)
    boxes[:, :2] = centres - boxes[:, 2:4] / 2
    objects, ignored = boxes[: len(scene.objects)], boxes[len(scene.objects) :]
    downscale = scene.downscale if config.rescales_objects else scene.downscale / resolution
    return Scene(pixels, objects, scene.classes, ignored, downscale)


def truncate_first_object(scene: Scene, rng: np.random.Generator) -> Scene:
    """Crop `scene`, so that its border cuts one side of its first object."""
    axis, is_far_side = rng.integers(2, size=2).tolist()
    start, side = scene.objects[0, axis::2][:2]
    depth, length = MAX_TRUNCATION * rng.random() * side, scene.pixels.shape[1 - axis]
    return _crop_scene(scene, axis, *((0, start + side - depth) if is_far_side else (start + depth, length)))


def crop_to_first_object(scene: Scene, rng: np.random.Generator) -> Scene:
    """Crop `scene` near all four sides of its first object, as in a close-up."""
    for axis, margins in enumerate(rng.uniform(*TIGHT_MARGIN_RANGE, (2, 2))):
        start, side = scene.objects[0, axis::2][:2]
        scene = _crop_scene(scene, axis, start - margins[0] * side, start + (1 + margins[1]) * side)
    return scene


def _crop_scene(scene: Scene, axis: int, start: float, stop: float) -> Scene:
    first, end = max(round(start), 0), round(stop)
    if min(end, scene.pixels.shape[1 - axis]) - first < 2:
        return scene
    offset = first * np.eye(5)[axis]
    pixels = scene.pixels[first:end] if axis else scene.pixels[:, first:end]
    return scene._replace(pixels=pixels, objects=scene.objects - offset, ignored=scene.ignored - offset)


def clip_objects(scene: Scene) -> Scene:
    """Clip level boxes to the scene, as labellers do at an image's border."""
    objects = scene.objects.copy()
    starts = objects[:, :2].clip(0)
    sides = np.minimum(objects[:, :2] + objects[:, 2:4], scene.pixels.shape[1::-1]) - starts
    is_visible = sides.clip(0).prod(axis=1) >= MIN_VISIBLE_FRACTION * objects[:, 2] * objects[:, 3]
    objects[:, :2], objects[:, 2:4] = starts, sides
    ignored = np.concatenate([scene.ignored, scene.objects[~is_visible]])
    return scene._replace(objects=objects[is_visible], classes=scene.classes[is_visible], ignored=ignored)
