import cv2
import numpy as np
import pytest
from random_cascades import generate_texture, generate_tree_cascade

from haarcli import Detector, HaarError, rotate
from haarcli.detection.options import parse_angles


def rotate_image(image, angle):
    """Rotate about the centre, with mirrored borders."""
    matrix = cv2.getRotationMatrix2D(np.subtract(image.shape[::-1], 1) / 2, angle, 1)
    return cv2.warpAffine(image, matrix, image.shape[::-1], borderMode=cv2.BORDER_REFLECT)


def compute_angle_error(actual, expected):
    return abs((actual - expected + 180) % 360 - 180)


@pytest.fixture(scope="module")
def all_angles_detector(face):
    return Detector(face, angles="all", min_size=(60, 60))


@pytest.mark.parametrize(
    ("angles", "expected"),
    [
        (None, [0]),
        (270, [-90]),
        (-180, [180]),
        (np.float32(30), [30]),
        (np.array([10, 370, -5]), [-5, 10]),
        (" -30, 0,30 ", [-30, 0, 30]),
        ("-45:45", [-45, -26.6, 0, 26.6, 45]),
        ("-20:5", [-26.6, 0]),
        ("160:-160", [-153.4, 153.4, 180]),
        ("40:50,90", [45, 90]),
    ],
    ids=str,
)
def test_parse_angles_returns_sorted_wrapped_degrees(angles, expected):
    assert [round(angle, 1) for angle in parse_angles(angles)] == expected


def test_parse_angles_expands_all_to_full_circle():
    assert len(parse_angles("all")) == 16
    assert (
        parse_angles(" ALL") == parse_angles("0:360") == parse_angles("-180:180") == parse_angles("-720:720")
    )


@pytest.mark.parametrize("angle", range(0, 360, 15))
def test_rotated_face_gives_one_box_with_its_angle(all_angles_detector, portrait, angle):
    detections = all_angles_detector.detect(rotate_image(portrait, angle))
    offsets = np.abs(detections.boxes[:, :2] + detections.boxes[:, 2:] / 2 - 100).max(axis=1)
    assert offsets[0] < 10
    assert (offsets < 25).sum() == 1
    assert 80 < detections.boxes[0, 2] < 120
    assert compute_angle_error(detections.angles[0], angle) < 15
    assert ((detections.angles > -180) & (detections.angles <= 180)).all()


@pytest.mark.parametrize("angle", [20, -45, 90, 180, 250])
def test_single_angle_equals_rotated_model(face, portrait, angle):
    image = rotate_image(portrait, angle)
    detections = Detector(face, angles=angle, min_size=(60, 60)).detect(image)
    assert detections.angles[0] == pytest.approx(angle if angle <= 180 else angle - 360)
    assert detections.records() == Detector(rotate(face, angle), min_size=(60, 60)).detect(image).records()


@pytest.mark.parametrize("right_angle_count", [1, 2, 3])
@pytest.mark.parametrize(
    "cascade_options", [{"lattice_choices": (0, 1), "max_node_count": 3}, {"lbp": True}], ids=["haar", "lbp"]
)
def test_right_angle_rotation_preserves_window_scores(cascade_options, right_angle_count):
    rng = np.random.default_rng(right_angle_count)
    image = generate_texture(rng, 90, 40)
    cascade = generate_tree_cascade(rng, image, size=(14, 10), stages=(3, 4), **cascade_options)
    upright, rotated = (
        Detector(cascade, angles=a, min_neighbors=0, scale_factor=2) for a in (0, 90 * right_angle_count)
    )
    detection_counts = []
    for x, y in rng.integers(0, (76, 30), (150, 2)):
        window = image[y : y + 10, x : x + 14]
        expected, detections = upright.detect(window), rotated.detect(np.rot90(window, right_angle_count))
        assert detections.scores == pytest.approx(expected.scores)
        detection_counts.append(len(detections))
    assert 10 < sum(detection_counts) < 140


@pytest.mark.parametrize("angle", [30, 90, -135])
def test_rotated_non_square_box_matches_rotated_corners(load_stock_view, portrait, angle):
    """The mouth, detected by a 36x18 window."""
    detect = Detector(load_stock_view("smile"), min_size=(40, 20), max_size=(70, 35), min_neighbors=5).detect
    mouth = detect(portrait).corners()[0]
    matrix = cv2.getRotationMatrix2D((100.5, 100), angle, 1)
    detections = detect(rotate_image(portrait, angle), angles=angle).corners()
    assert np.abs(detections - (mouth @ matrix[:, :2].T + matrix[:, 2])).max(axis=(1, 2)).min() < 6


def test_adjacent_faces_at_different_angles_are_not_merged(all_angles_detector, portrait):
    angles = [0, 100, -140]
    detections = all_angles_detector.detect(
        np.hstack([rotate_image(portrait, angle)[35:165, 35:165] for angle in angles])
    )[:3]
    detections = detections[detections.boxes[:, 0].argsort()]
    assert np.abs(detections.boxes[:, 0] + detections.boxes[:, 2] / 2 - (65, 195, 325)).max() < 10
    assert compute_angle_error(detections.angles, angles).max() < 15


def test_detector_rejects_lbp_model_at_oblique_angles():
    rng = np.random.default_rng(0)
    with pytest.raises(HaarError, match="LBP"):
        Detector(generate_tree_cascade(rng, generate_texture(rng, 60, 30), lbp=True), angles="all")
