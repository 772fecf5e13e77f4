"""Slow, literal reference implementations of the refinement stage, as docs/formats.md specifies it."""

import math

import naive_channels
import numpy as np

PATCH_CHANNELS = [*range(15), 16]


def sample_bilinear(values, xs, ys):
    """Pixel (0, 0) has its centre at (0.5, 0.5). Borders replicate."""
    height, width = values.shape
    xs, ys = (xs - 0.5).clip(0, width - 1), (ys - 0.5).clip(0, height - 1)
    left, top = xs.astype(int), ys.astype(int)
    right, bottom = np.minimum(left + 1, width - 1), np.minimum(top + 1, height - 1)
    upper, lower = (
        values[row, left] + (xs - left) * (values[row, right] - values[row, left]) for row in (top, bottom)
    )
    return np.floor(upper + (ys - top) * (lower - upper) + 0.5).astype(np.int64)


def compute_patch_cells(image, box, layout, mirror):
    x, y, width, height, angle = box
    x_step, y_step = (side * layout.context / (2 * layout.side) for side in (width, height))
    octave = 0
    while max(x_step, y_step) / 2**octave >= 2.6 and min(image.shape[:2]) >> octave >= 4:
        octave += 1
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    radius, planes = layout.side + 2 * naive_channels.BORDER, []
    for plane, pitch in zip(naive_channels.compute_octave(image, octave), (1, 2, 2), strict=True):
        offsets = np.arange(-radius, radius, pitch) + pitch / 2
        u, v = offsets * x_step * (-1 if mirror else 1), offsets[:, None] * y_step
        xs, ys = x + width / 2 + u * cos + v * sin, y + height / 2 - u * sin + v * cos
        planes.append(sample_bilinear(plane, xs / pitch / 2**octave, ys / pitch / 2**octave))
    return naive_channels.derive_channels(planes[0], planes[1:])


def compute_features(image, box, layout, size_factor=1.0, mirror=False):
    cells, features = compute_patch_cells(image, box, layout, mirror), []
    for x, y, width, height in layout.rectangles:
        for channel in PATCH_CHANNELS:
            mean = cells[channel, y : y + height, x : x + width].mean()
            features.append(int((math.sqrt(127 * mean) if channel >= 6 else mean) + 0.5))
    aspect, size = (
        64 + 24 * math.log(box[2] / box[3]),
        16 * math.log(math.sqrt(box[2] * box[3]) * size_factor),
    )
    return np.array([*features, *(int(min(max(value, 0), 127)) for value in (aspect, size))])


def compute_outputs(ensemble, features):
    """Return the (rows, outputs) outputs for rows of `features`."""
    sums = np.zeros((len(features), len(ensemble.intercepts)))
    for values, leaves in zip(
        ensemble.leaf_values, naive_channels.compute_leaf_indices(features, ensemble.tests), strict=True
    ):
        sums += values[leaves]
    return ensemble.intercepts + ensemble.unit * sums


def refine_box(refiner, extract_features, box, proposal_score, mirror):
    """Return the corrected box, and each class's score before calibration."""
    logits = None
    for _ in range(refiner.pass_count):
        features = extract_features(box, mirror)[None]
        [new_logits], [deltas] = (
            compute_outputs(part, features) for part in (refiner.classifier, refiner.regressor)
        )
        new_logits += refiner.proposal_logit_weight * proposal_score
        logits = new_logits if logits is None else logits + refiner.update_weight * (new_logits - logits)
        dx, dy, dw, dh, rotation = [*deltas.clip(-0.7, 0.7), 0][:5]
        if mirror:
            dx, rotation = -dx, -rotation
        x, y, width, height, angle = box
        cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
        centre_x = x + width / 2 + dx * width * cos + dy * height * sin
        centre_y = y + height / 2 - dx * width * sin + dy * height * cos
        width, height = width * math.exp(dw), height * math.exp(dh)
        box = (
            centre_x - width / 2,
            centre_y - height / 2,
            max(width, 1),
            max(height, 1),
            angle + math.degrees(rotation),
        )
        mirror ^= refiner.alternates_mirroring
        total_logit = math.log(np.exp(logits).sum())
        if total_logit < refiner.min_logit:
            break
    log_probabilities = logits - total_logit
    scores = (
        refiner.logit_weight * logits
        + refiner.competition_weight * log_probabilities
        + refiner.proposal_weight * proposal_score
    )
    return box, np.where((log_probabilities < -9) & (logits < -4.5), -np.inf, scores)
