"""Decoding video, with its timestamps and audio packets, from a file, a pipe or a URL.

Each `name` parameter identifies the source in error messages.
"""

import errno
import logging
import os
import struct
import weakref
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain
from typing import Any, BinaryIO
lazy import ssl

import av

from haarcli.errors import HaarError
from haarcli.formatting import format_count
from haarcli.media.formats import DEFAULT_FRAME_RATE
from haarcli.media.frame import MAX_PIXEL_COUNT, check_pixel_count
from haarcli.media.video_excerpts import ExcerptPlan, plan_excerpts
from haarcli.media.video_frame import AudioPacket, VideoFrame, VideoInfo, choose_codec_thread_count
from haarcli.media.video_integrity import MAX_FRAME_COUNT, PEEK_SIZE, IntegrityMonitor

NETWORK_TIMEOUT = 15  # seconds without data; trades tolerance of stalls against the delay of an error
LIVE_ANALYSIS_DURATION = 500_000  # µs of a live stream that FFmpeg probes, which delays the first frame
MAX_UNRELIABLE_PROBE_SCORE = 25  # FFmpeg's AVPROBE_SCORE_RETRY, up to which a format is only a guess
MAX_ENCODER_DELAY = 2112  # samples; Apple's AAC encoder has the longest of the common encoders
MAX_FRAME_RATE = 1000  # frames per second; a higher declared rate is usually the time base
MAX_SAMPLE_ASPECT_RATIO = 8  # a more extreme ratio is treated as corrupt, which bounds the displayed size
BOTTOM_FIELD_FIRST_ORDERS = (3, 5)  # FFmpeg's AV_FIELD_BB and AV_FIELD_BT

# Other demuxers would follow a playlist in a local file, or render a text file as video.
FILE_DEMUXERS = (
    "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,mxf,dv,nut,rm,wtv,ivf,yuv4mpegpipe,h264,hevc,m4v"
)
URL_DEMUXERS = f"{FILE_DEMUXERS},rtsp,rtp,hls,live_flv,mpjpeg,mjpeg,jpeg_pipe,aac,mp3,ac3"
URL_PROTOCOLS = "http,https,tls,tcp,udp,rtp,srtp,rtmp,rtmps,crypto"

_OPEN_ERRORS = (av.FFmpegError, OSError, ValueError)

log = logging.getLogger(__name__)


class _InputAdapter:
    """A file object for FFmpeg, without the `name` attribute from which it would guess the format.

    A seekable `file` is rewound. For a pipe, `prefix` is the data that has already been read from it.
    """

    def __init__(self, file: BinaryIO, prefix: bytes) -> None:
        self._file, self._prefix, self._unread_prefix = file, prefix, prefix
        self._read_available = getattr(file, "read1", file.read)
        self.is_pipe = not file.seekable()
        self.byte_count = 0  # the file's size, or the bytes read from the pipe so far
        if not self.is_pipe:
            self.seek, self.tell, self._unread_prefix = file.seek, file.tell, b""
            self.byte_count = file.seek(0, os.SEEK_END)
            file.seek(0)

    def read(self, size: int) -> bytes:
        data = self._unread_prefix[:size] or self._read_available(size)
        self._unread_prefix = self._unread_prefix[size:]
        if self.is_pipe:
            self.byte_count += len(data)
        return data

    def peek_bytes(self, offset: int) -> bytes | None:
        if self.is_pipe:
            end = offset + PEEK_SIZE
            return self._prefix[offset:end] if end <= len(self._prefix) else None
        position = self._file.tell()
        self._file.seek(offset)
        data = self._file.read(PEEK_SIZE)
        self._file.seek(position)
        return data


class _TimestampNormaliser:
    """Makes the timestamps of a stream strictly increasing, and relative to `start_timestamp`."""

    def __init__(self, start_timestamp: int, allows_discontinuities: bool) -> None:
        self._offset = -start_timestamp
        self._allows_discontinuities = allows_discontinuities
        self._previous_start: int | None = None
        self._previous_end = 0

    def normalise_timestamp(self, timestamp: int | None, duration: int) -> int:
        timestamp = self._previous_end if timestamp is None else timestamp + self._offset
        if self._previous_start is not None and timestamp <= self._previous_start:
            if self._allows_discontinuities:  # concatenated recordings
                self._offset += self._previous_end - timestamp
                timestamp = self._previous_end
            else:
                timestamp = self._previous_start + 1
        self._previous_start, self._previous_end = timestamp, timestamp + max(duration, 1)
        return timestamp


