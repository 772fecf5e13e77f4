"""Quantise a stage to int16, so that its sum is an upper bound of the exact one.

A node goes right if `value > (threshold * norm) >> 16`, where `norm` is the window's area times its standard
deviation, scaled to int16. The threshold is rounded so that a value within rounding error takes the branch
with the larger leaf. A node with a subtree has no such branch, so there the window passes the stage.
"""

import numpy as np

from haarcli.model import HaarFeatures, expand_range_indices, lattices
from haarcli.scan.integral import layout

INT16_MAX = 2**15 - 1
MAX_DEVIATION = 127.5  # of 8-bit pixels
# Beyond these limits, a bound would pass too many windows that the exact stage rejects.
MIN_CONTRAST = 4  # sets the precision of a norm
MAX_STAGE_NODES = layout.BOUND_RANGE // 32  # sets the precision of a gain
MAX_STAGE_PARENTS = 128  # nodes with a subtree
MAX_GENERAL_FRACTION = 0.25  # of the nodes; their values are approximate
_MAX_MAGNITUDE = 30_000  # of a threshold or a scaled value; the rest of int16 is for the rounding errors
_MAX_ENUMERATED_NODES = 10  # bounds the time of `is_bound_tight`
_SUM_ERROR = 2**-30  # of an exact stage with that many nodes, relative to its absolute gains
_FLOAT_ERROR = 2e-6  # bounds the relative error of the float32 steps in both the exact and the int16 test
# The error of a strip's term, in units of the scaled value: the product is rounded down, the sum is halved
# and the weight is rounded.
_STRIP_ERRORS = (-1.51, 0.51)


def compute_norm_scale(area: int) -> float:
    """Return the factor that maps the largest norm of a rectangle of `area` pixels to INT16_MAX."""
    return float(np.float32(INT16_MAX / (area * MAX_DEVIATION)))


def repeat_halves(values: np.ndarray) -> np.ndarray:
    """Return int32 words that have the int16 `values` in both halves."""
    return ((values.astype(np.int64) & 0xFFFF) * 0x10001).astype(np.uint32).view(np.int32)


def _scale_thresholds(splits: np.ndarray, area: int) -> np.ndarray:
    return splits.astype(np.float64) * 2**16 / compute_norm_scale(area)


def exceeds_int16(splits: np.ndarray, area: int) -> np.ndarray:
    """Return the mask of `splits` that need a divisor, which only the GENERAL form has."""
    return np.abs(_scale_thresholds(splits, area)) > _MAX_MAGNITUDE


def compute_divisors(
    features: HaarFeatures, node_features: np.ndarray, splits: np.ndarray, area: int
) -> np.ndarray:
    """Return for each node the divisor that brings its GENERAL value, weights and threshold into int16."""
    weights = features.weights.astype(np.float64)
    masses = weights * 255 * lattices.count_pixels(features.rects)
    feature_indices = expand_range_indices(features.starts)
    magnitudes = np.maximum.reduce(
        [
            np.bincount(feature_indices, masses.clip(min=0)),
            np.bincount(feature_indices, (-masses).clip(min=0)),
            np.maximum.reduceat(np.abs(weights), features.starts[:-1]) * 2**17,
        ]
    )
    largest = np.maximum(magnitudes[node_features], np.abs(_scale_thresholds(splits, area)))
    return np.maximum(largest, np.finfo(np.float32).tiny) / _MAX_MAGNITUDE


def quantise_weights(weights: np.ndarray, divisors: np.ndarray) -> np.ndarray:
    """Return the factors of the halved sums of strips, given their float (nodes, strips) `weights`."""
    scaled = weights * (2**17 / divisors[:, None])
    for strip in range(scaled.shape[1] - 2, -1, -1):  # a weight of 0 stands for that of the next strip
        scaled[:, strip] = np.where(weights[:, strip] != 0, scaled[:, strip], scaled[:, strip + 1])
    return np.rint(scaled)


def quantise_thresholds(
    splits: np.ndarray, divisors: np.ndarray, strip_counts: np.ndarray, area: int, min_contrast: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper thresholds. A node with an exact value has a divisor of 1 and no strips.

    A window that goes right exceeds the lower one, and a window that exceeds the upper one goes right.
    """
    min_norm = compute_norm_scale(area) * area * min_contrast - 1
    thresholds = _scale_thresholds(splits, area) / divisors
    error = np.abs(thresholds) * (0.5 / min_norm + _FLOAT_ERROR)
    lower, upper = (strip_counts * strip_error * 2**16 / min_norm for strip_error in _STRIP_ERRORS)
    return np.ceil(thresholds - error + lower) - 1, np.ceil(thresholds + error + upper)


def quantise_gains(
    gains: np.ndarray, thresholds: np.ndarray, stage_starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes' int16 gains and the stages' initial margins. `stage_starts` index `gains`."""
    starts, counts = stage_starts[:-1], np.diff(stage_starts)
    magnitudes = np.maximum(np.add.reduceat(np.abs(gains), starts), 1e-20)
    units = magnitudes / (layout.BOUND_RANGE - 1 - counts)
    exact = gains / np.repeat(units, counts)
    rounded = np.rint(exact)
    # The constant covers the error of the exact stage, whose unit is below 2**-28 of the largest sum.
    deficits = np.add.reduceat((exact - rounded).clip(min=0), starts) + counts * 2.0**-12
    return rounded, np.floor(deficits - thresholds / units).clip(-layout.BOUND_RANGE, layout.BOUND_RANGE)


def is_bound_tight(gains: np.ndarray, threshold: float) -> bool:
    """Return whether a stage's bound passes only the sets of stumps' `gains` that reach `threshold`."""
    if len(gains) > _MAX_ENUMERATED_NODES:
        return False
    rounded, margins = quantise_gains(gains, np.array([threshold]), np.array([0, len(gains)]))
    goes_left = np.arange(2 ** len(gains))[:, None] >> np.arange(len(gains)) & 1
    exact_margins = goes_left @ gains - threshold
    return bool((exact_margins[goes_left @ rounded + margins >= 0] > _SUM_ERROR * np.abs(gains).sum()).all())
