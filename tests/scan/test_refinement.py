"""The patch kernel, fern ensembles and the passes of refinement, against naive references."""

from dataclasses import replace

import naive_refiner
import numpy as np
import pytest
from random_ferns import generate_ensemble, generate_image, generate_layout, generate_refiner

from haarcli.scan import BoxRefiner, EnsembleEvaluator, PatchExtractor, PatchSource

LAYOUT = generate_layout(np.random.default_rng(0))  # a box of 16 pixels has one image pixel per patch pixel


def extract_features(image, boxes, layout=LAYOUT, size_factor=1, mirror=False):
    source = PatchSource(image, size_factor)
    return PatchExtractor(layout, is_mirrored=mirror).extract_features(
        source, np.array(boxes, float).reshape(-1, 5)
    )


def measure_errors(image, box, layout=LAYOUT, **options):
    expected = naive_refiner.compute_features(image, box, layout, **options)
    return np.abs(extract_features(image, [box], layout, **options)[0, : len(expected)] - expected)


def assert_nearly_exact(errors):
    """The kernels round positions to 1/256 pixel, and a square root amplifies an error near 0."""
    assert errors.mean() < 0.25 and np.quantile(errors, 0.97) <= 2


@pytest.mark.parametrize("colour", [True, False])
@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize(
    "box",
    [
        (20, 30, 16, 16, 0),
        (20, 30, 32, 16, 0),
        (8, 16, 64, 64, 0),  # in the second octave
        (-40, -24, 128, 128, 0),  # in the third
        (-6, 84, 16, 16, 0),  # across a corner
        (500, -300, 16, 32, 0),  # outside the image
        (-3e7, 2e7, 16, 16, 0),  # beyond int32 in 1/256 pixels
        (10, 20, 40, 36, 0),  # more than two image pixels per patch pixel
    ],
)
def test_features_are_exact_where_positions_need_no_rounding(box, mirror, colour):
    image = generate_image(np.random.default_rng(1), 101, 91, colour)
    assert not measure_errors(image, box, mirror=mirror).any()


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("angle", [0, 90, 180, 33.3, -120])
def test_features_match_reference_at_any_position_size_and_angle(angle, mirror):
    rng = np.random.default_rng(2)
    image = generate_image(rng, 101, 91)
    boxes = [(*rng.uniform(-15, 70, 2), *np.exp(rng.uniform(2, 4.7, 2)), angle) for _ in range(6)]
    assert_nearly_exact(np.concatenate([measure_errors(image, box, mirror=mirror) for box in boxes]))


@pytest.mark.parametrize(("side", "context"), [(4, 0.5), (7, 1.0), (20, 1.2), (52, 4.0)])
@pytest.mark.parametrize("angle", [0, 20])
def test_features_match_reference_for_any_layout(side, context, angle):
    rng = np.random.default_rng(side)
    layout, image = generate_layout(rng, side, context), generate_image(rng, 101, 91)
    assert_nearly_exact(measure_errors(image, (30.3, 25.1, 37, 29, angle), layout))


@pytest.mark.parametrize("size", [(2, 2), (3, 2), (2, 50), (51, 3), (5, 7)])
@pytest.mark.parametrize(
    "box", [(0, 0, 1, 1, 0), (-3, -2, 9, 8, 0), (0, 0, 4, 3, 45), (-200, -300, 400, 600, 0)]
)
def test_features_of_tiny_image_match_reference(size, box):
    image = np.random.default_rng(3).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    assert_nearly_exact(measure_errors(image, box))


@pytest.mark.parametrize(
    ("box", "size_factor"), [((0, 0, 1, 900, 0), 1e-3), ((0, 0, 9e4, 1, 0), 50), ((5, 5, 30, 10, 0), 2.5)]
)
def test_aspect_and_size_features_are_scaled_and_clipped(box, size_factor):
    image = generate_image(np.random.default_rng(4), 40, 40)
    assert not measure_errors(image, box, size_factor=size_factor)[-2:].any()


def test_features_do_not_depend_on_other_boxes():
    image = generate_image(np.random.default_rng(5), 101, 91)
    boxes = [(5, 5, 30, 20, 10), (40, 30, 50, 50, 0), (60, 2, 9, 14, -70), (1, 50, 20, 20, 0)]
    expected = np.concatenate([extract_features(image, [box]) for box in boxes])
    assert np.array_equal(extract_features(image, boxes), expected)
    assert extract_features(image, []).shape == (0, expected.shape[1])


@pytest.mark.parametrize(
    ("row_count", "fern_count", "output_count"),
    [(0, 3, 2), (1, 0, 1), (32, 256, 1), (33, 257, 3), (63, 1, 8), (65, 17, 9), (130, 700, 4), (4200, 5, 20)],
)
def test_ensemble_outputs_match_reference(row_count, fern_count, output_count):
    rng = np.random.default_rng(6)
    ensemble = generate_ensemble(rng, 128, fern_count, output_count, 2**-7)
    features = rng.integers(128, size=(row_count, 128), dtype=np.uint8)
    outputs = EnsembleEvaluator(ensemble, 128).compute_outputs(features, threads=2)
    assert np.array_equal(outputs, naive_refiner.compute_outputs(ensemble, features))


@pytest.mark.parametrize("leaf_value", [-128, 127])
def test_ensemble_sum_does_not_saturate(leaf_value):
    ensemble = generate_ensemble(np.random.default_rng(7), 64, 1000, 1, 1)
    ensemble = replace(ensemble, leaf_values=np.full_like(ensemble.leaf_values, leaf_value), intercepts=[0])
    assert EnsembleEvaluator(ensemble, 64).compute_outputs(np.zeros((1, 64), np.uint8)) == 1000 * leaf_value


@pytest.mark.parametrize("alternates", [False, True])
@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize(("delta_count", "box_count"), [(4, 40), (5, 300)])  # one block; two tasks
def test_refined_boxes_and_scores_match_reference(delta_count, box_count, mirror, alternates):
    rng = np.random.default_rng(8)
    refiner = generate_refiner(rng, delta_count=delta_count, alternates_mirroring=alternates)
    image = generate_image(rng, 101, 91)
    boxes = np.column_stack(
        [
            rng.uniform(0, 60, (box_count, 2)),
            rng.uniform(1, 40, (box_count, 2)),
            rng.choice((0, 30), box_count),
        ]
    )
    intercepts = 0, 0, -9  # so that the last class is often too unlikely to get a score
    refiner = replace(refiner, classifier=replace(refiner.classifier, intercepts=intercepts))
    proposals = boxes, rng.normal(0, 2, len(boxes))
    refined_boxes, scores = BoxRefiner(refiner, is_mirrored=mirror).refine_boxes(
        PatchSource(image, 1.5), *proposals
    )

    def extract_row(box, is_mirrored):
        return extract_features(image, [box], refiner.layout, size_factor=1.5, mirror=is_mirrored)[0]

    expected_boxes, expected_scores = zip(
        *(
            naive_refiner.refine_box(refiner, extract_row, box, score, mirror)
            for box, score in zip(*proposals, strict=True)
        ),
        strict=True,
    )
    np.testing.assert_allclose(refined_boxes, expected_boxes, atol=1e-6)
    np.testing.assert_allclose(scores, expected_scores, atol=1e-6)
    assert 0 < np.isinf(scores[:, 2]).sum() < len(boxes)
