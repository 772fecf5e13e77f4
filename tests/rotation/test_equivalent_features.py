import math

import numpy as np
import pytest

from haarcli.errors import HaarError
from haarcli.model import HaarFeatures, lattices
from haarcli.rotation import DIRECTIONS, rotate

OBLIQUE_DIRECTIONS = [angle for angle in DIRECTIONS if angle % 90]
BLENDED_ANGLES = [0.3, 5, 13.3, 22.5, 36, 58, 80, 101, 170, -3, -40, -117.5, -179]
EDGE = HaarFeatures([0, 2], [(0, 4, 6, 12, 8), (0, 4, 10, 12, 4)], [-1, 2])


def compute_moments(weights):
    """Return each mask's sum, and its first moment about the window's centre as x + iy."""
    height, width = weights.shape[1:]
    y, x = np.mgrid[:height, :width] + 0.5
    return weights.sum((1, 2)), (weights * (x - width / 2 + 1j * (y - height / 2))).sum((1, 2))


def test_directions_are_16_lattice_angles():
    slopes = [0, math.degrees(math.atan(0.5)), 45, math.degrees(math.atan(2))]
    expected = sorted(right_angle - slope for right_angle in (-90, 0, 90, 180) for slope in slopes)
    assert list(DIRECTIONS) == pytest.approx(expected)


@pytest.mark.parametrize("pair", ["nearest", "0/45"])
@pytest.mark.parametrize("angle", OBLIQUE_DIRECTIONS + BLENDED_ANGLES)
def test_rotation_preserves_value_on_constant_image(random_cascade_factory, mask_renderer, angle, pair):
    upright = random_cascade_factory(15, 22)
    sums = mask_renderer(rotate(upright, angle, pair=pair)).sum((1, 2))
    assert sums == pytest.approx(mask_renderer(upright).sum((1, 2)), abs=1e-6)


@pytest.mark.parametrize("angle", [*OBLIQUE_DIRECTIONS, *range(1, 360, 7)])
def test_rotation_preserves_zero_weight_sum(stump_cascade_factory, mask_renderer, angle):
    assert mask_renderer(rotate(stump_cascade_factory(20, 20, EDGE), angle)).sum() == pytest.approx(
        0, abs=1e-7
    )


@pytest.mark.parametrize("size", [(20, 20), (15, 22), (13, 9)])
@pytest.mark.parametrize("angle", OBLIQUE_DIRECTIONS)
def test_rotation_is_exact_on_directions(random_cascade_factory, mask_renderer, size, angle):
    upright = random_cascade_factory(*size, lattice_choices=[lattices.UPRIGHT])
    rotated = rotate(upright, angle)
    rotation = rotated.view.rotation
    assert rotation.scale**2 == pytest.approx(5 if angle % 45 else 2)
    assert np.array_equal(rotation.features.weights, upright.features.weights)
    transform = rotation.scale * np.exp(-1j * math.radians(angle))
    assert compute_moments(mask_renderer(rotated))[1] == pytest.approx(
        compute_moments(mask_renderer(upright))[1] * transform
    )
    corners = [
        np.unique(lattices.compute_corners(f.rects).reshape(-1, 2), axis=0)
        for f in (rotation.features, upright.features)
    ]
    assert len(corners[0]) == len(corners[1])


def test_directions_reuse_window_sizes_and_normalisation_rects(stump_cascade_factory):
    rotations = [
        rotate(stump_cascade_factory(20, 20, EDGE), angle).view.rotation for angle in OBLIQUE_DIRECTIONS
    ]
    assert {(rotation.width, rotation.height) for rotation in rotations} == {(39, 40), (60, 60)}
    assert len({tuple(rotation.normalisation_rect) for rotation in rotations}) == 3


