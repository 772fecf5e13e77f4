"""Integral images, rectangle sums and lighting correction, against pixel counts and OpenCV."""

import cv2
import naive
import numpy as np
import pytest

from haarcli import HaarError
from haarcli.features import compute_integral_image, compute_rectangle_statistics, correct_lighting

ANGLES = (0, 45, 26.5, 63.5)  # by lattice
IMAGE = np.zeros((10, 12), np.uint8)

each_lattice = pytest.mark.parametrize("lattice", range(4), ids=ANGLES)


def generate_image(seed):
    """The widths include every remainder of the vector length, and both sides can be 1."""
    rng = np.random.default_rng(seed)
    return rng.integers(0, 256, (rng.integers(1, 14), 1 + seed), np.uint8)


def sum_quadrants(pixels, lattice):
    """Return, for each point, the sum of the pixels that lie before it along both of the lattice's steps."""
    (ax, ay), (px, py) = naive.SIDES[lattice], naive.SAMPLE_POINTS[lattice]
    rows, columns = np.indices(pixels.shape)
    table = np.zeros(np.add(pixels.shape, 1), np.int64)
    for y, x in np.ndindex(table.shape):
        dx, dy = columns + px - x, rows + py - y
        table[y, x] = pixels[(dx * ax + dy * ay < 0) & (dy * ax - dx * ay < 0)].sum()
    return table


@each_lattice
@pytest.mark.parametrize("squared", [False, True])
def test_table_equals_pixel_count(lattice, squared):
    for seed in range(36):
        image = generate_image(seed)
        table = compute_integral_image(image, ANGLES[lattice], squared=squared).table
        np.testing.assert_array_equal(table, sum_quadrants(image.astype(int) ** (1 + squared), lattice))


@each_lattice
@pytest.mark.parametrize("seed", range(5))
def test_rectangle_is_summed_if_inside_and_rejected_otherwise(lattice, seed):
    rng = np.random.default_rng([lattice, seed])
    height, width = rng.integers(6, 20, 2)
    image, margin = rng.integers(0, 256, (height, width), np.uint8), 20
    sums, squares = (compute_integral_image(image, ANGLES[lattice], squared=flag) for flag in (False, True))
    outcomes = set()
    for x, y, w, h in rng.integers((-1, -1, 1, 1), (width + 3, height + 2, 5, 5), (400, 4)):
        mask = naive.compute_mask((lattice, x + margin, y + margin, w, h), width + 40, height + 40)
        inside = mask[margin:-margin, margin:-margin]
        outcomes.add(is_inside := inside.sum() == mask.sum())
        if is_inside:
            assert sums.count_pixels((x, y, w, h)) == inside.sum() == w * h * (1, 2, 5, 5)[lattice]
            assert sums.sum_rectangles([(x, y, w, h)]) == image[inside].sum()
            assert squares.sum_rectangles([(x, y, w, h)]) == (image[inside].astype(int) ** 2).sum()
        else:
            with pytest.raises(HaarError, match=f"outside the {width}x{height} image"):
                sums.sum_rectangles([(x, y, w, h)])
    assert outcomes == {False, True}


@pytest.mark.parametrize("shape", [(1, 1), (1, 50), (50, 2), (37, 64), (480, 640), (301, 1023)], ids=str)
def test_tables_equal_opencv(shape):
    image = np.random.default_rng(shape).integers(0, 256, shape, np.uint8)
    sums, squares, tilted = cv2.integral3(image)
    np.testing.assert_array_equal(compute_integral_image(image).table, sums, strict=True)
    np.testing.assert_array_equal(compute_integral_image(image, squared=True).table, squares)
    np.testing.assert_array_equal(compute_integral_image(image, 45).table, tilted, strict=True)


@each_lattice
@pytest.mark.parametrize(
    ("side", "squared", "dtype"),
    [
        (181, True, np.int32),
        (182, True, np.uint32),
        (257, True, np.uint32),
        (258, True, np.int64),
        (2902, False, np.uint32),
        (4105, False, np.int64),
    ],
)
def test_white_image_does_not_overflow(lattice, side, squared, dtype):
    integral = compute_integral_image(np.full((side, side), 255, np.uint8), ANGLES[lattice], squared=squared)
    ax, ay = naive.SIDES[lattice]
    step_count = side // (ax + ay)
    expected = step_count**2 * (ax * ax + ay * ay) * 255 ** (1 + squared)
    assert integral.sum_rectangles([(step_count * ay, 0, step_count, step_count)]).tolist() == [expected]
    assert integral.table.dtype == dtype
    assert integral.table.min() == 0


