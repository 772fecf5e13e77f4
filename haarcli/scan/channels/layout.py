"""The memory layout of the channel kernels' arguments.

A tile has a plane of cells for each channel. A block is 64 horizontally adjacent windows, so one cell of all
its windows is one vector. A window's position is that of its centre, which is a corner of cells.
The channel buffer begins with a plane of zeros, so offset 0 is the second operand of a test with one cell.
A spare plane follows, which deinterleaving the columns for a step of 2 needs, and then the channels.
"""

from typing import NamedTuple

import numpy as np

from haarcli.jit import BYTE_LANES

NEUTRAL = 64  # zero contrast or chroma; channels have 7 bits, so that a difference fits int8

POOL_RADIUS = 3  # cells; of the neighbourhood whose gradient energy normalises a cell
MARGIN = 1 + POOL_RADIUS + 2  # cells that a cell depends on: by a gradient, pooling and two smoothings
STRIP_WIDTH = 32  # cells or pixels of a row that are computed at a time
BAND_ROWS = 40  # of a tile that are computed at a time; each band recomputes the sums in its margins
FIRST_PLANE = 2  # of the channels, in the channel buffer
PADDING = 2 * BYTE_LANES  # items at each end of a scratch array, for loads at a tile's border

# One int64 row per octave. Its chroma images have the size of the next octave.
OCTAVE_LUMA, OCTAVE_RED, OCTAVE_BLUE, OCTAVE_WIDTH, OCTAVE_HEIGHT, OCTAVE_SIZE = range(6)

# One int64 row per level.
(
    LEVEL_OCTAVE,
    LEVEL_RATIO,  # octave pixels per level pixel, times RATIO_ONE
    LEVEL_LEFT,  # the first window's centre, in cells
    LEVEL_TOP,
    LEVEL_COLUMNS,  # of windows
    LEVEL_ROWS,
    LEVEL_STEP,  # between the windows that are evaluated
    LEVEL_CASCADES,  # a bit mask
    LEVEL_INITIAL_SUM,
    LEVEL_SIZE,
) = range(10)
# A level of the refinement stage is a patch of windows, and has a range of cascades in these two fields.
LEVEL_FIRST_CASCADE = LEVEL_STEP
LEVEL_END_CASCADE = LEVEL_CASCADES
PATCH_SIDE = 4  # windows; a patch fills one 16-byte vector
RATIO_ONE = 1 << 16  # 1.0 in fixed point
MAX_RATIO = 4  # the limit of resampling; the ratio is below 2 unless the image has too few octaves

(
    CASCADE_FIRST_FERN,
    CASCADE_FIRST_STAGE,
    CASCADE_END_STAGE,
    CASCADE_DEPTH,
    CASCADE_FIRST_TERM,
    CASCADE_END_TERM,
    CASCADE_SIZE,
) = range(7)
STAGE_END_FERN, STAGE_THRESHOLD, STAGE_SIZE = range(3)

TEST_SIZE = 3  # words: two cell offsets, and the threshold repeated in four bytes
FERN_TESTS_SIZE = 16  # words: five tests and one word of padding
LEAF_TABLE_SIZE = 8  # words: 32 leaf values of one byte
FERN_SIZE = FERN_TESTS_SIZE + LEAF_TABLE_SIZE  # in a cascade, where the leaf values follow the tests
LEAF_BIAS = 128  # makes the leaf values of a `FernEnsemble` unsigned
FERN_BATCH_SIZE = 256  # ferns whose biased leaf values have a sum that fits uint16

DELTA_LANES = 8  # the box deltas, padded to one vector
HIT_CASCADE, HIT_LEVEL, HIT_Y, HIT_X, HIT_SUM, HIT_DELTAS = range(6)
HIT_SIZE = HIT_DELTAS + DELTA_LANES


