"""Box regression: the weighted sums of an accepted window's cells."""

from numba import types

from haarcli.jit import LANES
from haarcli.jit.arrays import Bytes, Int32s
from haarcli.jit.compiler import jit
from haarcli.jit.simd import (
    bitcast_lanes,
    disable_unrolling,
    gather_byte_pairs,
    make_vector_loader,
    multiply_add_pairs,
    reduce_add,
    store_vector,
)
from haarcli.model.ferns import DELTA_COUNT
from haarcli.scan.channels import layout
from haarcli.scan.channels.layout import FernProgram

PAIR_COUNT = LANES // 2  # words that hold one delta's int16 weights for a vector of terms
_load_pairs = make_vector_loader(PAIR_COUNT)


@jit
def compute_box_deltas(program: FernProgram, cascade: Int32s, cells: Bytes, deltas: Int32s) -> int:
    """Write DELTA_LANES `deltas`. `cells` is the channel buffer, offset by the window's position."""
    weights = program.weights
    x = y = width = height = angle = _load_pairs(deltas, 0) & 0
    for term in range(cascade[layout.CASCADE_FIRST_TERM], cascade[layout.CASCADE_END_TERM], LANES):
        disable_unrolling()
        values = bitcast_lanes(types.int32, gather_byte_pairs(cells, program.terms, term) & 255)
        first = (term >> 1) * DELTA_COUNT
        x += multiply_add_pairs(values, _load_pairs(weights, first))
        y += multiply_add_pairs(values, _load_pairs(weights, first + PAIR_COUNT))
        width += multiply_add_pairs(values, _load_pairs(weights, first + 2 * PAIR_COUNT))
        height += multiply_add_pairs(values, _load_pairs(weights, first + 3 * PAIR_COUNT))
        angle += multiply_add_pairs(values, _load_pairs(weights, first + 4 * PAIR_COUNT))
    store_vector(deltas, 0, x & 0)
    deltas[0], deltas[1], deltas[2] = reduce_add(x), reduce_add(y), reduce_add(width)
    deltas[3], deltas[4] = reduce_add(height), reduce_add(angle)
    return 0
