"""The memory layout of the integral-image kernels' arguments.

A tile is part of one pyramid level, with its integral images. Each of their rows is split into `step`
phases: phase `j` holds the columns `j, j + step, ...`. A block is a run of horizontally adjacent windows, and
one corner of all its windows is then one vector. A block has 16 windows, or 32 with uint16 integrals on
AVX-512. Records are rows of int32, in which a float is stored as its bits.
"""

from typing import NamedTuple

import numpy as np

MAX_LANES = 32  # uint16 values in a full vector
CHUNK_BLOCKS = 48  # vertically adjacent blocks that are evaluated together, while the L1 cache holds them
RING_ROWS = 4  # pixel rows in the ring buffer; a lattice's cell extends three rows up

# One recurrence per lattice and phase. One with no pixels computes all phases of an upright integral image.
RECURRENCE_TARGET, RECURRENCE_FIRST_ROW, RECURRENCE_PIXEL_COUNT, RECURRENCE_PARENTS = range(4)
RECURRENCE_PIXELS = RECURRENCE_PARENTS + 3  # five (rows up, offset) pairs
RECURRENCE_SIZE = RECURRENCE_PIXELS + 10
UPRIGHT_MARKER, LATTICE_MARKER = np.uint8, np.int8  # with the first, only upright recurrences are compiled

(
    CASCADE_WIDTH,
    CASCADE_HEIGHT,
    CASCADE_FIRST_STAGE,
    CASCADE_END_STAGE,
    CASCADE_CUMULATIVE,
    CASCADE_SKIPS,  # OpenCV's rule: skip the window after one that the first stage rejects
    CASCADE_FIRST_RUN,
    CASCADE_END_RUN,
    CASCADE_COMPACTED_NODES,  # offset of the second copy of the nodes, which reads the compacted block
    CASCADE_COMPACTED_SIZE,  # values in the compacted block
    CASCADE_FIRST_SEGMENT,  # in `nodes`: the offset in a tile's row of each segment of a panel; may be empty
    CASCADE_END_SEGMENT,
    CASCADE_NORM_SCALE,  # converts a norm to int16
    CASCADE_NORM_AREA,  # 0 for LBP
    CASCADE_MAX_INVERSE_NORM,  # a window has enough contrast if its inverse norm is below this
    CASCADE_FIRST_NORM,  # in `nodes`: four look-ups of squares, then four of sums for each strip
    CASCADE_END_NORM,
    CASCADE_SIZE,
) = range(18)
# The bits of STAGE_FLAGS. An exact stage of Haar stumps has none.
HAS_TREES = 1
IS_LBP = 2
IS_BOUND = 4  # the stage computes an upper bound of its sum in int16; see `bounds`
# The dtype of `Program.type_marker`, by the union of the stages' HAS_TREES and IS_LBP.
MARKER_DTYPES = (np.uint8, np.int8, np.uint16, np.int16)

# Leaves are summed in fixed point. A sum within the error bound of the threshold is refined.
(
    STAGE_FIRST_NODE,
    STAGE_END_NODE,
    STAGE_THRESHOLD,
    STAGE_FINE_THRESHOLD,
    STAGE_ERROR_BOUND,
    STAGE_UNIT,
    STAGE_FLAGS,
    STAGE_GROUP_END,  # the stages from this one up to that one run without a compaction between them
    STAGE_MIN_BLOCK_WINDOWS,  # a block with fewer live windows before this stage moves them to the queue
    STAGE_MIN_COMPACTED_WINDOWS,  # the same for the compacted block
    STAGE_MAX_TAIL_BLOCKS,  # up to this many last blocks of a tile continue if the queue is empty
    STAGE_SIZE,
) = range(12)
FINE_BITS = 12  # further fractional bits of a refined sum
STAGE_INITIAL_MARGIN = STAGE_THRESHOLD  # in a bound stage: the margin before any gain is added
BOUND_RANGE = 2**14  # exceeds the sum of a bound stage's absolute gains

# A node adds its gain in the lanes that reach it and go left. A node mask holds the lanes that reach a node.
# NODE_CHILD_MASKS is the offset of the left child's mask, plus a flag for each child that is not a leaf.
NODE_INPUT_MASK, NODE_CHILD_MASKS, NODE_THRESHOLD, NODE_GAIN, NODE_FINE_GAIN, NODE_OPERANDS = range(6)
NODE_OPPOSITE_THRESHOLD = NODE_FINE_GAIN  # in a bound stage: the threshold, rounded in the other direction
LEFT_IS_NODE = 1
RIGHT_IS_NODE = 2
# A stage's nodes are stored in layers, one per tree depth, and by form within a layer. A layer's header has
# the end offset of each Haar form. Its last word is also the end offset for LBP.
LAYER_SIZE = 4
EDGE, PAIR, CHECKER, GENERAL, LBP = range(5)
"""A feature's form defines its operands, where `p` are look-ups:

EDGE     2, 6 p: p0 + p1 - p2 - p3 + 2 (p4 - p5)
PAIR     k, 8 p: p0 + p1 - p2 - p3 + k (p4 + p5 - p6 - p7)
CHECKER  k, 10 p: k (p0 + p1 + p2 + p3 - 2 (p4 + p5 + p6 + p7) + 4 p8)
GENERAL  a count, then that many of (float weight, 4 p). A strip of weight 0 is added to the next
LBP      0, the eight words of the subset of complemented codes,
         6 p: the top row of the grid, and twice the next corner

With uint16 integrals, a word holds two look-ups, and `k` is repeated in both halves of its word. So
is each threshold, gain and weight of a bound stage.
"""

