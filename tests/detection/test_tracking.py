import numpy as np
import pytest

from haarcli import Detections, Frame, Tracker, blur, hide
from haarcli.detection import MaskTracker, RedactionCandidates, video_redaction
from haarcli.detection.detections import NO_ID
from haarcli.detection.tracking import Track

BLANK = np.zeros((200, 900), np.uint8)


def make_detections(*positions, label="face"):
    count = len(positions)
    rows = np.array([(x, y, 40, 40) for x, y in positions], np.int32).reshape(-1, 4)
    return Detections(
        rows, np.zeros(count), np.ones(count), np.ones(count, np.int32), np.array([label] * count, str)
    )


@pytest.mark.parametrize("seed", range(5))
def test_ids_are_stable_for_crossing_objects_with_missed_detections(seed):
    rng, tracker, ids = np.random.default_rng(seed), Tracker(), [set(), set(), set()]
    for step in range(60):
        positions = np.array([(8 * step, 100), (480 - 8 * step, 125), (240, 300)]) + rng.normal(
            0, 1.5, (3, 2)
        )
        visible = [index for index in rng.permutation(3) if rng.random() < 0.8]
        for index, track_id in zip(
            visible, tracker.update(make_detections(*positions[visible]), step / 30).ids, strict=True
        ):
            ids[index].add(track_id)
    assert sorted(list(object_ids - {NO_ID}) for object_ids in ids) == [[1], [2], [3]]


def test_id_is_not_reused_for_another_object():
    tracker = Tracker()
    steps = [
        (0, make_detections((0, 0))),
        (9, make_detections((0, 0))),
        (9.1, make_detections((0, 0), label="eye")),
        (9.2, make_detections((300, 0))),
    ]
    steps += [(11, make_detections()), (11.1, make_detections((300, 0)))]
    ids = [
        [tracker.update(detections, time).ids.tolist() for _ in range(3)][-1] for time, detections in steps
    ]
    assert ids == [[1], [1], [2], [3], [], [4]]


def test_id_is_assigned_at_the_third_detection_except_in_the_first_frames():
    tracker, ids = Tracker(), []
    for index in range(10):
        positions = [(0, 0)] + [(300, 0)] * (index in (3, 4)) + [(600, 0)] * (index >= 6)
        ids.append(
            [record["id"] for record in tracker.update(make_detections(*positions), index / 25).records()]
        )
    assert ids == [[1]] * 3 + [[1, None]] * 2 + [[1]] + [[1, None]] * 2 + [[1, 2]] * 2


@pytest.mark.parametrize("velocity", [(30, 0), (-50, 0), (0, 100), (60, -60)])
@pytest.mark.parametrize("object_count", [2, 4])
def test_ids_are_stable_in_an_abrupt_camera_pan(velocity, object_count):
    rng, tracker = np.random.default_rng(0), Tracker()
    positions = np.array([(75 * index, 0) for index in range(object_count)])
    for index in range(20):
        offset = np.multiply(velocity, np.clip(index - 5, 0, 3)) + rng.normal(0, 1, positions.shape)
        assert (
            tracker.update(make_detections(*positions + offset), index / 25).ids.tolist()
            == [1, 2, 3, 4][:object_count]
        )


def test_cost_is_computed_for_a_linear_number_of_pairs(monkeypatch):
    calls, compute_cost, tracker = [], Track.compute_cost, Tracker()
    monkeypatch.setattr(Track, "compute_cost", lambda *args: calls.append(args) or compute_cost(*args))
    column = make_detections(*[(0, 60 * index) for index in range(500)])
    assert [tracker.update(column, time).ids.tolist() for time in (0, 0.04)] == [list(range(1, 501))] * 2
    assert len(calls) <= 3 * 500


def track_masks(frame_candidates):
    """Return the masks of all frames, at 10 frames a second."""
    mask_tracker, results = MaskTracker(), []
    for step, candidates in enumerate(frame_candidates):
        mask_tracker.enqueue_frame(Frame(BLANK, step / 10, 0.1), candidates)
        results += mask_tracker.dequeue_frames()
    return results + list(mask_tracker.dequeue_frames(end=True))


def is_masked(result, x, y):
    return not blur(np.full_like(BLANK, 255), result.boxes, mask="solid")[y : y + 40, x : x + 40].any()


def test_masks_interpolate_gaps_and_extrapolate_track_ends_without_texture():
    visible = {20, 21, 22, 31, 32}
    results = track_masks(
        [RedactionCandidates(make_detections((6 * step, 80))[: step in visible]) for step in range(50)]
    )
    assert [step for step, result in enumerate(results) if len(result.boxes)] == list(range(18, 35))
    assert all(is_masked(results[step], 6 * step, 80) for step in range(18, 35))


def test_low_score_boxes_are_masked_only_on_high_score_track():
    low_score = [make_detections((700, 20), *[(9 * step, 80)] * (step != 9)) for step in range(60)]
    results = track_masks(
        [
            RedactionCandidates(make_detections((81, 80))[: step == 9], low_score=low_score[step])
            for step in range(60)
        ]
    )
    assert all(
        is_masked(result, 9 * step, 80) and len(result.boxes) == 1 for step, result in enumerate(results)
    )


def test_unconfirmed_track_is_masked():
    results = track_masks(
        [RedactionCandidates(make_detections((60, 80))[: index == 10]) for index in range(20)]
    )
    assert [index for index, result in enumerate(results) if is_masked(result, 60, 80)] == [9, 10, 11]


def test_memory_is_bounded_with_constant_timestamps():
    mask_tracker, rng = MaskTracker(), np.random.default_rng(0)
    for step in range(600):
        mask_tracker.enqueue_frame(
            Frame(BLANK, max(0, step - 300) / 10),
            RedactionCandidates(make_detections(), low_score=make_detections(rng.integers(9000, size=2))),
        )
        list(mask_tracker.dequeue_frames())
        assert len(mask_tracker._queue) <= video_redaction.MAX_QUEUED_FRAMES
    assert len(mask_tracker._track_masks) < 30


def test_face_is_masked_in_frames_without_detection(demo_image):
    face = demo_image[:240, 100:340]
    dim = (face // 128 + 90).astype(np.uint8)  # no window has enough contrast
    frames = [Frame(dim if 3 <= step <= 8 else face, step / 10) for step in range(12)]
    assert [frame.pixels[80:150, 90:160].max() for frame in hide(frames, mask="solid")] == [0] * 12
