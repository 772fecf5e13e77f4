"""An endless sequence of images to mine: reoriented, joined into mosaics, and with positives pasted in."""

import math
from collections.abc import Sequence

import numpy as np

from haarcli.geometry import estimate_overlaps
from haarcli.media import resize_image
from haarcli.training.config.base import (
    MIRRORED_ORIENTATION_COUNT,
    ORIENTATION_COUNT,
    TrainingConfig,
)
from haarcli.training.data.augmentation import apply_photometric_jitter, reorient_boxes, reorient_pixels
from haarcli.training.data.dataset import BackgroundImage, PositiveCrop, TrainingSet, extract_random_region

MAX_MOSAIC_CELL_PIXELS = 20_000  # a smaller background has too few windows to be worth a scan of its own
MOSAIC_SIDE = 320  # pixels
MAX_MOSAIC_SIDE_CELLS = 10
PASTED_OBJECT_COUNT = 6  # attempts in each image
PASTED_SCALE_RANGE = (1.0, 2.5)  # object size over box size


class BackgroundSampler:
    """Samples the images at `indices` in a random order. Any thread may call it."""

    def __init__(
        self, data: TrainingSet, indices: Sequence[int], crops: Sequence[PositiveCrop], config: TrainingConfig
    ) -> None:
        self._data, self._crops, self._config = data, crops, config
        self._max_pixel_count = config.sampling.max_level_pixels * config.finest_scale**2
        self._order = np.random.default_rng(config.seed).permutation(indices).tolist()
        self._mosaic_indices = [
            index
            for index in self._order
            if index >= data.labelled_count and index not in data.rotated_indices
        ]

    def __len__(self) -> int:
        return len(self._order)

    def get_image_index(self, position: int) -> int:
        return self._order[position % len(self)]

    def is_labelled(self, position: int) -> bool:
        return self.get_image_index(position) < self._data.labelled_count

    def must_rotate(self, position: int) -> bool:
        return self.get_image_index(position) in self._data.rotated_indices

    def sample_image(self, position: int, rng: np.random.Generator) -> BackgroundImage | None:
        """Return the image at `position` in the sequence, or None if it is unreadable or unsuitable."""
        index, data, sampling = self.get_image_index(position), self._data, self._config.sampling
        if (image := data.load_background(index)) is None:
            return None
        if index < data.labelled_count:
            count = max(self._config.augmentation.orientation_count, sampling.min_labelled_orientation_count)
            orientation = rng.integers(count)
        elif self.must_rotate(position):
            orientation = rng.integers(MIRRORED_ORIENTATION_COUNT, ORIENTATION_COUNT)
        else:
            if sampling.builds_mosaics and math.prod(image.pixels.shape[:2]) < MAX_MOSAIC_CELL_PIXELS:
                image = self._build_mosaic(image, rng)
            is_reoriented = rng.random() < sampling.reorientation_probability
            orientation = rng.integers(ORIENTATION_COUNT if is_reoriented else MIRRORED_ORIENTATION_COUNT)
        if (pixel_count := self._max_pixel_count / image.downscale**2) < math.prod(image.pixels.shape[:2]):
            image = extract_random_region(image, pixel_count, rng)
        image = reorient_image(image, int(orientation))
        if sampling.paste_probability and rng.random() < sampling.paste_probability:
            return self._paste_objects(image, rng)
        return image

    def jitter_pixels(self, pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if not self._config.sampling.jitters_backgrounds:
            return pixels
        return apply_photometric_jitter(pixels[None], self._config.augmentation, rng)[0]

    def count_window_positions(self, max_count: int) -> int:
        """Count the window positions of the images at their own scale, up to `max_count`."""
        count = 0
        for image in filter(None, map(self._data.load_background, self._order)):
            count += int(
                (np.subtract(image.pixels.shape[1::-1], self._config.window_size) + 1).clip(0).prod()
            )
            if count >= max_count:
                return max_count
        return count

    def _build_mosaic(self, first: BackgroundImage, rng: np.random.Generator) -> BackgroundImage:
        height, width = first.pixels.shape[:2]
        row_count, column_count = (
            min(math.ceil(MOSAIC_SIDE / side), MAX_MOSAIC_SIDE_CELLS) for side in (height, width)
        )

        def sample_cell() -> np.ndarray:
            index = self._mosaic_indices[rng.integers(len(self._mosaic_indices))]
            image = self._data.load_background(index) or first
            return resize_image(image.pixels, (width, height))[:, :: (-1, 1)[rng.integers(2)]]

        rows = [np.hstack([sample_cell() for _ in range(column_count)]) for _ in range(row_count)]
        return first._replace(pixels=np.vstack(rows))

    def _paste_objects(self, image: BackgroundImage, rng: np.random.Generator) -> BackgroundImage:
        """Windows that cover only part of an object, or too much of its surroundings, are negatives too."""
        pixels, boxes = image.pixels.copy(), image.objects
        for index in rng.integers(len(self._crops), size=PASTED_OBJECT_COUNT):
            source, (x, y, width, height, angle) = self._crops[index].pixels, self._crops[index].box
            scale = self._config.object_size / math.sqrt(width * height) * rng.uniform(*PASTED_SCALE_RANGE)
            size = np.ceil(np.array([width, height]) * scale).astype(int)
            if angle or (max_corner := pixels.shape[1::-1] - size).min() < 0:
                continue
            left, top = rng.integers(max_corner + 1)
            box = np.array([[left, top, *size, 0]]) * image.downscale
            if not estimate_overlaps(box, boxes)[0].any():
                rows = slice(max(0, int(y - height / 2)), math.ceil(y + height / 2))
                columns = slice(max(0, int(x - width / 2)), math.ceil(x + width / 2))
                pixels[top : top + size[1], left : left + size[0]] = resize_image(
                    source[rows, columns], tuple(size)
                )
                boxes = np.concatenate([boxes, box])
        return image._replace(pixels=pixels, objects=boxes)


def reorient_image(image: BackgroundImage, orientation: int) -> BackgroundImage:
    """Apply the flips and the transposition that the bits of `orientation` name, to pixels and boxes."""
    size = np.multiply(image.pixels.shape[1::-1], image.downscale)
    regions = (reorient_boxes(boxes, size, orientation) for boxes in (image.objects, image.ignored))
    return BackgroundImage(reorient_pixels(image.pixels, orientation), image.downscale, *regions)
