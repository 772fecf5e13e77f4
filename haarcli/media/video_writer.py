"""Encoding frames as video, with their timestamps and audio. No other metadata is copied from the source."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from haarcli.errors import HaarError
from haarcli.filesystem import PathLike
from haarcli.media.formats import DEFAULT_FRAME_RATE, VIDEO_MUXERS
from haarcli.media.frame import Frame, WriteFrame
from haarcli.media.video_frame import (
    AudioPacket,
    ColourTags,
    VideoFrame,
    VideoInfo,
    choose_codec_thread_count,
    convert_to_yuv,
    get_channel_views,
)

# Fast settings of high quality, because the source has usually been compressed once already.
X264_OPTIONS = {"crf": "19", "mbtree": "1", "rc-lookahead": "10", "psy": "0", "aq-mode": "0"}
VP9_OPTIONS = {"deadline": "realtime", "cpu-used": "7", "row-mt": "1", "crf": "24"}
MPEG4_OPTIONS = {"qmin": "3", "qmax": "3"}
LARGE_FRAME_PIXEL_COUNT = 1_000_000  # above 720p; from here on x264 trades compression for speed
# CAVLC takes about 30% less encoding time than CABAC, for 8% more bits at the same quality.
LARGE_FRAME_X264_OPTIONS = {"preset": "superfast", "coder": "cavlc"}
MAX_B_FRAME_COUNT = 3  # consecutive; x264's default
SPS_ID_COUNT = 32  # sequence parameter sets that H.264 can distinguish

BIT_RATE_HEADROOM = 1.4  # limit as a multiple of the source's bit rate, to offset generation loss
CODEC_EFFICIENCY = {
    "hevc": 1.5,
    "vp9": 1.5,
    "av1": 2.0,
}  # H.264's bits per bit of each codec, at equal quality
MIN_BITS_PER_PIXEL = 0.03  # lower bound on the limit; a source's mean may be low only because it has pauses
MAX_BIT_RATE = 5e8  # bits per second; keeps the buffer size, twice this, within an int32

DEFAULT_TIME_BASE = Fraction(1, 90000)  # seconds; the MPEG clock, which divides the common frame durations
MAX_FRAME_RATE_DENOMINATOR = 1001  # of the NTSC rates
AUDIO_SAMPLE_RATE = 48000  # Hz, for re-encoded audio; both Opus and AAC support it

# Audio codecs that are copied. FFmpeg's `supported_codecs` includes codecs that its muxers or players reject.
_PCM_CODECS = {"pcm_u8", "pcm_s16le", "pcm_s24le", "pcm_s32le", "pcm_f32le"}
_MPEG4_CODECS = {"aac", "mp3", "ac3", "eac3", "alac"}
_COPIED_CODECS = {
    "avi": {"aac", "mp2", "mp3", "ac3"} | _PCM_CODECS,
    "matroska": {"mp2", "flac", "opus", "vorbis", "dts", "truehd"} | _MPEG4_CODECS | _PCM_CODECS,
    "mov": {"pcm_s16be", "pcm_s24be"} | _MPEG4_CODECS | _PCM_CODECS,
    "mp4": {"flac", "opus"} | _MPEG4_CODECS,
    "webm": {"opus", "vorbis"},
}


@contextmanager
def open_video_writer(temporary_path: Path, path: PathLike, tag: str) -> Iterator[WriteFrame]:
    """Yield a function that appends a frame to `temporary_path`. Errors name `path`, its final location."""
    writer = _VideoWriter(temporary_path, tag)
    try:
        yield writer.write_frame
        writer.finish_file()
    except av.FFmpegError as error:
        raise HaarError(f"{path}: cannot be written ({error.strerror})") from error
    finally:
        with suppress(av.FFmpegError):
            writer.container.close()


class _VideoWriter:
    def __init__(self, path: Path, tag: str) -> None:
        self._muxer, self._tag = VIDEO_MUXERS[path.suffix.lower()], tag
        options = {}
        if self._muxer in ("matroska", "webm"):
            options = {"avoid_negative_ts": "disabled"}
        elif self._muxer in ("mp4", "mov"):  # faststart allows playback during a download
            options = {"movflags": "+faststart", "movie_timescale": str(DEFAULT_TIME_BASE.denominator)}
        self.container = av.open(os.path.abspath(path), "w", self._muxer, container_options=options)
        self.container.metadata["comment"] = tag
        self._codec_name = {"webm": "libvpx-vp9", "avi": "mpeg4"}.get(self._muxer, "libx264")
        self._encoder: Any = None
        self._encoder_count = 0
        self._interlacing_filter: Any = None
        self._frame_count = 0
        self._previous_timestamp: int | None = None
        self._pending_audio: Sequence[AudioPacket] = ()

    def write_frame(self, frame: Frame) -> None:
        if isinstance(frame, VideoFrame):
            tags, channels = frame.colour_tags, frame.render_yuv_channels()
        else:
            tags, channels = ColourTags(), convert_to_yuv(frame.pixels, ColourTags())
        av_frame = _create_padded_frame(channels)
        if self._encoder is None:
            self._add_streams(frame)
        is_resized = (av_frame.width, av_frame.height) != (self._encoder.width, self._encoder.height)
        if is_resized or not self._encoder_count:
            self._configure_encoder(frame, av_frame, tags)
        self._set_frame_timing(av_frame, frame)
        tags.copy_tags_to(av_frame)
        if self._interlacing_filter:
            self._interlacing_filter.push(av_frame)
            av_frame = self._interlacing_filter.pull()
        self._encode_frame(av_frame)
        # A frame's list of audio packets is complete only once the next frame has been decoded.
        self._write_pending_audio()
        self._pending_audio = frame.audio_packets if isinstance(frame, VideoFrame) else ()
        self._frame_count += 1

    def finish_file(self) -> None:
        if self._encoder is not None:
            self._encode_frame(None)
            self._write_pending_audio()
            for audio_writer in self._audio_writers:
                audio_writer.flush_encoder()
        self.container.close()

    def _add_streams(self, first_frame: Frame) -> None:
        if isinstance(first_frame, VideoFrame):
            info = first_frame.video_info
        else:
            frame_rate = Fraction(1 / (first_frame.duration or 1 / DEFAULT_FRAME_RATE))
            info = VideoInfo(DEFAULT_TIME_BASE, frame_rate.limit_denominator(MAX_FRAME_RATE_DENOMINATOR))
        self._info = info
        self._time_base = 1 / info.frame_rate if self._muxer == "avi" else info.time_base
        self._stream = self.container.add_stream(self._codec_name, info.frame_rate)
        self._stream.time_base = self._time_base
        self._stream.metadata["handler_name"] = self._tag  # in an MP4, the comment can be far from both ends
        self._encoder = self._stream.codec_context
        self._audio_writers = [
            _AudioWriter(self.container, stream, is_trimmed=index in info.trimmed_track_indices)
            for index, stream in enumerate(info.audio_streams)
        ]

    def _configure_encoder(self, frame: Frame, av_frame: Any, tags: ColourTags) -> None:
        """Prepare an encoder for the size of `av_frame`. Later encoders write their headers in-band."""
        if self._encoder_count:
            self._encode_frame(None)
            self._encoder = av.CodecContext.create(self._codec_name, "w")
        encoder, info, is_x264 = self._encoder, self._info, self._codec_name == "libx264"
        pixel_count = av_frame.width * av_frame.height
        is_large = pixel_count >= LARGE_FRAME_PIXEL_COUNT
        encoder.width, encoder.height, encoder.pix_fmt = av_frame.width, av_frame.height, "yuv420p"
        encoder.time_base, encoder.framerate = self._time_base, info.frame_rate
        encoder.sample_aspect_ratio = (
            frame.sample_aspect_ratio if isinstance(frame, VideoFrame) else Fraction(1)
        )
        encoder.thread_type, encoder.thread_count = "FRAME", choose_codec_thread_count()
        # With B-frames, a later encoder's first DTS would precede the previous encoder's last.
        encoder.max_b_frames = (
            MAX_B_FRAME_COUNT if is_x264 and not is_large and not self._encoder_count else 0
        )
        tags.copy_tags_to(encoder)
        max_bit_rate = _compute_max_bit_rate(info, pixel_count)
        self._interlacing_filter = None
        if is_x264:
            options = X264_OPTIONS | {"x264-params": f"sps-id={self._encoder_count % SPS_ID_COUNT}"}
            options |= LARGE_FRAME_X264_OPTIONS if is_large else {"preset": "veryfast"}
            if max_bit_rate:
                options |= {"maxrate": str(max_bit_rate), "bufsize": str(2 * max_bit_rate)}
            is_interlaced = (
                isinstance(frame, VideoFrame) and frame.av_frame.interlaced_frame and frame.orientation == 1
            )
            if is_interlaced and av_frame.height % 4 == 0:
                options["flags"] = "+ildct+ilme"
                self._interlacing_filter = _create_interlacing_filter(
                    av_frame, tags, self._time_base, info.is_bottom_field_first
                )
        else:
            options = MPEG4_OPTIONS if self._codec_name == "mpeg4" else VP9_OPTIONS | {"b": str(max_bit_rate)}
        encoder.options = options
        self._encoder_count += 1

    def _set_frame_timing(self, av_frame: Any, frame: Frame) -> None:
        time = self._frame_count / DEFAULT_FRAME_RATE if frame.time is None else frame.time
        timestamp = round(time / self._time_base)
        if self._previous_timestamp is not None:
            timestamp = max(timestamp, self._previous_timestamp + 1)
        av_frame.pts = self._previous_timestamp = timestamp
        av_frame.time_base = self._time_base
        av_frame.duration = max(1, round((frame.duration or 1 / DEFAULT_FRAME_RATE) / self._time_base))

    def _encode_frame(self, av_frame: Any) -> None:
        """Encode and mux `av_frame`. None flushes the encoder."""
        self.container.start_encoding()
        for packet in self._encoder.encode(av_frame):
            packet.stream = self._stream
            self.container.mux_one(packet)

    def _write_pending_audio(self) -> None:
        for packet in self._pending_audio:
            self._audio_writers[packet.track_index].write_packet(packet)


class _AudioWriter:
    """Copies an audio stream. It re-encodes it if it is trimmed, or if the muxer rejects its codec."""

    def __init__(self, container: Any, source_stream: Any, *, is_trimmed: bool) -> None:
        self._container, self._source_stream = container, source_stream
        decoder, muxer = source_stream.codec_context, container.format.name
        codec_name = decoder.codec.canonical_name
        is_adts = codec_name == "aac" and not decoder.extradata  # the AVI muxer cannot convert it
        self._is_stream_copy = codec_name in _COPIED_CODECS[muxer] and not (
            is_trimmed or (is_adts and muxer == "avi")
        )
        if self._is_stream_copy:
            self._stream = container.add_stream_from_template(source_stream)
        else:
            layout = {1: "mono", 6: "5.1", 8: "7.1"}.get(decoder.layout.nb_channels, "stereo")
            encoder_name = "libopus" if muxer == "webm" else "aac"
            self._stream = container.add_stream(encoder_name, AUDIO_SAMPLE_RATE, layout=layout)
        self._stream.metadata.clear()
        if source_stream.language:
            self._stream.metadata["language"] = source_stream.language

    def write_packet(self, packet: AudioPacket) -> None:
        av_packet = packet.av_packet
        av_packet.time_base, av_packet.duration = self._source_stream.time_base, packet.duration
        av_packet.pts = av_packet.dts = packet.timestamp
        if self._is_stream_copy:
            av_packet.stream = self._stream
            self._container.mux_one(av_packet)
            return
        if packet.decoded_frames is None:
            packet.decoded_frames = []
            with suppress(av.InvalidDataError):  # leaves a gap, as a player would
                packet.decoded_frames = self._source_stream.codec_context.decode(av_packet)
        for audio_frame in packet.decoded_frames:
            if (audio_frame.pts or 0) >= 0:  # playback starts at time 0
                self._container.mux(self._stream.encode(audio_frame))

    def flush_encoder(self) -> None:
        if not self._is_stream_copy:
            self._container.mux(self._stream.encode(None))


def _compute_max_bit_rate(source: VideoInfo, pixel_count: int) -> int:
    """Return the encoder's limit in bits per second, or 0 if the bit rate of `source` is unknown."""
    if not source.bit_rate:
        return 0
    bit_rate = source.bit_rate * BIT_RATE_HEADROOM * CODEC_EFFICIENCY.get(source.codec_name, 1)
    return round(min(max(bit_rate, MIN_BITS_PER_PIXEL * pixel_count * source.frame_rate), MAX_BIT_RATE))


