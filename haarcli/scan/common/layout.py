"""The memory layout that the scan kernels of both backends have in common."""

from haarcli.jit import define_record
from haarcli.pipeline.layout import COLOUR_IMAGE, GREY_IMAGE

MAX_CASCADES = 62  # per scanner; a level lists its cascades as the bits of an int64

# The int64 counters that the threads of a scan increment. Each pass claims tasks from a separate counter.
HIT_COUNT, FIRST_TASK_COUNTER = range(2)

# A view's limits on its boxes, in pixels. Without a limit, the minimum is 0 and the maximum infinite.
SIZE_DEFAULTS = define_record(min_width=float, min_height=float, max_width=float, max_height=float)

ALL_IMAGE_TYPES = GREY_IMAGE | COLOUR_IMAGE
