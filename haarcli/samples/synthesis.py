"""Synthetic positives: randomly distorted cut-outs, composited over background images."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np

from haarcli.datasets import WarningLimiter
from haarcli.errors import HaarError
from haarcli.filesystem import SAMPLE, PathLike
from haarcli.media import (
    convert_to_colour,
    convert_to_gray,
    read_image,
    read_raster,
    resize_image,
    write_image,
)
from haarcli.model import Size
from haarcli.parallel import parallel_map, resolve_thread_count
from haarcli.samples.crops import check_sample_limits, compute_default_size
from haarcli.samples.output import (
    GROUND_TRUTH_FILE_NAME,
    GROUND_TRUTH_HEADER,
    check_samples_output,
    format_sample_name,
    replace_sample_directory,
)

MAX_CUTOUT_SIDE = 1024  # pixels; a larger cut-out is downscaled, which bounds memory and warping time
MIN_MIPMAP_SIDE = 16  # pixels; a smaller level is not halved again, since it is already cheap to warp
MAX_TRANSPARENT_ALPHA = 16  # of 255; fainter pixels, such as compression noise, are outside the object
SUPERSAMPLING_FACTOR = 2  # per axis, for anti-aliasing; the cost grows with its square
CAMERA_DISTANCE = 3  # in diagonals of the object; a shorter distance gives stronger perspective
MAX_OUT_OF_PLANE_ANGLE = 80  # degrees; at 90 a flat object projects to a line


@dataclass(frozen=True)
class Distortion:
    """The bounds of the random distortions.

    Args:
        max_x_angle, max_y_angle: The out-of-plane rotations, in degrees.
        max_z_angle: The in-plane rotation, in degrees.
        max_brightness: The brightness offset, in grey levels.
        invert: The fraction of copies with inverted intensities.
    """

    max_x_angle: float = 20  # pitch
    max_y_angle: float = 20  # yaw
    max_z_angle: float = 10  # roll
    max_brightness: float = 40  # grey levels added or subtracted
    invert: float = 0  # the probability of inverting the intensities

    def __post_init__(self) -> None:
        limits = {
            "max_x_angle": MAX_OUT_OF_PLANE_ANGLE,
            "max_y_angle": MAX_OUT_OF_PLANE_ANGLE,
            "max_z_angle": 180,
            "max_brightness": 255,
            "invert": 1,
        }
        for name, limit in limits.items():
            if not 0 <= getattr(self, name) <= limit:
                raise HaarError(f"{name} must be from 0 to {limit}, not {getattr(self, name)}")


class Cutout:
    """An image of the object alone. Its alpha channel says what is transparent.

    Args:
        path: The image file.
        colour: A BGR colour to make transparent.
        threshold: The tolerance around `colour`, in each channel.
    """

    def __init__(self, path: Path, colour: tuple[int, int, int] | None = None, threshold: int = 30) -> None:
        pixels, alpha = _read_pixels_and_alpha(path)
        if colour is not None:
            alpha[cv2.absdiff(pixels, np.full_like(pixels, colour)).max(axis=2) <= threshold] = 0
        x, y, width, height = cv2.boundingRect((alpha > MAX_TRANSPARENT_ALPHA).astype(np.uint8))
        if min(width, height) < 2:
            raise HaarError(f"{path}: is empty after its background is removed")
        self.aspect_ratio = width / height
        # Premultiplied alpha keeps the removed background from bleeding into the edge.
        premultiplied = np.dstack([cv2.multiply(convert_to_gray(pixels), alpha, scale=1 / 255), alpha])
        scale = min(1, MAX_CUTOUT_SIDE / max(width, height))
        self._mipmaps = [_scale_image(premultiplied[y : y + height, x : x + width], scale).astype(np.float32)]
        while min(self._mipmaps[-1].shape[:2]) >= MIN_MIPMAP_SIDE:
            self._mipmaps.append(_scale_image(self._mipmaps[-1], 0.5))
        self._hull = _compute_unit_hull(self._mipmaps[0][..., 1])

    def composite_over_patch(
        self, patch: np.ndarray, distortion: Distortion, rng: np.random.Generator
    ) -> np.ndarray:
        """Return `patch` with a distorted copy of the object, centred and scaled to fit."""
        height, width = patch.shape
        canvas_size = (SUPERSAMPLING_FACTOR * width, SUPERSAMPLING_FACTOR * height)
        mipmap = next(
            (level for level in self._mipmaps[::-1] if level.shape[1] >= canvas_size[0]), self._mipmaps[0]
        )
        homography = self._sample_homography(distortion, rng)
        hull = cv2.perspectiveTransform(self._hull, homography)[0]
        low, high = hull.min(axis=0), hull.max(axis=0)
        extent = max((high - low) / (self.aspect_ratio, 1)) * np.array([self.aspect_ratio, 1])
        offset = (canvas_size - (low + high) * canvas_size / extent) / 2 - 0.5
        to_canvas = _build_scaling_matrix(canvas_size / extent, offset)
        pixel_size = 1 / np.array(mipmap.shape[1::-1])
        to_unit_square = _build_scaling_matrix(pixel_size, pixel_size / 2)
        warped = cv2.warpPerspective(mipmap, to_canvas @ homography @ to_unit_square, canvas_size)
        grey, alpha = resize_image(warped, (width, height)).transpose(2, 0, 1)
        if rng.random() < distortion.invert:
            grey = alpha - grey
        grey = np.clip(grey + rng.uniform(-1, 1) * distortion.max_brightness * alpha / 255, 0, alpha)
        return (grey + patch * (1 - alpha / 255)).round().clip(0, 255).astype(np.uint8)

    def _sample_homography(self, distortion: Distortion, rng: np.random.Generator) -> np.ndarray:
        """Return the homography from the unit square to the projection of the randomly rotated object."""
        max_angles = (distortion.max_x_angle, distortion.max_y_angle, distortion.max_z_angle)
        rotation_vectors = np.diag(np.radians(max_angles) * rng.uniform(-1, 1, 3))
        pitch, yaw, roll = (cv2.Rodrigues(vector)[0] for vector in rotation_vectors)
        projection = roll @ yaw @ pitch
        projection[:, 2] = (0, 0, CAMERA_DISTANCE * math.hypot(self.aspect_ratio, 1))
        sides = np.array([self.aspect_ratio, 1])
        return projection @ _build_scaling_matrix(sides, -sides / 2)


@dataclass(frozen=True)
class Synthesiser:
    """Pastes distorted cut-outs on backgrounds, as `haar samples --cutout` does.

    Args:
        cutouts: A list of `Cutout`, used in round-robin order.
        backgrounds: Image files, used likewise.
        distortion: A `Distortion`.
        seed: The random seed.
        threads: The default is all cores. The result does not depend on it.

    Example:
        >>> from pathlib import Path
        >>> from haarcli.samples import Cutout, Synthesiser
        >>> Synthesiser([Cutout(Path("logo.png"))]).samples(50, (24, 20)).shape
        (50, 20, 24)
    """

    cutouts: Sequence[Cutout]
    backgrounds: Sequence[Path] = ()
    distortion: Distortion = field(default_factory=Distortion)
    seed: int = 0
    threads: int | None = None

    def samples(self, count: int, size: Size | None = None) -> np.ndarray:
        """Return uint8 (count, height, width). Without `backgrounds`, each has a random uniform grey."""
        width, height = sample_size = self._resolve_size(count, size)

        def generate_sample(
            index: int, background: np.ndarray | None, rng: np.random.Generator
        ) -> np.ndarray:
            if background is None:
                patch = np.full((height, width), rng.integers(256), np.uint8)
            else:
                region = _sample_region(background, width / height, width, 1, rng)
                patch = resize_image(background[region], sample_size)
            return self.cutouts[index % len(self.cutouts)].composite_over_patch(patch, self.distortion, rng)

        return np.array(self._map_over_backgrounds(generate_sample, count, (1, 1)))

    def write_scenes(
        self,
        output_directory: PathLike,
        count: int,
        size: Size | None = None,
        max_scale: float = 0.7,
        *,
        overwrite: bool = False,
    ) -> None:
        """Write `count` full backgrounds with an object each, and a truth.csv, to `output_directory`.

        An object's width is between that of `size` and `max_scale` times the largest width that fits.
        """
        min_size = self._resolve_size(count, size)
        if not self.backgrounds:
            raise HaarError("write_scenes requires backgrounds")
        if not 0 < max_scale <= 1:
            raise HaarError(f"max_scale must be above 0 and at most 1, not {max_scale}")
        check_samples_output(output_directory, self.backgrounds, overwrite)
        with replace_sample_directory(output_directory) as staging_directory:

            def write_composite(index: int, background: np.ndarray | None, rng: np.random.Generator) -> str:
                """Write an image, and return its CSV row."""
                assert background is not None
                cutout, image = self.cutouts[index % len(self.cutouts)], background.copy()
                rows, columns = region = _sample_region(
                    image, cutout.aspect_ratio, min_size[0], max_scale, rng
                )
                image[region] = cutout.composite_over_patch(image[region], self.distortion, rng)
                name = format_sample_name(index, count, ".jpg")
                write_image(staging_directory / name, image, SAMPLE)
                height, width = image[region].shape
                return f"{name},{columns.start},{rows.start},{width},{height},0\n"

            csv_rows = self._map_over_backgrounds(write_composite, count, min_size)
            (staging_directory / GROUND_TRUTH_FILE_NAME).write_text("".join([GROUND_TRUTH_HEADER, *csv_rows]))

    def _resolve_size(self, count: int, size: Size | None) -> Size:
        size = size or compute_default_size(cutout.aspect_ratio for cutout in self.cutouts)
        check_sample_limits(count, size)
        return size

    def _map_over_backgrounds[Result](
        self,
        function: Callable[[int, np.ndarray | None, np.random.Generator], Result],
        count: int,
        min_size: Size,
    ) -> list[Result]:
        """Return `function(index, background, rng)` for each index below `count`.

        The indices with the same background form a task, so that the background is decoded once.
        """
        order = np.random.default_rng(self.seed).permutation(len(self.backgrounds))
        paths = [self.backgrounds[index] for index in order]
        task_count = min(count, len(paths)) or count
        errors: dict[Path, str] = {}

        def run_task(task_index: int) -> list[Result]:
            background = _load_usable_background(paths, task_index, min_size, errors) if paths else None
            return [
                function(index, background, np.random.default_rng([self.seed, index]))
                for index in range(task_index, count, task_count)
            ]

        results = parallel_map(run_task, range(task_count), resolve_thread_count(self.threads))
        warnings = WarningLimiter("backgrounds")
        for message in sorted(errors.values()):
            warnings.log_warning(f"{message}; skipped")
        return [results[index % task_count][index // task_count] for index in range(count)]


def _read_pixels_and_alpha(path: Path) -> tuple[np.ndarray, np.ndarray]:
    raster = read_raster(path)
    pixels, alpha = convert_to_colour(raster.get_original_pixels()), raster.data.get_8_bit_alpha()
    return pixels, np.full(pixels.shape[:2], 255, np.uint8) if alpha is None else alpha


def _compute_unit_hull(alpha: np.ndarray) -> np.ndarray:
    """Return the (1, n, 2) corners of the pixels on the object's convex hull, scaled to the unit square."""
    is_opaque = alpha > alpha.max() * (MAX_TRANSPARENT_ALPHA / 256)
    points = cv2.convexHull(cv2.findNonZero(is_opaque.astype(np.uint8)))
    corners = points.reshape(-1, 1, 2) + np.array([(0, 0), (1, 0), (0, 1), (1, 1)])
    return corners.reshape(1, -1, 2) / alpha.shape[::-1]


