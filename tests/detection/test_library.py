"""Input image types, masks, crops and the `within` option."""

import pickle

import cv2
import numpy as np
import pytest
from PIL import Image

import haarcli
from haarcli import Detections, Detector, HaarError
from haarcli.detection.regions import map_to_image


def make_detection(box, angle=0.0):
    return Detections(
        np.array([box], np.int32), np.array([angle]), np.ones(1), np.ones(1, int), np.array(["a"])
    )


def test_image_types_give_equal_detections(demo_path, tmp_path):
    exif, detector = Image.Exif(), Detector()
    exif[0x112] = 6
    Image.open(demo_path).rotate(90).save(rotated_path := tmp_path / "rotated_path.png", exif=exif)
    array = cv2.imread(str(demo_path))
    expected = detector.detect(array).records()
    assert expected
    images = [demo_path, str(rotated_path), Image.open(rotated_path), Image.open(demo_path).convert("RGBA")]
    for image in (*images, next(haarcli.read_frames(rotated_path))):
        assert detector.detect(image).records() == expected
    assert len(detector.detect(array.astype(np.uint16) * 4)) == len(expected)  # 10 bits


def test_xyxy_bounds_rotated_boxes():
    assert make_detection((10, 20, 40, 10)).xyxy.tolist() == [[10, 20, 50, 30]]
    assert make_detection((10, 20, 40, 10), 90).xyxy == pytest.approx(np.array([[25, 5, 35, 45]]))
    assert Detections.create_empty().xyxy.shape == (0, 4)


@pytest.mark.parametrize(
    ("mask", "min_count", "max_count"), [("solid", 1, 1), ("mosaic", 4, 16), ("blur", 17, 256)]
)
def test_mask_type_limits_grey_level_count(demo_image, mask, min_count, max_count):
    assert haarcli.blur(demo_image, make_detection((177, 66, 96, 96)), mask=mask) is demo_image
    assert min_count <= len(np.unique(demo_image[60:170, 170:280])) <= max_count


def test_crop_expands_to_margin_and_aspect_ratio(demo_image):
    detections = make_detection((200, 100, 40, 20))
    assert np.array_equal(haarcli.crop(demo_image, detections, margin=0.5)[0], demo_image[90:130, 180:260])
    assert np.array_equal(haarcli.crop(demo_image, detections, size=(40, 40))[0], demo_image[90:130, 200:240])
    assert haarcli.crop(demo_image, detections, size=(16, 24))[0].shape == (24, 16)


@pytest.mark.parametrize("right_angle_count", [0, 1])
def test_within_detects_eyes_only_inside_faces(demo_image, right_angle_count):
    image = cv2.resize(demo_image, None, fx=2, fy=2)[:500, 200:800]
    image[380:460, 440:540] = image[160:240, 160:260]  # an eye outside any face
    image = np.rot90(image, right_angle_count)
    unrestricted = Detector("haarcascade_eye", angles=90 * right_angle_count).detect(image)
    combined = Detector(
        ["face", "haarcascade_eye"], within="face", angles=90 * right_angle_count, min_size=(120, 120)
    )
    detections = pickle.loads(pickle.dumps(combined)).detect(image)
    faces, eyes = detections[detections.labels == "face"], detections[detections.labels == "eye"]
    centres = [result.corners().mean(axis=1) for result in (eyes, unrestricted)]
    inside = [((xy > faces.xyxy[0, :2]) & (xy < faces.xyxy[0, 2:])).all(axis=1) for xy in centres]
    assert len(eyes) >= 2 and inside[0].all() and not inside[1].all()
    assert np.linalg.norm(centres[0][:2, None] - centres[1], axis=2).min(axis=1).max() < 6
    assert eyes.angles == pytest.approx(faces.angles[0])
    eye_detector = Detector(
        "haarcascade_eye", within="face", angles=90 * right_angle_count, min_size=(120, 120)
    )
    assert eye_detector.detect(image).records() == eyes.records()
    assert (next(haarcli.hide([haarcli.Frame(image)], eye_detector)).compute_edit_mask() > 0)[
        tuple(centres[0][0, ::-1].astype(int))
    ]


def test_within_rejects_missing_inner_model():
    with pytest.raises(HaarError, match="no other model"):
        Detector("face", within="face")


@pytest.mark.parametrize("region_count", [0, 3, 200])
def test_overlapping_regions_report_each_object_once(region_count):
    """Objects are 50 pixels apart, and region k contains objects k and k + 1."""
    regions = Detections.concatenate_rows(
        [make_detection((50 * index, 7, 100, 40)) for index in range(region_count)]
    )
    in_crop = Detections.concatenate_rows([make_detection((x, 10, 20, 20)) for x in (10, 61)])
    detections, is_kept = map_to_image([in_crop] * region_count, regions)
    xs = [10, *range(61, 61 + 50 * region_count, 50)] if region_count else []
    assert detections[is_kept].boxes.tolist() == [[x, 17, 20, 20] for x in xs]
