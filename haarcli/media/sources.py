"""Listing and opening sources of frames: files, pipes, cameras and stream URLs.

A source's format is detected from its content. PyAV is slow to import, so it is loaded only for video.
"""

import logging
import os
import re
import stat
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from itertools import count
from pathlib import Path
from typing import BinaryIO
lazy from tempfile import TemporaryFile

lazy import cv2

from haarcli.errors import HaarError
from haarcli.filesystem import (
    ANNOTATED_OUTPUT_TYPES,
    OutputType,
    PathLike,
    read_output_type,
    translate_os_errors,
)
from haarcli.formatting import format_count
from haarcli.media.formats import (
    DEFAULT_FRAME_RATE,
    IMAGE_SUFFIXES,
    JPEG,
    VIDEO_SUFFIXES,
    MediaType,
    NotMediaError,
    detect_image_format,
)
from haarcli.media.frame import Frame
from haarcli.media.image_metadata import JPEG_BOUNDARY, find_second_jpeg
from haarcli.media.image_reader import (
    MAX_FILE_SIZE,
    decode_rasters,
    parse_jpeg_size,
    probe_image_file,
    read_image_file,
)
lazy from haarcli.media.video_reader import is_video, read_video_excerpts, read_video_file, read_video_url

HEADER_SIZE = 1024  # bytes; enough to distinguish images, video and text
MJPEG_PROBE_SIZE = 1 << 24  # bytes; larger than an 8K frame
MP4_PROBE_SIZE = 1 << 14  # bytes of a pipe searched for `mvex`; a fragmented MP4 has a small `moov` box
PIPE_CHUNK_SIZE = 1 << 20  # bytes; at least a pipe's capacity, so that each read drains it
MAX_MJPEG_PADDING = 1 << 12  # bytes searched twice, because the padding between frames may span two chunks

_STREAM_URL = r"(?i)(https?|rtsps?|rtmps?|tcp|udp)://"
_MP4_FIRST_BOX_TYPES = (b"ftyp", b"moov", b"mdat", b"wide", b"free")
_TYPESCRIPT_SUFFIXES = {".ts", ".mts"}  # also used for MPEG transport streams

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Source:
    name: str  # for results and messages
    media_type: MediaType
    read_frames: Callable[[], Iterator[Frame]]
    suffix: str = ".mp4"  # of a format that can store a copy
    fallback_name: str = ""  # the stem of output files, if the source is not a file
    # For a video file. Its arguments are the `excerpt_count` and `frame_budget` of `plan_excerpts`.
    read_excerpts: Callable[[int, int], Iterator[Frame]] | None = None


def walk_directory(directory: PathLike, ancestors: tuple[str, ...] = ()) -> list[Path]:
    """List the files in `directory` recursively and in sorted order, excluding hidden files and directories.

    `ancestors` holds the real paths being walked, which detects symbolic link cycles.
    """
    real_path = os.path.realpath(directory)
    if real_path in ancestors:
        return []
    with translate_os_errors(directory):
        entries = [entry for entry in os.scandir(directory) if not entry.name.startswith(".")]
    paths = []
    for entry in sorted(entries, key=lambda entry: entry.name):
        paths += (
            walk_directory(entry.path, (*ancestors, real_path))
            if os.path.isdir(entry)
            else [Path(entry.path)]
        )
    return paths


def find_previous_outputs(
    paths: Sequence[Path], input_name: PathLike, output_types: Collection[OutputType] = ANNOTATED_OUTPUT_TYPES
) -> set[Path]:
    """Return the `paths` that are tagged with any of `output_types`, and log their count under `input_name`.

    If every file is tagged, the result is empty, because the user selected those files deliberately.
    """
    outputs = [path for path in paths if read_output_type(path) in output_types]
    if len(outputs) in (0, len(paths)):
        return set()
    log.info(
        "%s: skipped %s of earlier runs, such as %s",
        input_name,
        format_count(len(outputs), "output"),
        outputs[0],
    )
    return set(outputs)


def list_files(directory: PathLike, suffixes: Collection[str]) -> list[Path]:
    """List the files with any of `suffixes`, except the annotated images that earlier runs wrote."""
    paths = [path for path in walk_directory(directory) if path.suffix.lower() in suffixes]
    outputs = find_previous_outputs(
        [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES], directory
    )
    return [path for path in paths if path not in outputs]