def is_video(file: BinaryIO) -> bool:
    with suppress(*_OPEN_ERRORS), _open_container(_InputAdapter(file, b""), FILE_DEMUXERS) as container:
        return (
            container.probe_score > MAX_UNRELIABLE_PROBE_SCORE and _find_video_stream(container) is not None
        )
    return False


def read_video_file(
    file: BinaryIO, prefix: bytes, name: str, *, is_mjpeg: bool = False
) -> Iterator[VideoFrame]:
    """Return the frames of a file, or of a pipe from which `prefix` has already been read."""
    adapter = _InputAdapter(file, prefix)
    return _read_checked_frames(_open_file_container(adapter, name, is_mjpeg), name, adapter)


def read_video_excerpts(
    file: BinaryIO, name: str, excerpt_count: int, frame_budget: int, *, is_mjpeg: bool
) -> Iterator[VideoFrame]:
    """Return the frames of a seekable `file` that `plan_excerpts` selects. They have no audio."""
    plan = None  # if planning fails, decoding reports the cause
    with _open_file_container(_InputAdapter(file, b""), name, is_mjpeg) as container:
        if stream := _find_video_stream(container):
            with suppress(av.FFmpegError):
                packets = (packet for packet in container.demux(stream) if packet.size)
                plan = plan_excerpts(packets, excerpt_count, frame_budget)
    adapter = _InputAdapter(file, b"")
    return _read_checked_frames(_open_file_container(adapter, name, is_mjpeg), name, adapter, plan)


def read_video_url(url: str, name: str) -> Iterator[VideoFrame]:
    try:
        container = _open_container(url, URL_DEMUXERS, is_live=True, timeout=NETWORK_TIMEOUT)
    except _OPEN_ERRORS as error:
        # Not chained, because the original exception includes the password in `url`.
        raise HaarError(f"{name}: cannot be opened ({_describe_error(error)})") from None
    return _read_checked_frames(container, name, None)


def _open_file_container(adapter: _InputAdapter, name: str, is_mjpeg: bool) -> Any:
    demuxer = "mjpeg" if is_mjpeg else None
    try:
        return _open_container(adapter, demuxer or FILE_DEMUXERS, is_live=adapter.is_pipe, format=demuxer)
    except _OPEN_ERRORS as error:
        raise HaarError(f"{name}: is a truncated or damaged video, or not in a known format") from error


def _open_container(
    source: _InputAdapter | str, demuxers: str, *, is_live: bool = False, **arguments: Any
) -> Any:
    options = {"format_whitelist": demuxers, "max_pixels": str(MAX_PIXEL_COUNT)}
    if is_live:
        options["analyzeduration"] = str(LIVE_ANALYSIS_DURATION)
    if isinstance(source, str):
        options |= {"protocol_whitelist": URL_PROTOCOLS, "tls_verify": "1"}
        # The GnuTLS in PyAV's wheels has its build machine's trust store path, and ignores SSL_CERT_FILE.
        if ca_file := ssl.get_default_verify_paths().cafile:
            options["ca_file"] = ca_file
    return av.open(source, "r", options=options, **arguments)


def _find_video_stream(container: Any) -> Any:
    """Return the best video stream, or None if it has no decoder or is cover art."""
    stream = container.streams.best("video")
    is_usable = (
        stream and stream.codec_context and not stream.disposition & av.stream.Disposition.attached_pic
    )
    return stream if is_usable else None


def _describe_error(error: Exception) -> str:
    if isinstance(error, av.ExitError):
        return "timed out"
    return getattr(error, "strerror", None) or "unreadable"