class OctavePyramid(NamedTuple):
    """An image's luma and chroma, at successive halvings of its size."""

    pixels: np.ndarray  # uint8
    octaves: np.ndarray
    has_colour: int


class ChannelTiling(NamedTuple):
    channel_count: int
    is_interpolated: int  # whether the interpolated edge and line channels replace the others
    columns: int  # windows in a full tile
    rows: int
    radius_x: int  # cells from a window's centre to its farthest side
    radius_y: int
    width: int  # bytes in a row of a plane; a multiple of STRIP_WIDTH
    plane_size: int  # bytes from one channel to the next
    interleaved_width: int  # bytes in one channel's row of a patch's interleaved channels, or 0
    interleaved_pitch: int  # and in a row of all channels


class ChannelScratch(NamedTuple):
    """One thread's memory for building a tile."""

    segment_starts: np.ndarray  # int64, for every eight columns of a strip: the first source column
    column_indices: np.ndarray  # uint16, for each column: a byte for each of its two pixels in the segment
    column_weights: np.ndarray  # uint16: their weights
    upper_rows: np.ndarray  # int64, for each row: the offsets of its two source rows
    lower_rows: np.ndarray
    row_weights: np.ndarray  # int32: the weight of the lower one times 256, in both halves
    pixels: np.ndarray  # the tile's resampled chroma, then its luma
    # These five are uint16 planes of one band.
    energy: np.ndarray
    luma: np.ndarray
    energy_sums: np.ndarray  # over the rows of a neighbourhood
    luma_sums: np.ndarray
    gains: np.ndarray
    unsmoothed: np.ndarray  # four planes of one band
    channels: np.ndarray
    interleaved: np.ndarray  # for a patch: the channels, with each cell followed by the three below it
    sums: np.ndarray  # int16, of one block's windows


class FernProgram(NamedTuple):
    """The records of the cascades that scan the same tiles.

    For a scan of levels, `cascade_count` further cascades follow: the same ones, for deinterleaved columns.
    """

    cascade_count: int
    cascades: np.ndarray
    stages: np.ndarray
    ferns: np.ndarray
    terms: np.ndarray  # the offset of each cell that box regression reads; a multiple of 16 for each cascade
    weights: np.ndarray  # int32 (terms / 16, DELTA_COUNT, 8): pairs of int16


class WindowBlocks(NamedTuple):
    """Extracted windows, and one thread's memory for transposing them to blocks."""

    windows: np.ndarray  # uint8 (count, size)
    size: int  # a multiple of 64
    indices: np.ndarray  # int64: 64 windows per block
    starts: np.ndarray  # int64: the offsets of a block's windows
    leaves: np.ndarray  # uint8 (FERN_BATCH_SIZE, 64): their leaf indices
    totals: np.ndarray  # uint16: their sums of one output over those leaves
    block: np.ndarray  # a zero vector, then one vector per cell


OUTPUT_LANES = 8  # in training, the outputs of a `FernEnsemble` are padded to a multiple of this


class PatchPooling(NamedTuple):
    """A `PatchLayout`, for the kernel. Its second rectangles and channels pool the mirrored patch."""

    side: int
    rectangles: np.ndarray  # int32 (2, rectangle_count, 4)
    rectangle_count: int
    channels: np.ndarray  # int32 (2, lanes)
    is_sparse: np.ndarray  # int32, for each lane: whether the feature is the square root of the mean


class PatchScratch(NamedTuple):
    """One thread's memory for a patch. The first two fields are a pyramid with a single octave."""

    pixels: np.ndarray
    octaves: np.ndarray
    offsets: np.ndarray  # int32 (2, lanes): the source pixels of a vector of the warp
    row_starts: np.ndarray  # int64 (2, lanes): the offsets of two rows of each pooled channel
    cells: np.ndarray  # uint8 (side rounded up to lanes, 2, lanes): those rows, transposed
    integral: np.ndarray  # int32 (side + 1, side + 1, lanes); the first row and column stay 0
