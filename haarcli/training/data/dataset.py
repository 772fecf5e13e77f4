"""The decoded data of one class: a crop round each object, and a bounded cache of images to mine."""

import logging
import math
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from haarcli.datasets import NO_BOXES, LabelledImage
from haarcli.errors import HaarError
from haarcli.media import extract_boxes
from haarcli.model import Size
from haarcli.parallel import parallel_map
from haarcli.training.config.base import TrainingConfig, ViewPlan
from haarcli.training.data.images import get_boxes, has_background
from haarcli.training.data.inputs import Background

MAX_IMAGE_PIXELS = 2_000_000  # a larger image is too slow to decode again, so a part of it is cached
MIN_REGION_PIXELS = 200_000  # of such a part
# Beyond this, a background is cached only when it is read again. A short job never returns to most, and
# fresh memory costs half as much as decoding.
EAGER_CACHE_BYTES = 64 << 20
CROP_MARGIN = 8  # pixels of a pyramid level, beyond the circle that a rotating window sweeps

log = logging.getLogger(__name__)


class PositiveCrop(NamedTuple):
    """An object and its surroundings, from the octave of its image that the scan would sample."""

    pixels: np.ndarray
    box: np.ndarray  # centre x, centre y, width and height in the crop's pixels, then degrees
    image_index: int
    object_index: int  # among all objects of the class
    window: np.ndarray | None = None  # for grey views: the labelled box, resized to the window

    def flip_horizontally(self) -> PositiveCrop:
        box = self.box * (-1, 1, 1, 1, -1) + np.array([self.pixels.shape[1], 0, 0, 0, 0])
        return self._replace(pixels=cv2.flip(self.pixels, 1), box=box)


class BackgroundImage(NamedTuple):
    """An image to mine. Its (n, 5) boxes are in the pixels of the original image."""

    pixels: np.ndarray
    downscale: int  # the original's size over that of `pixels`
    objects: np.ndarray = NO_BOXES
    ignored: np.ndarray = NO_BOXES


class TrainingSet:
    """`images` has the labelled images, then the backgrounds. `crops` has a list for each plan."""

    def __init__(
        self,
        labelled_images: Sequence[LabelledImage],
        backgrounds: Sequence[Background],
        plans: Sequence[ViewPlan],
        threads: int,
        detail: float = 1.0,
    ) -> None:
        """Images keep `detail` times the resolution that the smallest window of `plans` needs."""
        self._plans, config = plans, plans[0].config
        self._config: TrainingConfig = config
        self.images = [*labelled_images, *(background.image for background in backgrounds)]
        self.labelled_count = len(labelled_images)
        self.rotated_indices = {
            index
            for index, background in enumerate(backgrounds, self.labelled_count)
            if background.must_rotate
        }
        self.minable_indices = [
            index
            for index, image in enumerate(self.images)
            if index >= self.labelled_count
            or (config.sampling.mines_labelled_images and has_background(image))
        ]
        self._boxes = [get_boxes(image) for image in labelled_images]
        self.object_counts = np.array([len(boxes) for boxes in self._boxes] + [0] * len(backgrounds))
        self._object_starts = np.append(0, self.object_counts.cumsum())

        min_scale = min(
            (plan.config.scan_params.min_size or (1, 1))[0] / plan.config.box_size[0] for plan in plans
        )
        self._first_octave = max(0, int(math.log2(min_scale / config.scan_params.scale_factor / detail)))
        self._cache: dict[int, BackgroundImage | None] = {}
        self._cached_bytes, self._read_indices = 0, set[int]()
        self._reporting_threads: dict[int, int] = {}  # by unreadable background, so that it is logged once

        rng = np.random.default_rng(config.seed)
        self._object_masks = [
            mask & (rng.random(len(mask)) < plan_config.max_object_count / mask.sum())
            for plan_config, mask in plans
        ]
        crops_by_image = parallel_map(self._extract_crops, range(self.labelled_count), threads)
        self.crops = [
            [crop for crops in crops_by_image for crop in crops[index]] for index in range(len(plans))
        ]

    def load_background(self, index: int) -> BackgroundImage | None:
        """Return the image at `index`, or None for an unreadable background."""
        with suppress(KeyError):
            return self._cache[index]
        try:
            return self._prepare_background(index, self.images[index].load(colour=self._config.uses_colour))
        except HaarError as error:
            if index < self.labelled_count:
                raise
            thread_id = threading.get_ident()
            if self._reporting_threads.setdefault(index, thread_id) == thread_id:  # atomic
                log.warning("Skipping a background: %s", error)
            return self._cache.setdefault(index, None)

    def _prepare_background(self, index: int, pixels: np.ndarray) -> BackgroundImage:
        image, sampling, octave = self.images[index], self._config.sampling, self._first_octave
        excess = pixels.shape[0] * pixels.shape[1] / MAX_IMAGE_PIXELS
        if excess > 1 and sampling.downscales_large_images:
            octave = max(octave, math.ceil(math.log(excess, 4)))
        objects = NO_BOXES if image.boxes is None else image.boxes
        background = BackgroundImage(halve_image(pixels, octave), 2**octave, objects, image.ignored)
        if excess > 1 and not sampling.downscales_large_images:
            budget = sampling.cache_bytes / 3 / len(self.minable_indices)
            pixel_count = np.clip(budget, MIN_REGION_PIXELS, MAX_IMAGE_PIXELS)
            background = extract_random_region(background, pixel_count, np.random.default_rng(index))
        is_reused = excess > 1 or index < self.labelled_count or index in self._read_indices
        if self._cached_bytes < (sampling.cache_bytes if is_reused else EAGER_CACHE_BYTES):
            self._cache[index] = background
            self._cached_bytes += background.pixels.size
        self._read_indices.add(index)
        return background

    def _extract_crops(self, index: int) -> list[list[PositiveCrop]]:
        """Return the crops of one image, for each plan."""
        image, boxes, (start, end) = (
            self.images[index],
            self._boxes[index],
            self._object_starts[index : index + 2],
        )
        selections = [np.flatnonzero(mask[start:end]).tolist() for mask in self._object_masks]
        if not any(selections):
            return [[] for _ in selections]
        octaves = [image.load(colour=self._config.uses_colour)]
        if self._config.sampling.mines_labelled_images and has_background(image):
            self._prepare_background(index, octaves[0])

        @cache  # views with equal windows share their crops
        def extract_crop(row: int, window_size: Size, object_size: float) -> PositiveCrop:
            pixels, box = _extract_region(octaves, boxes[row], window_size, object_size, image.boxes is None)
            window = None
            if not self._config.uses_colour:
                box_row = None if image.boxes is None else boxes[row, None]
                [window] = extract_boxes(octaves[0], box_row, window_size, self._config.scan_params.context)
            return PositiveCrop(pixels, box, index, int(start + row), window)

        return [
            [extract_crop(row, config.window_size, config.object_size) for row in rows]
            for (config, _), rows in zip(self._plans, selections, strict=True)
        ]


