"""Sampling distinct frames from a video."""

import numpy as np
import pytest
from clips import make_clip

from haarcli import HaarError, read_frames, write_frames
from haarcli.media import frame_sampling, open_file, sample_distinct_frames


def make_scenes(count):
    """Return 64x48 images that all differ."""
    blocks = np.random.default_rng(0).integers(0, 256, (count, 3, 4, 3), np.uint8)
    return list(blocks.repeat(16, axis=1).repeat(16, axis=2))


def make_pan(count):
    """Return the frames of a camera that moves by 4 pixels a frame."""
    strip = np.hstack(make_scenes(count // 16 + 2))
    return [strip[:, 4 * index : 4 * index + 64] for index in range(count)]


def sample_indices(path, max_count):
    return [frame.index for frame in sample_distinct_frames(path, max_count)]


def test_samples_are_evenly_spaced(tmp_path):
    clip = make_clip(tmp_path / "clip.mp4", make_scenes(40))
    assert sample_indices(clip, 4) == [0, 10, 20, 30]
    assert sample_indices(clip, 1) == [0]
    assert sample_indices(clip, 1000) == list(range(40))


def test_repeated_scene_with_noise_is_sampled_once(tmp_path):
    first, second = make_scenes(2)
    images = np.array([first] * 10 + [second] * 10 + [first] * 10)
    noisy = (images + np.random.default_rng(0).normal(0, 4, images.shape)).clip(0, 255).astype(np.uint8)
    assert sample_indices(make_clip(tmp_path / "clip.mp4", list(noisy)), 30) == [0, 10]


def test_small_object_makes_a_frame_distinct(tmp_path):
    images = np.full((3, 480, 640, 3), 60, np.uint8)
    images[2, 100:116, 100:116] = 200
    assert sample_indices(make_clip(tmp_path / "clip.mp4", list(images)), 3) == [0, 2]


def test_quota_of_a_static_part_is_used_later(tmp_path):
    scenes = make_scenes(21)
    assert len(sample_indices(make_clip(tmp_path / "clip.mp4", scenes[:1] * 60 + scenes[1:]), 8)) == 8


@pytest.mark.parametrize("gop_size", [5, 50, 1000])
@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("clip.mp4", "libx264"),
        ("clip.mkv", "libx264"),
        ("clip.h264", "libx264"),
        ("clip.ts", "mpeg2video"),
        ("clip.avi", "mpeg4"),
    ],
)
def test_excerpts_match_sequential_decoding(name, codec, gop_size, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(frame_sampling, "MIN_FRAME_BUDGET", 1)
    clip = make_clip(tmp_path / name, make_pan(600), codec=codec, gop_size=gop_size, max_b_frames=2)
    expected, samples = list(read_frames(clip)), list(sample_distinct_frames(clip, 12))
    assert len(samples) >= 11 and samples[-1].index >= 480
    assert not caplog.messages
    for frame in samples:
        assert frame.time == expected[frame.index].time
        assert np.array_equal(frame.pixels, expected[frame.index].pixels)


def test_long_video_is_not_decoded_in_full(tmp_path):
    source = open_file(str(make_clip(tmp_path / "clip.mp4", make_pan(600), gop_size=20, sound="aac")))
    assert len(list(source.read_excerpts(10, 100))) == 10


def test_samples_are_oriented_as_displayed(tmp_path):
    clip = make_clip(tmp_path / "clip.mp4", make_scenes(2), matrix=(0, 1, -1, 0))
    assert next(sample_distinct_frames(clip, 2)).pixels.shape == (64, 48, 3)


def test_animation_is_sampled(tmp_path):
    with write_frames(tmp_path / "clip.gif") as write_frame:
        for scene in make_scenes(9):
            write_frame(scene)
    assert sample_indices(tmp_path / "clip.gif", 3) == [0, 3, 6]


def test_bad_input_is_reported(tmp_path):
    clip = make_clip(tmp_path / "clip.mkv", make_scenes(40))
    with pytest.raises(HaarError, match="max_count must be at least 1, not 0"):
        sample_distinct_frames(clip, 0)
    with pytest.raises(HaarError, match=r"absent\.mp4: No such file"):
        sample_distinct_frames(tmp_path / "absent.mp4", 1)
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size // 2])
    with pytest.raises(HaarError, match=r"clip\.mkv: is a truncated"):
        sample_indices(clip, 5)
