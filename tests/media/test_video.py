import os
import shutil
import ssl
import subprocess
import threading
from fractions import Fraction
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer, SimpleHTTPRequestHandler, ThreadingHTTPServer

import av
import cv2
import numpy as np
import pytest
from clips import (
    compute_mean_error,
    copy_frames,
    decode_audio,
    decode_video_frames,
    make_clip,
    read_audio_packets,
)
from PIL import Image

from haarcli import Detections, Frame, HaarError, blur, read_frames, write_frames
from haarcli.detection import build_mask_edit
from haarcli.filesystem import EDITED, read_output_type
from haarcli.media.formats import WRITABLE_VIDEO_SUFFIXES

TIMES = [700, 733, 767, 800, 1900, 1933, 2000, 2500, 2533, 2600, 9000, 9033]  # ms; variable frame rate
EDITED_REGION = np.s_[20:60, 30:70]
EDIT_COLOUR = (40, 60, 200)


@pytest.fixture(scope="module")
def images(demo_path):
    image = cv2.imread(str(demo_path))
    return [image[40:160, 100 + 8 * step : 260 + 8 * step].copy() for step in range(12)]


def write_edited_copy(source, target):
    return copy_frames(source, target, EDITED_REGION, EDIT_COLOUR)


@pytest.mark.parametrize("suffix", [*sorted(WRITABLE_VIDEO_SUFFIXES), ".gif"])
def test_write_frames_preserves_pixels_and_times(images, tmp_path, suffix):
    path = tmp_path / "Mačka ü\udce9" / f"12:30 %d{suffix}"
    with write_frames(path) as write_frame:
        for index, image in enumerate(images):
            write_frame(Frame(image[:119, :159], index * 0.08, 0.08))
    assert read_output_type(path) == EDITED
    for index, (frame, original) in enumerate(zip(read_frames(path), images, strict=True)):
        assert (frame.index, frame.time) == (index, pytest.approx(index * 0.08))
        assert compute_mean_error(frame.pixels[:119, :159], original[:119, :159]) < 6


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".mov"])
def test_copy_keeps_timestamps_and_audio_and_drops_location(images, tmp_path, suffix):
    source = make_clip(tmp_path / f"a{suffix}", images, times=TIMES, sound="aac")
    target = write_edited_copy(source, tmp_path / f"b{suffix}")
    times = [frame.time for frame in decode_video_frames(source)]
    assert np.diff(times) == pytest.approx(np.diff(TIMES) / 1000, abs=1e-3)
    assert [frame.time for frame in read_frames(source)] == pytest.approx(times, abs=1e-3)
    assert [frame.time for frame in decode_video_frames(target)] == pytest.approx(times, abs=1e-3)
    assert read_audio_packets(target) == read_audio_packets(source)
    with av.open(source) as before, av.open(target) as after:
        assert after.streams.video[0].codec_context.name == "h264"
        assert ["48.85" in str(file.metadata) for file in (before, after)] == [True, False]


@pytest.mark.parametrize("mask", ["blur", "mosaic", "solid"])
@pytest.mark.parametrize(
    "settings", [{}, {"color_range": 2}, {"matrix": (0, 1, -1, 0)}, {"sample_aspect_ratio": Fraction(4, 3)}]
)
def test_yuv_mask_matches_bgr_mask(images, tmp_path, mask, settings):
    source = make_clip(tmp_path / "a.mp4", images[:1], **settings)
    box = Detections(
        np.array([[41, 37, 45, 52]]), np.array([20.0]), np.ones(1), np.ones(1), np.array(["face"])
    )
    [frame] = read_frames(source)
    expected = blur(frame.copy_unedited(), box, mask=mask)
    frame.apply_edit(build_mask_edit(box, mask))
    with write_frames(tmp_path / "b.mp4") as write_frame:
        write_frame(frame)
    [written], inside = read_frames(tmp_path / "b.mp4"), np.s_[40:86, 44:83]
    assert compute_mean_error(written.pixels[inside], expected[inside]) < 5
    assert compute_mean_error(frame.get_original_pixels()[inside], expected[inside]) > 10
    assert compute_mean_error(written.pixels, expected) < 5
    assert np.array_equal(frame.get_edited_pixels(), expected)


@pytest.mark.parametrize("settings", [{}, {"matrix": (0, 1, -1, 0)}, {"sample_aspect_ratio": Fraction(4, 3)}])
def test_luma_has_display_orientation_and_size(images, tmp_path, settings):
    [frame] = read_frames(make_clip(tmp_path / "a.mp4", images[:1], **settings))
    luma, grey = frame.get_original_luma(), frame.pixels.mean(axis=2)
    assert luma.shape == grey.shape and np.corrcoef(luma.ravel(), grey.ravel())[0, 1] > 0.95


