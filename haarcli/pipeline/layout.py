"""What every step receives, and the records that steps exchange."""

from typing import Any, NamedTuple

import numpy as np

from haarcli.jit import CACHE_LINE_BYTES, define_record

# A step that fails stores one of these in `STATE`, with a value.
OUT_OF_MEMORY = 1  # the bytes required so far
TOO_MANY_HITS = 2  # the count, which does not fit the free memory
TOO_MANY_SCALES = 3
SCALE_FACTOR_TOO_FINE = 4
MAX_SCALES = 2000  # per scan; bounds the time that a scale factor near 1 can take

# The atomic counters. Steps use those before USED_BYTES for the hits and tasks of the current scan.
USED_BYTES = 3
COUNTER_COUNT = 8  # a cache line
COUNTER_BYTES = 8 * COUNTER_COUNT

GREY_IMAGE = 1  # the bits of a set of image types
COLOUR_IMAGE = 2

# The caller's limits on the scan. Each view has defaults for those that are not given.
LIMITS = define_record(
    scale_factor=float,  # 0 if it is not given
    has_min_size=int,
    min_width=float,
    min_height=float,
    has_max_size=int,
    max_width=float,  # infinite for no limit
    max_height=float,
    downscale=float,  # training passes images that are this many times smaller than their originals
    jitter=float,  # and multiplies every scale by this
)

# What a merged box of a group of views needs, to be reported.
THRESHOLDS = define_record(
    min_neighbors=int,  # its window count must exceed this
    min_score=float,
    label_min_score=float,  # the lowest `min_score` among the groups with the same label
)
RAW_WINDOWS = 0  # the `min_neighbors` that disables NMS

# An accepted window, a proposal, or a box that windows were merged into.
BOX = define_record(
    x=float,  # of the centre, in image pixels
    y=float,
    width=float,
    height=float,
    angle=float,  # degrees; a scanner's windows have only what regression adds to their view's angle
    weight=float,  # exp(score), which is summed when boxes merge
    leaf_sum=float,  # of a fern window, before calibration; or a tree window's last margin
    window_count=np.int32,
    source=np.int32,  # the index of the view, proposer or group that it comes from
)

DETECTION = define_record(
    left=np.int32,
    top=np.int32,
    width=np.int32,
    height=np.int32,
    angle=float,
    score=float,
    window_count=np.int32,
    source=np.int32,  # the index of its group
    is_duplicate=int,  # whether it coincides with a better box of a competing class
)

# An array in the workspace's memory. `offset` is in bytes, and the others in elements.
SPAN = define_record(offset=int, count=int, capacity=int)

# A refined model searches for objects of the labelled size in pixels, then of the same relative size.
SEARCH = define_record(first_window=int, evidence=float)

# All zero at the start of a run.
STATE = define_record(
    error=int,
    error_value=int,
    useful_threads=int,  # beyond which the next parallel steps get no faster
    image_type=int,  # 0 until a step classifies the image
    grey=SPAN,  # uint8
    octave_pixels=SPAN,  # uint8
    octaves=SPAN,  # int64 rows
    # The current scan. Levels and hits are rows of integers, whose fields the backend defines.
    levels=SPAN,  # int64
    scales=SPAN,  # float32, by level of a tree scan
    fine_level_count=int,  # the last levels of a tree scan, which use the fine window step
    hits=SPAN,  # int32
    hit_count=int,  # of all scans so far
    # The refinement stage
    size_ratio=float,  # on the labelled object sizes, in the current search
    proposals=SPAN,  # BOX
    features=SPAN,  # uint8 rows, by proposal
    class_scores=SPAN,  # float64 rows, by proposal
    task_size=int,  # the proposals that a thread claims at a time
    search=SEARCH,
    previous_search=SEARCH,
    # The results
    windows=SPAN,  # BOX
    boxes=SPAN,  # BOX
    detections=SPAN,  # DETECTION
)

HEADER_BYTES = COUNTER_BYTES + STATE.itemsize  # of a workspace: the counters, then the state

STEP = define_record(function=int, first_word=int, is_parallel=int)


class Context(NamedTuple):
    """The first argument of every step."""

    image: np.ndarray  # contiguous grey or BGR
    width: int
    height: int
    channel_count: int
    max_threads: int
    limits: Any  # LIMITS
    thresholds: Any  # THRESHOLDS, by group
    memory: np.ndarray  # uint8, starting on a cache line
    memory_size: int
    counters: np.ndarray  # int64
    state: Any  # STATE


def compute_aligned_size(byte_count: int) -> int:
    """Round `byte_count` up to whole cache lines, as every array in a workspace is. Kernels inline this."""
    return byte_count + CACHE_LINE_BYTES - 1 & -CACHE_LINE_BYTES