def halve_image(pixels: np.ndarray, count: int) -> np.ndarray:
    """Halve an image `count` times, as the channel scan does. A side of one pixel is kept."""
    for _ in range(count):
        height, width = (max(1, side // 2) for side in pixels.shape[:2])
        pixels = cv2.resize(pixels[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA)
    return pixels


def extract_random_region(
    image: BackgroundImage, pixel_count: float, rng: np.random.Generator
) -> BackgroundImage:
    size = np.array(image.pixels.shape[1::-1])
    sides = np.ceil(size * min(1, math.sqrt(pixel_count / size.prod()))).astype(int)
    x, y = rng.integers(size - sides + 1)
    offset = np.array([x, y, 0, 0, 0]) * image.downscale
    pixels = image.pixels[y : y + sides[1], x : x + sides[0]].copy()
    return BackgroundImage(pixels, image.downscale, image.objects - offset, image.ignored - offset)


def _extract_region(
    octaves: list[np.ndarray], box: np.ndarray, window_size: Size, object_size: float, reflects_border: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels and box of a `PositiveCrop`. `octaves` is extended as far as needed."""
    scale = math.sqrt(box[2] * box[3]) / object_size
    octave = int(np.clip(math.log2(scale), 0, min(octaves[0].shape[:2]).bit_length() - 1))
    while len(octaves) <= octave:
        octaves.append(halve_image(octaves[-1], 1))
    x, y, width, height, angle = box.tolist()
    centred_box = np.array([x + width / 2, y + height / 2, width, height, angle * 2**octave]) / 2**octave
    radius = math.ceil((math.hypot(*window_size) / 2 + CROP_MARGIN) * scale / 2**octave)
    row_count, column_count = octaves[octave].shape[:2]
    column, row = (
        min(max(int(centred_box[0]), 0), column_count - 1),
        min(max(int(centred_box[1]), 0), row_count - 1),
    )
    left, top = max(column - radius, 0), max(row - radius, 0)
    pixels = octaves[octave][top : row + radius + 1, left : column + radius + 1]
    centred_box[:2] -= left, top
    if not reflects_border:  # warping will replicate it, as the scan does
        return pixels.copy(), centred_box
    pad_x, pad_y = max(radius - column_count // 2, 0), max(radius - row_count // 2, 0)
    centred_box[:2] += pad_x, pad_y
    return cv2.copyMakeBorder(pixels, pad_y, pad_y, pad_x, pad_x, cv2.BORDER_REFLECT), centred_box