def test_copy_reencodes_audio_for_webm(images, tmp_path):
    target = copy_frames(make_clip(tmp_path / "a.mp4", images, sound="aac"), tmp_path / "b.webm")
    with av.open(target) as file:
        samples = np.hstack([frame.to_ndarray() for frame in file.decode(audio=0)])
    assert samples.size / 48000 == pytest.approx(0.84, abs=0.06)
    assert samples.std() == pytest.approx(0.35, abs=0.03)


def test_copy_preserves_gif_frame_delays(images, tmp_path):
    first, *other_frames = (Image.fromarray(image[..., ::-1]) for image in images[:3])
    first.save(tmp_path / "a.gif", save_all=True, append_images=other_frames, duration=[100, 3000, 50])
    with Image.open(copy_frames(tmp_path / "a.gif", tmp_path / "b.gif")) as gif:
        assert [gif.seek(index) or gif.info["duration"] for index in range(gif.n_frames)] == [100, 3000, 50]
    assert [
        frame.time for frame in decode_video_frames(copy_frames(tmp_path / "a.gif", tmp_path / "b.mp4"))
    ] == [
        0,
        0.1,
        3.1,
    ]


@pytest.mark.parametrize(
    ("matrix", "transform"),
    [
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((-1, 0, 0, -1), lambda image: np.rot90(image, 2)),
        ((0, 1, -1, 0), lambda image: np.rot90(image, -1)),
        ((0, -1, 1, 0), np.rot90),
        ((0, 1, 1, 0), lambda image: image.swapaxes(0, 1)),
        ((0, -1, -1, 0), lambda image: np.rot90(image, 2).swapaxes(0, 1)),
    ],
)
def test_reader_applies_display_matrix(images, tmp_path, matrix, transform):
    source = make_clip(tmp_path / "a.mp4", images[:2], matrix=matrix)
    for path in (source, copy_frames(source, tmp_path / "b.mp4")):
        assert compute_mean_error(next(read_frames(path)).pixels, transform(images[0])) < 5


@pytest.mark.parametrize("matrix", [None, (0, -1, 1, 0)])
def test_anamorphic_video_is_read_at_display_size_and_written_at_stored_size(images, tmp_path, matrix):
    anamorphic_images = [cv2.resize(image, (80, 120), interpolation=cv2.INTER_AREA) for image in images]
    source = make_clip(tmp_path / "a.mp4", anamorphic_images, sample_aspect_ratio=Fraction(2), matrix=matrix)
    expected = np.rot90(images[0], bool(matrix)).copy()
    assert compute_mean_error(next(read_frames(source)).pixels, expected) < 7
    target = write_edited_copy(source, tmp_path / "b.mp4")
    expected[EDITED_REGION] = EDIT_COLOUR
    assert compute_mean_error(next(read_frames(target)).pixels, expected) < 7
    assert {decode_video_frames(target)[0].width, decode_video_frames(target)[0].height} == {80, 120}


@pytest.mark.parametrize(
    "settings",
    [
        {"colorspace": 1, "color_primaries": 1, "color_trc": 1, "color_range": 1},
        {"colorspace": 6, "color_primaries": 5, "color_trc": 6, "color_range": 2},
        {"colorspace": 9, "color_primaries": 9, "color_trc": 18, "color_range": 1, "pix_fmt": "yuv420p10le"},
        {"colorspace": 1, "color_primaries": 1, "color_trc": 1, "color_range": 2, "pix_fmt": "yuv444p"},
    ],
)
def test_copy_preserves_colours_and_colour_tags(images, tmp_path, settings):
    source = make_clip(tmp_path / "a.mp4", images, **settings)
    target = write_edited_copy(source, tmp_path / "b.mp4")
    tags = {name: value for name, value in settings.items() if name != "pix_fmt"}
    assert {name: getattr(decode_video_frames(target)[0], name) for name in tags} == tags
    before, after = (next(read_frames(path)).pixels for path in (source, target))
    assert np.abs(after[25:55, 35:65].mean(axis=(0, 1)) - EDIT_COLOUR).max() < 4
    assert np.abs(after[64:].mean(axis=(0, 1)) - before[64:].mean(axis=(0, 1))).max() < 2.5


def test_edit_changes_only_its_region_of_yuv_channels(images, tmp_path):
    frame = next(read_frames(make_clip(tmp_path / "a.mp4", images)))
    frame.pixels[21:60, 31:71] = 255
    for edited, original, step in zip(
        frame.render_yuv_channels(), frame.copy_unedited().render_yuv_channels(), (1, 2, 2), strict=True
    ):
        rows, columns = np.nonzero(edited != original)
        assert (rows.min(), rows.max(), columns.min(), columns.max()) == (
            21 // step,
            59 // step,
            31 // step,
            70 // step,
        )


