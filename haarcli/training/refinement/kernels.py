"""The passes over all samples in one round of gradient boosting. Rows have `width` outputs."""

from haarcli.jit.arrays import Bytes, Floats, Vector
from haarcli.jit.compiler import inline, jit
from haarcli.jit.simd import make_vector_loader, select_lanes, store_vector
from haarcli.scan.channels.layout import OUTPUT_LANES

MAX_LOGIT = 16.0  # keeps residuals clear of denormals
_load_outputs = make_vector_loader(OUTPUT_LANES)


@inline
def _clip_lanes(values: Vector, limit: float) -> Vector:
    return select_lanes(values < -limit, -limit, select_lanes(values < limit, values, limit))


@inline
def _compute_sigmoid(logits: Vector) -> Vector:
    """Approximate exp(-x) by (1 - x / 256) ** 256, which gives the same bits on every processor."""
    power = _clip_lanes(logits, MAX_LOGIT) * (-1 / 256) + 1
    for _ in range(8):
        power = power * power
    return (power * 0 + 1) / (power + 1)


@jit
def add_leaf_values(
    leaves: Bytes,
    leaf_values: Floats,
    count: int,
    width: int,
    huber_delta: float,
    targets: Floats,
    outputs: Floats,
    residuals: Floats,
) -> int:
    """Add each sample's row of `leaf_values` to `outputs`, and write the negative gradient to `residuals`.

    The loss is Huber's, or logistic if `huber_delta` is 0.
    """
    for sample in range(count):
        for lane in range(0, width, OUTPUT_LANES):
            row = sample * width + lane
            values = _load_outputs(outputs, row) + _load_outputs(leaf_values, leaves[sample] * width + lane)
            store_vector(outputs, row, values)
            if huber_delta:
                store_vector(residuals, row, _clip_lanes(_load_outputs(targets, row) - values, huber_delta))
            else:
                store_vector(residuals, row, _load_outputs(targets, row) - _compute_sigmoid(values))
    return 0


@jit
def sum_leaf_gradients(
    leaves: Bytes, count: int, width: int, is_logistic: int, targets: Floats, residuals: Floats, sums: Floats
) -> int:
    """Add each sample's residuals and second derivatives to its leaf's row of `sums` (leaves, 2, width)."""
    for sample in range(count):
        for lane in range(0, width, OUTPUT_LANES):
            row, leaf = sample * width + lane, leaves[sample] * 2 * width + lane
            gradients = _load_outputs(residuals, row)
            curvatures = gradients * 0 + 1
            if is_logistic:
                probabilities = _load_outputs(targets, row) - gradients
                curvatures = probabilities * (curvatures - probabilities)
            store_vector(sums, leaf, _load_outputs(sums, leaf) + gradients)
            store_vector(sums, leaf + width, _load_outputs(sums, leaf + width) + curvatures)
    return 0
