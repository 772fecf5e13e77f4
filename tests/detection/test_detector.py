import json
import math
import tracemalloc
from dataclasses import replace

import cv2
import numpy as np
import pytest

from haarcli import Detections, Detector, HaarError
from haarcli.scan import MAX_CASCADES


def assert_face_box(box, centre=(100, 100), side=97):
    assert np.abs(box[:2] + box[2:] / 2 - centre).max() < np.min(side) / 10
    assert np.abs(box[2:] / side - 1).max() < 0.2


def test_detect_ranks_face_first(face, demo_image):
    detections = Detector(face).detect(demo_image)
    assert_face_box(detections.boxes[0], (224, 114))
    assert (detections.boxes.dtype, detections.angles[0], detections.labels[0]) == (np.int32, 0, face.label)
    assert detections.scores.tolist() == sorted(detections.scores, reverse=True)
    assert json.loads(json.dumps(detections.records(), allow_nan=False))[0]["w"] == detections.boxes[0, 2]


def test_call_options_apply_to_one_call(face, portrait):
    detector = Detector(face, min_neighbors=0)
    raw, grouped = detector.detect(portrait), detector.detect(portrait, min_neighbors=2)
    assert set(raw.neighbors) == {1}
    assert 2 < grouped.neighbors[0] <= len(raw)
    assert detector.detect(portrait).records() == raw.records()
    assert len(detector.detect(portrait, scale_factor=1.3)) < len(raw)


def test_min_neighbors_is_exclusive_and_min_score_inclusive(face, portrait):
    detect = Detector(face).detect
    best = detect(portrait)[0]
    count, score = int(best.neighbors[0]), best.scores[0]
    assert detect(portrait, min_neighbors=count - 1).records() == best.records()
    assert not len(detect(portrait, min_neighbors=count))
    assert detect(portrait, min_score=score).records() == best.records()
    assert not len(detect(portrait, min_score=score + 1e-3))


def test_min_score_defaults_to_model_threshold(soft, portrait):
    strict = Detector(soft.replace_scan_params(min_score=1000))
    assert not len(strict.detect(portrait))
    assert len(strict.detect(portrait, min_score=-math.inf))
    assert len(strict.detect(portrait, min_neighbors=0))


def test_size_limits_restrict_window_sizes(face, portrait):
    detect = Detector(face, min_neighbors=0).detect
    sides = set(detect(portrait).boxes[:, 2].tolist())
    side = sorted(side for side in sides if side > 80)[1]
    assert set(detect(portrait, min_size=(side, side), max_size=side).boxes[:, 2]) == {side}
    assert set(detect(portrait, min_size=(0, 0), max_size=(0, 0)).boxes[:, 2]) == sides
    assert not len(detect(portrait, min_size=(500, 500)))
    assert not len(detect(portrait, max_size=(5, 5)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"scale_factor": value}, "scale factor") for value in (1, 0.9, math.nan, math.inf, "1.1")),
        ({"scale_factor": 1.0005}, "more than 2000 scales"),
        ({"scale_factor": 1.000001}, "too fine"),
        *(({"min_neighbors": value}, "min_neighbors") for value in (-1, 1.5, "3")),
        *(({"min_score": value}, "min_score") for value in (math.nan, "1")),
        *(({"min_size": value}, "min_size") for value in ((-1, 5), (1, 2, 3), "24", (math.nan, 1))),
        ({"max_size": (100, 0)}, "max_size"),
        ({"min_size": (50, 50), "max_size": (60, 40)}, "larger than max_size"),
        *(({"threads": value}, "threads") for value in (0, -1, 10**6, 1.5, "2")),
        *(
            ({"angles": value}, "angles")
            for value in ("", "up", "1:2:3", "0:inf", "10,", [], math.nan, [None])
        ),
        ({"angles": range(361)}, "the limit is 360"),
    ],
    ids=str,
)
def test_detector_rejects_invalid_options(load_stock_view, portrait, options, message):
    small = load_stock_view("license_plate_rus_16stages")
    with pytest.raises(HaarError, match=message):
        Detector(small, **options).detect(portrait)
    with pytest.raises(HaarError, match=message):
        Detector(small).detect(portrait, **options)


def test_detector_rejects_missing_models(tmp_path):
    with pytest.raises(HaarError, match="at least one model"):
        Detector([])
    with pytest.raises(HaarError, match=r"typo\.xml: no such file"):
        Detector(tmp_path / "typo.xml")


def copy_as_read_only(image):
    return np.frombuffer(image.tobytes(), np.uint8).reshape(image.shape)


