"""Feature values, against pixel counts, scikit-image and rotated images; and drawings of features."""

import doctest
from itertools import pairwise

import cv2
import naive
import numpy as np
import pytest
from random_cascades import generate_rect
from skimage.feature import haar_like_feature, haar_like_feature_coord
from skimage.transform import integral_image

import haarcli.features
from haarcli import HaarError
from haarcli.features import HaarFeature, compute_haar_features, draw_haar_feature, enumerate_haar_features
from haarcli.features import values as values_module

ANGLES = (0, 45, 26.5, 63.5)  # by lattice
EDGE = HaarFeature(24, [(4, 6, 16, 12), (12, 6, 8, 12)], [-1, 2])


def generate_images(count, size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, size[1], size[0]), np.uint8)


def sum_pixels(images, features):
    """Return (images, features) values, without an integral image."""
    columns = []
    for feature in features:
        lattice = np.abs(np.subtract(ANGLES, feature.angle)).argmin()
        sums = [naive.compute_rect_sums(images, (lattice, *row)) for row in feature.rectangles]
        columns.append(np.dot(feature.weights, sums))
    return np.transpose(columns)


@pytest.mark.parametrize("feature_set", ["upright", "extended"])
@pytest.mark.parametrize(("size", "image_count"), [((3, 3), 1), ((24, 24), 37), ((70, 13), 17)])
def test_pool_values_equal_pixel_count(feature_set, size, image_count, monkeypatch):
    monkeypatch.setattr(values_module, "BLOCK_FEATURE_COUNT", 23)  # the last blocks have one row or column
    monkeypatch.setattr(values_module, "BLOCK_IMAGE_COUNT", 16)
    images, pool = generate_images(image_count, size), enumerate_haar_features(size, feature_set)
    pool = pool[np.random.default_rng(0).integers(len(pool), size=231)]
    expected = sum_pixels(images, pool).astype(np.float32)
    np.testing.assert_array_equal(compute_haar_features(images, pool, threads=3), expected, strict=True)
    np.testing.assert_array_equal(compute_haar_features(list(images), list(pool)), expected, strict=True)


@pytest.mark.parametrize("lattice", range(4))
def test_custom_feature_values_equal_pixel_count(lattice):
    rng, size = np.random.default_rng(lattice), (21, 18)
    features = [
        HaarFeature(size, [generate_rect(rng, lattice, size)[1:] for _ in weights], weights, ANGLES[lattice])
        for weights in (rng.choice([-3, -0.5, 0, 1, 2], count) for count in [*range(1, 17)] * 4)
    ]
    images = generate_images(20, size)
    np.testing.assert_array_equal(compute_haar_features(images, features), sum_pixels(images, features))


@pytest.mark.parametrize(
    ("feature_type", "prototype"),
    [
        ("type-2-x", "edge-x"),
        ("type-2-y", "edge-y"),
        ("type-3-x", "line-x"),
        ("type-3-y", "line-y"),
        ("type-4", "diagonal"),
    ],
)
def test_values_equal_scikit_image(feature_type, prototype):
    size = 9, 8
    images = generate_images(5, size)
    coordinates, types = haar_like_feature_coord(*size, feature_type)
    expected = np.array(
        [haar_like_feature(integral_image(image), 0, 0, *size, types, coordinates) for image in images]
    )
    cells = [
        [(x, y, right + 1 - x, bottom + 1 - y) for (y, x), (bottom, right) in rows] for rows in coordinates
    ]
    same_features = [HaarFeature(size, rows, [-1, 1, -1, 1][: len(rows)]) for rows in cells]
    np.testing.assert_array_equal(compute_haar_features(images, same_features), expected)

    if "line" in prototype:  # the pool doubles the middle cell, so that the mean is 0
        expected += sum_pixels(images, [HaarFeature(size, rows[1], [1]) for rows in cells]).astype(int)
    pool = enumerate_haar_features(size, "basic").select_prototypes(prototype)
    index_by_outline = {feature.rectangles[0]: index for index, feature in enumerate(pool)}
    outlines = [cv2.boundingRect(np.reshape(rows, (-1, 2))[:, ::-1].astype(np.int32)) for rows in coordinates]
    assert sorted(outlines) == sorted(index_by_outline)
    actual = compute_haar_features(images, pool[[index_by_outline[outline] for outline in outlines]])
    np.testing.assert_array_equal(actual, -expected if prototype == "diagonal" else expected)


