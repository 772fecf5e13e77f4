"""The values of Haar features on images, at any angle."""

from collections.abc import Sequence

import numpy as np

from haarcli.errors import HaarError
from haarcli.features.pools import FeaturePool, Features, HaarFeature, build_model_features, parse_features
from haarcli.features.rotated_windows import extract_rotated_windows
from haarcli.features.validation import check_pixels
from haarcli.model import MAX_ROTATED_PIXELS, Size, check_rotation, lattices, orient_features, snap_angle
from haarcli.parallel import parallel_map, resolve_thread_count, split_range
from haarcli.ranges import Range
from haarcli.scan import HaarFeatureEvaluator, write_feature_values

# The result is computed in blocks, which bounds the memory of compiled features and enlarged windows.
BLOCK_FEATURE_COUNT = 4096  # enough to repay integrating the images again for each block
BLOCK_IMAGE_COUNT = 1024  # enough to repay compiling the features again for each block
_MARGIN_RANGE = Range(0, 10_000, is_integer=True)  # pixels


def compute_haar_features(
    images: np.ndarray | Sequence[np.ndarray],
    features: Features,
    *,
    angle: float = 0,
    pair: str = "nearest",
    margin: int = 0,
    normalise: bool = False,
    threads: int | None = None,
) -> np.ndarray:
    """Compute the value of each feature on each image.

    With an `angle`, the features are rotated about the window's centre, as by `haar rotate`. Their values on
    an object at that angle then approximate their upright values on the upright object. Multiples of 90
    degrees are exact. Between two lattice directions, a value is the blend of a pair of equivalent features
    (PEF), one on each direction.

    Args:
        images: (image_count, height, width) uint8 pixels, or a list of such images. Each is one window.
            At 90 and -90 degrees, the height and the width may be swapped.
        features: A `FeaturePool`, a `HaarFeature`, or a list of features with one window size.
        angle: Any number of degrees, counter-clockwise on screen.
        pair: "nearest" blends the nearest two of 16 directions, and "0/45" only multiples of 45 degrees.
        margin: The pixels by which the images extend beyond the window on every side. Rotated features
            read them; where they extend beyond the image too, its border is replicated.
        normalise: Correct the lighting: divide by the area and the standard deviation of the window without
            its one-pixel border. A cascade compares this value with its thresholds. A window without
            contrast gives 0.
        threads: The default is all cores.

    Returns:
        (image_count, feature_count) float32 values. Without `normalise` and `angle`, a pool's values are
        exact up to 2**24, which no feature in a window of 256x256 exceeds.

    Raises:
        HaarError: The type or the size of `images` is wrong, `angle` is not finite, the window is too large
            to rotate or normalise, or another argument is invalid.

    Example:
        >>> import numpy as np
        >>> from haarcli.features import compute_haar_features, enumerate_haar_features
        >>> images = np.random.default_rng(0).integers(0, 256, (10, 24, 24), np.uint8)
        >>> pool = enumerate_haar_features(24)[::100]
        >>> values = compute_haar_features(images, pool)
        >>> values.shape
        (10, 2430)
        >>> rotated_images = np.rot90(images, axes=(1, 2))
        >>> np.array_equal(compute_haar_features(rotated_images, pool, angle=90), values)
        True

    References:
        Lienhart and Maydt (2002), sections 2.1 and 2.3. Barczak, Johnson and Messom (2006), section 2.3.
    """
    check_rotation(angle, pair)
    _MARGIN_RANGE.check_value("margin", margin)
    angle, margin, thread_count = snap_angle(float(angle)), int(margin), resolve_thread_count(threads)
    sequence, size = parse_features(features)
    pixels = _stack_images(images, size or (1, 1), margin)
    if size is None:
        return np.empty((len(pixels), 0), np.float32)
    _check_image_size(pixels, size, margin, angle)
    if normalise and lattices.count_pixels(lattices.get_inner_rect(*size)) > MAX_ROTATED_PIXELS:
        raise HaarError(f"a {size[0]}x{size[1]} window is too large to normalise; up to 259x259 always fits")
    if margin and not angle:
        pixels = pixels[:, margin:-margin, margin:-margin]
    values = _allocate_values(len(pixels), len(sequence))

    def compute_blocks(blocks: list[tuple[slice, slice]]) -> None:
        evaluator = None
        if isinstance(sequence, FeaturePool) and not angle:
            evaluator = HaarFeatureEvaluator(sequence._source, 1, normalise=normalise)
        for rows, columns in blocks:
            block_features, output = sequence[columns], values[rows, columns]
            if evaluator and isinstance(block_features, FeaturePool):
                evaluator.write_values(pixels[rows], block_features._get_rows(), output)
            else:
                _write_general_values(pixels[rows], block_features, size, angle, pair, normalise, output)

    blocks = [
        (slice(row, row + BLOCK_IMAGE_COUNT), slice(column, column + BLOCK_FEATURE_COUNT))
        for row in range(0, len(pixels), BLOCK_IMAGE_COUNT)
        for column in range(0, len(sequence), BLOCK_FEATURE_COUNT)
    ]
    tasks = [blocks[span.start : span.stop] for span in split_range(len(blocks), thread_count, 1)]
    parallel_map(compute_blocks, tasks, thread_count)
    return values


def _stack_images(images: np.ndarray | Sequence[np.ndarray], size: Size, margin: int) -> np.ndarray:
    if isinstance(images, list | tuple):
        for index, image in enumerate(images):
            check_pixels(f"images[{index}]", image)
            if image.shape != images[0].shape:
                raise HaarError(
                    f"images[{index}] has the shape {image.shape}, but images[0] has {images[0].shape}"
                )
        images = (
            np.stack(images)
            if images
            else np.empty((0, size[1] + 2 * margin, size[0] + 2 * margin), np.uint8)
        )
    check_pixels("images", images, ("image_count", "height", "width"))
    return np.asarray(images)


def _check_image_size(pixels: np.ndarray, size: Size, margin: int, angle: float) -> None:
    actual, expected = pixels.shape[:0:-1], (size[0] + 2 * margin, size[1] + 2 * margin)
    if actual != expected and not (abs(angle) == 90 and actual == expected[::-1]):
        raise HaarError(
            "images are {}x{}, but a {}x{} window with a margin of {} needs {}x{}".format(
                *actual, *size, margin, *expected
            )
        )


def _allocate_values(image_count: int, feature_count: int) -> np.ndarray:
    try:
        return np.empty((image_count, feature_count), np.float32)
    except MemoryError:
        raise HaarError(
            f"the values of {feature_count:,} features on {image_count:,} images do not fit in memory; "
            "pass a slice of the pool, or fewer images"
        ) from None


def _write_general_values(
    images: np.ndarray,
    features: FeaturePool | Sequence[HaarFeature],
    size: Size,
    angle: float,
    pair: str,
    normalise: bool,
    output: np.ndarray,
) -> None:
    """Write the values of features that need not have the shape of a prototype."""
    model_features = build_model_features(features)
    norm_rect = inner_rect = lattices.get_inner_rect(*size)
    if angle:
        window = orient_features(model_features, size, angle, pair)
        model_features, norm_rect = window.features, window.normalisation_rect
        images = extract_rotated_windows(images, window)
    if normalise:
        write_feature_values(model_features, images, norm_rect, 1.0, output)
    else:  # an enlarged window has more pixels
        area_ratio = float(lattices.count_pixels(inner_rect) / lattices.count_pixels(norm_rect))
        write_feature_values(model_features, images, None, area_ratio, output)
