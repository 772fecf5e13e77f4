"""The range of object sizes that a detector searches in an image."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from haarcli.detection.options import Options
from haarcli.model import Size, View
from haarcli.pipeline import ScanLimits
from haarcli.scan import list_box_sizes


class SizeRange(NamedTuple):
    """Object sizes in pixels. A size is the square root of a box's area."""

    minimum: float  # infinite if nothing is searched
    maximum: float

    @property
    def is_empty(self) -> bool:
        return self.minimum == math.inf


def compute_search_range(views: Iterable[View], image_size: Size, options: Options) -> SizeRange:
    """Return the sizes that `views` search, with `options`, in an image of (width, height) `image_size`.

    Each pyramid level covers half a scale step on either side of its box, within the options' limits.
    """
    limits = ScanLimits(options.scale_factor, options.min_size, options.max_size)
    min_limit, max_limit = (
        math.sqrt(math.prod(size or (0, 0))) for size in (options.min_size, options.max_size)
    )
    minima, maxima = [], []
    for view in views:
        if len(sizes := np.sqrt(list_box_sizes(view, image_size, limits).prod(axis=1))):
            half_step = math.sqrt(options.scale_factor or view.scan_params.scale_factor)
            minima.append(float(sizes.min()) / half_step)
            maxima.append(float(sizes.max()) * half_step)
    return SizeRange(
        max(min(minima, default=math.inf), min_limit),
        min(max(maxima, default=math.inf), max_limit or math.inf),
    )