ARRAY_LAYOUTS = {
    "one channel": lambda image: image[..., None],
    "bgr": lambda image: np.dstack([image] * 3),
    "bgra": lambda image: np.dstack([image, image, image, 255 - image]),
    "reversed channels": lambda image: np.dstack([image] * 3)[..., ::-1],
    "planar": lambda image: np.stack([image] * 3).transpose(1, 2, 0),
    "broadcast": lambda image: np.broadcast_to(image[..., None], (*image.shape, 3)),
    "16 bits": lambda image: image.astype(np.uint16) * 257,
    "16 bits, colour": lambda image: np.dstack([image] * 3).astype(np.uint16) * 257,
    "16 bits, big-endian": lambda image: (image.astype(np.uint16) << 8).astype(">u2"),
    "fortran order": np.asfortranarray,
    "strided": lambda image: image.repeat(2, 0).repeat(3, 1)[::2, ::3],
    "negative strides": lambda image: image[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": copy_as_read_only,
}


@pytest.mark.parametrize("layout", ARRAY_LAYOUTS)
def test_array_layout_does_not_change_detections(hard_view, portrait, layout):
    detect = Detector(hard_view, min_neighbors=0).detect
    image = ARRAY_LAYOUTS[layout](portrait)
    before = image.copy()
    assert detect(image).records() == detect(portrait).records()
    np.testing.assert_array_equal(image, before)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (None, "cv2.imread"),
        ("gone.jpg", "No such file"),
        ([[0]], "not list"),
        *((np.zeros((30, 30), dtype), dtype) for dtype in ("float32", "int64", "int8", "bool")),
        *(
            (np.zeros(shape, np.uint8), "shape")
            for shape in ((), (30,), (30, 30, 2), (3, 30, 30), (1, 9, 9, 3))
        ),
        (np.broadcast_to(np.uint8(0), (20_000, 20_000)), "20000x20000 is above the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_detect_rejects_invalid_images(hard_view, image, message):
    with pytest.raises(HaarError, match=message):
        Detector(hard_view).detect(image)


@pytest.mark.parametrize("angles", [None, (0, 45, 90, -26.565)])
def test_tiny_and_blank_images_give_no_detections(face, angles):
    detect, rng = Detector(face, angles=angles).detect, np.random.default_rng(0)
    for shape in [(0, 0), (0, 40), (40, 0, 3), (1, 1), (1, 900), (900, 1), (2, 2, 4), (9, 9), (3, 50)]:
        detections = detect(rng.integers(0, 256, shape, np.uint8))
        assert (detections.boxes.shape, detections.records(), detections.corners().shape) == (
            (0, 4),
            [],
            (0, 4, 2),
        )
    for shape in [(19, 19), (20, 20), (21, 300), (300, 21)]:
        detect(rng.integers(0, 256, shape, np.uint8), min_neighbors=0)
        assert not len(detect(np.full(shape, 200, np.uint8), min_neighbors=0))


def test_face_at_minimum_window_size_is_detected(face, portrait):
    tiny = cv2.resize(portrait[52:148, 52:148], (20, 20), interpolation=cv2.INTER_AREA)
    detections = Detector(face, min_neighbors=0).detect(tiny)
    assert len(detections)
    assert (detections.boxes[:, :2] >= 0).all()
    assert (detections.boxes[:, :2] + detections.boxes[:, 2:] <= 20).all()


def test_soft_cascade_detects_dim_and_truncated_faces(soft, portrait):
    detect = Detector(soft).detect
    assert_face_box(detect(portrait // 7).boxes[0])
    x, _, width, _ = detect(portrait[:, 60:]).boxes[0]
    assert 0 <= x < 5
    assert abs(x + width - 88) < 10


def test_detector_is_reusable_across_image_sizes(hard_view, demo_image, portrait):
    detector = Detector(hard_view, min_neighbors=0, threads=1)
    for image in (portrait, np.tile(portrait, 12), demo_image, portrait):
        assert (
            detector.detect(image).records() == Detector(hard_view, min_neighbors=0).detect(image).records()
        )


def test_combined_models_equal_separate_detectors(load_stock_view, hard_view, soft, portrait):
    cascades = [
        hard_view,
        load_stock_view("eye"),
        replace(soft, label="soft"),
        load_stock_view("smile"),
        load_stock_view("lefteye_2splits"),
    ]
    detections = Detector(cascades).detect(portrait)
    assert detections.scores.tolist() == sorted(detections.scores, reverse=True)
    for cascade in cascades:
        expected = Detector(cascade).detect(portrait).records()
        assert expected
        assert detections[detections.labels == cascade.label].records() == expected


def test_model_count_may_exceed_scan_capacity(load_stock_view, portrait):
    eye, image = load_stock_view("eye"), portrait[60:110, 55:150]
    count = MAX_CASCADES + 2
    detections = Detector([replace(eye, label=str(n)) for n in range(count)], min_neighbors=0).detect(image)
    expected = Detector(eye, min_neighbors=0).detect(image).boxes.tolist()
    assert expected
    assert [detections.boxes[detections.labels == str(n)].tolist() for n in range(count)] == [
        expected
    ] * count


def test_detections_support_indexing_and_corners():
    boxes = np.array([(10, 20, 40, 20), (0, 0, 2, 2)], np.int32)
    detections = Detections(
        boxes, np.array([90.0, 0]), np.array([2.0, 1]), np.array([5, 1]), np.array(["a", "b"])
    )
    for index in (1, -1, slice(1, None), [1], detections.scores < 2):
        assert detections[index].records() == [
            {"x": 0, "y": 0, "w": 2, "h": 2, "angle": 0.0, "score": 1.0, "neighbors": 1, "label": "b"}
        ]
    assert [row.labels[0] for row in detections] == ["a", "b"]
    np.testing.assert_allclose(detections.corners()[0], [(20, 50), (20, 10), (40, 10), (40, 50)])


def test_unknown_option_error_lists_valid_options(demo_image):
    with pytest.raises(HaarError, match=r"no option 'minSize'; the options are .*min_size"):
        Detector().detect(demo_image, minSize=(30, 30))


def test_large_image_needs_less_memory_than_integral_image(demo_image):
    image, detector = cv2.resize(demo_image[:342], (6000, 4000)), Detector(scale_factor=1.05)
    detector.detect(demo_image)  # so that loading the kernels is not counted
    tracemalloc.start()
    try:
        detections = detector.detect(image, threads=2)
        retained, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert_face_box(detections.boxes[0] * 512 / 6000, (224, 114), np.array([94, 120]))  # forehead to chin
    assert peak < 4 * image.size
    assert retained < image.size