@pytest.mark.parametrize("angle", OBLIQUE_DIRECTIONS + BLENDED_ANGLES)
def test_rotation_centres_rects_within_half_pixel(
    random_cascade_factory, stump_cascade_factory, mask_renderer, angle
):
    rects = random_cascade_factory(15, 22).features.rects
    upright = stump_cascade_factory(
        15, 22, HaarFeatures(np.arange(len(rects) + 1), rects, np.ones(len(rects)))
    )
    rotated = rotate(upright, angle)
    (area, before), (_, after) = (
        compute_moments(mask_renderer(upright)),
        compute_moments(mask_renderer(rotated)),
    )
    errors = (after - before * rotated.view.rotation.scale * np.exp(-1j * math.radians(angle))) / area
    assert np.abs([errors.real, errors.imag]).max() <= 0.5 + 1e-4


@pytest.mark.parametrize(
    ("angle", "pair", "expected_weights"),
    [
        (-9, "0/45", {lattices.UPRIGHT: 36 / 45, lattices.TILTED: 9 / 45}),
        (-9, "nearest", {lattices.UPRIGHT: 17.565 / 26.565, lattices.SHALLOW: 9 / 26.565}),
        (9, "nearest", {lattices.UPRIGHT: 17.565 / 26.565, lattices.STEEP: 9 / 26.565}),
        (-40, "nearest", {lattices.SHALLOW: 5 / 18.435, lattices.TILTED: 13.435 / 18.435}),
    ],
)
def test_pair_weights_follow_published_equations(stump_cascade_factory, angle, pair, expected_weights):
    upright = stump_cascade_factory(20, 20, HaarFeatures([0, 1], [(0, 1, 1, 18, 18)], [1]))
    rotation = rotate(upright, angle, pair=pair).view.rotation
    rects = rotation.features.rects
    blend_weights = (
        rotation.features.weights
        * lattices.count_pixels(rects)
        / lattices.count_pixels(rotation.normalisation_rect)
    )
    assert {lattice: blend_weights[rects[:, 0] == lattice].sum() for lattice in rects[:, 0]} == pytest.approx(
        expected_weights, abs=1e-4
    )


@pytest.mark.parametrize("angle", BLENDED_ANGLES)
def test_rotation_keeps_thin_line_symmetric(stump_cascade_factory, mask_renderer, angle):
    line = HaarFeatures([0, 2], [(0, 3, 5, 3, 8), (0, 4, 5, 1, 8)], [-1, 3])
    assert compute_moments(mask_renderer(rotate(stump_cascade_factory(20, 20, line), angle)))[
        1
    ] == pytest.approx(0, abs=1e-6)


def test_rotation_keeps_empty_rects_empty(stump_cascade_factory, mask_renderer):
    empty = HaarFeatures([0, 2], [(0, 3, 5, 0, 8), (1, 4, 5, 0, 0)], [-1, 3])
    assert not mask_renderer(rotate(stump_cascade_factory(20, 20, empty), 10)).any()


def test_rotation_rejects_feature_with_too_many_rects(stump_cascade_factory):
    features = HaarFeatures([0, 9], [(0, 2 * x, 0, 1, 9) for x in range(9)], np.ones(9))
    with pytest.raises(HaarError, match="over 8 rectangles"):
        rotate(stump_cascade_factory(20, 20, features), 10)


def test_rotation_splits_only_long_features(stump_cascade_factory):
    rects = [(0, 0, 8, 20, 4), (0, 0, 10, 20, 2), (0, 8, 8, 4, 4), (0, 8, 10, 4, 2)]
    rotation = rotate(
        stump_cascade_factory(20, 20, HaarFeatures([0, 2, 4], rects, [-1, 2, -1, 2])), 13
    ).view.rotation
    assert np.diff(rotation.features.starts).tolist() == [8, 4]


@pytest.mark.parametrize("angle", [1, 13, 26.565, 36, 44])
def test_rotation_enforces_documented_window_limit(stump_cascade_factory, angle):
    assert rotate(stump_cascade_factory(116, 116, EDGE), angle).view.angle == pytest.approx(angle, abs=0.001)
    with pytest.raises(HaarError, match="too large to rotate"):
        rotate(stump_cascade_factory(120, 120, EDGE), angle)