def list_images(directory: PathLike) -> list[Path]:
    return list_files(directory, IMAGE_SUFFIXES)


def read_frames(source: PathLike | int) -> Iterator[Frame]:
    """Yield each `Frame` of a source, as it arrives.

    A truncated or corrupt source raises `HaarError`, at the latest after its last valid frame.

    Args:
        source: An image or video file, a named pipe, a stream URL or a camera index.

    Example:
        >>> next(haarcli.read_frames("clip.mp4")).pixels.shape
        (240, 320, 3)
    """
    return (open_camera(source) if isinstance(source, int) else open_source(os.fspath(source))).read_frames()


def is_stream_url(name: str) -> bool:
    return re.match(_STREAM_URL, name) is not None


def open_source(name: str) -> Source:
    """Open a stream URL, a named pipe or a regular file."""
    if is_stream_url(name):
        redacted_url = re.sub(r"(?s)[?#].*", "", re.sub(r"(?s)//.*@", "//", name))  # no password or token
        read_stream = partial(read_video_url, name, redacted_url)
        return Source(redacted_url, MediaType.VIDEO, read_stream, fallback_name="stream")
    with translate_os_errors(name):
        if stat.S_ISFIFO(os.stat(name).st_mode):
            return open_pipe(open(name, "rb"), name)
    return open_file(name)


def open_camera(camera_index: int, name: str = "") -> Source:
    read_camera = partial(_read_camera_frames, camera_index)
    return Source(
        name or str(camera_index), MediaType.VIDEO, read_camera, fallback_name=f"camera{camera_index}"
    )


def open_file(path: str) -> Source:
    if not os.path.isfile(path):
        raise _create_file_error(path, "is not a regular file")
    with translate_os_errors(path), open(path, "rb") as file:
        header = file.read(HEADER_SIZE)
        if format := detect_image_format(header):
            if format is JPEG and _is_mjpeg(file, header, path):
                return _create_video_file_source(path, is_mjpeg=True)
            media_type, suffix = probe_image_file(file, format, path)
            return Source(path, media_type, partial(_read_image_frames, path), suffix)
        is_canon_raw = header[4:12] == b"ftypcrx "  # CR3 uses the MP4 container
        if (
            _may_be_video(header)
            and not is_canon_raw
            and (_get_suffix(path) in VIDEO_SUFFIXES or is_video(file))
        ):
            return _create_video_file_source(path, is_mjpeg=False)
    raise _create_file_error(path, _describe_unknown_format(header))


def open_pipe(file: BinaryIO, name: str) -> Source:
    """Open a non-seekable `file`. An image is read to its end now, and video is decoded as it arrives."""

    def create_video_source(prefix: bytes, *, is_mjpeg: bool) -> Source:
        read_pipe = partial(_read_piped_video_frames, file, prefix, name, is_mjpeg=is_mjpeg)
        return Source(name, MediaType.VIDEO, read_pipe, fallback_name="stdin")

    with translate_os_errors(name):
        header = file.read(HEADER_SIZE)
        if not (format := detect_image_format(header)):
            if not _may_be_video(header):
                raise HaarError(f"{name}: {_describe_unknown_format(header)}")
            return create_video_source(header, is_mjpeg=False)
        buffer = bytearray(header)
        for chunk in _read_pipe_chunks(file, name):
            search_offset = len(buffer) - MAX_MJPEG_PADDING
            buffer += chunk
            if format is JPEG and JPEG_BOUNDARY.search(buffer, search_offset) and find_second_jpeg(buffer):
                return create_video_source(bytes(buffer), is_mjpeg=True)
    content = bytes(buffer)
    media_type, suffix = probe_image_file(BytesIO(content), format, name)
    return Source(name, media_type, partial(decode_rasters, content, name), suffix, "stdin")


def _get_suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def _is_mjpeg(file: BinaryIO, header: bytes, path: str) -> bool:
    """Return whether a file that begins with the JPEG bytes `header` is a sequence of frames.

    A still image may be followed by a preview or a depth map. So with an image suffix, a sequence must have
    no EXIF and frames of equal size.
    """
    has_image_suffix = _get_suffix(path) in IMAGE_SUFFIXES
    if has_image_suffix and b"Exif\0" in header:
        return False
    content = header + file.read(min(os.fstat(file.fileno()).st_size, MJPEG_PROBE_SIZE))
    if (offset := find_second_jpeg(content)) is None:
        return False
    return not has_image_suffix or parse_jpeg_size(content) == parse_jpeg_size(content[offset:])


