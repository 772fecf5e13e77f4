"""The steps that evaluate two-stage views on a patch of windows at each proposal."""

import math

import numpy as np

from haarcli.jit.arrays import Doubles, Record, Records
from haarcli.jit.compiler import inline, jit, offset_pointer
from haarcli.model.channels import CELL_SIDE
from haarcli.pipeline.kernels import clear_span, extend_array, get_array
from haarcli.pipeline.layout import BOX, Context
from haarcli.scan.channels import layout
from haarcli.scan.channels.kernels.levels import append_level, get_level_scale, get_pyramid
from haarcli.scan.channels.kernels.scan import scan_patches
from haarcli.scan.channels.layout import ChannelScratch, FernProgram
from haarcli.scan.common.layout import FIRST_TASK_COUNTER

MIN_PATCH_SCALE = 0.25  # image pixels per level pixel; further enlargement adds no detail


@inline
def _measure_angle_distance(proposal: Record, group: Record) -> float:
    if not group.proposer_mask >> proposal.source & 1:
        return math.inf
    return abs((proposal.angle - group.angle + 180) % 360 - 180)


@jit
def plan_patches(context: Context, proposer_angles: Doubles, groups: Records, group_count: int) -> int:
    """Replace the levels by a patch for each pair of a proposal and a PATCH_GROUP to evaluate on it.

    A proposal gets the groups at its proposer's angle, and those nearest to its regressed angle. It is
    repeated for each of its patches.
    """
    state = context.state
    proposals, count = get_array(context, state.proposals, BOX), state.proposals.count
    levels, last_level = get_array(context, state.levels, np.int64), state.levels.count - layout.LEVEL_SIZE
    clear_span(state.proposals)
    clear_span(state.levels)
    for index in range(count):
        proposal, min_distance = proposals[index], math.inf
        for group_index in range(group_count):
            min_distance = min(min_distance, _measure_angle_distance(proposal, groups[group_index]))
        for group_index in range(group_count):
            group = groups[group_index]
            distance = _measure_angle_distance(proposal, group)
            if distance == min_distance or (
                distance < math.inf and group.angle == proposer_angles[proposal.source]
            ):
                scale = max(math.sqrt(proposal.width * proposal.height) / group.object_size, MIN_PATCH_SCALE)
                scale = min(scale, get_level_scale(offset_pointer(levels, last_level)))
                patch = append_level(context, scale)
                patch[layout.LEVEL_LEFT] = np.rint(
                    proposal.x / scale / CELL_SIDE - (layout.PATCH_SIDE - 1) / 2
                )
                patch[layout.LEVEL_TOP] = np.rint(
                    proposal.y / scale / CELL_SIDE - (layout.PATCH_SIDE - 1) / 2
                )
                patch[layout.LEVEL_COLUMNS] = patch[layout.LEVEL_ROWS] = layout.PATCH_SIDE
                patch[layout.LEVEL_FIRST_CASCADE] = group.first_view
                patch[layout.LEVEL_END_CASCADE] = group.end_view
                extend_array(context, state.proposals, 1, BOX)[0] = proposal
    return 0


@jit
def evaluate_patches(
    context: Context, score_unit: float, tilings: Records, program: FernProgram, scratch: ChannelScratch
) -> int:
    """Find each view's best window in each patch. It is parallel."""
    state = context.state
    return scan_patches(
        get_pyramid(context),
        get_array(context, state.levels, np.int64),
        state.levels.count // layout.LEVEL_SIZE,
        tilings,
        program,
        scratch,
        score_unit,
        context.counters,
        get_array(context, state.hits, np.int32),
        state.hits.count // layout.HIT_SIZE,
        FIRST_TASK_COUNTER,
    )
