"""Tracking one box through consecutive frames without a detector, by normalised cross-correlation."""

import math

import numpy as np
lazy import cv2

TEMPLATE_SIDE = 24  # samples across a box, whatever its size in pixels
SEARCH_RADIUS = 18  # samples around the predicted position; a larger range reaches neighbouring faces
OVERSAMPLING = 2  # points averaged for each sample, per axis, which suppresses noise and aliasing
MIN_CORRELATION = 0.7  # of a match; consecutive frames of one object are usually above 0.9
DISTANCE_PENALTY = 0.1  # correlation subtracted at SEARCH_RADIUS, so that ties resolve to the prediction
MIN_CONTRAST = 2.0  # standard deviation in 8-bit levels, below which a correlation measures only noise
MAX_UNMATCHED_DURATION = 0.2  # seconds for which the velocity is extrapolated without a match
TIME_TOLERANCE = 1e-6  # seconds; absorbs the rounding of timestamps
MAX_CUT_CORRELATION = 0.5  # of the thumbnails on either side of a scene cut, at their best alignment
THUMBNAIL_SIDE = 48  # samples across a frame
THUMBNAIL_SEARCH_RADIUS = 8  # samples by which thumbnails are shifted, so that a fast pan is not a cut

_SEARCH_OFFSETS = np.arange(-SEARCH_RADIUS, SEARCH_RADIUS + 1) / SEARCH_RADIUS
_PENALTIES = DISTANCE_PENALTY * (_SEARCH_OFFSETS**2 + _SEARCH_OFFSETS[:, None] ** 2)


class PatchTracker:
    """Follows the content of a box, forwards or backwards in time. Points are complex numbers.

    Attributes:
        centre: The position in the latest frame.
        unmatched_duration: The seconds since the last match, in which `centre` was extrapolated.
        has_exited: Whether the box has left the frame.
    """

    def __init__(
        self, luma: np.ndarray, time: float, centre: complex, size: complex, velocity: complex
    ) -> None:
        """`size` is the width and the height, and `velocity` the initial estimate in pixels a second."""
        self.centre, self.unmatched_duration, self.has_exited = centre, 0.0, False
        self._is_after_cut = False
        self._luma, self._time, self._size, self._velocity = luma, time, size, velocity
        self._template = _sample_patch(luma, centre, size)

    @property
    def is_active(self) -> bool:
        is_lost = self.unmatched_duration > MAX_UNMATCHED_DURATION + TIME_TOLERANCE
        return not (self.has_exited or self._is_after_cut or is_lost)

    @property
    def is_centre_visible(self) -> bool:
        return not self._is_after_cut and self._is_in_frame(self._luma, 0)

    def update_position(self, luma: np.ndarray, time: float) -> None:
        """Move `centre` to the adjacent frame, whose pixels are `luma`."""
        elapsed = time - self._time
        self.centre += self._velocity * elapsed
        if self._is_in_frame(luma, 0) and (offset := self._match_template(luma)) is not None:
            self.centre += offset
            if elapsed:
                self._velocity += offset / (elapsed + math.copysign(self.unmatched_duration, elapsed))
            self._template, self.unmatched_duration = _sample_patch(luma, self.centre, self._size), 0.0
        else:
            self.unmatched_duration += abs(elapsed)
            self._is_after_cut = _is_scene_cut(self._luma, luma)
        self.has_exited = not self._is_in_frame(luma, self._size / 2)
        self._luma, self._time = luma, time

    def _is_in_frame(self, luma: np.ndarray, margin: complex) -> bool:
        height, width = luma.shape
        return (
            -margin.real <= self.centre.real <= width + margin.real
            and -margin.imag <= self.centre.imag <= height + margin.imag
        )

    def _match_template(self, luma: np.ndarray) -> complex | None:
        """Return the offset of the best match from `centre`, or None if it is below MIN_CORRELATION."""
        if not _has_contrast(self._template):
            return None
        region = _sample_patch(luma, self.centre, self._size, SEARCH_RADIUS)
        correlations = cv2.matchTemplate(region, self._template, cv2.TM_CCOEFF_NORMED)
        row, column = divmod(int(np.argmax(correlations - _PENALTIES)), len(correlations))
        if correlations[row, column] < MIN_CORRELATION:
            return None
        x = _interpolate_peak(correlations[row], column) - SEARCH_RADIUS
        y = _interpolate_peak(correlations[:, column], row) - SEARCH_RADIUS
        return complex(x * self._size.real, y * self._size.imag) / TEMPLATE_SIDE


def _sample_patch(luma: np.ndarray, centre: complex, size: complex, padding: int = 0) -> np.ndarray:
    """Return TEMPLATE_SIDE samples across a box, and `padding` more on each side."""
    side = TEMPLATE_SIDE + 2 * padding
    point_count, step = OVERSAMPLING * side, size / (OVERSAMPLING * TEMPLATE_SIDE)
    first = centre - step * (point_count - 1) / 2 - (0.5 + 0.5j)  # in OpenCV, integers are pixel centres
    last = first + step * point_count
    # Only the surrounding region is passed, because warpAffine rejects sides of 32,767 pixels or more.
    left = min(max(int(first.real), 0), luma.shape[1] - 1)
    top = min(max(int(first.imag), 0), luma.shape[0] - 1)
    region = luma[top : max(int(last.imag), top) + 2, left : max(int(last.real), left) + 2]
    matrix = np.array([[step.real, 0, first.real - left], [0, step.imag, first.imag - top]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    points = cv2.warpAffine(region, matrix, (point_count,) * 2, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return cv2.resize(points, (side, side), interpolation=cv2.INTER_AREA)


def _has_contrast(patch: np.ndarray) -> bool:
    return bool(cv2.meanStdDev(patch)[1].item() >= MIN_CONTRAST)


def _interpolate_peak(values: np.ndarray, index: int) -> float:
    """Return the position of the vertex of the parabola through `values[index]` and its neighbours."""
    if not 0 < index < len(values) - 1:
        return index
    before, peak, after = values[index - 1 : index + 2].tolist()
    curvature = before - 2 * peak + after
    return index + (min(max((before - after) / (2 * curvature), -0.5), 0.5) if curvature < 0 else 0)


def _is_scene_cut(luma: np.ndarray, other: np.ndarray) -> bool:
    """Return whether two frames are unrelated. A frame without contrast, as in a flash, is no evidence."""
    first, second = (
        cv2.resize(
            cv2.resize(image, (OVERSAMPLING * THUMBNAIL_SIDE,) * 2),
            (THUMBNAIL_SIDE,) * 2,
            interpolation=cv2.INTER_AREA,
        )
        for image in (luma, other)
    )
    inner = slice(THUMBNAIL_SEARCH_RADIUS, -THUMBNAIL_SEARCH_RADIUS)
    if not (_has_contrast(first[inner, inner]) and _has_contrast(second)):
        return False
    correlations = cv2.matchTemplate(second, first[inner, inner], cv2.TM_CCOEFF_NORMED)
    return bool(correlations.max() < MAX_CUT_CORRELATION)
