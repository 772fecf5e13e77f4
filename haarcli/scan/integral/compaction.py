"""Plan stream compaction: which integral values it copies, and when it costs less than a sparse block."""

from bisect import bisect_left

import numpy as np

from haarcli.scan.integral import layout
from haarcli.scan.integral.tiling import TileLayout

# The cost model, in cycles for one block. It affects speed only.
EXACT_LOOK_UP_COST = 1.1
BOUND_LOOK_UP_COST = 0.7
LINE_CROSSING_COST = 0.3  # added to a look-up in a block that is not read from a panel
STAGE_COST = 20  # overhead per stage group
RUN_COST = 27  # to transpose one run
QUEUE_COST = 10  # to queue one window
REJECTION_RATE = 0.45  # assumed fraction of windows that a stage group rejects
MIN_GROUP_LOOK_UPS = 40  # fewer do not pay for a pass over the blocks
LBP_LOOK_UPS = 20  # an LBP node takes as long as this many


def _count_run_values(tile_layout: TileLayout) -> int:
    return layout.RUN_BYTES // np.dtype(tile_layout.dtype).itemsize


def create_runs(offsets: np.ndarray, tile_layout: TileLayout) -> tuple[np.ndarray, np.ndarray]:
    """Return the runs that copy the look-ups at `offsets` to a compacted block, and their offsets there."""
    ordered, max_length = np.sort(offsets).tolist(), _count_run_values(tile_layout)
    spans, index = [], 0
    while index < len(ordered):
        source = ordered[index]
        index = bisect_left(ordered, source + max_length, index)
        spans.append((source, ordered[index - 1] + 1 - source))
    sources, lengths = np.array(spans).T
    targets = np.cumsum(lengths) - lengths  # a run's unused tail is overwritten by the next
    runs = np.stack([sources, targets * tile_layout.block_lanes, lengths], axis=1)
    run_indices = sources.searchsorted(offsets, side="right") - 1
    return runs.astype(np.int32), (offsets + (targets - sources)[run_indices]) * tile_layout.block_lanes


def count_compacted_values(runs: np.ndarray, tile_layout: TileLayout) -> int:
    """Return how many values `runs` write for one block."""
    return int(runs[-1, layout.RUN_TARGET]) + _count_run_values(tile_layout) * tile_layout.block_lanes


def plan_compaction(
    look_ups: np.ndarray, is_bound: np.ndarray, run_count: int, lanes: int, *, has_panel: bool, skips: bool
) -> np.ndarray:
    """Return the fields from STAGE_GROUP_END to STAGE_MAX_TAIL_BLOCKS for each stage.

    A block continues if that costs less than compacting the windows that it would reject, and evaluating
    all its windows in compacted form.
    """
    stage_count = len(look_ups)
    cumulative = np.append(0, look_ups.cumsum())
    # The exact stages after the bounds reject few windows, so they form one group.
    bound_end = int(np.flatnonzero(is_bound).max(initial=-1)) + 1
    group_ends = cumulative.searchsorted(cumulative[:-1] + MIN_GROUP_LOOK_UPS).clip(
        max=bound_end or stage_count
    )
    group_ends[bound_end or stage_count :] = stage_count
    group_ends[0] = 1 if skips else group_ends[0]  # the skip rule needs the result of the first stage alone
    group_look_ups = cumulative[group_ends] - cumulative[:-1]
    compaction_cost = run_count * RUN_COST / lanes + QUEUE_COST
    compacted_cost = group_look_ups * np.where(is_bound, BOUND_LOOK_UP_COST, EXACT_LOOK_UP_COST) + STAGE_COST
    cost_per_window = (
        compaction_cost * np.where(group_ends == stage_count, 1, REJECTION_RATE) + compacted_cost / lanes
    )
    block_cost = compacted_cost + group_look_ups * LINE_CROSSING_COST * (not has_panel)
    min_block_windows = (block_cost / cost_per_window).clip(1, lanes * 3 // 4)
    min_compacted_windows = (2 * compacted_cost / compaction_cost).clip(1, lanes // 3)
    max_tail_blocks = compaction_cost * lanes // block_cost
    return np.column_stack(
        [group_ends, np.ceil(min_block_windows), np.ceil(min_compacted_windows), max_tail_blocks]
    )