def _read_checked_frames(
    container: Any, name: str, adapter: _InputAdapter | None, plan: ExcerptPlan | None = None
) -> Iterator[VideoFrame]:
    """Yield indexed frames, and raise if data is missing. `adapter` is None for a URL."""
    monitor, demuxer_name, frame_count = IntegrityMonitor(), container.format.name, 0
    is_live = adapter is None or adapter.is_pipe
    if adapter and not is_live:
        monitor.check_container_size(demuxer_name, adapter.peek_bytes, adapter.byte_count)
    if (stream := _find_video_stream(container)) is None or monitor.data_loss:
        container.close()
        cause = "is a truncated video" if monitor.data_loss else "has no video, or its codec is not supported"
        raise HaarError(f"{name}: {cause}")
    decoder = stream.codec_context
    check_pixel_count(name, decoder.width, decoder.height)
    decoder.thread_type = "SLICE" if is_live else "AUTO"  # frame threading adds latency
    decoder.thread_count = choose_codec_thread_count()
    try:
        for frame in _decode_frames(container, stream, monitor, plan, is_url=adapter is None):
            check_pixel_count(name, *frame.size)
            if monitor.data_loss and not is_live:
                break
            frame.index = frame_count
            if plan:
                frame.index = plan.find_frame_index(frame.av_frame.pts, frame_count)
                frame.source_frame_count = plan.frame_count
            frame_count += 1
            yield frame
    except (av.FFmpegError, OSError) as error:
        progress = format_count(frame_count, "frame")
        raise HaarError(f"{name}: reading failed after {progress} ({_describe_error(error)})") from None
    if adapter and is_live:
        monitor.check_container_size(demuxer_name, adapter.peek_bytes, adapter.byte_count)
    if monitor.data_loss or not frame_count:
        progress, cause = format_count(frame_count, "frame"), monitor.data_loss or "no frame can be decoded"
        raise HaarError(f"{name}: is a truncated or damaged video ({progress} read; {cause})")
    if monitor.corrupt_frame_count:
        log.warning("Warning: %s: has %s", name, format_count(monitor.corrupt_frame_count, "damaged frame"))


def _decode_frames(
    container: Any, stream: Any, monitor: IntegrityMonitor, plan: ExcerptPlan | None, *, is_url: bool
) -> Iterator[VideoFrame]:
    """Yield each frame of `stream`, with its time and the audio packets up to the next frame."""
    info = _read_video_info(container, stream)
    # A writer needs the audio streams until it has written the last frame.
    weakref.finalize(info, container.close).atexit = False
    normalisers = _create_timestamp_normalisers(container, (stream, *info.audio_streams), is_url=is_url)
    track_indices = {audio.index: track_index for track_index, audio in enumerate(info.audio_streams)}
    default_duration = max(1, round(1 / (info.frame_rate * info.time_base)))
    frame_count = stream.frames or round((container.duration or 0) / av.time_base * info.frame_rate)
    decoder = _create_decoder(stream)
    container_crop = stream.codec_context.coded_side_data.get("frame_cropping")
    has_edit_lists = container.format.name.startswith("mov")
    audio_packets: list[AudioPacket] = []
    is_first_frame = True
    packets = _demux_packets(container, monitor, is_url=is_url)
    for packet in chain(_select_packets(packets, stream, plan) if plan else packets, [None]):
        if packet is not None:
            if (stream_index := packet.stream_index) in track_indices:
                duration = packet.duration or 0
                timestamp = normalisers[stream_index].normalise_timestamp(packet.pts, duration)
                audio_packets.append(AudioPacket(packet, track_indices[stream_index], timestamp, duration))
            if stream_index != stream.index:
                continue
        for av_frame in _decode_packet(decoder, packet, monitor):
            duration = av_frame.duration if av_frame.duration and av_frame.duration > 0 else default_duration
            timestamp = normalisers[stream.index].normalise_timestamp(
                av_frame.best_effort_timestamp, duration
            )
            if has_edit_lists and timestamp + duration <= 0:  # FFmpeg keeps these in a fragmented MP4
                continue
            if container_crop:
                _apply_container_crop(av_frame, container_crop)
            frame = VideoFrame(
                av_frame, info, float(timestamp * info.time_base), float(duration * info.time_base)
            )
            frame.source_frame_count = frame_count if 0 < frame_count < MAX_FRAME_COUNT else 0
            # The first frame also gets the audio that precedes it.
            frame.audio_packets = audio_packets = audio_packets if is_first_frame else []
            is_first_frame = False
            yield frame
    monitor.check_stream_end(container, stream)


def _create_timestamp_normalisers(
    container: Any, streams: tuple[Any, ...], *, is_url: bool
) -> dict[int, _TimestampNormaliser]:
    """Return a normaliser by stream index. Broadcast formats and URLs start at an arbitrary timestamp."""
    is_broadcast = bool(container.format.flags & av.format.Flags.ts_discont.value)
    start_time = Fraction(container.start_time or 0, av.time_base) if is_broadcast or is_url else 0
    return {
        stream.index: _TimestampNormaliser(
            round(start_time / _convert_to_fraction(stream.time_base)), is_broadcast
        )
        for stream in streams
    }


