"""The steps that scan the planned levels with fern cascades, and convert the hits to windows or proposals."""

import math

import numpy as np

from haarcli.geometry import formulas
from haarcli.geometry.kernels.voting import vote_boxes
from haarcli.jit.arrays import Doubles, Record, Records
from haarcli.jit.compiler import inline, jit, offset_pointer
from haarcli.model import ferns
from haarcli.model.channels import CELL_SIDE
from haarcli.pipeline.kernels import allocate_array, clear_span, extend_array, get_array
from haarcli.pipeline.layout import BOX, Context
from haarcli.scan.channels import layout
from haarcli.scan.channels.kernels.levels import get_level_scale, get_pyramid
from haarcli.scan.channels.kernels.scan import scan_levels
from haarcli.scan.channels.layout import ChannelScratch, ChannelTiling, FernProgram
from haarcli.scan.channels.step_layout import MAX_LOG_WEIGHT, FernViews
from haarcli.scan.common.layout import FIRST_TASK_COUNTER
from haarcli.scan.common.step_kernels import compute_level_weight, sort_hits

_compute_corrected_box = inline(formulas.compute_corrected_box)


@jit
def scan_tiles(context: Context, tiling: ChannelTiling, program: FernProgram, scratch: ChannelScratch) -> int:
    """Scan the current levels. It is parallel."""
    state = context.state
    return scan_levels(
        get_pyramid(context),
        get_array(context, state.levels, np.int64),
        state.levels.count // layout.LEVEL_SIZE,
        tiling,
        program,
        scratch,
        context.counters,
        get_array(context, state.hits, np.int32),
        state.hits.count // layout.HIT_SIZE,
        FIRST_TASK_COUNTER,
    )


@jit
def apply_deltas(box: Record, deltas: Doubles, max_delta: float) -> None:
    for index in range(ferns.DELTA_COUNT):
        deltas[index] = min(max(deltas[index], -max_delta), max_delta)
    box.x, box.y, box.width, box.height, box.angle = _compute_corrected_box(
        (box.x, box.y, box.width, box.height, box.angle), deltas
    )


@jit
def compute_weight(score: float, size: float, calibrations: Doubles, rows: Record) -> float:
    """Return exp(`score` plus the offset that the CALIBRATION `rows` interpolate at `size`)."""
    index = rows.first
    while index + 1 < rows.end and calibrations[2 * index + 2] <= size:
        index += 1
    row = offset_pointer(calibrations, 2 * index)
    offset = row[1]
    if index + 1 < rows.end and size > row[0]:
        offset += (row[3] - row[1]) / (row[2] - row[0]) * (size - row[0])
    return math.exp(min(max(score + offset, -MAX_LOG_WEIGHT), MAX_LOG_WEIGHT))


@jit
def regress_hits(context: Context, constants: FernViews, adds_proposal_scores: bool) -> tuple[Records, int]:
    """Finish the scan. Return a box for each hit, with its view's angle added, and their count.

    If `adds_proposal_scores`, each level is the patch of the proposal with the same index.
    """
    state, scanner, count = context.state, constants.scanner, sort_hits(context, layout.HIT_SIZE)
    hits, levels = get_array(context, state.hits, np.int32), get_array(context, state.levels, np.int64)
    boxes, deltas = (
        allocate_array(context, count, BOX),
        allocate_array(context, ferns.DELTA_COUNT, np.float64),
    )
    for index in range(count):
        hit, box = offset_pointer(hits, index * layout.HIT_SIZE), boxes[index]
        box.source = hit[layout.HIT_CASCADE]
        view = constants.views[box.source]
        scale = get_level_scale(offset_pointer(levels, hit[layout.HIT_LEVEL] * layout.LEVEL_SIZE))
        box.x = hit[layout.HIT_X] * CELL_SIDE * scale
        box.y = hit[layout.HIT_Y] * CELL_SIDE * scale
        box.width = view.box_width * scale
        box.height = view.box_height * scale
        box.angle = view.angle
        for delta in range(ferns.DELTA_COUNT):
            intercept = constants.intercepts[box.source * ferns.DELTA_COUNT + delta]
            deltas[delta] = hit[layout.HIT_DELTAS + delta] * ferns.WEIGHT_UNIT + intercept
        apply_deltas(box, deltas, scanner.max_box_delta)
        box.leaf_sum = hit[layout.HIT_SUM] * ferns.LEAF_UNIT
        if adds_proposal_scores:
            box.leaf_sum += math.log(get_array(context, state.proposals, BOX)[hit[layout.HIT_LEVEL]].weight)
        size = math.sqrt(box.width * box.height)
        box.weight = compute_weight(
            scanner.sum_weight * box.leaf_sum, size, constants.calibrations, view.calibration
        )
        box.window_count = 1
    if adds_proposal_scores:
        clear_span(state.proposals)
    return boxes, count


@inline
def is_within_limits(box: Record, limits: Record) -> bool:
    """Regression may move a box outside the caller's size limits."""
    return (
        limits.min_width <= box.width <= limits.max_width
        and limits.min_height <= box.height <= limits.max_height
    )


@jit
def collect_windows(context: Context, constants: FernViews, adds_proposal_scores: int) -> int:
    """Append a window for each hit within the limits."""
    scanner = constants.scanner
    boxes, count = regress_hits(context, constants, adds_proposal_scores != 0)
    level_weight = compute_level_weight(
        context.limits.scale_factor or scanner.scale_factor, scanner.scale_factor, scanner.max_scale_factor
    )
    for index in range(count):
        box = boxes[index]
        view = constants.views[box.source]
        box.angle -= view.angle
        box.weight *= level_weight
        box.source = view.source
        if is_within_limits(box, context.limits):
            extend_array(context, context.state.windows, 1, BOX)[0] = box
    return 0


@jit
def collect_proposals(
    context: Context, constants: FernViews, min_scores: Doubles, regresses_angles: int
) -> int:
    """Merge each view's hits by box voting, and append the proposals that reach its minimum score."""
    boxes, count = regress_hits(context, constants, False)
    first = 0
    for index in range(constants.scanner.view_count):
        view, end = constants.views[index], first
        while end < count and boxes[end].source == index:
            end += 1
        merged = offset_pointer(boxes, first)
        for rank in range(vote_boxes(context, merged, end - first, constants.scanner.proposal_rules)):
            box = merged[rank]
            box.angle = box.angle if regresses_angles else view.angle
            box.source = view.source
            if math.log(box.weight) >= min_scores[index]:
                extend_array(context, context.state.proposals, 1, BOX)[0] = box
        first = end
    return 0
