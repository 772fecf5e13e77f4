import cv2
import numpy as np
import pytest
from random_cascades import generate_texture, generate_tree_cascade

from haarcli import Detector, Frame, blur, hide, load_model
from haarcli.detection import Detections, RedactionDetector
from haarcli.detection.redaction import _remove_covered_boxes


def rasterise_boxes(detections):
    mask = np.zeros((400, 600), np.uint8)
    for corners in detections.corners():
        cv2.fillConvexPoly(mask, corners.round().astype(np.int32), 1)
    return mask > 0


def make_face_grid(demo_image, seed):
    """Return 24 faces with varied noise, whose scores span the range of thresholds."""
    rng, tiles = np.random.default_rng(seed), []
    for _ in range(24):
        matrix = cv2.getRotationMatrix2D((224, 114), rng.normal(0, 25), rng.uniform(0.25, 0.6))
        matrix[:, 2] += (50 - 224, 50 - 114)
        tiles.append(
            cv2.warpAffine(demo_image, matrix, (100, 100)) + rng.normal(0, rng.uniform(0, 50), (100, 100))
        )
    return np.block([tiles[i : i + 6] for i in range(0, 24, 6)]).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("model", ["face", "face-haar", "haarcascade_frontalface_alt"])
def test_masks_cover_default_detections_at_any_angles(demo_image, seed, model):
    image = make_face_grid(demo_image, seed)
    required = rasterise_boxes(Detector(model).detect(image))
    for angles in (0, None, "-45:45", "all"):
        candidates = RedactionDetector(Detector(model, angles=angles)).find_candidates(image)
        is_masked = compute_mask(image.shape, candidates.masked)
        assert required.any()
        assert (required & ~is_masked).sum() <= 10  # rounding at the edges


@pytest.mark.parametrize(("side", "is_kept"), [(100, False), (130, True)])
def test_duplicate_face_is_masked_if_only_its_corners_are_uncovered(side, is_kept):
    def create_face(width):
        box = np.array([[200 - width / 2, 200 - 0.65 * width, width, 1.3 * width]]).round().astype(np.int32)
        return Detections(box, np.zeros(1), np.ones(1), np.ones(1, int), np.array(["face"]))

    assert len(_remove_covered_boxes(create_face(side), create_face(100))) == is_kept


def test_second_model_does_not_change_rotated_detections(demo_image):
    image = make_face_grid(demo_image, 0)
    models = "face-haar", ["face-haar", "haarcascade_eye"]
    single, combined = (RedactionDetector(Detector(model)).find_candidates(image).objects for model in models)
    assert np.abs(single.angles).max() > 20
    assert combined[combined.labels == "face"].records() == single.records()


def test_threshold_is_relaxed_unless_min_score_is_given(demo_image):
    image, detector = np.pad(make_face_grid(demo_image, 0), 200), Detector(angles=0)
    threshold = detector.min_scores()["face"]
    assert RedactionDetector(detector).find_candidates(image).objects.scores.min() < threshold
    explicit = RedactionDetector(Detector(angles=0, min_score=threshold)).find_candidates(
        Frame(image, time=0)
    )
    assert explicit.objects.records() == detector.detect(image).records()
    assert explicit.low_score.scores.max() < threshold


@pytest.mark.parametrize(
    ("border", "time", "score_deficit", "is_masked", "is_tracked"),
    [
        (0, None, -0.1, True, False),
        (0, None, 0.5, False, False),
        (450, None, 1.5, True, False),
        (450, None, 3.5, False, False),
        (30, 0, 0.5, False, True),
        (450, 0, 0.5, True, False),
        (450, 0, 1.5, False, False),
    ],
)
def test_relaxation_applies_only_to_small_boxes(portrait, border, time, score_deficit, is_masked, is_tracked):
    image = np.pad(portrait[::3, ::3], border)
    views = load_model("face").views
    score = Detector().detect(image).scores[0]
    strict = Detector([view.replace_scan_params(min_score=score + score_deficit) for view in views])
    candidates = RedactionDetector(strict).find_candidates(Frame(image, time=time))
    assert bool(len(candidates.masked)) == is_masked
    assert time is None or bool(len(candidates.low_score)) == is_tracked


