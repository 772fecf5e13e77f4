"""Choosing the size of samples, and cropping undistorted samples from labelled images."""

import math
import statistics
from collections.abc import Iterable, Sequence

import numpy as np

from haarcli.datasets import MAX_SAMPLE_SIDE, LabelledImage
from haarcli.errors import HaarError
from haarcli.media import extract_boxes
from haarcli.model import Size
from haarcli.parallel import parallel_map, resolve_thread_count

DEFAULT_WINDOW_AREA = 24 * 24  # pixels; the window of Viola and Jones, and OpenCV's default
MAX_ASPECT_RATIO = 16  # of a default size, whose shorter side is then 6 pixels
MAX_MEASURED_CROP_COUNT = 200  # crops decoded to estimate their size; trades precision for loading time
MAX_SAMPLE_COUNT = 1_000_000  # bounds the running time after a mistyped count
MAX_TOTAL_PIXEL_COUNT = 250_000_000  # all samples are held in memory, at 1 byte per pixel


def crop_samples(
    images: Sequence[LabelledImage],
    size: Size | None = None,
    count: int | None = None,
    threads: int | None = None,
) -> np.ndarray:
    """Return upright grey crops of labelled objects, as uint8 (count, height, width).

    Args:
        images: The result of `read_labels`.
        size: (width, height). The default is the objects' median shape, at about the area of 24x24.
        count: The number of objects to take, from the first. The default is all.
        threads: The default is all cores.

    Example:
        >>> from haarcli.datasets import read_labels
        >>> from haarcli.samples import crop_samples
        >>> crop_samples(read_labels("labelled"), (24, 20), 3).shape
        (3, 20, 24)
    """
    selected_images: list[LabelledImage] = []
    total_count = 0
    for image in images:
        object_count = 1 if image.boxes is None else len(image.boxes)
        if object_count and (count is None or total_count < count):
            selected_images.append(image)
            total_count += object_count
    if not selected_images:
        raise HaarError("the labels contain no objects")
    count = min(total_count, count or total_count)
    sample_size = size or _infer_sample_size(selected_images)
    check_sample_limits(count, sample_size)

    def crop_objects(image: LabelledImage) -> list[np.ndarray]:
        boxes = None if image.boxes is None else image.boxes[:count]
        return extract_boxes(image.load(), boxes, sample_size)

    crops_by_image = parallel_map(crop_objects, selected_images, resolve_thread_count(threads))
    return np.array([crop for crops in crops_by_image for crop in crops][:count])


def measure_object_sizes(images: Sequence[LabelledImage]) -> np.ndarray:
    """Return the (n, 2) widths and heights of every box, and of evenly spaced images without boxes."""
    sizes = [image.boxes[:, 2:4] for image in images if image.boxes is not None]
    crops = [image for image in images if image.boxes is None]
    stride = len(crops) // MAX_MEASURED_CROP_COUNT + 1
    sizes += [np.array([image.load().shape[::-1]]) for image in crops[::stride]]
    return np.concatenate(sizes)


def compute_window_size(aspect: float, area: float = DEFAULT_WINDOW_AREA) -> Size:
    """Return the integer width and height that approximate `area` and the ratio `aspect`."""
    return round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))


def compute_default_size(aspect_ratios: Iterable[float]) -> Size:
    """Return the size that has the median of `aspect_ratios` and the default area."""
    median = statistics.median(aspect_ratios)
    return compute_window_size(min(max(median, 1 / MAX_ASPECT_RATIO), MAX_ASPECT_RATIO))


def check_sample_limits(count: int, size: Size) -> None:
    width, height = size
    if not 1 <= min(size) <= max(size) <= MAX_SAMPLE_SIDE:
        raise HaarError(f"a sample's sides must be from 1 to {MAX_SAMPLE_SIDE}, not {width}x{height}")
    if not 1 <= count <= MAX_SAMPLE_COUNT:
        raise HaarError(f"the number of samples must be from 1 to {MAX_SAMPLE_COUNT:,}, not {count:,}")
    if count * width * height > MAX_TOTAL_PIXEL_COUNT:
        raise HaarError(
            f"{count:,} samples of {width}x{height} are over the limit of {MAX_TOTAL_PIXEL_COUNT:,} pixels"
        )


def _infer_sample_size(images: list[LabelledImage]) -> Size:
    if (pixels := images[0].pixels) is not None:  # the samples of a .vec file keep their size
        return pixels.shape[1], pixels.shape[0]
    return compute_default_size(width / height for width, height in measure_object_sizes(images))