def _apply_container_crop(av_frame: Any, side_data: bytes) -> None:
    """Apply an MP4 `clap` or a Matroska PixelCrop. Decoders apply only the bitstream's cropping."""
    margins = struct.unpack("<4I", side_data)
    av_frame.crop_top, av_frame.crop_bottom, av_frame.crop_left, av_frame.crop_right = margins
    av_frame.apply_cropping(unaligned=True)


def _read_video_info(container: Any, stream: Any) -> VideoInfo:
    decoder = stream.codec_context
    frame_rate = _convert_to_fraction(stream.guessed_rate)
    aspect_ratio = _convert_to_fraction(stream.sample_aspect_ratio or decoder.sample_aspect_ratio)
    if not 1 / MAX_SAMPLE_ASPECT_RATIO <= aspect_ratio <= MAX_SAMPLE_ASPECT_RATIO:
        aspect_ratio = Fraction(1)
    audio_streams = tuple(
        audio for audio in container.streams.audio if audio.codec_context and audio.codec_context.sample_rate
    )
    audio_bit_rate = sum(audio.codec_context.bit_rate or 0 for audio in audio_streams)
    # Broadcast formats declare a maximum, so the lower estimate is used.
    bit_rates = (decoder.bit_rate or 0, (container.bit_rate or 0) - audio_bit_rate)
    return VideoInfo(
        time_base=_convert_to_fraction(stream.time_base),
        frame_rate=frame_rate if 0 < frame_rate <= MAX_FRAME_RATE else Fraction(DEFAULT_FRAME_RATE),
        sample_aspect_ratio=aspect_ratio,
        bit_rate=min((bit_rate for bit_rate in bit_rates if bit_rate > 0), default=0),
        codec_name=decoder.codec.canonical_name,
        audio_streams=audio_streams,
        is_bottom_field_first=decoder.field_order in BOTTOM_FIELD_FIRST_ORDERS,
        trimmed_track_indices=frozenset(
            index for index, audio in enumerate(audio_streams) if _is_trimmed(audio)
        ),
    )


def _is_trimmed(stream: Any) -> bool:
    """Return whether an audio stream stores more unplayed samples than an encoder's delay explains."""
    decoder, entries = stream.codec_context, stream.index_entries
    first_timestamp = min(stream.start_time or 0, entries[0].timestamp if len(entries) else 0)
    start_time = first_timestamp * _convert_to_fraction(stream.time_base)
    skipped_count = max(decoder.delay, -start_time * decoder.sample_rate)
    return skipped_count > MAX_ENCODER_DELAY or any(
        entry.is_discard and entry.timestamp >= 0 for entry in entries
    )


def _create_decoder(stream: Any) -> Any:
    """Return the decoder for a video stream. Only libvpx decodes the alpha channel of WebM."""
    libvpx_name = {"vp8": "libvpx", "vp9": "libvpx-vp9"}.get(stream.codec_context.name)
    has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if libvpx_name and has_alpha:
        return av.CodecContext.create(libvpx_name, "r")
    return stream.codec_context


def _convert_to_fraction(ratio: Any) -> Fraction:
    return Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(0)


def _demux_packets(container: Any, monitor: IntegrityMonitor, *, is_url: bool) -> Iterator[Any]:
    try:
        for packet in container.demux():
            if packet.size:
                monitor.record_packet(packet)
                yield packet
    except OSError as error:
        # A server that declares no length can end its stream only by closing the connection.
        if not (is_url and error.errno == errno.EIO and (container.size or 0) <= 0):
            raise


def _select_packets(packets: Iterator[Any], stream: Any, plan: ExcerptPlan) -> Iterator[Any]:
    """Yield the packets of `stream` that `plan` selects, and None after each excerpt."""
    video_packets = (packet for packet in packets if packet.stream_index == stream.index)
    is_in_excerpt = False
    for packet, is_decoded in zip(video_packets, plan.is_decoded, strict=False):
        if is_decoded or is_in_excerpt:
            yield packet if is_decoded else None
        is_in_excerpt = is_decoded


def _decode_packet(decoder: Any, packet: Any, monitor: IntegrityMonitor) -> Iterator[Any]:
    """Yield the frames that `packet` completes. A `packet` of None flushes the decoder."""
    try:
        av_frames = decoder.decode(packet)
    except av.FFmpegError:
        monitor.record_decoder_error()
        return
    finally:
        if packet is None:
            decoder.flush_buffers()  # another excerpt may follow
    for av_frame in av_frames:
        monitor.record_frame(av_frame)
        yield av_frame
