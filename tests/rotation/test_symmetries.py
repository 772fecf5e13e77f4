import numpy as np
import pytest

from haarcli.errors import HaarError
from haarcli.model import HaarFeatures, LbpFeatures, lattices
from haarcli.rotation import rotate

SYMMETRIES = [(right_angle_count, mirror) for right_angle_count in range(4) for mirror in (False, True)]


def transform_images(images, right_angle_count, mirror):
    return np.rot90(images[..., ::-1] if mirror else images, right_angle_count, axes=(-2, -1))


@pytest.mark.parametrize("size", [(20, 20), (15, 22), (13, 9)])
@pytest.mark.parametrize(("right_angle_count", "mirror"), SYMMETRIES)
def test_symmetry_transforms_haar_pixels_exactly(
    random_cascade_factory, mask_renderer, size, right_angle_count, mirror
):
    upright = random_cascade_factory(*size)
    rotated = rotate(upright, 90 * right_angle_count, mirror=mirror).view
    assert np.array_equal(
        mask_renderer(rotated), transform_images(mask_renderer(upright), right_angle_count, mirror)
    )
    window = rotated.window
    assert np.array_equal(window.features.weights, upright.features.weights)
    assert window.normalisation_rect.tolist() == [lattices.UPRIGHT, 1, 1, window.width - 2, window.height - 2]
    assert rotated.angle == (0, 90, 180, -90)[right_angle_count]


@pytest.mark.parametrize(("right_angle_count", "mirror"), SYMMETRIES)
def test_symmetry_handles_tilted_rect_touching_all_sides(
    stump_cascade_factory, mask_renderer, right_angle_count, mirror
):
    upright = stump_cascade_factory(7, 8, HaarFeatures([0, 1], [(lattices.TILTED, 4, 0, 4, 4)], [1]))
    assert np.array_equal(
        mask_renderer(rotate(upright, 90 * right_angle_count, mirror=mirror)),
        transform_images(mask_renderer(upright), right_angle_count, mirror),
    )


def evaluate_lbp_splits(cascade, window):
    decisions = []
    for (x, y, w, h), words in zip(cascade.features.cells, cascade.trees.splits.tolist(), strict=True):
        sums = window[y : y + 3 * h, x : x + 3 * w].reshape(3, h, 3, w).sum((1, 3))
        code = int(((sums >= sums[1, 1]) * [[128, 64, 32], [1, 0, 16], [2, 4, 8]]).sum())
        decisions.append(words[code >> 5] >> (code & 31) & 1)
    return decisions


@pytest.fixture
def lbp_cascade(stump_cascade_factory):
    rng = np.random.default_rng(0)
    cells = np.column_stack([rng.integers(0, 4, (40, 2)), rng.integers(1, 4, (40, 2))])
    return stump_cascade_factory(12, 17, LbpFeatures(cells), rng.integers(-(2**31), 2**31, (40, 8)))


@pytest.mark.parametrize(("right_angle_count", "mirror"), SYMMETRIES)
def test_symmetry_preserves_lbp_decisions(lbp_cascade, caplog, right_angle_count, mirror):
    rotated = rotate(lbp_cascade, 90 * right_angle_count, mirror=mirror).view.cascade
    for window in np.random.default_rng(1).integers(0, 4, (10, 17, 12)):
        transformed = transform_images(window, right_angle_count, mirror)
        assert transformed.shape == (rotated.height, rotated.width)
        assert evaluate_lbp_splits(rotated, transformed) == evaluate_lbp_splits(lbp_cascade, window)
    assert ("reports angle 0" in caplog.text) == (right_angle_count > 0)


def test_rotate_rejects_lbp_at_oblique_angle(lbp_cascade):
    with pytest.raises(HaarError, match="LBP model rotates only by multiples of 90 degrees, not by 45"):
        rotate(lbp_cascade, 45)
