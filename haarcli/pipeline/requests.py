"""The options of a run, in the form that steps read."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from haarcli.jit import PackedArguments, create_record, create_records
from haarcli.pipeline.layout import LIMITS, THRESHOLDS

MAX_VALUE = 1 << 40  # beyond any side or window count, and exact as a float

type Request = PackedArguments[np.ndarray]


class ScanLimits(NamedTuple):
    """A field that is None is taken from each view's `ScanParams`. A size of 0x0 is no limit."""

    scale_factor: float | None = None
    min_size: tuple[int, int] | None = None
    max_size: tuple[int, int] | None = None
    downscale: float = 1  # from the image to its original, in whose pixels the sizes are
    jitter: float = 1  # a factor on every scale


def create_request(
    limits: ScanLimits,
    min_neighbors: Sequence[int] = (),
    min_scores: ArrayLike = -math.inf,
    label_min_scores: ArrayLike = -math.inf,
) -> Request:
    """The other arguments are the columns of THRESHOLDS, with a value for each group of views."""
    thresholds = create_records(
        THRESHOLDS,
        min_neighbors=[min(count, MAX_VALUE) for count in min_neighbors],
        min_score=min_scores,
        label_min_score=label_min_scores,
    )
    min_width, min_height, max_width, max_height = (
        min(max(side, -MAX_VALUE), MAX_VALUE) for size in limits[1:3] for side in size or (0, 0)
    )
    record = create_record(
        LIMITS,
        scale_factor=limits.scale_factor or 0,
        has_min_size=limits.min_size is not None,
        min_width=min_width,
        min_height=min_height,
        has_max_size=limits.max_size is not None,
        max_width=max_width or math.inf,
        max_height=max_height or math.inf,
        downscale=limits.downscale,
        jitter=limits.jitter,
    )
    return PackedArguments(record, thresholds)


DEFAULT_REQUEST = create_request(ScanLimits())