def _create_padded_frame(channels: Sequence[np.ndarray]) -> Any:
    """Return a PyAV frame of YUV `channels`, with the border replicated to the even size that 4:2:0 needs."""
    height, width = channels[0].shape
    av_frame = av.VideoFrame(width + width % 2, height + height % 2, "yuv420p")
    for target, channel in zip(get_channel_views(av_frame), channels, strict=True):
        row_count, column_count = channel.shape
        target[:row_count, :column_count] = channel
        target[row_count:] = target[row_count - 1]
        target[:, column_count:] = target[:, column_count - 1 : column_count]
    return av_frame


def _create_interlacing_filter(
    av_frame: Any, tags: ColourTags, time_base: Fraction, is_bottom_field_first: bool
) -> Any:
    """Return a filter graph that flags frames as interlaced. In PyAV, that flag is read-only."""
    graph = av.filter.Graph()
    source = graph.add(
        "buffer",
        video_size=f"{av_frame.width}x{av_frame.height}",
        pix_fmt="yuv420p",
        time_base=str(time_base),
        colorspace=str(tags.colorspace),
        range=str(tags.color_range),
    )
    graph.link_nodes(
        source, graph.add("setfield", "bff" if is_bottom_field_first else "tff"), graph.add("buffersink")
    )
    graph.configure()
    return graph
