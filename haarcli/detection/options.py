"""The options of a detector, and their validation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from haarcli.errors import HaarError
from haarcli.geometry import wrap_angle
from haarcli.model import MAX_ANGLES, Size
from haarcli.parallel import resolve_thread_count
from haarcli.rotation import DIRECTIONS

Angles = str | float | Sequence[float] | None


@dataclass(frozen=True)
class Options:
    """The arguments of `Detector`. For None, each view's scan parameters apply."""

    scale_factor: float | None = None
    min_neighbors: int | None = None
    min_score: float | None = None
    min_size: Size | None = None
    max_size: Size | None = None
    angles: Any = None  # given as `Angles`; stored as a tuple of degrees
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.scale_factor is not None:
            check_scale_factor(self.scale_factor)
        neighbors, score = self.min_neighbors, self.min_score
        if neighbors is not None and not (isinstance(neighbors, Integral) and neighbors >= 0):
            raise HaarError(f"min_neighbors must be an integer, 0 or more, not {neighbors!r}")
        if score is not None and not (isinstance(score, Real) and not math.isnan(score)):
            raise HaarError(f"min_score must be a number, not {score!r}")
        min_size, max_size = _parse_size("min_size", self.min_size), _parse_size("max_size", self.max_size)
        if max_size and any(max_size) and not all(max_size):
            raise HaarError(f"max_size {max_size[0]}x{max_size[1]} has a side of 0")
        if (
            min_size
            and max_size
            and any(max_size)
            and (min_size[0] > max_size[0] or min_size[1] > max_size[1])
        ):
            raise HaarError("min_size {}x{} is larger than max_size {}x{}".format(*min_size, *max_size))
        if self.threads is not None:
            resolve_thread_count(self.threads)
        angles = None if self.angles is None else parse_angles(self.angles)
        for name, value in (("min_size", min_size), ("max_size", max_size), ("angles", angles)):
            object.__setattr__(self, name, value)


def check_scale_factor(factor: Any) -> None:
    if not (isinstance(factor, float | Real) and 1 < float(factor) < math.inf):
        raise HaarError(f"the scale factor must be a number above 1, not {factor!r}")


def _parse_size(name: str, size: Any) -> Size | None:
    """Return (width, height) from a pair or one side. As in OpenCV, 0x0 means no limit."""
    if size is None:
        return None
    try:
        width, height = map(int, (size, size) if isinstance(size, Integral) else size)
    except TypeError, ValueError, OverflowError:
        width = height = -1
    if isinstance(size, str) or min(width, height) < 0:
        raise HaarError(f"{name} must be (width, height) in pixels, not {size!r}")
    return width, height


def parse_angles(angles: Angles) -> tuple[float, ...]:
    """Return the sorted angles to scan. "all" and "FROM:TO" use DIRECTIONS, which are the fastest."""
    if angles is None:
        return (0.0,)
    try:
        if isinstance(angles, str) and angles.strip().lower() == "all":
            degrees = list(DIRECTIONS)
        elif isinstance(angles, str):
            degrees = [
                angle for part in angles.split(",") for angle in _expand_range(*map(float, part.split(":")))
            ]
        else:
            degrees = (
                [float(angles)]
                if isinstance(angles, Real | float | int)
                else [float(angle) for angle in angles]
            )
    except TypeError, ValueError:
        degrees = []
    if not degrees or not all(map(math.isfinite, degrees)):
        raise HaarError(
            f"angles must be 'all', a list such as -30,0,30 or a range such as -45:45, not {angles!r}"
        )
    if len(degrees) > MAX_ANGLES:
        raise HaarError(f"{len(degrees)} angles were given; the limit is {MAX_ANGLES}")
    return tuple(sorted({round(wrap_angle(angle), 9) for angle in degrees}))


def _expand_range(start: float, end: float | None = None) -> list[float]:
    """Return the directions nearest to any angle on the counter-clockwise arc from `start` to `end`."""
    if end is None:
        return [start]
    if not math.isfinite(end - start):
        raise ValueError
    arc = end - start if end >= start else (end - start) % 360
    ends = [
        min(DIRECTIONS, key=lambda direction: abs(wrap_angle(direction - angle))) for angle in (start, end)
    ]
    return ends + [direction for direction in DIRECTIONS if (direction - start) % 360 <= arc]
