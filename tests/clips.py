"""Helpers for media tests. Videos are encoded and decoded with PyAV, independently of haarcli."""

from fractions import Fraction

import av
import numpy as np

from haarcli import read_frames, write_frames


def make_clip(
    path, images, *, times=None, codec="libx264", sound=None, matrix=None, options=None, **settings
):
    """Encode BGR `images` at `times` in ms, by default 40 apart. `settings` are encoder attributes."""
    times = times or range(0, 40 * len(images), 40)
    with av.open(str(path), "w", container_options=options) as file:
        file.metadata["location"] = "+48.8577+002.2950/"
        video = file.add_stream(codec, 25)
        encoder = video.codec_context
        encoder.height, encoder.width = images[0].shape[:2]
        encoder.time_base = (
            Fraction(1, 1000) if codec != "mpeg2video" and "avi" not in str(path) else Fraction(1, 25)
        )
        encoder.pix_fmt, encoder.bit_rate = "yuv420p", 1_000_000
        for name, value in settings.items():
            setattr(encoder, name, value)
        if matrix:
            video.set_display_matrix(
                [65536 * value for value in (*matrix[:2], 0, *matrix[2:], 0, 0, 0, 16384)]
            )
        audio = sound and file.add_stream(sound, 48000, layout="mono")
        for time, image in zip(times, images, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "bgr24")
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            file.mux(video.encode(frame))
        file.mux(video.encode())
        if audio:
            tone = np.sin(np.arange(48 * (times[-1] + 400)) / 20, dtype=np.float32)[None] / 2
            samples = av.AudioFrame.from_ndarray(tone, "flt", "mono")
            samples.sample_rate, samples.pts = 48000, 0
            file.mux(audio.encode(samples) + audio.encode())
    return path


def decode_video_frames(path):
    with av.open(str(path)) as file:
        return list(file.decode(video=0))


def read_audio_packets(path):
    """Return the bytes and the time in ms of each audio packet."""
    with av.open(str(path)) as file:
        return [
            (bytes(packet), round(1000 * packet.pts * packet.time_base))
            for packet in file.demux(audio=0)
            if packet.size
        ]


def decode_audio(path, **options):
    with av.open(str(path), options=options) as file:
        return np.hstack([frame.to_ndarray() for frame in file.decode(audio=0)])


def copy_frames(source, target, edit_region=None, colour=0):
    """Copy `source` with haarcli, filling `edit_region` of each frame with `colour`."""
    with write_frames(target) as write_frame:
        for frame in read_frames(source):
            if edit_region:
                frame.pixels[edit_region] = colour
            write_frame(frame)
    return target


def compute_mean_error(actual, expected):
    """Return the mean absolute difference from `expected`: an image of equal shape, a colour or a scalar."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert expected.ndim < 2 or actual.shape == expected.shape
    return np.abs(actual - expected).mean()
