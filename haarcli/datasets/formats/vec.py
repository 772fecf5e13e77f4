"""OpenCV's .vec: a header, then grey samples of equal size. It stores their area but not their shape."""

import logging
import math
import struct
from pathlib import Path

import numpy as np

from haarcli.errors import HaarError
from haarcli.filesystem import OutputType, PathLike, translate_os_errors, write_atomically

HEADER = struct.Struct("<ii4s")  # sample count, pixels per sample, and four bytes that OpenCV ignores
SIGNATURE = b"haar"  # in the ignored bytes; identifies a file that haar may replace
MAX_SAMPLE_SIDE = 1024  # pixels; far above any window size, so a larger area indicates another format

# Inferring the width. Vertically adjacent pixels are similar, so the mean absolute difference between
# pixels at a given lag has a local minimum where the lag is the width.
MIN_INFERRED_WIDTH = 4  # pixels; shorter lags measure horizontal similarity
MAX_ASPECT_RATIO = 16  # long side / short side; limits the candidate widths
INSPECTED_PIXEL_COUNT = 200_000  # approximate; samples are subsampled to bound the time
LOCAL_MINIMUM_RATIO = 0.97  # of the difference at adjacent lags; a shallower minimum may be noise
OVERRIDE_RATIO = 0.8  # of the difference at the assumed width; higher risks rejecting a correct width

log = logging.getLogger(__name__)


def read_vec(path: PathLike, size: tuple[int, int] | None = None) -> np.ndarray:
    """Return the samples as uint8 (n, height, width). Without `size`, they must be square."""
    with translate_os_errors(path):
        content = Path(path).read_bytes()
    stated_count, area, _ = HEADER.unpack_from(content) if len(content) >= HEADER.size else (0, 0, b"")
    if not 0 < area <= MAX_SAMPLE_SIDE**2:
        raise HaarError(f"{path}: is not a .vec file (its header gives no usable sample size)")
    dtype = _make_record_dtype(area)
    count, trailing_bytes = divmod(len(content) - HEADER.size, dtype.itemsize)
    if count == 0:
        raise HaarError(f"{path}: contains no samples")
    records = np.frombuffer(content, dtype, count, HEADER.size)
    is_corrupt = (records["separator"] != 0) | (records["pixels"].max(axis=1) > 255)
    if is_corrupt.any():
        raise HaarError(f"{path}, sample {is_corrupt.argmax() + 1}: is corrupt, or this is not a .vec file")
    pixels = records["pixels"].astype(np.uint8)
    width, height = _resolve_sample_size(path, pixels, size)
    if trailing_bytes:
        log.warning("%s: is truncated; using its %d complete samples", path, count)
    elif stated_count != count:
        log.warning("%s: contains %d samples, but its header states %d", path, count, stated_count)
    return pixels.reshape(count, height, width)


def write_vec(path: PathLike, samples: np.ndarray) -> None:
    """Write `samples`, which are uint8 (n, height, width)."""
    count, height, width = samples.shape
    records = np.zeros(count, _make_record_dtype(width * height))
    records["pixels"] = samples.reshape(count, -1)
    write_atomically(path, HEADER.pack(count, width * height, SIGNATURE) + records.tobytes())


def _has_signature(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(HEADER.size)[HEADER.size - len(SIGNATURE) :] == SIGNATURE


VEC_OUTPUT_TYPE = OutputType(".vec file", _has_signature)


def _make_record_dtype(area: int) -> np.dtype:
    return np.dtype([("separator", "u1"), ("pixels", "<u2", (area,))])


def _resolve_sample_size(path: PathLike, pixels: np.ndarray, size: tuple[int, int] | None) -> tuple[int, int]:
    """Return `size`, or a square by default, after checking it against `pixels`, which are (n, area)."""
    area = pixels.shape[1]
    side = math.isqrt(area)
    width, height = size or (side, side)
    matches_area = width > 0 and width * height == area
    inferred_width = _infer_width(pixels, width if matches_area else None)
    if matches_area and not inferred_width:
        return width, height
    message = f"{path}: its samples have {area} pixels"
    if likely_width := inferred_width or (side if side * side == area else None):
        message += f" and look like {likely_width}x{area // likely_width}"
    if size is None:
        raise HaarError(f"{message}; a .vec does not store their shape, so give it with --size WxH")
    if not matches_area:
        raise HaarError(f"{message}, which does not fit the size {width}x{height}")
    log.warning("%s, but are read as %dx%d", message, width, height)
    return width, height


def _infer_width(pixels: np.ndarray, assumed_width: int | None) -> int | None:
    """Return a width that is clearly likelier than `assumed_width`, or None."""
    area = pixels.shape[1]
    samples = pixels[:: 1 + pixels.size // INSPECTED_PIXEL_COUNT].astype(np.int16)

    def measure_difference(lag: int) -> float:
        return float(np.abs(samples[:, lag:] - samples[:, :-lag]).mean()) if lag < area else 0.0

    def is_local_minimum(lag: int) -> bool:
        adjacent = min(measure_difference(lag - 1), measure_difference(lag + 1))
        return measure_difference(lag) < LOCAL_MINIMUM_RATIO * adjacent

    widths = range(MIN_INFERRED_WIDTH, math.isqrt(MAX_ASPECT_RATIO * area) + 1)
    candidates = [w for w in widths if area % w == 0 and area <= MAX_ASPECT_RATIO * w * w]
    best = min(filter(is_local_minimum, candidates), key=measure_difference, default=None)
    if best is None or assumed_width is None:
        return best
    return best if measure_difference(best) < OVERRIDE_RATIO * measure_difference(assumed_width) else None
