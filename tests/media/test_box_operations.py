import cv2
import numpy as np
import pytest

from haarcli.media import crop_upright, draw_box

BOX = (177, 66, 96, 80)
CENTRE = (177 + 47.5, 66 + 39.5)


def rotate_image(image, angle):
    return cv2.warpAffine(image, cv2.getRotationMatrix2D(CENTRE, angle, 1), image.shape[1::-1])


def create_box_mask(angle, margin=0):
    x, y, width, height = BOX
    upright = np.zeros((512, 512), np.uint8)
    upright[y - margin : y + height + margin, x - margin : x + width + margin] = 255
    return rotate_image(upright, angle) > 0


def test_crop_upright_is_exact_without_rotation(demo_image):
    assert np.array_equal(crop_upright(demo_image, BOX), demo_image[66:146, 177:273])


@pytest.mark.parametrize("angle", [20, 90, -135, 180])
def test_crop_upright_inverts_rotation(demo_image, angle):
    crop = crop_upright(rotate_image(demo_image, angle), BOX, angle)
    assert np.abs(crop.astype(int) - demo_image[66:146, 177:273]).mean() < 3


def test_crop_upright_replicates_border(demo_image):
    assert np.array_equal(
        crop_upright(demo_image, (-5, -3, 20, 10)), np.pad(demo_image[:7, :15], ((3, 0), (5, 0)), "edge")
    )


def test_crop_upright_accepts_image_wider_than_int16():
    image = np.tile(np.arange(40000).astype(np.uint8), (10, 1))
    assert np.array_equal(crop_upright(image, (39000, 0, 10, 10)), image[:, 39000:39010])


@pytest.mark.parametrize("box", [(-20, -20, 40, 40), (0, 0, 3, 3), (40, 40, 500, 500), (-500, 900, 10, 10)])
def test_crop_upright_accepts_boxes_outside_image(box):
    image = np.full((50, 60, 3), 99, np.uint8)
    assert (crop_upright(image, box, 30) == 99).all()


@pytest.mark.parametrize("angle", [0, 30])
def test_draw_box_outlines_rotated_box(angle):
    image = np.zeros((512, 512, 3), np.uint8)
    draw_box(image, BOX, angle, (0, 0, 255))
    is_drawn = image[..., 2] > 100
    assert not image[..., :2].any()
    assert not is_drawn[create_box_mask(angle, margin=-3)].any()
    assert is_drawn[create_box_mask(angle, margin=2)].sum() >= 2 * (96 + 80) * 0.8
    assert is_drawn[~create_box_mask(angle, margin=2)].sum() < 25  # the orientation marker
