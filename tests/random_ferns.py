"""Random images, and random fern views whose stages each reject a fraction of the windows."""

import cv2
import naive_channels
import numpy as np

from haarcli.model import (
    BoxRegressor,
    FernCascade,
    FernEnsemble,
    FernView,
    Model,
    PatchLayout,
    RefinedView,
    Refiner,
)


def generate_image(rng, width, height, colour=True):
    """Return an image of saturated blocks, smooth gradients and noise."""
    smooth = cv2.resize(rng.integers(0, 256, (height // 5 + 1, width // 5 + 1, 3), np.uint8), (width, height))
    blocks = rng.integers(-1, 2, (height // 3 + 1, width // 3 + 1, 3)).repeat(3, 0).repeat(3, 1)
    saturated = (np.arange(width) % 40 < 15)[:, None] * 255 * blocks[:height, :width]
    image = (smooth + saturated + rng.integers(-6, 7, smooth.shape)).clip(0, 255).astype(np.uint8)
    return image if colour else image[..., 1].copy()


def generate_fern_view(rng, size=(12, 8), depth=5, stage_count=4, kept=0.5, **fields):
    ys, xs = np.mgrid[:20, :20].reshape(2, -1)
    cells = naive_channels.extract_windows(generate_image(rng, 40, 40), 0, 65536, xs, ys, size)
    shape, area = (3 * stage_count, depth), cells.shape[1] // 18
    first_cells = rng.integers(cells.shape[1], size=shape)
    second_cells = np.where(
        rng.random(shape) < 0.3, -1, first_cells // area * area + rng.integers(area, size=shape)
    )
    example = rng.integers(len(cells), size=shape)
    test_thresholds = cells[example, first_cells].astype(int) - cells[example, second_cells] * (
        second_cells >= 0
    )
    tests, leaf_values = (
        np.dstack([first_cells, second_cells, test_thresholds]),
        rng.integers(-128, 128, (len(first_cells), 2**depth)),
    )
    stage_thresholds, sums = [], naive_channels.compute_cumulative_sums(cells, tests, leaf_values)[2::3]
    for index in range(stage_count):
        stage_thresholds.append(int(np.quantile(sums[index], 1 - kept)) if kept < 1 else -32768)
        sums = sums[:, sums[index] >= stage_thresholds[-1]]
    cascade = FernCascade(*size, tests, leaf_values, np.arange(0, len(tests) + 1, 3), stage_thresholds)
    weights, intercepts = rng.integers(-60, 61, (20, 5)), rng.normal(0, 0.05, 5)
    regressor = BoxRegressor(rng.integers(cells.shape[1], size=20), weights, intercepts)
    return FernView(
        cascade, **{"box_size": (size[0] * 0.75, size[1] * 0.75), "regressor": regressor} | fields
    )


def generate_layout(rng, side=10, context=1.25, count=12):
    """The first rectangles are a single cell at each of two corners, and the whole patch."""
    corners = rng.integers(side, size=(count, 2))
    random_rectangles = np.hstack([corners, rng.integers(1, side - corners + 1)])
    fixed = [(0, 0, 1, 1), (side - 1, side - 1, 1, 1), (0, 0, side, side)]
    return PatchLayout(side, context, np.vstack([fixed, random_rectangles]))


def generate_ensemble(rng, feature_count, fern_count, output_count, unit):
    shape = fern_count, 5
    first, second = rng.integers(feature_count, size=(2, *shape))
    has_second = rng.random(shape) < 0.6
    thresholds = np.where(has_second, rng.integers(-15, 16, shape), rng.integers(20, 80, shape))
    return FernEnsemble(
        np.dstack([first, np.where(has_second, second, -1), thresholds]),
        rng.integers(-128, 128, (fern_count, 32, output_count)),
        rng.normal(0, 20 * unit, output_count),
        unit,
    )


def generate_refiner(rng, class_count=3, delta_count=4, **fields):
    """No field has its default value."""
    layout = generate_layout(rng)
    values = {
        "pass_count": 3,
        "min_proposal_score": -20.5,
        "update_weight": 0.75,
        "min_logit": 0.5,
        "logit_weight": 0.625,
        "competition_weight": 0.25,
        "proposal_weight": 0.375,
        "exclusive_iou": 0.5,
        "image_size_range": (30.0, 200.5),
        "alternates_mirroring": True,
        "proposal_logit_weight": 0.125,
        "angle_tolerance": 1.5,
    }
    return Refiner(
        (generate_fern_view(rng, (16, 16)), generate_fern_view(rng, (20, 12))),
        layout,
        generate_ensemble(rng, layout.feature_count, 12, class_count, 2**-6),
        generate_ensemble(rng, layout.feature_count, 6, delta_count, 2**-10),
        **values | fields,
    )


def generate_refined_model(rng, **fields):
    """Return a model of the classes "a", "b" and "c"."""
    refiner = generate_refiner(rng, **fields)
    return Model(
        [
            RefinedView(refiner, index, index % 2, label, calibration=[(8, index), (30, 0.5)])
            for index, label in enumerate("abc")
        ]
    )
