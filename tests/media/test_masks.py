import cv2
import numpy as np
import pytest

from haarcli.media import MaskShape, apply_mask
from haarcli.media.masks import FEATHER_WIDTH, MASK_TYPES


def generate_shape(rng, is_ellipse):
    """Return a shape that may cross the border of a 300x400 image, or lie outside it."""
    return MaskShape(*rng.uniform(-30, 430, 2), *rng.uniform(1, 200, 2), rng.uniform(-180, 180), is_ellipse)


def compute_reference_radii(shape):
    y, x = np.mgrid[:300, :400] + 0.5
    points = (x - shape.x + 1j * (y - shape.y)) * np.exp(1j * np.radians(shape.angle))
    u, v = np.abs(points.real) / shape.half_width, np.abs(points.imag) / shape.half_height
    return np.hypot(u, v) if shape.is_ellipse else np.maximum(u, v)


@pytest.mark.parametrize("is_ellipse", [True, False])
@pytest.mark.parametrize("channel_shape", [(), (1,), (2,), (3,), (4,)])
def test_mask_is_opaque_inside_shape_and_absent_beyond_feather(is_ellipse, channel_shape):
    rng = np.random.default_rng(0)
    for _ in range(20):
        shape, image = generate_shape(rng, is_ellipse), np.full((300, 400, *channel_shape), 255, np.uint8)
        apply_mask(image, shape, "solid", 16)
        radii = compute_reference_radii(shape)
        assert (image[radii < 0.999] == 16).all()
        assert (image[radii > 1.001 + FEATHER_WIDTH * is_ellipse] == 255).all()


def test_opacity_falls_gradually_across_feather():
    image = np.full((1, 400), 255, np.uint8)
    apply_mask(image, MaskShape(0, 0.5, 300, 300, 0, True), "solid")
    steps = np.diff(image[0].astype(int))
    assert steps.sum() == 255 and steps.min() == 0 and steps.max() <= 10


@pytest.mark.parametrize("mask", MASK_TYPES)
@pytest.mark.parametrize("angle", [0, 30, -100])
def test_opaque_pixels_depend_only_on_cell_means(demo_image, mask, angle):
    """Permuting pixels within the 16 cells does not change the result, so it cannot be inverted."""
    shape, rng = MaskShape(224, 116, 60, 75, angle, True), np.random.default_rng(0)
    original = demo_image[:300, :400].copy()
    permuted = original.copy()
    for top, left in ((85, 190), (85, 228), (120, 190), (120, 228)):
        block = permuted[top : top + 27, left : left + 27]
        block[:] = rng.permutation(block.ravel()).reshape(block.shape)
    for image in (original, permuted):
        apply_mask(image, shape, mask)
    is_opaque = compute_reference_radii(shape) < 1
    assert np.array_equal(original[is_opaque], permuted[is_opaque])


def test_blur_has_no_cell_edges():
    image = cv2.resize(np.indices((4, 4)).sum(axis=0).astype(np.uint8) % 2 * 255, (400, 400), interpolation=0)
    apply_mask(image, MaskShape(200, 200, 200, 200, 0, False))
    assert np.abs(np.diff(image.astype(int))).max() <= 3 and np.ptp(image) > 50


@pytest.mark.parametrize("mask", ["blur", "mosaic"])
def test_uniform_image_is_unchanged(mask):
    rng, image = np.random.default_rng(1), np.full((300, 400, 3), 99, np.uint8)
    for index in range(40):
        apply_mask(image, generate_shape(rng, index % 2 == 0), mask)
        apply_mask(image[:1, :2], generate_shape(rng, True), mask)
    assert (image == 99).all()
