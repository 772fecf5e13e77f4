"""Ridge regression from a window's channel cells to its object's box."""

import numpy as np

from haarcli.model import BoxRegressor, ferns
from haarcli.model.channels import get_cell_coordinates
from haarcli.training.config.ferns import FernConfig

MIN_WINDOW_COUNT = 50  # with fewer, the boxes stay as they are
CHUNK_SIZE = 1024  # windows whose sums of 7-bit products are exact in float32


def fit_box_regressor(
    windows: np.ndarray, box_deltas: np.ndarray, mask: np.ndarray, config: FernConfig
) -> BoxRegressor:
    """Fit the (n, 5) `box_deltas` of the `windows` in `mask`.

    Channels are smooth, so cells are subsampled.
    """
    indices = np.flatnonzero(mask)
    if len(indices) < MIN_WINDOW_COUNT:
        return ferns.NO_REGRESSION
    channel, y, x = get_cell_coordinates(*config.window_size)
    stride = max(2, int(np.ceil(np.sqrt(len(channel) / config.max_regression_cell_count))))
    cells = np.flatnonzero((x % stride == channel % stride) & (y % stride == channel // stride % stride))
    mean_deltas = box_deltas[indices].mean(axis=0)
    targets = box_deltas[indices] - mean_deltas

    gram, sums = np.zeros((len(cells), len(cells))), np.zeros(len(cells))
    moments = np.zeros((len(cells), ferns.DELTA_COUNT))
    for start in range(0, len(indices), CHUNK_SIZE):
        values = windows[indices[start : start + CHUNK_SIZE]].take(cells, axis=1).astype(np.float32)
        gram += values.T @ values
        sums += values.sum(axis=0)
        moments += values.T.astype(float) @ targets[start : start + CHUNK_SIZE]
    means = sums / len(indices)
    gram += config.l2_regularization * len(indices) * np.eye(len(cells)) - np.outer(sums, means)
    weights = np.linalg.solve(gram, moments)

    # Labels omit an object's own small tilt. That noise attenuates the fitted angle, so it is scaled back up.
    explained = weights[:, ferns.DELTA_ANGLE] @ moments[:, ferns.DELTA_ANGLE]
    total = (targets[:, ferns.DELTA_ANGLE] ** 2).sum()
    weights[:, ferns.DELTA_ANGLE] *= min(total / max(explained, 1e-9), config.max_angle_gain)
    quantised = np.rint(weights / ferns.WEIGHT_UNIT)
    return BoxRegressor(cells, quantised, (mean_deltas - means @ quantised * ferns.WEIGHT_UNIT).round(4))
