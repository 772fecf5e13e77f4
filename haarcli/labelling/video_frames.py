"""Saving a video's distinct frames as image files, which a restart reuses."""

import json
import logging
import zlib
from contextlib import suppress
from pathlib import Path

from haarcli.datasets import format_frame_name
from haarcli.filesystem import FRAME, translate_os_errors, write_atomically
from haarcli.formatting import format_count
from haarcli.media import VIDEO_SUFFIXES, NotMediaError, open_file, write_image
lazy from haarcli.media import sample_distinct_frames

MAX_FRAME_COUNT = 100  # for each video
CHECKSUM_SIZE = 1 << 20  # bytes; with the file's size, they distinguish videos of the same name
MANIFEST_NAME = ".haar-frames.json"  # written last, so that an interrupted run samples again

log = logging.getLogger(__name__)


def is_video_file(path: Path) -> bool:
    """A damaged video raises `HaarError`. A TypeScript file has a video's suffix, but is no video."""
    if path.suffix.lower() in VIDEO_SUFFIXES:
        with suppress(NotMediaError):
            return bool(open_file(str(path)))
    return False


def save_video_frames(video: Path, parent_directory: Path) -> list[Path]:
    """Return the paths of the sampled frames, below `parent_directory`. No image is replaced."""
    with translate_os_errors(video), video.open("rb") as file:
        checksum = zlib.crc32(file.read(CHECKSUM_SIZE) + str(video.stat().st_size).encode())
    directory = parent_directory / f"{checksum:08x}" / video.name  # `--boxes` finds the frames by the name
    with suppress(OSError, ValueError, TypeError):
        paths = [
            _get_frame_path(directory, index)
            for index in json.loads((directory / MANIFEST_NAME).read_bytes())
        ]
        if all(path.is_file() for path in paths):
            return paths
    log.info("%s: sampling its frames", video)
    indices = []
    for frame in sample_distinct_frames(video, MAX_FRAME_COUNT):
        indices.append(frame.index or 0)
        if not (path := _get_frame_path(directory, indices[-1])).exists():
            write_image(path, frame.get_original_pixels(), FRAME)
    write_atomically(directory / MANIFEST_NAME, json.dumps(indices).encode())
    log.info("%s: saved %s in %s", video, format_count(len(indices), "frame"), directory)
    return [_get_frame_path(directory, index) for index in indices]


def _get_frame_path(directory: Path, frame_index: int) -> Path:
    return (directory / format_frame_name(frame_index)).with_suffix(".jpg")  # PNG is slow to write
