"""The constants of the steps that plan a tree scan and convert its hits to windows."""

import numpy as np

from haarcli.jit import define_record
from haarcli.scan.common.layout import SIZE_DEFAULTS

ALL_ROWS = 1 << 30  # as LEVEL_END_ROW
# OpenCV's window step is 2 pixels at scales below 2, and 1 pixel from there on.
OPENCV_COARSE_STEP = 2
OPENCV_FINE_STEP = 1
OPENCV_FINE_SCALE = 2

# What the views of a scanner have in common; see `Sampling` and `ScoringParams`.
TREE_SCANNER = define_record(
    view_count=int,
    image_types=int,
    has_fixed_step=int,
    matches_opencv=int,
    first_scale=float,
    scale_factor=float,
    enlargement=float,
    pad=int,
    window_area=float,  # between windows with a fixed step, over the unit area
    unit_scale_factor=float,
    max_scale_factor=float,
)

# Sizes are in pixels at scale 1. They have single precision, in which OpenCV scales them.
TREE_VIEW = define_record(
    source=int,
    window_width=np.float32,
    window_height=np.float32,
    box_width=np.float32,  # before rotation
    box_height=np.float32,
    sizes=SIZE_DEFAULTS,
)