FEATURE_SIZE = 12  # words for a form and its operands in a patch batch; GENERAL features may need more

# Small tiles are stacked in the integral buffer, so that their last windows are compacted together.
TILE_FIRST_ROW, TILE_LEVEL, TILE_LEFT, TILE_TOP, TILE_SIZE = range(5)
MAX_TILES = 16  # per stack; each hit searches them linearly
SHARED_ROWS = 512  # minimum height of a uint16 buffer, which leaves space for the stack

# Compaction transposes runs of consecutive integral values.
RUN_SOURCE, RUN_TARGET, RUN_LENGTH, RUN_SIZE = range(4)
RUN_BYTES = 16  # the maximum; a run of up to half as many uses a cheaper transpose

# One int64 row per pyramid level. Window positions start LEVEL_PAD pixels outside it.
LEVEL_WIDTH, LEVEL_HEIGHT, LEVEL_PAD, LEVEL_FIRST_ROW, LEVEL_END_ROW, LEVEL_CASCADES, LEVEL_SIZE = range(7)

HIT_CASCADE, HIT_LEVEL, HIT_Y, HIT_X, HIT_CONFIDENCE, HIT_MARGIN, HIT_SIZE = range(7)

COMPACTED_BLOCK = CHUNK_BLOCKS  # its index in `Blocks`
BLOCK_COUNT = CHUNK_BLOCKS + 1
# The rows of `Blocks.scores`. The confidence is the sum of the stages' margins over their thresholds.
INVERSE_NORM, CONFIDENCE, MARGIN, SCORES_SIZE = (row * BLOCK_COUNT * MAX_LANES for row in range(4))

# A table is the integral image of a whole image. Its lattice's recurrence reads up to three rows above it,
# and is applied to one column on either side of it. It reads two further columns.
TABLE_TOP_MARGIN = 3
TABLE_SIDE_MARGIN = 3


class Tiling(NamedTuple):
    step: int  # horizontal pixels between windows, which is also the phase count
    row_step: int
    columns: int  # windows in a full tile
    rows: int
    window_width: int  # of the largest window
    window_height: int
    phase_size: int  # values in one phase of a row
    pitch: int  # values in a row of the buffer
    buffer_rows: int


class Program(NamedTuple):
    """The records of the cascades that scan the same tiles."""

    cascade_count: int
    cascades: np.ndarray
    stages: np.ndarray
    nodes: np.ndarray
    runs: np.ndarray
    type_marker: np.ndarray  # empty; the kernel is compiled for the type of stage that its dtype stands for


class IntegralImages(NamedTuple):
    """A tile's integral images of pixels, or of squares, side by side in one buffer."""

    recurrence_count: int
    recurrences: np.ndarray
    values: np.ndarray
    lattice_marker: np.ndarray  # empty; its dtype is UPRIGHT_MARKER or LATTICE_MARKER


class TileScratch(NamedTuple):
    """One thread's memory for building a tile."""

    blended: np.ndarray  # uint16: the vertical interpolation of two source rows
    sources: np.ndarray  # by tile column: its index in `blended`
    weights: np.ndarray  # that pixel's weight out of 256, and in the upper half the next pixel's
    permutation: np.ndarray  # the `controls` of `load_nearby_pairs`
    ring: np.ndarray  # uint16: the latest rows of resized pixels
    sums: IntegralImages  # uint16 or int32
    squares: IntegralImages  # int32


class Blocks(NamedTuple):
    """The blocks of a chunk, followed by the compacted block."""

    live: np.ndarray  # the indices of those that continue
    starts: np.ndarray  # by block: its offset in the tile's integral images
    origins: np.ndarray  # by block: its offset in the values that the stages read
    alive: np.ndarray  # by block: one bit per window
    initial_alive: np.ndarray  # the same before the first stage
    norm_sums: (
        np.ndarray
    )  # by block: the lanes' sums of squares, then of pixels, in the normalisation rectangle
    scores: np.ndarray  # three float32 rows, by block and lane
    norms: np.ndarray  # by block and lane: the int16 norm that bound stages read
    node_masks: np.ndarray


class Queue(NamedTuple):
    """Windows that are to be compacted."""

    starts: np.ndarray  # offsets in the integral images
    stages: np.ndarray  # the next stage of each
    inverse_norms: np.ndarray
    confidences: np.ndarray


class WindowScratch(NamedTuple):
    """One thread's memory for evaluating a tile's windows."""

    blocks: Blocks
    skips: np.ndarray  # by cascade and row: whether the next window is skipped
    tiles: np.ndarray  # (MAX_TILES, TILE_SIZE): the stacked tiles
    queue: Queue
    copied: np.ndarray  # the integral values of a panel, or of the compacted block


class PatchBatchScratch(NamedTuple):
    """The integral images of a batch of patches; see `feature_values`."""

    tile: TileScratch
    norm: np.ndarray  # the normalisation rectangle's four look-ups of squares, then four of sums
    norm_area: float  # that rectangle's pixel count; 0 disables normalisation
    inverse_norm: np.ndarray  # float32, by patch
    starts: np.ndarray  # int64: the offsets of 16 patches
    words: np.ndarray  # their next 64 pixels, transposed