def test_copy_preserves_interlacing(images, tmp_path):
    source = make_clip(tmp_path / "a.ts", images, flags=av.codec.context.Flags.interlaced_dct.value)
    target = write_edited_copy(source, tmp_path / "b.mp4")
    assert [frame.interlaced_frame for path in (source, target) for frame in decode_video_frames(path)] == [
        True
    ] * 24
    assert compute_mean_error(next(read_frames(source)).pixels, images[0]) < 5


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".webm"])
def test_copy_supports_resolution_change(images, tmp_path, suffix):
    small = make_clip(tmp_path / "a.ts", [image[::2, ::2] for image in images]).read_bytes()
    (tmp_path / "a.ts").write_bytes(small + make_clip(tmp_path / "b.ts", images).read_bytes())
    frames = list(read_frames(copy_frames(tmp_path / "a.ts", tmp_path / f"b{suffix}")))
    assert [frame.size for frame in frames] == [(80, 60)] * 12 + [(160, 120)] * 12
    assert [frame.time for frame in frames] == pytest.approx(np.arange(24) * 0.04, abs=1e-3)
    assert compute_mean_error(frames[-1].pixels, images[-1]) < 6


CONTAINER_VARIANTS = [
    ("a.mp4", {}),
    ("index-first.mp4", {"options": {"movflags": "faststart"}, "sound": "aac"}),
    ("fragments.mp4", {"options": {"movflags": "empty_moov"}}),
    ("a.mkv", {"sound": "aac"}),
    ("live.mkv", {"options": {"live": "1"}}),
    ("a.webm", {"codec": "libvpx"}),
    ("a.avi", {"codec": "mpeg4"}),
    ("a.ts", {}),
    ("a.mpg", {"codec": "mpeg2video"}),
    ("a.flv", {}),
]


@pytest.mark.parametrize(("name", "settings"), CONTAINER_VARIANTS)
def test_reader_rejects_truncated_video(images, tmp_path, capfd, name, settings):
    path = make_clip(tmp_path / name, images, **settings)
    data = path.read_bytes()
    assert len(list(read_frames(path))) == 12
    for length in (int(len(data) * fraction) for fraction in (0.01, 0.3, 0.57, 0.7, 0.88)):
        for damaged in (data[:length], data[:length].ljust(len(data), b"\0")):  # a preallocated download
            path.write_bytes(damaged)
            with pytest.raises(HaarError, match=f"{name}: "):
                copy_frames(path, tmp_path / "out.mp4")
    assert os.listdir(tmp_path) == [name]
    assert capfd.readouterr().err == ""


def test_reader_rejects_playlists_and_text(images, tmp_path):
    make_clip(tmp_path / "real.ts", images)
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nreal.ts\n#EXT-X-ENDLIST\n"
    for content in (playlist, b"ffconcat version 1.0\nfile real.ts\n", b"", b"text " * 999):
        for ending in (b"", b"#\0"):
            (tmp_path / "a.mp4").write_bytes(content + ending)
            with pytest.raises(HaarError, match=r"a\.mp4: is"):
                list(read_frames(tmp_path / "a.mp4"))


def test_write_frames_refuses_to_overwrite_input_or_foreign_file(images, tmp_path):
    output = copy_frames(make_clip(tmp_path / "a.mp4", images), tmp_path / "b.mp4")
    with pytest.raises(HaarError, match="is also an input"):
        copy_frames(output, output)
    with pytest.raises(HaarError, match="exists"):
        copy_frames(output, tmp_path / "a.mp4")