@pytest.mark.parametrize(("border", "is_tracked"), [(0, False), (60, True)])
def test_low_score_box_that_fills_frame_continues_no_track(demo_image, border, is_tracked):
    image = np.pad(demo_image[40:200, 160:290], border)
    score = Detector().detect(image).scores[0]
    strict = Detector([view.replace_scan_params(min_score=score + 0.5) for view in load_model("face").views])
    assert bool(len(RedactionDetector(strict).find_candidates(Frame(image, time=0)).low_score)) == is_tracked


def rotate_face(demo_image, angle):
    """A 300x300 image with the face at its centre."""
    matrix = cv2.getRotationMatrix2D((224, 116), angle, 1)
    matrix[:, 2] += (150 - 224, 150 - 116)
    return cv2.warpAffine(demo_image, matrix, (300, 300))


def compute_mask(shape, boxes):
    return blur(np.full(shape, 255, np.uint8), boxes, mask="solid") == 0


@pytest.mark.parametrize("model", ["face", "face-haar", "haarcascade_frontalface_alt"])
@pytest.mark.parametrize("angle", [0, 45, 90, 160, 250])
def test_rotated_face_is_masked_and_reported_once(demo_image, model, angle):
    candidates = RedactionDetector(Detector(model)).find_candidates(rotate_face(demo_image, angle))
    assert compute_mask((300, 300), candidates.masked)[115:185, 115:185].all()
    centres = candidates.objects.boxes[:, :2] + candidates.objects.boxes[:, 2:] / 2
    assert (np.abs(centres - 150) < 30).all(axis=1).sum() == 1


@pytest.mark.parametrize(("angles", "box_count"), [(None, 0), ("all", 0), (90, 1)])
def test_extra_angles_need_a_higher_score_than_primary_angles(demo_image, angles, box_count):
    image = rotate_face(demo_image, 90)
    threshold = Detector(angles=90).detect(image).scores[0] - 0.5
    views = [view.replace_scan_params(min_score=threshold) for view in load_model("face").views]
    assert len(RedactionDetector(Detector(views, angles=angles)).find_candidates(image).masked) == box_count


def test_all_angles_equal_default_angles(demo_image):
    default, explicit = (
        RedactionDetector(Detector(angles=a)).find_candidates(make_face_grid(demo_image, 0)).masked
        for a in (None, "all")
    )
    assert explicit.records() == default.records()


@pytest.mark.parametrize(
    ("region", "face"),
    [(np.s_[:300, 203:], np.s_[75:160, :50]), (np.s_[85:160, 187:262], np.s_[:, :])],
    ids=["truncated", "cropped"],
)
def test_face_at_border_is_masked(demo_image, region, face):
    image = demo_image[region]
    assert compute_mask(image.shape, RedactionDetector(Detector()).find_candidates(image).masked)[face].all()


def test_rotated_face_in_video_is_masked_between_sector_scans(demo_image):
    images = [np.roll(rotate_face(demo_image, 90), 2 * index, axis=1) for index in range(24)]
    frames = [Frame(image.copy(), index / 30, 1 / 30) for index, image in enumerate(images)]
    for index, frame in enumerate(frames):
        frame.index = index
    redaction_detector = RedactionDetector(Detector())
    assert 3 <= sum(bool(len(redaction_detector.find_candidates(frame).objects)) for frame in frames) <= 12
    for index, frame in enumerate(hide(frames, mask="solid")):
        assert not frame.pixels[115:185, 115 + 2 * index : 185 + 2 * index].any()


def test_lbp_cascade_is_not_rotated_by_default(caplog):
    rng = np.random.default_rng(0)
    image = generate_texture(rng, 60, 30)
    detector = Detector(generate_tree_cascade(rng, image, lbp=True), min_neighbors=0)
    candidates = RedactionDetector(detector).find_candidates(image)
    assert len(candidates.objects) >= len(detector.detect(image)) > 0
    assert not candidates.masked.angles.any()
    assert not caplog.records
