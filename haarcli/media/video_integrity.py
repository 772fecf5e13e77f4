"""Detecting truncated and corrupt video, at whose end FFmpeg reports a normal end of file.

FFmpeg reports truncation mainly in its log. The log callback is process-wide and unsafe with decoder threads,
so the container's structure is checked here instead.
"""

from collections.abc import Callable
from typing import Any

PEEK_SIZE = 16  # bytes; the longest MP4 box header
MAX_FRAME_COUNT = 2**30  # a declared count from here on is a placeholder for an unknown length
REORDER_DEPTH = 4  # frames; with B-frames, the last stored frame is among this many last displayed
ZERO_PADDING_SIZE = 400  # trailing zero bytes that indicate preallocation; more than two MPEG-TS packets
ZERO_PADDING_STRIDE = 64  # bytes between the samples of that range
FLV_TAG_HEADER_SIZE = 11  # bytes

PeekBytes = Callable[[int], bytes | None]
"""Returns `PEEK_SIZE` bytes at an offset, or None if a pipe has not retained them."""

_MP4_BOX_TYPES = (b"ftyp", b"moov", b"mdat", b"moof", b"mfra", b"sidx", b"free", b"skip", b"wide", b"uuid")
_MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"
_MATROSKA_CLUSTER_ID = b"\x1f\x43\xb6\x75"
_MPEG_TS_SYNC_BYTE = b"\x47"
_MPEG_TS_LAYOUTS = ((0, 188), (4, 192))  # the sync byte's offset and the packet size, in TS and in M2TS
_TRUNCATION_MESSAGE = "its data ends prematurely"


class IntegrityMonitor:
    """Accumulates the symptoms of truncation and corruption while a video is decoded."""

    def __init__(self) -> None:
        self.data_loss = ""  # the first cause of missing frames or audio
        self.corrupt_frame_count = 0  # frames that the decoder completed by error concealment
        self._frame_count = 0
        self._last_corrupt_frame_number = 0  # one-based
        # By stream index: whether its last packet is incomplete, and that packet's end timestamp.
        self._last_packets: dict[int, tuple[bool, int]] = {}

    def record_packet(self, packet: Any) -> None:
        end_timestamp = (packet.dts or 0) + (packet.duration or 1)
        self._last_packets[packet.stream_index] = packet.is_corrupt or _is_zero_filled(packet), end_timestamp

    def record_frame(self, av_frame: Any) -> None:
        self._frame_count += 1
        if av_frame.is_corrupt:
            self.corrupt_frame_count += 1
            self._last_corrupt_frame_number = self._frame_count

    def record_decoder_error(self) -> None:
        if self._frame_count:  # a recording may start between two key frames
            self.data_loss = self.data_loss or "a frame cannot be decoded"

    def check_stream_end(self, container: Any, stream: Any) -> None:
        is_truncated = any(is_incomplete for is_incomplete, _ in self._last_packets.values())
        is_truncated |= self._last_corrupt_frame_number > max(0, self._frame_count - REORDER_DEPTH)
        if container.format.name == "avi" and stream.index in self._last_packets:
            is_truncated |= self._last_packets[stream.index][1] < stream.frames < MAX_FRAME_COUNT
        if is_truncated:
            self.data_loss = self.data_loss or _TRUNCATION_MESSAGE

    def check_container_size(self, demuxer_name: str, peek_bytes: PeekBytes, file_size: int) -> None:
        is_complete = {
            "mov": _is_complete_mp4,
            "matroska": _is_complete_matroska,
            "mpegts": _is_complete_mpeg_ts,
            "mpeg": _has_nonzero_tail,
            "flv": _is_complete_flv,
        }.get(demuxer_name.split(",")[0])
        if is_complete and not is_complete(peek_bytes, file_size):
            self.data_loss = self.data_loss or _TRUNCATION_MESSAGE


def _is_zero_filled(packet: Any) -> bool:
    """Return whether `packet` ends in zeros, as in an unfinished download, that its codec cannot produce."""
    codec = packet.stream.codec_context
    if not codec or codec.name not in ("h264", "hevc", "aac") or any(memoryview(packet)[-PEEK_SIZE:]):
        return False
    return "Intra" not in (codec.profile or "")  # AVC-Intra pads its frames


def _has_nonzero_tail(peek_bytes: PeekBytes, file_size: int) -> bool:
    distances = range(PEEK_SIZE, ZERO_PADDING_SIZE, ZERO_PADDING_STRIDE)
    return any(peek_bytes(max(0, file_size - distance)) != bytes(PEEK_SIZE) for distance in distances)


def _is_complete_flv(peek_bytes: PeekBytes, file_size: int) -> bool:
    """Return whether the last 4 bytes are the size of the tag that precedes them."""
    tag_end = file_size - 4
    if (trailer := peek_bytes(tag_end)) is None:
        return True
    tag_size = int.from_bytes(trailer)
    if not FLV_TAG_HEADER_SIZE <= tag_size < tag_end:
        return False
    return int.from_bytes((peek_bytes(tag_end - tag_size) or b"")[1:4]) == tag_size - FLV_TAG_HEADER_SIZE


def _is_complete_mp4(peek_bytes: PeekBytes, file_size: int) -> bool:
    """Return whether every top-level box ends within the file."""
    offset, is_fragmented = 0, False
    while offset < file_size and (header := peek_bytes(offset)):
        box_size, box_type = int.from_bytes(header[:4]), header[4:8]
        box_size = int.from_bytes(header[8:16]) if box_size == 1 else box_size
        if box_type not in _MP4_BOX_TYPES or box_size < 8:  # a vendor's trailer, or a box that extends to EOF
            return not is_fragmented or (len(header) >= 8 and any(header))
        offset += box_size
        is_fragmented |= box_type == b"moof"
    return offset <= file_size


def _is_complete_matroska(peek_bytes: PeekBytes, file_size: int) -> bool:
    """Return whether every EBML element ends within the file.

    An element begins with an ID and a size. In each, the position of the first set bit is its byte length.
    """
    offset, segment_end = 0, file_size
    while offset < segment_end and (header := peek_bytes(offset)):
        id_length = 9 - header[0].bit_length()
        if id_length > 4 or len(header) <= id_length or not header[id_length]:
            return False
        size_length = 9 - header[id_length].bit_length()
        unknown_size = (1 << 7 * size_length) - 1  # all bits set, as in a live recording
        size = int.from_bytes(header[id_length : id_length + size_length]) & unknown_size
        offset += id_length + size_length
        if header.startswith(_MATROSKA_SEGMENT_ID) and size != unknown_size:
            segment_end = offset + size
        elif not (header.startswith((_MATROSKA_SEGMENT_ID, _MATROSKA_CLUSTER_ID)) and size == unknown_size):
            offset += size
    return max(offset, segment_end) <= file_size


def _is_complete_mpeg_ts(peek_bytes: PeekBytes, file_size: int) -> bool:
    """Return whether the file is a multiple of its packet size. A transport stream declares no length."""
    for sync_offset, packet_size in _MPEG_TS_LAYOUTS:
        headers = (peek_bytes(sync_offset + index * packet_size) or b"" for index in range(3))
        if all(header.startswith(_MPEG_TS_SYNC_BYTE) for header in headers):
            return file_size % packet_size == 0 and _has_nonzero_tail(peek_bytes, file_size)
    return True