def write_in_two_parts(data, write, received):
    """Write 75% of `data`, and the remainder once the reader has set `received`."""
    write(data[: len(data) * 3 // 4])
    received.was_set_early = received.wait(30)
    write(data[len(data) * 3 // 4 :])


def count_streamed_frames(source, received):
    """Return the frame count, and whether a frame arrived before the remainder was written."""
    frame_count = 0
    for _ in read_frames(source):
        received.set()
        frame_count += 1
    return frame_count, received.was_set_early


@pytest.mark.parametrize("name", ["a.ts", "a.mkv", "fragments.mp4", "a.mjpeg"])
def test_pipe_is_decoded_incrementally(images, tmp_path, name):
    if name == "a.mjpeg":
        data = b"".join(cv2.imencode(".jpg", image)[1].tobytes() for image in images * 6)
    else:
        options = {"movflags": "empty_moov+frag_every_frame"} if name.endswith("mp4") else None
        data = make_clip(tmp_path / name, images * 6, options=options).read_bytes()
    os.mkfifo(pipe := tmp_path / "pipe")
    received = threading.Event()

    def write_to_pipe():
        with open(pipe, "wb") as file:
            write_in_two_parts(data, lambda part: (file.write(part), file.flush()), received)

    threading.Thread(target=write_to_pipe, daemon=True).start()
    assert count_streamed_frames(pipe, received) == (72, True)


def test_url_is_decoded_incrementally_and_password_is_redacted(images, tmp_path):
    data, received = make_clip(tmp_path / "a.ts", images * 6).read_bytes(), threading.Event()

    class StreamHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/live" else 404)
            self.end_headers()
            if self.path == "/live":
                write_in_two_parts(data, self.wfile.write, received)

    with HTTPServer(("127.0.0.1", 0), StreamHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        assert count_streamed_frames(f"http://{host}/live", received) == (72, True)
        with pytest.raises(HaarError, match=f"^http://{host}/gone: cannot be opened .*404") as error:
            list(read_frames(f"http://me:secret@{host}/gone?key=secret"))
        server.shutdown()
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "codec", "suffix"),
    [
        ("a.mkv", "libopus", ".mov"),
        ("a.mkv", "flac", ".mov"),
        ("a.ts", "aac", ".avi"),
        ("a.mkv", "pcm_s16le", ".mp4"),
    ],
)
def test_copy_reencodes_unsupported_audio_as_aac(images, tmp_path, name, codec, suffix):
    target = copy_frames(make_clip(tmp_path / name, images, sound=codec), tmp_path / f"b{suffix}")
    with av.open(target) as file:
        assert file.streams.audio[0].codec_context.name == "aac"
    samples = decode_audio(target)
    assert samples.size / 48000 == pytest.approx(0.84, abs=0.07)
    assert samples.std() == pytest.approx(0.35, abs=0.03)


def test_concurrent_writers_produce_identical_reencoded_audio(images, tmp_path):
    source = make_clip(tmp_path / "a.mp4", images, sound="aac")
    with write_frames(tmp_path / "b.webm") as write_first, write_frames(tmp_path / "c.webm") as write_second:
        for frame in read_frames(source):
            write_first(frame)
            write_second(frame)
    expected = read_audio_packets(copy_frames(source, tmp_path / "d.webm"))
    assert read_audio_packets(tmp_path / "b.webm") == read_audio_packets(tmp_path / "c.webm") == expected


@pytest.mark.parametrize("name", ["a.mjpeg", "a.jpg"])
@pytest.mark.parametrize("padding", [b"", b"\0\0\0"])
def test_reader_decodes_raw_mjpeg_as_video(images, tmp_path, name, padding):
    (tmp_path / name).write_bytes(padding.join(cv2.imencode(".jpg", image)[1] for image in images))
    for frame, expected in zip(read_frames(tmp_path / name), images, strict=True):
        assert compute_mean_error(frame.pixels, expected) < 5


def test_reader_accepts_avc_intra_zero_padding(tmp_path):
    with av.open(path := tmp_path / "a.mxf", "w") as file:
        stream = file.add_stream(
            "libx264", 50, {"avcintra-class": "100"}, width=1280, height=720, pix_fmt="yuv422p10le"
        )
        stream.codec_context.thread_count = 1  # x264 crashes with slice threads in this mode
        frame = av.VideoFrame.from_ndarray(np.full((720, 1280, 3), 90, np.uint8), "bgr24")
        file.mux(stream.encode(frame) + stream.encode())
    with av.open(path) as file:
        assert bytes(next(file.demux())).endswith(bytes(16))
    assert [frame.pixels.mean() for frame in read_frames(path)] == pytest.approx([90], abs=3)


def test_pq_video_is_tone_mapped_and_edits_are_mapped_back(tmp_path):
    # PQ values of 1, 10 and 100 cd/m², and their SDR values with white at 203 cd/m² and gamma 2.4.
    pixels = np.tile(np.uint8([38, 76, 130]).repeat(32)[:, None], (96, 1, 3))
    source = make_clip(tmp_path / "a.mp4", [pixels], color_trc=16, color_primaries=9, pix_fmt="yuv420p10le")
    target = write_edited_copy(source, tmp_path / "b.mp4")
    assert decode_video_frames(target)[0].color_trc == 16
    for path in (source, target):
        assert next(read_frames(path)).pixels[80, 16::32, 1].tolist() == pytest.approx([28, 73, 190], abs=6)
    # One 8-bit PQ step is about 4 SDR levels here, and the gamut conversion amplifies it by 1.7.
    assert next(read_frames(target)).pixels[40, 50].tolist() == pytest.approx(EDIT_COLOUR, abs=15)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to create a certificate")
def test_https_uses_trust_store(images, tmp_path, monkeypatch):
    make_clip(tmp_path / "a.ts", images)
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=localhost"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"https://localhost:{server.server_port}/a.ts"
        try:
            with pytest.raises(HaarError, match="cannot be opened"):
                list(read_frames(url))
            monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
            assert len(list(read_frames(url))) == 12
        finally:
            server.shutdown()
