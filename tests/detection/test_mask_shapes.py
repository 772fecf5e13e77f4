import cv2
import numpy as np
import pytest
from PIL import Image

from haarcli import Detections, Detector, blur, read_frames, write_frames
from haarcli.detection import build_mask_edit
from haarcli.detection.redaction import _remove_covered_boxes


def make_detections(boxes, angles=0.0, label="face"):
    count = len(boxes)
    angles = np.zeros(count) + angles
    return Detections(
        np.array(boxes, np.int32), angles, np.ones(count), np.ones(count), np.full(count, label)
    )


def render_solid_mask(detections, shape=(300, 300)):
    return blur(np.full(shape, 255, np.uint8), detections, mask="solid")


@pytest.mark.parametrize(
    ("label", "is_ellipse"),
    [
        *((label, True) for label in ("face", "Faces", "FACE", "frontalface_alt2", "profileface")),
        *((label, False) for label in ("plate", "surface", "face_mask", "frontalcatface", "object")),
    ],
)
def test_only_faces_get_feathered_ellipses(label, is_ellipse):
    image = render_solid_mask(make_detections([(110, 100, 80, 100)], label=label))
    assert (len(np.unique(image)) > 2) == (image[78, 93] == 255) == is_ellipse


@pytest.mark.parametrize("label", ["face", "plate"])
@pytest.mark.parametrize("seed", range(10))
def test_overlapping_and_truncated_boxes_are_opaque(label, seed):
    rng = np.random.default_rng(seed)
    boxes = np.hstack([rng.integers(-100, 280, (3, 2)), rng.integers(1, 200, (3, 2))])
    detections = make_detections(boxes, rng.uniform(-180, 180, 3), label)
    image = render_solid_mask(detections)
    for corners in detections.corners():
        is_inside = cv2.fillConvexPoly(np.zeros_like(image), np.rint(corners - 0.5).astype(np.int32), 1) > 0
        assert not image[cv2.erode(is_inside.astype(np.uint8), None) > 0].any()


@pytest.mark.parametrize("right_angle_count", range(4))
def test_square_box_is_extended_towards_forehead(right_angle_count):
    image = render_solid_mask(make_detections([(100, 100, 100, 100)], 90 * right_angle_count))
    rows, columns = np.nonzero(np.rot90(image, -right_angle_count) == 0)
    assert 150 - rows.min() > rows.max() - 150 + 3 and np.ptp(rows) > 1.2 * np.ptp(columns)


@pytest.mark.parametrize("model", ["face", "face-haar", "haarcascade_frontalface_default"])
def test_mask_is_opaque_from_forehead_to_chin(demo_image, model):
    image = render_solid_mask(Detector(model).detect(demo_image), demo_image.shape)
    assert not image[58:176, 205:245].any() and not image[80:150, 180:270].any()


@pytest.mark.parametrize("mask", ["blur", "mosaic"])
def test_small_mask_adds_no_detail_inside_large_mask(demo_image, mask):
    large, small = (177, 66, 96, 110), (199, 96, 12, 12)
    expected = blur(demo_image.copy(), make_detections([large]), mask=mask).astype(int)
    for boxes in ([large, small], [small, large]):
        assert np.abs(blur(demo_image.copy(), make_detections(boxes), mask=mask) - expected).max() <= 5


def test_feather_does_not_restore_pixels_of_another_mask():
    noise = np.random.default_rng(0).integers(0, 256, (300, 300), np.uint8)
    image = blur(noise, make_detections([(60, 100, 80, 100), (130, 100, 90, 110)]))
    assert np.ptp(image[100:200, 60:220]) < 12


@pytest.mark.parametrize("mask", ["blur", "mosaic", "solid"])
@pytest.mark.parametrize("mode", ["I;16", "RGBA", "CMYK"])
def test_mask_of_file_matches_mask_of_8_bit_pixels(tmp_path, demo_image, mode, mask):
    is_16_bit = mode == "I;16"
    image = Image.fromarray(demo_image.astype(np.uint16) * 257 if is_16_bit else demo_image).convert(mode)
    image.save(tmp_path / "a.tif")
    detections, [frame] = make_detections([(177, 66, 96, 110)], 20), read_frames(tmp_path / "a.tif")
    expected = blur(frame.pixels.copy(), detections, mask=mask).astype(int)
    frame.apply_edit(build_mask_edit(detections, mask))
    with write_frames(tmp_path / "b.tif") as write_frame:
        write_frame(frame)
    [written] = read_frames(tmp_path / "b.tif")
    assert np.abs(written.pixels - expected).max() <= 1
    assert Image.open(tmp_path / "b.tif").mode == mode


@pytest.mark.parametrize(("shift", "angle", "is_kept"), [(5, 0, False), (0, 30, False), (30, 0, True)])
def test_duplicate_is_dropped_only_if_its_face_is_covered(shift, angle, is_kept):
    duplicate = make_detections([(100 + shift, 100, 80, 104)], angle)
    assert len(_remove_covered_boxes(duplicate, make_detections([(100, 100, 80, 104)]))) == is_kept
