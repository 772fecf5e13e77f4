"""Evaluate stages exactly, on one or two blocks of windows."""

from numba import types

from haarcli.jit.arrays import Floats, Int32s, IntegralValues, Uint16s, Vector
from haarcli.jit.compiler import inline, jit, offset_pointer
from haarcli.jit.simd import (
    abs_lanes,
    bitcast_to_float,
    convert_lanes,
    convert_to_native_mask,
    disable_unrolling,
    load_matching_lanes,
    make_zero_vector,
    pack_mask_bits,
    select_lanes,
    store_split_vector,
    store_vector,
)
from haarcli.scan.integral import layout
from haarcli.scan.integral.kernels.features import compute_haar_value
from haarcli.scan.integral.kernels.nodes import (
    NodeFunction,
    NodeReader,
    StageGroup,
    add_gain,
    add_stage_gains,
)

FINE_UNIT = 0.5**layout.FINE_BITS  # of a refined sum, in units of the stage


@inline
def add_haar_gain(
    total: Vector,
    reader: NodeReader,
    form: int,
    integrals: tuple[IntegralValues, ...],
    inverse_norm: Vector,
    record: Int32s,
) -> Vector:
    """Evaluate the Haar node `record` in OpenCV's order of operations, and add its gain."""
    value = compute_haar_value(
        integrals, record, form, record[layout.NODE_OPERANDS], layout.NODE_OPERANDS + 1
    )
    left = value * inverse_norm < bitcast_to_float(record[layout.NODE_THRESHOLD])
    return add_gain(total, reader, record, convert_to_native_mask(left, total))


@jit
def _refine_margins(
    add_node: NodeFunction,
    flags: int,
    nodes: Int32s,
    node_masks: Int32s,
    record: Int32s,
    integrals: IntegralValues,
    scores: Floats,
) -> int:
    """Add to a block's margins the rounding residuals of the gains and the threshold."""
    reader, block = NodeReader(flags, layout.NODE_FINE_GAIN, nodes, node_masks), (integrals,)
    inverse_norm = load_matching_lanes(block, scores, layout.INVERSE_NORM)
    initial_margin = make_zero_vector(block, types.int32) - record[layout.STAGE_FINE_THRESHOLD]
    fixed_margin = add_stage_gains(add_node, initial_margin, reader, block, inverse_norm, record)
    unit = bitcast_to_float(record[layout.STAGE_UNIT]) * types.float32(FINE_UNIT)
    store_vector(
        scores,
        layout.MARGIN,
        load_matching_lanes(block, scores, layout.MARGIN) + convert_lanes(types.float32, fixed_margin) * unit,
    )
    return 0


@inline
def evaluate_stages(
    add_node: NodeFunction,
    reader: NodeReader,
    group: StageGroup,
    integrals: tuple[IntegralValues, ...],
    scores: tuple[Floats, ...],
    _norms: tuple[Uint16s, ...],
    alive: int,
) -> int:
    """Return the windows of the bit mask `alive` that pass `group`, and update their `scores`."""
    for stage in range(group.length):
        disable_unrolling()
        record = offset_pointer(group.stages, stage * layout.STAGE_SIZE)
        inverse_norm = load_matching_lanes(integrals, scores, layout.INVERSE_NORM)
        initial_margin = make_zero_vector(integrals, types.int32) - record[layout.STAGE_THRESHOLD]
        fixed_margin = add_stage_gains(add_node, initial_margin, reader, integrals, inverse_norm, record)
        margin = convert_lanes(types.float32, fixed_margin) * bitcast_to_float(record[layout.STAGE_UNIT])
        error_bound = record[layout.STAGE_ERROR_BOUND]
        passed = pack_mask_bits(fixed_margin >= 0)
        if not group.cumulative and pack_mask_bits(abs_lanes(fixed_margin) < error_bound):
            store_split_vector(scores, layout.MARGIN, margin)
            for part in range(len(integrals)):
                _refine_margins(
                    add_node,
                    reader.flags,
                    reader.nodes,
                    reader.node_masks,
                    record,
                    integrals[part],
                    scores[part],
                )
            # Refine only these lanes, so that a score does not depend on which windows are in its vector.
            margin = select_lanes(
                abs_lanes(fixed_margin) < error_bound,
                load_matching_lanes(integrals, scores, layout.MARGIN),
                margin,
            )
            passed = pack_mask_bits(margin >= 0)
        confidence = load_matching_lanes(integrals, scores, layout.CONFIDENCE) + margin
        store_split_vector(scores, layout.CONFIDENCE, confidence)
        alive &= pack_mask_bits(confidence >= 0) if group.cumulative else passed
        if not alive:
            break
    return alive
