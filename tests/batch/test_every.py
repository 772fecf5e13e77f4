"""`haar detect --every`."""

import os

import numpy as np
import pytest
from clips import make_clip, read_audio_packets

from haarcli import Frame, HaarError, read_frames, write_frames
from haarcli.media import skip_frames


def test_frames_keep_source_index_time_and_track(detect, clip):
    rows = detect(clip, "photo.jpg", "--every", 3, "--crop", "crops").rows
    assert [(row.get("frame"), row.get("time")) for row in rows] == [(0, 0), (3, 0.3), (6, 0.6), (None, None)]
    assert [row["detections"][0]["id"] for row in rows[:3]] == [1, 1, 1]
    assert sorted(os.listdir("crops/clip.mp4")) == ["000000_1.png", "000003_1.png", "000006_1.png"]


def test_drawn_video_keeps_length_and_audio(detect, frames):
    make_clip("sound.mp4", frames, sound="aac")
    detect("sound.mp4", "--every", 3, "--draw", "drawn.mp4")
    drawn = list(read_frames("drawn.mp4"))
    assert [frame.time for frame in drawn] == pytest.approx([0, 0.12, 0.24])
    assert read_audio_packets("drawn.mp4") == read_audio_packets("sound.mp4")
    detect("sound.mp4", "--every", 3, "--draw", "drawn.gif")
    assert [frame.duration for frame in read_frames("drawn.gif")] == pytest.approx([0.12, 0.12, 0.08])


def test_pages_are_not_skipped(detect, frames):
    with write_frames("pages.tif") as write_frame:
        for frame in frames[:2]:
            write_frame(frame)
    assert len(detect("pages.tif", "--every", 2).rows) == 2


@pytest.mark.parametrize(
    ("options", "message"), [("--every 2 --blur out.mp4", "must search every frame"), ("--every 0", "x>=1")]
)
def test_bad_usage_is_rejected(detect, clip, options, message):
    assert message in detect(clip, *options.split(), status=2).stderr
    assert not os.path.exists("out.mp4")


def test_merged_frame_is_yielded_before_read_error():
    def generate_frames():
        yield from (Frame(np.zeros((2, 2), np.uint8), time, 1) for time in range(2))
        raise HaarError("truncated")

    frames = skip_frames(generate_frames(), 5, merges_skipped=True)
    assert next(frames).duration == 2
    with pytest.raises(HaarError, match="truncated"):
        next(frames)
