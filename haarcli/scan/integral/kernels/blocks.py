"""Run a group of stages on the live blocks.

Each type of stage has a separate function, since a single one would run out of registers. A kernel contains
only those of its program's type.
"""

from functools import cache
from typing import Any

import numpy as np

from haarcli.jit.arrays import Floats, Int32s, IntegralValues, Uint16s
from haarcli.jit.compiler import inline, jit, offset_pointer
from haarcli.jit.simd import MASKS_ARE_BITS, get_lane_count
from haarcli.scan.integral import layout
from haarcli.scan.integral.kernels.bounds import add_haar_bound, apply_stage_bounds
from haarcli.scan.integral.kernels.markers import do_nothing, make_selector
from haarcli.scan.integral.kernels.nodes import NodeReader, StageGroup, add_lbp_gain
from haarcli.scan.integral.kernels.stages import add_haar_gain, evaluate_stages
from haarcli.scan.integral.layout import Blocks, Program


@inline
def _get_block_arrays(
    integrals: IntegralValues, blocks: Blocks, block: int
) -> tuple[IntegralValues, Floats, Uint16s]:
    slot = block * get_lane_count((integrals,))
    return (
        offset_pointer(integrals, blocks.origins[block]),
        offset_pointer(blocks.scores, slot),
        offset_pointer(blocks.norms, slot),
    )


@cache
def _make_evaluator(flags: int) -> Any:
    """Return a function `(group, integrals, blocks, count)` for the stages that have `flags`."""
    is_bound = bool(flags & layout.IS_BOUND)
    evaluate = apply_stage_bounds if is_bound else evaluate_stages
    add_node = add_lbp_gain if flags & layout.IS_LBP else add_haar_bound if is_bound else add_haar_gain

    @inline
    def evaluate_pairs(
        reader: NodeReader, group: StageGroup, integrals: IntegralValues, blocks: Blocks, count: int
    ) -> int:
        lanes, alive = get_lane_count((integrals,)), blocks.alive
        for index in range(count >> 1):
            a, b = blocks.live[2 * index], blocks.live[2 * index + 1]
            first, last = _get_block_arrays(integrals, blocks, a), _get_block_arrays(integrals, blocks, b)
            passed = evaluate(
                add_node,
                reader,
                group,
                (first[0], last[0]),
                (first[1], last[1]),
                (first[2], last[2]),
                alive[a] | alive[b] << lanes,
            )
            alive[a], alive[b] = passed & (1 << lanes) - 1, passed >> lanes & (1 << lanes) - 1
        return count & -2

    # Two blocks share the decoding of a node. In float32, only AVX-512 has enough registers for that.
    evaluate_leading_blocks = evaluate_pairs if is_bound or MASKS_ARE_BITS else do_nothing

    def evaluate_live_blocks(group: StageGroup, integrals: IntegralValues, blocks: Blocks, count: int) -> int:
        reader = NodeReader(flags, layout.NODE_GAIN, group.nodes, blocks.node_masks)
        index = evaluate_leading_blocks(reader, group, integrals, blocks, count)
        while index < count:
            block = blocks.live[index]
            values, scores, norms = _get_block_arrays(integrals, blocks, block)
            blocks.alive[block] = evaluate(
                add_node, reader, group, (values,), (scores,), (norms,), blocks.alive[block]
            )
            index += 1
        return 0

    evaluate_live_blocks.__qualname__ = "apply_bounds" if is_bound else "evaluate_exactly"  # for profilers
    return jit(evaluate_live_blocks)


_select_exact_evaluator = make_selector(lambda marker, _: _make_evaluator(layout.MARKER_DTYPES.index(marker)))
# A program with int32 integrals has no bound stages.
_select_bound_evaluator = make_selector(
    lambda marker, dtype: (
        _make_evaluator(layout.MARKER_DTYPES.index(marker) | layout.IS_BOUND)
        if dtype is np.uint16
        else do_nothing
    )
)


@inline
def evaluate_stage_group(
    program: Program,
    cascade: Int32s,
    stage: int,
    node_offset: int,
    integrals: IntegralValues,
    blocks: Blocks,
    count: int,
) -> int:
    """Run the group at `stage` on the first `count` live blocks, and update `blocks.alive`.

    Returns the stage that follows the group.
    """
    stages = offset_pointer(program.stages, stage * layout.STAGE_SIZE)
    flags, end = stages[layout.STAGE_FLAGS], stages[layout.STAGE_GROUP_END]
    nodes, marker = offset_pointer(program.nodes, node_offset), program.type_marker
    group = StageGroup(stages, end - stage, nodes, int(cascade[layout.CASCADE_CUMULATIVE]))
    if count and flags & layout.IS_BOUND:
        _select_bound_evaluator(marker, integrals)(group, integrals, blocks, count)
    elif count:
        _select_exact_evaluator(marker, integrals)(group, integrals, blocks, count)
    return stage + group.length
