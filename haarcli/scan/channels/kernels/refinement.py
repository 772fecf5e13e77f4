"""The steps that correct and classify proposals, and convert them to windows."""

import math

import numpy as np

from haarcli.geometry.kernels.voting import RADIANS_PER_DEGREE
from haarcli.jit import BYTE_LANES
from haarcli.jit.arrays import Bytes, Doubles, Int32s, Record, Records
from haarcli.jit.compiler import inline, jit, offset_pointer
from haarcli.jit.simd import fetch_add
from haarcli.model import ferns
from haarcli.model.patches import ASPECT_GAIN, SIZE_GAIN
from haarcli.pipeline.kernels import allocate_array, clear_span, extend_array, get_array
from haarcli.pipeline.layout import BOX, Context
from haarcli.scan.channels import layout
from haarcli.scan.channels.kernels.levels import build_octaves, count_octaves, get_pyramid
from haarcli.scan.channels.kernels.patches import extract_patch_features
from haarcli.scan.channels.kernels.steps import apply_deltas, compute_weight, is_within_limits
from haarcli.scan.channels.kernels.windows import sum_leaf_vectors
from haarcli.scan.channels.step_layout import CompiledEnsemble, PatchConstants, RefinementScratch
from haarcli.scan.common.layout import FIRST_TASK_COUNTER
from haarcli.scan.common.step_kernels import reset_tasks

MIN_TASK_SIZE = 32  # proposals; the ensembles take as long for fewer
MAX_TASK_SIZE = 4 * BYTE_LANES  # so that those with a second pass still fill a block
MIN_LOG_PROBABILITY = -9.0  # of a class, given its box; below it, the class would only slow NMS
MIN_RIVAL_LOGIT = -4.5  # unless its own logit reaches this
MAX_CLASSES_PER_BOX = 8  # the pairs of coinciding boxes grow with its square
SIZE_HYPOTHESIS_PENALTY = 3.0  # score, for the boxes of the search with less evidence
# An enlarged image has more positions at which to err, so the evidence for objects of the labelled size in
# pixels is divided by the size ratio to this power.
EVIDENCE_POWER = 1.5
MAX_OVERLAPPING_RATIO = 2.0  # up to this, both searches find the same objects, so they count equally
EVIDENCE_SHARPNESS = 2.0  # of the softplus, so that many weak boxes do not outweigh a confident one
MAX_DELTA = 0.7  # bounds one correction of a box unlike any in training
MIN_BOX_SIDE = 1.0  # pixels


@inline
def _get_size_factor(context: Context) -> float:
    """Return the factor from the image's pixels to those of the training images."""
    return context.limits.downscale / (context.state.size_ratio or 1.0)


@jit
def _extract_features(
    context: Context,
    patches: PatchConstants,
    scratch: RefinementScratch,
    boxes: Records,
    count: int,
    is_mirrored: int,
    features: Bytes,
) -> None:
    """Write a row of `features` for each of the first `count` boxes that `scratch.rows` indexes."""
    refiner = patches.refiner
    for index in range(count):
        box, matrix = boxes[scratch.rows[index]], offset_pointer(scratch.matrices, 6 * index)
        cos = math.cos(box.angle * RADIANS_PER_DEGREE) / refiner.box_side
        sin = math.sin(box.angle * RADIANS_PER_DEGREE) / refiner.box_side
        matrix[0], matrix[1], matrix[2] = cos * box.width, sin * box.height, box.x
        matrix[3], matrix[4], matrix[5] = -sin * box.width, cos * box.height, box.y
    extract_patch_features(
        get_pyramid(context),
        count_octaves(context),
        scratch.matrices,
        count,
        patches.tiling,
        scratch.channels,
        patches.pooling,
        is_mirrored,
        scratch.patch,
        features,
        refiner.row_size,
    )
    for index in range(count):
        box, row = boxes[scratch.rows[index]], offset_pointer(features, index * refiner.row_size)
        aspect = layout.NEUTRAL + ASPECT_GAIN * math.log(box.width / box.height)
        size = SIZE_GAIN * math.log(math.sqrt(box.width * box.height) * _get_size_factor(context))
        row[refiner.aspect_feature] = int(min(max(aspect, 0.0), 127.0))
        row[refiner.aspect_feature + 1] = int(min(max(size, 0.0), 127.0))
        for feature in range(refiner.aspect_feature + 2, refiner.row_size):
            row[feature] = 0


