"""Traverse the node records of a stage, for one or two blocks of windows.

The function that evaluates a node is an argument, so that a kernel compiles only those that its cascades use.
"""

from collections.abc import Callable
from typing import NamedTuple

from haarcli.jit.arrays import Int32s, IntegralValues, Vector
from haarcli.jit.compiler import inline, offset_pointer
from haarcli.jit.simd import (
    add_masked,
    broadcast_word,
    convert_to_native_mask,
    count_offset_words,
    disable_unrolling,
    load_mask,
    load_two_offsets,
    store_mask,
)
from haarcli.scan.integral import layout
from haarcli.scan.integral.kernels.features import evaluate_lbp_split
from haarcli.scan.integral.layout import MAX_LANES

type NodeFunction = Callable[..., Vector]  # has the parameters of `add_lbp_gain`


class StageGroup(NamedTuple):
    """Consecutive stages that run without a compaction between them."""

    stages: Int32s
    length: int
    nodes: Int32s
    cumulative: int


class NodeReader(NamedTuple):
    """What is the same for every node. After inlining, the first two fields are constants."""

    flags: int
    gain_field: int  # NODE_GAIN or NODE_FINE_GAIN
    nodes: Int32s
    node_masks: Int32s


@inline
def add_gain(total: Vector, reader: NodeReader, record: Int32s, left: Vector) -> Vector:
    """Add the gain of the node `record` where it is reached and goes `left`. Stores its children's masks."""
    if reader.flags & layout.HAS_TREES:
        input_mask, child_masks = load_two_offsets(record, layout.NODE_INPUT_MASK)
        right = left ^ -1
        if input_mask:
            reached = load_mask(reader.node_masks, input_mask, left)
            left, right = left & reached, right & reached
        if child_masks & layout.LEFT_IS_NODE:
            store_mask(reader.node_masks, child_masks & -MAX_LANES, left)
        if child_masks & layout.RIGHT_IS_NODE:
            store_mask(reader.node_masks, (child_masks & -MAX_LANES) + MAX_LANES, right)
    return add_masked(left, total, broadcast_word(total, record[reader.gain_field]))


@inline
def _count_node_words(form: int, record: Int32s, rect_words: int) -> int:
    if form == layout.GENERAL:
        return layout.NODE_OPERANDS + 1 + record[layout.NODE_OPERANDS] * (1 + rect_words)
    if form == layout.LBP:
        return layout.NODE_OPERANDS + 9 + 3 * rect_words // 2
    return layout.NODE_OPERANDS + 1 + (3 + form) * rect_words // 2


@inline
def add_lbp_gain(
    total: Vector,
    reader: NodeReader,
    _form: int,
    integrals: tuple[IntegralValues, ...],
    _norm: Vector,
    record: Int32s,
) -> Vector:
    """Evaluate the LBP node `record`, and add its gain to the int16 or int32 `total`."""
    right = evaluate_lbp_split(integrals, record, layout.NODE_OPERANDS + 1)
    return add_gain(total, reader, record, convert_to_native_mask(right, total) ^ -1)


@inline
def _add_form_gains(
    add_node: NodeFunction,
    total: Vector,
    reader: NodeReader,
    form: int,
    integrals: tuple[IntegralValues, ...],
    norm: Vector,
    header: Int32s,
) -> Vector:
    """Add the gains of the nodes that have `form`, in the layer that starts at `header`."""
    node = header[form - 1] if layout.EDGE < form < layout.LBP else layout.LAYER_SIZE
    end = header[layout.GENERAL if form == layout.LBP else form]
    while node < end:
        disable_unrolling()
        record = offset_pointer(header, node)
        node += _count_node_words(form, record, count_offset_words(integrals))
        total = add_node(total, reader, form, integrals, norm, record)
    return total


@inline
def add_stage_gains(
    add_node: NodeFunction,
    total: Vector,
    reader: NodeReader,
    integrals: tuple[IntegralValues, ...],
    norm: Vector,
    stage: Int32s,
) -> Vector:
    """Apply `add_node` to each node of the record `stage`."""
    layer, end = load_two_offsets(stage, layout.STAGE_FIRST_NODE)
    while True:
        disable_unrolling()
        header = offset_pointer(reader.nodes, layer)
        if reader.flags & layout.IS_LBP:
            total = _add_form_gains(add_node, total, reader, layout.LBP, integrals, norm, header)
        else:
            total = _add_form_gains(add_node, total, reader, layout.EDGE, integrals, norm, header)
            total = _add_form_gains(add_node, total, reader, layout.PAIR, integrals, norm, header)
            total = _add_form_gains(add_node, total, reader, layout.CHECKER, integrals, norm, header)
            total = _add_form_gains(add_node, total, reader, layout.GENERAL, integrals, norm, header)
        layer += header[layout.GENERAL]
        if not reader.flags & layout.HAS_TREES or layer >= end:
            return total