def _may_be_video(header: bytes) -> bool:
    """Return whether `header` is binary, or begins a Y4M file, whose header is text."""
    return header.startswith(b"YUV4MPEG") or re.search(rb"[\0-\x08]", header) is not None


def _describe_unknown_format(header: bytes) -> str:
    return "is not an image or a video in a known format" if header else "is empty"


def _create_file_error(path: str, cause: str) -> HaarError:
    has_media_suffix = _get_suffix(path) in (IMAGE_SUFFIXES | VIDEO_SUFFIXES) - _TYPESCRIPT_SUFFIXES
    return (HaarError if has_media_suffix else NotMediaError)(f"{path}: {cause}")


def _read_image_frames(path: str) -> Iterator[Frame]:
    return _set_source_path(decode_rasters(read_image_file(path), path), path)


def _create_video_file_source(path: str, *, is_mjpeg: bool) -> Source:
    def read_all_frames() -> Iterator[Frame]:
        with translate_os_errors(path), open(path, "rb") as file:
            yield from _set_source_path(read_video_file(file, b"", path, is_mjpeg=is_mjpeg), path)

    def read_excerpts(excerpt_count: int, frame_budget: int) -> Iterator[Frame]:
        with translate_os_errors(path), open(path, "rb") as file:
            frames = read_video_excerpts(file, path, excerpt_count, frame_budget, is_mjpeg=is_mjpeg)
            yield from _set_source_path(frames, path)

    return Source(path, MediaType.VIDEO, read_all_frames, read_excerpts=read_excerpts)


def _set_source_path(frames: Iterator[Frame], path: str) -> Iterator[Frame]:
    for frame in frames:
        frame.source_path = path
        yield frame


def _read_pipe_chunks(file: BinaryIO, name: str) -> Iterator[bytes]:
    total_size = 0
    while chunk := getattr(file, "read1", file.read)(PIPE_CHUNK_SIZE):
        if (total_size := total_size + len(chunk)) > MAX_FILE_SIZE:
            raise HaarError(f"{name}: is above the limit of 2 GB for a pipe; save it as a file")
        yield chunk


def _read_piped_video_frames(file: BinaryIO, prefix: bytes, name: str, *, is_mjpeg: bool) -> Iterator[Frame]:
    """Yield the frames of a pipe from which `prefix` has already been read."""
    with translate_os_errors(name), file:
        is_mp4 = prefix[4:8] in _MP4_FIRST_BOX_TYPES
        while (
            is_mp4
            and not re.search(b"mvex|mdat", prefix)
            and len(prefix) < MP4_PROBE_SIZE
            and (chunk := file.read(HEADER_SIZE))
        ):
            prefix += chunk
        if not is_mp4 or b"mvex" in prefix:  # an MP4 requires seeking unless it is fragmented
            yield from read_video_file(file, prefix, name, is_mjpeg=is_mjpeg)
            return
        with TemporaryFile() as spool_file:  # unlinked, so a crash cannot leak it
            spool_file.write(prefix)
            spool_file.writelines(_read_pipe_chunks(file, name))
            yield from read_video_file(spool_file, b"", name)


def _read_camera_frames(camera_index: int) -> Iterator[Frame]:
    """Yield frames indefinitely. Their times are measured, because a slow consumer drops frames.

    OpenCV identifies cameras by index on every platform, which FFmpeg does not.
    """
    capture, start_time = cv2.VideoCapture(camera_index), None
    try:
        if not capture.isOpened():
            raise HaarError(f"camera {camera_index}: cannot be opened")
        for index in count():
            has_frame, pixels = capture.read()
            if not has_frame:
                raise HaarError(f"camera {camera_index}: stopped sending frames")
            now = time.monotonic()
            start_time = now if start_time is None else start_time
            frame = Frame(pixels, now - start_time, 1 / DEFAULT_FRAME_RATE)
            frame.index = index
            yield frame
    finally:
        capture.release()
