"""Masks in video, on synthetic scenes at 20 frames a second. The face is a textured 40x40 square."""

import cv2
import numpy as np
import pytest

from haarcli import Detections, Frame, blur
from haarcli.detection import MaskTracker, RedactionCandidates, video_redaction

FRAME_RATE = 20
THRESHOLD = 5.0


def generate_texture(seed, shape):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(0, 400, shape), (0, 0), 3)
    return (128 + noise).clip(0, 255).astype(np.uint8)


def render_scene(x, seed=0):
    """Return the frame of a pan in which the face is at (x, 60)."""
    return np.roll(generate_texture(seed, (160, 1000)), x, axis=1)[:, :400].copy()


def track_masks(positions, detected, images=None, score=THRESHOLD + 3, side=40, static_x=None):
    """Return the masks of all frames. `detected` has the indices of the frames with a detection."""
    mask_tracker, results = MaskTracker(), []
    for index, x in enumerate(positions):
        boxes = [(x, 60, side, side)] * (index in detected) + [(static_x, 40, 90, 90)] * bool(static_x)
        ones = np.ones(len(boxes))
        rows = np.array(boxes, np.int32).reshape(-1, 4)
        detections = Detections(rows, 0 * ones, score * ones, ones, np.full(len(boxes), "face"))
        frame = Frame(images[index] if images else render_scene(x), index / FRAME_RATE, 1 / FRAME_RATE)
        mask_tracker.enqueue_frame(frame, RedactionCandidates(detections, min_scores={"face": THRESHOLD}))
        results += mask_tracker.dequeue_frames()
    return results + list(mask_tracker.dequeue_frames(end=True))


def is_masked(result, x):
    return not blur(np.full((160, 400), 255, np.uint8), result.boxes, mask="solid")[60:100, x : x + 40].any()


def list_masked_frames(results):
    return [index for index, result in enumerate(results) if len(result.boxes)]


def list_lost_times(results):
    return [time for result in results for time in result.lost_times]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("detected", [range(10, 30), [*range(12), *range(28, 40)]], ids=["extensions", "gap"])
def test_mask_follows_irregular_pan(seed, detected):
    phase = np.random.default_rng(seed).uniform(0, 2 * np.pi)
    positions = [round(180 + 50 * np.sin(phase + index / 3)) for index in range(40)]
    for x, result in zip(positions, track_masks(positions, detected), strict=True):
        centres = result.boxes.boxes[:, :2] + result.boxes.boxes[:, 2:] / 2
        assert is_masked(result, x) and np.abs(centres - (x + 20, 80)).max() <= 4


def test_mask_enters_and_exits_with_face():
    results = track_masks([20 * index - 300 for index in range(50)], range(16, 33))
    assert set(range(14, 35)) <= set(list_masked_frames(results)) <= set(range(13, 36))
    assert not list_lost_times(results)


def test_gap_is_not_interpolated_while_face_is_outside_frame():
    positions = [min(300 + 15 * index, 690 - 15 * index) for index in range(30)]
    results = track_masks(positions, [index for index, x in enumerate(positions) if x <= 360])
    assert all(is_masked(result, x) for result, x in zip(results, positions, strict=True) if x <= 380)
    assert not set(range(10, 17)) & set(list_masked_frames(results))


def test_mask_ends_at_scene_cut():
    images = [render_scene(100, seed=int(index >= 20)) for index in range(40)]
    results = track_masks([100] * 40, range(20), images)
    assert list_masked_frames(results) == list(range(20)) and not list_lost_times(results)


@pytest.mark.parametrize("is_flash", [True, False], ids=["flash", "occlusion"])
def test_gap_is_bridged_where_image_gives_no_position(is_flash):
    positions = [100 + 2 * index for index in range(40)]
    images = [render_scene(100) for _ in positions]
    for index, (x, image) in enumerate(zip(positions, images, strict=True)):
        image[60:100, x : x + 40] = generate_texture(1, (40, 40))
        if 12 <= index < 28:
            image[np.s_[:] if is_flash else np.s_[40:120, 100:220]] = 255
    results = track_masks(positions, [*range(12), *range(28, 40)], images)
    assert all(map(is_masked, results, positions, strict=True)) and not list_lost_times(results)


def test_gap_is_masked_with_queue_shorter_than_gap(monkeypatch):
    monkeypatch.setattr(video_redaction, "MAX_QUEUED_FRAMES", 6)
    positions = [100 + 3 * index for index in range(40)]
    assert all(map(is_masked, track_masks(positions, [*range(12), *range(26, 40)]), positions, strict=True))


@pytest.mark.parametrize(
    ("detected", "options", "masked", "lost_times"),
    [
        (range(20, 40), {}, range(10, 50), [0.5, 2.5]),
        (range(5, 55), {}, range(60), []),
        (range(20, 25), {}, range(16, 29), []),
        (range(20, 40), {"score": THRESHOLD + 1}, range(18, 42), []),
        (range(20, 40), {"side": 16}, range(10, 50), []),
        (range(20, 40), {"static_x": 80}, range(60), []),
    ],
    ids=["confident", "whole source", "short", "low score", "small", "under another mask"],
)
def test_only_confident_track_lost_inside_frame_is_reported(detected, options, masked, lost_times):
    results = track_masks([100] * 60, detected, **options)
    assert list_masked_frames(results) == list(masked)
    assert list_lost_times(results) == pytest.approx(lost_times)