@jit
def extract_proposal_features(context: Context, patches: PatchConstants, scratch: RefinementScratch) -> int:
    state, row_size = context.state, patches.refiner.row_size
    build_octaves(context)
    boxes = get_array(context, state.proposals, BOX)
    features = extend_array(context, state.features, state.proposals.count * row_size, np.uint8)
    for first in range(0, state.proposals.count, BYTE_LANES):
        count = min(BYTE_LANES, state.proposals.count - first)
        for index in range(count):
            scratch.rows[index] = first + index
        rows = offset_pointer(features, first * row_size)
        _extract_features(context, patches, scratch, boxes, count, patches.refiner.is_mirrored, rows)
    return 0


@jit
def start_refinement(context: Context, class_count: int) -> int:
    state = context.state
    if state.proposals.count:
        build_octaves(context)
    clear_span(state.class_scores)
    extend_array(context, state.class_scores, state.proposals.count * class_count, np.float64)
    useful_threads = min(-(-state.proposals.count // MIN_TASK_SIZE), context.max_threads)
    state.task_size = min(-(-state.proposals.count // max(useful_threads, 1)), MAX_TASK_SIZE)
    reset_tasks(context, useful_threads)
    return 0


@jit
def _sum_ensemble(ensemble: CompiledEnsemble, scratch: RefinementScratch, count: int, sums: Int32s) -> None:
    for index in range(count * ensemble.output_count):
        sums[index] = 0
    sum_leaf_vectors(
        scratch.blocks,
        0,
        1,
        ensemble.ferns,
        ensemble.fern_count,
        ensemble.leaf_values,
        ensemble.output_count,
        count,
        sums,
    )


@inline
def _get_output(ensemble: CompiledEnsemble, sums: Int32s, row: int, output: int) -> float:
    return ensemble.intercepts[output] + ensemble.unit * sums[row * ensemble.output_count + output]


@jit
def _compute_log_sum_exp(logits: Doubles, count: int) -> float:
    largest, total = logits[0], 0.0
    for index in range(count):
        largest = max(largest, logits[index])
    for index in range(count):
        total += math.exp(logits[index] - largest)
    return largest + math.log(total)


@inline
def _correct_box(
    box: Record, is_mirrored: int, regressor: CompiledEnsemble, scratch: RefinementScratch, row: int
) -> None:
    deltas = scratch.deltas
    for index in range(ferns.DELTA_COUNT):
        deltas[index] = (
            _get_output(regressor, scratch.sums, row, index) if index < regressor.output_count else 0.0
        )
    if is_mirrored:
        deltas[ferns.DELTA_X] *= -1
        deltas[ferns.DELTA_ANGLE] *= -1
    apply_deltas(box, deltas, MAX_DELTA)
    box.x += max(MIN_BOX_SIDE - box.width, 0.0) / 2  # a box grows from its top left corner
    box.y += max(MIN_BOX_SIDE - box.height, 0.0) / 2
    box.width = max(box.width, MIN_BOX_SIDE)
    box.height = max(box.height, MIN_BOX_SIDE)


@inline
def _score_classes(box: Record, refiner: Record, scores: Doubles, count: int, logits: Doubles) -> None:
    """Convert a box's logits in `scores`. A class that is far less likely than its best scores -inf."""
    total = _compute_log_sum_exp(scores, count)
    for index in range(count):
        logits[index] = scores[index]
    for index in range(count):
        logit, rank = logits[index], 0
        scores[index] = -math.inf
        if logit - total >= MIN_LOG_PROBABILITY or logit >= MIN_RIVAL_LOGIT:
            for other in range(count):
                rank += logits[other] >= logit if other < index else logits[other] > logit
            if rank < MAX_CLASSES_PER_BOX:
                competition = refiner.competition_weight * (logit - total)
                scores[index] = (
                    refiner.logit_weight * logit
                    + competition
                    + refiner.proposal_weight * math.log(box.weight)
                )


@inline
def _update_logits(
    logits: Doubles, classifier: CompiledEnsemble, sums: Int32s, row: int, offset: float, weight: float
) -> None:
    for index in range(classifier.output_count):
        logit = _get_output(classifier, sums, row, index) + offset
        logits[index] = logit if weight == 1 else logits[index] + weight * (logit - logits[index])


@jit
def refine_proposals(
    context: Context,
    patches: PatchConstants,
    classifier: CompiledEnsemble,
    regressor: CompiledEnsemble,
    scratch: RefinementScratch,
) -> int:
    """Correct the proposals, and write their class scores. It is parallel.

    Each pass classifies and corrects the boxes that are still likely enough.
    """
    state, refiner, class_count = context.state, patches.refiner, classifier.output_count
    boxes, scores = (
        get_array(context, state.proposals, BOX),
        get_array(context, state.class_scores, np.float64),
    )
    pending = allocate_array(context, state.task_size, np.int64)
    first = fetch_add(context.counters, FIRST_TASK_COUNTER, state.task_size)
    while first < state.proposals.count:
        end = min(first + state.task_size, state.proposals.count)
        pending_count = end - first
        for index in range(pending_count):
            pending[index] = first + index
        for pass_index in range(refiner.pass_count):
            likely_count, weight = 0, refiner.update_weight if pass_index else 1.0
            is_mirrored = refiner.is_mirrored ^ (pass_index & refiner.alternates_mirroring)
            for start in range(0, pending_count, BYTE_LANES):
                count = min(BYTE_LANES, pending_count - start)
                for row in range(count):
                    scratch.rows[row] = pending[start + row]
                _extract_features(
                    context, patches, scratch, boxes, count, is_mirrored, scratch.blocks.windows
                )
                _sum_ensemble(classifier, scratch, count, scratch.sums)
                for row in range(count):
                    logits = offset_pointer(scores, scratch.rows[row] * class_count)
                    offset = refiner.proposal_logit_weight * math.log(boxes[scratch.rows[row]].weight)
                    _update_logits(logits, classifier, scratch.sums, row, offset, weight)
                    pending[likely_count] = scratch.rows[row]
                    likely_count += _compute_log_sum_exp(logits, class_count) >= refiner.min_logit
                _sum_ensemble(regressor, scratch, count, scratch.sums)
                for row in range(count):
                    _correct_box(boxes[scratch.rows[row]], is_mirrored, regressor, scratch, row)
            pending_count = likely_count
        for index in range(first, end):
            _score_classes(
                boxes[index],
                refiner,
                offset_pointer(scores, index * class_count),
                class_count,
                scratch.logits,
            )
        first = fetch_add(context.counters, FIRST_TASK_COUNTER, state.task_size)
    return 0


@jit
def collect_windows(
    context: Context,
    views: Records,
    view_count: int,
    calibrations: Doubles,
    class_count: int,
    threshold: float,
) -> int:
    """Append a window for each proposal and view of its angle, and sum the evidence above `threshold`."""
    state = context.state
    boxes, scores = (
        get_array(context, state.proposals, BOX),
        get_array(context, state.class_scores, np.float64),
    )
    state.previous_search.first_window = state.search.first_window
    state.previous_search.evidence = state.search.evidence
    state.search.first_window = state.windows.count
    state.search.evidence = 0
    for view_index in range(view_count):
        view = views[view_index]
        for index in range(state.proposals.count):
            box, score = boxes[index], scores[index * class_count + view.class_index]
            if box.source != view.angle_index or score == -math.inf:
                continue
            size = math.sqrt(box.width * box.height) * _get_size_factor(context)
            weight = compute_weight(score, size, calibrations, view.calibration)
            excess = EVIDENCE_SHARPNESS * (math.log(weight) - threshold)
            state.search.evidence += max(excess, 0.0) + math.log1p(math.exp(-abs(excess)))
            if is_within_limits(box, context.limits):
                windows = extend_array(context, state.windows, 1, BOX)
                windows[0] = box
                windows[0].angle -= view.angle
                windows[0].weight = weight
                windows[0].window_count = 1
                windows[0].source = view.source
    clear_span(state.proposals)
    return 0


@jit
def compare_searches(context: Context) -> int:
    """After a search by size in pixels and one by relative size, lower the scores of the less supported."""
    state = context.state
    if not state.size_ratio:
        return 0
    evidence = state.previous_search.evidence
    if state.size_ratio > MAX_OVERLAPPING_RATIO:
        evidence /= state.size_ratio**EVIDENCE_POWER
    first, end = state.search.first_window, state.windows.count
    if evidence <= state.search.evidence:
        first, end = state.previous_search.first_window, first
    for index in range(first, end):
        get_array(context, state.windows, BOX)[index].weight *= math.exp(-SIZE_HYPOTHESIS_PENALTY)
    return 0
