"""The features of a patch, which is a box and its context warped to a square of cells.

Feature `FEATURE_CHANNEL_COUNT * r + c` is the mean of `PATCH_CHANNELS[c]` over rectangle `r`. The two
features after the last rectangle's are the logs of the box's aspect ratio and of its size.
All have values from 0 to 127.
"""

from dataclasses import dataclass

import numpy as np

from haarcli.model import channels
from haarcli.model.validation import freeze_array, require_condition
from haarcli.ranges import Range

# The diagonal lines are omitted, so that a cell's channels fill one vector.
PATCH_CHANNELS = (*range(channels.FIRST_LINE), channels.FIRST_LINE, channels.FIRST_LINE + 2)
FEATURE_CHANNEL_COUNT = len(PATCH_CHANNELS)
ASPECT_GAIN = 24  # feature steps per natural log of the aspect ratio
SIZE_GAIN = 16  # and of the size in pixels
MAX_RECTANGLES = 2048
_SIDE_RANGE = Range(4, 52, is_integer=True)
_CONTEXT_RANGE = Range(0.5, 4)


@dataclass(frozen=True, eq=False)
class PatchLayout:
    side: int  # cells
    context: float  # the patch shows this many times the box's width and height
    rectangles: np.ndarray  # int32 (n, 4): x, y, width and height in cells

    def __post_init__(self) -> None:
        _SIDE_RANGE.check_value("the patch's side", self.side)
        _CONTEXT_RANGE.check_value("the patch's context", self.context)
        corners, sides = np.hsplit(freeze_array(self, "rectangles", np.int32, (4,)).astype(np.int64), 2)
        require_condition(len(corners) <= MAX_RECTANGLES, f"a patch has at most {MAX_RECTANGLES} rectangles")
        require_condition(
            (corners >= 0) & (sides > 0) & (corners + sides <= self.side), "a rectangle leaves the patch"
        )

    @property
    def aspect_feature(self) -> int:
        return FEATURE_CHANNEL_COUNT * len(self.rectangles)

    @property
    def feature_count(self) -> int:
        return self.aspect_feature + 2
