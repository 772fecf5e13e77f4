"""A cascade of ferns over feature channels, and the regression from a window's cells to its box."""

from dataclasses import dataclass

import numpy as np

from haarcli.model import channels
from haarcli.model.validation import freeze_array, require_condition, require_ranges, require_window_size

MAX_FERNS = 40_000  # in a cascade; bounds the memory that a file can demand
MAX_FERN_DEPTH = 5  # tests; the scan looks up 32 leaf values with SIMD shuffles
SIDE_MULTIPLE = 2 * channels.CELL_SIDE  # pixels; a window's centre is then a cell corner, and rotates exactly
NO_CELL = -1  # the second cell of a test that reads a single cell
LEAF_UNIT = 1 / 64  # of the sum, per integer step; int8 leaf values then span -2 to 2
TEST_FIRST_CELL, TEST_SECOND_CELL, TEST_THRESHOLD = range(3)

# Box deltas: the centre's shift as fractions of the sides, the logarithms of the size ratios, and radians.
DELTA_X, DELTA_Y, DELTA_WIDTH, DELTA_HEIGHT, DELTA_ANGLE, DELTA_COUNT = range(6)
WEIGHT_UNIT = 2.0**-18  # of a delta, per integer step of a weight times a cell value
MAX_ABS_WEIGHT_SUM = 2**24  # a delta's sum of absolute weights; times a 7-bit cell value, it must fit int32


def require_valid_tests(tests: np.ndarray, cell_count: int) -> None:
    cells, thresholds = tests[..., :TEST_THRESHOLD], tests[..., TEST_THRESHOLD]
    require_condition(
        (cells >= (0, NO_CELL)) & (cells < cell_count), "a test reads a cell that does not exist"
    )
    require_condition(thresholds == thresholds.astype(np.int8), "a test's threshold must be from -128 to 127")


@dataclass(frozen=True, eq=False)
class FernCascade:
    """A soft cascade whose weak classifiers are ferns: a few binary tests that index a table of leaf values.

    A test is true if its first cell, minus its second if it has one, is below its threshold. Test `k` gives
    bit `k` of the leaf index. Stage `s` rejects a window whose sum over the ferns before
    `stage_starts[s + 1]` is below its threshold. Leaf values and stage thresholds are in `LEAF_UNIT`s.
    """

    width: int
    height: int
    tests: np.ndarray  # int32 (ferns, depth, 3)
    leaf_values: np.ndarray  # int8 (ferns, 2**depth)
    stage_starts: np.ndarray
    stage_thresholds: np.ndarray  # int16

    cumulative = True
    is_lbp = False

    def __post_init__(self) -> None:
        require_window_size(self.width, self.height)
        is_aligned = self.width % SIDE_MULTIPLE == self.height % SIDE_MULTIPLE == 0
        require_condition(
            is_aligned, f"the sides of a fern cascade's window must be multiples of {SIDE_MULTIPLE}"
        )
        depth = np.shape(self.tests)[1] if np.ndim(self.tests) == 3 else 0
        require_condition(1 <= depth <= MAX_FERN_DEPTH, f"a fern must have 1 to {MAX_FERN_DEPTH} tests")
        tests = freeze_array(self, "tests", np.int32, (depth, 3))
        require_condition(len(tests) <= MAX_FERNS, f"the model has more than {MAX_FERNS:,} ferns")
        leaf_values = freeze_array(self, "leaf_values", np.int8, (2**depth,))
        require_condition(len(leaf_values) == len(tests), "a fern lacks its leaf values")
        require_valid_tests(tests, self.cell_count)
        require_ranges(freeze_array(self, "stage_starts", np.int32), len(tests), "stage")
        thresholds = freeze_array(self, "stage_thresholds", np.int16)
        require_condition(len(thresholds) == len(self.stage_starts) - 1, "a stage lacks a threshold")

    def __len__(self) -> int:
        return len(self.tests)

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def depth(self) -> int:
        return self.tests.shape[1]

    @property
    def stage_count(self) -> int:
        return len(self.stage_thresholds)

    @property
    def cell_count(self) -> int:
        return channels.CHANNEL_COUNT * self.width * self.height // channels.CELL_SIDE**2

    def append_stages(self, suffix: FernCascade) -> FernCascade:
        """Return this cascade followed by `suffix`, whose thresholds must apply to the sum over both."""
        return FernCascade(
            *self.size,
            np.concatenate([self.tests, suffix.tests]),
            np.concatenate([self.leaf_values, suffix.leaf_values]),
            np.append(self.stage_starts, len(self) + suffix.stage_starts[1:]),
            np.append(self.stage_thresholds, suffix.stage_thresholds),
        )

    def count_cell_reads(self, fern_count: int) -> np.ndarray:
        """Return how many tests of the first `fern_count` ferns read each cell: (channels, rows, columns)."""
        cells = self.tests[:fern_count, :, :TEST_THRESHOLD]
        read_counts = np.bincount(cells[cells != NO_CELL], minlength=self.cell_count)
        return read_counts.reshape(channels.CHANNEL_COUNT, self.height // channels.CELL_SIDE, -1)


@dataclass(frozen=True, eq=False)
class BoxRegressor:
    """A window's box deltas are `cell_values[cells] @ weights * WEIGHT_UNIT + intercepts`."""

    cells: np.ndarray
    weights: np.ndarray  # int32 (cells, DELTA_COUNT)
    intercepts: np.ndarray

    def __post_init__(self) -> None:
        cells = freeze_array(self, "cells", np.int32)
        weights = freeze_array(self, "weights", np.int32, (DELTA_COUNT,))
        require_condition(len(cells) == len(weights), "each cell of the regression needs its weights")
        weight_sums = np.abs(weights, dtype=float).sum(axis=0)
        require_condition(weight_sums <= MAX_ABS_WEIGHT_SUM, "the regression's weights are too large")
        intercepts = freeze_array(self, "intercepts", np.float32)
        require_condition(len(intercepts) == DELTA_COUNT, "the regression lacks an intercept")


NO_REGRESSION = BoxRegressor(np.empty(0), np.empty((0, DELTA_COUNT)), np.zeros(DELTA_COUNT))