def test_normalised_values_are_divided_by_area_and_deviation():
    images, pool = generate_images(4, (20, 16)), enumerate_haar_features((20, 16))[::500]
    expected = sum_pixels(images, pool) / (18 * 14 * images[:, 1:-1, 1:-1].std(axis=(1, 2))[:, None])
    images[0, 1:-1, 1:-1], expected[0] = 7, 0
    for features in (pool, list(pool)):
        np.testing.assert_allclose(compute_haar_features(images, features, normalise=True), expected, 1e-6)


@pytest.mark.parametrize("turn_count", [1, 2, 3, 4])
@pytest.mark.parametrize("margin", [0, 3])
@pytest.mark.parametrize("normalise", [False, True])
def test_right_angles_are_exact(turn_count, margin, normalise):
    images, pool = generate_images(3, (13, 10)), enumerate_haar_features((13, 10))
    rotated = np.rot90(np.pad(images, ((0, 0), (margin, margin), (margin, margin))), turn_count, (1, 2))
    np.testing.assert_array_equal(
        compute_haar_features(rotated, pool, angle=90 * turn_count, margin=margin, normalise=normalise),
        compute_haar_features(images, pool, normalise=normalise),
    )


@pytest.mark.parametrize("angle", [5, 26.5, 45, -35, 63.5, 100, -170])
@pytest.mark.parametrize("normalise", [False, True])
def test_rotated_features_on_rotated_images_approximate_upright_values(angle, normalise):
    noise = [cv2.GaussianBlur(image.astype(float), (0, 0), 3) for image in generate_images(12, (48, 48))]
    images = (128 + (np.array(noise) - 128) * 5).clip(0, 255).astype(np.uint8)
    matrix = cv2.getRotationMatrix2D((23.5, 23.5), angle, 1)
    rotated = [cv2.warpAffine(image, matrix, (48, 48), flags=cv2.INTER_CUBIC) for image in images]
    pool = enumerate_haar_features(24)[::101]
    expected = compute_haar_features(images, pool, margin=12, normalise=normalise)
    actual = compute_haar_features(rotated, pool, angle=angle, margin=12, normalise=normalise)
    assert np.linalg.norm(actual - expected) < 0.15 * np.linalg.norm(expected)


@pytest.mark.parametrize(("pair", "steps"), [("0/45", (1, 1 + 1j)), ("nearest", (1, 2 + 1j, 1 + 1j))])
def test_pair_blends_directions_linearly(pair, steps):
    """On a horizontal ramp, an edge's value is proportional to the distance in x between its two cells."""
    ramp = np.tile(np.arange(0, 240, 6, dtype=np.uint8), (1, 40, 1))
    edge = HaarFeature(24, [(9, 9, 6, 6), (12, 9, 3, 6)], [-1, 2])
    upright = compute_haar_features(ramp, edge, margin=8).item()
    cell_width = 3 * np.sqrt(5)  # in the enlarged window, before it is rounded to whole steps
    for step_pair in pairwise(steps):
        distances = np.rint(cell_width / np.abs(step_pair)) * np.real(step_pair)
        angle = np.angle(step_pair, deg=True) @ (0.75, 0.25)
        value = compute_haar_features(ramp, edge, angle=angle, pair=pair, margin=8).item()
        assert value / upright == pytest.approx(distances @ (0.75, 0.25) / cell_width, abs=0.01)


def test_border_is_replicated():
    images, pool = generate_images(2, (12, 12)), enumerate_haar_features(12)[::7]
    padded = np.pad(images, ((0, 0), (8, 8), (8, 8)), "edge")
    np.testing.assert_allclose(
        compute_haar_features(images, pool, angle=30),
        compute_haar_features(padded, pool, angle=30, margin=8),
        atol=5,
    )