def test_strided_and_read_only_images_are_accepted():
    image = generate_image(40)
    for view in (image.T, image[::-1, ::2], image[1:, 3:9], np.broadcast_to(image[0], (5, 41))):
        np.testing.assert_array_equal(compute_integral_image(view).table, cv2.integral(view.copy()))


def test_exact_angles_select_same_lattices():
    for rounded, slope in ((26.5, 0.5), (63.5, 2)):
        exact = np.degrees(np.arctan(slope))
        assert compute_integral_image(IMAGE, rounded).angle == pytest.approx(exact)
        assert compute_integral_image(IMAGE, exact).angle == pytest.approx(exact)


def test_empty_rectangles_are_accepted():
    integral = compute_integral_image(IMAGE + 1)
    assert integral.sum_rectangles([]).shape == (0,)
    assert integral.sum_rectangles(np.array([(12, 0, 0, 10), (1, 1, 2, 3)], float)).tolist() == [0, 6]


@pytest.mark.parametrize(
    ("image", "angle", "message"),
    [
        (None, 0, "NumPy array, not NoneType"),
        (IMAGE.astype(float), 0, "uint8, not float64"),
        (np.dstack([IMAGE] * 3), 0, "convert colour to grey"),
        (IMAGE[0], 0, r"shape \(height, width\)"),
        (IMAGE[:0], 0, "no pixels"),
        *((IMAGE, angle, "angle must be 0, 26.5, 45 or 63.5") for angle in (30, -45, np.nan, "45", None)),
    ],
)
def test_invalid_image_or_angle_is_rejected(image, angle, message):
    with pytest.raises(HaarError, match=message):
        compute_integral_image(image, angle)


@pytest.mark.parametrize(
    ("rectangles", "message"),
    [
        ([(0, 0, 1, 1), (2, 2, -1, 1)], r"rectangle 1, \(2, 2, -1, 1\), has a negative side"),
        ([(0, 0, 1.5, 1)], "must consist of integers"),
        ([(0, 0, np.nan, 1)], "must consist of integers"),
        ([(2**62, 0, 2**62, 1)], "outside"),
        (np.array([(2**64 - 1, 0, 2, 1)], np.uint64), "outside"),
        (np.array([(200, 0, 60, 1)], np.uint8), "outside"),
        ([(0, 0, 1)], r"shape \(n, 4\)"),
        ([(0, 0, 1, 1), (0, 0)], "differ in length"),
        (["abcd"] * 4, "must be integers"),
    ],
)
def test_invalid_rectangles_are_rejected(rectangles, message):
    with pytest.raises(HaarError, match=message):
        compute_integral_image(IMAGE).sum_rectangles(rectangles)


@each_lattice
def test_lighting_correction_equals_definition(lattice):
    image, rectangle = np.random.default_rng(lattice).integers(0, 256, (30, 40), np.uint8), (15, 2, 7, 5)
    pixels = image[naive.compute_mask((lattice, *rectangle), 40, 30)]
    statistics = compute_rectangle_statistics(image, [rectangle], ANGLES[lattice])
    np.testing.assert_allclose(statistics, [[pixels.mean()], [pixels.std()]], 1e-12)
    corrected = correct_lighting(image, rectangle, ANGLES[lattice], deviation_factor=3)
    np.testing.assert_allclose(corrected, (image - pixels.mean()) / (3 * pixels.std()), 1e-6)


def test_deviation_is_accurate_in_bright_image_of_low_contrast():
    image = np.full((1000, 1000), 255, np.uint8)
    assert not correct_lighting(image).any()
    image[0, 0] = 254
    np.testing.assert_allclose(compute_rectangle_statistics(image, (0, 0, 1000, 1000))[1], image.std(), 1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rectangle": (0, 0, 0, 3)}, "no mean"),
        ({"rectangle": [(0, 0, 1, 3)] * 2}, "one row"),
        ({"angle": 45}, "needs a rectangle"),
        ({"deviation_factor": 0}, "deviation_factor"),
    ],
)
def test_invalid_lighting_options_are_rejected(options, message):
    with pytest.raises(HaarError, match=message):
        correct_lighting(IMAGE, **options)
