"""Detection of grey images, and the selection of views by image type."""

from dataclasses import replace

import numpy as np
import pytest
from partial_pipelines import scan_image
from random_ferns import generate_fern_view, generate_image

from haarcli.scan import is_grey


@pytest.mark.parametrize(
    ("image_types", "on_colour", "on_grey"),
    [(["colour", "grey", "any"], {0, 2}, {1, 2}), (["colour", "colour"], {0, 1}, {0, 1})],
)
def test_scanner_selects_views_by_image_type(image_types, on_colour, on_grey):
    rng = np.random.default_rng(5)
    view, image = generate_fern_view(rng, kept=1), generate_image(rng, 30, 20)
    views = [replace(view, image_type=image_type) for image_type in image_types]
    assert set(scan_image(views, image).view_indices) == on_colour
    for grey in (image[..., 0].copy(), image[..., [0, 0, 0]].copy()):
        assert set(scan_image(views, grey).view_indices) == on_grey


@pytest.mark.parametrize(
    ("tint", "logo_side", "expected"), [(2, 0, True), (2, 90, True), (5, 0, False), (0, 150, False)]
)
def test_mostly_grey_ignores_logo_but_not_tint(tint, logo_side, expected):
    image = np.full((300, 400, 3), (100, 100, 100 + tint), np.uint8)
    image[:logo_side, :logo_side] = 30, 60, 220
    view = generate_fern_view(np.random.default_rng(5), kept=1).replace_scan_params(min_size=(100, 100))
    views = [replace(view, image_type=image_type) for image_type in ("colour", "grey")]
    assert set(scan_image(views, image).view_indices) == {int(expected)}


def test_is_grey_ignores_codec_noise_but_not_coloured_region():
    rng = np.random.default_rng(6)
    image = (rng.integers(10, 240, (300, 400, 1)) + rng.integers(-3, 4, (300, 400, 3))).astype(np.uint8)
    assert is_grey(image)
    image[100:120, 200:220] = 120, 140, 190
    assert not is_grey(image)