def _scale_image(image: np.ndarray, scale: float) -> np.ndarray:
    return resize_image(image, (math.ceil(image.shape[1] * scale), math.ceil(image.shape[0] * scale)))


def _build_scaling_matrix(scale: np.ndarray, offset: np.ndarray) -> np.ndarray:
    return np.array([[scale[0], 0, offset[0]], [0, scale[1], offset[1]], [0, 0, 1]])


def _load_usable_background(
    paths: list[Path], start_index: int, min_size: Size, errors: dict[Path, str]
) -> np.ndarray:
    """Return the first readable image of at least `min_size`, searching cyclically. Update `errors`."""
    for offset in range(len(paths)):
        if (path := paths[(start_index + offset) % len(paths)]) in errors:
            continue
        try:
            image = read_image(path, gray=True)
        except HaarError as error:
            errors[path] = str(error)
            continue
        if image.shape[1] >= min_size[0] and image.shape[0] >= min_size[1]:
            return image
        errors[path] = f"{path}: is smaller than {min_size[0]}x{min_size[1]}"
    raise HaarError(f"{errors[paths[0]]}; no other background is usable either")


def _sample_region(
    image: np.ndarray, aspect_ratio: float, min_width: int, max_scale: float, rng: np.random.Generator
) -> tuple[slice, slice]:
    """Return the rows and columns of a random box inside `image`, with a log-uniform width."""
    image_height, image_width = image.shape
    max_fitting_width = min(image_width, image_height * aspect_ratio)
    lower_bound = min(min_width, max_fitting_width)
    exact_width = lower_bound * math.pow(max(max_scale * max_fitting_width / lower_bound, 1), rng.random())
    width, height = max(round(exact_width), 1), max(round(exact_width / aspect_ratio), 1)
    x, y = rng.integers(image_width - width + 1), rng.integers(image_height - height + 1)
    return slice(y, y + height), slice(x, x + width)