@pytest.mark.parametrize("angle", [0, 30])
def test_empty_input_gives_empty_values(angle):
    images, pool = generate_images(2, (24, 24)), enumerate_haar_features(24)[:5]
    for arguments, shape in [
        ((images[:0], pool), (0, 5)),
        (([], pool), (0, 5)),
        ((images, pool[:0]), (2, 0)),
        ((images, []), (2, 0)),
    ]:
        assert compute_haar_features(*arguments, angle=angle).shape == shape


IMAGES = generate_images(2, (24, 24))
LARGE_WINDOW = {
    "images": np.zeros((1, 260, 260), np.uint8),
    "features": HaarFeature(260, [(0, 0, 1, 1)], [1]),
}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"images": IMAGES / 255}, "uint8, not float64"),
        ({"images": IMAGES[0]}, r"\(image_count, height, width\)"),
        ({"images": IMAGES[:, :20]}, "images are 24x20, but a 24x24 window"),
        ({"images": [IMAGES[0], IMAGES[0, 1:]]}, r"images\[1\] has the shape"),
        ({"margin": 2}, "needs 28x28"),
        ({"margin": -1}, "margin must be"),
        ({"features": [EDGE, HaarFeature(20, [(0, 0, 1, 1)], [1])]}, "one window_size"),
        ({"features": 3}, "not int"),
        ({"angle": np.nan}, "number of degrees"),
        ({"angle": np.inf}, "number of degrees"),
        ({"pair": "all"}, "pair must be"),
        ({"threads": 0}, "threads must be"),
        (LARGE_WINDOW | {"normalise": True}, "too large to normalise"),
        (LARGE_WINDOW | {"angle": 10}, "too large to rotate"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(HaarError, match=message):
        compute_haar_features(**{"images": IMAGES, "features": EDGE} | arguments)


@pytest.mark.parametrize("angle", [0, 15, 45, 90, -120])
def test_drawing_shows_rotated_feature_at_origin(angle):
    image = np.full((40, 60), 128, np.uint8)
    canvas = draw_haar_feature(image, EDGE, angle=angle, origin=(30, 10), zoom=10)
    assert canvas.shape == (400, 600, 3)
    assert (image == 128).all()
    is_grey = canvas.min(axis=2) == canvas.max(axis=2)
    for sign in (1, -1):
        centroid = np.argwhere(is_grey & (sign * (canvas[..., 0] - 128.0) > 20)).mean(axis=0)
        offset = sign * 4 * np.array([-np.sin(np.radians(angle)), np.cos(np.radians(angle))])
        np.testing.assert_allclose((centroid + 0.5) / 10, np.add((22, 42), offset), atol=0.5)


def test_drawing_outlines_pair_in_two_colours():
    def find_dominant_channels(**options):
        canvas = draw_haar_feature(np.zeros((30, 30, 3), np.uint8), EDGE, **options)
        return set(canvas[np.ptp(canvas, axis=2) > 150].argmax(axis=1).tolist())

    assert find_dominant_channels() == {0}
    assert find_dominant_channels(angle=-15) == {0, 1}
    assert find_dominant_channels(angle=-15, pair="0/45") == {0, 2}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"image": IMAGES[0] / 255}, "uint8"),
        ({"feature": [EDGE]}, "not list"),
        ({"angle": np.nan}, "number of degrees"),
        ({"origin": (0.5, 0)}, "two integers"),
        ({"origin": (24, 0)}, "lies outside"),
        ({"zoom": 0}, "zoom must be"),
        ({"image": np.zeros((2000, 2000), np.uint8), "zoom": 64}, "megapixels"),
    ],
)
def test_invalid_drawing_arguments_are_rejected(arguments, message):
    with pytest.raises(HaarError, match=message):
        draw_haar_feature(**{"image": IMAGES[0], "feature": EDGE} | arguments)


@pytest.mark.parametrize("name", haarcli.features.__all__)
def test_docstring_examples_give_their_output(name):
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(getattr(haarcli.features, name), globs={}):
        runner.run(test)
    results = runner.summarize()
    assert results.attempted
    assert not results.failed
